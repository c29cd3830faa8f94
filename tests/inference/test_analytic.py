import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, stats

import pymc_postbayes as pb
from tests.helpers import assert_same_law, draws, method, regression, regression_data, sample

GIVEN = {"loss": pb.WSM(pb.weights.IMQ(0, 4)), "learning_rate": 0.5}


def assert_follows(values, cdf):
    assert stats.kstest(values, cdf).pvalue > 1e-3


def cdf_of(log_density, grid):
    total = integrate.cumulative_trapezoid(np.exp(log_density - log_density.max()), grid, initial=0)
    return lambda x: np.interp(x, grid, total / total[-1])


def test_several_variables_with_vector_priors_and_an_offset(rng):
    X, y = regression_data(rng, n=30, p=3)
    cov, offset = np.array([[2, 1], [1, 2.0]]), rng.normal(size=30)
    with pm.Model():
        intercept, slopes = pm.Normal("intercept", 1, 0.5), pm.MvNormal("slopes", [0, 2], cov)
        pm.Deterministic("theta", pt.concatenate([intercept[None], slopes]))
        pm.Normal("y", offset + intercept + X[:, 1:] @ slopes, 2, observed=y)
        fit = sample(10000, loss=pb.LogLoss(), learning_rate=0.25)
    prior = np.linalg.inv(np.block([[0.25, np.zeros(2)], [np.zeros((2, 1)), cov]]))
    precision = prior + X.T @ X / 16
    mean = np.linalg.solve(precision, prior @ [1, 0, 2] + X.T @ (y - offset) / 16)
    assert method(fit) == "analytic"
    whitened = (draws(fit, "theta") - mean) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(whitened.T @ whitened / 40000, np.eye(3), atol=0.03)
    np.testing.assert_allclose(whitened.mean(0), 0, atol=0.02)


def test_normal_inverse_gamma(rng):
    y = rng.normal(3, 2, 8)
    with pm.Model():
        sd = pt.sqrt(pm.InverseGamma("variance", 2, 3))
        pm.Normal("y", pm.Normal("mu", 0, sd), sd, observed=y)
        fit = sample(10000, loss=pb.LogLoss(), method="analytic")
    scale = 3 + (y @ y - y.sum() ** 2 / 9) / 2
    assert_follows(draws(fit, "variance"), stats.invgamma(6, scale=scale).cdf)
    assert_follows(draws(fit, "mu"), stats.t(12, y.sum() / 9, np.sqrt(scale / 54)).cdf)


def test_beta_binomial_and_gamma_poisson():
    with pm.Model():
        pm.Binomial("k", 10, pm.Beta("p", 0.5, 2), observed=[0, 0, 1])
        pm.Poisson("n", pm.Gamma("rate", 2, 1), observed=[3, 7])
        fit = sample(10000, loss=pb.LogLoss(), method="analytic")
    assert_follows(draws(fit, "p"), stats.beta(1.5, 31).cdf)
    assert_follows(draws(fit, "rate"), stats.gamma(12, scale=1 / 3).cdf)


def test_the_eight_schools_funnel():
    y, sd = np.array([28, 8, -3, 7, -1, 1, 18, 12.0]), np.array([15, 10, 16, 11, 9, 11, 10, 18.0])
    with pm.Model():
        pm.Normal("y", pm.Normal("effect", 0, pm.HalfCauchy("tau", 5), shape=8), sd, observed=y)
        fit = sample(10000, loss=pb.LogLoss(), method="analytic")
    tau = np.linspace(0, 150, 30001)
    log_density = stats.norm(0, np.hypot(sd, tau[:, None])).logpdf(y).sum(1) + stats.cauchy(
        0, 5
    ).logpdf(tau)
    assert_follows(draws(fit, "tau"), cdf_of(log_density, tau))
    shrinkage = 1 / (1 + (sd[0] / draws(fit, "tau")) ** 2)
    assert_follows(
        (draws(fit, "effect")[:, 0] - shrinkage * y[0]) / (sd[0] * np.sqrt(shrinkage)),
        stats.norm.cdf,
    )


def test_a_laplace_prior_is_not_taken_for_a_gaussian():
    with pm.Model():
        pm.Normal("y", pm.Laplace("mu", 0, 0.3), 1, observed=[2.5])
        fit = sample(10000, loss=pb.LogLoss())
    mu = np.linspace(-5, 8, 20001)
    assert_follows(draws(fit, "mu"), cdf_of(-np.abs(mu) / 0.3 - (mu - 2.5) ** 2 / 2, mu))


@pytest.mark.parametrize(
    "coefficients",
    [
        lambda: pm.Laplace("beta", 0, 1, shape=4),
        lambda: pt.switch((beta := pm.Normal("beta", shape=4)) > 1e3, 0, beta),
        lambda: pm.Normal("a", shape=4) * pm.Normal("b", shape=4),
    ],
    ids=["Laplace prior", "switch", "product"],
)
def test_what_is_not_quadratic_has_no_gaussian_draws(rng, coefficients):
    X, y = regression_data(rng)
    with pm.Model(), pytest.raises(ValueError, match="not quadratic in"):
        pm.Normal("y", X @ coefficients(), 1, observed=y)
        sample(method="analytic", **GIVEN)


def known_noise(X, y):
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Normal("beta", 0, 2, shape=X.shape[1]), 1, observed=y)
    return model


def random_intercepts(X, y):
    with pm.Model() as model:
        effects = pm.Normal("beta", 1, pm.HalfNormal("tau", 2), shape=10)
        pm.Normal(
            "y",
            effects[np.arange(len(y)) % 10],
            pm.HalfNormal("sigma", 5),
            observed=y + np.arange(len(y)) % 10 / 2,
        )
    return model


def bounded_coefficients(X, y):
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Uniform("beta", 0.9, 1.5, shape=4), 1, observed=y)
    return model


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (known_noise, GIVEN),
        (regression, {"loss": pb.WSM()}),
        (regression, {"loss": pb.KSD()}),
        (random_intercepts, {"loss": pb.WSM()}),
        (random_intercepts, {"loss": pb.LogLoss()}),
        (bounded_coefficients, {"loss": pb.WSM()}),
    ],
)
def test_exact_draws_agree_with_nuts(rng, build, options):
    model = build(*regression_data(rng, n=100, shift=10))
    exact, nuts = (sample(model=model, method=name, **options) for name in ("auto", "mcmc"))
    assert (method(exact), method(nuts)) == ("analytic", "mcmc")
    for name in exact.posterior:
        assert_same_law(draws(exact, name), draws(nuts, name))


def test_an_improper_posterior_is_refused():
    with pm.Model(), pytest.raises(ValueError, match="'beta' is improper"):
        pm.Normal("y", pm.Flat("beta", shape=2).sum(), 1, observed=[1.0, 2.0])
        sample(loss=pb.LogLoss())


def test_updates_equal_one_fit_to_all_the_data(rng):
    X, y = regression_data(rng, shift=10)
    fit = None
    for rows in np.array_split(np.arange(200), [120, 199]):
        fit = sample(20, model=known_noise(X[rows], y[rows]), previous=fit, **GIVEN)
    whole = sample(20, model=known_noise(X, y), **GIVEN)
    np.testing.assert_allclose(draws(fit, "beta"), draws(whole, "beta"), atol=1e-9)


def test_an_update_judges_even_a_single_row_against_the_earlier_ones(rng):
    X, y = regression_data(rng)
    first = sample(model=regression(X[:150], y[:150]), loss=pb.WSM())
    second = sample(model=regression(X[150:], y[150:]), loss=pb.WSM(), previous=first)
    third = sample(model=regression(X[:1], np.array([1e6])), loss=pb.WSM(), previous=second)
    whole = sample(model=regression(X, y), loss=pb.WSM())
    assert third.robust_weight["y"].item() < 1e-9
    for name in ("beta", "sigma"):
        np.testing.assert_allclose(draws(third, name), draws(whole, name), atol=0.03)
    with pytest.raises(ValueError, match="differ from those of the previous fit"):
        sample(model=known_noise(X, y), loss=pb.WSM(), previous=first)
    with pytest.raises(ValueError, match="not quadratic"):
        sample(
            model=regression(X, y),
            loss=pb.WSM(),
            previous=sample(model=regression(X, y), loss=pb.LogLoss()),
        )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "has no loss"),
        ({"loss": {"z": pb.WSM()}}, ValueError, r"names \['z'\]"),
        ({"loss": pb.WSM}, TypeError, "is a class"),
        ({"loss": pb.WSM(), "method": "exact"}, ValueError, "method must be"),
        ({"loss": pb.WSM(), "draws": 0}, ValueError, "draws must be"),
        ({"loss": pb.WSM(), "var_names": ["gamma"]}, ValueError, "var_names has"),
        ({"loss": pb.WSM(), "learningrate": 1}, TypeError, "does not take"),
    ],
)
def test_bad_arguments(rng, options, error, message):
    with pytest.raises(error, match=message):
        sample(model=regression(*regression_data(rng)), **options)


@pytest.mark.parametrize("offset", [300, 1e4])
def test_data_far_from_the_priors_centre_give_no_false_mode(rng, offset):
    group = np.arange(180) % 18
    y = rng.normal(0, 40, 18)[group] + rng.normal(0, 30, 180)
    fits = []
    for shift in (0, offset):
        with pm.Model():
            a = pm.Normal("a", pm.Normal("mu", 0, 1e6), pm.HalfNormal("tau", 100), shape=18)
            pm.Normal("y", a[group], pm.HalfNormal("sigma", 100), observed=y + shift)
            fits.append(sample(loss=pb.LogLoss(), method="analytic"))
    for name in ("tau", "sigma"):
        assert_same_law(*(draws(fit, name) for fit in fits), effective_draws=4000)


def test_an_update_matches_levels_by_their_coords():
    fit = None
    for levels, y in ((["A", "B"], [4.0, 0]), (["B", "A"], [0, 4.0])):
        with pm.Model(coords={"level": levels}):
            pm.Normal("y", pm.Flat("a", dims="level"), 1, observed=y)
            fit = sample(loss=pb.LogLoss(), previous=fit)
    np.testing.assert_allclose(draws(fit, "a").mean(0), [0, 4], atol=0.05)
