"""The RCGP in a model block."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose

import pymc_postbayes as pb
from pymc_postbayes.graphs.program import evaluate
from tests.gp.cases import GRID, REFERENCE, contaminated, reference_kernel, rejected, trend

X, Y, NEW = (np.array(REFERENCE[name]) for name in ("X", "y", "X_new"))


@pytest.fixture(autouse=True)
def _without_compiling():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def build(kind, x, y, **options):
    with pm.Model() as model:
        ls, eta, sigma = (pm.LogNormal(name, 0, 2) for name in ("ls", "eta", "sigma"))
        gp = kind(cov_func=eta**2 * pm.gp.cov.ExpQuad(1, ls))
        gp.marginal_likelihood("y", x, y, sigma, **options)
    return model, gp


@pytest.mark.parametrize("case", REFERENCE["exact"], ids=lambda case: case["kernel"])
def test_it_matches_the_authors(case):
    gp = pb.gp.RCGP(
        mean_func=pm.gp.mean.Constant(case["prior_mean"]), cov_func=reference_kernel(case)
    )
    weight, noise = pb.weights.IMQ(case["prior_mean"], case["c"]), case["noise_variance"]
    with pm.Model():
        score = gp.marginal_likelihood("y", X, Y, np.sqrt(noise), jitter=0, weight=weight)
        assert_allclose(pm.logp(score, Y).eval(), case["loo_log_score"], atol=1e-6)
        assert_allclose(gp.predict(NEW, diag=True), [case["f_mean"], case["f_var"]], atol=1e-8)
        noisy = gp.predict(NEW, pred_noise=True)[1]
        assert_allclose(noisy, case["f_cov"] + noise * np.eye(len(NEW)), atol=1e-8)
        mean, cov = map(evaluate, gp.conditional("f", NEW).owner.inputs[-2:])
    assert_allclose(mean, case["f_mean"], atol=1e-8)
    assert_allclose(cov, case["f_cov"] + 1e-6 * np.eye(len(NEW)), atol=1e-8)


@pytest.mark.parametrize(
    "options", [{"weight": None}, {"weight": pb.weights.IMQ(0, 1e9), "objective": "evidence"}]
)
def test_an_infinite_threshold_gives_pymcs_marginal(options):
    x, y = contaminated()
    models = build(pb.gp.RCGP, x, y, **options)[0], build(pm.gp.Marginal, x[:, None], y)[0]
    point = {"ls_log__": -0.4, "eta_log__": 0.2, "sigma_log__": -1.0}
    assert_allclose(*(model.compile_logp()(point) for model in models), rtol=1e-10)


@pytest.mark.parametrize("size", [10, 1e3, 1e8])
def test_the_posterior_is_as_if_the_outliers_were_deleted(size):
    x, y = contaminated()
    y[7], y[20] = size, np.nan
    model, gp = build(pb.gp.RCGP, x, y)
    oracle = build(pm.gp.Marginal, np.delete(x, [7, 20, 31])[:, None], np.delete(y, [7, 20, 31]))[0]
    assert rejected(gp) == [7, 31]
    logps = model.compile_logp(), oracle.compile_logp()
    gaps = [
        np.subtract(*(f({"ls_log__": ls, "eta_log__": 0.0, "sigma_log__": sigma}) for f in logps))
        for ls in (-0.9, -0.6)
        for sigma in (-3.3, -2.7)
    ]
    assert np.ptp(gaps) < 0.3
    mean, _ = gp.predict(GRID, {"ls": 0.5, "eta": 1.0, "sigma": 0.05}, diag=True, model=model)
    assert np.abs(mean - trend(GRID)).mean() < 0.03


@pytest.mark.parametrize("objective", ["evidence", "loo"])
def test_find_map_recovers_the_noise(objective):
    model, _ = build(pb.gp.RCGP, *contaminated(), objective=objective)
    best = pm.find_MAP(
        initvals={"sigma": 0.2, "ls": 0.5},
        model=model,
        progressbar=False,
        return_inferencedata=True,
        jitter=False,
    )
    assert best.posterior["sigma"].item() == pytest.approx(0.05, rel=0.25)


def test_the_terms_of_a_sum_add_up():
    x, y = contaminated()
    slow = pb.gp.RCGP(mean_func=pm.gp.mean.Constant(0.2), cov_func=pm.gp.cov.Linear(1, 0.0))
    fast = pb.gp.RCGP(cov_func=0.1 * pm.gp.cov.ExpQuad(1, 0.3))
    whole = slow + fast
    with pm.Model():
        whole.marginal_likelihood("y", x, y, sigma=0.05)
        first = slow.predict(GRID, given={"gp": whole})[0]
        second = fast.predict(GRID, given={"X": x, "y": y, "sigma": 0.05, "gp": whole})[0]
        assert_allclose(first + second, whole.predict(GRID)[0])
        assert_allclose(second, 0.3 * np.sin(5 * GRID) - 0.2, atol=0.15)
        with pytest.raises(AttributeError, match="term of a sum"):
            slow.predict(GRID)


def test_changed_data_are_refused():
    x, y = contaminated()
    with pm.Model() as model:
        gp = pb.gp.RCGP(cov_func=pm.gp.cov.ExpQuad(1, pm.LogNormal("ls")))
        gp.marginal_likelihood("y", pm.Data("X", x[:, None]), pm.Data("data", y), 0.05)
    logp = model.compile_logp()
    assert np.isfinite(logp({"ls_log__": 0.0}))
    for changed in (y + 1, y[:5]):
        pm.set_data({"data": changed}, model)
        with pytest.raises(ValueError, match="data of 'y' have changed"):
            logp({"ls_log__": 0.0})


def test_refusals():
    x, y = contaminated()
    gp = pb.gp.RCGP(cov_func=pm.gp.cov.ExpQuad(1, 1.0))
    with pm.Model():
        with pytest.raises(ValueError, match="X depends on random variables"):
            gp.marginal_likelihood("y", pm.Normal("x", x)[:, None], y, 0.1)
        with pytest.raises(TypeError, match="correlated noise"):
            gp.marginal_likelihood("y", x, y, pm.gp.cov.Matern12(1, 1.0))
    with pytest.raises(TypeError, match="only to another"):
        gp + pm.gp.Marginal()


def test_predictive_draws_raise_no_warning_and_hold_no_outliers():
    x, y = contaminated()
    y[7] = 1e3
    model, gp = build(pb.gp.RCGP, x, y)
    points = [{"ls": 0.5, "eta": 1.0, "sigma": 0.05}] * 100
    with model:
        gp.conditional("f", GRID[::10])
        options = {"random_seed": 1, "return_inferencedata": False}
        draws = pm.sample_posterior_predictive(
            points, var_names=["f", "y"], progressbar=False, **options
        )
        assert pm.sample_prior_predictive(2, var_names=["y"], **options)["y"].shape == (2, len(y))
    assert_allclose(draws["f"].mean((0, 1)), trend(GRID[::10]), atol=0.1)
    assert draws["y"].std() == pytest.approx(1, rel=0.2)


def test_small_units_are_not_swamped_by_jitter():
    x, y = contaminated()

    def predicted(unit):
        gp = pb.gp.RCGP(cov_func=unit**2 * pm.gp.cov.ExpQuad(1, 0.5))
        with pm.Model():
            gp.marginal_likelihood("y", x, unit * y, unit * 0.05)
            mean, variance = gp.predict(GRID, diag=True)
        return mean / unit, np.sqrt(variance) / unit

    assert_allclose(predicted(1e-5), predicted(1.0), atol=2e-3)
