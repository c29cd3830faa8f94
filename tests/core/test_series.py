import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

from pymc_postbayes.core.series import Clock, as_series

DATES = pd.date_range("2024-01-01", periods=3)
VALUES = np.array([1.0, np.nan, 3.0])


@pytest.mark.parametrize(
    "data",
    [
        [1, None, 3],
        np.ma.array([1, 7, 3], mask=[0, 1, 0]),
        pd.Series([1, None, 3], dtype="Int64", index=[2, 0, 1]),
        pl.Series([1, None, 3]),
        xr.DataArray(VALUES.astype("float32")),
    ],
)
def test_containers_give_the_same_values(data):
    np.testing.assert_array_equal(as_series(data, "y").values, VALUES)


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"a": VALUES}, index=DATES),
        pd.DataFrame({"when": DATES, "a": pd.array(VALUES, dtype="Float64")}),
        pl.DataFrame({"when": DATES.date.tolist(), "a": [1, None, 3]}),
        xr.DataArray([VALUES], coords={"sensor": ["a"], "when": DATES}),
    ],
)
def test_tables_keep_their_labels(table):
    series = as_series(table, "y")
    np.testing.assert_array_equal(series.values, VALUES[:, None])
    assert list(series.index) == list(DATES)
    assert list(series.columns) == ["a"]


def test_unsorted_dates_are_refused():
    with pytest.raises(ValueError, match="not in increasing order"):
        as_series(pd.Series(VALUES, DATES[::-1]), "y")


@pytest.mark.parametrize(
    "times",
    [
        [0, 1, 2],
        np.arange(3)[:, None],
        DATES,
        DATES.to_numpy(),
        list(DATES),
        DATES.date.tolist(),
        DATES.to_period("D"),
        pd.Series(DATES.tz_localize("Asia/Tokyo")),
        pl.Series(DATES.date.tolist()),
        xr.DataArray(DATES),
        DATES - DATES[0],
    ],
)
def test_times_become_days(times):
    np.testing.assert_array_equal(Clock.of(times, "t").numbers(times, "t"), [0, 1, 2])


def test_new_times_use_the_same_origin_and_kind():
    clock = Clock.of(DATES, "t")
    assert clock.numbers(datetime.datetime(2024, 1, 2, 12), "t") == [1.5]
    with pytest.raises(ValueError, match="are numbers, but the fitted times were dates"):
        clock.numbers([1.0], "t")
    with pytest.raises(ValueError, match="missing or infinite entry at position 1"):
        clock.numbers(pd.DatetimeIndex(["2024", None]), "t")
