"""Rows that are suspect together. Leaving one out cannot judge them: they vouch for each other."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist

from pymc_postbayes.gp.training import Problem, State
from pymc_postbayes.gp.weighting import Rows, robust_sd

_NEIGHBOURS = 11
_SHORTEST_RUN = 3
_RUN_EVIDENCE = 8.0  # in nats: about what the best of all stretches gains by chance
_MOST_NOISE_LEFT = 25.0  # any more after the shift, and the gain came from some other outlier
_LEAST_JUMP = 4.0  # of a run, in predictive standard deviations


class Run(NamedTuple):
    gain: float  # the evidence for shifting it
    rows: np.ndarray
    beside: np.ndarray  # rejected neighbours that fit once it is shifted


def nearest(points: np.ndarray, size: int, among: np.ndarray | None = None) -> np.ndarray:
    """Return the positions of each point's nearest rows, of which it may itself be one."""
    rows = np.arange(len(points)) if among is None else np.flatnonzero(among)
    ranks = range(1, min(size, len(rows)) + 1)
    return rows[KDTree(points[rows]).query(points, list(ranks), eps=points.shape[1] // 6)[1]]


def lone_outliers(points: np.ndarray, problem: Problem) -> np.ndarray:
    """Mark rows far from their neighbours' median, for both the local and the usual spread."""
    lone = np.zeros(len(points), bool)
    for _ in range(3):  # an outlier can shield its neighbours until it is gone
        around = problem.y[nearest(points, _NEIGHBOURS, ~lone)]
        medians = np.median(around, axis=1)
        spreads = robust_sd(around - medians[:, None], axis=1)
        usual = np.median(spreads) if problem.informative.all() else 1.0
        lone |= np.abs(problem.y - medians) > 3 * np.maximum(spreads, usual)
    return lone


def structured_columns(X: np.ndarray, state: State) -> Iterator[tuple[int, float]]:
    """Yield the inputs along which neighbours' errors are correlated, with that correlation."""
    # Shuffling first keeps the order of the rows out of the order of equal inputs.
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~state.rows.rejected))
    errors = np.clip(state.errors[rows], -2, 2)
    for column, order in enumerate(np.argsort(X[rows], axis=0, kind="stable").T):
        correlation = errors[order[1:]] @ errors[order[:-1]] / (errors @ errors + 1e-9)
        if correlation > 3.3 / np.sqrt(len(rows)):
            yield column, correlation


def breaks(state: State, x: np.ndarray) -> np.ndarray:
    """Return how far each residual lies from those of its two neighbours on each side in x."""
    order, beside = np.argsort(x, kind="stable"), np.array([1, 1, 0, 1, 1], bool)
    windows = sliding_window_view(np.pad(state.residuals[order], 2, "reflect"), len(beside))
    return state.residuals - np.median(windows[:, beside], axis=1)[order.argsort()]


def longest_run(n: int) -> int:
    """Return the size above which rows that are shifted together are a feature of the function."""
    return min(max(12, int(0.15 * n)), n // 3)


def orderings(points: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    """Return orders in which a run is contiguous: by cluster in (x, y), and along each input."""
    clustered = leaves_list(linkage(pdist(np.column_stack([points, y])), "single"))
    return [clustered, *(np.argsort(points, axis=0).T if points.shape[1] <= 3 else [])]


def runs(state: State, orders: list[np.ndarray], points: np.ndarray) -> Iterator[Run]:
    """Yield the stretch of each order whose common shift gains most evidence, if it is a run."""
    n, inverse = len(state.alpha), state.factor.inverse()
    starts = np.arange(n)[:, None]
    ends = np.minimum(starts + np.arange(_SHORTEST_RUN, longest_run(n) + 1), n)
    for order in orders if ends.size else []:
        pull = np.r_[0, state.alpha[order].cumsum()]
        boxes = np.zeros((n + 1, n + 1))
        inverse.take(order, 0).take(order, 1).cumsum(1, out=boxes[1:, 1:])
        boxes.cumsum(0, out=boxes)
        corners = boxes.diagonal()
        stiffness = corners[ends] + corners[starts] - 2 * boxes[starts, ends]
        gains = _shift_gain(state, pull[ends] - pull[starts], stiffness)
        start, length = np.unravel_index(gains.argmax(), gains.shape)
        if gains[start, length] < _RUN_EVIDENCE:
            continue
        stretch = order[start : ends[start, length]]
        rows, beside = _outline(state, inverse, stretch[~state.rows.rejected[stretch]], points)
        if rows.any():
            yield Run(gains[start, length], rows, beside)


def _outline(
    state: State, inverse: np.ndarray, stretch: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a stretch's shifted rows if they form a run, and the good rows rejected beside it."""
    residuals = np.zeros(len(points))  # from a fit without the whole stretch
    block = inverse[np.ix_(stretch, stretch)]
    residuals[stretch] = np.linalg.solve(block, state.alpha[stretch])
    shift = np.average(residuals, weights=residuals**2)
    core = residuals / shift > 0.25
    if core.sum() < _SHORTEST_RUN or not is_run(core, residuals, points):
        return core & False, core & False
    near = core[nearest(points, _NEIGHBOURS)].any(axis=1) & state.rows.rejected
    share = (state.problem.y - state.factor.leave_one_out(state.rows.y - residuals)[0]) / shift
    return core | (near & (np.abs(share - 1) < 0.5)), near & (np.abs(share) < 0.5)


def strains(fitted: State, run: Run, absent: np.ndarray) -> bool:
    """Say whether the fitted kernel, too, would gain much from shifting a run, and then fit it.

    A kernel that can follow the rows without strain is left to: they may be a true subgroup.
    """
    # A fit hides the strain by rejecting the rows on either side of the jump.
    absent, state = absent & ~(run.rows | run.beside), fitted
    if (absent != fitted.rows.rejected).any():
        state = fitted.problem.at(fitted.theta, Rows.without(fitted.problem.y, absent)) or fitted
    pull, stiffness = state.alpha @ run.rows, state.factor.solve(1.0 * run.rows) @ run.rows
    gain = _shift_gain(state, pull, stiffness)
    noise_left = state.noise * np.exp(-2 * gain / state.rows.trust.sum())
    needed = max(1.5 * _RUN_EVIDENCE, run.rows.sum())  # a nat for each row, and more than chance
    return bool(gain > needed and noise_left < _MOST_NOISE_LEFT * fitted.noise)


def confirmed_runs(state: State, points: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the runs that a fit without them finds far off throughout, less their good rows."""
    sizes, is_out = np.abs(state.residuals), np.abs(state.errors) > state.limit()
    for group in rejected_groups(points, np.sign(state.residuals) * is_out):
        is_out[group] = group.sum() <= longest_run(len(points))  # if not, it is part of a plateau
    for run in state.problem.runs:
        is_far = sizes > np.median(sizes[run]) / 2
        is_off = is_out[run].mean() > 0.5 and is_far[run].mean() >= 0.85
        if is_off and stands_clear(run, state, points):
            yield run & (is_far | is_out)


def stands_clear(group: np.ndarray, state: State, points: np.ndarray) -> bool:
    """Say whether rows are off by more than the function varies there, unlike the tip of a peak."""
    around = KDTree(points[~group]).query(points[group], min(_NEIGHBOURS, np.sum(~group)))[1]
    variation = state.predictions[0][~group][np.unique(around)].std()
    return bool(np.median(np.abs(state.residuals[group])) > variation)


def _shift_gain(state: State, pull: np.ndarray, stiffness: np.ndarray) -> np.ndarray:
    shift = pull / np.maximum(stiffness, 1e-4 * state.scale)
    left = np.maximum(1 - shift * pull / state.misfit, 1e-9)  # the share of the misfit that remains
    jumps = shift**2 > _LEAST_JUMP**2 * np.median(state.predictions[1]) * left
    return -state.rows.trust.sum() / 2 * np.log(left) * jumps


def chance_size(side: np.ndarray) -> float:
    """Return how many rejected rows on one side are unlikely to be neighbours by chance."""
    share = max(np.mean(side > 0), np.mean(side < 0))
    return max(4, 1.5 * np.log(len(side)) / -np.log(min(share, 0.5)))


def rejected_groups(
    points: np.ndarray, side: np.ndarray, fewest: float | None = None
) -> Iterator[np.ndarray]:
    """Yield sets of neighbouring rejected rows: by default, those too large to have met by chance.

    `side` is the sign of a rejected row's residual, and 0 for any other row.
    """
    if not side.any():
        return
    n = len(points)
    near = nearest(points, _NEIGHBOURS)
    rows = np.broadcast_to(np.arange(n)[:, None], near.shape)
    lengths = np.linalg.norm(points[rows] - points[near], axis=-1) + 1e-12
    # The spanning tree bridges the gaps that uneven spacing leaves between nearest neighbours.
    tree = minimum_spanning_tree(_graph(lengths.ravel(), rows.ravel(), near.ravel(), n)).tocoo()
    i, j = np.r_[rows[:, :4].ravel(), tree.row], np.r_[near[:, :4].ravel(), tree.col]
    linked = side[i] * side[j] > 0
    labels = connected_components(_graph(np.ones(linked.sum()), i[linked], j[linked], n), False)[1]
    for label in np.flatnonzero(np.bincount(labels) >= (fewest or chance_size(side))):
        yield labels == label


def is_run(group: np.ndarray, residuals: np.ndarray, points: np.ndarray) -> bool:
    """Tell a run of outliers from a peak, whose flanks lead up to it, and from a change of level.

    A group that reaches the end of an input's range jumps only once, so it must be shorter. If
    that input has two values, the group is a category.
    """
    sizes, inside = np.abs(residuals[group]), points[group]
    low, high = points.min(0), points.max(0)
    at_end = (inside.min(0) == low) != (inside.max(0) == high)
    binary = ((points == low) | (points == high)).all(0)
    fills = (points == inside[0]).sum(0) < 1.5 * group.sum()
    if (binary & at_end & fills).any():
        return False
    limit = longest_run(len(group))
    if points.shape[1] == 1 and at_end.all():
        limit //= 2
    return group.sum() <= limit and np.quantile(sizes, 0.1) > 0.5 * np.quantile(sizes, 0.9)


def _graph(values: np.ndarray, i: np.ndarray, j: np.ndarray, n: int) -> coo_array:
    return coo_array((values, (i.astype(np.int32), j.astype(np.int32))), (n, n))
