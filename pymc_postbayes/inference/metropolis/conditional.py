"""A Laplace approximation to all other variables, given the scales φ of the latent effects.

It is exact at some nodes. Between them the mode and the conditional sds are interpolated, the
correlations are those of the nearest node, and a Newton step corrects the mode. So it follows the
funnel of a centred model and the ridge of a non-centred one alike.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import interpolate, spatial, special

from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.profile import locate_peak
from pymc_postbayes.inference.metropolis.mixture import as_student, student_log_density
from pymc_postbayes.inference.sweep import gradients_at

_FIRST_STEP = 0.3  # scales are on a log or logit axis
_CLOSEST = 0.5  # sds of φ between nodes
_NEGLIGIBLE = 7.0  # nats below the best node
_VAGUE, _KNEE = 0.45, 1.5  # the sd of φ at which the stretch is full, and the sds where it begins
_SKEW_DRAWS = 100


@dataclass(frozen=True)
class _Node:
    theta: np.ndarray
    factor: np.ndarray
    log_sds: np.ndarray
    log_volume: float
    log_mass: float


@dataclass(frozen=True)
class Conditional:
    """The approximation for the positions `inner` of θ. `sds` are rough ones of those `outer`.

    `shift` leads from the mode to the mean, in units of a node's factor.
    """

    objective: Objective
    inner: np.ndarray
    outer: np.ndarray
    nodes: list[_Node]
    sds: np.ndarray
    shift: np.ndarray

    @classmethod
    def around(cls, objective: Objective, mode: np.ndarray, outer: np.ndarray) -> Self | None:
        """Find the peak and width of each scale's marginal, and put nodes there and either side."""
        inner, axes = np.setdiff1d(np.arange(len(mode)), outer), np.eye(len(mode))[outer]
        self = cls(objective, inner, outer, [], np.ones(len(outer)), np.zeros(len(inner)))
        self.nodes.append(self._node(mode, objective.value(mode[None])[0]))

        def marginal(offsets: np.ndarray) -> np.ndarray:
            nodes = self._solve(mode + (offsets[..., None] * axes).reshape(-1, len(mode)))
            return np.reshape([node.log_mass for node in nodes], offsets.shape)

        zeros = np.zeros(len(outer))
        offset, sds, _ = locate_peak(marginal, zeros, zeros + _FIRST_STEP, tolerance=0.4, steps=6)
        moves = np.vstack([zeros, *(reach * np.diag(sds) for reach in (-1.5, 1.5))])
        nodes = self._solve(mode + (offset + moves) @ axes)
        is_sound = all(np.isfinite(node.log_mass) for node in nodes)
        return replace(self, nodes=nodes, sds=sds) if is_sound else None

    def draw(self, u: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Turn rows of roughly standard normals into φ, and draw the rest of θ.

        Return θ, and what this adds to the log-density of u. A scale that may be zero has an
        exponential lower tail in φ, so the wider a scale's peak, the more that side is stretched.
        """
        bend, knee = np.minimum(self.sds / _VAGUE, 1) ** 2, u + _KNEE
        lower = special.log_ndtr(knee)
        scales = self.nodes[0].theta[self.outer] + self.sds * u + bend * lower
        slopes = self.sds + bend * np.exp(-(knee**2) / 2 - lower) / np.sqrt(2 * np.pi)

        freedom = 4 * len(self.inner) + 8
        z = as_student(rng.standard_normal((len(u), len(self.inner))), freedom, rng)
        theta, log_volume, _ = self._transport(scales, z)
        return theta, student_log_density(z, freedom) - log_volume - np.log(slopes).sum(axis=1)

    def refined(self, drawn: np.ndarray, matter: np.ndarray, rng: np.random.Generator) -> Self:
        """Add nodes at draws of θ that `matter` or may, and move the shift to the mean."""
        scales = drawn[:, self.outer]
        distances = spatial.distance.cdist(scales / self.sds, self._places)
        masses = np.array([node.log_mass for node in self.nodes])
        # Where the approximation is poor the draws get little weight, so the nodes speak too.
        is_near_mass = masses[distances.argmin(axis=1)] > masses.max() - _NEGLIGIBLE
        gaps = distances.min(axis=1)
        gaps *= matter | (is_near_mass & (gaps < 3))
        chosen: list[np.ndarray] = []
        while len(chosen) < 4 + 4 * len(self.outer) and gaps.max() > _CLOSEST:
            chosen.append(scales[gaps.argmax()])
            gaps = np.minimum(gaps, np.linalg.norm((scales - chosen[-1]) / self.sds, axis=1))
        new = self._solve(self._interpolated(np.array(chosen))[0]) if chosen else []
        other = replace(self, nodes=self.nodes + [n for n in new if np.isfinite(n.log_mass)])

        normals = rng.standard_normal((_SKEW_DRAWS // 2, len(self.inner)))
        typical = np.repeat(rng.choice(scales[matter], len(normals)), 2, axis=0)
        z = np.stack([normals, -normals], axis=1).reshape(-1, len(self.inner))
        theta, _, whiten = other._transport(typical, z)
        slopes = whiten(gradients_at(self.objective, theta)[:, self.inner]) - z
        return replace(other, shift=self.shift - np.nan_to_num(slopes).clip(-1, 1).mean(axis=0))

    @cached_property
    def _places(self) -> np.ndarray:
        return np.array([node.theta[self.outer] for node in self.nodes]) / self.sds

    @cached_property
    def _interpolator(self) -> interpolate.RBFInterpolator:
        values = [np.r_[node.theta, node.log_sds] for node in self.nodes]
        return interpolate.RBFInterpolator(self._places, values, kernel="cubic")

    def _interpolated(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        theta, log_sds = np.hsplit(self._interpolator(scales / self.sds), [-len(self.inner)])
        theta[:, self.outer] = scales
        return theta, log_sds

    def _transport(self, scales: np.ndarray, z: np.ndarray) -> tuple:
        """Map z to θ. Return also the map's log volume, and its transpose as a function."""
        theta, log_sds = self._interpolated(scales)
        nearest = spatial.distance.cdist(scales / self.sds, self._places).argmin(axis=1)
        cells = [(self.nodes[k], np.flatnonzero(nearest == k)) for k in np.unique(nearest)]
        log_stretch = log_sds - np.array([node.log_sds for node in self.nodes])[nearest]
        stretch = np.exp(log_stretch)

        def whiten(gradients: np.ndarray) -> np.ndarray:
            whitened = gradients * stretch
            for node, rows in cells:
                whitened[rows] = whitened[rows] @ node.factor
            return whitened

        z = z + self.shift - whiten(gradients_at(self.objective, theta)[:, self.inner])
        for node, rows in cells:
            z[rows] = z[rows] @ node.factor.T
        theta[:, self.inner] += stretch * z
        log_volumes = np.array([node.log_volume for node in self.nodes])[nearest]
        return theta, log_volumes + log_stretch.sum(axis=1), whiten

    def _solve(self, starts: np.ndarray) -> list[_Node]:
        factor = np.zeros((starts.shape[1], len(self.inner)))
        factor[self.inner] = self.nodes[0].factor
        found = self.objective.minimise(starts, factor, tolerance=0.01, max_evaluations=25)
        # That factor is too far off at a remote φ, where only fresh Hessians make progress.
        for k in np.flatnonzero(~found.converged):
            again = self.objective.descend(found.theta[k], self.inner, 0.01, attempts=4)
            found.take(np.array([k]), again, np.ones(1, bool))
        return list(map(self._node, found.theta, found.value))

    def _node(self, theta: np.ndarray, value: float) -> _Node:
        precision = self.objective.hessian(theta)[np.ix_(self.inner, self.inner)]
        factor, log_sds = inverse_root(precision), -np.log(np.abs(np.diag(precision))) / 2
        log_volume = np.linalg.slogdet(factor)[1]
        is_sound = np.isfinite(log_volume - value + log_sds.sum())
        return _Node(
            theta, factor, log_sds, log_volume, log_volume - value if is_sound else -np.inf
        )
