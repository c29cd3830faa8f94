"""Borrowed arrays for Numba: an address and a shape, and nothing else.

Numba's own arrays count references whenever a row is taken or passed on, and test every index for
being negative. In a step on small matrices that costs more than the arithmetic, both to compile and
to run. A view has `shape`, `len`, and indexing by whole numbers from zero. It keeps nothing alive,
so a compiled function borrows only its own arguments.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, make_attribute_wrapper, models, register_model

intrinsic: Any = extending.intrinsic  # its annotations do not drop the typing context

_STACK_FLOATS = 256


class View(types.Buffer):
    """The type of a borrowed C-contiguous array."""


@register_model(View)
class _ViewModel(models.StructModel):
    def __init__(self, manager: Any, kind: View) -> None:
        shape = types.UniTuple(types.intp, kind.ndim)
        super().__init__(manager, kind, [("data", types.CPointer(kind.dtype)), ("shape", shape)])


make_attribute_wrapper(View, "shape", "shape")
_MATRICES = View(types.float64, 3, "C")


def _view(builder: Any, data: Any, shape: list[Any]) -> Any:
    return cgutils.make_anonymous_struct(builder, [data, cgutils.pack_array(builder, shape)])


def _shape(builder: Any, view: Any) -> list[Any]:
    return [builder.extract_value(view, [1, axis]) for axis in range(len(view.type.elements[1]))]


def address(builder: Any, view: Any, indices: list[Any]) -> Any:
    """Emit a pointer to the first entry of view[indices]."""
    offset = indices[0]
    for axis in range(1, len(view.type.elements[1])):
        offset = builder.mul(offset, builder.extract_value(view, [1, axis]))
        if axis < len(indices):
            offset = builder.add(offset, indices[axis])
    return builder.gep(builder.extract_value(view, 0), [offset], inbounds=True)


def _indices(context: Any, builder: Any, kind: Any, index: Any) -> list[Any]:
    if isinstance(kind, types.Integer):
        return [context.cast(builder, index, kind, types.intp)]
    pairs = zip(cgutils.unpack_tuple(builder, index), kind, strict=True)
    return [context.cast(builder, *pair, types.intp) for pair in pairs]


@lower_builtin(operator.getitem, View, types.Integer)
@lower_builtin(operator.getitem, View, types.BaseTuple)
def _get(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind, view = signature.args[0], arguments[0]
    indices = _indices(context, builder, signature.args[1], arguments[1])
    first = address(builder, view, indices)
    if len(indices) == kind.ndim:
        return context.unpack_value(builder, kind.dtype, first)
    return _view(builder, first, _shape(builder, view)[len(indices) :])


@lower_builtin(operator.setitem, View, types.Integer, types.Any)
@lower_builtin(operator.setitem, View, types.BaseTuple, types.Any)
def _set(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    kind, index, given = signature.args
    indices = _indices(context, builder, index, arguments[1])
    assert len(indices) == kind.ndim
    value = context.cast(builder, arguments[2], given, kind.dtype)
    context.pack_value(builder, kind.dtype, value, address(builder, arguments[0], indices))


@lower_builtin(len, View)
def _length(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.extract_value(arguments[0], [1, 0])


def _is_tuple(kind: Any) -> bool:
    return isinstance(kind, types.BaseTuple)


def _borrowed(kind: Any) -> Any:
    if _is_tuple(kind):
        named = getattr(kind, "instance_class", None)
        return types.BaseTuple.from_types([_borrowed(each) for each in kind], named)
    if kind.layout != "C":
        raise TypeError(f"Only a C-contiguous array can be borrowed, not {kind}.")
    return View(kind.dtype, kind.ndim, "C")


@intrinsic
def borrow(_: Any, arrays: Any) -> Any:
    """borrow(x) is a view of the array x, or a tuple of views like the tuple x."""

    def emit(context: Any, builder: Any, kind: Any, value: Any) -> Any:
        if _is_tuple(kind):
            pairs = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
            views = [emit(context, builder, *pair) for pair in pairs]
            return context.make_tuple(builder, _borrowed(kind), views)
        array = context.make_array(kind)(context, builder, value)
        return cgutils.make_anonymous_struct(builder, [array.data, array.shape])

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(context, builder, arrays, arguments[0])

    return _borrowed(arrays)(arrays), generate


@intrinsic
def row(_: Any, matrix: View, i: Any) -> Any:
    """row(matrix, i) is matrix[i : i + 1]."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shape = [context.get_constant(types.intp, 1), *_shape(builder, arguments[0])[1:]]
        return _view(builder, address(builder, arguments[0], arguments[1:]), shape)

    return matrix(matrix, types.intp), generate


@intrinsic
def flat(_: Any, matrix: View, k: Any) -> Any:
    """flat(matrix, k) is matrix.flat[k]."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.gep(builder.extract_value(arguments[0], 0), arguments[1:]))

    return matrix.dtype(matrix, types.intp), generate


@intrinsic
def matrices(_: Any, space: View, start: Any, count: Any, rows: Any, columns: Any) -> Any:
    """View space.flat[start:] as count × rows × columns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = builder.gep(builder.extract_value(arguments[0], 0), arguments[1:2])
        return _view(builder, data, arguments[2:])

    return _MATRICES(space, *[types.intp] * 4), generate


@intrinsic
def on_stack(_: Any, count: Any, rows: Any, columns: Any) -> Any:
    """Return up to 256 unset floats in this shape, which LLVM may keep in registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        space = cgutils.alloca_once(builder, ir.ArrayType(ir.DoubleType(), _STACK_FLOATS))
        return _view(builder, builder.bitcast(space, ir.DoubleType().as_pointer()), arguments)

    return _MATRICES(*[types.intp] * 3), generate
