"""A term's covariates, recovered from the Jacobians of its predictors."""

from collections.abc import Sequence

import numpy as np

from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.parameters import Block, positions
from pymc_postbayes.core.predictor import Predictor, dense
from pymc_postbayes.core.term import DataTerm

_COPIES = 3


def regressors(
    term: DataTerm,
    theta: np.ndarray,
    latent: Sequence[Block],
    component: int,
    predictors: Sequence[Predictor] = (),
) -> np.ndarray:
    """Return the directions in which θ, and any offset, can move one component of the rows.

    Only the given `predictors` count, if there are any.
    """
    columns = [np.empty((term.n_rows, 0))]
    for predictor in predictors or term.predictors.values():
        if not term.varies_by_row(predictor):
            continue
        width = predictor.size // term.n_rows
        rows = slice(component, None, width) if width == term.event_size else slice(0, None, width)
        n_fixed = len(np.setdiff1d(predictor.index, positions(latent)))
        check_memory(
            _COPIES * predictor.size * n_fixed,
            f"The design of '{term.name}', with {n_fixed:,} coefficients,",
            "Use fewer rows or coefficients, or give a factor's levels a hierarchical prior.",
        )
        jacobian = predictor.jacobian(theta)
        columns.append(predictor.value(theta[None])[0, rows, None])
        columns.append(dense(_fixed_effects(predictor, jacobian, latent))[rows])
    for slot, column in term.columns.items():
        if slot is not term.y and column.value.shape == (term.n_rows,) and term.discrete:
            columns.append(np.log(np.abs(column.value) + 0.5)[:, None])  # numbers of trials
    design = np.hstack(columns)
    return design if np.isfinite(design.sum()) else np.nan_to_num(design, posinf=0, neginf=0)


def _fixed_effects(
    predictor: Predictor, jacobian: np.ndarray, latent: Sequence[Block]
) -> np.ndarray:
    is_latent = np.isin(predictor.index, positions(latent))
    if not is_latent.any():
        return jacobian
    combinations: list[np.ndarray] = [np.eye(len(is_latent))[:, ~is_latent]]
    for block in latent:
        members = np.moveaxis(block.index.reshape(block.shape), np.argmax(block.shape), -1)
        for together in members.reshape(-1, members.shape[-1]):
            combinations.append(np.isin(predictor.index, together)[:, None])
    return jacobian @ np.hstack(combinations)
