"""Data sets and reference values that the tests of the Gaussian processes share."""

import json
from pathlib import Path

import numpy as np
import pymc as pm

import pymc_postbayes as pb

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())
KERNELS = {
    "expquad": pm.gp.cov.ExpQuad,
    "matern52": pm.gp.cov.Matern52,
    "matern32": pm.gp.cov.Matern32,
    "matern12": pm.gp.cov.Matern12,
}
GRID = np.linspace(-1.6, 1.6, 150)


def trend(x):
    return x + 0.3 * np.sin(5 * x)


def curve(seed, function=trend, n=200, sd=0.05):
    """Return sorted inputs, evenly spaced if the seed is even, a response and the generator."""
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(-1.7, 1.7, n)) if seed % 2 else np.linspace(-1.7, 1.7, n)
    return x, function(x) + rng.normal(0, sd, n), rng


def contaminated(seed=0, n=60):
    x, y, _ = curve(seed, n=n)
    y[[7, 31]] += 4
    return x, y


def error(fit, function=trend):
    return np.abs(fit.predict(GRID)[0] - function(GRID)).mean()


def rejected(fit):
    return np.flatnonzero(np.asarray(fit.weights) < 0.5).tolist()


def reference_kernel(case):
    return case["kernel_variance"] * KERNELS[case["kernel"]](2, ls=case["lengthscales"])


def reference_fit(case, y=REFERENCE["y"], **options):
    settings = {
        "mean_func": case["prior_mean"],
        "weight": pb.weights.IMQ(case["prior_mean"], case["c"]),
        "sigma": np.sqrt(case["noise_variance"]),
        "fixed": True,
    }
    return pb.gp.fit(REFERENCE["X"], y, reference_kernel(case), **settings | options)
