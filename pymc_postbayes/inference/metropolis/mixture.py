"""A proposal of any smooth shape in a few dimensions, and nearly Gaussian in many."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg, special

_WIDE_SHARE, _WIDE_FREEDOM, _WIDE_SCALE = 0.06, 3, 1.4
_MAX_COMPONENTS, _EM_STEPS, _BALANCING_STEPS = 4, 20, 12
_DRAWS_PER_NUMBER = 6  # effective draws for each number that describes a component


@dataclass(frozen=True)
class Mixture:
    """Gaussians in z, where x = centre + factor z, and a wide Student t that finds any tail."""

    centre: np.ndarray
    factor: np.ndarray
    shares: np.ndarray
    means: np.ndarray
    roots: np.ndarray

    @classmethod
    def gaussian(cls, centre: np.ndarray, factor: np.ndarray) -> Self:
        size = len(centre)
        return cls(centre, factor, np.ones(1), np.zeros((1, size)), np.eye(size)[None])

    def standardised(self, x: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.factor, (x - self.centre).T).T

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return independent draws, and their log-densities."""
        size, shares = len(self.centre), self._all_shares
        z, source = rng.standard_normal((count, size)), rng.choice(len(shares), count, p=shares)
        for k, (mean, root) in enumerate(zip(self.means, self.roots, strict=True)):
            z[source == k] = mean + z[source == k] @ root.T
        is_wide = source == len(self.shares)
        z[is_wide] = _WIDE_SCALE * as_student(z[is_wide], _WIDE_FREEDOM, rng)
        x = self.centre + z @ self.factor.T
        return x, self.log_density(x)

    def log_density(self, x: np.ndarray) -> np.ndarray:
        z, size = self.standardised(x), len(self.centre)
        wide = student_log_density(z / _WIDE_SCALE, _WIDE_FREEDOM) - size * np.log(_WIDE_SCALE)
        parts = np.vstack([_log_densities(z, self.means, self.roots), wide])
        log_density = np.logaddexp.reduce(parts + np.log(self._all_shares)[:, None])
        return log_density - np.linalg.slogdet(self.factor)[1]

    @property
    def _all_shares(self) -> np.ndarray:
        return np.append((1 - _WIDE_SHARE) * self.shares, _WIDE_SHARE)

    def balanced(
        self, gradients: Callable[[np.ndarray], np.ndarray], rng: np.random.Generator
    ) -> Self:
        """Return the Gaussian over which an energy's mean slope and curvature are its own.

        The curvature at the mode misleads where there is a kink, as under a Laplace prior.
        """
        centre, factor = self.centre, self.factor
        for _ in range(_BALANCING_STEPS):
            z = rng.standard_normal((5 * len(centre) + 20, len(centre)))
            z = np.vstack([z, -z])
            slopes = gradients(centre + z @ factor.T) @ factor
            if not np.isfinite(slopes).all():
                factor = factor / 3
                continue
            secant = np.linalg.lstsq(z, slopes)[0]
            sizes, axes = np.linalg.eigh((secant + secant.T) / 2)
            rotation = axes / np.sqrt(np.maximum(sizes, 0.25))
            factor = factor @ rotation
            centre = centre - factor @ (slopes.mean(axis=0) @ rotation).clip(-1, 1)
            if np.all(np.abs(sizes - 1) < 0.3):
                break
        return self.gaussian(centre, factor)

    def refitted(self, x: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Self:
        """Return a mixture fitted to weighted draws, leaning on this one where they are few."""
        z, size = self.standardised(x), len(self.centre)
        counts = weights * weights.sum() / (weights @ weights)  # they add up to the effective size
        mean, root = _moments(z, counts, size**2)
        centre, factor = self.centre + self.factor @ mean, self.factor @ root
        numbers = size * (size + 3) / 2
        n_components = int(min(counts.sum() / numbers / _DRAWS_PER_NUMBER, _MAX_COMPONENTS))
        if n_components < 2:
            return self.gaussian(centre, factor)
        z = linalg.solve_triangular(root, (z - mean).T, lower=True).T
        shares = np.full(n_components, 1 / n_components)
        means = z[rng.choice(len(z), n_components, replace=False, p=counts / counts.sum())]
        roots = np.tile(np.eye(size), (n_components, 1, 1))
        for _ in range(_EM_STEPS):
            parts = _log_densities(z, means, roots) + np.log(shares)[:, None]
            own = counts * special.softmax(parts, axis=0)
            means, roots = map(np.array, zip(*(_moments(z, c, size) for c in own), strict=True))
            shares = (own.sum(axis=1) + 1) / (counts.sum() + n_components)
        return type(self)(centre, factor, shares, means, roots)


def as_student(normals: np.ndarray, freedom: float, rng: np.random.Generator) -> np.ndarray:
    """Turn rows of standard normals into draws of a multivariate Student t."""
    return normals / np.sqrt(rng.chisquare(freedom, (len(normals), 1)) / freedom)


def student_log_density(z: np.ndarray, freedom: float) -> np.ndarray:
    half = z.shape[1] / 2
    constant = special.gammaln(freedom / 2 + half) - special.gammaln(freedom / 2)
    falloff = (freedom / 2 + half) * np.log1p(np.vecdot(z, z) / freedom)
    return constant - half * np.log(freedom * np.pi) - falloff


def _moments(z: np.ndarray, counts: np.ndarray, lean: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and a root of the covariance, which `lean` draws pull to the identity."""
    mean = counts @ z / (counts.sum() + 1)
    scatter = (z - mean).T @ (counts[:, None] * (z - mean)) + lean * np.eye(len(mean))
    return mean, np.linalg.cholesky(scatter / (counts.sum() + lean))


def _log_densities(z: np.ndarray, means: np.ndarray, roots: np.ndarray) -> np.ndarray:
    whitened = (z - means[:, None]) @ np.linalg.inv(roots).mT
    volumes = np.linalg.slogdet(roots)[1] + z.shape[1] * np.log(2 * np.pi) / 2
    return -np.vecdot(whitened, whitened) / 2 - volumes[:, None]
