"""Rewriting a model that uses ``pymc.dims`` as an equivalent one of plain tensors."""

from collections.abc import Sequence

import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.utils import rewrite_graph

from pymc_postbayes.graphs.program import evaluate
from pymc_postbayes.graphs.walk import rebuild, unwrap


def has_named_axes(model: pm.Model) -> bool:
    return not all(isinstance(var.type, pt.TensorType) for var in model.named_vars.values())


def plain_model(model: pm.Model | None) -> pm.Model:
    """Return the whole model that is given or in context, with plain tensors for variables."""
    model = pm.modelcontext(model).root
    if not has_named_axes(model):
        return model
    # Importing these takes a while, and only such a model has paid for it already.
    from pytensor.xtensor.basic import TensorFromXTensor
    from pytensor.xtensor.random.type import XRNGToRNG

    twin = pm.Model(model=None)
    for dim, values in model.coords.items():
        twin.add_coord(
            dim, values, length=int(evaluate(model.dim_lengths[dim])) if values is None else None
        )
    replace = {model.dim_lengths[dim]: length for dim, length in twin.dim_lengths.items()}
    data = {
        var: pm.Data(var.name, _value(var), dims=model.named_vars_to_dims.get(var.name), model=twin)
        for var in model.data_vars
    }

    def rule(node: Apply, inputs: list[Variable]) -> Sequence[Variable] | None:
        """Put a plain variable where the graph unwraps one with named axes."""
        if isinstance(node.op, XRNGToRNG):
            return [pt.random.shared_rng(seed=None)]
        if not isinstance(node.op, TensorFromXTensor):
            return None
        if (source := unwrap(inputs[0])).owner:
            return source.owner.inputs
        return [data[source] if source in data else pt.constant(_value(source))]

    named = [*model.basic_RVs, *model.deterministics, *model.potentials]
    graphs = [*named, *(model.rvs_to_values[rv] for rv in model.observed_RVs)]
    graphs = [pt.as_tensor(var, allow_xtensor_conversion=True) for var in graphs]
    graphs = rewrite_graph(graphs, include=("lower_xtensor",), clone=True)
    replace |= {old: new for old, new in data.items() if isinstance(old.type, pt.TensorType)}
    graphs = rebuild(graphs, replace, rule)
    observed = dict(zip(model.observed_RVs, graphs[len(named) :], strict=True))
    for old, new in zip(named, graphs, strict=False):
        dims = model.named_vars_to_dims.get(old.name)
        if old in model.potentials:
            pm.Potential(old.name, new, model=twin, dims=dims)
        elif old in model.deterministics:
            pm.Deterministic(old.name, new, model=twin, dims=dims)
        elif old in observed:
            twin.register_rv(new, old.name, observed=observed[old], dims=dims)
        else:
            # Each distribution's default transform has the same form with and without named axes.
            options = {} if model.rvs_to_transforms[old] else {"default_transform": None}
            twin.register_rv(
                new, old.name, dims=dims, initval=model.rvs_to_initial_values[old], **options
            )
            if getattr(twin.rvs_to_transforms[new], "name", None) != getattr(
                model.rvs_to_transforms[old], "name", None
            ):
                raise ValueError(
                    f"'{old.name}' is a pymc.dims variable with a transform other than its "
                    "default, which is not handled. Define it with plain PyMC."
                )
    return twin


def _value(var: Variable) -> object:
    return var.get_value() if isinstance(var, SharedVariable) else var.data
