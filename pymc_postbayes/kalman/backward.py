"""The smoother, and draws of the state's path.

A backward step is a Kalman step: it conditions x_t on x_{t+1} = F x_t + N(0, Q) as if that were an
observation, and then predicts through the gain.
"""

import numpy as np

from pymc_postbayes.graphs.jit import kernel
from pymc_postbayes.graphs.views import borrow, row
from pymc_postbayes.kalman.algebra import (
    Array,
    combine,
    copy,
    product,
    square_root,
    vector_product,
)
from pymc_postbayes.kalman.forward import fetch
from pymc_postbayes.kalman.lanes import compact
from pymc_postbayes.kalman.step import (
    carve,
    condition,
    factor,
    is_delicate,
    predict,
    project,
    recondition,
    workspace,
)


@kernel
def run_smoother(
    F: Array,
    Q: Array,
    state_offset: Array,
    jumps: Array,
    means: Array,
    covs: Array,
    drawn: Array,
    links: Array,
    space: Array,
) -> None:
    """Turn one series' filtered moments into smoothed ones, in place.

    If `drawn` lists some steps, the moments at the k-th of them are instead those given the state x
    at the next: the mean is means[t] + x @ links[k], where the last has no x.
    """
    compact()
    F, Q, state_offset, jumps = borrow((F, Q, state_offset, jumps))
    means, covs, drawn, links = borrow((means, covs, drawn, links))
    steps, n = means.shape
    squares, rows, roots = carve(borrow(space), n)
    Ft, noise, P, cross, prior = squares[0], squares[1], squares[2], squares[3], squares[4]
    Linv, reduced, gain, scratch = squares[5], squares[6], squares[7], squares[8]
    given_next, Jt, later, link = squares[9], squares[10], squares[11], squares[12]
    m, later_mean, gap = rows[0], rows[1], rows[2]
    precision, offset, zero = rows[3], rows[4], rows[5]

    k = len(drawn) - 1
    for t in range(steps - 1, -1, -1):
        copy(m, row(means, t), 1, n)
        copy(P, covs[t], n, n)
        if t == steps - 1:
            copy(later_mean, m, 1, n)
            copy(later, P, n, n)
        else:
            if t == steps - 2 or len(F) > 1:
                fetch(Ft, F, t + 1, True)
            fetch(noise, Q, t + 1, False)
            fetch(offset, state_offset, t + 1, False)
            for i in range(n):
                noise[i, i] += jumps[t + 1, i]
            project(cross, prior, P, Ft, noise, n, n)
            factor(Linv, precision, reduced, prior, zero, n)
            condition(given_next, gain, P, cross, Linv, precision, scratch, n, n)
            if is_delicate(given_next, P, prior, reduced, noise, zero, n, n):
                recondition(
                    given_next, gain, Linv, precision, P, Ft, noise, prior, zero, roots, n, n
                )
            product(Jt, Linv, True, gain, n, n, n)

            vector_product(gap, offset, m, Ft, n, n)
            combine(later_mean, 0, True, -1.0, gap, 0, n)
            combine(gap, 0, False, 1.0, later_mean, 0, n)
            vector_product(later_mean, m, gap, Jt, n, n)
            predict(later, later, Jt, given_next, scratch, n)
            if 0 <= k < len(drawn) - 1:
                product(scratch, link, False, Jt, n, n, n)
                copy(link, scratch, n, n)
        copy(row(means, t), later_mean, 1, n)
        copy(covs[t], later, n, n)

        if k >= 0 and t == drawn[k]:
            copy(links[k], link, n, n)
            k -= 1
            for i in range(n):
                later_mean[0, i] = 0.0
                for j in range(n):
                    later[i, j], link[i, j] = 0.0, 1.0 * (i == j)


@kernel
def _follow(means: Array, covs: Array, links: Array, paths: Array, space: Array) -> None:
    """Turn standard normals, as step × draw × state, into paths, from the last step back."""
    compact()
    means, covs, links, paths = borrow((means, covs, links, paths))
    steps, size, n = paths.shape
    squares, rows, _ = carve(borrow(space), n)
    root, link, mean, x = squares[0], squares[1], rows[0], rows[1]
    for t in range(steps - 1, -1, -1):
        square_root(root, covs[t], n)
        copy(link, links[t], n, n)
        copy(mean, row(means, t), 1, n)
        for draw in range(size):
            vector_product(x, mean, row(paths[t], draw), root, n, n)
            if t < steps - 1:
                vector_product(x, x, row(paths[t + 1], draw), link, n, n)
            copy(row(paths[t], draw), x, 1, n)


def smooth(
    F: Array, Q: Array, state_offset: Array, jumps: Array, means: Array, covs: Array
) -> None:
    space = workspace(means.shape[1], 0)
    run_smoother(F, Q, state_offset, jumps, means, covs, np.empty(0, np.intp), covs[:0], space)


def draw_paths(
    F: Array,
    Q: Array,
    state_offset: Array,
    jumps: Array,
    means: Array,
    covs: Array,
    drawn: Array,
    size: int,
    rng: np.random.Generator,
) -> Array:
    """Return joint draws at the increasing steps `drawn`, using up the filtered moments."""
    n = means.shape[1]
    links = np.empty((len(drawn), n, n))
    run_smoother(F, Q, state_offset, jumps, means, covs, drawn, links, workspace(n, 0))
    paths = rng.standard_normal((len(drawn), size, n))
    _follow(means[drawn], covs[drawn], links, paths, workspace(n, 0))
    return paths.swapaxes(0, 1)
