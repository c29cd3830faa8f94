"""A proposal that does not depend on the chain's state, and its fitting to a posterior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import positions
from pymc_postbayes.inference.metropolis.conditional import Conditional
from pymc_postbayes.inference.metropolis.mixture import Mixture
from pymc_postbayes.inference.metropolis.scout import unreached_mass
from pymc_postbayes.inference.metropolis.surface import emulated
from pymc_postbayes.inference.sweep import gradients_at, quickened, values_at

_MAX_SIZE, _MAX_SCALES = 600, 12
_ROUNDS, ROUND_DRAWS = 10, 500
_AMPLE = 0.75  # an effective share of the draws
_NEGLIGIBLE = 0.001  # a share of the posterior


@dataclass(frozen=True)
class Batch:
    drawn: np.ndarray
    """What the mixture drew, from which θ was made."""
    theta: np.ndarray
    log_density: np.ndarray
    log_weight: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        return np.exp(self.log_weight - self.log_weight.max())

    @property
    def efficiency(self) -> float:
        """The effective share of the draws."""
        return np.nan_to_num(self.weights.mean() ** 2 / np.mean(self.weights**2))

    def joined(self, other: "Batch") -> "Batch":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Batch(*map(np.concatenate, pairs))


@dataclass(frozen=True)
class Proposal:
    """A `mixture` for θ, or for the latent effects' scales if there is a `conditional`."""

    objective: Objective
    energy: Callable[[np.ndarray], np.ndarray]
    """The objective's values at many points."""
    mixture: Mixture
    conditional: Conditional | None = None

    def draw(self, count: int, rng: np.random.Generator) -> Batch:
        drawn, log_proposal = self.mixture.draw(count, rng)
        theta = drawn
        if self.conditional is not None:
            theta, log_change = self.conditional.draw(drawn, rng)
            log_proposal += log_change
        log_density = -self.energy(theta)
        log_weight = np.nan_to_num(log_density - log_proposal, False, -np.inf, -np.inf, -np.inf)
        return Batch(drawn, theta, log_density, log_weight)

    def adapted(self, batch: Batch, rng: np.random.Generator, widen: bool) -> Self:
        # Capping the largest weights keeps a poor start from collapsing onto a few draws.
        cap = np.sort(batch.log_weight)[-10 if batch.efficiency > 0.1 else -40]
        usable = np.isfinite(batch.log_weight)
        weights = np.exp(np.minimum(batch.log_weight[usable] - cap, 0))
        x, conditional = batch.drawn[usable], self.conditional
        if conditional is not None:
            conditional = conditional.refined(batch.theta[usable], weights > 0.01, rng)
        mixture = self.mixture.refitted(x, weights, rng)
        if widen:  # draws that missed part of the mass understate its spread
            mixture = replace(mixture, factor=mixture.factor * (1 + 0.5 / x.shape[1]))
        return replace(self, mixture=mixture, conditional=conditional)


def first_proposal(posterior: Posterior, rng: np.random.Generator) -> Proposal | None:
    size, outer = posterior.parameters.size, positions(posterior.hierarchy.scales)
    if size > _MAX_SIZE or len(outer) > _MAX_SCALES:
        return None
    objective, inner = posterior.objective(), np.setdiff1d(np.arange(size), outer)
    mode = objective.descend(posterior.start, inner, 0.01, attempts=10).theta[0]
    factor = np.zeros((size, len(inner)))
    factor[inner] = inverse_root(objective.hessian(mode)[np.ix_(inner, inner)])
    objective = quickened(objective, mode, factor)
    if not len(outer):
        proposal = Proposal(
            objective, emulated(objective, mode, factor), Mixture.gaussian(mode, factor)
        )
        if proposal.draw(100, rng).efficiency > 0.3:
            return proposal
        mixture = proposal.mixture.balanced(partial(gradients_at, objective), rng)
        return replace(proposal, mixture=mixture)
    conditional = Conditional.around(objective, mode, outer)
    if conditional is None:
        return None
    mixture = Mixture.gaussian(np.zeros(len(outer)), np.eye(len(outer)))
    return Proposal(objective, partial(values_at, objective), mixture, conditional)


def adapt(
    proposal: Proposal, batch: Batch, rng: np.random.Generator, is_forced: bool
) -> tuple[Proposal, Batch]:
    """Improve a proposal until that stops paying, and return the best with its draws."""
    best, pooled, idle = (proposal, batch), batch, 0
    # The first nodes of a conditional do not reach the tails, where the weights would not tell.
    n_forced = int(is_forced) or 2 * (proposal.conditional is not None)
    for number in range(_ROUNDS):
        is_done = number >= n_forced and (batch.efficiency > _AMPLE or idle == 2)
        if is_done or np.isfinite(batch.log_weight).mean() < 0.2:
            break
        proposal = proposal.adapted(pooled, rng, widen=is_forced or pooled.efficiency < 0.5)
        batch = proposal.draw(ROUND_DRAWS, rng)
        idle = 0 if batch.efficiency > 1.1 * best[1].efficiency else min(idle + 1, 2)
        if number < n_forced or batch.efficiency > 0.9 * best[1].efficiency:
            best = proposal, batch
        pooled = pooled.joined(batch) if pooled.efficiency > batch.efficiency / 3 else batch
    return best


def reaches_all_mass(
    proposal: Proposal, batch: Batch, posterior: Posterior, rng: np.random.Generator
) -> bool:
    if proposal.conditional is None:
        objective, mixture = proposal.objective, proposal.mixture
        return unreached_mass(objective, mixture, batch.theta, batch.log_weight, rng) < _NEGLIGIBLE
    # Given the scales, only a model that is not linear has ridges. It must then be nearly Gaussian.
    inner = [b for b in posterior.parameters.blocks if b not in posterior.hierarchy.scales]
    predictors = (each for _, rows in proposal.objective.losses for each in rows.predictors)
    return batch.efficiency > 0.5 or all(each.function.degree(inner) <= 1 for each in predictors)
