"""A simulator's fit so far, and the losses that move it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_postbayes.calibration.roles import Hierarchy
from pymc_postbayes.calibration.sandwich import SandwichCalibration
from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.losses.base import Bound
from pymc_postbayes.simulation.comparisons import Columns, Pooled, RowWise, compare
from pymc_postbayes.simulation.emulator import design
from pymc_postbayes.simulation.replicates import Replicates


@dataclass(frozen=True)
class SimulatedBound(Bound):
    """A loss with the `summary` of the simulations that it is built on."""

    summary: Any = None

    def summary_at(self, theta: np.ndarray) -> np.ndarray:
        return self.term.evaluate(self.summary, theta, self.columns)


class Estimate:
    """θ, a root `factor` of its covariance, and the way in which simulations meet the data."""

    def __init__(
        self,
        replicates: Replicates,
        prior: Objective,
        comparison: Pooled | RowWise,
        theta: np.ndarray,
        factor: np.ndarray,
    ) -> None:
        self.replicates, self.term, self.prior = replicates, replicates.term, prior
        self.comparison, self.theta, self.factor = comparison, theta, factor
        self._rate: float | None = None

    def judge_rows_again(self) -> None:
        """Take each row's bandwidth, and the verdict on it, from the present fit."""
        if isinstance(self.comparison, RowWise):
            self.comparison = compare(self.replicates, self.theta, is_alike=False)

    def bound(
        self, summary: Variable, columns: Columns, barrier: Any = 0, **options: Any
    ) -> SimulatedBound:
        comparison, term = self.comparison, self.term
        rows = pt.specify_shape(comparison.rows(summary, columns) + barrier, term.n_rows)
        if isinstance(comparison, Pooled):
            mean = term.rows(summary, columns)
            options["curvature"] = partial(comparison.curvature, mean, factor=self.factor)
        return SimulatedBound(term, rows, columns, is_local=True, summary=summary, **options)

    def settle(self, build: Callable[[], SimulatedBound]) -> SimulatedBound:
        """Move to the minimum of a loss. A free mass is fixed at 1 if it would be above that."""
        self._descend(bound := build())
        comparison = self.comparison
        if isinstance(comparison, Pooled) and self.term.observation.loss.free_mass:
            is_free = comparison.mass(bound.summary_at(self.theta)) < 1
            if is_free != comparison.is_free:
                self.comparison = replace(comparison, is_free=is_free)
                self._descend(bound := build())
        return bound

    def gap(self, one: Bound, other: Bound, n_points: int | None = None) -> float:
        """Return how far apart two losses put the fit, in posterior sds for each parameter."""
        index = self.term.index
        points = design(self.theta, self.factor, index, n_points or 16 + 4 * len(index))
        slopes: list = [
            sum(objective.value_and_gradient(x)[1].sum(axis=0) for x in np.array_split(points, 4))
            for objective in (
                Objective([(self.term, b.rows(self._rate))], []) for b in (one, other)
            )
        ]
        shift = self._response @ self._response.T @ np.subtract(*slopes) / len(points)
        return float(np.linalg.norm(np.linalg.lstsq(self.factor, shift)[0]) / np.sqrt(len(index)))

    def _descend(self, bound: Bound) -> None:
        calibration = SandwichCalibration(bound, Hierarchy([], []), self.theta)
        calibration.rate = self._rate or calibration.rate
        for _ in range(4):
            objective = replace(self.prior, losses=[(self.term, calibration.pieces()[0])])
            self.theta = objective.descend(self.theta, None, 1e-3, attempts=6).theta[0]
            if calibration.update(self.theta, self.prior) < 0.3:
                break
        self._rate, self.factor = calibration.rate, calibration.factor
        self._response = calibration.whitening
        given = self.term.observation.learning_rate
        if given != "auto" and given < self._rate:
            wider = replace(self.prior, losses=[(self.term, bound.rows(given))])
            self.factor = inverse_root(wider.hessian(self.theta))
