"""A model's generalised posterior: its priors, and each term's loss with everything resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_postbayes.calibration.by_row import RowCalibration
from pymc_postbayes.calibration.envelope import judge_for
from pymc_postbayes.calibration.judge import Judge
from pymc_postbayes.calibration.pilot import Pilot
from pymc_postbayes.calibration.resolved import Calibration, GivenRate, ResolvedTerm
from pymc_postbayes.calibration.roles import Hierarchy
from pymc_postbayes.calibration.sandwich import SandwichCalibration, rough_rate
from pymc_postbayes.calibration.simulated.fit import fit_simulator
from pymc_postbayes.calibration.start import own_loss_start
from pymc_postbayes.core.objective import Objective, Quadratic, check_curvature_fits
from pymc_postbayes.core.parameters import Parameters, ThetaFunction, positions
from pymc_postbayes.core.recipe import Observation
from pymc_postbayes.core.shapes import refuse_column
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.losses.base import Bound
from pymc_postbayes.losses.density_power import DensityPower
from pymc_postbayes.losses.log_loss import LogLoss
from pymc_postbayes.losses.wsm import WSM
from pymc_postbayes.simulation.replicates import SimulatedTerm

_MAX_ROUNDS = 12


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


@dataclass(eq=False)
class Posterior:
    """The posterior of `rvs` in `model`, where each of `observations` has a loss and a rate.

    `others` are the model's remaining factors: Potentials, and observed variables left as they are.
    `earlier` is the loss of data that are not at hand.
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
        for rv in self.model.observed_RVs:
            if rv in self.others and hasattr(rv.owner.op, "dist_params"):
                shape = self.parameters.at(rv, self.parameters.initial).shape
                refuse_column(rv.name, shape, rv.owner.op.dist_params(rv.owner), self.parameters)
        self._earlier = [self.earlier.aligned(self.parameters)] if self.earlier else []
        self._densities = dict(each.loss.read(each, self.parameters) for each in self.observations)
        self.terms = list(self._densities)
        self._theta: np.ndarray | None = None
        self.has_pilot = any(
            each.learning_rate == "auto" or each.loss.needs_pilot(term)
            for each, term in zip(self.observations, self.terms, strict=True)
        )
        judges = {}
        if self.has_pilot:
            self.parameters.require_continuous("the pilot fit")
            check_curvature_fits(self.parameters.size)
            self._pilot.refine()
            self._theta, judges = self._pilot.theta, {j.term: j for j in self._pilot.judges}
        calibrations = [self._calibration(term, judges.get(term)) for term in self.terms]
        self._settle(calibrations)
        self.resolved = [
            replace(each.resolve(), judge=judges.get(each.term)) for each in calibrations
        ]

    @cached_property
    def penalties(self) -> list[ThetaFunction]:
        """The log priors of the variables at their constrained values, and the other factors."""
        return self.parameters.log_priors(self.others)

    @cached_property
    def log_priors(self) -> list[ThetaFunction]:
        return self.parameters.with_jacobians(self.penalties)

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
            losses, [*self.log_priors, *map(self.log_factor, penalties)], self._earlier
        )

    def earlier_graph(self) -> Variable:
        """Return the loss of the earlier data as a graph of the model's variables."""
        [loss], parameters = self._earlier, self.parameters
        theta = pt.concatenate([parameters.unconstrained(b).ravel() for b in parameters.blocks])
        offset = theta[loss.index] - loss.centre
        return offset @ (loss.slope + loss.precision @ offset / 2)

    def log_factor(self, penalty: Variable) -> ThetaFunction:
        return ThetaFunction(self.parameters, -self.parameters.in_values(penalty))

    @cached_property
    def _unpiloted(self) -> dict[DataTerm, Bound]:
        """The losses of the terms that have no density."""
        prior = Objective([], self.log_priors, self._earlier)
        return {
            term: fit_simulator(term, prior, self.hierarchy, partial(self._fit_by_density, term))
            if isinstance(term, SimulatedTerm)
            else term.observation.loss.fit(term, prior)
            for term in self.terms
            if self._densities[term] is None
        }

    def _fit_by_density(self, term: DataTerm) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the pilot's θ and factor for a term that MMD simulates, such as a mixture."""
        if term.observation.recipe.is_users:
            return None
        loss = WSM() if term.event_size > 1 else DensityPower()
        try:
            alone = [replace(term.observation, loss=loss, learning_rate=1.0)]
            pilot = replace(self, observations=alone)._pilot
        except ValueError:
            return None
        sizes, axes = np.linalg.eigh(pilot.covariance)
        return pilot.theta, axes * np.sqrt(np.abs(sizes))

    @cached_property
    def _pilot(self) -> Pilot:
        """The pilot, at its start. Terms with no density enter it through their own losses."""
        rest = Objective([], self.log_priors, self._earlier)
        theta, losses = self.parameters.initial.copy(), []
        for term, bound in self._unpiloted.items():
            rate = term.observation.learning_rate
            if bound.start is not None:
                own = positions(bound.rows().blocks)
                theta[own] = bound.start[own]
            elif term.distribution is None:
                theta = own_loss_start(bound, theta, self.hierarchy)
            if rate == "auto":
                rate = 1.0 if term.observation.loss == LogLoss() else rough_rate(bound, theta)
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

    def _calibration(self, term: DataTerm, judge: Judge | None) -> Calibration:
        """Choose how a term's learning rate is found."""
        loss, rate = term.observation.loss, term.observation.learning_rate
        is_by_row = rate == "auto" and judge and judge.by_row and loss.sums_over_rows
        if judge and is_by_row and (loss.follows_model or self.hierarchy.latent):
            return RowCalibration(loss, judge)
        if self._densities[term] is None:
            bound = self._unpiloted[term]
        else:
            bound = loss.bind(term, self._densities[term], judge and judge.reference)
        if rate != "auto":
            return GivenRate(bound, rate)
        n_latent = len(positions(self.hierarchy.latent))
        if term.distribution is not None and n_latent > term.counts.sum() / 10:
            raise ValueError(
                f"'{term.name}' has under ten rows for each latent effect, too few to calibrate "
                f"{loss} on a {term.family}. Give a number as learning_rate, or use pb.WSM() on a "
                "univariate distribution."
            )
        return SandwichCalibration(bound, self.hierarchy, self.start)

    def _settle(self, calibrations: Sequence[Calibration]) -> None:
        """Alternate between minimising the losses and calibrating them at the minimum."""
        unsettled = {block for each in calibrations for block in each.unsettled}
        if not unsettled:
            return
        # A Gaussian term is best expanded at the data's own estimate, with the prior only as a tie.
        has_sandwich = any(isinstance(each, SandwichCalibration) for each in calibrations)
        prior_weight = 1.0 if has_sandwich or self.hierarchy.latent else 0.1
        theta = self.start.copy()
        for _ in range(_MAX_ROUNDS):
            losses = [(each.term, rows) for each in calibrations for rows in each.pieces()]
            objective = Objective(losses, self.log_priors, self._earlier, prior_weight)
            for blocks, part in objective.components(self.parameters.blocks):
                if not unsettled.isdisjoint(blocks):
                    moving = positions([b for b in blocks if b not in self.hierarchy.scales])
                    theta = part.descend(theta, moving, 1e-6).theta[0]
            changes = []
            for each in calibrations:
                others = [pair for pair in losses if pair[0] is not each.term]
                changes.append(each.update(theta, replace(objective, losses=others)))
            if max(changes) < 0.1:
                break
        self._theta = theta
