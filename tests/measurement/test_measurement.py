import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm

import pymc_postbayes as pb
from benchmarks.simulators import sigmoid_regression
from tests.helpers import assert_recovers, bootstrap, draws

UNIT_ERROR = pm.Normal.dist(0, 1)


def line(w, y, exact=None):
    with pm.Model() as model:
        w = pm.Data("x", w)
        slope = pm.Normal("slope", 0, 100, shape=w.get_value().shape[1:])
        fitted = pm.Normal("a", 0, 100) + pt.dot(w, slope)
        fitted += 0 if exact is None else pm.Normal("c", 0, 100) * exact
        pm.Normal("y", fitted, pm.HalfNormal("sigma", 10), observed=y)
    return model


@pytest.mark.parametrize("law", [pb.Berkson, pb.Classical])
@pytest.mark.parametrize("loss", [pb.MMD(), pb.TLS(), None], ids=["MMD", "TLS", "LogLoss"])
def test_the_default_objective_recovers_a_sigmoid(rng, law, loss):
    model = sigmoid_regression(rng, law, 500)
    fit = bootstrap(10, model=model, loss=loss, measurement_error={"x": law(UNIT_ERROR)})
    assert_recovers(fit, 0.45, intercept=1, slope=2, sigma=0.2)
    assert fit.constant_data["x"].shape == (500,)


def test_the_published_objective_flattens_the_slope(rng):
    error = {"x": pb.Berkson(UNIT_ERROR, 100, objective="published")}
    fit = bootstrap(
        3, model=sigmoid_regression(rng, pb.Berkson), loss=pb.MMD(), measurement_error=error
    )
    assert draws(fit, "slope").mean() == pytest.approx(0.66, abs=0.12)


def test_published_total_least_squares_is_the_smallest_eigenvector(rng):
    w = rng.normal(10, 2, 200)
    y = 1 + 2 * w + rng.normal(size=200)
    error = {"x": pb.Berkson(pm.Normal.dist(0, 0.5), 1e6, objective="published")}
    fit = bootstrap(2, model=line(w, y), loss=pb.TLS(), measurement_error=error, prior_weight=0)
    normal = np.linalg.eigh(np.cov(w, y, ddof=0) + np.diag([0.25, 0]))[1][:, 0]
    np.testing.assert_allclose(draws(fit, "slope"), -normal[0] / normal[1], rtol=1e-3)


def test_classical_error_in_a_line_matches_the_method_of_moments(rng):
    true = rng.normal(size=1000)
    w, y = true + 0.8 * rng.normal(size=1000), 2 * true + rng.normal(size=1000)
    error = {"x": pb.Classical(pm.Normal.dist(0, 0.8))}
    slope = draws(bootstrap(100, model=line(w, y), loss=pb.TLS(), measurement_error=error), "slope")
    covariances = [np.cov(w, y, aweights=x) for x in rng.standard_exponential((2000, 1000))]
    expected = np.array([c[0, 1] / (c[0, 0] - 0.64) for c in covariances])
    assert slope.mean() == pytest.approx(expected.mean(), abs=0.03)
    assert slope.std() == pytest.approx(expected.std(), rel=0.12)


def test_an_alpha_of_zero_ignores_the_error(rng):
    w, noise = rng.normal(size=(2, 300))
    error = {"x": pb.Classical(pm.Normal.dist(0, 0.5), alpha=0)}
    slope = draws(bootstrap(100, model=line(w, 2 * w + noise), measurement_error=error), "slope")
    peer = sm.OLS(2 * w + noise, sm.add_constant(w)).fit(cov_type="HC0")
    assert slope.mean() == pytest.approx(peer.params[1], abs=0.01)
    assert slope.std() == pytest.approx(peer.bse[1], rel=0.12)


def test_several_covariates_with_a_scale_for_each_row_and_outliers(rng):
    exact, first, second = rng.normal(size=(3, 400))
    true = np.column_stack([first + exact, second + first])
    scales = rng.uniform(0.2, 0.9, (400, 2))
    y = true @ [2, -1] + exact + 0.5 * rng.normal(size=400) + 50 * (np.arange(400) < 40)
    model = line(true + scales * rng.normal(size=(400, 2)), y, exact)
    error = {"x": pb.Classical(pm.Normal.dist(0, scales))}
    fit = bootstrap(8, model=model, loss=pb.MMD(), measurement_error=error)
    assert_recovers(fit, 0.25, slope=[2, -1], c=1, a=0)
    assert (fit.robust_weight["y"][:40] < 0.1).all()
    assert (fit.robust_weight["y"][40:] < 0.1).sum() < 3


def test_a_given_prior_and_an_error_that_are_not_normal(rng):
    true = rng.exponential(1, 600)
    w, y = true + rng.laplace(0, 0.5, 600), 2 * true + 0.5 * rng.normal(size=600)
    error = {"x": pb.Classical(pm.Laplace.dist(0, 0.5), pm.Exponential.dist(1))}
    fit = bootstrap(10, model=line(w, y), loss=pb.TLS(), measurement_error=error)
    assert_recovers(fit, 0.15, slope=2, a=0)


def test_an_overstated_error_leaves_the_noise_scale_finite(rng):
    w, error, noise = rng.normal(size=(3, 300))
    model, stated = line(w, 2 * (w + error) + 0.3 * noise), pb.Berkson(pm.Normal.dist(0, 1.3))
    fit = bootstrap(10, model=model, loss=pb.MMD(), measurement_error={"x": stated})
    assert fit.sample_stats["converged"].all()
    assert draws(fit, "slope").mean() == pytest.approx(2, abs=0.5)


@pytest.mark.parametrize(
    ("loss", "errors", "message"),
    [
        (
            pb.MMD(),
            {"x": pb.Classical(pm.Normal.dist(0, 2))},
            "error variance of 'x', 4, is .* above",
        ),
        (pb.MMD(), {"w": pb.Berkson(UNIT_ERROR)}, r"\['w'\], but the model's pm.Data are \['x'\]"),
        (pb.MMD(), {"x": pb.Berkson(pm.Normal.dist(0, [1, 2]))}, "error of 'x' must be"),
        (None, {"x": pb.Classical(pm.Normal.dist(0, np.ones((50, 1))))}, "error of 'x' must be"),
        (pb.MMD(), {"x": pb.Berkson(pm.Normal.dist(0, -1))}, "error of 'x' has a scale"),
        (pb.WSM(), {"x": pb.Berkson(UNIT_ERROR)}, r"Use pb.MMD\(\) or pb.TLS"),
        (pb.TLS(), None, "none of its covariates has an error"),
    ],
)
def test_what_cannot_be_fitted_is_named(rng, loss, errors, message):
    with pytest.raises(ValueError, match=message):
        bootstrap(model=line(*rng.normal(size=(2, 50))), loss=loss, measurement_error=errors)


def test_a_covariate_that_the_model_standardises_is_refused(rng):
    with pm.Model(), pytest.raises(ValueError, match="depends on other rows of 'x'"):
        x = pm.Data("x", rng.normal(size=50))
        pm.Normal("y", pm.Normal("slope") * (x - x.mean()), observed=rng.normal(size=50))
        bootstrap(measurement_error={"x": pb.Berkson(UNIT_ERROR)})
    with pytest.raises(TypeError, match=r"made with .dist\(\)"):
        pb.Berkson(0.5)


def test_a_skewed_classical_error_keeps_its_shape(rng):
    true = rng.normal(size=1000)
    model = line(true + rng.exponential(0.6, 1000), 1 + 2 * true + 0.5 * rng.normal(size=1000))
    error = {"x": pb.Classical(pm.Exponential.dist(scale=0.6))}
    fit = bootstrap(5, model=model, loss=pb.MMD(), measurement_error=error)
    assert_recovers(fit, 0.1, a=1, slope=2, sigma=0.5)


def test_an_error_that_leaves_the_models_range_is_named(rng):
    with pm.Model(), pytest.raises(ValueError, match="model of 'y' is undefined"):
        x = pm.Data("x", rng.uniform(0.1, 3, 50))
        pm.Normal("y", pm.Normal("slope") * pt.log(x), observed=rng.normal(size=50))
        bootstrap(loss=pb.MMD(), measurement_error={"x": pb.Berkson(UNIT_ERROR)})


def test_a_classical_error_that_the_data_reject_is_scaled_down(rng):
    model, stated = sigmoid_regression(rng, pb.Classical), pb.Classical(pm.Normal.dist(0, 1.3))
    with pytest.warns(UserWarning, match=r"0\.[78] times its scale"):
        fit = bootstrap(3, model=model, loss=pb.MMD(), measurement_error={"x": stated})
    assert draws(fit, "slope").mean() == pytest.approx(2, abs=0.6)
