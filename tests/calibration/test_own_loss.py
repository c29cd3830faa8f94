import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm

import pymc_postbayes as pb
from tests.helpers import assert_recovers, bootstrap, draws, regression_data, sample


def own(X, y, loss):
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 1000, shape=X.shape[1])
        pb.Potential("y", observed=y, loss=lambda y: loss(y - X @ beta))
    return model


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_squared_loss_in_any_units_has_the_sandwich_spread(rng, unit):
    X, y = regression_data(rng, n=1000, p=3)
    y += 2 * X[:, 1] * rng.normal(size=1000)
    fit = sample(model=own(X, y, lambda r: unit * r**2), method="analytic")
    expected = sm.OLS(y, X).fit(cov_type="HC0")
    np.testing.assert_allclose(draws(fit, "beta").mean(0), expected.params, atol=0.01)
    np.testing.assert_allclose(draws(fit, "beta").std(0), expected.bse, rtol=0.05)


@pytest.mark.parametrize("sampler", [sample, bootstrap], ids=["sample", "bootstrap"])
def test_quantile_regression_matches_statsmodels(rng, sampler):
    X, y = regression_data(rng, n=800, p=2)
    fit = sampler(150, model=own(X, y, lambda r: r * (0.7 - (r < 0))))
    expected = sm.QuantReg(y, X).fit(0.7)
    np.testing.assert_allclose(draws(fit, "beta").mean(0), expected.params, atol=0.025)
    np.testing.assert_allclose(draws(fit, "beta").std(0), expected.bse, rtol=0.3)


@pytest.mark.parametrize("sampler", [sample, bootstrap], ids=["sample", "bootstrap"])
def test_a_bounded_loss_is_started_at_the_data_and_kept_there(rng, sampler):
    X, y = regression_data(rng, p=2, shift=50)
    fit = sampler(250, model=own(X, y + 300, lambda r: 1 - pt.exp(-(r**2) / 8)))
    assert_recovers(fit, 0.12, beta=[301, 1])
