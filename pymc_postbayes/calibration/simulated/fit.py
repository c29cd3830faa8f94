"""From a simulator to its loss: search, and then fixed noise or an emulator."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pymc_postbayes.calibration.roles import Hierarchy
from pymc_postbayes.calibration.simulated.emulation import emulate
from pymc_postbayes.calibration.simulated.estimate import Estimate, SimulatedBound
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.rows import Column
from pymc_postbayes.losses.base import Bound
from pymc_postbayes.simulation.comparisons import Columns, Pooled, compare, kernel_for
from pymc_postbayes.simulation.nodes import Nodes
from pymc_postbayes.simulation.replicates import Replicates, SimulatedTerm
from pymc_postbayes.simulation.start import Start

_NODE_ERROR = 0.1  # of a parameter's centre, in posterior sds
_CHEAP_WORK, _MAX_WORK = 2e5, 2e7  # kernel values in one evaluation
_FEW_PARAMETERS = 10


def fit_simulator(
    term: SimulatedTerm, prior: Objective, hierarchy: Hierarchy, by_density: Callable[[], Any]
) -> Bound:
    """Build the loss. `by_density` gives a robust θ and its factor, if the term has a density."""
    term.parameters.require_continuous("the search for a simulator's fit")
    if hierarchy.scales:
        raise ValueError(
            f"'{hierarchy.scales[0].name}' is the scale of latent effects, which the MMD of "
            f"'{term.name}' cannot integrate out. Draw the effects inside the simulator."
        )
    replicates = Replicates(term)
    start = Start(replicates, prior)
    is_alike, is_noisy = replicates.examine(start.candidates()[::-1])
    nodes = Nodes.of(term, is_alike)
    if is_alike:
        found = replace(start, nodes=nodes).for_like_rows(*kernel_for(term, is_alike)).leader
    else:
        found = by_density() or start.for_unlike_rows(is_noisy).leader
    theta, factor = found
    if not is_noisy:
        replicates.check_trend(theta)
    replicates.check_independent(theta)

    comparison = compare(replicates, theta, is_alike)
    estimate = Estimate(replicates, prior, comparison, theta, factor)
    bound = (nodes and _on_nodes(estimate, nodes)) or emulate(estimate, start.sds)

    comparison, theta, columns = estimate.comparison, estimate.theta, dict(bound.columns)
    weights = comparison.weights(replicates, theta)
    if isinstance(comparison, Pooled):
        share = max(1 - comparison.mass(bound.summary_at(theta)), 0.0)
    else:
        share = float(np.average(weights < 0.1, weights=term.counts))
    settings = {"bandwidth": np.exp(np.log(comparison.unit).mean(axis=0)), "outlier_share": share}
    weight = term.array(columns, weights)
    return replace(bound, columns=columns, weight=weight, settings=settings, start=theta)


def _on_nodes(estimate: Estimate, nodes: Nodes) -> SimulatedBound | None:
    """Double the nodes until that leaves the fit in place, or give up if they grow costly."""
    term = estimate.term

    def build(size: int) -> SimulatedBound:
        noise, weights = nodes.rule(size)
        columns: Columns = {nodes.noise: Column(noise)}
        summary = estimate.comparison.of_nodes(nodes.values, term.array(columns, weights), columns)
        return estimate.bound(summary, columns, work=estimate.comparison.work(size))

    can_emulate = term.observation.learning_rate == "auto" and len(term.index) <= _FEW_PARAMETERS
    limit = _CHEAP_WORK if can_emulate else _MAX_WORK
    size = 64 if isinstance(estimate.comparison, Pooled) else 16
    if not isinstance(estimate.comparison, Pooled) and estimate.comparison.work(size) <= limit:
        estimate.settle(partial(build, size))
        estimate.judge_rows_again()
    while estimate.comparison.work(size) <= limit:
        finer = estimate.settle(partial(build, 2 * size))
        if estimate.gap(bound := build(size), finer) < _NODE_ERROR:
            return bound
        size *= 2
    return None
