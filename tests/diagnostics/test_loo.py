from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from arviz_stats.base import array_stats
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import pymc_postbayes as pb
from pymc_postbayes.diagnostics.psis import smooth
from pymc_postbayes.diagnostics.recall import read_loss
from tests.helpers import bootstrap, draws, mean_model, regression, regression_data, sample


def known_noise(X, y):
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Normal("beta", 0, 3, shape=X.shape[1]), 1, observed=y)
    return model


def conjugate_scores(X, y, precisions, targets):
    """Refit without each row, where row i adds precisions_i (x_i·β − targets_i)² / 2."""
    scores = []
    for i, x in enumerate(X):
        w = precisions * (np.arange(len(y)) != i)
        covariance = np.linalg.inv(X.T @ (w[:, None] * X) + np.eye(X.shape[1]) / 9)
        mean = covariance @ X.T @ (w * targets)
        scores.append(stats.norm(x @ mean, np.sqrt(1 + x @ covariance @ x)).logpdf(y[i]))
    return np.array(scores)


@pytest.mark.parametrize("rate", [0.25, 1.0])
def test_a_tempered_fit_matches_exact_refits(rate, rng):
    X, y = regression_data(rng, n=30, p=2)
    model = known_noise(X, y)
    found = pb.loo(sample(5000, model=model, loss=pb.LogLoss(), learning_rate=rate), model=model)
    exact = conjugate_scores(X, y, np.full(30, rate), y)
    np.testing.assert_allclose(found.elpd_i, exact, atol=0.03)
    assert found.elpd == pytest.approx(exact.sum(), abs=0.06)


@pytest.mark.parametrize("rate", [0.25, 1.0])
def test_score_matching_matches_exact_refits_where_the_likelihoods_weights_fail(rate, rng):
    X, y = regression_data(rng, n=30, p=2, shift=6)
    model, loss = known_noise(X, y), pb.WSM(pb.weights.IMQ(1.0, 3.0))
    fit = sample(5000, model=model, loss=loss, learning_rate=rate)
    u = 1 / (1 + (y - 1) ** 2 / 9)
    exact = conjugate_scores(X, y, 2 * rate * u, y + 2 * u * (y - 1) / 9)
    np.testing.assert_allclose(pb.loo(fit, model=model).elpd_i, exact, rtol=0.01, atol=0.03)


def test_an_ordinary_fit_gives_what_arviz_does(rng):
    X, y = regression_data(rng, n=40, p=2)
    model = regression(X, y)
    fit = sample(500, model=model, loss=pb.LogLoss())
    plain = xr.DataTree.from_dict({name: fit[name].to_dataset() for name in ["posterior"]})
    beta, sigma = (fit.posterior[name].values for name in ("beta", "sigma"))
    log_likelihood = stats.norm(beta @ X.T, sigma[..., None]).logpdf(y)
    fit["log_likelihood"] = az.dict_to_dataset({"y": log_likelihood})
    expected = az.loo(fit, pointwise=True)
    for found in (pb.loo(fit, model=model), pb.loo(plain, model=model)):
        for name in ("elpd", "se", "p", "good_k", "n_samples", "n_data_points"):
            assert getattr(found, name) == pytest.approx(getattr(expected, name), rel=1e-9)
        xr.testing.assert_allclose(found.elpd_i, expected.elpd_i, rtol=1e-9)
        xr.testing.assert_allclose(found.pareto_k, expected.pareto_k, atol=1e-7)


@given(st.integers(0, 10**6), st.sampled_from([30, 400, 3000]), st.floats(0.01, 4))
def test_smoothing_agrees_with_arviz(seed, n_draws, spread):
    log_ratios = spread * np.random.default_rng(seed).standard_t(6, (3, n_draws))
    log_weights, k = smooth(log_ratios, 0.8)
    expected = array_stats.psislw(-log_ratios, r_eff=0.8)
    np.testing.assert_allclose(log_weights, expected[0], atol=1e-8)
    np.testing.assert_allclose(k, expected[1], atol=1e-8)


def test_constant_ratios_are_reliable_and_one_huge_ratio_is_not():
    log_weights, k = smooth(np.array([np.full(100, 3.0), 1e4 * np.arange(100.0)]))
    np.testing.assert_allclose(log_weights[0], -np.log(100))
    assert k.tolist() == [0, np.inf]


def test_a_row_of_high_leverage_is_refitted(rng):
    X, y = regression_data(rng, n=20, p=2)
    X[0, 1], y[0] = 25, 15
    model = known_noise(X, y)
    fit = sample(model=model, loss=pb.LogLoss())
    with pytest.warns(UserWarning, match="1 of the rows of 'y' have a Pareto k.*refit=True"):
        rough = pb.loo(fit, model=model)
    exact = conjugate_scores(X, y, np.ones(20), y)[0]
    assert rough.elpd_i[0] > exact + 1
    assert pb.loo(fit, model=model, refit=True).elpd_i[0] == pytest.approx(exact, abs=0.3)


def test_a_bootstrap_matches_bootstraps_without_each_row(rng):
    X, y = regression_data(rng, n=25, p=3)
    X[0, 1] += 4
    model = known_noise(X, y)
    fit = bootstrap(model=model, prior_weight=0)
    exact = []
    for i in range(25):
        w = rng.exponential(size=(4000, 25)) * (np.arange(25) != i)
        beta = np.linalg.solve((X.T * w[:, None]) @ X, (w @ (X * y[:, None]))[..., None])[..., 0]
        exact.append(special.logsumexp(stats.norm(beta @ X[i]).logpdf(y[i]), b=1 / 4000))
    found = pb.loo(fit, model=model)
    assert found.elpd == pytest.approx(sum(exact), abs=0.2 * found.p)
    np.testing.assert_allclose(found.elpd_i[1:], exact[1:], atol=0.2)


@pytest.mark.parametrize("loss", [pb.WSM(), pb.MMD(), pb.KSD(), pb.DensityPower()], ids=repr)
def test_on_clean_data_a_calibrated_loss_pays_for_its_parameters_as_bayes_does(loss, rng):
    model = regression(*regression_data(rng, n=80, p=3))
    fit = bootstrap(250, model=model, loss=loss)
    bayes = pb.loo(sample(model=model, loss=pb.LogLoss()), model=model)
    found = pb.loo(fit, model=model)
    assert found.p == pytest.approx(bayes.p, rel=0.35)
    assert found.elpd == pytest.approx(bayes.elpd, abs=1.5)


def test_the_sandwichs_gaussian_term_is_left_out_with_the_row(rng):
    y = rng.normal(size=(60, 2)) * [1, 0.3]
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("mu", 0, 10, shape=2), np.diag([1, 0.09]), observed=y)
    robust = pb.loo(sample(model=model, loss=pb.WSM(pb.weights.Constant())), model=model)
    # Unweighted score matching estimates the mean, so it must pay about as the likelihood does.
    assert robust.p == pytest.approx(np.sum(y.var(axis=0) / [1, 0.09]), rel=0.15)


def test_arviz_compares_the_results(rng):
    model = regression(*regression_data(rng, p=2, shift=10))
    fits = {
        "Bayes": sample(model=model, loss=pb.LogLoss()),
        "WSM": sample(model=model, loss=pb.WSM()),
    }
    table = az.compare({name: pb.loo(fit, model=model) for name, fit in fits.items()})
    assert table.index.tolist() == ["Bayes", "WSM"]
    assert table.loc["WSM", "weight"] > 0.7


def test_a_reloaded_fit_scores_as_the_original(rng, tmp_path):
    model = regression(*regression_data(rng, n=60, p=2, shift=10))
    counts = rng.integers(0, 3, 60)
    for fit in (
        sample(100, model=model, loss=pb.WSM(), frequency_weights=counts),
        bootstrap(50, model=model, loss=pb.MMD()),
    ):
        fit.to_netcdf(tmp_path / "fit.nc")
        with xr.open_datatree(tmp_path / "fit.nc") as stored:
            assert pb.loo(stored, model=model).elpd == pb.loo(fit, model=model).elpd


@pytest.mark.parametrize(
    "loss",
    [pb.WSM(support=(0, None)), pb.MMD(bandwidth=2), pb.KSD(), pb.DensityPower(0.3)],
    ids=repr,
)
def test_a_loss_is_read_from_its_text(loss):
    assert read_loss(repr(loss)) == loss


def test_a_fit_stored_in_format_1_can_be_scored():
    model = regression(*regression_data(np.random.default_rng(5), n=40, p=2, shift=20))
    with xr.open_datatree(Path(__file__).parents[1] / "stored" / "format_1.nc") as stored:
        found = pb.compare(
            {"stored": stored, "new": sample(model=model, loss=pb.WSM())}, model=model
        )
    assert found.trimmed["y"][:4].tolist() == [0, 1, 2, 3]
    assert found.scores["difference"].iloc[1] == pytest.approx(0, abs=1)


def test_stored_text_is_never_run():
    assert read_loss("print('WSM')") is None
    assert read_loss("WSM(weight=open('x'))") is None


def test_a_function_is_passed_again(rng):
    model, loss = mean_model(rng.normal(size=30)), pb.WSM(lambda y: (1 + y**2 / 9) ** -0.5)
    fit = sample(model=model, loss=loss)
    with pytest.raises(ValueError, match=r"holds a function or an array.*loss="):
        pb.loo(fit, model=model)
    same = pb.loo(sample(model=model, loss=pb.WSM(pb.weights.IMQ(0, 3))), model=model)
    assert pb.loo(fit, model=model, loss=loss).elpd == pytest.approx(same.elpd)


def test_pymcs_own_sampler_on_a_model_with_a_loss(rng):
    model = mean_model(np.append(rng.normal(size=30), 12))
    fit = sample(model=model, loss=pb.WSM())
    bare = xr.DataTree.from_dict({k: fit[k].to_dataset() for k in ("posterior", "sample_stats")})
    with pytest.raises(ValueError, match=r"pb\.generalise\. Pass that model"):
        pb.loo(bare, model=model)
    found = pb.loo(bare, model=pb.generalise(model, pb.WSM()))
    assert found.elpd == pytest.approx(pb.loo(fit, model=model).elpd)


def test_missing_rows_are_not_scored(rng):
    y = rng.normal(size=(10, 3))
    y[4, 1] = np.nan
    with pm.Model(coords={"site": list("abcdefghij"), "run": [1, 2, 3]}) as model:
        mu = pm.Flat("mu")
        pb.Potential(
            "y", pm.Normal.dist(mu, 1), observed=y, loss=pb.LogLoss(), dims=("site", "run")
        )
    found, seen = pb.loo(sample(model=model), model=model), y[~np.isnan(y)]
    exact = stats.norm((seen.sum() - seen) / 28, np.sqrt(29 / 28)).logpdf(seen)
    np.testing.assert_allclose(found.elpd_i, exact, atol=0.03)
    assert found.elpd_i["run"].values[found.elpd_i["site"].values == "e"].tolist() == [1, 3]


def test_a_model_that_was_not_the_one_fitted_is_refused(rng):
    X, y = regression_data(rng, n=50, p=2)
    fit = sample(100, model=regression(X, y), loss=pb.WSM())
    for model, message in [
        (regression(X, y + 1), "data for 'y' are not those that the fit was given"),
        (regression(3 * X, y), "pilot fit is not the one that the result records"),
        (regression(X[:, :1], y), r"'beta' has shape \(2,\) in the fit and \(1,\) in the model"),
        (mean_model(y), "no draws of 'mu'"),
    ]:
        with pytest.raises(ValueError, match=message):
            pb.loo(fit, model=model)
    with pytest.raises(TypeError, match="Pass the model that was fitted"):
        pb.loo(fit)
    model = regression(X, y)
    with pytest.raises(ValueError, match="updated with previous="):
        pb.loo(sample(100, model=model, loss=pb.WSM(), previous=fit), model=model)


def test_what_has_no_log_score_is_refused(rng):
    y = rng.normal(size=40)
    with pm.Model():
        pm.CustomDist("y", pm.Flat("mu"), logp=lambda y, mu: -((y - mu) ** 2) / 2, observed=y)
        with pytest.raises(ValueError, match="'y' is not known to integrate to 1"):
            pb.loo(sample(100, loss=pb.WSM()))
    with pm.Model():
        mu = pm.Flat("mu")
        pb.Potential("y", observed=y, loss=lambda y: (y - mu) ** 2)
        with pytest.raises(ValueError, match="'y' is a loss with no distribution"):
            pb.loo(sample(100))
    with pm.Model():
        pm.MvNormal("y", pm.Flat("mu") * np.ones(5), np.eye(5), observed=y[:5])
        fit = sample(100, loss=pb.LogLoss())
        assert draws(fit, "mu").mean() == pytest.approx(y[:5].mean(), abs=0.1)
        with pytest.raises(ValueError, match="one joint observation"):
            pb.loo(fit)


def clustered(rng, n_groups=12, size=5):
    group = np.repeat(np.arange(n_groups), size)
    return group, rng.normal(size=n_groups)[group] + 0.3 * rng.normal(size=len(group))


def test_a_bootstrap_by_groups_leaves_out_groups(rng, tmp_path):
    group, y = clustered(rng)
    model, means = mean_model(y), y.reshape(12, 5).mean(axis=1)
    bootstrap(model=model, groups=[f"site {k}" for k in group]).to_netcdf(tmp_path / "fit.nc")
    exact = []
    for k in range(12):
        mu = rng.dirichlet(np.ones(11), 20000) @ np.delete(means, k)
        densities = stats.norm(mu).pdf(y[group == k, None])
        exact.append(np.log(densities.mean(axis=1)).sum())
    with xr.open_datatree(tmp_path / "fit.nc") as stored:
        found = pb.loo(stored, model=model)
    assert found.n_data_points == 12
    np.testing.assert_allclose(found.elpd_i, exact, rtol=0.04)
    assert found.se == pytest.approx(np.std(exact, ddof=1) * np.sqrt(12), rel=0.1)


def test_a_comparison_leaves_one_fits_groups_out_of_every_fit(rng):
    group, y = clustered(rng)
    with mean_model(y):
        fits = {"Bayes": sample(loss=pb.LogLoss()), "clusters": bootstrap(250, groups=group)}
        table = pb.compare(fits)
    others = (y.sum() - np.bincount(group, y)) / 55
    exact = stats.norm(others[group], np.sqrt(1 + 1 / 55)).logpdf(y)
    assert table.scores["log_score"]["Bayes"] == pytest.approx(exact.sum(), abs=0.3)
    error = np.bincount(group, exact).std(ddof=1) * np.sqrt(12)
    assert table.scores["log_score_se"]["Bayes"] == pytest.approx(error, rel=0.05)
    assert "The scores leave out whole groups: those of clusters." in table.notes
