"""How a row's distance from its centre becomes a pseudo-observation and a noise variance."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pymc_postbayes.weights import imq

FLAT_TOP = 4  # the default's k: the weight is 0.996 at half the threshold, and 0.004 at twice it
_CUTOFF = 2 * ndtri(0.975)  # the default's threshold, in predictive standard deviations
_MOST_EXCESS = 1e10  # a row this far out has no influence, and more would cost precision
_HEAVY = 1.8  # the ratio of a variance to the one that the median implies, which is 1 if Gaussian
_LONGEST_TAIL = 1.035  # the most clean rows there can be for each one within the limit
_SET_ASIDE = 1e12
_MAD_TO_SD = 1 / ndtri(0.75)


class Rows(NamedTuple):
    """The data as a solver sees them: z = y + σ² shift, with noise σ² inflation."""

    y: np.ndarray
    shift: np.ndarray
    inflation: np.ndarray
    trust: np.ndarray  # how much the row counts towards the hyperparameters

    @classmethod
    def without(cls, y: np.ndarray, aside: np.ndarray) -> "Rows":
        """Take the rows at face value, but for those that are set aside."""
        inflation = np.where(aside, _SET_ASIDE, 1.0)
        return cls(np.where(aside, 0.0, y), np.zeros(len(y)), inflation, 1.0 - aside)

    @property
    def rejected(self) -> np.ndarray:
        return self.trust < 0.5


@dataclass(frozen=True, eq=False)
class Weighting:
    """The weight w² = σ²/2 ÷ (1 + gain · x), with x = ((y − centre) / threshold)^(2k).

    With k = 1 and gain 1 it is the inverse multiquadric. The default's gain is the predictive
    variance over σ², so that a row is discounted even where noise is a small part of that variance.
    """

    centre: np.ndarray
    threshold: np.ndarray
    gain: np.ndarray
    k: int

    @classmethod
    def fixed(cls, centre: np.ndarray | float, c: np.ndarray | float, n: int) -> "Weighting":
        """Return the inverse multiquadric, or with an infinite c the ordinary GP's weight."""
        return cls(np.full(n, centre), np.full(n, c), np.ones(n), 1)

    def __getitem__(self, index: np.ndarray | int) -> "Weighting":
        return Weighting(self.centre[index], self.threshold[index], self.gain[index], self.k)

    def rows(self, y: np.ndarray) -> Rows:
        power = 2 * self.k
        limit = self.threshold * _MOST_EXCESS ** (1 / power)
        y = np.clip(y, self.centre - limit, self.centre + limit)
        distance = (y - self.centre) / self.threshold
        inflation = 1 + self.gain * distance**power
        shift = power * self.gain * distance ** (power - 1) / (self.threshold * inflation)
        return Rows(y, shift, inflation, imq(distance**power))

    def weights(self, y: np.ndarray) -> np.ndarray:
        """Return (1 + x)^(−1/2), which is what users are shown."""
        return np.sqrt(self.rows(y).trust)


def robust_sd(deviations: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Return the standard deviation that the median size of Gaussian deviations implies."""
    return _MAD_TO_SD * np.median(np.abs(deviations), axis=axis)


def cutoff(errors: np.ndarray, strict: bool) -> float:
    """Return the size beyond which a standardised error marks an outlier.

    It is twice the 95% quantile of the errors below it, so heavy tails raise it. It stops short of
    a pile of errors that outnumbers those just inside, since a tail would thin out.
    """
    sizes = np.sort(np.abs(errors))
    core = float(robust_sd(sizes[sizes <= _CUTOFF * robust_sd(sizes)]))
    few_rows = 1 + 8 / len(sizes)  # a spread that is estimated from few errors may be far too low
    if strict:
        return 3 * core * few_rows
    sd = core
    while sd < 2 * core:
        inner, inside, outer = np.searchsorted(sizes, _CUTOFF * sd * np.array([0.5, 1, 2]), "right")
        wider = max(_covering_sd(sizes[:inside], 0.95), np.sqrt(np.mean(sizes[:inside] ** 2)))
        if wider < 1.001 * sd or outer - inside > inside - inner:
            break
        sd = wider
    return _CUTOFF * min(sd, 2 * core) * few_rows


def widening(errors: np.ndarray, limit: float, fitted: int) -> float:
    """Return the factor on the predictive variance at which 95% intervals cover new clean rows.

    Errors beyond the limit count as clean for as long as they thin out like a tail. The last term
    is Takeuchi's allowance for having `fitted` hyperparameters to these same rows.
    """
    sizes = np.sort(np.abs(errors))
    ends = np.searchsorted(sizes, limit * 2.0 ** np.arange(-1, 4), "right")
    inside, shells = sizes[: ends[1]] + 1e-9, np.diff(ends)
    square = np.mean(inside**2)
    is_heavy = square > _HEAVY * robust_sd(inside) ** 2
    thins = (shells[1:] > 0) & (shells[1:] <= shells[:-1] * (1.5 if is_heavy else 0.5))
    clean = sizes[: min(ends[1 + np.cumprod(thins).sum()], int(_LONGEST_TAIL * len(inside)))]
    excess = max(np.mean(inside**4) / square**2 - 1, 2) / 2
    optimism = min(fitted * excess / len(inside), 0.5)
    # With heavy tails a few rows settle the hyperparameters, and new rows fall further out.
    covering = min(_covering_sd(clean, 0.975 if is_heavy else 0.96), limit / 2)
    return max(1, square, covering**2) * (1 + optimism) / (1 - optimism)


def _covering_sd(sizes: np.ndarray, share: float) -> float:
    """Return the sd of the Gaussian whose central interval holds this share of the sorted sizes."""
    quantile = np.interp(share * (len(sizes) - 1), np.arange(len(sizes)), sizes)
    return float(quantile / ndtri((1 + share) / 2))
