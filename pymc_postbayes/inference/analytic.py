"""Exact draws, where the posterior is Gaussian given at most two scalars.

Independent parts of the posterior are drawn apart. In each, the graph shows which variables β
enter as a quadratic. The remaining scalars φ have the marginal density
exp(−f(m, φ)) det(A)^(−1/2), where m and A are the conditional mean and precision of β.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy import linalg

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.core.objective import Objective, Quadratic
from pymc_postbayes.core.parameters import Block, positions, quadratic_blocks
from pymc_postbayes.inference.grid import fit_grid

_MAX_SCALARS = 2
_MAX_FACTOR_ENTRIES = 2**27  # over all nodes of a grid
_CHUNK_ENTRIES = 2**19


class NotAnalytic(Exception):
    """The posterior has no exact sampler here. The message says why."""


@dataclass(frozen=True)
class _Part:
    objective: Objective
    gaussian: list[Block]
    scalars: list[Block]

    @property
    def names(self) -> str:
        return ", ".join(f"'{block.name}'" for block in [*self.gaussian, *self.scalars])


def draw_exactly(posterior: Posterior, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return independent draws of θ, one to a row."""
    parameters = posterior.parameters
    if not parameters.is_continuous:
        raise NotAnalytic("it has a discrete free variable")
    parts = [
        _split(blocks, objective)
        for blocks, objective in posterior.objective().components(parameters.blocks)
    ]
    theta = np.tile(parameters.initial, (size, 1))
    for part in parts:
        inner, outer = positions(part.gaussian), positions(part.scalars)
        if len(outer):
            theta[:, outer], theta[:, inner] = _draw_conditionally(part, posterior.start, size, rng)
            continue
        # A second solve, from the first one's answer, removes the rounding of a remote start.
        centre = parameters.initial.copy()
        hessian = part.objective.hessian(centre, exact=_is_curved(part))[np.ix_(inner, inner)]
        root = _root(hessian)
        for _ in range(2 if root is not None else 0):
            gradient = part.objective.value_and_gradient(centre[None])[1][0, inner]
            centre[inner] -= linalg.cho_solve((root, True), gradient, check_finite=False)
        if root is None or not np.isfinite(part.objective.value(centre[None])).all():
            raise ValueError(
                f"The posterior of {part.names} is improper or not finite. Give a proper prior to "
                "whatever the data leave undetermined, and check the data for overflow."
            )
        theta[:, inner] = centre[inner] + _noise(root, rng.standard_normal((size, len(inner))))
    return theta


def _split(blocks: Sequence[Block], objective: Objective) -> _Part:
    gaussian = quadratic_blocks(blocks, objective.degree)
    part = _Part(objective, gaussian, [block for block in blocks if block not in gaussian])
    if len(positions(part.scalars)) > _MAX_SCALARS:
        names = ", ".join(f"'{block.name}'" for block in part.scalars)
        raise NotAnalytic(
            f"its log-density is not quadratic in {names}, more than {_MAX_SCALARS} scalars"
        )
    return part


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


def _draw_conditionally(
    part: _Part, start: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    inner, outer = positions(part.gaussian), positions(part.scalars)
    if not len(inner):
        grid = fit_grid(_marginal_alone(part, start), start[outer], 2**17)
    else:
        conditional = _conditional(part, start)

        def log_density(points: np.ndarray) -> np.ndarray:
            return np.array([conditional(tuple(point))[0] for point in points])

        grid = fit_grid(
            log_density, start[outer], min(_MAX_FACTOR_ENTRIES // len(inner) ** 2, 65**2)
        )
    if grid is None:
        raise NotAnalytic(f"no grid of modest size resolves the posterior of {part.names}")
    x = grid.draw(size, rng)
    beta = np.zeros((size, len(inner)))
    if len(inner):
        normals, nodes, total = rng.standard_normal(beta.shape), grid.nodes, np.zeros((size, 1))
        for corner, weights in grid.neighbours(x):
            for node in np.unique(corner):
                draws = np.flatnonzero(corner == node)
                _, mean, root = conditional(tuple(nodes[node]))
                if root is not None:
                    beta[draws] += weights[draws, None] * (mean + _noise(root, normals[draws]))
                    total[draws, 0] += weights[draws]
        beta /= total
    return grid.points(x), beta


def _marginal_alone(part: _Part, start: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    outer = positions(part.scalars)
    width = max((term.values.size for term, _ in part.objective.losses), default=1) + len(start)
    width *= max((rows.n_nodes for _, rows in part.objective.losses), default=1)

    def log_density(points: np.ndarray) -> np.ndarray:
        values = []
        for chunk in np.array_split(
            points, min(1 + len(points) * width // _CHUNK_ENTRIES, len(points))
        ):
            theta = np.tile(start, (len(chunk), 1))
            theta[:, outer] = chunk
            values.append(-part.objective.value(theta))
        return np.concatenate(values)

    return log_density


def _conditional(part: _Part, start: np.ndarray) -> Callable[[tuple], tuple]:
    """Return a function from φ to its log marginal, and the mean and precision root of β."""
    inner, outer = positions(part.gaussian), positions(part.scalars)
    block, exact, objective = np.ix_(inner, inner), _is_curved(part), part.objective

    # Whatever φ does not enter is one fixed quadratic, however many rows it sums over.
    def is_fixed(factor: object) -> bool:
        return set(part.scalars).isdisjoint(factor.blocks)  # type: ignore[attr-defined]

    fixed = Objective(
        [pair for pair in objective.losses if is_fixed(pair[1])],
        list(filter(is_fixed, objective.log_priors)),
    )
    slope = fixed.value_and_gradient(start[None])[1][0, inner]
    summary = Quadratic(inner, start[inner], fixed.hessian(start, exact=exact)[block], slope)
    objective = replace(
        objective,
        losses=[pair for pair in objective.losses if not is_fixed(pair[1])],
        log_priors=[prior for prior in objective.log_priors if not is_fixed(prior)],
        quadratics=[*objective.quadratics, summary],
    )

    @cache
    def conditional(scalars: tuple) -> tuple:
        theta = start.copy()
        theta[outer] = scalars
        with np.errstate(all="ignore"):
            root = _root(objective.hessian(theta, exact=exact)[block])
            if root is None:
                return -np.inf, None, None
            gradient = objective.value_and_gradient(theta[None])[1][0, inner]
            theta[inner] -= linalg.cho_solve((root, True), gradient, check_finite=False)
            # Evaluating at the mean, rather than completing the square, cannot overstate the mass.
            log_mass = -objective.value(theta[None])[0] - np.log(np.diag(root)).sum()
        return (log_mass, theta[inner], root) if np.isfinite(log_mass) else (-np.inf, None, None)

    return conditional
