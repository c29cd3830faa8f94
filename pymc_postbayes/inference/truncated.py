"""Exact draws where the posterior is a Gaussian cut to a box, as constrained coefficients are."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.core.parameters import Block, Parameters, ThetaFunction, positions
from pymc_postbayes.core.recipe import distribution_recipe
from pymc_postbayes.core.support import dissect, ends
from pymc_postbayes.graphs.degree import degree
from pymc_postbayes.graphs.walk import inline, rebuild, sources

_MAX_PROPOSALS = 1000  # for each draw


def draw_truncated(
    posterior: Posterior, blocks: Sequence[Block], size: int, rng: np.random.Generator
) -> np.ndarray | None:
    """Draw some variables' entries of θ by rejection, or return None if that does not apply."""
    if posterior.others or posterior.earlier or not all(block.is_boxed for block in blocks):
        return None
    linear = {block.rv: int(block in blocks) for block in posterior.parameters.blocks}
    for piece in (piece for each in posterior.resolved for piece in each.pieces):
        given = {slot: degree(predictor.graph, linear) for slot, predictor in piece.slots.items()}
        if degree(piece.expression, given) > 2:
            return None
    natural = posterior.parameters.untransformed(blocks)
    twins = [twin for twin in natural.blocks if any(twin.rv is block.rv for block in blocks)]
    rvs, index = [block.rv for block in blocks], positions(twins)
    priors, lower, upper = zip(*(_prior_inside_box(twin, natural) for twin in twins), strict=True)
    losses = [
        *(
            each.term.counts @ (piece.graph() + pt.zeros(each.term.n_rows))
            for each in posterior.resolved
            for piece in each.pieces
            if not set(piece.blocks).isdisjoint(blocks)
        ),
        *(
            penalty
            for each in posterior.resolved
            for penalty in each.penalties
            if sources(penalty, rvs)
        ),
    ]
    total = ThetaFunction(natural, natural.in_values(pt.add(0, *losses) - pt.add(*priors)))
    lower, upper = np.concatenate(lower), np.concatenate(upper)
    if total.degree(twins) > 2 or np.isnan(lower).any():
        return None

    centre = np.zeros(natural.size)
    centre[index] = np.concatenate(
        [np.ravel(posterior.parameters.at(rv, posterior.start)) for rv in rvs]
    )
    chosen = np.searchsorted(total.index, index)
    precision = total.hessian(centre, np.ones(()))[np.ix_(chosen, chosen)]
    try:
        factor = np.linalg.inv(np.linalg.cholesky(precision))
    except np.linalg.LinAlgError:
        return None
    gradient = total.value_and_pullback(centre[None], np.ones(1))[1][0, chosen]
    mean = centre[index] - factor.T @ (factor @ gradient)

    accepted = np.empty((0, len(index)))
    for attempt in range(1, _MAX_PROPOSALS + 1):
        proposals = mean + rng.standard_normal((max(size, 1000), len(index))) @ factor
        accepted = np.vstack(
            [accepted, proposals[((proposals > lower) & (proposals < upper)).all(axis=1)]]
        )
        if len(accepted) >= size or (
            attempt > 20 and len(accepted) * _MAX_PROPOSALS < attempt * size / 2
        ):
            break
    if len(accepted) < size:
        return None
    values = np.zeros((size, natural.size))
    values[:, index] = accepted[:size]
    unconstrained = (
        natural.in_values(posterior.parameters.unconstrained(block)) for block in blocks
    )
    return np.hstack(
        [ThetaFunction(natural, graph.ravel()).value(values) for graph in unconstrained]
    )


def _prior_inside_box(block: Block, natural: Parameters) -> tuple[Variable, np.ndarray, np.ndarray]:
    """Return a variable's log prior inside its support, and its ends; NaN if they move."""
    recipe, arguments = distribution_recipe(block.rv, natural.model.basic_RVs)
    [logp] = inline([natural.in_values(recipe.rows(block.value, arguments))])
    anatomy = dissect(logp, block.value, discrete=False)
    others = [each.value for each in natural.blocks if each is not block]
    if any(sources(edge, others) for edge, _ in anatomy.edges):
        return logp.sum(), np.full(block.size, np.nan), np.full(block.size, np.nan)

    def at(edge: Variable, value: float) -> np.ndarray:
        [fixed] = rebuild([edge], {block.value: pt.constant(np.full(block.shape, value))})
        return natural.at(fixed, natural.initial)

    lower, upper = (
        np.broadcast_to(end, block.shape).ravel() for end in ends(anatomy.edges, at, False)
    )
    return anatomy.interior.sum(), lower, upper
