import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pymc_postbayes as pb
from benchmarks.simulators import sigmoid_regression
from pymc_postbayes.core.monomials import Monomials
from pymc_postbayes.inference.bootstrap import prepare
from tests.helpers import bootstrap, draws, regression, regression_data


@given(st.integers(1, 4), st.integers(1, 5))
def test_monomials_have_their_derivatives(size, degree):
    monomials, point = Monomials(size, degree), np.linspace(0.5, 1.3, size)
    products, powers = monomials.derivatives
    for k, step in enumerate(1e-6 * np.eye(size)):
        ahead, behind, centre = monomials(np.array([point + step, point - step, point]))
        slopes = np.zeros(len(centre))
        slopes[products[k]] = powers[k] * centre[: powers.shape[1]]
        np.testing.assert_allclose((ahead - behind) / 2e-6, slopes, atol=1e-7)


def rare_events(rng):
    x = rng.normal(size=60)
    with pm.Model() as model:
        odds = pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * x
        pm.Bernoulli("y", logit_p=odds, observed=rng.logistic(size=60) < 2 * x - 2)
    return {"model": model}


def robust(rng):
    model = regression(*regression_data(rng, n=400))
    return {"model": model, "loss": pb.WSM(), "groups": np.arange(400) // 2}


def counted(rng):
    with pm.Model() as model:
        pm.Gamma("y", pm.HalfNormal("a", 9), pm.HalfNormal("b", 9), observed=rng.gamma(3, size=90))
    return {"model": model, "frequency_weights": np.arange(90) % 4}


def measured(rng):
    error = {"x": pb.Classical(pm.Normal.dist(0, 1))}
    return {"model": sigmoid_regression(rng, pb.Classical, 400), "measurement_error": error}


@pytest.mark.parametrize("build", [rare_events, robust, counted, measured])
def test_draws_are_those_of_the_loss_itself_for_less_work(rng, build, monkeypatch):
    options = build(rng)
    monkeypatch.setattr(prepare, "_CLOSE", 0)  # so that both have the same chunks, and weights
    quick = bootstrap(250, **options)
    monkeypatch.setattr(prepare, "worthwhile_degree", lambda *_: None)
    plain = bootstrap(250, tolerance=1e-4, **options)
    for name in plain.posterior.data_vars:
        errors = np.abs(draws(quick, name) - draws(plain, name)) / draws(plain, name).std(axis=0)
        assert np.quantile(errors, 0.95) < 0.005
        assert errors.max() < 0.05
    assert quick.sample_stats["converged"].all()
    assert (
        quick.sample_stats["n_evaluations"].mean() < plain.sample_stats["n_evaluations"].mean() / 2
    )
