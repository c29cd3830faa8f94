"""The default settings on linear regression."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pymc_postbayes as pb
from tests.helpers import (
    assert_recovers,
    bootstrap,
    draws,
    laplace,
    method,
    regression,
    regression_data,
    sample,
)


@pytest.mark.parametrize("loss", [pb.WSM(), pb.MMD()], ids=["WSM", "MMD"])
@pytest.mark.parametrize("shift", [0, 10, 1e6])
def test_error_is_near_that_of_least_squares_on_the_clean_rows(loss, shift):
    errors, sigmas = [], []
    for seed in range(40):
        X, y = regression_data(np.random.default_rng(seed), shift=shift)
        fit, clean = laplace(regression(X, y), loss), slice(20 if shift else 0, None)
        errors.append([fit["beta"][0] - 1, np.linalg.lstsq(X[clean], y[clean])[0] - 1])
        sigmas.append(np.exp(fit["sigma"][0]))
    ours, oracle = np.sqrt(np.mean(np.square(errors), axis=(0, 2)))
    assert ours < 1.15 * oracle
    assert abs(np.mean(sigmas) - 1) < 0.05


@pytest.mark.parametrize("sampler", [sample, bootstrap], ids=["sample", "bootstrap"])
@pytest.mark.parametrize("loss", [pb.WSM(), pb.MMD(), pb.DensityPower()], ids=repr)
def test_stack_loss_under_vague_priors(sampler, loss):
    data = pb.datasets.stack_loss()
    X = np.column_stack([np.ones(21), data.drop(columns="stack_loss")])
    fit = sampler(250, model=regression(X, data["stack_loss"].to_numpy()), loss=loss)
    assert np.flatnonzero(fit.robust_weight["y"] < 0.1).tolist() == [0, 2, 3, 20]
    np.testing.assert_allclose(np.median(draws(fit, "beta"), 0)[1:], [0.83, 0.48, -0.07], atol=0.1)
    assert draws(fit, "sigma").max() < 6
    assert np.abs(draws(fit, "beta")[:, 1:]).max() < 4


def test_a_cluster_at_high_leverage_does_not_flip_the_slope(rng):
    x = np.r_[rng.normal(4.4, 0.11, 43), np.full(4, 3.49)]
    y = np.r_[-8.5 + 3 * x[:43] + rng.normal(0, 0.4, 43), 5.7, 5.9, 6.1, 6.3]
    assert np.polyfit(x, y, 1)[0] < 0
    fit = sample(model=regression(np.column_stack([np.ones(47), x]), y), loss=pb.WSM())
    assert np.quantile(draws(fit, "beta")[:, 1], 0.01) > 0
    assert fit.robust_weight["y"][43:].max() < 0.1


@pytest.mark.parametrize(("shift", "share"), [(10, 0.3), (1e300, 0.1)])
def test_many_or_enormous_outliers(rng, shift, share):
    fit = sample(model=regression(*regression_data(rng, shift=shift, share=share)), loss=pb.WSM())
    assert_recovers(fit, 0.12, beta=1, sigma=1)
    weights = fit.robust_weight["y"]
    assert weights.attrs["share_above"] == pytest.approx(share, abs=0.01)
    assert weights.attrs["share_below"] < 0.01


@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1e6, 0), (1, 1e6)])
@pytest.mark.parametrize("sampler", [sample, bootstrap], ids=["sample", "bootstrap"])
def test_units_change_nothing(rng, sampler, unit, offset):
    X, y = regression_data(rng, shift=10)
    plain, moved = (
        sampler(50, model=regression(X, y, *u), loss=pb.WSM()) for u in [(1, 0), (unit, offset)]
    )
    restored = (draws(moved, "beta") - [offset, 0, 0, 0]) / unit
    np.testing.assert_allclose(restored, draws(plain, "beta"), atol=1e-3)
    np.testing.assert_allclose(draws(moved, "sigma") / unit, draws(plain, "sigma"), atol=1e-3)


@given(seed=st.integers(0, 1000))
def test_frequency_weights_equal_shuffled_copies(seed):
    rng = np.random.default_rng(seed)
    (X, y), counts = regression_data(rng, n=60, p=2, shift=20), rng.integers(0, 4, 60)
    copies = rng.permutation(np.repeat(np.arange(60), counts))
    weighted = sample(50, model=regression(X, y), loss=pb.WSM(), frequency_weights=counts)
    repeated = sample(50, model=regression(X[copies], y[copies]), loss=pb.WSM())
    np.testing.assert_allclose(draws(weighted, "beta"), draws(repeated, "beta"), atol=0.01)
    np.testing.assert_allclose(draws(weighted, "sigma"), draws(repeated, "sigma"), atol=0.01)


def test_rare_levels_keep_their_clean_rows(rng):
    X, y = regression_data(rng, p=2, shift=10)
    levels = np.column_stack([np.arange(200) >= 197, np.isin(np.arange(200), [0, 100, 101])])
    fit = sample(model=regression(np.hstack([X, levels]), y + levels @ [10, -10]), loss=pb.WSM())
    assert_recovers(fit, 0.9, beta=[1, 1, 10, -10])
    assert fit.robust_weight["y"][[100, 101, 197, 198, 199]].min() > 0.1
    assert fit.robust_weight["y"][0] < 0.1


def test_a_level_of_two_rows_that_disagree_is_reported(rng):
    X, y = regression_data(rng, p=2, shift=15, share=0.005)
    with pytest.warns(UserWarning, match="Row [01] of 'y' disagrees"):
        sample(model=regression(np.column_stack([X, np.arange(200) < 2]), y), loss=pb.WSM())


def test_collinear_columns_leave_only_their_sum_determined(rng):
    X, y = regression_data(rng, p=2, shift=10)
    beta = draws(sample(model=regression(X[:, [0, 1, 1]], y), loss=pb.WSM()), "beta")
    assert abs(beta[:, 1:].sum(axis=1).mean() - 1) < 0.3
    assert beta[:, 1].std() == pytest.approx(100 / np.sqrt(2), rel=0.05)


def test_more_coefficients_than_rows_is_near_ridge_regression(rng):
    X = rng.normal(size=(20, 50))
    y = X @ rng.normal(size=50) + rng.normal(size=20)
    with pm.Model():
        pm.Normal("y", X @ pm.Normal("beta", shape=50), 1, observed=y)
        beta = draws(sample(loss=pb.WSM()), "beta")
    np.testing.assert_allclose(
        beta.mean(0), np.linalg.solve(X.T @ X + np.eye(50), X.T @ y), atol=0.08
    )


def test_a_fixed_noise_scale_that_is_too_small_widens_the_intervals(rng):
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), 1, observed=rng.normal(0, 5, 400))
        fit = sample(loss=pb.WSM())
    assert draws(fit, "mu").std() == pytest.approx(5 / 20, rel=0.2)
    assert fit.robust_weight["y"].attrs["share_downweighted"] < 0.01


def test_a_given_weight_is_calibrated_and_kept_off_the_plateau(rng):
    X, y = regression_data(rng, n=100)
    fit = sample(model=regression(X, y), loss=pb.WSM(pb.weights.Constant()))
    assert method(fit) == "analytic"
    np.testing.assert_allclose(draws(fit, "beta").mean(0), np.linalg.lstsq(X, y)[0], atol=0.02)
    assert_recovers(fit, 0.15, beta=1, sigma=1)


@pytest.mark.parametrize("code", [1e3, 999999999, 1e30])
def test_one_enormous_covariate(rng, code):
    X, y = regression_data(rng, n=100, p=3)
    X[0, 1] = code
    fit = sample(model=regression(X, y), loss=pb.WSM())
    assert_recovers(fit, 0.15, beta=1, sigma=1)
    assert fit.robust_weight["y"][0] < 0.1
