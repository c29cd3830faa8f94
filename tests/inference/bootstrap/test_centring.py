import numpy as np
import pymc as pm
import pytest

import pymc_postbayes as pb
from tests.helpers import bootstrap, draws, mean_model, regression, regression_data, sample

X = np.array([0.3, 1.9, -0.7, 4.0, 2.2, 1.1])


@pytest.mark.parametrize("alpha", [0.01, 2, 50])
@pytest.mark.parametrize(
    "base", [pm.Normal.dist(5, 2), lambda rng, size: rng.normal(5, 2, size)], ids=["dist", "call"]
)
def test_moments_of_a_mean_under_the_dirichlet_process(alpha, base):
    mu = draws(bootstrap(2500, model=mean_model(X), alpha=alpha, base=base), "mu")
    total = alpha + len(X)
    mean = (5 * alpha + X.sum()) / total
    variance = ((29 * alpha + X @ X) / total - mean**2) / (total + 1)
    assert mu.mean() == pytest.approx(mean, abs=4 * np.sqrt(variance / len(mu)))
    assert mu.var() == pytest.approx(variance, rel=0.05)


@pytest.mark.parametrize("loss", [None, pb.WSM(), pb.MMD(), pb.DensityPower()], ids=repr)
def test_a_large_alpha_gives_the_minimiser_of_a_remote_base(rng, loss):
    X, y = regression_data(rng, n=40, p=2)
    base = pm.Normal.dist(X @ [30, -2], 0.5)
    fit = bootstrap(
        5, model=regression(X, y), loss=loss, alpha=2e4 if loss is None else 2e3, base=base
    )
    np.testing.assert_allclose(draws(fit, "beta").mean(0), [30, -2], atol=0.08)
    assert fit.sample_stats["converged"].all()


def test_a_large_alpha_returns_a_fitted_posterior(rng):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 1), 3, observed=rng.normal(size=10))
    bayes = sample(model=model, loss=pb.LogLoss())
    mu = draws(bootstrap(100, model=model, alpha=1000, base=bayes, prior_weight=0), "mu")
    assert mu.mean() == pytest.approx(draws(bayes, "mu").mean(), abs=0.12)
    assert mu.std() == pytest.approx(draws(bayes, "mu").std(), rel=0.12)


def test_multivariate_rows_and_groups(rng):
    y = rng.normal(size=(40, 2))
    with pm.Model():
        pm.MvNormal("y", pm.Flat("mu", shape=2), np.eye(2), observed=y)
        base = pm.MvNormal.dist([4, 6], np.eye(2))
        mu = draws(bootstrap(200, alpha=10, base=base, groups=np.arange(40) // 4), "mu")
    np.testing.assert_allclose(mu.mean(0), np.mean([y.mean(0), [4, 6]], axis=0), atol=0.08)


def test_pseudo_samples_keep_separated_data_finite(rng):
    x = rng.normal(size=50)
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Flat("slope") * x, observed=x > 0)
        fit = bootstrap(50, alpha=20, base=pm.Bernoulli.dist(0.5))
    assert 0 < np.median(draws(fit, "slope")) < 5


@pytest.mark.parametrize(
    ("base", "message"),
    [
        (None, "'y' needs a base"),
        (lambda rng, size: rng.normal(size=3), r"have shape \(3,\)"),
        (lambda rng, size: np.full(size, np.nan), "not all finite"),
        (pm.Normal.dist(0, 1), "values a Exponential can take"),
        (pm.Exponential.dist([1, 2]), "base of 'y'"),
    ],
)
def test_a_bad_base_is_named(base, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        pm.Exponential("y", pm.HalfNormal("rate"), observed=np.abs(X))
        bootstrap(alpha=1, base=base)
