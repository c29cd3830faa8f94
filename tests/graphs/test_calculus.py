import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from pymc_postbayes.graphs.calculus import ArrayFunction, ScalarFunction
from pymc_postbayes.graphs.program import Program

x, z = pt.dscalar("x"), pt.dscalar("z")


@pytest.mark.parametrize(
    "graph",
    [
        pt.softplus(30 * x) + pt.log1mexp(-z),
        pt.gammaln(z) * pt.tri_gamma(z) + pt.erfc(x),
        pt.switch(x > 0, x**3, pt.clip(x, -1, z)) + pt.zeros_like(z),
        pt.add(x, z, 1) * pt.mul(x, z, 2),
    ],
)
@given(seed=st.integers(0, 1000))
def test_a_scalar_program_broadcasts_like_pytensor_entry_by_entry(graph, seed):
    rng = np.random.default_rng(seed)
    xs, zs = rng.normal(size=(3, 1)), rng.gamma(2, size=4)
    plain = np.vectorize(pytensor.function([x, z], graph, mode="FAST_COMPILE"))
    np.testing.assert_allclose(
        Program.from_graph([x, z], [graph])(xs, zs)[0], plain(xs, zs), rtol=1e-7
    )


def test_scalar_derivatives_and_rebinding():
    function = ScalarFunction([x], pt.sin(z * x), {z: np.array([1.0, 2.0])})
    at, k = np.array([[0.3]]), np.array([[3.0, 4.0]])
    np.testing.assert_allclose(function.value_and_gradient(at)[1], [[np.cos(0.3), 2 * np.cos(0.6)]])
    np.testing.assert_allclose(
        function.rebound({z: k}).hessian_row(0, at)[0], -(k**2) * np.sin(0.3 * k)
    )


@pytest.mark.parametrize("batch", [1, 5])
def test_array_derivatives_match_closed_forms(rng, batch):
    beta, X = pt.vector(shape=(3,)), rng.normal(size=(20, 3))
    function = ArrayFunction([beta], pt.exp(X @ beta), {})
    points, weights = rng.normal(size=(batch, 3)), rng.random((batch, 20))
    value, gradient = function.value_and_pullback(points, cotangent=weights)
    np.testing.assert_allclose(value, np.exp(points @ X.T))
    np.testing.assert_allclose(gradient, (weights * value) @ X)
    [hessian] = function.curvature(points[0], cotangent=weights[0], tangents=[np.eye(3)])
    np.testing.assert_allclose(hessian, X.T * (weights[0] * value[0]) @ X)


@pytest.mark.parametrize("lower", [True, False])
def test_many_triangular_systems(rng, lower):
    a, b = pt.tensor(shape=(1, 3, 3)), pt.tensor(shape=(None, 3))
    matrix = (np.tril if lower else np.triu)(rng.normal(size=(1, 3, 3)) + 3 * np.eye(3))
    rows = rng.normal(size=(50, 3))
    program = Program.from_graph([a, b], [pt.linalg.solve_triangular(a, b, lower=lower, b_ndim=1)])
    np.testing.assert_allclose(program(matrix, rows)[0], np.linalg.solve(matrix[0], rows.T).T)


def test_a_batch_of_scans_equals_one_scan_at_a_time():
    rate = pt.dscalar()
    path = pytensor.scan(
        lambda push, before, rate: rate * before + push,
        sequences=pt.constant(np.sin(np.arange(20.0))),
        outputs_info=pt.ones((), "float64"),
        non_sequences=rate,
        return_updates=False,
    )
    rates, function = np.linspace(-0.9, 0.9, 8), ArrayFunction([rate], path, {})

    def expected(rates):
        return np.array([signal.lfilter([1], [1, -a], np.sin(range(20)), zi=[a])[0] for a in rates])

    values, slopes = function.value_and_pullback(rates, cotangent=np.ones((1, 20)))
    np.testing.assert_allclose(values, expected(rates), atol=1e-12)
    differences = (expected(rates + 1e-6) - expected(rates - 1e-6)).sum(axis=1) / 2e-6
    np.testing.assert_allclose(slopes, differences, 1e-6)
