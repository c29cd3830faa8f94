"""A column's recent past, from which the default model takes every scale that it needs."""

import math

import numpy as np

from pymc_postbayes.changepoint.model import middle
from pymc_postbayes.graphs.jit import inlined

WINDOW = 21
# The column's scale; its last value and step; its smallest and its usual step that is not a tie;
# the shares of ties and leaps; and the sizes of first and second differences, each in order of time
# and of size.
ORIGIN, UNIT, LAST, STEP, _RESOLUTION, _USUAL, _TIES, _LEAPS, _CURSOR, _FIRST = range(10)
_SECOND = _FIRST + 2 * WINDOW
SIZE = _SECOND + 2 * WINDOW

_TINY, _ROUNDING = 1e-60, 1e-13
_SD_PER_MEDIAN = 1.4826
_USUAL_LEAPS = 0.04  # as from 2% of spikes
_MEMORY = 0.01  # the last point's part in the shares, and in the columns' agreement


def fill(history: np.ndarray, z: np.ndarray, scale: np.ndarray, ahead: bool) -> None:
    """Start from the values next to the first that will be absorbed, which follow or precede it."""
    near = z[: WINDOW + 2] if ahead else z[-WINDOW - 2 :]
    drift = middle(np.diff(near)) if len(near) > 5 else 0.0
    nearest, lags = (near[:5], -1 - np.arange(5)) if ahead else (near[:-6:-1], np.arange(5))
    level = middle(nearest + drift * lags[: len(nearest)])
    history[[ORIGIN, UNIT, LAST, STEP, _RESOLUTION]] = *scale, level, drift, np.inf
    for order, at in ((2, _SECOND), (1, _FIRST)):
        sizes = np.resize(np.abs(np.diff(near, order)), WINDOW)
        history[at : at + 2 * WINDOW] = np.concatenate([sizes, np.sort(sizes)])
        untied = sizes[sizes > _ROUNDING * (abs(level) + abs(scale[0] / scale[1]))]
        history[_RESOLUTION] = untied.min(initial=history[_RESOLUTION])
    if not len(untied) and (scale[0] + scale[1] * level) % 1 == 0:
        history[_RESOLUTION] = 1 / max(scale[1], _TINY)  # counts, until a smaller step comes
    history[_LEAPS] = _USUAL_LEAPS
    history[_USUAL], history[_TIES] = middle(untied) if len(untied) else 0, 1 - len(untied) / WINDOW


@inlined
def _rounding(history: np.ndarray) -> float:
    """A value near zero still carries the error of having the origin subtracted from it."""
    return max(_ROUNDING * (abs(history[LAST]) + abs(history[ORIGIN] / history[UNIT])), _TINY)


@inlined
def refine(history: np.ndarray, jump: float) -> None:
    """Track the smallest recent difference, which is the spacing of rounded values."""
    size, bend = abs(jump), abs(jump - history[STEP])
    if size > _rounding(history):
        smallest = min(size, bend) if bend > _rounding(history) else size
        history[_RESOLUTION] = min(1.05 * history[_RESOLUTION], smallest)
        usual = history[_USUAL]
        # A usual step that is unknown, or that came from a wild value, is replaced outright.
        history[_USUAL] = (
            usual * (1.1 if size > usual else 1 / 1.1) if 0 < usual < 1e6 * size else size
        )


@inlined
def resolution(history: np.ndarray) -> float:
    is_known = history[_RESOLUTION] < np.inf
    return max(history[_RESOLUTION] if is_known else 0.0, _rounding(history))


@inlined
def scales(history: np.ndarray) -> tuple[float, float, float, float]:
    """Return the typical first and second differences, the least variance and the greatest density.

    Without those bounds, a run of ties in rounded or sparse data would be unlimited evidence.
    """
    finest = resolution(history)
    sparse = math.sqrt(history[_TIES] * (1 - history[_TIES]) / 2) * history[_USUAL]
    least, median = max(0.7 * finest, 2 * sparse), WINDOW + WINDOW // 2
    step = max(_SD_PER_MEDIAN * history[_FIRST + median], least)
    bend = max(_SD_PER_MEDIAN * history[_SECOND + median], least, 1e-5 * step)
    return step, bend, max(0.1 * finest, sparse) ** 2, 1 / max(finest, 2.5 * sparse)


@inlined
def remember(history: np.ndarray, z: float, jump: float, step: float) -> None:
    cursor = int(history[_CURSOR])
    for at, size in ((_FIRST, abs(jump)), (_SECOND, abs(jump - history[STEP]))):
        i, first, last = at + WINDOW, at + WINDOW, at + 2 * WINDOW - 1
        while i < last and history[i] != history[at + cursor]:
            i += 1
        while i > first and history[i - 1] > size:
            history[i], i = history[i - 1], i - 1
        while i < last and history[i + 1] < size:
            history[i], i = history[i + 1], i + 1
        history[i] = history[at + cursor] = size
    history[_TIES] += _MEMORY * ((abs(jump) <= _rounding(history)) - history[_TIES])
    history[_LEAPS] += _MEMORY * ((abs(jump) > 3 * step) - history[_LEAPS])
    history[LAST], history[STEP], history[_CURSOR] = z, jump, (cursor + 1) % WINDOW


@inlined
def learning_rate(histories: np.ndarray, agreement: np.ndarray, column: int) -> float:
    """Return a column's learning rate, which discounts evidence that the kinds would overstate.

    It is 1 over the number of columns that move with this one, and lower if leaps are common.

    `agreement` sums the products of two columns' directions at [i, j], and counts them at [j, i].
    Columns up to this one have taken their step.
    """
    copies = 1.0
    for other in range(len(histories)):
        i, j = min(other, column), max(other, column)
        if other < column:
            product = np.sign(histories[i, STEP]) * np.sign(histories[j, STEP])
            agreement[i, j] += product - _MEMORY * agreement[i, j]
            agreement[j, i] += 1 - _MEMORY * agreement[j, i]
        if other != column:
            correlation = math.sin(math.pi / 2 * agreement[i, j] / (agreement[j, i] + 3))
            copies += max(correlation**2 - 0.1, 0.0) / 0.9  # the rest is sampling error
    return 1 / (copies * (1 + 10 * max(histories[column, _LEAPS] - _USUAL_LEAPS, 0.0)))
