"""Matérn kernels, as functions of distance and as state-space models.

For ν = order − ½, the state is f and its next order − 1 derivatives, in time units of ls / √(2ν).
Over a gap x in those units it moves by exp(−x) (I + N x + N² x² / 2). A constant added to the
kernel is a level that never moves: it is one more state, and the first then holds their sum.
"""

from functools import cache

import numpy as np
from scipy.spatial.distance import cdist

from pymc_postbayes.kalman.algebra import Array

# By order.
_NILPOTENT = {1: [[0]], 2: [[1, 1], [-1, -1]], 3: [[1, 1, 0], [0, 1, 1], [-1, -3, -2]]}
_STATIONARY = {1: [[1]], 2: [[1, 0], [0, 1]], 3: [[1, 0, -1 / 3], [0, 1 / 3, 0], [-1 / 3, 0, 1]]}
STILL, CONSTANT, LINEAR, QUADRATIC, STATIONARY, LEVEL = range(6)  # the planes of `tables`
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


@cache
def tables(order: int, has_level: bool) -> Array:
    """Return the four terms of the transition, and the covariances of f and of a unit level.

    The transition is STILL + exp(−x) (CONSTANT + LINEAR x + QUADRATIC x²).
    """
    N, size = np.array(_NILPOTENT[order]), order + has_level
    level = np.zeros(size)
    level[[0, -1]] = has_level
    still = np.outer(level, np.eye(size)[-1])
    put = np.eye(size, order)
    take = put.T @ (np.eye(size) - still)
    moving = [put @ term @ take for term in (np.eye(order), N, N @ N / 2)]
    stationary = put @ np.array(_STATIONARY[order]) @ put.T
    return np.array([still, *moving, stationary, np.outer(level, level)])


def dynamics(x: Array, order: int, level: float, K: Array) -> tuple[Array, Array, Array]:
    """Return F and Q for each gap, and the stationary covariance, for sites with covariance K."""
    still, constant, linear, quadratic, P, unit = tables(order, level > 0)
    x = np.minimum(x, FORGOTTEN)[:, None, None]
    T = still + np.exp(-x) * (constant + linear * x + quadratic * x**2)
    return np.kron(T, np.eye(len(K))), np.kron(P - T @ P @ T.mT, K), np.kron(P + level * unit, K)
