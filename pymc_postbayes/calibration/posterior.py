"""A model's generalised posterior: its priors, and each term's loss with everything resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_postbayes.calibration.by_row import RowCalibration
from pymc_postbayes.calibration.judge import Judge, judge_for
from pymc_postbayes.calibration.pilot import Pilot
from pymc_postbayes.calibration.roles import Hierarchy
from pymc_postbayes.calibration.sandwich import SandwichCalibration, rough_rate
from pymc_postbayes.calibration.start import own_loss_start
from pymc_postbayes.core.objective import Objective, Quadratic
from pymc_postbayes.core.parameters import Parameters, ThetaFunction, positions
from pymc_postbayes.core.profile import default_power
from pymc_postbayes.core.recipe import Observation
from pymc_postbayes.core.rows import Rows
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.losses.base import Bound


@dataclass(frozen=True)
class Earlier:
    """The loss of data that are not at hand, in the entries of θ that `labels` names."""

    loss: Quadratic
    labels: Sequence[str]
    n_rows: float

    def aligned(self, parameters: Parameters) -> Quadratic:
        if sorted(self.labels) != sorted(parameters.labels):
            odd = sorted(set(self.labels).symmetric_difference(parameters.labels))
            raise ValueError(
                f"The model's free variables differ from those of the previous fit, in {odd[:3]}. "
                "An update needs the same variables, with the same shapes and coords."
            )
        if len(set(self.labels)) < len(self.labels):
            raise ValueError("An update matches entries by their coords, and some are repeated.")
        position = {label: i for i, label in enumerate(parameters.labels)}
        return replace(self.loss, index=np.array([position[label] for label in self.labels]))


@dataclass
class ResolvedTerm:
    """A term's share of the negative log posterior: Σ_i counts_i Σ `pieces`, plus two penalties.

    The penalties are graphs of the model's variables. A bootstrap has its own spread, so it takes
    `resampled` in place of the pieces and the `top_up`.
    """

    bound: Bound
    rate: float
    pieces: Sequence[Rows]
    resampled: Sequence[Rows]
    judge: Judge | None = None
    top_up: Variable | None = None
    guard: Variable | None = None
    is_guarded: bool = False

    @property
    def term(self) -> DataTerm:
        return self.bound.term

    @property
    def penalties(self) -> list[Variable]:
        return [penalty for penalty in (self.top_up, self.guard) if penalty is not None]

    def robust_weights(self, theta: np.ndarray) -> np.ndarray | None:
        """Return each row's weight in [0, 1], or None if the loss has no weights."""
        if self.judge is not None and (
            self.bound.weight is None or self.term.observation.loss.follows_model
        ):
            reference = self.judge.reference
            return np.exp(
                -default_power(self.term.event_size) * reference.power * reference.deviance
            )
        return self.bound.weights(theta)


@dataclass(eq=False)
class Posterior:
    """The posterior of `rvs` in `model`, where each of `observations` has a loss and a rate.

    `others` are the model's remaining factors: Potentials, and observed variables left as they are.
    `earlier` is the loss of data that are no longer at hand.
    """

    model: pm.Model
    rvs: Sequence[Variable]
    observations: Sequence[Observation]
    others: Sequence[Variable]
    initvals: Mapping[Any, Any] | None = None
    earlier: Earlier | None = None
    resolved: list[ResolvedTerm] = field(init=False)

    def __post_init__(self) -> None:
        self.parameters = Parameters(self.model, self.rvs, self.initvals)
        self._earlier = [self.earlier.aligned(self.parameters)] if self.earlier else []
        self.terms = [DataTerm(each, self.parameters) for each in self.observations]
        self._densities = {term: term.observation.loss.density(term) for term in self.terms}
        self._theta: np.ndarray | None = None
        automatic = [term for term in self.terms if term.observation.learning_rate == "auto"]
        judges = {}
        self.has_pilot = bool(automatic) or any(
            t.observation.loss.needs_pilot(t) for t in self.terms
        )
        if self.has_pilot:
            self.parameters.require_continuous("the pilot fit")
            self._pilot.refine()
            self._theta, judges = self._pilot.theta, {j.term: j for j in self._pilot.judges}

        resolved, by_row, sandwiched = {}, [], []
        for term in self.terms:
            loss, judge = term.observation.loss, judges.get(term)
            if (
                term in automatic
                and judge
                and judge.by_row
                and loss.sums_over_rows
                and (loss.follows_model or self.hierarchy.latent)
            ):
                by_row.append(RowCalibration(loss, judge))
                continue
            bound = loss.bind(term, self._densities[term], judge and judge.reference)
            if term in automatic:
                sandwiched.append(self._sandwich(bound))
            else:
                rows = [bound.rows(term.observation.learning_rate)]
                resolved[term] = ResolvedTerm(bound, term.observation.learning_rate, rows, rows)

        self._calibrate(list(resolved.values()), by_row, sandwiched)
        for row in by_row:
            pieces, rate = row.pieces(), float(np.median(row.rate))
            resolved[row.term] = ResolvedTerm(
                row.bound, rate, pieces, pieces, is_guarded=row.is_guarded or bool(row.judge.held)
            )
        for each in sandwiched:
            rate, guard = each.posterior_rate, each.guard()
            resolved[each.term] = ResolvedTerm(
                each.bound,
                rate,
                [each.rows(rate)],
                [each.rows(each.rate)],
                None,
                each.top_up(),
                guard,
                guard is not None,
            )
        self.resolved = [replace(resolved[term], judge=judges.get(term)) for term in self.terms]

    @cached_property
    def log_priors(self) -> list[ThetaFunction]:
        return self.parameters.log_priors(self.others, jacobian=True)

    @cached_property
    def hierarchy(self) -> Hierarchy:
        return Hierarchy.of(self.parameters, self.terms, self.log_priors)

    @property
    def start(self) -> np.ndarray:
        """A value of θ near the bulk of the data, off any plateau of the loss."""
        return self._pilot.theta if self._theta is None else self._theta

    def objective(self) -> Objective:
        """Return the negative log posterior density of θ."""
        losses = [(each.term, rows) for each in self.resolved for rows in each.pieces]
        penalties = [penalty for each in self.resolved for penalty in each.penalties]
        return Objective(
            losses, [*self.log_priors, *map(self._log_factor, penalties)], self._earlier
        )

    def bootstrap_objective(self, prior_weight: float) -> Objective:
        """Return the objective of a bootstrap draw, which has no Jacobians."""
        losses = [(each.term, rows) for each in self.resolved for rows in each.resampled]
        factors = [self._log_factor(each.guard) for each in self.resolved if each.guard is not None]
        if prior_weight:
            priors = self.parameters.log_priors(self.others, jacobian=False)
            factors += [
                ThetaFunction(self.parameters, np.float64(prior_weight) * f.graph) for f in priors
            ]
        return Objective(losses, factors)

    def earlier_graph(self) -> Variable:
        """Return the loss of the earlier data as a graph of the model's variables."""
        [loss], parameters = self._earlier, self.parameters
        theta = pt.concatenate([parameters.unconstrained(b).ravel() for b in parameters.blocks])
        offset = theta[loss.index] - loss.centre
        return offset @ (loss.slope + loss.precision @ offset / 2)

    def _log_factor(self, penalty: Variable) -> ThetaFunction:
        return ThetaFunction(self.parameters, -self.parameters.in_values(penalty))

    @cached_property
    def _pilot(self) -> Pilot:
        """The pilot, at its start. Terms with no density enter it through their own losses."""
        rest = Objective([], self.log_priors, self._earlier)
        theta, losses = self.parameters.initial, []
        for term in self.terms:
            if self._densities[term] is None:
                bound, rate = (
                    term.observation.loss.bind(term, None, None),
                    term.observation.learning_rate,
                )
                if term.distribution is None:
                    theta = own_loss_start(bound, theta, self.hierarchy)
                if rate == "auto":
                    rate = rough_rate(bound, theta) if term.distribution is None else 1.0
                losses.append((term, bound.rows(rate)))
        n_earlier = self.earlier.n_rows if self.earlier else 0
        judges = [
            judge_for(density, n_earlier)
            for density in self._densities.values()
            if density is not None
        ]
        pilot = Pilot(self.parameters, judges, replace(rest, losses=losses), self.hierarchy)
        pilot.start(theta)
        return pilot

    def _sandwich(self, bound: Bound) -> SandwichCalibration:
        term = bound.term
        if (
            term.distribution is not None
            and len(positions(self.hierarchy.latent)) > term.counts.sum() / 10
        ):
            raise ValueError(
                f"'{term.name}' has under ten rows for each latent effect, too few to calibrate "
                f"{term.observation.loss} on a {term.family}. Give a number as learning_rate, or "
                "use pb.WSM() on a univariate distribution."
            )
        return SandwichCalibration(bound, self.hierarchy, self.start)

    def _calibrate(
        self,
        fixed: list[ResolvedTerm],
        by_row: list[RowCalibration],
        sandwiched: list[SandwichCalibration],
    ) -> None:
        """Alternate between minimising the losses and calibrating them at the minimum."""
        holding = [each for each in by_row if each.judge.held]
        if not (holding or sandwiched):
            return
        unsettled = {b for each in holding for p in each.judge.held for b in p.function.blocks}
        unsettled.update(block for each in sandwiched for block in each.bound.rows().blocks)
        # A Gaussian term is best expanded at the data's own estimate, with the prior only as a tie.
        prior_weight = 1.0 if sandwiched or self.hierarchy.latent else 0.1
        theta = self.start.copy()
        for _ in range(12):
            losses = [(each.term, rows) for each in fixed for rows in each.pieces]
            losses += [(each.term, rows) for each in by_row for rows in each.pieces()]
            losses += [(each.term, each.bound.rows(each.rate)) for each in sandwiched]
            objective = Objective(losses, self.log_priors, self._earlier, prior_weight)
            for blocks, part in objective.components(self.parameters.blocks):
                if not unsettled.isdisjoint(blocks):
                    moving = positions([b for b in blocks if b not in self.hierarchy.scales])
                    theta = part.descend(theta, moving, 1e-6).theta[0]
            changes = [each.move_to(theta) for each in holding]
            for each in sandwiched:
                rest = replace(
                    objective, losses=[pair for pair in losses if pair[0] is not each.term]
                )
                changes.append(each.update(theta, rest))
            if max(changes) < 0.1:
                break
        self._theta = theta
