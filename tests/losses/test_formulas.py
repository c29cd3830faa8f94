"""Each loss, as it stands in the Potential, against a formula or a quadrature."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, stats

import pymc_postbayes as pb
from pymc_postbayes.weights import IMQ, Constant
from tests.helpers import logp, loss_rows

Y = np.array([0.3, 0.9, 0.6, 0.45, 0.2, 0.7])


def model_of(family, loss, y=Y, rate=1.0):
    with pm.Model() as model:
        pb.Potential("y", family(pm.Normal("a", 2, 1)), observed=y, loss=loss, learning_rate=rate)
    return model


def slope(f, y, h=1e-4):
    return (f(y + h) - f(y - h)) / (2 * h)


@pytest.mark.parametrize(
    ("rate", "mean", "variance"), [(0.15, 1.0409007353, 0.53125), (1, 1.8979386626, 0.1452991453)]
)
def test_one_point_check_values(rate, mean, variance):
    with pm.Model() as model:
        dist = pm.Normal.dist(pm.Normal("mu", 0, 1), np.sqrt(0.3))
        pb.Potential("y", dist, observed=[2.0], loss=pb.WSM(IMQ(0, 1.2)), learning_rate=rate)
    below, middle, above = (logp(model, mu=mu) for mu in (-1.0, 0.0, 1.0))
    found = 1 / (2 * middle - below - above)
    np.testing.assert_allclose(
        [found * (above - below) / 2, found], [mean, variance], rtol=0, atol=1e-8
    )
    fit = pb.sample(2, model=model, random_seed=3).posterior["mu"].values.ravel()
    normals = np.random.default_rng(3).standard_normal(8)
    np.testing.assert_allclose(fit, mean + np.sqrt(variance) * normals, rtol=0, atol=1e-8)


def test_constant_weight_at_half_the_variance_is_bayes():
    model = model_of(lambda a: pm.Normal.dist(a, 1.5), pb.WSM(Constant()), rate=1.5**2 / 2)
    gaps = [logp(model, a=a) - logp(pb.standard(model), a=a) for a in (-2.0, 0.0, 5.0)]
    np.testing.assert_allclose(gaps, gaps[0], atol=1e-6)


@pytest.mark.parametrize(
    ("family", "law", "boundary"),
    [
        (lambda a: pm.StudentT.dist(4, mu=a, sigma=2), stats.t(4, 1.7, 2), np.ones_like),
        (lambda a: pm.Logistic.dist(a, 2), stats.logistic(1.7, 2), np.ones_like),
        (lambda a: pm.Gamma.dist(a, 2), stats.gamma(1.7, scale=0.5), np.square),
        (lambda a: pm.Exponential.dist(a), stats.expon(scale=1 / 1.7), np.square),
        (lambda a: pm.Beta.dist(a, 2), stats.beta(1.7, 2), lambda y: (y * (1 - y)) ** 2),
        (lambda a: pm.TruncatedNormal.dist(a, 1, upper=2), stats.norm(1.7), lambda y: (2 - y) ** 2),
        (
            lambda a: pm.CustomDist.dist(
                a, dist=lambda a, size: pm.Normal.dist(a, size=size).exp()
            ),
            stats.lognorm(1, scale=np.exp(1.7)),
            np.square,
        ),
    ],
)
def test_score_matching(family, law, boundary):
    weight = IMQ(0.5, 0.8)

    def flux(y):
        return weight(y) ** 2 * boundary(y) * slope(law.logpdf, y)

    expected = flux(Y) * slope(law.logpdf, Y) + 2 * slope(flux, Y)
    np.testing.assert_allclose(
        loss_rows(model_of(family, pb.WSM(weight)), a=1.7), expected, atol=2e-5
    )


def test_a_given_support_adds_its_boundary_factor():
    def unnormalised(a):
        return pm.CustomDist.dist(a, logp=lambda y, a: -a * y)

    model = model_of(unnormalised, pb.WSM(Constant(), support=(0, None)))
    np.testing.assert_allclose(loss_rows(model, a=1.7), (1.7 * Y) ** 2 - 4 * 1.7 * Y)


@pytest.mark.parametrize("weight", [IMQ(0, 2), lambda y: (1 + (y**2).sum(axis=1)) ** -0.5])
def test_multivariate_score_matching_has_the_full_divergence(rng, weight):
    cov, y = np.array([[2, 0.8], [0.8, 1]]), rng.normal(size=(5, 2))
    model = model_of(lambda a: pm.MvNormal.dist(pt.stack([a, -a]), cov), pb.WSM(weight), y)

    def score(y):
        return -(y - [1.7, -1.7]) @ np.linalg.inv(cov)

    def flux(y):
        return weight(y).reshape(5, -1) ** 2 * score(y)

    divergence = sum(slope(lambda t, j=j: flux(y + t * np.eye(2)[j])[:, j], 0) for j in range(2))
    expected = (flux(y) * score(y)).sum(axis=1) + 2 * divergence
    np.testing.assert_allclose(loss_rows(model, a=1.7), expected, atol=1e-6)


def test_counts_are_compared_with_their_neighbours():
    y, weight, mass = np.arange(6), IMQ(2, 3), stats.binom(5, 0.34).pmf
    model = model_of(lambda a: pm.Binomial.dist(5, a / 5), pb.WSM(weight), y)
    expected = weight(y) ** 2 * np.log1p(mass(y - 1) / mass(y))
    expected += weight(y + 1) ** 2 * np.log1p(mass(y + 1) / mass(y))
    np.testing.assert_allclose(loss_rows(model, a=1.7), expected)


def test_mmd():
    model = model_of(lambda a: pm.Normal.dist(a, 0.5), pb.MMD(bandwidth=0.8))
    nodes, mass = np.polynomial.hermite_e.hermegauss(60)
    nodes, mass = 1.7 + 0.5 * nodes, mass / mass.sum()

    def kernel(a, b):
        return np.exp(-((a[:, None] - b) ** 2) / (2 * 0.8**2))

    expected = mass @ kernel(nodes, nodes) @ mass - 2 * kernel(Y, nodes) @ mass
    np.testing.assert_allclose(loss_rows(model, a=1.7), expected)


@pytest.mark.parametrize(
    ("kernel", "profile"),
    [
        ("gaussian", lambda r: np.exp(-(r**2) / 2)),
        ("laplace", lambda r: np.exp(-np.abs(r))),
        ("imq", lambda r: (1 + r**2) ** -0.5),
    ],
)
@pytest.mark.parametrize(
    ("family", "law", "y"),
    [
        (lambda a: pm.Logistic.dist(a - 1, 0.3), stats.logistic(0.7, 0.3), Y),
        (lambda a: pm.Gamma.dist(3, 3 * a), stats.gamma(3, scale=1 / 5.1), Y),
        (lambda a: pm.Poisson.dist(a), stats.poisson(1.7), np.array([0, 3, 1, 2, 2, 1])),
    ],
    ids=["Logistic", "Gamma", "Poisson"],
)
def test_mmd_by_quadrature(kernel, profile, family, law, y):
    model = model_of(family, pb.MMD(kernel, [0.5, 1.5]), y)
    nodes = law.ppf((np.arange(2000) + 0.5) / 2000)

    def mean_kernel(other):
        return sum(profile((nodes[:, None] - other) / length) for length in (0.5, 1.5)).mean(axis=0)

    expected = mean_kernel(nodes).mean() - 2 * mean_kernel(y)
    np.testing.assert_allclose(loss_rows(model, a=1.7), expected, atol=0.01)


@pytest.mark.parametrize(
    ("family", "law"),
    [
        (lambda a: pm.Normal.dist(a, 0.5), stats.norm(1.7, 0.5)),
        (lambda a: pm.Laplace.dist(a, 0.5), stats.laplace(1.7, 0.5)),
        (lambda a: pm.Gamma.dist(a, 4), stats.gamma(1.7, scale=0.25)),
    ],
)
def test_density_power(family, law):
    integral = integrate.quad(lambda y: law.pdf(y) ** 1.5, -20, 20, points=[0, 1.7])[0]
    expected = integral / 1.5 - law.pdf(Y) ** 0.5 / 0.5
    found = loss_rows(model_of(family, pb.DensityPower(0.5)), a=1.7)
    np.testing.assert_allclose(found, expected, atol=0.01 * integral)


def test_kernel_stein_discrepancy():
    weight = IMQ(0.5, 0.8)
    model = model_of(lambda a: pm.Logistic.dist(a, 2), pb.KSD(weight, bandwidth=0.7))
    a, b = Y[:, None], Y[None]

    def kernel(a, b):
        return weight(a) * weight(b) / np.sqrt(1 + (a - b) ** 2 / 0.7**2)

    def stein(f, y):
        return slope(stats.logistic(1.7, 2).logpdf, y) * f(y) + slope(f, y)

    expected = stein(lambda a: stein(lambda b: kernel(a, b), b), a).sum() / len(Y)
    np.testing.assert_allclose(loss_rows(model, a=1.7).sum(), expected, rtol=1e-6)


def test_log_loss_and_the_same_loss_written_by_hand_give_the_ordinary_model():
    with pm.Model() as own:
        a = pm.Normal("a", 2, 1)
        pb.Potential(
            "y",
            observed=Y,
            loss=lambda y: (y - a) ** 2 / 2 + np.log(2 * np.pi) / 2,
            learning_rate=1,
        )
    expected = stats.norm(1.7).logpdf(Y).sum() + stats.norm(2).logpdf(1.7)
    declared = model_of(lambda a: pm.Normal.dist(a, 1), pb.LogLoss(), rate=None)
    np.testing.assert_allclose([logp(own, a=1.7), logp(declared, a=1.7)], expected)
