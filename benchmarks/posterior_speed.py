"""Whole calls, each beside what a user would run instead."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

import pymc_postbayes as pb
from benchmarks.common import design, random_intercepts, regression
from benchmarks.timing import race

nuts = partial(pm.sample, chains=4, random_seed=1, quiet=True)
sample = partial(pb.sample, loss=pb.WSM(), random_seed=1, quiet=True)
bootstrap = partial(pb.sample_bootstrap, random_seed=1, progressbar=False)


def contaminated(n, p):
    rng = np.random.default_rng(0)
    X = design(rng, n, p)
    return X, X.sum(axis=1) + rng.normal(size=n) + 10 * (np.arange(n) < n // 10)


def conjugate():
    X, y = contaminated(1000, 10)
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Normal("beta", 0, 10, shape=10), 1, observed=y)
    given = {"loss": pb.WSM(pb.weights.IMQ(0, 3)), "learning_rate": 0.5}
    return partial(sample, model=model, **given), partial(nuts, model=model)


def against_student(n, sampler):
    X, y = contaminated(n, 10)
    student = regression(X, y, pm.StudentT, nu=4)
    return partial(sampler, model=regression(X, y)), partial(nuts, model=student)


def hierarchical():
    (X, y), group = contaminated(1000, 2), np.arange(1000) % 50
    model = random_intercepts(
        group, X[:, 1], y + np.random.default_rng(1).normal(size=50)[group], 50
    )
    return partial(sample, model=model), partial(nuts, model=model)


def poisson():
    rng = np.random.default_rng(0)
    X = design(rng, 1000, 5)
    with pm.Model() as model:
        y = rng.poisson(np.exp(1 + 0.2 * X.sum(axis=1))) + 50 * (np.arange(1000) < 100)
        pm.Poisson("y", pt.exp(X @ pm.Normal("beta", 0, 10, shape=5)), observed=y)
    return partial(sample, model=model), partial(nuts, model=model)


def conway_maxwell_poisson():
    def kernel(y, rate, nu):
        return y * rate - nu * pt.gammaln(y + 1)

    def normalised(y, rate, nu):
        return kernel(y, rate, nu) - pt.logsumexp(kernel(np.arange(200.0), rate, nu))

    counts = np.arange(200)
    chances = special.softmax(1.4 * counts - 0.7 * special.gammaln(counts + 1))
    y, models = np.random.default_rng(0).choice(counts, 1000, p=chances), []
    for logp in (kernel, normalised):
        with pm.Model() as model:
            rate, nu = pm.Normal("rate", 0, 3), pm.HalfNormal("nu", 3)
            pm.CustomDist("y", rate, nu, logp=logp, dtype="int64", observed=y)
        models.append(model)
    return partial(sample, model=models[0]), partial(nuts, model=models[1])


def million_rows():
    X, y = contaminated(10**6, 20)
    return partial(sample, model=regression(X, y)), partial(np.linalg.lstsq, X, y)


STUDENT = "NUTS, Student-t likelihood"
CASES = [
    ("Known noise, given weight and rate, n = 1000", "NUTS, same model", conjugate),
    ("Regression, n = 100", STUDENT, partial(against_student, 100, sample)),
    ("Regression, n = 1000", STUDENT, partial(against_student, 1000, sample)),
    ("Regression, n = 20,000", STUDENT, partial(against_student, 20000, sample)),
    ("Regression, n = 1,000,000", "`numpy.linalg.lstsq`", million_rows),
    (
        "WSM bootstrap, n = 1000",
        STUDENT,
        partial(against_student, 1000, partial(bootstrap, loss=pb.WSM())),
    ),
    (
        "MMD bootstrap, n = 1000",
        STUDENT,
        partial(against_student, 1000, partial(bootstrap, loss=pb.MMD())),
    ),
    ("50 random intercepts, n = 1000", "NUTS, same model", hierarchical),
    ("Poisson regression, n = 1000 (by NUTS)", "NUTS, same model", poisson),
    ("Conway-Maxwell-Poisson, n = 1000", "NUTS, normaliser of 200 terms", conway_maxwell_poisson),
]


def speed(options):
    race(CASES)
