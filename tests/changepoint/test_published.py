"""The published detectors, against the authors' numbers and against quadrature."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, linalg, stats

import pymc_postbayes as pb
from pymc_postbayes.changepoint.natural import Natural, packed_prior
from pymc_postbayes.changepoint.tracker import Settings, Tracker

cp = pb.changepoint
REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())
FAMILIES = {
    "gaussian": [cp.Gaussian(prior_mean=(0, 1), prior_cov=(10, 4))],
    "gamma": [cp.Gamma(prior_mean=(0, 1), prior_cov=(10, 4))],
    "exponential_x_gaussian": [
        cp.Exponential(),
        cp.Gaussian(prior_mean=(0, 0.5), prior_cov=(1, 1)),
    ],
    "diagonal_gaussian": [cp.Gaussian(prior_mean=(0, 1), prior_cov=(1, 1))] * 2,
}


def after(families, rate, rows, **options):
    """Return a tracker whose one segment has absorbed the rows."""
    model = cp.ScoreMatching(families, learning_rate=rate, standardise=False, **options)
    tracker = Tracker.of(Settings.of(model, 0, 3, 1), len(families))
    tracker.beam.scale[:] = 0, 1
    tracker.run(np.array(rows, dtype=float).reshape(-1, len(families)), 2.0)
    return tracker


def log_predictive(tracker, x):
    return tracker.run(np.array([[float(x)]]), 2.0)[0, 0]


@pytest.mark.parametrize("name", REFERENCE["run_length"])
def test_run_lengths_match_the_authors(name):
    case, family = REFERENCE["run_length"][name], cp.GaussianMean(variance=0.25, prior_cov=4)
    robust = cp.ScoreMatching(family, learning_rate=0.25, standardise=False)
    model = robust if name.startswith("dsm") else cp.Standard(standardise=False)
    found = cp.detect(REFERENCE["x"], model, hazard=0.02, keep=case["keep"], rule="published")
    assert found.changepoints.tolist() == case["changepoints"]
    for seen, row in case["rows"].items():
        expected = np.zeros(61)
        expected[list(map(int, row))] = list(row.values())
        assert_allclose(found.run_length.toarray()[int(seen) - 1], expected, rtol=1e-9, atol=1e-290)


@pytest.mark.parametrize("name", FAMILIES)
def test_posteriors_match_the_authors(name):
    case = REFERENCE["posteriors"][name]
    for length, expected in case["by_run_length"].items():
        slots = after(FAMILIES[name], case["omega"], case["data"][-int(length) :]).state.slots
        parts = [Natural.of(family, slots[j, :, 0]) for j, family in enumerate(FAMILIES[name])]
        assert_allclose(np.concatenate([part.mean for part in parts]), expected["mean"], atol=1e-9)
        assert_allclose(
            linalg.block_diag(*(part.cov for part in parts)), expected["cov"], atol=1e-9
        )


@pytest.mark.parametrize(("nodes", "tolerance"), [(9, 6e-3), (300, 1e-9)])
def test_gaussian_predictive(nodes, tolerance):
    for length, x, expected in REFERENCE["predictive"]:
        tracker = after(FAMILIES["gaussian"], 0.2, REFERENCE["x"][60 - length :], nodes=nodes)
        assert log_predictive(tracker, x) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("x", [0.0, 0.3, 4.0, 21.5, 22.5, 500.0])
def test_exponential_predictive(x):
    prior = stats.truncnorm(-2, np.inf, loc=2)
    expected = integrate.quad(
        lambda rate: rate * np.exp(-rate * x) * prior.pdf(rate), 0, 40 / (1 + x), epsabs=0
    )[0]
    tracker = after([cp.Exponential(prior_mean=2)], 0.1, [])
    assert log_predictive(tracker, x) == pytest.approx(np.log(expected), abs=1e-8)


@pytest.mark.parametrize("length", [0, 5, 30])
@pytest.mark.parametrize("x", [0.2, 2.5, 12.0])
def test_gamma_predictive(length, x):
    rows = REFERENCE["posteriors"]["gamma"]["data"][:length]
    rough, fine = (after(FAMILIES["gamma"], 0.2, rows, nodes=nodes) for nodes in (None, 80))
    posterior = Natural.of(FAMILIES["gamma"][0], rough.state.slots[0, :, 0])
    at, weights = np.polynomial.legendre.leggauss(150)
    shape, rate = np.meshgrid(22 * ((at + 1) / 2) ** 2, 14 * ((at + 1) / 2) ** 2)
    mass = stats.multivariate_normal(posterior.mean, posterior.cov).pdf(
        np.dstack([shape - 1, rate])
    )
    mass *= np.outer(weights * (at + 1), weights * (at + 1))
    expected = np.log(np.average(stats.gamma.pdf(x, shape, scale=1 / rate), weights=mass))
    assert log_predictive(fine, x) == pytest.approx(expected, abs=1e-3)
    assert log_predictive(rough, x) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("family", [cp.Gaussian, cp.Gamma])
def test_cut_posterior_matches_rejection_sampling(family, rng):
    family = family(prior_mean=(-0.5, 0.2), prior_cov=[[2, 0.9], [0.9, 1]])
    posterior = Natural.of(family, packed_prior(family))
    plain = rng.multivariate_normal(posterior.mean, posterior.cov, 400_000)
    expected = plain[(plain > family.lower).all(axis=1)].mean(axis=0)
    theta, weights, _ = posterior.quadrature()
    assert_allclose(theta @ weights, expected, atol=0.01)
    assert_allclose(posterior.draw(20_000, rng).mean(axis=1), expected, atol=0.03)


def test_calibrated_rate_minimises_the_closed_form_divergence(rng):
    x, rates = rng.normal(0.4, 0.5, 80), np.geomspace(0.01, 10, 20_000)
    u = 1 / (1 + x**2)
    precision = 1 + rates * np.sum(2 * u) * 16
    mean = rates * np.sum(8 * (4 * u * x + 2 * x * u**2)) / precision
    bayes = 1 + 4 * len(x)
    divergence = np.log(precision) + bayes * (1 / precision + (mean - 4 * x.sum() / bayes) ** 2)
    model = cp.ScoreMatching(
        cp.GaussianMean(variance=0.25), learning_rate="auto", standardise=False
    )
    assert_allclose(cp.detect(x, model).learning_rates, rates[divergence.argmin()], rtol=5e-3)


@pytest.mark.parametrize(
    ("family", "law", "name", "truth"),
    [
        (cp.Gaussian(), stats.norm(50, 4), "sigma", 4),
        (cp.Exponential(), stats.expon(scale=20), "rate", 0.05),
        (cp.Gamma(prior_cov=(50, 50)), stats.gamma(6, scale=3), "shape", 6),
    ],
)
def test_calibrated_posterior_recovers_the_parameters(family, law, name, truth, rng):
    y = law.rvs(1000, random_state=rng)
    found = cp.detect(y, cp.ScoreMatching(family, learning_rate="auto"), hazard=0, keep=3)
    assert found.sample(200, random_seed=0).posterior[name].mean() == pytest.approx(truth, rel=0.15)


@pytest.mark.parametrize("family", [cp.Exponential(), cp.Gamma(), cp.GaussianMean(variance=1)])
def test_extreme_values_leave_the_recursion_finite(family, rng):
    y = rng.gamma(5, size=120) * np.repeat([1, 6], 60)
    y[[20, 30, 40]] = 1e300, 1e-300, np.nan
    found = cp.detect(y, cp.ScoreMatching(family, learning_rate=0.5), keep=10)
    assert_allclose(found.run_length.sum(axis=1), 1)
    assert np.isfinite(found.log_evidence)
