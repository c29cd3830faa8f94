"""pb.sample and the functions that put a loss into a model, beside NUTS and its set-up."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

import pymc_postbayes as pb
from benchmarks.common import design, random_intercepts, regression
from benchmarks.speed import gallery
from benchmarks.speed.case import Case

QUIET = {"chains": 4, "random_seed": 1, "quiet": True}


def against_nuts(model, peer_model=None, loss="WSM"):
    # The names are looked up inside the call, so that importing their modules is timed too.
    return (
        lambda: pb.sample(loss=getattr(pb, loss)(), model=model, **QUIET),
        lambda: pm.sample(model=peer_model or model, **QUIET),
    )


def from_gallery(build, loss, n):
    return against_nuts(build(n), loss=loss)


def contaminated(n, p):
    rng = np.random.default_rng(0)
    X = design(rng, n, p)
    return X, X.sum(axis=1) + rng.normal(size=n) + 10 * (np.arange(n) < n // 10)


def first_example(n):
    """The README's model and its two robust fits. Other sizes repeat its 21 days, with noise."""
    data = pb.datasets.stack_loss().iloc[np.arange(n) % 21]
    X = data[["air_flow", "water_temp", "acid_conc"]].to_numpy()
    y = data["stack_loss"].to_numpy() + np.random.default_rng(0).normal(size=n) * (n > 21)
    with pm.Model() as model:
        fitted = pm.Normal("intercept", 0, 100) + X @ pm.Normal("beta", 0, 10, shape=3)
        pm.Normal("y", fitted, pm.HalfNormal("sigma", 10), observed=y)
    robust, bayes = against_nuts(model)

    def both():
        robust()
        pb.sample_bootstrap(loss=pb.MMD(), model=model, random_seed=1, progressbar=False)

    return both, bayes


def against_student(n):
    X, y = contaminated(n, 10)
    return against_nuts(regression(X, y), regression(X, y, pm.StudentT, nu=4))


def against_m_estimate(n):
    import statsmodels.api as sm

    X, y = contaminated(n, 20)
    return against_nuts(regression(X, y))[0], lambda: sm.RLM(y, X).fit().bse


def intercepts(n):
    (X, y), group = contaminated(n, 2), np.arange(n) % 25
    y = y + np.random.default_rng(1).normal(size=25)[group]
    return against_nuts(random_intercepts(group, X[:, 1], y, 25))


def conway_maxwell_poisson(n):
    def kernel(y, rate, nu):
        return y * rate - nu * pt.gammaln(y + 1)

    def normalised(y, rate, nu):
        return kernel(y, rate, nu) - pt.logsumexp(kernel(np.arange(200.0), rate, nu))

    counts = np.arange(200)
    chances = special.softmax(1.4 * counts - 0.7 * special.gammaln(counts + 1))
    y, models = np.random.default_rng(0).choice(counts, n, p=chances), []
    for logp in (kernel, normalised):
        with pm.Model() as model:
            rate, nu = pm.Normal("rate", 0, 3), pm.HalfNormal("nu", 3)
            pm.CustomDist("y", rate, nu, logp=logp, dtype="int64", observed=y)
        models.append(model)
    return against_nuts(*models)


def rewriting(n):
    model = regression(*contaminated(n, 10))
    return lambda: pb.standard(pb.generalise(model, pb.WSM())), None


def declaring(n):
    X, y = contaminated(n, 10)

    def declare():
        with pm.Model():
            fitted = X @ pm.Normal("beta", 0, 100, shape=10)
            noise = pm.Normal.dist(fitted, pm.HalfNormal("sigma", 50))
            pb.Potential("y", noise, observed=y, loss=pb.WSM())

    return declare, None


GALLERY = {
    "varying slopes": (gallery.varying_slopes, "WSM"),
    "hierarchical binomial": (gallery.hierarchical_binomial, "WSM"),
    "crossed Poisson effects": (gallery.league, "WSM"),
    "logistic": (gallery.logistic, "DensityPower"),
    "negative binomial": (gallery.negative_binomial, "WSM"),
    "ordinal": (gallery.ordinal, "DensityPower"),
    "zero-inflated Poisson": (gallery.zero_inflated, "DensityPower"),
    "spline": (gallery.spline, "WSM"),
    "heteroscedastic": (gallery.heteroscedastic, "WSM"),
    "dose-response": (gallery.dose_response, "WSM"),
    "Gaussian mixture": (gallery.mixture, "DensityPower"),
    "censored Weibull": (gallery.survival, "MMD"),
    "SIR equations": (gallery.epidemic, "WSM"),
}

CASES = [
    Case("README's two robust fits", "NUTS", first_example, 12, 21),
    Case("`sample`, regression", "NUTS, Student-t", against_student, 60, 500),
    Case("`sample`, large regression", "statsmodels RLM", against_m_estimate, 1000, 50_000),
    Case("`sample`, random intercepts", "NUTS", intercepts, 100, 500),
    Case("`sample`, Conway-Maxwell-Poisson", "NUTS", conway_maxwell_poisson, 60, 500),
    *(
        Case(f"`sample`, {title}, {loss}", "NUTS", partial(from_gallery, build, loss), 100, 500)
        for title, (build, loss) in GALLERY.items()
    ),
    Case("`generalise` and `standard`", "", rewriting, 60, 5000),
    Case("`Potential`", "", declaring, 60, 5000),
]
