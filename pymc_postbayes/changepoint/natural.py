"""The score-matching posterior: a Gaussian on natural parameters, cut at their lower bounds."""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr, ndtri_exp, roots_legendre, softmax

from pymc_postbayes.changepoint.families import Family

_NODES = 48
_PROPOSALS = 20  # for each draw, where a second bound makes the proposals' weights unequal


def packed_prior(family: Family) -> np.ndarray:
    """Return J₁₁, J₁₂, J₂₂, η₁ and η₂, where J is the precision and η = J × mean."""
    size, precision = len(family.lower), np.eye(2)
    precision[:size, :size] = np.linalg.inv(family.prior_cov)
    eta = precision @ np.pad(family.prior_mean, (0, 2 - size))
    return np.array([*precision[np.triu_indices(2)], *eta])


@dataclass(frozen=True, eq=False)
class Natural:
    mean: np.ndarray  # before the cut
    cov: np.ndarray
    lower: tuple[float, ...]

    @classmethod
    def of(cls, family: Family, packed: np.ndarray) -> "Natural":
        size = len(family.lower)
        cov = np.linalg.inv(packed[[[0, 1], [1, 2]]][:size, :size])
        return cls(cov @ packed[3 : 3 + size], cov, family.lower)

    def quadrature(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return nodes θ, their weights, and the log density at each."""
        (at, weights), size = roots_legendre(_NODES), len(self.mean)
        grid = np.indices((_NODES,) * size).reshape(size, -1)
        theta, log_mass, log_gaussian = self._from_uniform((at[grid] + 1) / 2)
        log_weights = np.log(weights[grid] / 2).sum(0) + log_mass
        return theta, softmax(log_weights), log_gaussian - np.logaddexp.reduce(log_weights)

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return draws along the last axis."""
        if np.isfinite(self.lower).sum() < 2:
            return self._from_uniform(1 - rng.random((len(self.mean), size)))[0]
        theta, log_mass, _ = self._from_uniform(1 - rng.random((2, _PROPOSALS * size)))
        return theta[:, rng.choice(len(log_mass), size, p=softmax(log_mass))]

    def _from_uniform(self, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Invert each cut conditional in turn, from the last parameter to the first.

        Also returns the log of the mass that the cuts left, and the uncut log density.
        """
        factor = np.linalg.cholesky(self.cov[::-1, ::-1])
        mean, lower = self.mean[::-1], self.lower[::-1]
        normal, log_mass = np.zeros_like(uniform), np.zeros(uniform.shape[1])
        for i, row in enumerate(factor):
            left = log_ndtr((mean[i] + row @ normal - lower[i]) / row[i])
            normal[i] = -ndtri_exp(np.log(uniform[i]) + left)
            log_mass += left
        theta = (mean[:, None] + factor @ normal)[::-1]
        log_gaussian = -np.sum(normal**2 + np.log(2 * np.pi), axis=0) / 2
        inside = np.maximum(theta, np.array(self.lower)[:, None] + 1e-14)  # despite rounding
        return inside, log_mass, log_gaussian - np.log(np.diag(factor)).sum()
