"""The changes that stand out in a series that wanders.

To the recursion, a random walk or a smooth curve is one segment however it turns, and a change in
the size of its steps is a changepoint however small they are. Someone who looks at the plot sees
the reverse. So such a series is also cut into straight lines, under a generalised posterior whose
learning rate makes the whole series count as a fixed number of points.
"""

from itertools import pairwise

import numpy as np
from scipy import ndimage
from scipy.linalg import solve_triangular

from pymc_postbayes.changepoint.lines import Lines, filled, place_bends
from pymc_postbayes.graphs.jit import kernel
from pymc_postbayes.graphs.simd import log
from pymc_postbayes.graphs.views import borrow

_WANDERING = 0.25  # the share of points in unsteady segments from which a series is outlined
_POINTS = 70  # the series counts as this many
_FLOOR = 0.2  # a misfit below this share of the series' variance is hardly seen
# The price in nats of a change, of one that the recursion found too, and of a slope.
_CHANGE, _SUPPORTED, _SLOPE = 7.0, 2.8, 4.5
_DISREGARD = 0.95  # the share of those prices that is ignored in placing a change
_RESTLESS = 0.2  # how fast the learning rate falls as local wander grows against the whole range
_MANY, _MOSTLY = 5, 0.75  # if this share of many changes is beyond doubt, the series moves in steps
_VIEW = 250  # a jump is compared with this many points on each side
_MOST_CANDIDATES = 400


def revise(
    z: np.ndarray, weights: np.ndarray, changes: np.ndarray, period: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the changes that stand, their best places, and the outline's chance of each start."""
    x = np.column_stack([_tamed(*pair) for pair in zip(z.T, weights.T, strict=True)])
    lines = [Lines.through(column, changes, period) for column in x.T]
    steady = np.all([fit.steady for fit in lines], axis=0)
    unsteady, probability = np.repeat(~steady, np.diff([0, *changes, len(x)])), np.zeros(len(x))
    if unsteady.mean() > _WANDERING:
        changes, probability = _outline(x, changes, lines, unsteady)
        lines = [Lines.through(column, changes, period) for column in x.T]
    return changes, place_bends(x, changes, lines), probability


def _outline(
    x: np.ndarray, changes: np.ndarray, lines: list[Lines], unsteady: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Keep the changes that are beyond doubt, and cut each stretch between them into lines."""
    shape, seen = np.column_stack([_shape(column) for column in x.T]), ~np.isnan(x)
    gaps = np.array([fit.gaps(changes) for fit in lines])
    jumps = _jumps(shape, changes, gaps.T > 2)
    settled = np.array([fit.settled[:-1] & fit.settled[1:] for fit in lines])
    firm = settled.all(axis=0) | (settled & (gaps > 1.5)).any(axis=0) | (jumps > 1)
    probability = np.zeros(len(x))
    if len(changes) >= _MANY and firm.mean() >= _MOSTLY:
        return changes, probability

    price = np.full(len(x), np.inf)
    price[:: max(len(x) // _MOST_CANDIDATES, min(len(x) // 150, 2)) + 1] = _CHANGE
    price[~unsteady | ~seen.any(axis=1)] = np.inf
    price[changes[~firm][np.argsort(-jumps[~firm])[:_MOST_CANDIDATES]]] = _SUPPORTED

    rates, found = _learning_rates(shape, seen), list(changes[firm])
    for start, stop in pairwise([0, *changes[firm], len(x)]):
        part = slice(start, stop)
        inner = 1 + np.flatnonzero(np.isfinite(price[part][1:]))
        if len(inner):
            at = np.concatenate([[0], inner, [stop - start]])
            cost = _costs(shape[part], seen[part], at, rates, max(3, len(x) // 50))
            cost[1:-1] += price[part][inner, None]
            if (chosen := _cheapest_path(cost)).any():
                found.extend(start + at[_settle(cost, chosen, price[part][inner])])
                probability[start + inner] = _visits(cost)[1:-1]
    return np.sort(np.array(found, dtype=int)), probability


def _tamed(z: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Pull each outlier in between the good values on either side of it."""
    good, bad = np.flatnonzero(weights > 0.5), np.flatnonzero(weights <= 0.5)
    tamed = z.copy()
    if len(good):
        after = np.searchsorted(good, bad)
        sides = z[good[np.maximum(after - 1, 0)]], z[good[np.minimum(after, len(good) - 1)]]
        tamed[bad] = np.clip(z[bad], np.minimum(*sides), np.maximum(*sides))
    return tamed


def _shape(x: np.ndarray) -> np.ndarray:
    """Return a column without its last spikes or gaps, with mean 0 and sd 1."""
    smooth = ndimage.median_filter(filled(x), 3, mode="mirror")
    return (smooth - smooth.mean()) / (smooth.std() or 1.0)


def _jumps(shape: np.ndarray, changes: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """Return a size that exceeds 1 for a jump far beyond both the steps and the spread nearby.

    Less is asked of one that is clean, in that the lines on either side are far apart there.
    """
    sizes = np.empty(len(changes))
    for i, change in enumerate(changes):
        view = shape[max(change - _VIEW, 0) : change + _VIEW]
        jump = np.abs(
            shape[change : change + 2].mean(0) - shape[max(change - 2, 0) : change].mean(0)
        )
        usual = np.maximum(view.std(0), 8 * np.abs(np.diff(view, axis=0)).mean(0))
        sizes[i] = np.max(jump / (usual * np.where(clean[i], 0.3, 1) + 1e-12))
    return sizes


def _learning_rates(shape: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Return each column's rate, which is lower if its local wander would explain its range."""
    size, columns = shape.shape
    lag = max(size // 30, min(3, (size - 1) // 2))
    bends = np.abs(shape[2 * lag :] - 2 * shape[lag:-lag] + shape[: -2 * lag])
    # The variance that a random walk with such bends would gain over the whole series.
    walk = (1.4826 * np.median(bends, axis=0)) ** 2 / 2 * size / lag
    # Columns tend to move together, so any number of them counts for at most two.
    points = _POINTS * 2 / (columns + 1) / np.maximum(_RESTLESS * walk, 1)
    return points / np.maximum(seen.sum(0), _POINTS // 4)


def _costs(
    shape: np.ndarray, seen: np.ndarray, at: np.ndarray, rates: np.ndarray, shortest: int
) -> np.ndarray:
    """Return the loss of the better of a level and a line, between each two candidates."""
    t = np.linspace(-1, 1, len(shape))
    cost = np.where(at - at[:, None] >= min(shortest, at[-1]), 0.0, np.inf)
    for x, there, rate in zip(shape.T, seen.T, rates, strict=True):
        terms = there * np.array([np.ones(len(x)), t, x, t * t, t * x, x * x])
        sums = np.zeros((6, len(at)))
        sums[:, 1:] = np.add.reduceat(terms, at[:-1], axis=1).cumsum(1)
        _add_losses(cost, sums, rate, _SLOPE * 2 / (len(rates) + 1))
    return cost


@kernel
def _add_losses(cost: np.ndarray, sums: np.ndarray, rate: float, slope_price: float) -> None:
    """Add one column's losses, from its running sums of 1, t, x, t², tx and x²."""
    cost, sums = borrow((cost, sums))
    for i in range(len(cost)):
        for j in range(i + 1, len(cost)):
            n, t, x = sums[0, j] - sums[0, i], sums[1, j] - sums[1, i], sums[2, j] - sums[2, i]
            share = 1 / max(n, 1.0)
            tt, tx = (
                sums[3, j] - sums[3, i] - t * t * share,
                sums[4, j] - sums[4, i] - t * x * share,
            )
            flat = max(sums[5, j] - sums[5, i] - x * x * share, 0.0)
            sloped = max(flat - tx * tx / (abs(tt) + 1e-12), 0.0)
            level = rate / 2 * n * log(1 + flat * share / _FLOOR)
            line = rate / 2 * n * log(1 + sloped * share / _FLOOR)
            cost[i, j] += min(level, line + slope_price)


def _cheapest_path(cost: np.ndarray) -> np.ndarray:
    """Return which candidates lie on the cheapest way from the first to the last, but for those."""
    before, on_path = np.zeros(len(cost), np.intp), np.zeros(len(cost), bool)
    best = np.full(len(cost), np.inf)
    _relax(cost, best, before)
    j = len(cost) - 1
    while j := before[j]:
        on_path[j] = True
    return on_path


@kernel
def _relax(cost: np.ndarray, best: np.ndarray, before: np.ndarray) -> None:
    cost, best, before = borrow((cost, best, before))
    best[0] = 0.0
    for i in range(len(cost)):
        for j in range(i + 1, len(cost)):
            if best[i] + cost[i, j] < best[j]:
                best[j], before[j] = best[i] + cost[i, j], i


def _settle(cost: np.ndarray, chosen: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """Move each change to its best place between its neighbours, with less regard for its price.

    That the recursion found a change nearby says much about whether there is one, but little about
    where the lines turn.
    """
    path = np.array([0, *np.flatnonzero(chosen), len(cost) - 1])
    for i in range(1, len(path) - 1):
        through = cost[path[i - 1], 1:-1] + cost[1:-1, path[i + 1]]
        path[i] = 1 + np.argmin(through - _DISREGARD * prices)
    return path[1:-1]


def _visits(cost: np.ndarray) -> np.ndarray:
    """Return the probability that a path passes each candidate, if its odds are exp(−cost)."""
    system, ends = -np.exp(-cost), np.zeros((2, len(cost)))
    ends[0, 0] = ends[1, -1] = 1
    forward = solve_triangular(system, ends[0], trans="T", unit_diagonal=True)
    backward = solve_triangular(system, ends[1], unit_diagonal=True)
    return forward * backward / backward[0]
