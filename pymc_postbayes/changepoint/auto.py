"""The default segment model."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import softmax

from pymc_postbayes.changepoint import bank, history, layout
from pymc_postbayes.changepoint.bank import Bank
from pymc_postbayes.changepoint.model import SegmentModel, middle

_LENGTHS = np.arange(1, 700)
_RHO_GRID = np.linspace(-0.98, 0.98, 99)


@dataclass(frozen=True)
class Auto(SegmentModel):
    """Segments that may be flat, sloping, autocorrelated, wandering, counts or skewed amounts.

    Each segment's predictive density is the average, weighted by evidence, of sixteen Gaussian
    state-space models, three laws of counts, and one of skewed amounts among zeros. Each allows for
    spikes and short bursts. Their priors come from the sizes of the last 21 differences, so the
    model has no settings and needs no particular units.

    Examples
    --------
    >>> t = np.arange(400)
    >>> y = 0.05 * t + 4 * (t >= 250) + np.random.default_rng(0).normal(size=400)
    >>> pb.changepoint.detect(y, pb.changepoint.Auto()).changepoints
    array([250])
    """

    # Segments have at least 4 points and seldom under 10, and an old one is less likely to end.
    hazard: ClassVar[Any] = (
        np.maximum(0.15 / (_LENGTHS + 100), 2e-4)
        * np.minimum(_LENGTHS / 10, 1) ** 2
        * (_LENGTHS >= 4)
    )
    keep: ClassVar[int] = 20
    grace: ClassVar[int] = 5
    slot_axis: ClassVar[int] = 1

    def state(self, columns: int, keep: int) -> Bank:
        shapes = (columns, history.SIZE), (columns, columns), (columns, keep, layout.BLOCK)
        return Bank(*map(np.zeros, shapes))

    def scale(self, column: int, values: np.ndarray) -> tuple[float, float]:
        """The scale only guards against overflow. A power of two keeps whole numbers exact."""
        sample = values[:1000]
        origin = middle(sample)
        step = middle(np.abs(np.diff(sample / 2, append=origin / 2)))
        size = max(step, 1e-16 * abs(origin)) if step else origin or 1.0
        return origin, math.ldexp(0.5, math.frexp(size)[1])

    def prime(
        self, state: Bank, column: int, z: np.ndarray, scale: np.ndarray, ahead: bool
    ) -> None:
        bank.prime(state, column, z, scale, ahead)

    def forecast(self, state: Bank, slot: int) -> tuple[np.ndarray, np.ndarray]:
        return bank.forecast(state, slot)

    def draw(
        self,
        state: Bank,
        column: int,
        z: np.ndarray,
        weights: np.ndarray,
        size: int,
        rng: np.random.Generator,
    ) -> dict[str, np.ndarray]:
        """Draw a line with AR(1) noise through the good points, under flat priors."""
        t = np.flatnonzero(weights > 0.5)
        if len(t) < 3:
            return {name: np.full(size, np.nan) for name in ("level", "slope", "sigma", "rho")}
        centre = np.median(z[t])
        table = np.column_stack([np.ones(len(t)), t - (len(z) - 1) / 2, z[t] - centre])
        products, log_jacobian = _whitened_products(table, np.diff(t))
        cov = np.linalg.inv(products[:, :2, :2])
        line = np.einsum("rij,rj->ri", cov, products[:, :2, 2])
        squares = np.maximum(products[:, 2, 2] - (line * products[:, :2, 2]).sum(1), 1e-300)
        dof = len(t) - 2
        evidence = log_jacobian + np.linalg.slogdet(cov)[1] / 2 - dof / 2 * np.log(squares)
        at = rng.choice(len(_RHO_GRID), size, p=softmax(evidence))
        sigma = np.sqrt(squares[at] / rng.chisquare(dof, size))
        noise = np.einsum("sij,sj->is", np.linalg.cholesky(cov)[at], rng.normal(size=(size, 2)))
        level, slope = line[at].T + sigma * noise
        rho = _RHO_GRID[at] + rng.uniform(-0.01, 0.01, size)
        return {"level": centre + level, "slope": slope, "sigma": sigma, "rho": rho}


def _whitened_products(table: np.ndarray, gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return tableᵀ R⁻¹ table and −log det R / 2 for each ρ, where R is the AR(1) correlation."""
    products = np.tile(np.outer(table[0], table[0]), (len(_RHO_GRID), 1, 1))
    log_jacobian = np.zeros(len(_RHO_GRID))
    for gap in np.unique(gaps):
        now, before = table[1:][gaps == gap], table[:-1][gaps == gap]
        r = (_RHO_GRID**gap)[:, None, None]
        cross = now.T @ before
        products += (now.T @ now - r * (cross + cross.T) + r**2 * (before.T @ before)) / (1 - r**2)
        log_jacobian -= len(now) * np.log1p(-(r.ravel() ** 2)) / 2
    return products, log_jacobian
