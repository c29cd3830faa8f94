"""The filter and the smoother of a separable Matérn process, on the shared Kalman step.

With S sites the state holds f at each, then f′ at each, and so on. So H picks its first S entries,
and the transition is a small matrix T acting on blocks. One site gets a copy of the same code for
each order, with constant sizes, whose state stays in registers.

The smoother carries the gradient r and the curvature N of the later data's log-density in the
state (Bryson and Frazier's form). It inverts no covariance, and gives leave-one-out predictions.
"""

import numpy as np

from pymc_postbayes.gp.series.matern import FORGOTTEN, HALF_SQUARE, NILPOTENT, STATIONARY
from pymc_postbayes.kalman.algebra import (
    Array,
    clear,
    combine,
    copy,
    inlined,
    kernel,
    padded,
    product,
    routine,
    symmetric_product,
    transpose,
)
from pymc_postbayes.kalman.lanes import compact, matrices, on_stack
from pymc_postbayes.kalman.step import condition, factor, solve_gain, whiten
from pymc_postbayes.kalman.weighing import far_noise, imq_slope

RATE, NOISE, KAPPA, GUARD, ADAPTIVE = range(5)  # the entries of `settings`
RESIDUAL, VARIANCE = range(2)  # the planes of `judged` and `scored`

_SQUARES, _ROWS = 12, 7
_IGNORED = 1e10  # extra noise this many times an observation's variance deletes it


@kernel
def run_pass(
    gaps: Array,  # since the step before
    y: Array,  # step × site, less the prior mean
    K: Array,  # the covariance of f among the sites
    order: int,
    settings: Array,
    judged: Array,
    scored: Array,
    crosses: Array,
    means: Array,
    covs: Array,
    space: Array,
) -> None:
    """Filter, and then smooth unless `crosses` has no steps.

    Each weight comes from a residual and its variance in `judged`. If ADAPTIVE, they are the
    filter's own, and are written there. `scored` gets each observation's residual and variance
    given the earlier ones or, after smoothing, given all others. `means` and `covs` get f's.
    """
    data = (gaps, y, K, settings, judged, scored, crosses, means, covs)
    if len(K) > 1:
        _many_sites(data, order, len(K), space)
    else:
        _one_site(data, order)


@routine
def _one_site(data: tuple, order: int) -> None:
    if order == 1:
        _both(data, 1, 1, on_stack(_SQUARES, 3, 3), on_stack(_ROWS, 1, 3), on_stack(1, 3, 3)[0])
    elif order == 2:
        _both(data, 2, 1, on_stack(_SQUARES, 3, 3), on_stack(_ROWS, 1, 3), on_stack(1, 3, 3)[0])
    else:
        _both(data, 3, 1, on_stack(_SQUARES, 3, 3), on_stack(_ROWS, 1, 3), on_stack(1, 3, 3)[0])


@routine
def _many_sites(data: tuple, order: int, S: int, space: Array) -> None:
    compact()
    side = padded(order * S)
    squares = matrices(space, 0, _SQUARES, side, side)
    _both(
        data, order, S, squares, matrices(space, squares.size, _ROWS, 1, side), on_stack(1, 3, 3)[0]
    )


@inlined
def _both(data: tuple, order: int, S: int, squares: Array, rows: Array, T: Array) -> None:
    compact()
    _filter(data, order, S, squares, rows, T)
    if len(data[6]):
        _smooth(data, order, S, squares, rows, T)


@inlined
def _transition(T: Array, x: float, order: int, turn: bool) -> None:
    compact()
    x = min(x, FORGOTTEN)
    decay = np.exp(-x)
    for a in range(order):
        for b in range(order):
            i, j = (b, a) if turn else (a, b)
            slope = NILPOTENT[order - 1, i, j] + HALF_SQUARE[order - 1, i, j] * x
            T[a, b] = decay * ((a == b) + slope * x)


@inlined
def _mix_rows(out: Array, T: Array, A: Array, order: int, S: int) -> None:
    """out = (T ⊗ I) A."""
    compact()
    for a in range(order):
        for i in range(S):
            for b in range(order):
                combine(out, a * S + i, b > 0, T[a, b], A, b * S + i, order * S)


@inlined
def _move(x: Array, P: Array, T: Array, scratch: Array, order: int, S: int) -> None:
    """x = (T ⊗ I) x, and P = (T ⊗ I) P (T ⊗ I)ᵀ."""
    compact()
    n = order * S
    combine(scratch, 0, False, 1.0, x, 0, n)
    for a in range(order):
        for i in range(S):
            entry = 0.0
            for b in range(order):
                entry += T[a, b] * scratch[0, b * S + i]
            x[0, a * S + i] = entry
    _mix_rows(scratch, T, P, order, S)
    transpose(P, scratch, n, n)
    _mix_rows(scratch, T, P, order, S)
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


@inlined
def _filter(data: tuple, order: int, S: int, squares: Array, rows: Array, T: Array) -> None:
    compact()
    gaps, y, K, settings, judged, scored, crosses, means, _ = data
    P, stationary, predictive, Linv = squares[0], squares[1], squares[2], squares[3]
    reduced, gain, scratch = squares[4], squares[5], squares[6]
    m, e, extra, precision, v, shift = rows[0], rows[1], rows[2], rows[3], rows[4], rows[5]
    n = order * S
    clear(m, 0, n)
    for i in range(n):
        for j in range(n):
            P[i, j] = stationary[i, j] = STATIONARY[order - 1, i // S, j // S] * K[i % S, j % S]

    for t in range(len(y)):
        if t == 0 or gaps[t] != gaps[t - 1]:
            _transition(T, gaps[t] * settings[RATE], order, False)
        for i in range(n):
            combine(P, i, True, -1.0, stationary, i, n)
        _move(m, P, T, scratch, order, S)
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
            copy(means[t : t + 1], m, 1, S)

        factor(Linv, precision, reduced, predictive, extra, S)
        whiten(v, Linv, precision, e, S)
        condition(P, gain, P, P, Linv, precision, scratch, n, S)
        for j in range(S):
            combine(m, 0, True, v[0, j], gain, j, n)
            if not len(crosses):
                scored[RESIDUAL, t, j] = v[0, j] - shift[0, j]
                scored[VARIANCE, t, j] = reduced[j, j]


@inlined
def _smooth(data: tuple, order: int, S: int, squares: Array, rows: Array, T: Array) -> None:
    compact()
    gaps, y, _, settings, judged, scored, crosses, means, covs = data
    N, cross, predictive, Linv = squares[0], squares[1], squares[2], squares[3]
    reduced, gain, scratch, Kt = squares[4], squares[5], squares[6], squares[7]
    inverse, LN, L, corner = squares[8], squares[9], squares[10], squares[11]
    r, e, extra, precision, v, shift = rows[0], rows[1], rows[2], rows[3], rows[4], rows[5]
    pull = rows[6]
    n = order * S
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
            _transition(T, gaps[t] * settings[RATE], order, True)
        _move(r, N, T, scratch, order, S)


@kernel
def pseudo_data(y: Array, noise: Array, judged: Array, K: Array, settings: Array) -> None:
    """Move y to what an ordinary GP would be given, NaN if rejected, and fill in its noise."""
    for t in range(len(y)):
        for j in range(len(K)):
            moved, added = _pseudo_datum(
                judged[RESIDUAL, t, j], judged[VARIANCE, t, j], K[j, j] + settings[NOISE], settings
            )
            y[t, j] += moved if added < np.inf else np.nan
            noise[t, j] = settings[NOISE] + (added if added < np.inf else 0.0)
