"""The default model's update: in each slot, one small Kalman filter for every kind of segment."""

import math
from typing import NamedTuple

import numpy as np

from pymc_postbayes.changepoint import amounts, counts, history, kinds
from pymc_postbayes.changepoint.kinds import KINDS
from pymc_postbayes.changepoint.layout import (
    AMOUNT_SHARE,
    AMOUNT_WEIGHT,
    BLOCK,
    COUNT_SHARE,
    COUNT_WEIGHT,
    DOF,
    EXPOSURE,
    FAR,
    LEVEL,
    LL,
    LN,
    LS,
    NEAR,
    NN,
    NOISE,
    PRESUMED,
    RESIDUAL,
    SHAPE,
    SHARE,
    SLOPE,
    SN,
    SPREAD,
    SQUARES,
    SS,
    TRUST,
    WAITING,
    WEIGHT,
)
from pymc_postbayes.changepoint.model import middle
from pymc_postbayes.changepoint.outliers import WIDE, cauchy, weigh
from pymc_postbayes.changepoint.recursion import absorbs
from pymc_postbayes.graphs.jit import inlined
from pymc_postbayes.graphs.simd import exp, log

_SLOPE_PRIOR = 0.3  # the variance of a new slope, in squared typical steps
_COUNT_PRIOR, _LARGEST_COUNT = 0.3, 50
_AMOUNT_PRIOR, _LARGEST_AMOUNT = 0.02, 10  # in typical steps
_DROPOUTS = 0.3  # the share of outliers that are exactly zero
_COUNTS, _AMOUNTS = KINDS, KINDS + 1  # their numbers among the kinds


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
    block, past, amount = bank.slots[column, 0], bank.history[column], near + scale[0] / scale[1]
    step, bend, _, _ = history.scales(past)
    typical = middle(amount[amount > 0]) if middle(amount) > 0 else middle(amount)
    # The first segment has firmer priors than later ones, or an early spike would end it.
    _begin(block, past[history.LAST], step, bend, 6.0, 0.25, count, typical, -1)
    bank.slots[column, 1:] = block


def forecast(bank: Bank, slot: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance of each column's next value, averaged over the kinds."""
    blocks, (origin, unit) = bank.slots[:, slot].copy(), bank.history[:, :2].T
    for block in blocks:
        _predict(block)

    def field(at: int) -> np.ndarray:
        return blocks[:, at : at + KINDS].T

    with np.errstate(all="ignore"):  # a column may have no values yet, or none that are counts
        spread = field(LL) + 2 * field(LN) + field(NN) + kinds.ERROR[:, None]
        variance = spread * (field(SQUARES) + field(PRESUMED)) / np.maximum(field(DOF) - 2, 1)
        rate = blocks[:, SHAPE] / blocks[:, EXPOSURE]
        amount, scatter = np.transpose([amounts.moments(block) for block in blocks])
        means = np.vstack(
            [field(LEVEL) + field(NOISE), (rate - origin) / unit, amount - origin / unit]
        )
        variances = np.vstack(
            [variance, rate * (1 + 1 / blocks[:, EXPOSURE]) / unit / unit, scatter]
        )
        shares = np.vstack([field(SHARE), blocks[:, COUNT_SHARE], blocks[:, AMOUNT_SHARE]])
        mean = np.sum(shares * means, axis=0, where=shares > 1e-6)
        return mean, np.sum(shares * (variances + (means - mean) ** 2), axis=0, where=shares > 1e-6)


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
        slots[fresh, WAITING] = 1.0
    for k in range(len(slots)):
        _predict(slots[k])
        weight[k] = 1.0
    if math.isnan(z):
        return
    jump = z - past[history.LAST]
    history.refine(past, jump)
    step, bend, floor, cap = history.scales(past)
    origin, unit = past[history.ORIGIN], past[history.UNIT]
    count, amount, again = origin + unit * z, z + origin / unit, cauchy(jump, 1.5 * step)
    # A zero must count for as much as it does under the laws of counts and the Gaussian kinds.
    root, peak = amounts.root_of(amount), 1 / history.resolution(past)
    atom = max(unit, peak) * (amount == 0)
    history.remember(past, z, jump, step)
    rate = history.learning_rate(state.history, state.agreement, column)
    for k in range(len(slots)):
        _compare(slots[k], z, floor, cap, _DROPOUTS * atom)
    for k in range(len(slots)):
        block = slots[k]
        _update(block, again, floor)
        if block[COUNT_SHARE] > 0:
            counts.update(block, count, unit, again)
        if block[AMOUNT_SHARE] > 0:
            amounts.update(block, amount, root, atom, peak, step, again)
        density, weight[k] = _normalise(block)
        if block[WAITING]:
            # A change need not touch every column, so the best kind may go on as it was.
            stays = 0.8 * (1 - 1 / columns)
            same, new = stays * density, (1 - stays) * cauchy(jump, WIDE * step)
            kept = _best_kind(block) if stays else -1
            _begin(block, z, step, bend, 2.0, 0.0, count, amount, kept)
            zero = (1 - stays) * block[AMOUNT_SHARE] * atom / 2
            density = same + new + zero
            _share_with(block, _AMOUNTS, zero / (new + zero))
            _share_with(block, kept, same / density)
            weight[k] = (same * weight[k] + new + zero) / density
        log_density[k] += rate * log(density)


@inlined
def _best_kind(b: np.ndarray) -> int:
    kind = _COUNTS if b[COUNT_SHARE] >= b[AMOUNT_SHARE] else _AMOUNTS
    best = max(b[COUNT_SHARE], b[AMOUNT_SHARE])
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
    amount: float,
    kept: int,
) -> None:
    """Start all kinds but one at the value z, which is known to within √doubt typical steps."""
    is_count = counts.is_count(count) and count <= _LARGEST_COUNT and kept != _COUNTS
    count_share, amount_share = _COUNT_PRIOR * is_count, 0.0
    if amount >= 0 and kept != _AMOUNTS:
        amount_share = _AMOUNT_PRIOR * (amount < _LARGEST_AMOUNT * step) + b[AMOUNT_SHARE] / 2
    total = 1.0  # a kind that fitted the last segment is likelier in this one
    for m in range(KINDS):
        total += b[SHARE + m]
    for m in range(KINDS):
        b[SHARE + m] = (kinds.PRIOR[m] + b[SHARE + m]) / total * (1 - count_share - amount_share)
        if m == kept:
            continue
        variance, noise = bend * bend / kinds.ROUGHNESS[m], kinds.NOISE_VARIANCE[m]
        steps = step * step / variance
        b[LEVEL + m], b[SLOPE + m], b[NOISE + m], b[LS + m], b[SN + m] = z, 0.0, 0.0, 0.0, 0.0
        b[LL + m], b[LN + m], b[NN + m] = kinds.ERROR[m] + noise + doubt * steps, -noise, noise
        b[SS + m] = kinds.SLOPED[m] * _SLOPE_PRIOR * steps
        b[DOF + m], b[WEIGHT + m] = 1 + dof * kinds.FIRM[m], 1.0
        b[SQUARES + m], b[PRESUMED + m] = (b[DOF + m] - 1) * variance, variance
    if kept != _COUNTS:
        counts.begin(b, count if is_count else 0.0)
    if kept != _AMOUNTS:
        amounts.begin(b, amounts.root_of(amount))
    b[COUNT_SHARE], b[AMOUNT_SHARE], b[WAITING] = count_share, amount_share, 0.0


@inlined
def _share_with(b: np.ndarray, kept: int, share: float) -> None:
    for m in range(KINDS):
        b[SHARE + m] = b[SHARE + m] * (1 - share) + share * (m == kept)
    b[COUNT_SHARE] = b[COUNT_SHARE] * (1 - share) + share * (kept == _COUNTS)
    b[AMOUNT_SHARE] = b[AMOUNT_SHARE] * (1 - share) + share * (kept == _AMOUNTS)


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
def _compare(b: np.ndarray, z: float, floor: float, cap: float, dropout: float) -> None:
    """Find each kind's density for z as a good point, and as an outlier or a `dropout` to zero."""
    for m in range(KINDS):
        spread = max(b[LL + m] + 2 * b[LN + m] + b[NN + m] + kinds.ERROR[m], 0.1)
        e, r = z - b[LEVEL + m] - b[NOISE + m], 1 / b[DOF + m]
        precision = 1 / max((b[SQUARES + m] + b[PRESUMED + m]) * r * spread, floor)
        root, distance = math.sqrt(precision), e * e * precision
        height = 0.39894228 + r * (-0.0997 + r * 0.019)  # the Student t's, to 0.4% or better
        tail = exp(-0.5 * (b[DOF + m] + 1) * log(1 + distance * r))
        b[RESIDUAL + m], b[SPREAD + m] = e, 1 / spread
        b[TRUST + m] = kinds.REACH[m] / max(distance, kinds.REACH[m])
        b[NEAR + m] = min(height * root * tail, cap)
        b[FAR + m] = root * (WIDE / math.pi) / (WIDE * WIDE + distance)
        b[FAR + m] += dropout * (distance > WIDE * WIDE)


@inlined
def _update(b: np.ndarray, again: float, floor: float) -> None:
    """Give each kind the value that `_compare` saw, and multiply its share by its density."""
    for m in range(KINDS):
        density, w = weigh(m, b[WEIGHT + m], b[NEAR + m], b[FAR + m], again)
        w *= b[TRUST + m]
        gain, distance = w * b[SPREAD + m], b[RESIDUAL + m] ** 2 * b[SPREAD + m]
        dof, squares = b[DOF + m] + w, b[SQUARES + m] + w * distance
        # Doubt about whether the point was good leaves the state less certain.
        shrink = gain * (
            1 - (b[TRUST + m] - w) * distance * dof / (squares + b[PRESUMED + m] + floor)
        )
        level, slope, noise = b[LL + m] + b[LN + m], b[LS + m] + b[SN + m], b[LN + m] + b[NN + m]
        move, kept = gain * b[RESIDUAL + m], 1 - w * kinds.FORGET[m]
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
        b[PRESUMED + m] = b[PRESUMED + m] * kinds.FADE[m] + 1e-280
        b[SHARE + m] *= density * kinds.PASSAGE[m]


@inlined
def _normalise(b: np.ndarray) -> tuple[float, float]:
    """Make the shares sum to 1. Return the value's density and weight, averaged over the kinds."""
    total = b[COUNT_SHARE] + b[AMOUNT_SHARE] + 1e-300
    weight = b[COUNT_SHARE] * b[COUNT_WEIGHT] + b[AMOUNT_SHARE] * b[AMOUNT_WEIGHT]
    for m in range(KINDS):
        total += b[SHARE + m]
        weight += b[SHARE + m] * b[WEIGHT + m]
    inverse = 1 / total
    for m in range(KINDS):
        b[SHARE + m] = b[SHARE + m] * inverse + 1e-100
    b[COUNT_SHARE] = b[COUNT_SHARE] * inverse if b[COUNT_SHARE] > 1e-100 * total else 0.0
    b[AMOUNT_SHARE] = b[AMOUNT_SHARE] * inverse if b[AMOUNT_SHARE] > 1e-30 * total else 0.0
    return total, weight * inverse
