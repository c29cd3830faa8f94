"""Finding a model's data terms, and giving each its loss and learning rate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_postbayes.calibration.posterior import Earlier, Posterior
from pymc_postbayes.core.inputs import as_counts, first, positive
from pymc_postbayes.core.recipe import Observation, distribution_recipe
from pymc_postbayes.graphs.program import evaluate
from pymc_postbayes.graphs.walk import is_random, operation, unwrap
from pymc_postbayes.losses.base import Loss
from pymc_postbayes.losses.log_loss import LogLoss, OwnLoss
from pymc_postbayes.model.labels import on_dims
from pymc_postbayes.model.marker import read_marker


def find_observations(model: pm.Model) -> list[Observation]:
    """Return the model's observed variables, which have no loss, and its declared losses."""
    markers = (read_marker(potential) for potential in model.potentials)
    return [*(_read_observed(rv, model) for rv in model.observed_RVs), *filter(None, markers)]


def assign(observations: Sequence[Observation], loss: Any, learning_rate: Any) -> list[Observation]:
    """Apply arguments that are one value for all terms, or a mapping from names to values."""
    names = [each.name for each in observations]
    if not names:
        raise ValueError(
            "The model has no observed variable and no pb.Potential to give a loss to. If it "
            "holds a pb.kalman.Potential or a pb.gp.RCGP, it is already robust: use pm.sample."
        )
    losses = by_name(loss, names, "loss")
    rates = by_name(learning_rate, names, "learning_rate")
    assigned = []
    for each in observations:
        name = each.name
        if losses[name] is not None and not (
            isinstance(each.loss, OwnLoss) and not isinstance(loss, Mapping)
        ):
            check_loss(losses[name], name, each.recipe.is_distribution)
            # A rate is in the units of the loss that it was declared with.
            kept = each.learning_rate if losses[name] == each.loss else None
            each = replace(each, loss=losses[name], learning_rate=kept)
        assigned.append(
            replace(
                each,
                learning_rate=each.learning_rate
                if rates[name] is None
                else check_rate(rates[name], name),
            )
        )
    return assigned


def with_losses(
    model: pm.Model, loss: Any, learning_rate: Any, frequency_weights: Any
) -> list[Observation]:
    """Return the terms that have a loss once the arguments are applied. There must be some."""
    assigned = assign(find_observations(model), loss, learning_rate)
    if all(each.loss is None for each in assigned):
        raise ValueError(
            "The model has no loss, so its posterior would be the ordinary one. Pass loss=pb.WSM() "
            "for a robust posterior, or loss=pb.LogLoss() if ordinary Bayes is what you want."
        )
    weighed = [
        each
        for each in with_counts(assigned, frequency_weights, model)
        if (each.loss, each.learning_rate) != (None, None) or each.counts is not None
    ]
    return [replace(each, loss=each.loss or LogLoss()) for each in weighed]


def with_default_rate(observation: Observation) -> Observation:
    if observation.learning_rate is not None:
        return observation
    return replace(observation, learning_rate=observation.loss.default_rate)


def with_counts(
    observations: Sequence[Observation], frequency_weights: Any, model: pm.Model
) -> list[Observation]:
    given = _by_row(frequency_weights, observations, model, "frequency_weights")
    return [
        replace(each, counts=as_counts(given.get(each.name, each.counts), each.name))
        for each in observations
    ]


def with_groups(
    observations: Sequence[Observation], groups: Any, model: pm.Model
) -> list[Observation]:
    """Number the groups of all terms together, so that one label is one cluster in all of them."""
    given = _by_row(groups, observations, model, "groups")
    labels = {name: _labels(x) for name, x in given.items()}
    if not labels:
        return list(observations)
    codes = pd.factorize(np.concatenate([x.ravel().astype(object) for x in labels.values()]))[0]
    parts = np.split(codes, np.cumsum([x.size for x in labels.values()]))
    numbered = {
        name: part.reshape(labels[name].shape) for name, part in zip(labels, parts, strict=False)
    }
    for name, numbers in numbered.items():
        if (numbers < 0).any():
            raise ValueError(
                f"The groups of '{name}' lack a label at position {first(numbers < 0)}. Give "
                "every row one."
            )
    return [replace(each, groups=numbered.get(each.name)) for each in observations]


def _by_row(
    argument: Any, observations: Sequence[Observation], model: pm.Model, what: str
) -> dict[str, Any]:
    """Return an argument that has an entry for each row, for each term that is given one."""
    given = by_name(argument, [each.name for each in observations], what)
    return {
        each.name: _entries(given[each.name], each, model, what)
        for each in observations
        if given[each.name] is not None
    }


def _entries(given: Any, observation: Observation, model: pm.Model, what: str) -> Any:
    """Read an array, a pm.Data or the name of one."""
    if isinstance(given, str):
        if given not in [var.name for var in model.data_vars]:
            raise ValueError(
                f"The {what} of '{observation.name}' are '{given}', which is no pm.Data of the "
                "model. Pass the name of one, or an array with an entry for each row."
            )
        given = model[given]
    if not isinstance(given, Variable):
        return on_dims(given, observation.dims, model, what)
    if is_random(given):
        raise ValueError(f"The {what} of '{observation.name}' depend on a random variable.")
    return evaluate(given)


def _labels(groups: Any) -> np.ndarray:
    given = np.ma.asarray(groups)
    labels = np.where(np.ma.getmaskarray(given), np.array(None), given.data)
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def check_rate(rate: Any, name: str) -> Any:
    return positive(rate, f"The learning rate of '{name}'", "auto")


def check_loss(loss: Any, name: str, has_distribution: bool) -> None:
    if isinstance(loss, type) and issubclass(loss, Loss):
        raise TypeError(f"The loss of '{name}' is a class. Call it, as in pb.{loss.__name__}().")
    if not isinstance(loss, Loss):
        raise TypeError(
            f"The loss of '{name}' must be pb.WSM(), pb.MMD(), pb.DensityPower(), pb.KSD() or "
            f"pb.LogLoss(), not {loss!r}. A loss of your own goes in pb.Potential, with no "
            "distribution."
        )
    if not has_distribution:
        raise ValueError(
            f"'{name}' has no distribution, which {loss} needs. Give pb.Potential one."
        )


def build_posterior(
    model: pm.Model,
    observations: Sequence[Observation],
    initvals: Mapping[Any, Any] | None = None,
    earlier: Earlier | None = None,
) -> Posterior:
    """Resolve the losses. Observed variables that are not among `observations` stay as they are."""
    replaced = [each.variable for each in observations]
    others = [var for var in (*model.observed_RVs, *model.potentials) if var not in replaced]
    unused = {var for each in observations for var in imputed_leaves(each, model)}
    rvs = [rv for rv in model.free_RVs if rv not in unused]
    if not rvs:
        raise ValueError("The model has no free variable to infer.")
    return Posterior(
        model, rvs, [with_default_rate(each) for each in observations], others, initvals, earlier
    )


def imputed_leaves(observation: Observation, model: pm.Model) -> list[Variable]:
    """Return PyMC's stand-in for a term's missing values, and what is computed from it.

    They tell nothing about θ, so inference leaves them out. The list is empty if another random
    variable or a Potential uses them, as with a covariate that has gaps.
    """
    unobserved = model.named_vars.get(f"{observation.name}_unobserved")
    if unobserved is None or observation.variable not in model.observed_RVs:
        return []
    users = [var for var in (*model.basic_RVs, *model.potentials) if var is not unobserved]
    if unobserved in ancestors(users):
        return []
    return [unobserved, *(var for var in model.deterministics if unobserved in ancestors([var]))]


def by_name(value: Any, names: list[str], what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    named = {getattr(key, "name", key): entry for key, entry in value.items()}
    if unknown := [key for key in named if key not in names]:
        raise ValueError(f"{what} names {unknown}, but the model's data terms are {names}.")
    return {name: named.get(name) for name in names}


def _read_observed(rv: Variable, model: pm.Model) -> Observation:
    name, data, whole = rv.name, model.rvs_to_values[rv], rv
    if isinstance(rv.owner.op, MinibatchRandomVariable):
        raise ValueError(
            f"'{name}' is observed in minibatches, and a loss is calibrated on all its rows. "
            "Remove total_size and pass the whole data."
        )
    stem = name.removesuffix("_observed")
    if stem != name and f"{stem}_unobserved" in model.named_vars:
        whole, present = _rejoin(rv, model[f"{stem}_unobserved"], model[stem])
        values = np.full(present.shape + evaluate(data).shape[1:], np.nan)
        values[present] = evaluate(data)
        name, data = stem, pt.constant(values)
    recipe, arguments = distribution_recipe(whole, model.basic_RVs)
    return Observation(name, recipe, arguments, data, rv, model.named_vars_to_dims.get(name))


def _rejoin(
    observed: Variable, unobserved: Variable, joined: Variable
) -> tuple[Variable, np.ndarray]:
    """Undo PyMC's split of a variable with missing values. Return it, and where it has values."""
    if isinstance(observed.owner.op, PartialObservedRV):
        whole, mask = observed.owner.inputs
        return whole, ~evaluate(mask)
    present = evaluate(unwrap(joined).owner.inputs[2])
    op, parameters = observed.owner.op, []
    for seen, unseen, core_ndim in zip(
        op.dist_params(observed.owner),
        op.dist_params(unobserved.owner),
        op.ndims_params,
        strict=True,
    ):
        if seen.type.broadcastable[0] and present.sum() > 1:
            parameters.append(seen.squeeze(0))
        elif (
            isinstance(operation(seen), AdvancedSubtensor)
            and seen.owner.inputs[0].ndim == present.ndim + core_ndim
            and np.array_equal(evaluate(seen.owner.inputs[1]), present)
        ):
            parameters.append(seen.owner.inputs[0])
        else:
            blank = pt.zeros((*present.shape, *tuple(seen.shape)[1:]), dtype=seen.dtype)
            parameters.append(blank[present].set(seen)[~present].set(unseen))
    rng = pt.random.shared_rng(seed=None)
    return op.make_node(rng, present.shape, *parameters).outputs[1], present
