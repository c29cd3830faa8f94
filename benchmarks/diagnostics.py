"""Scores, influence and decisions against exact refits."""

import warnings
from functools import partial

import arviz as az
import numpy as np
import pymc as pm
from scipy import special, stats

import pymc_postbayes as pb
from benchmarks.common import design, flat_draws, header, regression, row

sample = partial(pb.sample, random_seed=1)
bootstrap = partial(pb.sample_bootstrap, random_seed=1, progressbar=False)
FITS = {
    "Bayes": partial(sample, loss=pb.LogLoss()),
    "WSM": partial(sample, loss=pb.WSM()),
    "MMD bootstrap": partial(bootstrap, loss=pb.MMD()),
}


def data(rng, n, p, shift=0.0):
    X = design(rng, n, p)
    y = X.sum(axis=1) + rng.normal(size=n)
    y[: n // 10] += shift
    return X, y


def known_noise(X, y):
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Normal("beta", 0, 10, shape=X.shape[1]), 1, observed=y)
    return model


def accuracy(options):
    conjugate_loo()
    calibrated_loo()
    ranking(min(options.sets, 100))
    influence()
    newsvendor(min(options.sets, 100))


def conjugate_loo():
    X, y = data(np.random.default_rng(1), 50, 3)
    model = known_noise(X, y)
    header("Rate", "Exact refits", "pb.loo, mean ± sd of 10 seeds", "az.loo", "pb.loo − az.loo")
    for rate in (0.25, 1.0):
        exact = 0
        for i, x in enumerate(X):
            others = np.arange(len(y)) != i
            covariance = np.linalg.inv(rate * X[others].T @ X[others] + np.eye(3) / 100)
            mean = x @ covariance @ X[others].T @ y[others] * rate
            exact += stats.norm(mean, np.sqrt(1 + x @ covariance @ x)).logpdf(y[i])
        found = []
        for seed in range(10):
            fit = pb.sample(model=model, loss=pb.LogLoss(), learning_rate=rate, random_seed=seed)
            found.append(pb.loo(fit, model=model).elpd)
        mean = fit.posterior["beta"].values @ X.T
        fit["log_likelihood"] = az.dict_to_dataset({"y": stats.norm(mean).logpdf(y)})
        with warnings.catch_warnings(action="ignore"):
            plain = az.loo(fit).elpd
        ours = f"{np.mean(found):.2f} ± {np.std(found, ddof=1):.2f}"
        row(rate, f"{exact:.2f}", ours, f"{plain:.2f}", f"{found[-1] - plain:.1g}")


def calibrated_loo():
    """Refits repeat the pilot and the calibration, which pb.loo holds fixed."""
    X, y = data(np.random.default_rng(2), 40, 3, shift=10)
    model, clean = regression(X, y), range(4, 40)
    header("Log score of the 36 clean rows of 40", "Refits", "pb.loo", "In sample")

    def score(fit, i):
        draws = flat_draws(fit)
        return special.logsumexp(
            stats.norm(draws["beta"] @ X[i], draws["sigma"]).logpdf(y[i]), b=1 / len(draws["sigma"])
        )

    for name, fitter in FITS.items():
        fit, without = fitter(model=model), 1 - np.eye(40)
        exact = sum(score(fitter(250, model=model, frequency_weights=without[i]), i) for i in clean)
        found = pb.loo(fit, model=model, refit=True).elpd_i[4:].sum()
        row(name, f"{exact:.1f}", f"{found:.1f}", f"{sum(score(fit, i) for i in clean):.1f}")


def ranking(n_sets):
    header(
        f"Of {n_sets} regressions, 100 × 4",
        "WSM first",
        "WSM clearly better",
        "No clear difference",
        "WSM first by CRPS",
        "WSM first by total log score",
    )
    for title, shift in [("10% shifted by 10 sds", 10), ("10% by 5 sds", 5), ("Clean", 0)]:
        counts = np.zeros(5, int)
        for seed in range(n_sets):
            model = regression(*data(np.random.default_rng([shift, seed]), 100, 4, shift))
            fits = {name: FITS[name](250, model=model) for name in ("Bayes", "WSM")}
            table = pb.compare(fits, model=model)
            counts += [
                table.best == "WSM",
                table.best == "WSM" and table.is_clear,
                not table.is_clear,
                table.scores["crps"].idxmin() == "WSM",
                table.scores["log_score"].idxmax() == "WSM",
            ]
        row(title, *counts)


def influence():
    X, y = data(np.random.default_rng(3), 50, 2)
    model, residuals = known_noise(X, y), [2, 4, 10, 100, 1e4]
    header("KL (refit) at a residual of", *(f"{each:g}" for each in residuals))
    for name, fitter in (FITS | {"MMD": partial(sample, loss=pb.MMD())}).items():
        fit, values = fitter(5000, model=model), X[0].sum() + np.array(residuals)
        curve, cells = pb.influence(fit, model=model, row=0, values=values)["kl"].values, []
        for value, found in zip(values, curve, strict=True):
            refit = fitter(5000, model=known_noise(X, np.append(value, y[1:])))
            before, after = (flat_draws(each)["beta"] for each in (fit, refit))
            first, second = (
                stats.multivariate_normal(x.mean(axis=0), np.cov(x.T)) for x in (before, after)
            )
            cells.append(
                f"{found:.3g} ({np.mean(first.logpdf(before) - second.logpdf(before)):.3g})"
            )
        row(name, *cells)


def newsvendor(n_sets):
    """Demand is N(25, 5²), of which 20 days are seen. Outliers are N(75, 5²)."""
    import cvxpy as cp

    def cost(order, demand):
        return 3 * cp.pos(order - demand) + 8 * cp.pos(demand - order)

    def expected_cost(order):
        z = (order - 25) / 5
        return 5 * (3 * z + 11 * (stats.norm.pdf(z) - z * stats.norm.sf(z)))

    rules = [("Bayes", "mmd", 0), ("Bayes", "kl", "auto")]
    rules += [("WSM", "mmd", 0), ("WSM", "kl", "auto"), ("WSM", "mmd", "auto")]
    rules += [("MMD bootstrap", "mmd", "auto")]
    costs, gaps = np.empty((2, len(rules), n_sets)), np.empty((2, len(rules), n_sets))
    for j, seed in np.ndindex(2, n_sets):
        y = np.random.default_rng(seed).normal(25, 5, 20) + 50 * (np.arange(20) < 2 * j)
        with pm.Model():
            pm.Normal("y", pm.Normal("mu", 0, 100), pm.HalfNormal("sigma", 50), observed=y)
            fits = {name: fitter(100) for name, fitter in FITS.items()}
            for k, (name, ball, radius) in enumerate(rules):
                options = {"ball": ball, "radius": radius, "random_seed": seed}
                found = pb.decide(fits[name], cost, cp.Variable(nonneg=True), **options)
                costs[j, k, seed], gaps[j, k, seed] = expected_cost(found.x), abs(found.gap)
    header("Fit", "Ball", "Cost, clean", "Cost, 10% outliers", "Sets won from Bayes", "Largest gap")
    for k, (name, ball, radius) in enumerate(rules):
        means = (f"{x.mean():.1f} ± {x.std() / np.sqrt(n_sets):.1f}" for x in costs[:, k])
        wins = f"{np.sum(costs[1, k] < costs[1, 0])} of {n_sets}"
        row(name, ball.upper() if radius else "none", *means, wins, f"{gaps[:, k].max():.0e}")
