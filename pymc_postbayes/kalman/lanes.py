"""Four floats in one register, and scratch space on the stack, for Numba.

Numba's own loops spend most of their time setting up when a matrix has 4 or 20 rows, and so does
BLAS. These few operations let `algebra` multiply matrices of any size at full speed, with one
compilation. LLVM lowers them to whatever vector instructions the processor has.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

intrinsic: Any = extending.intrinsic  # its annotations do not drop the typing context

WIDTH = 4
STACK_FLOATS = 256

_DOUBLE, _INDEX = ir.DoubleType(), ir.IntType(32)
_VECTOR = ir.VectorType(_DOUBLE, WIDTH)


class _Lanes(types.Type):
    pass


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _Lanes) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_LANES = _Lanes("Lanes")
_MATRICES = types.Array(types.float64, 3, "C")


def _address(context: Any, builder: Any, kind: Any, matrix: Any, i: Any, j: Any) -> Any:
    """Return a pointer to entry (i, j) of a matrix whose rows are contiguous."""
    assert kind.layout == "C"
    array = context.make_array(kind)(context, builder, matrix)
    offset = builder.add(builder.mul(i, builder.extract_value(array.shape, 1)), j)
    return builder.bitcast(builder.gep(array.data, [offset]), _VECTOR.as_pointer())


@intrinsic
def compact(_: Any) -> Any:
    """Stop LLVM from unrolling or vectorising the calling function's loops of unknown length.

    Those loops are short, so this halves both the time to compile and the time to run.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.function.attributes.add("optsize")
        builder.function.attributes.add("noimplicitfloat")  # which turns the vectoriser off

    return types.none(), generate


@intrinsic
def flat(_: Any, matrix: Any, k: Any) -> Any:
    """flat(matrix, k) is matrix.flat[k], with no test for a negative k."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(matrix)(context, builder, arguments[0]).data
        return builder.load(builder.gep(data, arguments[1:]))

    return types.float64(matrix, types.intp), generate


@intrinsic
def zeros(_: Any) -> Any:
    """zeros() is four zeros."""
    return _LANES(), lambda *_: ir.Constant(_VECTOR, None)


@intrinsic
def load(_: Any, matrix: Any, i: Any, j: Any) -> Any:
    """load(matrix, i, j) is matrix[i, j : j + 4]."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, matrix, *arguments), align=8)

    return _LANES(matrix, types.intp, types.intp), generate


@intrinsic
def store(_: Any, matrix: Any, i: Any, j: Any, lanes: Any) -> Any:
    """store(matrix, i, j, lanes) sets matrix[i, j : j + 4]."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[3], _address(context, builder, matrix, *arguments[:3]), align=8)

    return types.none(matrix, types.intp, types.intp, _LANES), generate


@intrinsic
def add_multiple(_: Any, total: Any, number: Any, lanes: Any) -> Any:
    """add_multiple(total, number, lanes) is total + number × lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        repeated = ir.Constant(_VECTOR, None)
        for lane in range(WIDTH):
            repeated = builder.insert_element(repeated, arguments[1], _INDEX(lane))
        fused = ("contract",)
        return builder.fadd(
            arguments[0], builder.fmul(repeated, arguments[2], flags=fused), flags=fused
        )

    return _LANES(_LANES, types.float64, _LANES), generate


def _as_matrices(context: Any, builder: Any, data: Any, shape: list[Any]) -> Any:
    slot = cgutils.alloca_once(builder, context.get_value_type(_MATRICES))
    array = context.make_array(_MATRICES)(context, builder, ref=slot)
    itemsize = context.get_constant(types.intp, 8)
    row = builder.mul(shape[2], itemsize)
    strides = [builder.mul(shape[1], row), row, itemsize]
    context.populate_array(
        array, data=data, shape=list(shape), strides=strides, itemsize=itemsize, meminfo=None
    )
    return builder.load(slot)


@intrinsic
def matrices(_: Any, space: Any, start: Any, count: Any, rows: Any, columns: Any) -> Any:
    """View space[start:] as count × rows × columns, a shape that LLVM can reason about."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(space)(context, builder, arguments[0]).data
        return _as_matrices(context, builder, builder.gep(data, arguments[1:2]), arguments[2:])

    return _MATRICES(space, *[types.intp] * 4), generate


@intrinsic
def on_stack(_: Any, count: Any, rows: Any, columns: Any) -> Any:
    """Return up to STACK_FLOATS unset floats in this shape, which LLVM may keep in registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        space = cgutils.alloca_once(builder, ir.ArrayType(_DOUBLE, STACK_FLOATS))
        data = builder.bitcast(space, _DOUBLE.as_pointer())
        return _as_matrices(context, builder, data, arguments)

    return _MATRICES(*[types.intp] * 3), generate
