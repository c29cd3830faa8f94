"""The density-power loss of a robust filter's one-step predictions, and its gradient.

The sensors are absorbed one at a time, so their noise must be independent. Each has a residual e
with variance s, a loss s^(−γ/2) [(1 + γ)^(−3/2) − exp(−γ e²/2s) / γ], and its gain scaled by a
smooth gate. The gradient runs the same steps backwards.
"""

import numpy as np
from numba import njit

from pymc_postbayes.kalman.algebra import (
    Array,
    clear,
    combine,
    copy,
    inlined,
    padded,
    product,
    routine,
    vector_product,
)
from pymc_postbayes.kalman.forward import fetch
from pymc_postbayes.kalman.lanes import compact, matrices
from pymc_postbayes.kalman.step import SLOTS, predict
from pymc_postbayes.kalman.weighing import FAR

RESIDUAL, VARIANCE, _BY_RESIDUAL, _BY_VARIANCE = range(4)  # the planes of `terms`


@njit(cache=True, nogil=True)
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
    crosses, beliefs = np.zeros((steps, d, padded(n))), np.zeros((steps * in_F_and_H, n + 1, n))
    side = padded(max(n, d))
    space = np.zeros((SLOTS, side + 1, side))
    loss = 0.0
    for s in range(series):
        jump = jumps[s] if len(jumps) else m0[0, :0]
        loss += _forward(model, y[s], scale[s], jump, power, terms[s], crosses, beliefs, space)
        if loss < np.inf:
            _backward(model, slopes, terms[s], crosses, beliefs, space)
    return loss, slopes, terms


@inlined
def _gate(z_squared: float) -> tuple[float, float]:
    """Return the share of the gain that an observation gets, and its derivative in z²."""
    gate = 1 / (1 + (z_squared / FAR) ** 4)
    return gate, -4 * gate * (1 - gate) / max(z_squared, 1e-300)


@inlined
def _entry(stack: Array, t: int) -> int:
    return t if len(stack) > 1 else 0


@inlined
def _dot(A: Array, i: int, B: Array, j: int, n: int) -> float:
    compact()
    total = 0.0
    for k in range(n):
        total += A[i, k] * B[j, k]
    return total


@inlined
def _add_corner(out: Array, multiple: float, source: Array) -> None:
    compact()
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] += multiple * source[i, j]


@routine
def _forward(
    model: tuple,
    y: Array,
    scale: Array,
    jumps: Array,
    power: float,
    terms: Array,
    crosses: Array,
    beliefs: Array,
    space: Array,
) -> float:
    compact()
    F, H, Q, r, state_offset, sensor_offset, m0, P0 = model
    (steps, d), n = y.shape, P0.shape[1]
    side = padded(max(n, d))
    squares, rows = matrices(space, 0, 5, side, side), matrices(space, 5 * side**2, 5, 1, side)
    P, Ft, design, noise, scratch = squares[0], squares[1], squares[2], squares[3], squares[4]
    m, moved, offset, cross, zero = rows[0], rows[1], rows[2], rows[3], rows[4]
    copy(m, m0[0], 1, n)
    copy(P, P0[0], n, n)
    clear(zero, 0, n)
    mass, loss = (1 + power) ** -1.5, 0.0
    for t in range(steps):
        if t == 0 or len(F) > 1:
            fetch(Ft, F, t, True)
        if t == 0 or len(H) > 1:
            fetch(design, H, t, False)
        if t == 0 or len(Q) > 1:
            fetch(noise, Q, t, False)
        if t == 0 or len(state_offset) > 1:
            fetch(offset, state_offset, t, False)
        vector_product(moved, offset, m, Ft, n, n)
        combine(m, 0, False, 1.0, moved, 0, n)
        predict(P, P, Ft, noise, scratch, n)
        for i in range(n if len(jumps) else 0):
            P[i, i] += jumps[t, i]

        for j in range(d):
            if np.isnan(y[t, j]):
                continue
            vector_product(cross, zero, design[j : j + 1], P, n, n)
            variance = _dot(design, j, cross, 0, n) + r[_entry(r, t), 0, j]
            e = y[t, j] - sensor_offset[_entry(sensor_offset, t), 0, j] - _dot(design, j, m, 0, n)
            if not (1e-200 < variance < np.inf and abs(e) < np.inf):
                return np.inf
            e = min(max(e, -1e50), 1e50)
            z_squared = e * e / variance
            gain = _gate(z_squared)[0] / variance
            combine(m, 0, True, gain * e, cross, 0, n)
            for i in range(n):
                combine(P, i, True, -gain * cross[0, i], cross, 0, n)
            combine(crosses[t], j, False, 1.0, cross, 0, n)

            height = scale[t, j] * np.exp(-power / 2 * np.log(variance))
            closeness = np.exp(-power / 2 * z_squared)
            loss += height * (mass - closeness / power)
            terms[RESIDUAL, t, j], terms[VARIANCE, t, j] = e, variance
            terms[_BY_RESIDUAL, t, j] = height * closeness * e / variance
            terms[_BY_VARIANCE, t, j] = (
                height * (closeness * (1 - z_squared) - power * mass) / (2 * variance)
            )
        if len(beliefs):
            copy(beliefs[t], P, n, n)
            copy(beliefs[t, n:], m, 1, n)
    return loss


@routine
def _backward(
    model: tuple, slopes: tuple, terms: Array, crosses: Array, beliefs: Array, space: Array
) -> None:
    """Add to `slopes`. A name that starts with d is the loss's derivative in that quantity."""
    compact()
    F, H, m0, P0 = model[0], model[1], model[6], model[7]
    dF, dH, dQ, dr, d_state_offset, d_sensor_offset, dm0, dP0 = slopes
    steps, d, n = terms.shape[1], terms.shape[2], P0.shape[1]
    side = padded(max(n, d))
    squares, rows = matrices(space, 0, 7, side, side), matrices(space, 7 * side**2, 4, 1, side)
    dP, P, transition, design = squares[0], squares[1], squares[2], squares[3]
    scratch, zero, half_dF = squares[4], squares[5], squares[6]
    dm, m, d_cross, moved = rows[0], rows[1], rows[2], rows[3]
    clear(dm, 0, n)
    for i in range(n):
        clear(dP, i, n)
        clear(zero, i, n)
    if len(beliefs):
        copy(P, beliefs[steps - 1], n, n)
        copy(m, beliefs[steps - 1, n:], 1, n)

    for t in range(steps - 1, -1, -1):
        if t == steps - 1 or len(F) > 1:
            fetch(transition, F, t, False)
        if t == steps - 1 or len(H) > 1:
            fetch(design, H, t, False)
        cross = crosses[t]
        for j in range(d - 1, -1, -1):
            e, variance = terms[RESIDUAL, t, j], terms[VARIANCE, t, j]
            if variance == 0:  # missing
                continue
            z_squared = e * e / variance
            gate, gate_slope = _gate(z_squared)
            gain, along = gate / variance, _dot(dm, 0, cross, j, n)
            vector_product(d_cross, zero, cross[j : j + 1], dP, n, n)
            d_gate = (along * e - _dot(d_cross, 0, cross, j, n)) / variance
            de = terms[_BY_RESIDUAL, t, j] + along * gain + d_gate * gate_slope * 2 * e / variance
            d_variance = terms[_BY_VARIANCE, t, j]
            d_variance -= d_gate * (gate + gate_slope * z_squared) / variance
            dr[_entry(dr, t), 0, j] += d_variance
            d_sensor_offset[_entry(d_sensor_offset, t), 0, j] -= de
            combine(d_cross, 0, False, -2 * gain, d_cross, 0, n)
            combine(d_cross, 0, True, gain * e, dm, 0, n)
            combine(d_cross, 0, True, d_variance, design, j, n)
            combine(dm, 0, True, -de, design, j, n)
            for i in range(n):
                combine(dP, i, True, d_cross[0, i] / 2, design, j, n)
                combine(dP, i, True, design[j, i] / 2, d_cross, 0, n)
            if len(beliefs):
                # Undo this sensor's update, for the belief that it started from.
                combine(m, 0, True, -gain * e, cross, j, n)
                for i in range(n):
                    combine(P, i, True, gain * cross[j, i], cross, j, n)
                vector_product(moved, zero, d_cross, P, n, n)
                for i in range(n):
                    dH[_entry(dH, t), j, i] += moved[0, i] + d_variance * cross[j, i] - de * m[0, i]

        _add_corner(dQ[_entry(dQ, t)], 1.0, dP)
        _add_corner(d_state_offset[_entry(d_state_offset, t)], 1.0, dm)
        # This leaves dP F in scratch, which the derivative in F needs.
        predict(dP, dP, transition, zero, scratch, n)
        if len(beliefs):
            copy(P, beliefs[t - 1] if t else P0[0], n, n)
            copy(m, beliefs[t - 1, n:] if t else m0[0], 1, n)
            product(half_dF, scratch, False, P, n, n, n)
            for i in range(n):
                combine(half_dF, i, True, dm[0, i] / 2, m, 0, n)
            _add_corner(dF[_entry(dF, t)], 2.0, half_dF)
        vector_product(moved, zero, dm, transition, n, n)
        combine(dm, 0, False, 1.0, moved, 0, n)
    _add_corner(dm0[0], 1.0, dm)
    _add_corner(dP0[0], 1.0, dP)
