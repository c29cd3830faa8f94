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


def whole_series(method, steps, n=4, d=2):
    model, y = linear(steps, n, d)
    ours = partial(getattr(pb.kalman.StateSpace(**model), method), y)
    return ours, getattr(statsmodels(model, y), method)


def beside_dynamax(steps):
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


def two_variances(model, y, is_ours=True):
    d, n = model["H"].shape
    with pm.Model() as pymc_model:
        Q, R = pm.HalfNormal("q") * pt.eye(n), pm.HalfNormal("r") * pt.eye(d)
        if is_ours:
            pb.kalman.Potential("y", **model | {"Q": Q, "R": R}, observed=y)
        else:
            from pymc_extras.statespace.filters import StandardFilter

            arguments = y, model["m0"], model["P0"], np.zeros(n), np.zeros(d), model["F"]
            arguments += model["H"], np.eye(n), R, Q
            outputs = StandardFilter().build_graph(*map(pt.as_tensor, arguments))
            pm.Potential("y", outputs[-1].sum())
    return pymc_model


def potential(steps):
    """Build the model, compile it, and take as many gradients as 50 iterations of NUTS would."""

    def gradients(model, y, is_ours):
        with warnings.catch_warnings(action="ignore"):
            function = two_variances(model, y, is_ours).logp_dlogp_function(ravel_inputs=True)
        function.set_extra_values({})
        return [function(np.log([0.1, 1.0])) for _ in range(200)]

    return [partial(gradients, *linear(steps), is_ours) for is_ours in (True, False)]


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


def celerite(t, ls, eta, sigma):
    from celerite2 import GaussianProcess, terms

    return GaussianProcess(terms.Matern32Term(sigma=eta, rho=ls), t, yerr=sigma)


def series_fit(size):

    t, y = waves(size)

    def peer():
        def cost(theta):
            return -celerite(t, *np.exp(theta)).log_likelihood(y)

        best = minimize(cost, np.zeros(3), method="L-BFGS-B", bounds=[(-7, 7)] * 3)
        return celerite(t, *np.exp(best.x)).predict(y)

    return lambda: pb.gp.fit_series(t, y).predict(), peer


def series_given(weight, size):
    t, y = waves(size)
    fit = partial(pb.gp.fit_series, t, y, ls=2, eta=1, sigma=0.2, mean_func=0, weight=weight)
    return lambda: fit().predict(), lambda: celerite(t, 2, 1, 0.2).predict(y)


def series_predict(size):
    t, y = waves(size)
    fit, peer = pb.gp.fit_series(t, y, ls=2, eta=1, sigma=0.2), celerite(t, 2, 1, 0.2)
    new = np.linspace(0, t[-1], 200)
    return partial(fit.predict, new), partial(peer.predict, y, new, return_var=True)


def series_sample(size):
    t, y = waves(size)
    fit, peer = pb.gp.fit_series(t, y, ls=2, eta=1, sigma=0.2), celerite(t, 2, 1, 0.2)
    new = np.linspace(0, t[-1], 200)
    return partial(fit.sample, new, DRAWS // 4), lambda: peer.condition(y, new).sample(size=DRAWS)


def space_time(times):
    rng = np.random.default_rng(13)
    t, sites = np.arange(times) / 8, rng.random((10, 2))
    f = np.sin(t[:, None] - 3 * sites[:, 0]) + np.cos(t[:, None] / 3 + 2 * sites[:, 1])
    return partial(pb.gp.fit_series, t, with_outliers(rng, rng.normal(f, 0.2), 4), sites), None


def steps_and_spikes(size):
    rng = np.random.default_rng(14)
    levels = rng.normal(0, 5, size)[np.cumsum(rng.random(size) < 0.01)]
    return with_outliers(rng, rng.normal(levels), 10) / 5


def random_walk(size):
    return np.random.default_rng(15).normal(0, size**-0.5, size).cumsum()


def bocpd():
    from fast_bocpd import BOCPD, ConstantHazard, GaussianNIG

    return BOCPD(GaussianNIG(0, 1, 1, 1), ConstantHazard(100))


def detect(model, data, size):
    y, model = data(size), getattr(pb.changepoint, model)()
    return partial(pb.changepoint.detect, y, model), lambda: bocpd().batch_update(y)


def extend(size):
    y, detector = steps_and_spikes(size), pb.changepoint.Detector
    return lambda: detector().extend(y), lambda: bocpd().batch_update(y)


def update(size):
    values = steps_and_spikes(size).tolist()
    return [partial(one_by_one, start, values) for start in (pb.changepoint.Detector, bocpd)]


def segments(size):
    return partial(pb.changepoint.detect(steps_and_spikes(size)).sample, DRAWS // 4), None


CASES = [
    Case("`filter`, 4 states", "statsmodels", partial(whole_series, "filter"), 100, 10_000),
    Case("`filter`, 4 states", "dynamax", beside_dynamax, 100, 10_000),
    Case(
        "`filter`, 20 states", "statsmodels", partial(whole_series, "filter", n=20, d=10), 100, 2000
    ),
    Case("`smooth`, 4 states", "statsmodels", partial(whole_series, "smooth"), 100, 5000),
    Case("`forecast`", "statsmodels", forecast, 100, 5000),
    Case("`StateSpace.sample`", "statsmodels", paths, 30, 300),
    Case("`OnlineFilter.update`", "NumPy by hand", online, 100, 1000),
    Case("`kalman.Potential`, 200 gradients", "pymc-extras", potential, 30, 100),
    Case("`sample_states`", "statsmodels", states, 30, 300),
    Case("`Extended.filter`", "dynamax", extended, 100, 1000),
    Case("`Ensemble.filter`", "NumPy by hand", ensemble, 30, 300),
    Case("`fit_series`", "celerite2 with L-BFGS", series_fit, 100, 2000),
    Case(
        "`fit_series`, given hyperparameters",
        "celerite2, mean only",
        partial(series_given, "auto"),
        100,
        10_000,
    ),
    Case(
        'The same with `weight="imq"`',
        "celerite2, mean only",
        partial(series_given, "imq"),
        100,
        10_000,
    ),
    Case("`fit_series`, 10 sites", "", space_time, 20, 100),
    Case("`SeriesFit.predict`", "celerite2", series_predict, 100, 2000),
    Case("`SeriesFit.sample`", "celerite2", series_sample, 100, 2000),
    Case("`detect`", "fast-bocpd", partial(detect, "Auto", steps_and_spikes), 100, 2000),
    Case("`detect`, random walk", "fast-bocpd", partial(detect, "Auto", random_walk), 100, 500),
    Case(
        "`detect` with `Robust()`",
        "fast-bocpd",
        partial(detect, "Robust", steps_and_spikes),
        100,
        2000,
    ),
    Case(
        "`detect` with `ScoreMatching()`",
        "fast-bocpd",
        partial(detect, "ScoreMatching", steps_and_spikes),
        100,
        2000,
    ),
    Case("`Detector.extend`", "fast-bocpd", extend, 100, 2000),
    Case("`Detector.update`", "fast-bocpd", update, 100, 2000),
    Case("`Segmentation.sample`", "", segments, 100, 2000),
]
