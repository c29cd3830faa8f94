"""The collapsed variational GP, in which A = ΦᵀΦ + diag(R) and Φ = chol(K_uu)⁻¹ K_uf."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
from scipy.cluster.vq import vq
from scipy.linalg import blas, cho_solve, cholesky, solve_triangular

from pymc_postbayes.gp.kernels import Block, Kernel

_RELATIVE_JITTER = 1e-8
_CHUNK_ENTRIES = 2**21
_LLOYD_STEPS = 8

_lower = partial(solve_triangular, lower=True, check_finite=False)


class Sparse:
    """Factorises A for one set of inputs and inducing points, at any hyperparameters."""

    def __init__(self, kernel: Kernel, X: np.ndarray, Z: np.ndarray) -> None:
        self.blocks_at = kernel.between(Z), kernel.between(Z, X), kernel.diagonal(X)

    def factor(self, theta: np.ndarray, noise: np.ndarray) -> "SparseFactor":
        inducing, cross, diagonal = (block_at(theta) for block_at in self.blocks_at)
        return SparseFactor(inducing, cross, diagonal, noise)


class SparseFactor:
    """The counterpart of `DenseFactor`, with P = I + Φ R⁻¹ Φᵀ."""

    def __init__(self, inducing: Block, cross: Block, diagonal: Block, noise: np.ndarray) -> None:
        self.inducing, self.cross, self.diagonal, self.noise = inducing, cross, diagonal, noise
        self.prior_root = _prior_root(inducing.values, None)
        self.features = _whiten(self.prior_root, cross.values)
        self.unexplained = np.maximum(diagonal.values - _column_squares(self.features), 0)
        scaled = self.features / np.sqrt(noise)
        self.precision = np.eye(len(scaled)) + scaled @ scaled.T
        self.root = cholesky(self.precision, lower=True, check_finite=False)
        per_row = np.log(noise) + self.unexplained / noise
        self.complexity = np.log(self.root.diagonal()).sum() + per_row.sum() / 2

    @cached_property
    def _variance(self) -> np.ndarray:
        return _column_squares(_whiten(self.root, self.features))

    def solve(self, v: np.ndarray) -> np.ndarray:
        coefficients = cho_solve((self.root, True), self.features @ (v.T / self.noise).T)
        return ((v - self.features.T @ coefficients).T / self.noise).T

    def leave_one_out(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fitted = z - self.noise * self.solve(z)
        mean, variance = _remove(fitted, self._variance, z, self.noise)
        return mean, variance + self.unexplained

    def push(self, alpha: np.ndarray) -> np.ndarray:
        """Interpolate (∂K/∂θ) α from its values at the inducing points."""
        return self.features.T @ _lower(self.prior_root, self.cross.push(alpha))

    def evidence_gradient(self, alpha: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        identity, noise = np.eye(len(self.root)), self.noise
        unwhiten = partial(_lower, self.prior_root, trans="T")
        coefficients, covariance = self.features @ alpha, cho_solve((self.root, True), identity)
        by_cross = unwhiten(covariance - identity) @ self.features
        by_cross /= noise
        by_cross -= np.outer(unwhiten(coefficients), alpha)
        inner = np.outer(coefficients, coefficients) + self.precision + covariance - 2 * identity
        by_inducing = unwhiten(unwhiten(inner).T) * (1 + _RELATIVE_JITTER * identity) / 2
        by_theta = (
            self.cross.pull(by_cross)
            + self.inducing.pull(by_inducing)
            + self.diagonal.pull(0.5 / noise)
        )
        return by_theta, (1 / noise - (self._variance + self.unexplained) / noise**2 - alpha**2) / 2


class SparsePosterior:
    """The counterpart of `DensePosterior`. It reads the rows in chunks."""

    def __init__(
        self,
        kernel: Kernel,
        theta: np.ndarray,
        X: np.ndarray,
        z: np.ndarray,
        noise: np.ndarray,
        Z: np.ndarray,
        jitter: float | None,
    ) -> None:
        self.basis, self.z, self.noise = Z, z, noise
        self.kernel, self.theta, self.X = kernel, theta, X
        self.prior_root = _prior_root(kernel.between(Z)(theta).values, jitter)
        precision, information = np.eye(len(Z)), np.zeros(len(Z))
        for rows in chunks(len(X), len(Z)):
            sd = np.sqrt(noise[rows])
            scaled = _whiten(self.prior_root, self._cross(rows)) / sd
            precision += scaled @ scaled.T
            information += scaled @ (z[rows] / sd)
        self.root = cholesky(precision, lower=True)
        self.whitened = _lower(self.root, information)

    def project(self, cross: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        lost = _whiten(self.prior_root, cross)
        kept = _whiten(self.root, lost)
        return self.whitened @ kept, lost, kept

    def leave_out(self, row: int) -> tuple[float, float]:
        fitted, _, kept = self.project(self._cross([row]))
        mean, variance = _remove(fitted, _column_squares(kept), self.z[row], self.noise[row])
        return mean[0], variance[0]

    def _cross(self, rows: slice | list[int]) -> np.ndarray:
        return self.kernel.between(self.basis, self.X[rows])(self.theta).values


def choose_inducing(points: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return the positions of the rows nearest to k-means centres; fewer if rows repeat.

    Rows, unlike centres, are valid inputs for any kernel. Each seed is drawn in proportion to its
    squared distance from the earlier ones, so that thinly sampled regions are covered too.
    """
    seeds, squares = [int(rng.integers(len(points)))], np.full(len(points), np.inf)
    while len(seeds) < size:
        squares = np.minimum(squares, _column_squares((points - points[seeds[-1]]).T))
        if not squares.any():
            break
        seeds.append(rng.choice(len(points), p=squares / squares.sum()))
    centres = points[seeds]
    for _ in range(_LLOYD_STEPS):
        labels = vq(points, centres)[0]
        sums = np.column_stack([np.bincount(labels, column) for column in points.T])
        counts = np.bincount(labels)
        centres = sums[counts > 0] / counts[counts > 0, None]
    return np.unique(vq(centres, points)[0])


def chunks(n: int, width: int) -> Iterator[slice]:
    """Split n rows so that a chunk's covariances with `width` points take a few megabytes."""
    step = max(_CHUNK_ENTRIES // width, 256)
    return (slice(start, start + step) for start in range(0, n, step))


def _prior_root(K: np.ndarray, jitter: float | None) -> np.ndarray:
    extra = _RELATIVE_JITTER * K.diagonal() if jitter is None else np.full(len(K), jitter)
    return cholesky(K + np.diag(extra), lower=True, check_finite=False)


def _whiten(root: np.ndarray, wide: np.ndarray) -> np.ndarray:
    """Return root⁻¹ wide. Solving from the right spares transposing the wide matrix."""
    return blas.dtrsm(1.0, root, wide.T, side=1, lower=True, trans_a=True).T


def _column_squares(matrix: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", matrix, matrix)


def _remove(
    mean: np.ndarray, variance: np.ndarray, z: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Take each row's own observation out of its marginal."""
    without = variance / np.maximum(1 - variance / noise, 1e-12)
    return mean - without * (z - mean) / noise, without
