"""exp and log in plain arithmetic, for Numba loops.

A call to the C library stops LLVM from vectorising a loop, and costs 5 to 12 ns an entry. These
take about 1 ns, and are within a few units in the last place, except that results and arguments
under 1e-307 count as zero.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from pymc_postbayes.graphs.jit import inlined

_LN2_HIGH, _LN2_LOW = 0.693147180369123816490, 1.90821492927058770002e-10
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in the lowest bits
_EXP = tuple(1 / math.factorial(k) for k in range(14))
_ATANH = tuple(1 / (2 * k + 1) for k in range(1, 11))
_SQRT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))


def _reinterpret(source: Any, target: Any) -> Any:
    def typer(context: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), emit

    return intrinsic(typer)


_bits, _float = _reinterpret(types.float64, types.int64), _reinterpret(types.int64, types.float64)


@inlined
def exp(x: float) -> float:
    shifted = x * (1 / math.log(2)) + _ROUNDER
    k = shifted - _ROUNDER
    r = (x - k * _LN2_HIGH) - k * _LN2_LOW
    r2 = r * r
    r4, c = r2 * r2, _EXP
    # Estrin's scheme has shorter chains of dependent operations than Horner's.
    low = (c[2] + c[3] * r) + r2 * (c[4] + c[5] * r)
    middle = (c[6] + c[7] * r) + r2 * (c[8] + c[9] * r)
    high = (c[10] + c[11] * r) + r2 * (c[12] + c[13] * r)
    series = 1 + (r + r2 * (low + r4 * (middle + r4 * high)))
    result = 2 * series * _float((_bits(shifted) + 1022) << 52)
    result = 0.0 if x < -707.0 else result
    return math.inf if x > 709.78 else result


@inlined
def log(x: float) -> float:
    offset = _bits(x) - _SQRT_HALF_BITS
    k = _float(_ROUNDER_BITS + (offset >> 52)) - _ROUNDER
    mantissa = _float((offset & (2**52 - 1)) + _SQRT_HALF_BITS)
    s = (mantissa - 1) / (mantissa + 1)
    z = s * s
    z2, c = z * z, _ATANH
    z4 = z2 * z2
    low = (c[0] + c[1] * z) + z2 * (c[2] + c[3] * z)
    middle = (c[4] + c[5] * z) + z2 * (c[6] + c[7] * z)
    series = low + z4 * (middle + z4 * (c[8] + c[9] * z))
    result = k * _LN2_HIGH + (2 * s + (2 * s * z * series + k * _LN2_LOW))
    result = -math.inf if x < 1e-307 else result
    result = result if x < math.inf else x
    return math.nan if x < 0 else result


@inlined
def log1p(x: float) -> float:
    whole = 1 + x
    rounding = (x - (whole - 1)) * (1 / whole)
    return log(whole) + (rounding if abs(rounding) < 1 else 0.0)


@inlined
def softplus(x: float) -> float:
    return (x if x > 0 else 0.0) + log1p(exp(-abs(x)))


@inlined
def sigmoid(x: float) -> float:
    tail = exp(-abs(x))
    return (1.0 if x > 0 else tail) * (1 / (1 + tail))
