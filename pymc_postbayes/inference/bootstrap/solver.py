"""Solving a chunk of draws, from the minima of the mean objective."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.minimise import Evaluate, Solution, minimise
from pymc_postbayes.core.parameters import ThetaFunction
from pymc_postbayes.inference.bootstrap import checks
from pymc_postbayes.inference.bootstrap.backend import CompiledEngine
from pymc_postbayes.inference.bootstrap.leverage import steady_deciders
from pymc_postbayes.inference.bootstrap.modes import Mode, Search
from pymc_postbayes.inference.bootstrap.penalty import Moments, Tilt, calibrated_weights
from pymc_postbayes.inference.bootstrap.problem import Problem

_KINKED_CAUTION = 1e-4  # between kinks the predicted gain understates the error
_CHUNK_ENTRIES, _DEVICE_CHUNK_ENTRIES = 2**19, 2**23
_WORTH_COMPILING = 3e6  # entries in all draws


@dataclass(frozen=True)
class Settings:
    """The arguments of `sample_bootstrap` that shape the solver."""

    n_draws: int
    alpha: float
    bases: Mapping[str, Any]
    prior_weight: Any
    restarts: Any
    tolerance: float
    backend: str | None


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
    chunk_size: int

    @classmethod
    def prepare(cls, posterior: Posterior, settings: Settings) -> "Solver":
        checks.check_model(posterior)
        blocks = posterior.parameters.blocks
        problem = Problem.of(posterior, settings.alpha, settings.bases, is_guarded=True)
        check_memory(40 * problem.n_entries, "A chunk of bootstrap draws", "Lower alpha.")
        entries = problem.n_entries + posterior.parameters.size**2 // 4
        limit = _DEVICE_CHUNK_ENTRIES if settings.backend == "jax" else _CHUNK_ENTRIES
        chunk_size = int(np.clip(limit // entries, 4, 250))
        is_long = settings.n_draws * entries > _WORTH_COMPILING and settings.backend is None

        problem = problem.fused() if is_long else problem
        solver = cls._around(problem, problem.start, settings, chunk_size, blocks)
        if not problem.is_local and (settings.restarts or not posterior.initvals):
            free = problem
            if problem.guards:
                free = Problem.of(posterior, settings.alpha, settings.bases, is_guarded=False)
                free = free.fused() if is_long else free
            solver = solver._with_rivals(free, posterior, settings)
        best = solver.families[0][0]
        checks.check_identified(solver.problem, best, solver.curvature, solver.tilt, blocks)
        if settings.restarts:
            checks.warn_of_rival_bulk(posterior)
        if settings.backend is not None:
            engine = CompiledEngine(posterior.parameters, settings.backend)
            solver = replace(solver, problem=replace(solver.problem, engine=engine))
        # Deriving and compiling now keeps threads from racing to do so.
        size = min(chunk_size, settings.n_draws) if settings.backend else 4
        starts = solver.optimum + 1e-9 * np.arange(size)[:, None] * best.factor[:, 0]
        solver.problem.draw(size, np.random.default_rng(0))(starts, np.arange(size))
        return solver

    @classmethod
    def _around(
        cls, problem: Problem, start: np.ndarray, settings: Settings, chunk_size: int, blocks: Any
    ) -> "Solver":
        """Find the minimum nearest to `start`, and weigh the prior there."""
        is_calibrated = settings.prior_weight == "auto"
        weight = 1.0 if is_calibrated else settings.prior_weight
        problem = _weighed(problem, dict.fromkeys(problem.objective.log_priors, weight))
        mode = Mode.near(problem.mean, start)
        checks.check_finite(mode)
        moments = Moments.at(problem, mode.theta)
        if is_calibrated:
            own = _unpulled(problem, mode, moments)
            problem = _weighed(problem, calibrated_weights(problem, own, blocks))
            if own is not moments:
                mode = Mode.near(problem.mean, mode.theta)
                moments = Moments.at(problem, mode.theta)
            moments = moments.reweighed(problem, mode.theta)
            mode = replace(mode, value=problem.mean.value(mode.theta[None])[0])
        problem = steady_deciders(problem, mode.theta, mode.factor)
        tilt = Tilt.of(problem, moments, mode.theta, is_calibrated)
        variance = _mean_variance(moments, tilt, mode)
        return cls(
            problem, [[mode]], tilt, moments.curvature, variance, settings.tolerance, chunk_size
        )

    def _with_rivals(self, free: Problem, posterior: Posterior, settings: Settings) -> "Solver":
        """Search the `free` problem, which has no guards, for other modes."""
        [[first]], parameters = self.families, posterior.parameters
        weights = dict(zip(free.objective.log_priors, self.prior_weights, strict=False))
        free = _weighed(free, weights)
        has_pilot = any(each.judge is not None for each in posterior.resolved)
        search = Search(
            free, parameters, posterior.log_priors, self.variance, self.chunk_size, has_pilot
        )
        breadth = 1 if settings.restarts in ("auto", 0) else max(settings.restarts, 4)
        first = replace(first, value=free.mean.value(first.theta[None])[0])
        families = search.run(first, breadth, np.random.default_rng(0))
        if settings.restarts == "auto" and any(len(family) > 1 for family in families):
            _warn_of_twins(next(family for family in families if len(family) > 1), parameters)
            families = [family[:1] for family in families]
        families = families if settings.restarts else [families[0][:1]]
        if families == [[first]]:
            return self
        best = self._around(
            free, families[0][0].theta, settings, self.chunk_size, parameters.blocks
        )
        # The prior's weight has changed, and with it the modes.
        families = [[Mode.near(best.problem.mean, m.theta) for m in family] for family in families]
        return replace(best, families=families)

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
        numbers = count()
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
        stats = {"converged": best.converged, "n_evaluations": best.evaluations, "mode": labels}
        return {"theta": best.theta, **stats}

    def _descend(
        self, batch: Evaluate, noise: np.ndarray, mode: Mode, which: np.ndarray, rng: Any
    ) -> Solution:
        """Solve some of a batch's draws from one mode, and retry those that do not converge."""
        is_kinked = self.problem.is_kinked
        tolerance = self.tolerance**2 * self.variance * (_KINKED_CAUTION if is_kinked else 1)
        budget = _max_evaluations(len(mode.theta))

        def attempt(draws: np.ndarray, start: np.ndarray, jitter: float) -> Solution:
            def evaluate(theta: np.ndarray, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                value, gradient = batch(theta, draws[left])
                rise, slope = self.tilt(theta, noise[draws[left]], mode.theta)
                return value + rise, gradient + slope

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


def _weighed(problem: Problem, weights: Mapping[ThetaFunction, float]) -> Problem:
    """Keep the priors that have a weight. Guards stay as they are."""
    weights = {f: w for f, w in weights.items() if w} | dict.fromkeys(problem.guards, 1.0)
    objective = replace(problem.objective, log_priors=list(weights), prior_weight=weights)
    return replace(problem, objective=objective)


def _unpulled(problem: Problem, mode: Mode, moments: Moments) -> Moments:
    """Return the moments where the priors hardly pull, since a pull distorts the residuals."""
    priors = [f for f in problem.objective.log_priors if f not in problem.guards]
    for weight in (1e-2, 1e-4, 1e-7):
        pull = replace(problem.objective, losses=()).value_and_gradient(mode.theta[None])[1][0]
        spread = np.trace(mode.factor.T @ moments.variance @ mode.factor) / len(mode.theta)
        if not np.sum((pull @ mode.factor) ** 2) > 0.01 * min(spread, 1 / (spread + 1e-300)):
            break
        problem = _weighed(problem, dict.fromkeys(priors, weight))
        mode = Mode.near(problem.mean, mode.theta, 8)
        moments = Moments.at(problem, mode.theta)
    return moments


def _mean_variance(moments: Moments, tilt: Tilt, mode: Mode) -> float:
    if not np.linalg.eigvalsh(np.nan_to_num(mode.factor.T @ moments.whole @ mode.factor))[0] > 0:
        return 1.0  # a saddle, as at a mixture's symmetric start, says nothing of the draws
    variance = np.trace(mode.factor.T @ moments.variance @ mode.factor)
    variance = (variance + np.sum((mode.factor.T @ tilt.root) ** 2)) / len(mode.theta)
    return float(variance) if variance > 1e-300 else 1.0


def _warn_of_twins(twins: Sequence[Mode], parameters: Any) -> None:
    moved = np.abs(twins[1].theta - twins[0].theta) > np.linalg.norm(twins[0].factor, axis=1)
    names = ", ".join(f"'{b.name}'" for b in parameters.blocks if moved[b.index].any())
    warnings.warn(
        f"The loss has several modes in {names} that fit the data equally well, as with label "
        "switching or a free sign, and the draws stay at one. Pass restarts=10 to visit them all, "
        "or restarts=0 to keep one without this warning.",
        stacklevel=5,
    )
