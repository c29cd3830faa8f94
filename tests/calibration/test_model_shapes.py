"""The defaults on the models that people write, each with 10% of far outliers."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from scipy import special
from scipy.interpolate import BSpline

import pymc_postbayes as pb
from tests.helpers import assert_recovers, draws, laplace, method, sample

N = 300
BAD = np.arange(N) < 30
GROUP = np.arange(N) % 25


@pytest.fixture
def x(rng):
    return rng.normal(size=N)


@pytest.fixture
def noise(rng):
    return rng.normal(size=N) + 15 * BAD


def line(x):
    beta = pm.Normal("beta", 0, 10, shape=2)
    return beta[0] + beta[1] * x


@pytest.mark.parametrize("loss", [pb.WSM(), pb.DensityPower()], ids=repr)
def test_gamma_regression(rng, x, loss):
    with pm.Model() as model:
        shape, y = pm.HalfNormal("shape", 10), rng.gamma(3, np.exp(1 + x / 2) / 3) * 1000.0**BAD
        pm.Gamma("y", shape, shape / pt.exp(line(x)), observed=y)
    assert_recovers(laplace(model, loss), 0.13, beta=[1, 0.5], shape=np.log(3))


@pytest.mark.parametrize("loss", [pb.WSM(), pb.DensityPower()], ids=repr)
def test_poisson_regression_with_exposure(rng, x, loss):
    exposure = rng.uniform(1, 5, N)
    with pm.Model() as model:
        y = rng.poisson(exposure * np.exp(1 + x / 2)) + 200 * BAD
        pm.Poisson("y", exposure * pt.exp(line(x)), observed=y)
    assert_recovers(laplace(model, loss), 0.03, beta=[1, 0.5])


def test_negative_binomial_regression(rng, x):
    with pm.Model() as model:
        y = rng.poisson(rng.gamma(3, np.exp(2 + x / 2) / 3)) + 500 * BAD
        pm.NegativeBinomial("y", mu=pt.exp(line(x)), alpha=pm.HalfNormal("alpha", 10), observed=y)
    assert_recovers(laplace(model, pb.WSM()), 0.2, beta=[2, 0.5], alpha=np.log(3))


@pytest.mark.parametrize("loss", [pb.WSM(), pb.DensityPower()], ids=repr)
def test_logistic_regression_with_wrong_labels_at_remote_covariates(rng, x, loss):
    x[BAD] = -8
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=line(x), observed=(rng.random(N) < special.expit(2 * x)) | BAD)
    assert_recovers(laplace(model, loss), 0.4, beta=[0, 2])


def test_beta_regression(rng, x):
    mean = special.expit(x / 2)
    with pm.Model() as model:
        y = np.where(BAD, 1e-9, rng.beta(20 * mean, 20 * (1 - mean)))
        pm.Beta("y", mu=pt.sigmoid(line(x)), nu=pm.HalfNormal("nu", 50), observed=y)
    assert_recovers(laplace(model, pb.WSM()), 0.13, beta=[0, 0.5], nu=np.log(20))


def test_nonlinear_regression(x, noise):
    with pm.Model() as model:
        top, rate, middle = (
            pm.Normal("top", 0, 100),
            pm.HalfNormal("rate", 10),
            pm.Normal("middle", 0, 10),
        )
        y = 20 * special.expit(3 * (x - 0.5)) + noise
        pm.Normal(
            "y", top * pt.sigmoid(rate * (x - middle)), pm.HalfNormal("sigma", 50), observed=y
        )
    assert_recovers(laplace(model, pb.WSM()), 0.4, top=20, rate=np.log(3), middle=0.5, sigma=0)


def test_regression_on_the_noise_scale(x, noise):
    with pm.Model():
        gamma = pm.Normal("gamma", 0, 2, shape=2)
        pm.Normal(
            "y",
            line(x),
            pt.exp(gamma[0] + gamma[1] * x),
            observed=1 + 2 * x + np.exp(x / 2) * noise,
        )
        assert_recovers(sample(loss=pb.WSM()), 0.1, beta=[1, 2], gamma=[0, 0.5])


def test_known_noise_for_each_row(rng, x, noise):
    sd = 10 ** rng.random(N)
    with pm.Model():
        pm.Normal("y", line(x), sd, observed=1 + 2 * x + sd * noise)
        fit = sample(loss=pb.WSM())
    assert_recovers(fit, 1.25 * np.sum(sd[~BAD] ** -2) ** -0.5, beta=[1, 2])


def test_centred_and_non_centred_random_intercepts_agree(rng, noise):
    effects, fits = rng.normal(size=25), []
    for centred in (True, False):
        with pm.Model():
            mu, tau = pm.Normal("mu", 0, 10), pm.HalfNormal("tau", 5)
            a = (
                pm.Normal("a", mu, tau, shape=25)
                if centred
                else pm.Deterministic("a", mu + tau * pm.Normal("z", shape=25))
            )
            pm.Normal("y", a[GROUP], pm.HalfNormal("sigma", 5), observed=effects[GROUP] + noise)
            fits.append(sample(loss=pb.WSM()))
        assert method(fits[-1]) == "analytic"
        assert_recovers(fits[-1], 0.4, mu=0, tau=1, sigma=1, a=effects)
    np.testing.assert_allclose(*(draws(fit, "tau") for fit in fits), rtol=0.01)


def test_groups_of_two_rows_keep_both_scales(rng, noise):
    group = rng.permutation(N) % 150
    with pm.Model():
        a = pm.Normal("a", 0, pm.HalfNormal("tau", 10), shape=150)
        pm.Normal(
            "y", a[group], pm.HalfNormal("sigma", 10), observed=rng.normal(size=150)[group] + noise
        )
        assert_recovers(sample(loss=pb.WSM()), 0.14, tau=1, sigma=1)


def test_crossed_effects(rng, noise):
    other, first, second = np.arange(N) % 12, rng.normal(size=25), rng.normal(0, 2, 12)
    with pm.Model():
        a = pm.Normal("a", pm.Normal("mu", 0, 10), pm.HalfNormal("tau_a", 5), shape=25)
        b = pm.ZeroSumNormal("b", pm.HalfNormal("tau_b", 5), shape=12)
        pm.Normal(
            "y",
            a[GROUP] + b[other],
            pm.HalfNormal("sigma", 5),
            observed=first[GROUP] + second[other] + noise,
        )
        fit = sample(loss=pb.WSM(), method="analytic")
    assert_recovers(fit, 0.7, tau_a=1, tau_b=2, sigma=1, b=second - second.mean())


def test_random_slopes(rng, x, noise):
    effects = np.array([1, 2]) + rng.normal(size=(25, 2))
    with pm.Model() as model:
        chol, *_ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist(3))
        own = (pm.Normal("mu", 0, 10, shape=2) + (chol @ pm.Normal("z", shape=(2, 25))).T)[GROUP]
        y = effects[GROUP, 0] + effects[GROUP, 1] * x + noise
        pm.Normal("y", own[:, 0] + own[:, 1] * x, pm.HalfNormal("sigma", 5), observed=y)
    assert_recovers(laplace(model, pb.WSM()), 0.3, mu=[1, 2], sigma=0)


def test_penalised_spline(rng, noise):
    t = rng.random(N)
    basis = BSpline.design_matrix(t, np.r_[0, 0, 0, np.linspace(0, 1, 13), 1, 1, 1], 3).toarray()
    with pm.Model():
        curve = pm.Deterministic(
            "curve", basis @ pm.Normal("w", 0, pm.HalfNormal("tau", 20), shape=15)
        )
        pm.Normal("y", curve, pm.HalfNormal("sigma", 5), observed=20 * np.sin(9 * t) + noise)
        assert_recovers(sample(loss=pb.WSM()), 1, curve=20 * np.sin(9 * t), sigma=1)


def test_a_loss_for_each_of_two_variables_in_a_nested_model(rng, noise):
    with pm.Model():
        mu = pm.Flat("mu", initval=3.0)
        with pm.Model("sub"):
            pm.Normal("y", mu, pm.HalfNormal("sigma", 5), observed=1 + noise)
        pm.Poisson("k", pt.exp(mu), observed=rng.poisson(np.e, N) + 40 * BAD)
        fit = sample(loss={"sub::y": pb.MMD(), "k": pb.WSM()})
        only_counts = sample(loss={"k": pb.WSM()})
    assert_recovers(fit, 0.06, **{"mu": 1, "sub::sigma": 1})
    assert set(fit.robust_weight) == {"sub::y", "k"}
    assert set(only_counts.robust_weight) == {"k"}
    assert draws(only_counts, "sub::sigma").mean() > 4


def test_a_model_with_named_axes_equals_the_plain_one(x, noise):
    X, y = np.column_stack([np.ones(N), x]), 1 + 2 * x + noise
    coords = {"row": range(N), "term": ["intercept", "slope"]}
    with pm.Model(coords=coords):
        beta = pmd.Normal("beta", 0, 10, dims="term")
        mean = pmd.Deterministic("mean", pmd.Data("X", X, dims=("row", "term")).dot(beta))
        pmd.Normal("y", mean, pmd.HalfNormal("sigma", 5), observed=pmd.as_xtensor(y, dims=("row",)))
        named = sample(50, loss=pb.WSM())
    with pm.Model():
        pm.Normal("y", line(x), pm.HalfNormal("sigma", 5), observed=y)
        plain = sample(50, loss=pb.WSM())
    np.testing.assert_allclose(draws(named, "beta"), draws(plain, "beta"), atol=1e-4)
    assert named.posterior["beta"].dims[-1] == "term"


def test_multivariate_regression(rng, x, noise):
    with pm.Model():
        mean = np.column_stack([np.ones(N), x]) @ pm.Normal("W", 0, 10, shape=(2, 2))
        y = np.column_stack([1 + 2 * x + noise, 3 - x + rng.normal(size=N)])
        pm.MvNormal("y", mean, np.eye(2) * pm.HalfNormal("variance", 5), observed=y)
        fit = sample(loss=pb.WSM(), method="analytic")
    assert_recovers(fit, 0.1, W=[[1, 3], [2, -1]], variance=1)
    assert fit.robust_weight["y"][BAD].max() < 0.1


def test_mixture(rng):
    y = rng.normal(size=N) + 6 * (rng.random(N) < 0.3) + 50 * BAD
    with pm.Model() as model:
        share, gap = pm.Uniform("share"), pm.HalfNormal("gap", 10)
        means = pm.Normal("low", 0, 10) + gap * np.arange(2)
        pm.NormalMixture(
            "y", pt.stack([1 - share, share]), means, pm.HalfNormal("sigma", 3), observed=y
        )
    fit = laplace(model, pb.DensityPower())
    assert_recovers(fit, 0.2, share=special.logit(0.3), low=0, gap=np.log(6), sigma=0)


@pytest.mark.parametrize("seed", range(4))
def test_a_small_group_with_far_more_noise_keeps_its_rows(seed):
    group = (np.arange(100) >= 80).astype(int)
    y = np.random.default_rng(seed).normal(0, np.array([1, 30])[group]) + 15 * (np.arange(100) < 8)
    with pm.Model():
        mu, sigma = pm.Normal("mu", 0, 100, shape=2), pm.HalfNormal("sigma", 100, shape=2)
        pm.Normal("y", mu[group], sigma[group], observed=y)
        fit = sample(loss=pb.WSM())
    assert_recovers(fit, 10, mu=0, sigma=[1, 30])
    assert fit.robust_weight["y"][:8].max() < 0.1
    assert (fit.robust_weight["y"][80:] < 0.1).sum() <= 1


def test_a_remote_minor_component_of_a_mixture_is_no_outlier(rng):
    y = rng.normal(size=N) + 20 * (np.arange(N) < 60)
    with pm.Model() as model:
        share, means = pm.Uniform("share"), pm.HalfNormal("gap", 10) * np.arange(2)
        weights = pt.stack([1 - share, share])
        pm.NormalMixture("y", weights, pm.Normal("low", 0, 10) + means, 1, observed=y)
    fit = laplace(model, pb.DensityPower())
    assert_recovers(fit, 0.2, share=special.logit(0.2), low=0, gap=np.log(20))


def test_a_glm_with_a_covariate_in_raw_units(rng):
    income = rng.uniform(2e4, 8e4, N)
    with pm.Model() as model:
        pm.Poisson(
            "y", pt.exp(line(income)), observed=rng.poisson(np.exp(4e-5 * income)) + 90 * BAD
        )
    assert_recovers(laplace(model, pb.WSM()), 0.1, beta=[0, 4e-5])


def test_a_normal_truncated_on_one_side(rng):
    y = rng.normal(1, 2, 2000)
    with pm.Model():
        mu, sigma = pm.Normal("mu", 0, 10), pm.HalfNormal("sigma", 10)
        pm.TruncatedNormal("y", mu, sigma, lower=0, observed=np.r_[y[y > 0], np.full(100, 50)])
        assert_recovers(sample(loss=pb.WSM()), 0.4, mu=1, sigma=2)


def test_a_changepoint_that_has_no_gradient_is_refused(noise):
    with pm.Model(), pytest.raises(ValueError, match="depends on 't' only through jumps"):
        pm.Normal("y", pt.switch(np.arange(N) < pm.Uniform("t", 0, N), 0, 5), 1, observed=noise)
        sample(loss=pb.WSM())


def test_a_hilbert_space_gp_under_counts():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 300)
    y = rng.poisson(np.exp(2 + np.sin(x))) + 100 * (np.arange(300) < 10)
    with pm.Model() as model:
        kernel = pm.gp.cov.Matern52(1, pm.InverseGamma("length", 5, 8))
        gp = pm.gp.HSGP(m=[20], c=1.5, cov_func=pm.HalfNormal("height", 1) ** 2 * kernel)
        pm.Poisson("y", pm.math.exp(2 + gp.prior("f", X=x[:, None])), observed=y)
    f = draws(sample(model=model, loss=pb.WSM()), "f")
    assert np.mean(np.abs(f.mean(axis=0) - np.sin(x)) < 3 * f.std(axis=0)) > 0.95
    assert f.std(axis=0).mean() < 0.15


@pytest.mark.parametrize("seed", range(3))
def test_a_negative_binomials_dispersion_agrees_with_maximum_likelihood(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=500)
    y = rng.poisson(np.exp(1 + 0.4 * x) * rng.gamma(10, 0.1, 500))
    with pm.Model() as model:
        mean = pm.math.exp(pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * x)
        pm.NegativeBinomial("y", mean, pm.HalfCauchy("alpha", 10), observed=y)
    fit = sample(model=model, loss=pb.WSM())
    _, slope, dispersion = sm.NegativeBinomial(y, sm.add_constant(x)).fit(disp=False).params
    log_alpha = np.log(draws(fit, "alpha"))
    assert abs(log_alpha.mean() + np.log(dispersion)) < log_alpha.std()
    assert abs(draws(fit, "b").mean() - slope) < draws(fit, "b").std()
