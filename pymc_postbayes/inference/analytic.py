"""Exact draws, where the posterior is Gaussian given at most two scalars.

Independent parts of the posterior are drawn apart. In each, the graph shows which variables β
enter as a quadratic. The remaining scalars φ have the marginal density
exp(−f(m, φ)) det(A)^(−1/2), where m and A are the conditional mean and precision of β.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import linalg

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import Block, positions, quadratic_blocks
from pymc_postbayes.inference.grid import Grid, fit_grid
from pymc_postbayes.inference.sweep import row_entries, values_at
from pymc_postbayes.inference.truncated import draw_truncated

_MAX_SCALARS = 2
_MAX_CACHED_ENTRIES = 2**25
_COSTLY_ENTRIES = 5000
_MAX_FLOPS = 2**38
_LARGE_FALL = 1e6  # nats, beyond which completing the square may be mostly rounding


class NotAnalytic(Exception):
    """The posterior has no exact sampler here. The message says why."""


@dataclass(frozen=True)
class _Part:
    objective: Objective
    blocks: list[Block]
    gaussian: list[Block]
    scalars: list[Block]


def draw_exactly(
    posterior: Posterior, size: int, rng: np.random.Generator, only_if_quick: bool = False
) -> np.ndarray:
    """Return independent draws of θ, one to a row."""
    parameters = posterior.parameters
    if not parameters.is_continuous:
        raise NotAnalytic("it has a discrete free variable")
    theta = np.tile(parameters.initial, (size, 1))
    parts = [
        _split(*component) for component in posterior.objective().components(parameters.blocks)
    ]
    if only_if_quick and any(map(_is_slow, parts)):
        raise NotAnalytic("its grid would be slow")
    # The parts that are likeliest to have no exact sampler come first, so that no work is wasted.
    for part in sorted(parts, key=lambda part: -len(positions(part.scalars))):
        inner, outer = positions(part.gaussian), positions(part.scalars)
        if not len(outer):
            theta[:, inner] = _draw_gaussian(part, parameters.initial, size, rng)
            continue
        try:
            theta[:, outer], theta[:, inner] = _draw_by_grid(part, posterior, size, rng)
        except NotAnalytic:
            draws = draw_truncated(posterior, part.blocks, size, rng)
            if draws is None:
                raise
            theta[:, positions(part.blocks)] = draws
    return theta


def _split(blocks: list[Block], objective: Objective) -> _Part:
    gaussian = quadratic_blocks(blocks, objective.degree)
    return _Part(objective, blocks, gaussian, [block for block in blocks if block not in gaussian])


def _is_slow(part: _Part) -> bool:
    """Say whether a grid of two scalars has a costly loss, or a new Jacobian, at every node."""
    if len(positions(part.scalars)) != _MAX_SCALARS:
        return False
    if not part.gaussian:
        merged = part.objective.merged()
        return sum(row_entries(merged, *loss) for loss in merged.losses) > _COSTLY_ENTRIES
    predictors = [each for _, rows in part.objective.losses for each in rows.predictors]
    return any(len(set(each.function.blocks) & set(part.scalars)) > 1 for each in predictors)


def _draw_gaussian(
    part: _Part, start: np.ndarray, size: int, rng: np.random.Generator
) -> np.ndarray:
    inner, mean = positions(part.gaussian), start.copy()
    root = _root(part.objective.hessian(mean, exact=_is_curved(part))[np.ix_(inner, inner)])
    # A second solve, from the first one's answer, removes the rounding of a remote start.
    for _ in range(2 if root is not None else 0):
        gradient = part.objective.value_and_gradient(mean[None])[1][0, inner]
        mean[inner] -= linalg.cho_solve((root, True), gradient, check_finite=False)
    if root is None or not np.isfinite(mean).all():
        raise ValueError(
            f"The posterior of {_names(part.blocks)} is improper or not finite. Give a proper "
            "prior to whatever the data leave undetermined, and check the data for overflow."
        )
    return mean[inner] + _noise(root, rng.standard_normal((size, len(inner))))


def _names(blocks: Sequence[Block]) -> str:
    return ", ".join(f"'{block.name}'" for block in blocks)


def _is_curved(part: _Part) -> bool:
    predictors = [each for _, rows in part.objective.losses for each in rows.predictors]
    return any(each.function.degree(part.gaussian) > 1 for each in predictors)


def _root(precision: np.ndarray) -> np.ndarray | None:
    """Return the Cholesky factor of a precision matrix, or None unless it is clearly positive."""
    try:
        root = np.linalg.cholesky(precision)
    except np.linalg.LinAlgError:
        return None
    return root if np.all(np.diag(root) ** 2 > 1e-15 * np.diag(precision)) else None


def _noise(root: np.ndarray, normals: np.ndarray) -> np.ndarray:
    return linalg.solve_triangular(root, normals.T, lower=True, trans="T", check_finite=False).T


def _draw_by_grid(
    part: _Part, posterior: Posterior, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return draws of the scalars, and of the Gaussian variables given them."""
    outer = positions(part.scalars)
    if len(outer) > _MAX_SCALARS:
        raise NotAnalytic(
            f"its log-density is not quadratic in {_names(part.scalars)}, which are more than "
            f"{_MAX_SCALARS} scalars"
        )
    start = posterior.start
    if part.gaussian:
        return _draw_conditionally(part, start, size, rng)
    guess = None
    if len(outer) > 1 and posterior.has_pilot:  # it is near the mode, so its curvature is apt
        guess = inverse_root(part.objective.hessian(start)[np.ix_(outer, outer)])
    grid = _required(fit_grid(_marginal_alone(part, start), start[outer], 2**17, True, guess), part)
    return grid.points(grid.draw(size, rng)), np.empty((size, 0))


def _draw_conditionally(
    part: _Part, start: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    inner, outer = positions(part.gaussian), positions(part.scalars)
    start, mean = start.copy(), _conditional(part, start)(tuple(start[outer]))[1]
    start[inner] = start[inner] if mean is None else mean
    conditional = _conditional(part, start)

    def log_density(points: np.ndarray) -> np.ndarray:
        return np.array([conditional(tuple(point))[0] for point in points])

    # Where both scalars enter one factor, a fine grid would take longer than NUTS.
    is_separable = (0, 1) not in _by_scalars(part)
    most = max(min(_MAX_FLOPS // len(inner) ** 3, 129**2 if is_separable else 33**2), 129)
    grid = _required(fit_grid(log_density, start[outer], most, rotate=not is_separable), part)
    x, nodes = grid.draw(size, rng), grid.nodes

    normals = rng.standard_normal((size, len(inner)))
    beta, total = np.zeros_like(normals), np.zeros((size, 1))
    corners, shares = map(np.concatenate, zip(*grid.neighbours(x), strict=True))
    order = np.argsort(corners, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(corners[order])) + 1):
        _, mean, root = conditional(tuple(nodes[corners[group[0]]]))
        if root is not None:
            draws, weights = group % size, shares[group, None]
            beta[draws] += weights * (mean + _noise(root, normals[draws]))
            total[draws] += weights
    return grid.points(x), beta / total


def _required(grid: Grid | None, part: _Part) -> Grid:
    if grid is None:
        raise NotAnalytic(f"no grid of modest size resolves the posterior of {_names(part.blocks)}")
    return grid


def _marginal_alone(part: _Part, start: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    outer, objective = positions(part.scalars), part.objective.merged()

    def log_density(points: np.ndarray) -> np.ndarray:
        theta = np.tile(start, (len(points), 1))
        theta[:, outer] = points
        return -values_at(objective, theta)

    return log_density


def _conditional(part: _Part, start: np.ndarray) -> Callable[[tuple], tuple]:
    """Return a function from φ to its log marginal, and the mean and precision root of β."""
    inner, outer = positions(part.gaussian), positions(part.scalars)
    exact, groups = _is_curved(part), _by_scalars(part)

    # On a grid, factors that one scalar enters are expanded once for each of its values.
    @lru_cache(maxsize=_MAX_CACHED_ENTRIES // len(inner) ** 2 + len(groups))
    def expansion(entered: tuple[int, ...], values: tuple) -> tuple:
        theta = start.copy()
        theta[outer[list(entered)]] = values
        value, gradient = groups[entered].value_and_gradient(theta[None])
        hessian = groups[entered].hessian(theta, exact=exact)
        return value[0], gradient[0, inner], hessian[np.ix_(inner, inner)]

    def conditional(scalars: tuple) -> tuple:
        with np.errstate(all="ignore"):
            parts = [expansion(entered, tuple(scalars[k] for k in entered)) for entered in groups]
            value, gradient, hessian = (np.sum(each, axis=0) for each in zip(*parts, strict=True))
            root = _root(hessian)
            if root is None:
                return -np.inf, None, None
            step = linalg.cho_solve((root, True), gradient, check_finite=False)
            value -= step @ gradient / 2
            if step @ gradient > _LARGE_FALL:  # evaluating at the mean cannot overstate the mass
                theta = start.copy()
                theta[outer], theta[inner] = scalars, start[inner] - step
                value = part.objective.value(theta[None])[0]
            log_mass = -value - np.log(np.diag(root)).sum()
        return (
            (log_mass, start[inner] - step, root)
            if np.isfinite(log_mass)
            else (-np.inf, None, None)
        )

    return conditional


def _by_scalars(part: _Part) -> dict[tuple[int, ...], Objective]:
    """Group the objective's factors by which of the scalars enter them."""
    outer, whole = positions(part.scalars), part.objective

    def key(index: np.ndarray) -> tuple[int, ...]:
        return tuple(np.flatnonzero(np.isin(outer, index)).tolist())

    groups: dict[tuple[int, ...], tuple[list, list, list]] = defaultdict(lambda: ([], [], []))
    for term, rows in whole.losses:
        groups[key(positions(rows.blocks))][0].append((term, rows))
    for prior in whole.log_priors:
        groups[key(positions(prior.blocks))][1].append(prior)
    for quadratic in whole.quadratics:
        groups[key(quadratic.index)][2].append(quadratic)
    return {entered: Objective(*factors) for entered, factors in groups.items()}
