"""Drawing from a random graph with NumPy, from one generator and without compiling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from pymc.distributions.continuous import TruncatedNormalRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.basic import CategoricalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from scipy import special

from pymc_postbayes.graphs.program import Program, uncompiled
from pymc_postbayes.graphs.walk import inline


class Sampler:
    """A random graph as a function of a generator and of some `inputs`.

    With `unpadded`, the parameters of a random variable lose the leading axes of length one that
    PyTensor gives them, and which a user's NumPy function may not expect.
    """

    def __init__(
        self, inputs: Sequence[Variable], output: Variable, unpadded: bool = False
    ) -> None:
        outputs = inline([output], inputs)
        rngs = [var for var in graph_inputs(outputs, inputs) if isinstance(var.type, RandomType)]
        self._n_rngs = len(rngs)
        self._program = Program.from_graph([*rngs, *inputs], outputs, partial(_special, unpadded))

    def __call__(self, rng: np.random.Generator, *values: Any) -> np.ndarray:
        return self._program(*[rng] * self._n_rngs, *values)[0]


def resize(rv: Variable, size: Sequence[Any]) -> Variable:
    """Return a distribution with another size."""
    resized = change_dist_size(rv, tuple(size))
    if not isinstance(rv.owner.op, CustomSymbolicDistRV):
        return resized
    # PyMC gives it back the parameters that it was first built with.
    node = resized.owner
    pairs = zip(rv.owner.inputs[1:], node.inputs[1:], strict=True)
    rest = [new if isinstance(new.type, RandomType) else old for old, new in pairs]
    return node.clone_with_new_inputs([node.inputs[0], *rest], strict=False).outputs[resized.index]


def _special(unpadded: bool, node: Apply) -> Callable[..., Sequence[Any]] | None:
    if isinstance(node.op, RandomVariable):
        return partial(_draw, node.op, unpadded)
    return uncompiled(node, partial(_special, unpadded))


def _draw(op: RandomVariable, unpadded: bool, rng: Any, size: Any, *parameters: Any) -> Any:
    size, arrays = None if size is None else tuple(map(int, size)), map(np.asarray, parameters)
    if unpadded:
        arrays = map(_unpad, arrays, op.ndims_params)
    faster: dict[type, Any] = {TruncatedNormalRV: _truncated_normal, CategoricalRV: _categorical}
    draw = faster.get(type(op), op.rng_fn)
    return rng, np.asarray(draw(rng, *arrays, size), op.dtype)


def _unpad(array: np.ndarray, core_ndim: int) -> np.ndarray:
    while array.ndim > core_ndim and len(array) == 1:
        array = array[0, ...]
    return array


def _categorical(rng: np.random.Generator, p: np.ndarray, size: Any) -> np.ndarray:
    """Draw what PyTensor would, without its Python loop over the entries."""
    u = np.asarray(rng.uniform(size=p.shape[:-1] if size is None else size))
    return (p.cumsum(axis=-1) < u[..., None]).sum(axis=-1)


def _truncated_normal(
    rng: np.random.Generator, mu: Any, sigma: Any, lower: Any, upper: Any, size: Any
) -> np.ndarray:
    """Draw a normal, and invert the distribution function only where that falls outside.

    That is ten times as fast as scipy.stats, and always takes the same numbers from `rng`.
    """
    shape = np.broadcast(mu, sigma, lower, upper).shape if size is None else size
    values, u = np.asarray(mu + sigma * rng.standard_normal(shape)), np.asarray(rng.random(shape))
    outside = (values < lower) | (values > upper)
    if outside.any():
        mu, sigma, lower, upper = (
            np.broadcast_to(x, shape)[outside] for x in (mu, sigma, lower, upper)
        )
        low, high = (lower - mu) / sigma, (upper - mu) / sigma
        # Chances are accurate in the lower tail, so an interval above the mean is mirrored.
        sign = np.where(low + high > 0, -1.0, 1.0)
        start, end = special.ndtr(sign * low), special.ndtr(sign * high)
        z = sign * special.ndtri(start + u[outside] * (end - start))
        values[outside] = mu + sigma * np.where(np.isfinite(z), z, np.where(sign < 0, low, high))
    return values
