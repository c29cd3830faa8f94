"""The MMD between simulations and data, as a loss for each row."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy
from pytensor.graph.basic import Variable

from pymc_postbayes.core.kernels import DEFAULT_BANDWIDTH, Kernel
from pymc_postbayes.core.rows import Column, Rows
from pymc_postbayes.simulation.features import (
    Features,
    mean_kernel,
    resolving_lengths,
    robust_scales,
    subsample,
)
from pymc_postbayes.simulation.replicates import Replicates, SimulatedTerm

type Columns = dict[Variable, Column]

_POOL = 2000
_REFERENCE_SIMULATIONS, _REFERENCE_SETS = 20000, 64
_CUTOFF = 3.8
SPREAD = 1.6  # of the points at which an emulator is fitted, in posterior sds


@dataclass(frozen=True)
class Pooled:
    """Rows with one distribution, whose mean feature μ gives ℓ = c² |μ|² − 2 c φ(y)·μ.

    The mass c is 1 or, if it is free, the best for the whole data at each θ. A row's gradient
    then allows for its own effect on c, to first order.
    """

    term: SimulatedTerm
    centre: np.ndarray
    unit: np.ndarray
    features: Features
    data_mean: np.ndarray
    is_free: bool

    shares_noise = False
    spread = SPREAD

    @classmethod
    def around(
        cls, replicates: Replicates, theta: np.ndarray, kernel: Kernel, unit: Any, is_free: bool
    ) -> "Pooled":
        term = replicates.term
        data = subsample(term.points, term.counts, _POOL // 2)
        centre, unit = np.median(data, axis=1)[:, None], unit[:, None]
        simulated = _draw(replicates, theta, -(-_POOL // term.n_rows)).reshape(len(data), -1)
        simulated = (simulated[:, :_POOL] - centre) / unit
        pool = np.hstack([(data - centre) / unit, simulated, 1.3 * simulated[:, ::4]])
        features = Features.spanning(kernel, pool)
        mean = features.mean((term.points - centre) / unit, term.counts)
        return cls(term, centre, unit, features, mean, is_free)

    @property
    def sets_per_pass(self) -> int:
        return -(-1000 // self.term.n_rows)

    def work(self, n_nodes: int) -> int:
        return n_nodes * self.features.landmarks.size

    def mass(self, mean: np.ndarray) -> float:
        return float(mean @ self.data_mean / (mean @ mean))

    def misfit(self, error: float, n_passes: int) -> float:
        """Return an emulator's error beyond its simulations' noise, in sds of the data's mean."""
        variance = self.features.kernel(np.zeros(1))[0] - self.data_mean @ self.data_mean
        noise = 2 * variance / (n_passes * self.sets_per_pass * self.term.n_rows)
        return float(np.sqrt(max(error - noise, 0) * self.term.counts.sum() / variance))

    def summary(self, sets: np.ndarray) -> np.ndarray:
        points = (sets.reshape(*sets.shape[:2], -1) - self.centre) / self.unit
        return self.features.mean(np.moveaxis(points, 1, 0))

    def of_nodes(self, values: Variable, weights: Variable, columns: Columns) -> Variable:
        """Return the summary of weighted simulations, as a graph."""
        return weights @ self._similarities(values[:, :, 0], columns) @ self._mixing(columns)

    def scalar_draws(self, replicates: Replicates, theta: np.ndarray) -> tuple[np.ndarray, Any]:
        """Return simulations of scalar rows, as (simulation, row), and the rows' bandwidths."""
        sets = _draw(replicates, theta, -(-_POOL // self.term.n_rows))
        return sets.reshape(-1, 1), self.unit[0]

    def of_masses(self, values: np.ndarray, chances: Variable, columns: Columns) -> Variable:
        """Return the summary of fixed `values` of shape (node, row), given their chances."""
        features = self.features.mean(((values - self.centre) / self.unit)[None])
        return chances[:, 0] @ self.term.array(columns, features)

    def curvature(self, mean: Rows, theta: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Return the Gauss-Newton Hessian, from differences along the columns of `factor`.

        Where the data barely determine a direction, the exact Hessian is noise times the curvature
        of μ, and would pass for information.
        """
        steps = 1e-3 * np.vstack([factor.T, -factor.T, 0 * theta])
        *sides, centre = mean.values(self.term.at(theta + steps))
        slopes = np.linalg.pinv(factor.T) @ np.subtract(*np.split(np.array(sides), 2)) / 2e-3
        if self.is_free:
            slopes = self.mass(centre) * (
                slopes - np.outer(slopes @ centre, centre) / (centre @ centre)
            )
        return 2 * self.term.counts.sum() * slopes @ slopes.T

    def rows(self, mean: Variable, columns: Columns) -> Variable:
        term = self.term
        if self.is_free:
            mean *= mean @ term.array(columns, self.data_mean) / (mean @ mean + 1e-300)
        data = self._similarities(term.y.reshape((term.n_rows, term.event_size)).T, columns)
        return mean @ mean - 2 * (data @ (self._mixing(columns) @ mean))

    def weights(self, replicates: Replicates, theta: np.ndarray) -> np.ndarray:
        """Return the share of the data's smoothed density at each row that the model explains."""
        term = self.term
        sets = _draw(replicates, theta, -(-_REFERENCE_SIMULATIONS // term.n_rows))
        size = _REFERENCE_SIMULATIONS if term.event_size == 1 else _POOL
        simulated = (sets.reshape(term.event_size, -1)[:, :size] - self.centre) / self.unit
        data = (subsample(term.points, term.counts, size) - self.centre) / self.unit
        points = (term.points - self.centre) / self.unit
        # A heavy-tailed kernel would see the model from any distance.
        kernel = Kernel("gaussian", (2 * float(np.median(self.features.kernel.lengths)),))
        model, real = (mean_kernel(kernel, x, None, points) for x in (simulated, data))
        return np.minimum(model / np.maximum(real, 1 / term.counts.sum()), 1)

    def _mixing(self, columns: Columns) -> Variable:
        return self.term.array(columns, self.features.mixing)

    def _similarities(self, points: Variable, columns: Columns) -> Variable:
        array = self.term.array
        points = pt.specify_shape(points, (self.term.event_size, None))
        points = (points - array(columns, self.centre, 1)) / array(columns, self.unit, 1)
        landmarks = array(columns, self.features.landmarks, 1)
        return self.features.kernel.between(points[:, :, None], landmarks[:, None])


@dataclass(frozen=True)
class RowWise:
    """Rows with distributions of their own: ℓ = c E k(Y, Y′) − 2 E k(Y, y), with c 0 or 1."""

    term: SimulatedTerm
    kernel: Kernel
    unit: np.ndarray
    keep: np.ndarray
    closeness: np.ndarray

    shares_noise = True
    sets_per_pass = 4

    @classmethod
    def around(
        cls,
        replicates: Replicates,
        theta: np.ndarray,
        kernel: Kernel,
        unit: np.ndarray | None,
        is_free: bool,
    ) -> "RowWise":
        term, kept = replicates.term, replicates.term.counts > 0
        sets = _draw(replicates, theta, _REFERENCE_SETS)
        centre = np.median(sets, axis=1)
        errors, spread = term.points - centre, sets - centre[:, None]
        sds, reaches = np.quantile(np.abs(spread), [0.58, 0.98], axis=1) / [[[0.8]], [[2.3]]]
        # A row that often takes one value, as a censored one does, borrows the others' scale.
        typical = [np.quantile(x[x > 0], 0.75) if x.any() else 0 for x in reaches]
        has_atom = np.any(np.diff(np.sort(sets, axis=1), axis=1) == 0, axis=1)
        is_whole = np.all(sets == np.round(sets))
        sds = np.where(has_atom, np.maximum(reaches, 1 if is_whole else np.c_[typical]), sds)
        if not spread.any():
            sds = 0 * sds + 1.48 * np.median(np.abs(errors[:, kept]), axis=1, keepdims=True)
        if not sds.all():
            raise ValueError(
                f"Most rows of '{term.name}' are fitted exactly, so their bandwidth is 0. Add the "
                "observation noise to the simulator."
            )
        # The data may be noisier than the simulator.
        sds *= np.maximum(1.48 * np.median(np.abs(errors / sds)[:, kept], axis=1), 1)[:, None]
        with np.errstate(over="ignore"):
            distance = np.linalg.norm(errors / sds, axis=0)
        reach = scipy.stats.chi.isf(2 * scipy.stats.norm.sf(_CUTOFF), term.event_size)
        reach = max(reach, np.quantile(np.linalg.norm(spread / sds[:, None], axis=0), 0.9995))
        closeness = 0.1 ** np.minimum(distance / reach, 1e3) ** 2
        unit = DEFAULT_BANDWIDTH * np.sqrt(term.event_size) * sds if unit is None else unit[:, None]
        return cls(term, kernel, unit, (distance < reach) | (not is_free), closeness)

    @property
    def spread(self) -> float:
        """Among many rows, each moves so little in a posterior sd that noise would hide it."""
        return max(SPREAD, 0.25 * np.sqrt(self.term.counts.sum() / len(self.term.index)))

    def work(self, n_nodes: int) -> int:
        return n_nodes**2 * self.term.points.size

    def summary(self, sets: np.ndarray) -> np.ndarray:
        """Estimate each row's loss, without bias, from independent data sets."""
        gaps = np.moveaxis((sets - self.term.points[:, None]) / self.unit[:, None], 1, 0)
        first, second = np.triu_indices(sets.shape[2], 1)
        pairs = self.kernel.between(gaps[:, :, first], gaps[:, :, second]).mean(axis=1)
        return self.keep * pairs - 2 * self.kernel.between(gaps, np.zeros(len(gaps))).mean(axis=1)

    def of_nodes(self, values: Variable, weights: Variable, columns: Columns) -> Variable:
        term = self.term
        unit = term.array(columns, self.unit[:, None], 3)
        values = pt.specify_shape(values, (term.event_size, None, term.n_rows)) / unit
        data = term.y.reshape((term.n_rows, term.event_size)).T[:, None] / unit
        pairs = self.kernel.between(values[:, :, None], values[:, None])
        weights = weights[:, None]
        pairs = (pairs * (weights[:, None] * weights)).sum(axis=(0, 1))
        fit = (weights * self.kernel.between(values, data)).sum(axis=0)
        return term.array(columns, self.keep, 1) * pairs - 2 * fit

    def scalar_draws(self, replicates: Replicates, theta: np.ndarray) -> tuple[np.ndarray, Any]:
        return _draw(replicates, theta, _REFERENCE_SETS)[0], self.unit[0]

    def of_masses(self, values: np.ndarray, chances: Variable, columns: Columns) -> Variable:
        array, places = self.term.array, (values / self.unit).T
        pairs = array(columns, self.kernel((places[:, :, None] - places[:, None]) ** 2))
        data = self.term.y / array(columns, self.unit[0], 1)
        fit = self.kernel.between(array(columns, places)[None], data[None, :, None])
        smoothed = (pairs @ chances.T[..., None])[..., 0] * array(columns, self.keep, 1)[:, None]
        return (chances.T * (smoothed - 2 * fit)).sum(axis=1)

    def rows(self, summary: Variable, columns: Columns) -> Variable:
        return summary

    def weights(self, replicates: Replicates, theta: np.ndarray) -> np.ndarray:
        return self.closeness


def kernel_for(term: SimulatedTerm, is_alike: bool) -> tuple[Kernel, Any]:
    """Return the kernel and its unit, which is None where each row is to have its own."""
    kernel, length = term.observation.loss.shape
    if length is not None:
        return kernel, np.full(term.event_size, length)
    unit: Any = None
    lengths: tuple[float, ...] = (1.0,)
    if is_alike:
        unit = robust_scales(term.points, term.counts, term.name)
        lengths = resolving_lengths(term.points / unit[:, None], term.counts)
    # A kernel as wide as a row's whole spread would blur its components or categories together.
    has_parts = term.family == "Mixture" or (term.discrete and not term.observation.recipe.is_users)
    if has_parts and term.event_size == 1 and len(lengths) == 1:
        lengths = (1.0, 0.25)
    return replace(kernel, lengths=lengths), unit


def compare(replicates: Replicates, theta: np.ndarray, is_alike: bool) -> Pooled | RowWise:
    term, kind = replicates.term, Pooled if is_alike else RowWise
    is_free = term.observation.loss.free_mass
    return kind.around(replicates, theta, *kernel_for(term, is_alike), is_free)


def _draw(replicates: Replicates, theta: np.ndarray, count: int) -> np.ndarray:
    sets = replicates.draw(theta, 2, count)
    if sets is None:
        raise replicates.refuse("at its best fit to the data")
    return np.clip(sets, -1e150, 1e150)
