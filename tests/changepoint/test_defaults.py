"""What the default finds, and what it leaves alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import pymc_postbayes as pb
from benchmarks.changepoint import series
from benchmarks.changepoint.series import BACKGROUNDS, TIME, matches, spiked
from pymc_postbayes.changepoint.lines import _joined_squares

cp = pb.changepoint
LATE = TIME >= 250
WEEKEND = 10.0 * (TIME % 7 > 4)


def changes(y, **options):
    return cp.detect(y, **options).changepoints.tolist()


def noise(rng, *columns):
    return rng.normal(size=(len(TIME), *columns))


def test_level_shifts_among_spikes(rng):
    cases = [series.published_experiment(rng) for _ in range(30)] + [series.staircase(rng, 100)]
    counts = [(matches(true, found := changes(y), 9), len(found), len(true)) for y, true in cases]
    right, found, true = np.sum(counts, axis=0)
    assert right >= 0.97 * max(found, true)


@pytest.mark.parametrize("name", BACKGROUNDS)
def test_backgrounds(name, rng):
    sets = [spiked(rng, BACKGROUNDS[name](rng), 8 * (i % 2)) for i in range(30)]
    assert np.mean([len(changes(y)) for y in sets]) <= 0.2
    assert np.mean([matches([250], changes(y + 3 * LATE), 5) for y in sets]) >= 0.9
    assert (
        np.mean([matches([250], changes(y + 0.1 * LATE * (TIME - 250)), 20) for y in sets]) >= 0.9
    )


UNCHANGED = {
    "sparse counts": lambda rng: rng.poisson(0.05, 500),
    "overdispersed counts": lambda rng: rng.negative_binomial(1, 0.2, 500),
    "binary": lambda rng: rng.random(500) < 0.9,
    **series.AMOUNTS,
    "rainfall in metres": lambda rng: series.rainfall(rng) / 1000,
    "rounded": lambda rng: 20 + 0.1 * np.round(noise(rng) / 2),
    "steep": lambda rng: 100 * TIME + noise(rng),
    "weekly": lambda rng: WEEKEND + noise(rng),
    "weekly with holes": lambda rng: np.where(rng.random(500) < 0.2, np.nan, WEEKEND + noise(rng)),
    "burst": lambda rng: noise(rng) + 12 * (LATE & (TIME < 257)),
    "long gap in a trend": lambda rng: np.where(
        abs(TIME - 250) < 120, np.nan, TIME / 20 + noise(rng)
    ),
    "copies of one column": lambda rng: noise(rng, 1) + 0.2 * noise(rng, 6),
}
CHANGED = {
    "counts": lambda rng: rng.poisson(1 + 2 * LATE),
    "binary": lambda rng: rng.random(500) < 0.2 + 0.6 * LATE,
    "rainfall": lambda rng: series.rainfall(rng) * (1 + 99 * LATE),
    "switched off": lambda rng: rng.exponential(size=500) * ~LATE,
    "dropouts": lambda rng: 1e3 * (8 + 3 * LATE + noise(rng)) * (rng.random(500) > 0.05),
    "spread": lambda rng: noise(rng) * (1 + 2 * LATE),
    "collapse of spread": lambda rng: noise(rng) * (1000 - 999 * LATE),
    "steep": lambda rng: 100 * TIME + noise(rng) + 5 * LATE,
    "weekly": lambda rng: WEEKEND + noise(rng) + 3 * LATE,
    "daily wave": lambda rng: 3 * np.sin(TIME * np.pi / 12) + noise(rng) + 3 * LATE,
    "jump in a walk": lambda rng: noise(rng).cumsum() + 40 * LATE,
    "one column of ten": lambda rng: noise(rng, 10) + np.outer(LATE, 3 * (np.arange(10) == 4)),
    "in a gap": lambda rng: np.where((TIME > 200) & ~LATE, np.nan, noise(rng) + 6 * LATE),
    "smooth peak": lambda rng: -np.hypot(TIME - 250, 20) + 0.3 * noise(rng).cumsum(),
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_no_change(name, rng):
    assert sum(len(changes(UNCHANGED[name](rng))) for _ in range(10)) <= 2


@pytest.mark.parametrize("name", CHANGED)
def test_one_change(name, rng):
    found = [cp.detect(CHANGED[name](rng)) for _ in range(10)]
    assert sum(matches([250], one.changepoints, 10) for one in found) >= 9
    assert sum(len(one.changepoints) for one in found) <= 13
    assert np.median(np.concatenate([one.probabilities for one in found])) > 0.8


def test_a_stream_of_amounts_is_quiet_and_predicts_their_moments(rng):
    detector, y = cp.Detector(), rng.gamma(2, 5, 5000) * (rng.random(5000) < 0.3)
    assert detector.extend(y) == []
    assert_allclose(detector.predict(), [0.3 * 10, 0.3 * 150 - 3**2], rtol=0.15)


def test_many_steps_in_autocorrelated_noise_are_kept(rng):
    levels = np.repeat(np.cumsum(rng.choice([-4, 4], 40)), 100)
    found = changes(levels + lfilter([0.6], [1, -0.8], rng.normal(size=4000)))
    assert matches(range(100, 4000, 100), found, 5) >= 38
    assert len(found) <= 43


def test_evenly_spaced_steps_are_not_a_season(rng):
    found = cp.detect(5 * (TIME // 50 % 2) + noise(rng))
    assert found.periods == (None,)
    assert matches(range(50, 500, 50), found.changepoints, 2) == len(found.changepoints) == 9


def test_long_season_in_heavy_noise(rng):
    found = cp.detect(rng.normal(6 * np.sin(np.arange(3650) * 2 * np.pi / 365), 4))
    assert found.periods[0] == pytest.approx(365, abs=3)
    assert not len(found.changepoints)


def test_season_is_recovered(rng):
    found = cp.detect(spiked(rng, WEEKEND + 0.02 * TIME + 0.3 * noise(rng), 50))
    assert found.periods == (7,)
    assert np.std(found.seasonal - WEEKEND) < 0.2


@given(st.integers(-150, 150), st.floats(-1e6, 1e6), st.sampled_from([-1, 1]))
def test_units_and_offset_do_not_matter(power, offset, sign):
    y = series.published_experiment(np.random.default_rng(0))[0]
    plain, moved = cp.detect(y), cp.detect(sign * 10.0**power * (y + offset))
    assert plain.changepoints.tolist() == moved.changepoints.tolist()
    assert_allclose(moved.change_probability, plain.change_probability, atol=0.01)


def test_weights_single_out_the_spikes(rng):
    y = noise(rng) + 5 * LATE
    y[[0, 90, 91, 252, 300]] += 15
    weights = cp.detect(y).weights
    assert weights[[0, 90, 91, 252, 300]].max() < 0.1
    assert np.mean(weights > 0.5) > 0.97


def test_joined_lines_against_least_squares(rng):
    x, t = rng.normal(size=30), np.arange(30)
    x[[3, 17]] = np.nan
    seen = ~np.isnan(x)
    for at in 6, 15, 24:
        design = np.column_stack([t**0, t, np.maximum(t - at + 1, 0)])
        assert _joined_squares(x)[at] == pytest.approx(np.linalg.lstsq(design[seen], x[seen])[1][0])
