import numpy as np
import pymc as pm
import pytest
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pymc_postbayes as pb
from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.inference.metropolis.chains import run_chains
from pymc_postbayes.inference.metropolis.mixture import Mixture
from pymc_postbayes.inference.metropolis.scout import unreached_mass
from pymc_postbayes.inference.metropolis.surface import emulated
from pymc_postbayes.inference.sweep import gradients_at, quickened, values_at
from tests.helpers import assert_same_law, draws, method, posterior_of, sample


def glm(family, n=300):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 2))])
    mean = np.exp(X @ [1.5, 0.4, -0.3])
    with pm.Model() as model:
        fitted = pm.math.exp(X @ pm.Normal("beta", 0, 3, shape=3))
        if family == "Poisson":
            pm.Poisson("y", fitted, observed=rng.poisson(mean) + 80 * (np.arange(n) < 15))
        else:
            shape = pm.HalfNormal("shape", 10)
            pm.Gamma("y", shape, shape / fitted, observed=rng.gamma(4, mean / 4))
    return model


def grouped_counts(is_centred, spread):
    rng, group = np.random.default_rng(1), np.arange(80) % 8
    y = rng.poisson(np.exp(1 + spread * rng.normal(size=8)[group]))
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", 1)
        effect = pm.Normal("a", 0, sd, shape=8) if is_centred else sd * pm.Normal("a", shape=8)
        pm.Poisson("y", pm.math.exp(1 + effect[group]), observed=y)
    return model, group, y


@pytest.mark.parametrize("is_centred", [True, False])
@pytest.mark.parametrize("spread", [0.0, 0.8])
def test_a_scale_follows_its_marginal_by_quadrature_into_the_funnel(is_centred, spread):
    model, group, y = grouped_counts(is_centred, spread)
    found = run_chains(posterior_of(model, pb.LogLoss()), 4, 2000, np.random.default_rng(0))

    log_sd, z = np.linspace(-14, 2, 800), np.linspace(-7, 7, 1401)
    log_rate = 1 + np.exp(log_sd)[:, None] * z
    log_mass = log_sd - np.exp(2 * log_sd) / 2
    for total in np.bincount(group, y):
        log_mass += special.logsumexp(total * log_rate - 10 * np.exp(log_rate) - z**2 / 2, axis=1)
    mass = special.softmax(log_mass)
    levels = np.array([0.01, 0.1, 0.5, 0.9, 0.99])
    below = (found.theta[:, :1] < np.interp(levels, mass.cumsum() - mass / 2, log_sd)).mean(axis=0)
    np.testing.assert_array_less(np.abs(below - levels), 4 * np.sqrt(levels * (1 - levels) / 2000))


def test_chains_agree_with_nuts_and_mix_as_well():
    model = glm("Poisson")
    fit, nuts = (sample(model=model, loss=pb.WSM(), method=name) for name in ("auto", "mcmc"))
    assert method(fit) == "mcmc"
    assert "thinning" in fit.posterior.attrs
    assert "energy" in nuts.sample_stats
    assert_same_law(draws(nuts, "beta"), draws(fit, "beta"))
    assert array_stats.ess(fit.posterior["beta"].values, 0, 1).min() > 2000
    assert fit.posterior.equals(sample(model=model, loss=pb.WSM()).posterior)


def test_a_curved_skewed_posterior_is_drawn_exactly():
    with pm.Model() as model:
        a = pm.Gamma("a", 2, 1)
        pm.Normal("b", a, 3)
        pm.Normal("y", pm.Normal("c"), 1, observed=[0.0])
    found = run_chains(posterior_of(model, pb.LogLoss()), 4, 2000, np.random.default_rng(0))
    a, b, _ = found.theta[::4].T
    assert stats.kstest(np.exp(a), stats.gamma(2).cdf).pvalue > 0.001
    assert stats.kstest(b - np.exp(a), stats.norm(0, 3).cdf).pvalue > 0.001


def test_a_posterior_that_no_proposal_fits_is_left_to_nuts():
    with pm.Model() as model:
        pm.Normal("y", pm.Cauchy("free", 0, 1, shape=40).sum() * 1e-9, 1, observed=[0.0])
    assert run_chains(posterior_of(model, pb.LogLoss()), 4, 1000, np.random.default_rng(0)) is None


@pytest.mark.parametrize("family", ["Poisson", "Gamma"])
@pytest.mark.parametrize("loss", [pb.WSM(), pb.DensityPower(), pb.MMD()], ids=repr)
def test_quick_forms_equal_the_loss_near_the_mode_and_far_from_it(family, loss):
    posterior = posterior_of(glm(family), loss)
    objective = posterior.objective()
    mode = objective.descend(posterior.start).theta[0]
    factor = inverse_root(objective.hessian(mode))
    quick = quickened(objective, mode, factor)
    assert [rows.columns for _, rows in quick.losses] == [{}]

    z = np.random.default_rng(0).normal(size=(40, len(mode))) * np.linspace(0, 8, 40)[:, None]
    theta = mode + z @ factor.T
    value, gradient = objective.value_and_gradient(theta)
    assert np.ptp(values_at(quick, theta) - value) < 0.02
    np.testing.assert_allclose(gradients_at(quick, theta) @ factor, gradient @ factor, atol=0.05)


@settings(max_examples=5)
@given(st.integers(0, 2**32 - 1), st.integers(1, 3))
def test_a_fitted_mixture_reports_the_density_of_its_draws(seed, size):
    rng = np.random.default_rng(seed)
    skewed = rng.gamma(6, size=(1000, size))
    mixture = Mixture.gaussian(np.full(size, 6.0), 2 * np.eye(size))
    x, log_density = mixture.refitted(skewed, np.ones(1000), rng).draw(20_000, rng)
    ratios = np.exp(stats.gamma(6).logpdf(x).sum(axis=1) - log_density)
    assert abs(ratios.mean() - 1) < 5 * ratios.std() / np.sqrt(len(x))
    assert ratios.std() < 0.6


def test_a_polynomial_surface_equals_a_costly_loss():
    rng = np.random.default_rng(0)
    y = rng.poisson(6, 600) * (rng.random(600) < 0.7)
    with pm.Model() as model:
        pm.ZeroInflatedPoisson("y", pm.Beta("psi", 2, 2), pm.Gamma("mu", 2, 0.2), observed=y)
    posterior = posterior_of(model, pb.DensityPower())
    objective = posterior.objective()
    mode = objective.descend(posterior.start).theta[0]
    factor = inverse_root(objective.hessian(mode))
    theta = mode + 2 * rng.normal(size=(100, 2)) @ factor.T
    errors = emulated(objective, mode, factor)(theta) - objective.value(theta)
    assert 1e-9 < np.abs(errors).max() < 0.02


def test_kinked_priors_that_outweigh_the_data_are_drawn_by_the_chains():
    with pm.Model() as model:
        b = pm.Laplace("b", 0, 1, shape=6)
        pm.Normal("y", 1e-3 * b, 1, observed=np.zeros(6))
    found = run_chains(posterior_of(model, pb.LogLoss()), 4, 1000, np.random.default_rng(0))
    assert stats.kstest(found.theta[::4].ravel(), stats.laplace.cdf).pvalue > 0.001


@pytest.mark.parametrize(("bend", "is_missed"), [(0.0, False), (0.5, True)])
def test_scouts_find_the_ends_of_a_curved_ridge_and_nothing_on_a_straight_one(bend, is_missed):
    with pm.Model() as model:
        pm.Normal("b", bend * pm.Normal("a") ** 2, 0.2)
        pm.Normal("y", pm.Normal("c"), 1, observed=[0.0])
    objective, rng = posterior_of(model, pb.LogLoss()).objective(), np.random.default_rng(0)
    narrow = Mixture.gaussian(np.zeros(3), np.diag([0.9, 0.25, 0.65]))
    theta, log_proposal = narrow.draw(2000, rng)
    log_weight = -objective.value(theta) - log_proposal
    assert (unreached_mass(objective, narrow, theta, log_weight, rng) > 0.001) == is_missed


@pytest.mark.parametrize("family", ["Normal", "Poisson"])
def test_factored_predictors_leave_a_non_centred_posterior_as_it_is(family):
    rng, group = np.random.default_rng(0), np.arange(600) % 12
    x = rng.normal(size=600)
    mean = np.exp(2 + rng.normal(0, 0.3, 12)[group] + 0.2 * x)
    with pm.Model() as model:
        level = pm.HalfNormal("sd", 1) * pm.Normal("z", shape=12)
        fitted = pm.Normal("a", 0, 5) + level[group] + pm.Normal("b") * x
        if family == "Normal":
            y = rng.normal(np.log(mean), 0.5) + 20 * (np.arange(600) < 20)
            pm.Normal("y", fitted, pm.HalfNormal("sigma", 1), observed=y)
        else:
            pm.Poisson("y", pm.math.exp(fitted), observed=rng.poisson(mean))
    posterior = posterior_of(model, pb.WSM())
    objective, mode = posterior.objective(), posterior.start
    quick = quickened(objective, mode, 0.02 * np.eye(len(mode)))
    [(_, rows)] = quick.losses
    assert rows.predictors[0].matrix.shape == (15 if family == "Normal" else 600, 14)

    theta = mode + 0.02 * rng.normal(size=(20, len(mode)))
    value, gradient = objective.value_and_gradient(theta)
    assert np.ptp(values_at(quick, theta) - value) < 0.01
    np.testing.assert_allclose(0.02 * gradients_at(quick, theta), 0.02 * gradient, atol=0.01)
    np.testing.assert_allclose(
        0.02**2 * (quick.hessian(mode) - objective.hessian(mode)), 0, atol=0.01
    )
