"""The series GP against the authors' numbers and against dense algebra."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from pymc_postbayes import weights
from pymc_postbayes.gp import fit_series
from pymc_postbayes.gp.series import process
from pymc_postbayes.gp.series.search import Hyperparameters
from tests.gp.series_data import dense_posterior, kernel, matern_series

REFERENCE = json.loads(Path(__file__).with_name("series_reference.json").read_text())
GIVEN = {"ls": 1.3, "eta": 0.8, "sigma": 0.3, "mean_func": 0.0}


def check_against(fit, expected):
    mean, variance = fit.predict()
    assert_allclose(mean, expected["smooth_mean"], rtol=0, atol=1e-4)
    assert_allclose(np.sqrt(variance), expected["smooth_sd"], rtol=0, atol=1e-4)
    assert_allclose(np.sqrt(fit.weights), expected["relative_weight"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", REFERENCE["time"]["cases"], ids=lambda x: f"{x['nu']}-{x['mode']}")
def test_published_series(case):
    t, y = (np.array(REFERENCE["time"][key]) for key in "ty")
    weight = {"gaussian": None, "constant": weights.IMQ(y.mean(), 1.5), "adaptive": "imq"}
    given = {"ls": 1.1, "eta": 1.3**0.5, "sigma": 0.05**0.5}
    check_against(
        fit_series(t, y, nu=case["nu"], weight=weight[case["mode"]], mean_func=0, **given), case
    )
    if case["mode"] == "adaptive":
        prior = process.Process(int(case["nu"] + 0.5), 1.1, np.array([[1.3]]), 0.05)
        e, s = prior.predictions(process.gaps_of(t), y[:, None].copy(), process.PUBLISHED)[1]
        assert_allclose(y - e[:, 0], case["one_step_mean"], rtol=0, atol=1e-4)
        assert_allclose(np.sum(np.log(2 * np.pi * s) + e**2 / s) / 2, case["nll"], rtol=1e-4)


def test_published_space_time():
    case = REFERENCE["space_time"]
    given = {"ls": 1.1, "ls_sites": 0.9, "eta": (1.3 * 0.8) ** 0.5, "sigma": 0.05**0.5}
    fit = fit_series(case["t"], case["Y"], case["sites"], weight="imq", mean_func=0, **given)
    check_against(fit, case)


@given(st.integers(0, 2**31), st.sampled_from([0.5, 1.5, 2.5]), st.integers(1, 40))
def test_irregular_repeated_and_unsorted_times_match_the_dense_gp(seed, nu, n):
    rng = np.random.default_rng(seed)
    t, new = rng.uniform(0, 8, n).round(1), np.r_[rng.uniform(-2, 10, 6).round(1), 1e6]
    y = rng.standard_cauchy(n)
    y[1::7] = np.nan
    fit = fit_series(t, y, nu=nu, weight=weights.IMQ(0.2, 1.5), **GIVEN)
    r = y - 0.2
    z, noise = y + 0.18 * r / (2.25 + r**2), 0.09 * (1 + r**2 / 2.25)
    for where, given_as in ((new, new), (t, None)):
        blocks = (0.64 * kernel(a, b, nu, 1.3) for a, b in ((t, t), (t, where), (where, where)))
        mean, cov = dense_posterior(*blocks, z, noise)
        assert_allclose(fit.predict(given_as), [mean, np.diag(cov)], atol=1e-9)


def space_time_blocks(rows, new_rows, nu):
    return [
        0.64 * kernel(a[:, 0], b[:, 0], nu, 1.3) * kernel(a[:, 1:], b[:, 1:], 2.5, [0.5, 2])
        for a, b in ((rows, rows), (rows, new_rows), (new_rows, new_rows))
    ]


@pytest.mark.parametrize("nu, S", [(0.5, 3), (1.5, 5), (2.5, 7)])
def test_space_time_matches_the_dense_gp_at_new_times_and_sites(rng, nu, S):
    sites, new_sites, new_t = rng.random((S, 2)), rng.random((2, 2)), np.array([2.5, -1.0, 1.0])
    rows = np.c_[rng.integers(0, 6, 40), sites[rng.integers(0, S, 40)]]
    new_rows = np.c_[np.repeat(new_t, 2), np.tile(new_sites, (3, 1))]
    y = rng.normal(size=40)
    options = {"weight": None, "ls_sites": [0.5, 2], "nu_sites": 2.5}
    fit = fit_series(rows[:, 0], y, rows[:, 1:], nu, **options, **GIVEN)
    mean, cov = dense_posterior(*space_time_blocks(rows, rows, nu), y, 0.09)
    assert_allclose(fit.predict(), [mean, np.diag(cov)], atol=1e-9)
    mean, cov = dense_posterior(*space_time_blocks(rows, new_rows, nu), y, 0.09)
    found = fit.predict(new_t, sites=new_sites)
    assert_allclose(np.reshape(found, (2, 6)), [mean, np.diag(cov)], atol=1e-9)
    check_draws(fit.sample(new_t, 5000, sites=new_sites, random_seed=1), mean, cov)


def check_draws(tree, mean, cov):
    draws = tree.posterior["f"].values.reshape(-1, len(mean))
    white = np.linalg.solve(np.linalg.cholesky(cov), (draws - mean).T)
    assert_allclose(white.mean(axis=1), 0, atol=0.03)
    assert_allclose(np.cov(white), np.eye(len(mean)), atol=0.04)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_draws_between_the_data_have_the_joint_posterior(rng, nu):
    t, y, new = rng.uniform(0, 8, 30), rng.standard_cauchy(30), np.array([3.0, 3.6, -0.5, 9.0])
    fit = fit_series(t, y, nu=nu, weight=weights.IMQ(0, 1), **GIVEN)
    blocks = (0.64 * kernel(a, b, nu, 1.3) for a, b in ((t, t), (t, new), (new, new)))
    mean, cov = dense_posterior(*blocks, y + 0.18 * y / (1 + y**2), 0.09 * (1 + y**2))
    check_draws(fit.sample(new, 5000, random_seed=1), mean, cov)


@pytest.mark.parametrize("S", [1, 3])
def test_left_out_predictions_match_refitting(rng, S):
    gaps, y = rng.random(8), rng.normal(size=(8, S))
    y[3, 0] = 1e9
    sites = rng.random((S, 1))
    prior = Hyperparameters(1.3, 0.8, 0.3, 0.5 * (S > 1), np.ones(1)).process(sites, (2, 2))
    found = prior.smooth(gaps, y, process.DEFAULT)
    for t, j in np.ndindex(y.shape):
        judged = found.judged.copy()
        judged[:, t, j] = np.nan
        without = prior.smooth(gaps, y, process.DEFAULT, judged)
        expected = y[t, j] - without.means[t, j], without.covs[t, j, j] + 0.09
        assert_allclose(found.left_out[:, t, j], expected, rtol=1e-6)


def test_the_ordinary_fit_is_maximum_likelihood(rng):
    t, _, y = matern_series(rng, 200)
    found = fit_series(t, y, weight=None, mean_func=0).hyperparameters
    start = 1.0 * kernels.Matern(nu=1.5) + kernels.WhiteKernel(0.1)
    peer = GaussianProcessRegressor(start).fit(t[:, None], y)
    theta = np.log([found["eta"] ** 2, found["ls"], found["sigma"] ** 2])
    assert peer.log_marginal_likelihood(theta) > peer.log_marginal_likelihood_value_ - 0.01
