"""A Matérn process with given hyperparameters, and the passes that weigh and smooth its data."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_postbayes import weights
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.gp.series import matern
from pymc_postbayes.gp.series.kernels import RESIDUAL, VARIANCE, run_pass
from pymc_postbayes.kalman.algebra import Array
from pymc_postbayes.kalman.step import workspace
from pymc_postbayes.kalman.weighing import FAR


class Weighting(NamedTuple):
    """The IMQ weight with c² = kappa × a residual's variance, and perhaps `far_noise` too."""

    kappa: float
    guard: int  # 0 for none, 1 for the gentle form, which lets a filter recover, 2 for the steep

    def weights(self, judged: Array) -> Array:
        z_squared = _z_squared(judged)
        u = weights.imq(z_squared / self.kappa)
        return u * weights.plateau(z_squared / FAR) ** self.guard


PLAIN = Weighting(np.inf, 0)
GUARDED = Weighting(np.inf, 1)
PUBLISHED = Weighting(1.0, 0)
GENTLE = Weighting(9.0, 1)
DEFAULT = Weighting(9.0, 2)


class Smoothed(NamedTuple):
    judged: Array  # the residuals and variances that set the weights
    left_out: Array  # the same for each observation given all the others
    means: Array
    covs: Array


@dataclass(frozen=True, eq=False)
class Process:
    """The prior: Matérn in time, times a covariance K among the sites, plus noise."""

    order: int
    ls: float
    K: Array
    noise: float

    def predictions(self, gaps: Array, y: Array, weighting: Weighting) -> tuple[Array, Array]:
        """Return the residuals and variances given earlier times, and given earlier sites too."""
        judged, scored = np.empty((2, 2, *y.shape))
        nothing = np.empty((0, 1, 1))
        self._run(gaps, y, weighting, True, judged, scored, nothing, nothing[:, 0], nothing)
        return judged, scored

    def smooth(
        self, gaps: Array, y: Array, weighting: Weighting, judged: Array | None = None
    ) -> Smoothed:
        """Filter and smooth, with weights from `judged`, or else from the filter's predictions."""
        steps, S = y.shape
        check_memory(
            y.size * ((self.order + 1) * S + 8) + 24 * (self.order * S) ** 2,
            f"Smoothing {S:,} site(s) over {steps:,} times",
            "Use fewer sites, or a smaller nu.",
        )
        is_adaptive = judged is None
        judged = np.empty((2, steps, S)) if judged is None else judged
        found = Smoothed(
            judged, np.empty((2, steps, S)), np.empty(y.shape), np.empty((steps, S, S))
        )
        crosses = np.empty((steps, S, self.order * S))
        self._run(gaps, y, weighting, is_adaptive, *found[:2], crosses, *found[2:])
        return found

    def recentre(self, gaps: Array, y: Array, trusted: Array | None = None) -> Smoothed:
        """Smooth with the default weights, each centred on what all other observations predict.

        Those that are `trusted` have their full weight until the last two passes.
        """
        # A filter believes outliers at its start, and is late at a true jump. So it runs both ways,
        # and the stricter verdict stands until the others have vouched for an observation.
        ahead = self.predictions(gaps, y, GENTLE)[0]
        behind = self.predictions(np.roll(gaps[::-1], 1), y[::-1].copy(), GENTLE)[0][:, ::-1]
        judged = np.where(_z_squared(behind) > _z_squared(ahead), behind, ahead)
        for weighting in (GENTLE,) * 4 + (DEFAULT,) * 2:
            if trusted is not None and weighting == GENTLE:
                judged[RESIDUAL][trusted] = 0.0
            found = self.smooth(gaps, y, weighting, np.ascontiguousarray(judged))
            judged = found.left_out
        return found

    def settings(self, weighting: Weighting, is_adaptive: bool) -> Array:
        return np.array([matern.rate(self.order, self.ls), self.noise, *weighting, is_adaptive])

    def _run(
        self, gaps: Array, y: Array, weighting: Weighting, is_adaptive: bool, *outputs: Array
    ) -> None:
        settings, space = (
            self.settings(weighting, is_adaptive),
            workspace(self.order * len(self.K), 0),
        )
        run_pass(gaps, y, self.K, self.order, settings, *outputs, space)


def _z_squared(judged: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.minimum(judged[RESIDUAL] ** 2 / judged[VARIANCE], 1e300)


def gaps_of(times: Array) -> Array:
    gaps = np.zeros(len(times))
    np.subtract(times[1:], times[:-1], out=gaps[1:])
    return gaps
