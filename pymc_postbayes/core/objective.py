"""The negative log posterior as a function of θ, with a weight on each row."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from scipy.cluster.hierarchy import DisjointSet

from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.minimise import Solution, inverse_root, minimise
from pymc_postbayes.core.parameters import Block, ThetaFunction
from pymc_postbayes.core.predictor import Predictor
from pymc_postbayes.core.rows import Rows
from pymc_postbayes.core.sums import add_gram, weighted_sum
from pymc_postbayes.core.term import DataTerm

type Weights = Mapping[Any, np.ndarray]

_MATRICES = 8  # a Hessian, its factors, and the arrays that make them


def check_curvature_fits(size: int) -> None:
    check_memory(
        _MATRICES * size**2,
        f"The curvature in {size:,} free parameters",
        "Fit fewer effects at once, or use pm.sample with a heavy-tailed likelihood.",
    )


@dataclass(frozen=True)
class Quadratic:
    """The penalty ``slope·δ + ½ δᵀ precision δ``, where δ is ``θ[index] − centre``."""

    index: np.ndarray
    centre: np.ndarray
    precision: np.ndarray
    slope: Any = 0.0


@dataclass(frozen=True, eq=False)
class Objective:
    """Σ_terms Σ_i w_i loss_i(θ) − Σ prior_weight × log prior + quadratics.

    `weights` maps a term, or one of its `Rows`, to an array of shape (batch, row), and defaults to
    the term's counts.
    `inputs` gives some of the losses' columns a value for each problem in the batch.
    """

    losses: Sequence[tuple[DataTerm, Rows]]
    log_priors: Sequence[ThetaFunction]
    quadratics: Sequence[Quadratic] = ()
    prior_weight: float | Mapping[ThetaFunction, float] = 1.0
    weights: Weights = field(default_factory=dict)
    inputs: Mapping[Variable, np.ndarray] = field(default_factory=dict)

    def weighted(self, weights: Weights) -> "Objective":
        return replace(self, weights={term: np.atleast_2d(w) for term, w in weights.items()})

    def fused(self) -> "Objective":
        """Return the same objective, compiled for a long job."""
        return replace(self, losses=[(term, rows.fused()) for term, rows in self.losses])

    @property
    def weighted_priors(self) -> list[tuple[ThetaFunction, float]]:
        weight = self.prior_weight
        return [(f, weight[f] if isinstance(weight, Mapping) else weight) for f in self.log_priors]

    def row_weights(self, term: DataTerm, rows: Rows) -> np.ndarray:
        return self.weights.get(rows, self.weights.get(term, term.counts[None]))

    def merged(self) -> "Objective":
        """Return the same objective under the terms' counts, with tied rows evaluated once."""
        merged = [(term, *rows.distinct(term.counts)) for term, rows in self.losses]
        weights = {rows: counts[None] for _, rows, counts in merged}
        return replace(self, losses=[each[:2] for each in merged], weights=weights)

    def value(self, theta: np.ndarray) -> np.ndarray:
        at = self._predictors(theta)
        value = self._quadratics(theta)[0]
        with np.errstate(all="ignore"):
            for _, rows, weights in self._weighted_losses():
                value = value + weighted_sum(rows.values(at), weights)
            for prior, weight in self.weighted_priors:
                value -= weight * prior.value(theta)
        return value

    def value_and_gradient(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate each problem at its own θ, or all of them at one."""
        value, gradient = self._quadratics(theta)
        with np.errstate(all="ignore"):
            for prior, weight in self.weighted_priors:
                logp, slope = prior.value_and_pullback(theta, np.ones(1))
                value -= weight * logp
                gradient[:, prior.index] -= weight * slope
            data_value, slopes = self._data_terms(self._predictors(theta))
            value = value + data_value
            gradient = np.repeat(gradient, len(value) // len(gradient), axis=0)
            for predictor, slope in slopes.items():
                gradient[:, predictor.index] += predictor.pullback(theta, slope)
        return value, gradient

    def evaluate(self, theta: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the value and gradient of the problems `which`, in rising order."""

        def select(arrays: Mapping[Any, np.ndarray]) -> dict[Any, np.ndarray]:
            return {key: x if len(x) in (1, len(which)) else x[which] for key, x in arrays.items()}

        chosen = replace(self, weights=select(self.weights), inputs=select(self.inputs))
        is_shared = len(theta) > 1 and np.all(theta == theta[0])
        value, gradient = chosen.value_and_gradient(theta[:1] if is_shared else theta)
        copies = len(theta) // len(value)
        return np.repeat(value, copies), np.repeat(gradient, copies, axis=0)

    def hessian(self, theta: np.ndarray, *, exact: bool = False) -> np.ndarray:
        """Return the Hessian at one θ; unless `exact`, with the predictors taken as linear.

        A loss with a kink has no curvature to differentiate. The outer product of its rows'
        gradients stands in, which is the same in expectation once the loss is calibrated.
        """
        check_curvature_fits(len(theta))
        hessian = np.zeros((len(theta), len(theta)))
        at = self._predictors(theta[None])
        with np.errstate(all="ignore"):
            for term, rows, weights in self._weighted_losses():
                if rows.elementwise and term.kinked:
                    slopes = rows.slopes(at)
                    outer = [[left * right for right in slopes] for left in slopes]
                    add_gram(hessian, theta, rows.predictors, outer, weights[0])
                else:
                    rows.add_hessian(hessian, theta, at, weights)
            for predictor, slope in self._data_terms(at)[1].items() if exact else ():
                if not predictor.affine:
                    block = np.ix_(predictor.index, predictor.index)
                    hessian[block] += predictor.function.hessian(theta, slope[0])
            for prior, weight in self.weighted_priors:
                block = np.ix_(prior.index, prior.index)
                hessian[block] -= weight * prior.hessian(theta, np.ones(()))
        for quadratic in self.quadratics:
            hessian[np.ix_(quadratic.index, quadratic.index)] += quadratic.precision
        return hessian

    def sds(self, theta: np.ndarray) -> np.ndarray:
        """Return each entry's sd given the others, which is infinite if it has no curvature."""
        with np.errstate(divide="ignore"):
            return np.nan_to_num(np.abs(np.diag(self.hessian(theta)))) ** -0.5

    def minimise(self, start: np.ndarray, factor: np.ndarray, **options: Any) -> Solution:
        """Minimise from each row of `start`, under the matching row of the weights."""
        return minimise(self.evaluate, start, factor, **options)

    def descend(
        self,
        theta: np.ndarray,
        moving: np.ndarray | None = None,
        tolerance: float = 1e-8,
        attempts: int = 100,
    ) -> Solution:
        """Minimise over the positions `moving` by Newton steps, from one start or several."""
        size = theta.shape[-1]
        moving = np.arange(size) if moving is None else moving
        starts = np.array([self._finite_near(start, moving) for start in np.atleast_2d(theta)])
        pending = np.arange(len(starts))
        found = Solution(starts, np.full(len(starts), np.inf), pending < 0, 0 * pending)
        for attempt in range(attempts):
            factors = np.zeros((len(pending), size, len(moving)))
            for factor, start in zip(factors, found.theta[pending], strict=True):
                if len(moving):
                    factor[moving] = inverse_root(self.hessian(start)[np.ix_(moving, moving)])
            budget = 8 + min(attempt**2, 200)
            step = self.minimise(
                found.theta[pending], factors, tolerance=tolerance, max_evaluations=budget
            )
            with np.errstate(invalid="ignore"):
                has_stalled = found.value[pending] - step.value < 100 * tolerance
            found.take(pending, step, pending >= 0)
            # Only a fresh Hessian vouches for convergence; an old one may belong to a far place.
            is_done = ((step.evaluations == 1) | has_stalled) & (step.converged | (attempt > 3))
            pending = pending[~is_done & np.isfinite(step.value)]
            if not len(pending):
                break
        return found

    def components(self, blocks: Sequence[Block]) -> list[tuple[list[Block], "Objective"]]:
        """Split into objectives in disjoint sets of the variables, which are then independent."""
        groups = DisjointSet(blocks)
        scopes = [rows.blocks for _, rows in self.losses] + [f.blocks for f in self.log_priors]
        covered = [[b for b in blocks if np.isin(b.index, q.index).any()] for q in self.quadratics]
        for scope in scopes + covered:
            for block in scope[1:]:
                groups.merge(scope[0], block)
        return [
            (
                [block for block in blocks if block in group],
                replace(
                    self,
                    losses=[pair for pair in self.losses if not group.isdisjoint(pair[1].blocks)],
                    log_priors=[f for f in self.log_priors if not group.isdisjoint(f.blocks)],
                    quadratics=[
                        q
                        for q, scope in zip(self.quadratics, covered, strict=True)
                        if not group.isdisjoint(scope)
                    ],
                ),
            )
            for group in groups.subsets()
        ]

    def degree(self, blocks: Collection[Block]) -> float:
        """Bound the polynomial degree in some variables, with the others held fixed."""
        parts: list[Any] = [*(rows for _, rows in self.losses), *self.log_priors]
        return max((part.degree(blocks) for part in parts), default=0)

    def _finite_near(self, theta: np.ndarray, moving: np.ndarray) -> np.ndarray:
        """Step off a start where the objective or its gradient overflows, or is 0 / 0."""
        rng = np.random.default_rng(0)
        for shrink, noise in [(1, 0), (1, 1e-3), (0.5, 0.1), (0, 0.1), *[(1, 1), (0, 1)] * 8]:
            trial = theta.copy()
            trial[moving] = shrink * theta[moving] + noise * rng.normal(size=len(moving))
            value, gradient = self.value_and_gradient(trial[None])
            if np.isfinite(value[0]) and np.isfinite(gradient[0, moving]).all():
                return trial
        return theta

    def _weighted_losses(self) -> Iterator[tuple[DataTerm, Rows, np.ndarray]]:
        for term, rows in self.losses:
            weights = self.row_weights(term, rows)
            yield term, rows.weighing(weights).given(self.inputs), weights

    def _predictors(self, theta: np.ndarray) -> dict[Predictor, np.ndarray]:
        used = dict.fromkeys(each for _, rows in self.losses for each in rows.predictors)
        with np.errstate(all="ignore"):
            return {predictor: predictor.value(theta) for predictor in used}

    def _data_terms(
        self, at: Mapping[Predictor, np.ndarray]
    ) -> tuple[Any, dict[Predictor, np.ndarray]]:
        value: Any = 0.0
        slopes: dict[Predictor, np.ndarray] = {}
        for _, rows, weights in self._weighted_losses():
            total, gradients = rows.total(at, weights)
            value = value + total
            for predictor, slope in zip(rows.predictors, gradients, strict=True):
                slopes[predictor] = slopes[predictor] + slope if predictor in slopes else slope
        return value, slopes

    def _quadratics(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, gradient = np.zeros(len(theta)), np.zeros(theta.shape)
        for quadratic in self.quadratics:
            offset = theta[:, quadratic.index] - quadratic.centre
            pull = offset @ quadratic.precision
            value += np.vecdot(offset, quadratic.slope + pull / 2)
            gradient[:, quadratic.index] += quadratic.slope + pull
        return value, gradient
