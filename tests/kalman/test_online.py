from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pymc_postbayes import kalman, weights
from tests.kalman.models import LEVEL, TRACKING, random_model, simulate

STORED = Path(__file__).parents[1] / "stored" / "kalman_checkpoint_1.npz"


def eventful(rng):
    y = simulate(rng, 120, **TRACKING)[1] + 3 * rng.standard_t(2, (120, 2))
    y[60:] += 400
    return np.where(rng.random(y.shape) < 0.1, np.nan, y)


def check_equal(updates, batch):
    for name in kalman.Update._fields:
        assert_array_equal([getattr(each, name) for each in updates], batch[name])


@pytest.mark.parametrize("weight", ["auto", None, weights.ScoreMatching()])
def test_online_equals_batch_across_a_checkpoint_in_the_middle_of_a_jump(rng, tmp_path, weight):
    model, y = kalman.StateSpace(**TRACKING), eventful(rng)
    online = model.online(weight)
    updates = [online.update(row) for row in y[:65]]
    online.save(tmp_path / "filter")
    for resumed in (kalman.load(tmp_path / "filter"), model.resume(tmp_path / "filter")):
        check_equal(updates + [resumed.update(row) for row in y[65:]], model.filter(y, weight))
        assert resumed.steps == 120


def test_matrices_may_vary_in_the_model_or_by_call(rng):
    given, y = random_model(rng, 3, 2, 10), rng.normal(size=(10, 2))
    model = kalman.StateSpace(**given)
    own, other = (
        model.online(),
        kalman.StateSpace(**given | dict.fromkeys("FQR", 1.0) | {"F": np.eye(3)}).online(),
    )
    check_equal([own.update(row) for row in y], model.filter(y))
    updates = [other.update(y[t], **{k: given[k][t] for k in "FQR"}) for t in range(10)]
    check_equal(updates, model.filter(y))
    with pytest.raises(ValueError, match="F was given for 10 steps"):
        own.update(y[0])


@pytest.mark.parametrize(
    "y, options, message",
    [
        ([1.0, np.inf], {}, "infinite at step 65"),
        ([1.0, 2, 3], {}, "one step has 2 value"),
        (["a", "b"], {}, "real numbers"),
        ([1.0, [2.0]], {}, "real numbers"),
        ([1.0, 2], {"R": -1}, "R must be"),
        ([1.0, 2], {"F": 1e308}, "not finite"),
        ([1.0, 2], {"G": 1}, "Unknown arguments"),
    ],
)
def test_a_failed_update_changes_nothing(rng, y, options, message):
    model, data = kalman.StateSpace(**TRACKING), eventful(rng)
    online = model.online()
    updates = [online.update(row) for row in data[:65]]
    with pytest.raises((ValueError, TypeError, FloatingPointError), match=message):
        online.update(y, **options)
    check_equal(updates + [online.update(row) for row in data[65:]], model.filter(data))


@pytest.mark.parametrize(
    "y",
    [
        [None, 2],
        (np.nan, 2),
        np.ma.array([7, 2], mask=[1, 0]),
        pd.Series([None, 2], dtype="Int64"),
        np.array([[np.nan], [2]], "float32"),
    ],
)
def test_an_update_takes_any_container(y):
    model = kalman.StateSpace(**TRACKING)
    check_equal([model.online().update(y)], model.filter([[np.nan, 2.0]]))


def test_results_are_copies():
    online = kalman.StateSpace(**LEVEL).online()
    update = online.update(1)
    before = update.state_mean.copy()
    update.state_mean[:] = online.state_mean[:] = 99
    assert online.update(None).state_mean == before


def test_a_checkpoint_of_format_1_opens():
    """It was saved after 20 zeros and 5 readings of 50, halfway to a reset."""
    online = kalman.load(STORED)
    updates = [online.update(50.0) for _ in range(5)]
    assert [each.reset for each in updates] == [False] * 4 + [True]
    assert_allclose(online.state_mean, 50, atol=0.1)
    with pytest.raises(ValueError, match="but this model has"):
        kalman.StateSpace(**TRACKING).resume(STORED)


def test_labelled_sensors_are_matched_by_name(tmp_path):
    model = kalman.StateSpace(F=1, H=[[1.0], [5.0]], Q=400, R=100, m0=0, P0=1e4)
    online = model.online()
    online.update({"a": 1.0, "b": 5.0})
    online.save(tmp_path / "filter.npz")
    step = kalman.load(tmp_path / "filter.npz").update({"b": 10.0, "a": 2.0})
    assert np.array_equal(step.state_mean, model.filter([[1, 5], [2, 10]]).state_mean[1])
    with pytest.raises(ValueError, match="columns"):
        online.update({"a": 1.0, "c": 5.0})
