"""Calibration row by row, for a term whose rows have a few predictors each.

The loss acts on the predictor that places a row, with the others, such as a noise scale, held at
their estimates. So the loss has no plateau in them, and latent effects cannot bias them. They get
a Gaussian term instead, from the loss's own gradient. Both parts are scaled so that the variance
of the gradient equals the curvature, as for a log-likelihood.
"""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_postbayes.calibration.judge import Judge
from pymc_postbayes.calibration.resolved import ResolvedTerm
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import Block
from pymc_postbayes.core.profile import At, Profile, default_power
from pymc_postbayes.core.rows import Column, Rows
from pymc_postbayes.graphs.degree import degree
from pymc_postbayes.graphs.walk import rebuild
from pymc_postbayes.losses.base import Loss

_NODES = 33
_NEGLIGIBLE = 1e-5  # a correlation this small is rounding, and would spoil conjugacy
_STILL = 0.005  # a move, in the noise of one row, that leaves the moments as they were
_LINKED_NOISE = 1.5  # on a log or logit scale, the most over which the information is steady
_GUARD_POSTERIOR_SDS, _GUARD_NOISE_SDS = 3.0, 0.5


class RowCalibration:
    """The calibrated loss of one term, expanded at held predictors that `update` moves."""

    def __init__(self, loss: Loss, judge: Judge) -> None:
        self.loss, self.judge, self.term = loss, judge, judge.term
        self.bound = loss.bind(judge.term, judge.density, judge.reference)
        self._reference = judge.studentised()
        self._studentised = loss.bind(judge.term, judge.density, self._reference).rows()
        self._predictors = [judge.live, *judge.held]
        self._slots = [
            next(slot for slot, each in self.term.predictors.items() if each is predictor)
            for predictor in self._predictors
        ]
        self._at = dict(self._reference.at)
        self._fitted = judge.reference.fitted[judge.live]
        self._profile = judge.profile
        self._moments, self._drift = self._integrate(), 0.0
        self._expand()
        if (
            np.average(
                np.broadcast_to(self._rate > 0, judge.keep.shape), weights=judge.weights + 1e-9
            )
            < 0.5
        ):
            raise ValueError(
                f"{loss} cannot be calibrated on '{self.term.name}' ({self.term.family}): at the "
                "pilot fit its gradient is zero or not finite for most rows. Try another loss, or "
                "priors that keep the parameters away from extreme values."
            )

    @property
    def unsettled(self) -> list[Block]:
        return [block for predictor in self.judge.held for block in predictor.function.blocks]

    def resolve(self) -> ResolvedTerm:
        pieces, is_guarded = self.pieces(), self._is_bounded or bool(self.judge.held)
        return ResolvedTerm(
            self.bound, float(np.median(self.rate)), pieces, pieces, is_guarded=is_guarded
        )

    def update(self, theta: np.ndarray, rest: Objective) -> float:
        """Hold the other predictors at their values at θ. Return the move in standard errors."""
        if not self.judge.held:
            return 0.0
        moved = 0.0
        for k, predictor in enumerate(self.judge.held, start=1):
            # Far from the pilot a bounded loss levels off, and its gradient says nothing.
            pilot = self._reference.at[predictor]
            noise = min(self._row_noise[k], _LINKED_NOISE if predictor.is_linked else np.inf)
            reach = (0.4 if self.loss.follows_model else 1.5) * noise
            step = (
                np.clip(predictor.value(theta[None]), pilot - reach, pilot + reach)
                - self._at[predictor]
            )
            moved += np.sum(step**2 * self._precision[:, k, k] * self.term.counts)
            self._at[predictor] = self._at[predictor] + step
            self._drift += np.abs(step).max() / self._row_noise[k]
            if self._projection[:, k - 1].any():
                self._at[self.judge.live] = (
                    self._at[self.judge.live] - self._projection[:, k - 1] * step
                )
                self._fitted = self._fitted - self._projection[:, k - 1] * step
        if not self._drift < _STILL:
            self._moments, self._drift = self._integrate(), 0.0
        self._expand()
        return np.sqrt(moved)

    @property
    def rate(self) -> np.ndarray:
        """The learning rate of each row's loss, or of all of them."""
        judge = self.judge
        if not judge.held:
            return self._rate / judge.excess_variance(self._reference.at)
        # A held noise scale is an estimate, which widens an interval as Student's t does.
        return self._rate / (1 + 2 / self._freedom)

    @property
    def _freedom(self) -> float:
        """The degrees of freedom of the held predictors' robust estimate."""
        judge = self.judge
        return max(0.75 * (np.sum(judge.weights * judge.slack) + judge.n_earlier), 0.5)

    @property
    def _is_bounded(self) -> bool:
        """Whether the loss may level off in the live predictor."""
        return degree(self.bound.expression, {self._slots[0]: 1}) > 2

    def pieces(self) -> list[Rows]:
        """Return the row functions whose sum is the calibrated loss."""
        return [self._live_piece(), *([self._held_piece()] if self.judge.held else [])]

    def _live_piece(self) -> Rows:
        term, columns = self.term, dict(self.bound.columns)
        position, replacements = self._slots[0], {}
        for k, slot in enumerate(self._slots[1:]):
            replacements[slot] = term.column(columns, self._at[self._predictors[k + 1]][0])
            if self._projection[:, k].any():
                position += term.column(columns, self._projection[:, k]) * (
                    slot - replacements[slot]
                )
        [loss] = rebuild([self.bound.expression], {**replacements, self._slots[0]: position})
        loss = term.column(columns, self.rate) * loss
        if self._is_bounded:
            loss += self._guard(position, columns)
        return term.rows(loss if self.judge.held else term.where_valid(loss), columns)

    def _guard(self, position: Variable, columns: dict[Variable, Column]) -> Variable:
        """Return a barrier that is zero near the pilot and quadratic beyond."""
        term, judge = self.term, self.judge
        stiffness = self._rate * self._curvature
        with np.errstate(divide="ignore"):
            noise = np.minimum(stiffness**-0.5, 1e150)
        # The rows of a group may all err together.
        together = 1 if term.groups is None else term.n_rows / len(np.unique(term.groups))
        radius = (
            _GUARD_POSTERIOR_SDS * np.sqrt(together * judge.variance) + _GUARD_NOISE_SDS * noise
        )
        distance = pt.abs(position - term.column(columns, self._fitted[0]))
        excess = pt.maximum(distance - term.column(columns, radius), 0)
        return term.column(columns, stiffness * judge.keep / 2) * excess**2

    def _held_piece(self) -> Rows:
        term = self.term
        columns: dict[Variable, Column] = {}
        centres = [self._fitted, *(self._at[each] for each in self.judge.held)]
        used = [k for k in range(len(centres)) if k or self._precision[:, 0, 0].any()]
        offsets = {k: self._slots[k] - term.column(columns, centres[k][0]) for k in used}
        loss = 0
        for k in used:
            pull = pt.add(
                *(term.column(columns, self._precision[:, k, j]) * offsets[j] for j in used)
            )
            loss += offsets[k] * (term.column(columns, self._slope[:, k]) + pull / 2)
        return term.rows(term.where_valid(loss), columns)

    def _expand(self) -> None:
        curvature, variance = map(np.copy, self._moments)
        with np.errstate(all="ignore"):
            sd = np.sqrt(np.einsum("nkk->nk", variance))
            self._curvature = np.maximum(curvature[:, 0, 0], 0)
            self._rate = np.nan_to_num(self._curvature / variance[:, 0, 0], posinf=0)
            if not self.loss.follows_model:  # the user's weights say how rows compare
                share = self.judge.variance * self.term.counts
                self._rate = np.atleast_1d(
                    (share * self._curvature).sum() / (share * variance[:, 0, 0]).sum()
                )
            elif self.term.discrete:
                self._rate = self._rate * self._certainty_discount()
            if not self.judge.held:
                return
            diagonal = np.sqrt(np.abs(np.einsum("nkk->nk", curvature)))
            for matrix, scale in ((curvature, diagonal), (variance, sd)):
                correlation = np.nan_to_num(matrix / scale[:, :, None] / scale[:, None])
                matrix *= np.abs(correlation).max(axis=0) > _NEGLIGIBLE
            self._projection = np.nan_to_num(
                curvature[:, 0, 1:] / curvature[:, :1, 0], posinf=0, neginf=0
            )

            # The held predictors' gradients, less what the live one explains, and standardised.
            regression = np.nan_to_num(variance[:, 1:, :1] / variance[:, :1, :1])
            unit = np.nan_to_num(1 / sd[:, 1:, None], posinf=0)
            response = unit * (curvature[:, 1:] - regression * curvature[:, :1])
            residual = unit * (variance[:, 1:, 1:] - regression * variance[:, :1, 1:]) * unit.mT
            gain = response.mT @ np.linalg.inv(residual + 1e-7 * np.eye(len(self.judge.held)))
            gradient = _stacked(self._studentised, self._at, self._predictors)[0, :, :, None]
            gradient = unit * (gradient[:, 1:] - regression * gradient[:, :1])
        # With few rows, the pilot's choice of outliers adds to the error of a scale.
        share = self.judge.slack[:, None] / (1 + 4 / self._freedom)
        self._slope = share * np.einsum("nkj,nj->nk", gain, np.nan_to_num(gradient[..., 0]))
        information = gain @ response
        self._precision = (share * self.judge.keep[:, None])[..., None] * information
        self._row_noise = (np.einsum("nkk->k", information) / len(information) + 1e-300) ** -0.5

    def _certainty_discount(self) -> np.ndarray:
        """Lower the rate of rows whose outcome is nearly certain, and raise the others' to match.

        With two outcomes every loss has the likelihood's gradient once it is calibrated row by row,
        so a wrong outcome at a remote covariate would have its full pull.
        """
        doubt = 1 - self._mode_mass
        discount = np.minimum(2 * doubt, 1) ** default_power(1)
        share = self.judge.weights * self.judge.variance * self._rate * self._curvature * discount
        return discount * share.sum() / np.sum(share * discount)

    def _integrate(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's expected Hessian and gradient covariance under the model.

        The gradient has mean zero at every θ, so its expected derivative is minus its covariance
        with the score. That needs no second derivatives, and holds across kinks.
        """
        density, term = self.judge.density, self.term
        self._profile = profile = Profile.find(density, self._at, self._profile)
        y, mass = profile.quadrature(_NODES)
        self._mode_mass = mass.max(axis=0)
        at, reference = profile.at, self._reference
        if self.loss.follows_model:
            assert reference.profile is not None
            centred = dict(reference.profile.at)
            if density.location is not None:
                offset = (reference.at[density.location] - self._at[density.location])[:, :1]
                centred[density.location] = offset
            ideal = replace(reference.profile, shift=np.zeros(1))
            reference = replace(
                reference,
                at=centred,
                fitted=centred,
                profile=ideal,
                deviance=np.zeros(1),
                keep=np.ones(1),
                trust=np.ones(1),
            )
        else:
            at = self._at
            y = density.support.from_real(density.support.to_real(y) + profile.shift)
        rows = self.loss.bind(term, density, reference).rows()

        sums: list = [0, 0, 0, 0]
        step = max(2**16 // y.shape[1], 1)
        for start in range(0, len(y), step):
            nodes, chance = {term.y: y[start : start + step]}, mass[start : start + step, :, None]
            gradient = np.nan_to_num(
                _stacked(rows.rebound(nodes), at, self._predictors), posinf=0, neginf=0
            )
            score = np.nan_to_num(
                _stacked(density.rows.rebound(nodes), at, self._predictors), posinf=0, neginf=0
            )
            gradient, score, chance = np.broadcast_arrays(gradient, score, chance)
            spread = chance * gradient
            parts = (
                spread.sum(0),
                (chance * score).sum(0),
                *(np.einsum("mnk,mnj->nkj", spread, x) for x in (score, gradient)),
            )
            sums = [total + part for total, part in zip(sums, parts, strict=True)]
        mean, mean_score, cross, square = sums
        left = mean[:, :, None]
        return left * mean_score[:, None] - cross, square - left * mean[:, None]


def _stacked(rows: Rows, at: At, predictors: list) -> np.ndarray:
    """Return the gradient in `predictors` as an array of shape (batch, row, predictor)."""
    slopes = dict(zip(rows.predictors, rows.slopes(at), strict=True))
    return np.stack(
        np.broadcast_arrays(*(np.atleast_2d(slopes.get(p, 0.0)) for p in predictors)), axis=-1
    )
