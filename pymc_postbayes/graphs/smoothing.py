"""The one operation in a row's scalar expression that mixes its quadrature nodes."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op


class Smooth(Op):
    """Σ_k matrix[j, k] x[k] at node j, for a symmetric matrix that is held as a column.

    When it runs, x has shape (node, batch, row), and the matrix (node², 1, row or 1).
    """

    __props__ = ()

    def make_node(self, x: Variable, matrix: Variable) -> Apply:
        return Apply(self, [x, matrix], [pt.dscalar()])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[Any]]) -> None:
        x, flat = inputs
        size = int(np.sqrt(len(flat)))
        matrices = flat[:, 0].T.reshape(-1, size, size)
        x = np.broadcast_to(x, np.broadcast_shapes(x.shape, (size, 1, len(matrices))))
        if len(matrices) == 1:
            outputs[0][0] = (matrices[0] @ x.reshape(size, -1)).reshape(x.shape)
        else:
            by_row = np.ascontiguousarray(x.transpose(2, 0, 1))
            outputs[0][0] = (matrices @ by_row).transpose(1, 2, 0)

    def pullback(self, inputs: list[Variable], outputs: Any, cotangents: list[Variable]) -> Any:
        return [self(cotangents[0], inputs[1]), disconnected_type()]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False]]


def as_column(matrices: np.ndarray) -> np.ndarray:
    """Lay out one matrix, or one for each row, as `Smooth` reads them."""
    return matrices.reshape(len(matrices), -1).T[:, None]


def on_arrays(x: Variable, flat: Variable) -> Variable:
    """Return `Smooth` as a graph of arrays of shape (node, row) and (node², row)."""
    size = int(np.sqrt(flat.type.shape[0]))
    matrices = flat.reshape((size, size, flat.type.shape[1]))
    x = x + pt.zeros((size, 1))
    return matrices[..., 0] @ x if flat.type.shape[1] == 1 else (matrices * x).sum(axis=1)
