"""Every PyMC distribution under every loss.

``python -m tests.distributions`` writes the outcomes to docs/distributions.md, and
tests/losses/test_distributions.py holds the code to that table.
"""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_postbayes as pb
from tests.helpers import assert_recovers, sample

PAGE = Path(__file__).parents[1] / "docs" / "distributions.md"
LOSSES = [pb.WSM(), pb.DensityPower(), pb.KSD(), pb.MMD(), pb.LogLoss()]
REASONS = {
    "has a kink": "not smooth",
    "point mass": "point mass",
    "depends on a free variable, so": "moving support",
    "one joint": "one row",
    "is discrete": "discrete",
    "vector of counts": "count vector",
    "is multivariate": "multivariate",
    "dependent rows": "dependent rows",
    "on a circle": "circular",
    "cannot differentiate": "no derivative",
    "no log-density": "no density",
}


@dataclass(frozen=True)
class Free:
    """A parameter to recover. Its prior is vague over the range that `kind` names."""

    truth: float
    kind: str

    def prior(self, name):
        if self.kind == "unit":
            return pm.Uniform(name, 0, 1)
        return pm.Normal(name, 0, 10) if self.kind == "real" else pm.HalfNormal(name, 10)


LOCATION, SCALE, SHAPE, CHANCE = (
    Free(1, "real"),
    Free(2, "positive"),
    Free(3, "positive"),
    Free(0.7, "unit"),
)
COV = np.array([[1, 0.5], [0.5, 1]])
CUTS = np.array([-1.0, 0.0, 2.0])
RING = np.roll(np.eye(200, dtype=int), 1, 0) + np.roll(np.eye(200, dtype=int), -1, 0)


def case(*free, size=400, **arguments):
    """Describe a family by its free parameters, and by arguments that may be functions of them."""
    return free, size, arguments


def plain(**arguments):
    """Describe a family whose free parameters are its arguments themselves."""
    names = [name for name, value in arguments.items() if isinstance(value, Free)]
    getters = {name: lambda *free, i=i: free[i] for i, name in enumerate(names)}
    return case(*(arguments[name] for name in names), **(arguments | getters))


def start(*_):
    return pm.Normal.dist(0, 1)


def vector_start(*_):
    return pm.MvNormal.dist(np.zeros(2), np.eye(2))


def pair(a, *_):
    return pt.stack([a, 2 * a])


CASES = {
    "AR": case(CHANCE, size=None, rho=lambda a: a[None], init_dist=start, steps=400),
    "AsymmetricLaplace": plain(kappa=1.5, mu=LOCATION, b=SCALE),
    "Bernoulli": plain(p=CHANCE),
    "Beta": plain(alpha=SHAPE, beta=SCALE),
    "BetaBinomial": plain(n=12, alpha=SHAPE, beta=SCALE),
    "Binomial": plain(n=10, p=CHANCE),
    "CAR": case(SCALE, size=None, mu=np.zeros(200), W=RING, alpha=0.5, tau=lambda a: a),
    "Categorical": case(CHANCE, p=lambda a: pt.stack([a, (1 - a) / 2, (1 - a) / 2])),
    "Cauchy": plain(alpha=LOCATION, beta=SCALE),
    "Censored": case(LOCATION, dist=lambda a: pm.Normal.dist(a, 2), lower=0, upper=None),
    "ChiSquared": plain(nu=SHAPE),
    "Dirichlet": case(SCALE, a=pair),
    "DirichletMultinomial": case(SCALE, n=20, a=pair),
    "DiscreteWeibull": plain(q=CHANCE, beta=Free(1.3, "positive")),
    "EulerMaruyama": case(
        SCALE,
        size=None,
        dt=0.1,
        sde_fn=lambda _: lambda x, a: (-a * x, 1),
        sde_pars=lambda a: [a],
        init_dist=start,
        steps=2000,
    ),
    "ExGaussian": plain(mu=LOCATION, sigma=1, nu=SCALE),
    "Exponential": plain(lam=SHAPE),
    "GARCH11": case(
        SCALE, size=None, omega=lambda a: a, alpha_1=0.2, beta_1=0.3, initial_vol=1, steps=400
    ),
    "Gamma": plain(alpha=SHAPE, beta=SCALE),
    "GaussianRandomWalk": case(SCALE, size=None, sigma=lambda a: a, init_dist=start, steps=400),
    "Geometric": plain(p=Free(0.3, "unit")),
    "Gumbel": plain(mu=LOCATION, beta=SCALE),
    "HalfCauchy": plain(beta=SCALE),
    "HalfNormal": plain(sigma=SCALE),
    "HalfStudentT": plain(nu=4, sigma=SCALE),
    "HurdleGamma": plain(psi=CHANCE, alpha=2, beta=SCALE),
    "HurdleLogNormal": plain(psi=CHANCE, mu=LOCATION, sigma=1),
    "HurdleNegativeBinomial": plain(psi=CHANCE, mu=SHAPE, alpha=4),
    "HurdlePoisson": plain(psi=CHANCE, mu=SHAPE),
    "InverseGamma": plain(alpha=SHAPE, beta=SCALE),
    "KroneckerNormal": case(LOCATION, mu=lambda a: a * np.ones(4), covs=[COV, COV]),
    "Kumaraswamy": plain(a=SHAPE, b=SCALE),
    "Laplace": plain(mu=LOCATION, b=SCALE),
    "LogNormal": plain(mu=LOCATION, sigma=SCALE),
    "Logistic": plain(mu=LOCATION, s=SCALE),
    "LogitNormal": plain(mu=LOCATION, sigma=Free(0.5, "positive")),
    "MatrixNormal": case(LOCATION, mu=lambda a: a * np.ones((2, 2)), rowcov=COV, colcov=COV),
    "Mixture": case(
        SHAPE, w=[0.5, 0.5], comp_dists=lambda a: [pm.Gamma.dist(a, 1), pm.Gamma.dist(20, 2)]
    ),
    "Moyal": plain(mu=LOCATION, sigma=SCALE),
    "Multinomial": case(CHANCE, n=5, p=lambda a: pt.stack([a, 1 - a])),
    "MvGaussianRandomWalk": case(
        LOCATION, size=None, mu=pair, cov=COV, init_dist=vector_start, steps=200
    ),
    "MvNormal": case(LOCATION, SCALE, mu=pair, cov=lambda a, b: b * COV),
    "MvStudentT": case(LOCATION, nu=5, mu=pair, scale=COV),
    "MvStudentTRandomWalk": case(
        LOCATION, size=None, nu=5, mu=pair, scale=COV, init_dist=vector_start, steps=200
    ),
    "NegativeBinomial": plain(mu=Free(6, "positive"), alpha=SHAPE),
    "Normal": plain(mu=LOCATION, sigma=SCALE),
    "NormalMixture": case(LOCATION, w=[0.4, 0.6], mu=lambda a: pt.stack([a, a + 5]), sigma=1),
    "OrderedLogistic": plain(eta=LOCATION, cutpoints=CUTS),
    "OrderedMultinomial": plain(eta=LOCATION, cutpoints=CUTS, n=5),
    "OrderedProbit": plain(eta=LOCATION, cutpoints=CUTS),
    "Pareto": plain(alpha=SHAPE, m=1),
    "Poisson": plain(mu=SHAPE),
    "RandomWalk": case(
        SCALE,
        size=None,
        init_dist=start,
        innovation_dist=lambda a: pm.Logistic.dist(0, a),
        steps=400,
    ),
    "Rice": plain(nu=Free(4, "positive"), sigma=1),
    "SkewNormal": plain(mu=LOCATION, sigma=SCALE, alpha=3),
    "SkewStudentT": plain(a=3, b=2, mu=LOCATION, sigma=SCALE),
    "StickBreakingWeights": plain(alpha=SCALE, K=3),
    "StudentT": plain(nu=4, mu=LOCATION, sigma=SCALE),
    "Triangular": plain(lower=0, upper=1, c=CHANCE),
    "Truncated": case(LOCATION, dist=lambda a: pm.Logistic.dist(a, 0.7), lower=-1, upper=6),
    "TruncatedNormal": plain(mu=Free(2, "real"), sigma=Free(1.5, "positive"), lower=0),
    "Uniform": case(Free(3, "positive"), lower=0, upper=lambda a: a),
    "VonMises": plain(mu=0.5, kappa=SCALE),
    "Wald": plain(mu=Free(1.5, "positive"), lam=SCALE),
    "Weibull": plain(alpha=Free(1.5, "positive"), beta=SCALE),
    "Wishart": case(SCALE, nu=5, V=lambda a: a * COV),
    "ZeroInflatedBinomial": plain(psi=0.7, n=10, p=Free(0.3, "unit")),
    "ZeroInflatedNegativeBinomial": plain(psi=CHANCE, mu=SHAPE, alpha=4),
    "ZeroInflatedPoisson": plain(psi=CHANCE, mu=SHAPE),
    "ZeroSumNormal": case(SCALE, size=None, sigma=lambda a: a, shape=(400, 3)),
}

NOT_FITTED = {
    "Only priors, with no data to simulate here": [
        "Flat",
        "HalfFlat",
        "ICAR",
        "Interpolated",
        "LKJCholeskyCov",
        "LKJCorr",
        "WishartBartlett",
    ],
    "No continuous parameter": ["DiracDelta", "DiscreteUniform", "HyperGeometric"],
    "No log-density, or none without another package": ["PolyaGamma", "Simulator"],
    "Depends on the formula given (see the [guide](guide.md#unnormalised-densities))": [
        "CustomDist"
    ],
}


def simulated_model(name):
    free, size, arguments = CASES[name]

    def at(values):
        return {
            key: value(*values) if callable(value) else value for key, value in arguments.items()
        }

    truths = [pt.constant(each.truth, dtype="float64") for each in free]
    with warnings.catch_warnings(action="ignore"):  # that Numba runs a sampler in object mode
        y = pm.draw(getattr(pm, name).dist(**at(truths), size=size), random_seed=1)
    if name == "CAR":  # PyMC's draws of it do not follow its own log-density
        covariance = np.linalg.inv(SCALE.truth * (2 * np.eye(200) - 0.5 * RING))
        y = np.random.default_rng(1).multivariate_normal(np.zeros(200), covariance)
    with pm.Model() as model:
        priors = [each.prior(label) for each, label in zip(free, "ab", strict=False)]
        getattr(pm, name)("y", **at(priors), observed=y)
    return model, {label: each.truth for each, label in zip(free, "ab", strict=False)}


def table_row(name):
    """Fit with each loss. A wrong answer, or an error that gives no known reason, is raised."""
    model, truth = simulated_model(name)
    cells, advised = [], set()
    for loss in LOSSES:
        try:
            fit = sample(model=model, loss=loss, var_names=list(truth))
        except ValueError as error:
            reasons = [reason for phrase, reason in REASONS.items() if phrase in str(error)]
            if not reasons or "'y'" not in str(error):
                raise
            cells.append(reasons[0])
            advised.add(re.findall(r"pb\.(\w+)\(\)", str(error))[0])
        else:
            assert_recovers(fit, 0.8, **truth)
            cells.append("✓")
    assert advised <= {
        type(loss).__name__ for loss, cell in zip(LOSSES, cells, strict=True) if cell == "✓"
    }
    return f"| {name} | {' | '.join(cells)} |"


INTRODUCTION = """# Distributions

✓ means that `pb.sample`, with the default settings and vague priors, recovered the parameters of
simulated data (400 rows, or one long series) to within four posterior sds. Any other entry is the
reason for which the loss raises an error. The tests check each cell, and
`python -m tests.distributions` writes this page.

The ends of a support are fixed here, except for Uniform. A free end is refused for every family.
"""

if __name__ == "__main__":
    header = " | ".join(type(loss).__name__ for loss in LOSSES)
    lines = [INTRODUCTION, f"| Distribution | {header} |", "|---" * (len(LOSSES) + 1) + "|"]
    lines += [*map(table_row, CASES), "", "Not in the table:", ""]
    lines += [f"- {reason}: {', '.join(names)}." for reason, names in NOT_FITTED.items()]
    PAGE.write_text("\n".join(lines) + "\n")
