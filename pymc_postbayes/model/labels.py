"""Matching labelled data to a model's dims and coords."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import pymc as pm
import xarray as xr

from pymc_postbayes.core.inputs import check_alignment


def on_dims(data: Any, dims: Sequence[str] | None, model: pm.Model, what: str) -> Any:
    """Put a DataArray's axes in the order of `dims`, and refuse rows that contradict the coords."""
    if not dims:
        return data
    if isinstance(data, xr.DataArray) and set(data.dims) <= set(dims):
        data = data.transpose(*dims, missing_dims="ignore")
    if (coords := model.coords.get(dims[0])) is not None:
        rows = pd.Index(coords)
        if not rows.equals(pd.RangeIndex(len(rows))):  # mere positions label nothing
            check_alignment(**{what: data, f"the coords of '{dims[0]}'": pd.Series(index=rows)})
    return data
