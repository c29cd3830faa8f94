"""A distribution of scalar rows as probabilities on fixed values, where it has a log-density.

That covers mixtures, and ordinal, zero-inflated and censored data, whose draws jump as θ moves.
"""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy import special

from pymc_postbayes.core.density import LOG_FLOOR
from pymc_postbayes.core.rows import Column
from pymc_postbayes.graphs.forward import resize
from pymc_postbayes.graphs.walk import is_random, rebuild, sources
from pymc_postbayes.simulation.replicates import SimulatedTerm

_MARGIN = 2  # bandwidths beyond the values that were simulated


@dataclass(frozen=True)
class Masses:
    """`logp` of shape (node, row), as a graph of the `values` and of the term's predictors.

    A continuous distribution lies between the `ends`, and may have a point mass at each.
    """

    term: SimulatedTerm
    values: Variable
    logp: Variable
    ends: np.ndarray

    @classmethod
    def of(cls, term: SimulatedTerm, is_alike: bool) -> "Masses | None":
        recipe = term.observation.recipe
        if recipe.is_users or term.event_shape or len(term.shape) != 1:
            return None
        n_rows = 1 if is_alike else term.n_rows
        values = pt.tensor(shape=(None, n_rows))
        rv = recipe.distribution(term.arguments)
        # PyMC repeats a log-density for all rows. Cutting them to one fails if a parameter has all.
        options = (_logp(term, rv, values, size) for size in [(1,)] * is_alike + [None])
        if (logp := next((each for each in options if each is not None), None)) is None:
            return None
        ends: list = [0 if term.family == "Hurdle" else -np.inf, np.inf]
        if term.family == "Censored":
            limits = rv.owner.inputs[1:]
            if any(sources(limit, list(term.predictors)) for limit in limits):
                return None
            ends = [term.evaluate(limit, term.parameters.probe) for limit in limits]
        by_row = np.array([np.broadcast_to(end, term.n_rows) for end in ends], float)
        return cls(term, values, logp, by_row[:, :n_rows])

    def span(self, simulated: np.ndarray, unit: np.ndarray) -> np.ndarray:
        """Return each row's lowest and highest value worth a node."""
        low, high = simulated.min(axis=0) - _MARGIN * unit, simulated.max(axis=0) + _MARGIN * unit
        if simulated.min() >= 0:
            low = np.maximum(low, 0)
        if simulated.max() <= 1:
            high = np.minimum(high, 1)
        return np.clip([low, high], *self.ends)

    def rule(
        self, simulated: np.ndarray, unit: np.ndarray, size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return values around those `simulated`, and the length that each one stands for.

        Counts are taken one by one. Otherwise the nodes are Gauss and Legendre's, thinned in the
        tails, and crowded towards zero, where a density may be unbounded.
        """
        low, high = self.span(simulated, unit)
        if self.term.discrete:
            values = np.ceil(low) + np.arange(size)[:, None]
            return values, (values <= high) * 1.0
        centre, scale = np.median(simulated, axis=0), 2 * unit
        start, end = np.arcsinh((np.array([low, high]) - centre) / scale)
        roots, weights = (x[:, None] for x in special.roots_sh_legendre(size))
        power = np.where(low == 0, 2, 1)
        x = start + (end - start) * roots**power
        lengths = weights * power * roots ** (power - 1) * (end - start) * scale * np.cosh(x)
        has_atom = np.isfinite(self.ends)
        return (
            np.vstack([centre + scale * np.sinh(x), np.where(has_atom, self.ends, centre)]),
            np.vstack([lengths, has_atom]),
        )

    def chances(
        self,
        values: np.ndarray,
        lengths: np.ndarray,
        theta: np.ndarray,
        columns: dict[Variable, Column],
    ) -> tuple[np.ndarray, Variable]:
        """Return the values that are possible at θ, and a graph of their probabilities."""
        term = self.term
        logp = term.evaluate(self.logp, theta, {self.values: Column(values)})
        # An impossible value would make the gradient 0 × ∞, so the likeliest stands in for it.
        is_possible = (logp > LOG_FLOOR) & (lengths > 0)
        likeliest = np.take_along_axis(
            values, np.where(is_possible, logp, -np.inf).argmax(0)[None], 0
        )
        used = is_possible.any(axis=1)
        values, lengths = (
            np.where(is_possible, values, likeliest)[used],
            (lengths * is_possible)[used],
        )
        slot = self.values.type()
        columns[slot] = Column(values)
        [logp] = rebuild([self.logp], {self.values: slot})
        return values, term.array(columns, lengths) * pt.exp(pt.maximum(logp, LOG_FLOOR))


def _logp(
    term: SimulatedTerm, rv: Variable, values: Variable, size: tuple[int] | None
) -> Variable | None:
    """Return the log-density at values of shape (node, row), if the distribution has one."""
    n_rows = values.type.shape[1]
    try:
        logp = pm.logp(rv if size is None else resize(rv, size), values.astype(rv.dtype))
        logp = pt.specify_shape(logp[:, :n_rows], (None, n_rows))
        if is_random(logp):
            return None
        term.evaluate(logp, term.parameters.probe, {values: Column(term.values[None, :n_rows])})
    except (NotImplementedError, ValueError, AssertionError):
        return None
    return logp
