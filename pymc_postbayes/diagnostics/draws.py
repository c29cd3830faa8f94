"""A result's draws as values of θ, in the model as it stood when they were drawn."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_postbayes.core.parameters import Parameters, ThetaFunction
from pymc_postbayes.core.recipe import Observation
from pymc_postbayes.graphs.calculus import ArrayFunction
from pymc_postbayes.graphs.program import evaluate
from pymc_postbayes.graphs.walk import rebuild
from pymc_postbayes.model.dims import plain_model
from pymc_postbayes.model.observations import find_observations, imputed_leaves

SAMPLE_DIMS = ("chain", "draw")


def check_fit(fit: Any, what: str = "The fit") -> None:
    if not isinstance(fit, xr.DataTree) or "posterior" not in fit.children:
        raise TypeError(f"{what} is not a sampler's result: it has no posterior group.")


def check_fits(fits: Any) -> None:
    if not isinstance(fits, Mapping) or isinstance(fits, xr.DataTree) or not fits:
        raise TypeError('fits must be a dict of results by name, as in {"Bayes": a, "WSM": b}.')
    for name, fit in fits.items():
        check_fit(fit, f"The fit '{name}'")


def for_each_fit(value: Any, fits: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Spread an argument that is one value for all fits, or a mapping from their names."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(fits, value)
    if unknown := [name for name in value if name not in fits]:
        raise ValueError(f"{what} names {unknown}, but the fits are {list(fits)}.")
    return {name: value.get(name) for name in fits}


def group(fit: xr.DataTree, name: str) -> xr.Dataset:
    """Return one of a result's groups, which is empty if the result lacks it."""
    return fit.children[name].to_dataset() if name in fit.children else xr.Dataset()


def stored_data(fit: xr.DataTree, name: str) -> np.ndarray | None:
    """Return a variable's observed values. If it has gaps, PyMC stores only the others."""
    observed = group(fit, "observed_data")
    return next((observed[k].values for k in (name, f"{name}_observed") if k in observed), None)


def training_model(fit: xr.DataTree, model: pm.Model | None) -> pm.Model:
    """Return the model with the fit's data: a copy, if ``pm.set_data`` has changed them since."""
    check_fit(fit)
    if model is None and pm.Model.get_context(error_if_none=False) is None:
        raise TypeError("Pass the model that was fitted as model=, or call this in its with block.")
    model = plain_model(model)
    stored = dict(group(fit, "constant_data").data_vars)
    observed = group(fit, "observed_data")
    for each in find_observations(model):
        roots = [var for var in ancestors([each.data]) if var in model.data_vars]
        if len(roots) == 1 and each.name in observed:
            stored.setdefault(roots[0].name, observed[each.name])
    changed = [
        var
        for var in model.data_vars
        if var.name in stored and not _same(evaluate(var), stored[var.name].values)
    ]
    if changed:
        model = cloudpickle.loads(cloudpickle.dumps(model))  # PyMC's copy refuses initvals
    for var in changed:
        array, dims = stored[var.name], model.named_vars_to_dims.get(var.name, ())
        coords = {dim: array[dim].values for dim in dims if model.coords.get(dim) is not None}
        model.set_data(var.name, array.values if var.ndim else array.item(), coords=coords)
    for each in find_observations(model):
        data, fitted = np.asarray(evaluate(each.data), float), stored_data(fit, each.name)
        if fitted is not None and not _same(data[~np.isnan(data)], fitted[~np.isnan(fitted)]):
            raise ValueError(
                f"The model's data for '{each.name}' are not those that the fit was given. Pass "
                "the model that was fitted."
            )
    return model


def inferred_parameters(model: pm.Model) -> Parameters:
    """Lay out the free variables, less those that only stand for missing responses."""
    unused = {var for each in find_observations(model) for var in imputed_leaves(each, model)}
    return Parameters(model, [rv for rv in model.free_RVs if rv not in unused])


def read_theta(fit: xr.DataTree, parameters: Parameters) -> np.ndarray:
    """Return the draws in unconstrained form, one to a row, with the chains end to end."""
    posterior, model, values = group(fit, "posterior"), parameters.model, []
    for block in parameters.blocks:
        if block.name not in posterior:
            raise ValueError(
                f"The fit has no draws of '{block.name}', a free variable of the model. Pass the "
                "model that was fitted, and sample with all its free variables in var_names."
            )
        draws = np.concatenate(posterior[block.name].transpose(*SAMPLE_DIMS, ...).values)
        expected = parameters.at(block.rv, parameters.initial).shape
        if draws.shape[1:] != expected:
            raise ValueError(
                f"'{block.name}' has shape {draws.shape[1:]} in the fit and {expected} in the "
                "model. Pass the model that was fitted."
            )
        if not np.isfinite(draws).all():
            raise ValueError(f"Some draws of '{block.name}' are not finite. Drop those draws.")
        values.append(draws)
    blanks = {rv: rv.type() for rv in parameters.rvs}
    seen = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    columns = []
    for block, draws in zip(parameters.blocks, values, strict=True):
        if block.transform is not None:
            [graph] = rebuild([parameters.unconstrained(block)], blanks | seen)
            draws = ArrayFunction(list(blanks.values()), graph, {}).value(*values)
        # A draw that was rounded onto the end of its range is put just inside.
        columns.append(np.nan_to_num(draws.reshape(len(draws), -1), posinf=36, neginf=-700))
    return np.hstack(columns).astype(float)


def at_draws(parameters: Parameters, graph: Variable) -> Callable[[np.ndarray], np.ndarray]:
    """Return a graph of the model's variables as a function of a batch of θ."""
    return ThetaFunction(parameters, parameters.in_values(graph)).value


def thinned(theta: np.ndarray, size: int) -> np.ndarray:
    """Return at most `size` evenly spaced draws."""
    return theta if size >= len(theta) else theta[np.arange(size) * len(theta) // size]


def labelled(model: pm.Model, name: str, dims: Sequence[Any] | None, values: Any) -> xr.DataArray:
    """Give an array the leading `dims` of a variable and their coords, as ArviZ would."""
    given = [*(dims or ()), *[None] * np.ndim(values)]
    coords = {}
    for axis, size in enumerate(np.shape(values)):
        labels = model.coords.get(given[axis])
        index = np.arange(size) if labels is None else pd.Index(labels, tupleize_cols=False)
        coords[given[axis] or f"{name}_dim_{axis}"] = index
    return xr.DataArray(values, list(coords.items()), name=name)


def observed_array(model: pm.Model, observation: Observation) -> xr.DataArray:
    data = np.asarray(evaluate(observation.data), float)
    return labelled(model, observation.name, observation.dims, data)


def choose(names: Sequence[str], var_name: str | None) -> str:
    """Return the observed variable that is named, or the only one."""
    if var_name is None and len(names) == 1:
        return names[0]
    if var_name is None or var_name not in names:
        found = "" if var_name is None else f", not '{var_name}'"
        raise ValueError(f"var_name must be one of the observed variables {list(names)}{found}.")
    return var_name


def _same(left: np.ndarray, right: np.ndarray) -> bool:
    if left.size != right.size:
        return False
    return np.allclose(np.ravel(left), np.ravel(right), rtol=1e-6, atol=0, equal_nan=True)
