"""Every public entry point that takes data, as a function of the way those data are wrapped.

A door calls `wrap` on each vector that it passes in. The vectors hold small whole numbers, so that
every dtype holds them exactly. A door may return a function, which is called to get its numbers.
"""

from functools import cache, partial

import cvxpy as cp
import numpy as np
import pymc as pm
import xarray as xr

import pymc_postbayes as pb
from pymc_postbayes.graphs.program import evaluate
from tests.helpers import bootstrap, sample

_RNG = np.random.default_rng(10)
N = 30
T = np.arange(N, dtype=float)
X = _RNG.permutation(T) - 15
Y = np.round(3 * X + 10 * _RNG.normal(size=N)) + 400 * (T == 7)
WAVE = np.round(100 * np.sin(T / 4) + 10 * _RNG.normal(size=N)) + 400 * (T == 7)
STEP = np.round(200 * (T >= 18) + 10 * _RNG.normal(size=N)) + 400 * (T == 7)
COUNTS = _RNG.integers(1, 4, N).astype(float)
NEW = np.array([2.0, 31, 11])
LEVEL = {"F": 1, "H": 1, "Q": 400, "R": 100, "m0": 0, "P0": 1e4}

DOORS = {}


def door(function):
    DOORS[function.__name__] = function
    return function


def numbers(result):
    """Return all the numbers in a result, as one vector."""
    if callable(result):
        return numbers(result())
    if isinstance(result, xr.DataTree):
        result = [node.to_dataset() for node in result.children.values()]
    if isinstance(result, xr.Dataset):
        result = [x for _, x in sorted(result.items()) if x.dtype.kind in "fiub"]
    if isinstance(result, list | tuple):
        return np.concatenate([[], *map(numbers, result)])
    return np.asarray(result, float).ravel()


def line(y=Y, x=X):
    """Return a regression through the origin. `y` and `x` may be functions that make a pm.Data."""
    with pm.Model() as model:
        y, x = (each() if callable(each) else each for each in (y, x))
        pm.Normal("y", pm.Normal("slope", 0, 100) * x, 10, observed=y)
    return model


def robust(model, **options):
    return sample(5, model=model, **{"loss": pb.WSM()} | options)


def resampled(model, **options):
    return bootstrap(5, model=model, cores=1, **options)


@cache
def line_fit():
    return sample(100, model=line(), loss=pb.WSM())


@cache
def gp_fit():
    return pb.gp.fit(T, WAVE)


@cache
def series_fit():
    return pb.gp.fit_series(T, WAVE)


@door
def sample_observed(wrap):
    return robust(line(wrap(Y)))


@door
def sample_data(wrap):
    return robust(line(partial(pm.Data, "response", wrap(Y)), partial(pm.Data, "x", wrap(X))))


@door
def sample_frequency_weights(wrap):
    return robust(line(), frequency_weights=wrap(COUNTS))


@door
def sample_imq(wrap):
    return robust(line(), loss=pb.WSM(pb.weights.IMQ(wrap(3 * X), wrap(10 * COUNTS))))


@door
def potential(wrap):
    with pm.Model() as model:
        dist = pm.Normal.dist(pm.Normal("slope", 0, 100) * X, 10)
        pb.Potential("y", dist, observed=wrap(Y), loss=pb.WSM())
    return lambda: robust(model, loss=None)


@door
def potential_frequency_weights(wrap):
    with pm.Model() as model:
        dist = pm.Normal.dist(pm.Normal("slope", 0, 100) * X, 10)
        pb.Potential("y", dist, observed=Y, loss=pb.LogLoss(), frequency_weights=wrap(COUNTS))
    return lambda: robust(model, loss=None)


@door
def potential_own_loss(wrap):
    with pm.Model() as model:
        mean = pm.Normal("slope", 0, 100) * X
        pb.Potential("y", observed=wrap(Y), loss=lambda y: (y - mean) ** 2, learning_rate=0.01)
    return lambda: robust(model, loss=None)


@door
def generalise(wrap):
    model = pb.generalise(line(), pb.LogLoss(), frequency_weights=wrap(COUNTS))
    return lambda: robust(model, loss=None)


@door
def bootstrap_observed(wrap):
    return resampled(line(wrap(Y)))


@door
def bootstrap_data(wrap):
    return resampled(line(partial(pm.Data, "response", wrap(Y)), partial(pm.Data, "x", wrap(X))))


@door
def bootstrap_groups_and_weights(wrap):
    return resampled(line(), groups=wrap(T // 3), frequency_weights=wrap(COUNTS))


@door
def bootstrap_base(wrap):
    def base(rng, size):
        return [wrap(rng.integers(-50, 50, N).astype(float)) for _ in range(size[0])]

    return resampled(line(), alpha=3, base=base)


@door
def measurement_error(wrap):
    error = {"x": pb.Classical(pm.Normal.dist(0, 2))}
    y = wrap(Y.clip(max=60))  # TLS is not robust
    model = line(y, partial(pm.Data, "x", wrap(X)))
    return resampled(model, loss=pb.TLS(), measurement_error=error)


@door
def influence(wrap):
    return pb.influence(line_fit(), model=line(), values=wrap(NEW))


@door
def sensitivity(wrap):
    return pb.sensitivity(line_fit(), wrap(np.array([1.0, 2])), model=line())


@door
def decide(wrap):
    found = pb.decide(
        wrap(Y), lambda x, y: cp.abs(x - y), cp.Variable(), radius=0.1, support=wrap(NEW)
    )
    return found.x, found.worst_case_cost, found.scenarios


@door
def gp_dense(wrap):
    fit = pb.gp.fit(wrap(T), wrap(WAVE))
    return lambda: (fit.predict(), fit.weights)


@door
def gp_inducing_and_imq(wrap):
    weight = pb.weights.IMQ(wrap(0 * T), wrap(100 * COUNTS))
    return pb.gp.fit(T, WAVE, inducing=wrap(T[::3].copy()), weight=weight).predict


@door
def gp_predict(wrap):
    fit = gp_fit()
    return fit.predict(wrap(NEW)), fit.sample(wrap(NEW), 2, random_seed=1)


@door
def gp_acquisition(wrap):
    return pb.gp.ucb(gp_fit(), wrap(NEW)), pb.gp.expected_improvement(gp_fit(), wrap(NEW))


@door
def gp_suggest(wrap):
    return pb.gp.suggest(gp_fit(), wrap(np.array([0.0, 30])), random_seed=1)


@door
def rcgp(wrap):
    with pm.Model() as model:
        gp = pb.gp.RCGP(cov_func=1e4 * pm.gp.cov.ExpQuad(1, ls=6))
        gp.marginal_likelihood("y", wrap(T), wrap(WAVE), wrap(10 * COUNTS), weight="imq")
        f = gp.conditional("f", wrap(NEW))
    mean = f.owner.op.dist_params(f.owner)[0]
    return lambda: (gp.weights, evaluate(mean), evaluate(model.rvs_to_values[model["y"]]))


@door
def series(wrap):
    fit = pb.gp.fit_series(wrap(T), wrap(WAVE))
    return lambda: (fit.predict(), fit.weights)


@door
def series_sites(wrap):
    fit = pb.gp.fit_series(T // 3, WAVE, sites=wrap(T % 3), ls=3, eta=70, sigma=20, ls_sites=5)
    return lambda: fit.predict(NEW, sites=wrap(NEW))


@door
def series_predict(wrap):
    fit = series_fit()
    return fit.predict(wrap(NEW)), fit.sample(wrap(NEW), 2, random_seed=1)


@door
def kalman(wrap):
    ssm, y = pb.kalman.StateSpace(**LEVEL), wrap(WAVE)
    return ssm.filter(y), ssm.smooth(y), ssm.forecast(y, 2), ssm.sample(y, 2, random_seed=1)


@door
def kalman_matrices(wrap):
    vectors = {"H": [1.0, 0], "Q": [400.0, 4], "m0": [0.0, 20], "P0": [1e4, 100]}
    given = {name: wrap(np.array(x)) for name, x in vectors.items()}
    ssm = pb.kalman.StateSpace(F=[[1, 1], [0, 1]], R=100, sensor_offset=wrap(COUNTS), **given)
    return partial(ssm.filter, WAVE)


@door
def kalman_online(wrap):
    live = pb.kalman.StateSpace(**LEVEL | {"H": np.ones((3, 1))}).online()
    return [live.update(wrap(row.copy())) for row in WAVE.reshape(-1, 3)]


@door
def kalman_extended(wrap):
    model = pb.kalman.Extended(
        f=lambda x: x, h=lambda x: x[0] + x[1], Q=400, R=100, m0=wrap(NEW), P0=1e4
    )
    return model.filter(wrap(WAVE))


@door
def kalman_ensemble(wrap):
    model = pb.kalman.Ensemble(
        f=lambda x: x, h=wrap(np.array([1.0, 1, 0])), Q=400, R=100, m0=wrap(NEW), P0=1e4
    )
    return model.filter(wrap(WAVE), random_seed=1)


@door
def kalman_potential(wrap):
    with pm.Model() as model:
        given = LEVEL | {"Q": pm.HalfNormal("Q", 1000)}
        pb.kalman.Potential("y", observed=wrap(WAVE), learning_rate=1, **given)
    fit = xr.DataTree.from_dict({"posterior": xr.Dataset({"Q": (("chain", "draw"), [[400.0]])})})
    return lambda: pb.kalman.sample_states(fit, "y", model=model, random_seed=1)


@door
def detect(wrap):
    found = pb.changepoint.detect(wrap(STEP))
    return lambda: (found.changepoints, found.weights, found.sample(2, random_seed=1))


@door
def detector(wrap):
    detector = pb.changepoint.Detector(warmup=10)
    return detector.extend(wrap(STEP)), detector.predict


@door
def detector_update(wrap):
    detector = pb.changepoint.Detector(warmup=5)
    return [detector.update(wrap(row.copy()))[1:] for row in STEP.reshape(-1, 3)][-1]
