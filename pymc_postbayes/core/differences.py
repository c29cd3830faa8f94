"""Second derivatives of a loss on whole arrays, whose graphs would take minutes to derive."""

from collections.abc import Callable, Sequence

import numpy as np

from pymc_postbayes.core.sums import batches, weighted_sum


@np.errstate(all="ignore")
def central_differences(
    pullback: Callable[..., Sequence[np.ndarray]],
    x: Sequence[np.ndarray],
    tangents: Sequence[np.ndarray],
    weights: np.ndarray,
    is_quadratic: bool,
    entries: int,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Differentiate the rows, and their weighted sum's gradient, along each row of the tangents.

    The steps are refined to a small fraction of the distance over which the rows' losses change.
    One evaluation works on so many `entries`.
    """
    size = len(tangents[0])
    steps, pending = np.full(size, 1.0 if is_quadratic else 1e-4), np.arange(size)
    rows, *slopes = results = [np.empty((size, a.shape[1])) for a in (weights, *tangents)]
    for _ in range(1 if is_quadratic else 6):
        for chosen in batches(pending, 2 * entries):
            step, half = steps[chosen, None], len(chosen)
            moves = [np.r_[step * t[chosen], -step * t[chosen]] for t in tangents]
            found = pullback(*map(np.add, x, moves), *x[len(moves) :], cotangent=weights)
            for whole, both in zip(results, found, strict=True):
                whole[chosen] = (both[:half] - both[half:]) / (2 * step)
        bend = np.abs(sum(map(np.vecdot, tangents, slopes)))
        # The distance over which a typical row's slope changes by its own size.
        wanted = 1e-4 * weighted_sum(np.abs(rows), weights[0]) / bend
        wanted = np.where(np.isfinite(bend), wanted, steps / 1e3)
        is_off = np.abs(np.log(wanted / steps)) > np.log(30)
        pending = np.flatnonzero(is_off & (wanted > 0) & np.isfinite(wanted))
        steps[pending] = wanted[pending]
    return rows, slopes
