import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_postbayes as pb
from tests.helpers import bootstrap, draws, mean_model, regression, regression_data, sample


def gaussian_divergence(before, after):
    """Return KL between the Gaussians that two sets of draws describe."""
    first, second = (np.atleast_2d(np.cov(x.T)) for x in (before, after))
    ratio, offset = np.linalg.solve(second, first), np.ravel(after.mean(0) - before.mean(0))
    distance = offset @ np.linalg.solve(second, offset)
    return (np.trace(ratio) - len(ratio) - np.linalg.slogdet(ratio)[1] + distance) / 2


def moved(y, row, value):
    return np.where(np.arange(len(y)) == row, value, y)


def test_bayes_is_exactly_quadratic(rng):
    y = rng.normal(size=20)
    with mean_model(y):
        curve = pb.influence(sample(100, loss=pb.LogLoss()), row=3)
    assert curve.attrs == {"entry": "y[3]", "observed": y[3]}
    assert curve.sizes["value"] == 21
    np.testing.assert_allclose(curve["kl"], (curve["value"] - y[3]) ** 2 / 40, rtol=1e-7)


@pytest.mark.parametrize(
    ("sampler", "loss"), [(sample, pb.WSM()), (sample, pb.MMD()), (bootstrap, pb.MMD())]
)
def test_a_robust_loss_is_bounded_and_matches_refits(sampler, loss, rng):
    y, values = rng.normal(size=20), [2.0, 30.0, 1e8]
    y[0] = -1.5
    fit = sampler(2500, model=mean_model(y), loss=loss)
    curve = pb.influence(fit, model=mean_model(y), row=0, values=values)
    assert curve["kl"][2] == pytest.approx(curve["kl"][1].item(), rel=0.01)
    assert curve["kl"][2] < curve["kl"][0] < 0.5
    before = draws(fit, "mu")
    for k, value in enumerate(values[:2]):
        after = draws(sampler(2500, model=mean_model(moved(y, 0, value)), loss=loss), "mu")
        assert curve["kl"][k] == pytest.approx(gaussian_divergence(before, after), rel=0.15)
        shift = (after.mean() - before.mean()) / before.std()
        assert curve["shift"][k, 0] == pytest.approx(shift, abs=0.04)


def test_a_posterior_that_is_not_gaussian_matches_its_closed_form(rng):
    y, values = rng.poisson(2, 10), np.array([0, 6, 40, 400])
    with pm.Model():
        pm.Poisson("y", pm.Gamma("rate", 1, 1), observed=y)
        curve = pb.influence(sample(loss=pb.LogLoss()), row=1, values=values)
    before = stats.gamma(1 + y.sum(), scale=1 / 11)
    for k, value in enumerate(values):
        after = stats.gamma(1 + moved(y, 1, value).sum(), scale=1 / 11)
        exact = before.expect(lambda x, after=after: before.logpdf(x) - after.logpdf(x))
        assert curve["kl"][k] == pytest.approx(exact, rel=0.08)
        shift = (after.mean() - before.mean()) / before.std()
        assert curve["shift"][k, 0] == pytest.approx(shift, rel=0.05, abs=0.03)


def test_the_default_values_stay_in_the_support(rng):
    with pm.Model():
        pm.Binomial("y", 10, pm.Beta("p", 1, 1), observed=rng.binomial(10, 0.3, 20))
        fit = sample(loss=pb.LogLoss())
        values = pb.influence(fit)["value"].values
        assert set(values) <= set(range(11))
        assert len(values) > 7
        with pytest.raises(ValueError, match=r"cannot take the values 2\.5, 11"):
            pb.influence(fit, values=[2, 2.5, 11])
        with pytest.raises(ValueError, match="0 rows with y_dim_0 = 20"):
            pb.influence(fit, row=20)


def test_counts_with_a_fixed_total_cannot_move_alone(rng):
    with pm.Model():
        p = pm.Beta("p", 1, 1)
        pm.Multinomial("y", 5, [p, 1 - p], observed=rng.multinomial(5, [0.5, 0.5], 10))
        curve = pb.influence(sample(100, loss=pb.LogLoss()))
    assert curve["value"].values.tolist() == [curve.attrs["observed"]]


def test_one_entry_of_a_vector_moves(rng):
    y = rng.normal(size=(10, 2))
    with pm.Model(coords={"unit": list("abcdefghij"), "axis": ["u", "v"]}):
        mu = pm.Flat("mu", dims="axis")
        pm.MvNormal("y", mu, np.eye(2), observed=y, dims=("unit", "axis"))
        fit = sample(loss=pb.LogLoss())
        curve = pb.influence(fit, row={"axis": "v", "unit": "c"}, values=y[2, 1] + 10)
    assert curve["kl"].item() == pytest.approx(5)
    assert curve["shift"].sel(parameter="mu[u]").item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("loss", [pb.LogLoss(), pb.WSM(pb.weights.Constant())], ids=repr)
def test_sensitivity_matches_refits_at_other_rates(loss, rng):
    X, y = regression_data(rng, n=30, p=3)
    if loss == pb.LogLoss():
        model = regression(X, y)
    else:
        with pm.Model() as model:
            pm.Normal("y", X @ pm.Normal("beta", 0, 0.3, shape=3), 1, observed=y)
    fit = sample(2500, model=model, loss=loss, learning_rate=0.8)
    table = pb.sensitivity(fit, [0.5, 8], model=model)
    assert table.index.unique("factor").tolist() == [0.5, 1, 8]
    for factor in (0.5, 8):
        refit = sample(2500, model=model, loss=loss, learning_rate=0.8 * factor)
        expected, found = pb.compare({0: refit}).droplevel("fit"), table.xs(factor, level="factor")
        for column in ("mean", "sd", "eti89_lb", "eti89_ub"):
            np.testing.assert_array_less(abs(found[column] - expected[column]), 0.15 * found["sd"])


def test_sensitivity_scales_the_whole_calibrated_loss(rng):
    with pm.Model():
        y = rng.normal(size=(80, 2)) * [1, 0.2]
        pm.MvNormal("y", pm.Flat("mu", shape=2), np.diag([1, 0.04]), observed=y)
        table = pb.sensitivity(sample(loss=pb.WSM()), 4)
        with pytest.raises(ValueError, match="bootstrap takes its spread from the data"):
            pb.sensitivity(bootstrap(10, loss=pb.WSM()))
    sds = table["sd"].unstack()
    np.testing.assert_allclose(sds[4], sds[1] / 2, rtol=0.03)


def test_a_bootstrap_matches_refits_at_a_row_of_high_leverage(rng):
    X, y = regression_data(rng, n=40, p=2)
    X[0, 1], y[0] = -3, -2.5

    def fit(y):
        with pm.Model() as model:
            pm.Normal("y", X @ pm.Normal("beta", 0, 10, shape=2), 1, observed=y)
            return model, bootstrap(2000, loss=pb.MMD())

    model, before = fit(y)
    curve = pb.influence(before, model=model, row=0, values=[0.5, 20])
    for value, found in zip(curve["value"].values, curve["kl"].values, strict=True):
        after = draws(fit(moved(y, 0, value))[1], "beta")
        assert found == pytest.approx(gaussian_divergence(draws(before, "beta"), after), rel=0.12)


def test_sensitivity_follows_a_hierarchys_scale(rng):
    group = np.arange(120) % 30
    y = 0.4 * rng.normal(size=30)[group] + rng.normal(size=120)
    with pm.Model():
        effect = pm.Normal("effect", 0, pm.HalfNormal("tau", 1), shape=30)
        pm.Normal("y", effect[group], 1, observed=y)
        table = pb.sensitivity(sample(500, loss=pb.LogLoss()), 4)
        expected = draws(sample(loss=pb.LogLoss(), learning_rate=4), "tau")
    assert table["mean"]["tau", 4] == pytest.approx(expected.mean(), abs=0.15 * expected.std())
    assert table["sd"]["tau", 4] == pytest.approx(expected.std(), rel=0.12)
