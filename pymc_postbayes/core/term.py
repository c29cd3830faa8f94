"""The data term: a distribution or a loss, its data, and the predictors that link it to θ."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_postbayes.core import inputs
from pymc_postbayes.core.links import IDENTITY, Link, cancel_link, choose_link
from pymc_postbayes.core.parameters import Parameters, ThetaFunction
from pymc_postbayes.core.predictor import Predictor
from pymc_postbayes.core.recipe import Observation
from pymc_postbayes.core.rows import Column, Rows
from pymc_postbayes.core.shapes import mismatch, refuse_column
from pymc_postbayes.core.support import SMOOTH_FAMILIES, dissect, has_kink, split_checks
from pymc_postbayes.graphs.degree import degree
from pymc_postbayes.graphs.program import Program, evaluate
from pymc_postbayes.graphs.scalarise import NotElementwise, merge_stops, scalarise, unbroadcast
from pymc_postbayes.graphs.walk import inline, rebuild, sources


class NoDensity(ValueError):
    """The distribution has no density, or no smooth one on a fixed support around the data."""


class DataTerm:
    """One observed variable, as an `expression` for each row in placeholders.

    The expression is the log-density, or the user's loss. Where each row needs only its own entry
    of each array, it is a scalar graph for one row, and the term is `elementwise`; otherwise it is
    the vector of all rows. Missing rows hold a copy of another row, and have `counts` of zero.
    """

    def __init__(self, observation: Observation, parameters: Parameters) -> None:
        data = self._filled = self._begin(observation, parameters)
        self._whole_y = pt.tensor(dtype="float64", shape=(None,) * data.ndim)
        rows, conditions = split_checks(self._build_rows(), self._whole_y)
        if rows.type.shape == (1,) and data.size > 1:  # a joint density, with a needless axis
            rows = rows[0]
        self._read_data(data, rows.ndim)
        conditions = [self._on_data(condition) for condition in conditions]  # for the shape of y
        self._check_arguments(rows, conditions)

        stops = [unbroadcast(var) for var in observation.arguments]
        stops = [var for var in stops if sources(var, parameters.rvs)]
        if not observation.recipe.is_distribution or self.is_custom:
            named = [*parameters.rvs, *parameters.model.deterministics]
            stops = stops if observation.recipe.is_distribution else sources(rows, named)
            stops = merge_stops(rows, self._whole_y, stops)
        try:
            self._adopt_elementwise(rows, conditions, stops)
        except NotElementwise:
            self._adopt_arrays(rows, conditions, stops)
        self._require_free_variable(bool(sources(self.expression, list(self.predictors))))

    @cached_property
    def distribution(self) -> Variable | None:
        recipe = self.observation.recipe
        return recipe.template.outputs[0] if recipe.is_distribution else None

    @property
    def family(self) -> str:
        return self.observation.recipe.family

    @property
    def is_custom(self) -> bool:
        return self.distribution is not None and self.family == "CustomDist"

    @property
    def can_simulate(self) -> bool:
        """Whether values can be drawn, which a CustomDist with only a logp does not allow."""
        try:
            arguments = [
                pt.constant(self.parameters.at(x, self.parameters.probe))
                for x in self.observation.arguments
            ]
            evaluate(inline([self.observation.recipe.distribution(arguments)])[0])
        except Exception as error:  # any other fault is the simulator's, at these values
            return not isinstance(error, NotImplementedError)
        return True

    @property
    def discrete(self) -> bool:
        return self.distribution is not None and not self.distribution.dtype.startswith("float")

    @cached_property
    def kinked(self) -> bool:
        """Whether the expression has a corner in y or, for a loss, in the predictors."""
        if self.distribution is None:
            return has_kink(self.expression, list(self.predictors))
        if self.discrete or self.family in SMOOTH_FAMILIES:
            return False
        return has_kink(dissect(self.expression, self.y, discrete=False).interior, [self.y])

    def rows(self, expression: Variable, columns: Mapping[Variable, Column] | None = None) -> Rows:
        """Bind an expression in this term's placeholders, and in those of further `columns`."""
        return Rows(expression, self.predictors, {**self.columns, **(columns or {})})

    def column(self, columns: dict[Variable, Column], value: Any) -> Variable:
        """Add numbers to `columns`, and return their placeholder."""
        column = Column(np.asarray(value, float))
        shape = () if self.elementwise else column.value.shape
        slot = pt.tensor(dtype="float64", shape=shape)
        columns[slot] = column
        return slot

    def at(self, theta: np.ndarray) -> dict[Predictor, np.ndarray]:
        """Evaluate the predictors at one θ or a batch."""
        return {each: each.value(np.atleast_2d(theta)) for each in self.predictors.values()}

    def varies_by_row(self, predictor: Predictor) -> bool:
        return predictor.size > 1 and predictor.size % self.n_rows == 0

    def where_valid(self, loss: Variable) -> Variable:
        """Make a loss infinite where the distribution's parameters are out of range."""
        if not self.conditions:
            return loss
        return pt.switch(reduce(pt.and_, self.conditions), loss, np.inf)

    def distribution_parameters(self, columns: dict[Variable, Column]) -> list[Variable]:
        """Return the parameters of a plain, elementwise distribution, in placeholders."""
        node = self.observation.recipe.distribution(self.observation.arguments).owner
        leaves = dict(self._leaves)
        found = scalarise(node.op.dist_params(node), leaves, self._whole_y, self._stops)
        columns.update(
            {leaves[var]: self._data_column(var) for var in leaves.keys() - self._leaves}
        )
        return rebuild(found, self._unlinked)

    def evaluate(
        self,
        expression: Variable,
        theta: np.ndarray,
        columns: Mapping[Variable, Column] | None = None,
    ) -> np.ndarray:
        """Evaluate an expression once, at one θ."""
        rows = self.rows(expression, columns)
        program = Program.from_graph([*rows.slots, *rows.columns], inline([expression]))
        at = [predictor.value(theta[None])[0] for predictor in rows.predictors]
        return program(*at, *(column.value for column in rows.columns.values()))[0]

    def of_data(
        self, function: Callable[[Variable], Any], columns: dict[Variable, Column]
    ) -> Variable:
        """Apply a user's function to the data, and return the result in placeholders."""
        y = self._whole_y
        result = pt.as_tensor(function(y)).astype("float64")
        if sources(result, self.parameters.rvs):
            raise ValueError("it depends on a free variable")
        if result.ndim > y.ndim + (self.event_size > 1):
            raise ValueError(f"it returned {result.ndim} axes for data with {y.ndim}")
        if self.shape[1:] == (1,) and result.type.shape[1:] == (self.n_rows,) != (1,):
            raise ValueError(f"it broadcasts a vector against data of shape {self.shape}")
        self.parameters.at(self._on_data(result), self.parameters.initial)  # raises on a bad shape
        if not self.elementwise:
            return rebuild([result], {y: self._shaped(self.y)})[0]
        leaves = {y: self.y}
        try:
            [result] = scalarise(inline([result]), leaves, y, [])
        except NotElementwise:
            raise ValueError("it must treat each value of y on its own") from None
        del leaves[y]
        columns.update({slot: self._data_column(var) for var, slot in leaves.items()})
        return result

    def _begin(self, observation: Observation, parameters: Parameters) -> np.ndarray:
        self.observation = observation
        self.parameters = parameters
        self.name = observation.name
        self.predictors: dict[Variable, Predictor] = {}
        self.columns: dict[Variable, Column] = {}
        data = np.asarray(parameters.at(observation.data, parameters.initial), float)
        inputs.check_observations(data, self.name)
        return data

    def _require_free_variable(self, has_one: bool) -> None:
        if not has_one:
            raise ValueError(
                f"'{self.name}' does not depend on any free variable, so a loss on it does nothing."
            )

    def _build_rows(self) -> Variable:
        problem = NoDensity(
            f"'{self.name}' is a {self.family} with no log-density, which {self.observation.loss} "
            "needs. Use pb.MMD(), which needs only to simulate it."
        )
        if self.family == "Simulator":
            raise problem
        try:
            return self.observation.recipe.rows(self._whole_y, self.observation.arguments)
        except (NotImplementedError, RuntimeError) as error:
            raise problem from error
        except ValueError as error:
            raise self._mismatch(error) from error

    def _read_data(self, data: np.ndarray, row_ndim: int) -> None:
        if row_ndim > data.ndim or (row_ndim == 0 < data.ndim and self.distribution is None):
            raise ValueError(
                f"'{self.name}' must give one value for each row, but it gives {row_ndim} axes for "
                f"data of shape {data.shape}."
            )
        self.shape, self.event_shape = data.shape[:row_ndim], data.shape[row_ndim:]
        self.n_rows, self.event_size = int(np.prod(self.shape)), int(np.prod(self.event_shape))
        values = data.reshape((self.n_rows, self.event_size) if self.event_shape else -1)
        self.missing = np.isnan(values).reshape(self.n_rows, -1).any(axis=1)
        if self.missing.all():
            raise ValueError(f"'{self.name}' has no complete row: each has a missing value.")
        if self.missing.any():
            present = values[~self.missing]
            values = values.copy()
            values[self.missing] = (
                present.min(axis=0) if self.discrete else np.median(present, axis=0)
            )
        self.values, self._filled = values, values.reshape(data.shape)
        counts = inputs.frequencies(self.observation.counts, self.shape, self.name)
        self.counts = counts.ravel() * ~self.missing
        self.groups = inputs.per_row(self.observation.groups, self.shape, self.name)

    def _check_arguments(self, rows: Variable, conditions: list[Variable]) -> None:
        at, theta = self.parameters.at, self.parameters.probe
        refuse_column(self.name, self.shape, self.observation.arguments, self.parameters)
        try:
            values = at(self._on_data(rows), theta)
        except (ValueError, IndexError, AssertionError) as error:
            raise self._mismatch(error) from error
        if values.shape != self.shape:
            raise self._mismatch(f"together they broadcast to {values.shape}")
        for var in self.observation.arguments if not np.isfinite(values).all() else ():
            bad = ~np.isfinite(at(var, theta)) if var.dtype.startswith("float") else np.array(False)
            if bad.any() and not bad.all():
                raise ValueError(
                    f"A parameter of '{self.name}' is not finite at position {inputs.first(bad)}. "
                    "Look for missing or infinite covariates, and drop or impute those rows."
                )
        for condition in conditions:
            if not sources(condition, self.parameters.rvs) and not at(condition, theta).all():
                raise ValueError(f"'{self.name}' has a fixed parameter outside its valid range.")

    def _mismatch(self, cause: object) -> ValueError:
        return mismatch(self.name, self._filled.shape, cause)

    def _on_data(self, graph: Variable) -> Variable:
        return rebuild([graph], {self._whole_y: pt.constant(self._filled)})[0]

    def _adopt_elementwise(
        self, rows: Variable, conditions: list[Variable], stops: Sequence[Variable]
    ) -> None:
        if self.event_shape:
            raise NotElementwise
        leaves = {self._whole_y: pt.dscalar("y")}
        conditions = [var for var in conditions if sources(var, self.parameters.rvs)]
        expression, *conditions = scalarise([rows, *conditions], leaves, self._whole_y, stops)
        self.elementwise = True
        self.y = leaves.pop(self._whole_y)
        self.columns[self.y] = Column(self.values, self._data_graph())

        self._leaves, self._stops = leaves, stops
        self._unlinked: dict[Variable, Variable] = {}
        for var, slot in leaves.items():
            if not sources(var, self.parameters.rvs):
                self.columns[slot] = self._data_column(var)
                continue
            own = [c for c in conditions if sources(c, list(leaves.values())) == [slot]]
            link = IDENTITY
            if self.distribution is not None and degree(expression, {slot: 1}) > 2:
                link = choose_link(var, slot, own, self.parameters, self.is_custom)
            if link is not IDENTITY:
                conditions = [c for c in conditions if c not in own]
            linked = pt.dscalar()
            self._unlinked[slot] = link.inverse(linked)
            self._add_predictor(linked, var, link, self._per_row)
        self.expression, *self.conditions = rebuild([expression, *conditions], self._unlinked)

    def _adopt_arrays(
        self, rows: Variable, conditions: list[Variable], stops: Sequence[Variable]
    ) -> None:
        self.elementwise = False
        self.y = pt.tensor("y", dtype="float64", shape=self.values.shape)
        self.columns[self.y] = Column(self.values)
        replace = {self._whole_y: self._shaped(self.y)}
        for var in sources(rows, list(dict.fromkeys([*stops, *self.parameters.rvs]))):
            shape = self.parameters.at(var, self.parameters.initial).shape
            slot = pt.tensor(dtype="float64", shape=(int(np.prod(shape)),))
            self._add_predictor(slot, var, IDENTITY, pt.flatten)
            replace[var] = slot.reshape(shape)
        conditions = [var.all() for var in conditions if sources(var, self.parameters.rvs)]
        graphs = rebuild([rows.ravel(), *conditions], replace)
        # What remains of the model's variables is used only for its shape, or is observed.
        for var in set(ancestors(graphs)).intersection(self.parameters.model.basic_RVs):
            replace[var] = pt.constant(self.parameters.at(var, self.parameters.initial))
        self.expression, *self.conditions = rebuild([rows.ravel(), *conditions], replace)

    def _add_predictor(
        self, slot: Variable, var: Variable, link: Link, flatten: Callable[[Variable], Variable]
    ) -> None:
        var = var.astype("float64")
        in_values = self.parameters.in_values(var)
        linked = cancel_link(link, in_values, self.parameters)
        linked = link.forward(in_values) if linked is None else linked
        function = ThetaFunction(self.parameters, flatten(linked))
        self.predictors[slot] = Predictor(
            flatten(link.forward(var)), function, link is not IDENTITY
        )

    def _data_graph(self) -> Variable | None:
        return None if self.missing.any() else self.observation.data.astype("float64").ravel()

    def _data_column(self, var: Variable) -> Column:
        # A column may use the shape of y, though not its values.
        [var] = rebuild([var], {self._whole_y: self.observation.data.astype("float64")})
        graph = self._per_row(var if var.dtype == "bool" else var.astype("float64"))
        return Column.from_graph(graph, self.parameters)

    def _per_row(self, var: Variable) -> Variable:
        """Flatten to one entry for each row, or to a single entry that all rows share."""
        if all(var.type.broadcastable):
            return var.dimshuffle("x")
        if len(self.shape) == 1:
            return var.ravel() if var.ndim > 1 else var
        return pt.broadcast_to(var, self.observation.data.shape).ravel()

    def _shaped(self, y: Variable) -> Variable:
        return y if self.values.shape == self._filled.shape else y.reshape(self._filled.shape)
