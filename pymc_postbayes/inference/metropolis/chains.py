"""Running Metropolis chains on the draws of an independent proposal.

Proposals do not depend on the chain's state, so all of them are scored at once. Their importance
weights also say beforehand how well the chains will mix, and so how much to thin them.
"""

from dataclasses import dataclass

import numpy as np

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.inference.metropolis.proposal import (
    ROUND_DRAWS,
    Batch,
    adapt,
    first_proposal,
    reaches_all_mass,
)

_ATTEMPTS = 3
_HOPELESS = 0.08  # an effective share of the proposals
_LEAST_PROPOSALS = 2000  # for their weights to be believed
_GOOD_THINNING, _MAX_THINNING = 4, 12
_AUTOCORRELATION_TIME = 1.7  # of the thinned chains: so many draws are worth one independent draw
_LONGEST_STAY = 12  # draws, in expectation, at the stickiest proposal


@dataclass(frozen=True)
class Chains:
    """Draws of θ, one chain after another, with each draw's statistics."""

    theta: np.ndarray
    stats: dict[str, np.ndarray]
    thinning: int


@np.errstate(all="ignore")  # a remote proposal may overflow, and is then never accepted
def run_chains(
    posterior: Posterior, chains: int, draws: int, rng: np.random.Generator
) -> Chains | None:
    """Sample around the pilot fit, or return None if no proposal found is good enough."""
    try:
        batch = _enough_proposals(posterior, chains * draws, rng)
    except np.linalg.LinAlgError:  # the posterior is too degenerate for any Gaussian
        return None
    return None if batch is None else _walk(batch, chains, draws, rng)


def _enough_proposals(posterior: Posterior, size: int, rng: np.random.Generator) -> Batch | None:
    proposal = first_proposal(posterior, rng)
    if proposal is None:
        return None
    batch = proposal.draw(ROUND_DRAWS, rng)
    for attempt in range(_ATTEMPTS):
        proposal, batch = adapt(proposal, batch, rng, is_forced=attempt > 0)
        if batch.efficiency < _HOPELESS:
            break
        # More draws may reveal a tail that the proposal neglects, and mending that may be cheaper.
        limit = _GOOD_THINNING if attempt + 1 < _ATTEMPTS else _MAX_THINNING
        while (thinning := _thinning(batch.weights)) <= limit:
            missing = max(thinning * size, _LEAST_PROPOSALS) - len(batch.theta)
            if missing <= 0:
                break
            check_memory(
                6 * missing * batch.theta.shape[1], "Thinning the chains", "Take fewer draws."
            )
            batch = batch.joined(proposal.draw(min(missing, 3 * len(batch.theta)), rng))
        if thinning <= limit and reaches_all_mass(proposal, batch, posterior, rng):
            return batch
    return None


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


def _walk(batch: Batch, chains: int, draws: int, rng: np.random.Generator) -> Chains:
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
