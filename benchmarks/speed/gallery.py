"""Models in the style of PyMC's example gallery, on simulated data with 3% of wrong responses."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import interpolate, special


def spoil(y, wrong, rng):
    return np.where(rng.random(y.shape) < 0.03, wrong, y)


def varying_slopes(n):
    rng = np.random.default_rng(1)
    county, floor = rng.integers(40, size=n), rng.integers(2, size=n)
    y = rng.normal(1.5, 0.4, 40)[county] + rng.normal(-0.7, 0.3, 40)[county] * floor
    y = spoil(rng.normal(y, 0.7), 12, rng)
    with pm.Model(coords={"county": np.arange(40)}) as model:
        effects = [
            pm.Deterministic(
                name,
                pm.Normal(f"mu_{name}", 0, 5)
                + pm.Exponential(f"sd_{name}", 1) * pm.Normal(f"z_{name}", dims="county"),
                dims="county",
            )
            for name in ("level", "slope")
        ]
        fitted = effects[0][county] + effects[1][county] * pm.Data("floor", floor)
        pm.Normal("y", fitted, pm.Exponential("sigma", 1), observed=y)
    return model


def hierarchical_binomial(n):
    rng = np.random.default_rng(2)
    clinic, dose, trials = rng.integers(25, size=n), rng.normal(size=n), rng.integers(10, 40, n)
    chance = special.expit(rng.normal(-1, 0.6, 25)[clinic] + 0.5 * dose)
    y = spoil(rng.binomial(trials, chance), trials, rng)
    with pm.Model() as model:
        level = pm.Normal("level", pm.Normal("mean", 0, 2), pm.HalfNormal("sd", 1), shape=25)
        chance = pm.math.invlogit(level[clinic] + pm.Normal("slope", 0, 2) * dose)
        pm.Binomial("y", trials, chance, observed=y)
    return model


def league(n):
    rng = np.random.default_rng(3)
    home = rng.integers(12, size=n)
    away = (home + rng.integers(1, 12, n)) % 12
    attack, defence = rng.normal(0, 0.25, (2, 12))
    y = spoil(rng.poisson(np.exp(2.5 + attack[home] - defence[away])), 90, rng)
    with pm.Model() as model:
        attack, defence = (
            pm.Normal(name, 0, pm.HalfNormal(f"sd_{name}", 1), shape=12)
            for name in ("attack", "defence")
        )
        log_rate = pm.Normal("intercept", 3, 1) + attack[home] - defence[away]
        pm.Poisson("y", pm.math.exp(log_rate), observed=y)
    return model


def logistic(n):
    rng = np.random.default_rng(4)
    X = rng.normal(size=(n, 6))
    y = rng.binomial(1, special.expit(X @ np.linspace(-1, 1, 6)))
    with pm.Model() as model:
        log_odds = pm.Normal("intercept", 0, 3) + X @ pm.Normal("beta", 0, 3, shape=6)
        pm.Bernoulli("y", logit_p=log_odds, observed=spoil(y, 1 - y, rng))
    return model


def negative_binomial(n):
    rng = np.random.default_rng(5)
    X = rng.integers(2, size=(n, 3))
    mean = np.exp(0.5 + X @ [1.0, 0.6, -0.4])
    y = spoil(rng.negative_binomial(5, 5 / (5 + mean)), 150, rng)
    with pm.Model() as model:
        log_mean = pm.Normal("intercept", 0, 3) + X @ pm.Normal("beta", 0, 2, shape=3)
        pm.NegativeBinomial("y", pm.math.exp(log_mean), pm.Exponential("alpha", 0.2), observed=y)
    return model


def spline(n):
    rng = np.random.default_rng(6)
    year = np.sort(rng.uniform(800, 2000, n))
    knots = np.r_[[800] * 3, np.linspace(800, 2000, 15), [2000] * 3]
    basis = interpolate.BSpline.design_matrix(year, knots, 3).toarray()
    y = spoil(rng.normal(104 + 4 * np.sin(year / 110), 6), 200, rng)
    with pm.Model() as model:
        weights = pm.Normal("weights", 0, pm.HalfNormal("tau", 5), shape=basis.shape[1])
        mu = pm.Deterministic("mu", pm.Normal("level", 100, 10) + pm.math.dot(basis, weights))
        pm.Normal("y", mu, pm.Exponential("sigma", 0.2), observed=y)
    return model


def heteroscedastic(n):
    rng = np.random.default_rng(7)
    x = rng.uniform(-1, 1, n)
    y = spoil(rng.normal(2 + 3 * x, np.exp(-0.5 + 0.8 * x)), 30, rng)
    with pm.Model() as model:
        mean, spread = pm.Normal("mean", 0, 10, shape=2), pm.Normal("spread", 0, 2, shape=2)
        pm.Normal("y", mean[0] + mean[1] * x, pm.math.exp(spread[0] + spread[1] * x), observed=y)
    return model


def dose_response(n):
    rng = np.random.default_rng(8)
    dose = rng.uniform(0.1, 100, n)
    y = spoil(rng.normal(5 + 40 * dose**1.5 / (20**1.5 + dose**1.5), 3), 120, rng)
    with pm.Model() as model:
        floor, gain = pm.Normal("floor", 0, 20), pm.HalfNormal("gain", 50)
        half, hill = pm.LogNormal("half", 3, 1), pm.LogNormal("hill", 0, 0.5)
        fitted = floor + gain * dose**hill / (half**hill + dose**hill)
        pm.Normal("y", fitted, pm.HalfNormal("sigma", 10), observed=y)
    return model


def mixture(n):
    rng = np.random.default_rng(9)
    part = rng.choice(3, n, p=[0.3, 0.45, 0.25])
    y = rng.normal(np.array([-5, 0, 4])[part], np.array([0.6, 1, 0.8])[part])
    y = spoil(y, rng.uniform(20, 60, n), rng)
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        means = pm.Normal("means", 0, 5, shape=3, transform=ordered, initval=[-4, 0, 4])
        shares, sds = pm.Dirichlet("shares", np.ones(3)), pm.HalfNormal("sds", 2, shape=3)
        pm.NormalMixture("y", shares, means, sds, observed=y)
    return model


def zero_inflated(n):
    rng = np.random.default_rng(10)
    x = rng.normal(size=n)
    y = spoil(rng.poisson(np.exp(1.5 + 0.4 * x)) * (rng.random(n) < 0.7), 80, rng)
    with pm.Model() as model:
        rate = pm.math.exp(pm.Normal("intercept", 0, 3) + pm.Normal("slope", 0, 2) * x)
        pm.ZeroInflatedPoisson("y", pm.Beta("psi", 2, 2), rate, observed=y)
    return model


def survival(n):
    rng = np.random.default_rng(11)
    X, end = rng.normal(size=(n, 2)), rng.uniform(20, 60, n)
    time = spoil(np.exp(3 + X @ [0.4, -0.3]) * rng.weibull(2.5, n), 0.01, rng)
    with pm.Model() as model:
        scale = pm.math.exp(pm.Normal("intercept", 4, 3) + X @ pm.Normal("beta", 0, 2, shape=2))
        lifetime = pm.Weibull.dist(pm.Exponential("shape", 1), scale)
        pm.Censored("y", lifetime, lower=None, upper=end, observed=np.minimum(time, end))
    return model


def epidemic(n):
    """An SIR model in 60 Euler steps, whose share of infected is measured n times."""
    rng = np.random.default_rng(12)

    def step(susceptible, infected, contact, recovery):
        new = contact * susceptible * infected
        return susceptible - new, infected + new - recovery * infected

    state, path = (0.99, 0.01), []
    for _ in range(60):
        state = step(*state, 0.4, 0.12)
        path.append(state[1])
    day = rng.integers(60, size=n)
    y = spoil(np.array(path)[day] * rng.lognormal(0, 0.15, n), 1e-5, rng)
    with pm.Model() as model:
        rates = [pm.LogNormal("contact", -1, 0.5), pm.LogNormal("recovery", -2, 0.5)]
        start = [pt.constant(x, dtype="float64") for x in (0.99, 0.01)]
        _, infected = pytensor.scan(
            step, outputs_info=start, non_sequences=rates, n_steps=60, return_updates=False
        )
        pm.LogNormal("y", pt.log(infected[day]), pm.HalfNormal("sigma", 1), observed=y)
    return model


def ordinal(n):
    rng = np.random.default_rng(13)
    x = rng.normal(size=n)
    y = spoil(np.digitize(1.5 * x + rng.logistic(size=n), [-2, -0.5, 1, 2.5]), 4, rng)
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        cuts = pm.Normal("cuts", [-2, -1, 1, 2], 3, transform=ordered)
        pm.OrderedLogistic("y", pm.Normal("slope", 0, 3) * x, cuts, observed=y, compute_p=False)
    return model
