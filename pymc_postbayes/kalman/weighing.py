"""How a step weighs its sensors.

The routines share a step's workspace: `squares` holds its matrices and `rows` its vectors, at the
positions named here. They leave each sensor's weight in U and its added noise in EXTRA.
"""

import numpy as np

from pymc_postbayes import weights
from pymc_postbayes.graphs.jit import inlined, routine
from pymc_postbayes.kalman.algebra import Array, combine, copy
from pymc_postbayes.kalman.lanes import compact
from pymc_postbayes.kalman.step import factor, whiten

FT, PROCESS, HT, NOISE, CROSS, PREDICTIVE, PRIOR, LINV, REDUCED, GAIN, SCRATCH, COV = range(12)
RESIDUAL, ABSENT, EXTRA, U, PRECISION, _Z_SQUARED, _VARIANCE, WHITE = range(8)

# A rule is an array of these five integers.
SHAPE, SCALE, PER_SENSOR, SHIFTED, RESET_AFTER = range(5)
PLAIN, AUTO, IMQ, THRESHOLD, PLATEAU = range(5)
UNSCALED, BY_NOISE, BY_PREDICTIVE = range(3)

# The rows of `memory`: four for each sensor's run of rejections, one for the steps since its last
# reading, one for the variances that a reset scales up, three for each sensor's running scatter,
# and one for the share of mild residuals.
BALANCE, COUNT, AGE, FIRST, SILENCE, TEMPLATE, SCATTER, READINGS, LAST, TAILS = range(10)

FAR = 4.5**2  # 7 clean observations in a million have a squared z-score beyond this
UNBELIEVABLE = 1e30  # no state can follow a squared z-score beyond this in double precision
_MILD = 4  # a squared z-score between the gate and this multiple of it is mildly odd
_MEMORY = 100  # steps over which their share is averaged
_USUAL_SHARE = 0.025  # Gaussian noise gives 1%, and seldom reaches this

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
def exclude(squares: Array, rows: Array, S: Array, gates: Array, tails: float, d: int) -> None:
    """Set aside the worst sensor until the rest pass their gate, and weigh those set aside.

    A sensor is measured against what the state and the others imply. With `tails` = 1 / ν above
    zero, all sensors also share the weight that Student noise would give.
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
        if absent[j] == 0 and z_squared[j] < UNBELIEVABLE:
            extra[j] = R[j, j] * (1 / u[j] - 1)
            extra[j] += far_noise(z_squared[j] * variance[j], variance[j], True)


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
