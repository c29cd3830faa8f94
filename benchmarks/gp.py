"""Robust Gaussian processes: the published regression table, hard shapes, and many rows."""

import numpy as np

import pymc_postbayes as pb
from benchmarks.common import header, row

TABLES = ["Boston", "Energy", "Yacht"]
OUTLIERS = ["none", "focused", "asymmetric", "uniform"]


def table(name, folder):
    if name == "Synthetic":
        rng, x = np.random.default_rng(321), np.linspace(0, 20, 300)[:, None]
        root = np.linalg.cholesky(np.exp(-((x - x.T) ** 2) / 2) + 1e-8 * np.eye(300))
        return x, root @ rng.normal(size=300) + rng.normal(0, 0.1, 300)
    values = np.loadtxt(folder / f"{name.lower()}.csv", delimiter=",", skiprows=1)
    values = (values - values.mean(0)) / (values.std(0) + 1e-6)
    return values[:, :-1], values[:, -1]


def mad(values):
    return np.median(np.abs(values - np.median(values, axis=0)), axis=0)


def split(name, outliers, seed, folder):
    """Follow Altamirano, Briol and Knoblauch: hold out a clean tenth, and corrupt the rest."""
    rng, (X, y) = np.random.default_rng(20220722 + seed), table(name, folder)
    test, train = np.split(rng.permutation(len(y)), [round(len(y) / 10)])
    held_out, X, y = (X[test], y[test]), X[train], y[train]
    (n, width), sd = X.shape, y.std()
    share = 0.2 if (name, outliers) == ("Synthetic", "asymmetric") else 0.1
    bad = rng.permutation(n)[: int(share * n) * (outliers != "none")]
    if outliers == "focused":
        middle = np.argsort(X, axis=0, kind="stable")[n // 2]
        scatter = 0.1 * width * mad(X) * (rng.random((len(bad), width)) - 0.5)
        X[bad] = X[middle, np.arange(width)] + scatter
        y[bad] = np.median(y[middle]) - 3 * sd - 0.1 * mad(y) * rng.random(len(bad))
    else:
        signs = rng.choice([-1, 1], len(bad) if outliers == "uniform" else None)
        y[bad] += signs * rng.uniform(3 * sd, 9 * sd, len(bad))
    return X, y, bad, held_out


def score(fit, X, y):
    mean, variance = fit.predict(X, pred_noise=True)
    return np.abs(mean - y).mean(), np.mean(np.abs(mean - y) < 1.96 * np.sqrt(variance))


def available(options):
    if options.data is None:
        print(f"\nSkipped without --data: {', '.join(TABLES)}.")
    return TABLES if options.data else []


def accuracy(options):
    names, splits = ["Synthetic", *available(options)], min(options.sets, 10)
    print(f"\nMean absolute error on held-out rows, over {splits} splits.")
    titles = "Ordinary GP", "Published", "Default", "Oracle", "Default ÷ oracle", "95% coverage"
    header("Data", "Outliers", *titles)
    for name in names:
        for outliers in OUTLIERS:
            scores = []
            for seed in range(splits):
                X, y, bad, held_out = split(name, outliers, seed, options.data)
                fits = (
                    pb.gp.fit(X, y, weight=None),
                    pb.gp.fit(X, y, weight="imq", mean_func=0),
                    pb.gp.fit(X, y),
                    pb.gp.fit(np.delete(X, bad, axis=0), np.delete(y, bad), weight=None),
                )
                scores.append([score(fit, *held_out) for fit in fits])
            errors, coverage = np.mean(scores, axis=0).T
            summary = f"{errors[2] / errors[3]:.2f}", f"{coverage[2]:.3f}"
            row(name, outliers, *(f"{error:.3f}" for error in errors), *summary)
    shapes(min(options.sets, 40))
    sparse()


def shapes(sets):
    def trend(x):
        return x + 0.3 * np.sin(5 * x)

    def peak(x):
        return np.sin(x) + 3 * np.exp(-((x - 0.3) ** 2) / (2 * 0.06**2))

    def spike(x):
        return np.sin(x) + 3 * np.exp(-((x - 0.3) ** 2) / (2 * 0.03**2))

    cases = {
        "Trend": (trend, lambda rng: [], 0),
        "Exponential growth": (lambda x: np.exp(3 * x), lambda rng: [], 0),
        "Sharp peak": (peak, lambda rng: [], 0),
        "Narrow peak, 10% of rows + 3": (spike, lambda rng: rng.permutation(200)[:20], 3),
        "Trend, 10 adjacent rows + 3": (trend, lambda rng: rng.integers(190) + np.arange(10), 3),
        "Trend, 30% of rows + 5": (trend, lambda rng: rng.permutation(200)[:60], 5),
        "Trend, 10% of rows + 6σ": (trend, lambda rng: rng.permutation(200)[:20], 0.3),
    }
    print(f"\nCurves of 200 rows with noise sd 0.05, over {sets} data sets.")
    header("Case", "Error ÷ oracle's", "Good rows rejected, per set", "Outliers rejected")
    grid = np.linspace(-1.6, 1.6, 400)
    for title, (function, choose, shift) in cases.items():
        results = []
        for rng in map(np.random.default_rng, range(1000, 1000 + sets)):
            x, is_bad = np.sort(rng.uniform(-1.7, 1.7, 200)), np.isin(np.arange(200), choose(rng))
            y = function(x) + rng.normal(0, 0.05, 200) + shift * is_bad
            fits = pb.gp.fit(x, y), pb.gp.fit(x[~is_bad], y[~is_bad], weight=None)
            low = fits[0].weights < 0.5
            errors = [score(fit, grid, function(grid))[0] for fit in fits]
            results.append([*errors, low[~is_bad].sum(), low[is_bad].sum(), is_bad.sum()])
        ours, oracle, wrong, found, planted = np.mean(results, axis=0)
        row(
            title,
            f"{ours / oracle:.2f}",
            f"{wrong:.2f}",
            f"{found / planted:.1%}" if planted else "",
        )


def sparse():
    def function(X):
        return np.sin(2 * X[:, 0]) + X[:, 0] * np.cos(X[:, 1]) / 2

    rng, n = np.random.default_rng(0), 100_000
    X, new = rng.uniform(-3, 3, (n, 2)), rng.uniform(-3, 3, (2000, 2))
    y = function(X) + rng.normal(0, 0.1, n) + (rng.random(n) < 0.1) * rng.uniform(3, 9, n)
    print("\nA sparse fit to 100,000 rows with 200 inducing points, two inputs and 10% outliers.")
    header("Error", "Ordinary sparse GP's error")
    fits = (pb.gp.fit(X, y, inducing=200, weight=weight) for weight in ("auto", None))
    row(*(f"{score(fit, new, function(new))[0]:.4f}" for fit in fits))
