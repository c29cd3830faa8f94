"""The series GP's defaults, and its handling of data as users bring them."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import Matern

from pymc_postbayes import gp
from pymc_postbayes.gp.series.kernels import filter_pass
from tests.gp.series_data import contaminate, draw, kernel, matern_series

STORED = Path(__file__).parents[1] / "stored" / "series_fit_1.npz"
T, _, CLEAN = matern_series(np.random.default_rng(3), 120)
Y = contaminate(np.random.default_rng(4), CLEAN)[0]


def error(fit, f):
    return np.abs(fit.predict()[0] - f).mean()


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_outliers_cost_little_more_than_deleting_them(rng, nu):
    scores = []
    for _ in range(8):
        t, f, clean = matern_series(rng, nu=nu)
        y, is_outlier = contaminate(rng, clean)
        fit, oracle = gp.fit_series(t, y, nu=nu), np.where(is_outlier, np.nan, y)
        mean, variance = fit.predict()
        ratio = error(fit, f) / error(gp.fit_series(t, oracle, nu=nu, weight=None), f)
        covered = np.mean((mean - f) ** 2 < 1.96**2 * variance)
        scores.append([ratio, covered, fit.hyperparameters["sigma"]])
        assert fit.weights[is_outlier].max() < 0.1
    assert_allclose(np.mean(scores, axis=0), [1, 0.95, 0.2], atol=0.03)


@pytest.mark.parametrize("where, size", [(slice(3), 5), (slice(-3, None), 5), (60, 1e300)])
def test_outliers_at_the_ends_or_of_any_size_are_ignored(where, size):
    dirty, missing = CLEAN.copy(), CLEAN.copy()
    dirty[where], missing[where] = dirty[where] + size, np.nan
    assert_allclose(
        gp.fit_series(T, dirty).predict()[0], gp.fit_series(T, missing).predict()[0], atol=0.08
    )


def test_a_level_shift_is_followed(rng):
    t, f, y = matern_series(rng)
    f, y = f + 5 * (t > 10), y + 5 * (t > 10)
    assert error(gp.fit_series(t, y), f) < 1.3 * error(gp.fit_series(t, y, weight=None), f)


def test_rounded_constant_and_noiseless_values():
    f = 2 * np.sin(T / 2)
    assert error(gp.fit_series(T, np.round(f) + Y - CLEAN), f) < 0.2
    assert error(gp.fit_series(T, f + Y - CLEAN), f) < 1e-3
    assert error(gp.fit_series(T, np.where(np.arange(120) == 9, 50, 3)), 3) < 1e-6


def test_space_time_recovers_its_hyperparameters(rng):
    t, sites = np.sort(rng.uniform(0, 20, 60)), rng.random((10, 1))
    f = draw(rng, np.kron(kernel(t, t, 1.5, 2), kernel(sites, sites, 1.5, 0.5))).reshape(60, 10)
    y = contaminate(rng, f + 0.2 * rng.normal(size=f.shape))[0]
    y[rng.random(y.shape) < 0.1], y[:, 4] = np.nan, np.nan
    fit = gp.fit_series(t, y, sites)
    found = [np.squeeze(fit.hyperparameters[name]) for name in ("sigma", "ls", "ls_sites")]
    assert_allclose(found, [0.2, 2, 0.5], rtol=0.35)
    assert error(fit, f) < 0.1
    order = rng.permutation(600)
    rows = gp.fit_series(np.repeat(t, 10)[order], y.ravel()[order], np.tile(sites[:, 0], 60)[order])
    assert_allclose(rows.predict()[0], fit.predict()[0].ravel()[order], atol=0.02)


def test_a_long_series_is_fitted_on_part_and_smoothed_whole(rng):
    t = np.arange(250_000) / 30
    fit = gp.fit_series(t, contaminate(rng, np.sin(t) + 0.2 * rng.normal(size=len(t)))[0])
    assert_allclose(fit.hyperparameters["sigma"], 0.2, rtol=0.02)
    assert error(fit, np.sin(t)) < 0.05


@pytest.mark.parametrize("a, b, c, d", [(1e9, 1e3, 1e8, 1e4), (0, 1e-9, 0, 1e-12)])
def test_units_and_offsets_do_not_matter(a, b, c, d):
    mean = gp.fit_series(a + b * T, c + d * Y).predict(a + b * (T + 0.05))[0]
    assert_allclose((mean - c) / d, gp.fit_series(T, Y).predict(T + 0.05)[0], atol=1e-3)


def test_containers_and_orders_give_the_same_fit_without_compiling_again(rng):
    expected, order = gp.fit_series(T, Y), rng.permutation(120)
    dates = pd.Timestamp("2024-03-01", tz="Europe/Paris") + pd.to_timedelta(T, unit="D")
    table = pd.DataFrame({"t": dates, "y": pd.array(Y, "Float64")}).iloc[order]
    for t, y in (
        (T[order].tolist(), Y[order].astype("float32")),
        (T[order, None], Y[order, None]),
        (table["t"], table["y"]),
        (pl.Series(T[order]), pl.Series(Y[order])),
        (xr.DataArray(T[order]), xr.DataArray(Y[order])),
    ):
        fit = gp.fit_series(t, y)
        assert_allclose(fit.predict(t), np.array(expected.predict())[:, order], atol=1e-4)
        assert_allclose(fit.weights, expected.weights[order], atol=1e-3)
    fit = gp.fit_series(table["t"], table["y"], ls=pd.Timedelta(hours=36))
    assert fit.weights.index.equals(table.index)
    assert fit.hyperparameters["ls"] == 1.5
    assert fit.sample(dates[:3], 2).posterior["f"].get_index("time").equals(dates[:3])
    assert len({signature[:2] for signature in filter_pass.signatures}) == 1


def test_plot_shows_the_mean():
    fit = gp.fit_series(pd.Timestamp("2024") + pd.to_timedelta(T, unit="h"), Y)
    x, mean = fit.plot().lines[0].get_data()
    assert_allclose(mean, fit.predict(x)[0])
    plt.close("all")


def test_a_saved_fit_predicts_the_same(tmp_path):
    dates = pd.date_range("2024", periods=60)[::-1]
    fit = gp.fit_series(dates, Y.reshape(60, 2), sites=[0, 1])
    fit.save(tmp_path / "fit")
    loaded = gp.load(tmp_path / "fit")
    assert_allclose(loaded.predict(dates[:3], sites=[0.5]), fit.predict(dates[:3], sites=[0.5]))
    assert_allclose(loaded.weights, fit.weights)


def test_a_fit_of_format_1_opens():
    """It is of sin(day / 5) over the first 40 days of 2024, with 9 added on day 20."""
    fit = gp.load(STORED)
    assert_allclose(fit.predict(pd.Timestamp("2024-01-21"))[0], np.sin(4), atol=0.01)
    assert list(np.flatnonzero(fit.weights < 0.01)) == [20]


@pytest.mark.parametrize(
    "t, y, options, message",
    [
        (T[:-1], Y, {}, r"shape \(120,\), with 119 times"),
        (T[:60], Y.reshape(60, 2), {}, "give each one's `sites`"),
        (T[:60], Y.reshape(60, 2), {"sites": [0, 1, 2]}, "60 times and 3 sites"),
        (T, Y, {"sites": T}, "use pb.gp.fit"),
        (T, Y * np.nan, {}, "every value is missing"),
        (T, np.r_[Y[1:], np.inf], {}, "infinite"),
        (np.r_[T[1:], np.nan], Y, {}, "position 119"),
        (pd.Series(T)[::-1], pd.Series(Y), {}, "different indexes"),
        (T[:3], Y[:3], {}, "too few"),
        (T, Y, {"nu": 2}, "0.5, 1.5 or 2.5"),
        (T, Y, {"sigma": 0}, "sigma must be a positive"),
        (T, Y, {"weight": "huber"}, "weight must be"),
    ],
)
def test_bad_input_is_named(t, y, options, message):
    with pytest.raises(ValueError, match=message):
        gp.fit_series(t, y, **options)


@pytest.mark.parametrize("width, height", [(3, 100), (5, -20), (8, 12)])
def test_a_smooth_peak_on_a_flat_series_is_kept_and_its_outliers_are_not(rng, width, height):
    t = np.arange(400.0)
    f = height * np.exp(-(((t - 200) / width) ** 2) / 2)
    y, outliers = f + rng.normal(size=400), [30, 100, 101, 203, 350]
    y[outliers] += 5 * height
    fit = gp.fit_series(t, y)
    assert np.abs(fit.predict(t)[0] - f).max() < 0.2 * abs(height)
    assert fit.weights[outliers].max() < 0.01


@pytest.mark.parametrize("burst", [np.full(12, 8.0), np.linspace(0, 30, 12)])
def test_a_burst_that_begins_or_ends_with_a_leap_is_no_peak(rng, burst):
    t, y = np.arange(400.0), rng.normal(size=400)
    y[200:212] += burst
    assert np.abs(gp.fit_series(t, y).predict(t)[0]).max() < 1.5


def test_a_wave_on_a_fixed_pattern_keeps_the_variance_of_the_wave(rng):
    t, sites = np.linspace(0, 10, 80), rng.random((30, 2))
    f = np.sin(1.5 * t)[:, None] + 5 * np.sin(3 * sites[:, 0]) + 5 * np.cos(4 * sites[:, 1])
    y = contaminate(rng, rng.normal(f[:, :16], 0.2).ravel())[0].reshape(80, 16)
    fit = gp.fit_series(t, y, sites[:16])
    assert 0.5 < fit.hyperparameters["eta"] < 2
    assert np.sqrt(fit.predict([20.0])[1]).max() < 2.5
    mean, variance = fit.predict(t, sites=sites[16:])
    assert 0.4 < np.sqrt(np.mean((mean - f[:, 16:]) ** 2 / variance)) < 1.5


@pytest.mark.parametrize("nu", [0.5, 2.5])
def test_a_fixed_pattern_against_the_dense_posterior(nu, rng, tmp_path):
    t, sites, y = np.sort(rng.uniform(0, 5, 9)), rng.random((4, 1)), rng.normal(size=(9, 3))
    given = {"ls": 1.3, "eta": 0.8, "sigma": 0.3, "ls_sites": 0.6, "eta_sites": 2.0}
    gp.fit_series(t, y, sites[:3], nu, weight=None, mean_func=0, **given).save(tmp_path / "f.npz")
    fit = gp.load(tmp_path / "f.npz")
    K = np.kron(0.64 * Matern(1.3, nu=nu)(t[:, None]) + 4, Matern(0.6, nu=nu)(sites))
    seen = np.arange(36) % 4 < 3
    gain = np.linalg.solve(K[seen][:, seen] + 0.09 * np.eye(27), K[seen]).T
    cov = K - gain @ K[seen]
    mean, variance = fit.predict(t, sites=sites)
    assert_allclose(mean.ravel(), gain @ y.ravel(), atol=1e-8)
    assert_allclose(variance.ravel(), cov.diagonal(), atol=1e-8)
    draws = fit.sample(t, 5000, sites=sites, random_seed=1).posterior["f"].values.reshape(-1, 36)
    sd = np.sqrt(cov.diagonal())
    assert_allclose((np.cov(draws.T) - cov) / np.outer(sd, sd), 0, atol=0.04)


def test_labels_that_contradict_the_order_are_refused():
    dates = pd.date_range("2020", periods=len(Y))
    table = pd.DataFrame(Y.reshape(-1, 3), columns=[*"abc"])
    for arguments in (
        (xr.DataArray(T, {"row": range(len(T))}), xr.DataArray(Y, {"row": range(len(T))})[::-1]),
        (dates, pd.Series(Y, dates)[::-1]),
        (T[:40], table, pd.Series([0, 1, 5], [*"cab"])),
    ):
        with pytest.raises(ValueError, match="different indexes"):
            gp.fit_series(*arguments)
