"""Borrowed views against NumPy's own indexing."""

import numpy as np
import pytest
from numba import njit

from pymc_postbayes.graphs.views import borrow, flat, row


@njit
def shuffle(values, counts, flags):
    values, (counts, flags) = borrow((values, (counts, flags)))
    for i in range(len(values)):
        for j in range(values.shape[1]):
            values[i][j, 1] = flat(values[i], j) + row(values[i], j)[0, 3]
            counts[i, j] += 2.0 * flags[j]


def test_views_read_and_write_what_arrays_do(rng):
    values, counts = rng.normal(size=(2, 3, 4)), np.arange(6, dtype=np.int32).reshape(2, 3)
    flags = np.array([True, False, True])
    expected = values.copy(), counts + 2 * flags
    for i, j in np.ndindex(2, 3):
        expected[0][i, j, 1] = expected[0][i].flat[j] + expected[0][i, j, 3]
    shuffle(values, counts, flags)
    assert np.array_equal(values, expected[0])
    assert np.array_equal(counts, expected[1])
    with pytest.raises(TypeError, match="contiguous"):
        shuffle(values[:, :, ::2], counts, flags)
