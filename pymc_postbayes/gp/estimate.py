"""From a prior and data to hyperparameters and weights, for the dense and for the sparse GP."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.gp.dense import Dense, DensePosterior
from pymc_postbayes.gp.regression import Setup, latent_moments
from pymc_postbayes.gp.search import Search
from pymc_postbayes.gp.sparse import Sparse, SparsePosterior, choose_inducing
from pymc_postbayes.gp.training import Objective, Problem, State, centred, climb
from pymc_postbayes.gp.weighting import Weighting, widening

_PILOT_ROWS = 300, 600  # the fewest and most rows of the dense fit that starts a sparse one
TRAINING_ROWS = 20_000  # more would not move the hyperparameters
_STATES_ALIVE = 2
_NARROW_ROWS = 10


@dataclass(frozen=True, eq=False)
class Estimator:
    setup: Setup
    weighting: Weighting | None  # None lets the weights follow the fit
    objective: Objective
    free: np.ndarray
    held: np.ndarray

    def dense(self) -> tuple[np.ndarray, Weighting]:
        """Return θ and the weights."""
        n = len(self.setup.y)
        advice = "Pass inducing=200, or another number of points, for a sparse fit."
        check_memory(
            _STATES_ALIVE * self.setup.kernel.copies * n**2, f"A dense GP on {n:,} rows", advice
        )
        state = self._dense_state(np.arange(n))
        if self.objective == "loo":  # it has many local optima, so it starts from the evidence's
            problem = replace(state.problem, objective="loo")
            state = climb(problem.at(state.theta, state.rows) or state)
        return self._calibrated(state), self.weighting or state.weighting()

    def sparse(
        self, inducing: int | np.ndarray, size: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, Weighting, np.ndarray]:
        """Return θ, the weights and the inducing points.

        Each stage judges the rows of the next: a dense fit to a few rows, a sparse fit to many,
        and then all.
        """
        kernel, X, y = self.setup.kernel, self.setup.X, self.setup.y
        order = rng.permutation(len(y))
        # A function that few points can describe needs few rows to show itself.
        few = order[: max(np.clip(6 * size, *_PILOT_ROWS), 2 * size)]
        many = order[: max(TRAINING_ROWS, 10 * size)]
        floats = kernel.copies * _STATES_ALIVE * max(len(few) ** 2, len(many) * min(size, len(y)))
        check_memory(floats, f"A sparse GP with {size:,} inducing points", "Use fewer.")

        pilot = self._dense_state(few)
        theta, Z = pilot.theta, inducing
        if isinstance(Z, int):
            Z = X[many[choose_inducing(kernel.metric(X[many], theta[1:]), Z, rng)]]
        weighting = self.weighting[many] if self.weighting else self._extend(pilot, many, len(few))
        del pilot

        search = self._search(Sparse(kernel, X[many], Z), many)
        rows = weighting.rows(y[many])
        start = search.problem.at(theta, rows)
        state = search.with_detail(climb(start)) if start else search.with_rows(rows)
        if self.weighting:
            return state.theta, self.weighting, Z
        state = search.with_peaks(state)
        if len(many) <= _NARROW_ROWS * len(Z):  # sparser points could not follow a narrow peak
            state = search.with_narrow_peaks(state)
        return self._calibrated(state), self._extend(state, order, len(many), Z)[order.argsort()], Z

    def _search(self, solver: Dense | Sparse, rows: np.ndarray) -> Search:
        problem = Problem(solver, self.setup.y[rows], self.free, "evidence", not self.weighting)
        return Search(problem, self.setup.kernel, self.setup.X[rows], self.held)

    def _dense_state(self, rows: np.ndarray) -> State:
        search = self._search(Dense(self.setup.kernel, self.setup.X[rows]), rows)
        if self.weighting:
            return search.with_rows(self.weighting[rows].rows(search.problem.y))
        return search.from_scratch()

    def _extend(
        self, state: State, rows: np.ndarray, seen: int, Z: np.ndarray | None = None
    ) -> Weighting:
        """Return the weights of `rows`, given a fit to the first `seen` of them."""
        if seen == len(rows):
            return state.weighting()
        kernel, X, theta = self.setup.kernel, self.setup.X[rows], state.theta[1:]
        z, noise = state.rows.y + state.noise * state.rows.shift, state.noise * state.rows.inflation
        known = kernel, theta, X[:seen], z, noise
        posterior = DensePosterior(*known) if Z is None else SparsePosterior(*known, Z, None)
        mean, variance = latent_moments(kernel, theta, posterior, X[seen:])
        mean, variance = np.hstack([state.predictions, [mean, variance + state.noise]])
        limits = np.r_[state.limits(), np.full(len(rows) - seen, state.limit())]
        return centred(mean, variance, limits, state.noise)

    def _calibrated(self, state: State) -> np.ndarray:
        """Widen both variances alike, which leaves the mean where it is."""
        theta = state.theta.copy()
        if not self.weighting and self.free[:2].all():
            theta[:2] += np.log(widening(state.errors, state.limit(), self.free.sum()))
        return theta
