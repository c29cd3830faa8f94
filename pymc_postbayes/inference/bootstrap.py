"""The posterior bootstrap: each draw minimises the loss under random row weights."""

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.progress_bar import create_simple_progress, default_progress_theme
from pymc.util import get_random_generator
from threadpoolctl import threadpool_limits

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.core.inputs import count, positive
from pymc_postbayes.core.minimise import Solution, inverse_root
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.inference.result import Result
from pymc_postbayes.losses.log_loss import LogLoss
from pymc_postbayes.model.dims import plain_model
from pymc_postbayes.model.observations import assign, build_posterior, find_observations

_TOLERANCE = 1e-6  # the square of the error left in a draw, in sds of the draws
_KINKED_TOLERANCE = 1e-9  # between kinks the predicted gain understates the error
_CHUNK_ENTRIES = 2**17
_RETRIES = 2


def sample_bootstrap(
    draws: int = 1000,
    *,
    loss: Any = None,
    prior_weight: float | str = "auto",
    frequency_weights: Any = None,
    chains: int | None = 4,
    cores: int | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    var_names: Sequence[str] | None = None,
    initvals: Mapping[Any, Any] | None = None,
    model: pm.Model | None = None,
) -> xr.DataTree:
    """Draw from the posterior bootstrap, whose spread does not assume that the model is right.

    With w ~ n × Dirichlet(1, …, 1), each draw is

        argmin_θ  ω Σ_i w_i loss_i(θ) − `prior_weight` × log prior(θ),

    where ω is the term's learning rate, which here only weighs the loss against the prior.

    Parameters
    ----------
    draws : int, default 1000
        The number of draws in each chain. All draws are independent.
    loss : loss or dict, optional
        One loss for all observed variables, or a mapping from their names to losses. By default,
        those that the model declares, or else `LogLoss`: the weighted likelihood bootstrap.
    prior_weight : float or "auto", default "auto"
        "auto" gives the prior the weight that it has in `sample`, and 0 drops it.
    frequency_weights : array_like or dict, optional
        How many times each row counts.
    chains, cores, random_seed, progressbar, var_names, initvals, model
        As in ``pm.sample``. The draws do not depend on `cores`, and the model is not changed.

    Returns
    -------
    xarray.DataTree
        As from `sample`. `sample_stats` has, for each draw, `converged` and `n_evaluations`.

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Flat("mu")
    ...     y = pm.Normal("y", mu, 1, observed=[1.0, 2.0, 6.0])
    ...     fit = pb.sample_bootstrap(random_seed=1, progressbar=False)
    >>> round(float(fit.posterior["mu"].mean()), 1)
    3.0
    """
    began = time.perf_counter()
    draws, chains = count(draws, "draws"), count(4 if chains is None else chains, "chains")
    cores = min(os.cpu_count() or 1, 4) if cores is None else count(cores, "cores")
    if prior_weight != 0:
        prior_weight = positive(prior_weight, "prior_weight, unless it is 0,", "auto")
    model, rng = plain_model(model), get_random_generator(random_seed)
    observations = assign(find_observations(model), loss, None, frequency_weights)
    observations = [replace(each, loss=each.loss or LogLoss()) for each in observations]
    posterior = build_posterior(model, observations, initvals)
    result = Result(posterior, var_names)

    solver = _Solver.for_posterior(
        posterior, 1.0 if prior_weight == "auto" else float(prior_weight)
    )
    solution = _solve_all(solver, chains * draws, rng, cores, progressbar)
    if failed := np.count_nonzero(~solution.converged):
        warnings.warn(
            f"{failed} of {chains * draws} bootstrap draws did not converge, even when retried. "
            "They are kept, and marked in sample_stats['converged'].",
            stacklevel=2,
        )
    stats = {
        "converged": solution.converged,
        "n_evaluations": solution.evaluations,
        "diverging": np.zeros(len(solution.theta), bool),
    }
    tree = result.from_draws(solution.theta, chains, stats)
    elapsed = time.perf_counter() - began
    return result.complete(tree, "bootstrap", solver.optimum, rng, sampling_time=elapsed)


@dataclass(frozen=True)
class _Solver:
    """Solves draws from the full-data `optimum`, with steps scaled by the curvature there."""

    objective: Objective
    terms: Sequence[DataTerm]
    optimum: np.ndarray
    factor: np.ndarray
    variance: float = 1.0
    """Of the draws along each column of `factor`."""

    @classmethod
    def for_posterior(cls, posterior: Posterior, prior_weight: float) -> "_Solver":
        _check_model(posterior)
        objective = posterior.bootstrap_objective(prior_weight)
        found = objective.descend(posterior.start)
        optimum = found.theta[0]
        if not np.isfinite(found.value[0] + optimum.sum()):
            raise ValueError(
                "The loss is not finite at the bootstrap's start. Check the model with "
                "model.debug(), and give initvals at which its log-density is finite."
            )
        solver = cls(objective, posterior.terms, optimum, inverse_root(objective.hessian(optimum)))
        # This also derives the batched gradient, before any threads would race to do so.
        rng, size, gradients = np.random.default_rng(0), min(solver.chunk_size, 16), []
        for _ in range(16 // size):
            resampled = objective.weighted(solver.draw_weights(size, rng))
            gradients.append(resampled.value_and_gradient(np.tile(optimum, (size, 1)))[1])
        variance = float(np.mean((np.vstack(gradients) @ solver.factor) ** 2))
        solver = replace(solver, variance=variance if variance > 1e-300 else 1.0)
        _check_identified(posterior, solver)
        return solver

    @property
    def is_kinked(self) -> bool:
        return any(term.kinked for term in self.terms)

    @property
    def chunk_size(self) -> int:
        entries = sum(term.values.size * rows.n_nodes for term, rows in self.objective.losses)
        return int(np.clip(_CHUNK_ENTRIES // (entries + len(self.optimum) ** 2 // 4), 4, 500))

    def draw_weights(self, size: int, rng: np.random.Generator) -> dict[DataTerm, np.ndarray]:
        weights = {}
        for term in self.terms:
            shape = (size, term.n_rows)
            plain = np.all(term.counts == 1)
            gammas = (
                rng.standard_exponential(shape) if plain else rng.standard_gamma(term.counts, shape)
            )
            gammas *= term.counts.sum() / gammas.sum(axis=1, keepdims=True)
            weights[term] = gammas
        return weights

    def solve(self, size: int, rng: np.random.Generator) -> Solution:
        weights = self.draw_weights(size, rng)
        # The optimum of a loss with kinks lies on them, where no gradient points downhill.
        jitter = 0.1 * self.is_kinked
        solution = self._attempt(weights, np.tile(self.optimum, (size, 1)), jitter, rng)
        for _ in range(_RETRIES):
            again = np.flatnonzero(~solution.converged)
            if not len(again):
                break
            subset = {term: w[again] for term, w in weights.items()}
            retried = self._attempt(subset, solution.theta[again], 0.01, rng)
            better = retried.converged | (retried.value < solution.value[again])
            # At a kink in the prior, a second search that gains nothing confirms the first.
            confirmed = np.abs(retried.value - solution.value[again]) < 1e-3 * self.variance
            confirmed &= retried.evaluations < _max_evaluations(len(self.optimum))
            solution.theta[again[better]] = retried.theta[better]
            solution.value[again[better]] = retried.value[better]
            solution.converged[again] = retried.converged | confirmed
            solution.evaluations[again] += retried.evaluations
        return solution

    def _attempt(
        self,
        weights: Mapping[DataTerm, np.ndarray],
        start: np.ndarray,
        jitter: float,
        rng: np.random.Generator,
    ) -> Solution:
        if jitter:
            start = (
                start
                + jitter * np.sqrt(self.variance) * rng.normal(size=start.shape) @ self.factor.T
            )
        return self.objective.weighted(weights).minimise(
            start,
            self.factor,
            tolerance=(_KINKED_TOLERANCE if self.is_kinked else _TOLERANCE) * self.variance,
            max_evaluations=_max_evaluations(start.shape[1]),
        )


def _max_evaluations(size: int) -> int:
    """Allow for a loss with kinks, on which BFGS takes tens of evaluations for each parameter."""
    return 300 + 100 * size


def _check_model(posterior: Posterior) -> None:
    posterior.parameters.require_continuous("the bootstrap")
    if scales := posterior.hierarchy.scales:
        raise ValueError(
            f"'{scales[0].name}' is the scale of latent effects, and would collapse in a "
            "bootstrap, which minimises over the effects. Use pb.sample."
        )


def _check_identified(posterior: Posterior, solver: _Solver) -> None:
    """Refuse a variable whose draws would have no spread, or no finite value."""
    objective, optimum, factor = solver.objective, solver.optimum, solver.factor

    def names(directions: np.ndarray) -> str:
        share = (directions**2).sum(axis=1) / (factor**2).sum(axis=1)
        blocks = posterior.parameters.blocks
        return ", ".join(f"'{b.name}'" for b in blocks if share[b.index].max() > 0.1 * share.max())

    curvature = replace(objective, log_priors=()).hessian(optimum)
    shares, axes = np.linalg.eigh(factor.T @ np.nan_to_num(curvature) @ factor)
    if (silent := factor @ axes[:, np.abs(shares) < 1e-9]).size:
        raise ValueError(
            f"The data leave {names(silent)} undetermined in some direction, or at the edge of "
            "its range, where a bootstrap would give no spread. Remove what is redundant, such as "
            "a collinear column, or use pb.sample."
        )
    # Towards a minimum at infinity, a long step downhill never starts to climb.
    value, gradient = objective.value_and_gradient(optimum[None])
    slope = gradient[0] @ factor
    if slope.any() and not solver.is_kinked:
        step = -factor @ slope / np.linalg.norm(slope)
        if objective.value((optimum + step)[None]) < value + 1e-6:
            raise ValueError(
                f"The loss has no minimum at a finite value of {names(step[:, None])}, as happens "
                "when a covariate separates binary data. Give it a proper prior, or use pb.sample."
            )


def _solve_all(
    solver: _Solver, size: int, rng: np.random.Generator, cores: int, progressbar: bool
) -> Solution:
    sizes = np.diff([*range(0, size, solver.chunk_size), size])
    progress = create_simple_progress(bool(progressbar), default_progress_theme)
    chunks = []
    with progress, threadpool_limits(1), ThreadPoolExecutor(cores) as pool:
        task = progress.add_task("Bootstrapping", completed=0, total=size)
        try:
            for chunk in pool.map(solver.solve, sizes, rng.spawn(len(sizes))):
                chunks.append(chunk)
                progress.update(task, completed=sum(sizes[: len(chunks)]))
        finally:
            pool.shutdown(cancel_futures=True)
        progress.update(task, refresh=True, completed=size)
    return Solution(
        *(
            np.concatenate(parts)
            for parts in zip(*(vars(chunk).values() for chunk in chunks), strict=True)
        )
    )
