"""Four floats in one register, for Numba.

Numba's own loops spend most of their time setting up when a matrix has 4 or 20 rows, and so does
BLAS. These few operations let `algebra` multiply matrices of any size at full speed, with one
compilation. LLVM lowers them to whatever vector instructions the processor has.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from pymc_postbayes.graphs.views import address, intrinsic

WIDTH = 4

_DOUBLE, _INDEX = ir.DoubleType(), ir.IntType(32)
_VECTOR = ir.VectorType(_DOUBLE, WIDTH)


class _Lanes(types.Type):
    pass


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _Lanes) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_LANES = _Lanes("Lanes")


def _address(builder: Any, matrix: Any, *indices: Any) -> Any:
    return builder.bitcast(address(builder, matrix, [*indices]), _VECTOR.as_pointer())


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
def zeros(_: Any) -> Any:
    """zeros() is four zeros."""
    return _LANES(), lambda *_: ir.Constant(_VECTOR, None)


@intrinsic
def load(_: Any, matrix: Any, i: Any, j: Any) -> Any:
    """load(matrix, i, j) is matrix[i, j : j + 4]."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(builder, *arguments), align=8)

    return _LANES(matrix, types.intp, types.intp), generate


@intrinsic
def store(_: Any, matrix: Any, i: Any, j: Any, lanes: Any) -> Any:
    """store(matrix, i, j, lanes) sets matrix[i, j : j + 4]."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[3], _address(builder, *arguments[:3]), align=8)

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
