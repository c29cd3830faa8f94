"""Kernels as functions of a vector of hyperparameters, with their derivatives.

A kernel describes the response after it has been divided by its scale. Its θ is unconstrained, and
θ[0] is the log of its variance. The kernels themselves are PyMC's.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_postbayes.gp.data import locate_and_scale
from pymc_postbayes.graphs.program import Program

NAMED = {
    "expquad": pm.gp.cov.ExpQuad,
    "matern52": pm.gp.cov.Matern52,
    "matern32": pm.gp.cov.Matern32,
    "matern12": pm.gp.cov.Matern12,
}
# The lengthscales that a search starts from, as shares of the spread of the inputs.
SHRINKAGES = 2.5 ** -np.arange(8.0)
_STRIP_ENTRIES = 2**15


class Block(NamedTuple):
    """Covariances K at one θ, with the two products that need their derivatives."""

    values: np.ndarray
    pull: Callable[[np.ndarray], np.ndarray]  # G to the vector of Σ G ∘ ∂K/∂θ_j; may overwrite G
    push: Callable[[np.ndarray], np.ndarray]  # v to the matrix with columns (∂K/∂θ_j) v


type BlockAt = Callable[[np.ndarray], Block]


class Kernel(Protocol):
    names: list[str]  # the hyperparameter to which each entry of θ belongs
    idle: np.ndarray  # the entries of θ that the data cannot inform
    given: np.ndarray | None  # the θ that the user wrote, if any
    copies: int  # about how many arrays of K's size a fit holds at once

    def between(self, X: np.ndarray, Z: np.ndarray | None = None) -> BlockAt:
        """Return the covariances of X with Z, or with itself."""

    def diagonal(self, X: np.ndarray) -> BlockAt:
        """Return the variances at X."""

    def starts(self) -> Iterator[np.ndarray]:
        """Yield values of θ with a variance near 1, from the smoothest to the roughest."""

    def roughened(self, theta: np.ndarray, column: int) -> Iterator[np.ndarray]:
        """Yield values like θ, but with ever shorter lengthscales for one input."""

    def metric(self, X: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Rescale X so that distance says which rows are neighbours."""

    def describe(self, theta: np.ndarray) -> dict[str, Any]:
        """Name the hyperparameters, in the units of the data."""

    def encode(self, hyperparameters: Mapping[str, Any]) -> np.ndarray:
        """Undo `describe`."""

    def to_pymc(self, theta: np.ndarray) -> Any:
        """Return PyMC's covariance function, in the units of the data."""


class NamedKernel:
    """η² k(r), with a lengthscale for each column. Derivatives cost one product with K in all."""

    given: np.ndarray | None = None
    copies = 9

    def __init__(self, name: str, X: np.ndarray, y_scale: float) -> None:
        self.name, self.y_scale = name, y_scale
        self.centre, self.spread = locate_and_scale(X)
        self.names = ["eta", *["ls"] * X.shape[1]]
        self.idle = np.r_[False, np.isinf(self.spread)]

    def between(self, X: np.ndarray, Z: np.ndarray | None = None) -> BlockAt:
        def block(theta: np.ndarray) -> Block:
            a = self.metric(X, theta)
            b = a if Z is None else self.metric(Z, theta)
            K, slope = _covariances(self.name, np.exp(theta[0]), a, b)

            # ∂K/∂log l_d = slope ∘ (a_d − b_d)², and the square expands into three products.
            def pull(G: np.ndarray) -> np.ndarray:
                by_variance = np.einsum("ij,ij->", G, K)
                G *= slope
                return np.r_[by_variance, _weigh_squares(G, a, b, np.ones(len(b))).sum(0)]

            return Block(K, pull, lambda v: np.c_[K @ v, _weigh_squares(slope, a, b, v)])

        return block

    def diagonal(self, X: np.ndarray) -> BlockAt:
        def block(theta: np.ndarray) -> Block:
            values = np.full(len(X), np.exp(theta[0]))

            def weigh(v: np.ndarray) -> np.ndarray:
                return v @ values * np.eye(len(theta))[0]

            return Block(values, weigh, weigh)

        return block

    def starts(self) -> Iterator[np.ndarray]:
        varying = max(np.isfinite(self.spread).sum(), 1)
        for share in SHRINKAGES:
            yield np.r_[0.0, np.full(len(self.spread), np.log(np.sqrt(varying) * share))]

    def roughened(self, theta: np.ndarray, column: int) -> Iterator[np.ndarray]:
        is_column = np.arange(len(theta)) == 1 + column
        for share in SHRINKAGES[np.log(SHRINKAGES) < theta[1 + column] - 0.5][:5]:
            yield np.where(is_column, np.log(share), np.r_[0, theta[1:] - max(theta[0], 0) / 2])

    def metric(self, X: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return (X - self.centre) / (self.spread * np.exp(theta[1:]))

    def describe(self, theta: np.ndarray) -> dict[str, Any]:
        eta = float(self.y_scale * np.exp(theta[0] / 2))
        return {"eta": eta, "ls": self.spread * np.exp(theta[1:])}

    def encode(self, hyperparameters: Mapping[str, Any]) -> np.ndarray:
        ls, varying = np.asarray(hyperparameters["ls"]), np.isfinite(self.spread)
        relative = np.divide(ls, self.spread, out=np.ones(len(ls)), where=varying)
        return np.r_[2 * np.log(hyperparameters["eta"] / self.y_scale), np.log(relative)]

    def to_pymc(self, theta: np.ndarray) -> Any:
        values = self.describe(theta)
        return values["eta"] ** 2 * NAMED[self.name](len(self.spread), ls=values["ls"])


def _covariances(
    name: str, variance: float, a: np.ndarray, b: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return K and −2 ∂K/∂r². Strips stay in the cache, and a symmetric K is computed by half."""
    left = np.column_stack([a, (a * a).sum(1), np.ones(len(a))])
    right = np.column_stack([-2 * b, np.ones(len(b)), (b * b).sum(1)])
    profile = _profile(name)
    matrices = [np.empty((len(a), len(b))) for _ in profile.outputs]
    height = max(_STRIP_ENTRIES // len(b), 4)
    for start in range(0, len(a), height):
        rows = slice(start, start + height)
        columns = slice(0, rows.stop if a is b else None)
        squares = left[rows] @ right[columns].T
        np.abs(squares, out=squares)  # rounding can leave a tiny distance below zero
        if a is b:
            np.fill_diagonal(squares[:, start:], 0)
        for matrix, strip in zip(matrices, profile(squares, variance), strict=True):
            matrix[rows, columns] = strip
            if a is b:
                matrix[:start, rows] = strip[:, :start].T
    return matrices[0], matrices[-1]


@cache
def _profile(name: str) -> Program:
    """Return a kernel and −2 × its derivative, unless they are equal, in r² and the variance."""
    squares, variance = pt.dscalar(), pt.dscalar()
    value = variance * NAMED[name](1, ls=1.0).full_from_distance(squares, squared=True)
    outputs = [value] if name == "expquad" else [value, -2 * pt.grad(value, squares)]
    return Program.from_graph([squares, variance], outputs)


def _weigh_squares(W: np.ndarray, a: np.ndarray, b: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Return Σ_j W_ij v_j (a_id − b_jd)², for every i and d."""
    sums = W @ (v[:, None] * np.column_stack([np.ones(len(b)), b, b * b]))
    middle = 1 + b.shape[1]
    return a * a * sums[:, :1] - 2 * a * sums[:, 1:middle] + sums[:, middle:]
