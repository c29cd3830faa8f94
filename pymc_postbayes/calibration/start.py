"""A first guess at which rows are outliers, with a high breakdown point, for any family."""

from collections.abc import Sequence

import numpy as np

from pymc_postbayes.calibration.judge import Judge
from pymc_postbayes.calibration.roles import Hierarchy
from pymc_postbayes.core.design import regressors
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import Block, positions
from pymc_postbayes.core.trimmed import remoteness, standardised_residuals
from pymc_postbayes.losses.base import Bound

CUTOFF = 2.7
_LENIENT_CUTOFF = 8  # for flexible densities, whose minor modes are no outliers


def bulk_rows(
    judge: Judge, theta: np.ndarray | None, latent: Sequence[Block], cutoff: float | None
) -> np.ndarray:
    """Return 1 for the rows near a trimmed regression of z on the predictors' Jacobians at θ.

    Latent effects could fit any row, so each enters only through a shift common to its entries.
    With no θ, the rows are measured from their own centre.
    """
    density, term = judge.density, judge.term
    response = density.z.reshape(term.n_rows, -1)
    if term.discrete:
        response = np.log(response - min(response.min(), 0) + 0.5)
    is_flexible = theta is None or (not term.elementwise and term.event_size == 1)
    if cutoff is None or term.elementwise:
        cutoff = _LENIENT_CUTOFF if is_flexible else CUTOFF + np.log(term.event_size) / 2
    scales = [each for each in judge.held if judge.by_row and each.size > 1]
    noise_design = None
    if scales and theta is not None and not term.discrete:
        noise_design = regressors(term, theta, (), 0, scales)

    keep = np.ones(term.n_rows, bool)
    for component, z in enumerate(response.T):
        design = np.empty((term.n_rows, 0))
        if theta is not None:
            design = regressors(term, theta, latent, component)
        near = np.abs(standardised_residuals(design, z, term.counts, noise_design)) < cutoff
        if term.discrete:  # small counts are tied and skewed, so only a large one can stand out
            near |= np.abs(density.z - np.median(density.z)) < 5
            # Binary rows can mislead only through remote covariates. They return if they fit.
            near &= remoteness(design) < CUTOFF + 1
        keep &= near
    return keep * 1.0


def own_loss_start(bound: Bound, theta: np.ndarray, hierarchy: Hierarchy) -> np.ndarray:
    """Return a start for a user's loss, which may be flat wherever it is far from the data.

    Nothing says what its predictors mean, so each is tried as a prediction of y.
    """
    term, candidates = bound.term, [theta, bound.term.parameters.probe]
    fixed = positions([*hierarchy.latent, *hierarchy.scales])
    for slot, predictor in term.predictors.items() if term.elementwise else ():
        design = regressors(term, term.parameters.probe, hierarchy.latent, 0)
        residuals = standardised_residuals(design, term.values, term.counts)
        near = np.abs(residuals) < CUTOFF
        squares = Bound(term, (term.y - slot) ** 2).rows(1e6 / (np.var(term.values[near]) or 1.0))
        # Between two clusters of equal size, a trimmed fit is near neither.
        for keep in (near, near & (residuals < np.median(residuals))):
            objective = Objective([(term, squares)], []).weighted({term: keep * term.counts})
            moving = np.setdiff1d(predictor.index, fixed)
            candidates.append(objective.descend(theta, moving, 1e-3).theta[0])
    losses = Objective([(term, bound.rows())], []).value(np.array(candidates))
    return candidates[np.argmin(np.nan_to_num(losses, nan=np.inf))]
