"""The search for other minima of the loss that a draw's weights could prefer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import Parameters, ThetaFunction
from pymc_postbayes.inference.bootstrap.problem import Problem

_STARTS, _MAX_RIVALS = 24, 8
_POLISHES, _MAX_DEAD_ENDS = 5, 3
_SCANS, _SCAN_POINTS = 6, 150
_TRIALS = 48  # weight vectors under which two minima are compared
_PATH = np.array([0.1, 0.3, 0.6, 1.0])


@dataclass(frozen=True, eq=False)
class Mode:
    """A minimum of the mean objective. Steps along the columns of `factor` suit its curvature."""

    theta: np.ndarray
    value: float
    factor: np.ndarray
    converged: bool

    @classmethod
    def near(cls, objective: Objective, start: np.ndarray, attempts: int = 15) -> "Mode":
        found = objective.descend(start, attempts=attempts)
        factor = inverse_root(objective.hessian(found.theta[0]))
        return cls(found.theta[0], found.value[0], factor, found.converged[0])


@dataclass(frozen=True)
class Search:
    """Descents from random starts. `variance` is that of the draws in units of a mode's factor.

    Where a pilot vouches for the first mode, a far lower one is a loss that falls without limit.
    """

    problem: Problem
    parameters: Parameters
    densities: Sequence[ThetaFunction]
    """The log priors with their Jacobians, which keep a descent off the ends of a range."""
    variance: float
    batch_size: int
    has_pilot: bool

    def run(self, first: Mode, breadth: int, rng: np.random.Generator) -> list[list[Mode]]:
        """Return the contenders, best first. Modes in one list fit every row alike."""
        seen, families, fruitless = [first], [[first]], 0
        for k in range(3 * breadth):
            modes = [mode for family in families for mode in family]
            found = self._descend(modes[k % len(modes)], seen, rng)
            seen += found
            families = self._contenders([*modes, *found], first)
            is_fruitful = any(mode in found for family in families for mode in family)
            fruitless = 0 if is_fruitful else fruitless + 1
            has_twins = len(families) == 1 < len(families[0])
            if fruitless > breadth // 4 or (has_twins and breadth == 1):
                break
        return families

    def _descend(self, origin: Mode, known: Sequence[Mode], rng: np.random.Generator) -> list[Mode]:
        """Return the new modes that starts around one mode lead to."""
        objective = self.problem.mean
        inside = replace(objective, log_priors=self.densities, prior_weight=1.0)
        if self._is_linear and self._rises_steadily(origin, rng):
            return []
        # A first descent may have run to the end of a range.
        both = np.array([origin.theta, self.parameters.probe])
        centre = Mode.near(
            inside, both[np.argmin(np.nan_to_num(inside.value(both), nan=np.inf))], _POLISHES
        )
        starts = np.vstack(
            [self._starts(centre.theta, centre.factor, rng), *self._dips(centre, rng)]
        )
        options = {"tolerance": 1e-2 * self.variance, "max_evaluations": 100 + 10 * len(starts[0])}
        batches = np.array_split(starts, -(-len(starts) // self.batch_size))
        ends = np.vstack(
            [inside.minimise(each, centre.factor, **options).theta for each in batches]
        )
        values, found, dead_ends = self._values(ends), list(known), 0
        for k in np.argsort(values):
            is_hopeless = not values[k] < min(mode.value for mode in found) + self._widest_gap
            if is_hopeless or dead_ends == _MAX_DEAD_ENDS:
                break
            if not self._is_known(ends[k], found):
                mode = Mode.near(objective, ends[k], _POLISHES)
                if self._is_proper(mode, centre) and not self._is_known(mode.theta, found):
                    found.append(mode)
                else:
                    dead_ends += 1
        return found[len(known) :]

    def _values(self, points: np.ndarray) -> np.ndarray:
        batches = np.array_split(points, -(-len(points) // self.batch_size))
        return np.concatenate([self.problem.mean.value(batch) for batch in batches])

    @cached_property
    def _prior_sds(self) -> np.ndarray:
        return Objective([], self.densities).sds(self.parameters.initial)

    @property
    def _is_linear(self) -> bool:
        return all(
            term.elementwise
            and term.distribution is not None
            and not term.is_custom
            and all(predictor.affine for predictor in term.predictors.values())
            for term in self.problem.terms
        )

    @property
    def _widest_gap(self) -> float:
        """A difference in loss that no weights could reverse."""
        return self.variance * (10 + 10 * np.sqrt(self.problem.n_units))

    def _starts(self, theta: np.ndarray, factor: np.ndarray, rng: np.random.Generator) -> Any:
        """Move all variables or one: by one row's spread or the prior's, or by a flip or swap."""
        size, blocks = len(theta), self.parameters.blocks
        one_row = factor * np.sqrt(self.variance * self.problem.n_units)
        widths = np.linalg.norm(one_row, axis=1)
        prior_sds = np.minimum(self._prior_sds, 30 * widths)
        one_row *= np.minimum(prior_sds / widths, 1)[:, None]
        starts = np.tile(theta, (_STARTS, 1))
        for k, start in enumerate(starts):
            noise = rng.normal(size=size)
            index = blocks[rng.integers(len(blocks))].index if k % 2 else np.arange(size)
            kind = k // 2 % 6
            if kind < 3:
                start[index] += (one_row @ noise)[index] * 3.0 ** (kind - 1)
            elif kind == 3:
                start[index] = (self.parameters.initial + prior_sds * noise)[index]
            elif kind == 4 or all(block.size == 1 for block in blocks):
                start[index] *= np.where(noise[index] > 0.5, 1, -1)
            else:
                seed = rng.integers(2**32)  # variables of one length are relabelled alike
                for block in blocks:
                    if len(block.shape):
                        order = np.random.default_rng(seed).permutation(block.shape[0])
                        start[block.index] = block.take(start)[order].ravel()
        return starts

    def _dips(self, origin: Mode, rng: np.random.Generator) -> list[np.ndarray]:
        """Scan single entries across their priors, for narrow basins such as a frequency's."""
        found = []
        for k in rng.permutation(np.flatnonzero(np.isfinite(self._prior_sds)))[:_SCANS]:
            points = np.tile(origin.theta, (_SCAN_POINTS, 1))
            levels = (np.arange(_SCAN_POINTS) + rng.uniform(0.1, 0.9)) / _SCAN_POINTS
            points[:, k] = self.parameters.initial[k] + 1.2 * self._prior_sds[k] * special.ndtri(
                levels
            )
            values = self._values(points)
            dips = 1 + np.flatnonzero((values[1:-1] < values[:-2]) & (values[1:-1] < values[2:]))
            found += list(points[dips[np.argsort(values[dips])[:2]]]) if len(dips) > 1 else []
        return found

    def _rises_steadily(self, origin: Mode, rng: np.random.Generator) -> bool:
        """Say whether the loss has no dip on the way to any start, which spares the descents."""
        steps = self._starts(origin.theta, origin.factor, rng) - origin.theta
        values = self._values(np.vstack(origin.theta + _PATH[:, None, None] * steps))
        with np.errstate(invalid="ignore"):
            rises = np.diff(values.reshape(len(_PATH), -1), axis=0, prepend=origin.value)
            return not np.any(rises < -1e-3 * self.variance)

    def _is_known(self, theta: np.ndarray, modes: Sequence[Mode]) -> bool:
        """Say whether θ lies above the nearest mode, with no ridge between them."""
        distances = [np.linalg.norm(np.linalg.solve(m.factor, theta - m.theta)) for m in modes]
        nearest = modes[int(np.argmin(np.nan_to_num(distances, nan=np.inf)))]
        *between, end = self._values(nearest.theta + _PATH[:, None] * (theta - nearest.theta))
        return bool(max(*between, nearest.value) < end + 0.1 * self.variance)

    def _is_proper(self, mode: Mode, origin: Mode) -> bool:
        """Refuse a saddle, a plateau, and a mixture component that has shrunk onto a few rows."""
        is_settled = mode.converged or self.problem.is_kinked
        if not (is_settled and np.isfinite(mode.value + mode.factor.sum())):
            return False
        steps = np.sqrt(self.variance) * np.vstack([mode.factor.T, -mode.factor.T])
        widths = np.linalg.norm(mode.factor, axis=1) / np.linalg.norm(origin.factor, axis=1)
        return bool(widths.min() > 1e-4 and np.all(self._values(mode.theta + steps) > mode.value))

    @np.errstate(all="ignore")
    def _is_spike(self, mode: Mode) -> bool:
        """Say whether a few rows decide some direction, as in a spurious mixture component."""
        leverages = []
        for units in self.problem.units:
            squares = self.problem.unit_pulls(units, mode.theta, mode.factor)
            leverages.append(squares.max() / (units.sizes @ squares / len(mode.theta)))
        return not np.max(leverages) < 0.15 + 10 * len(mode.theta) / self.problem.n_units

    @np.errstate(invalid="ignore")
    def _contenders(self, modes: list[Mode], first: Mode) -> list[list[Mode]]:
        if len(modes) == 1:
            return [modes]
        rng, gaps = np.random.default_rng(0), []
        size = min(self.batch_size, _TRIALS)
        for _ in range(-(-_TRIALS // size)):
            batch = self.problem.draw(size, rng)
            gaps.append([batch(np.tile(m.theta, (size, 1)), np.arange(size))[0] for m in modes])
        trials = dict(zip(modes, np.hstack(gaps), strict=True))

        def noise(one: Mode, other: Mode) -> float:
            return float(np.std(trials[one] - trials[other]))

        def is_comparable(one: Mode, other: Mode) -> bool:
            return abs(one.value - other.value) < 3 * noise(one, other) + 5 * self.variance

        spikes = {mode: self._is_spike(mode) for mode in {first, *modes}}
        if self.has_pilot:  # a spike's loss is so noisy that it would seem comparable to any
            modes = [m for m in modes if is_comparable(m, first) and spikes[m] <= spikes[first]]
        # The first mode keeps its place against a twin that is no better.
        handicap = {m: 3 * np.log(self.problem.n_units) * spikes[m] - (m is first) for m in modes}
        modes = sorted(modes, key=lambda mode: mode.value + self.variance * handicap[mode])
        modes = [mode for mode in modes if spikes[mode] <= spikes[modes[0]]]
        families: list[list[Mode]] = []
        for mode in filter(lambda mode: is_comparable(mode, modes[0]), modes):
            twins = [family for family in families if noise(mode, family[0]) < 0.5 * self.variance]
            if twins:
                twins[0].append(mode)
            else:
                families.append([mode])
        return families[:_MAX_RIVALS]
