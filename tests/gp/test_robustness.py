"""What the defaults reject, and what they keep."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pymc_postbayes as pb
from tests.gp.cases import GRID, KERNELS, contaminated, curve, error, rejected, trend

SEEDS = range(100, 104)


def assert_as_good_as_deleting(x, y, bad, function=trend, **options):
    fit = pb.gp.fit(x, y, **options)
    oracle = pb.gp.fit(np.delete(x, bad), np.delete(y, bad), **options, weight=None)
    assert rejected(fit) == sorted(bad)
    assert error(fit, function) < 1.2 * error(oracle, function)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("share", [0, 0.1, 0.3])
def test_scattered_outliers(seed, share):
    x, y, rng = curve(seed)
    bad = rng.permutation(len(x))[: int(share * len(x))]
    y[bad] += rng.uniform(3, 9, len(bad))
    assert_as_good_as_deleting(x, y, bad)


@pytest.mark.parametrize("options", [*({"kernel": name} for name in KERNELS), {"inducing": 40}])
def test_every_kernel_and_the_sparse_fit(options):
    x, y, rng = curve(3)
    bad = rng.permutation(len(x))[:20]
    y[bad] -= rng.uniform(2, 9, len(bad))
    assert_as_good_as_deleting(x, y, bad, **options)


def test_the_leave_one_out_objective():
    fit = pb.gp.fit(*contaminated(), objective="loo")
    assert rejected(fit) == [7, 31]
    assert error(fit) < 0.03


@pytest.mark.parametrize("seed", SEEDS)
def test_outliers_at_the_global_mean(seed):
    x, y, rng = curve(seed)
    bad = rng.choice(np.flatnonzero(np.abs(x) > 1), 12, replace=False)
    y[bad] = 0
    assert_as_good_as_deleting(x, y, bad)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("shift", [3.0, -1.0])
def test_a_run_of_ten_is_rejected(seed, shift):
    x, y, rng = curve(seed)
    bad = rng.integers(5, 185) + np.arange(10)
    y[bad] += shift
    assert_as_good_as_deleting(x, y, bad)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cluster_that_outnumbers_its_neighbours_is_rejected(seed):
    x, y, rng = curve(seed)
    bad = rng.permutation(len(x))[:20]
    x[bad], y[bad] = rng.uniform(-0.04, 0.04, 20), rng.uniform(-3.1, -3, 20)
    assert_as_good_as_deleting(x, y, bad)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sin(x) + 3 * np.exp(-((x - 0.3) ** 2) / (2 * 0.06**2)),
        lambda x: np.sin(x) + 0.6 * np.exp(-((x - 0.3) ** 2) / (2 * 0.08**2)),
        lambda x: np.exp(3 * x),
        lambda x: 20 * x,
        lambda x: np.sin(14 * x),
    ],
    ids=["sharp peak", "low peak", "growth", "steep trend", "fast wave"],
)
def test_features_of_the_function_are_kept(seed, function):
    x, y, _ = curve(seed, function)
    assert_as_good_as_deleting(x, y, [], function)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_change_of_level_is_kept(seed):
    x, y, _ = curve(seed, lambda x: 2.0 * (x > 0.7))
    assert_allclose(pb.gp.fit(x, y).predict([-1, 0, 1.2, 1.5])[0], [0, 0, 2, 2], atol=0.1)


def test_fine_structure_on_a_strong_trend_is_not_taken_for_noise(rng):
    x, other = rng.uniform(-1.7, 1.7, (2, 80))
    fit = pb.gp.fit(np.c_[x, other], trend(x) + 3 * other + rng.normal(0, 0.05, 80))
    assert fit.hyperparameters["sigma"] == pytest.approx(0.05, rel=0.3)


def test_a_rare_category_is_kept(rng):
    x, is_rare = rng.uniform(-1.7, 1.7, 200), np.arange(200) < 12
    y = trend(x) + 30 * is_rare + rng.normal(0, 0.05, 200)
    fit = pb.gp.fit(np.column_stack([x, is_rare]), y)
    assert rejected(fit) == []
    assert_allclose(fit.predict([[0, 0], [0, 1]])[0], [0, 30], atol=0.2)


@pytest.mark.parametrize("shift", [10, 1e3, 1e8, 1e12, -1e300])
def test_one_point_on_a_sine_moves_nothing(shift, rng):
    x = np.linspace(0, 2 * np.pi, 30)
    y = np.sin(x) + rng.normal(0, 0.1, 30)
    oracle = pb.gp.fit(np.delete(x, 12), np.delete(y, 12))
    y[12] += shift
    assert_allclose(pb.gp.fit(x, y).predict(x)[0], oracle.predict(x)[0], atol=0.02)


def test_several_inputs_and_an_idle_one(rng):
    def function(X):
        return np.sin(2 * X[:, 0]) * X[:, 1]

    X, new = rng.uniform(-2, 2, (2, 250, 3))
    y = function(X) + rng.normal(0, 0.1, 250)
    y[:40] += rng.choice([-1, 1], 40) * rng.uniform(3, 9, 40)
    fit = pb.gp.fit(X, y)
    assert rejected(fit) == list(range(40))
    assert np.abs(fit.predict(new)[0] - function(new)).mean() < 0.04
    assert fit.hyperparameters["ls"][2] > 10 * fit.hyperparameters["ls"][0]
    assert fit.hyperparameters["sigma"] == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("degrees", [np.inf, 3])
def test_intervals_cover_clean_rows(degrees, rng):
    def noise(n):
        return 0.1 * (rng.normal(size=n) if np.isinf(degrees) else rng.standard_t(degrees, n))

    covered = []
    for _ in range(12):
        x, new = rng.uniform(-1.7, 1.7, 150), rng.uniform(-1.7, 1.7, 500)
        y = trend(x) + noise(150) + 6 * (rng.random(150) < 0.1)
        mean, variance = pb.gp.fit(x, y).predict(new, pred_noise=True)
        covered.append(np.abs(trend(new) + noise(500) - mean) < 1.96 * np.sqrt(variance))
    assert 0.93 < np.mean(covered) < 0.97


def test_a_large_sparse_fit_judges_rows_that_it_did_not_train_on(rng):
    x = rng.uniform(-1.7, 1.7, 30_000)
    is_bad = (rng.random(len(x)) < 0.1) | (np.abs(x - 0.5) < 0.04)
    fit = pb.gp.fit(x, trend(x) + rng.normal(0, 0.1, len(x)) + 4 * is_bad, inducing=30)
    assert fit.weights[is_bad].max() < 0.01
    assert np.mean(fit.weights[~is_bad] < 0.5) < 1e-3
    assert error(fit) < 0.003
    assert fit.hyperparameters["sigma"] == pytest.approx(0.1, rel=0.03)


@given(st.integers(-9, 9), st.integers(-9, 9), st.floats(-1e6, 1e6), st.booleans())
def test_units_and_offsets_change_nothing(x_power, y_power, offset, is_pymc):
    (x, y), (x_unit, y_unit) = contaminated(), 10.0 ** np.array([x_power, y_power])

    def fit(x, y, unit):
        return pb.gp.fit(x, y, pm.gp.cov.Matern52(1, unit) if is_pymc else "expquad")

    mean, variance = fit((x + offset) * x_unit, (y + offset) * y_unit, x_unit).predict(
        (GRID + offset) * x_unit
    )
    expected = fit(x, y, 1.0).predict(GRID)
    assert_allclose(mean / y_unit - offset, expected[0], atol=2e-3)
    assert_allclose(variance / y_unit**2, expected[1], rtol=0.05)


@pytest.mark.parametrize("seed", SEEDS)
def test_outliers_on_a_steep_trend_do_not_hide_its_ripple(seed):
    rng, x = np.random.default_rng(seed), np.linspace(0, 10, 200)
    truth, bad = 40 * x + np.sin(6 * x), rng.choice(200, 14, replace=False)
    y = truth + rng.normal(0, 0.1, 200)
    y[bad] += rng.uniform(1, 3, 14)
    fit = pb.gp.fit(x, y)
    assert rejected(fit) == sorted(bad)
    assert np.abs(fit.predict()[0] - truth).mean() < 0.05


@pytest.mark.parametrize("seed", SEEDS)
def test_a_narrow_peak_is_kept_among_outliers_as_tall(seed):
    rng, x = np.random.default_rng(seed), np.linspace(0, 10, 160)
    peak = 3 * np.exp(-((x - rng.uniform(2, 8)) ** 2) / (2 * 0.1**2))
    bad = rng.choice(np.flatnonzero(peak < 0.01), 14, replace=False)
    y = np.sin(x / 2) + peak + rng.normal(0, 0.05, len(x))
    y[bad] += rng.uniform(2, 4, len(bad))
    fit = pb.gp.fit(x, y)
    assert rejected(fit) == sorted(bad)
    assert fit.predict()[0][peak.argmax()] == pytest.approx(y[peak.argmax()], abs=0.4)
