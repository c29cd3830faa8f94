"""How widely the residuals really scatter, so that understated noise is not taken for outliers.

A sensor's scatter is a running median, as a multiple of its predictive variance. It follows the
lesser of a residual and its change since the last one, which neither a jump nor a stuck sensor
keeps high, and which an outlier raises only once.
"""

import warnings

import numpy as np

from pymc_postbayes.graphs.jit import inlined
from pymc_postbayes.kalman.algebra import Array
from pymc_postbayes.kalman.weighing import LAST, READINGS, SCATTER, UNBELIEVABLE

_MEDIAN = 0.2  # of min(z², (z − z′)² / 2), for independent standard normals
_TOLERATED = 4.0  # heavy tails or frequent outliers raise the scatter up to about this
_FIRST_RATE, _LEAST_RATE = 8.0, 0.05  # the relative step of the median falls as 1 / readings
_UNRELATED = 1e-12  # a squared correlation
_WIDEST_MARGIN = 4.0
_ALARMING = 25.0


@inlined
def note(memory: Array, j: int, e: float, variance: float) -> None:
    """Move sensor j's scatter one step towards its latest residual."""
    if not e * e < UNBELIEVABLE * variance:
        return
    size = min(e * e, (e - memory[LAST, j]) ** 2 / 2)
    memory[LAST, j] = e
    memory[READINGS, j] += 1
    scatter = max(memory[SCATTER, j], 1.0)
    if size > _MEDIAN * scatter * variance or scatter > 1:
        step = 1 + max(_FIRST_RATE / (memory[READINGS, j] + 1), _LEAST_RATE)
        if size > _MEDIAN * scatter * variance:
            scatter = max(scatter, min(scatter * step, 2 * size / variance))
        else:
            scatter /= step
    memory[SCATTER, j] = scatter


@inlined
def is_wide(memory: Array, j: int) -> bool:
    return memory[SCATTER, j] > _TOLERATED


@inlined
def allowance(memory: Array, S: Array, j: int, d: int) -> float:
    """Return what sensor j's residual is divided by before it is judged.

    The calmest of the sensors correlated with it decides, so that one gone wild stays rejected.
    """
    least = memory[SCATTER, j]
    for k in range(d):
        if memory[READINGS, k] and S[j, k] ** 2 > _UNRELATED * S[j, j] * S[k, k]:
            least = min(least, memory[SCATTER, k])
    # Where Q is what is too small, the filter lags, and its residuals exceed their changes.
    margin = min(max(least / 10, 1.0), _WIDEST_MARGIN)
    return np.sqrt(max(margin * (least - _TOLERATED**2 / max(least, 1.0)), 1.0))


def warn_if_understated(memory: Array) -> None:
    """Warn if, in the memory of any series, a sensor ended far noisier than the model allows."""
    scatter = np.where(memory[:, READINGS] >= 20, memory[:, SCATTER], 0.0).max(axis=0)
    if scatter.max() > _ALARMING:
        warnings.warn(
            f"The residuals of sensor {scatter.argmax()} scatter about {scatter.max() ** 0.5:.2g} "
            "times as widely as Q and R allow. Unless it is faulty, they are too small, so the "
            "intervals are too narrow and the estimates suffer. Q and R are variances, not "
            "standard deviations; pb.kalman.Potential learns them.",
            stacklevel=4,
        )
