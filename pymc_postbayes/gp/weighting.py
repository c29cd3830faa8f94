"""How a row's distance from its centre becomes a pseudo-observation and a noise variance."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

FLAT_TOP = 4  # the default's k: the weight is 0.996 at half the threshold, and 0.004 at twice it
_CUTOFF = 2 * ndtri(0.975)  # the default's threshold, in predictive standard deviations
_MOST_EXCESS = 1e10  # a row this far out has no influence, and more would cost precision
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
        return cls(y, np.zeros(len(y)), np.ones(len(y)), np.ones(len(y))).drop(aside)

    def drop(self, aside: np.ndarray) -> "Rows":
        absent = (0.0, 0.0, _SET_ASIDE, 0.0)
        return Rows(*(np.where(aside, *pair) for pair in zip(absent, self, strict=True)))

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
        return Rows(y, shift, inflation, 1 / (1 + distance**power))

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
    sizes, core = np.sort(np.abs(errors)), float(robust_sd(errors))
    few_rows = 1 + 8 / len(sizes)  # a spread that is estimated from few errors may be far too low
    if strict:
        return 3 * core * few_rows
    sd = core
    while sd < 2 * core:
        inner, inside, outer = np.searchsorted(sizes, _CUTOFF * sd * np.array([0.5, 1, 2]), "right")
        wider = _covering_sd(sizes[:inside], 0.95)
        if wider < 1.001 * sd or outer - inside > inside - inner:
            break
        sd = wider
    return _CUTOFF * min(sd, 2 * core) * few_rows


def widening(errors: np.ndarray, limit: float) -> float:
    """Return the factor on the predictive sd at which 95% intervals cover the clean rows.

    Rows beyond the limit count as clean for as long as they thin out like a tail.
    """
    sizes = np.sort(np.abs(errors))
    ends = np.searchsorted(sizes, limit * 2.0 ** np.arange(-1, 4), "right")
    shells = np.diff(ends)
    tail = np.cumprod((shells[1:] > 0) & (shells[1:] <= shells[:-1] / 2)).sum()
    quantile = _covering_sd(sizes[: ends[1 + tail]], 0.96, at_least_rms=False)
    return max(1.0, quantile, _covering_sd(sizes[: ends[1]], 0.96))


def _covering_sd(sizes: np.ndarray, share: float, at_least_rms: bool = True) -> float:
    by_quantile = np.quantile(sizes, share) / ndtri((1 + share) / 2)
    return float(max(by_quantile, at_least_rms * np.sqrt(np.mean(sizes**2))))
