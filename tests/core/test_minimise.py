import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from pymc_postbayes.core.minimise import inverse_root, minimise


@given(seed=st.integers(0, 1000))
def test_weighted_least_squares(seed):
    rng = np.random.default_rng(seed)
    X, y, weights = rng.normal(size=(30, 3)), rng.normal(size=30), rng.exponential(size=(8, 30))

    def evaluate(beta, which):
        residuals = beta @ X.T - y
        return (weights[which] * residuals**2).sum(1) / 2, (weights[which] * residuals) @ X

    solution = minimise(evaluate, np.zeros((8, 3)), inverse_root(X.T @ X), tolerance=1e-14)
    expected = [np.linalg.solve(X.T * w @ X, X.T * w @ y) for w in weights]
    assert solution.converged.all()
    np.testing.assert_allclose(solution.theta, expected, atol=1e-7)


def test_least_absolute_deviations_match_a_linear_programme(rng):
    X, y, weights = rng.normal(size=(60, 3)), rng.normal(size=60), rng.exponential(size=(10, 60))

    def evaluate(beta, which):
        residuals = beta @ X.T - y
        return (weights[which] * np.abs(residuals)).sum(1), (
            weights[which] * np.sign(residuals)
        ) @ X

    solution = minimise(evaluate, np.zeros((10, 3)), inverse_root(X.T @ X), tolerance=1e-9)
    duals = [optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(3), bounds=np.c_[-w, w]) for w in weights]
    assert solution.converged.all()
    np.testing.assert_allclose(solution.theta, [-d.eqlin.marginals for d in duals], atol=2e-3)


def test_failure_is_reported_for_each_problem():
    def evaluate(theta, which):
        value = np.where(which == 0, theta[:, 0] ** 2, -theta[:, 0])
        return value, np.where(which[:, None] == 0, 2 * theta, -1.0)

    assert minimise(evaluate, np.ones((2, 1)), np.eye(1)).converged.tolist() == [True, False]


def test_inverse_root_reflects_negative_curvature_in_any_units():
    factor = inverse_root(np.diag([1e12, -4e-12]))
    np.testing.assert_allclose(factor @ factor.T, np.diag([1e-12, 2.5e11]))
