"""The peak and width of each row's density, and quadrature against it, found numerically."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable

from pymc_postbayes.core.density import Density
from pymc_postbayes.core.predictor import Predictor

type At = Mapping[Predictor, np.ndarray]

_STENCIL = np.array([[-1.0], [0.0], [1.0]])


def locate_peak(
    log_density: Callable[[np.ndarray], np.ndarray],
    centre: np.ndarray,
    width: np.ndarray,
    whole: bool = False,
    tolerance: float = 0.02,
    steps: int = 200,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the mode, width and height of many one-dimensional log-densities at once.

    Each step fits a parabola through three points one width apart, which needs no derivatives, is
    exact for a Gaussian, and passes over kinks. `whole` keeps the points on the integers.
    """
    refinements = np.zeros(1, int)
    with np.errstate(all="ignore"):
        for _ in range(steps):
            left, middle, right = log_density(centre + width * _STENCIL)
            bend = 2 * middle - left - right
            tilt = np.nan_to_num(np.sign(right - left))
            shift = np.where(np.isfinite(bend), (right - left) / (2 * bend), 0)
            inside = (middle >= np.maximum(left, right)) & (bend > 0)
            # Off the peak, move only to a point already seen to be higher, and stride out if far.
            is_far = ~(bend > 0) | (np.abs(shift) > 2) | np.isneginf(middle)
            climb = np.where((tilt == 0) & np.isfinite(middle), 1, tilt)
            shift = np.where(inside, shift * (bend < 16), climb)
            factor = np.where(is_far, 3, np.where(bend < 4, 1, 0.7))
            factor = np.where(inside, np.clip(bend**-0.5, 0.1, 4), factor)
            new_centre, new_width = centre + shift * width, width * factor
            if whole:
                new_centre, new_width = np.round(new_centre), np.maximum(np.round(new_width), 1)
                done = (np.abs(new_centre - centre) <= 0.3 * width) & (
                    np.abs(new_width - width) <= 0.5 * width
                )
            else:
                done = inside & (np.abs(shift) < tolerance) & (np.abs(factor - 1) < tolerance)
            # Rounding, a kink or an end of the support can make the stencil swing about the peak.
            refinements = refinements + (inside & (factor < 4))
            done = done | (inside & (refinements > (4 if whole else 30)))
            if done.all():
                break
            centre, width = np.where(done, centre, new_centre), np.where(done, width, new_width)
        if not whole:  # one more step costs nothing, and makes the Gaussian case exact
            return new_centre, new_width, np.where(done, middle + shift**2 * bend / 2, middle)
    return np.broadcast_to(centre, middle.shape), np.broadcast_to(width, middle.shape), middle


@dataclass(frozen=True)
class Profile:
    """Each row's density in z, at given predictors.

    A location only shifts the density, so `at` has it at zero and `shift` holds it. Rows that then
    agree, as in a regression with one noise scale, are represented by arrays of length one.
    """

    density: Density
    at: At
    shift: np.ndarray
    centre: np.ndarray
    width: np.ndarray
    peak: np.ndarray

    @classmethod
    def find(cls, density: Density, at: At, near: "Profile | None" = None) -> "Profile":
        shift, location = np.zeros(1), density.location
        if location is not None:
            shift, at = at[location][0], {**at, location: np.zeros((1, 1))}
        if near is not None and np.isfinite(near.centre + near.peak).all() and near.width.min() > 0:
            centre, width = near.centre, near.width
        elif location is not None:
            centre, width = np.zeros(1), np.ones(1)
        elif density.term.discrete:
            centre, width = density.z, np.ones(1)
        else:
            centre = np.atleast_1d(np.median(density.z))
            width = np.atleast_1d(np.median(np.abs(density.z - centre)) or 1.0)
        found = locate_peak(lambda z: density.log_q_at(z, at), centre, width, density.term.discrete)
        return cls(density, at, shift, *found)

    @property
    def mode(self) -> np.ndarray:
        return self.shift + self.centre

    def nodes(self, n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
        """Return values of z − shift, dense at the mode and sparse in the tails, and their spans.

        Counts are taken one by one, unless they spread over many more values than `n_nodes`.
        """
        support, discrete = self.density.support, self.density.term.discrete
        below, above = self._extents(6 + n_nodes / 5)
        if discrete:
            low = np.maximum(self.centre - below * self.width, support.lower)
            high = np.minimum(self.centre + above * self.width, support.upper)
            if np.max(high - low) < 3 * n_nodes:
                z = low + np.arange(np.max(high - low) + 1)[:, None]
                return np.minimum(z, high), (z <= high) * 1.0
            below, above = (
                (self.centre - low + 0.5) / self.width,
                (high - self.centre + 0.5) / self.width,
            )
        x = np.linspace(-np.arcsinh(below / 2), np.arcsinh(above / 2), 2 * n_nodes + 1)
        z = self.centre + self.width * 2 * np.sinh(x)
        if not discrete:
            return z[1::2], self.width * 2 * np.cosh(x[1::2]) * (x[2] - x[0])
        edges = np.clip(np.ceil(z[::2]), support.lower, support.upper + 1)
        middles = np.floor((edges[:-1] + edges[1:] - 1) / 2)
        return np.clip(middles, support.lower, support.upper), np.diff(edges, axis=0)

    def _extents(self, drop: float) -> np.ndarray:
        """Return how many widths below and above the mode the log-density has fallen by `drop`."""
        reach = np.full((2, len(self.centre)), 6.0)
        for _ in range(20 if self.density.term.discrete else 4):
            z = self.centre + _STENCIL[::2] * reach * self.width
            further = self.density.log_q_at(z, self.at) > self.peak - drop
            if not further.any():
                break
            reach = np.where(further, 2 * reach, reach)
        return reach

    def quadrature(self, n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
        """Return values of y, for the predictors `at`, and their probabilities."""
        z, spans = self.nodes(n_nodes)
        with np.errstate(all="ignore"):
            mass = spans * np.exp(self.density.log_q_at(z, self.at) - self.peak)
            mass = np.where(np.isfinite(mass) & (mass > 1e-14 * spans), mass, 0)
            z = np.where(mass > 0, z, self.centre)
            return self.density.support.from_real(z), mass / mass.sum(axis=0)

    def information(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return roughly the mean and covariance of the score in the predictors, and ∂E[z] in them.

        The last axis of each runs over rows.
        """
        rows, term = self.density.rows, self.density.term
        y, mass = self.quadrature(13)
        scores = np.array(np.broadcast_arrays(mass, *rows.rebound({term.y: y}).slopes(self.at))[1:])
        with np.errstate(all="ignore"):
            scores = np.where(np.isfinite(scores), scores, 0)
            mean = np.einsum("mn,kmn->kn", mass, scores)
            scores -= mean[:, None]
            response = np.einsum("mn,kmn->kn", mass * self.density.support.to_real(y), scores)
            return mean, np.einsum("mn,kmn,jmn->kjn", mass, scores, scores), response


@dataclass(frozen=True)
class Reference:
    """A robust fit's view of each row, on which a loss centres its weights.

    `deviance` is how far the row's log-density in z, at the predictors `at`, lies below its `peak`.
    It is to be multiplied by `power`. `width` is the noise scale in z, and `keep` is 1 for a row
    that the fit believes and 0 for an outlier. `fitted` differs from `at` in using the row itself.
    """

    theta: np.ndarray
    at: At
    fitted: At
    mode: np.ndarray
    profile: Profile | None
    peak: np.ndarray
    deviance: np.ndarray
    power: np.ndarray
    width: np.ndarray
    keep: np.ndarray
    trust: np.ndarray
    """A further factor on each row's weight."""
    envelope: Variable | None = None
    """A log-density, as a graph of y, that stands in for the fitted one."""


def default_power(dimension: int) -> float:
    """Return γ for weights p^γ: 0.4 for scalar rows, and as efficient in more dimensions."""
    return 0.4 * (3 / (dimension + 2)) ** 0.62
