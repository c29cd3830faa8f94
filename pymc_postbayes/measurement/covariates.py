"""Quadrature over each row's true covariates, given the recorded ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import scipy
from pytensor.graph.basic import Variable
from scipy import special

from pymc_postbayes.core.inputs import first
from pymc_postbayes.graphs.program import Program, evaluate
from pymc_postbayes.graphs.walk import inline, is_random
from pymc_postbayes.measurement.errors import Berkson, Classical

_FINE = np.linspace(-6, 6, 241)
_FINE_WEIGHTS = special.softmax(-(_FINE**2) / 2)
N_LEVELS = 6
_LINE_SIZES = (9, 13, 21, 35, 61, 121), (6, 9, 13, 19, 27, 39)  # in one dimension, and in two
_REMOTE = 6  # robust sds, beyond which a covariate has no say in its own prior
_LEAST_RELIABILITY = 0.02


@dataclass(frozen=True, eq=False)
class Noisy:
    """One column's records, and its error's quantiles at the normal scores `_FINE`."""

    data: Variable
    column: int
    law: Berkson | Classical
    recorded: np.ndarray
    errors: np.ndarray
    log_prior: np.ndarray | None

    @classmethod
    def columns_of(cls, data: Variable, law: Berkson | Classical) -> list["Noisy"]:
        """Return the columns of a ``pm.Data`` whose error is not zero."""
        recorded, name = evaluate(data).astype(float), data.name
        if not np.isfinite(recorded).all():
            raise ValueError(
                f"'{name}' is not finite at position {first(~np.isfinite(recorded))}. Drop or "
                "impute those rows."
            )
        levels = special.ndtr(_FINE).reshape(-1, *[1] * recorded.ndim)
        errors = _apply(pm.icdf, law.error, levels, recorded, f"The error of '{name}'")
        if not (np.isfinite(errors).all() and np.all(errors[-1] >= errors[0])):
            raise ValueError(f"The error of '{name}' has a scale that is negative or missing.")
        log_prior = None
        if (prior := getattr(law, "covariate_prior", None)) is not None:
            what = f"The covariate_prior of '{name}'"
            log_prior = _apply(pm.logp, prior, recorded - errors, recorded, what)
            if (impossible := ~np.isfinite(log_prior).any(axis=0)).any():
                raise ValueError(f"{what} rules out its value at position {first(impossible)}.")

        def column(values: Any, k: int) -> Any:
            return None if values is None else values.reshape(len(_FINE), len(recorded), -1)[..., k]

        return [
            cls(data, k, law, values, column(errors, k), column(log_prior, k))
            for k, values in enumerate(recorded.reshape(len(recorded), -1).T)
            if np.any(column(errors, k)[-1] > column(errors, k)[0])
        ]

    @property
    def is_estimated(self) -> bool:
        return isinstance(self.law, Classical) and self.log_prior is None

    def shrunk(self, factor: float) -> "Noisy":
        """Return the column with a smaller error, if its covariate's law is estimated."""
        mean = _FINE_WEIGHTS @ self.errors
        return (
            replace(self, errors=mean + factor * (self.errors - mean))
            if self.is_estimated
            else self
        )

    def nodes(self, scores: np.ndarray) -> np.ndarray:
        """Return each row's true value at given normal scores of its distribution."""
        if self.log_prior is None:
            return self.recorded + np.array([np.interp(scores, _FINE, x) for x in self.errors.T]).T
        mass = special.softmax(np.nan_to_num(self.log_prior, nan=-np.inf).T - _FINE**2 / 2, axis=1)
        levels = special.ndtri(np.clip(mass.cumsum(axis=1) - mass / 2, 1e-15, 1 - 1e-15))
        rows = zip(levels, self.errors.T, mass > 0, strict=True)
        return self.recorded - np.array([np.interp(scores, z[m], x[m]) for z, x, m in rows]).T


def _apply(method: Callable, law: Variable, at: np.ndarray, like: np.ndarray, what: str) -> Any:
    """Evaluate a distribution's icdf or logp, with one value for each of the covariate's."""
    point = pt.tensor(shape=(None,) * at.ndim)
    try:
        [graph] = inline([method(law, point, warn_rvs=False)])
        if is_random(graph):
            raise ValueError("its parameters must be numbers, not random variables")
        found = Program.from_graph([point], [graph])(at)[0]
        return np.broadcast_to(found, (len(_FINE), *like.shape))
    except (NotImplementedError, ValueError) as error:
        raise ValueError(
            f"{what} must be a univariate distribution with an {method.__name__}, whose parameters "
            f"broadcast to the shape {like.shape}: {error}"
        ) from error


def normal_rule(dimension: int, level: int) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes and weights with the first two moments of a standard normal."""
    if dimension > 2:
        half = special.ndtri(scipy.stats.qmc.Sobol(dimension, seed=0).random(16 * 2**level))
        nodes, weights = np.vstack([half, -half]), np.full(2 * len(half), 0.5 / len(half))
    else:
        reach = 3 + 0.3 * level
        line = np.linspace(-reach, reach, _LINE_SIZES[dimension - 1][level])
        nodes = np.array(list(product(line, repeat=dimension)))
        nodes = nodes[np.linalg.norm(nodes, axis=1) < reach + 0.3]
        weights = special.softmax(-(nodes**2).sum(axis=1) / 2)
    return nodes @ np.linalg.inv(np.linalg.cholesky((weights * nodes.T) @ nodes)).T, weights


@dataclass(frozen=True, eq=False)
class Covariates:
    """The noisy columns of one term, at the normal `scores` of a rule. `exact` are its others."""

    columns: Sequence[Noisy]
    exact: np.ndarray
    counts: np.ndarray
    scores: np.ndarray
    chances: np.ndarray

    @property
    def law(self) -> Berkson | Classical:
        return self.columns[0].law

    @property
    def is_estimated(self) -> bool:
        return any(each.is_estimated for each in self.columns)

    @property
    def follow_weights(self) -> bool:
        """Whether each draw estimates the covariates' law from its own row weights."""
        return self.is_estimated and self.law.objective == "observed"

    def values(self, weights: np.ndarray) -> Mapping[Variable, np.ndarray]:
        """Return each ``pm.Data`` at the nodes, as (batch, node, row, …), for some row weights.

        Under a finite alpha, the last node is the record itself.
        """
        found = {each: nodes[None] for each, nodes in self._fixed.items()}
        if self.is_estimated:
            found |= {
                each: x + self._shapes.get(each, 0) for each, x in self._estimated(weights).items()
            }
        arrays: dict[Variable, np.ndarray] = {}
        shape = (max(map(len, found.values())), len(self.scores) + np.isfinite(self.law.alpha))
        for each, nodes in found.items():
            recorded = evaluate(each.data).astype(float)
            whole = arrays.setdefault(each.data, np.tile(recorded, (*shape, *[1] * recorded.ndim)))
            whole.reshape(*shape, len(recorded), -1)[:, : len(self.scores), :, each.column] = nodes
        return arrays

    def node_weights(self, size: int = 0, rng: Any = None) -> np.ndarray:
        """Return the nodes' expected weights or, for `size` draws, those of a Dirichlet process."""
        if np.isinf(self.law.alpha):
            return self.chances[:, None]
        shapes = np.append(self.law.alpha * self.chances, 1)[:, None] * np.ones(len(self.exact))
        gammas = rng.standard_gamma(shapes, (size, *shapes.shape)) if size else shapes
        return gammas / gammas.sum(axis=-2, keepdims=True)

    @cached_property
    def _fixed(self) -> dict[Noisy, np.ndarray]:
        pairs = zip(self.columns, self.scores.T, strict=True)
        return {each: each.nodes(scores) for each, scores in pairs if not each.is_estimated}

    @cached_property
    def _parts(self) -> tuple[np.ndarray, ...]:
        """The estimated columns less their errors' means, those errors' variances, and a design."""
        own = [each for each in self.columns if each.is_estimated]
        means = np.column_stack([_FINE_WEIGHTS @ each.errors for each in own])
        variances = np.column_stack([_FINE_WEIGHTS @ each.errors**2 for each in own]) - means**2
        records = np.column_stack([each.recorded for each in own]) - means
        others = np.column_stack([self.exact, *(each.recorded for each in self._fixed)])
        others = (others - others.mean(axis=0)) / (others.std(axis=0) + 1e-300)
        axes, sizes, _ = np.linalg.svd(np.column_stack([np.ones(len(others)), others]), False)
        # An error this large leaves its row nothing to say of the covariate's spread.
        spread = scipy.stats.median_abs_deviation(records, scale="normal")
        is_near = np.abs(records - np.median(records, axis=0)) <= _REMOTE * spread + 1e300 * (
            spread == 0
        )
        is_usable = np.all(
            is_near & (variances < 100 * np.median(variances, axis=0) + spread**2), axis=1
        )
        is_shared = np.all(variances == variances[0])
        return (
            records,
            variances[:1] if is_shared else variances,
            axes[:, sizes > 1e-8 * sizes[0]],
            is_usable,
        )

    def prior(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the true values' means given the exact covariates, their covariance, and w's."""
        records, variances, design, is_usable = self._parts
        weights = weights * is_usable
        weights = (weights / weights.sum(axis=1, keepdims=True))[..., None]
        gram = np.linalg.pinv(design.T @ (weights * design), hermitian=True)
        means = design @ (gram @ (design.T @ (weights * records)))
        seen = (records - means).mT @ (weights * (records - means))
        seen *= is_usable.sum() / max(is_usable.sum() - design.shape[1], 1)
        noise = (weights * variances).sum(axis=1)
        return means, seen - noise[..., None] * np.eye(len(noise.T)), seen

    def prior_parameters(self, weights: np.ndarray) -> np.ndarray:
        """Return the coefficients of the `prior`'s means, and its covariance's own entries."""
        means, true, _ = self.prior(weights)
        coefficients = (self._parts[2].T @ means).reshape(len(weights), -1)
        return np.hstack([coefficients, true[:, *np.triu_indices(true.shape[1])]])

    def check_reliable(self) -> None:
        if not self.is_estimated:
            return
        _, [true], [seen] = self.prior(self.counts[None])
        shares, axes = np.linalg.eigh(true / np.sqrt(np.outer(*[np.diag(seen) + 1e-300] * 2)))
        if shares[0] < _LEAST_RELIABILITY:
            k = np.argmax(np.abs(axes[:, 0]))
            name = [each.data.name for each in self.columns if each.is_estimated][k]
            raise ValueError(
                f"The error variance of '{name}', {seen[k, k] - true[k, k]:.3g}, is about as large "
                f"as the covariate's own or above it: given the other covariates, that is "
                f"{seen[k, k]:.3g}. Check the error's scale, or pass a covariate_prior."
            )

    @cached_property
    def _shapes(self) -> dict[Noisy, np.ndarray]:
        """What each error that is not Normal adds to the nodes that a Normal one would give."""
        records, variances = self._parts[:2]
        [means], [true], _ = self.prior(self.counts[None])
        own = [
            (each, z)
            for each, z in zip(self.columns, self.scores.T, strict=True)
            if each.is_estimated
        ]
        shapes = {}
        for k, (each, scores) in enumerate(own):
            if np.abs(np.diff(each.errors, 2, axis=0)).max() > 1e-6 * np.ptp(each.errors):
                log_prior = -((each.recorded - each.errors - means[:, k]) ** 2) / (2 * true[k, k])
                gain = true[k, k] / (true[k, k] + variances[:, k])
                normal = means[:, k] + gain * (records - means)[:, k]
                normal = normal + scores[:, None] * np.sqrt(gain * variances[:, k])
                shapes[each] = replace(each, log_prior=log_prior).nodes(scores) - normal
        return shapes

    def _estimated(self, weights: np.ndarray) -> dict[Noisy, np.ndarray]:
        """Condition the Normal prior on each row's record, as if its error were Normal."""
        records, variances = self._parts[:2]
        means, true, seen = self.prior(weights)
        sds = np.sqrt(np.einsum("bkk->bk", seen))[..., None]
        shares, axes = np.linalg.eigh(true / (sds * sds.mT))
        root = sds * axes * np.sqrt(np.maximum(shares, _LEAST_RELIABILITY))[:, None]
        true = (root @ root.mT)[:, None]
        noise = variances[..., None] * np.eye(records.shape[1])
        gain = true @ np.linalg.inv(true + noise)
        centre = means + (gain @ (records - means)[..., None])[..., 0]
        spread = np.linalg.cholesky(gain @ noise + 1e-12 * true)
        own = [k for k, each in enumerate(self.columns) if each.is_estimated]
        nodes = centre[..., None] + spread @ self.scores[:, own].T
        return {self.columns[k]: nodes[:, :, j].mT for j, k in enumerate(own)}
