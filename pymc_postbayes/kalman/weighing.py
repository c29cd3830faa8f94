"""How a step weighs its sensors, and when it believes that the state has jumped.

The routines share a step's workspace: `squares` holds its matrices and `rows` its vectors, at the
positions named here. They leave each sensor's weight in U and its added noise in EXTRA.
"""

import numpy as np

from pymc_postbayes import weights
from pymc_postbayes.kalman.algebra import Array, combine, copy, inlined, routine
from pymc_postbayes.kalman.lanes import compact
from pymc_postbayes.kalman.step import factor, whiten

HT, NOISE, CROSS, PREDICTIVE, PRIOR, LINV, REDUCED, TRIAL = range(8)
RESIDUAL, ABSENT, EXTRA, U, PRECISION, _Z_SQUARED, _VARIANCE, WHITE = range(8)

# A rule is an array of these five integers.
SHAPE, SCALE, PER_SENSOR, SHIFTED, RESET_AFTER = range(5)
PLAIN, AUTO, IMQ, THRESHOLD, PLATEAU = range(5)
UNSCALED, BY_NOISE, BY_PREDICTIVE = range(3)

# The rows of `memory`: three for each sensor's current run of rejections, one for the variances
# that a reset scales up, and one whose first entry is the recent share of mildly odd residuals.
BALANCE, COUNT, AGE, TEMPLATE, TAILS = range(5)

FAR = 4.5**2  # 7 clean observations in a million have a squared z-score beyond this
_UNBELIEVABLE = 1e30  # no state can follow a squared z-score beyond this in double precision
_LEANING = 1.5  # a z-score that, though accepted, is no evidence against a jump
_MILD = 4  # a squared z-score between the gate and this multiple of it is mildly odd
_MEMORY = 100  # steps over which their share is averaged
_USUAL_SHARE = 0.025  # Gaussian noise gives 1%, and seldom reaches this
_PATIENCE = 5  # rejections on both sides must last this many times longer to cause a reset

imq, imq_slope, plateau = inlined(weights.imq), inlined(weights.imq_slope), inlined(weights.plateau)


@inlined
def far_noise(e_squared: float, variance: float, is_steep: bool) -> float:
    """Return the noise that discounts a remote observation, however precise its sensor."""
    if e_squared <= FAR * variance:
        return 0.0
    growth = (e_squared / (FAR * variance)) ** 2
    return variance * ((growth * growth if is_steep else growth) - 1)


@routine
def refactor(squares: Array, rows: Array, S: Array, d: int) -> float:
    """Factor S with the current extra noise, and return the residual's squared length."""
    compact()
    factor(squares[LINV], rows[PRECISION], squares[REDUCED], S, rows[EXTRA], d)
    return whiten(rows[WHITE], squares[LINV], rows[PRECISION], rows[RESIDUAL], d)


@inlined
def is_mild(e: float, variance: float, gate: float) -> bool:
    return gate * variance < e * e < _MILD * gate * variance


@inlined
def tail_weight(memory: Array, share: float) -> float:
    """Note a step's share of mild residuals. Return 1 / ν for Student noise with as many lately."""
    recent = memory[TAILS, 0]
    memory[TAILS, 0] += (share - recent) * (1 / _MEMORY)
    return min(max(8 * (recent - _USUAL_SHARE), 0.0), 0.5)


@routine
def exclude(squares: Array, rows: Array, S: Array, gates: Array, tails: float, d: int) -> int:
    """Set aside the worst sensor until the rest pass their gate, and weigh those set aside.

    Returns their number. A sensor is measured against what the state and the others imply. With
    `tails` = 1 / ν above zero, all sensors also share the weight that Student noise would give.
    """
    compact()
    Linv, R, precision, v = squares[LINV], squares[NOISE], rows[PRECISION, 0], rows[WHITE, 0]
    e, absent, extra, u = rows[RESIDUAL, 0], rows[ABSENT, 0], rows[EXTRA, 0], rows[U, 0]
    z_squared, variance = rows[_Z_SQUARED, 0], rows[_VARIANCE, 0]
    kept = 0
    for j in range(d):
        extra[j], z_squared[j], variance[j] = absent[j], 0.0, 0.0
        if e[j] ** 2 > FAR * S[j, j]:
            extra[j], z_squared[j], variance[j] = np.inf, e[j] ** 2 / S[j, j], S[j, j]
        kept += extra[j] == 0

    length = refactor(squares, rows, S, d) if kept else 0.0
    while length > gates[kept]:
        worst, largest, its_variance = -1, gates[1], 0.0
        for j in range(d):
            pull = weight = 0.0  # entry j of S⁻¹e and of the diagonal of S⁻¹
            for i in range(j, d):
                pull += Linv[i, j] * precision[i] * v[i]
                weight += Linv[i, j] ** 2 * precision[i]
            if extra[j] == 0 and pull**2 > largest * weight:
                worst, largest, its_variance = j, pull**2 / weight, 1 / weight
        if worst < 0:
            break
        extra[worst], z_squared[worst], variance[worst] = np.inf, largest, its_variance
        kept -= 1
        length = refactor(squares, rows, S, d)

    suspects = 0
    for j in range(d):
        suspects += z_squared[j] > 0
        length += min(z_squared[j], FAR)
    shared = min((1 + tails * (kept + suspects)) / (1 + tails * length), 1.0)
    for j in range(d):
        u[j] = min(plateau(z_squared[j] / gates[1]), shared)
        if absent[j] == 0 and z_squared[j] < _UNBELIEVABLE:
            extra[j] = R[j, j] * (1 / u[j] - 1)
            extra[j] += far_noise(z_squared[j] * variance[j], variance[j], True)
    return suspects


@inlined
def _shaped(shape: int, ratio: float) -> float:
    u = imq(ratio) if shape == IMQ else plateau(ratio) if shape == PLATEAU else 1.0 * (ratio < 1)
    return u if u > 1e-100 else 0.0


@routine
def weigh_each(squares: Array, rows: Array, rule: Array, c_squared: float, d: int) -> None:
    """Give each sensor the weight of its own residual, and the noise variance R_jj / u_j."""
    compact()
    R, S, e = squares[NOISE], squares[PREDICTIVE], rows[RESIDUAL, 0]
    for j in range(d):
        unit = 1.0 if rule[SCALE] == UNSCALED else R[j, j] if rule[SCALE] == BY_NOISE else S[j, j]
        ratio = e[j] ** 2 / (c_squared * unit)
        u = rows[U, 0, j] = _shaped(rule[SHAPE], ratio)
        rows[EXTRA, 0, j] = rows[ABSENT, 0, j] + (R[j, j] * (1 / u - 1) if u > 0 else np.inf)
        if rule[SHIFTED] and u > 0:
            e[j] += R[j, j] * imq_slope(e[j], c_squared * unit, ratio)


@routine
def weigh_together(squares: Array, rows: Array, rule: Array, c_squared: float, d: int) -> None:
    """Give the whole observation one weight, and divide R by it."""
    compact()
    R, S, e = squares[NOISE], squares[PREDICTIVE], rows[RESIDUAL, 0]
    copy(rows[EXTRA], rows[ABSENT], 1, d)
    length = 0.0
    if rule[SCALE] == UNSCALED:
        for j in range(d):
            length += e[j] ** 2
    else:
        length = refactor(squares, rows, R if rule[SCALE] == BY_NOISE else S, d)
    u = _shaped(rule[SHAPE], length / c_squared)
    for j in range(d):
        rows[U, 0, j] = u
        if u == 0:
            rows[EXTRA, 0, j] = np.inf
    if u == 0:
        return
    if rule[SHIFTED]:
        for j in range(d):
            pull = 0.0
            for i in range(j, d):
                pull += squares[LINV, i, j] * rows[PRECISION, 0, i] * rows[WHITE, 0, i]
            combine(
                rows[RESIDUAL], 0, True, imq_slope(pull, c_squared, length / c_squared), R, j, d
            )
    for j in range(d):
        combine(S, j, True, 1 / u - 1, R, j, d)
        combine(R, j, False, 1 / u, R, j, d)


@inlined
def note_residual(memory: Array, j: int, e: float, variance: float, gate: float) -> None:
    """Extend, hold or end sensor j's run of rejections."""
    if gate * variance < e * e < _UNBELIEVABLE * variance:
        memory[BALANCE, j] += 1.0 if e > 0 else -1.0
        memory[COUNT, j] += 1
    elif memory[COUNT, j] > 0:
        is_leaning = e * memory[BALANCE, j] > 0 and e * e > _LEANING**2 * variance
        if not is_leaning and e * e <= gate * variance:
            end_run(memory, j)


@inlined
def end_run(memory: Array, j: int) -> None:
    memory[BALANCE, j] = memory[COUNT, j] = memory[AGE, j] = 0.0


@inlined
def is_due(memory: Array, j: int, reset_after: int) -> bool:
    return abs(memory[BALANCE, j]) >= reset_after or memory[COUNT, j] >= _PATIENCE * reset_after


@routine
def try_reset(
    squares: Array,
    rows: Array,
    memory: Array,
    jump: Array,
    gates: Array,
    reset_after: int,
    n: int,
    d: int,
) -> int:
    """Add enough process noise to cover the residuals, if more sensors then agree.

    Returns the number of steps since the jump, counting this one, or 0 if there is no reset. A
    broken sensor that contradicts sound ones gains nothing from the noise, and stays rejected.
    """
    compact()
    Ht, S, P, trial = squares[HT], squares[PREDICTIVE], squares[PRIOR], squares[TRIAL]
    e, template = rows[RESIDUAL, 0], memory[TEMPLATE]
    before = exclude(squares, rows, S, gates, 0.0, d)
    for i in range(n):
        # The least variance yet, so that repeated resets do not compound an unobserved state's.
        template[i] = min(template[i], P[i, i]) if template[i] > 0 else P[i, i]
    multiple, age = 0.0, 0.0
    for j in range(d):
        if is_due(memory, j, reset_after) and gates[1] < e[j] ** 2 / S[j, j] < _UNBELIEVABLE:
            seen = 0.0
            for i in range(n):
                seen += Ht[i, j] ** 2 * template[i]
            if seen > 0 and before > 0:
                multiple, age = max(multiple, e[j] ** 2 / seen), max(age, memory[AGE, j])
                end_run(memory, j)
    if multiple == 0:
        return 0

    copy(trial, S, d, d)
    for j in range(d):
        for i in range(n):
            combine(trial, j, True, Ht[i, j] * multiple * template[i], Ht, i, d)
    if exclude(squares, rows, trial, gates, 0.0, d) >= before:
        return 0
    copy(S, trial, d, d)
    for i in range(n):
        jump[i] = multiple * template[i]
        P[i, i] += jump[i]
        for j in range(d):
            squares[CROSS, j, i] += Ht[i, j] * jump[i]
    for j in range(d):
        end_run(memory, j)
    return int(age)
