import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, stats

import pymc_postbayes as pb
from pymc_postbayes.calibration.simulated import fit
from pymc_postbayes.simulation.features import resolving_lengths, robust_scales
from tests.helpers import assert_recovers, bootstrap, draws, loss_rows

X = np.linspace(-1, 1, 60)


def censored(a, x):
    """Return a Weibull's values, ended at 2, and their chances."""
    law, edges = stats.weibull_min(0.8, scale=np.exp(a + x)), np.linspace(0, 2, 801)
    return np.append((edges[1:] + edges[:-1]) / 2, 2), np.diff(law.cdf(edges), append=1)


def inflated(a, x):
    values = np.arange(40)
    return values, 0.6 * stats.poisson.pmf(values, np.exp(a + x)) + 0.4 * (values == 0)


def mixed(a, x):
    values = np.linspace(-9, 12, 800)
    density = 0.3 * stats.norm.pdf(values, -2, 0.5) + 0.7 * stats.norm.pdf(values, a)
    return values, density / integrate.trapezoid(density)


@pytest.mark.parametrize(
    ("law", "family"),
    [
        (
            censored,
            lambda a, y: pm.Censored("y", pm.Weibull.dist(0.8, pt.exp(a + X)), None, 2, observed=y),
        ),
        (inflated, lambda a, y: pm.ZeroInflatedPoisson("y", 0.6, pt.exp(a + X), observed=y)),
        (
            mixed,
            lambda a, y: pm.NormalMixture("y", [0.3, 0.7], pt.stack([-2, a]), [0.5, 1], observed=y),
        ),
    ],
    ids=["censored", "inflated", "mixed"],
)
def test_the_loss_is_the_formula(rng, law, family):
    y = np.array([rng.choice(v, p=p / p.sum()) for v, p in (law(1, x) for x in X)])
    with pm.Model() as model:
        family(pm.Normal("a", 1, 0.5), y)
    found = loss_rows(pb.generalise(model, pb.MMD(bandwidth=1.0), 1.0), a=1.1)
    values = law(1.1, 0)[0]
    chances = np.array([law(1.1, x)[1] for x in X])
    pairs, fits = (np.exp(-((z[:, None] - values) ** 2) / 2) for z in (values, y))
    np.testing.assert_allclose(found, np.vecdot(chances, chances @ pairs - 2 * fits), atol=0.004)


def test_ordinal_data_are_fitted_nearly_as_well_as_by_likelihood(rng):
    x = rng.normal(size=400)
    y = np.digitize(1.5 * x + rng.logistic(size=400), [-1, 0.5, 2])
    with pm.Model():
        cuts = pm.Normal("cuts", [-1, 0, 1], 3, transform=pm.distributions.transforms.ordered)
        pm.OrderedLogistic("y", pm.Normal("slope", 0, 3) * x, cuts, observed=y, compute_p=False)
        robust, plain = bootstrap(100, loss=pb.MMD()), bootstrap(100)
    assert_recovers(robust, 0.2, slope=1.5, cuts=[-1, 0.5, 2])
    assert np.all(draws(robust, "cuts").std(axis=0) < 1.4 * draws(plain, "cuts").std(axis=0))


def test_a_support_that_moves_is_left_to_the_emulator(rng, monkeypatch):
    emulate, emulated = fit.emulate, []
    monkeypatch.setattr(fit, "emulate", lambda *x: emulated.append(x) or emulate(*x))
    y = np.where(rng.random(400) < 0.7, rng.uniform(0, 3, 400), rng.normal(-3, 1, 400))
    with pm.Model():
        parts = [pm.Uniform.dist(0, pm.HalfNormal("end", 5)), pm.Normal.dist(-3, 1)]
        pm.Mixture("y", [0.7, 0.3], parts, observed=y)
        assert_recovers(bootstrap(25, loss=pb.MMD()), 0.15, end=3)
    assert emulated


@pytest.mark.parametrize(("gap", "n_kernels"), [(0, 1), (6, 2)])
def test_separate_modes_get_a_finer_kernel(rng, gap, n_kernels):
    y, counts = rng.normal(gap * rng.integers(3, size=(1, 600))), np.ones(600)
    assert min(len(resolving_lengths(y / robust_scales(y, counts, "y"), counts)), 2) == n_kernels
