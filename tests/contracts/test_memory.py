"""Work that cannot fit in memory is refused before it is allocated.

The machine is made to report little memory. Each call asks for a few times as much, so that a
missing check fails the test and harms nothing.
"""

import tracemalloc
from functools import partial
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import psutil
import pymc as pm
import pytest
import xarray as xr

import pymc_postbayes as pb
from tests.contracts.doors import (
    LEVEL,
    NEW,
    STEP,
    WAVE,
    T,
    Y,
    gp_fit,
    line,
    series_fit,
)
from tests.helpers import bootstrap, sample

AVAILABLE = 2**26
MANY = AVAILABLE // 8  # this many floats fill it

WSM = partial(sample, loss=pb.WSM())
SSM = pb.kalman.StateSpace(**LEVEL)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def with_deterministic(size):
    with line() as model:
        pm.Deterministic("grid", model["slope"] * np.arange(size))
    return model


def with_coefficients(size):
    with pm.Model() as model:
        pm.Normal("y", noise(30, size) @ pm.Normal("beta", shape=size), 10, observed=Y)
    return model


def with_gaps(size):
    with pm.Model() as model:
        dist = pm.Normal.dist(pm.Normal("mu", 0, 100), 50)
        pb.Potential("y", dist, observed=np.r_[Y, np.full(size, np.nan)], loss=pb.WSM())
    return model


def rcgp(size, new=1):
    with pm.Model():
        gp = pb.gp.RCGP(cov_func=pm.gp.cov.ExpQuad(1, ls=6))
        gp.marginal_likelihood("y", noise(size), noise(size), 1.0, weight="imq")
        return gp.predict(noise(new))


def states(draws):
    with pm.Model() as model:
        given = LEVEL | {"Q": pm.HalfNormal("Q", 1000)}
        pb.kalman.Potential("y", observed=np.tile(WAVE, 100), learning_rate=1, **given)
    posterior = xr.Dataset({"Q": (("chain", "draw"), np.ones((4, draws)))})
    return pb.kalman.sample_states(
        xr.DataTree.from_dict({"posterior": posterior}), "y", model=model
    )


def ensemble(size, members=10):
    return pb.kalman.Ensemble(
        f=lambda x: x, h=1, Q=1, R=1, m0=np.zeros(size), P0=1, members=members
    )


def decide(scenarios, **options):
    return pb.decide(scenarios, lambda x, y: cp.abs(x - y), cp.Variable(), radius=0.1, **options)


CALLS = {
    "exact draws": lambda: WSM(MANY, model=line()),
    "exact Deterministic": lambda: WSM(model=with_deterministic(8000)),
    "exact missing rows": lambda: WSM(model=with_gaps(4000)),
    "exact parameters": lambda: WSM(5, model=with_coefficients(1500)),
    "MCMC Deterministic": lambda: WSM(model=with_deterministic(8000), method="mcmc"),
    "bootstrap Deterministic": lambda: bootstrap(model=with_deterministic(8000)),
    "bootstrap parameters": lambda: bootstrap(5, model=with_coefficients(1500)),
    "decide scenarios": lambda: decide(noise(6000)),
    "gp.fit rows": lambda: pb.gp.fit(noise(4000), noise(4000)),
    "gp.fit inducing": lambda: pb.gp.fit(noise(4000), noise(4000), inducing=3000),
    "gp sample points": lambda: gp_fit().sample(noise(5000), 1),
    "gp sample draws": lambda: gp_fit().sample(NEW, MANY // 4),
    "RCGP rows": lambda: rcgp(4000),
    "RCGP new points": lambda: rcgp(30, 5000),
    "series sites": lambda: pb.gp.fit_series(T, noise(30, 800), sites=noise(800, 2)),
    "series draws": lambda: series_fit().sample(NEW, MANY // 4),
    "Kalman steps": lambda: pb.kalman.StateSpace(
        **LEVEL | {"F": np.eye(40), "H": np.ones(40)}
    ).filter(noise(20_000)),
    "Kalman states": lambda: pb.kalman.StateSpace(**LEVEL | {"F": np.ones(4000)}),
    "Kalman horizon": lambda: SSM.forecast(WAVE, 3 * MANY),
    "Kalman draws": lambda: SSM.sample(WAVE, MANY // 30),
    "sample_states": lambda: states(3000),
    "ensemble members": lambda: ensemble(1, 3 * MANY).filter(WAVE),
    "ensemble states": lambda: ensemble(4000),
    "detect length": lambda: pb.changepoint.detect(noise(MANY // 20)),
    "detect keep": lambda: pb.changepoint.detect(STEP, keep=MANY),
    "detect draws": lambda: pb.changepoint.detect(STEP).sample(MANY // 30),
    "Detector keep": lambda: pb.changepoint.Detector(keep=MANY).update(1.0),
    "Detector period": lambda: pb.changepoint.Detector(period=MANY).update(1.0),
}


@pytest.fixture(scope="module")
def _compiled():
    """Compile first, since the compiler's own memory is not the work's."""
    gp_fit(), series_fit(), SSM.filter(WAVE), pb.changepoint.detect(STEP), WSM(5, model=line())


def peak_until(error, message, call):
    tracemalloc.start()
    try:
        with pytest.raises(error, match=message):
            call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.usefixtures("_compiled")
def test_work_that_cannot_fit_is_refused_before_it_is_allocated(call, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=AVAILABLE))
    assert peak_until(MemoryError, r"needs about .* is available\. \w", CALLS[call]) < AVAILABLE


@pytest.mark.usefixtures("_compiled")
def test_a_column_is_refused_before_it_is_broadcast_against_a_vector():
    model = line(noise(5000, 1), partial(pm.Data, "x", noise(5000)))
    assert peak_until(ValueError, "ravel a column", partial(WSM, model=model)) < AVAILABLE
