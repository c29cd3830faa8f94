"""The random objective that a bootstrap draw minimises."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.calibration.resolved import ResolvedTerm
from pymc_postbayes.core.minimise import Evaluate
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.rows import Rows
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.inference.bootstrap.centring import Centring
from pymc_postbayes.inference.bootstrap.units import Units, find_units
from pymc_postbayes.losses.base import Bound
from pymc_postbayes.model.observations import build_posterior

# From an objective with its weights and inputs, to the function that evaluates it.
type Engine = Callable[[Objective], Evaluate]

_POOL_ROWS, _MAX_POOL_LAYERS = 2000, 30


@dataclass(frozen=True)
class Batch:
    """The objectives of some draws. Each part has `layers` weight vectors for every draw."""

    parts: Sequence[tuple[Evaluate, int]]
    unit_weights: Sequence[np.ndarray]
    inputs: Mapping[Variable, np.ndarray]
    """The losses' columns that each draw has its own values for."""
    statistics: np.ndarray
    """The few numbers of each draw on which its `inputs` depend."""

    def __call__(self, theta: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, gradient = np.zeros(len(theta)), np.zeros(theta.shape)
        for evaluate, layers in self.parts:
            rows = (which[:, None] * layers + np.arange(layers)).ravel()
            values, gradients = evaluate(np.repeat(theta, layers, axis=0), rows)
            value += values.reshape(len(theta), layers).sum(axis=1)
            gradient += gradients.reshape(len(theta), layers, -1).sum(axis=1)
        return value, gradient


@dataclass(frozen=True)
class Problem:
    """The `objective` on the data, and the ways in which a draw varies it.

    `guards` are the objective's factors that are not priors. `pool` holds fixed pseudo-samples,
    which stand for the centring measures in the mean objective.
    """

    objective: Objective
    start: np.ndarray
    units: Sequence[Units]
    bounds: Sequence[Bound]
    guards: Sequence[Any] = ()
    centrings: Mapping[DataTerm, tuple[Centring, Rows]] = field(default_factory=dict)
    """The source of each term's pseudo-samples, and their loss."""
    pool: Sequence[tuple[DataTerm, Rows]] = ()
    engine: Engine | None = None

    @classmethod
    def of(
        cls, posterior: Posterior, alpha: float, bases: Mapping[str, Any], is_guarded: bool
    ) -> "Problem":
        if alpha:
            return _centred(posterior, alpha, bases)
        losses, guards = [], []
        for each in posterior.resolved:
            keeps_guard = not each.unguarded or (is_guarded and each.bound.needs_guard)
            losses += [(each.term, r) for r in (each.resampled if keeps_guard else each.unguarded)]
            if keeps_guard and each.guard is not None:
                guards.append(posterior.log_factor(each.guard))
        bounds = [each.bound for each in posterior.resolved]
        objective = Objective(losses, [*posterior.penalties, *guards])
        return cls(objective, posterior.start, find_units(posterior.terms, 0.0), bounds, guards)

    @property
    def mean(self) -> Objective:
        """The objective under the expected weights."""
        return replace(self.objective, losses=[*self.objective.losses, *self.pool])

    @property
    def terms(self) -> list[DataTerm]:
        return [term for units in self.units for term in units.members]

    @property
    def is_kinked(self) -> bool:
        return any(term.kinked for term in self.terms)

    @property
    def is_local(self) -> bool:
        return any(bound.is_local for bound in self.bounds)

    @property
    def n_rows(self) -> int:
        return sum(term.n_rows for term in self.terms)

    @property
    def n_units(self) -> float:
        """How many independent units there are, pseudo-samples included."""
        return sum(units.total + units.alpha for units in self.units)

    @property
    def n_entries(self) -> int:
        """The size of the largest arrays that one draw needs."""
        layers = {term: 1 + units.n_layers for units in self.units for term in units.members}
        return sum(layers[term] * rows.n_entries(term) for term, rows in self.objective.losses)

    def unit_pulls(self, units: Units, theta: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Return the squared length of each unit's gradient, along the columns of `factor`."""
        steps = np.zeros((len(units.sizes), len(theta)))
        for term, rows in self.objective.losses:
            if term in units.members:
                parts = rows.summed_gradients(theta, term.at(theta), units.summing(term))
                steps += sum(part @ factor[index] for index, part in parts)
        return (steps**2).sum(axis=1)

    def fused(self) -> "Problem":
        """Return the same problem, compiled for a long job."""
        centrings = {term: (each, rows.fused()) for term, (each, rows) in self.centrings.items()}
        return replace(self, objective=self.objective.fused(), centrings=centrings)

    def draw(self, size: int, rng: np.random.Generator) -> Batch:
        weights, parts, unit_weights = {}, [], []
        for units in self.units:
            data, layers = units.draw(size, rng)
            unit_weights.append(data)
            for term in units.members:
                weights[term] = units.on_rows(term, data)
                if layers is None:
                    continue
                centring, rows = self.centrings[term]
                pseudo = Objective(
                    [(term, rows)],
                    [],
                    weights={term: units.on_rows(term, layers).reshape(-1, term.n_rows)},
                    inputs={term.y: centring.draw(rng, size, layers.shape[1])},
                )
                parts.append((pseudo, layers.shape[1]))
        inputs: dict[Variable, np.ndarray] = {}
        statistics = [np.empty((size, 0))]
        for bound in () if self.centrings else self.bounds:
            inputs |= bound.resample(weights[bound.term], rng)
            statistics.append(bound.statistics(weights[bound.term]))
        parts.append((replace(self.objective, weights=weights, inputs=inputs), 1))
        evaluators = [(self.engine(o) if self.engine else o.evaluate, k) for o, k in parts]
        return Batch(evaluators, unit_weights, inputs, np.hstack(statistics))


def _centred(posterior: Posterior, alpha: float, bases: Mapping[str, Any]) -> Problem:
    """Build the problem of a Dirichlet process, in which data and pseudo-samples share a loss."""
    rng, data = np.random.default_rng(0), posterior.terms
    if posterior.has_pilot and alpha > max(u.total for u in find_units(data, alpha)):
        # A robust loss is centred on the bulk, and that is now the centring measure.
        posterior = _on_pseudo_samples(posterior, bases, rng)

    losses, centrings, pool = [], {}, []
    for resolved, real in zip(posterior.resolved, data, strict=True):
        if not resolved.bound.takes_other_data:
            raise ValueError(
                f"The loss of '{real.name}', {real.observation.loss}, is built for its own data "
                "alone, and cannot score pseudo-samples. Use alpha=0."
            )
        term, rows = copy(resolved.term), _unjudged(resolved).rows(resolved.rate)
        term.counts, term.observation = real.counts, real.observation
        own = resolved.bound.rows(resolved.rate)
        losses.append((term, own if resolved.term is real else rows.rebound({term.y: real.values})))
        centrings[term] = Centring.read(bases[real.name], term), rows

    units = find_units(list(centrings), alpha)
    for term, (centring, rows) in centrings.items():
        total = next(each.total for each in units if term in each.members)
        layers = min(-(-_POOL_ROWS // term.n_rows), _MAX_POOL_LAYERS)
        for y in centring.draw(rng, layers, 1):
            stand_in = copy(term)
            stand_in.counts = term.counts * alpha / (total * layers)
            pool.append((stand_in, rows.rebound({term.y: y})))
        if not np.isfinite(Objective(pool[-layers:], []).value(posterior.start[None])[0]):
            raise ValueError(
                f"The base of '{term.name}' gives values at which its loss is not finite. Choose "
                f"one whose values a {term.family} can take."
            )
    objective, bounds = (
        Objective(losses, posterior.penalties),
        [r.bound for r in posterior.resolved],
    )
    return Problem(objective, posterior.start, units, bounds, (), centrings, pool)


def _on_pseudo_samples(
    posterior: Posterior, bases: Mapping[str, Any], rng: np.random.Generator
) -> Posterior:
    observations = []
    for term in posterior.terms:
        values = Centring.read(bases[term.name], term).draw(rng, 1, 1)
        data = pt.constant(values.reshape(term.shape + term.event_shape))
        observations.append(replace(term.observation, data=data))
    return build_posterior(posterior.model, observations, posterior.initvals)


def _unjudged(resolved: ResolvedTerm) -> Bound:
    """Return the loss without the pilot's verdicts on the rows, which hold only for the data."""
    judge, one = resolved.judge, np.ones(1)
    if judge is None:
        return resolved.bound
    reference = replace(judge.reference, deviance=0 * one, keep=one, trust=one)
    return resolved.term.observation.loss.bind(resolved.term, judge.density, reference)
