"""Matérn kernels, as functions of distance and as state-space models.

For ν = order − ½, the state is f and its next order − 1 derivatives, in time units of ls / √(2ν).
Over a gap x in those units it moves by exp(−x) (I + N x + N² x² / 2).
"""

import numpy as np
from scipy.spatial.distance import cdist

from pymc_postbayes.kalman.algebra import Array

# Each table is indexed by order − 1, and padded with zeros.
NILPOTENT = np.zeros((3, 3, 3))
NILPOTENT[1, :2, :2] = [[1, 1], [-1, -1]]
NILPOTENT[2] = [[1, 1, 0], [0, 1, 1], [-1, -3, -2]]
HALF_SQUARE = NILPOTENT @ NILPOTENT / 2
STATIONARY = np.array(
    [np.diag([1.0, 0, 0]), np.diag([1.0, 1, 0]), [[1, 0, -1 / 3], [0, 1 / 3, 0], [-1 / 3, 0, 1]]]
)
FORGOTTEN = 100.0  # a gap across which nothing is remembered


def read_order(nu: float, what: str) -> int:
    if nu not in (0.5, 1.5, 2.5):
        raise ValueError(f"{what} must be 0.5, 1.5 or 2.5, not {nu!r}.")
    return int(nu + 0.5)


def rate(order: int, ls: float) -> float:
    """Return what a gap is multiplied by to give x."""
    return np.sqrt(2 * order - 1) / ls


def correlation(A: Array, B: Array, order: int, ls: Array) -> Array:
    """Return the kernel between two sets of sites, which have a lengthscale for each coordinate."""
    x = np.minimum(cdist((A - A[0]) / ls, (B - A[0]) / ls) * rate(order, 1.0), FORGOTTEN)
    return np.exp(-x) * (1 + (order > 1) * x + (order > 2) * x**2 / 3)


def dynamics(x: Array, order: int, K: Array) -> tuple[Array, Array, Array]:
    """Return F and Q for each gap, and the stationary covariance, for sites with covariance K."""
    corner = np.s_[order - 1, :order, :order]
    x, P = np.minimum(x, FORGOTTEN)[:, None, None], STATIONARY[corner]
    T = np.exp(-x) * (np.eye(order) + NILPOTENT[corner] * x + HALF_SQUARE[corner] * x**2)
    return np.kron(T, np.eye(len(K))), np.kron(P - T @ P @ T.mT, K), np.kron(P, K)
