"""The filter's loop. Batch, online, extended and ensemble filtering all call it."""

import numpy as np

from pymc_postbayes.graphs.jit import inlined, kernel
from pymc_postbayes.graphs.views import borrow
from pymc_postbayes.kalman import resets, scatter
from pymc_postbayes.kalman import weighing as w
from pymc_postbayes.kalman.algebra import Array, copy, padded, transpose
from pymc_postbayes.kalman.algebra import vector_product as affine
from pymc_postbayes.kalman.lanes import compact
from pymc_postbayes.kalman.step import (
    SLOTS,
    carve,
    condition,
    factor,
    is_delicate,
    predict,
    project,
    recondition,
    whiten,
)

WEIGHT, PREDICTED_MEAN, PREDICTED_VAR = range(3)  # the planes of `by_sensor`
LEAST_WEIGHT, LOG_LIKELIHOOD, RESET = range(3)  # the planes of `by_step`
FINISHED = -1

_MEAN, _PRIOR_MEAN, _STATE_OFFSET, _SENSOR_OFFSET, _EXPECTED = range(w.WHITE + 1, w.WHITE + 6)
_ALLOWANCE = _EXPECTED + 1
_LARGEST = 1e150  # a residual is cut here, so that its square is finite


@inlined
def fetch(out: Array, stack: Array, t: int, transposed: bool) -> None:
    """Copy step t's matrix from a stack that has one for each step, or one for all."""
    compact()
    matrix = stack[t if len(stack) > 1 else 0]
    if transposed:
        transpose(out, matrix, matrix.shape[0], matrix.shape[1])
    else:
        copy(out, matrix, matrix.shape[0], matrix.shape[1])


@inlined
def _log_density(precision: Array, length: float, d: int) -> float:
    compact()
    total = -length
    for j in range(d):
        if precision[0, j] > 0:
            total += np.log(precision[0, j] / (2 * np.pi))
    return total / 2


@kernel
def run_filter(
    y: Array,  # series × step × sensor
    system: tuple,  # stacks for `fetch`, in the order of `System`
    m0: Array,
    P0: Array,
    rule: Array,
    gates: Array,  # squared distances by number of sensors: the default's, and the rule's
    run: tuple,  # in the order of `Run`
) -> int:
    """Update the run's `memory`, and fill its outputs.

    Returns FINISHED, or the step at which a value is infinite, having changed nothing for it.
    Where by_step[RESET] is set on entry, `jumps` holds process variances to add at that step. Where
    the filter resets, it sets both, the first to the number of steps since the jump.
    """
    compact()
    y, m0, P0, rule, gates = borrow((y, m0, P0, rule, gates))
    F, H, Q, R, state_offset, sensor_offset = borrow(system)
    memory, means, covs, jumps, by_sensor, by_step, space = borrow(run)
    n, d = len(P0), y.shape[2]
    squares, rows, roots = carve(space, max(n, d))
    Ft, Ht, noise, S = squares[w.FT], squares[w.HT], squares[w.NOISE], squares[w.PREDICTIVE]
    P, prior, cross, gain = squares[w.COV], squares[w.PRIOR], squares[w.CROSS], squares[w.GAIN]
    Linv, reduced, scratch = squares[w.LINV], squares[w.REDUCED], squares[w.SCRATCH]
    m, prior_mean, expected, e = rows[_MEAN], rows[_PRIOR_MEAN], rows[_EXPECTED], rows[w.RESIDUAL]
    extra, precision, v = rows[w.EXTRA], rows[w.PRECISION], rows[w.WHITE]
    allowance = rows[_ALLOWANCE, 0]
    is_given, patience = rule[w.SHAPE] > w.AUTO, rule[w.RESET_AFTER]

    for s in range(y.shape[0]):
        copy(m, m0, 1, n)
        copy(P, P0, n, n)
        runs = memory[s]
        for t in range(y.shape[1]):
            if t == 0 or len(F) > 1:
                fetch(Ft, F, t, True)
            if t == 0 or len(H) > 1:
                fetch(Ht, H, t, True)
            if t == 0 or len(Q) > 1:
                fetch(squares[w.PROCESS], Q, t, False)
            if t == 0 or len(R) > 1 or is_given:
                fetch(noise, R, t, False)
            if t == 0 or len(state_offset) > 1:
                fetch(rows[_STATE_OFFSET], state_offset, t, False)
            if t == 0 or len(sensor_offset) > 1:
                fetch(rows[_SENSOR_OFFSET], sensor_offset, t, False)

            affine(prior_mean, rows[_STATE_OFFSET], m, Ft, n, n)
            predict(prior, P, Ft, squares[w.PROCESS], scratch, n)
            has_jumped = by_step[RESET, s, t] > 0
            if has_jumped:
                for i in range(n):
                    prior[i, i] += jumps[s, t, i]
            affine(expected, rows[_SENSOR_OFFSET], prior_mean, Ht, n, d)
            project(cross, S, prior, Ht, noise, n, d)

            for j in range(d):
                if np.isinf(y[s, t, j]) or not np.isfinite(expected[0, j] + S[j, j]):
                    return t

            present, mild, is_far, is_due = 0, 0, False, False
            is_wide = False
            for j in range(d):
                allowance[j] = scatter.allowance(runs, S, j, d) if scatter.is_wide(runs, j) else 1.0
                is_wide |= allowance[j] > 1
            for j in range(d):
                by_sensor[PREDICTED_MEAN, s, t, j] = expected[0, j]
                by_sensor[PREDICTED_VAR, s, t, j] = S[j, j]
                is_present = not np.isnan(y[s, t, j])
                residual = min(max(y[s, t, j] - expected[0, j], -_LARGEST), _LARGEST)
                e[0, j] = residual if is_present else 0.0
                if is_present and rule[w.SHAPE] == w.AUTO:
                    scatter.note(runs, j, residual, S[j, j])
                if is_wide:
                    e[0, j] /= allowance[j]
                extra[0, j] = rows[w.ABSENT, 0, j] = 0.0 if is_present else np.inf
                rows[w.U, 0, j] = 1.0
                present += is_present
                mild += w.is_mild(e[0, j], S[j, j], gates[0, 1])
                is_far |= e[0, j] ** 2 > w.FAR * S[j, j]
                if patience:
                    resets.note(runs, j, is_present, e[0, j], S[j, j], gates[0, 1])
                    is_due |= resets.is_due(runs, j, patience)
            factor(Linv, precision, reduced, S, extra, d)
            length = whiten(v, Linv, precision, e, d)

            if rule[w.SHAPE] == w.PLAIN:
                by_step[LOG_LIKELIHOOD, s, t] = _log_density(precision, length, d)
            if is_due and not has_jumped:
                age = resets.attempt(squares, rows, runs, jumps[s, t], gates[0, 1], patience, n, d)
                if age:
                    has_jumped, by_step[RESET, s, t] = True, age
            tails = w.tail_weight(runs, mild / present) if present else 0.0
            is_odd = is_far or length > (present if tails else gates[0, present])
            if (is_odd and rule[w.SHAPE] == w.AUTO) or is_due or is_given:
                if has_jumped or not is_given:
                    w.exclude(squares, rows, S, gates[0], tails, d)
                elif rule[w.PER_SENSOR]:
                    w.weigh_each(squares, rows, rule, gates[1, 1], d)
                else:
                    w.weigh_together(squares, rows, rule, gates[1, max(present, 1)], d)
                w.refactor(squares, rows, S, d)

            condition(P, gain, prior, cross, Linv, precision, scratch, n, d)
            if is_delicate(P, prior, S, reduced, noise, extra, n, d):
                recondition(P, gain, Linv, precision, prior, Ht, noise, S, extra, roots, n, d)
                length = whiten(v, Linv, precision, e, d)
                if rule[w.SHAPE] == w.PLAIN:
                    by_step[LOG_LIKELIHOOD, s, t] = _log_density(precision, length, d)
            if is_wide:
                for j in range(d):
                    e[0, j] *= allowance[j]
                whiten(v, Linv, precision, e, d)
            affine(m, prior_mean, v, gain, d, n)

            least = np.nan
            for j in range(d):
                u = rows[w.U, 0, j] if rows[w.ABSENT, 0, j] == 0 else np.nan
                by_sensor[WEIGHT, s, t, j] = u
                least = u if np.isnan(least) or u < least else least
            by_step[LEAST_WEIGHT, s, t] = least
            for i in range(n):
                means[s, t, i] = m[0, i]
            copy(covs[s, t], P, n, n)
    return FINISHED


def rows_of(space: Array, n: int, d: int) -> Array:
    """Return the vectors that the last step left in its workspace."""
    side = padded(max(n, d))
    return space[SLOTS * side * side :][: SLOTS * side].reshape(SLOTS, side)
