"""Adapting an independent proposal, and running Metropolis chains on its draws.

Proposals do not depend on the chain's state, so all of them are scored at once. Their importance
weights also say beforehand how well the chains will mix, and so how much to thin them.
"""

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
_ATTEMPTS, _ROUNDS, _ROUND_DRAWS = 3, 10, 500
_HOPELESS, _AMPLE = 0.08, 0.75  # effective shares of the proposals
_LEAST_PROPOSALS = 2000  # for their weights to be believed
_GOOD_THINNING, _MAX_THINNING = 4, 12
_AUTOCORRELATION_TIME = 1.7  # of the thinned chains: so many draws are worth one independent draw
_NEGLIGIBLE = 0.001  # a share of the posterior
_LONGEST_STAY = 12  # draws, in expectation, at the stickiest proposal


@dataclass(frozen=True)
class Chains:
    """Draws of θ, one chain after another, with each draw's statistics."""

    theta: np.ndarray
    stats: dict[str, np.ndarray]
    thinning: int


@dataclass(frozen=True)
class _Batch:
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

    def joined(self, other: "_Batch") -> "_Batch":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return _Batch(*map(np.concatenate, pairs))


@dataclass(frozen=True)
class _Proposal:
    """A `mixture` for θ, or for the latent effects' scales if there is a `conditional`."""

    objective: Objective
    energy: Callable[[np.ndarray], np.ndarray]
    """The objective's values at many points."""
    mixture: Mixture
    conditional: Conditional | None = None

    def draw(self, count: int, rng: np.random.Generator) -> _Batch:
        drawn, log_proposal = self.mixture.draw(count, rng)
        theta = drawn
        if self.conditional is not None:
            theta, log_change = self.conditional.draw(drawn, rng)
            log_proposal += log_change
        log_density = -self.energy(theta)
        log_weight = np.nan_to_num(log_density - log_proposal, False, -np.inf, -np.inf, -np.inf)
        return _Batch(drawn, theta, log_density, log_weight)

    def adapted(self, batch: _Batch, rng: np.random.Generator, widen: bool) -> Self:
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


@np.errstate(all="ignore")  # a remote proposal may overflow, and is then never accepted
def run_chains(
    posterior: Posterior, chains: int, draws: int, rng: np.random.Generator
) -> Chains | None:
    """Sample around the pilot fit, or return None if no proposal found is good enough."""
    proposal = _first_proposal(posterior, rng)
    if proposal is None:
        return None
    batch = proposal.draw(_ROUND_DRAWS, rng)
    for attempt in range(_ATTEMPTS):
        proposal, batch = _adapt(proposal, batch, rng, is_forced=attempt > 0)
        if batch.efficiency < _HOPELESS:
            break
        # More draws may reveal a tail that the proposal neglects, and mending that may be cheaper.
        limit = _GOOD_THINNING if attempt + 1 < _ATTEMPTS else _MAX_THINNING
        while (thinning := _thinning(batch.weights)) <= limit:
            missing = max(thinning * chains * draws, _LEAST_PROPOSALS) - len(batch.theta)
            if missing <= 0:
                break
            batch = batch.joined(proposal.draw(min(missing, 3 * len(batch.theta)), rng))
        if thinning <= limit and _reaches_all_mass(proposal, batch, posterior, rng):
            return _walk(batch, chains, draws, rng)
    return None


def _first_proposal(posterior: Posterior, rng: np.random.Generator) -> _Proposal | None:
    size, outer = posterior.parameters.size, positions(posterior.hierarchy.scales)
    if size > _MAX_SIZE or len(outer) > _MAX_SCALES:
        return None
    objective, inner = posterior.objective(), np.setdiff1d(np.arange(size), outer)
    mode = objective.descend(posterior.start, inner, 0.01, attempts=10).theta[0]
    factor = np.zeros((size, len(inner)))
    factor[inner] = inverse_root(objective.hessian(mode)[np.ix_(inner, inner)])
    objective = quickened(objective, mode, factor)
    if not len(outer):
        proposal = _Proposal(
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
    return _Proposal(objective, partial(values_at, objective), mixture, conditional)


def _adapt(
    proposal: _Proposal, batch: _Batch, rng: np.random.Generator, is_forced: bool
) -> tuple[_Proposal, _Batch]:
    """Improve a proposal until that stops paying, and return the best with its draws."""
    best, pooled, idle = (proposal, batch), batch, 0
    # The first nodes of a conditional do not reach the tails, where the weights would not tell.
    n_forced = int(is_forced) or 2 * (proposal.conditional is not None)
    for number in range(_ROUNDS):
        is_done = number >= n_forced and (batch.efficiency > _AMPLE or idle == 2)
        if is_done or np.isfinite(batch.log_weight).mean() < 0.2:
            break
        proposal = proposal.adapted(pooled, rng, widen=is_forced or pooled.efficiency < 0.5)
        batch = proposal.draw(_ROUND_DRAWS, rng)
        idle = 0 if batch.efficiency > 1.1 * best[1].efficiency else min(idle + 1, 2)
        if number < n_forced or batch.efficiency > 0.9 * best[1].efficiency:
            best = proposal, batch
        pooled = pooled.joined(batch) if pooled.efficiency > batch.efficiency / 3 else batch
    return best


def _reaches_all_mass(
    proposal: _Proposal, batch: _Batch, posterior: Posterior, rng: np.random.Generator
) -> bool:
    if proposal.conditional is None:
        objective, mixture = proposal.objective, proposal.mixture
        return unreached_mass(objective, mixture, batch.theta, batch.log_weight, rng) < _NEGLIGIBLE
    # Given the scales, only a model that is not linear has ridges. It must then be nearly Gaussian.
    inner = [b for b in posterior.parameters.blocks if b not in posterior.hierarchy.scales]
    predictors = (each for _, rows in proposal.objective.losses for each in rows.predictors)
    return batch.efficiency > 0.5 or all(each.function.degree(inner) <= 1 for each in predictors)


def _thinning(weights: np.ndarray) -> int:
    """Return how many steps a chain should take for each draw, from its proposals' weights."""
    weights = np.sort(weights[weights > 0]) / weights.mean()
    if not len(weights):
        return _MAX_THINNING + 1
    # From each proposal: the chance of a move, if it were the state. Its share of the time there.
    total = weights.sum()
    leaving = (np.cumsum(weights) / weights + np.arange(len(weights))[::-1]) / total
    for thinning in range(1, _MAX_THINNING + 1):
        staying = (1 - leaving) ** thinning
        time = weights @ ((1 + staying) / (1 - staying)) / total
        if time < _AUTOCORRELATION_TIME and 1 / (1 - staying[-1]) < _LONGEST_STAY:
            return thinning
    return _MAX_THINNING + 1


def _walk(batch: _Batch, chains: int, draws: int, rng: np.random.Generator) -> Chains:
    """Run each chain over its own proposals, from a start drawn by weight, so with no warm-up."""
    thinning, weights = len(batch.theta) // (chains * draws), batch.weights
    steps = np.arange(chains * draws * thinning).reshape(chains, -1)
    # A step is taken if the state's log-weight is under this threshold.
    thresholds = (batch.log_weight + rng.standard_exponential(len(weights))).tolist()
    log_weight, states = batch.log_weight.tolist(), []
    for state, own in zip(
        rng.choice(len(weights), chains, p=weights / weights.sum()), steps, strict=True
    ):
        for step in own.tolist():
            state = step if log_weight[state] < thresholds[step] else state
            states.append(state)
    accepted = (np.array(states) == steps.ravel()).reshape(-1, thinning)
    kept = states[thinning - 1 :: thinning]
    stats = {"lp": batch.log_density[kept], "acceptance_rate": accepted.mean(axis=1)}
    return Chains(batch.theta[kept], stats, thinning)
