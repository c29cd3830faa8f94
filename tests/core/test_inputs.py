"""What pb.Potential and pb.sample make of labels and bad data. See also tests/contracts/."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_postbayes as pb
from tests.helpers import draws, regression, regression_data, sample

Y = np.array([3.0, 5, 4, 6, 5, 7, 4, 5, 90, 6])


def fit_location(observed, **options):
    with pm.Model():
        dist = pm.Normal.dist(pm.Normal("mu", 0, 50), pm.HalfNormal("sigma", 5))
        pb.Potential("y", dist, observed=observed, loss=pb.WSM(), **options)
        return sample(100)


@pytest.mark.parametrize(
    "observed", [Y[:, None], np.r_[Y, np.nan], [np.ma.masked_equal([*Y, 0], 0)]]
)
def test_an_idle_axis_or_a_gap_changes_nothing(observed):
    np.testing.assert_allclose(
        draws(fit_location(observed), "mu"), draws(fit_location(Y), "mu"), atol=1e-3
    )


@pytest.mark.parametrize(
    "index", [range(10), np.arange(10.0), list("abcdefghij"), pd.array(range(10), "Int64")]
)
def test_equal_or_unrelated_labels_pair_by_position(index):
    weighted = fit_location(pd.Series(Y), frequency_weights=pd.Series(np.arange(10), index))
    np.testing.assert_array_equal(weighted.calibration["frequency_weights_y"], np.arange(10))


@pytest.mark.parametrize("declared", [False, True])
def test_named_axes_are_matched_by_name(declared):
    y = xr.DataArray(Y[:9].reshape(3, 3), dims=("a", "b"))
    counts = y.copy(data=np.arange(1.0, 10).reshape(3, 3))
    with pm.Model(coords={"a": range(3), "b": range(3)}):
        mu = pm.Normal("mu", 0, 50)
        options = {"loss": pb.LogLoss(), "frequency_weights": counts.T}
        if declared:
            pb.Potential("y", pm.Normal.dist(mu), observed=y.T, dims=y.dims, **options)
        else:
            pm.Normal("y", mu, observed=y.values, dims=y.dims)
        fit = sample(5) if declared else sample(5, **options)
    np.testing.assert_array_equal(fit.observed_data["y"], y)
    np.testing.assert_array_equal(fit.calibration["frequency_weights_y"], counts)


def test_frequency_weights_may_be_a_pm_data():
    with pm.Model():
        counts, mu = pm.Data("counts", np.arange(10)), pm.Normal("mu", 0, 50)
        pm.Normal("y", mu, observed=Y)
        for given in (counts, "counts"):
            fit = sample(5, loss=pb.LogLoss(), frequency_weights=given)
            np.testing.assert_array_equal(fit.calibration["frequency_weights_y"], np.arange(10))
        with pytest.raises(ValueError, match="frequency_weights of 'y' depend on a random"):
            sample(loss=pb.LogLoss(), frequency_weights=counts * mu)


@pytest.mark.parametrize(
    ("observed", "options", "message"),
    [
        ([1, np.inf], {}, "'y' has infinite values, the first at position 1"),
        ([], {}, "'y' has no observations: its data are empty"),
        ([np.nan], {}, "'y' has no observations: every value is missing"),
        (["a", "b"], {}, "data of 'y' must be real numbers"),
        (pd.date_range("2020", periods=3), {}, "data of 'y' must be real numbers"),
        (np.full(30, 2.5), {}, "Most rows of 'y' are fitted exactly"),
        (Y, {"learning_rate": 0}, "learning rate of 'y' must be a positive"),
        (Y, {"learning_rate": -1.0}, "learning rate of 'y' must be a positive"),
        (Y, {"learning_rate": np.nan}, "learning rate of 'y' must be a positive"),
        (Y, {"frequency_weights": [1, 2]}, "frequency weights of 'y' have shape"),
        (Y, {"frequency_weights": -np.ones(10)}, "frequency weights of 'y' must be finite"),
    ],
)
def test_bad_data_are_named(observed, options, message):
    with pytest.raises(ValueError, match=message):
        fit_location(observed, **options)


def test_mismatched_shapes_are_named():
    with pm.Model(), pytest.raises(ValueError, match="parameters of 'y'"):
        pb.Potential("y", pm.Normal.dist(pm.Normal("b") * Y, 1), observed=Y[:5], loss=pb.WSM())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_covariate_is_named(rng, bad):
    X, y = regression_data(rng)
    X[7, 1] = bad
    with pytest.raises(ValueError, match="parameter of 'y' is not finite at position 7"):
        sample(model=regression(X, y), loss=pb.WSM())
