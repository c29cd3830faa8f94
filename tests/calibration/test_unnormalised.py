"""Densities with no normalising constant, all drawn exactly."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special

import pymc_postbayes as pb
from tests.helpers import assert_recovers, draws, regression, regression_data, sample


def test_an_unnormalised_normal_gives_the_normal_fit(rng):
    X, y = regression_data(rng, shift=1e6)
    with pm.Model():
        mean, sigma = X @ pm.Normal("beta", 0, 100, shape=4), pm.HalfNormal("sigma", 50)
        pm.CustomDist("y", mean, sigma, logp=lambda y, m, s: -(((y - m) / s) ** 2) / 2, observed=y)
        fit = sample(loss=pb.WSM(), method="analytic")
    expected = sample(model=regression(X, y), loss=pb.WSM())
    np.testing.assert_allclose(draws(fit, "beta"), draws(expected, "beta"), atol=0.01)
    np.testing.assert_allclose(draws(fit, "sigma"), draws(expected, "sigma"), atol=0.01)


@pytest.mark.parametrize("loss", [pb.WSM(), pb.KSD()], ids=["WSM", "KSD"])
def test_a_quartic_with_two_modes(rng, loss):
    y = rng.uniform(-3, 3, 3000)
    y = y[rng.random(3000) < np.exp(-((y**2 - 1) ** 2) / 2)][:500]
    y[:50] = 15
    with pm.Model():
        a, b = pm.HalfNormal("a", 5), pm.Normal("b", 0, 5)
        pm.CustomDist("y", a, b, logp=lambda y, a, b: -a * y**4 - b * y**2, observed=y)
        assert_recovers(sample(loss=loss, method="analytic"), 0.3, a=0.5, b=-1)


def test_a_kernel_exponential_family_keeps_a_minor_mode_and_drops_outliers(rng):
    y = np.r_[rng.normal(-1.5, 0.5, 100), rng.normal(1, 0.5, 300), np.full(20, 40.0)]
    centres, grid = np.linspace(-3, 3, 10), np.linspace(-2.5, 2, 91)

    def logp(y, w):
        return (np.exp(-((y[:, None] - centres) ** 2)) * w).sum(axis=-1) - y**2 / 2

    with pm.Model():
        pm.CustomDist(
            "y", pm.Normal("w", 0, 5, shape=10), logp=logp, signature="(k)->()", observed=y
        )
        fit = sample(loss=pb.WSM(), method="analytic")
    turns = np.diff(np.sign(np.diff(logp(grid, draws(fit, "w").mean(axis=0)))))
    np.testing.assert_allclose(grid[1:-1][turns < 0], [-1.5, 1], atol=0.25)
    assert np.flatnonzero(fit.robust_weight["y"] < 0.1).tolist() == list(range(400, 420))


def test_a_graphical_model_in_ten_dimensions(rng):
    precision = 2 * np.eye(10) + 0.8 * (np.eye(10, k=1) + np.eye(10, k=-1))
    y = rng.multivariate_normal(np.zeros(10), np.linalg.inv(precision), 500)
    y[:50] += 10
    i, j = np.triu_indices(10, 1)

    def logp(y, own, pair):
        return -(y**2 * own).sum(axis=-1) / 2 - (y[:, i] * y[:, j] * pair).sum(axis=-1)

    with pm.Model():
        own, pair = pm.HalfNormal("own", 5, shape=10), pm.Normal("pair", 0, 2, shape=45)
        pm.CustomDist("y", own, pair, logp=logp, signature="(a),(b)->(a)", observed=y)
        fit = sample(loss=pb.WSM(), method="analytic")
    assert_recovers(fit, 0.25, own=2, pair=precision[i, j])


def test_conway_maxwell_poisson(rng):
    counts = np.arange(60)
    y = rng.choice(counts, 400, p=special.softmax(1.4 * counts - 0.7 * special.gammaln(counts + 1)))
    y[:40] += 60
    with pm.Model():
        rate, nu = pm.Normal("rate", 0, 3), pm.HalfNormal("nu", 3)
        pm.CustomDist(
            "y",
            rate,
            nu,
            logp=lambda y, r, nu: y * r - nu * pt.gammaln(y + 1),
            dtype="int64",
            observed=y,
        )
        assert_recovers(sample(loss=pb.WSM(), method="analytic"), 0.2, rate=1.4, nu=0.7)


def test_a_formula_that_hides_its_support_is_refused_until_given_one(rng):
    with pm.Model():
        y = rng.exponential(0.5, 400)
        pm.CustomDist("y", pm.HalfNormal("rate", 5), logp=lambda y, rate: -rate * y, observed=y)
        with pytest.raises(ValueError, match=r"'y' are never negative.*support=\(0, None\)"):
            sample(loss=pb.WSM())
        assert_recovers(sample(loss=pb.WSM(support=(0, None))), 0.2, rate=2)
