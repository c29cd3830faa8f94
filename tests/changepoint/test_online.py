import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pymc_postbayes as pb

cp = pb.changepoint
STORED = Path(__file__).parents[1] / "stored"
SETTINGS = [
    {},
    {"period": 7, "patience": 2, "threshold": 0.9},
    {"model": cp.Robust(), "hazard": lambda n: 0.001 * min(n, 9)},
    {"model": cp.ScoreMatching(learning_rate="auto", weight=pb.weights.IMQ(0.5, 2)), "keep": 9},
]


def stream():
    """Two columns with a change at 120, a spike, and a late start for the second."""
    t = np.arange(200)[:, None]
    y = np.sin(t**2 * [1.0, 1.7]) + 6 * (t >= 120)
    y[70, 0], y[:9, 1], y[90] = 40, np.nan, np.nan
    return y


def outputs(detector, y):
    return repr([(*detector.update(row), *detector.predict()) for row in y])


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("at", [0, 5, 24, 123])
def test_resuming_gives_identical_output(settings, at, tmp_path):
    y, detector = stream(), cp.Detector(**settings)
    detector.extend(y[:at])
    detector.save(tmp_path / "checkpoint")
    copies = cp.Detector.load(tmp_path / "checkpoint"), pickle.loads(pickle.dumps(detector))
    with np.printoptions(precision=17):
        expected = outputs(detector, y[at : at + 30])
        assert all(outputs(copy, y[at : at + 30]) == expected for copy in copies)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_checkpoint_opens(version):
    detector = cp.Detector.load(STORED / f"changepoint_{version}.npz")
    assert detector.seen == 100
    assert [alarm.changepoint for alarm in detector.extend(stream()[100:])] == [120]


@given(st.lists(st.integers(0, 200), max_size=4), st.sampled_from(SETTINGS[:2]))
def test_output_does_not_depend_on_how_the_stream_is_cut(cuts, settings):
    y, single, chunked = stream(), cp.Detector(**settings), cp.Detector(**settings)
    expected = [alarm for row in y if (alarm := single.update(row).alarm)]
    assert [
        alarm for part in np.split(y, sorted(cuts)) for alarm in chunked.extend(part)
    ] == expected
    assert [alarm.changepoint for alarm in expected] == [120]
    assert np.array_equal(single.predict(), chunked.predict())


def test_stream_runs_the_recursion_of_detect(rng):
    y, model = rng.normal(np.repeat([0, 4], 50)), cp.Robust(standardise=False)
    found, detector = cp.detect(y, model), cp.Detector(model)
    updates = [detector.update(value) for value in y]
    assert sum(update.log_density for update in updates) == pytest.approx(found.log_evidence)
    assert updates[-1].run_length == 100 - found.changepoints[-1]


def test_alarm_follows_a_shift_but_not_a_burst(rng):
    y = rng.normal(np.repeat([0, 5], 300))
    y[100:105] += 30
    detector = cp.Detector()
    updates = [detector.update(value) for value in y]
    ((time, alarm),) = [(t, update.alarm) for t, update in enumerate(updates) if update.alarm]
    assert (alarm.changepoint, alarm.delay) == (300, time - 300)
    assert 5 <= alarm.delay <= 10
    assert updates[100].weight < 0.01


@pytest.mark.parametrize("kind", ["trend", "counts", "season"])
def test_predictions_are_calibrated(kind, rng):
    t = np.arange(1000)
    truth = {"trend": 1e4 + 0.3 * t, "counts": np.full(1000, 2.0), "season": 9.0 * (t % 24 > 9)}[
        kind
    ]
    y = rng.poisson(truth) if kind == "counts" else rng.normal(truth, 1.5)
    detector, predictions = cp.Detector(period=24 if kind == "season" else None), []
    detector.extend(y[:300])
    for value in y[300:]:
        predictions.append(detector.predict())
        detector.update(value)
    mean, variance = np.transpose(predictions)
    assert np.mean((mean - truth[300:]) ** 2) < 0.7
    assert np.mean((y[300:] - mean) ** 2 / variance) == pytest.approx(1, abs=0.2)


def test_memory_stays_flat(rng):
    detector, y = cp.Detector(), rng.normal(np.repeat([0, 5] * 50, 100))
    detector.extend(y)
    tracemalloc.start()
    alarms = sum(len(detector.extend(y)) for _ in range(5))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert alarms >= 490
    assert held < 20_000


def test_a_calibrated_rate_raises_no_run_of_alarms_as_the_warmup_ends():
    model = pb.changepoint.ScoreMatching(learning_rate="auto")
    streams = np.random.default_rng(0).normal(size=(40, 40))
    assert sum(len(pb.changepoint.Detector(model).extend(y)) for y in streams) <= 2
