import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel

from pymc_postbayes.core.kernels import Kernel
from pymc_postbayes.simulation.features import Features, robust_scales


@pytest.mark.parametrize(("dimension", "error"), [(1, 3e-4), (3, 1e-3)])
def test_mean_features_give_the_mean_kernel(rng, dimension, error):
    x, y = rng.standard_t(3, (2, dimension, 1500))
    features = Features.spanning(Kernel("gaussian", (1.5,)), np.hstack([x, y]))
    exact = rbf_kernel(x.T, y.T, gamma=0.5 / 1.5**2).mean()
    assert features.mean(x) @ features.mean(y) == pytest.approx(exact, abs=error)


@given(st.floats(-12, 12), st.integers(0, 100))
def test_the_bandwidth_follows_each_columns_unit_and_not_the_order(power, seed):
    rng, units = np.random.default_rng(seed), np.array([10.0**power, 1])
    points, counts = rng.normal(size=(2, 50)), rng.integers(1, 4, 50)
    copies = rng.permutation(np.repeat(points, counts, axis=1), axis=1) * units[:, None]
    found = robust_scales(copies, np.ones(counts.sum()), "y")
    np.testing.assert_allclose(found, robust_scales(points, counts, "y") * units)
