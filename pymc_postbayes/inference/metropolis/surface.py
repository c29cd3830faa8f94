"""A costly loss of a few parameters as one polynomial, within a ball around its mode.

A hundred or so gradients then stand in for thousands of evaluations, whatever the number of rows.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import linalg, special

from pymc_postbayes.core.monomials import Monomials, n_terms
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.inference.sweep import gradients_at, row_entries, values_at

type Function = Callable[[np.ndarray], np.ndarray]

_LEAST_COST = 4000  # in rows of a tabulated loss
_UNTABULATED_COST = 8
_DEGREES, _MAX_TERMS = (4, 5, 6), 750
_BALL_TAIL = 0.002  # the share of a Gaussian outside the ball
_AMPLE, _TOLERANCE = 0.003, 0.02  # nats, as a root mean square over points that were not fitted
_CHECKS = 30


def emulated(objective: Objective, mode: np.ndarray, factor: np.ndarray) -> Function:
    """Return a function for the objective's values, by a polynomial where that pays and holds."""
    size, exact = len(mode), partial(values_at, objective)
    cost = sum(
        row_entries(objective, term, rows) * (_UNTABULATED_COST if rows.columns else 1)
        for term, rows in objective.losses
    )
    if cost < _LEAST_COST or n_terms(size, _DEGREES[0]) > _MAX_TERMS:
        return exact
    factor = factor * np.sqrt(special.chdtri(size, _BALL_TAIL))
    polynomial = _fit(replace(objective, log_priors=(), quadratics=()), mode, factor)
    if polynomial is None:
        return exact

    def values(theta: np.ndarray) -> np.ndarray:
        z = np.linalg.solve(factor, (theta - mode).T).T
        found = np.concatenate([*map(polynomial, np.array_split(z, 1 + len(z) // 200))])
        found += replace(objective, losses=()).value(theta)
        if (is_outside := np.vecdot(z, z) > 1).any():
            found[is_outside] = exact(theta[is_outside])
        return found

    return values


def _fit(losses: Objective, mode: np.ndarray, factor: np.ndarray) -> Function | None:
    """Fit gradients at mode + factor z, for z in the unit ball, raising the degree as needed."""
    rng, size = np.random.default_rng(0), len(mode)

    def scatter(count: int) -> np.ndarray:
        z = rng.standard_normal((count, size))
        return z * (rng.uniform(0.2, 1, count) ** 0.5 / np.linalg.norm(z, axis=1))[:, None]

    checks, z, slopes = scatter(_CHECKS), np.empty((0, size)), np.empty((0, size))
    truth = values_at(losses, mode + checks @ factor.T)
    for degree in (each for each in _DEGREES if n_terms(size, each) <= _MAX_TERMS):
        more = scatter(5 * n_terms(size, degree) // (2 * size) + degree - len(z))
        z = np.vstack([z, more])
        slopes = np.vstack([slopes, gradients_at(losses, mode + more @ factor.T) @ factor])
        if not np.isfinite(slopes).all():
            return None
        monomials, lower = Monomials(size, degree), Monomials(size, degree - 1)(z)
        design = np.zeros((size, len(z), n_terms(size, degree)))
        for part, products, powers in zip(design, *monomials.derivatives, strict=True):
            part[:, products] = powers * lower
        weights = linalg.lstsq(np.concatenate(design), slopes.T.ravel(), lapack_driver="gelsy")[0]
        errors = truth - monomials(checks) @ weights
        if errors.std() < _AMPLE:
            break
    return (lambda z: monomials(z) @ weights + errors.mean()) if errors.std() < _TOLERANCE else None
