"""Sampling a generalised posterior, exactly where that is possible."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import get_random_generator

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.core.inputs import count
from pymc_postbayes.core.parameters import Parameters
from pymc_postbayes.inference.analytic import NotAnalytic, draw_exactly
from pymc_postbayes.inference.metropolis.chains import run_chains
from pymc_postbayes.inference.result import Result
from pymc_postbayes.inference.sequential import recall
from pymc_postbayes.losses.log_loss import LogLoss
from pymc_postbayes.model.dims import plain_model
from pymc_postbayes.model.observations import build_posterior, with_losses
from pymc_postbayes.model.rewrite import as_model


def sample(
    draws: int = 1000,
    *,
    loss: Any = None,
    learning_rate: Any = None,
    method: Literal["auto", "analytic", "mcmc"] = "auto",
    frequency_weights: Any = None,
    previous: xr.DataTree | None = None,
    chains: int | None = 4,
    random_seed: Any = None,
    var_names: Sequence[str] | None = None,
    initvals: Any = None,
    model: pm.Model | None = None,
    **kwargs: Any,
) -> xr.DataTree:
    """Draw from the posterior prior × exp(−learning_rate × Σ_i loss_i).

    The draws are exact and independent when the posterior is Gaussian given at most two scalars,
    as in linear regression and the random-intercept model. Most other robust posteriors get
    Metropolis chains with proposals fitted to them, which compile nothing. Where those would mix
    slowly, the draws come from ``pm.sample``.

    Parameters
    ----------
    draws : int, default 1000
        The number of draws in each chain.
    loss : loss or dict, optional
        One loss for all observed variables, or a mapping from their names to losses. By default,
        those that the model declares with `Potential`. There must be at least one.
    learning_rate : float, "auto" or dict, optional
        By default the declared rate, or else 1 for `LogLoss` and "auto" for the others. A number
        gives exactly the formula. "auto" calibrates the spread of every parameter, and keeps the
        posterior off the plateau of a bounded loss.
    method : {"auto", "analytic", "mcmc"}, default "auto"
        "analytic" raises an error if there is no exact sampler, and "mcmc" calls ``pm.sample``.
    frequency_weights : array_like or dict, optional
        How many times each row counts.
    previous : xarray.DataTree, optional
        An exact fit of the same model to earlier data. The result is then the posterior given those
        data too, in a time that does not depend on their number. Their loss must be quadratic.
    chains, random_seed, var_names, initvals, model
        As in ``pm.sample``. The model is not changed.
    **kwargs
        For ``pm.sample``, such as `tune`, `cores`, `progressbar`, `backend` and `target_accept`.
        Exact draws have no use for them. One that only NUTS reads, such as the last two, rules out
        the Metropolis chains.

    Returns
    -------
    xarray.DataTree
        As from ``pm.sample``, with the groups `robust_weight` and `calibration` besides.

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 100)
    ...     sigma = pm.HalfNormal("sigma", 50)
    ...     time = pm.Normal("time", mu, sigma, observed=pb.datasets.newcomb()["time"])
    ...     fit = pb.sample(loss=pb.WSM(), random_seed=1)
    >>> fit.posterior.attrs["inference_method"]
    'analytic'
    >>> np.flatnonzero(fit.robust_weight["time"] < 0.1)
    array([ 1, 53])
    """
    began = time.perf_counter()
    if method not in ("auto", "analytic", "mcmc"):
        raise ValueError(f'method must be "auto", "analytic" or "mcmc", not {method!r}.')
    if unknown := sorted(set(kwargs) - _MCMC_OPTIONS):
        raise TypeError(
            f"pb.sample does not take {unknown}. Of pm.sample's further options it passes on "
            f"{sorted(_MCMC_OPTIONS)}."
        )
    draws, chains = count(draws, "draws"), count(4 if chains is None else chains, "chains")
    model, rng = plain_model(model), get_random_generator(random_seed)
    observations = with_losses(model, loss, learning_rate, frequency_weights)
    first_initvals = initvals if initvals is None or isinstance(initvals, Mapping) else initvals[0]
    posterior = build_posterior(model, observations, first_initvals, recall(previous))
    result = Result(posterior, var_names, chains * draws)
    # NUTS would start at the pilot too, so chains around it overlook nothing that NUTS would find.
    takes_chains = (
        method == "auto"
        and _is_robust(posterior)
        and initvals is first_initvals
        and _NUTS_OPTIONS.isdisjoint(kwargs)
    )

    def finish(theta: np.ndarray, label: str, stats: dict, **attrs: Any) -> xr.DataTree:
        tree = result.from_draws(theta, chains, stats | {"diverging": np.zeros(len(theta), bool)})
        attrs["sampling_time"] = time.perf_counter() - began
        return result.complete(tree, label, np.median(theta, axis=0), rng, **attrs)

    if method == "analytic":
        try:
            return finish(draw_exactly(posterior, chains * draws, rng), "analytic", {})
        except NotAnalytic as reason:
            raise ValueError(
                f'The posterior has no exact sampler: {reason}. Use method="auto".'
            ) from None
    if method == "auto":
        with suppress(NotAnalytic):
            theta = draw_exactly(posterior, chains * draws, rng, only_if_quick=takes_chains)
            return finish(theta, "analytic", {})
    if takes_chains and (found := run_chains(posterior, chains, draws, rng)):
        return finish(found.theta, "mcmc", found.stats, thinning=found.thinning)

    tree = _run_mcmc(
        posterior, result, initvals, draws=draws, chains=chains, random_seed=rng, **kwargs
    )
    return result.complete(tree, "mcmc", _centre(posterior, tree), rng)


_NUTS_OPTIONS = {
    *("backend", "compile_kwargs", "nuts_sampler", "nuts", "target_accept", "init", "n_init"),
    *("discard_tuned_samples", "jitter_max_retries", "callback"),
}
_MCMC_OPTIONS = _NUTS_OPTIONS | {
    *("tune", "cores", "blas_cores", "progressbar", "progressbar_theme", "quiet", "mp_ctx"),
    "compute_convergence_checks",
}


def _is_robust(posterior: Posterior) -> bool:
    """Say whether there is a robust loss, and so a pilot fit from which to start."""
    has_loss = any(each.loss != LogLoss() for each in posterior.observations)
    return has_loss and posterior.parameters.is_continuous


def _run_mcmc(posterior: Posterior, result: Result, initvals: Any, **options: Any) -> xr.DataTree:
    parameters = posterior.parameters
    if initvals is None and _is_robust(posterior):
        # From the prior's centre, a chain could start on the plateau of a bounded loss.
        initvals = {
            block.name: parameters.at(block.rv, posterior.start) for block in parameters.blocks
        }
    elif isinstance(initvals, Mapping):
        initvals = {getattr(key, "name", key): value for key, value in initvals.items()}
    names = list(dict.fromkeys([*result.computed, *(block.name for block in parameters.blocks)]))
    model = as_model(posterior, guard_data=False)
    return pm.sample(model=model, initvals=initvals, var_names=names, **options)


def _centre(posterior: Posterior, tree: xr.DataTree) -> np.ndarray:
    """Return the θ of one typical draw."""
    draws = tree["posterior"].to_dataset().stack(sample=("chain", "draw"))
    values = {
        block.name: np.moveaxis(draws[block.name].values, -1, 0)
        for block in posterior.parameters.blocks
    }
    flat = np.hstack([x.reshape(len(x), -1) for x in values.values()]).astype(float)
    distance = np.abs((flat - np.median(flat, axis=0)) / (flat.std(axis=0) + 1e-300)).sum(axis=1)
    point = {name: x[np.argmin(distance)] for name, x in values.items()}
    return Parameters(posterior.model, posterior.rvs, point).initial
