import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_postbayes as pb
from tests.helpers import sample

Y = np.array([0.0, 0.9, 1.6, 0.45, 0.2, 2.7])


def custom(logp):
    return lambda a: pm.CustomDist("y", a, logp=logp, observed=Y)


@pytest.mark.parametrize(
    ("observe", "loss", "message"),
    [
        (lambda a: pm.Laplace("y", a, 1, observed=Y), pb.WSM(), "kink.*DensityPower"),
        (custom(lambda y, a: -abs(y - a)), pb.WSM(), "kink.*DensityPower"),
        (custom(lambda y, a: pt.switch(y > 1, -y * a, -(y**2))), pb.KSD(), "kink"),
        (custom(lambda y, a: pt.switch(pt.eq(y, 0), -a, -(y**2))), pb.WSM(), "point mass"),
        (custom(lambda y, a: -a * y**2), pb.DensityPower(), "needs it normalised.*WSM"),
        (lambda a: pm.Uniform("y", -a, a + 3, observed=Y), pb.WSM(), "depends on a free.*MMD"),
        (lambda a: pm.Censored("y", pm.Normal.dist(a), 0, None, observed=Y), pb.WSM(), "censored"),
        (lambda a: pm.Gamma("y", a, 1, observed=Y + -0.1), pb.WSM(), "outside the support"),
        (lambda a: pm.LogNormal("y", a, 1, observed=Y), pb.WSM(), "outside the support"),
        (
            lambda a: pb.Potential("y", pm.Poisson.dist(a), observed=Y, loss=pb.WSM()),
            None,
            "outside",
        ),
        (lambda a: pm.MvNormal("y", a * Y, np.eye(6), observed=Y), pb.WSM(), "one joint"),
        (custom(lambda y, a: -a * y**2), pb.MMD(), "cannot be simulated.*WSM"),
        (lambda a: pm.Normal("y", 0, 1, observed=Y), pb.WSM(), "any free variable"),
        (
            lambda a: pb.Potential(
                "y", pm.Normal.dist(a), observed=Y, loss=pb.WSM(lambda y: y - a)
            ),
            None,
            "depends on a free",
        ),
        (lambda a: pm.Normal("y", a, observed=Y), pb.WSM(pb.weights.IMQ(Y[:3])), "weight of"),
        (lambda a: pb.Potential("y", observed=Y, loss=lambda y: (y - a).sum()), None, "each row"),
    ],
)
def test_an_invalid_loss_names_the_variable_and_the_cause(observe, loss, message):
    with pm.Model(), pytest.raises(ValueError, match=message) as error:
        observe(pm.HalfNormal("a"))
        sample(loss=loss)
    assert "'y'" in str(error.value)


@pytest.mark.parametrize(
    "build",
    [
        lambda: pb.WSM("imq"),
        lambda: pb.WSM(pb.weights.Constant),
        lambda: pb.WSM(support=(1, 0)),
        lambda: pb.MMD(bandwidth=0),
        lambda: pb.MMD(kernel="cosine"),
        lambda: pb.DensityPower(-1),
        lambda: pb.weights.IMQ(0, 0),
    ],
)
def test_bad_settings_are_refused_at_once(build):
    with pytest.raises(ValueError, match=r"must be|needs"):
        build()
