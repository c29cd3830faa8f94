"""Each node of a graph as a NumPy call that broadcasts freely."""

import threading
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
from pytensor.graph.basic import Apply
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import All, Dot, Max, Sum
from pytensor.tensor.math import Any as AnyTrue
from pytensor.tensor.subtensor import IncSubtensor, unflatten_index_variables
from pytensor.tensor.utils import import_func_from_string
from scipy import special

type Function = Callable[..., Sequence[Any]]

_SHARED_STORAGE = threading.RLock()
_SHORT_AXIS = 8


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _sum(*x: Any) -> Any:
    return reduce(np.add, x)


def _product(*x: Any) -> Any:
    return reduce(np.multiply, sorted(x, key=np.size))


def _second(like: Any, x: Any) -> Any:
    both = np.broadcast(like, x)
    if both.shape == np.shape(x):
        return x
    return np.full(both.shape, x) if both.size < 1000 else np.broadcast_to(x, both.shape)


def _clip(x: Any, lower: Any, upper: Any) -> Any:
    """Let the lower end prevail, as PyTensor does: PyMC passes x itself for an open upper one."""
    return np.clip(x, lower, np.maximum(lower, upper))


def _power(x: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    return x ** (exponent.item() if np.ndim(exponent) == 0 else exponent)


_MISSING_OR_SLOW: dict[type, Any] = {
    ps.Add: _sum,
    ps.Mul: _product,
    ps.Pow: _power,
    ps.Identity: lambda x: x,
    ps.Second: _second,
    ps.Clip: _clip,
    ps.Softplus: _softplus,
    ps.Log1mexp: lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    ps.TriGamma: lambda x: special.zeta(2, x),
}
_REDUCTIONS: dict[type, Any] = {
    Sum: np.add,
    Max: np.maximum,
    All: np.logical_and,
    AnyTrue: np.logical_or,
}


def implementation(node: Apply) -> Function:
    op = node.op
    if isinstance(op, Elemwise):
        return _elementwise(node)
    if isinstance(op, DimShuffle):
        order, kept = (
            (*op.shuffle, *op.drop),
            [None if k == "x" else slice(None) for k in op.new_order],
        )
        index: tuple[Any, ...] = (*kept, *[0] * len(op.drop), ...)
        return lambda x: (np.asarray(x).transpose(order)[index],)
    if type(op) in _REDUCTIONS:
        return partial(_reduce, _REDUCTIONS[type(op)], op.axis, node.outputs[0].dtype)
    if isinstance(op, Blockwise) and isinstance(op.core_op, Dot):
        return _matmul
    is_shared = node.nin > 2 and all(all(getattr(x, "broadcastable", ())) for x in node.inputs[2:])
    if isinstance(op, Blockwise) and isinstance(op.core_op, IncSubtensor) and is_shared:
        return partial(_add_in_batch, op.core_op)
    if isinstance(op, Blockwise) and isinstance(op.core_op, SolveTriangular):
        return partial(_solve_triangular, op.core_op, _through_pytensor(node))
    return _through_pytensor(node)


def _elementwise(node: Apply) -> Function:
    scalar_op, dtype = node.op.scalar_op, node.outputs[0].dtype
    # PyTensor gives log(3) half precision, because 3 fits in one byte.
    dtype = "float64" if dtype.startswith("float") else dtype
    if isinstance(scalar_op, ps.Cast):
        return lambda x: (np.asarray(x, dtype),)
    is_binary = isinstance(scalar_op, ps.Add | ps.Mul) and node.nin == 2
    function = None if is_binary else _MISSING_OR_SLOW.get(type(scalar_op))
    if function is None and getattr(scalar_op, "nfunc_spec", None):
        function = import_func_from_string(scalar_op.nfunc_spec[0])
    if function is None:
        entrywise = np.vectorize(scalar_op.impl, otypes=[out.dtype for out in node.outputs])
        return entrywise if node.nout > 1 else lambda *x: (entrywise(*x),)
    promote = dtype == "float64" and not isinstance(scalar_op, ps.Switch | ps.Second)
    if promote and any(var.dtype != dtype for var in node.inputs):
        return lambda *x: (function(*[np.asarray(each, dtype) for each in x]),)
    return lambda *x: (function(*x),)


def _reduce(ufunc: np.ufunc, axis: Any, dtype: str, x: np.ndarray) -> Sequence[Any]:
    dtype = "float64" if dtype.startswith("float") else dtype
    # NumPy is very slow along a short last axis, such as that of a mixture's components.
    if axis == (np.ndim(x) - 1,) and 1 < x.shape[-1] <= _SHORT_AXIS < x.size // 100:
        return (reduce(ufunc, np.moveaxis(x.astype(dtype, copy=False), -1, 0)),)
    return (ufunc.reduce(x, axis, dtype),)


def _matmul(left: np.ndarray, right: np.ndarray) -> Sequence[np.ndarray]:
    if left.ndim == 3 and len(left) == 1 and right.shape[-1] == 1:
        return ((right[..., 0] @ left[0].T)[..., None],)  # one matrix product for the whole batch
    return (left @ right,)


def _solve_triangular(
    op: SolveTriangular, one_by_one: Function, a: np.ndarray, b: np.ndarray
) -> Sequence[np.ndarray]:
    """Solve many small systems, such as one for each row, by substituting in all at once."""
    size, rhs = a.shape[-1], b[..., None] if op.b_ndim == 1 else b
    batch = np.broadcast_shapes(a.shape[:-2], rhs.shape[:-2])
    if np.prod(batch) < size or op.unit_diagonal:
        return one_by_one(a, b)
    x = np.empty(batch + rhs.shape[-2:])
    for j in range(size) if op.lower else reversed(range(size)):
        solved = slice(None, j) if op.lower else slice(j + 1, None)
        known = np.einsum("...k,...kr->...r", a[..., j, solved], x[..., solved, :])
        x[..., j, :] = (rhs[..., j, :] - known) / a[..., j, j, None]
    return (x[..., 0] if op.b_ndim == 1 else x,)


def _through_pytensor(node: Apply) -> Function:
    def perform(*arguments: Any) -> Sequence[Any]:
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        node.op.perform(node, [_as_array(x) for x in arguments], storage)
        return [cell[0] for cell in storage]

    if isinstance(node.op, Blockwise):
        return partial(_alone, perform)
    if not hasattr(node.op, "fgraph"):
        return perform
    # An Op with an inner graph, such as a scan, has to be compiled.
    inputs = [var.type() for var in node.inputs]
    outputs = node.op.make_node(*inputs).outputs
    return partial(_alone, pytensor.function(inputs, outputs, on_unused_input="ignore"))


def _alone(function: Function, *arguments: Any) -> Sequence[Any]:
    """Call a function that keeps its arrays in storage of its own, which threads would corrupt."""
    with _SHARED_STORAGE:
        return function(*map(_as_array, arguments))


def _add_in_batch(op: IncSubtensor, x: np.ndarray, y: np.ndarray, *indices: np.ndarray) -> Any:
    """Set or add to the same entries of every array in a batch."""
    n_batch, scalars = indices[0].ndim, [index.item() for index in indices]
    where = (slice(None),) * n_batch + unflatten_index_variables(scalars, op.idx_list)
    batch = np.broadcast_shapes(x.shape[:n_batch], y.shape[:n_batch])
    result = np.broadcast_to(x, batch + x.shape[n_batch:]).copy()
    y = np.expand_dims(y, tuple(range(n_batch, n_batch + result[where].ndim - y.ndim)))
    result[where] = y if op.set_instead_of_inc else result[where] + y
    return (result,)


def _as_array(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, (np.floating, np.bool_)) else x
