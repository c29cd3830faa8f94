"""Telling a short, smooth excursion from a run of outliers.

A stationary process that fits a flat series cannot reach either. But outliers begin or end with a
leap, whereas a peak is climbed and descended in small steps.
"""

import numpy as np
from scipy.ndimage import median_filter

from pymc_postbayes.gp.series.kernels import RESIDUAL, VARIANCE
from pymc_postbayes.kalman.algebra import Array

_SHORTEST = 7  # readings
_FOOT, _LOWEST = 2.0, 6.5  # the sds at which an excursion begins, and that it must reach
_STEEPEST = 0.4  # the largest step, as a share of the height
_ROUGHEST = 0.15  # the typical second difference beyond the noise, likewise
_MOST_SPIKES = 0.25


def smooth_peaks(left_out: Array) -> Array:
    """Return which readings lie on smooth peaks or dips of the leave-one-out residuals."""
    found = np.zeros(left_out.shape[1:], bool)
    for site in range(found.shape[1]):
        steps = np.flatnonzero(~np.isnan(left_out[RESIDUAL, :, site]))
        if len(steps) < _SHORTEST + 2:
            continue
        residual, variance = left_out[RESIDUAL, steps, site], left_out[VARIANCE, steps, site]
        found[steps, site] = _in_series(residual, np.sqrt(np.maximum(variance, 0)))
    return found


def _in_series(residual: Array, sd: Array) -> Array:
    outline = median_filter(residual, 5, mode="mirror")  # so that an outlier cannot hide a peak
    side = np.sign(outline) * (np.abs(outline) > _FOOT * sd)
    edges = np.flatnonzero(np.diff(side)) + 1
    starts, ends = edges[:-1], edges[1:]
    is_long = (ends - starts >= _SHORTEST) & (side[starts] != 0)
    found = np.zeros(len(residual), bool)
    for start, end in zip(starts[is_long], ends[is_long], strict=True):
        run = slice(start - 1, end + 1)
        height, noise = np.abs(outline[run]).max(), np.median(sd[run])
        is_near = np.abs(residual[run] - outline[run]) < 3.5 * noise + _STEEPEST * height
        if height < _LOWEST * noise or is_near.mean() <= 1 - _MOST_SPIKES:
            continue
        # An outlier on a flank doubles a step of the outline, so bridge it and draw that again.
        near = np.flatnonzero(is_near)
        shape = median_filter(np.interp(np.arange(len(is_near)), near, residual[run][near]), 3)
        roughness = np.median(np.abs(np.diff(residual[run], 2)))
        is_smooth = roughness < 3 * noise + _ROUGHEST * height
        if is_smooth and np.abs(np.diff(shape)).max() < _STEEPEST * np.abs(shape).max():
            found[run] = is_near
    return found
