"""A user's times, values and sites, arranged as increasing times × sites."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_postbayes.core.inputs import (
    as_floats,
    check_alignment,
    check_observations,
    first,
    row_labels,
)
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.series import as_times
from pymc_postbayes.kalman.algebra import Array

_FEW_SITES, _LEAST_FILLED = 100, 0.05


@dataclass(frozen=True, eq=False)
class Grid:
    """A time that repeats at a site has a step for each repeat. Empty cells hold NaN."""

    times: Array
    values: Array
    sites: Array | None
    cells: Array | None  # each datum's flat position in `values`; None if they are in that order
    shape: tuple[int, ...]  # of the data

    def gather(self, on_grid: Array) -> Array:
        """Return the entries that stand for the data, in the data's order and shape."""
        return on_grid.reshape(self.shape) if self.cells is None else on_grid.ravel()[self.cells]


def read_sites(sites: Any, what: str = "sites") -> Array:
    values = np.atleast_1d(as_floats(sites, what))
    if values.ndim > 2 or values.size == 0:
        raise ValueError(f"{what} must be sites × coordinates, but the shape is {values.shape}.")
    if not np.isfinite(values).all():
        raise ValueError(
            f"{what} has a missing or infinite entry, at {first(~np.isfinite(values))}."
        )
    return values.reshape(len(values), -1)


def check_labels(t: Any, y: Any, sites: Any) -> None:
    """Refuse labels on the times, the values and the sites that contradict their order."""
    is_table = np.ndim(y) == 2 and np.shape(y)[1] > 1
    check_alignment(y=y, t=t, sites=None if is_table else sites)
    if is_table and isinstance(y, pd.DataFrame | xr.DataArray):
        check_alignment(**{"sites": sites, "the columns of y": y.T})
    if isinstance(row_labels(y), pd.DatetimeIndex | pd.PeriodIndex):
        dates = pd.Series(index=as_times(row_labels(y), "The dates of y"))
        check_alignment(**{"t": pd.Series(index=as_times(t, "The times")), "the dates of y": dates})


def arrange(t: Array, y: Array, sites: Array | None) -> Grid:
    check_observations(y, "y")
    if y.ndim == 2 and y.shape[1] == 1 and (sites is None or len(sites) > 1):
        y = y[:, 0]
    if y.ndim > 1 and sites is None:
        raise ValueError(f"y has shape {y.shape}. For several columns, give each one's `sites`.")
    expected = [(len(t),)] if sites is None else [(len(t), len(sites)), (len(t),)]
    if y.shape not in expected or (y.ndim == 1 and sites is not None and len(sites) != len(t)):
        where = "" if sites is None else f" and {len(sites)} sites"
        raise ValueError(
            f"y has shape {y.shape}, with {len(t)} times{where}. It must have one value for each "
            "time (and row of sites), or be times × sites."
        )
    if y.ndim == 1 and sites is not None:
        return _from_rows(t, y, sites)
    values = np.ascontiguousarray(y.reshape(len(t), -1))
    if (t[1:] >= t[:-1]).all():
        return Grid(t, values, sites, None, y.shape)
    order = np.argsort(t, kind="stable")
    cells = np.empty(values.shape, np.intp)
    cells[order] = np.arange(y.size).reshape(values.shape)
    return Grid(t[order], values[order], sites, cells.reshape(y.shape), y.shape)


def _from_rows(t: Array, y: Array, sites: Array) -> Grid:
    sites, site = np.unique(sites, axis=0, return_inverse=True)
    rows = pd.DataFrame({"time": t, "site": site.ravel()})
    rows["repeat"] = rows.groupby(["time", "site"]).cumcount()
    step = rows.groupby(["time", "repeat"]).ngroup().to_numpy()
    shape = (step.max() + 1, len(sites))
    if len(sites) > _FEW_SITES and len(y) < _LEAST_FILLED * shape[0] * shape[1]:
        raise ValueError(
            f"The {len(y):,} rows have {shape[1]:,} different sites and {shape[0]:,} times, and "
            "each time costs the cube of the number of sites. Round the sites or the times to a "
            "grid, or use pb.gp.fit with time as one more input."
        )
    check_memory(shape[0] * shape[1], "A table of times × sites", "Round the times to a grid.")
    times, values = np.empty(shape[0]), np.full(shape, np.nan)
    cells = np.ravel_multi_index((step, site.ravel()), shape)
    times[step], values.flat[cells] = t, y
    return Grid(times, values, sites, cells, y.shape)
