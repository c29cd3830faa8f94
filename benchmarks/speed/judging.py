"""Gaussian processes, comparisons, diagnostics, their plots, and decisions.

The fits that are judged are exact draws, so building a case compiles nothing. The ordinary GPs
among the peers are not robust. A GP in a model block runs uncompiled on both sides, since compiling
either takes most of a minute at each size.
"""

from functools import partial

import numpy as np
import pymc as pm

import pymc_postbayes as pb
from benchmarks.common import design, flat_draws, regression
from benchmarks.speed.case import Case

MOVES = np.linspace(-12, 12, 7)
GRADIENTS = 20
LOSSES = {"Bayes": pb.LogLoss(), "WSM": pb.WSM()}


def surface(n, seed=41):
    """Return inputs, a response with 8% outliers, and new inputs."""
    rng = np.random.default_rng(seed)
    X, new = rng.uniform(0, 4, (n, 2)), rng.uniform(0, 4, (200, 2))
    y = np.cos(1.5 * X[:, 0]) * np.sqrt(1 + X[:, 1]) + rng.normal(0, 0.15, n)
    return X, y + (rng.random(n) < 0.08) * rng.uniform(2, 6, n), new


def scikit_learn_gp(X, y):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = kernels.ConstantKernel() * kernels.RBF(np.ones(2)) + kernels.WhiteKernel()
    return partial(GaussianProcessRegressor(kernel, normalize_y=True).fit, X, y)


def dense_gp(n):
    X, y, new = surface(n)
    peer_fit = scikit_learn_gp(X, y)

    def ours():
        fit = pb.gp.fit(X, y)
        return fit.predict(new), fit.sample(new, random_seed=1)

    def peer():
        fit = peer_fit()
        return fit.predict(new, return_std=True), fit.sample_y(new, 4000)

    return ours, peer


def sparse_gp(n):
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import RidgeCV
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline

    X, y, new = surface(n)

    def ours():
        fit = pb.gp.fit(X, y, inducing=50)
        return fit.predict(new), fit.sample(new, random_seed=1)

    def peer():
        ridge = make_pipeline(Nystroem(n_components=50), RidgeCV(np.logspace(-4, 1, 6)))
        search = GridSearchCV(ridge, {"nystroem__gamma": np.logspace(-2, 1, 7)}, cv=3)
        return search.fit(X, y).predict(new)

    return ours, peer


def gp_in_a_model(n):
    X, y, _ = surface(n)

    def gradients(family):
        with pm.Model() as model:
            ls, eta = pm.LogNormal("ls", shape=2), pm.HalfNormal("eta", 2)
            gp = family(cov_func=eta**2 * pm.gp.cov.ExpQuad(2, ls))
            gp.marginal_likelihood("y", X, y, pm.HalfNormal("sigma"))
        function = model.compile_fn([model.logp(), model.dlogp()], mode="FAST_COMPILE")
        point = {"ls_log__": np.zeros(2), "eta_log__": np.zeros(()), "sigma_log__": -np.ones(())}
        return [function(point) for _ in range(GRADIENTS)]

    return lambda: gradients(pb.gp.RCGP), partial(gradients, pm.gp.Marginal)


def acquisition(n):
    from scipy import optimize, stats

    X, y, _ = surface(n)
    peer_fit, box = scikit_learn_gp(X, y), [(0, 4)] * 2

    def peer():
        fit = peer_fit()
        best = fit.predict(X).max()

        def loss(points):
            mean, sd = fit.predict(np.atleast_2d(points), return_std=True)
            d = (mean - best) / sd
            return -sd * (d * stats.norm.cdf(d) + stats.norm.pdf(d))

        candidates = np.random.default_rng(1).uniform(0, 4, (2048, 2))
        starts = candidates[np.argsort(loss(candidates))[:4]]
        return [optimize.minimize(lambda x: loss(x)[0], start, bounds=box) for start in starts]

    return lambda: pb.gp.suggest(pb.gp.fit(X, y), box, random_seed=1), peer


def regression_data(n):
    rng = np.random.default_rng(42)
    X = design(rng, n, 4)
    return X, X @ [2, -1, 0.5, 0] + rng.normal(size=n) + 9 * (np.arange(n) % 12 == 5)


def fitted(n, draws=1000):
    """Return a regression with outliers, and its ordinary and robust fits."""
    model = regression(*regression_data(n))
    fits = {k: pb.sample(draws, model=model, loss=x, random_seed=1) for k, x in LOSSES.items()}
    return model, fits


def with_likelihood(fit, model):
    return pm.compute_log_likelihood(fit.copy(), model=model, progressbar=False)


def with_predictions(fit, model):
    return pm.sample_posterior_predictive(fit, model, extend_inferencedata=True, progressbar=False)


def arviz():
    """Import ArviZ within a peer's first call, as ours import the parts that they need."""
    import arviz

    return arviz


def render(figure):
    """Draw a figure, as showing or saving it would, and close it."""
    import matplotlib.pyplot as plt

    figure.canvas.draw()
    plt.close(figure)


def drawn(plot):
    render(plot.viz["figure"].item())


def comparison(n):
    model, fits = fitted(n)

    def peer():
        az = arviz()
        full = {k: with_predictions(with_likelihood(x, model), model) for k, x in fits.items()}
        each = [(az.summary(x, kind="stats"), az.loo_score(x, kind="crps")) for x in full.values()]
        return az.compare(full), each

    return lambda: (str(pb.compare(fits, model=model)), pb.outliers(fits["WSM"])), peer


def leave_one_out(n):
    model, fits = fitted(n)
    fit = fits["WSM"]
    return lambda: pb.loo(fit, model=model), lambda: arviz().loo(with_likelihood(fit, model))


def influence(name, n):
    X, y = regression_data(n)
    model, fits = fitted(n)

    def moments(fit):
        draws = flat_draws(fit)
        theta = np.column_stack([draws["beta"], np.log(draws["sigma"])])
        return theta.mean(axis=0), np.cov(theta.T)

    def peer():
        import matplotlib.pyplot as plt

        (mean, covariance), curve = moments(fits[name]), []
        for value in MOVES:
            refit = pb.sample(model=regression(X, np.append(value, y[1:])), loss=LOSSES[name])
            other_mean, other = moments(refit)
            ratio = np.linalg.solve(other, covariance)
            distance = (other_mean - mean) @ np.linalg.solve(other, other_mean - mean)
            curve.append(np.trace(ratio) - len(mean) - np.linalg.slogdet(ratio)[1] + distance)
        figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
        ax.plot(MOVES, np.array(curve) / 2)
        render(figure)

    return lambda: drawn(pb.plot_influence(fits[name], model=model, row=0, values=MOVES)), peer


def sensitivity(n):
    model, fits = fitted(n)
    fit = fits["Bayes"]

    def peer():
        full = pm.stats.compute_log_prior(
            with_likelihood(fit, model), model=model, progressbar=False
        )
        return arviz().psense_summary(full)

    return lambda: pb.sensitivity(fit, model=model), peer


def density_plot(n):
    fits = fitted(100, n // 4)[1]
    return lambda: drawn(pb.plot_compare(fits)), lambda: drawn(arviz().plot_dist(fits))


def predictive_plot(n):
    model, fits = fitted(n)
    fit = fits["WSM"]

    def peer():
        full = with_predictions(fit.sel(draw=slice(None, None, 4)), model)
        drawn(arviz().plot_ppc_dist(full))
        drawn(arviz().plot_ppc_interval(full))

    return lambda: drawn(pb.plot_predictive(fit, model=model, random_seed=1)), peer


def weight_plot(n):
    fit = fitted(n)[1]["WSM"]

    def peer():
        import matplotlib.pyplot as plt

        figure, ax = plt.subplots(figsize=(8, 3.2), layout="constrained")
        fit.robust_weight["y"].plot.line(".", ax=ax)
        render(figure)

    return lambda: drawn(pb.plot_weights(fit)), peer


def newsvendor(ball, n):
    import cvxpy as cp

    demand, radius = np.random.default_rng(43).gamma(9, 3, n), 0.05

    def cost(order, demand):
        return 2 * cp.pos(order - demand) + 7 * cp.pos(demand - order)

    def peer():
        order, level = cp.Variable(nonneg=True), cp.Variable()
        if ball == "kl":
            gamma, cover = cp.Variable(nonneg=True), cp.Variable(n)
            tilted = cp.Variable(n)
            cones = cp.ExpCone(cover - level, gamma * np.ones(n), tilted)
            objective = level + radius * gamma
            constraints = [cost(order, demand) <= cover, cones, cp.mean(tilted) <= gamma]
        else:
            gaps = np.abs(demand[:, None] - demand)
            sizes, axes = np.linalg.eigh(np.exp(-((gaps / np.median(gaps)) ** 2) / 2))
            features = axes[:, sizes > 1e-8] * np.sqrt(sizes[sizes > 1e-8])
            slope = cp.Variable(features.shape[1])
            objective = level + features.mean(axis=0) @ slope + radius * cp.norm(slope)
            constraints = [cost(order, demand) <= level + features @ slope]
        return cp.Problem(cp.Minimize(objective), constraints).solve(cp.CLARABEL)

    return lambda: pb.decide(demand, cost, cp.Variable(nonneg=True), ball=ball, radius=radius), peer


CASES = [
    Case("gp.fit, predict, sample", "scikit-learn", dense_gp, 20, 100, 3, 2),
    Case("gp.fit with 50 inducing points", "scikit-learn Nystroem, tuned", sparse_gp, 200, 3000),
    Case("gp.RCGP, 20 gradients", "pm.gp.Marginal", gp_in_a_model, 20, 60, 3, 2),
    Case("gp.fit, gp.suggest", "scikit-learn, SciPy", acquisition, 10, 40, 3, 2),
    Case("compare, outliers", "az.compare, az.loo_score, az.summary", comparison, 20, 50),
    Case("loo", "compute_log_likelihood, az.loo", leave_one_out, 20, 200),
    Case("plot_influence, Bayes", "7 exact refits", partial(influence, "Bayes"), 20, 200),
    Case("plot_influence, WSM", "7 exact refits", partial(influence, "WSM"), 20, 200),
    Case("sensitivity", "az.psense_summary", sensitivity, 20, 200),
    Case("plot_compare, by draws", "az.plot_dist", density_plot, 400, 4000),
    Case("plot_predictive", "az.plot_ppc_dist, az.plot_ppc_interval", predictive_plot, 20, 100),
    Case("plot_weights", "xarray's plot", weight_plot, 20, 1000),
    Case("decide, MMD ball", "cvxpy by hand", partial(newsvendor, "mmd"), 30, 200, 2, 2),
    Case("decide, KL ball", "cvxpy by hand", partial(newsvendor, "kl"), 30, 300),
]
