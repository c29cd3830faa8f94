"""The default model's update: in each slot, one small Kalman filter for every kind of segment."""

import math
from typing import NamedTuple

import numpy as np

from pymc_postbayes.changepoint import history, kinds
from pymc_postbayes.changepoint.kinds import KINDS
from pymc_postbayes.changepoint.model import middle
from pymc_postbayes.changepoint.recursion import absorbs
from pymc_postbayes.graphs.jit import inlined, kernel
from pymc_postbayes.graphs.simd import exp, log
from pymc_postbayes.graphs.views import borrow

# A slot is one flat block, so that the compiler can tell that its fields do not overlap. These have
# an entry for every kind: the state, and its covariances over σ²;
LEVEL, SLOPE, NOISE, LL, LS, LN, SS, SN, NN = range(0, 9 * KINDS, KINDS)
# the posterior of σ², with the prior's part of it; the last point's weight; the kind's probability;
DOF, SQUARES, _PRESUMED, WEIGHT, SHARE = range(9 * KINDS, 14 * KINDS, KINDS)
# and working space.
_RESIDUAL, _SPREAD, _NEAR, _FAR, _TRUST = range(14 * KINDS, 19 * KINDS, KINDS)
# Then come the same for a model of counts, whether the segment still awaits its first value, and
# the probabilities of the three laws of counts.
SHAPE, EXPOSURE, COUNT_WEIGHT, COUNT_SHARE, _WAITING, _COUNT_LAWS = range(
    19 * KINDS, 19 * KINDS + 6
)
BLOCK = 19 * KINDS + 8

_WIDE = 3.0  # the scale of outliers and jumps, in predictive sds and typical steps
_SLOPE_PRIOR = 0.3  # the variance of a new slope, in squared typical steps
_COUNT_PRIOR, _LARGEST_COUNT = 0.3, 50


class Bank(NamedTuple):
    history: np.ndarray  # column × history.SIZE
    agreement: np.ndarray  # column × column
    slots: np.ndarray  # column × slot × BLOCK


def prime(bank: Bank, column: int, z: np.ndarray, scale: np.ndarray, ahead: bool) -> None:
    """Start every slot of a column from the values next to the first one that it will see."""
    history.fill(bank.history[column], z, scale, ahead)
    near = z[: history.WINDOW]
    whole = np.mean(near % max(1 / float(scale[1]), 1e-60) == 0) > 0.8
    count = scale[0] + scale[1] * middle(near) if whole else -1.0
    _begin_series(bank.slots[column, 0], bank.history[column], count)
    bank.slots[column, 1:] = bank.slots[column, 0]


def forecast(bank: Bank, slot: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance of each column's next value, averaged over the kinds."""
    blocks, (origin, unit) = bank.slots[:, slot].copy(), bank.history[:, :2].T
    for block in blocks:
        _predict(block)

    def field(at: int) -> np.ndarray:
        return blocks[:, at : at + KINDS].T

    with np.errstate(all="ignore"):  # a column may have no values yet, or none that are counts
        spread = field(LL) + 2 * field(LN) + field(NN) + kinds.ERROR[:, None]
        variance = spread * (field(SQUARES) + field(_PRESUMED)) / np.maximum(field(DOF) - 2, 1)
        rate = blocks[:, SHAPE] / blocks[:, EXPOSURE]
        means = np.vstack([field(LEVEL) + field(NOISE), (rate - origin) / unit])
        variances = np.vstack([variance, rate * (1 + 1 / blocks[:, EXPOSURE]) / unit / unit])
        shares = np.vstack([field(SHARE), blocks[:, COUNT_SHARE]])
        mean = np.sum(shares * means, axis=0, where=shares > 1e-6)
        return mean, np.sum(shares * (variances + (means - mean) ** 2), axis=0, where=shares > 1e-6)


@kernel
def _begin_series(block: np.ndarray, past: np.ndarray, count: float) -> None:
    """The first segment has firmer priors than later ones, or an early spike would end it."""
    block, past = borrow((block, past))
    step, bend, _, _ = history.scales(past)
    _begin(block, past[history.LAST], step, bend, 6.0, 0.25, count, -1)


@absorbs(Bank)
def _absorb(
    state: Bank,
    column: int,
    z: float,
    fresh: int,
    parent: int,
    log_density: np.ndarray,
    weight: np.ndarray,
) -> None:
    past, slots, columns = state.history[column], state.slots[column], len(state.history)
    if fresh >= 0:
        for i in range(BLOCK):
            slots[fresh, i] = slots[parent, i]
        slots[fresh, _WAITING] = 1.0
    for k in range(len(slots)):
        _predict(slots[k])
        weight[k] = 1.0
    if math.isnan(z):
        return
    jump = z - past[history.LAST]
    history.refine(past, jump)
    step, bend, floor, cap = history.scales(past)
    count, again = past[history.ORIGIN] + past[history.UNIT] * z, _cauchy(jump, 1.5 * step)
    history.remember(past, z, jump, step)
    rate = history.learning_rate(state.history, state.agreement, column)
    for k in range(len(slots)):
        _compare(slots[k], z, floor, cap)
    for k in range(len(slots)):
        block = slots[k]
        density, weight[k] = _update(block, again, floor, count, past[history.UNIT])
        if block[_WAITING]:
            # A change need not touch every column, so the best kind may go on as it was.
            stays = 0.8 * (1 - 1 / columns)
            same, new = stays * density, (1 - stays) * _cauchy(jump, _WIDE * step)
            density = same + new
            kept = _best_kind(block) if stays else -1
            _begin(block, z, step, bend, 2.0, 0.0, count, kept)
            _share_with(block, kept, same / density)
            weight[k] = (same * weight[k] + new) / density
        log_density[k] += rate * log(density)


@inlined
def _cauchy(e: float, scale: float) -> float:
    return scale / (math.pi * (scale * scale + e * e))


@inlined
def _is_count(y: float) -> bool:
    return 0 <= y < 1e15 and y == math.floor(y)


@inlined
def _best_kind(b: np.ndarray) -> int:
    """Return the most probable kind, or KINDS for the model of counts."""
    kind, best = KINDS, b[COUNT_SHARE]
    for m in range(KINDS):
        if b[SHARE + m] > best:
            kind, best = m, b[SHARE + m]
    return kind


@inlined
def _begin(
    b: np.ndarray,
    z: float,
    step: float,
    bend: float,
    dof: float,
    doubt: float,
    count: float,
    kept: int,
) -> None:
    """Start all kinds but one at the value z, which is known to within √doubt typical steps."""
    count_share = (
        _COUNT_PRIOR if _is_count(count) and count <= _LARGEST_COUNT and kept != KINDS else 0.0
    )
    total = 1.0  # a kind that fitted the last segment is likelier in this one
    for m in range(KINDS):
        total += b[SHARE + m]
    for m in range(KINDS):
        b[SHARE + m] = (kinds.PRIOR[m] + b[SHARE + m]) / total * (1 - count_share)
        if m == kept:
            continue
        variance, noise = bend * bend / kinds.ROUGHNESS[m], kinds.NOISE_VARIANCE[m]
        steps = step * step / variance
        b[LEVEL + m], b[SLOPE + m], b[NOISE + m], b[LS + m], b[SN + m] = z, 0.0, 0.0, 0.0, 0.0
        b[LL + m], b[LN + m], b[NN + m] = kinds.ERROR[m] + noise + doubt * steps, -noise, noise
        b[SS + m] = kinds.SLOPED[m] * _SLOPE_PRIOR * steps
        b[DOF + m], b[WEIGHT + m] = 1 + dof * kinds.FIRM[m], 1.0
        b[SQUARES + m], b[_PRESUMED + m] = (b[DOF + m] - 1) * variance, variance
    if kept != KINDS:
        b[SHAPE], b[EXPOSURE], b[COUNT_WEIGHT] = (count if count_share else 0.0) + 0.5, 1.0, 1.0
        b[_COUNT_LAWS], b[_COUNT_LAWS + 1], b[_COUNT_LAWS + 2] = 0.6, 0.2, 0.2
    b[COUNT_SHARE], b[_WAITING] = count_share, 0.0


@inlined
def _share_with(b: np.ndarray, kept: int, share: float) -> None:
    for m in range(KINDS):
        b[SHARE + m] = b[SHARE + m] * (1 - share) + share * (m == kept)
    b[COUNT_SHARE] = b[COUNT_SHARE] * (1 - share) + share * (kept == KINDS)


@inlined
def _predict(b: np.ndarray) -> None:
    for m in range(KINDS):
        rho, ls = kinds.RHO[m], b[LS + m] + b[SS + m]
        b[LEVEL + m] += b[SLOPE + m]
        b[NOISE + m] *= rho
        b[LL + m] += b[LS + m] + ls + kinds.LEVEL_STEP[m]
        b[LS + m] = ls
        b[SS + m] += kinds.SLOPE_STEP[m]
        b[LN + m] = rho * (b[LN + m] + b[SN + m])
        b[SN + m] *= rho
        b[NN + m] = rho * rho * b[NN + m] + kinds.INNOVATION[m]


@inlined
def _compare(b: np.ndarray, z: float, floor: float, cap: float) -> None:
    """Find each kind's density for z as a good point and as an outlier."""
    for m in range(KINDS):
        spread = max(b[LL + m] + 2 * b[LN + m] + b[NN + m] + kinds.ERROR[m], 0.1)
        e, r = z - b[LEVEL + m] - b[NOISE + m], 1 / b[DOF + m]
        precision = 1 / max((b[SQUARES + m] + b[_PRESUMED + m]) * r * spread, floor)
        root, distance = math.sqrt(precision), e * e * precision
        height = 0.39894228 + r * (-0.0997 + r * 0.019)  # the Student t's, to 0.4% or better
        tail = exp(-0.5 * (b[DOF + m] + 1) * log(1 + distance * r))
        b[_RESIDUAL + m], b[_SPREAD + m] = e, 1 / spread
        b[_TRUST + m] = kinds.REACH[m] / max(distance, kinds.REACH[m])
        b[_NEAR + m] = min(height * root * tail, cap)
        b[_FAR + m] = root * (_WIDE / math.pi) / (_WIDE * _WIDE + distance)


@inlined
def _weigh(kind: int, last: float, near: float, far: float, again: float) -> tuple[float, float]:
    """Return the density and the weight. An outlier may follow another, and lie close to it."""
    outlier, burst = kinds.OUTLIER[kind], kinds.BURST[kind]
    good = (last * (1 - outlier) + (1 - last) * (1 - burst)) * near
    density = good + last * outlier * far + (1 - last) * (burst / 2) * (again + far) + 1e-290
    weight = good / density
    return density, weight if weight > 1e-6 else 0.0


@inlined
def _update(
    b: np.ndarray, again: float, floor: float, count: float, unit: float
) -> tuple[float, float]:
    """Absorb the value, and return its density and weight, averaged over the kinds."""
    for m in range(KINDS):
        density, w = _weigh(m, b[WEIGHT + m], b[_NEAR + m], b[_FAR + m], again)
        w *= b[_TRUST + m]
        gain, distance = w * b[_SPREAD + m], b[_RESIDUAL + m] ** 2 * b[_SPREAD + m]
        dof, squares = b[DOF + m] + w, b[SQUARES + m] + w * distance
        # Doubt about whether the point was good leaves the state less certain.
        shrink = gain * (
            1 - (b[_TRUST + m] - w) * distance * dof / (squares + b[_PRESUMED + m] + floor)
        )
        level, slope, noise = b[LL + m] + b[LN + m], b[LS + m] + b[SN + m], b[LN + m] + b[NN + m]
        move, kept = gain * b[_RESIDUAL + m], 1 - w * kinds.FORGET[m]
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
        b[_PRESUMED + m] = b[_PRESUMED + m] * kinds.FADE[m] + 1e-280
        b[SHARE + m] *= density * kinds.PASSAGE[m]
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
    """The count model is Poisson, geometric or Bernoulli. All three learn from the same mean."""
    shape, exposure, poisson, geometric, bernoulli = b[SHAPE], b[EXPOSURE], 0.0, 0.0, 0.0
    if _is_count(count):
        ways = math.lgamma(shape + count) - math.lgamma(shape) - math.lgamma(count + 1)
        poisson = exp(ways - shape * log(1 + 1 / exposure) - count * log(1 + exposure))
        geometric = exp(-count * log(1 + exposure / shape)) * exposure / (shape + exposure)
        chance = min(shape, exposure + 0.5) / (exposure + 1)
        bernoulli = chance * (count == 1) + (1 - chance) * (count == 0)
    far = _cauchy(count - shape / exposure, _WIDE * math.sqrt(shape / exposure + 0.1))
    near, total = 0.0, 0.0
    for at, mass in enumerate((poisson, geometric, bernoulli)):
        near += b[_COUNT_LAWS + at] * mass
        b[_COUNT_LAWS + at] *= mass + kinds.OUTLIER[0] * far + 1e-100
        total += b[_COUNT_LAWS + at]
    for at in range(3):
        b[_COUNT_LAWS + at] = b[_COUNT_LAWS + at] / total + 1e-100
    density, w = _weigh(0, b[COUNT_WEIGHT], near * unit, far * unit, again)
    b[SHAPE], b[EXPOSURE], b[COUNT_WEIGHT] = shape + (w * count if w else 0.0), exposure + w, w
    b[COUNT_SHARE] *= density
