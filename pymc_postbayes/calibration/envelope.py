"""Judging rows by their distance from the median, for a flexible density with no normaliser.

Score matching is nearly blind to the heights of separated modes, so the fitted density of such a
model cannot tell a minor mode from outliers.
"""

from typing import Any

import numpy as np
import scipy

from pymc_postbayes.calibration.judge import Judge
from pymc_postbayes.core.density import Density
from pymc_postbayes.core.parameters import positions
from pymc_postbayes.core.profile import Reference, default_power

_FLEXIBLE_SIZE = 5  # parameters
_ENVELOPE_SDS = 7  # robust sds from the median, where the weight is 0.1


def judge_for(density: Density, n_earlier: float) -> Judge:
    is_flexible = len(positions(density.rows.blocks)) >= _FLEXIBLE_SIZE and not density.normalised
    is_scalar = density.term.event_size == 1 and density.support.is_real_line
    kind = EnvelopeJudge if is_flexible and is_scalar and density.is_identical else Judge
    return kind(density, n_earlier)


class EnvelopeJudge(Judge):
    """A judge whose weights are flat near the median, whatever the fit."""

    by_row = False

    @np.errstate(over="ignore")
    def reweigh(self, theta: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        z, at, one = self.density.z, self.term.at(theta), np.ones(1)
        centre, spread = (
            np.median(z),
            scipy.stats.median_abs_deviation(z, scale="normal") or z.std(),
        )

        def fall(y: Any) -> Any:
            return np.log(10) / default_power(1) * ((y - centre) / (_ENVELOPE_SDS * spread)) ** 4

        self.reference = Reference(
            theta=theta,
            at=at,
            fitted=at,
            mode=centre * one,
            profile=None,
            peak=0 * one,
            deviance=fall(z),
            power=one,
            width=spread * one,
            keep=self.is_plausible(fall(z)),
            trust=one,
            envelope=-fall(self.term.y),
        )
        return self.reference.keep
