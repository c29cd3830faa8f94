"""The Kalman filters, the series GP and the changepoint detectors. No peer here is robust."""

import warnings
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from scipy.optimize import minimize

import pymc_postbayes as pb
from benchmarks.speed.case import Case

HORIZON, DRAWS, MEMBERS = 24, 100, 50
GIVEN = {"ls": 2, "eta": 1, "sigma": 0.2}


def with_outliers(rng, y, size):
    return y + rng.uniform(size, 2 * size, y.shape) * (rng.random(y.shape) < 0.03)


def linear(steps, n=4, d=2):
    """Return a dense model and its data."""
    rng = np.random.default_rng(10)
    F, H = 0.97 * np.linalg.qr(rng.normal(size=(n, n)))[0], rng.normal(size=(d, n))
    x = rng.normal(0, 0.3, (steps, n))
    for t in range(1, steps):
        x[t] += F @ x[t - 1]
    model = {"F": F, "H": H, "Q": 0.09 * np.eye(n), "R": np.eye(d)}
    return model | {"m0": np.zeros(n), "P0": np.eye(n)}, with_outliers(rng, rng.normal(x @ H.T), 20)


def statsmodels(model, y):
    from statsmodels.tsa.statespace import kalman_smoother, simulation_smoother

    n = len(model["F"])
    # Its shortcut for a converged covariance is off: no robust filter has a steady state.
    peer = simulation_smoother.SimulationSmoother(y.shape[1], n, tolerance=0)
    peer.bind(y)
    names = {"transition": "F", "design": "H", "state_cov": "Q", "obs_cov": "R"}
    for theirs, name in names.items():
        peer[theirs] = model[name]
    peer["selection"] = np.eye(n)
    peer.initialize_known(model["m0"], model["P0"])
    peer.set_smoother_output(kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV)
    return peer


def jitted(function):
    import jax

    jax.config.update("jax_enable_x64", True)
    compiled = jax.jit(function)
    return lambda *arguments: jax.block_until_ready(compiled(*arguments))


def smooth(steps):
    model, y = linear(steps, n=20, d=10)
    return partial(pb.kalman.StateSpace(**model).smooth, y), statsmodels(model, y).smooth


def filtered(steps):
    from dynamax.linear_gaussian_ssm import inference

    (model, y), peer = linear(steps), jitted(inference.lgssm_filter)
    parameters = inference.make_lgssm_params(*(model[k] for k in ("m0", "P0", "F", "Q", "H", "R")))
    return partial(pb.kalman.StateSpace(**model).filter, y), partial(peer, parameters, y)


def forecast(steps):
    model, y = linear(steps)
    peer = statsmodels(model, y)
    return (
        partial(pb.kalman.StateSpace(**model).forecast, y, HORIZON),
        lambda: peer.filter().predict(steps, steps + HORIZON),
    )


def paths(steps):
    model, y = linear(steps)
    peer = statsmodels(model, y).simulation_smoother()
    return (
        partial(pb.kalman.StateSpace(**model).sample, y, DRAWS // 4, random_seed=0),
        lambda: [peer.simulate() for _ in range(DRAWS)],
    )


def one_by_one(start, values):
    stream = start()
    for value in values:
        stream.update(value)


def online(steps):
    model, y = linear(steps)

    def by_hand(F, H, Q, R, m0, P0):
        m, P = m0, P0
        for value in y:
            m, P = F @ m, F @ P @ F.T + Q
            cross = H @ P
            gain = np.linalg.solve(cross @ H.T + R, cross).T
            m, P = m + gain @ (value - H @ m), P - gain @ cross

    return partial(one_by_one, pb.kalman.StateSpace(**model).online, y), partial(by_hand, **model)


def two_variances(model, y, peer=None):
    d, n = model["H"].shape
    with pm.Model() as pymc_model:
        Q, R = pm.HalfNormal("q") * pt.eye(n), pm.HalfNormal("r") * pt.eye(d)
        if peer is None:
            pb.kalman.Potential("y", **model | {"Q": Q, "R": R}, observed=y)
        else:
            arguments = y, model["m0"], model["P0"], np.zeros(n), np.zeros(d), model["F"]
            arguments += model["H"], np.eye(n), R, Q
            outputs = peer().build_graph(*map(pt.as_tensor, arguments))
            pm.Potential("y", outputs[-1].sum())
    return pymc_model


def potential(steps):
    """Build the model, compile it, and take as many gradients as 50 iterations of NUTS would."""
    from pymc_extras.statespace.filters import StandardFilter

    def gradients(model, y, peer):
        with warnings.catch_warnings(action="ignore"):
            function = two_variances(model, y, peer).logp_dlogp_function(ravel_inputs=True)
        function.set_extra_values({})
        return [function(np.log([0.1, 1.0])) for _ in range(200)]

    return [partial(gradients, *linear(steps), peer) for peer in (None, StandardFilter)]


def states(steps):
    model, y = linear(steps)
    variances = np.random.default_rng(0).lognormal(np.log([0.09, 1]), 0.1, (4, DRAWS // 4, 2))
    draws = {name: (("chain", "draw"), variances[..., k]) for k, name in enumerate("qr")}
    fit, peer = xr.DataTree.from_dict({"posterior": xr.Dataset(draws)}), statsmodels(model, y)
    simulator = peer.simulation_smoother()

    def one_for_each():
        for q, r in variances.reshape(-1, 2):
            peer["state_cov"], peer["obs_cov"] = q * np.eye(4), r * np.eye(2)
            simulator.simulate()

    return partial(pb.kalman.sample_states, fit, "y", model=two_variances(model, y)), one_for_each


def swing(x, math):
    return [x[0] + 0.05 * x[1], x[1] - 0.49 * math.sin(x[0] + 0.05 * x[1]) - 0.01 * x[1]]


def pendulum(steps):
    """Return the noise, the start and the data of a damped pendulum whose height is read."""
    rng = np.random.default_rng(11)
    x = rng.normal(0, [0.01, 0.1], (steps, 2))
    for t in range(steps):
        x[t] += swing(x[t - 1] if t else [1.0, 0.0], np)
    given = {"Q": np.diag([1e-4, 1e-2]), "R": 0.01 * np.eye(1), "m0": np.array([1.0, 0.0])}
    return given | {"P0": 0.1 * np.eye(2)}, with_outliers(rng, rng.normal(np.sin(x[:, :1]), 0.1), 3)


def extended(steps):
    import jax.numpy as jnp
    from dynamax.nonlinear_gaussian_ssm import ParamsNLGSSM, extended_kalman_filter

    given, y = pendulum(steps)
    model = pb.kalman.Extended(f=partial(swing, math=pt), h=lambda x: pt.sin(x[0]), **given)
    f, h = lambda x: jnp.array(swing(x, jnp)), lambda x: jnp.sin(x[:1])
    parameters = ParamsNLGSSM(given["m0"], given["P0"], f, given["Q"], h, given["R"])
    return partial(model.filter, y), partial(jitted(partial(extended_kalman_filter, parameters)), y)


def ensemble(steps):
    given, y = pendulum(steps)
    f, h = lambda X: np.column_stack(swing(X.T, np)), lambda X: np.sin(X[:, :1])

    def by_hand(Q, R, m0, P0):
        rng, moments = np.random.default_rng(0), []
        X = rng.multivariate_normal(m0, P0, MEMBERS)
        for value in y:
            X = f(X) + rng.normal(0, np.sqrt(Q.diagonal()), X.shape)
            Y = h(X)
            cov = np.cov(X.T, Y.T)
            e = value - rng.normal(Y, np.sqrt(R.diagonal()))
            X = X + e @ np.linalg.solve(cov[2:, 2:] + R, cov[2:, :2])
            moments.append((X.mean(axis=0), X.var(axis=0)))

    model = pb.kalman.Ensemble(f=f, h=h, members=MEMBERS, **given)
    return partial(model.filter, y, random_seed=0), partial(by_hand, **given)


def waves(size):
    rng = np.random.default_rng(12)
    t = 0.05 * rng.exponential(size=size).cumsum()
    f = np.cos(np.outer(t, rng.standard_t(3, 8) / 2) + rng.uniform(0, 7, 8)).sum(axis=1) / 2
    return t, with_outliers(rng, rng.normal(f, 0.2), 4)


def celerite(t):
    """Return a function from the hyperparameters to the peer's process."""
    from celerite2 import GaussianProcess, terms

    return lambda ls, eta, sd: GaussianProcess(terms.Matern32Term(sigma=eta, rho=ls), t, yerr=sd)


def series_fit(size):
    t, y = waves(size)
    fit, process = partial(pb.gp.fit_series, t, y), celerite(t)

    def cost(theta):
        return -process(*np.exp(theta)).log_likelihood(y)

    def peer():
        best = minimize(cost, np.zeros(3), method="L-BFGS-B", bounds=[(-7, 7)] * 3)
        return process(*np.exp(best.x)).predict(y)

    return lambda: fit().predict(), peer


def series_given(size):
    t, y = waves(size)
    fit, process = partial(pb.gp.fit_series, t, y, **GIVEN), celerite(t)
    return lambda: fit().predict(), lambda: process(*GIVEN.values()).predict(y)


def fitted(size):
    t, y = waves(size)
    new = np.linspace(0, t[-1], 200)
    return pb.gp.fit_series(t, y, **GIVEN), celerite(t)(*GIVEN.values()), y, new


def series_predict(size):
    fit, peer, y, new = fitted(size)
    return partial(fit.predict, new), partial(peer.predict, y, new, return_var=True)


def series_sample(size):
    fit, peer, y, new = fitted(size)
    return partial(fit.sample, new, DRAWS // 4), lambda: peer.condition(y, new).sample(size=DRAWS)


def steps_and_spikes(size):
    rng = np.random.default_rng(14)
    levels = rng.normal(0, 5, size)[np.cumsum(rng.random(size) < 0.01)]
    return with_outliers(rng, rng.normal(levels), 10) / 5


def random_walk(size):
    return np.random.default_rng(15).normal(0, size**-0.5, size).cumsum()


def bocpd():
    from fast_bocpd import BOCPD, ConstantHazard, GaussianNIG

    return lambda: BOCPD(GaussianNIG(0, 1, 1, 1), ConstantHazard(100))


def detect(data, size):
    y, peer = data(size), bocpd()
    return partial(pb.changepoint.detect, y), lambda: peer().batch_update(y)


def extend(size):
    y, detector, peer = steps_and_spikes(size), pb.changepoint.Detector, bocpd()
    return lambda: detector().extend(y), lambda: peer().batch_update(y)


def update(size):
    values = steps_and_spikes(size).tolist()
    return [partial(one_by_one, start, values) for start in (pb.changepoint.Detector, bocpd())]


def segments(size):
    return partial(pb.changepoint.detect(steps_and_spikes(size)).sample, DRAWS // 4), None


CASES = [
    Case("`StateSpace.filter`, 4 states", "dynamax", filtered, 100, 10_000),
    Case("`StateSpace.smooth`, 20 states", "statsmodels", smooth, 100, 1000),
    Case("`StateSpace.forecast`", "statsmodels", forecast, 100, 5000),
    Case("`StateSpace.sample`", "statsmodels", paths, 30, 300),
    Case("`OnlineFilter.update`", "NumPy by hand", online, 100, 1000, memory_power=0),
    Case("`kalman.Potential` and 200 gradients", "pymc-extras", potential, 30, 100),
    Case("`kalman.sample_states`", "statsmodels", states, 30, 300),
    Case("`Extended.filter`", "dynamax", extended, 100, 1000),
    Case("`Ensemble.filter`", "NumPy by hand", ensemble, 30, 300),
    Case("`fit_series`", "celerite2 and L-BFGS", series_fit, 100, 2000),
    Case("`fit_series`, hyperparameters given", "celerite2, mean only", series_given, 100, 10_000),
    Case("`SeriesFit.predict`", "celerite2", series_predict, 100, 2000),
    Case("`SeriesFit.sample`", "celerite2", series_sample, 100, 2000),
    Case("`detect`", "fast-bocpd", partial(detect, steps_and_spikes), 100, 2000),
    Case("`detect`, random walk", "fast-bocpd", partial(detect, random_walk), 100, 500),
    Case("`Detector.extend`", "fast-bocpd", extend, 100, 2000),
    Case("`Detector.update`", "fast-bocpd", update, 100, 2000, memory_power=0),
    Case("`Segmentation.sample`", "", segments, 100, 2000),
]
