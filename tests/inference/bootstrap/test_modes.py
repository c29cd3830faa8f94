import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_postbayes as pb
from tests.helpers import bootstrap, draws


def labellings(fit):
    return {tuple(order) for order in np.argsort(draws(fit, "mu"), axis=1)}


@pytest.mark.parametrize(("means", "n_labellings"), [([0, 40], 2), ([0, 2, 4], 6)])
def test_restarts_reach_every_labelling_and_a_fixed_start_keeps_one(rng, means, n_labellings):
    k = len(means)
    shares = [0.1, 0.3, 0.6] if k == 3 else [0.4, 0.6]
    y = rng.normal(rng.choice(means, 1000, p=shares))
    with pm.Model():
        w, mu = pm.Dirichlet("w", np.ones(k)), pm.Normal("mu", 0, 100, shape=k)
        pm.NormalMixture("y", w, mu, 1, observed=y)
        assert len(labellings(bootstrap(20, restarts=10))) == n_labellings
        fixed = bootstrap(20, restarts=0)
        with pytest.warns(UserWarning, match="several modes in .*'mu'"):
            default = bootstrap(20)
    for fit in (fixed, default):
        assert len(labellings(fit)) == 1
        np.testing.assert_allclose(np.sort(draws(fit, "mu").mean(0)), means, atol=0.6)


@pytest.mark.parametrize("is_own_loss", [False, True])
@pytest.mark.parametrize(("n_right", "least", "most"), [(50, 0.2, 0.8), (15, 0, 0)])
def test_a_second_mode_gets_the_draws_in_which_it_is_lower(rng, is_own_loss, n_right, least, most):
    y = rng.normal(np.repeat([-10, 10], [50, n_right]), 0.3)
    with pm.Model():
        mu = pm.Normal("mu", 0, 50)
        if is_own_loss:
            pb.Potential("y", observed=y, loss=lambda y: 1 - pt.exp(-((y - mu) ** 2)))
        else:
            pm.Cauchy("y", mu, 1, observed=y)
        mu = draws(bootstrap(100), "mu")
    assert np.all(np.abs(np.abs(mu) - 10) < 1.5)
    assert least <= np.mean(mu > 0) <= most


def test_a_rival_to_the_pilots_bulk_is_reported(rng):
    with pm.Model(), pytest.warns(UserWarning, match="second mode: 4. rows of 'y'"):
        y = rng.normal(np.repeat([-10, 10], [53, 47]))
        pm.Normal("y", pm.Normal("mu", 0, 50), 1, observed=y)
        bootstrap(10, loss=pb.MMD())


@pytest.mark.parametrize("seed", range(3))
def test_the_narrow_basin_of_a_frequency_is_found(seed):
    rng = np.random.default_rng(seed)
    t = rng.uniform(0, 20, 80)
    with pm.Model():
        wave = pm.HalfNormal("height", 2) * pt.sin(pm.Uniform("frequency", 0, 10) * t)
        pm.Normal("y", wave, pm.HalfNormal("s"), observed=np.sin(3.3 * t) + rng.normal(0, 0.5, 80))
        np.testing.assert_allclose(draws(bootstrap(5), "frequency"), 3.3, atol=0.05)


def test_the_frequency_is_searched_for_under_measurement_error(rng):
    t = rng.uniform(0, 20, 80)
    y = np.sin(3.3 * (t + rng.normal(0, 0.05, 80))) + rng.normal(0, 0.5, 80)
    with pm.Model():
        wave = pm.HalfNormal("height", 2) * pt.sin(pm.Uniform("frequency", 0, 10) * pm.Data("t", t))
        pm.Normal("y", wave, pm.HalfNormal("s"), observed=y)
        fit = bootstrap(5, measurement_error={"t": pb.Berkson(pm.Normal.dist(0, 0.05))})
    np.testing.assert_allclose(draws(fit, "frequency"), 3.3, atol=0.05)


def test_a_jump_a_wall_and_a_pit_are_each_named(rng):
    y = rng.uniform(0, 3, 100)
    with pm.Model(), pytest.raises(ValueError, match="depends on 'when' only through jumps"):
        levels, when = pm.Normal("levels", 0, 5, shape=2), pm.Uniform("when", 0, 100)
        pm.Normal("y", pt.switch(np.arange(100) < when, levels[0], levels[1]), observed=y)
        bootstrap()
    with pm.Model(), pytest.raises(ValueError, match=r"'end' sets an end of the support.*MMD"):
        pm.Uniform("y", 0, pm.HalfNormal("end", 9), observed=y)
        bootstrap()
    with pm.Model(), pytest.raises(ValueError, match="shrinks to zero on the 8 rows that equal 9"):
        means = pm.Normal("means", [1, 9], 3)
        sds = pm.HalfNormal("sds", 2, shape=2)
        pm.NormalMixture("y", [0.9, 0.1], means, sds, observed=np.append(y, [9] * 8))
        bootstrap()
