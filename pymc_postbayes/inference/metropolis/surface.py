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

_LEAST_COST = 4000  # in rows of a tabulated loss
_UNTABULATED_COST = 8
_DEGREES, _MAX_TERMS = (6, 5, 4), 750
_BALL_TAIL = 0.002  # the share of a Gaussian outside the ball
_TOLERANCE, _CHECKS = 0.02, 40  # nats, as a root mean square over points that were not fitted


def emulated(
    objective: Objective, mode: np.ndarray, factor: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function for the objective's values, by a polynomial where that pays and holds."""
    size, exact = len(mode), partial(values_at, objective)
    degree = next((d for d in _DEGREES if n_terms(size, d) <= _MAX_TERMS), None)
    cost = sum(
        row_entries(objective, term, rows) * (_UNTABULATED_COST if rows.columns else 1)
        for term, rows in objective.losses
    )
    if degree is None or cost < _LEAST_COST:
        return exact

    rng, monomials = np.random.default_rng(0), Monomials(size, degree)
    factor = factor * np.sqrt(special.chdtri(size, _BALL_TAIL))
    z = rng.standard_normal((_CHECKS + 3 * n_terms(size, degree) // size + 10, size))
    z *= (rng.uniform(0.2, 1, len(z)) ** 0.5 / np.linalg.norm(z, axis=1))[:, None]
    checks, z = np.split(z, [_CHECKS])
    losses = replace(objective, log_priors=(), quadratics=())
    slopes = gradients_at(losses, mode + z @ factor.T) @ factor
    if not np.isfinite(slopes).all():
        return exact
    design, lower = np.zeros((size, len(z), n_terms(size, degree))), Monomials(size, degree - 1)(z)
    for part, products, powers in zip(design, *monomials.derivatives, strict=True):
        part[:, products] = powers * lower
    coefficients = linalg.lstsq(np.concatenate(design), slopes.T.ravel(), lapack_driver="gelsy")[0]
    errors = values_at(losses, mode + checks @ factor.T) - monomials(checks) @ coefficients
    if not errors.std() < _TOLERANCE:
        return exact

    def values(theta: np.ndarray) -> np.ndarray:
        z = np.linalg.solve(factor, (theta - mode).T).T
        parts = np.array_split(z, 1 + len(z) // 200)
        found = np.concatenate([monomials(part) @ coefficients for part in parts])
        found += errors.mean() + replace(objective, losses=()).value(theta)
        if (is_outside := np.vecdot(z, z) > 1).any():
            found[is_outside] = exact(theta[is_outside])
        return found

    return values
