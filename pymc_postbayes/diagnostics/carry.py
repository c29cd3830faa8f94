"""Carrying a fit's draws over to a changed objective, in place of sampling it afresh.

A small change needs only importance weights. For a larger one, the weighted minimiser finds the new
mode, and the draws follow the affine map between the two Gaussian approximations. Weights then
correct what that map misses. A bootstrap has no density to weigh by, so its draws only move.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_postbayes.core.minimise import Solution, inverse_root
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import positions
from pymc_postbayes.diagnostics.fitted import Fitted
from pymc_postbayes.diagnostics.gaussians import Gaussian, bootstrap_gaussian
from pymc_postbayes.diagnostics.psis import good_k, log_sum, smooth
from pymc_postbayes.inference.sweep import values_at

_EASY_K, _EASY_SHARE = 0.5, 0.5  # weights alone serve if they leave this share of the draws
_MAX_CORRECTIONS = 4
_FEWEST_EFFECTIVE = 100  # draws, at which a mean is off by a tenth of an sd
_ATTEMPTS, _FEW_ATTEMPTS = 30, 3


@dataclass(frozen=True)
class Carried:
    """Weighted draws of the new posterior p′, and KL(p ‖ p′) from the fit's own posterior p."""

    theta: np.ndarray
    log_weights: np.ndarray
    pareto_k: float
    divergence: float

    @classmethod
    def unweighted(cls, theta: np.ndarray, divergence: float) -> "Carried":
        return cls(theta, np.full(len(theta), -np.log(len(theta))), 0.0, divergence)

    @property
    def weights(self) -> np.ndarray:
        return np.exp(self.log_weights)

    @property
    def share(self) -> float:
        """The effective sample size, over the number of draws."""
        return float(1 / (len(self.theta) * np.sum(self.weights**2)))

    @property
    def is_easy(self) -> bool:
        return self.pareto_k < _EASY_K and self.share > _EASY_SHARE

    @property
    def is_rough(self) -> bool:
        """Whether the weights have too heavy a tail, or leave too few draws, to be trusted."""
        least = min(_FEWEST_EFFECTIVE / len(self.theta), _EASY_SHARE / 2)
        return self.pareto_k > good_k(len(self.theta)) or self.share < least


class Carrier:
    """Carries the draws of one fit. `n_solved` new draws refine each move of a bootstrap."""

    def __init__(self, fitted: Fitted, n_solved: int = 0) -> None:
        self.fitted, self.n_solved = fitted, n_solved

    def carry(self, target: Objective) -> Carried:
        theta = self.fitted.theta
        if self.fitted.is_bootstrap or (self._is_gaussian and self._is_quadratic(target)):
            return self._move_unweighted(target)
        rise = values_at(target, theta) - self._values
        best = self._weigh(theta, rise, rise.mean())
        if best.is_easy or not self.fitted.posterior.parameters.is_continuous:
            return best

        def weigh(moved: np.ndarray, log_volume: float) -> Carried:
            moved_rise = values_at(target, moved) - self._values - log_volume
            return self._weigh(moved, moved_rise, rise.mean())

        moved, log_volume = self._move(self._approximate(target))
        found = weigh(moved, log_volume)
        best, log_volume = (found, log_volume) if found.share > best.share else (best, 0.0)
        for _ in range(_MAX_CORRECTIONS):
            if best.is_easy:
                break
            found = weigh(best.theta + best.weights @ best.theta - best.theta.mean(0), log_volume)
            if not found.share > best.share:
                break
            best = found
        return best

    @property
    def mode(self) -> np.ndarray:
        """The minimum nearest to the draws, with a hierarchy's scales at their medians."""
        return self._minimum.theta[0]

    @cached_property
    def _minimum(self) -> Solution:
        start = np.median(self.fitted.theta, axis=0)
        start[self._moving] = self.fitted.centre[self._moving]
        return self.fitted.objective.descend(start, self._moving, attempts=_ATTEMPTS)

    @cached_property
    def _moving(self) -> np.ndarray:
        """The positions that the map moves. A hierarchy's scales collapse at a joint mode."""
        blocks, scales = (
            self.fitted.posterior.parameters.blocks,
            self.fitted.posterior.hierarchy.scales,
        )
        return positions([block for block in blocks if block not in scales])

    @cached_property
    def _source(self) -> Gaussian:
        return self._approximate(self.fitted.objective)

    @cached_property
    def _values(self) -> np.ndarray:
        return values_at(self.fitted.objective, self.fitted.theta)

    @cached_property
    def _is_gaussian(self) -> bool:
        parameters = self.fitted.posterior.parameters
        return parameters.is_continuous and self._is_quadratic(self.fitted.objective)

    @staticmethod
    def _is_quadratic(objective: Objective) -> bool:
        return objective.degree(objective.losses[0][0].parameters.blocks) <= 2

    def _approximate(self, objective: Objective) -> Gaussian:
        # If the fit itself has no minimum to be found, a long search for each target is wasted.
        attempts = _ATTEMPTS if self._minimum.converged[0] else _FEW_ATTEMPTS
        mode = objective.descend(self.mode, self._moving, attempts=attempts).theta[0]
        if self.fitted.is_bootstrap:
            return bootstrap_gaussian(objective, mode, self.n_solved)
        hessian = objective.hessian(mode, exact=self._is_gaussian)
        factor = inverse_root(hessian[np.ix_(self._moving, self._moving)])
        return Gaussian(mode[self._moving], factor)

    def _move(self, target: Gaussian) -> tuple[np.ndarray, float]:
        stretch, moved = self._source.stretch_to(target), self.fitted.theta.copy()
        offsets = moved[:, self._moving] - self._source.mean
        moved[:, self._moving] = target.mean + offsets @ stretch.T
        return moved, float(np.linalg.slogdet(stretch)[1])

    def _move_unweighted(self, target: Objective) -> Carried:
        approximation = self._approximate(target)
        moved = self._move(approximation)[0]
        if self.fitted.is_bootstrap:
            divergence = Gaussian.fitted_to(self.fitted.theta).divergence(Gaussian.fitted_to(moved))
        else:
            divergence = self._source.divergence(approximation)
        return Carried.unweighted(moved, divergence)

    @staticmethod
    def _weigh(theta: np.ndarray, rise: np.ndarray, mean_rise: float) -> Carried:
        """KL(p ‖ p′) is the objective's mean rise under p, plus the log ratio of normalisers."""
        log_weights, k = smooth(-rise[None])
        log_ratio = log_sum(np.nan_to_num(-rise, nan=-np.inf)) - np.log(len(rise))
        return Carried(theta, log_weights[0], float(k[0]), max(float(mean_rise + log_ratio), 0.0))
