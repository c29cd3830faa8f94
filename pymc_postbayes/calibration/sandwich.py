"""Calibration from the rows' own gradients, for any loss that cannot be calibrated row by row.

At the loss's minimiser, with J its Hessian and I the sum of its rows' squared gradients, the
estimate has covariance J⁻¹ I J⁻¹. The learning rate is the largest that is overconfident in no
direction, and a Gaussian term makes up the precision that this leaves missing in the others.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy import special

from pymc_postbayes.calibration.resolved import ResolvedTerm
from pymc_postbayes.calibration.roles import MAX_SCALE_SIZE, Hierarchy
from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import Block, positions, quadratic_blocks
from pymc_postbayes.core.rows import Column, Rows
from pymc_postbayes.core.sums import weighted
from pymc_postbayes.graphs.degree import degree
from pymc_postbayes.graphs.walk import operation, rebuild
from pymc_postbayes.losses.base import Bound

_GUARD_TAIL = 0.001
_CLAMP_MARGIN = 4.0  # in posterior sds beyond the guard, where the guard alone costs 32 nats
_SECANT_DRAWS = 200


@dataclass(frozen=True)
class Moments:
    """I and the gradient, in coordinates ``dual.T @ θ`` in which J is the identity."""

    dual: np.ndarray
    variance: np.ndarray
    gradient: np.ndarray


class SandwichCalibration:
    """The calibrated loss of one term, given the `rest` of the objective."""

    def __init__(self, bound: Bound, hierarchy: Hierarchy, theta: np.ndarray) -> None:
        self.bound, self.term, self.hierarchy = bound, bound.term, hierarchy
        self._rows = bound.rows()
        self._alone = Objective([(self.term, self._rows)], [])
        self.rate = rough_rate(bound, theta)
        """The one learning rate that is right on average over the directions."""

    @property
    def unsettled(self) -> list[Block]:
        return self._rows.blocks

    def pieces(self) -> list[Rows]:
        return [self.bound.rows(self.rate)]

    def resolve(self) -> ResolvedTerm:
        rate, guard = self.posterior_rate, self._guard()
        return ResolvedTerm(
            self.bound,
            rate,
            pieces=[self._clamped(rate)],
            resampled=[self._clamped(self.rate)],
            unguarded=self.pieces(),
            top_up=self._top_up(),
            guard=guard,
            is_guarded=guard is not None,
        )

    def update(self, theta: np.ndarray, rest: Objective) -> float:
        """Measure the loss at θ, a minimiser at the current rate. Return the rate's log change."""
        self._theta, counts = theta, self.term.counts
        gradients = self._rows.row_gradients(theta, self.term.at(theta))
        gradients = weighted(gradients, (counts > 0)[:, None] * 1.0)
        rest_hessian = rest.hessian(theta)
        expected = self.bound.curvature or self._alone.hessian
        curvature = self._secant(theta, rest) if self.term.kinked else expected(theta)

        self.whitening = whitening = inverse_root(self.rate * curvature + rest_hessian)
        shares, axes = np.linalg.eigh(
            self.rate * whitening.T @ np.nan_to_num(curvature) @ whitening
        )
        used = np.abs(shares) > 1e-10
        shares, axes = np.abs(shares[used]), axes[:, used]
        basis = whitening @ axes * np.sqrt(self.rate / shares)
        dual = np.linalg.solve(whitening.T, axes) * np.sqrt(shares / self.rate)

        scores = gradients @ basis
        n_rows, total = counts.sum(), counts @ scores
        centred = scores - total / n_rows
        variance = centred.T @ (counts[:, None] * centred)
        shares = np.minimum(shares, 1)
        freedom = n_rows - shares.sum()
        if self.term.groups is not None:
            sums = np.zeros((self.term.groups.max() + 1, len(shares)))
            np.add.at(sums, self.term.groups, counts[:, None] * centred)
            variance = sums.T @ sums
        typical = shares @ np.diag(variance) / max(shares.sum(), 1e-300)
        if not (freedom > 0.5 and 0 < typical < np.inf):
            raise ValueError(
                f"The learning rate of '{self.term.name}' cannot be calibrated: its rows are too "
                "few or too alike, or its loss is flat at the fit. Give a number as learning_rate."
            )
        # With few rows for each direction I is noisy, so it leans towards the one number.
        lean = 1.0 if self.hierarchy.latent else len(shares) / (n_rows + len(shares))
        variance = (1 - lean) * variance + lean * typical * np.eye(len(shares))
        inflation = (n_rows + 1) / freedom
        previous, self.rate = self.rate, 1 / (typical * inflation)
        self._moments = Moments(dual, variance * inflation, total)
        calibrated = dual @ np.linalg.inv(self._moments.variance) @ dual.T
        self.factor = inverse_root(calibrated + rest_hessian)
        self._precision = calibrated + rest_hessian
        return abs(np.log(self.rate / previous))

    @property
    def posterior_rate(self) -> float:
        return 1 / np.linalg.eigvalsh(self._moments.variance)[-1]

    def _clamped(self, rate: float) -> Rows:
        """Return the loss at a given rate, made flat far from the fit if it could fall for ever.

        That happens as a scale shrinks onto one row, and no barrier would outgrow it.
        """
        rows, term = self.bound.rows(rate), self.term
        is_bounded_below = self._quadratic or term.discrete or term.event_size > 1
        if is_bounded_below or self.hierarchy.latent or term.distribution is None:
            return rows
        size = len(self.factor)
        reach = self.factor.T * (_radius(size) + _CLAMP_MARGIN) * np.sqrt(size)
        columns, clamped = dict(rows.columns), {}
        for slot, predictor in rows.slots.items():
            values = predictor.value(self._theta + np.vstack([reach, 0 * reach[:1], -reach]))
            low, high = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
            ends = {slot.type(): Column(low), slot.type(): Column(2 * high - low)}
            columns |= ends
            clamped[slot] = pt.clip(slot, *ends)
        unclamped = {condition: condition for condition in term.conditions}
        return rows.with_expression(rebuild([rows.expression], clamped | unclamped)[0], columns)

    def _top_up(self) -> Variable:
        """Return the Gaussian term, centred on the loss's own minimiser, as a penalty."""
        moments = self._moments
        missing = np.linalg.inv(moments.variance) - self.posterior_rate * np.eye(
            len(moments.variance)
        )
        blocks = self._rows.blocks
        offset = moments.dual[positions(blocks)].T @ self._offsets(blocks) + moments.gradient
        return offset @ (missing @ offset) / 2 - self._volume()

    def _volume(self) -> Variable | float:
        """Return ½ log det of the quadratic variables' precision, to first order in the others.

        Integrating those out would add it, and push a scale up by several of its own sds when
        there are many coefficients.
        """
        others, inner = self._guarded, positions(self._quadratic)
        if not (len(inner) and 0 < len(positions(others)) <= MAX_SCALE_SIZE):
            return 0.0
        block, slopes = np.ix_(inner, inner), []
        factor = inverse_root(self._precision[block])
        for position in positions(others):
            step = (
                0.1
                * np.linalg.norm(self.factor[position])
                * (np.arange(len(self._theta)) == position)
            )
            change = self._alone.hessian(self._theta + step) - self._alone.hessian(
                self._theta - step
            )
            slopes.append(np.trace(factor.T @ change[block] @ factor) / (4 * step[position]))
        return self.posterior_rate * np.array(slopes) @ self._offsets(others)

    @property
    def _guarded(self) -> list[Block]:
        exempt = [*self._quadratic, *self.hierarchy.latent, *self.hierarchy.scales]
        return [block for block in self._rows.blocks if block not in exempt]

    def _guard(self) -> Variable | None:
        """Return a barrier in the variables in which the loss may level off, zero near the fit."""
        blocks = self._guarded
        if not blocks:
            return None
        rows = self.factor[positions(blocks)]
        whitening = inverse_root(rows @ rows.T)
        radius = _radius(len(rows))
        squared = pt.sum((whitening.T @ self._offsets(blocks)) ** 2)
        return 2 * (pt.sqrt(pt.maximum(squared, radius**2)) - radius) ** 2

    @cached_property
    def _quadratic(self) -> list[Block]:
        """The variables in whose constrained values the loss is quadratic."""
        rows = self._rows
        unchecked = rows.expression
        if self.term.conditions and isinstance(operation(unchecked), ps.Switch):
            unchecked = unchecked.owner.inputs[1]

        def degree_in(blocks: list[Block]) -> float:
            given = {block.rv: 0 for block in self.term.parameters.blocks} | {
                b.rv: 1 for b in blocks
            }
            return degree(
                unchecked, {slot: degree(p.graph, given) for slot, p in rows.slots.items()}
            )

        return quadratic_blocks([block for block in rows.blocks if block.is_boxed], degree_in)

    def _offsets(self, blocks: list[Block]) -> Variable:
        """Return θ − θ̂, to first order in a variable whose own value keeps the loss quadratic."""
        parameters, theta, offsets = self.term.parameters, self._theta, []
        for block in blocks:
            if block in self._quadratic and block.transform is not None:
                slope = (
                    parameters.at(block.rv, theta + 1e-5) - parameters.at(block.rv, theta - 1e-5)
                ) / 2e-5
                offsets.append(((block.rv - parameters.at(block.rv, theta)) / slope).ravel())
            else:
                offsets.append(parameters.unconstrained(block).ravel() - theta[block.index])
        return pt.concatenate(offsets)

    def _secant(self, theta: np.ndarray, rest: Objective) -> np.ndarray:
        """Estimate the curvature of a loss with kinks from its gradient at bootstrap draws."""
        rng, counts = np.random.default_rng(0), self.term.counts
        n_draws = max(_SECANT_DRAWS, 4 * len(theta))
        whole = replace(rest, losses=[*rest.losses, (self.term, self.bound.rows(self.rate))])
        factor = inverse_root(whole.hessian(theta))
        step, steps, slopes = max(2**20 // len(counts), 1), [], []
        for start in range(0, n_draws, step):
            size = min(step, n_draws - start)
            weights = rng.standard_gamma(counts, (size, len(counts)))
            starts = theta + 0.1 * rng.normal(size=(size, len(theta))) @ factor.T
            draws = (
                whole.weighted({self.term: weights}).minimise(starts, factor, tolerance=1e-3).theta
            )
            # Reaching past the draws averages over more kinks, which steadies the estimate.
            steps.append(2 * (draws - theta))
            ahead, behind = (
                self._alone.value_and_gradient(theta + sign * steps[-1])[1] for sign in (1, -1)
            )
            slopes.append((ahead - behind) / 2)
        whitened = np.linalg.solve(factor, np.vstack(steps).T).T
        curvature = np.linalg.lstsq(whitened, np.vstack(slopes) @ factor)[0]
        inverse = np.linalg.inv(factor)
        return inverse.T @ (curvature + curvature.T) / 2 @ inverse


def rough_rate(bound: Bound, theta: np.ndarray) -> float:
    """Return a rate at which the rows' losses vary by about a nat, as log-likelihoods do."""
    term = bound.term
    losses = np.broadcast_to(bound.rows().values(term.at(theta)), (1, term.n_rows))[
        0, term.counts > 0
    ]
    with np.errstate(invalid="ignore"):
        distances = np.abs(losses - np.median(losses))
    distances = distances[np.isfinite(distances) & (distances > 0)]
    return float(1 / np.quantile(distances, 0.6)) if len(distances) else 1.0


def _radius(dimension: int) -> float:
    return float(np.sqrt(special.chdtri(dimension, _GUARD_TAIL)))
