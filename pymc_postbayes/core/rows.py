"""A function with one value for each row of data, evaluated at given predictors."""

from collections.abc import Collection, Mapping
from copy import copy
from itertools import compress
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import graph_inputs, toposort
from scipy import sparse

from pymc_postbayes.core.differences import central_differences
from pymc_postbayes.core.parameters import Block, Parameters
from pymc_postbayes.core.predictor import Matrix, Predictor, dense
from pymc_postbayes.core.sums import add_gram, weighted, weighted_sum
from pymc_postbayes.graphs.calculus import ArrayFunction, ScalarFunction
from pymc_postbayes.graphs.degree import degree
from pymc_postbayes.graphs.program import Program
from pymc_postbayes.graphs.smoothing import Smooth, on_arrays
from pymc_postbayes.graphs.walk import dependents, is_constant, rebuild, sources

_STEP = 1e-7
_MAX_MERGED = 10**5  # rows, beyond which sorting them costs more than it may save


class Column:
    """Data that a row function reads: numbers, and the graph that they came from, if any."""

    def __init__(self, value: Any, graph: Variable | None = None) -> None:
        self.value = np.asarray(value)
        self.graph = graph

    @classmethod
    def from_graph(cls, graph: Variable, parameters: Parameters) -> "Column":
        return cls(parameters.at(graph, parameters.initial), graph)


class Rows:
    """An `expression` in placeholders, each of which stands for a predictor or a column.

    A scalar expression describes one row. Its columns broadcast as (node, batch, row), and its
    value is the mean over any quadrature nodes. Otherwise the expression is the vector of all rows.
    Predictors are passed as a mapping from each `Predictor` to an array of shape (batch, size).
    """

    def __init__(
        self,
        expression: Variable,
        predictors: Mapping[Variable, Predictor],
        columns: Mapping[Variable, Column],
    ) -> None:
        used = set(graph_inputs([expression]))
        self.expression = expression
        self.elementwise = expression.ndim == 0
        self.slots = {slot: predictor for slot, predictor in predictors.items() if slot in used}
        self.predictors = list(self.slots.values())
        self.columns = {slot: column for slot, column in columns.items() if slot in used}
        self._batched: dict[Variable, np.ndarray] = {}
        self._functions: dict[tuple[Variable, ...], Any] = {}
        self._is_fused = False
        self.work = 0

    @property
    def _function(self) -> Any:
        key = tuple(self._batched)
        if key not in self._functions:
            kind = ScalarFunction if self.elementwise else ArrayFunction
            values = {slot: column.value for slot, column in self.columns.items()}
            function = kind(list(self.slots), self.expression, values, key)
            self._functions[key] = function.fused() if self._is_fused else function
        return self._functions[key]

    @property
    def blocks(self) -> list[Block]:
        """The free variables that the rows depend on."""
        used = sources(self.expression, list(self.slots))
        return list(dict.fromkeys(b for slot in used for b in self.slots[slot].function.blocks))

    @property
    def n_nodes(self) -> int:
        """How many quadrature nodes each row sums over."""
        values = [column.value for column in self.columns.values()]
        is_nodal = [self.elementwise and value.ndim == 3 for value in values]
        return min((len(value) for value in compress(values, is_nodal)), default=1)

    def n_entries(self, term: Any) -> int:
        """Return about how many numbers an evaluation at one θ works on at a time."""
        return max(term.values.size * self.n_nodes, self.work)

    def degree(self, blocks: Collection[Block]) -> float:
        given = {slot: each.function.degree(blocks) for slot, each in self.slots.items()}
        return degree(self.expression, given)

    def rebound(self, values: Mapping[Variable, np.ndarray]) -> Self:
        """Return the same function with other numbers in some columns."""
        other = copy(self)
        other._functions = {tuple(self._batched): self._function.rebound(values)}
        other.columns = {
            slot: Column(values[slot]) if slot in values else column
            for slot, column in self.columns.items()
        }
        return other

    def with_expression(self, expression: Variable, columns: dict[Variable, Column]) -> Self:
        """Return rows of the same kind and predictors, with another expression."""
        other = copy(self)
        other.expression, other.columns, other._functions = expression, columns, {}
        return other

    def with_predictors(self, predictors: list[Predictor]) -> Self:
        """Return the same rows, with their predictors in other forms."""
        other = copy(self)
        other.slots, other.predictors = dict(zip(self.slots, predictors, strict=True)), predictors
        return other

    def computed_by(self, function: Any) -> Self:
        """Return the same rows, with a stand-in for their ScalarFunction that holds the columns."""
        other = self.with_expression(self.expression, {})
        other._functions[()] = function
        return other

    def fused(self) -> Self:
        """Return the same rows, compiled for a long job."""
        other = self.with_expression(self.expression, self.columns)
        other._is_fused = True
        return other

    def given(self, inputs: Mapping[Variable, np.ndarray]) -> Self:
        """Return the rows with a batch of values, along a first axis, for some columns."""
        own = {slot: value for slot, value in inputs.items() if slot in self.columns}
        if not own:
            return self
        other = copy(self)
        other._batched = self._batched | own
        return other

    def weighing(self, weights: np.ndarray) -> Self:
        """Return the rows under given row weights, which matter only if rows come in pairs."""
        return self

    def distinct(self, weights: np.ndarray) -> tuple["Rows", np.ndarray]:
        """Merge rows that are the same function of θ, as tied counts are, adding their weights."""
        own = {slot: c.value for slot, c in self.columns.items() if c.value.size > 1}
        is_shared = all(predictor.size == 1 for predictor in self.predictors)
        if (
            not (self.elementwise and is_shared and own)
            or self.n_nodes > 1
            or len(weights) > _MAX_MERGED
        ):
            return self, weights
        table = np.column_stack(list(own.values()))
        _, first, group = np.unique(table, axis=0, return_index=True, return_inverse=True)
        merged = self.rebound({slot: value[first] for slot, value in own.items()})
        return merged, np.bincount(group.ravel(), weights)

    def folded(self) -> "Rows":
        """Return the rows with all that does not depend on θ worked out, for a smaller graph."""
        if not self.elementwise:
            return self
        varying = dependents([self.expression], self.slots)
        used = (
            var
            for node in toposort([self.expression])
            if node.outputs[0] in varying
            for var in node.inputs
        )
        fixed = [var for var in dict.fromkeys(used) if var not in varying and not is_constant(var)]
        values = Program.from_graph(list(self.columns), fixed)(
            *(c.value for c in self.columns.values())
        )
        slots = {var: var.type() for var in fixed}
        columns = {
            slots[var]: Column(value.astype(var.dtype))
            for var, value in zip(fixed, values, strict=True)
        }
        return self.with_expression(rebuild([self.expression], slots)[0], columns)

    def graph(self, inputs: Mapping[Variable, Variable] | None = None) -> Variable:
        """Return the vector of rows as a graph of the model's variables, and of any `inputs`."""
        outer = {slot: predictor.graph for slot, predictor in self.slots.items()}
        for slot, column in self.columns.items():
            value = (
                column.value[:, 0] if self.elementwise and column.value.ndim == 3 else column.value
            )
            outer[slot] = pt.constant(value) if column.graph is None else column.graph
        outer |= {slot: var for slot, var in (inputs or {}).items() if slot in outer}
        if not self.elementwise:
            outer = {slot: pt.specify_shape(var, slot.type.shape) for slot, var in outer.items()}
            return rebuild([self.expression], outer)[0]
        for node in toposort([self.expression]):
            if isinstance(node.op, Smooth):
                outer[node.outputs[0]] = on_arrays(*vectorize_graph(node.inputs, outer))
        rows = vectorize_graph(self.expression, outer)
        return rows.mean(axis=0) if rows.ndim == 2 else rows

    def values(self, at: Mapping[Predictor, np.ndarray]) -> np.ndarray:
        return _over_nodes(self._function.value(*self._arguments(at)))

    def slopes(self, at: Mapping[Predictor, np.ndarray]) -> list[np.ndarray]:
        """For one row's expression, return its derivative in each predictor."""
        return [_over_nodes(x) for x in self._function.value_and_gradient(*self._arguments(at))[1:]]

    def curvatures(self, at: Mapping[Predictor, np.ndarray]) -> list[list[np.ndarray]]:
        """For one row's expression, return its second derivatives in the predictors."""
        x, rows = self._arguments(at), []
        slopes = self.slopes(at) if any(each.is_linked for each in self.predictors) else []
        for i, predictor in enumerate(self.predictors):
            if not predictor.is_linked:
                rows.append([_over_nodes(entry) for entry in self._function.hessian_row(i, *x)])
                continue
            # A log or logit has no units, so a fixed step suits it. Differencing spares a large
            # graph, and special functions of which PyTensor has no second derivative.
            moved = self.slopes({**at, predictor: x[i] + _STEP})
            with np.errstate(invalid="ignore"):
                rows.append([(new - old) / _STEP for new, old in zip(moved, slopes, strict=True)])
        return [
            [
                rows[j][i] if left.is_linked and not right.is_linked else rows[i][j]
                for j, right in enumerate(self.predictors)
            ]
            for i, left in enumerate(self.predictors)
        ]

    def total(
        self, at: Mapping[Predictor, np.ndarray], weights: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the weighted sum over rows, and its gradient in each predictor."""
        arguments = self._arguments(at)
        if not self.elementwise:
            rows, *slopes = self._function.value_and_pullback(*arguments, cotangent=weights)
            return weighted_sum(rows, weights), slopes
        rows, *slopes = map(_over_nodes, self._function.value_and_gradient(*arguments))
        return weighted_sum(rows, weights), [
            weighted_sum(slope, weights)[:, None] if x.shape[1] == 1 else weighted(slope, weights)
            for x, slope in zip(arguments, slopes, strict=False)
        ]

    def add_hessian(
        self,
        hessian: np.ndarray,
        theta: np.ndarray,
        at: Mapping[Predictor, np.ndarray],
        weights: np.ndarray,
    ) -> None:
        """Add the weighted sum's Hessian at one θ, with the predictors taken as linear there."""
        if self.elementwise:
            add_gram(hessian, theta, self.predictors, self.curvatures(at), weights[0])
            return
        index, tangents = self._tangents(theta)
        slopes = self._differences(at, tangents, weights)[1]
        block = sum(t @ np.transpose(slope) for t, slope in zip(tangents, slopes, strict=True))
        hessian[np.ix_(index, index)] += (block + np.transpose(block)) / 2

    def row_gradients(self, theta: np.ndarray, at: Mapping[Predictor, np.ndarray]) -> np.ndarray:
        """Return each row's gradient at one θ, as an array of shape (row, len(θ))."""
        n_rows = self.values(at).shape[1]
        gradients = np.zeros((n_rows, len(theta)))
        for index, part in self.summed_gradients(theta, at, sparse.eye_array(n_rows, format="csr")):
            gradients[:, index] += dense(part)
        return gradients

    def summed_gradients(
        self, theta: np.ndarray, at: Mapping[Predictor, np.ndarray], summing: Any
    ) -> list[tuple[np.ndarray, Matrix]]:
        """Return sums of the rows' gradients, in parts that each cover some positions of θ.

        Each row of the sparse matrix `summing` gives one sum.
        """
        if not self.elementwise:
            index, tangents = self._tangents(theta)
            along = self._differences(at, tangents, np.ones_like(self.values(at)))[0]
            return [(index, summing @ along.T)]
        parts = []
        for predictor, slope in zip(self.predictors, self.slopes(at), strict=True):
            scaled = summing @ sparse.diags_array(np.broadcast_to(slope, (1, summing.shape[1]))[0])
            scaled = scaled.sum(axis=1)[:, None] if predictor.size == 1 else scaled
            parts.append((predictor.index, scaled @ predictor.jacobian(theta)))
        return parts

    def _differences(
        self, at: Mapping[Predictor, np.ndarray], tangents: list[np.ndarray], weights: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        is_quadratic = degree(self.expression, dict.fromkeys(self.slots, 1)) <= 2
        entries = max(self.work, *(column.value.size for column in self.columns.values()))
        pullback, x = self._function.value_and_pullback, self._arguments(at)
        return central_differences(pullback, x, tangents, weights, is_quadratic, entries)

    def _arguments(self, at: Mapping[Predictor, np.ndarray]) -> list[np.ndarray]:
        return [*(at[predictor] for predictor in self.predictors), *self._batched.values()]

    def _tangents(self, theta: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        index = np.unique(np.concatenate([predictor.index for predictor in self.predictors]))
        tangents = [np.zeros((len(index), predictor.size)) for predictor in self.predictors]
        for tangent, predictor in zip(tangents, self.predictors, strict=True):
            tangent[np.searchsorted(index, predictor.index)] = dense(predictor.jacobian(theta)).T
        return index, tangents


class PairedRows(Rows):
    """Rows that are each a weighted mean over pairs, and so depend on the row weights too."""

    def __init__(
        self,
        expression: Variable,
        predictors: Mapping[Variable, Predictor],
        columns: Mapping[Variable, Column],
        weights: Variable,
    ) -> None:
        super().__init__(expression, predictors, columns)
        self.weights_slot = weights

    def weighing(self, weights: np.ndarray) -> Self:
        return self.given({self.weights_slot: weights})

    def summed_gradients(
        self, theta: np.ndarray, at: Mapping[Predictor, np.ndarray], summing: Any
    ) -> list[tuple[np.ndarray, Matrix]]:
        # A row is the second of its pairs as well.
        return super().summed_gradients(theta, at, 2 * summing)


def _over_nodes(values: np.ndarray) -> np.ndarray:
    return values.mean(axis=0) if values.ndim == 3 else values
