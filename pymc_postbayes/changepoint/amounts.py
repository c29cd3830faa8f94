"""The default model's law for amounts: skewed positive values, perhaps among many zeros.

Whether a value is positive is a coin toss, or follows the last one to a fixed degree, as rain does.
The sixth root of a positive value is Student. Amounts are in the column's unit, but from zero.
"""

import math

import numpy as np
from scipy.special import ndtri

from pymc_postbayes.changepoint.layout import (
    AMOUNT_SHARE,
    AMOUNT_WEIGHT,
    PERSISTS,
    POSITIVES,
    ROOT,
    ROOT_SQUARES,
    ROOTS,
    VALUES,
    WAS_POSITIVE,
)
from pymc_postbayes.changepoint.outliers import WIDE, cauchy, weigh
from pymc_postbayes.graphs.jit import inlined

_POWER = 1 / 6  # between the logarithm, which suits a lognormal, and the fourth root of a gamma
_DOF, _HEIGHT = 7, 0.38499  # the Student t's, and its density at zero
# The sd of a root over its mean: before any data, and at the least. Less is left to the Gaussians.
_USUAL, _LEAST = 1.1 * _POWER, 0.4 * _POWER
_PRIOR_VALUES = 4.0
_PERSISTENCE = 0.45  # any more, and a long spell of zeros would pass for chance
_SCORES = ndtri((np.arange(200) + 0.5) / 200)


@inlined
def root_of(amount: float) -> float:
    """Return the root, or the amount itself if that is not positive."""
    return amount**_POWER if amount > 0 else amount


@inlined
def begin(b: np.ndarray, root: float) -> None:
    """Start a segment at a value. If that is zero, the last segment's amounts are a weak guide."""
    is_positive = 1.0 * (root > 0)
    b[POSITIVES], b[VALUES], b[WAS_POSITIVE], b[PERSISTS] = 0.5 + is_positive, 2.0, is_positive, 0.5
    b[ROOTS], b[ROOT] = (1.0, root) if is_positive else (0.2, b[ROOT])
    b[ROOT_SQUARES], b[AMOUNT_WEIGHT] = 0.0, 1.0


@inlined
def _chances(b: np.ndarray) -> tuple[float, float]:
    """Return the probability of a positive value, without persistence and with it."""
    usual = b[POSITIVES] / b[VALUES]
    return usual, usual + _PERSISTENCE * (b[WAS_POSITIVE] - usual)


@inlined
def _variance(b: np.ndarray) -> float:
    """Return the predictive variance of a root."""
    square = b[ROOT] * b[ROOT]
    learnt = (_PRIOR_VALUES * _USUAL**2 * square + b[ROOT_SQUARES]) / (_PRIOR_VALUES + b[ROOTS])
    return max(learnt, _LEAST**2 * square) * (1 + 1 / b[ROOTS])


@inlined
def update(
    b: np.ndarray, amount: float, root: float, atom: float, peak: float, step: float, again: float
) -> None:
    """Absorb an amount. `atom` is its density if zero is certain, and no other exceeds `peak`."""
    usual, persistent = _chances(b)
    if root <= 0:
        usual, persistent = 1 - usual, 1 - persistent
    chance = usual + b[PERSISTS] * (persistent - usual)
    e, cube = root - b[ROOT], b[ROOT] * b[ROOT] * b[ROOT]
    far, closeness = cauchy(amount - cube * cube, WIDE * max(step, cube * cube)), 1.0
    if root <= 0:
        near = atom
    elif b[ROOT] == 0:
        near = min(0.1 / amount, peak)  # the first amount may be of any size
    else:
        precision = 1 / _variance(b)
        closeness = _DOF / (_DOF + e * e * precision)
        near = min(_HEIGHT * math.sqrt(precision) * closeness**4 * _POWER * root / amount, peak)
    density, w = weigh(0, b[AMOUNT_WEIGHT], chance * near, min(far, peak), again)
    b[AMOUNT_SHARE], b[AMOUNT_WEIGHT] = b[AMOUNT_SHARE] * density, w
    b[PERSISTS] *= 1 + w * (persistent / chance - 1)
    b[VALUES] += w
    b[WAS_POSITIVE] += w * ((root > 0) - b[WAS_POSITIVE])
    if root > 0:
        b[POSITIVES] += w
        trust = w * closeness * (1 + 1 / _DOF)
        pull = trust / (b[ROOTS] + trust) if b[ROOT] else 1.0
        b[ROOT_SQUARES] += trust * (1 - pull) * e * e
        b[ROOT] += pull * e
        b[ROOTS] += trust


def moments(b: np.ndarray) -> tuple[float, float]:
    """Return the mean and variance of the next amount, with normal roots in place of Student."""
    usual, persistent = _chances(b)
    chance = usual + b[PERSISTS] * (persistent - usual)
    amounts = np.maximum(b[ROOT] + np.sqrt(_variance(b)) * _SCORES, 0) ** (1 / _POWER)
    mean = chance * amounts.mean()
    return mean, chance * np.mean(amounts**2) - mean**2
