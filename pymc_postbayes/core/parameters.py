"""A model's free variables as one unconstrained vector θ, and graphs as functions of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.basic import transformed_conditional_logp
from pytensor.graph.basic import Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors

from pymc_postbayes.graphs.calculus import ArrayFunction
from pymc_postbayes.graphs.degree import degree
from pymc_postbayes.graphs.program import Program, uncompiled
from pymc_postbayes.graphs.walk import inline, is_random, rebuild, sources


@dataclass(frozen=True, eq=False)
class Block:
    """One free variable: its unconstrained `value`, and its positions in θ."""

    rv: Variable
    value: Variable
    transform: Any
    shape: tuple[int, ...]
    index: np.ndarray

    @property
    def name(self) -> str:
        return self.rv.name

    @property
    def size(self) -> int:
        return len(self.index)

    @property
    def is_boxed(self) -> bool:
        """Whether each entry is constrained, if at all, to an interval of its own."""
        return self.transform is None or self.transform.name in ("log", "logodds", "interval")

    def take(self, theta: np.ndarray) -> np.ndarray:
        """Return this variable's entries of θ, in its own shape, keeping any batch axis."""
        entries = theta[..., self.index].reshape(theta.shape[:-1] + self.shape)
        return entries.astype(self.value.dtype, copy=False)


def positions(blocks: Collection[Block]) -> np.ndarray:
    """Return the positions in θ of some variables."""
    return np.concatenate([np.empty(0, int), *(block.index for block in blocks)])


def quadratic_blocks(
    blocks: Sequence[Block], degree_in: Callable[[list[Block]], float]
) -> list[Block]:
    """Choose variables, largest first, in which a function is jointly at most quadratic."""
    chosen: list[Block] = []
    for block in sorted(blocks, key=lambda block: -block.size):
        if degree_in([*chosen, block]) <= 2:
            chosen.append(block)
    return chosen


class Parameters:
    """The layout of θ for some of a model's free variables."""

    def __init__(
        self, model: pm.Model, rvs: Sequence[Variable], initvals: Mapping[Any, Any] | None = None
    ) -> None:
        self.model = model
        strategies = dict(model.rvs_to_initial_values)
        for key, value in (initvals or {}).items():
            strategies[model[key] if isinstance(key, str) else key] = value
        graphs = make_initial_point_expression(
            free_rvs=rvs,
            rvs_to_transforms=model.rvs_to_transforms,
            # A draw from the prior would make the pilot, and so the model, random.
            initval_strategies={k: v for k, v in strategies.items() if not isinstance(v, str)},
            return_transformed=True,
        )
        if any(map(is_random, graphs)):
            # A random variable is there only for its shape, which need not be found by drawing it.
            graphs = rewrite_graph(graphs, include=("ShapeOpt", "canonicalize"), clone=True)
        values = Program.from_graph([], inline(graphs), uncompiled)()
        ends = np.cumsum([value.size for value in values])
        self.blocks = [
            Block(
                rv,
                model.rvs_to_values[rv],
                model.rvs_to_transforms[rv],
                value.shape,
                np.arange(end - value.size, end),
            )
            for rv, value, end in zip(rvs, values, ends, strict=True)
        ]
        self.initial = np.concatenate([np.ravel(value) for value in values]).astype(float)
        self.size = len(self.initial)

        self._in_values = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        for block in self.blocks:
            self._in_values[block.rv] = block.value
            if block.transform is not None:
                constrained = block.transform.backward(block.value, *block.rv.owner.inputs)
                self._in_values[block.rv] = self.in_values(constrained)

    @property
    def rvs(self) -> list[Variable]:
        return [block.rv for block in self.blocks]

    @cached_property
    def probe(self) -> np.ndarray:
        """A point off the initial one's zeros and symmetries, so near that nothing overflows."""
        steps = np.random.default_rng(0).uniform(0.5, 1.5, self.size)
        return self.initial + 1e-6 * steps * (1 + np.abs(self.initial))

    @property
    def labels(self) -> list[str]:
        """A name for each entry of θ, made of its coords where it has them."""
        labels = []
        for block in self.blocks:
            dims = self.model.named_vars_to_dims.get(block.name, ())
            coords = [self.model.coords.get(dim) or () for dim in dims]
            is_named = bool(dims) and tuple(map(len, coords)) == block.shape
            entries = (
                (", ".join(map(str, each)) for each in product(*coords))
                if is_named
                else range(block.size)
            )
            labels += [f"{block.value.name}[{entry}]" for entry in entries]
        return labels

    def untransformed(self, blocks: Collection[Block]) -> "Parameters":
        """Return the same layout, with some variables taken at their constrained values."""
        other = copy(self)
        other.blocks = [
            replace(block, value=block.rv.type(), transform=None) if block in blocks else block
            for block in self.blocks
        ]
        other._in_values = self._in_values | {
            b.rv: b.value for b in other.blocks if b.transform is None
        }
        return other

    def in_values(self, graph: Variable) -> Variable:
        """Rewrite a graph of the model's variables as a graph of their unconstrained values."""
        return rebuild([graph], self._in_values)[0]

    def at(self, graph: Variable, theta: np.ndarray) -> np.ndarray:
        """Evaluate a graph of the model's variables at one θ."""
        values = [block.value for block in self.blocks]
        program = Program.from_graph(values, inline([self.in_values(graph)]), uncompiled)
        return program(*(block.take(theta) for block in self.blocks))[0]

    def unconstrained(self, block: Block) -> Variable:
        """Return a variable's unconstrained value as a graph of the model's variables."""
        if block.transform is None:
            return block.rv
        return block.transform.forward(block.rv, *block.rv.owner.inputs)

    @property
    def is_continuous(self) -> bool:
        return all(block.value.dtype.startswith("float") for block in self.blocks)

    def require_continuous(self, purpose: str) -> None:
        for block in self.blocks:
            if not block.value.dtype.startswith("float"):
                raise ValueError(
                    f"'{block.name}' is a discrete free variable, and {purpose} needs gradients. "
                    "Marginalise it, for example with pm.Mixture."
                )

    def log_priors(self, others: Sequence[Variable]) -> list["ThetaFunction"]:
        """Return the log-density of each free variable, with no Jacobian, and of `others`."""
        model, wanted = self.model, [*self.rvs, *others]
        # Model.logp would derive every variable's, and a simulator has none.
        needed = set(ancestors(wanted))
        rvs = [rv for rv in model.basic_RVs if rv in needed]
        logps = transformed_conditional_logp(
            rvs,
            rvs_to_values={rv: model.rvs_to_values[rv] for rv in rvs},
            rvs_to_transforms={rv: model.rvs_to_transforms[rv] for rv in rvs},
            jacobian=False,
        )
        found = dict(zip(rvs, logps, strict=True))
        factors = [found[x] if x in found else model.replace_rvs_by_values([x])[0] for x in wanted]
        return [ThetaFunction(self, pt.sum(factor)) for factor in factors]

    def with_jacobians(self, log_priors: Sequence["ThetaFunction"]) -> list["ThetaFunction"]:
        """Turn `log_priors` into log-densities of θ."""
        densities = list(log_priors)
        for k, block in enumerate(self.blocks):
            if block.transform is not None:
                volume = block.transform.log_jac_det(block.value, *block.rv.owner.inputs)
                densities[k] = ThetaFunction(
                    self, densities[k].graph + self.in_values(volume).sum()
                )
        return densities


class ThetaFunction:
    """A graph of unconstrained values, as a function of a batch of θ vectors, one to a row."""

    def __init__(self, parameters: Parameters, graph: Variable) -> None:
        self.parameters = parameters
        self.graph = graph
        roots = set(ancestors([graph]))
        self._inputs = [block for block in parameters.blocks if block.value in roots]
        self._inputs = self._inputs or parameters.blocks[:1]
        used = sources(graph, [block.value for block in self._inputs])
        self.blocks = [block for block in self._inputs if block.value in used]
        self.index = positions(self._inputs)

    @cached_property
    def _function(self) -> ArrayFunction:
        return ArrayFunction([block.value for block in self._inputs], self.graph, {})

    def degree(self, blocks: Collection[Block]) -> float:
        return degree(self.graph, {block.value: 1 for block in blocks})

    def value(self, theta: np.ndarray) -> np.ndarray:
        return self._function.value(*self._split(theta))

    def value_and_pullback(
        self, theta: np.ndarray, cotangent: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the value, and the gradient of ⟨cotangent, value⟩ at the positions `index`."""
        value, *slopes = self._function.value_and_pullback(*self._split(theta), cotangent=cotangent)
        return value, _join(slopes)

    def derivatives(self, theta: np.ndarray, index: np.ndarray) -> np.ndarray:
        """Differentiate at one θ in each of the positions `index`, which give the first axis."""
        return self._function.pushforward(*self._split(theta), tangents=self._directions(index))

    def hessian(self, theta: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        """Return the Hessian of ⟨cotangent, value⟩ at one θ, over the positions `index`."""
        tangents = self._directions(self.index)
        return _join(
            self._function.curvature(*self._split(theta), cotangent=cotangent, tangents=tangents)
        )

    def _split(self, theta: np.ndarray) -> list[np.ndarray]:
        return [block.take(theta) for block in self._inputs]

    def _directions(self, index: np.ndarray) -> list[np.ndarray]:
        basis = np.zeros((len(index), self.parameters.size))
        basis[np.arange(len(index)), index] = 1
        return self._split(basis)


def _join(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
