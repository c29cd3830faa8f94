"""Each unit's loss as a polynomial in θ, which makes a draw's objective one matrix product.

With few parameters that is far cheaper than the loss itself. Trial draws show how far from the mode
its minimum is within the tolerance of the true one. Beyond that, it is only a start.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg

from pymc_postbayes.core.minimise import Evaluate
from pymc_postbayes.core.monomials import Monomials, n_terms
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.rows import PairedRows
from pymc_postbayes.inference.bootstrap.problem import Batch, Problem
from pymc_postbayes.simulation.emulator import design

_MAX_DEGREE, _MAX_TERMS, _MAX_CHEAP_TERMS = 6, 500, 250
_MAX_COEFFICIENTS = 1.5e7
_SPREAD = 1.25  # of the points that are fitted, in sds of the draws


@dataclass(frozen=True)
class Frame:
    """Coordinates for a draw's statistics and θ, in which the draws are about standard Normal."""

    centre: np.ndarray
    root: np.ndarray
    """Lower triangular, so that the statistics' coordinates do not depend on θ."""
    size: int
    """Of θ."""

    @classmethod
    def of(cls, statistics: np.ndarray, theta: np.ndarray, optimum: np.ndarray) -> "Frame | None":
        points = np.hstack([statistics, theta])
        covariance = np.atleast_2d(np.cov(points.T))
        variances = np.diag(covariance)
        if not (np.isfinite(covariance).all() and variances.all()):
            return None
        root = np.linalg.cholesky(covariance + 1e-9 * np.diag(variances))
        return cls(np.append(statistics.mean(axis=0), optimum), root, len(optimum))

    @cached_property
    def whitening(self) -> np.ndarray:
        return linalg.solve_triangular(self.root, np.eye(len(self.root)), lower=True).T

    @property
    def sds(self) -> np.ndarray:
        return np.linalg.norm(self.root[-self.size :], axis=1)

    def places(self, statistics: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return (np.hstack([statistics, theta]) - self.centre) @ self.whitening

    def theta(self, statistics: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return the θ whose coordinates are `noise`, beside given statistics."""
        places = self.places(statistics, 0 * noise)
        places[:, -self.size :] = noise
        return (self.centre + places @ self.root.T)[:, -self.size :]


@dataclass(frozen=True)
class Surrogate:
    """Polynomials in a `frame`: one for each unit of each kind, and one for the prior.

    They were fitted within `reach` of its centre, and their minima are `trusted` within less. A
    Newton step on the true loss, with their curvature, shrinks an error by the `contraction`.
    """

    monomials: Monomials
    frame: Frame
    losses: Sequence[np.ndarray]
    prior: np.ndarray
    reach: float
    trusted: float = 0.0
    contraction: float = 1.0

    @classmethod
    def fit(cls, problem: Problem, frame: Frame, degree: int, step: int) -> "Surrogate | None":
        """Fit where the draws will lie, evaluating `step` points at a time."""
        size, objective = len(frame.centre), problem.objective
        monomials = Monomials(size, degree)
        theta, places, values = _explore(problem, frame, 2 * n_terms(size, degree) + 20, step)
        # A guard begins further out than a polynomial is ever trusted.
        priors = [f for f in objective.log_priors if f not in problem.guards]
        penalty = Objective([], priors, prior_weight=objective.prior_weight).value(theta)
        if not all(np.isfinite(x).all() for x in (penalty, *values)):
            return None
        # Remote points would otherwise decide the fit, since the error grows so fast with distance.
        squares = np.vecdot(places, places)
        weights = (1 + squares / (size + 2)) ** (-degree / 2)
        basis = weights[:, None] * monomials(places)
        solver = linalg.cho_solve(linalg.cho_factor(basis.T @ basis), basis.T * weights).T
        prior, *losses = ((x - x[0]).T @ solver for x in (penalty, *values))
        return cls(monomials, frame, losses, prior, 1.2 * np.sqrt(squares.max()))

    def distances(self, batch: Batch, theta: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self.frame.places(batch.statistics, theta), axis=1)

    def objective(self, batch: Batch) -> Evaluate:
        """Return the objectives of a batch of draws, which are infinite out of reach."""
        own = slice(-self.frame.size, None)
        products, powers = (x[own] for x in self.monomials.derivatives)
        coefficients = self.prior + sum(map(np.matmul, batch.unit_weights, self.losses))
        slopes = coefficients[:, products] * powers

        def evaluate(theta: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            chosen = which if len(which) < len(slopes) else slice(None)
            places = self.frame.places(batch.statistics[chosen], theta)
            terms = np.ascontiguousarray(self.monomials(places))
            value = np.vecdot(coefficients[chosen], terms)
            value[np.vecdot(places, places) > self.reach**2] = np.inf
            gradient = (slopes[chosen] @ terms[:, : slopes.shape[2], None])[..., 0]
            return value, gradient @ self.frame.whitening[own, own].T

        return evaluate

    def trusting(self, trials: np.ndarray, tolerance: float) -> "Surrogate":
        """Trust it as far out as 19 in 20 trial draws were accurate, and 4 of the last 5.

        `trials` are their distances, their errors, and their errors after a Newton step.
        """
        distances, errors, remainders = trials[:, np.argsort(trials[0])]
        is_accurate = errors < tolerance
        misses, counts = np.cumsum(~is_accurate), np.arange(1, len(errors) + 1)
        recent = misses - np.append(np.zeros(5), misses[:-5])
        is_safe = (20 * misses <= counts) & (recent <= 1) & (counts >= 20) & is_accurate
        is_solved = np.isfinite(errors)
        ratios = remainders[is_solved] / (errors[is_solved] + 1e-300)
        contraction = float(np.clip(np.quantile(ratios, 0.9, method="higher"), 0.05, 1))
        return replace(self, trusted=distances[is_safe].max(initial=0), contraction=contraction)


def _explore(
    problem: Problem, frame: Frame, n_points: int, step: int
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Return points spread a little wider than the draws: θ, its place, and each unit's loss."""
    index, rng = np.arange(frame.size), np.random.default_rng(0)
    noise = design(np.zeros(frame.size), _SPREAD * np.eye(frame.size), index, n_points)
    wider = replace(problem, units=[replace(u, sizes=u.sizes / _SPREAD**2) for u in problem.units])
    theta, places = np.empty_like(noise), np.empty((n_points, len(frame.centre)))
    values = [np.zeros((n_points, len(units.sizes))) for units in problem.units]
    summing = {term: units.summing(term) for units in problem.units for term in units.members}
    for part in (slice(start, start + step) for start in range(0, n_points, step)):
        batch = wider.draw(len(noise[part]), rng) if len(frame.centre) > frame.size else None
        statistics = noise[part, :0] if batch is None else batch.statistics
        theta[part] = frame.theta(statistics, noise[part])
        places[part] = frame.places(statistics, theta[part])
        for term, rows in problem.objective.losses:
            [own] = (x for x, u in zip(values, problem.units, strict=True) if term in u.members)
            with np.errstate(all="ignore"):
                found = rows.given(batch.inputs if batch else {}).values(term.at(theta[part]))
            own[part] += (summing[term] @ np.where(term.counts > 0, found, 0).T).T
    return theta, places, values


def worthwhile_degree(problem: Problem, n_statistics: int, n_draws: int) -> int | None:
    """Return the degree that the draws' spread calls for, if fitting it would save time."""
    losses, size = problem.objective.losses, len(problem.start) + n_statistics
    if problem.centrings or problem.is_kinked or any(isinstance(r, PairedRows) for _, r in losses):
        return None
    is_cheap = problem.n_entries <= problem.n_rows and all(
        rows.elementwise and all(each.affine for each in rows.predictors) for _, rows in losses
    )
    most = min(n_draws / 4, _MAX_COEFFICIENTS / problem.n_rows)
    most = min(most, _MAX_CHEAP_TERMS if is_cheap else _MAX_TERMS)
    # Each degree shrinks the error by about this factor.
    ratio = np.sqrt(min((3 if is_cheap else 30) * size / problem.n_units, 0.5))
    wanted = int(np.clip(np.ceil(1 + np.log(0.002) / np.log(ratio)), 3, _MAX_DEGREE))
    least = min(wanted, 4) if is_cheap else 3
    return next((k for k in range(wanted, least - 1, -1) if n_terms(size, k) <= most), None)
