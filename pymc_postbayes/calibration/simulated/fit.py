"""From a simulator to its loss: search, and then a quadrature or an emulator."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_postbayes.calibration.roles import Hierarchy
from pymc_postbayes.calibration.simulated.emulation import emulate
from pymc_postbayes.calibration.simulated.estimate import Estimate
from pymc_postbayes.calibration.simulated.quadrature import on_masses, on_nodes
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.losses.base import Bound
from pymc_postbayes.simulation.comparisons import Pooled, compare, kernel_for
from pymc_postbayes.simulation.masses import Masses
from pymc_postbayes.simulation.nodes import Nodes
from pymc_postbayes.simulation.replicates import Replicates, SimulatedTerm
from pymc_postbayes.simulation.start import Start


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
    masses = Masses.of(term, is_alike)
    found = None if is_alike and (nodes or not masses) else by_density()
    if found is None and is_alike:
        found = replace(start, nodes=nodes).for_like_rows(*kernel_for(term, is_alike)).leader
    theta, factor = found or start.for_unlike_rows(is_noisy).leader
    if not is_noisy:
        replicates.check_trend(theta)
    replicates.check_independent(theta)

    comparison = compare(replicates, theta, is_alike)
    estimate = Estimate(replicates, prior, comparison, theta, factor)
    bound = (
        (nodes and on_nodes(estimate, nodes))
        or (masses and on_masses(estimate, masses))
        or emulate(estimate, start.sds)
    )

    comparison, theta, columns = estimate.comparison, estimate.theta, dict(bound.columns)
    weights = comparison.weights(replicates, theta)
    if isinstance(comparison, Pooled):
        share = max(1 - comparison.mass(bound.summary_at(theta)), 0.0)
    else:
        share = float(np.average(weights < 0.1, weights=term.counts))
    settings = {"bandwidth": np.exp(np.log(comparison.unit).mean(axis=0)), "outlier_share": share}
    weight = term.array(columns, weights)
    return replace(bound, columns=columns, weight=weight, settings=settings, start=theta)
