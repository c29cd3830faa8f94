"""Accuracy of the series GP."""

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

import pymc_postbayes as pb
from benchmarks.common import header, row

FITS = {"Default": "auto", "Published weight": "imq", "Ordinary GP": None}


def root(x, ls):
    """Return a square root of the Matérn-3/2 kernel among the rows of x."""
    distance = 3**0.5 * cdist(x, x) / ls
    return np.linalg.cholesky((1 + distance) * np.exp(-distance) + 1e-10 * np.eye(len(x)))


def contaminations(rng, y):
    step = np.arange(len(y)).reshape(-1, *[1] * (y.ndim - 1))
    shift, where = rng.uniform(3, 9, y.shape), rng.random(y.shape)
    return {
        "Clean": y,
        "10% shifted by U(3, 9)": y + shift * (where < 0.1),
        "25% shifted": y + shift * (where < 0.25),
        "One value +10⁴": y + 1e4 * (where == where.min()),
        "First two +5": y + 5 * (step < 2),
        "Ten in a row +3": y + 3 * (abs(step - len(y) // 2 + 0.5) < 5),
    }


def table(title, sets, simulate):
    """Print the medians of the fitted noise variance and the error, and the mean coverage of f."""
    rng, scores = np.random.default_rng(5), {}
    for _ in range(max(sets, 2)):
        t, sites, f = simulate(rng)
        for case, y in contaminations(rng, f + 0.2 * rng.normal(size=f.shape)).items():
            for name, weight in FITS.items():
                fit = pb.gp.fit_series(t, y, sites, weight=weight)
                mean, variance = fit.predict()
                covered = np.mean(abs(mean - f) < 1.96 * np.sqrt(variance))
                found = fit.hyperparameters["sigma"] ** 2, np.mean(abs(mean - f)), covered
                scores.setdefault(case, {}).setdefault(name, []).append(found)
    header(f"{title}: σ² (true 0.04) / mean error / coverage of 95% bands", *FITS)
    for case, fits in scores.items():
        summaries = ((*np.median(x, axis=0)[:2], np.mean(x, axis=0)[2]) for x in fits.values())
        row(case, *("{:.3g} / {:.4f} / {:.2f}".format(*each) for each in summaries))


def matern(sets):
    t = np.linspace(0, 20, 400)
    L = root(t[:, None], 2)
    table("400 times", sets, lambda rng: (t, None, L @ rng.normal(size=400)))


def space_time(sets):
    t = np.linspace(0, 20, 150)

    def simulate(rng):
        sites = rng.random((12, 2))
        return t, sites, root(t[:, None], 2) @ rng.normal(size=(150, 12)) @ root(sites, 0.7).T

    table("150 times × 12 sites", sets, simulate)


def flash_crash(folder):
    if folder is None:
        print("\nSkipped the Dow Jones flash crash: it needs --data.")
        return
    prices = pd.read_csv(folder / "dji_2013-04-23.csv")
    t, y = pd.date_range("2013-04-23 09:30", periods=len(prices), freq="min"), prices.iloc[:, -1]
    header("Dow Jones at 13:10 (observed 14,566)", *FITS)
    for name, rows in (("Every minute", slice(None)), ("Every second minute", slice(1, None, 2))):
        for nu in (0.5, 1.5, 2.5):
            fits = (pb.gp.fit_series(t[rows], y[rows], nu=nu, weight=w) for w in FITS.values())
            at = pd.Timestamp("2013-04-23 13:10")
            row(f"{name}, ν = {nu}", *(f"{fit.predict(at)[0][0]:,.0f}" for fit in fits))
