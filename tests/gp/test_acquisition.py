"""Bayesian optimisation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.stats import norm

import pymc_postbayes as pb
from tests.gp.cases import curve


@pytest.fixture(scope="module")
def fit():
    x, y, _ = curve(1, lambda x: np.cos(2 * x), n=16, sd=0.1)
    y[3] = 30
    return pb.gp.fit(x, y)


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_match_their_definitions(fit, sign):
    new = np.array([-3, -0.1, 0.4, 1.5])
    mean, variance = fit.predict(new)
    best = np.max(sign * fit.predict()[0]) + 0.01
    assert best < 2
    expected = [
        quad(lambda f, m=m, s=s: (f - best) * norm.pdf(f, sign * m, s), best, best + 9 * s)[0]
        for m, s in zip(mean, np.sqrt(variance), strict=True)
    ]
    found = pb.gp.expected_improvement(fit, new, margin=0.01, maximize=sign > 0)
    assert_allclose(found, expected, atol=1e-9)
    bound = pb.gp.ucb(fit, new, width=3, maximize=sign > 0)
    assert_allclose(bound, sign * mean + 3 * np.sqrt(variance))


@pytest.mark.parametrize(
    ("name", "score"), [("ei", pb.gp.expected_improvement), ("ucb", pb.gp.ucb)]
)
def test_the_suggestion_is_the_best_point_of_the_box(fit, name, score):
    point = pb.gp.suggest(fit, (-1.7, 1.7), acquisition=name, random_seed=0)
    assert score(fit, point) >= score(fit, np.linspace(-1.7, 1.7, 5000)).max() - 1e-7


def test_a_search_ignores_false_records(rng):
    def bowl(X):
        return np.sum((X - [0.3, 0.7]) ** 2, axis=-1)

    X = rng.random((12, 2))
    y = bowl(X) - 5 * (np.arange(12) == 4)
    for step in range(12):
        point = pb.gp.suggest(pb.gp.fit(X, y), [(0, 1)] * 2, maximize=False, random_seed=rng)
        X, y = np.vstack([X, point]), np.r_[y, bowl(point) - 5 * (step % 5 == 0)]
    assert bowl(X[pb.gp.fit(X, y).predict()[0].argmin()]) < 1e-3


def test_refusals(fit):
    with pytest.raises(ValueError, match="low below high"):
        pb.gp.suggest(fit, [(1, 0)])
    with pytest.raises(ValueError, match="acquisition must be"):
        pb.gp.suggest(fit, [(0, 1)], acquisition="pi")
