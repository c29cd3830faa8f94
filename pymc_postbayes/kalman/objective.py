"""The density-power loss of a robust filter's one-step predictions, and its gradient.

The sensors are absorbed one at a time, so their noise must be independent. Each has a residual e
with variance s, a loss s^(−γ/2) [(1 + γ)^(−3/2) − exp(−γ e²/2s) / γ], and its gain scaled by a
smooth gate. The gradient runs the same steps backwards.

Once a pilot has screened the outliers out, there is no gate, and a barrier beyond five standard
deviations keeps the sampler off the loss's plateau.
"""

import numpy as np

from pymc_postbayes.graphs.jit import inlined, kernel, routine
from pymc_postbayes.graphs.views import borrow, row
from pymc_postbayes.kalman.algebra import (
    Array,
    accumulate,
    clear,
    combine,
    copy,
    padded,
    product,
    symmetric_product,
    transpose,
    vector_product,
)
from pymc_postbayes.kalman.forward import fetch
from pymc_postbayes.kalman.lanes import compact
from pymc_postbayes.kalman.step import SLOTS, carve, predict, project
from pymc_postbayes.kalman.weighing import FAR

RESIDUAL, VARIANCE, _BY_RESIDUAL, _BY_VARIANCE = range(4)  # the planes of `terms`
_BARRIER = 5.0


@kernel
def objective(
    F: Array,
    H: Array,
    Q: Array,
    r: Array,  # the sensors' noise variances, as a stack of rows
    state_offset: Array,
    sensor_offset: Array,
    m0: Array,
    P0: Array,
    y: Array,
    scale: Array,  # what each observation's loss is multiplied by
    jumps: Array,  # process variances to add, as series × step × state; may have no series
    power: float,
    is_screened: bool,
    in_F_and_H: bool,  # whether to differentiate in these, which needs every step's covariance
) -> tuple:
    """Return the loss, its gradients in the first eight arguments, and each observation's terms."""
    compact()
    (series, steps, d), n = y.shape, P0.shape[1]
    slopes = (
        np.zeros(F.shape),
        np.zeros(H.shape),
        np.zeros(Q.shape),
        np.zeros(r.shape),
        np.zeros(state_offset.shape),
        np.zeros(sensor_offset.shape),
        np.zeros(m0.shape),
        np.zeros(P0.shape),
    )
    model = (F, H, Q, r, state_offset, sensor_offset, m0, P0)
    terms = np.zeros((series, 4, steps, d))
    crosses, beliefs = np.empty((steps, d, n)), np.empty((steps * in_F_and_H, n + 1, n))
    side = padded(max(n, d))
    loss = 0.0
    for s in range(series):
        jump = jumps[s] if len(jumps) else np.empty((0, n))
        tape = terms[s], crosses, beliefs
        space = np.zeros((2, SLOTS, side + 1, side))
        loss += _forward(model, (y[s], scale[s], jump), power, is_screened, tape, space[0])
        if loss < np.inf:
            _backward(model, slopes, is_screened, tape, space[1])
    return loss, slopes, terms


@inlined
def _gate(z_squared: float, is_screened: bool) -> tuple[float, float]:
    """Return the share of the gain that an observation gets, and its derivative in z²."""
    gate = 1.0 if is_screened else 1 / (1 + (z_squared / FAR) ** 4)
    return gate, -4 * gate * (1 - gate) / max(z_squared, 1e-300)


@inlined
def _loss(
    e: float, variance: float, scale: float, power: float, is_screened: bool
) -> tuple[float, float, float]:
    """Return one observation's loss, and its derivatives in e and in the variance."""
    z_squared, mass = e * e / variance, 1 / ((1 + power) * np.sqrt(1 + power))
    height = scale * np.exp(-power / 2 * np.log(variance))
    closeness = np.exp(-power / 2 * z_squared)
    loss, slope = height * (mass - closeness / power), height * closeness
    if is_screened and z_squared > _BARRIER**2:
        z = np.sqrt(z_squared)
        loss, slope = loss + (z - _BARRIER) ** 2 / 2, slope + 1 - _BARRIER / z
    by_variance = height * (closeness - power * mass) - slope * z_squared
    return loss, slope * e / variance, by_variance / (2 * variance)


@inlined
def _entry(stack: Array, t: int) -> int:
    return t if len(stack) > 1 else 0


@routine
def _forward(
    model: tuple,
    data: tuple,
    power: float,
    is_screened: bool,
    tape: tuple,
    space: Array,
) -> float:
    compact()
    F, H, Q, r, state_offset, sensor_offset, m0, P0 = borrow(model)
    y, scale, jumps = borrow(data)
    terms, crosses, beliefs = borrow(tape)
    (steps, d), n = y.shape, P0.shape[1]
    squares, rows, _ = carve(borrow(space), max(n, d))
    P, Ft, Ht, noise, scratch = squares[0], squares[1], squares[2], squares[3], squares[4]
    cross, V, zero = squares[5], squares[6], squares[7]
    m, moved, drift, bias, expected = rows[0], rows[1], rows[2], rows[3], rows[4]
    copy(m, m0[0], 1, n)
    copy(P, P0[0], n, n)
    total = 0.0
    for t in range(steps):
        if t == 0 or len(F) > 1:
            fetch(Ft, F, t, True)
        if t == 0 or len(H) > 1:
            fetch(Ht, H, t, True)
        if t == 0 or len(Q) > 1:
            fetch(noise, Q, t, False)
        if t == 0 or len(state_offset) > 1:
            fetch(drift, state_offset, t, False)
        if t == 0 or len(sensor_offset) > 1:
            fetch(bias, sensor_offset, t, False)
        vector_product(moved, drift, m, Ft, n, n)
        combine(m, 0, False, 1.0, moved, 0, n)
        predict(P, P, Ft, noise, scratch, n)
        for i in range(n if len(jumps) else 0):
            P[i, i] += jumps[t, i]
        vector_product(expected, bias, m, Ht, n, d)
        project(cross, V, P, Ht, zero, n, d)

        # Each sensor's update reaches the later sensors at once, and P when all are done.
        for j in range(d):
            if np.isnan(y[t, j]):
                clear(scratch, j, n)
                continue
            e, variance = y[t, j] - expected[0, j], V[j, j] + r[_entry(r, t), 0, j]
            if not (1e-200 < variance < np.inf and abs(e) < np.inf):
                return np.inf
            e = min(max(e, -1e50), 1e50)
            gain = _gate(e * e / variance, is_screened)[0] / variance
            combine(m, 0, True, gain * e, cross, j, n)
            combine(expected, 0, True, gain * e, V, j, d)
            combine(scratch, j, False, -gain, cross, j, n)
            for i in range(j + 1, d):
                combine(cross, i, True, V[j, i], scratch, j, n)
                combine(V, i, True, -gain * V[j, i], V, j, d)
            loss, by_residual, by_variance = _loss(e, variance, scale[t, j], power, is_screened)
            total += loss
            terms[RESIDUAL, t, j], terms[VARIANCE, t, j] = e, variance
            terms[_BY_RESIDUAL, t, j], terms[_BY_VARIANCE, t, j] = by_residual, by_variance
        symmetric_product(P, P, scratch, True, cross, n, d)
        copy(crosses[t], cross, d, n)
        if len(beliefs):
            copy(beliefs[t], P, n, n)
            copy(row(beliefs[t], n), m, 1, n)
    return total


@routine
def _backward(
    model: tuple,
    slopes: tuple,
    is_screened: bool,
    tape: tuple,
    space: Array,
) -> None:
    """Add to `slopes`. A name that starts with d is the loss's derivative in that quantity."""
    compact()
    F, H, m0, P0 = borrow((model[0], model[1], model[6], model[7]))
    terms, crosses, beliefs = borrow(tape)
    dF, dH, dQ, dr, d_state_offset, d_sensor_offset, dm0, dP0 = borrow(slopes)
    steps, d, n = terms.shape[1], terms.shape[2], P0.shape[1]
    squares, rows, _ = carve(borrow(space), max(n, d))
    dP, P, transition, design, scratch = squares[0], squares[1], squares[2], squares[3], squares[4]
    zero, cross, cross_t, d_cross, seen = squares[5], squares[6], squares[7], squares[8], squares[9]
    dm, m, moved, along, overlap = rows[0], rows[1], rows[2], rows[3], rows[4]
    if len(beliefs):
        copy(P, beliefs[steps - 1], n, n)
        copy(m, row(beliefs[steps - 1], n), 1, n)

    for t in range(steps - 1, -1, -1):
        if t == steps - 1 or len(F) > 1:
            fetch(transition, F, t, False)
        if t == steps - 1 or len(H) > 1:
            fetch(design, H, t, False)
        copy(cross, crosses[t], d, n)
        transpose(cross_t, cross, d, n)
        product(seen, design, False, cross_t, d, n, d)
        # Row j of d_cross holds cross[j] dP until its turn comes, and then half the derivative.
        product(d_cross, cross, False, dP, d, n, n)
        vector_product(along, zero, dm, cross_t, n, d)
        for j in range(d - 1, -1, -1):
            e, variance = terms[RESIDUAL, t, j], terms[VARIANCE, t, j]
            if variance == 0:  # missing
                clear(d_cross, j, n)
                continue
            z_squared = e * e / variance
            gate, gate_slope = _gate(z_squared, is_screened)
            gain, d_gate = gate / variance, along[0, j] * e
            for i in range(n):
                d_gate -= d_cross[j, i] * cross[j, i]
            d_gate /= variance
            de = terms[_BY_RESIDUAL, t, j] + along[0, j] * gain
            de += d_gate * gate_slope * 2 * e / variance
            d_variance = terms[_BY_VARIANCE, t, j]
            d_variance -= d_gate * (gate + gate_slope * z_squared) / variance
            dr[_entry(dr, t), 0, j] += d_variance
            d_sensor_offset[_entry(d_sensor_offset, t), 0, j] -= de
            combine(d_cross, j, False, -gain, d_cross, j, n)
            combine(d_cross, j, True, gain * e / 2, dm, 0, n)
            combine(d_cross, j, True, d_variance / 2, design, j, n)
            combine(dm, 0, True, -de, design, j, n)
            combine(along, 0, True, -de, seen, j, j)
            vector_product(overlap, zero, row(d_cross, j), cross_t, n, j)
            for i in range(j):
                combine(d_cross, i, True, seen[j, i], d_cross, j, n)
                combine(d_cross, i, True, overlap[0, i], design, j, n)
            if len(beliefs):
                # Undo this sensor's update, for the belief that it started from.
                combine(m, 0, True, -gain * e, cross, j, n)
                for i in range(n):
                    combine(P, i, True, gain * cross[j, i], cross, j, n)
                vector_product(moved, zero, row(d_cross, j), P, n, n)
                slope = dH[_entry(dH, t), j]
                for i in range(n):
                    slope[i] += 2 * moved[0, i] + d_variance * cross[j, i] - de * m[0, i]
        symmetric_product(dP, dP, d_cross, True, design, n, d)
        symmetric_product(dP, dP, design, True, d_cross, n, d)

        accumulate(dQ[_entry(dQ, t)], 1.0, dP)
        accumulate(d_state_offset[_entry(d_state_offset, t)], 1.0, dm)
        # This leaves dP F in scratch, which the derivative in F needs.
        predict(dP, dP, transition, zero, scratch, n)
        if len(beliefs):
            copy(P, beliefs[t - 1] if t else P0[0], n, n)
            copy(m, row(beliefs[t - 1], n) if t else m0[0], 1, n)
            product(seen, scratch, False, P, n, n, n)
            for i in range(n):
                combine(seen, i, True, dm[0, i] / 2, m, 0, n)
            accumulate(dF[_entry(dF, t)], 2.0, seen)
        vector_product(moved, zero, dm, transition, n, n)
        combine(dm, 0, False, 1.0, moved, 0, n)
    accumulate(dm0[0], 1.0, dm)
    accumulate(dP0[0], 1.0, dP)
