from math import inf

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_postbayes.graphs.degree import degree

a, b, other = pt.vector("a", shape=(3,)), pt.scalar("b"), pt.scalar("other")
X = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (pt.exp(other), 0),
        (X @ a + b / other, 1),
        (pt.concatenate([a[[0, 0]], pt.cumsum(a)]) * pt.exp(other), 1),
        (pt.switch(other > 0, a, b), 1),
        (pt.log(pt.exp(b)), 1),
        (pt.einsum("ij,j->i", X, a), 1),
        (a * b, 2),
        (pm.logp(pm.MvNormal.dist(b * np.ones(3), np.eye(3) * other), a), 2),
        ((a * b) ** 2, 4),
        (pt.switch(b > 1e6, 0, b**2), inf),
        (pt.abs(b), inf),
        (other / b, inf),
        (b**1.5, inf),
        (b**-2, inf),
        (2**b, inf),
        (pt.cumprod(a), inf),
        (b.astype("int64"), inf),
        (pt.linalg.solve(pt.diag(a), np.ones(3)), inf),
    ],
)
def test_degree(graph, expected):
    assert degree(graph, {a: 1, b: 1}) == expected
