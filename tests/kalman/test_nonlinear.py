import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from pymc_postbayes import kalman, weights
from tests.kalman.models import LEVEL, TRACKING, random_model, rmse, simulate


def split(model):
    return model["F"], model["H"], {name: model[name] for name in ("Q", "R", "m0", "P0")}


def test_the_extended_filter_of_a_linear_model_is_the_linear_filter(rng, tmp_path):
    F, H, rest = split(TRACKING)
    push = rng.normal(size=(63, 4))
    model = kalman.Extended(
        f=lambda x, t: F @ x + pt.as_tensor(push)[t], h=lambda x, t: H @ x, takes_step=True, **rest
    )
    linear = kalman.StateSpace(**TRACKING, state_offset=push[:60])
    y = 3 * rng.standard_t(2, (2, 60, 2))
    y[0, 30:] += 500
    y[1, 5, 0] = np.nan
    for found, expected in (
        (model.filter(y), linear.filter(y)),
        (model.smooth(y), linear.smooth(y)),
        (model.forecast(y, 3), linear.forecast(y, 3, state_offset=push[60:])),
    ):
        for name in expected:
            assert_allclose(found[name], expected[name], rtol=1e-7, atol=1e-7)

    online = model.online()
    for row in y[0, :35]:
        online.update(row)
    online.save(tmp_path / "filter")
    online = model.resume(tmp_path / "filter")
    means = [online.update(row).state_mean for row in y[0, 35:]]
    assert_allclose(means, model.filter(y[0]).state_mean[35:], rtol=1e-12)
    with pytest.raises(ValueError, match=r"model\.resume"):
        kalman.load(tmp_path / "filter")


def test_bad_functions_are_named():
    rest = {"Q": 1, "R": 1, "m0": [1, 1], "P0": 1}
    with pytest.raises(ValueError, match="f returns 1 value"):
        kalman.Extended(f=lambda x: x[0], h=lambda x: x[0], **rest)
    with pytest.raises(ValueError, match="h must map the state"):
        kalman.Extended(f=lambda x: x, h=lambda x: float(x[0]), **rest)
    with pytest.raises(FloatingPointError, match="step 0 is not finite"):
        kalman.Extended(f=lambda x: x, h=lambda x: pt.log(-x[0]), **rest).filter([1.0])
    with pytest.raises(ValueError, match="f must map members × states"):
        kalman.Ensemble(f=lambda x: x[0], h=1, **rest).filter([[1.0, 1.0]])


@pytest.mark.parametrize("weight", [None, "auto", weights.ScoreMatching(), weights.IMQ(c=2)])
def test_a_large_ensemble_is_the_linear_filter(rng, weight):
    given = random_model(rng, 3, 2)
    F, H, rest = split(given)
    y = simulate(rng, 12, **given)[1]
    y[3, 0], y[7] = np.nan, np.nan
    y[5, 1] += 12 if weight is None else 1e300
    y[9] += 6
    expected = kalman.StateSpace(**given).filter(y, weight)
    model = kalman.Ensemble(f=lambda x: x @ F.T, h=H, members=40_000, **rest)
    found = model.filter(y, weight, random_seed=1)
    assert_allclose(found.state_mean, expected.state_mean, atol=0.1)
    assert_allclose(found.state_var, np.einsum("tii->ti", expected.state_cov), rtol=0.08)
    assert_allclose(found.sensor_weight, expected.sensor_weight, atol=0.05)


@pytest.mark.parametrize("options", [{"members": 90}, {"members": 20, "taper": [np.eye(30)] * 2}])
def test_a_mask_does_not_collapse_an_ensemble_with_many_sensors(rng, options):
    given = dict.fromkeys(["F", "H", "R", "P0"], np.eye(30))
    given |= {"Q": 0.01 * np.eye(30), "m0": np.zeros(30)}
    x, y = simulate(rng, 100, **given)
    model = kalman.Ensemble(f=lambda x: x, h=1, **split(given)[2], **options)
    expected = model.filter(y, None, random_seed=1)
    y[50, 3] = 100
    found = model.filter(y, weights.Masked(8), random_seed=1)
    assert rmse(found, x) < 1.1 * rmse(expected, x)
    assert_allclose(found.state_var.mean(), expected.state_var.mean(), rtol=0.05)


def test_an_ensemble_follows_a_jump(rng):
    x, y = simulate(rng, 80, **LEVEL)
    x[40:] += 200
    y[40:] += 200
    model = kalman.Ensemble(f=lambda x: x, h=lambda x: x[:, 0], Q=0.1, R=1, m0=0, P0=10)
    assert np.abs(model.filter(y, random_seed=1).state_mean.values - x)[52:].max() < 2.5


def test_lorenz_96_with_fewer_members_than_states(rng):
    def step(x):
        for _ in range(5):
            x = x + 0.01 * ((np.roll(x, -1, -1) - np.roll(x, 2, -1)) * np.roll(x, 1, -1) - x + 8)
        return x

    x = [start := rng.normal(8, 1, 40)]
    for _ in range(200):
        x.append(step(x[-1]) + 0.05 * rng.normal(size=40))
    y = np.where(rng.random((200, 40)) < 0.01, 100, rng.normal(x[1:]))
    apart = np.abs(np.arange(40) - np.arange(40)[:, None])
    taper = np.exp(-((np.minimum(apart, 40 - apart) / 4) ** 2) / 2)
    options = {"members": 20, "inflation": 1.1, "taper": (taper, taper)}
    model = kalman.Ensemble(f=step, h=1, Q=0.05**2, R=1, m0=start, P0=1, **options)
    assert rmse(model.filter(y, random_seed=1), np.array(x[1:])) < 0.5
