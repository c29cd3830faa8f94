"""Data as users bring them, through pb.Potential and pb.sample."""

import numpy as np
import pandas as pd
import polars as pl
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
    "observed",
    [
        Y.tolist(),
        Y.astype(int),
        Y.astype("float32"),
        Y[:, None],
        np.repeat(Y, 2)[::2],
        pd.Series(Y, index=np.arange(10)[::-1]),
        pl.Series(Y),
        xr.DataArray(Y),
        np.r_[Y, np.nan],
        [*Y, None],
        np.ma.masked_equal(np.r_[-1, Y], -1),
        pd.Series([*Y, pd.NA], dtype="Int64"),
        pl.Series([*Y, None]),
    ],
)
def test_any_container_gives_the_clean_result(observed):
    np.testing.assert_allclose(
        draws(fit_location(observed), "mu"), draws(fit_location(Y), "mu"), atol=1e-3
    )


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


@pytest.mark.parametrize("observed", [Y[:5], Y[:, None]])
def test_mismatched_shapes_are_named(observed):
    with pm.Model(), pytest.raises(ValueError, match="parameters of 'y'"):
        pb.Potential("y", pm.Normal.dist(pm.Normal("b") * Y, 1), observed=observed, loss=pb.WSM())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_covariate_is_named(rng, bad):
    X, y = regression_data(rng)
    X[7, 1] = bad
    with pytest.raises(ValueError, match="parameter of 'y' is not finite at position 7"):
        sample(model=regression(X, y), loss=pb.WSM())
