"""The variance that reweighting cannot show, because the fit passes through the rows."""

from dataclasses import replace

import numpy as np

from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.inference.bootstrap.problem import Problem
from pymc_postbayes.inference.bootstrap.units import Units

_HIGH, _DOMINANT = 0.3, 0.55
_LEAST_DISPERSION = 0.1
_STEP = 0.05  # sds


@np.errstate(all="ignore")
def steady_deciders(problem: Problem, theta: np.ndarray, factor: np.ndarray) -> Problem:
    """Stop reweighting the units that decide their own fit, and so have no residual to show."""
    if problem.pool or problem.is_local or problem.is_kinked:
        return problem
    marked = []
    for units in problem.units:
        leverage = np.nan_to_num(_leverages(problem, units, theta, factor))
        is_high = leverage > np.clip(3 * leverage @ units.sizes / units.total, _HIGH, _DOMINANT)
        if any(term.groups is not None for term in units.members):
            # Any large group has some leverage on every parameter, without deciding one.
            is_high &= leverage > np.median(leverage) + 0.5
        if is_high.any():  # an outlier has leverage on a scale, but a residual to show for it
            is_high &= problem.unit_pulls(units, theta, factor) < leverage / 4
        marked.append(replace(units, steady=np.flatnonzero(is_high)))
    return replace(problem, units=marked)


@np.errstate(all="ignore")
def unseen_variance(
    problem: Problem, curvature: np.ndarray, seen: np.ndarray, theta: np.ndarray, factor: np.ndarray
) -> np.ndarray:
    """Return the gradient's variance under the model, for steady units and constant counts."""
    unseen = np.zeros_like(curvature)
    weights: dict = {}
    is_discrete = all(term.discrete for term in problem.terms) and not problem.is_local
    for units in problem.units:
        shares = units.sizes * np.isin(np.arange(len(units.sizes)), units.steady)
        weights |= {term: units.on_rows(term, shares) for term in units.members}
    if any(w.any() for w in weights.values()):
        own = replace(problem.objective, log_priors=()).weighted(weights).hessian(theta)
        # The other units say how much more than the model the data vary.
        root = inverse_root(curvature - own + 1e-6 * np.linalg.inv(factor @ factor.T))
        others = np.trace(root.T @ (curvature - own) @ root)
        freedom = sum(u.total - len(u.steady) for u in problem.units) - others
        ratios = np.linalg.eigvalsh(factor.T @ seen @ factor)[-max(round(others), 1) :]
        dispersion = ratios.mean() ** (freedom / (freedom + 2)) if freedom > 1 < 2 * others else 1.0
        unseen += max(dispersion, is_discrete) * np.nan_to_num(own)
    if is_discrete and not problem.pool:  # as in a cell with no successes
        root = inverse_root(curvature + 1e-6 * np.linalg.inv(factor @ factor.T))
        sizes, axes = np.linalg.eigh(root.T @ (seen + unseen) @ root)
        quiet = curvature @ root @ axes[:, sizes < _LEAST_DISPERSION]
        unseen += quiet @ quiet.T
    return unseen


def _leverages(problem: Problem, units: Units, theta: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Return the largest tr(H⁻¹ J_unit) of any term, by second differences along the factor."""
    totals = {term: np.zeros(len(units.sizes)) for term in units.members}
    steps = _STEP * np.vstack([factor.T, -factor.T])
    for term, rows in problem.objective.losses:
        if term not in totals:
            continue
        centre, bends = rows.values(term.at(theta))[0], np.zeros(term.n_rows)
        for batch in np.array_split(steps, min(1 + len(steps) * term.n_rows // 2**19, len(steps))):
            bends += (rows.values(term.at(theta + batch)) - centre).sum(axis=0)
        totals[term] += units.summing(term) @ bends / _STEP**2
    return np.max(list(totals.values()), axis=0)
