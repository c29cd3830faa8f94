"""Every sampler's result, under every loss, keeps the contract of docs/results.md."""

from functools import cache, partial
from itertools import product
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
from pymc_postbayes.losses.base import Loss
from tests.helpers import bootstrap, draws, regression, regression_data, sample

X, Y = regression_data(np.random.default_rng(0), n=40, p=2, shift=20)
ROWS = [f"r{i}" for i in range(40)]
SAMPLERS = {
    "analytic": partial(sample, 200, method="analytic"),
    "metropolis": partial(sample, 200),
    "nuts": partial(sample, 200, method="mcmc", tune=300),
    "bootstrap": partial(bootstrap, 200),
}
ROBUST = ("WSM", "MMD", "DensityPower", "KSD")
# Each is a sampler, a loss, and whether the model declares the loss with pb.Potential.
CASES = [
    *product(SAMPLERS, ["WSM", "MMD", "DensityPower"], [False]),
    # The Metropolis chains leave these two to NUTS.
    *product(["analytic", "nuts", "bootstrap"], ["KSD", "LogLoss"], [False]),
    *product(SAMPLERS, ["WSM", "own"], [True]),
    ("bootstrap", "TLS", False),
]
SETTINGS = {
    "MMD": {"bandwidth_y", "outlier_share_y"},
    "DensityPower": {"power_y"},
    "KSD": {"bandwidth_y"},
}
each_sampler = pytest.mark.parametrize("sampler", SAMPLERS)
each_style = pytest.mark.parametrize("declared", [False, True], ids=["observed", "Potential"])


def build(sampler, declared=False, y=Y, loss="WSM"):
    """Return a regression that this sampler takes."""
    with pm.Model(coords={"row": ROWS, "term": ["intercept", "slope"]}) as model:
        if sampler == "metropolis":
            beta = pm.Logistic("beta", pm.Normal("centre"), pm.Gamma("width", 20, 10), dims="term")
        else:
            beta = pm.Normal("beta", 0, 10, dims="term")
        mean = beta[0] + beta[1] * pm.Data("x", X[:, 1], dims="row")
        mean = pm.Deterministic("mean", mean, dims="row")
        if loss == "own":
            pb.Potential("y", observed=y, loss=lambda y: (y - mean) ** 2, dims="row")
            return model
        # A loss that is not quadratic has exact draws for two scalars, but not for three.
        knows_scale = sampler == "analytic" and loss in ("MMD", "DensityPower")
        sigma = 1.0 if knows_scale else pm.HalfNormal("sigma", 5)
        if declared:
            pb.Potential("y", pm.Normal.dist(mean, sigma), observed=y, loss=pb.WSM(), dims="row")
        else:
            pm.Normal("y", mean, sigma, observed=y, dims="row")
    return model


@cache
def wsm_fit(sampler):
    return SAMPLERS[sampler](model=build(sampler), loss=pb.WSM())


def test_every_public_loss_has_a_case():
    public = {name: getattr(pb, name) for name in pb.__all__ if name[0].isupper()}
    losses = {name for name, x in public.items() if isinstance(x, type) and issubclass(x, Loss)}
    assert losses == {loss for _, loss, _ in CASES} - {"own"}


@pytest.mark.parametrize(("sampler", "loss", "declared"), CASES)
@pytest.mark.filterwarnings(
    "ignore::zarr.errors.ZarrUserWarning", "ignore::zarr.errors.UnstableSpecificationWarning"
)
def test_result_contract(sampler, loss, declared, tmp_path):
    model = build(sampler, declared, Y, loss)
    before = dict(model.named_vars)
    options = {} if declared else {"loss": getattr(pb, loss)()}
    if loss == "TLS":
        options["measurement_error"] = {"x": pb.Berkson(pm.Normal.dist(0, 0.1))}
    fit = SAMPLERS[sampler](model=model, **options)

    assert dict(model.named_vars) == before
    groups = {"posterior", "sample_stats", "observed_data", "constant_data", "calibration"}
    assert set(fit.children) == groups | ({"robust_weight"} if loss in ROBUST else set())
    check_draws(fit, sampler, model)
    check_record(fit, sampler, loss)
    if loss in ROBUST:
        check_weights(fit.robust_weight["y"])
    check_round_trips(fit, tmp_path)
    if loss != "own":
        check_in_pymc(fit, pb.standard(model) if declared else model)


def check_draws(fit, sampler, model):
    assert set(fit.posterior) == {var.name for var in (*model.free_RVs, *model.deterministics)}
    assert fit.posterior["beta"].sizes == {"chain": 4, "draw": 200, "term": 2}
    assert fit.posterior["mean"].get_index("row").tolist() == ROWS
    assert all(np.isfinite(values).all() for values in fit.posterior.values())
    np.testing.assert_allclose(draws(fit, "mean"), draws(fit, "beta") @ X.T, atol=1e-12)
    assert az.summary(fit, var_names=["beta"]).index.tolist() == ["beta[intercept]", "beta[slope]"]
    xr.testing.assert_equal(fit.observed_data["y"], xr.DataArray(Y, {"row": ROWS}))
    xr.testing.assert_equal(fit.constant_data["x"], xr.DataArray(X[:, 1], {"row": ROWS}))
    assert fit.sample_stats["diverging"].sizes == {"chain": 4, "draw": 200}
    if sampler == "bootstrap":
        assert {"n_evaluations", "mode"} <= set(fit.sample_stats)
        assert fit.sample_stats["converged"].all()


def check_record(fit, sampler, loss):
    attrs, calibration = fit.posterior.attrs, fit.calibration
    assert attrs["inference_method"] == ("mcmc" if sampler in ("metropolis", "nuts") else sampler)
    assert ("thinning" in attrs) == (sampler == "metropolis")
    assert attrs["loss_terms"] == "y"
    assert loss == "own" or attrs["loss"].startswith(f"{loss}(")
    assert 0 < attrs["learning_rate"] < np.inf
    assert attrs["pymc_postbayes_version"] == pb.__version__
    assert {"pymc_version", "pytensor_version"} <= set(attrs)
    assert ({"alpha", "prior_weight"} <= set(attrs)) == (sampler == "bootstrap")

    assert calibration.attrs["format_version"] == 1
    term = calibration.to_dataset().sel(loss_term="y")
    assert (term["loss"], term["learning_rate"]) == (attrs["loss"], attrs["learning_rate"])
    assert {"rate_is_calibrated", "is_guarded", *SETTINGS.get(loss, ())} <= set(term)
    if loss == "LogLoss":
        assert (term["learning_rate"], term["rate_is_calibrated"]) == (1, False)
    if loss in ROBUST:
        assert term["rate_is_calibrated"]
        assert term["pilot_beta"].dims == ("term",)


def check_weights(weights):
    by_row = weights.to_series()
    assert by_row.between(0, 1).all()
    assert by_row.index[by_row < 0.1].tolist() == ROWS[:4]
    shares = [weights.attrs[f"share_{side}"] for side in ("downweighted", "above", "below")]
    assert shares == pytest.approx([0.1, 0.1, 0])


def check_round_trips(fit, folder):
    fit.to_netcdf(folder / "h5netcdf")
    fit.to_zarr(folder / "zarr")
    for engine in ("h5netcdf", "zarr"):
        with xr.open_datatree(folder / engine, engine=engine) as back:
            assert set(back.children) == set(fit.children)
            for name, group in fit.children.items():
                # The one column of nutpie's that holds None comes back with "" in its place.
                kept = [key for key in group.data_vars if key != "divergence_message"]
                xr.testing.assert_equal(back[name].to_dataset()[kept], group.to_dataset()[kept])
            assert back.posterior.attrs["learning_rate"] == fit.posterior.attrs["learning_rate"]
            assert back.calibration.attrs["format_version"] == 1


def check_in_pymc(fit, model):
    """Check the true log-likelihood, and predictions at new covariates."""
    new = np.array([0, 10.0, -10])
    with model:
        pm.compute_log_likelihood(fit, progressbar=False)
        pm.set_data({"x": new}, coords={"row": list("abc")})
        predicted = pm.sample_posterior_predictive(
            fit, predictions=True, random_seed=1, progressbar=False
        ).predictions
    sigma = draws(fit, "sigma")[:, None] if "sigma" in fit.posterior else 1
    np.testing.assert_allclose(
        fit.log_likelihood["y"].values.reshape(800, 40),
        stats.norm(draws(fit, "mean"), sigma).logpdf(Y),
        rtol=1e-6,
    )
    noise = (predicted["y"].values.reshape(800, 3) - draws(fit, "beta") @ [np.ones(3), new]) / sigma
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3


@each_sampler
def test_a_seed_fixes_the_draws_and_var_names_chooses_among_them(sampler):
    fit = SAMPLERS[sampler](model=build(sampler), loss=pb.WSM(), var_names=["sigma"])
    assert list(fit.posterior) == ["sigma"]
    np.testing.assert_array_equal(draws(fit, "sigma"), draws(wsm_fit(sampler), "sigma"))


@each_sampler
def test_arviz_plots_take_a_result(sampler):
    fit = wsm_fit(sampler).copy()
    pm.sample_posterior_predictive(
        fit, build(sampler), extend_inferencedata=True, random_seed=1, progressbar=False
    )
    plots = [
        plot(fit, var_names=["beta"]) for plot in (az.plot_trace, az.plot_rank, az.plot_forest)
    ]
    assert all(plot.viz["figure"].item().axes for plot in [*plots, az.plot_ppc_dist(fit)])
    plt.close("all")


@each_sampler
@each_style
def test_missing_rows_are_left_out_and_predicted(sampler, declared):
    y = np.where(np.arange(40) >= 38, np.nan, Y)
    if declared:
        model = build(sampler, True, y)
    else:
        with pytest.warns(ImputationWarning):
            model = build(sampler, False, y)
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


def test_a_result_stored_in_format_1_opens_and_can_be_updated():
    with xr.open_datatree(Path(__file__).parents[1] / "stored" / "format_1.nc") as stored:
        assert stored.calibration.attrs["format_version"] == 1
        assert pb.compare({"stored": stored}).loc["beta[1]", "mean"].item() == pytest.approx(
            1, abs=0.4
        )
        updated = sample(model=regression(X, Y), loss=pb.WSM(), previous=stored)
    assert updated.calibration["loss_centre"].attrs["n_rows"] == 80
    assert draws(updated, "beta")[:, 1].std() < 0.8 * draws(wsm_fit("analytic"), "beta")[:, 1].std()
