"""Data as users bring them, and data that cannot be fitted."""

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pymc_postbayes as pb
from tests.gp.cases import GRID, contaminated, curve, error, rejected, trend

X, Y = contaminated()


@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda v: v[:, None],
        lambda v: np.broadcast_to(np.repeat(v, 2)[::2], v.shape),
        lambda v: v.astype("float32"),
        lambda v: pd.Series(v, index=np.arange(len(v))[::-1], dtype="Float64"),
        lambda v: pd.DataFrame({"a": v}),
        pl.Series,
        lambda v: pl.DataFrame({"a": v}),
        xr.DataArray,
        lambda v: xr.DataArray(v[:, None]),
        np.ma.masked_array,
    ],
)
def test_containers(convert):
    found = pb.gp.fit(convert(X), convert(Y)).predict(convert(GRID))
    assert_allclose(found, pb.gp.fit(X, Y).predict(GRID), atol=1e-4)


def test_columns_are_matched_by_name(rng):
    table = pd.DataFrame({"x": X, "on": rng.random(60) < 0.5}, index=rng.permutation(60))
    fit = pb.gp.fit(table, pd.Series(Y, table.index) + table.on)
    assert fit.weights.index.equals(table.index)
    assert_allclose(fit.predict(table.assign(other="text")[["on", "other", "x"]]), fit.predict())
    assert_allclose(fit.predict([0.5, 1]), fit.predict([[0.5, 1]]))
    with pytest.raises(ValueError, match=r"lacks the columns \['on'\]"):
        fit.predict(table[["x"]])


@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: pd.DataFrame({"t": t.tz_localize("UTC")})])
def test_dates_count_as_days(wrap):
    dates = pd.date_range("2020-01-01", periods=60, freq="12h")
    fit, plain = pb.gp.fit(wrap(dates), Y), pb.gp.fit(np.arange(60) / 2, Y)
    assert_allclose(fit.predict(wrap(dates[5:9])), plain.predict(np.arange(5, 9) / 2))


@pytest.mark.parametrize("inducing", [None, 20])
def test_missing_responses_are_left_out(inducing):
    is_missing = np.arange(60) % 9 == 0
    fit = pb.gp.fit(X, np.where(is_missing, np.nan, Y), inducing=inducing)
    kept = pb.gp.fit(X[~is_missing], Y[~is_missing], inducing=inducing)
    assert_allclose(fit.predict(), kept.predict(X))
    assert np.array_equal(np.isnan(fit.weights), is_missing)
    assert_allclose(fit.influence(10, 3.0), kept.influence(8, 3.0))


@pytest.mark.parametrize("inducing", [None, 30])
@pytest.mark.parametrize("sd", [0, 0.05])
def test_duplicate_inputs(inducing, sd, rng):
    x = np.repeat(np.linspace(-1.7, 1.7, 20), 6)
    y = trend(x) + rng.normal(0, sd, len(x))
    y[[8, 50]] += 3
    fit = pb.gp.fit(x, y, inducing=inducing)
    assert rejected(fit) == [8, 50]
    assert error(fit) < 0.001 + sd / 2


def test_a_constant_column_is_ignored():
    fit = pb.gp.fit(np.column_stack([X, np.full(60, 0.1)]), Y)
    found = fit.predict(np.column_stack([GRID, np.full(len(GRID), 9.0)]))
    assert_allclose(found, pb.gp.fit(X, Y).predict(GRID), atol=1e-6)
    assert fit.hyperparameters["ls"][1] == np.inf


def test_one_input_value_gives_a_robust_mean(rng):
    y = np.r_[rng.normal(5, 1, 50), 100, 200]
    assert pb.gp.fit(np.ones(52), y).predict([1])[0] == pytest.approx(y[:50].mean(), abs=0.2)


def test_a_wild_input_leaves_the_rest_alone():
    assert error(pb.gp.fit(np.r_[X, 1e9], np.r_[Y, 0.0])) < 0.03


@pytest.mark.parametrize("options", [{}, {"weight": None}, {"inducing": 10}, {"objective": "loo"}])
@pytest.mark.parametrize("level", [0.0, 0.1, -3e9])
def test_a_constant_response(options, level):
    mean, variance = pb.gp.fit(X, np.full(60, level), **options).predict(GRID, pred_noise=True)
    assert_allclose(mean, level, rtol=1e-12)
    assert np.sqrt(variance).max() < 1e-4 * max(abs(level), 1)


def test_a_constant_response_with_spikes():
    y = np.full(60, 5.0)
    y[[3, 20, 41]] = 1e12, 9, -2
    fit = pb.gp.fit(X, y)
    assert rejected(fit) == [3, 20, 41]
    assert_allclose(fit.predict(GRID)[0], 5, atol=1e-6)


def test_mostly_equal_responses_are_not_the_only_good_ones(rng):
    x, y, _ = curve(2, lambda x: 3 * (x - 0.6))
    y = np.maximum(y, 0)
    y[50] = 100
    fit = pb.gp.fit(x, y)
    assert rejected(fit) == [50]
    assert error(fit, lambda x: np.maximum(3 * (x - 0.6), 0)) < 0.02
    counts = rng.poisson(0.4, 200)
    assert pb.gp.fit(x, counts).predict()[0].mean() == pytest.approx(counts.mean(), abs=0.03)


@pytest.mark.parametrize("options", [{}, {"weight": None}, {"weight": "imq"}, {"inducing": 5}])
def test_two_rows(options):
    fit = pb.gp.fit([0, 1], [1, 3], **options)
    mean, variance = fit.predict([0, 0.5, 1], pred_noise=True)
    assert 0.9 < mean[0] <= mean[1] <= mean[2] < 3.1
    assert (np.abs([1, 2, 3] - mean) < 2 * np.sqrt(variance)).all()


def test_three_rows_of_which_one_is_wild():
    mean, variance = pb.gp.fit([0, 1, 2], [1, 1e12, 2]).predict([1])
    assert 1 < mean[0] < 2
    assert variance[0] < 10


@given(st.lists(st.tuples(st.integers(-3, 3), st.floats(-1e12, 1e12)), min_size=2, max_size=14))
def test_any_small_table_gives_finite_answers(rows):
    fit = pb.gp.fit(*np.transpose(rows))
    assert np.isfinite(fit.predict(GRID)).all()
    assert 0 <= fit.weights.min() <= fit.weights.max() <= 1


def test_a_dense_fit_too_large_for_memory_points_to_inducing():
    x = np.arange(1_000_000.0)
    with pytest.raises(MemoryError, match=r"1,000,000 rows needs about .* inducing=200"):
        pb.gp.fit(x, np.sin(x))
    with pytest.raises(MemoryError, match="1,000,000 points"):
        pb.gp.fit(X, Y).sample(x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": [1.0], "y": [2.0]}, "at least two"),
        ({"X": X[1:]}, "X has 59 rows, but y has 60"),
        ({"X": np.r_[X[:-1], np.nan]}, "missing or infinite value in column 0 of X, at row 59"),
        ({"X": pd.DataFrame({"town": ["a"] * 60})}, "column 'town' of X must be real numbers"),
        ({"X": np.ones((60, 2, 2))}, "rows and columns"),
        ({"X": pd.Series(X), "y": pd.Series(Y)[::-1]}, "different indexes"),
        ({"y": np.c_[Y, Y]}, "one value for each row"),
        ({"y": Y * np.nan}, "every value is missing"),
        ({"y": np.r_[np.inf, Y[1:]]}, "infinite"),
        ({"y": np.r_[1e300, Y[1:]], "weight": None}, "overflows"),
        ({"kernel": "rbf"}, "kernel must be one of"),
        ({"kernel": pm.gp.cov.ExpQuad}, "an instance"),
        ({"kernel": pm.gp.cov.ExpQuad(2, 1.0)}, "input_dim is 2, but X has 1"),
        ({"kernel": pm.gp.cov.ExpQuad(1, -1.0)}, "ls must be positive"),
        ({"kernel": pm.gp.cov.ExpQuad(1, pm.Gamma.dist(2, 1))}, "pb.gp.RCGP"),
        ({"kernel": pm.gp.cov.ExpQuad(1, 1.0), "fixed": "period"}, r"are \['eta', 'ls'\]"),
        ({"fixed": True}, "needs values to hold"),
        ({"mean_func": lambda X: np.ones(3)}, "one finite value for each"),
        ({"weight": "huber"}, "weight must be"),
        ({"weight": pb.weights.IMQ([0, 1], 1)}, "or 60 of each"),
        ({"weight": "imq", "y": np.ones(60)}, "threshold of zero"),
        ({"outlier_share": 0.2}, "applies only"),
        ({"inducing": 0}, "inducing must be a whole number"),
        ({"inducing": 9, "objective": "loo"}, "sparse fit"),
        ({"sigma": -1}, "sigma must be a positive"),
    ],
)
def test_refusals_name_the_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        pb.gp.fit(**{"X": X, "y": Y} | changes)


@pytest.mark.parametrize("names", [["x", "z"], [0, 1]])
def test_labels_pair_new_inputs_with_the_columns(names):
    table = pd.DataFrame(np.c_[X, np.random.default_rng(0).normal(size=len(X))], columns=names)
    fit, swapped = pb.gp.fit(table, Y), table[names[::-1]]
    expected = fit.predict()[0]
    assert_allclose(fit.predict(swapped)[0], expected)
    assert_allclose(fit.predict(swapped.to_dict("list"))[0], expected)
    assert_allclose(fit.predict(swapped.iloc[5])[0], expected[5])
    assert_allclose(fit.predict(pd.Series(table.iloc[5].to_numpy(), [7, 8]))[0], expected[5])
    bounds = {names[1]: (5, 6), names[0]: (0, 1)}
    assert_allclose(pb.gp.suggest(fit, bounds, random_seed=0), [0.5, 5.5], atol=0.5)
    with pytest.raises(ValueError, match="inputs are named"):
        pb.gp.suggest(fit, {"other": (0, 1)})


def test_a_plot_takes_its_column_first_and_keeps_dates_apart():
    from matplotlib.figure import Figure

    days = pd.date_range("2020-01-01", periods=len(X), freq="4h")
    fit = pb.gp.fit(pd.DataFrame({"z": np.arange(len(X)) % 2, "day": days}), Y)
    ax = fit.plot("day", ax=Figure(figsize=(6, 3)).subplots())
    ax.figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert ax.get_xlabel() == "day"
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
