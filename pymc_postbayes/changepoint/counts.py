"""The default model's laws of counts: Poisson, geometric and Bernoulli, with one mean for all."""

import math

import numpy as np

from pymc_postbayes.changepoint import kinds
from pymc_postbayes.changepoint.layout import COUNT_LAWS, COUNT_SHARE, COUNT_WEIGHT, EXPOSURE, SHAPE
from pymc_postbayes.changepoint.outliers import WIDE, cauchy, weigh
from pymc_postbayes.graphs.jit import inlined
from pymc_postbayes.graphs.simd import exp, log


@inlined
def is_count(y: float) -> bool:
    return 0 <= y < 1e15 and y == math.floor(y)


@inlined
def begin(b: np.ndarray, count: float) -> None:
    b[SHAPE], b[EXPOSURE], b[COUNT_WEIGHT] = count + 0.5, 1.0, 1.0
    b[COUNT_LAWS], b[COUNT_LAWS + 1], b[COUNT_LAWS + 2] = 0.6, 0.2, 0.2


@inlined
def update(b: np.ndarray, count: float, unit: float, again: float) -> None:
    """Absorb a value in the data's own units. Its density is for the scaled value."""
    shape, exposure, poisson, geometric, bernoulli = b[SHAPE], b[EXPOSURE], 0.0, 0.0, 0.0
    if is_count(count):
        ways = math.lgamma(shape + count) - math.lgamma(shape) - math.lgamma(count + 1)
        poisson = exp(ways - shape * log(1 + 1 / exposure) - count * log(1 + exposure))
        geometric = exp(-count * log(1 + exposure / shape)) * exposure / (shape + exposure)
        chance = min(shape, exposure + 0.5) / (exposure + 1)
        bernoulli = chance * (count == 1) + (1 - chance) * (count == 0)
    far = cauchy(count - shape / exposure, WIDE * math.sqrt(shape / exposure + 0.1))
    near, total = 0.0, 0.0
    for at, mass in enumerate((poisson, geometric, bernoulli)):
        near += b[COUNT_LAWS + at] * mass
        b[COUNT_LAWS + at] *= mass + kinds.OUTLIER[0] * far + 1e-100
        total += b[COUNT_LAWS + at]
    for at in range(3):
        b[COUNT_LAWS + at] = b[COUNT_LAWS + at] / total + 1e-100
    density, w = weigh(0, b[COUNT_WEIGHT], near * unit, far * unit, again)
    b[SHAPE], b[EXPOSURE], b[COUNT_WEIGHT] = shape + (w * count if w else 0.0), exposure + w, w
    b[COUNT_SHARE] *= density
