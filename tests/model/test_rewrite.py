import cloudpickle
import numpy as np
import pymc as pm
import pytest
from pymc.model.fgraph import clone_model
from pymc.model.transform.optimization import freeze_dims_and_data

import pymc_postbayes as pb
from tests.helpers import assert_recovers, assert_same_law, draws, logp, regression_data, sample

X, Y = regression_data(np.random.default_rng(0), n=60, p=2, shift=20)
POINT = {"a": 0.9, "b": 1.1, "sigma_log__": 0.1}


def build(declare=False, **options):
    with pm.Model(coords={"row": np.arange(60) + 100}) as model:
        x, y = pm.Data("x", X[:, 1], dims="row"), pm.Data("y_data", Y, dims="row")
        mean = pm.Deterministic(
            "mean", pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * x, dims="row"
        )
        sigma = pm.HalfNormal("sigma", 5)
        if declare:
            options = {"loss": pb.WSM()} | options
            pb.Potential("y", pm.Normal.dist(mean, sigma), observed=y, dims="row", **options)
        else:
            pm.Normal("y", mean, sigma, observed=y, dims="row")
    return model


def test_generalise_equals_a_declared_potential_and_leaves_its_input_alone():
    ordinary = build()
    before = dict(ordinary.named_vars), logp(ordinary, **POINT)
    general = pb.generalise(ordinary, pb.WSM())
    assert [each.name for each in general.potentials] == ["y_loss"]
    assert general.named_vars_to_dims["y_loss"] == ("row",)
    assert not general.observed_RVs
    assert logp(general, **POINT) == pytest.approx(logp(build(True), **POINT))
    assert (dict(ordinary.named_vars), logp(ordinary, **POINT)) == before


@pytest.mark.parametrize(
    "copy",
    [
        clone_model,
        freeze_dims_and_data,
        pb.generalise,
        lambda m: cloudpickle.loads(cloudpickle.dumps(m)),
    ],
)
def test_a_loss_survives_copying_and_can_be_undone(copy):
    model = build(True)
    assert logp(copy(model), **POINT) == pytest.approx(logp(model, **POINT))
    assert logp(pb.standard(copy(model)), **POINT) == pytest.approx(logp(build(), **POINT))


def test_interventions_reach_the_loss():
    model = build(True)
    fixed_slope = logp(pm.do(model, {"b": 1.1}), a=0.9, sigma_log__=0.1)
    assert fixed_slope == pytest.approx(
        logp(model, **POINT) - pm.logp(pm.Normal.dist(0, 10), 1.1).eval()
    )
    fixed_mean = pm.do(model, {"mean": 0.9 + 1.1 * X[:, 1]})
    assert logp(fixed_mean, **POINT | {"a": -0.9}) == pytest.approx(logp(model, **POINT))
    assert_recovers(sample(model=pm.do(model, {"sigma": 1.0})), 0.2, a=1, b=1)


def test_plain_pymc_inference_takes_the_model():
    model = build(True)
    exact, nuts = sample(model=model), pm.sample(model=model, chains=2, random_seed=1, quiet=True)
    mode = pm.find_MAP(model=model, progressbar=False, return_inferencedata=True, jitter=False)
    variational = pm.fit(20000, model=model, random_seed=1, progressbar=False).sample(
        500, random_seed=1
    )
    for name in ("a", "b", "sigma"):
        assert_same_law(draws(exact, name), draws(nuts, name))
        for other in (mode, variational):
            assert abs(draws(other, name).mean() - draws(exact, name).mean()) < 0.06


@pytest.mark.parametrize(
    "new", [{"x": -X[:, 1]}, {"y_data": Y + 5}, {"x": X[:30, 1], "y_data": Y[:30]}]
)
def test_new_data_never_meet_the_old_calibration(new):
    model, ordinary = build(True), build()
    compiled = model.compile_logp(mode="FAST_COMPILE")
    for each in (model, ordinary):
        pm.set_data(new, model=each, coords={"row": range(len(next(iter(new.values()))))})
    with pytest.raises(ValueError, match=r"data of 'y' have changed.*pb\.generalise"):
        compiled(POINT)
    with pytest.raises(ValueError, match=r"data of 'y' have changed.*pb\.generalise"):
        pm.sample(model=model, quiet=True)
    fresh = sample(20, model=ordinary, loss=pb.WSM())
    np.testing.assert_allclose(draws(sample(20, model=model), "b"), draws(fresh, "b"))


def test_a_loss_with_nothing_calibrated_follows_its_data():
    options = {"loss": pb.WSM(pb.weights.IMQ(0, 3)), "learning_rate": 0.5}
    model, ordinary = build(True, **options), build()
    for each in (model, ordinary):
        pm.set_data({"x": X[:30, 1], "y_data": Y[30:]}, model=each, coords={"row": range(30)})
    assert logp(model, **POINT) == pytest.approx(logp(pb.generalise(ordinary, **options), **POINT))


def test_initial_values_and_other_potentials_are_kept():
    with pm.Model() as model:
        mu = pm.Normal("mu", initval=0.5)
        pm.Potential("pull", -(mu**2))
        pm.Normal("y", mu, observed=Y)
    twin = pb.standard(pb.generalise(model, pb.WSM()))
    assert twin.rvs_to_initial_values[twin["mu"]] == 0.5
    assert logp(twin, mu=2.0) == pytest.approx(logp(model, mu=2.0))


def test_a_lagged_response_is_not_differentiated(rng):
    series = rng.normal(size=50)
    models = []
    for shared in (True, False):
        with pm.Model() as model:
            y = pm.Data("series", series) if shared else series
            dist = pm.Normal.dist(pm.Normal("rho") * y[:-1], 1)
            pb.Potential("y", dist, observed=y[1:], loss=pb.WSM(pb.weights.IMQ()), learning_rate=1)
        models.append(model)
    assert logp(models[0], rho=0.4) == pytest.approx(logp(models[1], rho=0.4))


def test_a_loss_of_ones_own_has_no_twin():
    with pm.Model() as model:
        mu = pm.Normal("mu")
        pb.Potential("y", observed=Y, loss=lambda y: (y - mu) ** 2)
    with pytest.raises(ValueError, match="'y' is a loss with no distribution"):
        pb.standard(model)
