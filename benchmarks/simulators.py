"""The simulators and the measurement-error model of the MMD benchmarks, and data from them."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import special

import pymc_postbayes as pb

G_AND_K = {"a": 3.0, "b": 1.0, "g": 1.0, "log_k": -np.log(2)}
TOGGLE = {"a1": 22, "a2": 12, "b1": 4, "b2": 4.5, "mu": 325, "sigma": 0.25, "gamma": 0.15}
TOGGLE_RANGES = [(0, 50), (0, 50), (0, 5), (0, 5), (250, 450), (0, 0.5), (0, 0.4)]


def quantile(xp, z, a, b, g, log_k):
    return a + b * (1 + 0.8 * xp.tanh(g * z / 2)) * (1 + z**2) ** xp.exp(log_k) * z


def g_and_k_graph(a, b, g, log_k, size):
    return quantile(pt, pm.Normal.dist(size=size), a, b, g, log_k)


def g_and_k_function(rng, a, b, g, log_k, size):
    return quantile(np, rng.normal(size=size), a, b, g, log_k)


def g_and_k_data(rng, share, n=2048):
    y, half = g_and_k_function(rng, *G_AND_K.values(), n), int(share * n) // 2
    y[:half] -= 50
    y[half : 2 * half] += 50
    return y


def g_and_k(y, is_black_box=False, **abc):
    with pm.Model() as model:
        a, b = pm.Normal("a", 0, 10), pm.HalfNormal("b", 5)
        g, log_k = pm.Normal("g", 0, 5), pm.Normal("log_k", 0, 2)
        if is_black_box:
            pm.Simulator("y", g_and_k_function, a, b, g, log_k, observed=y, **abc)
        else:
            pm.CustomDist("y", a, b, g, log_k, dist=g_and_k_graph, observed=y)
    return model


def wasserstein_abc(y, draws):
    """Return a call of ABC on sorted values, at a tolerance of about their noise."""
    model = g_and_k(y, True, sum_stat="sort", distance="laplace", epsilon=0.01 * len(y))
    return partial(pm.sample_smc, draws, model=model, chains=2, random_seed=1, progressbar=False)


def gaussian_location(rng, share):
    y = rng.normal(1, 1, (200, 4)) + 19 * (np.arange(200) < share * 200)[:, None]
    with pm.Model() as model:
        pm.CustomDist(
            "y",
            pm.Normal("theta", 0, 10, shape=4),
            dist=lambda theta, size: pm.MvNormal.dist(theta, np.eye(4), size=size),
            signature="(d)->(d)",
            observed=y,
        )
    return model


def toggle_graph(a1, a2, b1, b2, mu, sigma, gamma, size):
    def step(u, v, rng, a1, a2, b1, b2):
        means = pt.stack([u + a1 / (1 + v**b1) - 0.03 * u, v + a2 / (1 + u**b2) - 0.03 * v]) - 1
        rng, both = pm.TruncatedNormal.dist(means, 0.5, lower=0, rng=rng, return_next_rng=True)
        return both[0], both[1], rng

    start, rng = pm.DiracDelta.dist(np.float64(10), size=size), pt.random.shared_rng(seed=None)
    u, _, _ = pytensor.scan(
        step,
        outputs_info=[start, start, rng],
        non_sequences=[a1, a2, b1, b2],
        n_steps=300,
        return_updates=False,
    )
    return pm.TruncatedNormal.dist(u[-1] + mu, mu * sigma / u[-1] ** gamma, lower=0)


def toggle_data(rng, share, n=2000):
    def positive(mean, sd):
        return mean - sd * special.ndtri(rng.random(n) * special.ndtr(mean / sd))

    a1, a2, b1, b2, mu, sigma, gamma = TOGGLE.values()
    u = v = np.full(n, 10.0)
    for _ in range(300):
        u, v = (
            positive(u + a1 / (1 + v**b1) - 1 - 0.03 * u, 0.5),
            positive(v + a2 / (1 + u**b2) - 1 - 0.03 * v, 0.5),
        )
    y = positive(u + mu, mu * sigma / u**gamma)
    return y + 10 * rng.standard_cauchy(n) * (np.arange(n) < share * n)


def toggle(y):
    with pm.Model() as model:
        free = [pm.Uniform(name, *ends) for name, ends in zip(TOGGLE, TOGGLE_RANGES, strict=True)]
        pm.CustomDist("y", *free, dist=toggle_graph, observed=y)
    return model


def sigmoid_regression(rng, law, n=1000):
    """Return a model of logistic(1 + 2 x) + N(0, 0.2²), whose x has an error of sd 1."""
    first = rng.normal(size=n)
    second = first + rng.normal(size=n)
    seen, true = (first, second) if law is pb.Berkson else (second, first)
    y = special.expit(1 + 2 * true) + 0.2 * rng.normal(size=n)
    with pm.Model() as model:
        line = pm.Normal("intercept", 0, 10) + pm.Normal("slope", 0, 10) * pm.Data("x", seen)
        pm.Normal("y", pt.sigmoid(line), pm.HalfNormal("sigma", 1), observed=y)
    return model
