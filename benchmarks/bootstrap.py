"""The posterior bootstrap, beside statsmodels' robust errors."""

import time
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import statsmodels.api as sm

import pymc_postbayes as pb
from benchmarks.common import design, flat_draws, header, regression, row

bootstrap = partial(pb.sample_bootstrap, random_seed=1, progressbar=False)


def heteroscedastic(rng, n, is_clustered=False):
    X, cluster = design(rng, n, 3), np.arange(n) // 10
    noise = (0.5 + np.abs(X[:, 1])) * rng.normal(size=n)
    if is_clustered:
        X[:, 2] = rng.normal(size=n // 10)[cluster]
        noise += 1.5 * rng.normal(size=n // 10)[cluster]
    return X, X.sum(axis=1) + noise, cluster if is_clustered else None


def spans(values):
    return f"{np.min(values):.2f}–{np.max(values):.2f}"


def sandwiches(options):
    header("n = 2000", "sd ÷ statsmodels' robust error", "Bootstrap covers", "Bayes covers")
    for title, is_clustered in (("Heteroscedastic", False), ("200 clusters as well", True)):
        ratios, covered, plain = [], [], []
        for seed in range(options.sets):
            X, y, groups = heteroscedastic(np.random.default_rng(seed), 2000, is_clustered)
            fit = bootstrap(125, model=regression(X, y), groups=groups, random_seed=seed)
            beta, peer = flat_draws(fit)["beta"], sm.OLS(y, X)
            kind = ("cluster", {"groups": groups}) if is_clustered else ("HC0", None)
            ratios.append(beta.std(axis=0) / peer.fit(cov_type=kind[0], cov_kwds=kind[1]).bse)
            covered.append(np.abs((beta < 1).mean(axis=0) - 0.5) < 0.45)
            plain.append(np.prod(peer.fit().conf_int(0.1) - 1, axis=1) < 0)
        row(title, *(spans(np.mean(x, axis=0)) for x in (ratios, covered, plain)))


def pinball(X, y, level):
    with pm.Model() as model:
        fitted = X @ pm.Normal("beta", 0, 100, shape=X.shape[1])
        pb.Potential("y", observed=y, loss=lambda y: (y - fitted) * (level - (y < fitted)))
    return model


def quantiles():
    X, y, _ = heteroscedastic(np.random.default_rng(0), 2000)
    header("Quantile", "Mean − statsmodels' estimate, in its errors", "sd ÷ its error", "Time, s")
    for level in (0.1, 0.5, 0.9):
        began = time.perf_counter()
        beta = flat_draws(bootstrap(250, model=pinball(X, y, level)))["beta"]
        elapsed, peer = time.perf_counter() - began, sm.QuantReg(y, X).fit(level)
        shifts = np.abs(beta.mean(axis=0) - peer.params) / peer.bse
        row(level, spans(shifts), spans(beta.std(axis=0) / peer.bse), f"{elapsed:.1f}")


def convergence():
    X, y, _ = heteroscedastic(np.random.default_rng(0), 500)
    model = regression(X, y + 20 * (np.arange(500) < 50))
    with pm.Model() as huber:
        fitted = X @ pm.Normal("beta", 0, 100, shape=3)
        pb.Potential("y", observed=y, loss=lambda y: pt.sqrt(1 + (y - fitted) ** 2))
    losses = [pb.LogLoss(), pb.WSM(), pb.MMD(), pb.MMD("laplace"), pb.DensityPower(), pb.KSD()]
    cases = [(f"`{loss}`".split("(")[0] + "`", model, loss) for loss in losses]
    cases[3] = ("`MMD`, Laplace kernel", *cases[3][1:])
    cases += [("Pseudo-Huber", huber, None), ("Quantile", pinball(X, y, 0.8), None)]
    header("Loss", "Largest move of 20 draws at `tolerance=1e-5`, in sds")
    for title, model, loss in cases:
        loose, tight = (
            flat_draws(bootstrap(5, model=model, loss=loss, **given))
            for given in ({}, {"tolerance": 1e-5})
        )
        moves = [np.max(np.abs(loose[name] - x) / x.std(axis=0)) for name, x in tight.items()]
        row(title, f"{max(moves):.4f}")


def accuracy(options):
    convergence()
    quantiles()
    sandwiches(options)
