"""A first fit of a simulator, from anywhere in its prior."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special, stats

from pymc_postbayes.core.kernels import Kernel
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.simulation.features import Features, robust_scales, subsample
from pymc_postbayes.simulation.nodes import Nodes
from pymc_postbayes.simulation.replicates import Replicates, SimulatedTerm, Summary
from pymc_postbayes.simulation.search import LeastSquares, Runners

_CANDIDATES, _SHRINKS = 128, np.array([1, 1, 0.3, 1, 0.1, 1, 0.3, 0.01])
_BANDS = np.linspace(0.08, 0.92, 8)  # of quantiles, whose means are matched
_SIMULATIONS = 1000
_CENTRING_SETS, _TEST_SETS = 3, 1
_LEAST_MASS = 0.3


def prior_draws(term: SimulatedTerm, sds: np.ndarray) -> np.ndarray:
    """Return the initial point, and points around it at the prior's scale and at smaller ones."""
    noise = special.ndtri(stats.qmc.Sobol(len(sds), seed=0).random(_CANDIDATES))
    shrinks = np.resize(_SHRINKS, _CANDIDATES) * (np.arange(_CANDIDATES) > 0)
    return term.parameters.probe + shrinks[:, None] * sds * noise


@dataclass(frozen=True)
class Start:
    """The search for a term's first fit. `sds` are the prior's, and `nodes` speed it up.

    A kernel gives no direction to a simulation far from the data. So quantiles are matched first,
    which works at any distance, and the kernel then takes over from several of those fits.
    """

    replicates: Replicates
    nodes: Nodes | None
    prior: Objective
    sds: np.ndarray

    @property
    def term(self) -> SimulatedTerm:
        return self.replicates.term

    def for_like_rows(self, unit: np.ndarray | None, lengths: tuple[float, ...]) -> Runners:
        """Fit rows with one distribution. A kernel in the `unit` of the user's adds its detail."""
        term = self.term
        data = subsample(term.points, term.counts, _SIMULATIONS)
        centre = np.median(data, axis=1)[:, None]
        # Tied data have no scale of their own, but with a given bandwidth they need none.
        is_tied = unit is not None and not stats.iqr(data, axis=1).all()
        scale = (unit if is_tied else robust_scales(term.points, term.counts, term.name))[:, None]
        data, n_rows = (data - centre) / scale, min(term.counts.sum(), _SIMULATIONS)

        def pooled(sets: np.ndarray) -> np.ndarray:
            values = sets.reshape(*sets.shape[:2], -1)[..., : 4 * _SIMULATIONS]
            return (values - centre) / scale

        weight = np.sqrt(n_rows / 14)
        target = _band_means(data)
        bands = self._problem(lambda x: weight * _flat(_band_means(pooled(x)) - target), weight)
        runners = self._race(bands, prior_draws(term, self.sds))

        finer = [] if unit is None else [x * unit.max() / scale.max() for x in lengths]
        kernel = Kernel("gaussian", (1.0, *(x for x in finer if 0.1 < x < 0.7)))
        features = Features.spanning(kernel, np.hstack([data, 1.5 * data[:, ::4]]))
        mean = features.mean((term.points - centre) / scale, term.counts)

        def gaps(sets: np.ndarray) -> np.ndarray:
            found = features.mean(np.moveaxis(pooled(sets), 1, 0))
            mass = np.clip(found @ mean / (np.vecdot(found, found) + 1e-300), _LEAST_MASS, 1)
            return np.sqrt(10 * n_rows / len(kernel.lengths)) * (mass[:, None] * found - mean)

        problem = self._problem(gaps, 1e6)
        starts, axes = runners.theta, runners.axes
        if self.nodes is not None:  # quantiles say nothing of how components vary together
            others = self._screen(problem, prior_draws(term, self.sds), 6)
            starts = np.vstack([starts, others])
            axes = np.vstack([axes, np.repeat(axes[:1], len(others), axis=0)])
        runners = problem.race(starts, axes, 2)
        self._warn_of_rival(problem, runners)
        return runners

    def for_unlike_rows(self) -> Runners:
        """Fit each row's centre, and the spread about it, twice: at the data's scale and the fit's."""
        term, kept = self.term, self.term.counts > 0
        data, weights = term.points[:, kept], np.sqrt(term.counts[kept])
        scale = robust_scales(term.points, term.counts, term.name)[:, None]

        def errors(sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            centre = np.median(sets[..., :_CENTRING_SETS, kept], axis=-2)
            return data - centre, sets[..., _CENTRING_SETS, kept] - centre

        def gaps(sets: np.ndarray) -> np.ndarray:
            real, simulated = (x / scale for x in errors(sets))
            spread = _band_means(simulated) - _band_means(real - np.median(real, -1, keepdims=True))
            return np.hstack([_flat(real * weights), _flat(spread) * np.sqrt(len(weights) / 14)])

        def problem() -> LeastSquares:
            count = _CENTRING_SETS + _TEST_SETS
            return LeastSquares(
                lambda theta: self.replicates.summarise(gaps, theta, 0, count),
                self.prior,
                self.sds,
                2,
            )

        runners = self._race(problem(), prior_draws(term, self.sds))
        for _ in range(5):
            sets = self.replicates.draw(runners.theta[0], 0, _CENTRING_SETS + _TEST_SETS)
            assert sets is not None
            wanted = 1.48 * np.median(np.abs(errors(sets)[0]), axis=1, keepdims=True)
            if np.all(wanted > scale / 1.5):
                break
            scale = np.maximum(wanted, scale / 30)
            runners = problem().race(runners.theta, runners.axes, 2)
        self._warn_of_rival(problem(), runners)
        return runners

    def _problem(self, summary: Summary, limit: float) -> LeastSquares:
        def residuals(theta: np.ndarray) -> np.ndarray:
            if self.nodes is not None:
                return summary(self.nodes.simulate(theta, self._noise))
            return self.replicates.summarise(
                summary, theta, 0, -(-_SIMULATIONS // self.term.n_rows)
            )

        return LeastSquares(residuals, self.prior, self.sds, limit)

    @cached_property
    def _noise(self) -> np.ndarray:
        assert self.nodes is not None
        return self.nodes.rule(128 if self.nodes.noise.type.shape[1] == 1 else 256, True)[0]

    def _screen(self, problem: LeastSquares, candidates: np.ndarray, count: int) -> np.ndarray:
        costs = np.concatenate([problem.cost(x)[0] for x in np.array_split(candidates, 8)])
        if not np.isfinite(costs).any():
            raise self.replicates.refuse("everywhere that it was tried")
        return candidates[np.argsort(costs)[: min(count, np.isfinite(costs).sum())]]

    def _race(self, problem: LeastSquares, candidates: np.ndarray) -> Runners:
        starts = self._screen(problem, candidates, 6 if self.nodes is None else 12)
        axes = np.tile(np.diag(0.01 * self.sds), (len(starts), 1, 1))
        return problem.race(starts, axes, 3)

    def _warn_of_rival(self, problem: LeastSquares, runners: Runners) -> None:
        if len(runners.cost) < 2 or runners.cost[1] > runners.cost[0] + 3:
            return
        if problem.cost(runners.theta[:2].mean(axis=0)[None])[0][0] > runners.cost[1] + 30:
            first, second = map(self.term.describe, runners.theta[:2])
            warnings.warn(
                f"The loss of '{self.term.name}' has a second mode of comparable loss, at "
                f"{second}. The draws stay near {first}. Use priors that exclude one of them.",
                stacklevel=2,
            )


def _band_means(values: np.ndarray) -> np.ndarray:
    """Return means between quantiles, along the last axis. Unlike quantiles, they move smoothly."""
    size = values.shape[-1]
    ordered = np.sort(np.clip(values, -1e100, 1e100), axis=-1)
    edges = np.minimum((_BANDS * size).astype(int), size - 1)
    bands = [
        ordered[..., low : max(high, low + 1)] for low, high in zip(edges, edges[1:], strict=False)
    ]
    return np.stack([band.mean(axis=-1) for band in bands], axis=-1)


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)
