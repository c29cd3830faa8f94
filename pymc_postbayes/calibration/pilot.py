"""The pilot: a fit with a high breakdown point, on which the default weights are centred."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_postbayes.calibration.bulk import BulkSearch
from pymc_postbayes.calibration.checks import check_fit, refuse_jumps
from pymc_postbayes.calibration.judge import Judge, fit_to_kept
from pymc_postbayes.calibration.roles import MAX_SCALE_SIZE, Hierarchy
from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import Parameters, positions
from pymc_postbayes.core.predictor import dense
from pymc_postbayes.core.profile import default_power

_MAX_ROUNDS, _MAX_EXCHANGES, _MAX_CANDIDATES = 30, 20, 40
_FEW_ROWS = 12
_UNCERTAIN = 0.15  # a fitted value's variance, in units of the noise, at which one row can move it


class Pilot:
    """A fit to the rows that it believes, with any latent effects integrated out.

    `rest` holds the priors and the terms that have no robust loss. The fit begins with `start`,
    and `refine` then alternates between fitting the kept rows and choosing them anew.
    """

    def __init__(
        self, parameters: Parameters, judges: Sequence[Judge], rest: Objective, hierarchy: Hierarchy
    ) -> None:
        self.parameters, self.judges, self.rest, self.hierarchy = (
            parameters,
            judges,
            rest,
            hierarchy,
        )
        self.theta = parameters.initial
        self.covariance: np.ndarray
        """Of θ, with any scales that are integrated over held fixed."""

        outer = list(hierarchy.scales)
        n_rows = sum(judge.term.counts.sum() for judge in judges)
        if outer or parameters.size > n_rows / 10:
            shared = [p for judge in judges if judge.by_row for p in judge.held if p.size == 1]
            outer += [b for p in shared for b in p.function.blocks if b.size <= MAX_SCALE_SIZE]
        self._outer = np.unique(positions(outer))
        self._inner = np.setdiff1d(np.arange(parameters.size), self._outer)

    def start(self, theta: np.ndarray) -> None:
        """Fit the bulk of the rows, with latent effects held at their prior means."""
        if self.rest.quadratics:  # earlier data have already found the bulk
            self.theta = self.rest.descend(theta, self._inner, 1e-3).theta[0]
            keeps = [np.zeros(judge.term.n_rows) for judge in self.judges]
        else:
            self.theta, keeps = BulkSearch(
                self.parameters, self.judges, self.rest, self.hierarchy
            ).run(theta)
        for judge, keep in zip(self.judges, keeps, strict=True):
            judge.keep = keep

    @np.errstate(all="ignore")  # an enormous outlier overflows, which only confirms what it is
    def refine(self) -> None:
        for judge in self.judges:
            refuse_jumps(judge.term, self.theta)
        value, gradient = self.objective(is_rough=True).value_and_gradient(self.theta[None])
        if not (np.isfinite(value).all() and np.isfinite(gradient).all()):
            terms = dict.fromkeys(
                [*(j.term for j in self.judges), *(t for t, _ in self.rest.losses)]
            )
            names = ", ".join(f"'{term.name}'" for term in terms)
            raise ValueError(
                f"The model's log-density or its gradient is not finite where the pilot fit of "
                f"{names} starts. Check it with model.debug(), and give initvals where it is."
            )
        # Under a scale still at its vague prior's centre, no row would look like an outlier.
        for _ in range(_MAX_ROUNDS if len(self._outer) else 0):
            before, self.theta = self.theta, self._step_scales(self.objective())
            if np.abs(self.theta - before)[self._outer].max() < 0.2:
                break
        self._settle()
        tried: set[tuple[int, int]] = set()
        for _ in range(_MAX_EXCHANGES):
            if not self._exchange(tried):
                break
            self._settle()
        for judge in self.judges:
            check_fit(judge)
        for message in self._doubts:
            warnings.warn(message, stacklevel=2)

    def objective(self, is_rough: bool = False) -> Objective:
        return fit_to_kept(self.rest, self.judges, self.theta, is_rough)

    def _settle(self) -> None:
        factor = None
        for round_number in range(_MAX_ROUNDS):
            before = self.theta
            objective = self.objective()
            if round_number or len(self._outer):
                self._refit(objective, factor)
            factor = self._factor(objective)
            self.covariance = factor @ factor.T
            change = np.abs(self.theta - before)[self._outer].max(initial=0) * 2
            for judge in self.judges:
                wanted = judge.reweigh(self.theta, self.covariance)
                change = max(
                    change, np.abs(wanted - judge.keep).max(where=judge.term.counts > 0, initial=0)
                )
                judge.keep = self._damped(judge, wanted, round_number)
            if round_number and change < 0.02:
                break

    @staticmethod
    def _damped(judge: Judge, wanted: np.ndarray, round_number: int) -> np.ndarray:
        """Move rows that weigh on their neighbours only part of the way, lest they swing."""
        reference = judge.reference
        is_remote = reference.power * reference.deviance > 50 * judge.term.event_size
        step = np.where(judge.slack > 1 - _UNCERTAIN, 1, 0.6) * min(
            1, (10 / (round_number + 1)) ** 2
        )
        moved = judge.keep + step * (wanted - judge.keep)
        return np.where(is_remote | (np.abs(moved - wanted) < 0.1), wanted, moved)

    def _refit(self, objective: Objective, factor: np.ndarray | None) -> None:
        if len(self._outer):
            self.theta = self._step_scales(objective)
        elif factor is not None:
            solution = objective.minimise(
                self.theta[None], factor, tolerance=1e-5, max_evaluations=12
            )
            self.theta = solution.theta[0]
            if solution.converged[0]:
                return
        self.theta = objective.descend(self.theta, self._inner, 1e-4).theta[0]

    def _step_scales(self, objective: Objective) -> np.ndarray:
        """Take a Newton step in each scale, on the Laplace approximation to its marginal."""

        def marginal(theta: np.ndarray) -> float:
            value, gradient = objective.value_and_gradient(theta[None])
            factor = inverse_root(objective.hessian(theta)[np.ix_(self._inner, self._inner)])
            fall = np.sum((gradient[0, self._inner] @ factor) ** 2) / 2
            return value[0] - fall - np.linalg.slogdet(factor)[1]

        theta = objective.descend(self.theta, self._inner, 1e-2).theta[0]
        size = 0.05
        steps = size * np.eye(len(theta))[self._outer]
        above, below = (
            np.array([marginal(theta + sign * step) for step in steps]) for sign in (1, -1)
        )
        slope = np.nan_to_num((above - below) / (2 * size))
        curvature = np.nan_to_num((above + below - 2 * marginal(theta)) / size**2)
        # No step is longer than one unit, and the scales share the way since they move at once.
        theta[self._outer] -= slope / np.maximum(curvature * 1.2, np.abs(slope) + 1e-9)
        return theta

    def _factor(self, objective: Objective) -> np.ndarray:
        by_row = [judge for judge in self.judges if judge.by_row]
        others = [pair for pair in objective.losses if all(pair[0] is not j.term for j in by_row)]
        precision = replace(objective, losses=others).hessian(self.theta)
        for judge in by_row:
            judge.add_information(precision, self.theta)
        factor = np.zeros((len(self.theta), len(self._inner)))
        factor[self._inner] = inverse_root(precision[np.ix_(self._inner, self._inner)])
        return factor

    def _exchange(self, tried: set[tuple[int, int]]) -> bool:
        """Move the fit to a rejected row, if more of its neighbours then fit; say if it moved."""
        self._doubts = []
        for number, judge in enumerate(self.judges):
            if not judge.by_row or judge.live.size == 1 or judge.term.discrete:
                continue
            doubt = judge.relative_variance * (judge.keep < 0.5) * (judge.term.counts > 0)
            rows = np.argsort(-doubt)[: min(np.count_nonzero(doubt > _UNCERTAIN), _MAX_CANDIDATES)]
            if not len(rows):
                continue
            along = np.zeros((len(rows), len(self.theta)))
            for predictor, share in judge.position.items():
                jacobian = dense(predictor.jacobian(self.theta)[rows % predictor.size])
                along += (
                    share[rows % len(share), None] * jacobian @ self.covariance[predictor.index]
                )
            moves = self.theta + along * (judge.shift_to_fit(rows) / judge.variance[rows])[:, None]
            # A move that shifts the bulk of the rows would undo the trimmed start's protection.
            shifts = judge.live.value(moves) - judge.live.value(self.theta[None])
            n_moved = (shifts**2 * judge.live_information > 1) @ judge.term.counts
            n_rows = judge.term.counts.sum()
            is_local = n_moved <= min(max(_FEW_ROWS, n_rows / 20), n_rows / 3)
            rows, moves = rows[is_local], moves[is_local]
            gains = np.array([self._support(theta) for theta in moves]) - self._support(self.theta)
            for best in np.argsort(-gains):
                if gains[best] > 0.5 and (number, rows[best]) not in tried:
                    tried.add((number, rows[best]))
                    self.theta = moves[best]
                    for each in self.judges:
                        deviance = each.deviance(each.term.at(self.theta))[1]
                        each.keep = each.is_plausible(each.tightness * deviance)
                    return True
            undecided = rows[
                (np.abs(gains) < 0.5) & (judge.slack[rows] < 0.6) & (judge.keep[rows] == 0)
            ]
            if len(undecided) and not self.hierarchy.latent:
                self._doubts.append(
                    f"Row {undecided[0]} of '{judge.term.name}' disagrees with the only other rows "
                    "that inform its fitted value, and the data cannot say which is the outlier. "
                    "The fit follows the others, and its intervals do not allow for that choice."
                )
        return False

    def _support(self, theta: np.ndarray) -> float:
        """Return the density-power objective plus the log prior, to which outliers add nothing."""
        total = -self.rest.value(theta[None])[0]
        for judge in self.judges:
            power, profile = default_power(judge.term.event_size), judge.profile
            deviance = judge.deviance(judge.term.at(theta))[1]
            judge.profile = profile
            total += judge.term.counts @ np.exp(-power * judge.tightness * deviance) / power
        return total if np.isfinite(total) else -np.inf
