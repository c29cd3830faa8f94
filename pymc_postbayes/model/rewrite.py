"""Turning an ordinary model into one with losses, and back."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
from pymc.exceptions import ImputationWarning
from pymc.model.fgraph import fgraph_from_model, model_from_fgraph, model_potential
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph

from pymc_postbayes.calibration.posterior import Posterior
from pymc_postbayes.core.recipe import Observation
from pymc_postbayes.graphs.forward import resize
from pymc_postbayes.graphs.walk import rebuild
from pymc_postbayes.model.dims import plain_model
from pymc_postbayes.model.marker import build_marker, read_marker
from pymc_postbayes.model.observations import (
    build_posterior,
    find_observations,
    imputed_leaves,
    with_losses,
)


def generalise(
    model: pm.Model, loss: Any = None, learning_rate: Any = None, *, frequency_weights: Any = None
) -> pm.Model:
    """Return a new model in which losses replace the likelihoods of `model`.

    Each observed variable ``y`` that is given a loss becomes a Potential ``y_loss``, equal to
    −learning_rate × loss for each row. Any PyMC sampler takes the result. Losses that the model
    already declares are calibrated again, on its present data.

    Parameters
    ----------
    model : pm.Model
        It is not changed.
    loss : loss or dict, optional
        One loss for all observed variables, or a mapping from their names to losses.
    learning_rate : float, "auto" or dict, optional
        By default 1 for `LogLoss`, and otherwise "auto", which calibrates the spread.
    frequency_weights : array_like or dict, optional
        How many times each row counts.

    Returns
    -------
    pm.Model

    Examples
    --------
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 100)
    ...     y = pm.Normal("y", mu, 1, observed=[4.0, 4.5, 5.0, 5.5, 6.0, 1000.0])
    >>> pb.generalise(model, pb.WSM()).potentials
    [y_loss]
    """
    model = plain_model(model)
    observations = with_losses(model, loss, learning_rate, frequency_weights)
    return as_model(build_posterior(model, observations))


def standard(model: pm.Model) -> pm.Model:
    """Return the ordinary Bayesian twin of a model with losses, in which the data are observed.

    Use it for predictions and log-likelihoods, which need a distribution and not a loss.

    Parameters
    ----------
    model : pm.Model
        A model from `generalise`, or one written with `Potential`. It is not changed.

    Returns
    -------
    pm.Model
        It has its own copy of each ``pm.Data``, and no frequency weights.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 100)
    ...     term = pb.Potential("y", pm.Normal.dist(mu, 1), observed=[4.0, 5.0, 6.0], loss=pb.WSM())
    >>> [rv.name for rv in pb.standard(model).observed_RVs]
    ['y']
    """
    model = plain_model(model)
    for each in find_observations(model):
        if not each.recipe.is_distribution:
            raise ValueError(
                f"'{each.name}' is a loss with no distribution, so the model has no ordinary twin."
            )
    return restore_distributions(model)


def as_model(posterior: Posterior, guard_data: bool = True) -> pm.Model:
    """Return a model whose log-density is that of `posterior`."""
    model = posterior.model

    def edit(fgraph: FunctionGraph, memo: dict[Variable, Variable]) -> None:
        for resolved in posterior.resolved:
            observation = resolved.term.observation
            [rows] = rebuild([build_marker(resolved, model, guard_data)], memo)
            dims = (observation.dims or ())[: rows.ndim]
            fgraph.add_output(
                model_potential(rows, f"{observation.name}_loss", *dims), import_missing=True
            )
        if posterior.earlier:
            [loss] = rebuild([posterior.earlier_graph()], memo)
            fgraph.add_output(model_potential(-loss, "earlier_loss"), import_missing=True)
        for resolved in posterior.resolved:
            observation = resolved.term.observation
            for var in (observation.variable, *imputed_leaves(observation, model)):
                fgraph.remove_output(fgraph.outputs.index(memo[var]))
            old = memo[observation.variable]
            if observation.variable in model.observed_RVs and fgraph.clients.get(old):
                fgraph.replace(
                    old, old.type.filter_variable(old.owner.inputs[1]), import_missing=True
                )

    return _edited_copy(model, edit)


def restore_distributions(model: pm.Model) -> pm.Model:
    """Copy a model, making an observed variable of each loss that has a distribution."""
    twin = _edited_copy(model, lambda fgraph, memo: None)
    for potential in list(twin.potentials):
        declared = read_marker(potential)
        if declared is None or not declared.recipe.is_distribution:
            continue
        twin.potentials.remove(potential)
        del twin.named_vars[potential.name]
        twin.named_vars_to_dims.pop(potential.name, None)
        rv, data = _sized_distribution(declared, potential.ndim, twin), declared.data
        if isinstance(data, Constant) and data not in twin.data_vars:
            data = np.ma.MaskedArray(np.nan_to_num(data.data), np.isnan(data.data))
        with warnings.catch_warnings(action="ignore", category=ImputationWarning):
            twin.register_rv(rv, declared.name, observed=data, dims=declared.dims)
    return twin


def _sized_distribution(declared: Observation, row_ndim: int, model: pm.Model) -> Variable:
    """Build the distribution with the data's size, unless its parameters already give it that."""
    rv = declared.recipe.distribution(declared.arguments)
    if rv.ndim == declared.data.ndim and not any(rv.type.broadcastable):
        return rv
    lengths = [model.dim_lengths[dim] for dim in declared.dims or ()] or list(declared.data.shape)
    return resize(rv, lengths[:row_ndim])


def _edited_copy(
    model: pm.Model, edit: Callable[[FunctionGraph, dict[Variable, Variable]], None]
) -> pm.Model:
    # PyMC will not copy a model that has initial values, so it is shown one without them.
    bare = object.__new__(type(model))
    vars(bare).update(vars(model), rvs_to_initial_values={})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected variables likely created by GP objects")
        fgraph, memo = fgraph_from_model(bare, inlined_views=True)
    edit(fgraph, {old: new for old, new in memo.items() if isinstance(old, Variable)})
    copy = model_from_fgraph(fgraph, mutate_fgraph=True)
    order = list(model.named_vars)
    for variables in (copy.free_RVs, copy.deterministics):
        variables.sort(key=lambda var: order.index(var.name))
    for rv, value in model.rvs_to_initial_values.items():
        if value is not None and rv.name in copy.named_vars:
            copy.set_initval(copy[rv.name], value)
    return copy
