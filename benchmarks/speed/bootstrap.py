"""The posterior bootstrap, beside NUTS, loops of weighted refits, and ABC.

Each side gives 4000 draws, or 1000 beside a loop or ABC. NUTS's are not independent.
"""

from functools import partial

import numpy as np
import pymc as pm
from scipy import special

import pymc_postbayes as pb
from benchmarks.common import design, regression
from benchmarks.simulators import g_and_k, g_and_k_data, sigmoid_regression, wasserstein_abc
from benchmarks.speed.case import Case

bootstrap = partial(pb.sample_bootstrap, random_seed=1, progressbar=False)
nuts = partial(pm.sample, chains=4, random_seed=1, quiet=True, compute_convergence_checks=False)


def logistic(n):
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(11)
    X = design(rng, n, 10)
    y = rng.random(n) < special.expit(X @ rng.normal(0, 0.3, 10))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", 0, 10, shape=10), observed=y)

    def refits():
        peer = LogisticRegression(alpha=0.01, warm_start=True)
        return [peer.fit(X[:, 1:], y, rng.exponential(size=n)).coef_ for _ in range(1000)]

    return partial(bootstrap, 250, model=model), refits


def clustered(n):
    from sklearn.linear_model import LinearRegression

    rng, cluster = np.random.default_rng(12), np.arange(n) // 5
    X = design(rng, n, 4)
    y = X.sum(axis=1) + rng.normal(size=n) + rng.normal(size=n // 5)[cluster]

    def refits():
        weights = (rng.exponential(size=n // 5)[cluster] for _ in range(1000))
        return [LinearRegression().fit(X[:, 1:], y, each).coef_ for each in weights]

    return partial(bootstrap, 250, model=regression(X, y), groups=cluster), refits


def contaminated(loss, n):
    rng = np.random.default_rng(13)
    X = design(rng, n, 5)
    y = X.sum(axis=1) + rng.normal(size=n) + 15 * (rng.random(n) < 0.08)
    heavy = regression(X, y, pm.StudentT, nu=3)
    return partial(bootstrap, model=regression(X, y), loss=loss), partial(nuts, model=heavy)


def mixture(n):
    rng = np.random.default_rng(14)
    component = rng.choice(3, n, p=[0.35, 0.4, 0.25])
    y = rng.normal(np.array([-3, 1, 6])[component], np.array([0.8, 1, 1.3])[component])
    with pm.Model() as model:
        ordered = {"transform": pm.distributions.transforms.ordered, "initval": [-4, 0, 4]}
        mu, sigma = pm.Normal("mu", 0, 10, shape=3, **ordered), pm.LogNormal("sigma", shape=3)
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(3)), mu, sigma, observed=y)
    return partial(bootstrap, model=model), partial(nuts, model=model)


def simulator(is_black_box, n):
    y = g_and_k_data(np.random.default_rng(15), 0.05, n)
    ours = partial(bootstrap, 250, model=g_and_k(y, is_black_box), loss=pb.MMD())
    return ours, wasserstein_abc(y, 500) if is_black_box else None


def measured(law, n):
    """The peer gives each row's true covariate a latent variable, and is not robust."""
    model = sigmoid_regression(np.random.default_rng(16), law, n)
    seen, y = model["x"].get_value(), model.rvs_to_values[model["y"]].data
    with pm.Model() as latent:
        if law is pb.Berkson:
            true = pm.Normal("true", seen, 1)
        else:
            true = pm.Normal("true", pm.Normal("mean", 0, 5), pm.HalfNormal("sd", 5), shape=n)
            pm.Normal("x", true, 1, observed=seen)
        line = pm.Normal("intercept", 0, 10) + pm.Normal("slope", 0, 10) * true
        pm.Normal("y", pm.math.sigmoid(line), pm.HalfNormal("sigma", 1), observed=y)
    error = {"x": law(pm.Normal.dist(0, 1))}
    ours = partial(bootstrap, model=model, loss=pb.MMD(), measurement_error=error)
    return ours, partial(nuts, model=latent)


REFITS, HEAVY, LATENT = "scikit-learn refits", "`pm.sample`, Student t", "`pm.sample`, latent x"
CASES = [
    Case("Bootstrap, logistic regression", REFITS, logistic, 100, 1000),
    Case("Bootstrap, regression with `groups`", REFITS, clustered, 100, 1000),
    Case("Bootstrap, regression, `WSM`", HEAVY, partial(contaminated, pb.WSM()), 50, 300),
    Case("Bootstrap, regression, `MMD`", HEAVY, partial(contaminated, pb.MMD()), 50, 300),
    Case("Bootstrap, mixture of three Normals", "`pm.sample`", mixture, 150, 300),
    Case("Bootstrap, g-and-k as a `CustomDist`", "", partial(simulator, False), 200, 5000),
    Case(
        "Bootstrap, g-and-k as a `Simulator`", "`pm.sample_smc`", partial(simulator, True), 100, 200
    ),
    Case("Bootstrap, Berkson error, `MMD`", LATENT, partial(measured, pb.Berkson), 60, 150),
    Case("Bootstrap, classical error, `MMD`", LATENT, partial(measured, pb.Classical), 60, 150),
]
