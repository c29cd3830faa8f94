"""Models and table printing that the benchmarks share."""

import numpy as np
import pymc as pm


def design(rng, n, p):
    X = rng.normal(size=(n, p))
    X[:, 0] = 1
    return X


def regression(X, y, family=pm.Normal, **shape):
    with pm.Model() as model:
        beta, sigma = pm.Normal("beta", 0, 100, shape=X.shape[1]), pm.HalfNormal("sigma", 50)
        family("y", mu=X @ beta, sigma=sigma, observed=y, **shape)
    return model


def random_intercepts(group, x, y, n_groups):
    with pm.Model() as model:
        mean, tau = pm.Normal("mean", 0, 100), pm.HalfNormal("tau", 10)
        effect = pm.Normal("effect", mean, tau, shape=n_groups)
        fitted = effect[group] + pm.Normal("slope", 0, 100) * x
        pm.Normal("y", fitted, pm.HalfNormal("sigma", 10), observed=y)
    return model


def flat_draws(fit):
    return {name: np.concatenate(values.values) for name, values in fit.posterior.data_vars.items()}


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
