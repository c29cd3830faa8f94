"""The forms in which users bring a vector, with and without a gap."""

import numpy as np
import pandas as pd
import polars as pl
import xarray as xr


def read_only(x):
    return np.frombuffer(x.tobytes())


def shuffled_index(x):
    return pd.Series(x, np.random.default_rng(0).permutation(len(x)))


CONTAINERS = {
    "list": np.ndarray.tolist,
    "ints": lambda x: x.astype(np.int16),
    "float32": lambda x: x.astype(np.float32),
    "read-only": read_only,
    "strided": lambda x: np.repeat(x[::-1], 2)[::-2],
    "masked": lambda x: np.ma.array(x, mask=False),
    "shuffled index": shuffled_index,
    "nullable": lambda x: pd.Series(x, dtype="Int64"),
    "polars": pl.Series,
    "xarray": lambda x: xr.DataArray(x, {"row": np.arange(len(x))[::-1]}),
    "column": lambda x: x[:, None],
}

# Each takes a vector with NaN, and marks the gap in its own way.
GAPS = {
    "None": lambda x: [None if np.isnan(value) else value for value in x],
    "masked": lambda x: np.ma.array(np.nan_to_num(x, nan=1), mask=np.isnan(x)),
    "pandas.NA": lambda x: pd.Series(x, dtype="Int64"),
    "polars null": lambda x: pl.Series(x, nan_to_null=True),
}
