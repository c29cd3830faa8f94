"""Every sampler's result keeps the same contract."""

from functools import cache
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from pymc.exceptions import ImputationWarning
from scipy import stats

import pymc_postbayes as pb
from tests.helpers import bootstrap, draws, method, regression, regression_data, sample

X, Y = regression_data(np.random.default_rng(0), n=40, p=2, shift=20)
SAMPLERS = {
    "analytic": lambda **options: sample(200, **options),
    "mcmc": lambda **options: sample(200, method="mcmc", **options),
    "bootstrap": lambda **options: bootstrap(200, **options),
}
each_sampler = pytest.mark.parametrize("sampler", SAMPLERS)
each_style = pytest.mark.parametrize("declared", [False, True], ids=["observed", "Potential"])


def build(declared, y=Y):
    coords = {"row": [f"r{i}" for i in range(40)], "term": ["intercept", "slope"]}
    with pm.Model(coords=coords) as model:
        beta, sigma = pm.Normal("beta", 0, 10, dims="term"), pm.HalfNormal("sigma", 5)
        mean = pm.Deterministic("mean", pm.Data("X", X, dims=("row", "term")) @ beta, dims="row")
        if declared:
            pb.Potential("y", pm.Normal.dist(mean, sigma), observed=y, loss=pb.WSM(), dims="row")
        else:
            pm.Normal("y", mean, sigma, observed=y, dims="row")
    return model


@cache
def _fit(sampler, declared):
    return SAMPLERS[sampler](model=build(declared), loss=None if declared else pb.WSM())


def fit_and_model(sampler, declared):
    return _fit(sampler, declared).copy(), pb.standard(build(True)) if declared else build(False)


@each_sampler
@each_style
def test_groups_dims_and_seed(sampler, declared):
    fit, _ = fit_and_model(sampler, declared)
    assert set(fit.children) == {
        "posterior",
        "sample_stats",
        "observed_data",
        "constant_data",
        "robust_weight",
        "calibration",
    }
    assert method(fit) == sampler
    assert fit.posterior["beta"].sizes == {"chain": 4, "draw": 200, "term": 2}
    np.testing.assert_allclose(draws(fit, "mean"), draws(fit, "beta") @ X.T, atol=1e-12)
    np.testing.assert_array_equal(fit.observed_data["y"], Y)
    np.testing.assert_array_equal(fit.constant_data["X"], X)
    weights = fit.robust_weight["y"].to_series()
    assert weights.index[weights < 0.1].tolist() == ["r0", "r1", "r2", "r3"]
    assert weights.between(0, 1).all()
    np.testing.assert_array_equal(
        draws(_fit.__wrapped__(sampler, declared), "beta"), draws(fit, "beta")
    )


@each_sampler
@each_style
def test_prediction_and_log_likelihood(sampler, declared):
    fit, model = fit_and_model(sampler, declared)
    with model:
        pm.compute_log_likelihood(fit, progressbar=False)
        pm.sample_posterior_predictive(
            fit, extend_inferencedata=True, random_seed=1, progressbar=False
        )
        pm.set_data({"X": np.array([[1, 0], [1, 10.0], [1, -10]])}, coords={"row": list("abc")})
        new = pm.sample_posterior_predictive(
            fit, predictions=True, random_seed=1, progressbar=False
        )
    law = stats.norm(fit.posterior["mean"], fit.posterior["sigma"].values[..., None])
    np.testing.assert_allclose(fit.log_likelihood["y"], law.logpdf(Y), rtol=1e-6)
    expected = draws(fit, "beta").mean(0) @ [[1, 1, 1], [0, 10, -10]]
    np.testing.assert_allclose(new.predictions["y"].mean(("chain", "draw")), expected, atol=0.2)

    assert az.summary(fit, var_names=["beta"]).index.tolist() == ["beta[intercept]", "beta[slope]"]
    plots = [
        plot(fit, var_names=["beta"]) for plot in (az.plot_trace, az.plot_rank, az.plot_forest)
    ]
    assert all(plot.viz["figure"].item().axes for plot in [*plots, az.plot_ppc_dist(fit)])
    plt.close("all")


@each_sampler
@pytest.mark.parametrize("store", ["netcdf", "zarr"])
@pytest.mark.filterwarnings(
    "ignore::zarr.errors.ZarrUserWarning", "ignore::zarr.errors.UnstableSpecificationWarning"
)
def test_round_trip(sampler, store, tmp_path):
    fit = _fit(sampler, False)
    getattr(fit, f"to_{store}")(tmp_path / store)
    with xr.open_datatree(
        tmp_path / store, engine="zarr" if store == "zarr" else "h5netcdf"
    ) as back:
        xr.testing.assert_equal(back, fit)
        assert back.posterior.attrs["learning_rate"] == fit.posterior.attrs["learning_rate"]
        assert back.calibration.attrs["format_version"] == 1


@each_sampler
@each_style
def test_missing_rows_are_left_out_and_predicted(sampler, declared):
    y = np.where(np.arange(40) >= 38, np.nan, Y)
    if declared:
        model = build(True, y)
    else:
        with pytest.warns(ImputationWarning):
            model = build(False, y)
    fit = SAMPLERS[sampler](model=model, loss=pb.WSM())
    complete = sample(model=regression(X[:38], Y[:38]), loss=pb.WSM())
    np.testing.assert_allclose(
        draws(fit, "beta").mean(0), draws(complete, "beta").mean(0), atol=0.04
    )
    residuals = (draws(fit, "y") - draws(fit, "mean"))[:, 38:] / draws(fit, "sigma")[:, None]
    assert stats.kstest(residuals.ravel(), "norm").pvalue > 1e-3
    np.testing.assert_array_equal(draws(fit, "y")[0, :38], Y[:38])
    assert np.isnan(fit.robust_weight["y"]).values.nonzero()[0].tolist() == [38, 39]
    assert np.isnan(y[38:]).all()


@each_sampler
def test_var_names(sampler):
    fit = SAMPLERS[sampler](model=build(False), loss=pb.WSM(), var_names=["sigma"])
    assert list(fit.posterior) == ["sigma"]


def test_a_result_stored_in_format_1_opens_and_can_be_updated():
    with xr.open_datatree(Path(__file__).parents[1] / "stored" / "format_1.nc") as stored:
        assert stored.calibration.attrs["format_version"] == 1
        assert pb.compare({"stored": stored}).loc["beta[1]", "mean"].item() == pytest.approx(
            1, abs=0.4
        )
        updated = sample(model=regression(X, Y), loss=pb.WSM(), previous=stored)
    assert updated.calibration["loss_centre"].attrs["n_rows"] == 80
    assert (
        draws(updated, "beta")[:, 1].std()
        < 0.8 * draws(_fit("analytic", False), "beta")[:, 1].std()
    )
