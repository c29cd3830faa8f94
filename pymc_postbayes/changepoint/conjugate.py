"""Gaussian segments with a normal-inverse-gamma posterior, with or without outliers."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pymc_postbayes.changepoint.model import SegmentModel, finite, mean_and_sd
from pymc_postbayes.changepoint.recursion import absorbs
from pymc_postbayes.core.inputs import positive
from pymc_postbayes.graphs.jit import inlined
from pymc_postbayes.graphs.simd import exp, log


class Conjugate(NamedTuple):
    prior: np.ndarray  # μ, κ, α, β and the contamination
    slots: np.ndarray  # column × (μ, κ, α, β) × slot


@dataclass(frozen=True, kw_only=True)
class Robust(SegmentModel):
    """Segments of constant mean and variance, in which any point may be an outlier.

    A segment predicts x with (1 − ε) t(x) + ε t₀(x), where t and t₀ are the Student-t predictives
    of its posterior and of the prior. It absorbs x with the weight (1 − ε) t(x) over that sum.

    Parameters
    ----------
    mu, kappa, alpha, beta : float
        The prior: σ² ~ InverseGamma(α, β), and the mean is Normal(μ, σ²/κ).
    contamination : float
        ε, the share of outliers.
    standardise : bool
        Whether the prior refers to each column less its mean and over its sd, or to raw values.

    Examples
    --------
    >>> nile = pb.datasets.nile()
    >>> pb.changepoint.detect(nile, pb.changepoint.Robust()).labels.tolist()
    [1899]
    """

    mu: float = 0.0
    kappa: float = 1.0
    alpha: float = 1.0
    beta: float = 1.0
    contamination: float = 0.05
    standardise: bool = True

    def __post_init__(self) -> None:
        checks = {"mu": finite, "contamination": finite}
        for name in ("mu", "kappa", "alpha", "beta", "contamination"):
            object.__setattr__(self, name, checks.get(name, positive)(getattr(self, name), name))
        if not 0 <= self.contamination < 1:
            raise ValueError(f"contamination must lie in [0, 1), not {self.contamination}.")

    @property
    def needs_warmup(self) -> bool:
        return self.standardise

    def state(self, columns: int, keep: int) -> Conjugate:
        prior = np.array([self.mu, self.kappa, self.alpha, self.beta, self.contamination])
        return Conjugate(prior, np.tile(prior[:4, None], (columns, 1, keep)))

    def scale(self, column: int, values: np.ndarray) -> tuple[float, float]:
        return mean_and_sd(values) if self.standardise else (0.0, 1.0)

    def prime(
        self, state: Conjugate, column: int, z: np.ndarray, scale: np.ndarray, ahead: bool
    ) -> None:
        """The prior does not depend on the data."""

    def forecast(self, state: Conjugate, slot: int) -> tuple[np.ndarray, np.ndarray]:
        mu, kappa, alpha, beta = state.slots[:, :, slot].T
        with np.errstate(divide="ignore"):
            return mu, beta * (1 + 1 / kappa) / np.maximum(alpha - 1, 0)

    def draw(
        self,
        state: Conjugate,
        column: int,
        z: np.ndarray,
        weights: np.ndarray,
        size: int,
        rng: np.random.Generator,
    ) -> dict[str, np.ndarray]:
        mu, kappa, alpha, beta = state.slots[column, :, 0]
        sigma = np.sqrt(beta / rng.gamma(alpha, size=size))
        return {"level": rng.normal(mu, sigma / np.sqrt(kappa)), "sigma": sigma}


@dataclass(frozen=True, kw_only=True)
class Standard(Robust):
    """The detector of Adams and MacKay: `Robust` with ε = 0, which takes a spike for a change.

    Examples
    --------
    >>> y = np.random.default_rng(0).normal(size=200)
    >>> y[80] = 20
    >>> pb.changepoint.detect(y, pb.changepoint.Standard(standardise=False)).changepoints
    array([80, 81])
    """

    contamination: float = field(default=0.0, init=False, repr=False)


@inlined
def _gamma_ratio(a: float) -> float:
    """Return Γ(a + ½) / Γ(a) to 1e-12, by Stirling's series at a + 8."""
    above, below = 1.0, 1.0
    for i in range(8):
        above, below = above * (a + i), below * (a + i + 0.5)
    r = 1 / (a + 8)
    r2 = r * r
    s = r * (-1 / 8 + r2 * (1 / 192 + r2 * (-1 / 640 + r2 * (17 / 14336 - r2 * (31 / 18432)))))
    growth = 1 + s * (1 + s * (1 / 2 + s * (1 / 6 + s * (1 / 24 + s * (1 / 120)))))
    return above / below * math.sqrt(a + 8) * growth


@inlined
def _log_student(e: float, kappa: float, alpha: float, beta: float) -> float:
    precision = kappa / (2 * beta * (kappa + 1))
    height = _gamma_ratio(alpha) * math.sqrt(precision * (1 / math.pi))
    return log(height) - (alpha + 0.5) * log(1 + e * e * precision)


@absorbs(Conjugate)
def _absorb(
    state: Conjugate,
    column: int,
    z: float,
    fresh: int,
    parent: int,
    log_density: np.ndarray,
    weight: np.ndarray,
) -> None:
    prior, slots = state.prior, state.slots[column]
    mu, kappa, alpha, beta = slots[0], slots[1], slots[2], slots[3]
    if fresh >= 0:
        mu[fresh], kappa[fresh], alpha[fresh], beta[fresh] = prior[0], prior[1], prior[2], prior[3]
    if math.isnan(z):
        for k in range(len(mu)):
            weight[k] = 1.0
        return
    log_clean = math.log1p(-prior[4])
    log_outlier = math.log(prior[4]) + _log_student(z - prior[0], prior[1], prior[2], prior[3])
    # Three short loops keep more vector instructions in flight than one long one.
    for k in range(len(mu)):
        weight[k] = log_clean + _log_student(z - mu[k], kappa[k], alpha[k], beta[k])
    for k in range(len(mu)):
        clean = weight[k]
        ratio = exp(-abs(clean - log_outlier))
        log_density[k] += max(clean, log_outlier) + log(1 + ratio)
        weight[k] = (1.0 if clean > log_outlier else ratio) / (1 + ratio)
    for k in range(len(mu)):
        w, e = weight[k], z - mu[k]
        step = w * e / (kappa[k] + w)
        beta[k] += 0.5 * kappa[k] * e * step
        mu[k] += step
        kappa[k] += w
        alpha[k] += 0.5 * w
