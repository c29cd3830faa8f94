"""The detector of Altamirano, Briol and Knoblauch (2023), with a deterministic predictive."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, cast

import numpy as np
from scipy.optimize import minimize_scalar

from pymc_postbayes.changepoint import predictive
from pymc_postbayes.changepoint.families import (
    EXPONENTIAL,
    GAMMA,
    GAUSSIAN,
    KNOWN_VARIANCE,
    Family,
    Gaussian,
    GaussianMean,
)
from pymc_postbayes.changepoint.model import SegmentModel, finite, mean_and_sd
from pymc_postbayes.changepoint.natural import Natural, packed_prior
from pymc_postbayes.changepoint.recursion import absorbs
from pymc_postbayes.core.inputs import count, first, positive
from pymc_postbayes.graphs.jit import inlined
from pymc_postbayes.weights import IMQ, imq, imq_slope

_KIND, _RATE, _VARIANCE, _CENTRE, _WIDTH, _PRIOR = range(6)
_MOST_NODES = 300
_SMALLEST = 1e-6  # the gamma loss has 1/x², and a smaller x would cancel the prior in rounding
_imq, _imq_slope = inlined(imq), inlined(imq_slope)


class Scored(NamedTuple):
    settings: np.ndarray  # column × (kind, rate, variance, the weight's centre and c, packed prior)
    rule: np.ndarray
    slots: np.ndarray  # column × packed posterior × slot


@dataclass(frozen=True)
class ScoreMatching(SegmentModel):
    """Segments whose parameters follow a diffusion-score-matching posterior, as published.

    The posterior on the natural parameter θ is prior × exp(−ω Σ (m²g² + 2 ∂(m²g)/∂x)), where g is
    the score ∂ log p(x | θ)/∂x and m is the weight. That is Gaussian, cut to the valid θ.

    Parameters
    ----------
    family : Gaussian, GaussianMean, Exponential or Gamma, or a list of them
        The family and prior of every column, or of each. Columns are independent.
    learning_rate : float or "auto", optional
        ω. By default it is the published value for the family: 0.000421 for `Gaussian`, 0.049 for
        `Gamma`, and otherwise 0.1. A larger one is more sensitive to changes and outliers alike.
        "auto" minimises the KL divergence to the ordinary posterior on the first `window` values.
    weight : pb.weights.IMQ
        m, for every family but `Exponential`.
    standardise : bool
        Whether prior, rate and weight refer to each column less its mean and over its sd, or to
        raw values. `Exponential` and `Gamma` columns are only divided by their mean.
    window : int
        How many early values calibrate the rate. They should hold no change and no outlier.
    nodes : int, optional
        The size of the quadrature rule for the predictive density: 9, or 21 with a `Gamma`. Either
        gives its logarithm to 0.01 or better.

    Examples
    --------
    >>> cp, rng = pb.changepoint, np.random.default_rng(0)
    >>> waits = rng.exponential(np.repeat([1, 1, 8], 100))
    >>> levels = rng.normal(np.repeat([0, 6, 6], 100))
    >>> families = [cp.Exponential(), cp.Gaussian(prior_mean=(0, 1), prior_cov=(10, 4))]
    >>> model = cp.ScoreMatching(families, learning_rate=0.1)
    >>> cp.detect(np.column_stack([waits, levels]), model).changepoints
    array([100, 200])
    """

    family: Family | Sequence[Family] = field(default_factory=Gaussian)
    _: KW_ONLY
    learning_rate: float | str | None = None
    weight: IMQ = field(default_factory=IMQ)
    standardise: bool = True
    window: int = 100
    nodes: int | None = None

    def __post_init__(self) -> None:
        listed = tuple(self.family) if isinstance(self.family, list | tuple) else (self.family,)
        if not listed or not all(isinstance(family, Family) for family in listed):
            raise TypeError(
                "family must be pb.changepoint.Gaussian(), GaussianMean(variance=...), "
                f"Exponential() or Gamma(), or a list of one for each column, not {self.family!r}."
            )
        if not isinstance(self.weight, IMQ):
            raise TypeError(f"weight must be a pb.weights.IMQ, not {self.weight!r}.")
        finite([self.weight.centre, self.weight.c], "The weight's centre and c", (2,))
        if self.nodes is not None and count(self.nodes, "nodes") > _MOST_NODES:
            raise ValueError(f"nodes must be at most {_MOST_NODES}, not {self.nodes}.")
        count(self.window, "window")
        object.__setattr__(self, "family", listed)
        if self.learning_rate is not None:
            rate = positive(self.learning_rate, "learning_rate", "auto")
            object.__setattr__(self, "learning_rate", rate)

    @property
    def needs_warmup(self) -> bool:
        return self.standardise or self.learning_rate == "auto"

    @property
    def _families(self) -> tuple[Family, ...]:
        return cast("tuple[Family, ...]", self.family)

    def _family(self, column: int) -> Family:
        return self._families[column % len(self._families)]

    def check(self, y: np.ndarray) -> None:
        if len(self._families) not in (1, y.shape[1]):
            raise ValueError(
                f"The model lists {len(self._families)} families, but y has {y.shape[1]} columns."
            )
        for column, values in enumerate(y.T):
            family = self._family(column)
            outside = values <= 0 if family.kind == GAMMA else values < 0
            if family.is_positive and outside.any():
                raise ValueError(
                    f"Column {column} of y is {values[outside][0]} at position {first(outside)}, "
                    f"which is impossible under {type(family).__name__}(). Use another family, or "
                    "set the value to NaN."
                )

    def check_season(self) -> None:
        if any(family.is_positive for family in self._families):
            raise ValueError(
                "Taking out a season can leave negative values, which Exponential() and Gamma() "
                "cannot describe. Divide the data by their seasonal pattern, and omit period."
            )

    def state(self, columns: int, keep: int) -> Scored:
        settings = np.empty((columns, _PRIOR + 5))
        for column, row in enumerate(settings):
            family = self._family(column)
            given = isinstance(self.learning_rate, float)
            row[_KIND] = family.kind
            row[_RATE] = self.learning_rate if given else family.published_rate
            row[_VARIANCE] = family.variance if isinstance(family, GaussianMean) else np.nan
            row[_CENTRE], row[_WIDTH] = self.weight.centre, self.weight.c
            row[_PRIOR:] = packed_prior(family)
        slots = np.repeat(settings[:, _PRIOR:, None], keep, axis=2)
        nodes = self.nodes or (21 if GAMMA in settings[:, _KIND] else 9)
        return Scored(settings, predictive.hermite_rule(nodes), slots)

    def scale(self, column: int, values: np.ndarray) -> tuple[float, float]:
        mean, sd = mean_and_sd(values) if self.standardise else (0.0, 1.0)
        return (0.0, mean or 1.0) if self._family(column).is_positive else (mean, sd)

    def prime(
        self, state: Scored, column: int, z: np.ndarray, scale: np.ndarray, ahead: bool
    ) -> None:
        if self.learning_rate == "auto":
            settings = state.settings[column]
            settings[_RATE] = _calibrate(self._family(column), settings, z[: self.window])
            if not ahead:
                # At such a rate, a segment that began here would not outlast its first few points.
                state.slots[column] += settings[_RATE] * _total_loss(settings, z)[:, None]

    def learning_rates(self, state: Scored) -> np.ndarray:
        return state.settings[:, _RATE].copy()

    def forecast(self, state: Scored, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """The predictive has no moments, so these are the family's at the posterior mean."""
        moments = []
        for column, packed in enumerate(state.slots[:, :, slot]):
            theta, weights, _ = Natural.of(self._family(column), packed).quadrature()
            moments.append(self._family(column).moments(theta @ weights))
        mean, variance = np.transpose(moments)
        return mean, variance

    def draw(
        self,
        state: Scored,
        column: int,
        z: np.ndarray,
        weights: np.ndarray,
        size: int,
        rng: np.random.Generator,
    ) -> dict[str, np.ndarray]:
        family = self._family(column)
        return family.parameters(Natural.of(family, state.slots[column, :, 0]).draw(size, rng))


def _total_loss(settings: np.ndarray, z: np.ndarray) -> np.ndarray:
    return np.sum([_loss_terms(settings, x)[:5] for x in z], axis=0)


def _calibrate(family: Family, settings: np.ndarray, z: np.ndarray) -> float:
    """Return the rate that minimises KL(score-matching posterior ‖ ordinary posterior)."""
    loss = _total_loss(settings, z)

    def divergence(log_rate: float) -> float:
        posterior = Natural.of(family, settings[_PRIOR:] + np.exp(log_rate) * loss)
        theta, weights, log_density = posterior.quadrature()
        target = family.log_reference_prior(theta) + family.log_likelihood(theta, z)
        return weights @ (log_density - target)

    grid = np.linspace(-16, 10, 27)
    best = grid[np.argmin([divergence(log_rate) for log_rate in grid])]
    return math.exp(minimize_scalar(divergence, bounds=(best - 1, best + 1)).x)


@inlined
def _loss_terms(settings: np.ndarray, x: float) -> tuple[float, float, float, float, float, float]:
    """Return what x adds to a packed posterior at ω = 1, which is 2Λ and −2ν, and its weight."""
    kind, residual, c_squared = settings[_KIND], x - settings[_CENTRE], settings[_WIDTH] ** 2
    ratio = residual * residual / c_squared
    u = _imq(ratio)
    du = -u * _imq_slope(residual, c_squared, ratio)
    if kind == KNOWN_VARIANCE:
        precision = 1 / settings[_VARIANCE]
        return 2 * u * precision**2, 0.0, 0.0, 2 * precision * (u * x * precision - du), 0.0, u
    if kind == GAUSSIAN:
        return 2 * u, -2 * u * x, 2 * u * x * x, -2 * du, 2 * (u + x * du), u
    if kind == EXPONENTIAL:
        return 2 * x * x, 0.0, 0.0, 4 * x, 0.0, 1.0
    r = 1 / max(x, _SMALLEST)
    return 2 * u * r * r, -2 * u * r, 2 * u, 2 * r * (u * r - du), 2 * du, u


@absorbs(Scored)
def _absorb(
    state: Scored,
    column: int,
    z: float,
    fresh: int,
    parent: int,
    log_density: np.ndarray,
    weight: np.ndarray,
) -> None:
    settings, slots, keep = state.settings[column], state.slots[column], len(weight)
    if fresh >= 0:
        for i in range(5):
            slots[i, fresh] = settings[_PRIOR + i]
    terms = _loss_terms(settings, z)
    for k in range(keep):
        weight[k] = terms[5]
    if math.isnan(z):
        return
    if settings[_KIND] == GAUSSIAN:
        predictive.gaussian(z, slots, state.rule, log_density)
    elif settings[_KIND] == KNOWN_VARIANCE:
        for k in range(keep):
            log_density[k] += predictive.known_variance(
                z, slots[0, k], slots[3, k], settings[_VARIANCE]
            )
    elif settings[_KIND] == EXPONENTIAL:
        for k in range(keep):
            log_density[k] += predictive.exponential(z, slots[0, k], slots[3, k])
    else:
        for k in range(keep):
            log_density[k] += predictive.gamma(max(z, _SMALLEST), slots, k, state.rule)
    for i in range(5):
        change = settings[_RATE] * terms[i]
        for k in range(keep):
            slots[i, k] += change
