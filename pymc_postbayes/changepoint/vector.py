"""The compiler's settings, and elementary functions that it can turn into vector instructions.

A call to the C library's exp or log forces a loop to take one hypothesis at a time. These are plain
arithmetic, good to 13 digits or more, and make the recursion several times faster.

Numba's cache notices an edit only to the file of a `compiled` function. After editing what one
calls, delete this package's __pycache__.
"""

import math
from typing import Any

import numpy as np
from numba import njit
from numba.extending import register_jitable
from scipy.special import erfcx

OPTIONS: Any = {"error_model": "numpy", "fastmath": {"contract"}}
compiled = njit(cache=True, nogil=True, **OPTIONS)
inlined = register_jitable(forceinline=True, **OPTIONS)

_LOG_2 = math.log(2)
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
# Adding this leaves a number's nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2.0**52
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))
LOG_TINY = -700.0
# erfc(z) = t exp(−z² + P(2t − 1)) with t = 2 / (2 + z), where P is smooth enough to interpolate.
_ERFC = np.polynomial.chebyshev.cheb2poly(
    np.polynomial.chebyshev.chebinterpolate(
        lambda s: np.log(erfcx(4 / (s + 1) - 2) * 2 / (s + 1)), 23
    )
)


@inlined
def log(x: float) -> float:
    """Return the logarithm of a positive, finite x that is not subnormal."""
    bits = np.float64(x).view(np.int64)
    power = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (power << 52)).view(np.float64)
    s = (mantissa - 1) / (mantissa + 1)
    s2 = s * s
    s4 = s2 * s2
    low = (2 + s2 * (2 / 3)) + s4 * (2 / 5 + s2 * (2 / 7))
    high = (2 / 9 + s2 * (2 / 11)) + s4 * (2 / 13 + s2 * (2 / 15) + s4 * (2 / 17))
    exponent = np.int64(power + _ROUNDER_BITS).view(np.float64) - _ROUNDER
    return exponent * _LOG_2 + s * (low + s4 * s4 * high)


@inlined
def exp(x: float) -> float:
    """Return the exponential of x ≤ 700, and 0 below `LOG_TINY`."""
    shifted = x * (1 / _LOG_2) + _ROUNDER
    r = x - (shifted - _ROUNDER) * _LOG_2
    r2 = r * r
    r4 = r2 * r2
    low = (1 + r) + r2 * (1 / 2 + r * (1 / 6))
    middle = (1 / 24 + r * (1 / 120)) + r2 * (1 / 720 + r * (1 / 5040))
    high = (1 / 40320 + r * (1 / 362880)) + r2 * (1 / 3628800 + r * (1 / 39916800))
    scale = np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)
    value = (low + r4 * (middle + r4 * (high + r4 * (1 / 479001600)))) * scale
    return value if x > LOG_TINY else 0.0


@inlined
def log_ndtr(u: float) -> float:
    """Return log Φ(u), for the standard normal distribution function Φ."""
    t = 2 / (2 + abs(u) * math.sqrt(0.5))
    s, even, odd = 2 * t - 1, 0.0, 0.0
    for i in range(11, -1, -1):
        even, odd = even * (s * s) + _ERFC[2 * i], odd * (s * s) + _ERFC[2 * i + 1]
    exponent = even + s * odd - 0.5 * u * u
    tail = 0.5 * t * exp(exponent)
    return log(0.5 * t if u < 0 else 1 - tail) + (exponent if u < 0 else 0.0)
