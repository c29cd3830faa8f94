import cloudpickle
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from pytensor.compile.mode import Mode

from pymc_postbayes import kalman
from pymc_postbayes.kalman.op import Settings, evaluate
from tests.kalman.models import LEVEL, random_model, simulate

UNCOMPILED = Mode(linker="py", optimizer="fast_compile")


def plain_loss(y, F, H, Q, R, m0, P0):
    """The objective from its formula, on a state that includes the noise."""
    n, d = len(F), len(H)
    m, P, design, total = m0, P0, np.c_[H, np.eye(d)], 0
    for row in y:
        m, P = np.r_[F @ m[:n], np.zeros(d)], np.pad(F @ P[:n, :n] @ F.T + Q, (0, d))
        P[n:, n:] = R
        for h, value in zip(design[~np.isnan(row)], row[~np.isnan(row)], strict=True):
            e, s = value - h @ m, h @ P @ h
            total += s**-0.125 * (1.25**-1.5 - 4 * np.exp(-0.125 * e**2 / s))
            gain = P @ h / s / (1 + (e**2 / s / 4.5**2) ** 4)
            m, P = m + gain * e, P - np.outer(gain, P @ h)
    return total


@pytest.mark.parametrize("correlated", [False, True])
def test_a_given_rate_multiplies_the_formula(rng, correlated):
    given = random_model(rng, 3, 2)
    given["R"] = given["R"] if correlated else np.diag([0.5, 2])
    y = np.where(rng.random((30, 2)) < 0.2, np.nan, 3 * rng.standard_t(2, (30, 2)))
    with pm.Model() as model:
        k = pm.Flat("k")
        scaled = given | {"R": (2 + k) * given["R"], "F": (1 + k) * given["F"]}
        kalman.Potential("y", **scaled, observed=y, learning_rate=0.7)
    model = cloudpickle.loads(cloudpickle.dumps(model.copy()))

    def expected(k):
        return -0.7 * plain_loss(
            y, **given | {"R": (2 + k) * given["R"], "F": (1 + k) * given["F"]}
        )

    assert_allclose(model.compile_logp(mode=UNCOMPILED)({"k": 0.1}), expected(0.1), rtol=1e-10)
    slope = (expected(0.1 + 1e-6) - expected(0.1 - 1e-6)) / 2e-6
    assert_allclose(model.compile_dlogp(mode=UNCOMPILED)({"k": 0.1}), slope, rtol=1e-6)


@pytest.mark.parametrize("is_screened", [False, True])
@pytest.mark.parametrize("n, d, varying", [(1, 1, 1), (3, 2, 12), (6, 5, 1), (2, 9, 12)])
def test_gradients_match_finite_differences(rng, n, d, varying, is_screened):
    given = random_model(rng, n, d, varying)
    matrices = [given["F"], given["H"], given["Q"], rng.uniform(1, 2, (varying, 1, d))]
    matrices += [rng.normal(size=(varying, 1, size)) for size in (n, d)]
    matrices += [given["m0"][None, None], given["P0"][None]]
    y = np.where(rng.random((2, 12, d)) < 0.2, np.nan, 4 * rng.standard_t(2, (2, 12, d)))
    y[0, 3, 0] = 30 if is_screened else 1e300
    data = [y, rng.random(y.shape), rng.random((2, 12, n))]
    slopes = evaluate([*matrices, *data], Settings(0.25, is_screened, True))[1]
    for i, (matrix, slope) in enumerate(zip(matrices, slopes, strict=True)):
        step = 1e-6 * rng.normal(size=matrix.shape)
        step = step + step.mT if i in (2, 7) else step
        up, down = (
            evaluate(
                [*matrices[:i], matrix + each, *matrices[i + 1 :], *data],
                Settings(0.25, is_screened, False),
            )[0]
            for each in (step, -step)
        )
        assert_allclose(np.sum(slope * step), (up - down) / 2, rtol=1e-5)


def local_level(y, unit=1.0):
    with pm.Model() as model:
        q, r = pm.LogNormal("q", 0, 20), pm.LogNormal("r", 0, 20)
        kalman.Potential("y", F=1, H=1, Q=q, R=r, m0=0, P0=10 * unit**2, observed=y * unit)
    return model


def contaminated(rng, steps, share=0.05):
    x, y = simulate(rng, steps, **LEVEL)
    return x, y + 30 * rng.normal(size=y.shape) * (rng.random(y.shape) < share)


def test_nuts_recovers_the_variances_and_the_states(rng):
    x, y = contaminated(rng, 1000)
    x[600:] += 40
    y[600:] += 40
    y[100] = 1e300
    with local_level(y):
        fit = pm.sample(300, tune=300, chains=2, cores=1, random_seed=1, quiet=True)
        states = kalman.sample_states(fit, "y", random_seed=1)
    for name, truth in (("q", 0.1), ("r", 1.0)):
        draws = np.log(fit.posterior[name].values / truth)
        assert abs(draws.mean()) < 3 * draws.std() < 0.6
    low, high = np.quantile(states.posterior["x"], [0.05, 0.95], axis=(0, 1))
    assert 0.85 < np.mean((low < x) & (x < high)) < 0.95
    assert states.robust_weight["y"][100] == 0


@pytest.mark.parametrize("unit", [1e-5, 1e6])
def test_the_calibrated_posterior_ignores_units(rng, unit):
    y = contaminated(rng, 300, share=0.2)[1]

    def log_ratio(unit):
        model = local_level(y, unit)
        loss = model.compile_logp(model.potentials, mode=UNCOMPILED)
        at = [{"q_log__": np.log(0.1 * unit**2), "r_log__": np.log(r * unit**2)} for r in (1, 4)]
        return loss(at[0]) - loss(at[1])

    assert log_ratio(1.0) > 5
    assert_allclose(log_ratio(unit), log_ratio(1.0), rtol=0.02)


@pytest.mark.parametrize("size", [1e-3, 1e3, 1e6])
@pytest.mark.parametrize("has_known_noise", [False, True])
def test_coefficients_far_from_their_start_are_found(rng, size, has_known_noise):
    x = rng.normal(size=300)
    y = simulate(rng, 300, **LEVEL | {"F": 0.8})[1][:, 0] + 1000 + 50 * x
    y = size * (y + 30 * (rng.random(300) < 0.1))
    with pm.Model() as model:
        b = pm.Normal("b", 0, 1e4 * size, shape=2)
        r = size**2 if has_known_noise else pm.LogNormal("r", 0, 20)
        given = {"F": 0.8, "H": 1, "Q": 0.1 * size**2, "R": r, "m0": 0, "P0": size**2}
        kalman.Potential("y", **given, sensor_offset=b[0] + b[1] * x, observed=y)
    logp = model.compile_logp(mode=UNCOMPILED)

    def at(*b):
        noise = {} if has_known_noise else {"r_log__": np.log(size**2)}
        return logp({"b": size * np.array(b), **noise})

    assert at(1000, 50) > max(at(1000, 50.5), at(1000, 49.5), at(1001, 50), at(999, 50)) + 5
    assert at(0, 0) < at(500, 25) - 1e6, "a sampler that starts far off must feel a pull"


def test_refusals():
    with pm.Model():
        q = pm.HalfNormal("q")
        with pytest.raises(ValueError, match="nothing to learn"):
            kalman.Potential("y", **LEVEL, observed=[1, 2])
        with pytest.raises(ValueError, match="Q must be a symmetric"):
            kalman.Potential("y", **LEVEL | {"Q": -q}, observed=[1, 2])
        with pytest.raises(TypeError, match="must be numbers"):
            kalman.Potential("y", **LEVEL | {"Q": q}, observed=pm.Data("data", [1.0]))
        with pytest.raises(TypeError, match=r"use pb\.kalman\.Potential"):
            kalman.StateSpace(**LEVEL | {"Q": q})
        with pytest.raises(ValueError, match="named 'z'"):
            kalman.sample_states(xr.DataTree(), "z")
