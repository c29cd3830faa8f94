"""Series with their labels, and dates as numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_postbayes.core.inputs import as_floats, first

_DAY = pd.Timedelta(days=1)


@dataclass(frozen=True, eq=False)
class Series:
    """Floats with time on the first axis and NaN where missing, and the labels they came with."""

    values: np.ndarray
    index: pd.Index  # a RangeIndex if the data had no labels
    columns: pd.Index | None  # the labels of a table's columns


def as_series(data: Any, what: str) -> Series:
    """Read a list, array, pandas or polars object or DataArray, in the order given.

    A table's one column of dates is its index. A DataArray's time axis is the one with dates or
    the name "time", or else the first. Infinite values are left to the caller.
    """
    data = _labelled(data)
    values = as_floats(data, what)
    if values.ndim == 0:
        raise ValueError(f"{what} must be a series of values, not the single value {data!r}.")
    if not isinstance(data, pd.Series | pd.DataFrame):
        return Series(values, pd.RangeIndex(len(values)), None)
    if _is_dates(data.index) and not data.index.is_monotonic_increasing:
        raise ValueError(
            f"The dates of {what} are missing or not in increasing order, so the order of the "
            "series is ambiguous. Sort by date, or pass the bare values to keep their order."
        )
    return Series(values, data.index, data.columns if data.ndim == 2 else None)


def _labelled(data: Any) -> Any:
    """Return labelled data as a pandas object, and anything else as it is."""
    if isinstance(data, xr.DataArray) and data.ndim in (1, 2):
        dated = [dim for dim, index in data.indexes.items() if _is_dates(index)]
        time = [dim for dim in data.dims if dim in dated or dim == "time"]
        return data.transpose(*time[:1], ...).to_pandas()
    if hasattr(data, "columns") and not isinstance(data, pd.DataFrame):
        data = pd.DataFrame({name: np.asarray(data[name]) for name in data.columns})
    if isinstance(data, pd.DataFrame):
        dates = [name for name, dtype in data.dtypes.items() if dtype.kind == "M"]
        dates = dates or [name for name, column in data.items() if _is_dates(column)]
        if len(dates) == 1:
            return data.set_index(dates[0])
    return data


def _is_dates(labels: pd.Index | pd.Series) -> bool:
    is_typed = isinstance(labels, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex)
    return is_typed or pd.api.types.infer_dtype(labels) in ("date", "datetime", "period")


@dataclass(frozen=True)
class Clock:
    """Turns times into floats: dates into days since an origin, and durations into days.

    Its fields are plain values, so ``dataclasses.asdict`` can be stored.
    """

    kind: str = "numbers"  # or "dates", "dates with a time zone" or "durations"
    origin: str | None = None  # ISO 8601

    @classmethod
    def of(cls, times: Any, what: str) -> "Clock":
        """Return the clock for these times, which starts at the earliest if they are dates."""
        return cls.read(times, what)[0]

    @classmethod
    def read(cls, times: Any, what: str) -> tuple["Clock", np.ndarray]:
        """Return that clock, and the times on it."""
        read = as_times(times, what)
        origin = read.min().isoformat() if isinstance(read, pd.DatetimeIndex) else None
        clock = cls(_kind(read), origin)
        return clock, read if isinstance(read, np.ndarray) else clock.numbers(read, what)

    def labels(self, numbers: np.ndarray) -> Any:
        """Undo `numbers`. Dates and durations come back to the nearest microsecond."""
        if self.kind == "numbers":
            return numbers
        elapsed = pd.to_timedelta(np.rint(numbers * 86_400e6).astype(np.int64), unit="us")
        return elapsed if self.origin is None else pd.Timestamp(self.origin) + elapsed

    def numbers(self, times: Any, what: str) -> np.ndarray:
        read = as_times(times, what)
        if _kind(read) != self.kind:
            raise ValueError(f"{what} are {_kind(read)}, but the fitted times were {self.kind}.")
        if isinstance(read, np.ndarray):
            return read
        elapsed = read if self.origin is None else read - pd.Timestamp(self.origin)
        return np.array(elapsed / _DAY, dtype=float)


def as_times(times: Any, what: str) -> np.ndarray | pd.DatetimeIndex | pd.TimedeltaIndex:
    """Return one time or a vector of them, in any order, as finite floats, dates or durations."""
    read = times if isinstance(times, pd.Index | pd.Series) else np.atleast_1d(times)
    if read.ndim == 2 and read.shape[1] == 1:
        read = read[:, 0]
    if read.ndim != 1:
        raise ValueError(f"{what} must be a vector of times, but their shape is {read.shape}.")
    kind = pd.api.types.infer_dtype(read)
    if kind == "period":
        read = pd.PeriodIndex(read).to_timestamp()
    elif kind in ("datetime64", "datetime", "date"):
        read = pd.DatetimeIndex(read)
    elif kind in ("timedelta64", "timedelta"):
        read = pd.TimedeltaIndex(read)
    elif kind == "string":
        raise ValueError(f"{what} are text. Convert them with pandas.to_datetime or to numbers.")
    else:
        read = as_floats(read, what)
    missing = ~np.isfinite(read) if isinstance(read, np.ndarray) else read.isna()
    if missing.any():
        raise ValueError(
            f"{what} have a missing or infinite entry at position {first(missing)}. Drop that row."
        )
    return read


def _kind(times: Any) -> str:
    if isinstance(times, pd.DatetimeIndex):
        return "dates" if times.tz is None else "dates with a time zone"
    return "durations" if isinstance(times, pd.TimedeltaIndex) else "numbers"
