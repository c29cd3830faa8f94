"""Values and derivatives of a graph, for a batch of inputs at once.

Deriving a graph costs more than running it, so derived programs are cached by structure: a second
model of the same form reuses them, whatever its data.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cache, lru_cache
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import grad, pullback, pushforward
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import graph_inputs

from pymc_postbayes.graphs.fusion import fuse
from pymc_postbayes.graphs.program import Program, evaluate
from pymc_postbayes.graphs.walk import inline, vectorised

# From (varying inputs, output) to (the program's further inputs, its outputs).
type Derivation = Callable[[list[Variable], Variable], tuple[list[Variable], list[Variable]]]

_UNBATCHED = slice(0)
_FEW, _LONG_PROGRAM = 100, 400
_SMALL_CONSTANT = 8  # shapes and axes, which vectorising has to see
# Multiplying out a bracket turns an exact residual into a difference of large numbers.
_RISKY = ("local_greedy_distributor",)


def simplified_derivative(output: Variable, wrt: Variable) -> Variable:
    """Return `derivative` in a short form, which keeps higher derivatives of it small."""
    roots = [
        wrt,
        *(
            var
            for var in graph_inputs([output])
            if var is not wrt and not isinstance(var, Constant)
        ),
    ]
    return _simplified_derivative(FrozenFunctionGraph.from_io(roots, [output])).bind(roots)[0]


@lru_cache(maxsize=256)
def _simplified_derivative(graph: FrozenFunctionGraph) -> FrozenFunctionGraph:
    roots = [var.type() for var in graph.inputs]
    return FrozenFunctionGraph.from_io(
        roots, simplify([derivative(graph.bind(roots)[0], roots[0])])
    )


def derivative(output: Variable, wrt: Variable | list[Variable]) -> Any:
    """Differentiate the sum of `output`; the result is zero where it does not depend on `wrt`."""
    total = output.sum() if output.ndim else output
    return grad(total, wrt, disconnected_inputs="ignore", return_disconnected="zero")


class _Function:
    """A graph of some varying inputs, with the values of all its other inputs.

    The `passive` inputs vary too, and are passed last, but nothing is differentiated in them.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        output: Variable,
        fixed: Mapping[Variable, Any],
        passive: Sequence[Variable] = (),
    ) -> None:
        self._n_passive, inputs = len(passive), [*inputs, *passive]
        [output] = inline([output], inputs)
        others = [
            var
            for var in graph_inputs([output], blockers=inputs)
            if var not in inputs and (var in fixed or _is_data(var))
        ]
        self._values = {var: fixed[var] if var in fixed else evaluate(var) for var in others}
        self._graph = FrozenFunctionGraph.from_io([*inputs, *others], [output])
        self._programs: dict[Any, Program] = {}
        self._is_fused = False

    def fused(self) -> Self:
        """Return the same function, compiled for a long job."""
        other = self.rebound({})
        other._is_fused = True
        return other

    def rebound(self, fixed: Mapping[Variable, Any]) -> Self:
        """Return the same function with other values for some fixed inputs."""
        other = copy(self)
        other._values = {var: fixed.get(var, value) for var, value in self._values.items()}
        other._programs = {}
        return other

    def _derived(self, derive: Derivation, batched: slice | None) -> Program:
        return _derive(self._graph, self._n_passive, len(self._values), derive, batched)

    def _program(self, derive: Derivation, batched: slice | None) -> Program:
        key = derive, batched
        if key not in self._programs:
            program = self._derived(derive, batched).given(dict(enumerate(self._values.values())))
            self._programs[key] = (
                fuse(program) if self._is_fused and batched != _UNBATCHED else program
            )
        return self._programs[key]


class ScalarFunction(_Function):
    """A function of scalars, applied to arrays that broadcast against each other."""

    def value(self, *x: np.ndarray) -> np.ndarray:
        return self._program(_value, None)(*x)[0]

    def value_and_gradient(self, *x: np.ndarray) -> list[np.ndarray]:
        """Return the value, then each partial derivative."""
        return self._program(_value_and_gradient, None)(*x)

    def hessian_row(self, position: int, *x: np.ndarray) -> list[np.ndarray]:
        """Return the gradient of the partial derivative in one input."""
        return self._program(_hessian_row(position), None)(*x)


class ArrayFunction(_Function):
    """A function of arrays. Results, and arguments unless noted, have a leading batch axis."""

    def value(self, *x: np.ndarray) -> np.ndarray:
        return self._run(_value, x, ())[0]

    def value_and_pullback(self, *x: np.ndarray, cotangent: np.ndarray) -> list[np.ndarray]:
        """Return the value, then the gradient of ⟨cotangent, value⟩ in each input."""
        return self._run(_value_and_pullback, (*x, cotangent), ())

    def pushforward(self, *x: np.ndarray, tangents: Sequence[np.ndarray]) -> np.ndarray:
        """Return the derivative at one unbatched point along a batch of directions."""
        return self._run(_pushforward, tangents, x)[0]

    def curvature(
        self, *x: np.ndarray, cotangent: np.ndarray, tangents: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Multiply a batch of directions by the Hessian of ⟨cotangent, value⟩ at one point."""
        return self._run(_curvature, tangents, (*x, cotangent))

    def _run(
        self, derive: Derivation, batch: Sequence[np.ndarray], single: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        size = max(len(x) for x in batch)
        if size == 1:
            results = self._program(derive, _UNBATCHED)(*single, *(x[0] for x in batch))
            return [x[None] for x in results]
        batch = [x if len(x) == size else np.broadcast_to(x, (size, *x.shape[1:])) for x in batch]
        # Vectorising a long gradient can take minutes, which a few entries would never repay.
        is_few = derive is _value_and_pullback and size <= _FEW
        if is_few and len(self._derived(derive, _UNBATCHED).steps) > _LONG_PROGRAM:
            alone = self._program(derive, _UNBATCHED)
            return list(map(np.array, zip(*map(alone, *batch), strict=True)))
        results = self._program(derive, slice(len(single), None))(*single, *batch)
        return [x if len(x) == size else np.broadcast_to(x, (size, *x.shape[1:])) for x in results]


def _is_data(var: Variable) -> bool:
    if isinstance(var, Constant):
        return isinstance(var.data, np.ndarray) and var.data.size > _SMALL_CONSTANT
    return isinstance(var, SharedVariable)


@lru_cache(maxsize=512)
def _derive(
    graph: FrozenFunctionGraph,
    n_passive: int,
    n_fixed: int,
    derive: Derivation,
    batched: slice | None,
) -> Program:
    roots = [var.type() for var in graph.inputs]
    varying, fixed = roots[: len(roots) - n_fixed], roots[len(roots) - n_fixed :]
    active = varying[: len(varying) - n_passive]
    [output] = graph.bind(roots)
    if batched is None:
        [output] = simplify([output])  # first, so that the stable form is what is differentiated
    further, outputs = derive(active, output)
    inputs = [*varying, *further]
    if batched is None:
        return Program.from_graph([*fixed, *inputs], simplify(outputs))
    outputs = inline(outputs)
    if batched == _UNBATCHED:
        return Program.from_graph([*fixed, *inputs], outputs)
    outputs = rewrite_graph(outputs, include=("merge",), clone=True)
    inputs[batched], outputs = vectorised(outputs, inputs[batched])
    return Program.from_graph([*fixed, *inputs], outputs)


def simplify(outputs: list[Variable]) -> list[Variable]:
    """Return shorter, numerically stable forms of graphs, on the same inputs."""
    return rewrite_graph(outputs, include=("canonicalize", "stabilize"), exclude=_RISKY, clone=True)


def _value(x: list[Variable], f: Variable) -> tuple[list[Variable], list[Variable]]:
    return [], [f]


def _value_and_gradient(x: list[Variable], f: Variable) -> tuple[list[Variable], list[Variable]]:
    return [], [f, *derivative(f, x)]


@cache
def _hessian_row(position: int) -> Derivation:
    return lambda x, f: ([], derivative(simplified_derivative(f, x[position]), x))


def _value_and_pullback(x: list[Variable], f: Variable) -> tuple[list[Variable], list[Variable]]:
    cotangent = f.type()
    return [cotangent], [f, *pullback(f, x, cotangent, disconnected_inputs="ignore")]


def _pushforward(x: list[Variable], f: Variable) -> tuple[list[Variable], list[Variable]]:
    tangents = [var.type() for var in x]
    return tangents, [pushforward(f, x, tangents, disconnected_outputs="ignore")]


def _curvature(x: list[Variable], f: Variable) -> tuple[list[Variable], list[Variable]]:
    cotangent, tangents = f.type(), [var.type() for var in x]
    slopes = pullback(f, x, cotangent, disconnected_inputs="ignore")
    along = pt.add(
        *((slope * tangent).sum() for slope, tangent in zip(slopes, tangents, strict=True))
    )
    return [cotangent, *tangents], derivative(along, x)
