"""The default model's update: a bank of small Kalman filters in each slot, averaged by evidence.

Each filter follows z = level + noise + error, where the level has a slope and the noise is AR(1).
Its variances are multiples of one unknown σ², so its predictive is a Student t.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_postbayes.changepoint.recursion import absorbs
from pymc_postbayes.changepoint.vector import compiled, exp, inlined, log

_DRIFT = 0.06  # a σ² that drifts is learnt from the last 1 / 0.06 points
# Variances of the error, of the noise's innovation and of the steps in level and slope; the noise's
# autocorrelation; whether there is a slope; how fast σ² is forgotten; and the prior weight.
_KINDS = np.array(
    [
        [1, 0, 0.0, 0.0, 0.00, 0, 0, 8],  # a level
        [1, 0, 0.0, 0.0, 0.00, 1, 0, 2],  # a line
        [0, 1, 0.0, 0.0, 0.45, 0, 0, 1],  # a level, with autocorrelated noise
        [0, 1, 0.0, 0.0, 0.80, 0, 0, 1],
        [0, 1, 0.0, 0.0, 0.70, 1, 0, 0.5],  # a line, with autocorrelated noise
        [1, 0, 0.0, 0.0, 0.00, 0, _DRIFT, 1],  # a level or a line, with a drifting variance
        [0, 1, 0.0, 0.0, 0.30, 1, _DRIFT, 1],
        [0, 0, 1.0, 0.0, 0.00, 0, _DRIFT, 1],  # a random walk: plain, with drift, and with errors
        [0, 0, 1.0, 0.0, 0.00, 1, _DRIFT, 1],
        [1, 0, 0.3, 0.0, 0.00, 1, _DRIFT, 1],
        [0, 0, 0.5, 0.5, 0.00, 1, _DRIFT, 0.5],  # a smooth curve: plain, and with errors
        [1, 0, 0.0, 1e-3, 0.0, 1, _DRIFT, 0.5],
    ]
)
ERROR, INNOVATION, LEVEL_STEP, SLOPE_STEP, RHO, _SLOPED, _FORGET, _PRIOR = _KINDS.T.copy()
_PRIOR /= _PRIOR.sum()
_NOISE_VARIANCE = INNOVATION / (1 - RHO**2)
# The variance of a second difference, over σ².
_ROUGHNESS = 6 * ERROR + INNOVATION * (6 - 2 * RHO) / (1 + RHO) + 2 * LEVEL_STEP + SLOPE_STEP
KINDS = len(_KINDS)

# A slot is one flat block, so that the compiler can tell that its fields do not overlap. Each of
# these has an entry for every kind. LL to NN are the covariances of level, slope and noise, over σ².
LEVEL, SLOPE, NOISE, LL, LS, LN, SS, SN, NN, DOF, SQUARES, WEIGHT, SHARE = range(0, 13 * KINDS, KINDS)
_RESIDUAL, _SPREAD, _NEAR, _FAR = range(13 * KINDS, 17 * KINDS, KINDS)  # working space
# The Poisson model's gamma posterior, last weight and share, and whether the segment has a value.
SHAPE, EXPOSURE, COUNT_WEIGHT, COUNT_SHARE, _BEGUN = range(17 * KINDS, 17 * KINDS + 5)
BLOCK = 17 * KINDS + 8

# A column's recent past: its scale, last value and step, resolution, and two windows of the sizes of
# first and second differences, each in order of time and of size.
WINDOW = 21
ORIGIN, UNIT, _LAST, _STEP, _RESOLUTION, _CURSOR, _FIRST = range(7)
_SECOND = _FIRST + 2 * WINDOW
HISTORY = _SECOND + 2 * WINDOW

_OUTLIER, _BURST = 0.01, 0.6  # the chance of an outlier after a good point, and after an outlier
_WIDE = 3.0  # the scale of outliers and jumps, in predictive sds and typical steps
_SLOPE_PRIOR = 0.3  # the variance of a new slope, in squared typical steps
_COUNT_PRIOR, _LARGEST_COUNT = 0.3, 50
_TINY, _ROUNDING = 1e-60, 1e-13
_SD_PER_MEDIAN = 1.4826


class Bank(NamedTuple):
    history: np.ndarray  # column × HISTORY
    slots: np.ndarray  # column × slot × BLOCK


def prime(bank: Bank, column: int, z: np.ndarray, scale: np.ndarray, ahead: bool) -> None:
    """Fill the windows, and start every slot from the values next to the first one it will see."""
    history, near = bank.history[column], z[: WINDOW + 2] if ahead else z[-WINDOW - 2 :]
    level = np.quantile(near[:3] if ahead else near[-3:], 0.5, method="lower")
    history[[ORIGIN, UNIT, _LAST, _RESOLUTION]] = *scale, level, np.inf
    for order, at in ((1, _FIRST), (2, _SECOND)):
        sizes = np.resize(np.abs(np.diff(near, order)), WINDOW)
        history[at : at + 2 * WINDOW] = np.concatenate([sizes, np.sort(sizes)])
        real = sizes[sizes > _ROUNDING * abs(level + scale[0] / scale[1])]
        history[_RESOLUTION] = real.min(initial=history[_RESOLUTION])
    counts = bool((near * scale[1] % 1 == 0).all())
    _begin_series(bank.slots[column, 0], history, level, counts)
    bank.slots[column, 1:] = bank.slots[column, 0]


def forecast(bank: Bank, slot: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance of each column's next value, averaged over the kinds."""
    blocks, (origin, unit) = bank.slots[:, slot].copy(), bank.history[:, [ORIGIN, UNIT]].T
    for block in blocks:
        _predict(block)

    def field(at: int) -> np.ndarray:
        return blocks[:, at : at + KINDS].T

    with np.errstate(divide="ignore", invalid="ignore"):  # for a column that has no values yet
        spread = field(LL) + 2 * field(LN) + field(NN) + ERROR[:, None]
        variance = spread * field(SQUARES) / np.maximum(field(DOF) - 2, 1)
        rate = blocks[:, SHAPE] / blocks[:, EXPOSURE]
        means = np.vstack([field(LEVEL) + field(NOISE), (rate - origin) / unit])
        variances = np.vstack([variance, rate * (1 + 1 / blocks[:, EXPOSURE]) / unit / unit])
        shares = np.vstack([field(SHARE), blocks[:, COUNT_SHARE]])
        mean = np.sum(shares * means, axis=0, where=shares > 1e-6)
        return mean, np.sum(shares * (variances + (means - mean) ** 2), axis=0, where=shares > 1e-6)


@compiled
def _begin_series(block: np.ndarray, history: np.ndarray, level: float, counts: bool) -> None:
    """The first segment has firmer priors than later ones, or an early spike would end it."""
    step, bend, _ = _scales(history)
    _begin(block, level, step, bend, 4.0, 4.0, _count(history, level) if counts else -1.0)


@absorbs(Bank)
def _absorb(
    state: Bank, column: int, z: float, fresh: int, log_density: np.ndarray, weight: np.ndarray
) -> None:
    history, slots = state.history[column], state.slots[column]
    if fresh >= 0:
        slots[fresh, _BEGUN] = 0.0
    if math.isnan(z):
        for k in range(len(slots)):
            _predict(slots[k])
            weight[k] = 1.0
        return
    jump = z - history[_LAST]
    _refine(history, z, jump)
    step, bend, resolution = _scales(history)
    count, again = _count(history, z), _cauchy(jump, 1.5 * step)
    for k in range(len(slots)):
        _predict(slots[k])
    for k in range(len(slots)):
        _compare(slots[k], z, resolution)
    for k in range(len(slots)):
        block = slots[k]
        if block[_BEGUN]:
            density, weight[k] = _update(block, again, resolution, count, history[UNIT])
        else:
            _begin(block, z, step, bend, 1.0, 0.0, count)
            density, weight[k] = _cauchy(jump, _WIDE * step), 1.0
        log_density[k] += log(density)
    _remember(history, z, jump)


@inlined
def _cauchy(e: float, scale: float) -> float:
    return scale / (math.pi * (scale * scale + e * e))


@inlined
def _count(history: np.ndarray, z: float) -> float:
    """Return the value in its own units if it is a count, and otherwise −1."""
    y = history[ORIGIN] + history[UNIT] * z
    return y if 0 <= y < 1e15 and y == math.floor(y) else -1.0


@inlined
def _refine(history: np.ndarray, z: float, jump: float) -> None:
    """Track the smallest recent difference, which is the spacing of rounded or tied values."""
    rounding = _ROUNDING * abs(z + history[ORIGIN] / history[UNIT])
    if abs(jump) > rounding:
        bend = abs(jump - history[_STEP])
        smallest = min(abs(jump), bend) if bend > rounding else abs(jump)
        history[_RESOLUTION] = min(1.05 * history[_RESOLUTION], smallest)


@inlined
def _scales(history: np.ndarray) -> tuple[float, float, float]:
    """Return the typical sizes of first and second differences, and the resolution."""
    rounding = max(_ROUNDING * abs(history[_LAST] + history[ORIGIN] / history[UNIT]), _TINY)
    known = history[_RESOLUTION] < np.inf
    resolution = max(history[_RESOLUTION], rounding) if known else rounding
    middle = WINDOW + WINDOW // 2
    step = max(_SD_PER_MEDIAN * history[_FIRST + middle], 0.7 * resolution)
    bend = max(_SD_PER_MEDIAN * history[_SECOND + middle], 0.7 * resolution, 1e-5 * step)
    return step, bend, resolution


@inlined
def _remember(history: np.ndarray, z: float, jump: float) -> None:
    cursor = int(history[_CURSOR])
    for at, size in ((_FIRST, abs(jump)), (_SECOND, abs(jump - history[_STEP]))):
        ranked, i = history[at + WINDOW : at + 2 * WINDOW], 0
        while ranked[i] != history[at + cursor]:
            i += 1
        while i > 0 and ranked[i - 1] > size:
            ranked[i], i = ranked[i - 1], i - 1
        while i < WINDOW - 1 and ranked[i + 1] < size:
            ranked[i], i = ranked[i + 1], i + 1
        ranked[i] = history[at + cursor] = size
    history[_LAST], history[_STEP], history[_CURSOR] = z, jump, (cursor + 1) % WINDOW


@inlined
def _begin(
    b: np.ndarray, z: float, step: float, bend: float, dof: float, doubt: float, count: float
) -> None:
    """Start a segment at the value z, which is known to within √doubt typical steps."""
    count_share = _COUNT_PRIOR if 0 <= count <= _LARGEST_COUNT else 0.0
    for m in range(KINDS):
        variance = bend * bend / _ROUGHNESS[m]
        steps = step * step / variance
        b[LEVEL + m], b[SLOPE + m], b[NOISE + m], b[LS + m], b[SN + m] = z, 0.0, 0.0, 0.0, 0.0
        b[LL + m] = ERROR[m] + _NOISE_VARIANCE[m] + doubt * steps
        b[LN + m], b[NN + m] = -_NOISE_VARIANCE[m], _NOISE_VARIANCE[m]
        b[SS + m] = _SLOPED[m] * _SLOPE_PRIOR * steps
        b[DOF + m], b[SQUARES + m] = dof, dof * variance
        b[WEIGHT + m], b[SHARE + m] = 1.0, _PRIOR[m] * (1 - count_share)
    b[SHAPE], b[EXPOSURE], b[COUNT_WEIGHT] = max(count, 0.0) + 0.5, 1.0, 1.0
    b[COUNT_SHARE], b[_BEGUN] = count_share, 1.0


@inlined
def _predict(b: np.ndarray) -> None:
    for m in range(KINDS):
        rho, ls = RHO[m], b[LS + m] + b[SS + m]
        b[LEVEL + m] += b[SLOPE + m]
        b[NOISE + m] *= rho
        b[LL + m] += b[LS + m] + ls + LEVEL_STEP[m]
        b[LS + m] = ls
        b[SS + m] += SLOPE_STEP[m]
        b[LN + m] = rho * (b[LN + m] + b[SN + m])
        b[SN + m] *= rho
        b[NN + m] = rho * rho * b[NN + m] + INNOVATION[m]


@inlined
def _compare(b: np.ndarray, z: float, resolution: float) -> None:
    """Find each filter's density for z as a good point and as an outlier.

    No density exceeds 1 / resolution, or a run of ties would be unbounded evidence.
    """
    floor, cap = (0.1 * resolution) ** 2, 1 / resolution
    for m in range(KINDS):
        spread = max(b[LL + m] + 2 * b[LN + m] + b[NN + m] + ERROR[m], 0.1)
        e, r = z - b[LEVEL + m] - b[NOISE + m], 1 / b[DOF + m]
        precision = 1 / max(b[SQUARES + m] * r * spread, floor)
        root, distance = math.sqrt(precision), e * e * precision
        height = 0.39894228 + r * (-0.0997 + r * 0.019)  # the Student t's, to 0.4% or better
        tail = exp(-0.5 * (b[DOF + m] + 1) * log(1 + distance * r))
        b[_RESIDUAL + m], b[_SPREAD + m] = e, 1 / spread
        b[_NEAR + m] = min(height * root * tail, cap)
        b[_FAR + m] = root * (_WIDE / math.pi) / (_WIDE * _WIDE + distance)


@inlined
def _weigh(last: float, near: float, far: float, again: float) -> tuple[float, float]:
    """Return the density and the weight. An outlier may follow another, and lie close to it."""
    good = (last * (1 - _OUTLIER) + (1 - last) * (1 - _BURST)) * near
    density = good + last * _OUTLIER * far + (1 - last) * (_BURST / 2) * (again + far) + 1e-290
    weight = good / density
    return density, weight if weight > 1e-6 else 0.0


@inlined
def _update(
    b: np.ndarray, again: float, resolution: float, count: float, unit: float
) -> tuple[float, float]:
    """Absorb the value, and return its density and weight, averaged over the kinds."""
    floor = (0.1 * resolution) ** 2
    for m in range(KINDS):
        density, w = _weigh(b[WEIGHT + m], b[_NEAR + m], b[_FAR + m], again)
        gain, distance = w * b[_SPREAD + m], b[_RESIDUAL + m] ** 2 * b[_SPREAD + m]
        dof, squares = b[DOF + m] + w, b[SQUARES + m] + w * distance
        # Doubt about whether the point was good leaves the state less certain.
        shrink = gain * (1 - (1 - w) * distance * dof / (squares + floor))
        level, slope, noise = b[LL + m] + b[LN + m], b[LS + m] + b[SN + m], b[LN + m] + b[NN + m]
        move, kept = gain * b[_RESIDUAL + m], 1 - w * _FORGET[m]
        b[LEVEL + m] += move * level
        b[SLOPE + m] += move * slope
        b[NOISE + m] += move * noise
        b[LL + m] -= shrink * level * level
        b[LS + m] -= shrink * level * slope
        b[LN + m] -= shrink * level * noise
        b[SS + m] -= shrink * slope * slope
        b[SN + m] -= shrink * slope * noise
        b[NN + m] -= shrink * noise * noise
        b[DOF + m], b[SQUARES + m], b[WEIGHT + m] = dof * kept, squares * kept + 1e-280, w
        b[SHARE + m] *= density
    if b[COUNT_SHARE] > 0:
        _update_count(b, count, unit, again)
    total, weight = b[COUNT_SHARE] + 1e-300, b[COUNT_SHARE] * b[COUNT_WEIGHT]
    for m in range(KINDS):
        total += b[SHARE + m]
        weight += b[SHARE + m] * b[WEIGHT + m]
    inverse = 1 / total
    for m in range(KINDS):
        b[SHARE + m] = b[SHARE + m] * inverse + 1e-100
    b[COUNT_SHARE] = b[COUNT_SHARE] * inverse if b[COUNT_SHARE] > 1e-100 * total else 0.0
    return total, weight * inverse


@inlined
def _update_count(b: np.ndarray, count: float, unit: float, again: float) -> None:
    shape, exposure, near = b[SHAPE], b[EXPOSURE], 0.0
    if count >= 0:
        ways = math.lgamma(shape + count) - math.lgamma(shape) - math.lgamma(count + 1)
        near = exp(ways - shape * log(1 + 1 / exposure) - count * log(1 + exposure))
    far = _cauchy(count - shape / exposure, _WIDE * math.sqrt(shape / exposure + 0.1))
    density, w = _weigh(b[COUNT_WEIGHT], near * unit, far * unit, again)
    b[SHAPE], b[EXPOSURE], b[COUNT_WEIGHT] = shape + w * count, exposure + w, w
    b[COUNT_SHARE] *= density
