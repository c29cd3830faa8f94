"""The true log-density of a term's rows, whatever loss they were fitted by."""

import numpy as np

from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.diagnostics.fitted import over_draws
from pymc_postbayes.losses.density_power import DensityPower
from pymc_postbayes.losses.log_loss import LogLoss


class NoLogScore(ValueError):
    """The term has no normalised density. The message says why."""


class LogDensity:
    """Evaluates a term's normalised log-density at a batch of θ."""

    def __init__(self, term: DataTerm) -> None:
        if term.distribution is None:
            raise NoLogScore(f"'{term.name}' is a loss with no distribution, so it has no score.")
        self.term = with_expression(term)
        if self.term.is_custom and term.observation.loss != LogLoss():
            _check_normalised(self.term)
        self._rows = self.term.rows(self.term.where_valid(-self.term.expression))

    def __call__(self, theta: np.ndarray, y: np.ndarray | None = None) -> np.ndarray:
        """Score the data, or a data set `y` for each θ. The result has shape (row, draw)."""
        term, rows = self.term, self._rows
        values = over_draws(
            term,
            theta,
            lambda at, part: -rows.given({} if y is None else {term.y: y[part]}).values(at),
        )
        values[np.isnan(values)] = -np.inf
        return values


def with_expression(term: DataTerm) -> DataTerm:
    """Return a term with its log-density, which a loss that only simulates it has not read."""
    if hasattr(term, "expression"):
        return term
    problem = NoLogScore(f"'{term.name}' has no log-density for each row, so it has no log score.")
    try:
        other = DataTerm(term.observation, term.parameters)
    except ValueError as error:
        raise problem from error
    if other.shape != term.shape:
        raise problem
    return other


def _check_normalised(term: DataTerm) -> None:
    if term.event_size > 1 and term.can_simulate:
        return
    try:
        DensityPower().density(term)  # which integrates it
    except ValueError as error:
        raise NoLogScore(
            f"The density of '{term.name}' is not known to integrate to 1, so it has no log score. "
            "Add the normalising constant to its logp."
        ) from error
