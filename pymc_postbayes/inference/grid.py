"""Drawing one or two scalars from a log-density that is known only by evaluating it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.interpolate import make_interp_spline

from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.profile import locate_peak

type LogDensity = Callable[[np.ndarray], np.ndarray]

_REACH = 7.0  # the grid's coordinate is asinh(z / 2), so this is a thousand sds
_NEGLIGIBLE = 16.0  # nats below the peak
_COMPRESSION = 20.0  # nats, beyond which log-densities are squeezed, to keep a spline from ringing
_TOLERANCE = 0.02  # mean error in nats at half the resolution; at the full one it is 16 times less


@dataclass(frozen=True)
class Grid:
    """A log-density on a regular grid in x, where φ = centre + factor · 2 sinh(x)."""

    centre: np.ndarray
    factor: np.ndarray
    axes: list[np.ndarray]
    log_mass: np.ndarray

    def points(self, x: np.ndarray) -> np.ndarray:
        return self.centre + 2 * np.sinh(x) @ self.factor.T

    @property
    def nodes(self) -> np.ndarray:
        return self.points(_mesh(self.axes))

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Draw values of x, from a spline through the log-density."""
        n_cells = 4096 if len(self.axes) == 1 else 256
        widths = np.array([np.ptp(axis) / n_cells for axis in self.axes])
        cells = [
            axis[0] + width * (np.arange(n_cells) + 0.5)
            for axis, width in zip(self.axes, widths, strict=True)
        ]
        mass = np.exp(_interpolate(self.axes, self.log_mass, cells)).ravel()
        chosen = np.unravel_index(
            rng.choice(len(mass), size, p=mass / mass.sum()), [n_cells] * len(cells)
        )
        x = np.column_stack([cell[index] for cell, index in zip(cells, chosen, strict=True)])
        return x + widths * rng.uniform(-0.5, 0.5, x.shape)

    def neighbours(self, x: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return, for each corner of the cell around each x, its node and its linear weight."""
        shape = [len(axis) for axis in self.axes]
        position = np.column_stack(
            [np.interp(x[:, k], axis, np.arange(len(axis))) for k, axis in enumerate(self.axes)]
        )
        low = np.minimum(position.astype(int), np.array(shape) - 2)
        return [
            (
                np.ravel_multi_index((low + corner).T, shape),
                np.prod(1 - np.abs(position - low - corner), axis=1),
            )
            for corner in product((0, 1), repeat=len(shape))
        ]


def fit_grid(
    log_density: LogDensity,
    start: np.ndarray,
    max_nodes: int,
    rotate: bool,
    guess: np.ndarray | None = None,
) -> Grid | None:
    """Find a grid that holds the mass and resolves it, or None if `max_nodes` are too few.

    Unless it may `rotate`, its axes are those of φ. `guess` is a root of the covariance.
    """
    centre, factor = _standardise(log_density, start, rotate, guess)
    heights = log_density(np.array([start, centre]))
    if not (np.isfinite(factor).all() and np.isfinite(heights[1])) or heights[1] < heights[0] - 1:
        return None

    def evaluate(axes: list[np.ndarray]) -> Grid:
        grid = Grid(centre, factor, axes, np.empty(0))
        values = log_density(grid.nodes) + np.log(np.cosh(_mesh(axes))).sum(axis=1)
        values = np.nan_to_num(values, nan=-np.inf, posinf=-np.inf, neginf=-1e300)
        return Grid(
            centre, factor, axes, (values - values.max()).reshape([len(axis) for axis in axes])
        )

    scan = evaluate([np.linspace(-_REACH, _REACH, 29 if len(start) == 1 else 21)] * len(start))
    ranges = []
    for axis, held in zip(scan.axes, np.nonzero(scan.log_mass > -_NEGLIGIBLE), strict=True):
        if held.min() == 0 or held.max() == len(axis) - 1:
            return None
        ranges.append((axis[held.min() - 1], axis[held.max() + 1]))
    n_nodes = 65 if len(start) == 1 else 33
    while n_nodes ** len(start) <= max_nodes:
        grid = evaluate([np.linspace(*ends, n_nodes) for ends in ranges])
        inner = grid.log_mass[(slice(1, -1),) * len(start)]
        if np.exp(grid.log_mass).sum() - np.exp(inner).sum() > 1e-5:
            return None
        coarse = grid.log_mass[(slice(None, None, 2),) * len(start)]
        guess = _interpolate([axis[::2] for axis in grid.axes], coarse, grid.axes)
        if (
            np.abs(np.exp(guess) - np.exp(grid.log_mass)).sum()
            < _TOLERANCE / 2 * np.exp(grid.log_mass).sum()
        ):
            return grid
        n_nodes = 2 * n_nodes - 1
    return None


def _standardise(
    log_density: LogDensity, start: np.ndarray, rotate: bool, guess: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mode, and a factor that makes the density there roughly standard Gaussian."""
    centre, factor = start.astype(float), np.eye(len(start)) * 0.3 if guess is None else guess
    for _ in range(1 if len(start) == 1 else 12):
        moves = []
        for k in range(len(start)):
            axis = factor[:, k].copy()
            shift, width, _ = locate_peak(
                lambda t, at=centre, axis=axis: np.nan_to_num(
                    log_density(at + t * axis), nan=-np.inf, neginf=-np.inf
                )[:, None],  # type: ignore[misc]
                np.zeros(1),
                np.ones(1),
            )
            centre, factor[:, k] = centre + shift * axis, width * axis
            moves.append(abs(shift[0] / width[0]))
        tilt = 0.0
        if len(start) == 2 and rotate:
            corners = np.array([[1, 1], [-1, -1], [1, -1], [-1, 1]]) / 2
            with np.errstate(invalid="ignore"):
                values = log_density(centre + corners @ factor.T)
                tilt = np.clip(np.nan_to_num(values[2:].sum() - values[:2].sum()), -0.95, 0.95)
            factor = factor @ inverse_root(np.array([[1, tilt], [tilt, 1]]))
        if max(*moves, abs(tilt)) < 0.3:
            break
    return centre, factor


def _mesh(axes: list[np.ndarray]) -> np.ndarray:
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


def _interpolate(
    axes: list[np.ndarray], log_mass: np.ndarray, targets: list[np.ndarray]
) -> np.ndarray:
    squeezed = np.arcsinh(np.maximum(log_mass, -500) / _COMPRESSION)
    for k, (axis, target) in enumerate(zip(axes, targets, strict=True)):
        squeezed = make_interp_spline(axis, squeezed, axis=k)(target)
    return _COMPRESSION * np.sinh(squeezed)
