"""The losses of a regression whose covariates are known only through quadrature nodes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from scipy import special

from pymc_postbayes.core.kernels import Kernel
from pymc_postbayes.core.rows import Column
from pymc_postbayes.core.whole import WholeTerm
from pymc_postbayes.graphs.calculus import derivative
from pymc_postbayes.graphs.walk import inline, rebuild
from pymc_postbayes.losses.mmd import normal_mean
from pymc_postbayes.measurement.covariates import Covariates
from pymc_postbayes.simulation.features import Features, robust_scales, subsample

_LATTICE_STEP, _MAX_LATTICE = 0.7, 80
_PUBLISHED_RATE = 20  # which puts the joint MMD on about the scale of a log-likelihood


@dataclass(frozen=True)
class Integrand:
    """A term at its covariates' `nodes`, whose weights are `chances`. Arrays are (node, row)."""

    term: WholeTerm
    nodes: Mapping[Variable, Variable]
    chances: Variable
    columns: dict[Variable, Column]

    @classmethod
    def of(cls, term: WholeTerm, covariates: Covariates) -> "Integrand":
        columns: dict[Variable, Column] = {}
        values = covariates.values(term.counts[None])
        nodes = {data: term.array(columns, x[0], x.ndim) for data, x in values.items()}
        return cls(term, nodes, term.array(columns, covariates.node_weights(), 2), columns)

    def at_nodes(self, build: Any) -> list[Variable]:
        """Build graphs from the term's arguments and covariates, and take them at the nodes."""
        blanks = {data: pt.tensor(shape=var.type.shape[1:]) for data, var in self.nodes.items()}
        graphs = inline(build(rebuild(self.term.arguments, blanks), list(blanks.values())))
        graphs = vectorize_graph(graphs, {blanks[data]: var for data, var in self.nodes.items()})
        return [pt.atleast_2d(graph) for graph in graphs]

    def normal(self, with_slope: bool = False) -> list[Variable]:
        """Return the mean and sd of a Normal term, and the squared slope of its mean in x."""

        def build(arguments: list[Variable], covariates: list[Variable]) -> list[Variable]:
            node = self.term.observation.recipe.distribution(arguments).owner
            mu, sigma = (x.astype("float64") for x in node.op.dist_params(node))
            if not with_slope:
                return [mu, sigma]
            slopes = [x.reshape((self.term.n_rows, -1)) for x in derivative(mu, covariates)]
            return [mu, sigma, pt.add(*((x**2).sum(axis=1) for x in slopes))]

        return self.at_nodes(build)

    def mean(self, values: Variable) -> Variable:
        return (self.chances * values).sum(axis=0)

    def column(self, value: Any) -> Variable:
        return self.term.array(self.columns, value, 1)

    def predictive(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sd of each row's prediction at θ, and the chance of a more extreme value."""
        term, chances = self.term, self.columns[self.chances].value
        mu, sigma = (term.evaluate(graph, theta, self.columns) for graph in self.normal())
        variance = np.sum(chances * ((mu - np.sum(chances * mu, axis=0)) ** 2 + sigma**2), axis=0)
        # The nodes stop short of the tails, so each stands for some of its neighbourhood.
        below = np.sum(
            chances * special.ndtr((term.values - mu) / np.sqrt(sigma**2 + 0.1 * variance)), 0
        )
        return np.sqrt(variance), np.minimum(below, 1 - below)


def observed_log_loss(at: Integrand) -> Variable:
    """Return −log E p(y | X)."""
    [logp] = at.at_nodes(
        lambda arguments, _: [at.term.observation.recipe.rows(at.term.y, arguments)]
    )
    return -pt.logsumexp(pt.log(at.chances + 1e-300) + pt.maximum(logp, -1e300), axis=0)


def observed_squares(at: Integrand) -> Variable:
    """Return (y − E g)² / 2V + ½ log V, where V is the noise variance plus that of g(X)."""
    mu, sigma = at.normal()
    centre = at.mean(mu)
    variance = at.mean((mu - centre) ** 2 + sigma**2)
    return ((at.term.y - centre) ** 2 / variance + pt.log(variance)) / 2


def observed_mmd(at: Integrand, kernel: Kernel, unit: Any, keep: Any) -> Variable:
    """Return c E k(Y, Y′) − 2 E k(Y, y), for Y = g(X) + e."""
    unit, (mu, sigma) = at.column(unit), at.normal()
    gap, variance = pt.clip((at.term.y - mu) / unit, -1e100, 1e100), (sigma / unit) ** 2
    centre = pt.clip(mu / unit, -1e100, 1e100) + pt.zeros_like(at.chances)
    # Each pair of nodes is taken once, by matrix products, whose gradients are products too.
    nodes = np.eye(len(at.columns[at.chances].value))
    first, second = (nodes[index] for index in np.triu_indices(len(nodes), 1))
    matrices = first, second, first - second
    first, second, between = (at.term.array(at.columns, x, 2) for x in matrices)
    both = (first @ at.chances) * (second @ at.chances)

    def over_pairs(values: Variable) -> Variable:
        return both[:, 0] @ values if both.type.broadcastable[1] else (both * values).sum(axis=0)

    if not variance.type.broadcastable[0]:
        pairs = over_pairs(normal_mean(kernel, between @ centre, (first + second) @ variance))
    else:  # scaling the nodes first leaves the least to do for each pair of them
        pairs = 0
        for length in kernel.lengths:
            root = pt.sqrt(length**2 + 2 * variance[0])
            gaps = between @ (centre / (np.sqrt(2) * root))
            pairs += length / root * over_pairs(pt.exp(-pt.sqr(gaps)))
    pairs = 2 * pairs + at.mean(at.chances * normal_mean(kernel, None, 2 * variance))
    return at.column(keep) * pairs - 2 * at.mean(normal_mean(kernel, gap, variance))


def published_squares(at: Integrand) -> Variable:
    """Return the mean squared orthogonal distance to the curve, as a Normal log-likelihood."""
    mu, sigma, slope = at.normal(with_slope=True)
    rows = at.mean((at.term.y - mu) ** 2 / (2 * sigma**2 * (1 + slope)) + pt.log(sigma))
    return _unweighted(at, rows @ at.column(at.term.counts))


def published_mmd(at: Integrand, covariates: Covariates, length: float | None) -> Variable:
    """Return the MMD² between the laws of (x, y) and (x, g(x) + e), under a product kernel."""
    term, (mu, sigma) = at.term, at.normal()
    n_nodes = len(covariates.node_weights())
    noisy = [at.columns[var].value.reshape(n_nodes, term.n_rows, -1) for var in at.nodes.values()]
    x = np.concatenate([*noisy, np.tile(covariates.exact, (n_nodes, 1, 1))], axis=2)
    x = x[..., np.ptp(x[-1], axis=0) > 0]
    x = (
        (x / robust_scales(x[-1].T, term.counts, "the covariates") * np.sqrt(2))
        .reshape(-1, x.shape[2])
        .T
    )
    features = Features.spanning(Kernel("gaussian"), x[:, :: -(-x.shape[1] // 2000)])
    x_features = (
        features.kernel.between(x[..., None], features.landmarks[:, None]) @ features.mixing
    )

    y = term.values[None]
    length = length or robust_scales(y, term.counts, term.name)[0] / np.sqrt(2)
    low, high = np.quantile(subsample(y, term.counts, 1000), [0.15, 0.85]) / length
    size = min(int((3 * (high - low) + 6) / _LATTICE_STEP), _MAX_LATTICE)
    lattice = at.column((low + high) / 2 + _LATTICE_STEP * (np.arange(size) - (size - 1) / 2))
    # Gaussian bumps on a lattice, of half the kernel's variance, are features of it.
    bump, unit = Kernel("gaussian", (0.5**0.5,)), at.column(length)
    model = normal_mean(bump, mu[..., None] / unit - lattice, (sigma[..., None] / unit) ** 2)
    gaps = (model - bump((term.y[:, None] / unit - lattice) ** 2)) * at.chances[..., None]
    gaps *= at.column(term.counts / term.counts.sum())[:, None]
    squared = ((term.array(at.columns, x_features.T) @ gaps.reshape((-1, size))) ** 2).sum()
    scale = _LATTICE_STEP * np.sqrt(2 / np.pi) * _PUBLISHED_RATE * term.counts.sum()
    return _unweighted(at, at.column(scale) * squared)


def _unweighted(at: Integrand, total: Variable) -> Variable:
    """Share out a loss equally, so that the bootstrap's row weights do not enter it."""
    return total * at.column(np.full(at.term.n_rows, 1 / at.term.counts.sum()))
