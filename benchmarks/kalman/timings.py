"""Whole calls against the fastest alternatives, which are not robust."""

import time
import warnings
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_postbayes as pb
from benchmarks.common import header, row
from benchmarks.kalman.filters import simulate
from benchmarks.timing import in_new_process

SIZES = ((4, 2), (20, 10))


def best(*calls, repeats=5):
    """Return each call's least time after a first use. They take turns, to share any load."""
    times = np.empty((repeats + 1, len(calls)))
    for repeat, k in np.ndindex(times.shape):
        began = time.perf_counter()
        calls[k]()
        times[repeat, k] = time.perf_counter() - began
    return times[1:].min(axis=0)


def problem(n, d, steps):
    """Return a dense model, and its data with an outlier in 5% of the steps."""
    rng = np.random.default_rng(0)
    F = 0.95 * np.linalg.qr(rng.normal(size=(n, n)))[0]
    model = {"F": F, "H": rng.normal(size=(d, n)), "Q": 0.1 * np.eye(n), "R": np.eye(d)}
    model |= {"m0": np.zeros(n), "P0": np.eye(n)}
    x, noise = simulate(rng, 1, steps, **model)
    y = x[0] @ model["H"].T + noise[0]
    y[np.arange(steps), rng.integers(0, d, steps)] += 50 * (rng.random(steps) < 0.05)
    return model, y


def ours(model, y, method):
    return getattr(pb.kalman.StateSpace(**model), method)(y)


def statsmodels(model, y, method):
    from statsmodels.tsa.statespace import kalman_smoother

    n = len(model["F"])
    # Its shortcut for a converged covariance is off: no robust filter has a steady state.
    peer = kalman_smoother.KalmanSmoother(y.shape[1], n, tolerance=0)
    peer.bind(y)
    names = {"transition": "F", "design": "H", "state_cov": "Q", "obs_cov": "R"}
    for theirs, name in names.items():
        peer[theirs] = model[name]
    peer["selection"] = np.eye(n)
    peer.initialize_known(model["m0"], model["P0"])
    peer.set_smoother_output(kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV)
    return getattr(peer, method)()


def dynamax(model, y, method):
    import jax

    jax.config.update("jax_enable_x64", True)
    from dynamax.linear_gaussian_ssm import inference

    parameters = inference.make_lgssm_params(*(model[k] for k in ("m0", "P0", "F", "Q", "H", "R")))
    function = jax.jit(
        {"filter": inference.lgssm_filter, "smooth": inference.lgssm_smoother}[method]
    )
    return lambda: jax.block_until_ready(function(parameters, y))


def filtering():
    header("Call", "Steps", "States, sensors", "Ours, ms", "statsmodels", "dynamax", "Ratios")
    cases = [("filter", 100_000, size) for size in SIZES] + [("filter", 100, SIZES[0])]
    for method, steps, (n, d) in [*cases, *(("smooth", 20_000, size) for size in SIZES)]:
        given = (*problem(n, d, steps), method)
        calls = partial(ours, *given), partial(statsmodels, *given), dynamax(*given)
        times = 1e3 * best(*calls, repeats=3 if n > 4 else 7)
        ratios = "{:.1f}×, {:.1f}×".format(*times[1:] / times[0])
        row(method, f"{steps:,}", f"{n}, {d}", *(f"{x:.4g}" for x in times), ratios)

    header("Online update", "µs")
    for n, d in SIZES:
        model, y = problem(n, d, 10_000)
        online = pb.kalman.StateSpace(**model).online()
        seconds = best(lambda online=online, y=y: [online.update(each).weight for each in y])[0]
        row(f"{n} states, {d} sensors", f"{1e6 * seconds / len(y):.1f}")


def gradient(model, y, is_ours):
    """Compile the log-density and its gradient in two noise variances. Return a call to it."""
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
    function = pymc_model.logp_dlogp_function(ravel_inputs=True, mode="NUMBA")
    function.set_extra_values({})
    return partial(function, np.log([0.1, 1.0]))


def objective(steps=2000):
    header("Objective and gradient", "Ours, µs a step", "pymc-extras", "Ratio")
    for n, d in SIZES:
        with warnings.catch_warnings(action="ignore"):
            calls = [gradient(*problem(n, d, steps), is_ours) for is_ours in (True, False)]
        times = 1e6 * best(*calls, repeats=10) / steps
        row(f"{n} states, {d} sensors", *(f"{x:.3g}" for x in times), f"{times[1] / times[0]:.0f}×")


def long_series(n, regular=True):
    rng = np.random.default_rng(0)
    t = 0.05 * (np.arange(n) if regular else rng.exponential(size=n).cumsum())
    f = np.cos(np.outer(t, rng.standard_t(3, 10) / 2) + rng.uniform(0, 7, 10)).sum(axis=1) / 5**0.5
    return t, f + rng.normal(0, 0.2, n) + rng.uniform(3, 9, n) * (rng.random(n) < 0.1)


def celerite_mean(t, y):
    import celerite2

    gp = celerite2.GaussianProcess(celerite2.terms.Matern32Term(sigma=1, rho=2), t, yerr=0.2)
    return gp.predict(y)


def series():
    from pymc_postbayes.gp.series import process

    def one_pass(t, y):
        prior = process.Process(order=2, ls=2.0, K=np.ones((1, 1)), noise=0.04)
        return prior.smooth(process.gaps_of(t), y[:, None], process.DEFAULT)

    def whole_call(t, y, weight):
        return pb.gp.fit_series(t, y, ls=2, eta=1, sigma=0.2, mean_func=0, weight=weight).predict()

    calls = {
        "One robust pass": one_pass,
        "Whole call, published weight": partial(whole_call, weight="imq"),
        "Whole call, default weight": partial(whole_call, weight="auto"),
        "celerite2, mean only": celerite_mean,
    }
    header("Series GP of 100,000 points, given hyperparameters, ms", *calls, "celerite2 ÷ one pass")
    for name, regular in (("Even times", True), ("Irregular times", False)):
        data = long_series(100_000, regular)
        times = 1e3 * best(*(partial(call, *data) for call in calls.values()), repeats=15)
        row(name, *(f"{x:.3g}" for x in times), f"{times[-1] / times[0]:.1f}×")

    header("Whole fit and prediction", "s")
    for n in (1000, 1_000_000):
        data = long_series(n, regular=False)
        seconds = best(lambda data=data: pb.gp.fit_series(*data).predict(), repeats=1)[0]
        row(f"{n:,} irregular times", f"{seconds:.3g}")


def first_calls():
    model, y = problem(4, 2, 1000)
    return partial(ours, model, y, "filter"), partial(pb.gp.fit_series, *long_series(1000))


def first_use():
    header("First use on a machine, which compiles", "s")
    for side, name in enumerate(("filter", "fit_series")):
        row(name, f"{in_new_process(first_calls, side)[0]:.1f}")
