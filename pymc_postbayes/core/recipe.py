"""A data term as the user wrote it, in a form that can be stored inside a graph."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType

from pymc_postbayes.graphs.walk import dependents, is_random, rebuild


@dataclass(frozen=True)
class Recipe:
    """A distribution or a user's loss, cut loose from the model variables that feed it.

    The first `n_roots` inputs of `template` are random generators for a distribution, and the
    data for a loss. The others are the arguments.
    """

    template: FrozenFunctionGraph
    n_roots: int
    is_distribution: bool

    @property
    def family(self) -> str:
        """The name of the distribution, for messages."""
        if not self.is_distribution:
            return "loss"
        name = type(self.template.outputs[0].owner.op).__name__.replace("DensityDist", "CustomDist")
        users = [family for family in ("CustomDist", "Simulator") if name.startswith(family)]
        return users[0] if users else name.removesuffix("RV").lstrip("_")

    @property
    def is_users(self) -> bool:
        return self.family in ("CustomDist", "Simulator")

    def distribution(self, arguments: Sequence[Variable]) -> Variable:
        """Build the random variable again."""
        rngs = [pt.random.shared_rng(seed=None) for _ in range(self.n_roots)]
        return self.template.bind([*rngs, *arguments])[0]

    def rows(self, y: Variable, arguments: Sequence[Variable]) -> Variable:
        """Return each row's log-density, or its loss, at `y`."""
        if not self.is_distribution:
            return self.template.bind([y, *arguments])[0]
        # PyMC clones any random variable above a derived distribution, so it must see none.
        hidden = {var: var.type() for var in arguments if is_random(var)}
        rv = self.distribution([hidden.get(var, var) for var in arguments])
        logp = pm.logp(
            rv, y if rv.dtype.startswith("float") else y.astype(rv.dtype), warn_rvs=False
        )
        if is_random(logp):  # PyMC conditions on any noise that it cannot integrate out
            raise NotImplementedError
        return rebuild([logp], {blank: var for var, blank in hidden.items()})[0]


@dataclass(frozen=True, eq=False)
class Observation:
    """An observed variable, or a declared loss, in one model.

    `data` is a constant, with NaN where a value is missing, or a graph of ``pm.Data``. `variable`
    is what stands for the term in the model: the observed variable, or its Potential.
    """

    name: str
    recipe: Recipe
    arguments: Sequence[Variable]
    data: Variable
    variable: Variable | None = None
    dims: tuple[str, ...] | None = None
    loss: Any = None
    learning_rate: Any = None
    counts: np.ndarray | None = None
    groups: np.ndarray | None = None
    """For each entry of the data's leading axes, the number of its cluster of dependent rows."""


def distribution_recipe(
    rv: Variable, model_rvs: Collection[Variable]
) -> tuple[Recipe, list[Variable]]:
    """Cut a distribution, with any component distributions, from the model above it."""
    outside = [var for var in model_rvs if var is not rv]
    nodes = list(toposort([rv], blockers=outside))
    rngs = [var for node in nodes for var in node.inputs if isinstance(var.type, RandomType)]
    return _cut(rv, [var for var in dict.fromkeys(rngs) if var.owner is None], outside, True)


def loss_recipe(
    loss: Callable[[Variable], Any], data: Variable, name: str
) -> tuple[Recipe, list[Variable]]:
    """Call a user's loss on a stand-in for the data, and cut the result from the model."""
    y = pt.tensor(dtype="float64", shape=(None,) * data.ndim)
    try:
        rows = pt.as_tensor(loss(y))
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(
            f"The loss of '{name}' failed on a symbolic y ({error}). Write it with operators and "
            "pm.math or pytensor.tensor functions."
        ) from error
    if rows not in dependents([rows], [y]):
        raise ValueError(f"The loss of '{name}' does not use its argument, the observed data.")
    return _cut(rows, [y], [], False)


def _cut(
    output: Variable, roots: list[Variable], outside: Sequence[Variable], is_distribution: bool
) -> tuple[Recipe, list[Variable]]:
    inner, arguments = set(roots), []
    for node in toposort([output], blockers=outside):
        is_component = is_distribution and isinstance(node.op, MeasurableOp)
        if is_component or not inner.isdisjoint(node.inputs):
            arguments += [
                var for var in node.inputs if var not in inner and not isinstance(var, Constant)
            ]
            inner.update(node.outputs)
    arguments = list(dict.fromkeys(arguments))
    template = FrozenFunctionGraph.from_io([*roots, *arguments], [output])
    return Recipe(template, len(roots), is_distribution), arguments
