"""Gaussian approximations to a posterior, and to the draws of a bootstrap."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.sums import weighted
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.inference.bootstrap.units import Units, find_units


@dataclass(frozen=True)
class Gaussian:
    """An approximation with covariance ``factor @ factor.T``."""

    mean: np.ndarray
    factor: np.ndarray

    @classmethod
    def fitted_to(cls, theta: np.ndarray, extra: np.ndarray | float = 0.0) -> "Gaussian":
        """Match the moments of some draws, with an `extra` covariance."""
        whitening = inverse_root(np.atleast_2d(np.cov(theta.T)) + extra)
        return cls(theta.mean(axis=0), np.linalg.inv(whitening).T)

    def divergence(self, other: "Gaussian") -> float:
        """Return KL(self ‖ other)."""
        ratios = np.linalg.svd(np.linalg.solve(other.factor, self.factor), compute_uv=False) ** 2
        offset = np.linalg.solve(other.factor, self.mean - other.mean)
        return float(offset @ offset + np.sum(ratios - 1 - np.log(ratios))) / 2

    def stretch_to(self, other: "Gaussian") -> np.ndarray:
        """Return the matrix that gives offsets the other's covariance, without rotating them."""
        axes, lengths, _ = np.linalg.svd(np.linalg.solve(self.factor, other.factor))
        return self.factor @ (axes * lengths) @ axes.T @ np.linalg.inv(self.factor)


def bootstrap_gaussian(objective: Objective, mode: np.ndarray, n_solved: int) -> Gaussian:
    """Approximate the minima of an objective under random weights.

    The sandwich formula gives the moments of one Newton step from the mode. Solving a few draws
    in full shows what that step misses, with little noise, since the two share their weights.
    """
    factor = inverse_root(objective.hessian(mode))
    prior = np.abs(np.diag(replace(objective, losses=()).hessian(mode)))
    from_prior = factor.T @ (prior[:, None] * factor)
    families = find_units(list(dict.fromkeys(term for term, _ in objective.losses)), 0.0)
    pulls = [_unit_gradients(objective, units, mode) for units in families]
    pulls = [(gradients @ factor, sizes) for gradients, sizes in pulls]
    spread = from_prior + sum(each.T @ (sizes[:, None] * each) for each, sizes in pulls)
    variances, axes = np.linalg.eigh(spread)
    root = axes * np.sqrt(np.maximum(variances, 1e-10 * variances.max()))
    if not n_solved:
        return Gaussian(mode, factor @ root)

    rng, steps = np.random.default_rng(0), np.zeros((n_solved, len(mode)))
    weights: dict[DataTerm, np.ndarray] = {}
    for units, (gradients, _) in zip(families, pulls, strict=True):
        drawn = units.draw(n_solved, rng)[0]
        weights |= {term: units.on_rows(term, drawn) for term in units.members}
        steps -= drawn @ gradients
    found = objective.weighted(weights).minimise(
        np.tile(mode, (n_solved, 1)), factor, tolerance=1e-4 * variances.mean(), max_evaluations=60
    )
    solved = np.linalg.solve(factor, (found.theta - mode).T).T
    first, second = (Gaussian.fitted_to(each, from_prior) for each in (steps, solved))
    bias = second.mean - first.mean
    return Gaussian(mode + factor @ bias, factor @ first.stretch_to(second) @ root)


def row_gradients(objective: Objective, term: DataTerm, theta: np.ndarray) -> np.ndarray:
    """Return the gradient at one θ of one copy of each of a term's rows."""
    weights, at = objective.weights.get(term, term.counts[None]), term.at(theta)
    with np.errstate(all="ignore"):
        parts = [
            rows.weighing(weights).row_gradients(theta, at)
            for each, rows in objective.losses
            if each is term
        ]
    return weighted(np.sum(parts, axis=0), (weights.T > 0) * 1.0)


def _unit_gradients(
    objective: Objective, units: Units, theta: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centred gradient of each row or group, and how many times each counts."""
    gradients, sizes = np.zeros((len(units.sizes), len(theta))), units.sizes
    for term, members in units.members.items():
        gradients += units.summing(term) @ row_gradients(objective, term, theta)
        if members is None and term in objective.weights:
            sizes = objective.weights[term][0]
    return gradients - sizes @ gradients / sizes.sum(), sizes
