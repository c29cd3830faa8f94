import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from pymc.progress_bar import create_simple_progress
from scipy import special
from sklearn.linear_model import LogisticRegression

import pymc_postbayes as pb
from pymc_postbayes.inference import bootstrap as module
from tests.helpers import assert_recovers, bootstrap, draws, regression, regression_data


def mean_model(x):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), 1, observed=x)
    return model


@pytest.mark.parametrize("counts", [None, [5, 1, 1, 2, 1, 3]])
def test_variance_of_a_mean(counts):
    x = np.array([0.3, 1.9, -0.7, 4.0, 2.2, 1.1])
    mu = draws(bootstrap(10000, model=mean_model(x), frequency_weights=counts), "mu")
    x = np.repeat(x, counts or 1)
    assert mu.mean() == pytest.approx(x.mean(), abs=0.012)
    assert mu.var() == pytest.approx(
        np.sum((x - x.mean()) ** 2) / (len(x) * (len(x) + 1)), rel=0.025
    )


@pytest.mark.parametrize("prior_weight", [0, "auto", 5])
def test_each_logistic_draw_is_the_weighted_fit(rng, prior_weight):
    X = rng.normal(size=(150, 3))
    y = rng.random(150) < special.expit(X.sum(axis=1))
    with pm.Model():
        pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", shape=3), observed=y)
        beta = draws(bootstrap(2, prior_weight=prior_weight), "beta")
    weights = np.random.default_rng(1).spawn(1)[0].standard_exponential((8, 150))
    strength = 1 if prior_weight == "auto" else prior_weight
    peer = LogisticRegression(alpha=strength, fit_intercept=False, tol=1e-10)
    np.testing.assert_allclose(
        beta, [peer.fit(X, y, w / w.mean()).coef_[0] for w in weights], atol=1e-3
    )


def test_spread_is_the_sandwich_under_heteroscedastic_noise(rng):
    X, y = regression_data(rng, n=1000, p=3)
    y += 2 * X[:, 1] * rng.normal(size=1000)
    beta = draws(bootstrap(500, model=regression(X, y)), "beta")
    np.testing.assert_allclose(beta.std(0), sm.OLS(y, X).fit(cov_type="HC0").bse, rtol=0.07)


@pytest.mark.parametrize(
    "loss", [pb.WSM(), pb.MMD(), pb.MMD(bandwidth=1.5), pb.DensityPower(), pb.KSD()], ids=repr
)
def test_robust_losses_ignore_outliers(rng, loss):
    fit = bootstrap(100, model=regression(*regression_data(rng, shift=1e3)), loss=loss)
    assert fit.sample_stats["converged"].all()
    assert_recovers(fit, 0.12, beta=1, sigma=1)


def test_draws_do_not_depend_on_cores_and_a_bar_shows_progress(rng, monkeypatch):
    bars = []

    def recorded(*arguments):
        bars.append(create_simple_progress(*arguments))
        return bars[-1]

    monkeypatch.setattr(module, "create_simple_progress", recorded)
    model = regression(*regression_data(rng, n=2000))
    one, two = (bootstrap(100, model=model, cores=k, progressbar=k == 2) for k in (1, 2))
    np.testing.assert_array_equal(draws(one, "beta"), draws(two, "beta"))
    assert [(task.completed, task.total) for task in bars[1].tasks] == [(400, 400)]


def test_unconverged_draws_are_kept_and_reported(rng, monkeypatch):
    monkeypatch.setattr(module, "_max_evaluations", lambda size: 1)
    with pytest.warns(UserWarning, match="40 of 40 bootstrap draws did not converge"):
        fit = bootstrap(10, model=regression(*regression_data(rng)))
    assert not fit.sample_stats["converged"].any()


def test_what_a_bootstrap_cannot_do_is_refused(rng):
    X, y = regression_data(rng)
    with pytest.raises(ValueError, match="leave 'beta' undetermined"):
        bootstrap(model=regression(X[:, [0, 1, 1]], y))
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
