"""Evaluating one objective at thousands of points."""

from dataclasses import replace

import numpy as np

from pymc_postbayes.core.objective import Objective, Quadratic
from pymc_postbayes.core.parameters import positions
from pymc_postbayes.core.rows import Rows
from pymc_postbayes.core.sums import batches
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.inference.factored import factored
from pymc_postbayes.inference.tabulate import tabulated


def quickened(objective: Objective, mode: np.ndarray, factor: np.ndarray) -> Objective:
    """Return the same objective up to a constant, in the forms that are quickest near its mode.

    `factor` is a root of the covariance there.
    """
    objective = objective.merged()
    losses, quadratics, weights = [], list(objective.quadratics), {}
    for term, rows in objective.losses:
        if rows.degree(rows.blocks) <= 2 and all(each.affine for each in rows.predictors):
            alone = Objective([(term, rows)], [], weights=objective.weights)
            index = positions(rows.blocks)
            hessian = alone.hessian(mode)[np.ix_(index, index)]
            slope = alone.value_and_gradient(mode[None])[1][0, index]
            quadratics.append(Quadratic(index, mode[index], hessian, slope))
            continue
        rows, counts = factored(rows, objective.row_weights(term, rows)[0], mode)
        rows = tabulated(rows, counts, mode, factor) if rows.columns else rows
        losses.append((term, rows))
        weights[rows] = counts[None]
    return replace(objective, losses=losses, quadratics=quadratics, weights=weights)


def values_at(objective: Objective, theta: np.ndarray) -> np.ndarray:
    priors, losses, chunks = _split(objective, theta)
    return priors.value(theta) + np.concatenate([losses.value(chunk) for chunk in chunks])


def gradients_at(objective: Objective, theta: np.ndarray) -> np.ndarray:
    priors, losses, chunks = _split(objective, theta)
    slopes = [losses.value_and_gradient(chunk)[1] for chunk in chunks]
    return priors.value_and_gradient(theta)[1] + np.concatenate(slopes)


def row_entries(objective: Objective, term: DataTerm, rows: Rows) -> int:
    """Return about how many numbers a loss works on at one θ, now that its tied rows are merged."""
    return max(rows.n_entries(term) * objective.row_weights(term, rows).shape[1] // term.n_rows, 1)


def _split(objective: Objective, theta: np.ndarray) -> tuple[Objective, Objective, list]:
    """Take the priors at all points at once, and the rows in batches that stay in the cache."""
    entries = max((row_entries(objective, *loss) for loss in objective.losses), default=1)
    losses = replace(objective, log_priors=(), quadratics=())
    return replace(objective, losses=()), losses, batches(theta, entries)
