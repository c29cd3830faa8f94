"""The filter and the smoother of a separable Matérn process, on the shared Kalman step.

With S sites the state holds f at each, then f′ at each, and so on. So H picks its first S entries,
and the transition is a small matrix T acting on blocks. Each kernel is compiled for the length of
its tuple `size`, which is that of T, and again if it has no `space`, which means one site. The
sizes are then constants, and the state stays in registers, provided that the kernel itself takes
its room on the stack.

The smoother carries the gradient r and the curvature N of the later data's log-density in the
state (Bryson and Frazier's form). It inverts no covariance, and gives leave-one-out predictions.
"""

import numpy as np

from pymc_postbayes.gp.series import matern
from pymc_postbayes.graphs.jit import inlined, kernel
from pymc_postbayes.graphs.views import borrow, on_stack, row
from pymc_postbayes.kalman.algebra import (
    Array,
    clear,
    combine,
    copy,
    product,
    symmetric_product,
    transpose,
)
from pymc_postbayes.kalman.lanes import compact
from pymc_postbayes.kalman.step import SLOTS, carve, condition, factor, solve_gain, whiten
from pymc_postbayes.kalman.weighing import far_noise, imq_slope

RATE, NOISE, LEVEL, KAPPA, GUARD, ADAPTIVE = range(6)  # the entries of `settings`
RESIDUAL, VARIANCE = range(2)  # the planes of `judged` and `scored`

_IGNORED = 1e10  # extra noise this many times an observation's variance deletes it


@inlined
def _transition(T: Array, tables: Array, x: float, blocks: int, turn: bool) -> None:
    compact()
    x = min(x, matern.FORGOTTEN)
    decay = np.exp(-x)
    for a in range(blocks):
        for b in range(blocks):
            i, j = (b, a) if turn else (a, b)
            slope = tables[matern.LINEAR, i, j] + tables[matern.QUADRATIC, i, j] * x
            moving = tables[matern.CONSTANT, i, j] + slope * x
            T[a, b] = tables[matern.STILL, i, j] + decay * moving


@inlined
def _mix_rows(out: Array, T: Array, A: Array, blocks: int, S: int) -> None:
    """out = (T ⊗ I) A."""
    compact()
    for a in range(blocks):
        for i in range(S):
            for b in range(blocks):
                combine(out, a * S + i, b > 0, T[a, b], A, b * S + i, blocks * S)


@inlined
def _move(x: Array, P: Array, T: Array, scratch: Array, blocks: int, S: int) -> None:
    """x = (T ⊗ I) x, and P = (T ⊗ I) P (T ⊗ I)ᵀ."""
    compact()
    n = blocks * S
    combine(scratch, 0, False, 1.0, x, 0, n)
    for a in range(blocks):
        for i in range(S):
            entry = 0.0
            for b in range(blocks):
                entry += T[a, b] * scratch[0, b * S + i]
            x[0, a * S + i] = entry
    _mix_rows(scratch, T, P, blocks, S)
    transpose(P, scratch, n, n)
    _mix_rows(scratch, T, P, blocks, S)
    for i in range(n):
        combine(P, i, False, 1.0, scratch, i, n)


@inlined
def _pseudo_datum(
    residual: float, variance: float, predictive: float, settings: Array
) -> tuple[float, float]:
    """Return how far the weight moves an observation, and how much noise it adds."""
    c_squared = settings[KAPPA] * variance
    ratio = residual * residual / c_squared
    extra = settings[NOISE] * ratio
    if settings[GUARD]:
        extra += far_noise(residual * residual, variance, settings[GUARD] > 1)
    if extra < _IGNORED * predictive:
        return settings[NOISE] * imq_slope(residual, c_squared, ratio), extra
    return 0.0, np.inf  # also where the residual is NaN


@kernel
def filter_pass(data: tuple, results: tuple, size: tuple, space: Array | None) -> None:
    """Filter y, which is step × site, where K is the covariance of f among the sites.

    Each weight comes from a residual and its variance in `judged`. If ADAPTIVE, they are the
    filter's own, and are written there. `scored` gets each observation's residual and variance
    given the earlier ones. If `crosses` has steps, it and `means` are filled instead, to smooth.
    """
    blocks, S = len(size), 1 if space is None else len(data[2])
    n, T = blocks * S, on_stack(1, blocks, blocks)[0]
    if space is None:
        squares, rows = on_stack(SLOTS, 3, 3), on_stack(SLOTS, 1, 3)
    else:
        compact()
        squares, rows = carve(borrow(space), n)[:2]
    gaps, y, K, tables, settings = borrow(data)
    judged, scored, crosses, means, _ = borrow(results)
    P, stationary, predictive, Linv = squares[0], squares[1], squares[2], squares[3]
    reduced, gain, scratch = squares[4], squares[5], squares[6]
    m, e, extra, precision, v, shift = rows[0], rows[1], rows[2], rows[3], rows[4], rows[5]
    clear(m, 0, n)
    for i in range(n):
        for j in range(n):
            a, b, between = i // S, j // S, K[i % S, j % S]
            stationary[i, j] = tables[matern.STATIONARY, a, b] * between
            P[i, j] = stationary[i, j] + settings[LEVEL] * tables[matern.LEVEL, a, b] * between

    for t in range(len(y)):
        if t == 0 or gaps[t] != gaps[t - 1]:
            _transition(T, tables, gaps[t] * settings[RATE], blocks, False)
        for i in range(n):
            combine(P, i, True, -1.0, stationary, i, n)
        _move(m, P, T, scratch, blocks, S)
        for i in range(n):
            combine(P, i, True, 1.0, stationary, i, n)
        for j in range(S):
            combine(predictive, j, False, 1.0, P, j, S)
            variance = predictive[j, j] = P[j, j] + settings[NOISE]
            own = y[t, j] - m[0, j]
            if settings[ADAPTIVE]:
                judged[RESIDUAL, t, j], judged[VARIANCE, t, j] = own, variance
                moved, added = _pseudo_datum(own, variance, variance, settings)
            else:
                moved, added = _pseudo_datum(
                    judged[RESIDUAL, t, j], judged[VARIANCE, t, j], variance, settings
                )
            e[0, j] = 0.0 if np.isnan(own) else own + moved
            extra[0, j], shift[0, j] = added, moved
        if len(crosses):
            copy(crosses[t], P, S, n)
            copy(row(means, t), m, 1, S)

        factor(Linv, precision, reduced, predictive, extra, S)
        whiten(v, Linv, precision, e, S)
        condition(P, gain, P, P, Linv, precision, scratch, n, S)
        for j in range(S):
            combine(m, 0, True, v[0, j], gain, j, n)
            if not len(crosses):
                scored[RESIDUAL, t, j] = v[0, j] - shift[0, j]
                scored[VARIANCE, t, j] = reduced[j, j]


@kernel
def smoother_pass(data: tuple, results: tuple, size: tuple, space: Array | None) -> None:
    """Follow `filter_pass`, and put the moments of f in `means` and `covs`.

    `scored` gets each observation's residual and variance given all the others.
    """
    blocks, S = len(size), 1 if space is None else len(data[2])
    n, T = blocks * S, on_stack(1, blocks, blocks)[0]
    if space is None:
        squares, rows = on_stack(SLOTS, 3, 3), on_stack(SLOTS, 1, 3)
    else:
        compact()
        squares, rows = carve(borrow(space), n)[:2]
    gaps, y, _, tables, settings = borrow(data)
    judged, scored, crosses, means, covs = borrow(results)
    N, cross, predictive, Linv = squares[0], squares[1], squares[2], squares[3]
    reduced, gain, scratch, Kt = squares[4], squares[5], squares[6], squares[7]
    inverse, LN, L, corner = squares[8], squares[9], squares[10], squares[11]
    r, e, extra, precision, v, shift = rows[0], rows[1], rows[2], rows[3], rows[4], rows[5]
    pull = rows[6]
    clear(r, 0, n)
    for i in range(n):
        clear(N, i, n)

    for t in range(len(y) - 1, -1, -1):
        copy(cross, crosses[t], S, n)
        for j in range(S):
            combine(predictive, j, False, 1.0, cross, j, S)
            variance = predictive[j, j] = cross[j, j] + settings[NOISE]
            shift[0, j], extra[0, j] = _pseudo_datum(
                judged[RESIDUAL, t, j], judged[VARIANCE, t, j], variance, settings
            )
            e[0, j] = y[t, j] - means[t, j] + shift[0, j] if extra[0, j] < np.inf else 0.0
        factor(Linv, precision, reduced, predictive, extra, S)
        whiten(v, Linv, precision, e, S)
        solve_gain(gain, scratch, cross, Linv, precision, n, S)
        product(Kt, Linv, True, gain, S, S, n)
        for j in range(S):
            combine(scratch, j, False, precision[0, j], Linv, j, S)
        product(inverse, Linv, True, scratch, S, S, S)

        # With the data's precision matrix B, pull is B z, and the variance below is 1 / B_jj.
        product(LN, Kt, False, N, S, n, n)
        for j in range(S):
            slope, curvature = 0.0, inverse[j, j]
            for i in range(j, S):
                slope += scratch[i, j] * v[0, i]
            for i in range(n):
                slope -= Kt[j, i] * r[0, i]
                curvature += Kt[j, i] * LN[j, i]
                LN[j, i], L[i, j] = N[j, i] - LN[j, i], (i == j) - Kt[j, i]
            pull[0, j] = slope
            scored[RESIDUAL, t, j] = slope * (1 / curvature) - shift[0, j]
            scored[VARIANCE, t, j] = 1 / curvature - extra[0, j]
        symmetric_product(corner, inverse, LN, False, L, S, n)
        for j in range(S):
            r[0, j] += pull[0, j]
            for i in range(n):
                N[j, i] = N[i, j] = corner[j, i] if i < S else LN[j, i]

        product(LN, cross, False, N, S, n, n)
        for j in range(S):
            mean = means[t, j]
            for i in range(n):
                mean += cross[j, i] * r[0, i]
                L[i, j] = -cross[j, i]
            means[t, j] = mean
        symmetric_product(corner, cross, LN, False, L, S, n)
        copy(covs[t], corner, S, S)
        for j in range(S):
            if precision[0, j] == 0:
                scored[RESIDUAL, t, j] = y[t, j] - means[t, j]
                scored[VARIANCE, t, j] = max(corner[j, j], 0.0) + settings[NOISE]

        if t == len(y) - 1 or gaps[t] != gaps[t + 1]:
            _transition(T, tables, gaps[t] * settings[RATE], blocks, True)
        _move(r, N, T, scratch, blocks, S)


@kernel
def pseudo_data(y: Array, noise: Array, judged: Array, K: Array, settings: Array) -> None:
    """Move y to what an ordinary GP would be given, NaN if rejected, and fill in its noise."""
    y, noise, judged, K, settings = borrow((y, noise, judged, K, settings))
    for t in range(len(y)):
        for j in range(len(K)):
            moved, added = _pseudo_datum(
                judged[RESIDUAL, t, j], judged[VARIANCE, t, j], K[j, j] + settings[NOISE], settings
            )
            y[t, j] += moved if added < np.inf else np.nan
            noise[t, j] = settings[NOISE] + (added if added < np.inf else 0.0)
