"""Balls of distributions on a finite support, each with the dual of its worst expected cost."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy import optimize, special
from scipy.linalg import lapack
from scipy.spatial import distance

from pymc_postbayes.core.inputs import as_floats
from pymc_postbayes.core.memory import check_memory

_RANK_TOLERANCE = 1e-10  # of the kernel's diagonal, which is 1
_MEDIAN_POINTS = 500


class Ball(Protocol):
    """A set of distributions q around the probabilities `centre`."""

    def dual(self, costs: Any) -> tuple[Any, list[Any]]:
        """Return an objective and constraints whose minimum is max_q q·costs."""

    def certify(self, costs: np.ndarray) -> tuple[np.ndarray, float]:
        """Once those are solved, return the worst q, and the dual's bound on any q·costs."""


class Simplex:
    """Every distribution on the support, which is what a large enough ball holds."""

    def dual(self, costs: Any) -> tuple[Any, list[Any]]:
        return costs.max(), []

    def certify(self, costs: np.ndarray) -> tuple[np.ndarray, float]:
        return 1.0 * (np.arange(len(costs)) == np.argmax(costs)), float(costs.max())


@dataclass
class MMDBall:
    """|Fᵀ(q − p)| ≤ radius, where F Fᵀ is the kernel matrix and p the `centre`.

    The dual is the least g + pᵀFγ + radius |γ| with costs ≤ g + Fγ.
    """

    centre: np.ndarray
    radius: float
    features: np.ndarray

    def dual(self, costs: Any) -> tuple[Any, list[Any]]:
        import cvxpy as cp

        level, self._slope = cp.Variable(), cp.Variable(self.features.shape[1])
        self._cover = costs <= level + self.features @ self._slope
        mean = (self.centre @ self.features) @ self._slope
        return level + mean + self.radius * cp.norm(self._slope), [self._cover]

    def certify(self, costs: np.ndarray) -> tuple[np.ndarray, float]:
        worst = np.maximum(self._cover.dual_value, 0)
        step = worst / worst.sum() - self.centre
        # Rounding may have left the solver's multipliers just outside the ball.
        step *= self.radius / max(np.linalg.norm(step @ self.features), self.radius)
        slope = np.asarray(self._slope.value)
        cover = self.features @ slope
        bound = np.max(costs - cover) + self.centre @ cover
        return self.centre + step, float(bound + self.radius * np.linalg.norm(slope))


@dataclass
class KLBall:
    """KL(q ‖ p) ≤ radius. The dual is the least γ radius + γ log Σ p exp(costs / γ)."""

    centre: np.ndarray
    radius: float

    def dual(self, costs: Any) -> tuple[Any, list[Any]]:
        import cvxpy as cp

        size = len(self.centre)
        level, gamma = cp.Variable(), cp.Variable(nonneg=True)
        cover, tilted = cp.Variable(size), cp.Variable(size)
        cones = cp.ExpCone(cover - level, gamma * np.ones(size), tilted)
        return level + self.radius * gamma, [costs <= cover, cones, self.centre @ tilted <= gamma]

    def certify(self, costs: np.ndarray) -> tuple[np.ndarray, float]:
        top, spread = costs.max(), np.ptp(costs)
        is_top = costs >= top - 1e-12 * spread
        if self.radius >= -np.log(self.centre @ is_top):
            return self.centre * is_top / (self.centre @ is_top), float(top)

        def tilt(log_gamma: float) -> np.ndarray:
            return np.log(self.centre) + (costs - top) / (spread * np.exp(log_gamma))

        def excess(log_gamma: float) -> float:
            return (
                special.rel_entr(special.softmax(tilt(log_gamma)), self.centre).sum() - self.radius
            )

        best = optimize.brentq(excess, -40, 40) if excess(40) < 0 else 40
        bound = top + spread * np.exp(best) * (self.radius + special.logsumexp(tilt(best)))
        return special.softmax(tilt(best)), float(bound)


def kernel_features(
    points: np.ndarray, centre: np.ndarray, bandwidth: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return F, with F Fᵀ the Gaussian kernel's matrix on the points, and the bandwidths used."""
    flat = points.reshape(len(points), -1)
    check_memory(2 * len(flat) ** 2, "The kernel matrix of the scenarios", "Use fewer of them.")
    if isinstance(bandwidth, str) and bandwidth == "auto":
        lengths = _median_lengths(flat, centre)
    else:
        lengths = as_floats(bandwidth, "bandwidth").ravel()
        if len(lengths) not in (1, flat.shape[1]) or not np.all((lengths > 0) & (lengths < np.inf)):
            raise ValueError(
                'bandwidth must be "auto", a positive number, or one for each entry of a scenario.'
            )
    scaled = (flat - centre @ flat) / lengths
    gram = distance.cdist(scaled, scaled, "sqeuclidean")
    np.exp(np.multiply(gram, -0.5, out=gram), out=gram)
    # The matrix is numerically singular, so a Cholesky factor needs pivots, and has few columns.
    factor, pivots, rank, _ = lapack.dpstrf(gram.T, _RANK_TOLERANCE, lower=1, overwrite_a=True)
    return np.tril(factor[:, :rank])[np.argsort(pivots)], lengths


def _median_lengths(points: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return the median distance between scenarios, with each coordinate in its own units."""
    sds = np.sqrt(centre @ (points - centre @ points) ** 2)
    sds = np.where(np.ptp(points[centre > 0], axis=0) > 0, sds, 1.0)
    points, masses = points[centre > 0], centre[centre > 0]
    if len(points) > _MEDIAN_POINTS:  # evenly spread by probability, so few give the same median
        chosen = masses.cumsum().searchsorted(np.arange(0.5, _MEDIAN_POINTS) / _MEDIAN_POINTS)
        chosen, masses = np.unique(chosen, return_counts=True)
        points = points[chosen]
    gaps = distance.pdist(points / sds)
    if not len(gaps):
        return sds
    pairs = distance.squareform(np.outer(masses, masses), checks=False)
    return sds * np.quantile(gaps, 0.5, weights=pairs, method="inverted_cdf")
