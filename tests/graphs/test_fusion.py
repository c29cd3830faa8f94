import numpy as np
import pytensor.tensor as pt
import pytest
from numba import njit
from scipy import special

from pymc_postbayes.graphs import simd
from pymc_postbayes.graphs.fusion import fuse
from pymc_postbayes.graphs.program import Program

SIZES = np.concatenate(
    [np.logspace(-300, 300, 301), np.linspace(0, 700, 2001), [1, np.inf, np.nan]]
)


@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (simd.exp, np.exp),
        (simd.log, np.log),
        (simd.log1p, np.log1p),
        (simd.sigmoid, special.expit),
        (simd.softplus, lambda x: -special.log_expit(-x)),
    ],
)
def test_functions_are_right_to_rounding(ours, exact):
    x, ours = np.concatenate([SIZES, -SIZES]), njit(ours, error_model="numpy")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose([ours(each) for each in x], exact(x), rtol=1e-15, atol=1e-306)


def test_a_fused_program_gives_the_same_results(rng):
    x, scale, y = pt.tensor3(), pt.tensor3(), pt.tensor3()
    z = pt.clip((y - x) / pt.exp(scale), -2.5, 2.7)
    inside = (z > -1) & ~pt.eq(y, 0)
    loss = pt.switch(inside, pt.log1p(z**2), pt.abs(z) ** -1.5) + pt.gammaln(pt.softplus(z))
    program = Program.from_graph([x, scale, y], [(pt.sigmoid(loss) * z).sum(axis=0), inside, z])
    for shapes in ([(3, 40, 150), (1, 40, 1), (1, 1, 150)], [(1, 6000, 3), (1, 1, 1), (1, 1, 3)]):
        arguments = [rng.normal(size=shape) for shape in shapes]
        for found, expected in zip(fuse(program)(*arguments), program(*arguments), strict=True):
            assert found.dtype == expected.dtype
            np.testing.assert_allclose(found, expected, rtol=1e-11)
    assert len(fuse(program).steps) < len(program.steps) / 3
