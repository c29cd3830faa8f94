"""How each law of the default model allows for spikes and bursts."""

import math

from pymc_postbayes.changepoint import kinds
from pymc_postbayes.graphs.jit import inlined

WIDE = 3.0  # the scale of outliers and jumps, in predictive sds and typical steps


@inlined
def cauchy(e: float, scale: float) -> float:
    return scale / (math.pi * (scale * scale + e * e))


@inlined
def weigh(kind: int, last: float, near: float, far: float, again: float) -> tuple[float, float]:
    """Return the density and the weight. An outlier may follow another, and lie close to it."""
    outlier, burst = kinds.OUTLIER[kind], kinds.BURST[kind]
    good = (last * (1 - outlier) + (1 - last) * (1 - burst)) * near
    density = good + last * outlier * far + (1 - last) * (burst / 2) * (again + far) + 1e-290
    weight = good / density
    return density, weight if weight > 1e-6 else 0.0
