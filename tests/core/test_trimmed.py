import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pymc_postbayes.core.trimmed import standardised_residuals
from tests.helpers import regression_data


@given(seed=st.integers(0, 1000), share=st.sampled_from([0.1, 0.4]), remote=st.booleans())
def test_outliers_stand_out(seed, share, remote):
    X, y = regression_data(np.random.default_rng(seed), shift=30, share=share)
    bad = np.arange(200) < 200 * share
    X[bad, 1] -= 100 * remote
    distance = np.abs(standardised_residuals(X, y, np.ones(200)))
    assert distance[bad].min() > 8
    assert np.mean(distance[~bad] < 3) > 0.9


def test_row_order_and_units_change_nothing(rng):
    X, y = regression_data(rng, shift=10)
    order, counts = rng.permutation(200), np.ones(200)
    moved = standardised_residuals(1e5 * X[order], 1e-6 * y[order] + 3, counts)
    np.testing.assert_allclose(moved, standardised_residuals(X, y, counts)[order], atol=1e-6)
