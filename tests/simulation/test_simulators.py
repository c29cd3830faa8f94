import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import integrate, stats

import pymc_postbayes as pb
from benchmarks.simulators import G_AND_K, g_and_k, g_and_k_data, gaussian_location
from tests.helpers import assert_recovers, assert_same_law, bootstrap, draws, loss_rows, sample


def fit_mmd(n_draws=50, **options):
    return bootstrap(n_draws, **{"loss": pb.MMD(), **options})


def shifted(y, by=100.0):
    return y + by * (np.arange(len(y)) < len(y) / 10).reshape(-1, *[1] * (y.ndim - 1))


def location_scale(y, simulate, unit=1.0):
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 100 * unit), pm.HalfNormal("sigma", 10 * unit)
        pm.Simulator("y", simulate, mu, sigma, observed=y)
    return model


def normal(rng, mu, sigma, size):
    return rng.normal(mu, sigma, size)


def test_g_and_k_as_a_graph_and_as_a_black_box(rng):
    y = g_and_k_data(rng, 0.1)
    graph, box = (fit_mmd(250, model=g_and_k(y, is_black_box)) for is_black_box in (False, True))
    for fit in (graph, box):
        assert_recovers(fit, 0.15, **G_AND_K)
        assert fit.calibration["outlier_share_y"] == pytest.approx(0.1, abs=0.015)
        np.testing.assert_array_equal(np.flatnonzero(fit.robust_weight["y"] < 0.1), range(204))
    for name in G_AND_K:
        assert_same_law(draws(graph, name), draws(box, name), effective_draws=150)


def test_the_published_objective_spreads_a_tail_to_imitate_lost_mass(rng):
    fit = fit_mmd(model=g_and_k(g_and_k_data(rng, 0.1)), loss=pb.MMD(free_mass=False))
    assert draws(fit, "log_k").mean() > G_AND_K["log_k"] + 0.3


@pytest.mark.parametrize(
    ("kernel", "profile"),
    [("gaussian", lambda r: np.exp(-(r**2) / 2)), ("imq", lambda r: (1 + r**2) ** -0.5)],
)
def test_a_given_bandwidth_and_rate_give_the_formula(rng, kernel, profile):
    def cubic(a, size):
        z = pm.Normal.dist(size=size)
        return a * z + 0.1 * z**3

    y = rng.normal(size=40)
    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("a", 1, 0.2), dist=cubic, observed=y)
    found = loss_rows(pb.generalise(model, pb.MMD(kernel, [0.7, 2.0]), 3.0), a=1.2)
    z = np.linspace(-6, 6, 601)
    values, chances = 1.2 * z + 0.1 * z**3, stats.norm.pdf(z) * (z[1] - z[0])

    def k(other):
        return sum(profile((values[:, None] - other) / length) for length in (0.7, 2.0))

    expected = 3 * (chances @ k(values) @ chances - 2 * chances @ k(y))
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_mmd_bayes_has_the_bootstraps_spread(rng):
    model = location_scale(shifted(rng.normal(3, 2, 500)), normal)
    bayes, boot = sample(model=model, loss=pb.MMD()), fit_mmd(500, model=model)
    for name in ("mu", "sigma"):
        assert_same_law(draws(bayes, name), draws(boot, name))


def test_multivariate_rows(rng):
    fit = fit_mmd(200, model=gaussian_location(rng, 0.1))
    assert_recovers(fit, 0.09, theta=1)
    assert fit.robust_weight["y"].shape == (200,)


def test_columns_that_a_black_box_ties_together(rng):
    def pairs(rng, rho, size):
        z = rng.normal(size=(2, size[0]))
        return np.column_stack([z[0], rho.item() * z[0] + np.sqrt(1 - rho.item() ** 2) * z[1]])

    with pm.Model():
        y = shifted(pairs(rng, np.array(-0.6), (600,)))
        pm.Simulator("y", pairs, pm.Uniform("rho", -1, 1), observed=y)
        assert_recovers(fit_mmd(), 0.06, rho=-0.6)


@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1e6, 0), (1, 50)])
def test_units_and_row_order_do_not_matter(rng, unit, offset):
    y = shifted(rng.normal(3, 2, 300), 1e200 if offset else 100)
    plain = fit_mmd(250, model=location_scale(y, normal))
    other = fit_mmd(250, model=location_scale(unit * y[::-1] + offset, normal, unit))
    assert_same_law(draws(plain, "mu"), (draws(other, "mu") - offset) / unit, 300)
    assert_same_law(draws(plain, "sigma"), draws(other, "sigma") / unit, 300)


def test_frequency_weights_and_missing_rows(rng):
    y = rng.poisson(6.0, 400).astype(float)
    values, counts = np.unique(y, return_counts=True)

    def fit(data, **options):
        with pm.Model():
            rate = pm.HalfNormal("rate", 20)
            pm.Simulator("y", lambda rng, rate, size: rng.poisson(rate, size), rate, observed=data)
            return draws(fit_mmd(250, **options), "rate")

    whole = fit(y)
    assert_same_law(whole, fit(values, frequency_weights=counts), 300)
    with pytest.warns(pm.exceptions.ImputationWarning):
        assert_same_law(whole, fit(np.append(y, np.nan)), 300)


def test_a_scan(rng):
    def walk(decay, size):
        def step(x, rng, decay):
            rng, new = pm.TruncatedNormal.dist(decay * x, lower=-1, rng=rng, return_next_rng=True)
            return new, rng

        first = [pm.Normal.dist(size=size), pt.random.shared_rng(seed=None)]
        options = {"non_sequences": [decay], "n_steps": 5, "return_updates": False}
        return pytensor.scan(step, outputs_info=first, **options)[0][-1]

    y = rng.normal(size=1000)
    for _ in range(5):
        y = stats.truncnorm.rvs(-1 - 0.7 * y, np.inf, 0.7 * y, random_state=rng)
    with pm.Model():
        pm.CustomDist("y", pm.Uniform("decay", 0, 1), dist=walk, observed=shifted(y))
        assert_recovers(fit_mmd(), 0.05, decay=0.7)


@pytest.mark.parametrize("kind", ["graph", "counts", "censored"])
def test_rows_with_covariates(rng, kind):
    x, z = rng.normal(size=(2, 300))

    def skewed(mu, size):
        z = pm.Normal.dist(size=size)
        return mu + z + 0.3 * z**2

    with pm.Model():
        a, b = pm.Normal("a", 0, 5), pm.Normal("b", 0, 5)
        if kind == "graph":
            pm.CustomDist("y", a + b * x, dist=skewed, observed=shifted(2 + x / 2 + z + 0.3 * z**2))
        elif kind == "censored":
            y = shifted(np.maximum(2 + x / 2 + z, 1.5))
            pm.Censored("y", pm.Normal.dist(a + b * x), lower=1.5, upper=None, observed=y)
        else:
            y = shifted(rng.poisson(np.exp(2 + x / 2)))
            pm.Simulator(
                "y", lambda rng, a, b, size: rng.poisson(np.exp(a + b * x)), a, b, observed=y
            )
        fit = fit_mmd()
    assert_recovers(fit, 0.1, a=2, b=0.5)
    assert (fit.robust_weight["y"][:30] < 0.1).all()


@pytest.mark.parametrize("noise", [0, 0.1])
def test_an_ode_solver_that_cannot_take_padded_parameters(rng, noise):
    times = np.linspace(0, 8, 60)

    def solve(rng, rate, capacity, size=None):
        def growth(y, t):
            return np.array([rate * y[0] * (1 - y[0] / capacity)])

        return integrate.odeint(growth, [0.2], times)[:, 0] + noise * rng.normal(size=60)

    y = solve(rng, 1.2, 5.0) + (0.1 - noise) * rng.normal(size=60) + 9 * (np.arange(60) % 10 == 3)
    with pm.Model():
        pm.Simulator("y", solve, pm.HalfNormal("rate", 2), pm.HalfNormal("capacity", 9), observed=y)
        assert_recovers(fit_mmd(), 0.04, rate=1.2, capacity=5)


@pytest.mark.parametrize("failure", ["nan", "raise"])
def test_a_simulator_that_fails_in_part_of_the_space_is_survived(rng, failure):
    def simulate(rng, mu, sigma, size):
        if np.any(mu < 2.9) and failure == "raise":
            raise FloatingPointError
        return normal(rng, mu, sigma, size) + np.where(mu < 2.9, np.nan, 0)

    fit = fit_mmd(model=location_scale(rng.normal(3.2, 2, 300), simulate))
    assert_recovers(fit, 0.15, mu=3.2, sigma=2)


@pytest.mark.parametrize(
    ("simulate", "message"),
    [
        (lambda rng, mu, sigma, size: 1 / 0, "At mu = .*, sigma = .*raised ZeroDivisionError"),
        (lambda rng, mu, sigma, size: np.full(size, np.nan), "At mu = .*returned NaN"),
        (lambda rng, mu, sigma, size: rng.normal(size=7), r"shape \(7,\) at mu = .*\(100,\)"),
        (lambda _, *rest: normal(np.random.default_rng(), *rest), "ignores its random.*mu = "),
        (lambda _, *rest: normal(np.random.default_rng(0), *rest), "ignores its random.*mu = "),
        (lambda rng, mu, sigma, size: mu + np.zeros(size), "ignores its random.*mu = "),
        (lambda *arguments: np.sort(normal(*arguments)), "dependent rows"),
    ],
)
def test_a_faulty_simulator_is_named(rng, simulate, message):
    with pytest.raises(ValueError, match=message):
        fit_mmd(model=location_scale(rng.normal(size=100), simulate))


def test_tied_data_and_losses_that_need_a_density_are_refused(rng):
    with pytest.raises(ValueError, match="'y' are so tied that their bandwidth is 0: 90%"):
        fit_mmd(model=location_scale(np.append(np.zeros(90), rng.normal(size=10)), normal))
    with pytest.raises(ValueError, match=r"Simulator with no log-density.*pb.MMD\(\)"):
        bootstrap(model=location_scale(rng.normal(size=10), normal))


def test_a_free_sign_is_reported(rng):
    with pm.Model(), pytest.warns(UserWarning, match="second mode"):
        y = rng.normal(4, 1, 200)
        pm.Simulator(
            "y", lambda rng, a, size: rng.normal(a**2, 1, size), pm.Normal("a", 0, 3), observed=y
        )
        fit_mmd(5)


@pytest.mark.parametrize("kind", ["binary", "rare", "tobit", "inflated", "inflated box"])
def test_rows_that_mostly_take_one_value(rng, kind):
    x = rng.normal(size=200)

    def simulate(rng, a, b, size=None):
        if kind == "binary":
            return rng.binomial(1, 1 / (1 + np.exp(-a - b * x)))
        if kind == "tobit":
            return np.maximum(rng.normal(a + b * x), 0)
        if kind == "rare":
            return rng.poisson(np.exp(a + b * x))
        return rng.poisson(np.exp(2.5 + a + b * x / 2)) * (rng.random(200) < 0.4)

    y = simulate(rng, -0.5, 1.0)
    with pm.Model():
        a, b = pm.Normal("a", 0, 3), pm.Normal("b", 0, 3)
        if kind == "inflated":
            pm.ZeroInflatedPoisson("y", 0.4, pt.exp(2.5 + a + b * x / 2), observed=y)
        else:
            pm.Simulator("y", simulate, a, b, observed=y)
        assert_recovers(fit_mmd(25), 0.3, a=-0.5, b=1)


def test_flat_priors_far_from_the_data(rng):
    with pm.Model():
        pm.Simulator(
            "y", normal, pm.Flat("m"), pm.HalfFlat("s"), observed=rng.normal(5e4, 300, 200)
        )
        assert_recovers(fit_mmd(25), 30, m=5e4, s=300)
