"""A simulator as a smooth function of θ and of fixed noise, where its graph allows that."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
import scipy
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.random.basic import MvNormalRV, NormalRV
from pytensor.tensor.random.op import RandomVariable
from scipy import special

from pymc_postbayes.graphs.calculus import ArrayFunction, derivative
from pymc_postbayes.graphs.forward import Sampler, resize
from pymc_postbayes.graphs.walk import dependents, inline, is_random, operation, rebuild
from pymc_postbayes.simulation.replicates import SimulatedTerm

_MAX_NOISE = 20  # dimensions, beyond which quasi-Monte Carlo gains little
_ROUGH = ps.Floor | ps.Ceil | ps.Trunc | ps.Sign | ps.RoundHalfToEven | ps.RoundHalfAwayFromZero
_ROUGH |= ps.Clip | ps.Maximum | ps.Minimum | ps.Abs
_REACH = 4.5  # sds that a grid covers


class _NotSmooth(Exception):
    """The graph cannot be written as a differentiable function of fixed noise."""


@dataclass(frozen=True)
class Nodes:
    """`values`, of shape (component, node, row), as a graph of standard normal `noise`.

    `noise` has shape (node, dimension). Where rows are alike, `values` has only one.
    """

    term: SimulatedTerm
    noise: Variable
    values: Variable

    @classmethod
    def of(cls, term: SimulatedTerm, is_alike: bool) -> "Nodes | None":
        try:
            noise, values = _reparameterise(term, is_alike)
            derivative(values, list(term.predictors))
        except (_NotSmooth, NotImplementedError, NullTypeGradError, ValueError):
            return None
        nodes = pt.tensor(shape=(None, *noise.type.shape))
        return cls(term, nodes, vectorize_graph(values, {noise: nodes}).dimshuffle(1, 0, 2))

    def rule(self, size: int, is_even: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return noise and its weights: a grid in one dimension, and otherwise Sobol points."""
        dimension = self.noise.type.shape[1]
        if dimension == 1 and not is_even:
            z = np.linspace(-_REACH, _REACH, size)
            return z[:, None], special.softmax(-(z**2) / 2)
        points = scipy.stats.qmc.Sobol(dimension, seed=size).random(size)
        return special.ndtri(np.clip(points, 1e-9, 1 - 1e-9)), np.full(size, 1 / size)

    def simulate(self, thetas: np.ndarray, noise: np.ndarray) -> np.ndarray:
        function = self._function.rebound({self.noise: noise})
        return function.value(*self.term.at(thetas).values())

    @cached_property
    def _function(self) -> ArrayFunction:
        return ArrayFunction(list(self.term.predictors), self.values, {self.noise: None})


def _reparameterise(term: SimulatedTerm, is_alike: bool) -> tuple[Variable, Variable]:
    """Return a vector of noise, and the values of shape (component, row) that it gives."""
    rv = term.observation.recipe.distribution(term.arguments)
    slots, n_rows = list(term.predictors), 1 if is_alike else term.n_rows
    if len(term.shape) > 1:
        raise _NotSmooth
    if is_alike:
        rv = resize(rv, (1, *term.event_shape[: rv.ndim - 1 - rv.owner.op.ndim_supp]))
    [graph] = inline([rv])
    if any(isinstance(node.op, Scan) for node in toposort([graph])):
        raise _NotSmooth
    draws = [node for node in toposort([graph]) if isinstance(node.op, RandomVariable)]
    for node in draws:  # a black box has no quantile function, and raises here before it is run
        _transport(node.op, node.inputs[2:], pt.vector())
    probe = [each[0] for each in term.at(term.parameters.probe).values()]

    def shape_of(var: Variable) -> tuple[int, ...]:
        return Sampler(slots, var)(np.random.default_rng(0), *probe).shape

    if not draws or np.prod(shape_of(graph)) != n_rows * term.event_size:
        raise _NotSmooth
    shapes = [shape_of(node.outputs[1]) for node in draws]
    if any(n_rows > 1 and shape.count(n_rows) != 1 for shape in shapes):
        raise _NotSmooth
    ends = np.cumsum([0, *(int(np.prod(shape)) // n_rows for shape in shapes)])
    if ends[-1] > _MAX_NOISE:
        raise _NotSmooth
    noise = pt.tensor(shape=(int(ends[-1]),))

    def rule(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
        if node not in draws:
            return None
        k = draws.index(node)
        z = noise[ends[k] : ends[k + 1]].reshape([1 if n == n_rows else n for n in shapes[k]])
        value = _transport(node.op, inputs[2:], z).astype(node.outputs[1].dtype)
        return [inputs[0], pt.broadcast_to(value, shapes[k])]

    [values] = inline(rebuild([graph], {}, rule))
    if is_random(values) or _is_rough(values, slots, noise):
        raise _NotSmooth
    return noise, values.astype("float64").reshape((n_rows, term.event_size)).T


def _transport(op: RandomVariable, parameters: list[Variable], z: Variable) -> Variable:
    """Turn standard normal noise into a draw of a random variable."""
    if isinstance(op, NormalRV):
        return parameters[0] + parameters[1] * z
    if isinstance(op, MvNormalRV):
        return parameters[0] + (pt.linalg.cholesky(parameters[1]) * z[..., None, :]).sum(axis=-1)
    blanks = [each.type() for each in parameters]
    node = op.make_node(pt.random.shared_rng(seed=None), None, *blanks)
    quantile = pm.icdf(node.outputs[1], pt.erfc(-z / np.sqrt(2)) / 2)
    return rebuild([quantile], dict(zip(blanks, parameters, strict=True)))[0]


def _is_rough(values: Variable, slots: list[Variable], noise: Variable) -> bool:
    """Say whether, for fixed noise, a value can jump or turn a corner as θ moves."""
    on_both = dependents([values], slots) & dependents([values], [noise])
    return any(
        not getattr(var, "dtype", "float").startswith("float") or isinstance(operation(var), _ROUGH)
        for var in on_both
    )
