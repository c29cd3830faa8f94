"""Predictors: the parameters of a row's distribution, as functions of θ on an unbounded scale."""

from functools import cached_property
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse

from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.parameters import ThetaFunction

type Matrix = Any  # a NumPy array, or a SciPy sparse array

_CHUNK_ENTRIES = 2**22
_SPARSE_COLUMNS, _SPARSE_DENSITY = 100, 0.1


class Predictor:
    """A vector that a data term depends on: one entry for each row, or entries that rows share.

    `graph` is the vector in terms of the model's variables, and `function` in terms of θ.
    """

    def __init__(self, graph: Variable, function: ThetaFunction, is_linked: bool) -> None:
        self.is_linked = is_linked
        self.graph = graph
        self.function = function
        self.index = function.index
        self.affine = function.degree(function.blocks) <= 1

    @cached_property
    def size(self) -> int:
        return self._offset.shape[1]

    @cached_property
    def _offset(self) -> np.ndarray:
        return self.function.value(np.zeros((1, self.function.parameters.size)))

    @cached_property
    def _design(self) -> Matrix:
        return self._differentiate(np.zeros(self.function.parameters.size))

    def value(self, theta: np.ndarray) -> np.ndarray:
        if not self.affine:
            return self.function.value(theta)
        value = theta[:, self.index] @ self._design.T
        value += self._offset
        return value

    def pullback(self, theta: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        """Turn gradients in this predictor into gradients at the positions `index` of θ."""
        if self.affine:
            return cotangent @ self._design
        return self.function.value_and_pullback(theta, cotangent)[1]

    def jacobian(self, theta: np.ndarray) -> Matrix:
        """Differentiate at one θ: a row for each entry and a column for each of `index`."""
        if self.affine:
            return self._design
        last = getattr(self, "_last", None)
        if last is None or not np.array_equal(last[0], theta[self.index]):
            self._last = theta[self.index], self._differentiate(theta)
        return self._last[1]

    def covariance(self, other: "Predictor", theta: np.ndarray, covariance: np.ndarray) -> Any:
        """Return each entry's covariance with the matching entry, or only one, of another."""
        if self.size < other.size:
            return other.covariance(self, theta, covariance)
        left, right = self.jacobian(theta), other.jacobian(theta)
        block = covariance[np.ix_(self.index, other.index)]
        if other.size == 1:
            return left @ (block @ dense(right)[0])
        chunks = _chunks(self.size, len(self.index), 2**17)
        return np.concatenate([(right[k] * (left[k] @ block)).sum(axis=1) for k in chunks])

    def _differentiate(self, theta: np.ndarray) -> Matrix:
        wide = len(self.index) >= _SPARSE_COLUMNS
        chunks = []
        for columns in _chunks(len(self.index), self.size, _CHUNK_ENTRIES if wide else 2**25):
            chunk = self.function.derivatives(theta, self.index[columns])
            chunks.append(sparse.csr_array(chunk) if wide else chunk)
            check_memory(
                3 * chunks[-1].size * (len(self.index) - columns.start) / len(chunk),
                f"The Jacobian of {self.size:,} rows in {len(self.index):,} parameters",
                "Use fewer rows or parameters.",
            )
        if not wide:
            return np.ascontiguousarray(np.vstack(chunks) if len(chunks) > 1 else chunks[0]).T
        jacobian = sparse.vstack(chunks).T.tocsr()
        dense = jacobian.nnz > _SPARSE_DENSITY * self.size * len(self.index)
        return jacobian.toarray() if dense else jacobian


def gram(left: Matrix, weights: np.ndarray, right: Matrix) -> np.ndarray:
    """Return Σ_i weights_i left_iᵀ right_i, where a matrix of one row stands for every row."""
    if left.shape[0] < right.shape[0]:
        return gram(right, weights, left).T
    if left.shape[0] == 1:
        return weights.sum() * dense(left).T @ dense(right)
    if right.shape[0] == 1:
        return np.outer(weights @ left, dense(right))
    if sparse.issparse(left) or sparse.issparse(right):
        return dense(left.T @ (sparse.diags_array(weights) @ right))
    chunks = _chunks(len(weights), right.shape[1], 2**17)
    return np.sum([left[rows].T @ (weights[rows, None] * right[rows]) for rows in chunks], axis=0)


def dense(matrix: Matrix) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _chunks(length: int, width: int, entries: int) -> list[slice]:
    step = max(entries // max(width, 1), min(width, 1024), 1)
    return [slice(start, start + step) for start in range(0, length, step)]
