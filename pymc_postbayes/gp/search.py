"""Where a fit starts, and which second attempts it makes when rows are suspect as a group."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from pymc_postbayes.gp import groups
from pymc_postbayes.gp.kernels import Kernel
from pymc_postbayes.gp.peaks import narrow_peaks
from pymc_postbayes.gp.training import Problem, State, climb
from pymc_postbayes.gp.weighting import Rows, robust_sd

_OUTLIER_PRICE = 8.0  # in nats, above the log score of a perfect prediction
_CATCH_UP = 10.0  # in nats: how far behind a new start may be, and still be worth a climb
_MOST_RUNS = 8
_FEW_INPUTS = 3  # with more, rows that are adjacent in one input are seldom neighbours


@dataclass(frozen=True, eq=False)
class Search:
    problem: Problem
    kernel: Kernel
    X: np.ndarray
    held: np.ndarray  # θ's values where it is not free

    @cached_property
    def points(self) -> np.ndarray:
        """The inputs that vary, on a common scale."""
        points = self.kernel.metric(self.X, next(self.kernel.starts()))
        return points[:, points.any(axis=0)] if points.any() else points[:, :1]

    def with_rows(self, rows: Rows) -> State:
        """Fit from the best start under these rows."""
        return self.with_detail(climb(_best(self._starts(rows))))

    def with_detail(self, fitted: State) -> State:
        """Try a short lengthscale for an input whose fine structure was taken for noise."""
        for column, correlation in list(groups.structured_columns(self.X, fitted)):
            noise = fitted.theta[0] + np.log(1 - correlation)
            start = self._rougher(fitted, column, noise, fitted.rows)
            if start and start.cost < fitted.cost + _CATCH_UP:
                fitted = self._better(fitted, climb(start))
        return fitted

    def _rougher(self, fitted: State, column: int, noise: float, rows: Rows) -> State | None:
        """Return the best start with a shorter lengthscale for one input, and this log noise."""
        problem = fitted.problem
        thetas = (np.r_[noise, each] for each in self.kernel.roughened(fitted.theta[1:], column))
        states = (problem.at(np.where(problem.free, x, self.held), rows) for x in thetas)
        return min(filter(None, states), key=lambda state: state.cost, default=None)

    def from_scratch(self) -> State:
        """Fit without the lone outliers, then try without runs and with peaks."""
        lone = groups.lone_outliers(self.points, self.problem)
        fitted = self.with_rows(Rows.without(self.problem.y, lone))
        fitted = self._without_masked(self._without_runs(fitted, lone))
        return self.with_narrow_peaks(self.with_peaks(fitted))

    def _without_masked(self, fitted: State) -> State:
        """Try whether outliers that a steep trend hid made fine structure pass for noise."""
        if self.points.shape[1] > _FEW_INPUTS:
            return fitted
        for column, _ in list(groups.structured_columns(self.X, fitted)):
            breaks = groups.breaks(fitted, self.X[:, column])
            sd = robust_sd(breaks)
            masked = (np.abs(breaks) > 3 * sd) & ~fitted.rows.rejected
            if sd > 0 and masked.any():
                rows = Rows.without(self.problem.y, masked | fitted.rows.rejected)
                if start := self._rougher(fitted, column, 2 * np.log(sd).item(), rows):
                    fitted = self._better(fitted, climb(start))
        return fitted

    def with_peaks(self, fitted: State) -> State:
        """Try whether a rougher function explains the rejected groups that are not runs."""
        features = self._groups(fitted)[1]
        if not features:
            return fitted
        search = replace(self, problem=fitted.problem)
        return self._better(fitted, search._with(np.any(features, axis=0), fitted))

    def with_narrow_peaks(self, fitted: State) -> State:
        """Try keeping the rows that lie on a narrow peak, however badly they are predicted."""
        if self.points.shape[1] > _FEW_INPUTS:
            return fitted
        peaks = narrow_peaks(fitted, self.points)
        if not peaks.any():
            return fitted
        runs = [run for run in fitted.problem.runs if not peaks[run].any()]
        search = replace(self, problem=replace(self.problem, runs=runs, peaks=peaks))
        return search._better(fitted, search._with(peaks, fitted))

    def _with(self, kept: np.ndarray, fitted: State) -> State:
        """Fit again from the best start, with some rejected rows restored."""
        rows = Rows.without(self.problem.y, fitted.rows.rejected & ~kept)
        starts = chain(self._starts(rows), filter(None, [self.problem.at(fitted.theta, rows)]))
        return climb(_best(starts), kept=kept)

    def _starts(self, rows: Rows) -> Iterator[State]:
        """Evaluate the user's values, then shorter and shorter lengthscales until they fail."""
        problem, kernel, trusted = self.problem, self.kernel, ~rows.rejected
        y, points = rows.y[trusted], self.points[trusted]
        roughness = robust_sd(y - y[groups.nearest(points, 2)[:, -1]]) / 2
        noise = np.log(np.clip(roughness**2, 1e-3, 1))
        # In many dimensions, the optimiser finds the few short lengthscales from a smooth start.
        patience = 0.1 * len(y) * (self.points.shape[1] <= 2)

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

    def _without_runs(self, fitted: State, lone: np.ndarray) -> State:
        """Try whether the function bends, or rejects good rows, only to pass through runs."""
        runs, y = self._find_runs(fitted), self.problem.y
        if not runs:
            return fitted
        search = replace(self, problem=replace(self.problem, runs=runs))
        aside = search.problem.in_runs
        trial = search.with_rows(Rows.without(y, aside | (lone & fitted.rows.rejected)))
        confirmed = replace(self.problem, runs=list(groups.confirmed_runs(trial, self.points)))
        if not confirmed.runs:
            return fitted
        if (confirmed.in_runs != aside).any():
            trial = climb(confirmed.at(trial.theta, trial.rows) or trial)
        return self._better(fitted, trial)

    def _find_runs(self, fitted: State) -> list[np.ndarray]:
        """Return the runs that show against a smooth function, and strain the fitted one too."""
        y, absent = self.problem.y, fitted.rows.rejected
        orders = groups.orderings(self.points, y)
        runs: list[np.ndarray] = []
        while len(runs) < _MOST_RUNS:
            starts = self._starts(Rows.without(y, absent))
            found = [run for start in starts for run in groups.runs(start, orders, self.points)]
            ranked = sorted(found, key=lambda run: -run.gain)
            distinct = {run.rows.tobytes(): run for run in ranked}.values()
            run = next((run for run in distinct if groups.strains(fitted, run, absent)), None)
            if run is None:
                break
            runs.append(run.rows)
            absent = (absent & ~run.beside) | run.rows
        return runs

    def _groups(self, state: State) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the rejected groups that are runs, and those that are not."""
        points = self.kernel.metric(self.X, state.theta[1:])
        runs, others = list(state.problem.runs), list[np.ndarray]()
        side = np.sign(state.residuals) * (state.rows.rejected & ~state.problem.in_runs)
        for group in groups.rejected_groups(points, side):
            is_run = groups.is_run(group, state.residuals, points)
            (runs if is_run and groups.stands_clear(group, state, points) else others).append(group)
        return runs, others

    def _better(self, fitted: State, trial: State) -> State:
        perfect = np.log(np.median(fitted.predictions[1])) / 2
        return min(fitted, trial, key=lambda state: self._price(state, perfect))

    def _price(self, state: State, perfect: float) -> float:
        """Return the leave-one-out log loss, in which a rejected row costs a fixed price.

        A whole run costs that price once. A row of any other group costs double: it is more likely
        a feature of the function.
        """
        runs, others = self._groups(state)
        runs = [run for run in runs if not np.any(run & self.problem.peaks)]
        is_feature = np.any(others, axis=0) | self.problem.peaks
        ceiling = perfect + _OUTLIER_PRICE * (1 + is_feature)
        losses = np.minimum((np.log(state.predictions[1]) + state.errors**2) / 2, ceiling)
        for run in runs:
            # Its rows are either shifted together or stuck at one value.
            scatter = min(state.residuals[run].var(), self.problem.y[run].var())
            losses[run] = (np.log(max(scatter, state.noise)) + 1) / 2 + _OUTLIER_PRICE / run.sum()
        return losses.sum()


def _best(states: Iterator[State]) -> State:
    best = min(states, key=lambda state: state.cost, default=None)
    if best is None:
        raise ValueError(
            "The covariance matrix is not positive definite at any starting value. Check that the "
            "kernel is valid for these inputs, and that a fixed sigma is not negligible beside it."
        )
    return best
