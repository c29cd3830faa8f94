import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import pymc_postbayes as pb
from pymc_postbayes.core.profile import Profile, locate_peak
from tests.helpers import posterior_of


@given(mean=st.floats(-1e6, 1e6), log_sd=st.floats(-4, 8))
def test_a_gaussian_peak_is_found_from_any_distance(mean, log_sd):
    law = stats.norm(mean, 10**log_sd)
    centre, width, height = locate_peak(law.logpdf, np.zeros(1), np.ones(1))
    assert abs(centre[0] - mean) < 1e-4 * law.std()
    np.testing.assert_allclose(
        [width[0] / law.std(), np.exp(height[0]) / law.pdf(mean)], 1, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("family", "law"),
    [
        (lambda a: pm.Gumbel.dist(a, 2), stats.gumbel_r(3, 2)),
        (lambda a: pm.Beta.dist(a, 0.7), stats.beta(3, 0.7)),
        (lambda a: pm.Poisson.dist(a / 100), stats.poisson(0.03)),
        (lambda a: pm.Poisson.dist(a * 1000), stats.poisson(3000)),
        (lambda a: pm.Geometric.dist(1 / (30 * a)), stats.geom(1 / 90)),
    ],
)
def test_quadrature_gives_the_moments(family, law):
    with pm.Model() as model:
        pb.Potential(
            "y",
            family(pm.HalfNormal("a", 3)),
            observed=law.rvs(20, random_state=1),
            loss=pb.LogLoss(),
        )
    [term] = posterior_of(model, None).terms
    profile = Profile.find(pb.WSM().density(term), term.at(np.log([3.0])))
    y, mass = (each[:, 0] for each in profile.quadrature(49))
    y = y + profile.shift[0]
    np.testing.assert_allclose([mass @ y, mass @ (y - mass @ y) ** 2], law.stats(), rtol=0.01)


@pytest.mark.parametrize(
    ("family", "location"),
    [
        (lambda mu, sigma: pm.StudentT.dist(4, mu=mu, sigma=sigma), "mu"),
        (lambda mu, sigma: pm.Weibull.dist(mu.exp(), sigma), "sigma"),
        (lambda mu, sigma: pm.TruncatedNormal.dist(mu, sigma, lower=0), None),
        (lambda mu, sigma: pm.TruncatedNormal.dist(1e-7, 1e-7 * sigma, lower=0), None),
    ],
)
def test_only_a_pure_shift_is_taken_for_a_location(family, location):
    with pm.Model() as model:
        dist = family(pm.Normal("mu"), pm.HalfNormal("sigma"))
        pb.Potential("y", dist, observed=[1.0, 2.0], loss=pb.LogLoss())
    found = pb.WSM().density(posterior_of(model, None).terms[0]).location
    assert (found and found.function.blocks[0].name) == location
