"""Weighted sums over rows, in which a row of weight zero counts for nothing."""

from collections.abc import Sequence

import numpy as np

from pymc_postbayes.core.predictor import Predictor, gram

_BATCH_ENTRIES = 2**15  # few enough for a batch's arrays to stay in the processor's cache


def batches(items: np.ndarray, entries: int) -> list[np.ndarray]:
    """Split items along their first axis, when each makes arrays of so many `entries`."""
    step = max(_BATCH_ENTRIES // entries, 1)
    return [items[start : start + step] for start in range(0, len(items), step)]


def add_gram(
    hessian: np.ndarray,
    theta: np.ndarray,
    predictors: Sequence[Predictor],
    entries: Sequence[Sequence[np.ndarray]] | np.ndarray,
    weights: np.ndarray,
) -> None:
    """Add Σ_i weights_i A_iᵀ M_i A_i, where A_i is row i's Jacobian and M_i its `entries`."""
    for i, left in enumerate(predictors):
        for j, right in enumerate(predictors[i:], start=i):
            scale = weighted(np.ravel(entries[i][j]), weights)
            block = gram(left.jacobian(theta), scale, right.jacobian(theta))
            hessian[np.ix_(left.index, right.index)] += block
            if i != j:
                hessian[np.ix_(right.index, left.index)] += block.T


def weighted(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Multiply, so that a row of weight zero gives zero even where its value has overflowed."""
    with np.errstate(all="ignore"):
        product = values * weights
        flat = np.ravel(product, "K")  # a dot product is the quickest way to see every entry
        return product if np.isfinite(flat @ flat) else np.where(weights == 0, 0, product)


def weighted_sum(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum `weighted` values over the last axis."""
    with np.errstate(all="ignore"):
        if np.shape(values)[-1:] == weights.shape[-1:]:
            total = np.vecdot(values, weights)
            if np.isfinite(total).all():
                return total
        return weighted(values, weights).sum(axis=-1)
