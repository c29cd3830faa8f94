"""The prior as a penalty: its weight, and the noise that gives a draw the prior's spread."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.parameters import Block, ThetaFunction
from pymc_postbayes.core.predictor import dense
from pymc_postbayes.inference.bootstrap.leverage import unseen_variance
from pymc_postbayes.inference.bootstrap.problem import Problem

_REACH = 5  # posterior sds, beyond which the tilt of a prior that is not Gaussian levels off


@dataclass(frozen=True)
class Moments:
    """At one θ: the curvature J of the losses, that of the whole objective, and the variance I."""

    curvature: np.ndarray
    whole: np.ndarray
    variance: np.ndarray

    @classmethod
    def at(cls, problem: Problem, theta: np.ndarray) -> "Moments":
        curvature = np.nan_to_num(replace(problem.mean, log_priors=()).hessian(theta))
        return cls(curvature, curvature, _gradient_variance(problem, theta)).reweighed(
            problem, theta
        )

    def reweighed(self, problem: Problem, theta: np.ndarray) -> "Moments":
        """Return the moments under other prior weights."""
        penalty = replace(problem.objective, losses=()).hessian(theta)
        return replace(self, whole=self.curvature + penalty)


@np.errstate(all="ignore")
def _gradient_variance(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """Return the variance, over the draws' weights, of the losses' gradient."""
    variance = np.zeros((len(theta), len(theta)))
    for units in problem.units:
        losses = [pair for pair in problem.objective.losses if pair[0] in units.members]
        sources = [(losses, units.sizes)]
        for term in units.members if units.alpha else ():
            pool = [rows for other, rows in problem.pool if other.name == term.name]
            share = units.alpha / (units.total * len(pool))
            sources += [([(term, rows)], units.sizes * share) for rows in pool]
        total = np.zeros(len(theta))
        for pairs, sizes in sources:
            parts = [
                part
                for term, rows in pairs
                for part in rows.summed_gradients(theta, term.at(theta), units.summing(term))
            ]
            for index, left in parts:
                total[index] += sizes @ left
                weighted = left if np.all(sizes == 1) else left * sizes[:, None]
                for other, right in parts:
                    variance[np.ix_(index, other)] += dense(weighted.T @ right)
        variance -= np.outer(total, total) / (units.total + units.alpha)
    return np.nan_to_num(variance, posinf=0, neginf=0)


def calibrated_weights(
    problem: Problem, moments: Moments, blocks: Sequence[Block]
) -> dict[ThetaFunction, float]:
    """Weigh each variable's prior by its sandwich variance over its model-based one.

    The penalty then moves the draws as far as the prior would move a Gaussian likelihood that had
    the draws' spread.
    """
    factor = inverse_root(moments.whole)
    inverse = factor @ factor.T
    spread, expected = (inverse @ x @ inverse for x in (moments.variance, moments.curvature))
    n_units = problem.n_units
    # Rows that are fitted almost exactly, as separated binary data are, understate the variance.
    least = 1.0 if any(term.discrete for term in problem.terms) else 0.0

    def ratio(index: np.ndarray) -> float:
        root, block = inverse_root(inverse[np.ix_(index, index)]), np.ix_(index, index)
        found, wanted = (np.trace(root.T @ x[block] @ root) for x in (spread, expected))
        freedom = n_units - np.sum(inverse * moments.curvature)
        if not (found > 1e-12 * wanted > 1e-18 and freedom > 1):
            return 1.0
        # With few units the ratio is mostly noise, so it leans towards 1.
        return max(float(found / wanted * n_units / freedom) ** (freedom / (freedom + 2)), least)

    priors = [f for f in problem.objective.log_priors if f not in problem.guards]
    weights = {prior: ratio(block.index) for prior, block in zip(priors, blocks, strict=False)}
    return weights | {other: ratio(np.arange(len(factor))) for other in priors[len(blocks) :]}


@dataclass(frozen=True)
class Tilt:
    """A random linear term ξ·(θ − centre), where ξ has the variance of the penalty's gradient.

    For a Gaussian prior this moves its mean to a draw from it, which gives a linear model's draws
    the posterior's spread exactly. A fixed penalty leaves no spread where only the prior informs.
    ξ also carries the variance that reweighting the rows cannot show.
    """

    root: np.ndarray
    reach: np.ndarray
    centre: np.ndarray

    @classmethod
    def of(cls, problem: Problem, moments: Moments, centre: np.ndarray, has_prior: bool) -> "Tilt":
        priors = {
            f: w
            for f, w in problem.objective.weighted_priors
            if has_prior and f not in problem.guards
        }
        squared = {f: weight**2 for f, weight in priors.items()}
        penalty = replace(
            problem.objective, losses=(), log_priors=list(priors), prior_weight=squared
        )
        factor = inverse_root(moments.whole)
        unseen = unseen_variance(problem, moments.curvature, moments.variance, centre, factor)
        variance = np.nan_to_num(penalty.hessian(centre)) + unseen
        sizes, axes = np.linalg.eigh(factor.T @ variance @ factor)
        root = np.linalg.solve(factor.T, axes * np.sqrt(np.maximum(sizes, 0)))
        inverse = factor @ factor.T
        sds = np.sqrt(np.abs(np.diag(inverse @ (moments.variance + root @ root.T) @ inverse)))
        # A heavy-tailed prior, or a few counts, could not hold a linear term back.
        is_bounded = np.diag(inverse @ unseen @ inverse) > 0.01 * sds**2
        for prior in priors:
            near, far = (prior.hessian(centre + k * sds, np.ones(())) for k in (0, _REACH))
            is_bounded[prior.index] |= not np.allclose(near, far, 1e-6, 0)
        return cls(root, np.where(is_bounded, _REACH * sds + 1e-300, np.inf), centre)

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(size=(size, self.root.shape[1])) @ self.root.T

    def __call__(
        self, theta: np.ndarray, noise: np.ndarray, mode: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        offset = theta - np.where(np.isinf(self.reach), self.centre, mode)
        with np.errstate(all="ignore"):
            flattening = (1 + (offset / self.reach) ** 4) ** -0.25
        return np.vecdot(noise, offset * flattening), noise * flattening**5
