"""Finding changes as the points arrive."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymc_postbayes.changepoint import recursion
from pymc_postbayes.changepoint.auto import Auto
from pymc_postbayes.changepoint.conjugate import Robust, Standard
from pymc_postbayes.changepoint.families import Exponential, Gamma, Gaussian, GaussianMean
from pymc_postbayes.changepoint.model import Hazard, SegmentModel
from pymc_postbayes.changepoint.recursion import ALARM, LEADER, LOG_DENSITY, SEEN, WEIGHT
from pymc_postbayes.changepoint.score_matching import ScoreMatching
from pymc_postbayes.changepoint.season import Cycles
from pymc_postbayes.changepoint.tracker import (
    MOST_COLUMNS,
    Settings,
    Tracker,
    check_orientation,
    checked_rows,
)
from pymc_postbayes.core import stored
from pymc_postbayes.core.inputs import count, positive
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.series import as_series
from pymc_postbayes.core.streams import in_order, read_point
from pymc_postbayes.weights import IMQ

_KIND, _FORMAT = "changepoint detector", 2
_STORABLE = Auto, Robust, Standard, ScoreMatching, Gaussian, GaussianMean, Exponential, Gamma, IMQ
_LONGEST = 100_000  # a hazard function is tabulated this far, and is constant beyond
_CHUNK = 8192


class Alarm(NamedTuple):
    """A change that has just become probable enough to report."""

    changepoint: int  # the 0-based position of the new segment's first point
    delay: int  # how many points after that one the alarm came
    probability: float  # that there has been a change since the last alarm


class Update(NamedTuple):
    """What one point showed."""

    alarm: Alarm | None
    run_length: int  # how many points the most probable current segment holds
    weight: Any  # from 0 for an outlier to 1; an array if there are several columns
    log_density: float  # of the point, as predicted from those before it


class Detector:
    """Find changes in a stream, in constant time and memory for each point.

    It runs the recursion of `detect` and uses nothing but the past. An alarm is raised when the
    probability of a change since the last alarm reaches `threshold`.

    Parameters
    ----------
    model, hazard, keep
        As for `detect`.
    period : int, optional
        The number of points in a seasonal cycle. The pattern of the last seven cycles is taken out
        of each new one, and the first three only teach it.
    threshold : float
        The probability that raises an alarm. A higher one gives fewer and later alarms.
    patience : int, optional
        The shortest delay of an alarm, so a burst of this many points raises none. It is 5 for
        `Auto`, and otherwise 0.
    warmup : int
        How many values of each column only set its scale. They raise no alarm. A model with
        ``standardise=False`` and a fixed learning rate needs none, and ignores this.
    columns : int, optional
        The number of values at each time. By default the first point decides.

    Examples
    --------
    >>> y = np.random.default_rng(0).normal(size=300) + np.repeat([0, 6], 150)
    >>> detector = pb.changepoint.Detector()
    >>> for value in y:
    ...     if alarm := detector.update(value).alarm:
    ...         print(alarm.changepoint, alarm.delay < 10)
    150 True
    >>> mean, variance = detector.predict()
    >>> round(mean)
    6
    """

    def __init__(
        self,
        model: SegmentModel | None = None,
        *,
        hazard: Hazard | None = None,
        keep: int | None = None,
        period: int | None = None,
        threshold: float = 0.99,
        patience: int | None = None,
        warmup: int = 20,
        columns: int | None = None,
    ) -> None:
        self._settings = Settings.of(model, hazard, keep, _LONGEST)
        if period is not None:
            self._settings.model.check_season()
        self._threshold, self._warmup = positive(threshold, "threshold"), count(warmup, "warmup")
        if self._threshold >= 1:
            raise ValueError(f"threshold is a probability, and must be below 1, not {threshold}.")
        if self._warmup < 5:
            raise ValueError(f"warmup must be at least 5 to give a scale, not {warmup}.")
        wait = self._settings.model.grace if patience is None else patience
        self._patience = wait and count(wait, "patience, unless it is 0,")
        self._period = None if period is None else count(period, "period")
        self._cycles: Cycles | None = None
        self._tracker: Tracker | None = None
        self._names: list[str] | None = None  # of the columns, once labelled ones have come
        self._early: dict[int, list[float]] = {}  # the values of each column that is warming up
        if columns is not None:
            self._begin(count(columns, "columns"))

    @property
    def seen(self) -> int:
        """The number of points so far, with the missing ones."""
        return 0 if self._tracker is None else int(self._tracker.beam.clock[SEEN])

    def update(self, y: Any) -> Update:
        """Take the next point: a number, or one for each column. NaN or None is a missing one."""
        if isinstance(y, float) and abs(y) < np.inf:
            row = np.array(y, ndmin=2)
            self._settings.model.check(row)
        else:
            values, names = read_point(y)
            if values.ndim > 1 or (self._tracker is None and values.size > MOST_COLUMNS):
                raise ValueError(
                    f"update takes one point, but y has shape {values.shape}. Pass a series to "
                    "extend. If these are the columns of one point, create Detector(columns=...)."
                )
            row = self._in_order(values.reshape(1, -1), names)
        report, seen = self._advance(row)[0].tolist(), self.seen
        weight = report[WEIGHT] if len(report) == WEIGHT + 1 else np.array(report[WEIGHT:])
        alarm = _alarm(report, seen - 1) if report[ALARM] else None
        return Update(alarm, seen - int(report[LEADER]), weight, report[LOG_DENSITY])

    def extend(self, y: Any) -> list[Alarm]:
        """Take many points, as `update` would but faster, and return the alarms that they raise.

        Examples
        --------
        >>> alarms = pb.changepoint.Detector().extend(np.repeat([3.0, 8.0], 40))
        >>> [alarm.changepoint for alarm in alarms]
        [40]
        """
        series = as_series(y, "y")
        if self._tracker is None and series.values.ndim == 2:
            check_orientation(series.values, "Transpose it, or create Detector(columns=...).")
        rows = self._in_order(series.values, series.columns)
        alarms, done = [], 0
        while done < len(rows):
            part, seen = rows[done : done + _CHUNK], self.seen
            report = self._advance(part)
            alarms += [_alarm(report[t], seen + t) for t in np.flatnonzero(report[:, ALARM])]
            done += len(report)
        return alarms

    def predict(self) -> tuple[Any, Any]:
        """Return the mean and variance of the next point.

        They hold if the most probable segment goes on and the point is no outlier. A column that
        is still warming up gives the mean and variance of its values so far, or NaN.
        """
        if self._tracker is None:
            raise ValueError("The detector has seen no points, so it cannot predict the next.")
        beam = self._tracker.beam
        waiting = np.arange(len(beam.start)) == beam.clock[recursion.FRESH]
        slot = int(np.argmax(np.where(waiting, -np.inf, beam.score)))
        mean, variance = self._settings.model.forecast(self._tracker.state, slot)
        origin, unit = beam.scale.T
        with np.errstate(over="ignore"):
            mean, variance = origin + unit * mean, unit * variance * unit
            for column, values in self._early.items():
                if values:
                    mean[column], variance[column] = np.mean(values), np.var(values)
        if self._cycles is not None:
            mean += self._cycles.ahead(self.seen)[0]
        return (mean.item(), variance.item()) if len(mean) == 1 else (mean, variance)

    def save(self, path: stored.PathLike) -> None:
        """Write a checkpoint, from which `Detector.load` goes on exactly as this one would."""
        settings, tracker = self._settings, self._tracker
        metadata = {
            "model": _described(settings.model),
            "keep": settings.keep,
            "period": self._period,
            "threshold": self._threshold,
            "patience": self._patience,
            "warmup": self._warmup,
            "columns": None if tracker is None else len(tracker.beam.scale),
            "early": list(self._early.items()),
            "names": self._names,
        }
        stored.save(path, _KIND, _FORMAT, metadata, self._arrays() | {"hazard": settings.hazard})

    @classmethod
    def load(cls, path: stored.PathLike) -> "Detector":
        """Resume from a checkpoint of this or any earlier release."""
        file = stored.load(path, _KIND, _FORMAT)
        options = dict(file.metadata)
        model, early = _rebuilt(options.pop("model")), options.pop("early")
        names = options.pop("names", None)
        detector = cls(model, hazard=file.arrays["hazard"], **options)
        detector._early, detector._names = dict(early), names
        for name, array in detector._arrays().items():
            saved = file.arrays[name]  # the slots of an older format are shorter
            array[..., : saved.shape[-1]] = saved
        return detector

    def _in_order(self, values: np.ndarray, labels: pd.Index | None) -> np.ndarray:
        """Return checked rows, with labelled columns in the order in which they first came."""
        values, names = in_order(values, labels, self._names)
        rows = checked_rows(values, self._settings.model)
        if self._tracker is None or rows.shape[1] == len(self._tracker.beam.scale):
            self._names = names
        return rows

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = {} if self._tracker is None else self._tracker.arrays()
        return arrays if self._cycles is None else arrays | vars(self._cycles)

    def _begin(self, columns: int) -> Tracker:
        tracker = self._tracker = Tracker.of(self._settings, columns)
        tracker.beam.clock[recursion.PATIENCE] = self._patience
        if self._period:
            check_memory(40 * self._period * columns, "A season so long", "Lower period.")
            self._cycles = Cycles(self._period, columns)
        for column in range(columns):
            if self._settings.model.needs_warmup:
                self._early[column] = []
            else:
                tracker.prime(column, np.empty(0), ahead=False)
        return tracker

    def _advance(self, rows: np.ndarray) -> np.ndarray:
        """Take the rows, or those up to the end of a cycle or a warm-up, and report on each."""
        tracker = self._tracker or self._begin(rows.shape[1])
        if rows.shape[1] != len(tracker.beam.scale):
            raise ValueError(
                f"Each point so far had {len(tracker.beam.scale)} value(s), but this has "
                f"{rows.shape[1]}. Pass one point to update, or a series of them to extend."
            )
        if self._cycles is None:
            return self._absorb(tracker, rows)
        seen = self.seen
        pattern = self._cycles.ahead(seen)[: len(rows)]
        report = self._absorb(tracker, rows[: len(pattern)] - pattern)
        self._cycles.record(rows[: len(report)], seen)
        return report

    def _absorb(self, tracker: Tracker, rows: np.ndarray) -> np.ndarray:
        if not self._early:
            return tracker.run(rows, self._threshold)
        for column, values in self._early.items():
            known = len(values) + np.cumsum(~np.isnan(rows[:, column]))
            rows = rows[: np.searchsorted(known, self._warmup) + 1]
        report = tracker.run(rows, self._threshold)
        for column, values in list(self._early.items()):
            values += rows[~np.isnan(rows[:, column]), column].tolist()
            if len(values) == self._warmup:
                tracker.prime(column, np.array(self._early.pop(column)), ahead=False)
        return report


def _alarm(report: Any, position: Any) -> Alarm:
    return Alarm(int(report[LEADER]), int(position - report[LEADER]), float(report[ALARM]))


def _described(value: Any) -> Any:
    """Return a model, or one of its settings, as plain JSON values."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return {"class": type(value).__name__} | {n: _described(getattr(value, n)) for n in names}
    if isinstance(value, tuple):
        return [_described(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _rebuilt(value: Any) -> Any:
    if isinstance(value, dict):
        kind = next(kind for kind in _STORABLE if kind.__name__ == value["class"])
        return kind(**{name: _rebuilt(item) for name, item in value.items() if name != "class"})
    return [_rebuilt(item) for item in value] if isinstance(value, list) else value
