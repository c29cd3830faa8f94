"""A simulator's loss without random error: on fixed noise, or on fixed values and their chances."""

from collections.abc import Callable
from functools import partial

import numpy as np
from pytensor.graph.basic import Variable

from pymc_postbayes.calibration.simulated.emulation import condense
from pymc_postbayes.calibration.simulated.estimate import Estimate, SimulatedBound
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.rows import Column
from pymc_postbayes.simulation.comparisons import Columns, Pooled
from pymc_postbayes.simulation.masses import Masses
from pymc_postbayes.simulation.nodes import Nodes

_NODE_ERROR = 0.1  # of a parameter's centre, in posterior sds
_CHEAP_WORK, _MAX_WORK = 2e5, 2e7  # kernel values in one evaluation
_FEW_PARAMETERS = 10
_MASS_ERROR, _LOSS_ERROR = 0.02, 3e-4  # of a typical row
_MAX_VALUES = 4096


def on_nodes(estimate: Estimate, nodes: Nodes) -> SimulatedBound | None:
    """Double the nodes until that leaves the fit in place, or give up if they grow costly."""
    term = estimate.term

    def build(size: int) -> SimulatedBound:
        noise, weights = nodes.rule(size)
        columns: Columns = {nodes.noise: Column(noise)}
        summary = estimate.comparison.of_nodes(nodes.values, term.array(columns, weights), columns)
        return estimate.bound(summary, columns, work=estimate.comparison.work(size))

    limit = _CHEAP_WORK if _can_emulate(estimate) else _MAX_WORK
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


def on_masses(estimate: Estimate, masses: Masses) -> SimulatedBound | None:
    """Sum over values placed around the fit, or give up if no affordable ones are accurate."""
    if (build := _place_values(estimate, masses)) is None:
        return None
    bound = estimate.settle(build)
    if isinstance(estimate.comparison, Pooled):
        return bound
    estimate.judge_rows_again()
    bound = (_place_values(estimate, masses) or build)()
    condensed = condense(estimate, bound) if _can_emulate(estimate) else None
    is_close = condensed is not None and estimate.gap(condensed, bound, 4) < _NODE_ERROR
    return condensed if is_close else bound


def _can_emulate(estimate: Estimate) -> bool:
    term = estimate.term
    return term.observation.learning_rate == "auto" and len(term.index) <= _FEW_PARAMETERS


def _place_values(estimate: Estimate, masses: Masses) -> Callable[[], SimulatedBound] | None:
    """Return a function that builds the loss on enough values around the present fit."""
    term, theta = estimate.term, estimate.theta
    simulated, unit = estimate.comparison.scalar_draws(estimate.replicates, theta)

    def chances(size: int) -> tuple[np.ndarray, Variable, Columns]:
        columns: Columns = {}
        return *masses.chances(*masses.rule(simulated, unit, size), theta, columns), columns

    def build(size: int) -> SimulatedBound:
        values, graph, columns = chances(size)
        summary = estimate.comparison.of_masses(values, graph, columns)
        return estimate.bound(summary, columns, work=4 * values.size)

    def is_affordable(size: int) -> bool:
        return size <= _MAX_VALUES and estimate.comparison.work(size) <= _MAX_WORK

    if term.discrete:
        size = int(np.ptp(masses.span(simulated, unit), axis=0).max()) + 1
    else:
        size, error = 128 if isinstance(estimate.comparison, Pooled) else 16, np.inf
        coarse = build(size).summary_at(theta) if is_affordable(size) else None
        while is_affordable(size) and not error < _LOSS_ERROR:
            finer = build(size * 3 // 2).summary_at(theta)
            error, coarse = np.abs(finer - coarse).mean(), finer
            size = size if error < _LOSS_ERROR else size * 3 // 2
    if not (is_affordable(size) and _holds_all_mass(estimate, *chances(size)[1:])):
        return None
    return partial(build, size)


def _holds_all_mass(estimate: Estimate, chances: Variable, columns: Columns) -> bool:
    """Say whether the chances sum to 1 as θ moves. They do not if the support moves with it."""
    term, total = estimate.term, estimate.term.counts.sum()
    rows = term.rows(chances.sum(axis=0) * term.array(columns, np.ones(term.n_rows), 1), columns)
    [mass], [slope] = Objective([(term, rows)], []).value_and_gradient(estimate.theta[None])
    drift = np.abs(slope @ estimate.factor).max() / np.sqrt(total)  # in sds of one row's score
    return bool(abs(mass / total - 1) < _MASS_ERROR and drift < 5 * _MASS_ERROR)
