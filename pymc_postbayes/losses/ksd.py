"""The kernel Stein discrepancy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph

from pymc_postbayes.core.density import Density
from pymc_postbayes.core.design import regressors
from pymc_postbayes.core.inputs import positive
from pymc_postbayes.core.predictor import Predictor
from pymc_postbayes.core.profile import Reference
from pymc_postbayes.core.rows import Column, PairedRows, Rows
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.graphs.calculus import derivative
from pymc_postbayes.losses.base import Bound, Loss
from pymc_postbayes.losses.score import score_and_slope
from pymc_postbayes.losses.weighting import Weight, check_support, check_weight, squared_weight
from pymc_postbayes.losses.wsm import require_smooth

_MAX_ENTRIES = 2**24  # of the arrays over pairs of rows
_DEFAULT_BANDWIDTH = 2.0  # in noise sds, for each dimension


@dataclass(frozen=True)
class KSD(Loss):
    """The kernel Stein discrepancy, which needs no normalising constant.

    With the score s = ∇ log p_θ and K(a, b) = w(a) w(b) (1 + ‖a − b‖² / l²)^(−1/2), the loss is

        n KSD² = Σ_ij [s_i·s_j K + s_i·∇_j K + s_j·∇_i K + ∇_i·∇_j K] / n.

    It is quadratic in θ wherever score matching is. In a regression, K acts on residuals and is
    multiplied by a linear kernel on the covariates. Time and memory grow as n².

    Parameters
    ----------
    weight : "auto" or callable, default "auto"
        w. "auto" is p̃(y)^0.4, where p̃ is the row's density under a robust pilot fit.
    bandwidth : "auto" or float, default "auto"
        l, in the units of y, or of log y or logit y where the support has ends. "auto" is two noise
        sds under the pilot fit, times the square root of the dimension.
    support : (lower, upper), optional
        As for `WSM`.

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 100)
    ...     y = pm.Normal("y", mu, 1, observed=[4.0, 4.5, 5.0, 5.5, 6.0, 1000.0])
    ...     fit = pb.sample(loss=pb.KSD(), random_seed=1)
    >>> round(float(fit.posterior["mu"].mean()), 1)
    5.0
    """

    weight: Weight = "auto"
    bandwidth: float | str = "auto"
    support: tuple[float | None, float | None] | None = None

    def __post_init__(self) -> None:
        check_weight(self.weight)
        object.__setattr__(self, "bandwidth", positive(self.bandwidth, "KSD's bandwidth", "auto"))
        object.__setattr__(self, "support", check_support(self.support))

    @property
    def sums_over_rows(self) -> bool:
        return False

    def needs_pilot(self, term: DataTerm) -> bool:
        is_regression = any(map(term.varies_by_row, term.predictors.values()))
        return isinstance(self.weight, str) or self.bandwidth == "auto" or is_regression

    def check(self, density: Density) -> None:
        term = density.term
        if term.discrete:
            raise ValueError(
                f"'{term.name}' ({term.family}) is discrete, and pb.KSD differentiates in y. "
                f"{density.advice}"
            )
        require_smooth(density, "the Stein discrepancy's gradient")
        if term.n_rows**2 * term.event_size > _MAX_ENTRIES:
            raise ValueError(
                f"'{term.name}' has {term.n_rows} rows, too many for pb.KSD, which works on all "
                "pairs of them. Use pb.WSM()."
            )

    def bind(self, term: DataTerm, density: Density, reference: Reference | None) -> Bound:
        columns = dict(density.columns)
        u = squared_weight(self.weight, density, reference, columns)
        if u.ndim == 2:
            raise ValueError(
                f"pb.KSD needs one weight for each row of '{term.name}', not for each entry."
            )
        w = u if isinstance(self.weight, str) else pt.sqrt(u)
        shape = (term.n_rows, term.event_size)

        def numbers(expression: Variable) -> np.ndarray:
            found = term.evaluate(expression, term.parameters.initial, columns)
            return np.broadcast_to(found if found.ndim != 1 else found[:, None], shape)

        stretch = numbers(density.stretch)
        z = density.support.to_real(columns.get(term.y, term.columns[term.y]).value).reshape(shape)
        scale = np.asarray(1.0 if self.bandwidth == "auto" else self.bandwidth)
        units, covariates = np.ones((1, 1)), np.ones((term.n_rows, 1))
        if reference is not None:
            if self.bandwidth == "auto":
                units = reference.width.reshape((-1, 1) if term.event_size == 1 else (1, -1))
                scale = _DEFAULT_BANDWIDTH * np.sqrt(term.event_size) * units
            if not density.is_identical:
                z = z - reference.mode.reshape(-1, term.event_size)
                covariates = _whitened_covariates(term, reference)
        # The operator on f is (m f)′ + s m f, with m = w × stretch × units.
        slope = numbers(derivative(w + pt.zeros(term.y.shape[:1]), term.y)) * stretch
        slope = slope + numbers(w) * numbers(
            derivative(density.stretch + pt.zeros_like(term.y), term.y)
        )
        pairs = _stein_pairs(
            z / scale, numbers(w) * units, stretch, slope * units, scale, covariates
        )
        own = None if isinstance(self.weight, str) else u
        return _Paired(
            term, score_and_slope(density)[0], columns, own, {"bandwidth": scale}, pairs=pairs
        )


def _whitened_covariates(term: DataTerm, reference: Reference) -> np.ndarray:
    design = np.column_stack([np.ones(term.n_rows), regressors(term, reference.theta, (), 0)])
    weights = reference.keep * term.counts / (reference.keep @ term.counts)
    design /= np.sqrt(weights @ design**2) + 1e-300
    _, size, axes = np.linalg.svd(np.sqrt(weights)[:, None] * design, full_matrices=False)
    used = size > 1e-9 * size[0]
    return design @ axes[used].T / size[used]


def _stein_pairs(
    x: np.ndarray,
    w: np.ndarray,
    stretch: np.ndarray,
    slope: np.ndarray,
    scale: np.ndarray,
    covariates: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the parts of the Stein kernel that do not depend on θ, for standardised rows `x`."""
    gap = x[:, None] - x
    base = 1 / (1 + (gap**2).sum(axis=2, keepdims=True))
    kernel = np.sqrt(base) * (covariates @ covariates.T)[..., None]
    chain = w / scale  # m dx/dy
    toward = gap * base  # ∂ log k / ∂x_j, which is minus that in x_i
    linear = kernel * (slope + chain * toward)
    constant = (slope[:, None] * linear).sum(axis=2) + (
        kernel * chain[:, None] * (chain * (base - 3 * toward**2) - slope * toward)
    ).sum(axis=2)
    return w * stretch, kernel[..., 0], linear, constant


@dataclass(frozen=True)
class _Paired(Bound):
    """The loss, with the score as its `expression`."""

    pairs: tuple[np.ndarray, ...] = ()

    takes_other_data: bool = False

    def rows(self, rate: Any = 1.0) -> Rows:
        term = self.term
        score, predictors, columns = self._vector_score()

        def column(value: np.ndarray) -> Variable:
            slot = pt.tensor(dtype="float64", shape=value.shape)
            columns[slot] = Column(value)
            return slot

        multiplier, kernel, linear, constant = self.pairs
        weights = column(term.counts)
        flux = column(multiplier) * score.reshape(multiplier.shape)
        weighted = weights[:, None] * flux
        linear = column(linear.transpose(0, 2, 1).reshape(-1, term.n_rows))
        pull = column(kernel) @ weighted + (linear @ weights).reshape(multiplier.shape)
        rows = (flux * pull).sum(axis=1) + linear.T @ weighted.ravel() + column(constant) @ weights
        rows = column(np.asarray(rate, float)) * rows / weights.sum()
        return PairedRows(rows, predictors, columns, weights)

    def _vector_score(self) -> tuple[Variable, dict[Variable, Predictor], dict[Variable, Column]]:
        rows = self.term.rows(self.expression, self.columns)
        if not rows.elementwise:
            return rows.expression, rows.slots, dict(rows.columns)
        vectors = {slot: pt.tensor(shape=(each.size,)) for slot, each in rows.slots.items()}
        vectors |= {
            slot: pt.tensor(dtype=slot.dtype, shape=each.value.shape)
            for slot, each in rows.columns.items()
        }
        score = pt.broadcast_to(vectorize_graph(rows.expression, vectors), (self.term.n_rows,))
        predictors = {vectors[slot]: each for slot, each in rows.slots.items()}
        return (
            score,
            predictors,
            {vectors[slot]: Column(each.value) for slot, each in rows.columns.items()},
        )
