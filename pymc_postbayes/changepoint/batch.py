"""Finding the changes in a whole series."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal

import numpy as np

from pymc_postbayes.changepoint import outline, recursion, season
from pymc_postbayes.changepoint.auto import Auto
from pymc_postbayes.changepoint.model import Hazard, SegmentModel, scaled
from pymc_postbayes.changepoint.result import Segmentation
from pymc_postbayes.changepoint.tracker import Settings, Tracker, check_orientation, checked_rows
from pymc_postbayes.core.inputs import check_observations
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.series import as_series

_NO_ALARMS = 2.0  # a threshold that no probability reaches
_LAG = 20  # of the published rule
_NEAR = 5  # a changepoint's probability counts at least this many points on each side
_FEWEST_TO_OUTLINE = 12
_EARLY = 10


def detect(
    y: Any,
    model: SegmentModel | None = None,
    *,
    hazard: Hazard | None = None,
    keep: int | None = None,
    period: int | Literal["auto"] | None = "auto",
    rule: Literal["auto", "map", "published"] = "auto",
) -> Segmentation:
    """Find where a series changes in level, slope or spread, despite outliers.

    The run-length recursion of Bayesian online changepoint detection gives the most probable
    segmentation, under the prior Π h(length) Π (1 − h(shorter lengths)) over its segments.

    Parameters
    ----------
    y : array_like, pandas or polars object, or DataArray
        A series at even steps, or a table with a row for each time. NaN is a missing value.
    model : Auto, Robust, Standard or ScoreMatching, optional
        What a segment looks like. The default, `Auto`, needs no tuning.
    hazard : float, list or function, optional
        h(n), the probability that a segment ends after its n-th point. A list starts at n = 1, and
        its last entry repeats. The default is 1/100, except that `Auto` has its own.
    keep : int, optional
        How many run lengths stay in play: by default 20 for `Auto`, and otherwise 50. It does not
        limit a segment's length.
    period : int, "auto" or None
        The number of points in a seasonal cycle, which is taken out first. With `Auto`, "auto"
        looks for one in each column.
    rule : "auto", "map" or "published"
        "map" reports the most probable segmentation. With `Auto`, "auto" then revises the
        stretches that wander, so that it reports what stands out in a plot. "published" is the
        heuristic of Altamirano, Briol and Knoblauch.

    Returns
    -------
    Segmentation

    See Also
    --------
    Detector : the same recursion, one point at a time.

    Examples
    --------
    >>> found = pb.changepoint.detect(pb.datasets.nile())
    >>> found.changepoints, found.labels.tolist()
    (array([28]), [1899])
    """
    if rule not in ("auto", "map", "published"):
        raise ValueError(f'rule must be "auto", "map" or "published", not {rule!r}.')
    series = as_series(y, "y")
    check_observations(series.values, "y")
    settings = Settings.of(model, hazard, keep, len(series.values))
    rows, automatic = checked_rows(series.values, settings.model), isinstance(settings.model, Auto)
    size, columns = rows.shape
    check_orientation(rows, "Transpose it.")
    if (empty := np.isnan(rows).all(axis=0)).any():
        name = np.argmax(empty) if series.columns is None else series.columns[np.argmax(empty)]
        raise ValueError(f"Column {name} of y has no observations. Drop it.")
    check_memory(
        size * (1.5 * settings.keep + 10 + 25 * columns),
        f"Recording the run lengths of {size:,} points",
        "Stream the series through pb.changepoint.Detector, which needs none.",
    )
    if isinstance(period, str) and period == "auto" and not automatic:
        period = None
    if period is not None:
        settings.model.check_season()
    periods, seasonal = _seasons(rows, period)
    adjusted = rows - seasonal

    tracker = Tracker.before(settings, adjusted)
    start = tracker.single()
    record = np.empty((size, settings.keep)), np.empty((size, settings.keep), dtype=np.int32)
    report = tracker.run(adjusted, _NO_ALARMS, record)
    begins = np.zeros(size)
    recursion.smooth(*record, tracker.beam.hazard, begins)
    begins[0] = 0.0

    changes = _published_rule(*record) if rule == "published" else _most_probable(report)
    observed = np.flatnonzero(~np.isnan(rows).all(axis=1))
    changes = _at_observed(changes, observed)
    probabilities = _mass_near(begins, changes, observed)
    weigh = _weigher(settings, start, adjusted)
    weights = weigh(changes)
    if rule == "auto" and automatic and len(observed) >= _FEWEST_TO_OUTLINE:
        z = scaled(adjusted, start.beam.scale.T)
        longest = max(cycle or 0 for cycle in periods)
        standing, placed, outlined = outline.revise(z, weights, changes, longest)
        if outlined.any() or not np.array_equal(placed, changes):
            changes = placed
            probabilities = np.maximum(
                *(_mass_near(p, standing, observed) for p in (begins, outlined))
            )
            weights = weigh(changes)
    return Segmentation(
        changepoints=changes,
        probabilities=probabilities,
        change_probability=np.minimum(begins, 1),
        weights=weights.reshape(series.values.shape),
        periods=periods,
        seasonal=seasonal.reshape(series.values.shape),
        log_evidence=float(report[:, recursion.LOG_DENSITY].sum()),
        series=series,
        _start=start,
        _record=record,
    )


def _seasons(rows: np.ndarray, period: Any) -> tuple[tuple[int | None, ...], np.ndarray]:
    """Return each column's period, and its seasonal part."""
    if period is None:
        return (None,) * rows.shape[1], np.zeros_like(rows)
    if period != "auto" and not (
        isinstance(period, Integral) and 2 <= int(period) <= len(rows) / 3
    ):
        raise ValueError(
            f'period must be "auto", None, or a whole number of points from 2 to a third of the '
            f"series' length, {len(rows)}, not {period!r}."
        )
    periods, seasonal = [], np.zeros_like(rows)
    for column, values in enumerate(rows.T):
        scale = Auto().scale(column, values[~np.isnan(values)])
        z = scaled(values, scale)
        periods.append(season.find_period(z) if period == "auto" else int(period))
        if cycle := periods[-1]:
            seasonal[:, column] = scale[1] * season.seasonal_part(z, cycle)
    return tuple(periods), seasonal


def _weigher(
    settings: Settings, start: Tracker, y: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from changes to each value's weight in its segment."""
    if not isinstance(settings.model, Auto):
        return lambda changes: start.single().replay(y, changes)
    backward = np.ascontiguousarray(y[::-1])
    end = Tracker.before(replace(settings, keep=1), backward)

    def weigh(changes: np.ndarray) -> np.ndarray:
        # Auto knows too little early in a segment, so those points are judged from the other side.
        weights, bounds = start.single().replay(y, changes), np.array([0, *changes, len(y)])
        early = bounds[:-1, None] + np.arange(_EARLY)
        early = early[2 * early < (bounds[:-1] + bounds[1:])[:, None]]
        weights[early] = end.single().replay(backward, len(y) - changes)[::-1][early]
        return weights

    return weigh


def _most_probable(report: np.ndarray) -> np.ndarray:
    starts = [int(report[-1, recursion.LEADER])]
    while starts[-1]:
        starts.append(int(report[starts[-1] - 1, recursion.PARENT]))
    return np.array(starts[-2::-1], dtype=int)


def _published_rule(probabilities: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Follow the most probable start: push it when it leaps ahead, and pop when it falls back."""
    t = np.arange(len(lengths))
    stack = [0]
    for start in (t + 1 - lengths[t, probabilities.argmax(axis=1)]).tolist():
        if start > stack[-1] + _LAG:
            stack.append(start)
        elif start < stack[-1]:
            stack.pop()
    return np.array(stack[1:], dtype=int)


def _at_observed(changes: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Move each change in a gap to the first row after it that has a value."""
    ranks = np.unique(np.searchsorted(observed, changes))
    return observed[ranks[(ranks > 0) & (ranks < len(observed))]]


def _mass_near(begins: np.ndarray, changes: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Sum the probability of a change over the nearest quarter of the segments on either side."""
    ranks = np.searchsorted(observed, changes)
    lengths = np.diff(ranks, prepend=0, append=len(observed))
    reach = np.minimum(np.maximum(lengths // 4, _NEAR), (lengths - 1) // 2)
    upto = np.cumsum(begins)[observed]
    return np.clip(upto[ranks + reach[1:]] - upto[ranks - reach[:-1] - 1], 0, 1)
