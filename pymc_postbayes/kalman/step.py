"""The Kalman step, of which the filters, the smoother, the objective and the series GP are made.

The state has n entries and the observation d. Matrices are corners of padded squares, as in
`algebra`, and a name that ends in t holds a transpose. Every weight acts through `extra`, a noise
variance added to each sensor, which is infinite for one that is missing or rejected.

Conditioning takes the sensors in turn. With S + diag(extra) = L diag(1 / precision) Lᵀ for a unit
triangular L, the entries of L⁻¹e are independent, and row j of `gain` is the state's response to
the j-th of them.
"""

import numpy as np

from pymc_postbayes.graphs.jit import inlined, routine
from pymc_postbayes.graphs.views import matrices
from pymc_postbayes.kalman.algebra import (
    Array,
    clear,
    combine,
    padded,
    product,
    square_root,
    symmetric_product,
)
from pymc_postbayes.kalman.lanes import compact

_LOST = 1e-14  # a pivot this far below its diagonal entry is rounding error
_DELICATE = 1e-7  # a variance that one step shrinks by this much has lost half its digits
SLOTS = 16


def workspace(n: int, d: int) -> Array:
    """Return room for SLOTS squares, SLOTS rows, and the three tall `roots` of `recondition`."""
    side = padded(max(n, d))
    return np.zeros(side * (SLOTS * (side + 1) + 6 * side))


@inlined
def carve(space: Array, size: int) -> tuple[Array, Array, Array]:
    """Return a workspace's squares, rows and roots."""
    side = padded(size)
    return (
        matrices(space, 0, SLOTS, side, side),
        matrices(space, SLOTS * side * side, SLOTS, 1, side),
        matrices(space, SLOTS * side * (side + 1), 3, 2 * side, side),
    )


@inlined
def predict(out: Array, P: Array, Ft: Array, Q: Array, scratch: Array, n: int) -> None:
    """out = F P Fᵀ + Q."""
    compact()
    product(scratch, P, True, Ft, n, n, n)
    symmetric_product(out, Q, Ft, True, scratch, n, n)


@inlined
def project(cross: Array, S: Array, P: Array, Ht: Array, R: Array, n: int, d: int) -> None:
    """cross = H P, and S = H P Hᵀ + R."""
    compact()
    product(cross, Ht, True, P, d, n, n)
    symmetric_product(S, R, cross, False, Ht, d, n)


@inlined
def factor(Linv: Array, precision: Array, reduced: Array, S: Array, extra: Array, d: int) -> None:
    """Factor S + diag(extra).

    reduced[j, j] becomes sensor j's variance given the earlier ones, without its own extra noise.
    """
    compact()
    for i in range(d):
        combine(reduced, i, False, 1.0, S, i, d)
        clear(Linv, i, d)
        Linv[i, i] = 1.0
    for j in range(d):
        pivot = reduced[j, j] + extra[0, j]
        inverse = 1 / pivot if pivot > _LOST * S[j, j] else 0.0
        precision[0, j] = inverse
        for i in range(j + 1, d):
            multiple = -reduced[j, i] * inverse
            combine(reduced, i, True, multiple, reduced, j, d)
            combine(Linv, i, True, multiple, Linv, j, j + 1)


@inlined
def whiten(v: Array, Linv: Array, precision: Array, e: Array, d: int) -> float:
    """Set v = L⁻¹ e, and return the squared Mahalanobis length of e."""
    compact()
    length = 0.0
    for i in range(d):
        entry = e[0, i]
        for j in range(i):
            entry += Linv[i, j] * e[0, j]
        v[0, i] = entry
        length += entry * precision[0, i] * entry
    return length


@inlined
def solve_gain(
    gain: Array, whitened: Array, cross: Array, Linv: Array, precision: Array, n: int, d: int
) -> None:
    """Set `gain`, and whitened = −L⁻¹ cross."""
    compact()
    product(whitened, Linv, False, cross, d, d, n)
    for i in range(d):
        combine(gain, i, False, precision[0, i], whitened, i, n)
        combine(whitened, i, False, -1.0, whitened, i, n)


@inlined
def condition(
    out: Array,
    gain: Array,
    P: Array,
    cross: Array,
    Linv: Array,
    precision: Array,
    scratch: Array,
    n: int,
    d: int,
) -> None:
    """Set `gain`, and out = P − P Hᵀ (S + diag(extra))⁻¹ H P. The mean gains v @ gain."""
    compact()
    solve_gain(gain, scratch, cross, Linv, precision, n, d)
    symmetric_product(out, P, gain, True, scratch, n, d)


@inlined
def is_delicate(
    out: Array, P: Array, S: Array, reduced: Array, R: Array, extra: Array, n: int, d: int
) -> bool:
    """Whether `condition` subtracted nearly equal numbers, so that `recondition` must follow."""
    compact()
    delicate = False
    for j in range(d):
        delicate |= min(reduced[j, j], R[j, j]) + extra[0, j] < _DELICATE * S[j, j]
    for i in range(n):
        delicate |= out[i, i] < _DELICATE * P[i, i]
    return delicate


@routine
def recondition(
    out: Array,
    gain: Array,
    Linv: Array,
    precision: Array,
    P: Array,
    Ht: Array,
    R: Array,
    S: Array,
    extra: Array,
    roots: Array,
    n: int,
    d: int,
) -> None:
    """Do the work of `factor` and `condition` on square roots, so that out is a Gram matrix.

    Each column of `sensors` and `states` writes a variable in independent standard normals.
    Conditioning on a sensor projects its column out of all the others.
    """
    compact()
    sensors, states, root = roots[0], roots[1], roots[2]
    depth = n + d
    for k in range(depth):
        clear(sensors, k, d)
        clear(states, k, n)
    for j in range(d):
        combine(out, j, False, 1.0, R, j, d)
        out[j, j] += extra[0, j] if extra[0, j] < np.inf else 0.0
        clear(Linv, j, d)
        Linv[j, j] = 1.0
    square_root(root, out, d)
    square_root(states, P, n)
    for k in range(n):
        for i in range(k, n):
            combine(sensors, k, True, states[k, i], Ht, i, d)
    for k in range(d):
        combine(sensors, n + k, False, 1.0, root, k, d)

    for j in range(d):
        variance = 0.0
        for k in range(depth):
            variance += sensors[k, j] ** 2
        # What the earlier sensors determine is skipped, or it would magnify rounding errors.
        is_new = extra[0, j] < np.inf and variance > 1e-9 * R[j, j] + 1e-26 * S[j, j]
        precision[0, j] = 1 / variance if is_new else 0.0
        clear(gain, j, n)
        clear(root, 0, d)
        for k in range(depth):
            share = sensors[k, j] * precision[0, j]
            combine(gain, j, True, share, states, k, n)
            combine(root, 0, True, share, sensors, k, d)
        for k in range(depth):
            loading = -sensors[k, j]
            combine(states, k, True, loading, gain, j, n)
            combine(sensors, k, True, loading, root, 0, d)
        for i in range(j + 1, d):
            combine(Linv, i, True, -root[0, i], Linv, j, j + 1)
    product(out, states, True, states, n, depth, n)
