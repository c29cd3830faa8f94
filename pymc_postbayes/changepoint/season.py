"""Finding a short, repeating pattern in a series, and taking it out."""

import numpy as np
from scipy import fft, ndimage

from pymc_postbayes.changepoint.lines import filled

_LONGEST = 400
_CYCLES = 4  # the fewest from which a pattern can be told, and how many on each side estimate it
_SAMPLE = 8192


def find_period(z: np.ndarray) -> int | None:
    """Return the lag at which the differences repeat, if there is one.

    Differences are clipped, so that neither spikes nor evenly spaced changes count as a season.
    """
    steps = np.diff(filled(z)[np.argmax(~np.isnan(z)) :][:_SAMPLE])
    longest = min(len(steps) // _CYCLES, _LONGEST)
    if longest < 3:
        return None
    low, high = np.quantile(steps, [0.05, 0.95], method="nearest")
    steps = np.clip(steps, low, high)
    if low == high:
        return None
    size = fft.next_fast_len(len(steps) + 2 * longest + 2, real=True)
    power = np.abs(fft.rfft((steps - steps.mean()) / (high - low), size)) ** 2
    covariance = fft.irfft(power, size)[: 2 * longest + 2]
    acf, lags = covariance / covariance[0], np.arange(2, longest + 1)
    # A season is a peak above a trough, and is there again after two cycles.
    peaks = (acf[lags] > acf[lags - 1]) & (acf[lags] >= acf[lags + 1])
    rise = acf[lags] - np.maximum(np.minimum.accumulate(acf)[lags], 0)
    strength = np.minimum(rise, 1.5 * acf[2 * lags]) * peaks
    if strength.max() < max(0.25, 4 / np.sqrt(len(steps))):
        return None
    return int(lags[np.argmax(strength > 0.8 * strength.max())])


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
    ranked, known = np.sort(np.where(missing, np.nan, departures)[at]), (~missing)[at].sum(axis=1)
    return np.nan_to_num(ranked[t, (known - 1) // 2] + ranked[t, known // 2]) / 2
