"""A Matérn process with given hyperparameters, and the passes that weigh and smooth its data."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_postbayes import weights
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.gp.series import matern
from pymc_postbayes.gp.series.kernels import RESIDUAL, VARIANCE, filter_pass, smoother_pass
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
    """The prior: (Matérn in time + level) × a covariance K among the sites, plus noise."""

    order: int
    ls: float
    K: Array
    noise: float
    level: float = 0.0

    @property
    def blocks(self) -> int:
        """The number of states for each site."""
        return self.order + (self.level > 0)

    def predictions(self, gaps: Array, y: Array, weighting: Weighting) -> tuple[Array, Array]:
        """Return the residuals and variances given earlier times, and given earlier sites too."""
        judged, scored = np.empty((2, 2, *y.shape))
        nothing = np.empty((0, 1, 1))
        results = judged, scored, nothing, nothing[:, 0], nothing
        filter_pass(self._data(gaps, y, weighting, True), results, *self._room())
        return judged, scored

    def smooth(
        self, gaps: Array, y: Array, weighting: Weighting, judged: Array | None = None
    ) -> Smoothed:
        """Filter and smooth, with weights from `judged`, or else from the filter's predictions."""
        return self._smooth(gaps, y, [weighting], judged)

    def recentre(self, gaps: Array, y: Array, trusted: Array | None = None) -> Smoothed:
        """Smooth with the default weights, each centred on what all other observations predict.

        Those that are `trusted` have their full weight until the last two passes.
        """
        # A filter believes outliers at its start, and is late at a true jump. So it runs both ways,
        # and the stricter verdict stands until the others have vouched for an observation.
        judged = self.predictions(gaps, y, GENTLE)[0]
        behind = self.predictions(np.roll(gaps[::-1], 1), y[::-1].copy(), GENTLE)[0][:, ::-1]
        judged = np.where(_z_squared(behind) > _z_squared(judged), behind, judged)
        weightings = [GENTLE] * 4 + [DEFAULT] * 2
        return self._smooth(gaps, y, weightings, np.ascontiguousarray(judged), trusted)

    def _smooth(
        self,
        gaps: Array,
        y: Array,
        weightings: list[Weighting],
        judged: Array | None,
        trusted: Array | None = None,
    ) -> Smoothed:
        """Smooth under each weighting in turn. Each pass is judged by the one before."""
        (steps, S), is_adaptive = y.shape, judged is None
        check_size(steps, S, self.blocks)
        room = self._room()
        judged = np.empty((2, steps, S)) if judged is None else judged
        left_out, means = np.empty((2, steps, S)), np.empty(y.shape)
        crosses, covs = np.empty((steps, S, self.blocks * S)), np.empty((steps, S, S))
        for k, weighting in enumerate(weightings):
            if k:
                judged, left_out = left_out, judged
            if trusted is not None and weighting == GENTLE:
                judged[RESIDUAL][trusted] = 0.0
            data = self._data(gaps, y, weighting, is_adaptive)
            for run in (filter_pass, smoother_pass):
                run(data, (judged, left_out, crosses, means, covs), *room)
        return Smoothed(judged, left_out, means, covs)

    def settings(self, weighting: Weighting, is_adaptive: bool) -> Array:
        rate = matern.rate(self.order, self.ls)
        return np.array([rate, self.noise, self.level, *weighting, is_adaptive])

    def _data(self, gaps: Array, y: Array, weighting: Weighting, is_adaptive: bool) -> tuple:
        tables = matern.tables(self.order, self.level > 0)
        return gaps, y, self.K, tables, self.settings(weighting, is_adaptive)

    def _room(self) -> tuple[tuple, Array | None]:
        """Return the kernels' last two arguments."""
        S = len(self.K)
        return (0,) * self.blocks, workspace(self.blocks * S, 0) if S > 1 else None


def check_size(steps: int, S: int, blocks: int) -> None:
    check_memory(
        steps * S * ((blocks + 1) * S + 14) + 24 * (blocks * S) ** 2,
        f"Smoothing {S:,} site(s) over {steps:,} times",
        "Use fewer sites, or a smaller nu.",
    )


def _z_squared(judged: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.minimum(judged[RESIDUAL] ** 2 / judged[VARIANCE], 1e300)


def gaps_of(times: Array) -> Array:
    gaps = np.zeros(len(times))
    np.subtract(times[1:], times[:-1], out=gaps[1:])
    return gaps
