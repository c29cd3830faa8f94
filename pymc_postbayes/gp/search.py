"""Where a fit starts, and which second attempts it makes when rows are suspect as a group."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_postbayes.gp import groups
from pymc_postbayes.gp.kernels import Kernel
from pymc_postbayes.gp.training import Problem, State, climb
from pymc_postbayes.gp.weighting import Rows, robust_sd

_RUN_EVIDENCE = 8.0  # in nats: about what the best of all stretches gains by chance
_OUTLIER_PRICE = 15.0  # in nats, above the log score of a perfect prediction
_MOST_RUNS = 8


@dataclass(frozen=True, eq=False)
class Search:
    problem: Problem
    kernel: Kernel
    X: np.ndarray
    held: np.ndarray  # θ's values where it is not free

    @cached_property
    def points(self) -> np.ndarray:
        return self.kernel.metric(self.X, next(self.kernel.starts()))

    def with_rows(self, rows: Rows) -> State:
        """Fit under weights that stay as they are."""
        return climb(_best(self._starts(rows)))

    def from_scratch(self) -> State:
        """Fit without the lone outliers, then try without runs and with peaks."""
        y, nothing = self.problem.y, np.zeros(len(self.X), bool)
        orders = groups.orderings(self.points, y)
        start, run = self._start_and_run(nothing, orders)
        rows, fitted = start.rows, climb(start)
        del start
        if run.any() and self._strains(fitted, rows, run):
            aside = nothing
            for _ in range(_MOST_RUNS):
                aside = aside | run
                start, run = self._start_and_run(aside, orders)
                if not (run & ~aside).any():
                    break
            fitted = min(fitted, climb(start, aside=aside), key=self._price)
        return self.with_peaks(fitted)

    def with_peaks(self, fitted: State) -> State:
        """Try whether a rougher function explains the rejected groups that are not runs."""
        features = [group for group, is_run in self._groups(fitted) if not is_run]
        if not features:
            return fitted
        kept = np.any(features, axis=0)
        rows = Rows.without(self.problem.y, fitted.rows.rejected & ~kept)
        return min(fitted, climb(_best(self._starts(rows)), kept=kept), key=self._price)

    def _starts(self, rows: Rows) -> Iterator[State]:
        """Evaluate the user's values, then ever shorter lengthscales until they are clearly worse."""
        problem, kernel, trusted = self.problem, self.kernel, ~rows.rejected
        y, points = rows.y[trusted], self.points[trusted]
        roughness = robust_sd(y - y[groups.nearest(points, 2)[:, -1]]) / 2
        noise = np.log(np.clip(roughness**2, 1e-3, 1))
        # In many dimensions, the optimiser finds the few short lengthscales from a smooth start.
        patience = 0.1 * len(y) * (self.X.shape[1] <= 2)

        def at(theta: np.ndarray) -> State | None:
            return problem.at(np.where(problem.free, np.r_[noise, theta], self.held), rows)

        if kernel.given is not None and (state := at(kernel.given)):
            yield state
        lowest = np.inf
        for theta in kernel.starts():
            if state := at(theta):
                yield state
                if state.cost > lowest + patience or not problem.free[2:].any():
                    return
                lowest = min(lowest, state.cost)

    def _start_and_run(
        self, aside: np.ndarray, orders: list[np.ndarray]
    ) -> tuple[State, np.ndarray]:
        """Return the best start, and the run whose shift beats it at any start, if one does."""
        lone = groups.lone_outliers(self.points, self.problem, aside)
        rows = Rows.without(self.problem.y, aside | lone)
        candidates = []

        def scanned() -> Iterator[State]:
            for state in self._starts(rows):
                gain, run = groups.best_run(state, orders)
                candidates.append((state.cost - gain, run))
                yield state

        start = _best(scanned())
        cost, run = min(candidates, key=lambda candidate: candidate[0])
        return start, run & (cost < start.cost - _RUN_EVIDENCE)

    def _strains(self, fitted: State, rows: Rows, run: np.ndarray) -> bool:
        """Say whether the fitted kernel, too, would gain from shifting the run."""
        state = self.problem.at(fitted.theta, rows)
        return state is None or groups.run_gain(state, run) > _RUN_EVIDENCE / 2

    def _groups(self, state: State) -> list[tuple[np.ndarray, bool]]:
        points, residuals = self.kernel.metric(self.X, state.theta[1:]), state.residuals
        found = groups.rejected_groups(points, state)
        return [(group, groups.is_run(group, residuals, points)) for group in found]

    def _price(self, state: State) -> float:
        """Return the leave-one-out log loss, with one price for an outlier or for a whole run."""
        variance = state.predictions[1]
        usual = np.log(np.median(variance)) / 2
        losses = np.minimum((np.log(variance) + state.errors**2) / 2, usual + _OUTLIER_PRICE)
        for group, is_run in self._groups(state):
            if is_run:
                scatter = max(state.residuals[group].var(), state.noise)
                losses[group] = (np.log(scatter) + 1) / 2 + _OUTLIER_PRICE / group.sum()
        return losses.sum()


def _best(states: Iterator[State]) -> State:
    best = min(states, key=lambda state: state.cost, default=None)
    if best is None:
        raise ValueError(
            "The covariance matrix is not positive definite at any starting value. Check that the "
            "kernel is valid for these inputs, and that a fixed sigma is not negligible beside it."
        )
    return best
