import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_postbayes as pb
from pymc_postbayes.diagnostics.draws import inferred_parameters
from pymc_postbayes.diagnostics.replicates import replicate
from pymc_postbayes.model.observations import find_observations
from tests.helpers import bootstrap, sample

Y = np.ones(2000)


def shifted_square(mu, size):
    return mu + pm.Normal.dist(size=size) ** 2


CASES = {
    "Normal": (lambda mu: pm.Normal("y", mu, 2, observed=Y), lambda mu: (mu, 2)),
    "Poisson": (lambda mu: pm.Poisson("y", mu, observed=Y), lambda mu: (mu, np.sqrt(mu))),
    "Mixture": (
        lambda mu: pm.NormalMixture("y", [0.2, 0.8], [mu - 4, mu + 1], 1, observed=Y),
        lambda mu: (mu, np.sqrt(5)),
    ),
    "MvNormal": (
        lambda mu: pm.MvNormal("y", mu * np.ones(2), 4 * np.eye(2), observed=Y.reshape(-1, 2)),
        lambda mu: (mu, 2),
    ),
    "CustomDist": (
        lambda mu: pm.CustomDist("y", mu, dist=shifted_square, observed=Y),
        lambda mu: (mu + 1, np.sqrt(2)),
    ),
    "Potential": (
        lambda mu: pb.Potential(
            "y", pm.Censored.dist(pm.Normal.dist(mu, 2), -99, 99), observed=Y, loss=pb.LogLoss()
        ),
        lambda mu: (mu, 2),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_draw_gives_its_own_data_set(case, rng):
    declare, moments = CASES[case]
    with pm.Model() as model:
        declare(pm.Normal("mu", 5, 10))
    theta = np.array([[3.0], [30.0]])
    sets = replicate(find_observations(model)[0], inferred_parameters(model), theta, rng)
    for [mu], values in zip(theta, sets, strict=True):
        mean, sd = moments(mu)
        assert values.mean() == pytest.approx(mean, abs=0.1 * sd)
        assert values.std() == pytest.approx(sd, rel=0.15)


def test_a_simulator_is_ranked_by_its_crps(rng):
    def skewed(a, size):
        z = pm.Normal.dist(size=size)
        return a + z + pm.math.exp(z)

    z = rng.normal(size=(3, 2000))
    values = 3 + z + np.exp(z)
    with pm.Model():
        y = values[0, :150] + 500 * (np.arange(150) < 10)
        pm.CustomDist("y", pm.Normal("a", 0, 10), dist=skewed, observed=y)
        fit = bootstrap(50, loss=pb.MMD())
        table = pb.compare({"MMD": fit})
        with pytest.raises(ValueError, match="no log-density"):
            pb.loo(fit)
    assert set(range(10)) <= set(table.trimmed["y"])
    kept = np.delete(y, table.trimmed["y"])
    exact = np.abs(values[1] - kept[:, None]).mean() - np.abs(values[1] - values[2]).mean() / 2
    assert table.scores["trimmed_crps"].item() == pytest.approx(exact, rel=0.1)


def test_a_fit_with_measurement_error_is_tabulated_but_not_scored(rng):
    x = stats.norm.rvs(size=40, random_state=rng)
    with pm.Model():
        pm.Normal("y", pm.Normal("b", 0, 10) * pm.Data("x", x), 1, observed=rng.normal(2 * x))
        error = {"x": pb.Berkson(pm.Normal.dist(0, 0.5))}
        fits = {"Bayes": sample(loss=pb.LogLoss()), "error": bootstrap(10, measurement_error=error)}
        table = pb.compare(fits)
    assert table.scores.index.tolist() == ["Bayes"]
    assert "No scores for error. 'y' was fitted with measurement error" in table.notes[-1]
