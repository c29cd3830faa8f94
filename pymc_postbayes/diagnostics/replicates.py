"""Simulating a term's data at many values of θ, without compiling."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.parameters import Parameters
from pymc_postbayes.core.recipe import Observation
from pymc_postbayes.diagnostics.draws import at_draws
from pymc_postbayes.diagnostics.fitted import chunks
from pymc_postbayes.graphs.forward import Sampler, resize
from pymc_postbayes.graphs.program import evaluate

_COPIES = 4  # of the simulated values, which scoring or plotting them holds


class CannotSimulate(ValueError):
    """The term has no way to draw values."""


def replicate(
    observation: Observation, parameters: Parameters, theta: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return a simulated data set for each row of θ, along a first axis."""
    name, shape = observation.name, evaluate(observation.data).shape
    if not observation.recipe.is_distribution:
        raise CannotSimulate(f"'{name}' is a loss with no distribution, so it predicts nothing.")
    rv = observation.recipe.distribution(observation.arguments)
    op = rv.owner.op
    row_ndim = len(shape) - getattr(op, "ndim_supp", 0)
    what = f"Simulating '{name}' for {len(theta):,} draws"
    check_memory(_COPIES * len(theta) * np.prod(shape), what, "Use fewer draws or rows.")
    values = np.empty((len(theta), *shape))
    try:
        # A user's function need not broadcast over draws as those of PyMC and PyTensor do.
        if isinstance(op, RandomVariable) and not observation.recipe.is_users:
            _draw_together(rv, row_ndim, parameters, theta, rng, values)
        else:
            is_sized = observation.variable in parameters.model.observed_RVs
            graph = parameters.in_values(rv if is_sized else resize(rv, shape[:row_ndim]))
            sampler = Sampler([block.value for block in parameters.blocks], graph, unpadded=True)
            for k, point in enumerate(theta):
                values[k] = sampler(rng, *(block.take(point) for block in parameters.blocks))
    except NotImplementedError:
        raise CannotSimulate(
            f"Values of '{name}' cannot be drawn. Give its CustomDist a dist or a random function."
        ) from None
    return values


def _draw_together(
    rv: Variable,
    row_ndim: int,
    parameters: Parameters,
    theta: np.ndarray,
    rng: np.random.Generator,
    values: np.ndarray,
) -> None:
    op = rv.owner.op
    graphs = [
        pt.atleast_Nd(var, n=row_ndim + core_ndim)
        for var, core_ndim in zip(op.dist_params(rv.owner), op.ndims_params, strict=True)
    ]
    blanks = [pt.tensor(dtype=var.dtype, shape=(None, *var.type.shape)) for var in graphs]
    count = pt.lscalar()
    size = pt.stack([count, *values.shape[1 : 1 + row_ndim]])
    batch = op.make_node(pt.random.shared_rng(seed=None), size, *blanks).outputs[1]
    sampler = Sampler([count, *blanks], batch)
    functions = [at_draws(parameters, var) for var in graphs]
    for part in chunks(len(theta), values[0].size):
        values[part] = sampler(rng, len(theta[part]), *(f(theta[part]) for f in functions))
