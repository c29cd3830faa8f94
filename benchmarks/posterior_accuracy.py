"""Error and coverage of the defaults over simulated data sets, against fits to the clean rows."""

import logging
import multiprocessing
import re
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import statsmodels.api as sm
from scipy import stats
from threadpoolctl import threadpool_limits

import pymc_postbayes as pb
from benchmarks.common import design, flat_draws, header, random_intercepts, regression, row

# Each case returns a model, the true values, and the standard fit to the clean rows.


def normal(rng, share=0.0, shift=10.0, n=200, leverage=False, rare_level=False, noise=None):
    X, beta = design(rng, n, 4), np.ones(4)
    if rare_level:
        X[:, 3], beta[3] = np.arange(n) >= n - 3, 10
    y, k = X @ beta + (noise or np.random.Generator.normal)(rng, size=n), int(share * n)
    (X[:, 1] if leverage else y)[:k] += shift
    clean = sm.OLS(y[k:], X[k:]).fit()
    truth = {"beta": beta} if noise else {"beta": beta, "sigma": 1}
    return regression(X, y), truth, {"beta": clean.params, "sigma": np.sqrt(clean.scale)}


def gamma(rng, share=0.0, n=200):
    X, beta, k = design(rng, n, 2), np.array([1, 0.5]), int(share * n)
    y = rng.gamma(3, np.exp(X @ beta) / 3) * np.where(np.arange(n) < k, 1000, 1)
    with pm.Model() as model:
        shape = pm.HalfNormal("shape", 20)
        pm.Gamma("y", shape, shape / pt.exp(X @ pm.Normal("beta", 0, 10, shape=2)), observed=y)
    clean = sm.GLM(y[k:], X[k:], sm.families.Gamma(sm.families.links.Log())).fit()
    estimates = {"beta": clean.params, "shape": stats.gamma.fit(y[k:] / clean.mu, floc=0)[0]}
    return model, {"beta": beta, "shape": 3}, estimates


def poisson(rng, share=0.0, n=200):
    X, beta, k = design(rng, n, 2), np.array([1, 0.5]), int(share * n)
    mean = np.exp(X @ beta)
    y = rng.poisson(mean) + np.ceil(10 * np.sqrt(mean)).astype(int) * (np.arange(n) < k)
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(X @ pm.Normal("beta", 0, 10, shape=2)), observed=y)
    return model, {"beta": beta}, {"beta": sm.GLM(y[k:], X[k:], sm.families.Poisson()).fit().params}


def grouped(rng, share=0.0, n_groups=20, n=200):
    group, x, k = rng.permutation(n) % n_groups, rng.normal(size=n), int(share * n)
    effect = 1 + rng.normal(size=n_groups)
    y = effect[group] + 2 * x + rng.normal(size=n) + 10 * (np.arange(n) < k)
    clean = sm.MixedLM(y[k:], sm.add_constant(x[k:]), group[k:]).fit()
    effects = clean.params[0] + np.array(
        [np.sum(clean.random_effects.get(g, 0)) for g in range(n_groups)]
    )
    scales = {"sigma": np.sqrt(clean.scale), "tau": np.sqrt(clean.cov_re[0, 0])}
    standard = {"slope": clean.params[1], "mean": clean.params[0], "effect": effects, **scales}
    truth = {"slope": 2, "mean": 1, "sigma": 1, "tau": 1, "effect": effect}
    return random_intercepts(group, x, y, n_groups), truth, standard


def grouped_counts(rng, share=0.0, n=200):
    group, x, k = rng.permutation(n) % 20, rng.normal(size=n), int(share * n)
    effect = rng.normal(1.5, 0.5, 20)
    y = rng.poisson(np.exp(effect[group] + 0.4 * x)) + 100 * (np.arange(n) < k)
    with pm.Model() as model:
        level = pm.Normal("effect", pm.Normal("mean", 0, 10), pm.HalfNormal("tau", 2), shape=20)
        pm.Poisson("y", pt.exp(level[group] + pm.Normal("slope", 0, 10) * x), observed=y)
    dummies = np.column_stack([x, group[:, None] == np.arange(20)])[k:]
    slope, *levels = sm.GLM(y[k:], dummies, sm.families.Poisson()).fit().params
    standard = {"slope": slope, "mean": np.mean(levels), "tau": np.std(levels), "effect": levels}
    truth = {"slope": 0.4, "mean": 1.5, "tau": 0.5, "effect": effect}
    return model, truth, standard


def sampled(model, loss):
    return flat_draws(pb.sample(500, model=model, loss=loss, random_seed=0, quiet=True))


def resampled(model, loss):
    options = {"random_seed": 0, "cores": 1, "progressbar": False}
    return flat_draws(pb.sample_bootstrap(250, model=model, loss=loss, **options))


WSM, MMD, TEN = pb.WSM(), pb.MMD(), {"share": 0.1}
CASES = [
    ("Normal, clean", normal, sampled, WSM),
    ("Normal, 10% at +10σ", partial(normal, **TEN), sampled, WSM),
    ("Normal, 10% at +10⁶σ", partial(normal, **TEN, shift=1e6), sampled, WSM),
    ("Normal, 30% at +10σ", partial(normal, share=0.3), sampled, WSM),
    ("Normal, 10% with x off by 10", partial(normal, **TEN, leverage=True), sampled, WSM),
    (
        "Normal, 10% at +10σ, a level of 3 rows",
        partial(normal, **TEN, rare_level=True),
        sampled,
        WSM,
    ),
    ("Normal, n = 20, 10% at +10σ", partial(normal, **TEN, n=20), sampled, WSM),
    ("Normal, 10% at +5σ", partial(normal, **TEN, shift=5), sampled, WSM),
    (
        "Normal, clean t₃ noise",
        partial(normal, noise=partial(np.random.Generator.standard_t, df=3)),
        sampled,
        WSM,
    ),
    ("Normal, 10% at +10σ, MMD", partial(normal, **TEN), sampled, MMD),
    ("Normal, 10% at +10σ, WSM bootstrap", partial(normal, **TEN), resampled, WSM),
    ("Normal, 10% at +10σ, MMD bootstrap", partial(normal, **TEN), resampled, MMD),
    ("Gamma, clean", gamma, sampled, WSM),
    ("Gamma, 10% times 1000", partial(gamma, **TEN), sampled, WSM),
    ("Poisson, clean", poisson, sampled, WSM),
    ("Poisson, 10% at +10σ", partial(poisson, **TEN), sampled, WSM),
    ("20 groups of 10, clean", grouped, sampled, WSM),
    ("20 groups of 10, 10% at +10σ", partial(grouped, **TEN), sampled, WSM),
    ("50 groups of 4, clean", partial(grouped, n_groups=50), sampled, WSM),
    ("50 groups of 4, 10% at +10σ", partial(grouped, **TEN, n_groups=50), sampled, WSM),
    ("Poisson in 20 groups of 10, 10% at +100", partial(grouped_counts, **TEN), sampled, WSM),
]


def score(case, seed):
    """Return, for each variable, whether it was covered, our error and the standard fit's."""
    _, generate, draw, loss = CASES[case]
    model, truth, standard = generate(np.random.default_rng([seed, 2027]))
    draws, scores = draw(model, loss), {}
    for name, value in truth.items():
        low, high = np.quantile(draws[name], [0.05, 0.95], axis=0)
        scores[name] = [
            (low < value) & (value < high),
            draws[name].mean(0) - value,
            standard[name] - value,
        ]
    return scores


def quieten():
    threadpool_limits(1)
    warnings.simplefilter("ignore")
    logging.getLogger("pymc").setLevel(logging.ERROR)


def span(values):
    low, high = f"{np.min(values):.2f}", f"{np.max(values):.2f}"
    return low if low == high else f"{low}–{high}"


def accuracy(options):
    header("Data", "90% intervals cover", "Error ÷ the standard fit's", "Mean of σ̂ ÷ σ")
    with ProcessPoolExecutor(None, multiprocessing.get_context("spawn"), quieten) as pool:
        for case, (title, *_) in enumerate(CASES):
            if not re.search(options.match, title):
                continue
            scores = list(pool.map(partial(score, case), range(options.sets), chunksize=5))
            coverage, ratios, bias = [], [], ""
            for name in scores[0]:
                covered, ours, theirs = np.moveaxis(
                    np.array([each[name] for each in scores], float), 1, 0
                )
                axis = None if name == "effect" else 0
                coverage.append(f"{name} {span(covered.mean(axis))}")
                ratios.append(
                    f"{name} {span(np.sqrt((ours**2).mean(axis) / (theirs**2).mean(axis)))}"
                )
                bias = f"{1 + ours.mean():.3f}" if name == "sigma" else bias
            row(title, ", ".join(coverage), ", ".join(ratios), bias)
