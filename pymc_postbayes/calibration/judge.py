"""Judging each row of one term against a fit to the others."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import product

import numpy as np
from scipy import special

from pymc_postbayes.core.density import Density
from pymc_postbayes.core.minimise import minimise
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.predictor import Predictor
from pymc_postbayes.core.profile import At, Profile, Reference, default_power
from pymc_postbayes.core.rows import Rows
from pymc_postbayes.core.sums import add_gram, weighted
from pymc_postbayes.graphs.calculus import derivative
from pymc_postbayes.losses.base import Bound
from pymc_postbayes.losses.wsm import score_matching, unit_free

# The pilot drops a row beyond 3.8 sds and takes it back within 3.4, where its weight is 0.1. The
# gap stops near outliers from vouching for each other. As tail chances, these suit any dimension.
_RETURN_TAIL, _DROP_TAIL = 6.9e-4, 1.4e-4
_PSEUDO_ROWS = 3  # that agree with the fit, and steady the noise level when rows are few
_SLIGHT_OVERLAP = 1e-4  # a squared correlation between two predictors' scores
_AMPLE_FREEDOM = 12  # degrees of freedom, below which a row must be further out to be dropped


class Judge:
    """One term's part in the pilot: the rows that it keeps, and the loss that they are fitted by.

    The pilot fits the kept rows by likelihood, or by plain score matching where the density may be
    unnormalised. It then measures each row against the fit to the other rows, allowing for that
    fit's own error, so that a rare level is never judged by a fit that knows nothing of it.
    """

    def __init__(self, density: Density, n_earlier: float) -> None:
        self.n_earlier = n_earlier
        """How many rows of earlier fits vouch for the noise level."""
        self.density, self.term = density, density.term
        self.keep = np.ones(self.term.n_rows)
        self.tightness = 1.0
        """How many times sharper than the fitted density the bulk of the rows is."""
        self.profile: Profile | None = None
        self.slack = np.ones(1)
        """One minus each row's leverage, had the row its full weight."""
        self.variance = np.zeros(1)
        """Of each row's `position`."""
        self.reference: Reference
        self._modes = (
            np.broadcast_to(np.median(density.z, axis=0), density.z.shape)
            if self.term.event_size > 1
            else np.zeros(1)
        )

    @property
    def weights(self) -> np.ndarray:
        return self.keep * self.term.counts

    @cached_property
    def live(self) -> Predictor:
        """The predictor that places a row: its location, or else the one that varies most."""
        predictors = self.density.rows.predictors
        if self.density.location is not None or len(predictors) == 1 or not self.by_row:
            return self.density.location or predictors[0]
        at = self.term.at(self.term.parameters.probe)
        information = np.einsum("kkn->k", Profile.find(self.density, at).information()[1])
        ranks = [
            (p.size > 1, len(p.index), i) for p, i in zip(predictors, information, strict=True)
        ]
        return predictors[ranks.index(max(ranks))]

    @cached_property
    def held(self) -> list[Predictor]:
        return [each for each in self.density.rows.predictors if each is not self.live]

    @cached_property
    def by_row(self) -> bool:
        """Whether rows have a few predictors of their own, rather than many in common."""
        predictors = self.density.rows.predictors
        known = self.density.normalised or any(each.size > 1 for each in predictors)
        return self.term.elementwise and len(predictors) <= 4 and known

    @property
    def is_mixture(self) -> bool:
        """Whether scalar rows have a normalised density that sums over components or categories."""
        return self.density.normalised and self.term.event_size == 1 and not self.by_row

    def sits_on_spike(self, losses: np.ndarray, level: float) -> np.ndarray:
        """Find continuous rows that repeat a value, and whose losses are under a level.

        A component that collapses onto them has any likelihood it likes.
        """
        _, inverse = np.unique(self.term.values, return_inverse=True)
        is_tied = np.bincount(inverse, self.term.counts)[inverse] > 1
        return is_tied & (losses < level) & (not self.term.discrete)

    def loss(self, theta: np.ndarray, is_rough: bool) -> Rows:
        """Return the loss that the pilot minimises, on the scale of a log-likelihood near θ.

        From a θ that `is_rough`, the ratios of neighbouring counts are too wild to set a scale.
        """
        if self.density.normalised:
            return self._log_loss
        at, columns = self.term.at(theta), dict(self.density.columns)
        if self.term.discrete and is_rough:
            units = self.term.column(columns, 1 + 2 * np.median(np.abs(self.term.values)))
        else:
            units = unit_free(
                self.density, at, None if self.term.discrete else self._width(at), columns
            )
        rate = 1 if self.term.discrete else 0.5
        return Bound(self.term, score_matching(self.density, units), columns).rows(rate)

    @cached_property
    def _log_loss(self) -> Rows:
        return Bound(self.term, -self.density.logp).rows()

    def add_information(self, precision: np.ndarray, theta: np.ndarray) -> None:
        """Add the kept rows' Fisher information, which unlike the Hessian is never negative."""
        self._at = self.term.at(theta)
        self.profile = Profile.find(self.density, self._at, self.profile)
        self._mean_score, self._information, self._response = self.profile.information()
        add_gram(precision, theta, self.density.rows.predictors, self._information, self.weights)

    @np.errstate(all="ignore")
    def reweigh(self, theta: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """Set `reference` from the fit θ, and return how far each row should now be kept."""
        fitted = self.term.at(theta)
        at: At = fitted
        if self.by_row and self.live.size > 1:
            at = self._leave_one_out(theta, covariance)
        elif self.by_row:  # a shared predictor gives all rows the same leverage, which is left in
            self.variance = self._position_variance(theta, covariance)
            self.slack = np.maximum(1 - self.relative_variance, 1e-9)
        peak, deviance = self.deviance(at)
        share = self.slack if self.live.size > 1 else 1 / np.maximum(self.slack, 0.5)
        self.tightness = self._match_tightness(share * deviance)
        power = self.tightness * share
        width = self._width(at, self.profile) / np.sqrt(self.tightness)
        keep = self.is_plausible(power * deviance)
        # However small its weight, a rejected row with enough leverage would rule the fit.
        trust = np.where(keep > 0, 1, self.slack)
        mode = self.profile.mode if self.profile else self._modes
        self.reference = Reference(
            theta, at, fitted, mode, self.profile, peak, deviance, power, width, keep, trust
        )
        return keep

    def is_plausible(self, deviance: np.ndarray) -> np.ndarray:
        """Return 1 for each row to keep, and 0 for each to drop."""
        back, out = special.gammainccinv(self.term.event_size / 2, [_RETURN_TAIL, _DROP_TAIL])
        if self.by_row and self.held:  # a scale from a handful of rows may be far too small
            freedom = np.sum(self.weights * self.slack) + self.n_earlier
            deviance = deviance * np.clip(freedom / _AMPLE_FREEDOM, 0.1, 1)
        return (deviance < np.where(self.keep > 0.5, out, back)) * 1.0

    def deviance(self, at: At) -> tuple[np.ndarray, np.ndarray]:
        """Return the height of each row's density's mode, and how far below it the row lies."""
        log_q = self.density.rows.values(at)[0]
        log_q = np.where(np.isnan(log_q), -np.inf, log_q)
        peak = np.full(1, -np.inf)
        if self.term.event_size == 1:
            self.profile = Profile.find(self.density, at, self.profile)
            peak = self.profile.peak
        if not self.by_row and self.density.is_identical:  # it may have several modes, or none
            best = np.max(log_q, where=self.weights > 0, initial=-np.inf)
            peak = np.atleast_1d(best)
            if self.term.event_size > 1:  # in many dimensions, no row is near the mode
                peak = self._climb(at)[:1].clip(best, best + self.term.event_size)
        elif self.term.event_size > 1:
            peak = self._climb(at)
        with np.errstate(invalid="ignore"):
            return peak, np.nan_to_num(np.maximum(peak - log_q, 0), nan=np.inf, posinf=np.inf)

    def studentised(self) -> Reference:
        """Return the reference with each row's predictor moved so that its residual has unit size.

        A residual from the fit to the other rows is too large by the same factor by which one
        from the full fit is too small. The noise level is estimated from these.
        """
        reference = self.reference
        with np.errstate(all="ignore"):
            step = self._score(reference.at) / self.live_information
            if self.live.size > 1:
                share = 1 - np.sqrt(self.slack)
            else:
                share = 1 - np.maximum(self.slack, 0.5) ** -0.5
            step = np.nan_to_num(step * share)
            if self.density.location is None or not self.density.support.is_real_line:
                step = np.clip(step, -3 * self._spread, 3 * self._spread)
        at = {**reference.at, self.live: reference.at[self.live] + step}
        peak, deviance = self.deviance(at)
        power = np.full(1, self.tightness)
        return replace(
            reference,
            at=at,
            fitted=at,
            profile=self.profile,
            peak=peak,
            deviance=deviance,
            power=power,
        )

    def excess_variance(self, at: At) -> float:
        """Return how many times more the kept rows vary than the model allows, if clearly more."""
        weights = self.weights * self.slack
        with np.errstate(all="ignore"):
            squares = self._score(at) ** 2 / self.live_information
        total = weights.sum() + _PSEUDO_ROWS
        ratio = (weighted(np.nan_to_num(squares), weights).sum() + _PSEUDO_ROWS) / total
        return max(1.0, ratio / (1 + np.sqrt(2 / total)))

    def shift_to_fit(self, rows: np.ndarray) -> np.ndarray:
        """Return the change in the live predictor that would put some rows at their modes."""
        assert self.profile is not None
        profile = Profile.find(self.density, self._at, self.profile)
        return ((self.density.z - profile.mode) / self._response[self._slot])[rows]

    @property
    def relative_variance(self) -> np.ndarray:
        """The variance of each row's fitted value, in units of its noise."""
        return self.variance * self.live_information

    @property
    def _slot(self) -> int:
        return self.density.rows.predictors.index(self.live)

    @property
    def live_information(self) -> np.ndarray:
        return self._information[self._slot, self._slot]

    @property
    def _spread(self) -> np.ndarray:
        return np.sqrt(self.variance)

    @property
    def position(self) -> dict[Predictor, np.ndarray]:
        """The combination of predictors that places each row, in units of the live one.

        Another may move a row as the live one does: a negative binomial's mean is n (1 − p) / p.
        """
        predictors, k = self.density.rows.predictors, self._slot
        with np.errstate(all="ignore"):
            shares = np.nan_to_num(self._information[k] / self.live_information, posinf=0, neginf=0)
            overlaps = shares * self._information[k] / np.einsum("kkn->kn", self._information)
        return {
            predictor: share
            for predictor, share, overlap in zip(predictors, shares, overlaps, strict=True)
            if predictor is self.live or np.any(overlap > _SLIGHT_OVERLAP)
        }

    def _position_variance(self, theta: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        pairs = product(self.position.items(), repeat=2)
        parts = (a * b * one.covariance(other, theta, covariance) for (one, a), (other, b) in pairs)
        return np.maximum(reduce(np.add, parts), 0)

    def _score(self, at: At) -> np.ndarray:
        return self.density.rows.slopes(at)[self._slot][0] - self._mean_score[self._slot]

    def _leave_one_out(self, theta: np.ndarray, covariance: np.ndarray) -> At:
        """Take one Newton step from the fit to the fit without each row."""
        self.variance = self._position_variance(theta, covariance)
        own = np.minimum(self.weights, self.keep)  # one copy of a repeated row
        without = self.variance / np.maximum(1 - own * self.relative_variance, 1e-12)
        odds = without * self.live_information
        self.slack = np.nan_to_num(1 / (1 + odds))
        step = np.nan_to_num(weighted(without * self._score(self._at), own))
        if self.density.location is None or not self.density.support.is_real_line:
            # The step is only linear, and past a few units a log or logit scale is far from that.
            step = np.clip(step, -3 - 3 * self._spread, 3 + 3 * self._spread)
        return {**self._at, self.live: self._at[self.live] - step}

    def _match_tightness(self, deviance: np.ndarray) -> float:
        """Scale the deviances until their robust mean is that of a Gaussian's.

        This undoes the trimming's shrinkage of the noise scale, and the pull of near outliers on
        it. A scale that the model fixes is only ever widened.
        """
        dimension = self.term.event_size
        power = default_power(dimension)
        target = dimension / (2 * (1 + power))
        ceiling = 1.0 if self.term.discrete or (self.by_row and not self.held) else 25.0
        deviance = np.nan_to_num(np.minimum(deviance, 1e100), nan=1e100)
        counts = self.term.counts * self.slack
        agreeing = _PSEUDO_ROWS + self.n_earlier
        typical = weighted(deviance, self.weights).sum() + self.n_earlier * dimension / 2
        tightness = min(
            (self.weights.sum() + self.n_earlier + 1e-9) * dimension / 2 / (typical + 1e-9), 1.0
        )
        for _ in range(50):
            weights = counts * np.exp(-power * tightness * deviance)
            previous = tightness
            tightness = min(
                (weights.sum() + agreeing) / (weights @ deviance / target + agreeing), ceiling
            )
            if abs(tightness / previous - 1) < 1e-4:
                break
        return tightness

    def _width(self, at: At, profile: Profile | None = None) -> np.ndarray:
        if self.term.event_size == 1 and (self.by_row or not self.density.is_identical):
            return (profile or Profile.find(self.density, at, self.profile)).width
        kept = (self.density.z - self._modes)[self.weights > 0]
        return np.atleast_1d(kept.std(axis=0))

    def _climb(self, at: At) -> np.ndarray:
        """Find the height of each multivariate row's density at its mode."""
        density, term = self.density, self.term
        slope = term.rows(derivative(density.log_q, term.y) * density.stretch, density.columns)
        z = self._modes.copy()

        def evaluate(points: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            z[which] = points
            gradient = slope.rebound({term.y: density.support.from_real(z)}).values(at)
            return -density.log_q_at(z[None], at)[0, which], -gradient.reshape(z.shape)[which]

        solution = minimise(
            evaluate, z.copy(), np.diag(self._width(at)), tolerance=1e-4, max_evaluations=100
        )
        self._modes = np.where(solution.converged[:, None], solution.theta, self._modes)
        return -solution.value


def fit_to_kept(
    rest: Objective, judges: Sequence[Judge], theta: np.ndarray, is_rough: bool = False
) -> Objective:
    """Return what a pilot minimises near θ: the `rest`, and the losses of the kept rows."""
    losses = [*rest.losses, *((judge.term, judge.loss(theta, is_rough)) for judge in judges)]
    return replace(rest, losses=losses).weighted({judge.term: judge.weights for judge in judges})
