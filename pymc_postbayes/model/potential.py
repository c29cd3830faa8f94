"""Declaring a loss inside a model block."""

from collections.abc import Callable, Sequence
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_postbayes.core.inputs import Rate, as_counts, as_floats, check_alignment
from pymc_postbayes.core.recipe import Observation, distribution_recipe, loss_recipe
from pymc_postbayes.graphs.program import evaluate
from pymc_postbayes.losses.base import Loss
from pymc_postbayes.losses.log_loss import OwnLoss
from pymc_postbayes.model.dims import has_named_axes
from pymc_postbayes.model.labels import on_dims
from pymc_postbayes.model.marker import build_marker, read_marker
from pymc_postbayes.model.observations import build_posterior, check_loss, check_rate


def Potential(
    name: str,
    dist: Variable | None = None,
    *,
    observed: Any,
    loss: Loss | Callable[[Variable], Any],
    learning_rate: Rate | None = None,
    dims: str | Sequence[str] | None = None,
    frequency_weights: Any = None,
    model: pm.Model | None = None,
) -> Variable:
    """Add a loss to the model, in place of an observed variable.

    The posterior becomes prior × exp(−learning_rate × Σ_i loss_i). Any pilot fit and calibration
    run now, on the model as it stands.

    Parameters
    ----------
    name : str
        The name of the data. The Potential is called ``name + "_loss"``.
    dist : TensorVariable, optional
        The distribution of the data, made with ``.dist()``. Leave it out for a loss of your own.
    observed : array_like or pm.Data
        The data. Rows with a NaN or masked entry are left out.
    loss : WSM, MMD, DensityPower, KSD, LogLoss or callable
        A callable maps the symbolic data to one loss for each row.
    learning_rate : float or "auto", optional
        By default 1 for `LogLoss`, and otherwise "auto", which calibrates the spread.
    dims : str or sequence of str, optional
        The dims of the data. A DataArray is transposed to them.
    frequency_weights : array_like, optional
        How many times each row counts. Rows are paired by position, and labels that contradict
        that, among `observed`, the weights and the model's coords, are refused.
    model : pm.Model, optional
        By default the model of the enclosing block.

    Returns
    -------
    TensorVariable
        The Potential, with one entry for each row.

    Examples
    --------
    >>> y = [4.0, 4.5, 5.0, 5.5, 6.0, 1000.0]
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 100)
    ...     term = pb.Potential("y", pm.Normal.dist(mu, 1), observed=y, loss=pb.WSM())
    >>> model.potentials
    [y_loss]

    A posterior for the median:

    >>> with pm.Model():
    ...     theta = pm.Normal("theta", 0, 100)
    ...     term = pb.Potential("y", observed=y, loss=lambda y: abs(y - theta))
    """
    model = pm.modelcontext(model)
    root, full_name = model.root, model.name_for(name)
    if {full_name, f"{full_name}_loss"}.intersection(root.named_vars):
        raise ValueError(f"The model already has a variable '{full_name}' or '{full_name}_loss'.")
    if has_named_axes(root):
        raise ValueError(
            f"'{full_name}' is in a model that uses pymc.dims, where PyMC cannot differentiate a "
            "Potential. Observe it as usual, and pass the loss to pb.sample or pb.generalise."
        )
    if dims is not None:
        dims = (dims,) if isinstance(dims, str) else tuple(dims)
    observed = on_dims(observed, dims, model, "observed")
    frequency_weights = on_dims(frequency_weights, dims, model, "frequency_weights")
    check_alignment(observed=observed, frequency_weights=frequency_weights)
    data = _as_data(observed, full_name, root)
    if dist is None and callable(loss) and not isinstance(loss, type):
        recipe, arguments = loss_recipe(loss, data, full_name)
        loss = OwnLoss()
    else:
        check_loss(loss, full_name, dist is not None)
        recipe, arguments = distribution_recipe(_checked(dist, full_name, root), root.basic_RVs)
    if dims is not None:
        _declare_dims(dims, data, full_name, model)
    rate = None if learning_rate is None else check_rate(learning_rate, full_name)
    counts = as_counts(frequency_weights, full_name)
    observation = Observation(full_name, recipe, arguments, data, None, dims, loss, rate, counts)

    declared = filter(None, (read_marker(potential) for potential in root.potentials))
    resolved = build_posterior(root, [*declared, observation]).resolved[-1]
    rows = build_marker(resolved, root)
    return pm.Potential(f"{name}_loss", rows, model=model, dims=dims and dims[: rows.ndim])


def _as_data(observed: Any, name: str, model: pm.Model) -> Variable:
    if not isinstance(observed, Variable):
        return pt.constant(as_floats(observed, f"The data of '{name}'"))
    if not set(model.basic_RVs).isdisjoint(ancestors([observed])):
        raise ValueError(
            f"The data of '{name}' depend on a random variable. Pass numbers or pm.Data."
        )
    return pt.as_tensor(observed)


def _checked(dist: Any, name: str, model: pm.Model) -> Variable:
    has_generator = (
        isinstance(dist, Variable)
        and dist not in model.basic_RVs
        and any(
            isinstance(var.type, pt.random.type.RandomType)
            for var in ancestors([dist], blockers=model.basic_RVs)
        )
    )
    if not has_generator:
        raise TypeError(
            f"The distribution of '{name}' must be made with .dist(), as in pm.Normal.dist(mu, 1)."
        )
    return dist


def _declare_dims(dims: tuple[str, ...], data: Variable, name: str, model: pm.Model) -> None:
    shape = evaluate(data).shape
    known = [
        int(evaluate(model.dim_lengths[dim])) if dim in model.dim_lengths else None for dim in dims
    ]
    if len(dims) != len(shape) or any(
        k not in (None, n) for k, n in zip(known, shape, strict=False)
    ):
        raise ValueError(
            f"The data of '{name}' have shape {shape}, but its dims {dims} have lengths "
            f"{tuple(known)}."
        )
    for dim, length, declared in zip(dims, shape, known, strict=True):
        if declared is None:
            model.add_coord(dim, length=length)
