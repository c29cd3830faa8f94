"""Models and measurements that several test modules share."""

from functools import partial

import numpy as np
import pymc as pm

import pymc_postbayes as pb
from pymc_postbayes.model.observations import build_posterior, with_losses

sample = partial(pb.sample, random_seed=1, progressbar=False)
bootstrap = partial(pb.sample_bootstrap, random_seed=1, progressbar=False)


def regression_data(rng, n=200, p=4, shift=0.0, share=0.1):
    """Return X and y with unit coefficients and noise, the first rows being shifted."""
    X = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])
    y = X.sum(axis=1) + rng.normal(size=n)
    y[: int(share * n)] += shift
    return X, y


def regression(X, y, unit=1.0, offset=0.0):
    """Return a linear model with vague priors, for a response in any units."""
    with pm.Model() as model:
        centre = offset * (np.arange(X.shape[1]) == 0)
        beta = pm.Normal("beta", centre, 100 * unit)
        pm.Normal("y", X @ beta, pm.HalfNormal("sigma", 50 * unit), observed=unit * y + offset)
    return model


def mean_model(x):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), 1, observed=x)
    return model


def draws(fit, name):
    values = fit.posterior[name].values
    return values.reshape(-1, *values.shape[2:])


def method(fit):
    return fit.posterior.attrs["inference_method"]


def logp(model, **point):
    return float(model.compile_logp(mode="FAST_COMPILE")(point))


def loss_rows(model, name="y", **point):
    """Return rate × loss for each row, from the model's Potential."""
    [rows] = model.replace_rvs_by_values([model[f"{name}_loss"]])
    options = {"inputs": model.value_vars, "mode": "FAST_COMPILE", "on_unused_input": "ignore"}
    return -model.compile_fn(rows, **options)(point)


def posterior_of(model, loss, counts=None):
    return build_posterior(model, with_losses(model, loss, None, counts))


def laplace(model, loss, counts=None):
    """Return each variable's mode and sd in unconstrained units, with no compiling for NUTS."""
    posterior = posterior_of(model, loss, counts)
    objective, blocks = posterior.objective(), posterior.parameters.blocks
    moving = np.concatenate([b.index for b in blocks if b not in posterior.hierarchy.scales])
    mode = objective.descend(posterior.start, moving).theta[0]
    sd = np.zeros_like(mode)
    sd[moving] = np.sqrt(np.diag(np.linalg.inv(objective.hessian(mode)[np.ix_(moving, moving)])))
    return {block.name: (block.take(mode), block.take(sd)) for block in blocks}


def assert_recovers(fit, largest_sd, **truth):
    """Check that each truth is within four sds of the mean, and that the sds are informative."""
    for name, value in truth.items():
        mean, sd = (
            fit[name]
            if isinstance(fit, dict)
            else (f(draws(fit, name), 0) for f in (np.mean, np.std))
        )
        assert np.all(np.abs(mean - value) < 4 * sd), (name, mean, sd)
        assert np.all(sd < largest_sd), (name, sd)


def assert_same_law(first, second, effective_draws=1000):
    """Compare means and sds of two samples, to four standard errors."""
    error = 4 * np.sqrt(2 / effective_draws)
    np.testing.assert_array_less(np.abs(first.mean(0) - second.mean(0)), error * first.std(0))
    np.testing.assert_allclose(first.std(0), second.std(0), rtol=error * 0.75)
