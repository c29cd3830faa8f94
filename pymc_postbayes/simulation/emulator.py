"""A polynomial in θ that stands in for a simulator's summaries, near one fit."""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
import pytensor.tensor as pt
import scipy
from pytensor.graph.basic import Variable
from scipy import special

from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.monomials import n_terms
from pymc_postbayes.core.rows import Column
from pymc_postbayes.simulation.replicates import SimulatedTerm

MAX_DEGREE = 4


def design(theta: np.ndarray, factor: np.ndarray, index: np.ndarray, size: int) -> np.ndarray:
    """Spread points evenly around θ at the positions `index`, as Normal draws would be."""
    root = np.linalg.qr(factor[index].T, mode="r")
    uniform = scipy.stats.qmc.Halton(len(index), seed=0).random(size)
    points = np.tile(theta, (size, 1))
    points[:, index] += special.ndtri(uniform) @ root
    return points


def coordinates(term: SimulatedTerm) -> Variable:
    """Return the vector in which a polynomial is taken. A bounded variable keeps its own scale."""
    parts = []
    for block in term.parameters.blocks:
        if block.rv in term.variables:
            value = term.variables[block.rv]
            if block.transform is not None and (
                block.transform.name == "log" or not block.is_boxed
            ):
                value = block.transform.forward(value, *block.rv.owner.inputs)
            parts.append(value.ravel())
    return pt.concatenate(parts)


@dataclass(frozen=True)
class Polynomial:
    """Monomials in whitened coordinates, each the product of its entries in `picks`, and of 1s.

    Outside the `radius` of the points that it was fitted on, it stays level.
    """

    centre: np.ndarray
    whitening: np.ndarray
    radius: float
    picks: np.ndarray
    solver: np.ndarray
    """The matrix that turns values at those points into coefficients."""
    error: float
    """The mean squared error, summed over the values, with which it predicts a point left out."""

    @classmethod
    def fit(cls, points: np.ndarray, values: np.ndarray) -> "Polynomial":
        """Choose the degree that best predicts each point's values from the other points."""
        centre, size = points.mean(axis=0), points.shape[1]
        whitening = inverse_root(np.atleast_2d(np.cov(points.T)))
        padded = np.column_stack([(points - centre) @ whitening, np.ones(len(points))])
        radius, options = float(np.linalg.norm(padded[:, :-1], axis=1).max()), []
        for degree in range(1, MAX_DEGREE + 1):
            if degree > 1 and n_terms(size, degree) > len(points) / 2:
                break
            picks = np.array(list(combinations_with_replacement(range(size + 1), degree))).T
            picks = np.pad(picks, ((0, MAX_DEGREE - degree), (0, 0)), constant_values=size)
            basis = padded[:, picks].prod(axis=1)
            solver = np.linalg.pinv(basis)
            leverage = np.minimum(np.vecdot(basis, solver.T), 0.8)[:, None]
            errors = (values - basis @ (solver @ values)) / (1 - leverage)
            error = np.sum(errors**2) / len(points)
            options.append(cls(centre, whitening, radius, picks, solver, error))
        # A loss needs curvature, even where its rows look linear through the noise.
        return min(options[1:] or options, key=lambda option: option.error)

    def graph(self, term: SimulatedTerm, columns: dict[Variable, Column]) -> tuple[Variable, ...]:
        """Return the monomials, and how far θ lies from the centre, in sds of the points."""
        size = len(self.centre)
        offset = coordinates(term) - term.array(columns, self.centre, 1)
        point = offset @ term.array(columns, self.whitening, 2)
        radius = term.array(columns, np.array(self.radius))
        distance = pt.sqrt(point @ point + 1e-12)
        point, monomials = point * (radius / pt.maximum(distance, radius)), 1
        for picks in self.picks:
            chosen = np.eye(size + 1)[:, picks]
            monomials *= point @ term.array(columns, chosen[:-1], 1) + term.array(
                columns, chosen[-1]
            )
        return monomials, distance
