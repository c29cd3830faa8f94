"""What every loss provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from pytensor.graph.basic import Variable

from pymc_postbayes.core.density import Density
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import Parameters
from pymc_postbayes.core.recipe import Observation
from pymc_postbayes.core.rows import Column, Rows
from pymc_postbayes.core.term import DataTerm


@dataclass(frozen=True)
class Bound:
    """A loss on one term: an expression for the rows, and the further columns that it reads.

    `weight` is an expression for each row's weight, if the loss has its own. `settings` are the
    numbers that the loss chose from the data, for the record.
    """

    term: DataTerm
    expression: Variable
    columns: dict[Variable, Column] = field(default_factory=dict)
    weight: Variable | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    work: int = 0
    """How many numbers one evaluation handles at a time, if that is not the size of the data."""
    takes_other_data: bool = True
    """Whether the expression is still the loss when y is replaced."""
    start: Any = None
    """A θ near the loss's minimum, if building the loss found one."""
    curvature: Callable[[np.ndarray], np.ndarray] | None = None
    """The summed loss's Hessian at θ in expectation under the model, if that is known."""
    needs_guard: bool = True
    """Whether a bootstrap should keep any guard that calibration gives the loss."""
    is_local: bool = False
    """Whether the loss holds only near `start`, which a search of its own has chosen."""

    def resample(self, weights: np.ndarray, rng: np.random.Generator) -> dict[Variable, np.ndarray]:
        """Return the columns that are drawn afresh with each vector of bootstrap weights."""
        return {}

    def statistics(self, weights: np.ndarray) -> np.ndarray:
        """Return the few numbers through which each vector of weights enters `resample`."""
        return np.empty((len(weights), 0))

    def rows(self, rate: Any = 1.0) -> Rows:
        """Return the rows times `rate`, and infinite where the parameters are invalid."""
        columns = dict(self.columns)
        scaled = self.term.column(columns, rate) * self.expression
        rows = self.term.rows(self.term.where_valid(scaled), columns)
        rows.work = self.work
        return rows

    def weights(self, theta: np.ndarray) -> np.ndarray | None:
        if self.weight is None:
            return None
        weights = np.ravel(self.term.evaluate(self.weight, theta, self.columns))
        return np.broadcast_to(weights / max(np.nanmax(weights), 1), self.term.n_rows)


class Loss(ABC):
    """A loss that takes the place of a data term's negative log-likelihood."""

    has_measurement_error: ClassVar[bool] = False
    needs_normaliser: ClassVar[bool] = False
    """Whether a CustomDist's log-density must be taken as normalised."""

    @property
    def default_rate(self) -> Any:
        return "auto"

    @property
    def follows_model(self) -> bool:
        """Whether the loss treats every row alike, relative to that row's own distribution."""
        return True

    @property
    def sums_over_rows(self) -> bool:
        return True

    def read(
        self, observation: Observation, parameters: Parameters
    ) -> tuple[DataTerm, Density | None]:
        """Return an observed variable in the form that the loss works on, and its `density`."""
        term = DataTerm(observation, parameters)
        return term, self.density(term)

    def needs_pilot(self, term: DataTerm) -> bool:
        """Say whether the loss itself, apart from its learning rate, depends on a robust fit."""
        return False

    def density(self, term: DataTerm) -> Density | None:
        """Analyse the term's distribution, and refuse it if the loss is not valid there."""
        # Only PyMC's own log-densities are known to be normalised.
        normalised = self.needs_normaliser or not term.is_custom
        density = Density(term, getattr(self, "support", None), normalised)
        self.check(density)
        return density

    def check(self, density: Density) -> None:  # noqa: B027
        """Raise a ValueError that names the cause, if the loss is not valid for this density."""

    def fit(self, term: DataTerm, prior: Objective) -> Bound:
        """Build a loss that has no `density`, and so no pilot but one of its own."""
        return self.bind(term, None, None)

    @abstractmethod
    def bind(self, term: DataTerm, density: Any, reference: Any) -> Bound:
        """Build the loss on a term, given its `Density` and, if it needs a pilot, a `Reference`."""
