"""The search for the pilot's start: a fit to the bulk of the rows, from one point or several."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from pymc_postbayes.calibration.judge import Judge, fit_to_kept
from pymc_postbayes.calibration.roles import Hierarchy
from pymc_postbayes.calibration.start import CUTOFF, bulk_rows
from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import Parameters, positions
from pymc_postbayes.core.predictor import Predictor
from pymc_postbayes.graphs.degree import degree

type Keeps = list[np.ndarray]

_START_SPREADS = (1e-7, 0.5, 0.02, 0.5, 0.02, 0.5)  # in prior sds
_MIXTURE_CUTOFFS = np.geomspace(9, 130, 8)  # robust sds
_MAX_LEAPS, _LEAP_ENTRIES, _LEAP_EVALUATIONS = 64, 2**16, 20
_LEAP_SPREAD = 1.2  # in prior sds
_OUTLIER_COST = 5.5  # nats above a typical row, when starts are compared
_SAME_FIT = 0.01  # nats in a row
_TRIAL_ATTEMPTS = 7  # a component that collapses onto tied rows would take any number


@dataclass(frozen=True)
class _Fit:
    theta: np.ndarray
    keeps: Keeps
    is_final: bool
    """Whether fitting the same rows again would gain nothing."""


class BulkSearch:
    """Fits the rows that a trimmed regression keeps, with latent effects and their scales fixed."""

    def __init__(
        self, parameters: Parameters, judges: Sequence[Judge], rest: Objective, hierarchy: Hierarchy
    ) -> None:
        self.parameters, self.judges, self.rest = parameters, judges, rest
        self._latent = hierarchy.latent
        fixed = positions([*hierarchy.latent, *hierarchy.scales])
        self._moving = np.setdiff1d(np.arange(parameters.size), fixed)
        self._has_mixture = any(judge.is_mixture for judge in judges)

    @np.errstate(all="ignore")
    def run(self, theta: np.ndarray) -> tuple[np.ndarray, Keeps]:
        """Return the best θ, and for each judge the rows that it was fitted to."""
        free = [block for block in self.parameters.blocks if block.index[0] in self._moving]
        is_linear = not self._has_mixture and all(
            predictor.function.degree(free) <= 1
            for judge in self.judges
            for predictor in _varying(judge)
        )
        if is_linear:
            [best] = self._fit(theta[None], self._keeps(self.parameters.probe), 100)
        else:
            best = self._best(list(self._trials(theta)))
            best = self._best([best, *self._leap(best)])
        return best.theta, best.keeps

    def _trials(self, theta: np.ndarray) -> Iterator[_Fit]:
        """Try several starts, for a model that is not linear in its free variables."""
        rng, moving = np.random.default_rng(0), self._moving
        sds = self._prior_sds
        starts = np.tile(theta, (len(_START_SPREADS), 1))
        starts[:, moving] += (rng.normal(size=starts.shape) * np.outer(_START_SPREADS, sds))[
            :, moving
        ]
        # Remote rows may be outliers that would capture a component, or may be one themselves.
        selections: dict[float | None, Keeps] = {None: self._keeps(None)}
        if self._has_mixture and not _agree(strict := self._keeps(None, CUTOFF), selections[None]):
            selections[CUTOFF] = strict
        wider = self._at_gaps() if self._has_mixture else []
        for cutoff, keeps in selections.items():
            reached: list[np.ndarray] = []
            for fit in self._fit(starts, keeps):
                losses = np.concatenate(self._row_losses(fit.theta))
                # From a fit that an earlier start has reached, the rest would go the same way.
                if any(np.mean(np.abs(losses - other) > _SAME_FIT) < 0.1 for other in reached):
                    continue
                reached.append(losses)
                for _ in range(2):
                    fit = self._refit(fit, self._keeps(fit.theta, cutoff))
                yield fit
                if cutoff is None:
                    yield from (self._refit(fit, more) for more in wider)

    def _at_gaps(self) -> list[Keeps]:
        """Return ever wider selections, each ending at a gap, that take in remote clusters."""
        ladder = [self._keeps(None, cutoff) for cutoff in _MIXTURE_CUTOFFS]
        found: list[Keeps] = []
        for keeps, following in zip(ladder, [*ladder[1:], ladder[-1]], strict=True):
            if _agree(keeps, following) and not (found and _agree(keeps, found[-1])):
                found.append(keeps)
        return found

    def _leap(self, fit: _Fit) -> Iterator[_Fit]:
        """Look for a better fit across the priors of what is not linear, such as a frequency."""
        graphs = [p.graph for judge in self.judges for p in _varying(judge)]
        blocks = self.parameters.blocks
        curved = [b for b in blocks if any(degree(graph, {b.rv: 1}) > 1 for graph in graphs)]
        index = np.intersect1d(positions(curved), self._moving)
        count = min(_LEAP_ENTRIES // sum(judge.term.n_rows for judge in self.judges), _MAX_LEAPS)
        if self._has_mixture or not (len(index) and count and fit.is_final):
            return
        self._select(fit.keeps)
        objective = fit_to_kept(self.rest, self.judges, fit.theta)
        factor = np.zeros((len(fit.theta), len(self._moving)))
        precision = objective.hessian(fit.theta)[np.ix_(self._moving, self._moving)]
        factor[self._moving] = inverse_root(precision)
        starts, rng = np.tile(fit.theta, (count, 1)), np.random.default_rng(0)
        levels = (rng.permuted(np.indices((count, len(index)))[0], axis=0) + 0.5) / count
        reach = _LEAP_SPREAD * self._prior_sds[index]
        starts[:, index] = self.parameters.initial[index] + reach * special.ndtri(levels)
        found = objective.minimise(starts, factor, tolerance=0.1, max_evaluations=_LEAP_EVALUATIONS)
        best = np.argmin(np.nan_to_num(found.value, nan=np.inf))
        if found.value[best] < objective.value(fit.theta[None])[0] - 1:
            [fit] = self._fit(found.theta[best, None], fit.keeps)
            for _ in range(2):
                fit = self._refit(fit, self._keeps(fit.theta))
            yield fit

    @cached_property
    def _prior_sds(self) -> np.ndarray:
        return np.nan_to_num(replace(self.rest, losses=()).sds(self.parameters.initial), posinf=1)

    def _select(self, keeps: Keeps) -> None:
        for judge, keep in zip(self.judges, keeps, strict=True):
            judge.keep = keep

    def _best(self, fits: Sequence[_Fit]) -> _Fit:
        """Choose by the likelihood of all rows, with a fixed cost for each outlier."""
        scores = self.rest.value(np.array([fit.theta for fit in fits]))
        by_judge = zip(*(self._row_losses(fit.theta) for fit in fits), strict=True)
        for judge, rows in zip(self.judges, map(np.array, by_judge), strict=True):
            typical = np.median(rows, axis=1).min()
            ceiling = typical + _OUTLIER_COST * np.sqrt(judge.term.event_size)
            if judge.is_mixture:
                on_spike = judge.sits_on_spike(rows, typical - _OUTLIER_COST / 2)
                rows = np.where(on_spike, ceiling, rows)
            scores += np.minimum(rows, ceiling) @ judge.term.counts
        return fits[int(np.argmin(np.nan_to_num(scores, nan=np.inf)))]

    def _keeps(self, linearised_at: np.ndarray | None, cutoff: float | None = None) -> Keeps:
        return [bulk_rows(judge, linearised_at, self._latent, cutoff) for judge in self.judges]

    def _refit(self, fit: _Fit, keeps: Keeps) -> _Fit:
        if fit.is_final and _agree(keeps, fit.keeps):
            return fit
        return self._fit(fit.theta[None], keeps)[0]

    def _fit(self, starts: np.ndarray, keeps: Keeps, attempts: int = _TRIAL_ATTEMPTS) -> list[_Fit]:
        self._select(keeps)
        if not all(judge.density.normalised for judge in self.judges):
            return [_Fit(self._match_scores(start), keeps, is_final=False) for start in starts]
        objective = fit_to_kept(self.rest, self.judges, starts[0])
        found = objective.descend(starts, self._moving, 1e-3, attempts)
        return [_Fit(theta, keeps, is_final=True) for theta in found.theta]

    def _match_scores(self, theta: np.ndarray) -> np.ndarray:
        """Fit by score matching, which takes its units from the fit, until those settle."""
        is_discrete = all(judge.term.discrete for judge in self.judges)
        for repeat in range(4):
            objective = fit_to_kept(self.rest, self.judges, theta, is_rough=not repeat)
            before, theta = theta, objective.descend(theta, self._moving, 0.01).theta[0]
            if is_discrete or np.allclose(before, theta, 0.01, 0):
                break
        return theta

    def _row_losses(self, theta: np.ndarray) -> list[np.ndarray]:
        """Return each row's negative log-density, or roughly that where it has no normaliser."""
        found = []
        for judge in self.judges:
            at = judge.term.at(theta)
            if judge.density.normalised:
                losses = -judge.density.rows.values(at)[0]
            else:
                losses = judge.deviance(at)[1] + np.log(judge.profile.width if judge.profile else 1)
            found.append(np.nan_to_num(losses, nan=1e300))
        return found


def _varying(judge: Judge) -> list[Predictor]:
    return [each for each in judge.density.rows.predictors if judge.term.varies_by_row(each)]


def _agree(keeps: Keeps, others: Keeps) -> bool:
    return all(map(np.array_equal, keeps, others))
