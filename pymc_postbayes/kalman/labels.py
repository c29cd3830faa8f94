"""Observations as series × step × sensor, and results with the labels that they came with."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_postbayes.core.inputs import first
from pymc_postbayes.core.series import as_series
from pymc_postbayes.kalman import forward
from pymc_postbayes.kalman.algebra import Array
from pymc_postbayes.kalman.run import Run

_LONGEST_GAP = 5  # times the median


@dataclass(frozen=True, eq=False)
class Observations:
    values: Array
    coords: dict[str, pd.Index]  # always "time"; "series" if there are several; "sensor" if named

    @property
    def axes(self) -> tuple[str, ...]:
        return ("series", "time") if "series" in self.coords else ("time",)

    def extended(self, steps: int) -> "Observations":
        """Return that many missing observations, labelled as the ones to come."""
        series, _, d = self.values.shape
        time = _continue(self.coords["time"], steps)
        return replace(
            self, values=np.full((series, steps, d), np.nan), coords=self.coords | {"time": time}
        )

    def warn_if_uneven(self) -> None:
        """Warn of dates that repeat, or that skip more than a long weekend does among days."""
        time = self.coords["time"]
        time = time.to_timestamp() if isinstance(time, pd.PeriodIndex) else time
        if time.dtype.kind not in "mM" or len(time) < 3:
            return
        gaps = (time[1:] - time[:-1]).to_numpy()
        is_odd = (time[1:] == time[:-1]) | (gaps > _LONGEST_GAP * np.median(gaps))
        if is_odd.any():
            warnings.warn(
                f"The dates of y skip or repeat after {time[is_odd.argmax()]}, but each row counts "
                "as one equal step. Put y on a regular grid with NaN in the gaps, give F and Q for "
                "each step, or pass the bare values if the rows are meant as steps.",
                stacklevel=4,
            )

    def dataset(self, arrays: Mapping[str, tuple[tuple[str, ...], Array]], states: Any) -> Any:
        """Label arrays whose first axes are series and step, and whose others are named."""
        variables = {
            name: ((*self.axes, *dims), x if "series" in self.coords else x[0])
            for name, (dims, x) in arrays.items()
        }
        used = {dim for dims, _ in variables.values() for dim in dims}
        named = {} if states is None else {"state": states, "other_state": states}
        coords = {dim: labels for dim, labels in (self.coords | named).items() if dim in used}
        time = coords["time"]
        if isinstance(time, pd.RangeIndex) and (time.start, time.step) == (0, 1):
            del coords["time"]  # positions need no index, which would slow a short series by half
        if coords:
            return xr.Dataset(variables, coords)
        layout = tuple((name, dims, x.shape) for name, (dims, x) in variables.items())
        return _blank(layout).copy(data={name: x for name, (_, x) in variables.items()})


@lru_cache(maxsize=16)
def _blank(layout: tuple) -> xr.Dataset:
    """Return a dataset to fill, since building one takes longer than filtering a short series."""
    return xr.Dataset({name: (dims, np.broadcast_to(0, shape)) for name, dims, shape in layout})


def moments(run: Run) -> dict[str, tuple[tuple[str, ...], Array]]:
    return {
        "state_mean": (("state",), run.means),
        "state_cov": (("state", "other_state"), run.covs),
        "predicted_mean": (("sensor",), run.by_sensor[forward.PREDICTED_MEAN]),
        "predicted_var": (("sensor",), run.by_sensor[forward.PREDICTED_VAR]),
    }


def verdicts(run: Run) -> dict[str, tuple[tuple[str, ...], Array]]:
    return {
        "weight": ((), run.by_step[forward.LEAST_WEIGHT]),
        "sensor_weight": (("sensor",), run.by_sensor[forward.WEIGHT]),
        "reset": ((), run.by_step[forward.RESET] > 0),
    }


def read_observations(y: Any, d: int, what: str = "y") -> Observations:
    if isinstance(y, xr.DataArray) and y.ndim == 3:
        values, coords = _read_cube(y, what)
    else:
        series = as_series(y, what)
        values, coords = series.values, {"time": series.index}
        if values.ndim == 3:
            coords = {"series": pd.RangeIndex(len(values)), "time": pd.RangeIndex(values.shape[1])}
        elif series.columns is not None and d == 1 and len(series.columns) > 1:
            values, coords["series"] = values.T[:, :, None], series.columns
        elif values.ndim < 3:
            values = values[None, :, None] if values.ndim == 1 else values[None]
            if series.columns is not None:
                coords["sensor"] = series.columns
    if values.size == 0:
        raise ValueError(f"{what} has no observations: it is empty.")
    if values.ndim != 3 or values.shape[2] != d:
        raise ValueError(
            f"{what} has shape {np.shape(y)}, but the model has {d} sensor(s), so it must be "
            f"steps × {d}, or series × steps × {d}."
        )
    if np.isinf(values).any():
        raise ValueError(
            f"{what} is infinite at step {first(np.isinf(values).any(axis=(0, 2)))}. Correct it, "
            "or set it to NaN to leave it out."
        )
    flat = {dim: labels.to_flat_index().rename(dim) for dim, labels in coords.items()}
    return Observations(np.ascontiguousarray(values), flat)


def _read_cube(y: xr.DataArray, what: str) -> tuple[Array, dict[str, pd.Index]]:
    """Read series × time × sensor, or any order in which these names say otherwise."""
    roles = ("series", "time", "sensor")
    dated = [dim for dim in y.dims if y[dim].dtype.kind == "M"]
    named = dict.fromkeys(["time"][: len(dated)], *dated[:1]) | {x: x for x in roles if x in y.dims}
    others = iter(dim for dim in y.dims if dim not in named.values())
    y = y.transpose(*(named.get(role) or next(others) for role in roles))
    as_series(y[0], what)  # refuses dates that are out of order
    coords = {role: y.get_index(dim) for role, dim in zip(roles, y.dims, strict=True)}
    return as_series(y.values, what).values, coords


def _continue(index: pd.Index, steps: int) -> pd.Index:
    """Return the next labels of an evenly spaced index, or else the next positions."""
    ahead = np.arange(1, steps + 1)
    if isinstance(index, pd.PeriodIndex):
        return pd.period_range(index[-1] + 1, periods=steps, name=index.name)
    if isinstance(index, pd.DatetimeIndex):
        frequency = index.freq or pd.DatetimeIndex(index.copy(deep=True), freq="infer").freq
        if frequency:
            return pd.date_range(index[-1], periods=steps + 1, freq=frequency, name=index.name)[1:]
    if index.dtype.kind in "iufm" and len(index) > 1:
        gaps = np.diff(index.to_numpy())
        if gaps[0] and np.allclose(gaps / gaps[0], 1):
            return pd.Index(index.to_numpy()[-1] + gaps[0] * ahead, name=index.name)
    return pd.Index(len(index) - 1 + ahead, name=index.name)
