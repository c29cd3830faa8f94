import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn.linear_model import LogisticRegression, QuantileRegressor

import pymc_postbayes as pb
from pymc_postbayes.inference.bootstrap import solver
from tests.helpers import assert_recovers, bootstrap, draws, mean_model, regression, regression_data


def first_weights(n_draws, n_rows):
    """Return the weights of the first chunk under random_seed=1."""
    rng = np.random.default_rng(np.random.default_rng(1).integers(2**63))
    weights = rng.standard_exponential((n_draws, n_rows))
    return weights / weights.mean(axis=1, keepdims=True)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(-1000, 1000), min_size=2, max_size=30, unique=True))
def test_each_draw_of_a_mean_is_the_weighted_mean(values):
    mu = draws(bootstrap(2, model=mean_model(np.array(values, float))), "mu")
    np.testing.assert_allclose(mu, first_weights(8, len(values)) @ values / len(values), atol=1e-8)


@pytest.mark.parametrize("counts", [None, [5, 1, 1, 2, 1, 3]])
def test_variance_of_a_mean(counts):
    x = np.array([0.3, 1.9, -0.7, 4.0, 2.2, 1.1])
    mu = draws(bootstrap(10000, model=mean_model(x), frequency_weights=counts), "mu")
    x = np.repeat(x, counts or 1)
    assert mu.mean() == pytest.approx(x.mean(), abs=0.012)
    assert mu.var() == pytest.approx(
        np.sum((x - x.mean()) ** 2) / (len(x) * (len(x) + 1)), rel=0.025
    )


@pytest.mark.parametrize("prior_weight", [0, 1, 5])
def test_each_logistic_draw_is_the_weighted_fit(rng, prior_weight):
    X = rng.normal(size=(150, 3))
    y = rng.random(150) < special.expit(X.sum(axis=1))
    with pm.Model():
        pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", shape=3), observed=y)
        beta = draws(bootstrap(2, prior_weight=prior_weight), "beta")
    peer = LogisticRegression(alpha=prior_weight, fit_intercept=False, tol=1e-10)
    expected = [peer.fit(X, y, weights).coef_[0] for weights in first_weights(8, 150)]
    np.testing.assert_allclose(beta, expected, atol=1e-3)


def test_each_quantile_draw_solves_its_linear_programme(rng):
    X, y = regression_data(rng, n=300, p=3)
    with pm.Model():
        fitted = X @ pm.Flat("beta", shape=3)
        pb.Potential("y", observed=y, loss=lambda y: (y - fitted) * (0.8 - (y < fitted)))
        fit = bootstrap(5)
    peer = QuantileRegressor(quantile=0.8, alpha=0, fit_intercept=False)
    expected = np.array([peer.fit(X, y, weights).coef_ for weights in first_weights(20, 300)])
    assert fit.sample_stats["converged"].all()
    assert np.all(np.abs(draws(fit, "beta") - expected) < 0.05 * expected.std(axis=0))


LOSSES = [pb.WSM(), pb.MMD(), pb.MMD(bandwidth=1.5), pb.DensityPower(), pb.KSD()]


@pytest.mark.parametrize("loss", [pb.LogLoss(), *LOSSES], ids=repr)
def test_a_tight_tolerance_moves_no_draw(rng, loss):
    model = regression(*regression_data(rng, n=100, shift=10))
    loose, tight = (bootstrap(5, model=model, loss=loss, tolerance=x) for x in (0.005, 1e-5))
    for name in ("beta", "sigma"):
        assert np.all(
            np.abs(draws(loose, name) - draws(tight, name)) < 0.02 * draws(tight, name).std(0)
        )


def test_spread_is_the_sandwich_under_heteroscedastic_noise(rng):
    X, y = regression_data(rng, n=1000, p=3)
    y += 2 * X[:, 1] * rng.normal(size=1000)
    beta = draws(bootstrap(500, model=regression(X, y)), "beta")
    np.testing.assert_allclose(beta.std(0), sm.OLS(y, X).fit(cov_type="HC0").bse, rtol=0.07)


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_robust_losses_ignore_outliers(rng, loss):
    fit = bootstrap(100, model=regression(*regression_data(rng, shift=1e3)), loss=loss)
    assert fit.sample_stats["converged"].all()
    assert_recovers(fit, 0.12, beta=1, sigma=1)


@pytest.mark.parametrize("loss", [None, pb.MMD()], ids=repr)
def test_groups_give_the_cluster_robust_spread(rng, loss):
    X, y = regression_data(rng, n=1000, p=2)
    cluster = np.arange(1000) // 10
    y += rng.normal(size=100)[cluster]
    beta = draws(bootstrap(400, model=regression(X, y), groups=cluster, loss=loss), "beta")
    peer = sm.OLS(y, X).fit(cov_type="cluster", cov_kwds={"groups": cluster})
    np.testing.assert_allclose(beta.std(0), peer.bse, rtol=0.07 if loss is None else 0.15)


def test_clusters_of_identical_rows_are_single_rows(rng):
    x = rng.normal(size=10)
    alone = draws(bootstrap(20, model=mean_model(x)), "mu")
    labels = np.repeat(list("abcdefghij"), 5)
    with mean_model(np.repeat(x, 5)) as model:
        pm.Data("school", np.repeat(np.arange(10), 5))
    for groups in (labels, pd.Series(labels, dtype="category"), "school", {"y": labels[:, None]}):
        np.testing.assert_allclose(draws(bootstrap(20, model=model, groups=groups), "mu"), alone)


def test_terms_on_one_dim_share_their_weights(rng):
    x = rng.normal(size=50)
    with pm.Model(coords={"person": range(50)}):
        pm.Normal("before", pm.Flat("a"), observed=x, dims="person")
        pm.Normal("after", pm.Flat("b"), observed=x + 1, dims="person")
        fit = bootstrap(10)
    np.testing.assert_allclose(draws(fit, "b") - draws(fit, "a"), 1)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([0, 1], r"groups of 'y' have shape \(2,\)"),
        ([0, None, 1], "lack a label at position 1"),
        ([7, 7, 7], "all in one group"),
        ("school", "no pm.Data"),
    ],
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(ValueError, match=message):
        bootstrap(model=mean_model([1.0, 2.0, 4.0]), groups=groups)


@pytest.mark.parametrize("stated_sd", [0.1, 1, 10])
def test_the_prior_counts_as_it_would_against_the_true_noise(rng, stated_sd):
    y = rng.normal(3, 1, 400)
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 2, 0.05), stated_sd, observed=y)
        mu = draws(bootstrap(), "mu")
    data, prior = 400 / y.var(), 0.05**-2
    # A prior this far off shifts the draws by ten sds, and the rows' pull varies more there.
    assert mu.mean() == pytest.approx((data * y.mean() + prior * 2) / (data + prior), abs=0.015)
    assert mu.std() == pytest.approx((data + prior) ** -0.5, rel=0.06)


def test_a_direction_that_only_the_prior_informs_has_its_spread(rng):
    x = rng.normal(size=200)
    with pm.Model():
        beta = pm.Normal("beta", 0, 3, shape=2)
        pm.Normal("y", beta.sum() * x, 1, observed=x + rng.normal(size=200))
        pm.LogNormal("unused", 0, 0.5)
        fit = bootstrap()
        with pytest.raises(ValueError, match="undetermined"):
            bootstrap(prior_weight=1)
    assert np.diff(draws(fit, "beta")).std() == pytest.approx(3 * np.sqrt(2), rel=0.05)
    assert np.log(draws(fit, "unused")).std() == pytest.approx(0.5, rel=0.05)


def test_a_constrained_variable_has_no_jacobian():
    with pm.Model():
        pm.Poisson("y", pm.Gamma("rate", 3, 2), observed=[1, 4, 2, 0])
        rate = draws(bootstrap(2, prior_weight=1), "rate")
    np.testing.assert_allclose(rate, (first_weights(8, 4) @ [1, 4, 2, 0] + 2) / 6, rtol=2e-3)


def test_a_heavy_tailed_prior_holds_separated_data(rng):
    x = rng.normal(size=60)
    with pm.Model():
        pm.Bernoulli("y", p=pt.sigmoid(pm.StudentT("slope", nu=3, sigma=2.5) * x), observed=x > 0)
        fit = bootstrap(100)
    assert fit.sample_stats["converged"].all()
    assert 1 < draws(fit, "slope").min() < draws(fit, "slope").max() < 1e4


def test_unconverged_draws_are_kept_and_reported(rng, monkeypatch):
    monkeypatch.setattr(solver, "_max_evaluations", lambda size: 1)
    with pytest.warns(UserWarning, match="40 of 40 bootstrap draws did not converge"):
        fit = bootstrap(10, model=regression(*regression_data(rng)))
    assert not fit.sample_stats["converged"].any()


def test_what_a_bootstrap_cannot_do_is_refused(rng):
    X, y = regression_data(rng)
    with pytest.raises(ValueError, match="leave 'beta' undetermined"):
        bootstrap(model=regression(X[:, [0, 1, 1]], y), prior_weight=0)
    with pm.Model(), pytest.raises(ValueError, match="'tau' is the scale of latent effects"):
        effects = pm.Normal("z", shape=10) * pm.HalfNormal("tau")
        pm.Normal("y", effects[np.arange(200) % 10], observed=y)
        bootstrap()


@pytest.mark.parametrize("is_complete", [True, False])
def test_separated_binary_data_need_a_prior(rng, is_complete):
    X = rng.normal(size=(100, 2))
    X[:, 1] = X[:, 1] if is_complete else X[:, 1] > 1
    y = (X[:, 1] > 0) | (not is_complete and rng.random(100) < 0.5)
    with pm.Model():
        pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", 0, 3, shape=2), observed=y)
        assert bootstrap(10).sample_stats["converged"].all()
        with pytest.raises(ValueError, match="no minimum at a finite value of 'beta'"):
            bootstrap(10, prior_weight=0)


def test_rows_that_decide_their_own_fit_get_the_models_spread(rng):
    with pm.Model():
        pm.Binomial("y", 100, pm.Beta("p", 1, 1, shape=2), observed=[30, 45])
        p = draws(bootstrap(250), "p")
    np.testing.assert_allclose(p.std(0), np.sqrt([0.21 / 100, 0.2475 / 100]), rtol=0.08)

    level = np.repeat([0, 1, 2], [100, 100, 1])
    with pm.Model():
        pm.Normal("y", pm.Flat("m", shape=3)[level], 5, observed=rng.normal(0, 2, 201))
        assert draws(bootstrap(250), "m")[:, 2].std() == pytest.approx(2, rel=0.15)

    with pm.Model():
        pm.Bernoulli("y", pm.Beta("p", 2, 2), observed=np.zeros(30))
        assert 0.02 < draws(bootstrap(250), "p").std() < 0.1  # 0.04 in the Beta posterior


def test_the_only_treated_cluster_has_a_clusters_spread(rng):
    cluster = np.arange(400) // 10
    X = np.column_stack([np.ones(400), cluster == 0])
    y = rng.normal(size=40)[cluster] + rng.normal(size=400)
    effect = draws(bootstrap(250, model=regression(X, y), groups=cluster), "beta")[:, 1]
    assert 0.6 < effect.std() < 1.3  # √1.1 in truth, and 0.17 from reweighting alone


def test_a_prior_that_the_data_contradict_keeps_its_weight(rng):
    with pm.Model():
        y = rng.normal(1000, 50, 100)
        pm.Normal("y", pm.Normal("m", 0, 10), pm.HalfNormal("s", 10), observed=y)
        weights = bootstrap(5).posterior.attrs["prior_weight"]
    np.testing.assert_allclose(weights, 1, atol=0.4)
