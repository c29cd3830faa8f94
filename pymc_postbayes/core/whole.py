"""A data term whose loss is built from its arguments, and not from a log-density."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_postbayes.core.links import IDENTITY
from pymc_postbayes.core.parameters import Parameters
from pymc_postbayes.core.recipe import Observation
from pymc_postbayes.core.rows import Column
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.graphs.walk import rebuild, sources


class WholeTerm(DataTerm):
    """A term in whole arrays, whose predictors are the free variables themselves.

    `arguments` are the observation's, in the predictors' placeholders, and `variables` gives each
    free variable in its own.
    """

    kinked = False

    def __init__(self, observation: Observation, parameters: Parameters, row_ndim: int) -> None:
        self._read_data(self._begin(observation, parameters), row_ndim)
        self.elementwise, self.conditions = False, []
        self.y = pt.tensor("y", dtype="float64", shape=self.values.shape)
        self.columns[self.y] = Column(self.values)

        model = parameters.model
        seen = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        arguments = rebuild(observation.arguments, seen)
        used = {rv for argument in arguments for rv in sources(argument, parameters.rvs)}
        self.variables: dict[Variable, Variable] = {}
        constants = {}
        for rv in set(ancestors(arguments, blockers=parameters.rvs)).intersection(parameters.rvs):
            constants[rv] = pt.constant(parameters.at(rv, parameters.initial))
        for rv in filter(used.__contains__, parameters.rvs):
            slot = pt.tensor(dtype="float64", shape=(constants[rv].data.size,))
            self._add_predictor(slot, rv, IDENTITY, pt.flatten)
            self.variables[rv] = slot.reshape(constants[rv].data.shape).astype(rv.dtype)
        self.arguments = rebuild(arguments, constants | self.variables)
        self._require_free_variable(bool(self.predictors))

    @property
    def index(self) -> np.ndarray:
        """The positions in θ that the term depends on."""
        return np.unique(np.concatenate([each.index for each in self.predictors.values()]))

    @staticmethod
    def array(columns: dict[Variable, Column], value: np.ndarray, n_fixed: int = 0) -> Variable:
        """Add a column, of whose shape only the first axes are part of the graph.

        Graphs that differ only in the other lengths then share their derived programs.
        """
        column = Column(np.asarray(value, float))
        shape = column.value.shape
        slot = pt.tensor(shape=[n if k < n_fixed or n == 1 else None for k, n in enumerate(shape)])
        columns[slot] = column
        return slot
