"""Finding a short, repeating pattern in a series, and taking it out."""

import numpy as np
from scipy import fft, ndimage

from pymc_postbayes.changepoint.lines import filled
from pymc_postbayes.changepoint.model import central_range

_LONGEST = 400
_CYCLES = 4  # the fewest from which a pattern can be told, and how many on each side estimate it
_SAMPLE = 8192


def find_period(z: np.ndarray) -> int | None:
    """Return the lag at which the series repeats itself, if there is one.

    Steps between neighbours show a sharp pattern. A smooth one needs longer steps, and those would
    also take evenly spaced changes for a season, so a pattern that is mostly one jump is refused.
    """
    z = filled(z[np.argmax(~np.isnan(z)) :][:_SAMPLE])
    if period := _repeat(np.diff(z), 1):
        return period
    smooth = ndimage.median_filter(z, 3, mode="mirror")
    for span in (span for span in (4, 16, 64) if len(z) > 20 * span):
        means = np.convolve(smooth, np.ones(span // 2), "valid")
        if period := _repeat(means[span:] - means[:-span], span):
            steps = np.median(np.diff(z)[: (len(z) - 1) // period * period].reshape(-1, period), 0)
            pattern = np.cumsum(steps - steps.mean())
            return period if np.abs(steps - steps.mean()).max() < 0.45 * np.ptp(pattern) else None
    return None


def _repeat(steps: np.ndarray, span: int) -> int | None:
    """Return the first strong peak in the autocorrelation of the steps, clipped against spikes."""
    longest, needed = (
        min(len(steps) // _CYCLES, _LONGEST),
        max(0.25, 4 * np.sqrt(span / (len(steps) + 1))),
    )
    if longest < 3 or needed > 1:
        return None
    low, high = central_range(steps, 0.05)
    if low == high:
        return None
    clipped = (np.clip(steps, low, high) - low) / (high - low)
    size = fft.next_fast_len(len(steps) + _CYCLES * longest, real=True)
    covariance = fft.irfft(np.abs(fft.rfft(clipped - clipped.mean(), size)) ** 2, size)
    acf, lags = covariance / covariance[0], np.arange(2, longest + 1)
    # A season is a peak above a trough, and is there again after two cycles.
    peaks = (acf[lags] > acf[lags - 1]) & (acf[lags] >= acf[lags + 1])
    rise = acf[lags] - np.maximum(np.minimum.accumulate(acf)[lags], 0)
    strength = np.minimum(rise, 1.5 * acf[2 * lags]) * peaks
    if strength.max() < needed:
        return None
    rough = lags[np.argmax(strength > 0.8 * strength.max())]
    near = lags[np.abs(lags - rough) <= 0.15 * rough]
    return int(near[np.argmax(acf[np.outer(near, np.arange(1, _CYCLES + 1))].sum(axis=1))])


def seasonal_part(z: np.ndarray, period: int) -> np.ndarray:
    """Return the median departure from the trend at the same phase of the nearest other cycles."""
    missing, z = np.isnan(z), filled(z)
    # The median over a cycle keeps spikes and steps out of the first pass. The mean is smoother.
    rough = _by_phase(z - ndimage.median_filter(z, period | 1, mode="mirror"), missing, period)
    z = filled(np.where(missing, np.nan, z - rough)) + rough
    trend = _cycle_mean(ndimage.median_filter(z - rough, 5, mode="mirror") + rough, period)
    pattern = _by_phase(z - trend, missing, period)
    return pattern - _cycle_mean(pattern, period)


def _cycle_mean(z: np.ndarray, period: int) -> np.ndarray:
    box = np.ones(period) if period % 2 else np.convolve(np.ones(period), [0.5, 0.5])
    return np.pad(np.convolve(z, box / period, "valid"), period // 2, "edge")


def _by_phase(departures: np.ndarray, missing: np.ndarray, period: int) -> np.ndarray:
    cycles = len(departures) // period
    width = min(2 * _CYCLES + 1, cycles)
    t = np.arange(len(departures))
    last = (len(departures) - 1 - t % period) // period
    first = np.clip(t // period - _CYCLES, 0, last - width + 1)
    others = first[:, None] + np.arange(width - 1)
    others += others >= (t // period)[:, None]
    at = others * period + (t % period)[:, None]
    return np.nan_to_num(_median(np.where(missing, np.nan, departures)[at], axis=1)[:, 0])


def _median(values: np.ndarray, axis: int) -> np.ndarray:
    """Return the median of the values that are there, or NaN. NumPy's is slow, and warns."""
    ranked, known = np.sort(values, axis), np.sum(~np.isnan(values), axis, keepdims=True)
    low, high = (np.take_along_axis(ranked, at, axis) for at in ((known - 1) // 2, known // 2))
    return low / 2 + high / 2


class Cycles:
    """A stream's last few cycles, and the pattern in them, which is taken out of the next."""

    def __init__(self, period: int, columns: int) -> None:
        self.recent = np.full((2 * _CYCLES - 1, period, columns), np.nan)
        self.pattern = np.full((period, columns), np.nan)  # until three cycles have shown it

    def ahead(self, seen: int) -> np.ndarray:
        """Return the pattern from the next point to the end of its cycle."""
        return self.pattern[seen % len(self.pattern) :]

    def record(self, rows: np.ndarray, seen: int) -> None:
        """Take the rows after the first `seen`, which do not pass the end of a cycle."""
        period = len(self.pattern)
        phase = seen % period
        self.recent[-1, phase : phase + len(rows)] = rows
        if phase + len(rows) < period:
            return
        # Median polish: each cycle has a level of its own, and the levels have a common drift.
        pattern = _median(self.recent - _median(self.recent, axis=1), axis=0)
        levels = _median(self.recent - pattern, axis=1)
        drift = _median(np.diff(levels, axis=0), axis=0) / period
        pattern = (_median(self.recent - levels, axis=0) - drift * np.arange(period)[:, None])[0]
        known = np.sum(~np.isnan(self.recent), axis=0) >= 3
        pattern -= np.sum(pattern, axis=0, where=known) / np.maximum(known.sum(axis=0), 1)
        self.pattern[known] = pattern[known]
        self.recent[:-1] = self.recent[1:]
