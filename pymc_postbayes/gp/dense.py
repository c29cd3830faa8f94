"""The exact GP with a noise variance for each row: A = K + diag(R)."""

from functools import cached_property, lru_cache

import numpy as np
from scipy.linalg import blas, lapack, solve_triangular

from pymc_postbayes.gp.kernels import Block, Kernel


class Dense:
    """Factorises A for one set of inputs, at any hyperparameters."""

    def __init__(self, kernel: Kernel, X: np.ndarray) -> None:
        block_at = kernel.between(X)
        # New weights are tried at the θ just used.
        self.block_at = lru_cache(1)(lambda theta: block_at(np.array(theta)))

    def factor(self, theta: np.ndarray, noise: np.ndarray) -> "DenseFactor":
        return DenseFactor(self.block_at(tuple(theta)), noise)


class DenseFactor:
    """What fitting needs of A. Gradients are pairs: by the kernel's θ, and by each row's noise."""

    def __init__(self, block: Block, noise: np.ndarray) -> None:
        self.block, self.noise = block, noise
        self.root = _root(block.values, noise)
        self.complexity = np.log(self.root.diagonal()).sum()  # ½ log |A|

    @cached_property
    def _inverse_root(self) -> np.ndarray:
        return lapack.dtrtri(self.root, lower=True)[0]

    def inverse(self) -> np.ndarray:
        return self._inverse_root.T @ self._inverse_root

    def solve(self, v: np.ndarray) -> np.ndarray:
        if v.ndim == 1:
            return blas.dtrsv(self.root, blas.dtrsv(self.root, v, lower=True), lower=True, trans=1)
        return lapack.dpotrs(self.root, v, lower=True)[0]

    def leave_one_out(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance of each row's latent value, given the other rows."""
        precision = np.einsum("ij,ij->j", self._inverse_root, self._inverse_root)
        return z - self.solve(z) / precision, np.maximum(1 / precision - self.noise, 0)

    def push(self, alpha: np.ndarray) -> np.ndarray:
        return self.block.push(alpha)

    def evidence_gradient(self, alpha: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Differentiate ½ yᵀA⁻¹y + complexity, where α = A⁻¹y."""
        # The gradient by K is ½ (A⁻¹ − ααᵀ). K is symmetric, so one triangle can stand for both.
        lower = lapack.dlauum(self._inverse_root, lower=True)[0]
        G = blas.dsyr(-1.0, alpha, a=lower, lower=True, overwrite_a=True).T
        by_noise = G.diagonal() / 2
        np.fill_diagonal(G, by_noise)
        return self.block.pull(G), by_noise

    def loo_gradient(
        self, z: np.ndarray, by_mean: np.ndarray, by_variance: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Carry a gradient back through `leave_one_out`, to θ, the noise and z."""
        B, alpha = self.inverse(), self.solve(z)
        precision = B.diagonal()
        t = B @ (by_mean / precision)
        by_precision = (by_mean * alpha - by_variance) / precision**2
        G = np.outer(t, alpha) - (B * by_precision) @ B
        by_noise = G.diagonal() - by_variance
        return self.block.pull(G), by_noise, by_mean - t


class DensePosterior:
    """The posterior given pseudo-observations z. A covariance is K − lostᵀ lost + keptᵀ kept."""

    def __init__(
        self, kernel: Kernel, theta: np.ndarray, X: np.ndarray, z: np.ndarray, noise: np.ndarray
    ) -> None:
        self.basis, self.z, self.noise = X, z, noise
        self.root = _root(kernel.between(X)(theta).values, noise)
        self.whitened = self._whiten(z)

    def project(self, cross: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mean, `lost` and `kept`, given the covariances with the basis as columns."""
        lost = self._whiten(cross)
        return self.whitened @ lost, lost, lost[:0]

    def leave_out(self, row: int) -> tuple[float, float]:
        column = self._whiten(np.eye(1, len(self.z), row)[0])
        precision = column @ column
        mean = self.z[row] - column @ self.whitened / precision
        return mean, 1 / precision - self.noise[row]

    def _whiten(self, v: np.ndarray) -> np.ndarray:
        return solve_triangular(self.root, v, lower=True, check_finite=False)


def _root(K: np.ndarray, noise: np.ndarray) -> np.ndarray:
    A = K.copy()
    np.fill_diagonal(A, K.diagonal() + noise)
    root, failed = lapack.dpotrf(A.T, lower=True, overwrite_a=True)
    if failed:
        raise np.linalg.LinAlgError("The covariance matrix is not positive definite.")
    return root
