"""Data and matrices as users bring them, and what comes back."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from pymc_postbayes import weights
from pymc_postbayes.kalman import StateSpace, backward, forward
from tests.kalman.models import LEVEL, TRACKING, random_model

DATES = pd.date_range("2024-01-31", periods=6, freq="ME")
Y = np.array([[1, 2], [3, np.nan], [2, 1], [90, 0], [1, 1], [0, 2]])


def read_only(x):
    x = np.asfortranarray(x)
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "y",
    [
        Y.tolist(),
        Y.astype("float32"),
        read_only(Y),
        np.repeat(Y, 2, axis=0)[::2],
        np.ma.array(np.nan_to_num(Y).astype(int), mask=np.isnan(Y)),
        pd.DataFrame(Y, index=[5, 3, 1, 0, 2, 4]).astype("Int64"),
        pl.DataFrame({"when": DATES.date.tolist(), "a": Y[:, 0], "b": Y[:, 1]}).fill_nan(None),
        xr.DataArray(Y.T, {"axis": ["a", "b"], "when": DATES}),
    ],
)
def test_containers_give_the_same_result_without_compiling_again(y):
    expected = StateSpace(**TRACKING).smooth(Y)
    found = StateSpace(**{name: read_only(x) for name, x in TRACKING.items()}).smooth(y)
    assert_array_equal(found.state_mean, expected.state_mean)
    assert len(forward.run_filter.signatures) == len(backward.run_smoother.signatures) == 1


def test_labels_are_kept_and_survive_netcdf(tmp_path):
    model = StateSpace(**TRACKING, states=["x", "y", "vx", "vy"])
    result = model.filter(pd.DataFrame(Y, DATES, ["east", "north"]))
    assert result.sensor_weight.sel(time="2024-04-30", sensor="east") < 0.01
    assert result.state_cov.sel(state="vx", other_state="vx").shape == (6,)
    result.to_netcdf(tmp_path / "result.nc")
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "result.nc"), result)


def test_many_series_are_filtered_separately(rng):
    model, y = StateSpace(**LEVEL), rng.standard_cauchy((40, 3))
    y[20:, 1] += 100
    table = pd.DataFrame(y, columns=list("abc"))
    cube = xr.DataArray(y[:, None], {"series": list("abc")}, ("time", "gauge", "series"))
    for method in (model.filter, model.smooth, lambda y: model.forecast(y, 3)):
        expected = [method(column).state_mean for column in y.T]
        for form in (table, cube, y.T[:, :, None]):
            assert_array_equal(method(form).state_mean, expected)
    assert model.sample(table, 5).posterior["x"].sel(series="b").shape == (4, 5, 40, 1)


def test_a_forecast_is_the_filter_on_missing_data(rng):
    given = random_model(rng, 3, 2) | {"sensor_offset": rng.normal(size=(9, 2))}
    expected = StateSpace(**given).filter(np.r_[Y, np.full((3, 2), np.nan)]).isel(time=slice(6, 9))
    model = StateSpace(**given | {"sensor_offset": given["sensor_offset"][:6]})
    for name, found in model.forecast(Y, 3, sensor_offset=given["sensor_offset"][6:]).items():
        assert_allclose(found, expected[name])
    with pytest.raises(ValueError, match="future values"):
        model.forecast(Y, 3)


@pytest.mark.parametrize(
    "index, following",
    [
        (DATES, pd.to_datetime(["2024-07-31", "2024-08-31"])),
        (pd.DatetimeIndex(DATES.values), pd.to_datetime(["2024-07-31", "2024-08-31"])),
        (DATES.to_period("M"), pd.period_range("2024-07", periods=2, freq="M")),
        (range(1990, 2020, 5), [2020, 2025]),
        (list("abcdef"), [6, 7]),
    ],
)
def test_a_forecast_continues_the_index(index, following):
    result = StateSpace(**LEVEL).forecast(pd.Series(Y[:, 0], index), 2)
    assert list(result.get_index("time")) == list(following)


def test_draws_work_with_arviz():
    model = StateSpace(**TRACKING, states=["x", "y", "vx", "vy"])
    tree = model.sample(pd.DataFrame(Y, DATES), 500, random_seed=1)
    means = az.summary(tree, round_to="none")["mean"].to_numpy().reshape(6, 4)
    assert_allclose(means, model.smooth(Y).state_mean, atol=0.1)
    assert tree.robust_weight["y"][3, 0] < 0.01


def test_plots_show_the_smoothed_signal():
    model, y = (
        StateSpace(**TRACKING, states=["x", "y", "vx", "vy"]),
        pd.DataFrame(Y, DATES, ["e", "n"]),
    )
    means = model.smooth(y).state_mean
    assert_allclose(model.plot(y, sensor="n").lines[0].get_ydata(), means.sel(state="y"))
    assert_allclose(model.plot(y, state="vx").lines[0].get_ydata(), means.sel(state="vx"))
    plt.close("all")


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"F": np.ones((3, 4))}, r"F has shape \(3, 4\).* must be 4 × 4, or steps × 4 × 4"),
        ({"H": np.eye(4, 2)}, r"H has shape \(4, 2\).* must be 4 × 4"),
        ({"R": np.eye(3)}, r"R has shape \(3, 3\).* must be 2 × 2"),
        ({"m0": [0, 0]}, "must be a number or a vector of 4"),
        ({"R": [[1, 0.5], [0, 1]]}, "R must be .* not symmetric"),
        ({"R": [[1, 2], [2, 1]]}, "R must be .* not positive semi-definite"),
        ({"R": [np.eye(2)] * 5 + [-np.eye(2)]}, "not positive semi-definite at step 5"),
        ({"P0": [1e8, 1, 1, -1e-3]}, "P0 must be"),
        ({"Q": np.nan}, "Q has a missing"),
        ({"Q": [np.eye(4)] * 5}, "Q varies over 5 steps, but there are 6"),
        ({"states": ["x"]}, "states must be 4"),
    ],
)
def test_bad_matrices_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        StateSpace(**TRACKING | changes).filter(Y)


@pytest.mark.parametrize(
    "y, options, message",
    [
        (Y.T, {}, r"shape \(2, 6\), but the model has 2 sensor"),
        ([], {}, "empty"),
        ([[0, 0], [0, np.inf]], {}, "infinite at step 1"),
        (pd.DataFrame(Y, DATES[::-1]), {}, "not in increasing order"),
        (Y, {"weight": "imq"}, "weight must be"),
        (Y, {"weight": weights.IMQ(centre=3)}, "centres IMQ"),
        (Y, {"reset_after": 0}, "reset_after must be"),
        (Y, {"weight": None, "reset_after": 3}, "needs a weight"),
    ],
)
def test_bad_data_and_options_are_named(y, options, message):
    with pytest.raises(ValueError, match=message):
        StateSpace(**TRACKING).filter(y, **options)


def test_work_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="fewer draws"):
        StateSpace(**TRACKING).sample(Y, 10**12)
