"""Products of small matrices, in Numba.

Every matrix is the top left corner of a larger square, and a vector is a matrix of one row. If the
square's side is a multiple of four the work is done four columns at a time, and what lies outside
the corner is overwritten but never used. Otherwise plain loops run, which LLVM unrolls where the
sizes are constants.
"""

from typing import Any

import numpy as np

from pymc_postbayes.graphs.jit import inlined, routine
from pymc_postbayes.graphs.views import flat
from pymc_postbayes.kalman.lanes import WIDTH, add_multiple, compact, load, store, zeros

type Array = np.ndarray


@inlined
def padded(size: int) -> int:
    return (size + WIDTH - 1) // WIDTH * WIDTH


@inlined
def _is_padded(matrix: Array) -> bool:
    return matrix.shape[1] & (WIDTH - 1) == 0


@inlined
def copy(out: Array, source: Array, rows: int, columns: int) -> None:
    """Copy a corner between matrices of any widths."""
    compact()
    for i in range(rows):
        for j in range(0, columns - WIDTH + 1, WIDTH):
            store(out, i, j, load(source, i, j))
    for j in range(columns - columns % WIDTH, columns):
        for i in range(rows):
            out[i, j] = source[i, j]


@inlined
def accumulate(out: Array, a: float, source: Array) -> None:
    """Add a × a corner of source to the whole of out."""
    compact()
    rows, columns = out.shape
    for i in range(rows):
        for j in range(0, columns - WIDTH + 1, WIDTH):
            store(out, i, j, add_multiple(load(out, i, j), a, load(source, i, j)))
        for j in range(columns - columns % WIDTH, columns):
            out[i, j] += a * source[i, j]


@inlined
def transpose(out: Array, source: Array, rows: int, columns: int) -> None:
    compact()
    for i in range(rows):
        for j in range(columns):
            out[j, i] = source[i, j]


@inlined
def clear(out: Array, i: int, columns: int) -> None:
    compact()
    if _is_padded(out):
        for j in range(0, columns, WIDTH):
            store(out, i, j, zeros())
    else:
        for j in range(columns):
            out[i, j] = 0.0


@inlined
def combine(out: Array, i: int, keep: bool, a: float, B: Array, k: int, columns: int) -> None:
    """out[i] = a × B[k], added to out[i] if `keep`."""
    compact()
    if _is_padded(B):
        for j in range(0, columns, WIDTH):
            store(out, i, j, add_multiple(load(out, i, j) if keep else zeros(), a, load(B, k, j)))
    else:
        for j in range(columns):
            out[i, j] = (out[i, j] if keep else 0.0) + a * B[k, j]


@inlined
def vector_product(out: Array, base: Array, x: Array, B: Array, depth: int, columns: int) -> None:
    """out = base + x B."""
    compact()
    if _is_padded(B):
        for j in range(0, columns, WIDTH):
            total = load(base, 0, j)
            for k in range(depth):
                total = add_multiple(total, flat(x, k), load(B, k, j))
            store(out, 0, j, total)
    else:
        for j in range(columns):
            entry = base[0, j]
            for k in range(depth):
                entry += flat(x, k) * B[k, j]
            out[0, j] = entry


@inlined
def product(
    out: Array, A: Array, turn: bool, B: Array, rows: int, depth: int, columns: int
) -> None:
    """out = A B, or Aᵀ B with `turn`, where B has `depth` rows."""
    compact()
    _multiply(out, out, A, turn, B, rows, depth, columns, False)


@inlined
def symmetric_product(
    out: Array, base: Array, A: Array, turn: bool, B: Array, size: int, depth: int
) -> None:
    """out = base + A B, or base + Aᵀ B with `turn`: known to be symmetric, and made exactly so."""
    compact()
    _multiply(out, base, A, turn, B, size, depth, size, True)
    for i in range(1, size):
        for j in range(i):
            out[i, j] = flat(out, j * out.shape[1] + i)


@inlined
def _multiply(
    out: Array,
    base: Array,
    A: Array,
    turn: bool,
    B: Array,
    rows: int,
    depth: int,
    columns: int,
    update: bool,
) -> None:
    """Set out to the product, or with `update` set its upper triangle to base plus the product."""
    compact()
    down, across = (1, A.shape[1]) if turn else (A.shape[1], 1)
    if not _is_padded(B):
        for i in range(rows):
            for j in range(columns):
                entry = base[i, j] if update else 0.0
                for k in range(depth):
                    entry += flat(A, i * down + k * across) * B[k, j]
                out[i, j] = entry
        return
    for i in range(0, rows, WIDTH):
        j = i if update else 0
        # Two tiles at once hide the latency of a multiply-add.
        while j + WIDTH < columns:
            left, right = _tile(base, i, j, update), _tile(base, i, j + WIDTH, update)
            for k in range(depth):
                left = _add_outer(left, A, i * down + k * across, down, load(B, k, j))
                right = _add_outer(right, A, i * down + k * across, down, load(B, k, j + WIDTH))
            _store_tile(out, i, j, left)
            _store_tile(out, i, j + WIDTH, right)
            j += 2 * WIDTH
        if j < columns:
            left = _tile(base, i, j, update)
            for k in range(depth):
                left = _add_outer(left, A, i * down + k * across, down, load(B, k, j))
            _store_tile(out, i, j, left)


@inlined
def _tile(matrix: Array, i: int, j: int, read: bool) -> Any:
    if not read:
        return zeros(), zeros(), zeros(), zeros()
    return (
        load(matrix, i, j),
        load(matrix, i + 1, j),
        load(matrix, i + 2, j),
        load(matrix, i + 3, j),
    )


@inlined
def _add_outer(tile: Any, A: Array, first: int, down: int, lanes: Any) -> Any:
    return (
        add_multiple(tile[0], flat(A, first), lanes),
        add_multiple(tile[1], flat(A, first + down), lanes),
        add_multiple(tile[2], flat(A, first + 2 * down), lanes),
        add_multiple(tile[3], flat(A, first + 3 * down), lanes),
    )


@inlined
def _store_tile(out: Array, i: int, j: int, tile: Any) -> None:
    store(out, i, j, tile[0])
    store(out, i + 1, j, tile[1])
    store(out, i + 2, j, tile[2])
    store(out, i + 3, j, tile[3])


@routine
def square_root(out: Array, P: Array, size: int) -> None:
    """Set the corner of out to an upper triangular U with UᵀU = P, for a semi-definite P.

    A pivot that rounding has swallowed is raised to the rounding error, which errs on the side of
    uncertainty, and repairs a P that has become slightly indefinite.
    """
    compact()
    copy(out, P, size, size)
    for i in range(size):
        pivot = max(out[i, i], 4e-16 * P[i, i])
        scale = 1 / np.sqrt(pivot) if pivot > 0 else 0.0
        out[i, i] = pivot
        for j in range(size):
            out[i, j] = out[i, j] * scale if j >= i else 0.0
        for k in range(i + 1, size):
            combine(out, k, True, -out[i, k], out, i, size)
