"""Finding narrow peaks among the rejected rows.

A stationary kernel that suits the rest of a function is surprised by every row of a narrow peak, so
it cannot tell them from outliers. Their shape can: they lie on one bell, with rows on its flanks.
"""

import numpy as np
from scipy.spatial.distance import cdist

from pymc_postbayes.gp.groups import chance_size, rejected_groups
from pymc_postbayes.gp.training import State

_FEWEST_REJECTED, _MOST_REJECTED = 2, 24  # the kernel itself can follow a peak of more rows
_FEWEST_ROWS, _LEAST_SHARE = 5, 0.6  # of the rows under the bell, which must lie on it
_FOOT, _SLACK = 0.1, 0.2  # shares of the height: where a bell ends, and how far a row may miss it
_FLANK_ROWS = 1.5  # what a bell must explain beyond a common shift
_WIDTHS = np.geomspace(1 / 24, 1 / 3, 10)  # shares of the neighbourhood's radius
_CENTRAL_ROWS = 8


def narrow_peaks(state: State, points: np.ndarray) -> np.ndarray:
    """Mark the rows of the bell-shaped peaks and dips that a fit rejects, in whole or in part."""
    side, found = np.sign(state.residuals) * state.rows.rejected, np.zeros(len(points), bool)
    if not side.any():
        return found
    fewest = max(_FEWEST_ROWS, chance_size(side))
    for group in rejected_groups(points, side, max(_FEWEST_REJECTED, fewest - 4)):
        if group.sum() <= _MOST_REJECTED:
            rows = _peak_rows(group, state, points)
            found[rows] |= len(rows) >= fewest and group[rows].sum() >= _FEWEST_REJECTED
    return found


def _peak_rows(group: np.ndarray, state: State, points: np.ndarray) -> np.ndarray:
    """Measure the rows near a group from a parabola through the outer ones, and seek a bell."""
    offsets = points - np.median(points[group], axis=0)
    distances = np.linalg.norm(offsets, axis=1)
    near = np.argsort(distances)[: (20 + 2 * group.sum()) * points.shape[1]]
    offsets, inside, y = (
        offsets[near] / (distances[near[-1]] or 1),
        group[near],
        state.problem.y[near],
    )
    basis = np.column_stack([np.ones(len(near)), offsets, offsets**2])
    rim = (np.arange(len(near)) >= 0.4 * len(near)) & ~state.rows.rejected[near]
    if rim.sum() <= 2 * basis.shape[1] or not inside.any():
        return near[:0]
    miss = np.median(state.residuals[group])
    heights = np.sign(miss) * (y - basis @ np.linalg.lstsq(basis[rim], y[rim])[0])
    slack = _SLACK * np.median(heights[inside]) + 2 * np.sqrt(state.noise)
    # Rows that are only a little off the fit are outliers on a crest, and not the crest itself.
    if not 0 < slack < abs(miss):
        return near[:0]
    tops = np.quantile(heights[inside], [0.2, 0.4, 0.6, 0.8, 1], method="nearest")
    return near[_on_bell(offsets, heights / slack, tops[:, None] / slack, inside)]


def _on_bell(
    offsets: np.ndarray, heights: np.ndarray, tops: np.ndarray, inside: np.ndarray
) -> np.ndarray:
    """Mark the rows within 1 of the best bell, if it explains most rows under it and no shift does.

    The rows are in order of their `offsets`, which are at most 1 long. `inside` is the group.
    """

    def misses(curves: np.ndarray | float) -> np.ndarray:
        return np.minimum(np.abs(heights - curves), 1) ** 2

    inner = offsets[:_CENTRAL_ROWS]
    centres = ((inner[:, None] + inner) / 2)[np.triu_indices(len(inner))]
    shapes = np.exp(-cdist(centres, offsets, "sqeuclidean") / (2 * _WIDTHS[:, None, None] ** 2))
    bells = (tops[..., None, None] * shapes).reshape(-1, len(heights))
    bell = bells[misses(bells).sum(axis=1).argmin()]
    under = bell > _FOOT * bell.max()
    on, judged = under & (misses(bell) < 1), under | inside  # other outliers say nothing here
    shifted = (np.minimum(misses(tops), misses(0.0)) @ judged).min()
    is_peak = misses(bell) @ judged < shifted - _FLANK_ROWS
    return on & (is_peak and on.sum() >= _LEAST_SHARE * under.sum())
