import cvxpy as cp
import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import pymc_postbayes as pb
from tests.helpers import sample

DEMAND = np.random.default_rng(0).gamma(9, 3, 60)


def newsvendor(order, demand):
    return 3 * cp.pos(order - demand) + 8 * cp.pos(demand - order)


def order_for(predictive, **options):
    return pb.decide(predictive, newsvendor, cp.Variable(), **options)


def costs_of(order, demand):
    return np.maximum(3 * (order - demand), 8 * (demand - order))


def demand_model(y):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 100), pm.HalfNormal("sigma", 50), observed=y)
    return model


@pytest.mark.parametrize("ball", ["mmd", "kl"])
def test_radius_zero_is_the_sample_average_and_a_large_one_is_minimax(ball):
    plain = order_for(DEMAND, ball=ball, radius=0)
    assert plain.x == pytest.approx(np.quantile(DEMAND, 8 / 11, method="inverted_cdf"))
    assert plain.worst_case_cost == pytest.approx(costs_of(plain.x, DEMAND).mean())
    minimax = (3 * DEMAND.min() + 8 * DEMAND.max()) / 11
    assert order_for(DEMAND, ball=ball, radius=5).x == pytest.approx(minimax)


def test_the_mmd_dual_equals_a_primal_solved_apart():
    found = order_for(DEMAND, radius=0.1, bandwidth=6, support=np.linspace(0, 80, 20))
    points, p = found.scenarios, found.probabilities
    sizes, axes = np.linalg.eigh(np.exp(-((points - points[:, None]) ** 2) / 72))
    root, q = axes[:, sizes > 1e-12] * np.sqrt(sizes[sizes > 1e-12]), cp.Variable(80, nonneg=True)
    ball = [cp.sum(q) == 1, cp.norm(root.T @ (q - p)) <= 0.1]

    def primal(order):
        return cp.Problem(cp.Maximize(costs_of(order, points) @ q), ball).solve(cp.CLARABEL)

    assert found.worst_case_cost == pytest.approx(primal(found.x), rel=1e-6)
    assert min(primal(found.x - 0.05), primal(found.x + 0.05)) > found.worst_case_cost
    assert abs(found.gap) < 1e-6
    assert found.worst_case[p == 0].sum() > 0.05


def test_the_kl_decision_minimises_the_dual_found_by_search():
    def worst(order):
        def dual(gamma):
            return gamma * (0.2 + special.logsumexp(costs_of(order, DEMAND) / gamma, b=1 / 60))

        return optimize.minimize_scalar(dual, bounds=(0.1, 1000), method="bounded").fun

    best = optimize.minimize_scalar(worst, bounds=(0, 60), options={"xatol": 1e-8})
    found = order_for(DEMAND, ball="kl", radius=0.2)
    assert found.worst_case_cost == pytest.approx(best.fun, abs=1e-6)
    assert found.x == pytest.approx(best.x, abs=1e-3)
    assert stats.entropy(found.worst_case, found.probabilities) == pytest.approx(0.2)
    assert abs(found.gap) < 1e-6


@given(st.sampled_from(["mmd", "kl"]), st.floats(-5, 0.5), st.sampled_from([1e-6, 1e-2, 1e7]))
def test_units_do_not_matter_and_a_larger_ball_costs_more(ball, log_radius, unit):
    radius = 10**log_radius
    plain, scaled = (order_for(u * DEMAND, ball=ball, radius=radius) for u in (1, unit))
    assert scaled.worst_case_cost / unit == pytest.approx(plain.worst_case_cost, rel=1e-6)
    assert abs(plain.gap) < 1e-6 * plain.worst_case_cost
    wider = order_for(DEMAND, ball=ball, radius=2 * radius)
    assert plain.expected_cost <= plain.worst_case_cost <= wider.worst_case_cost + 1e-6


def test_a_gaussian_portfolio_matches_its_closed_form(rng):
    mean, sds = np.array([2.5, 0.5, 3.5]), np.sqrt([5, 10, 30])
    with pm.Model():
        y = mean + sds * rng.normal(size=(400, 3))
        pm.MvNormal("y", pm.Flat("mu", shape=3), np.diag(sds**2), observed=y)
        x = cp.Variable(3, nonneg=True)
        options = {"constraints": [cp.sum(x) == 1], "ball": "kl", "radius": 0.1, "random_seed": 1}
        found = pb.decide(sample(loss=pb.LogLoss()), lambda x, r: -r @ x, x, **options)
    risk = -y.mean(axis=0) @ x + np.sqrt(0.2) * cp.norm(cp.multiply(sds, x))
    exact = cp.Problem(cp.Minimize(risk), [cp.sum(x) == 1]).solve(cp.CLARABEL)
    assert found.worst_case_cost == pytest.approx(exact, abs=0.05)
    np.testing.assert_allclose(found.x, x.value, atol=0.04)


def test_under_contamination_the_robust_newsvendor_costs_less(rng):
    y = rng.normal(25, 5, 40)
    y[:4] += 50
    with demand_model(y):
        bayes = order_for(sample(loss=pb.LogLoss()), radius=0, random_seed=1)
        robust = order_for(sample(loss=pb.WSM()), random_seed=1)
    # The ordinary predictive is nearly Student's t.
    predictive = stats.t(38, y.mean(), y.std() * np.sqrt(41 / 38))
    assert bayes.x == pytest.approx(predictive.ppf(8 / 11), abs=0.3)
    assert 0.05 < robust.radius < 0.15
    future = rng.normal(25, 5, 10**4)
    assert costs_of(robust.x, future).mean() < 0.6 * costs_of(bayes.x, future).mean()


def test_a_regression_needs_predictions_for_the_row_in_question(rng):
    price = rng.uniform(1, 3, 50)
    with pm.Model():
        data = pm.Data("price", price)
        mean = 40 + pm.Normal("slope", 0, 20) * data
        pm.Normal("y", mean, 1, observed=rng.normal(40 - 10 * price), shape=data.shape)
        fit = sample(250, loss=pb.WSM())
        with pytest.raises(ValueError, match="rows of 'y' differ in distribution"):
            order_for(fit)
        pm.set_data({"price": [2.0]})
        options = {
            "compile_kwargs": {"mode": "FAST_COMPILE"},
            "progressbar": False,
            "random_seed": 1,
        }
        pm.sample_posterior_predictive(fit, predictions=True, extend_inferencedata=True, **options)
        assert order_for(fit, radius=0).x == pytest.approx(20 + stats.norm.ppf(8 / 11), abs=0.4)


def test_several_variables_and_tied_scenarios():
    early, late = cp.Variable(nonneg=True), cp.Variable(nonneg=True)
    found = pb.decide(
        [[3], [3], [3], [10]],
        lambda x, demand: x[0] + 2 * x[1] + 3 * cp.pos(demand - x[0] - x[1]),
        [early, late],
        constraints=[early <= 2],
        radius=0,
    )
    np.testing.assert_allclose(found.x, [2, 1], atol=1e-7)
    assert found.probabilities.tolist() == [0.75, 0.25]


X = cp.Variable()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"predictive": [1.0, np.nan]}, "missing or infinite value at position 1"),
        ({"radius": "auto"}, "how many rows of data"),
        ({"radius": -1}, "radius, unless it is 0, must be a positive"),
        ({"ball": "kl", "support": [0.0]}, "only reweighs the scenarios"),
        ({"support": np.zeros((2, 2))}, "each of its rows must be a scenario"),
        ({"bandwidth": 0}, "bandwidth must be"),
        ({"cost": lambda x, d: cp.sum(cp.abs(x - d))}, "one entry for each of the 60 scenarios"),
        ({"cost": lambda x, d: cp.minimum(x, d)}, "convex in x"),
        ({"cost": lambda x, d: -x * d}, "falls without limit"),
        ({"constraints": [X >= 1, X <= 0]}, "some x meets the constraints"),
        ({"x": cp.Variable(integer=True)}, "continuous variables"),
    ],
)
def test_what_cannot_be_decided_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        pb.decide(**{"predictive": DEMAND, "cost": newsvendor, "x": X, "radius": 0.1} | changes)


def test_the_bandwidth_of_many_scenarios_is_their_median_distance(rng):
    demand = rng.gamma(9, 3, 900)
    median = np.median(np.abs(demand[:, None] - demand)[np.triu_indices(900, 1)])
    assert order_for(demand, radius=0.05).bandwidth.item() == pytest.approx(median, rel=0.01)
