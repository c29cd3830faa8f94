import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph import graph_replace
from scipy import stats

from pymc_postbayes.graphs.forward import Sampler, resize


@pytest.mark.parametrize(("lower", "upper"), [(0, np.inf), (-1, 0.5), (9, 11), (-np.inf, -7)])
def test_truncated_normal_draws_follow_their_law(rng, lower, upper):
    values = Sampler([], pm.TruncatedNormal.dist(1, 1, lower=lower, upper=upper, size=4000))(rng)
    assert stats.kstest(values, stats.truncnorm(lower - 1, upper - 1, 1).cdf).pvalue > 0.01


def test_censoring_with_an_open_end(rng):
    values = Sampler([], pm.Censored.dist(pm.Normal.dist(size=1000), lower=0, upper=None))(rng)
    assert np.mean(values == 0) == pytest.approx(0.5, abs=0.05)


def test_a_scan_with_lags_and_a_sequence_runs_as_pytensor_runs_it(rng):
    outputs = pytensor.scan(
        lambda x, before, last, total: (x + before - last / 2, total + last, 2 * last),
        sequences=[pt.arange(6.0)],
        outputs_info=[{"initial": pt.constant([1.0, 3.0]), "taps": [-2, -1]}, np.float64(0), None],
        return_updates=False,
    )
    stacked = pt.stack(outputs)
    np.testing.assert_allclose(Sampler([], stacked)(rng), stacked.eval(mode="FAST_COMPILE"))


def test_a_resized_custom_distribution_keeps_its_present_parameters(rng):
    first, second = pt.dscalar(), pt.dscalar()
    rv = pm.CustomDist.dist(first, dist=lambda mu, size: pm.Normal.dist(mu, 1e-9, size=size))
    moved = graph_replace(rv, {first: second})
    np.testing.assert_allclose(Sampler([second], resize(moved, [3]))(rng, 5.0), [5, 5, 5])
