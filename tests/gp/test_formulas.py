"""The algebra, against the authors' numbers, other libraries and finite differences."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.stats import multivariate_normal, norm
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import pymc_postbayes as pb
from pymc_postbayes.gp.dense import Dense
from pymc_postbayes.gp.kernels import NamedKernel
from pymc_postbayes.gp.sparse import Sparse
from pymc_postbayes.gp.training import Problem
from pymc_postbayes.gp.user_kernel import UserKernel
from pymc_postbayes.gp.weighting import Weighting
from pymc_postbayes.graphs.program import evaluate
from tests.gp.cases import KERNELS, REFERENCE, contaminated, curve, reference_fit, reference_kernel

X, Y, NEW, Z = (np.array(REFERENCE[name]) for name in ("X", "y", "X_new", "Z"))
CASE = REFERENCE["exact"][0]


@pytest.mark.parametrize("case", REFERENCE["exact"], ids=lambda case: case["kernel"])
def test_dense_matches_the_authors(case):
    fit = reference_fit(case, jitter=1e-6)
    assert_allclose(fit.predict(NEW), [case["f_mean"], case["f_var"]], atol=1e-9)
    assert_allclose(fit.covariance(NEW), case["f_cov"], atol=1e-9)
    assert_allclose(fit.weights, pb.weights.IMQ(case["prior_mean"], case["c"])(Y))


@pytest.mark.parametrize("case", REFERENCE["sparse"], ids=lambda case: case["kernel"])
def test_sparse_matches_the_authors(case):
    fit = reference_fit(case, inducing=Z, jitter=1e-6)
    assert_allclose(fit.predict(NEW), [case["f_mean"], case["f_var"]], atol=1e-9)


@pytest.mark.parametrize("case", REFERENCE["exact"], ids=lambda case: case["kernel"])
def test_leave_one_out_score_matches_the_authors(case):
    kernel, y = UserKernel(reference_kernel(case), X, 1.0), Y - case["prior_mean"]
    problem = Problem(Dense(kernel, X), y, np.ones(4, bool), "loo", adaptive=False)
    rows = Weighting.fixed(0.0, case["c"], len(y)).rows(y)
    state = problem.at(np.r_[np.log(case["noise_variance"]), kernel.given], rows)
    assert_allclose(-state.cost - len(y) / 2 * np.log(2 * np.pi), case["loo_log_score"], atol=1e-6)


@pytest.mark.parametrize("weight", [None, pb.weights.IMQ(0, 1e9)])
def test_an_infinite_threshold_gives_pymcs_marginal(weight):
    mean_func = pm.gp.mean.Constant(CASE["prior_mean"])
    gp = pm.gp.Marginal(mean_func=mean_func, cov_func=reference_kernel(CASE))
    with pm.Model():
        gp.marginal_likelihood("y", X, Y, sigma=np.sqrt(CASE["noise_variance"]))
        mean, cov = map(evaluate, gp.conditional("f", NEW, jitter=0).owner.inputs[-2:])
    fit = reference_fit(CASE, weight=weight)
    assert_allclose(fit.predict(NEW)[0], mean, atol=1e-9)
    assert_allclose(fit.covariance(NEW), cov, atol=1e-9)


@pytest.mark.parametrize(("power", "gain"), [(1, 1.0), (4, 1.0), (4, 7.0)])
def test_one_row_matches_quadrature_of_the_loss(power, gain):
    y, noise, step = 2.0, 0.3, 1e-5
    f = np.linspace(-10, 10, 20001)

    def squared_weight(y):
        return noise / 2 / (1 + gain * (y / 1.7) ** (2 * power))

    def flux(y):
        return squared_weight(y) * (f - y) / noise

    loss = squared_weight(y) * ((f - y) / noise) ** 2 + (flux(y + step) - flux(y - step)) / step
    mass = norm.pdf(f) * np.exp(-loss)
    mean = np.average(f, weights=mass)
    rows = Weighting(np.zeros(1), np.full(1, 1.7), np.full(1, gain), power).rows(np.array([y]))
    z, variance = rows.y + noise * rows.shift, noise * rows.inflation
    assert_allclose(z / (1 + variance), mean, rtol=1e-6)
    assert_allclose(variance / (1 + variance), np.average((f - mean) ** 2, weights=mass), rtol=1e-6)


@pytest.mark.parametrize("name", KERNELS)
def test_named_kernels_are_pymcs(name, rng):
    inputs = rng.normal(50, [1, 30], size=(230, 2))  # enough rows for several strips
    kernel, theta = NamedKernel(name, inputs, 2.0), np.array([0.3, -0.5, 0.2])
    theirs = kernel.to_pymc(theta)
    assert_allclose(4 * kernel.between(inputs)(theta).values, evaluate(theirs(inputs)), atol=1e-5)
    cross = evaluate(theirs(inputs, inputs[:9] + 1))
    assert_allclose(4 * kernel.between(inputs, inputs[:9] + 1)(theta).values, cross, atol=1e-9)


COMPOSITE = (
    0.5 * pm.gp.cov.RatQuad(2, alpha=2.0, ls=[1.0, 2.0])
    + pm.gp.cov.Periodic(2, period=3.0, ls=1.0, active_dims=[0]) * pm.gp.cov.Linear(2, c=0.5)
    + 0.2
)


@pytest.mark.parametrize("kernel", [*KERNELS, COMPOSITE])
@pytest.mark.parametrize("kind", ["evidence", "loo", "sparse"])
def test_gradients_match_finite_differences(kernel, kind, rng):
    kernel = (NamedKernel if isinstance(kernel, str) else UserKernel)(kernel, X, 1.0)
    theta = np.r_[-2, next(kernel.starts())] + rng.normal(0, 0.3, 1 + len(kernel.names))
    solver = Sparse(kernel, X, Z) if kind == "sparse" else Dense(kernel, X)
    objective = "loo" if kind == "loo" else "evidence"
    problem = Problem(solver, Y, np.zeros(len(theta), bool), objective, adaptive=False)
    rows = Weighting.fixed(0.1, 1.2, len(Y)).rows(Y)
    slopes = [
        (problem.at(theta + step, rows).cost - problem.at(theta - step, rows).cost) / 2e-4
        for step in 1e-4 * np.eye(len(theta))
    ]
    assert_allclose(problem.at(theta, rows).gradient(), slopes, rtol=2e-4, atol=2e-4)


def test_the_sparse_bound_is_that_of_titsias():
    cov = reference_kernel(CASE)
    kernel, noise = UserKernel(cov, X, 1.0), np.linspace(0.1, 2, len(X))
    factor = Sparse(kernel, X, Z).factor(kernel.given, noise)
    Q = evaluate(cov(X, Z)) @ np.linalg.solve(evaluate(cov(Z)), evaluate(cov(Z, X)))
    bound = multivariate_normal(cov=Q + np.diag(noise)).logpdf(Y)
    bound -= np.sum((CASE["kernel_variance"] - Q.diagonal()) / noise) / 2
    ours = -factor.complexity - Y @ factor.solve(Y) / 2 - len(Y) / 2 * np.log(2 * np.pi)
    assert_allclose(ours, bound, atol=1e-5)


@given(st.integers(0, 24), st.floats(-3, 1), st.booleans())
def test_leaving_one_out_equals_refitting(row, log_noise, is_sparse):
    kernel, theta = NamedKernel("matern32", X, 1.0), np.zeros(3)
    noise, K = np.exp(log_noise) * (1 + Y**2), kernel.between(X)(theta).values
    solver = Sparse(kernel, X, X) if is_sparse else Dense(kernel, X)
    others = np.arange(len(X)) != row
    gain = np.linalg.solve((K + np.diag(noise))[others][:, others], K[others, row])
    expected = gain @ Y[others], K[row, row] - gain @ K[others, row]
    found = np.array(solver.factor(theta, noise).leave_one_out(Y))[:, row]
    assert_allclose(found, expected, atol=1e-5)


def test_the_ordinary_fit_finds_scikit_learns_optimum():
    x, y, _ = curve(1, sd=0.2)
    kernel = kernels.ConstantKernel() * kernels.RBF(0.5) + kernels.WhiteKernel(0.1)
    theirs = GaussianProcessRegressor(kernel).fit(x[:, None], y)
    ours = pb.gp.fit(x, y, mean_func=0, weight=None).hyperparameters
    theta = np.log([ours["eta"] ** 2, ours["ls"][0], ours["sigma"] ** 2])
    assert theirs.log_marginal_likelihood(theta) > theirs.log_marginal_likelihood_value_ - 0.2


def test_the_published_method_maximises_the_leave_one_out_score():
    x, y = contaminated()
    c = np.quantile(np.abs(y), 0.9)

    def loss(logs):
        eta, ls, sigma = np.exp(logs)
        R, z = sigma**2 * (1 + y**2 / c**2), y + 2 * sigma**2 * y / (c**2 + y**2)
        B = np.linalg.inv(eta**2 * np.exp(-((x - x[:, None]) ** 2) / (2 * ls**2)) + np.diag(R))
        q = B.diagonal()
        return -norm.logpdf(y, z - B @ z / q, np.sqrt(1 / q - R + sigma**2)).sum()

    fit = pb.gp.fit(x, y, mean_func=0, weight="imq")
    found = np.log(np.hstack([fit.hyperparameters[name] for name in ("eta", "ls", "sigma")]))
    assert loss(found) < minimize(loss, found, method="Nelder-Mead").fun + 0.5
    assert_allclose(fit.weights, pb.weights.IMQ(0, c)(y))


@pytest.mark.parametrize("inducing", [None, Z])
@pytest.mark.parametrize("value", [-3.0, 0.5, 40.0])
def test_influence_is_the_divergence_between_refits(inducing, value):
    case, points = REFERENCE["exact"][1], X if inducing is None else Z
    before, after = (
        reference_fit(case, y, inducing=inducing) for y in (Y, np.r_[Y[:4], value, Y[5:]])
    )
    gap = before.predict(points)[0] - after.predict(points)[0]
    ratio = np.linalg.solve(after.covariance(points), before.covariance(points))
    divergence = np.trace(ratio) - len(points) - np.linalg.slogdet(ratio)[1]
    divergence += gap @ np.linalg.solve(after.covariance(points), gap)
    assert_allclose(before.influence(4, value), divergence / 2, rtol=1e-4)


def test_influence_is_bounded_and_the_ordinary_gps_is_not():
    x, y, _ = curve(0, n=60)
    values = y[20] + 10.0 ** np.arange(-2, 13)
    for weight in ("auto", "imq"):
        influence = pb.gp.fit(x, y, weight=weight).influence(20, values)
        assert influence[-1] == pytest.approx(influence[-4], rel=1e-3)
        assert influence[-1] < 1
    ordinary = pb.gp.fit(x, y, weight=None).influence(20, values)
    assert_allclose(ordinary[1:] / ordinary[:-1], 100, rtol=1e-6)
