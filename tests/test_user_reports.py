"""Needs that users of probabilistic programming libraries have raised."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_postbayes as pb
from tests.helpers import (
    assert_recovers,
    bootstrap,
    draws,
    logp,
    loss_rows,
    mean_model,
    regression_data,
    sample,
)

UNCOMPILED = {"compile_kwargs": {"mode": "FAST_COMPILE"}}
QUIET = {"progressbar": False, **UNCOMPILED}


def test_a_data_term_can_be_a_loss_without_posing_as_a_distribution(rng):
    X, y = regression_data(rng, n=100)
    with pm.Model() as ordinary:
        pm.Normal("y", X @ pm.Normal("beta", shape=4), pm.HalfNormal("sigma"), observed=y)
    with pm.Model() as model:
        mean, sigma = X @ pm.Normal("beta", shape=4), pm.HalfNormal("sigma")

        def loss(y):
            return ((y - mean) / sigma) ** 2 / 2 + pt.log(sigma) + np.log(2 * np.pi) / 2

        pb.Potential("y", observed=y, loss=loss, learning_rate=1)
    point = {"beta": rng.normal(size=4), "sigma_log__": 0.3}
    assert logp(model, **point) == pytest.approx(logp(ordinary, **point))


def test_predictive_draws_warn_of_a_users_constraint_and_not_of_the_loss(rng):
    with pm.Model():
        mu = pm.Normal("mu", 0, 10)
        pm.Normal("y", mu, 1, observed=np.append(rng.normal(3, 1, 30), 100))
        fit = sample(50, loss=pb.WSM())
        prior = pm.sample_prior_predictive(20, random_seed=1, **UNCOMPILED)
        predicted = pm.sample_posterior_predictive(fit, random_seed=1, **QUIET)
        assert prior.prior_predictive["y"].shape == (1, 20, 31)
        assert predicted.posterior_predictive["y"].mean() == pytest.approx(3, abs=0.6)

        pm.Potential("positive", pt.switch(mu > 0, 0, -np.inf))
        with pytest.warns(UserWarning, match="Potentials"):
            pm.sample_prior_predictive(20, **UNCOMPILED)
        with pytest.warns(UserWarning, match="Potentials"):
            pm.sample_posterior_predictive(fit, **QUIET)


def test_a_learning_rate_leaks_into_neither_the_log_likelihood_nor_loo(rng):
    y = rng.normal(size=20)
    with mean_model(y):
        fit = sample(2500, loss=pb.LogLoss(), learning_rate=0.25)
        found = pb.loo(fit)
        few = pm.compute_log_likelihood(fit.sel(draw=slice(20)), **QUIET)
    expected = stats.norm(few.posterior["mu"].values[..., None]).logpdf(y)
    np.testing.assert_allclose(few.log_likelihood["y"], expected)
    refits = stats.norm((y.sum() - y) / 19, np.sqrt(1 + 1 / (0.25 * 19))).logpdf(y)
    np.testing.assert_allclose(found.elpd_i, refits, atol=0.03)


def test_frequency_weights_equal_repeated_rows_in_the_posterior_loo_and_bootstrap():
    rows, counts = np.array([0.0, 1.0, 2.0]), np.array([50, 30, 20])
    with mean_model(rows):
        fit = sample(loss=pb.LogLoss(), frequency_weights=counts)
        score, resampled = pb.loo(fit), bootstrap(frequency_weights=counts)
    with mean_model(np.repeat(rows, counts)):
        expanded = sample(loss=pb.LogLoss())
        expected = pb.loo(expanded)
    np.testing.assert_allclose(draws(fit, "mu"), draws(expanded, "mu"))
    np.testing.assert_allclose(score.elpd_i, expected.elpd_i)
    assert (score.n_data_points, score.se) == (100, pytest.approx(expected.se))
    assert score.pareto_k.max() < 0.5
    sd = np.repeat(rows, counts).std() / np.sqrt(101)
    assert draws(resampled, "mu").std() == pytest.approx(sd, rel=0.05)


def test_training_weights_do_not_follow_the_model_to_new_data(rng):
    x, counts = rng.normal(size=100), np.where(np.arange(100) < 10, 3, 1)
    y = 2 * x + rng.normal(size=100)

    def build(x, y):
        with pm.Model(coords={"row": range(len(x))}) as model:
            mean = pm.Normal("slope", 0, 10) * pm.Data("x", x, dims="row")
            pm.Normal("y", mean, 1, observed=pm.Data("seen", y, dims="row"), dims="row")
        return model

    copies = sample(50, model=build(np.repeat(x, counts), np.repeat(y, counts)), loss=pb.WSM())
    with build(x, y) as model:
        fit = sample(50, loss=pb.WSM(), frequency_weights=counts)
        np.testing.assert_allclose(draws(fit, "slope"), draws(copies, "slope"), atol=1e-3)
        before = pb.loo(fit).elpd

        new_x, new_y = np.array([-1.0, 0.0, 1.0]), np.array([-2.0, 0.5, 2.5])
        pm.set_data({"x": new_x, "seen": new_y}, coords={"row": list("abc")})
        predicted = pm.sample_posterior_predictive(fit, predictions=True, random_seed=1, **QUIET)
        scored = pm.compute_log_likelihood(fit, extend_inferencedata=False, **QUIET)
        assert pb.loo(fit).elpd == pytest.approx(before)
    assert model["x"].get_value().shape == (3,)
    np.testing.assert_allclose(
        predicted.predictions["y"].mean(["chain", "draw"]), 2 * new_x, atol=0.4
    )
    expected = stats.norm(fit.posterior["slope"].values[..., None] * new_x).logpdf(new_y)
    np.testing.assert_allclose(scored["y"], expected)


def test_a_loss_under_an_improper_prior_reports_its_observed_data(rng):
    y = rng.normal(3, 1, 40)
    with pm.Model():
        mu = pm.Flat("mu")  # which raises if anything draws from it
        pb.Potential("y", observed=y, loss=lambda y: (y - mu) ** 2)
        fit = sample()
    np.testing.assert_array_equal(fit.observed_data["y"], y)
    assert draws(fit, "mu").mean() == pytest.approx(y.mean(), abs=0.02)


@pytest.mark.parametrize("shift", [10, 1e3, 1e8])
def test_one_outlier_cannot_move_a_gaussian_process(shift, rng):
    x = np.linspace(0, 2 * np.pi, 30)
    y = np.sin(x) + 0.1 * rng.normal(size=30)
    y[12] += shift
    np.testing.assert_allclose(pb.gp.fit(x, y).predict(x)[0], np.sin(x), atol=0.25)


def test_densities_need_no_normalising_constant(rng):
    k = np.arange(60)
    counts = rng.choice(k, 200, p=special.softmax(k * np.log(8) - 1.5 * special.gammaln(k + 1)))
    with pm.Model():
        pm.CustomDist(
            "y",
            pm.Normal("log_rate", 0, 10),
            pm.Normal("nu", 1, 5),
            logp=lambda y, a, nu: pt.switch(y < 0, -np.inf, a * y - nu * pt.gammaln(y + 1)),
            dtype="int64",
            observed=counts,
        )
        assert_recovers(sample(loss=pb.WSM()), 0.5, log_rate=np.log(8), nu=1.5)
    with pm.Model():
        y = stats.gennorm(4, scale=2**-0.25).rvs(200, random_state=rng)
        pm.CustomDist("y", pm.HalfNormal("a", 10), logp=lambda y, a: -a * y**4, observed=y)
        assert_recovers(sample(loss=pb.WSM()), 0.7, a=2)


def test_bootstrap_draws_are_weighted_means_and_restarts_reach_both_labellings(rng):
    x = np.array([1.0, 2.0, 6.0])
    with pm.Model():
        # The mean of each indicator column is the weight that its row was given.
        observed = np.column_stack([np.eye(3), x])
        pm.MvNormal("y", pm.Flat("mu", shape=4), np.eye(4), observed=observed)
        found = draws(bootstrap(250), "mu")
    np.testing.assert_allclose(found[:, 3], found[:, :3] @ x, atol=1e-6)
    assert stats.kstest(found[:, 0], stats.beta(1, 2).cdf).pvalue > 0.01

    with pm.Model():
        y = rng.normal(np.repeat([-3, 3], 40))
        pm.NormalMixture("y", [0.5, 0.5], pm.Normal("mu", 0, 10, shape=2), 1, observed=y)
        free = bootstrap(25, restarts=10)
        fixed = bootstrap(25, restarts=0, initvals={"mu": [2.0, -2.0]})
    assert 0.3 < np.mean(draws(free, "mu")[:, 0] > 0) < 0.7
    assert np.all(draws(fixed, "mu")[:, 0] > 0)


def test_a_bootstrap_gives_one_weight_to_each_cluster(rng):
    y = rng.normal(size=10)
    fit = bootstrap(model=mean_model(np.repeat(y, 5)), groups=np.repeat(np.arange(10), 5))
    assert draws(fit, "mu").std() == pytest.approx(y.std() / np.sqrt(11), rel=0.05)


def test_the_loss_of_a_derived_distribution_is_repeatable_and_right(rng):
    y = rng.lognormal(size=30)

    def exp_of_normal(mu, size):
        return pt.exp(pm.Normal.dist(mu, 1, size=size))

    with pm.Model() as derived:
        pm.CustomDist("y", pm.Normal("mu"), dist=exp_of_normal, observed=y)
    with pm.Model() as named:
        pm.LogNormal("y", pm.Normal("mu"), 1, observed=y)
    for loss in (pb.LogLoss(), pb.WSM(pb.weights.IMQ(1, 3))):
        model, expected = (pb.generalise(each, loss, 1) for each in (derived, named))
        compiled = model.compile_logp(mode="FAST_COMPILE")
        assert compiled({"mu": 0.4}) == compiled({"mu": 0.4})
        np.testing.assert_allclose(loss_rows(model, mu=0.4), loss_rows(expected, mu=0.4))
