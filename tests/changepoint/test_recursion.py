"""The recursion, against a sum over every segmentation."""

from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import njit
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_postbayes as pb
from pymc_postbayes.changepoint import outline, predictive

cp = pb.changepoint
log_ndtr = njit(predictive.log_ndtr)


def robust_segment(values, contamination):
    """Return the log evidence and the weights of one segment, written plainly."""
    mu, kappa, alpha, beta, total, weights = 0.0, 1.0, 1.0, 1.0, 0.0, []
    for x in values:
        if np.isnan(x):
            weights.append(np.nan)
            continue
        scale = np.sqrt(beta * (kappa + 1) / (alpha * kappa))
        good = (1 - contamination) * stats.t.pdf(x, 2 * alpha, mu, scale)
        density = good + contamination * stats.t.pdf(x, 2, 0, np.sqrt(2))
        w, e = good / density, x - mu
        beta += kappa * w * e**2 / (2 * (kappa + w))
        mu, kappa, alpha = mu + w * e / (kappa + w), kappa + w, alpha + w / 2
        total += np.log(density)
        weights.append(w)
    return total, weights


@pytest.mark.parametrize("contamination", [0, 0.05])
@pytest.mark.parametrize("hazard", [0.2, [0, 0.1, 0.5], lambda n: n / (n + 6), [0.3, 0.3, 0.3, 1]])
def test_against_enumeration(hazard, contamination):
    y = np.array([0.1, -0.4, 9.0, 0.3, 4.2, np.nan, 3.9, 4.4, -2.0])
    listed = [hazard(n) for n in range(1, 10)] if callable(hazard) else np.atleast_1d(hazard)
    h = np.pad(listed, (0, 9), "edge")
    segments = {(a, b): robust_segment(y[a:b], contamination) for b in range(10) for a in range(b)}
    cuts, odds = np.array(list(product([0, 1], repeat=8))), []
    for cut in cuts:
        parts = list(pairwise([0, *np.flatnonzero(cut) + 1, 9]))
        prior = np.prod(
            [np.prod(1 - h[: b - a - 1]) * (h[b - a - 1] if b < 9 else 1) for a, b in parts]
        )
        odds.append(prior * np.exp(sum(segments[part][0] for part in parts)))

    found = cp.detect(y, cp.Robust(contamination=contamination, standardise=False), hazard=hazard)
    assert found.log_evidence == pytest.approx(np.log(np.sum(odds)), abs=1e-9)
    assert_allclose(found.change_probability[1:], odds @ cuts / np.sum(odds), atol=1e-9)
    best = [6 if at == 5 else at for at in np.flatnonzero(cuts[np.argmax(odds)]) + 1]
    assert found.changepoints.tolist() == best
    weights = np.concatenate([segments[part][1] for part in pairwise([0, *best, 9])])
    assert_allclose(found.weights, weights, atol=1e-9)


def test_outline_paths_against_enumeration(rng):
    cost = np.where(np.triu(np.ones((7, 7)), 1), rng.exponential(2, (7, 7)) * np.arange(7), np.inf)
    paths = np.array([(1, *inner, 1) for inner in product([0, 1], repeat=5)])
    totals = np.array(
        [sum(cost[step] for step in pairwise(np.flatnonzero(path))) for path in paths]
    )
    assert_allclose(outline._visits(cost), special.softmax(-totals) @ paths)
    assert (outline._cheapest_path(cost)[1:-1] == paths[totals.argmin()][1:-1]).all()


@given(st.floats(-1e4, 40))
def test_log_ndtr(u):
    assert log_ndtr(u) == pytest.approx(special.log_ndtr(u), rel=1e-13, abs=1e-13)


def test_a_segment_can_outlast_the_number_kept(rng):
    found = cp.detect(rng.normal(size=3000), cp.Robust(), hazard=1e-4, keep=5)
    assert found.run_length[[2999]].toarray().argmax() == 3000
    assert np.diff(found.run_length.indptr).max() <= 6
