"""Solving a chunk of draws, from the minima of the mean objective."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from pymc_postbayes.core.minimise import Evaluate, Solution, minimise
from pymc_postbayes.inference.bootstrap.modes import Mode
from pymc_postbayes.inference.bootstrap.penalty import Tilt
from pymc_postbayes.inference.bootstrap.problem import Batch, Problem
from pymc_postbayes.inference.bootstrap.surrogate import Surrogate

_KINKED_CAUTION = 1e-4  # between kinks the predicted gain understates the error


@dataclass(frozen=True)
class Solver:
    """Solves each draw from one mode of each of the `families`, and keeps the lowest."""

    problem: Problem
    families: Sequence[Sequence[Mode]]
    tilt: Tilt
    curvature: np.ndarray
    """Of the losses, at the best mode."""
    variance: float
    """Of the draws along each column of a mode's factor."""
    tolerance: float
    batch_size: int
    """How many draws' losses are evaluated at a time."""
    chunk_size: int
    surrogate: Surrogate | None = None

    @property
    def optimum(self) -> np.ndarray:
        return self.families[0][0].theta

    @property
    def prior_weights(self) -> list[float]:
        """The weight of each free variable's prior, and then of each of the other factors."""
        problem = self.problem
        return [w for f, w in problem.objective.weighted_priors if f not in problem.guards]

    def solve(self, size: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return `theta`, and the statistics of each draw."""
        batch, noise = self.problem.draw(size, rng), self.tilt.draw(size, rng)
        if self.surrogate is None:
            best, labels = self._from_modes(batch, noise, rng)
        else:
            best, labels = self._from_surrogate(batch, noise, rng), np.zeros(size, int)
        stats = {"converged": best.converged, "n_evaluations": best.evaluations, "mode": labels}
        return {"theta": best.theta, **stats}

    def first_steps(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return some draws' statistics, and where one Newton step from the mode puts them."""
        batch, noise = self.problem.draw(size, rng), self.tilt.draw(size, rng)
        factor, start = self.families[0][0].factor, np.tile(self.optimum, (size, 1))
        gradient = self._tilted(batch, noise, self.optimum)(start, np.arange(size))[1]
        return batch.statistics, start - gradient @ factor @ factor.T

    def trials(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return how far out the surrogate puts some draws, and two Newton steps' sizes, in sds."""
        assert self.surrogate is not None
        batch, noise = self.problem.draw(size, rng), self.tilt.draw(size, rng)
        (rough, model), every = self._roughly(batch, noise), np.arange(size)
        exact = self._tilted(batch, noise, self.optimum)
        factors = self._factors(model, rough.theta, every)
        theta, errors = self._newton(exact, rough.theta, factors, every)
        remainders = self._newton(exact, theta, factors, every)[1]
        found = [self.surrogate.distances(batch, rough.theta), errors, remainders]
        return np.where(rough.converged, found, np.inf)

    def _from_modes(
        self, batch: Batch, noise: np.ndarray, rng: np.random.Generator
    ) -> tuple[Solution, np.ndarray]:
        size, numbers = len(noise), count()
        best = Solution(
            np.empty((size, len(self.optimum))),
            np.full(size, np.nan),
            np.zeros(size, bool),
            np.zeros(size, int),
        )
        labels = np.zeros(size, int)
        for family in self.families:
            # Twins differ only in their prior, which says how often each is chosen.
            odds = -np.array([mode.value for mode in family]) / self.variance
            chosen = np.argmax(odds + rng.gumbel(size=(size, len(family))), axis=1)
            for k, mode in enumerate(family):
                number, which = next(numbers), np.flatnonzero(chosen == k)
                if len(which):
                    found = self._descend(batch, noise, mode, which, rng)
                    is_better = np.where(
                        found.converged == best.converged[which],
                        ~(found.value >= best.value[which]),
                        found.converged,
                    )
                    best.take(which, found, is_better)
                    labels[which[is_better]] = number
        return best, labels

    def _from_surrogate(
        self, batch: Batch, noise: np.ndarray, rng: np.random.Generator
    ) -> Solution:
        """Minimise the surrogate and then, where that is not trusted, the loss itself."""
        assert self.surrogate is not None
        (best, model), [[mode]] = self._roughly(batch, noise), self.families
        exact, is_near = self._exact(batch, noise, mode), best.converged.copy()
        best.converged[:] &= self.surrogate.distances(batch, best.theta) < self.surrogate.trusted
        best.evaluations[:] = 0
        if len(which := np.flatnonzero(is_near & ~best.converged)):
            factors = self._factors(model, best.theta[which], which)
            theta, errors = self._newton(exact, best.theta[which], factors, which)
            best.evaluations[which] = 1
            best.theta[which[errors < 1]] = theta[errors < 1]
            is_left = errors * np.maximum(self.surrogate.contraction, errors) > self.tolerance
            best.converged[which] = ~is_left
            if len(left := which[is_left]):
                found = self._polish(exact, best.theta[left], factors[is_left], left)
                best.take(left, found, found.converged)
        if len(which := np.flatnonzero(~best.converged)):
            found = self._descend(batch, noise, mode, which, rng)
            best.take(which, found, np.ones(len(which), bool))
        return best

    def _roughly(self, batch: Batch, noise: np.ndarray) -> tuple[Solution, Evaluate]:
        """Return the surrogate's minima for a batch, and its objectives."""
        assert self.surrogate is not None
        mode = self.families[0][0]
        model = self._tilted(self.surrogate.objective(batch), noise, mode.theta)
        options: dict = {
            "tolerance": self._least_gain / 10,
            "max_evaluations": 30,
            "is_smooth": True,
        }
        return minimise(model, np.tile(mode.theta, (len(noise), 1)), mode.factor, **options), model

    def _factors(self, model: Evaluate, theta: np.ndarray, which: np.ndarray) -> np.ndarray:
        """Return a root of each draw's inverse Hessian, from differences of its gradient."""
        factor, step = self.families[0][0].factor, 1e-4 * np.sqrt(self.variance)
        centre, *ahead = (model(theta + step * x, which)[1] for x in (0, *factor.T))
        hessians = (np.stack(ahead, axis=1) - centre[:, None]) @ factor / step
        sizes, axes = np.linalg.eigh(np.nan_to_num(hessians))
        return factor @ axes / np.sqrt(np.maximum(sizes, 0.01))[:, None]

    def _newton(
        self, exact: Evaluate, theta: np.ndarray, factors: np.ndarray, which: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return where a Newton step leads, and its largest entry in sds."""
        assert self.surrogate is not None
        value, gradient = exact(theta, which)
        with np.errstate(all="ignore"):
            steps = (factors @ (factors.mT @ gradient[..., None]))[..., 0]
            errors = np.abs(steps / self.surrogate.frame.sds).max(axis=1)
        is_finite = np.isfinite(value + errors)
        return theta - np.where(is_finite[:, None], steps, 0), np.where(is_finite, errors, np.inf)

    def _polish(
        self, exact: Evaluate, start: np.ndarray, factors: np.ndarray, which: np.ndarray
    ) -> Solution:
        """Descend from a start near each draw's minimum, along the columns of its own factor."""

        def moved(steps: np.ndarray, left: Any) -> np.ndarray:
            return start[left] + (factors[left] @ steps[..., None])[..., 0]

        def evaluate(steps: np.ndarray, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            value, gradient = exact(moved(steps, left), which[left])
            return value, (gradient[:, None] @ factors[left])[:, 0]

        size = start.shape[1]
        options: dict = {"max_evaluations": _max_evaluations(size) // 10, "is_smooth": True}
        found = minimise(evaluate, 0 * start, np.eye(size), tolerance=self._least_gain, **options)
        return replace(found, theta=moved(found.theta, slice(None)))

    def _exact(self, batch: Evaluate, noise: np.ndarray, mode: Mode) -> Evaluate:
        """Return a chunk's true objectives, evaluated a batch at a time."""

        def evaluate(theta: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            parts = np.array_split(np.arange(len(which)), -(-len(which) // self.batch_size))
            values, gradients = zip(*(batch(theta[k], which[k]) for k in parts), strict=True)
            return np.concatenate(values), np.concatenate(gradients)

        return self._tilted(evaluate, noise, mode.theta)

    def _tilted(self, objective: Evaluate, noise: np.ndarray, centre: np.ndarray) -> Evaluate:
        def evaluate(theta: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            value, gradient = objective(theta, which)
            rise, slope = self.tilt(theta, noise[which], centre)
            return value + rise, gradient + slope

        return evaluate

    @property
    def _least_gain(self) -> float:
        """The tolerance, in the objective's own units."""
        caution = _KINKED_CAUTION if self.problem.is_kinked else 1
        return self.tolerance**2 * self.variance * caution

    def _descend(
        self, batch: Evaluate, noise: np.ndarray, mode: Mode, which: np.ndarray, rng: Any
    ) -> Solution:
        """Solve some of a batch's draws from one mode, and retry those that do not converge."""
        is_kinked, tolerance = self.problem.is_kinked, self._least_gain
        budget, tilted = _max_evaluations(len(mode.theta)), self._exact(batch, noise, mode)

        def attempt(draws: np.ndarray, start: np.ndarray, jitter: float) -> Solution:
            def evaluate(theta: np.ndarray, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                return tilted(theta, draws[left])

            if jitter:
                steps = rng.normal(size=start.shape) @ mode.factor.T
                start = start + jitter * np.sqrt(self.variance) * steps
            options: dict = {"max_evaluations": budget, "is_smooth": not is_kinked}
            return minimise(evaluate, start, mode.factor, tolerance=tolerance, **options)

        # The optimum of a loss with kinks lies on them, where no gradient points downhill.
        solution = attempt(which, np.tile(mode.theta, (len(which), 1)), 0.1 * is_kinked)
        for is_afresh in (False, True):
            again = np.flatnonzero(~solution.converged)
            if not len(again):
                break
            start = np.tile(mode.theta, (len(again), 1)) if is_afresh else solution.theta[again]
            retried = attempt(which[again], start, 0.3 if is_afresh else 0.01)
            # At a kink in the prior, a second search that gains nothing confirms the first.
            confirmed = np.abs(retried.value - solution.value[again]) < 1e-3 * self.variance
            confirmed &= retried.evaluations < budget
            solution.take(
                again, retried, retried.converged | (retried.value < solution.value[again])
            )
            solution.converged[again] |= confirmed
        return solution


def _max_evaluations(size: int) -> int:
    """Allow for a loss with kinks, on which BFGS takes tens of evaluations for each parameter."""
    return 300 + 100 * size
