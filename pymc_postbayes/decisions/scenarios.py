"""The predictive distribution as a set of equally likely scenarios."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_postbayes.core.inputs import as_floats, first
from pymc_postbayes.diagnostics.draws import (
    SAMPLE_DIMS,
    check_fit,
    choose,
    group,
    inferred_parameters,
    read_theta,
    thinned,
    training_model,
)
from pymc_postbayes.diagnostics.replicates import replicate
from pymc_postbayes.graphs.program import evaluate
from pymc_postbayes.model.observations import find_observations

_POOL, _POOL_ENTRIES = 100_000, 2**22  # values to simulate, of which the scenarios are a summary


@dataclass(frozen=True)
class Scenarios:
    """`values` along a first axis. Those of a fit say how much data and how many parameters."""

    values: np.ndarray
    n_rows: float | None = None
    n_parameters: int | None = None


def read_scenarios(
    source: Any, model: pm.Model | None, var_name: str | None, size: int, rng: np.random.Generator
) -> Scenarios:
    if not isinstance(source, xr.DataTree):
        if isinstance(source, xr.DataArray) and set(SAMPLE_DIMS) <= set(source.dims):
            return Scenarios(_condense(checked(_stacked(source), "The scenarios"), size))
        return Scenarios(checked(source, "The scenarios"))

    check_fit(source)
    model = training_model(source, model)
    observations = {each.name: each for each in find_observations(model)}
    observation = observations[choose(list(observations), var_name)]
    name, parameters = observation.name, inferred_parameters(model)
    data = np.asarray(evaluate(observation.data), float)
    counts = group(source, "calibration").get(f"frequency_weights_{name}")
    if counts is None:
        n_rows = float(np.sum(~np.isnan(data.reshape(len(np.atleast_1d(data)), -1)).all(axis=1)))
    else:
        n_rows = float(np.nansum(counts) * len(counts) / counts.size)
    if name in (predictions := group(source, "predictions")):
        pool = _stacked(predictions[name])
        pool = pool[:, 0] if pool.shape[1:2] == (1,) else pool
    else:
        theta = read_theta(source, parameters)
        for argument in observation.arguments:
            x = parameters.at(argument, theta[0])
            if x.ndim >= data.ndim > 0 and len(x) == len(data) and np.any(x != x[:1]):
                raise ValueError(
                    f"The rows of '{name}' differ in distribution, so the one to decide for is not "
                    "known. Set its covariates with pm.set_data, and add its draws to the fit with "
                    "pm.sample_posterior_predictive(fit, predictions=True, "
                    "extend_inferencedata=True)."
                )
        theta = thinned(theta, max(_POOL_ENTRIES // data.size, size))
        each = min(-(-_POOL // len(theta)), len(np.atleast_1d(data)))
        simulated = replicate(observation, parameters, theta, rng)
        pool = np.concatenate(simulated[:, :each]) if data.ndim else simulated
    return Scenarios(_condense(checked(pool, "The predictions"), size), n_rows, parameters.size)


def checked(values: Any, what: str) -> np.ndarray:
    """Return finite numbers with a first axis over scenarios. A column is taken as a vector."""
    values = as_floats(values, what)
    if values.ndim == 0 or values.size == 0:
        raise ValueError(f"{what} must be an array with one scenario to a row, and at least one.")
    if not np.isfinite(values).all():
        raise ValueError(
            f"{what} have a missing or infinite value at position {first(~np.isfinite(values))}."
        )
    return values[:, 0] if values.shape[1:] == (1,) else values


def like_columns(support: Any, scenarios: Any) -> Any:
    """Put a table of support points in the column order of a table of scenarios."""
    if not (hasattr(support, "columns") and hasattr(scenarios, "columns")):
        return support
    found, wanted = list(support.columns), list(scenarios.columns)
    if set(found) != set(wanted):
        raise ValueError(f"The support has the columns {found}, but the scenarios have {wanted}.")
    return support[wanted]


def _stacked(draws: xr.DataArray) -> np.ndarray:
    return np.concatenate(draws.transpose(*SAMPLE_DIMS, ...).values)


def _condense(pool: np.ndarray, size: int) -> np.ndarray:
    """Choose scenarios that stand for many more, with far less error than as many random ones."""
    if len(pool) <= size:
        return pool
    if pool.ndim == 1:
        return np.quantile(pool, np.arange(0.5, size) / size, method="inverted_cdf")
    # Herding: each choice is the one in its stratum that best repairs the running mean.
    flat = pool.reshape(len(pool), -1)
    flat = (flat - flat.mean(axis=0)) / np.where(flat.std(axis=0) > 0, flat.std(axis=0), 1)
    radius = np.linalg.norm(flat, axis=1)
    error, chosen = np.zeros(flat.shape[1]), []
    for stratum in np.array_split(np.argsort(-radius), size):
        near = stratum[max(len(stratum) // 2 - 2, 0) :][:4]
        chosen.append(near[np.argmin(np.linalg.norm(error + flat[near], axis=1))])
        error += flat[chosen[-1]]
    return pool[np.sort(chosen)]
