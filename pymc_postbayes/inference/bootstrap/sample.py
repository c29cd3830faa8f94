"""The posterior bootstrap's public function."""

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import get_random_generator

from pymc_postbayes.core.inputs import check_alignment, count, positive, zero_or_positive
from pymc_postbayes.inference.bootstrap.backend import BACKENDS
from pymc_postbayes.inference.bootstrap.prepare import Settings, prepare
from pymc_postbayes.inference.bootstrap.schedule import check_executor, solve_all
from pymc_postbayes.inference.result import Result
from pymc_postbayes.losses.log_loss import LogLoss
from pymc_postbayes.model.dims import plain_model
from pymc_postbayes.model.measured import with_errors
from pymc_postbayes.model.observations import (
    assign,
    build_posterior,
    by_name,
    find_observations,
    with_counts,
    with_groups,
)


def sample_bootstrap(
    draws: int = 1000,
    *,
    loss: Any = None,
    alpha: float = 0,
    base: Any = None,
    prior_weight: float | str = "auto",
    restarts: int | str = "auto",
    groups: Any = None,
    measurement_error: Any = None,
    frequency_weights: Any = None,
    tolerance: float = 0.005,
    executor: Any = None,
    backend: str | None = None,
    chains: int | None = 4,
    cores: int | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    var_names: Sequence[str] | None = None,
    initvals: Mapping[Any, Any] | None = None,
    model: pm.Model | None = None,
) -> xr.DataTree:
    """Draw from the posterior bootstrap, whose spread does not assume that the model is right.

    For each draw, P is drawn from the Dirichlet process DP(α + n, (α F + Σ δ_i) / (α + n)), and

        θ = argmin_θ  (α + n) ω E_P loss(θ) − `prior_weight` × log prior(θ).

    With α = 0, P puts Dirichlet(1, …, 1) weights on the n rows. ω is the term's learning rate,
    which here only weighs the loss against the prior. Ctrl-C returns the draws finished so far.

    Parameters
    ----------
    draws : int, default 1000
        The number of draws in each chain. All draws are independent.
    loss : loss or dict, optional
        One loss for all observed variables, or a mapping from their names to losses. By default,
        those that the model declares, or else `LogLoss`: the weighted likelihood bootstrap.
    alpha : float, default 0
        α: how many rows, or groups, the centring measure is worth.
    base : distribution, callable, DataTree or dict, optional
        The centring measure F of the responses; covariates are resampled from the data. It is a
        distribution made with ``.dist()``, a function ``base(rng, size)`` of a NumPy generator and
        a shape, or a fitted posterior, one of whose draws gives the model that is F for each draw.
    prior_weight : float or "auto", default "auto"
        "auto" calibrates the weight of each variable's prior, and perturbs the prior in each draw
        so that it adds its spread. A number gives the formula as it stands, and 0 drops the prior.
    restarts : int or "auto", default "auto"
        "auto" searches for other modes of comparable loss, and gives each draw the lowest. Among
        modes that fit every row alike, as in label switching, it keeps one and warns. A positive
        number searches that many times as widely, and visits those too. 0 is a fixed start.
    groups : array_like, str or dict, optional
        A label for each row, or the name of a ``pm.Data`` that holds them. Rows with one label
        share a weight, as a cluster or a block of a time series must.
    measurement_error : dict, optional
        A `Berkson` or `Classical` error for each ``pm.Data`` that is named. The loss is then `MMD`
        or `TLS` for Normal data, or `LogLoss`.
    frequency_weights : array_like or dict, optional
        How many times each row counts.
    tolerance : float, default 0.005
        How far a draw may be left from its minimum, in sds of the draws.
    executor : distributed.Client or concurrent.futures.Executor, optional
        Where the draws are solved, in place of threads in this process.
    backend : {"jax", "numba", "c"}, optional
        Have PyTensor compile the objective; "jax" uses a GPU if JAX has one. On a CPU the default
        is the fastest.
    chains, cores, random_seed, progressbar, var_names, initvals, model
        As in ``pm.sample``. The draws depend on neither `cores` nor `executor`, and the model is
        not changed.

    Returns
    -------
    xarray.DataTree
        As from `sample`. `sample_stats` has each draw's `converged`, `n_evaluations` and `mode`.

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Flat("mu")
    ...     y = pm.Normal("y", mu, 1, observed=[1.0, 2.0, 6.0])
    ...     fit = pb.sample_bootstrap(random_seed=1, progressbar=False)
    ...     centred = pb.sample_bootstrap(
    ...         alpha=3, base=pm.Normal.dist(7, 1), random_seed=1, progressbar=False
    ...     )
    >>> [round(float(each.posterior["mu"].mean()), 1) for each in (fit, centred)]
    [3.0, 5.0]
    """
    began = time.perf_counter()
    draws, chains = count(draws, "draws"), count(4 if chains is None else chains, "chains")
    cores = min(os.cpu_count() or 1, 4) if cores is None else count(cores, "cores")
    _check_choices(restarts, backend, executor)
    check_alignment(groups=groups, frequency_weights=frequency_weights)
    model, rng = plain_model(model), get_random_generator(random_seed)
    observations = assign(find_observations(model), loss, None)
    observations = with_counts(observations, frequency_weights, model)
    observations = [replace(each, loss=each.loss or LogLoss()) for each in observations]
    settings = Settings(
        chains * draws,
        zero_or_positive(alpha, "alpha"),
        {each.name: base for each in observations}
        if isinstance(base, xr.DataTree)
        else by_name(base, [each.name for each in observations], "base"),
        zero_or_positive(prior_weight, "prior_weight", "auto"),
        restarts,
        positive(tolerance, "tolerance"),
        backend,
    )
    observations = with_groups(observations, groups, model)
    observations = with_errors(observations, measurement_error, model, initvals)
    posterior = build_posterior(model, observations, initvals)
    result = Result(posterior, var_names, chains * draws)

    solver = prepare(posterior, settings)
    stats = solve_all(solver, chains * draws, rng, cores, executor, progressbar)
    chains = min(chains, len(stats["theta"]))
    stats = {name: x[: len(x) // chains * chains] for name, x in stats.items()}
    theta = stats.pop("theta")
    if failed := np.count_nonzero(~stats["converged"]):
        warnings.warn(
            f"{failed} of {len(theta)} bootstrap draws did not converge, even when retried. "
            "They are kept, and marked in sample_stats['converged'].",
            stacklevel=2,
        )
    tree = result.from_draws(theta, chains, {**stats, "diverging": np.zeros(len(theta), bool)})
    attrs = {
        "sampling_time": time.perf_counter() - began,
        "alpha": settings.alpha,
        "prior_weight": solver.prior_weights or 0.0,
    }
    return result.complete(tree, "bootstrap", solver.optimum, rng, **attrs)


def _check_choices(restarts: Any, backend: Any, executor: Any) -> None:
    if restarts != "auto" and not (isinstance(restarts, Integral) and int(restarts) >= 0):
        raise ValueError(f'restarts must be "auto" or a whole number from 0, not {restarts!r}.')
    if backend not in (None, *BACKENDS):
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}.")
    check_executor(executor)
