"""What the default weight does with outliers, jumps and broken sensors."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pymc_postbayes import weights
from pymc_postbayes.kalman import StateSpace
from tests.kalman.models import LEVEL, TRACKING, random_model, rmse, simulate

POSITION = slice(2)


@pytest.fixture(scope="module")
def tracks():
    rng = np.random.default_rng(11)
    x = np.array([simulate(rng, 1000, **TRACKING)[0] for _ in range(30)])
    return x, x[..., :2], rng.normal(0, 10**0.5, (30, 1000, 2))


def test_tracking_is_efficient_on_clean_data_and_beats_a_tuned_imq(tracks, rng):
    (x, position, noise), model = tracks, StateSpace(**TRACKING)

    def error(y, weight):
        return rmse(model.filter(y, weight), x, POSITION)

    assert error(position + noise, "auto") < 1.01 * error(position + noise, None)
    student = position + noise / np.sqrt(rng.gamma(1.005, 1 / 1.005, (30, 1000, 1)))
    mixture = position * (1 + (rng.random((30, 1000, 1)) < 0.05)) + noise
    for y in (student, mixture):
        assert error(y, "auto") < min(error(y, weights.IMQ(c=c)) for c in (4, 9, 15))


@pytest.mark.parametrize("jump", [[300, 300, 0, 0], [0, 1e9, 0, 0], [30, 0, 0, 0]])
def test_a_jump_is_followed_within_15_steps_and_smoothed_at_its_start(tracks, jump):
    x = tracks[0] + np.outer(np.arange(1000) >= 500, jump)
    y, model = x[..., :2] + tracks[2], StateSpace(**TRACKING)
    filtered, smoothed = model.filter(y), model.smooth(y)
    assert np.abs(filtered.state_mean.values - x)[:, 515:, :2].max() < 10
    assert np.quantile(np.abs(smoothed.state_mean.values - x)[:, 490:520, :2], 0.99) < 5
    assert np.median(smoothed.reset.values.argmax(axis=1)) == 500
    assert smoothed.reset.sum("time").max() == 1


@pytest.mark.parametrize("stated", [{"R": 0.01}, {"R": 1e-5}, {"R": [0.01, 10]}])
def test_understated_noise_is_named_and_not_taken_for_outliers(tracks, rng, stated):
    (x, position, noise), model = tracks, StateSpace(**TRACKING | stated)
    plain = rmse(model.filter(position + noise, None), x, POSITION)
    outliers = 1000 * (rng.random(noise.shape) < 0.03) * (np.arange(1000) > 30)[:, None]
    for y in (position + noise, position + noise + outliers):
        with pytest.warns(UserWarning, match="times as widely as Q and R allow"):
            assert rmse(model.filter(y), x, POSITION) < 1.15 * plain


def test_a_sensor_gone_wild_among_sound_ones_stays_rejected(rng):
    model = LEVEL | {"H": np.ones((2, 1)), "R": np.eye(2)}
    x, y = simulate(rng, 600, **model)
    y[:, 1] += rng.normal(0, 100, 600)
    with pytest.warns(UserWarning, match="sensor 1 scatter"):
        assert rmse(StateSpace(**model).filter(y), x) < 0.65


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_dates_that_skip_or_repeat_are_not_silently_taken_for_equal_steps(zone):
    y, model = pd.Series(0.0, pd.bdate_range("2024", periods=40, tz=zone)), StateSpace(**LEVEL)
    model.forecast(y.drop(y.index[5]), 2)
    for rows in (np.r_[:10, 30:40], np.r_[:10, 9:40]):
        with pytest.warns(UserWarning, match="skip or repeat after 2024-01-12"):
            model.filter(y.iloc[rows])
        StateSpace(**LEVEL | {"Q": np.ones((len(rows), 1, 1))}).filter(y.iloc[rows])


def test_a_jump_among_outliers_and_a_jump_in_velocity_are_followed(tracks, rng):
    _, position, noise = tracks
    after, model = np.maximum(np.arange(1000) - 499, 0)[:, None], StateSpace(**TRACKING)
    outliers = 50 * rng.normal(size=noise.shape) * (rng.random(noise.shape) < 0.05)
    for change in (300 * (after > 0), 10 * after):
        means = model.filter(position + change + noise + outliers).state_mean.values
        errors = np.abs(means[..., :2] - position - change)[:, 515:].max(axis=(1, 2))
        assert np.mean(errors < 10) >= 0.7
        assert np.abs(means[..., :2] - position - change)[:, 545:].max() < 10


def test_an_outlier_at_a_diffuse_start_is_left_behind(rng):
    x, y = simulate(rng, 60, **LEVEL)
    y[0] = 500
    result = StateSpace(**LEVEL | {"P0": 1e8}).smooth(y)
    assert np.abs(result.state_mean.values - x)[1:].max() < 2


def test_bursts_shorter_than_the_patience_or_without_a_side_are_not_believed(rng):
    x, y = simulate(rng, 200, **LEVEL)
    y[20:29] += 100
    y[100:130] += 100 * (-1.0) ** np.arange(30)[:, None]
    result = StateSpace(**LEVEL).filter(y)
    assert not result.reset.any()
    assert np.abs(result.state_mean.values - x).max() < 5
    assert StateSpace(**LEVEL).filter(y, reset_after=5).reset[24]


def test_a_broken_sensor_stays_rejected_and_costs_the_others_nothing(rng):
    model = LEVEL | {"H": np.ones((3, 1)), "R": np.eye(3)}
    _, y = simulate(rng, 300, **model)
    y[50:, 1] = 999
    result = StateSpace(**model).filter(y)
    y[50:, 1] = np.nan
    assert_allclose(result.state_mean, StateSpace(**model).filter(y).state_mean, atol=0.05)
    assert not result.reset.any()


def test_a_biased_sensor_is_exposed_by_others_that_see_the_state_over_time(rng):
    model = random_model(rng, 8, 4)
    x, y = simulate(rng, 300, **model)
    y[50:, 1] += 100
    found, y[50:, 1] = StateSpace(**model).filter(y), np.nan
    assert not found.reset.any()
    assert rmse(found, x) < 1.02 * rmse(StateSpace(**model).filter(y), x)


def test_redundant_sensors_expose_an_outlier_that_the_prediction_cannot():
    result = StateSpace(**LEVEL | {"H": np.ones((3, 1)), "P0": 1e8}).filter([[70, 3, 3.5]])
    assert_allclose(result.state_mean, 3.25, atol=0.01)


def test_a_model_without_noise_still_rejects_outliers(rng):
    model = LEVEL | {"F": 0.8, "R": 0}
    x, y = simulate(rng, 100, **model)
    y[40] += 50
    assert np.abs(StateSpace(**model).smooth(y).state_mean.values - x).max() < 1


def test_repeated_resets_do_not_blow_up_an_unobserved_state(rng):
    y = np.repeat(1e4 * rng.normal(size=300), 20) + rng.normal(size=6000)
    result = StateSpace(F=np.eye(2), H=[1, 0], Q=0.01, R=1, m0=0, P0=1).filter(y)
    assert result.reset.sum() > 250
    assert result.state_cov[-1, 1, 1] < 1e15


@pytest.mark.parametrize("huge", [1e300, -1.7e308, 9.97e36])
@pytest.mark.parametrize(
    "weight", ["auto", weights.IMQ(c=3), weights.Threshold(), weights.ScoreMatching()]
)
def test_a_stretch_of_huge_values_counts_as_missing(rng, huge, weight):
    model = random_model(rng, 3, 2)
    y = simulate(rng, 60, **model)[1]
    dirty, missing = y.copy(), y.copy()
    dirty[10:40], missing[10:40] = huge, np.nan
    found, expected = (StateSpace(**model).smooth(each, weight) for each in (dirty, missing))
    assert_allclose(found.state_mean, expected.state_mean, atol=1e-9)
    assert_allclose(found.state_cov, expected.state_cov, atol=1e-9)


@given(st.integers(0, 2**31))
def test_the_default_ignores_the_units_of_every_state_and_sensor(seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng, 3, 2) | {"F": np.eye(3)}
    y = simulate(rng, 80, **model)[1] + rng.standard_cauchy((80, 2))
    y[40:] += 200
    a, b = 10 ** rng.uniform(-6, 6, 3), 10 ** rng.uniform(-6, 6, 2)
    scaled = {"F": np.eye(3), "H": b[:, None] * model["H"] / a, "m0": a * model["m0"]}
    scaled |= {k: np.outer(u, u) * model[k] for k, u in (("Q", a), ("P0", a), ("R", b))}
    found, expected = StateSpace(**scaled).filter(y * b), StateSpace(**model).filter(y)
    assert_allclose(found.state_mean / a, expected.state_mean, rtol=1e-6, atol=1e-6)
    assert_allclose(found.sensor_weight, expected.sensor_weight, atol=1e-6)
