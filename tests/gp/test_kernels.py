"""Fitting PyMC's own kernels and mean functions."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.gp import cov

import pymc_postbayes as pb
from tests.gp.cases import GRID, contaminated, error, rejected, trend

X, Y = contaminated()
SMOOTH = cov.ExpQuad(1, 1.0)
STORABLE = {
    "far from its start": 1e-6 * cov.Matern52(1, ls=1e4),
    "inverse lengthscale": cov.Matern32(1, ls_inv=2.0),
    "rational quadratic": cov.RatQuad(1, alpha=1.0, ls=1.0),
    "sum": SMOOTH + cov.Linear(1, c=0.0) + 2.0 + cov.WhiteNoise(0.01),
    "product": cov.Periodic(1, period=1.3, ls=1.0) * cov.ExpQuad(1, 5.0) + SMOOTH,
    "nested": (2.0 * SMOOTH + cov.Polynomial(1, 0.0, 2, 1.0)) * cov.Matern52(1, 9.0),
    "power": SMOOTH**2,
    "wrapped": cov.WrappedPeriodic(cov.Matern52(1, 1.0), period=9.0),
    "cosine": cov.Cosine(1, 1.2) + cov.Linear(1, c=0.0) + 1.0,
}
WITH_CODE = {
    "warped": cov.WarpedInput(1, SMOOTH, lambda x, a: pt.tanh(a * x), args=0.3),
    "scaled": cov.ScaledCov(1, SMOOTH, lambda x: 1 + x**2),
    "gibbs": cov.Gibbs(1, lambda x: 0.5 + 0.01 * x**2),
}


@pytest.mark.parametrize("name", STORABLE | WITH_CODE)
def test_a_kernel_is_fitted_reported_and_stored(name, tmp_path):
    kernel = (STORABLE | WITH_CODE)[name]
    fit = pb.gp.fit(X, Y, kernel)
    assert rejected(fit) == [7, 31]
    assert error(fit) < 0.03

    known = {"mean_func": fit.mean_func, "sigma": fit.hyperparameters["sigma"], "fixed": True}
    again = pb.gp.fit(X, Y, fit.cov_func, **known)
    assert_allclose(again.predict(GRID), fit.predict(GRID), atol=5e-3)

    fit.save(tmp_path / "fit")
    if name in WITH_CODE:
        with pytest.raises(ValueError, match=r"load\(path, kernel="):
            pb.gp.load(tmp_path / "fit")
    loaded = pb.gp.load(tmp_path / "fit", **({"kernel": kernel} if name in WITH_CODE else {}))
    assert_allclose(loaded.predict(GRID), fit.predict(GRID), atol=1e-8)


def test_a_period_is_found_or_held(rng):
    t = np.arange(120.0)
    y = 500 + 40 * np.sin(2 * np.pi * t / 12) + t + rng.normal(0, 2, 120)
    y[[30, 77]] += 35  # within the range of the season
    kernel = cov.Periodic(1, period=11.9, ls=1.0) + cov.ExpQuad(1, 50.0)
    fit = pb.gp.fit(t, y, kernel)
    assert rejected(fit) == [30, 77]
    assert fit.hyperparameters["Periodic.period"] == pytest.approx(12, abs=0.02)
    assert fit.predict([135])[0] == pytest.approx(675, abs=5)
    held = pb.gp.fit(t, y, kernel, fixed="period", sigma=2.5).hyperparameters
    assert (held["Periodic.period"], held["sigma"]) == pytest.approx((11.9, 2.5))


@pytest.mark.parametrize("inducing", [None, 40])
def test_two_outputs_share_a_function(inducing, rng):
    x, output = rng.uniform(-1.7, 1.7, 120), np.arange(120) % 2
    x[output == 1] = -np.abs(x[output == 1])
    y = trend(x) * (1 - 3 * output) + rng.normal(0, 0.05, 120)
    y[10] = 8
    outputs = cov.Coregion(2, W=np.array([[1.0], [-0.5]]), kappa=np.ones(2), active_dims=[1])
    kernel = cov.ExpQuad(2, 1.0, active_dims=[0]) * outputs
    fit = pb.gp.fit(np.c_[x, output], y, kernel, inducing, mean_func=0)
    assert rejected(fit) == [10]
    assert fit.predict([[1.0, 1]])[0] == pytest.approx(-2 * trend(1.0), abs=0.15)


def test_a_kronecker_product(rng):
    inputs = rng.uniform(-1.7, 1.7, (100, 2))
    y = trend(inputs[:, 0]) + inputs[:, 1] + rng.normal(0, 0.05, 100) + 5 * (np.arange(100) == 4)
    fit = pb.gp.fit(inputs, y, cov.Kron([SMOOTH, cov.Matern52(1, 1.0)]))
    assert rejected(fit) == [4]
    assert fit.predict([[1, 1]])[0] == pytest.approx(trend(1.0) + 1, abs=0.1)


def test_the_mean_function_holds_far_from_the_data(tmp_path):
    mean_func = pm.gp.mean.Linear(np.array([1.0]), 0.0) + pm.gp.mean.Constant(0.0)
    pb.gp.fit(X, Y, mean_func=mean_func).save(tmp_path / "fit")
    assert_allclose(pb.gp.load(tmp_path / "fit").predict([50.0])[0], 50)


@pytest.mark.parametrize("origin", [0, 2000])
@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        (cov.Linear(1, c=0.0), lambda t: 2 * t),
        (3.0 * cov.Linear(1, c=0.0) + cov.Periodic(1, 1.0, ls=1.0), lambda t: t + np.sin(6.3 * t)),
        (cov.Polynomial(1, c=0.0, d=2, offset=1.0), lambda t: t**2),
    ],
)
def test_a_trend_need_not_pass_through_the_median_at_c(kernel, shape, origin, tmp_path):
    t = np.linspace(0, 10, 100)
    y = shape(t) + np.random.default_rng(0).normal(0, 0.1, 100)
    y[[20, 60]] += 3
    fit = pb.gp.fit(origin + t, y, kernel)
    assert rejected(fit) == [20, 60]
    assert_allclose(fit.predict()[0], shape(t), atol=0.12)
    fit.save(tmp_path / "fit.npz")
    assert_allclose(pb.gp.load(tmp_path / "fit.npz").predict()[0], fit.predict()[0], atol=1e-6)


def test_a_chosen_mean_keeps_the_line_pinned():
    fit = pb.gp.fit(X, Y, cov.Linear(1, c=0.0), mean_func=5.0)
    assert_allclose(fit.predict([0.0]), [[5.0], [0.0]], atol=1e-9)
