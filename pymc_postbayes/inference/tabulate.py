"""Each row's loss as a polynomial, over the narrow range that the posterior allows its predictor.

A calibrated loss may cost a quadrature and several special functions for each row, but it depends
on θ through one number. Outside the range, the loss itself is evaluated.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from pymc_postbayes.core.predictor import Predictor
from pymc_postbayes.core.profile import At
from pymc_postbayes.core.rows import Rows
from pymc_postbayes.core.sums import batches, weighted, weighted_sum

_NODES = chebyshev.chebpts2(13)
_TO_POWERS = np.linalg.solve(
    *(f(_NODES, 12) for f in (polynomial.polyvander, chebyshev.chebvander))
)
_REACHES = (7.0, 5.0, 3.6, 2.6)  # in posterior sds; a row with a guard nearby takes a shorter one
_TOLERANCE = 0.01  # nats, in the sum over all rows of their largest errors
_TRIALS, _CHECKS = 32, 6


@np.errstate(all="ignore")
def tabulated(rows: Rows, counts: np.ndarray, mode: np.ndarray, factor: np.ndarray) -> Rows:
    """Return the rows as polynomials, or unchanged if no short ones are within the tolerance."""
    if not rows.elementwise or all(each.size == 1 for each in rows.predictors):
        return rows
    normals = np.random.default_rng(0).standard_normal((_TRIALS, factor.shape[1]))
    centre, *trials = (
        {each: each.value(theta[None]) for each in rows.predictors}
        for theta in (mode, *(mode + normals @ factor.T))
    )
    lead = max(rows.predictors, key=lambda each: each.size)
    mix = _mix(rows, lead, trials[:_CHECKS])
    origin, *positions = (
        reduce(np.add, map(np.multiply, mix, at.values()))[0] for at in (centre, *trials)
    )
    spread = np.sqrt(sum((x - origin) ** 2 for x in positions) / _TRIALS) + 1e-100

    radius = _REACHES[0] * spread
    for reach in (*_REACHES[1:], None):
        values = [rows.values({**centre, lead: centre[lead] + t * radius})[0] for t in _NODES]
        series = np.linalg.solve(chebyshev.chebvander(_NODES, len(_NODES) - 1), values)
        tails = weighted(np.cumsum(np.abs(series[::-1]), axis=0)[::-1], counts)
        is_enough = tails.sum(axis=1) < _TOLERANCE
        if is_enough[-2]:
            break
        if reach is None:
            return rows
        radius = np.where(tails[-2] < _TOLERANCE / len(counts), radius, reach * spread)

    series = np.where(counts > 0, series[: max(np.argmax(is_enough), 3)], 0)
    powers = _TO_POWERS[: len(series), : len(series)] @ series
    derivatives = [polynomial.polyder(powers, order) for order in range(3)]
    quick = rows.computed_by(_Series(rows, mix / radius, origin / radius, derivatives))
    errors = [weighted_sum(quick.values(at) - rows.values(at), counts) for at in trials[:_CHECKS]]
    return quick if np.all(np.abs(errors) < _TOLERANCE) else rows


def _mix(rows: Rows, lead: Predictor, trials: Sequence[At]) -> np.ndarray:
    """Return how far a unit of each predictor shifts the `lead`, supposing that is all it does."""
    if len(rows.predictors) == 1:
        return np.ones((1, lead.size))
    slopes = np.nan_to_num(np.hstack([np.broadcast_arrays(*rows.slopes(at)) for at in trials]))
    k = rows.predictors.index(lead)
    mix = np.nan_to_num((slopes * slopes[k]).sum(axis=1) / (slopes[k] ** 2).sum(axis=0))
    mix[k] = 1
    return mix


@dataclass(frozen=True)
class _Series:
    """Stands in for a ScalarFunction: a polynomial in t = Σ gains x − origin, while |t| ≤ 1."""

    exact: Rows
    gains: np.ndarray
    origin: np.ndarray
    derivatives: Sequence[np.ndarray]
    """The coefficients of the polynomial and of its first two derivatives, lowest power first."""

    def value(self, *x: np.ndarray) -> np.ndarray:
        t = self._position(x)
        return self._mended([self._horner(t, 0)], t, x, lambda at: [self.exact.values(at)])[0]

    def value_and_gradient(self, *x: np.ndarray) -> list[np.ndarray]:
        t = self._position(x)
        slope = self._horner(t, 1)
        found = [self._horner(t, 0), *(gain * slope for gain in self.gains)]
        return self._mended(found, t, x, lambda at: [self.exact.values(at), *self.exact.slopes(at)])

    def hessian_row(self, position: int, *x: np.ndarray) -> list[np.ndarray]:
        t = self._position(x)
        bend = self.gains[position] * self._horner(t, 2)
        found = [gain * bend for gain in self.gains]
        return self._mended(found, t, x, lambda at: self.exact.curvatures(at)[position])

    def _position(self, x: Sequence[np.ndarray]) -> np.ndarray:
        t = self.gains[0] * x[0]
        for gain, each in zip(self.gains[1:], x[1:], strict=True):
            t += gain * each
        t -= self.origin
        return t

    def _horner(self, t: np.ndarray, order: int) -> np.ndarray:
        *lower, highest = self.derivatives[order]
        total = np.broadcast_to(highest, t.shape).copy()
        for coefficient in reversed(lower):
            total *= t
            total += coefficient
        return total

    def _mended(
        self, found: list[np.ndarray], t: np.ndarray, x: Sequence[np.ndarray], exactly: Callable
    ) -> list[np.ndarray]:
        outside = np.flatnonzero(~((t.max(axis=1) <= 1) & (t.min(axis=1) >= -1)))
        for chosen in batches(outside, t.shape[1] * self.exact.n_nodes):
            at = {each: value[chosen] for each, value in zip(self.exact.predictors, x, strict=True)}
            for whole, part in zip(found, exactly(at), strict=True):
                whole[chosen] = part
        return found
