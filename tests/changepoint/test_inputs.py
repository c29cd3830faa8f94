import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pymc_postbayes as pb

cp = pb.changepoint
MODELS = [cp.Auto(), cp.Robust(), cp.ScoreMatching()]
STEP = np.repeat([0.0, 5.0], 100)
Y = STEP + np.random.default_rng(1).normal(size=200)
DAYS = pd.date_range("2020-01-01", periods=200, name="day")


def put(y, at, value):
    y = y.copy()
    y[at] = value
    return y


@pytest.mark.parametrize(
    ("y", "label"),
    [
        (Y.tolist(), 100),
        (Y.astype("float32"), 100),
        (np.round(100 * Y).astype(int), 100),
        (np.repeat(Y, 2)[::2, None], 100),
        (np.broadcast_to(Y, 200), 100),
        (np.asfortranarray(np.column_stack([Y, Y[::-1]])), 100),
        (np.ma.masked_greater(put(Y, 7, 99), 50), 100),
        (pd.Series(put(Y, 7, np.nan), dtype="Float64"), 100),
        (pd.Series(Y, index=np.arange(200)[::-1]), 99),
        (pd.Series(Y, index=DAYS.tz_localize("UTC")), DAYS.tz_localize("UTC")[100]),
        (pl.Series(Y), 100),
        (pl.DataFrame({"day": DAYS.values, "y": Y}), DAYS[100]),
        (xr.DataArray([Y, -Y], {"day": DAYS}, ["site", "day"]), DAYS[100]),
    ],
)
def test_data_as_users_bring_them(y, label):
    found = cp.detect(y)
    assert found.changepoints.tolist() == [100]
    assert found.labels.tolist() == [label]
    assert [alarm.changepoint for alarm in cp.Detector().extend(y)] == [100]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (put(Y, 50, 1e300), [100]),
        (put(Y, 199, -1e300), [100]),
        (put(Y, slice(0, 60), np.nan), [100]),
        (np.concatenate([Y[:100], np.full(1000, np.nan), Y[:100]]), []),
        (Y * 1e200, [100]),
        (Y * 1e-200, [100]),
        (STEP, [100]),
        (put(STEP, 50, 1e300), [100]),
        (np.full(100, 3.7), []),
        (put(np.zeros(100), 50, 1e300), []),
        ([1.0], []),
        ([1.0, 2.0], []),
    ],
)
def test_hard_series(model, y, expected):
    found, detector = cp.detect(y, model), cp.Detector(model)
    assert found.changepoints.tolist() == expected
    assert_allclose(found.run_length.sum(axis=1), 1)
    assert (np.isnan(found.weights) == np.isnan(y)).all()
    assert [alarm.changepoint for alarm in detector.extend(y)] == expected
    assert not np.isnan(detector.predict()).any()


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (put(Y, 0, 1e300), [100]),
        (put(Y, [50, 51], [-1.7e308, 1.7e308]), [100]),
        (put(Y, slice(150, None), 1e300), [100, 150]),
        (put(Y, slice(0, 60), 0.3), [60, 100]),
        (0.1 * np.arange(200), []),
        (np.concatenate([Y[:100] * 1e-300, np.zeros(30)]), [100]),
    ],
)
def test_series_that_only_the_default_takes(y, expected):
    assert cp.detect(y).changepoints.tolist() == expected


@given(
    st.lists(st.tuples(st.floats(allow_infinity=False), st.integers(1, 15)), max_size=12),
    st.sampled_from(MODELS),
)
def test_no_value_leads_to_nan(runs, model):
    y = np.concatenate([Y[:5], *(np.full(length, value) for value, length in runs), Y[:30]])
    found = cp.detect(y, model)
    assert_allclose(found.run_length.sum(axis=1), 1)
    assert ((found.probabilities >= 0) & (found.probabilities <= 1)).all()
    assert (np.isnan(found.weights) == np.isnan(y)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cp.detect([]), "no observations"),
        (lambda: cp.detect([np.nan, np.nan]), "every value is missing"),
        (lambda: cp.detect(pd.DataFrame({"a": Y, "b": np.nan})), "Column b"),
        (lambda: cp.detect(put(Y, 3, np.inf)), "infinite values, the first at position 3"),
        (lambda: cp.detect(np.zeros((5, 2, 2))), "a row for each time"),
        (lambda: cp.detect(["a", "b"]), "real numbers"),
        (lambda: cp.detect(pd.Series(Y, index=DAYS[::-1])), "Sort by date"),
        (lambda: cp.detect(Y, hazard=100), "hazard=1/100"),
        (lambda: cp.detect(Y, keep=1), "keep must be at least 3"),
        (lambda: cp.detect(Y, period=150), "a third of the"),
        (lambda: cp.detect(Y, rule="best"), "rule must be"),
        (lambda: cp.detect(Y, "robust"), "model must be"),
        (lambda: cp.detect([1.0, 2.0]).sample(), "3 good values"),
        (lambda: cp.detect(Y, cp.ScoreMatching(cp.Gamma())), "impossible under Gamma"),
        (lambda: cp.detect(Y, cp.ScoreMatching([cp.Gaussian()] * 2)), "2 families"),
        (lambda: cp.detect(Y + 9, cp.ScoreMatching(cp.Gamma()), period=7), "omit period"),
        (lambda: cp.ScoreMatching("gaussian"), "family must be"),
        (lambda: cp.ScoreMatching(learning_rate=-1), "learning_rate must be"),
        (lambda: cp.Gaussian(prior_cov=(1, -1)), "positive definite"),
        (lambda: cp.Gaussian(prior_mean=1), r"prior_mean must be finite numbers of shape \(2,\)"),
        (lambda: cp.Robust(contamination=1), "contamination must"),
        (lambda: cp.Detector(threshold=1), "below 1"),
        (lambda: cp.Detector().update(Y), "Pass a series to extend"),
        (lambda: cp.Detector().update(np.inf), "infinite value"),
        (lambda: cp.Detector(columns=2).update(1.0), "had 2 value"),
        (lambda: cp.Detector().predict(), "no points"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_work_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="Detector"):
        cp.detect(Y, keep=10**12)


@pytest.mark.parametrize("size", [100, 200, 700])
@pytest.mark.parametrize("ends", [(0, 1), (0, 9.9), (-1, 1), (7.3, 0), (-3, 0.4)])
def test_rounding_errors_in_an_exact_line_are_no_change(ends, size):
    line = np.linspace(*ends, size)
    assert not len(cp.detect(line).changepoints)
    assert not cp.Detector().extend(line)


@pytest.mark.parametrize("run", [cp.detect, lambda y: cp.Detector().extend(y)])
def test_series_on_their_side_are_refused(run):
    for y in (Y[None], np.array([Y, -Y])):
        with pytest.raises(ValueError, match="Transpose"):
            run(y)


def test_python_dates_are_dates():
    table = pd.DataFrame({"day": DAYS.date, "y": Y})
    assert cp.detect(table).labels.tolist() == [DAYS.date[100]]
    with pytest.raises(ValueError, match="Sort by date"):
        cp.detect(pd.Series(Y, DAYS.date).sample(frac=1, random_state=0))


def test_draws_are_labelled_by_local_time():
    draws = cp.detect(pd.Series(Y, DAYS.tz_localize("Asia/Tokyo"))).sample(10)
    assert list(draws.posterior["segment"].values) == list(DAYS[[0, 100]])


def test_a_stream_matches_columns_by_name(tmp_path):
    table = pd.DataFrame({"a": Y, "b": 100 + (Y - STEP)[::-1]})
    swapped, detector = table[["b", "a"]], cp.Detector()
    detector.extend(table[:50])
    detector.save(tmp_path / "stream.npz")
    detector = cp.Detector.load(tmp_path / "stream.npz")
    detector.update(swapped.iloc[50])
    detector.update(swapped.iloc[51].to_dict())
    assert detector.extend(swapped[52:]) == cp.Detector().extend(table)
    with pytest.raises(ValueError, match="the stream's are"):
        detector.extend(table.rename(columns={"b": "c"}))
