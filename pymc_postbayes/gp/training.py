"""Fitting hyperparameters while the weights follow the leave-one-out predictions.

θ is log σ² followed by the kernel's θ, and the response is in units of its scale.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from pymc_postbayes.gp.data import informative_rows
from pymc_postbayes.gp.dense import Dense
from pymc_postbayes.gp.sparse import Sparse
from pymc_postbayes.gp.weighting import FLAT_TOP, Rows, Weighting, cutoff

type Objective = Literal["evidence", "loo"]

_LEAST_NOISE = 1e-12  # a variance that the data are taken to have at least, so that σ stays above 0
_MOST_SIGNAL = 21.0  # log(η²/σ²), beyond which a factorisation loses too many digits
_SIGNAL_PRIOR = (4.0, 6.0)  # the mean and sd of log(η²/σ²)
_SHAPE_PRIOR_SD = 2.0  # of every other entry of θ, about its start
_LONGEST_STEP = 1.5
_MOST_STEPS = 60
_STRICT_STEPS = 2  # outliers that are still in the fit would widen a cutoff that follows the tails
_HELD_STEPS = 3
_PATIENT_STEPS = 12
_SECANTS = 3


@dataclass(frozen=True, eq=False)
class Problem:
    solver: Dense | Sparse
    y: np.ndarray
    free: np.ndarray  # which entries of θ are fitted
    objective: Objective
    adaptive: bool  # whether the weights follow the fit
    runs: Sequence[np.ndarray] = ()  # groups of rows that are rejected however well they fit
    peaks: np.ndarray | bool = False  # the rows that are kept however badly they fit

    @cached_property
    def in_runs(self) -> np.ndarray:
        return np.any([np.zeros(len(self.y), bool), *self.runs], axis=0)

    @cached_property
    def informative(self) -> np.ndarray:
        return informative_rows(self.y)

    def at(self, theta: np.ndarray, rows: Rows) -> "State | None":
        """Evaluate one θ, unless its covariance cannot be factorised."""
        with suppress(np.linalg.LinAlgError):
            factor = self.solver.factor(theta[1:], np.exp(theta[0]) * rows.inflation)
            if np.isfinite(factor.complexity):
                return (Evidence if self.objective == "evidence" else LooScore)(
                    self, theta, rows, factor
                )
        return None


class State:
    """One factorisation. It serves θ with both variances multiplied by `scale`."""

    cost: float

    def __init__(self, problem: Problem, theta: np.ndarray, rows: Rows, factor: Any) -> None:
        self.problem, self.rows, self.factor, self.factorised_at = problem, rows, factor, theta
        self.alpha = factor.solve(rows.y)
        self.floor = rows.trust.sum() * _LEAST_NOISE / np.exp(theta[0])
        self.misfit = rows.y @ self.alpha + self.floor
        self.scale = self._best_scale()
        self.theta = theta + np.log(self.scale) * (np.arange(len(theta)) < 2)
        self.noise = np.exp(self.theta[0])

    def _best_scale(self) -> float:
        return 1.0

    def gradient(self) -> np.ndarray:
        raise NotImplementedError

    @cached_property
    def predictions(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of each observation, given the others."""
        mean, variance = self.factor.leave_one_out(self.rows.y + self.noise * self.rows.shift)
        return mean, self.scale * variance + self.noise

    @property
    def residuals(self) -> np.ndarray:
        return self.problem.y - self.predictions[0]

    @property
    def errors(self) -> np.ndarray:
        return self.residuals / np.sqrt(self.predictions[1])

    def limit(self, strict: bool = False) -> float:
        """Return the cutoff on `errors`. Without noise they are rounding, and no outlier's mark."""
        resolution = np.exp(min(self.theta[1] - self.theta[0] - _MOST_SIGNAL, 0) / 2)
        least = 4 * max(resolution, np.sqrt(_LEAST_NOISE / self.noise))
        return max(cutoff(self.errors[self.problem.informative], strict), least)

    def limits(self, strict: bool = False) -> np.ndarray:
        limit = self.limit(strict)
        sizes = np.abs(self.errors)
        beyond_it, within_it = np.clip(sizes / 8, 1e-9, limit), np.maximum(8 * sizes, limit)
        return np.where(
            self.problem.peaks, within_it, np.where(self.problem.in_runs, beyond_it, limit)
        )

    def weighting(self, strict: bool = False) -> Weighting:
        return centred(*self.predictions, self.limits(strict), self.noise)

    def curvature(self) -> np.ndarray:
        """Return the average information, ½ (∂A α)ᵀ A⁻¹ (∂A α), which costs only O(n²)."""
        moves = np.column_stack([self.factor.noise * self.alpha, self.factor.push(self.alpha)])
        return moves.T @ self.factor.solve(moves) / (2 * self.scale)


class Evidence(State):
    """Minus the log marginal likelihood, in which each row counts as much as it is trusted."""

    def _best_scale(self) -> float:
        return self.misfit / self.rows.trust.sum() if self.problem.free[:2].all() else 1.0

    @cached_property
    def cost(self) -> float:  # type: ignore[override]
        absent = np.sum(1 - self.rows.trust) * self.theta[0]
        rescaling = len(self.alpha) * np.log(self.scale)
        return self.factor.complexity + (self.misfit / self.scale + rescaling - absent) / 2

    def gradient(self) -> np.ndarray:
        by_kernel, by_noise = self.factor.evidence_gradient(self.alpha / np.sqrt(self.scale))
        absent = np.sum(1 - self.rows.trust) + self.floor / self.scale
        return np.r_[by_noise @ self.factor.noise - absent / 2, by_kernel]


class LooScore(State):
    """Minus the sum of leave-one-out log scores. Fixed weights do not enter it, as published."""

    @cached_property
    def counts(self) -> np.ndarray:
        return self.rows.trust if self.problem.adaptive else np.ones(len(self.alpha))

    @cached_property
    def _scored(self) -> np.ndarray:
        return (self.rows if self.problem.adaptive else self.problem).y - self.predictions[0]

    @cached_property
    def cost(self) -> float:  # type: ignore[override]
        variance = self.predictions[1]
        return (self.counts @ (np.log(variance) + self._scored**2 / variance) + self.floor) / 2

    def gradient(self) -> np.ndarray:
        residuals, variance, shift = self._scored, self.predictions[1], self.rows.shift
        by_mean = -self.counts * residuals / variance
        by_variance = self.counts * (1 - residuals**2 / variance) / (2 * variance)
        z = self.rows.y + self.noise * shift
        by_kernel, by_noise, by_z = self.factor.loo_gradient(z, by_mean, by_variance)
        direct = self.noise * (by_z @ shift + by_variance.sum()) - self.floor / 2
        return np.r_[by_noise @ self.factor.noise + direct, by_kernel]


def centred(mean: np.ndarray, variance: np.ndarray, limit: np.ndarray, noise: float) -> Weighting:
    """Return the default weight, for observations predicted to have these moments."""
    return Weighting(mean, limit * np.sqrt(variance), variance / noise, FLAT_TOP)


def climb(state: State, kept: np.ndarray | None = None) -> State:
    """Alternate between recentring the weights and one trust-region step, until both settle.

    For the first steps, `kept` rows have full weight.
    """
    problem, stepper = state.problem, _Stepper(state)
    if not problem.adaptive:
        for _ in range(_MOST_STEPS):
            if (better := stepper.step(state)) is None:
                break
            state = better
        return state

    earlier = state.rows
    for step in range(_MOST_STEPS):
        rows = state.weighting(strict=step < _STRICT_STEPS and kept is None).rows(problem.y)
        if step < _HELD_STEPS and kept is not None:
            rows = Rows(*np.where(kept, Rows.without(problem.y, ~kept), rows))
        change = _change(state.rows, rows)
        # Rows that contradict each other can flip in and out for ever. Stop with them going out.
        flips = _change(earlier, rows) < change / 4 and rows.trust.sum() < state.rows.trust.sum()
        if flips and step >= _PATIENT_STEPS:
            break
        earlier = state.rows
        if change > 0.5:
            state = problem.at(state.factorised_at, rows) or state
        if change > 2:
            stepper.forget()
        better = stepper.step(state)
        state = better or state
        if better is None and change <= 0.5 and step >= _HELD_STEPS:
            break
    return state


def _change(old: Rows, new: Rows) -> float:
    """Measure in rows how far the weights moved, overlooking a slight drift of many."""
    return float(np.sum((old.trust - new.trust) ** 2))


class _Stepper:
    """Newton steps on the cost plus a weak prior, with the curvature corrected by secants."""

    def __init__(self, start: State) -> None:
        self.free, self.anchor = start.problem.free, start.theta
        self.radius = _LONGEST_STEP
        self.tolerance = float(np.clip(3e-4 * len(start.alpha), 0.01, 1.0))  # in nats
        self.forget()

    def forget(self) -> None:
        self.visited: list[tuple[np.ndarray, np.ndarray]] = []

    def step(self, state: State) -> State | None:
        """Return a state of lower cost, or None if no step is expected to gain much."""
        if not self.free.any():
            return None
        penalty, slope, stiffness = self._prior(state.theta)
        gradient, cost = (state.gradient() + slope)[self.free], state.cost + penalty
        curvature = (state.curvature() + stiffness)[np.ix_(self.free, self.free)]
        self.visited = [*self.visited[-_SECANTS:], (state.theta[self.free], gradient)]
        for move, change in np.diff(self.visited, axis=0):
            if move @ change > 1e-6:
                along = curvature @ move
                curvature += np.outer(change, change) / (move @ change)
                curvature -= np.outer(along, along) / (move @ along)
        while True:
            move, expected = _bounded_newton(curvature, gradient, self.radius)
            if not expected > self.tolerance:
                self.radius = _LONGEST_STEP
                return None
            theta = state.theta.copy()
            theta[self.free] += move
            trial = state.problem.at(theta, state.rows)
            gain = cost - trial.cost - self._prior(trial.theta)[0] if trial else 0.0
            if gain > 0.6 * expected:
                self.radius = min(2 * self.radius, _LONGEST_STEP)
            if gain > 0:
                return trial
            self.radius = np.abs(move).max() / 2.5

    def _prior(self, theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the value, gradient and Hessian of minus the log prior."""
        unit = np.eye(len(theta))
        signal, (mean, sd) = unit[1] - unit[0], _SIGNAL_PRIOR
        excess = max(signal @ theta - _MOST_SIGNAL, 0)
        barrier = np.sqrt(1e4 * self.tolerance) * (excess > 0)
        slopes = np.vstack([signal / sd, barrier * signal, unit[2:] / _SHAPE_PRIOR_SD])
        shape = (theta - self.anchor)[2:] / _SHAPE_PRIOR_SD
        terms = np.r_[(signal @ theta - mean) / sd, barrier * excess, shape]
        return terms @ terms / 2, terms @ slopes, slopes.T @ slopes + 1e-3 * unit


def _bounded_newton(
    curvature: np.ndarray, gradient: np.ndarray, radius: float
) -> tuple[np.ndarray, float]:
    """Damp a Newton step until no entry exceeds the radius. Return it, and its expected gain."""
    values, vectors = np.linalg.eigh(curvature)
    values, along, damping = np.abs(values), gradient @ vectors, 0.01
    while np.abs(move := -vectors @ (along / (values + damping))).max() > radius:
        damping *= 1.5
    return move, -gradient @ move - values @ (move @ vectors) ** 2 / 2
