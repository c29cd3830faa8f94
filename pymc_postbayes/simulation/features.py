"""Features whose inner product is the kernel, so that the data enter only through their mean."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from scipy import linalg, spatial

from pymc_postbayes.core.kernels import Kernel

_MAX_LANDMARKS, _MAX_PAIRED = 300, 1000
_DETAIL = 0.04  # Normal data have 0.0001, Laplace data 0.01 and three separate modes about 0.15
_CELLS = 16  # to a bandwidth, within each of which scalar values are merged


@dataclass(frozen=True)
class Features:
    """The Nyström features φ(x) = k(x, landmarks) @ mixing, for points in the kernel's unit.

    Points have their components on the first axis.
    """

    kernel: Kernel
    landmarks: np.ndarray
    mixing: np.ndarray

    @classmethod
    def spanning(cls, kernel: Kernel, pool: np.ndarray) -> "Features":
        """Draw each landmark in proportion to what the others leave of a point's kernel."""
        rng, height = np.random.default_rng(0), kernel(np.zeros(1))[0]
        pool = pool[:, np.isfinite(pool).all(axis=0)]
        left = np.full(pool.shape[1], height)
        factor = np.zeros((_MAX_LANDMARKS, len(left)))
        chosen: list[int] = []
        tolerance = height * (1e-4 if len(pool) == 1 else 3e-3)
        while len(chosen) < _MAX_LANDMARKS and left.mean() > tolerance:
            k, pivot = len(chosen), rng.choice(len(left), p=left / left.sum())
            column = kernel.between(pool, pool[:, pivot, None]) - factor[:k, pivot] @ factor[:k]
            factor[k] = column / np.sqrt(left[pivot])
            left = left - factor[k] ** 2
            left[left < tolerance / 10] = 0  # a landmark so near others would spoil the inverse
            chosen.append(pivot)
        root = np.triu(factor[: len(chosen), chosen])
        return cls(kernel, pool[:, chosen], linalg.solve_triangular(root, np.eye(len(chosen))))

    def mean(self, points: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Return the mean feature of points of shape (component, *batch, point)."""
        return mean_kernel(self.kernel, points, weights, self.landmarks) @ self.mixing


def mean_kernel(
    kernel: Kernel, points: np.ndarray, weights: np.ndarray | None, targets: np.ndarray
) -> Any:
    """Return the mean over `points`, of shape (component, *batch, point), of k at each target."""
    weights = np.ones(points.shape[-1]) if weights is None else weights
    if points.size == points.shape[-1] > 500:
        merged, weights = _merged(points.ravel(), weights, min(kernel.lengths) / _CELLS)
        points = merged.reshape(*points.shape[:-1], -1)
    weights = weights / weights.sum()
    targets = np.expand_dims(targets, tuple(range(1, points.ndim)))
    step = max(2**17 // (points[0, ..., 0].size * targets.shape[-1]), 1)
    with np.errstate(all="ignore"):
        return sum(
            weights[k : k + step] @ kernel.between(points[..., k : k + step, None], targets)
            for k in range(0, len(weights), step)
        )


def _merged(values: np.ndarray, weights: np.ndarray, width: float) -> tuple[Any, Any]:
    """Replace the values within each cell by their mean, which changes k by under 1 in 5000."""
    order = np.argsort(values)
    values, weights = np.clip(values[order], -1e100, 1e100), weights[order]
    starts = np.flatnonzero(np.diff(np.floor(values / width), prepend=-np.inf))
    totals = np.add.reduceat(weights, starts)
    return np.add.reduceat(values * weights, starts) / np.maximum(totals, 1e-300), totals


def subsample(points: np.ndarray, counts: np.ndarray, size: int) -> np.ndarray:
    """Take rows in proportion to their counts, in a way that their order does not affect."""
    order = np.lexsort(points)
    positions = (np.arange(size) + 0.5) / size * counts.sum()
    return points[:, order[np.searchsorted(np.cumsum(counts[order]), positions)]]


def resolving_lengths(points: np.ndarray, counts: np.ndarray) -> tuple[float, ...]:
    """Return bandwidths from 1 down to the narrowest mode's scale, for points in their unit."""
    sample = subsample(points, counts, int(np.clip(counts.sum(), 2, _MAX_PAIRED)))
    distances = spatial.distance.pdist(np.clip(sample.T, -1e150, 1e150))
    normal = np.divide(*scipy.stats.chi.ppf([0.05, 0.5], len(points)))
    finest = np.quantile(distances[distances > 0], 0.05) / normal if len(distances) > 100 else 1
    if finest > 0.5 and not (len(sample) == 1 and _has_detail(sample[0])):
        return (1.0,)
    return tuple(x for x in 3.0 ** -np.arange(5) if x > min(finest, 1) / 6)


def _has_detail(values: np.ndarray) -> bool:
    """Say whether values have more power at frequencies that the kernel misses than one mode has.

    Separate modes of similar height leave the small distances no commoner than a single mode does.
    """
    waves = np.exp(1j * np.linspace(2.5, 6, 15)[:, None] * np.clip(values, -1e9, 1e9))
    return bool(np.mean(np.abs(waves.mean(axis=1)) ** 2) > _DETAIL + 4 / len(values))


def robust_scales(points: np.ndarray, counts: np.ndarray, name: str) -> np.ndarray:
    """Return a unit for each component, in which the median distance between rows is 1."""
    sample = subsample(points, counts, int(np.clip(counts.sum(), 2, _MAX_PAIRED)))
    is_whole = np.all(sample == np.round(sample))

    def median_distance(x: np.ndarray) -> float:
        distances = spatial.distance.pdist(np.clip(x.T, -1e150, 1e150))
        # Ties are usual among counts, and say nothing of the scale.
        distances = distances[distances > 0] if is_whole else distances
        return float(np.median(distances)) if len(distances) else 0.0

    scales = np.array([median_distance(x[None]) for x in sample])
    if not scales.all():
        share = scipy.stats.mode(sample[np.argmin(scales)]).count / sample.shape[1]
        raise ValueError(
            f"The data of '{name}' are so tied that their bandwidth is 0: {share:.0%} of the rows "
            "have the same value. Give pb.MMD a bandwidth, in the units of the data."
        )
    return scales * median_distance(sample / scales[:, None])
