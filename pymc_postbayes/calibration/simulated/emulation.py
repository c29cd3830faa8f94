"""Building an emulator where the posterior lies, with enough simulations."""

import warnings
from functools import partial

import numpy as np
import pytensor.tensor as pt

from pymc_postbayes.calibration.simulated.estimate import Estimate, SimulatedBound
from pymc_postbayes.core.monomials import n_terms
from pymc_postbayes.simulation.comparisons import SPREAD, Columns, Pooled
from pymc_postbayes.simulation.emulator import Polynomial, coordinates, design

# Errors of a parameter's centre, in posterior sds. The first adds 4% to its variance.
_TARGET_ERROR, _NOTABLE_ERROR = 0.2, 0.4
_MISFIT = 3  # sds of the data, beyond which a rough emulator's region is too curved for it
_STRIDE = 2  # sds of a design, within which a rough emulator is trusted
_WIDENING = 3
_REACH = 0.9  # of a design's radius, where a barrier begins
_MAX_PARAMETERS = 20
_MAX_MOVES, _MAX_ROUGH_PASSES, _MAX_POOLED_PASSES, _MAX_SETS = 6, 8, 6, 40000


def emulate(estimate: Estimate, prior_sds: np.ndarray) -> SimulatedBound:
    """Simulate around the fit until two halves of the simulations give the same emulator."""
    term, size = estimate.term, len(estimate.term.index)
    if size > _MAX_PARAMETERS:
        raise ValueError(
            f"'{term.name}' has {size} parameters, and a simulator that is costly or cannot be "
            f"differentiated is fitted only up to {_MAX_PARAMETERS}. Fix some, or give it a logp."
        )
    is_in_view = _approach(estimate, prior_sds[term.index, None])
    runs = _Runs(estimate, _n_points(size), 0)
    most = _MAX_SETS // (len(runs.points) * estimate.comparison.sets_per_pass)
    if isinstance(estimate.comparison, Pooled):
        most = min(most, _MAX_POOLED_PASSES) if is_in_view else 2
    runs.simulate(2)
    while runs.is_noisy and 2 * len(runs.passes) <= most:
        runs.simulate(len(runs.passes))
    may_widen = isinstance(estimate.comparison, Pooled)
    while True:
        bound = estimate.settle(runs.bound)
        error = estimate.gap(runs.bound(slice(0, None, 2)), runs.bound(slice(1, None, 2))) / 2
        if error < _TARGET_ERROR or len(runs.passes) + 2 > most:
            break
        if may_widen and error > 1.5 * _TARGET_ERROR and runs.misfit == 0:
            # A wider design measures slopes better, if the polynomial still follows the simulator.
            wider, may_widen = _Runs(estimate, len(runs.points), 3 * _MAX_MOVES, _WIDENING), False
            wider.simulate(2)
            if wider.misfit == 0:
                runs = wider
                continue
        wanted = min(len(runs.passes) * min((error / _TARGET_ERROR) ** 2, 3), most)
        runs.simulate(2 * int(np.ceil((wanted - len(runs.passes)) / 2)))

    if runs.is_at_edge(estimate.theta):
        raise ValueError(
            f"The search for the fit of '{term.name}' did not settle; it was still moving at "
            f"{term.describe(estimate.theta)}. Give narrower priors, or initvals near the fit."
        )
    if not is_in_view:
        warnings.warn(
            f"The data determine the parameters of '{term.name}' only along a curved ridge. The "
            "draws follow part of it, so their spread along it is too small. Fix a parameter, or "
            "give narrower priors.",
            stacklevel=2,
        )
    elif not error < _NOTABLE_ERROR:
        warnings.warn(
            f"The simulator of '{term.name}' is so noisy that the draws' centre has an error of "
            f"about {error:.1f} posterior sds, which their spread does not include.",
            stacklevel=2,
        )
    return bound


def condense(estimate: Estimate, exact: SimulatedBound) -> SimulatedBound | None:
    """Return an emulator of a loss that has no noise, but is costly. It must be finite."""
    term = estimate.term
    points = design(
        estimate.theta, SPREAD * estimate.factor, term.index, _n_points(len(term.index))
    )
    summary = term.rows(exact.summary, exact.columns)
    values = np.vstack([summary.values(term.at(theta)) for theta in points])
    if not np.isfinite(values).all():
        return None
    places = term.rows(coordinates(term)).values(term.at(points))
    return _as_bound(estimate, Polynomial.fit(places, values), values)


def _n_points(size: int) -> int:
    return max(5 * n_terms(size, 3 if size <= 7 else 2) // 2, 100)


def _as_bound(
    estimate: Estimate, polynomial: Polynomial, values: np.ndarray, reach: float | None = None
) -> SimulatedBound:
    """Return the loss of summaries at the polynomial's points, with a barrier where those end."""
    term, reach = estimate.term, reach or _REACH * polynomial.radius
    columns: Columns = {}
    monomials, distance = polynomial.graph(term, columns)
    summary = monomials @ term.array(columns, polynomial.solver @ values)
    excess = pt.maximum(distance - term.array(columns, np.array(reach)), 0)
    barrier = term.array(columns, np.array(10 / term.counts.sum())) * excess**2
    return estimate.bound(summary, columns, barrier, takes_other_data=False)


def _approach(estimate: Estimate, prior_sds: np.ndarray) -> bool:
    """Follow rough emulators downhill. Say whether one had the whole posterior in view."""
    index, size, widest = estimate.term.index, len(estimate.term.index), np.inf
    is_pooled = isinstance(estimate.comparison, Pooled)
    for move in range(_MAX_MOVES if is_pooled else 2 * _MAX_MOVES):
        before, root = estimate.theta, np.linalg.qr(estimate.factor[index].T, mode="r").T
        rough = _Runs(estimate, 3 * n_terms(size, 2) + 20, move + 1)
        rough.simulate(1 if is_pooled else 2)
        while rough.is_noisy and len(rough.passes) < _MAX_ROUGH_PASSES:
            rough.simulate(len(rough.passes))
        if rough.is_noisy and move < _MAX_MOVES:  # the loss hardly changes across so small a region
            estimate.factor = 2 * estimate.factor
            continue
        if (lowest := rough.lowest_if_coarse()) is not None and move < _MAX_MOVES:
            estimate.theta, estimate.factor = lowest, estimate.factor / 2.5
            continue
        estimate.settle(partial(rough.bound, reach=_STRIDE))

        axes, widths, _ = np.linalg.svd(np.linalg.solve(root, estimate.factor[index]), False)
        step = np.linalg.solve(root, (estimate.theta - before)[index]) / estimate.comparison.spread
        is_still = np.linalg.norm(step) < min(0.8 * np.sqrt(size), 0.9 * _STRIDE)
        is_curved, is_shrinking = rough.misfit > _MISFIT, widths.min() < 0.4
        if is_still and not (is_curved or is_shrinking) and widths.max() < 1.8:
            return True
        if is_curved and not is_shrinking:  # a polynomial follows a curved ridge only so far
            widest = 0.7 * np.linalg.norm(root / prior_sds, 2)
        # At the edge of what was simulated, a row-wise curvature may be the barrier's.
        widths = np.clip(widths, 0.3 if is_still or is_pooled else 1.3, 2.5)
        axes, widths, _ = np.linalg.svd(root @ axes * widths / prior_sds)
        estimate.factor = np.zeros_like(estimate.factor)
        estimate.factor[index, :size] = prior_sds * axes * np.minimum(widths, widest)
        estimate.judge_rows_again()
    return not is_pooled


class _Runs:
    """Passes of the simulator over one design around the fit. `number` seeds them."""

    def __init__(self, estimate: Estimate, size: int, number: int, widening: float = 1) -> None:
        self.estimate, self.number, term = estimate, number, estimate.term
        spread = widening * estimate.comparison.spread * estimate.factor
        self.points = design(estimate.theta, spread, term.index, size)
        self.passes: list[np.ndarray] = []
        self._coordinates = term.rows(coordinates(term))

    def simulate(self, count: int) -> None:
        replicates, comparison = self.estimate.replicates, self.estimate.comparison
        for _ in range(count):
            # Each row's own loss is too noisy to difference, unless all points share their noise.
            own = np.arange(len(self.points)) * (not comparison.shares_noise)
            seeds = own + 10**9 * (self.number + 1) + 10**4 * len(self.passes)
            sets = comparison.sets_per_pass
            self.passes.append(replicates.summarise(comparison.summary, self.points, seeds, sets))
        mean = np.mean(self.passes, axis=0)
        self._is_valid = np.isfinite(mean).all(axis=1)
        if self._is_valid.mean() < 0.4:
            raise replicates.refuse("in most of the region that the data support")
        places = self._places(self.points[self._is_valid])
        self._polynomial = Polynomial.fit(places, mean[self._is_valid])

    @property
    def misfit(self) -> float:
        comparison = self.estimate.comparison
        if not isinstance(comparison, Pooled):
            return 0.0
        return comparison.misfit(self._polynomial.error, len(self.passes))

    @property
    def is_noisy(self) -> bool:
        """Whether noise hides the shape of the rows' summed loss."""
        if isinstance(self.estimate.comparison, Pooled):
            return False
        totals, noise = self._totals()
        return bool(noise > 0.15 * totals.var())

    def lowest_if_coarse(self) -> np.ndarray | None:
        """If no polynomial follows the rows' loss so far, return about where it is least."""
        if isinstance(self.estimate.comparison, Pooled):
            return None
        (totals, noise), points = self._totals(), self.points[self._is_valid]
        if (
            Polynomial.fit(self._places(points), totals[:, None]).error
            < 4 * noise + totals.var() / 10
        ):
            return None
        return points[np.argsort(totals)[:3]].mean(axis=0)

    def _totals(self) -> tuple[np.ndarray, float]:
        """Return the summed loss at each point, and the variance of its noise."""
        totals = np.array(self.passes)[:, self._is_valid] @ self.estimate.term.counts
        return totals.mean(axis=0), np.var(totals[::2].mean(axis=0) - totals[1::2].mean(axis=0)) / 4

    def is_at_edge(self, theta: np.ndarray) -> bool:
        polynomial = self._polynomial
        place = (self._places(theta)[0] - polynomial.centre) @ polynomial.whitening
        return bool(np.linalg.norm(place) > _REACH * polynomial.radius)

    def bound(self, chosen: slice = slice(None), reach: float | None = None) -> SimulatedBound:
        """Return the loss from some of the passes."""
        values = np.mean(self.passes[chosen], axis=0)[self._is_valid]
        return _as_bound(self.estimate, self._polynomial, values, reach)

    def _places(self, theta: np.ndarray) -> np.ndarray:
        return self._coordinates.values(self.estimate.term.at(theta))
