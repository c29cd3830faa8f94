"""Models whose pilot has several minima: mixtures, and a frequency."""

import numpy as np
import pymc as pm
import pytest

import pymc_postbayes as pb
from tests.helpers import assert_recovers, draws, sample


@pytest.mark.parametrize("outliers", ["tied", "scattered"])
def test_outliers_do_not_capture_a_component_of_a_mixture(outliers):
    rng = np.random.default_rng(0)
    y = rng.normal(rng.choice([-5.0, 0, 4], 400), 0.8)
    y[:12] = 30 if outliers == "tied" else rng.uniform(20, 35, 12)
    with pm.Model() as model:
        means = pm.Normal("means", [-3, 0, 3], 5)
        sds = pm.HalfNormal("sds", 2, shape=3)
        pm.NormalMixture("y", np.full(3, 1 / 3), means, sds, observed=y)
    fit = sample(model=model, loss=pb.DensityPower())
    np.testing.assert_allclose(np.sort(draws(fit, "means").mean(axis=0)), [-5, 0, 4], atol=0.3)
    assert (fit.robust_weight["y"][:12] < 0.01).all()


def two_components(y):
    with pm.Model() as model:
        means, sds = pm.Normal("means", [10, 60], 20), pm.HalfNormal("sds", 20, shape=2)
        pm.NormalMixture("y", pm.Dirichlet("shares", np.ones(2)), means, sds, observed=y)
    return model


def test_a_narrow_component_cannot_hide_between_the_nodes_of_the_integral():
    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(10, 0.2, 60), rng.normal(60, 15, 140)]
    fit = sample(model=two_components(y), loss=pb.DensityPower())
    assert_recovers(fit, 3, shares=[0.3, 0.7], sds=[0.2, 15])


def test_a_component_that_collapses_onto_one_value_is_refused():
    y = np.r_[np.full(60, 10.0), np.random.default_rng(0).normal(60, 15, 140)]
    with pytest.raises(ValueError, match="'y' collapses onto the repeated value 10"):
        sample(model=two_components(y), loss=pb.DensityPower())


@pytest.mark.parametrize("code", [-99, 40])
def test_a_code_for_missing_values_does_not_erase_a_remote_component(code):
    rng = np.random.default_rng(0)
    y = np.r_[np.full(8, code), rng.normal(12, 1, 30), rng.normal(size=270)]
    with pm.Model() as model:
        means, sds = pm.Normal("means", [0, 5], 10), pm.HalfNormal("sds", 5, shape=2)
        pm.NormalMixture("y", pm.Dirichlet("shares", np.ones(2)), means, sds, observed=y)
    fit = sample(model=model, loss=pb.DensityPower())
    np.testing.assert_allclose(np.sort(draws(fit, "means").mean(axis=0)), [0, 12], atol=0.6)


@pytest.mark.parametrize("frequency", [0.35, 0.8, 1.3, 2.1, 2.7])
def test_the_frequency_of_a_wave_is_found_across_its_prior(frequency):
    rng, t = np.random.default_rng(0), np.linspace(0, 30, 100)
    y = 2 * np.sin(frequency * t + 1) + rng.normal(0, 0.5, 100) + 20 * (np.arange(100) % 25 == 3)
    with pm.Model() as model:
        angle, sizes = pm.Uniform("frequency", 0.1, 3) * t, pm.Normal("sizes", 0, 5, shape=2)
        wave = sizes[0] * pm.math.sin(angle) + sizes[1] * pm.math.cos(angle)
        pm.Normal("y", wave, pm.HalfNormal("sigma", 2), observed=y)
    assert_recovers(sample(model=model, loss=pb.WSM()), 0.08, frequency=frequency, sigma=0.5)
