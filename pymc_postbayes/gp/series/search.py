"""Fitting a series' hyperparameters to its one-step predictions."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from pymc_postbayes.gp.series import matern
from pymc_postbayes.gp.series.grid import Grid
from pymc_postbayes.gp.series.kernels import RESIDUAL, VARIANCE
from pymc_postbayes.gp.series.process import GUARDED, PLAIN, Process, Weighting, gaps_of
from pymc_postbayes.kalman.algebra import Array

_POWER, _CAUTIOUS_POWER = 0.1, 0.4
_OUTLIER = 3.5  # in leave-one-out standard deviations
_FIRST_STEPS, _MOST_STEPS = 10_000, 200_000  # beyond these, more data hardly move the estimates
_QUIETEST = 1e-10  # the least ratio of noise to signal variance that the filter resolves
_PATTERN = 0.7  # the sd among the sites' medians, over that of what else sets the sites apart
_FEWEST_FOR_PATTERN = 3
_STEP = 1e-5  # of a finite difference
_PRIOR_SD = 4.0  # of each log hyperparameter: it only settles what the data leave open


@dataclass(frozen=True, eq=False)
class Hyperparameters:
    """NaN marks what is to be fitted."""

    ls: float
    eta: float
    sigma: float
    eta_sites: float
    ls_sites: Array

    @classmethod
    def of(cls, vector: Array) -> "Hyperparameters":
        return cls(vector[0], vector[1], vector[2], vector[3], vector[4:])

    @property
    def vector(self) -> Array:
        return np.array([self.ls, self.eta, self.sigma, self.eta_sites, *self.ls_sites])

    @property
    def variance(self) -> float:
        """The prior variance of f."""
        return self.eta**2 + self.eta_sites**2

    def process(self, sites: Array | None, orders: tuple[int, int]) -> Process:
        K = (
            np.ones((1, 1))
            if sites is None
            else matern.correlation(sites, sites, orders[1], self.ls_sites)
        )
        noise = max(self.sigma**2, 1e-4 * _QUIETEST * self.variance)
        return Process(orders[0], self.ls, self.eta**2 * K, noise, (self.eta_sites / self.eta) ** 2)


def has_pattern(grid: Grid) -> bool:
    """Whether the sites' usual values differ by enough to be worth a state of their own."""
    y = _subset(grid.times, grid.values, _FIRST_STEPS)[1]
    y = y[:, np.count_nonzero(~np.isnan(y), axis=0) >= _FEWEST_FOR_PATTERN]
    if y.shape[1] < 2:
        return False
    y = y[~np.isnan(y).all(axis=1)]
    y = y - np.nanmedian(y - np.nanmedian(y, axis=0), axis=1, keepdims=True)
    pattern = np.nanmedian(y, axis=0)
    return np.std(pattern) > _PATTERN * _typical(np.abs(y - pattern))


def search(
    grid: Grid, orders: tuple[int, int], given: Hyperparameters, is_robust: bool
) -> Hyperparameters:
    """Fit what is not given, to values from which the prior mean has been removed."""
    y = grid.values
    if not np.isnan(given.vector).any():
        return given
    if (found := np.count_nonzero(~np.isnan(y))) < 4:
        raise ValueError(
            f"y has {found} observation(s), too few to fit hyperparameters. Pass ls, eta and sigma."
        )
    space = _Space(grid, orders, given, is_robust)
    times, values = _subset(grid.times, y, _FIRST_STEPS)
    power, weighting = (_CAUTIOUS_POWER, Weighting(4.0, 1)) if is_robust else (0.0, PLAIN)
    cost = space.cost(times, values, power, weighting)
    theta = space.descend(cost, min(space.starts, key=cost), values)
    if not is_robust:
        times, values = _subset(grid.times, y, _MOST_STEPS)
        return space.read(space.descend(space.cost(times, values, 0.0, PLAIN), theta, values))

    fitted = None
    for most in (_FIRST_STEPS, _MOST_STEPS):
        times, values = _subset(grid.times, y, most)
        process = space.read(theta).process(grid.sites, orders)
        is_outlier = _is_outlier(process.recentre(gaps_of(times), values).left_out)
        if fitted is not None and np.array_equal(is_outlier, fitted):
            break
        values, fitted = np.where(is_outlier, np.nan, values), is_outlier
        theta = space.descend(space.cost(times, values, _POWER, GUARDED), theta, values)
    return space.read(theta)


def accommodate(
    grid: Grid, orders: tuple[int, int], given: Hyperparameters, left_out: Array, peaks: Array
) -> Hyperparameters:
    """Fit again without the outliers, by a likelihood that must explain the `peaks`."""
    space = _Space(grid, orders, given, True)
    kept = np.where(_is_outlier(left_out) & ~peaks, np.nan, grid.values)
    times, values = _subset(grid.times, kept, _FIRST_STEPS, peaks.any(axis=1))
    cost = space.cost(times, values, 0.0, PLAIN)
    return space.read(space.descend(cost, min(space.starts, key=cost), values))


def _is_outlier(left_out: Array) -> Array:
    return np.abs(left_out[RESIDUAL]) > _OUTLIER * np.sqrt(left_out[VARIANCE])


class _Space:
    """The free hyperparameters as a vector θ of logarithms, relative to the data's own scales."""

    def __init__(
        self, grid: Grid, orders: tuple[int, int], given: Hyperparameters, is_robust: bool
    ) -> None:
        self._sites, self._orders, self._given = grid.sites, orders, given.vector
        self._free = np.isnan(self._given)
        gaps = np.diff(grid.times)
        gap = np.median(gaps[gaps > 0]) if gaps.any() else 1.0
        span = max(grid.times[-1] - grid.times[0], gap)
        sample = _subset(grid.times, grid.values, _FIRST_STEPS)[1].T.ravel()
        sample = sample[~np.isnan(sample)]
        changes = np.abs(np.diff(sample))
        spread = _typical(np.abs(sample)) if is_robust else np.std(sample) or 1.0
        roughness = _typical(changes) / np.sqrt(2) / spread if changes.any() else 1.0
        self._rounding = _rounding_sd(changes)
        widths = np.empty(0) if grid.sites is None else np.ptp(grid.sites, axis=0)
        ranges = np.where(widths > 0, widths / 2, 1)
        self._units = np.array([np.sqrt(gap * span), spread, 1.0, spread, *ranges])

        reach, others = np.log(span / gap) / 2, np.zeros(len(widths))
        lower = np.array([-reach - 1, -10, np.log(_QUIETEST) / 2, -10, *(others - 7)])
        # A smooth pattern would draw eta_sites up without end, until rounding spoilt the variances.
        tallest = np.clip(np.log(300 * roughness), 0.5, 2.5)
        upper = np.array([reach + 7, 15, 10, tallest, *(others + 7)])
        self._bounds = np.column_stack([lower, upper])[self._free]
        self._centre = np.array([0, 0, -1, 0, *others])[self._free]
        starts = [
            [ls, eta, np.log(roughness) - eta + noise, 0, *others]
            for ls in np.linspace(-reach + 1, reach, 6)
            for eta, noise in ((0, 0), (0, -2), (-1.5, 0))
        ]
        self.starts = list(np.unique(np.clip(starts, lower, upper)[:, self._free], axis=0))

    def read(self, theta: Array) -> Hyperparameters:
        values = self._given.copy()
        values[self._free] = np.exp(theta) * self._units[self._free]
        if self._free[2]:
            values[2] = math.hypot(values[2] * values[1], self._rounding)
        return Hyperparameters.of(values)

    def cost(
        self, times: Array, y: Array, power: float, weighting: Weighting
    ) -> Callable[[Array], float]:
        """Return the γ-divergence score of the predictions, which is the log score at power 0.

        Unlike the density-power score, it is not biased by the share of remote outliers.
        """
        gaps, present = gaps_of(times), np.flatnonzero(~np.isnan(y))
        size, rate, log_unit = len(present), power / (1 + power), np.log(self._units[1])

        def per_observation(theta: Array) -> float:
            process = self.read(theta).process(self._sites, self._orders)
            scored = process.predictions(gaps, y, weighting)[1].reshape(2, -1)
            losses, variance = scored.take(present, axis=1)  # worked on in place
            np.maximum(variance, process.noise, out=variance)
            with np.errstate(over="ignore"):
                losses *= losses
                losses *= (1 + power) / variance
            np.minimum(losses, 1e300 / size, out=losses)
            losses += np.log(variance, out=variance)  # which is twice the log score
            if power:
                least = losses.min()
                losses -= least
                losses *= -rate / 2
                loss = least / 2 - math.log(np.exp(losses, out=losses).sum() / size) / rate
            else:
                loss = losses.sum() / (2 * size)
            offset = theta - self._centre
            return loss - log_unit + offset @ offset / (2 * _PRIOR_SD**2 * size)

        return per_observation

    def descend(self, cost: Callable[[Array], float], start: Array, y: Array) -> Array:
        steps = _STEP * np.eye(len(start))

        # SciPy's own differences take longer to set up than a short series does to filter.
        def with_slope(theta: Array) -> tuple[float, Array]:
            value = cost(theta)
            return value, (np.array([cost(moved) for moved in theta + steps]) - value) / _STEP

        options = {"ftol": 1e-3 / np.count_nonzero(~np.isnan(y)), "gtol": 1e-8}
        return minimize(
            with_slope, start, jac=True, method="L-BFGS-B", bounds=self._bounds, options=options
        ).x


def _typical(sizes: Array) -> float:
    """Return the standard deviation that the median of the sizes above zero suggests."""
    return 1.4826 * float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0


def _rounding_sd(changes: Array) -> float:
    """Return the noise of rounding. Without it, tied values would draw σ to zero."""
    moves = np.sort(changes[changes > 0])
    repeated = moves[2:][moves[2:] < 1.0001 * moves[:-2]]  # one spike makes two equal moves
    is_rounded = len(moves) < 0.95 * len(changes) and len(repeated) > 0
    return repeated[0] / np.sqrt(12) if is_rounded else 0.0


def _subset(times: Array, y: Array, most: int, also: Array | None = None) -> tuple[Array, Array]:
    """Keep about `most` values: stretches for the short scales, and a spread for the long."""
    steps = max(most // y.shape[1], 200)
    if len(times) <= steps:
        return times, y
    position = np.arange(len(times))
    keep = position % (len(times) // 10) < steps // 15
    keep[:: 3 * len(times) // steps] = True
    if also is not None:
        keep |= also
    return times[keep], y[keep]
