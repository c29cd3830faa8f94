"""A first fit of a simulator, from anywhere in its prior."""

import warnings
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import scipy
from scipy import special

from pymc_postbayes.core.kernels import Kernel
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import positions
from pymc_postbayes.simulation.comparisons import RowWise
from pymc_postbayes.simulation.features import Features, robust_scales, subsample
from pymc_postbayes.simulation.nodes import Nodes
from pymc_postbayes.simulation.replicates import Replicates, SimulatedTerm, Summary
from pymc_postbayes.simulation.search import LeastSquares, Runners

_CANDIDATES, _SHRINKS = 128, np.array([1, 2, 0.3, 1, 0.1, 2, 1, 0.01])
_BANDS = np.linspace(0.08, 0.92, 8)  # of quantiles, whose means are matched
_INNER_BANDS = np.linspace(0.2, 0.8, 6)
_SIMULATIONS = 1000
_CENTRING_SETS = 3
_LEAST_MASS = 0.3


@dataclass(frozen=True)
class Start:
    """The search for a term's first fit. `nodes` speed it up.

    A kernel gives no direction to a simulation far from the data. So quantiles are matched first,
    which works at any distance, and the kernel then takes over from several of those fits.
    """

    replicates: Replicates
    prior: Objective
    nodes: Nodes | None = None

    @property
    def term(self) -> SimulatedTerm:
        return self.replicates.term

    @cached_property
    def sds(self) -> np.ndarray:
        """The prior's sds. A flat one gets the size of the data, unless it is on a log scale."""
        parameters = self.term.parameters
        sds, flat = self.prior.sds(parameters.initial), 3 + 3 * np.abs(parameters.initial)
        plain = positions([block for block in parameters.blocks if block.transform is None])
        flat[plain] += 2 * np.quantile(np.abs(self.term.points), 0.75)
        return np.where(np.isfinite(sds), sds, flat)

    @cached_property
    def _usual_prior(self) -> float:
        return self.prior.value(self.term.parameters.probe[None])[0]

    def candidates(self, size: int = _CANDIDATES) -> np.ndarray:
        """Return the initial point, and plausible points at the prior's scale and at others."""
        noise = special.ndtri(scipy.stats.qmc.Sobol(len(self.sds), seed=size).random(size))
        shrinks = np.random.default_rng(0).choice(_SHRINKS, size) * (np.arange(size) > 0)
        points = self.term.parameters.probe + shrinks[:, None] * self.sds * noise
        return points[~(self.prior.value(points) > self._usual_prior + 5 + len(self.sds))]

    def for_like_rows(self, given: Kernel, unit: np.ndarray) -> Runners:
        """Fit rows with one distribution. A kernel that is `given` in a `unit` adds its detail."""
        term = self.term
        data = subsample(term.points, term.counts, _SIMULATIONS)
        centre = np.median(data, axis=1)[:, None]
        # Tied data have no scale of their own, but with a given bandwidth they need none.
        is_tied = not scipy.stats.iqr(data, axis=1).all()
        scale = (unit if is_tied else robust_scales(term.points, term.counts, term.name))[:, None]
        data, n_rows = (data - centre) / scale, min(term.counts.sum(), _SIMULATIONS)

        def pooled(sets: np.ndarray) -> np.ndarray:
            values = sets.reshape(*sets.shape[:2], -1)[..., : 4 * _SIMULATIONS]
            return (values - centre) / scale

        weight = np.sqrt(n_rows / 14)
        target = _band_means(data)
        bands = self._problem(lambda x: weight * _flat(_band_means(pooled(x)) - target), weight)
        runners = self._race(bands, self.candidates())

        finer = [x * unit.max() / scale.max() for x in given.lengths]
        kernel = Kernel("gaussian", (1.0, *(x for x in finer if 0.03 < x < 0.7)))
        features = Features.spanning(kernel, np.hstack([data, 1.5 * data[:, ::4]]))
        mean = features.mean((term.points - centre) / scale, term.counts)

        def gaps(sets: np.ndarray) -> np.ndarray:
            found = features.mean(np.moveaxis(pooled(sets), 1, 0))
            mass = np.clip(found @ mean / (np.vecdot(found, found) + 1e-300), _LEAST_MASS, 1)
            return np.sqrt(10 * n_rows / len(kernel.lengths)) * (mass[:, None] * found - mean)

        problem = self._problem(gaps, 1e6)
        starts, axes = runners.theta, runners.axes
        if self.nodes is not None:  # quantiles say nothing of how components vary together
            others = self._screen(problem, self.candidates(), 6)
            starts = np.vstack([starts, others])
            axes = np.vstack([axes, np.repeat(axes[:1], len(others), axis=0)])
        runners = problem.race(starts, axes, 2)
        self._warn_of_rival(problem, runners)
        return runners

    def for_unlike_rows(self, is_noisy: bool) -> Runners:
        """Fit each row's centre and the spread about it, at a scale that shrinks with the fit's."""
        term, kept = self.term, self.term.counts > 0
        data, weights = term.points[:, kept], np.sqrt(term.counts[kept])
        scale = robust_scales(term.points, term.counts, term.name)[:, None]

        def errors(sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            centre = sets[..., :_CENTRING_SETS, kept].mean(axis=-2)
            return data - centre, sets[..., -1, kept] - centre

        n_sets = _CENTRING_SETS + 1 if is_noisy else 1
        n_bands = len(data) * (len(_INNER_BANDS) - 1)
        weights = np.append(np.tile(weights, len(data)), np.full(n_bands, np.linalg.norm(weights)))

        def gaps(sets: np.ndarray) -> np.ndarray:
            real, simulated = (x / scale for x in errors(sets))
            bands = _band_means(simulated, _INNER_BANDS) - _band_means(real, _INNER_BANDS)
            return (
                np.hstack([_flat(real), _flat(bands - bands.mean(-1, keepdims=True)) * is_noisy])
                * weights
            )

        def problem() -> LeastSquares:
            residuals = partial(self.replicates.summarise, gaps, seeds=0, count=n_sets)
            return LeastSquares(residuals, self.prior, self.sds, self._usual_prior, 1.5 * weights)

        def left_over(runners: Runners) -> np.ndarray:
            sets = self.replicates.draw(runners.theta[0], 0, n_sets)
            assert sets is not None
            return 1.48 * np.median(np.abs(errors(sets)[0]), axis=1, keepdims=True)

        runners = self._race(problem(), self.candidates())
        if np.all(left_over(runners) > scale / 3):  # a curve that oscillates has many poor fits
            more = self.candidates(4 * _CANDIDATES)
            runners = self._race(problem(), np.vstack([runners.theta, more]))
        for _ in range(5):
            if np.all((wanted := left_over(runners)) > scale / 1.5):
                break
            scale = np.maximum(wanted, scale / 30)
            closer = problem().race(runners.theta, runners.axes, 2)
            # At a small scale it pays to fit only the commonest value, such as a zero.
            if is_noisy and self._mmd(closer, 3 * scale) > self._mmd(runners, 3 * scale) + 0.02:
                return runners
            runners = closer
        self._warn_of_rival(problem(), runners)
        return runners

    def _mmd(self, runners: Runners, unit: np.ndarray) -> float:
        term, every = self.term, np.ones(self.term.n_rows)
        rows = RowWise(term, Kernel("gaussian", (1.0, 5.0)), unit * every, every, every)
        losses = self.replicates.summarise(rows.summary, runners.theta[:1], 0, 8)[0]
        return float(np.average(losses, weights=term.counts))

    def _problem(self, summary: Summary, limit: float) -> LeastSquares:
        def residuals(theta: np.ndarray) -> np.ndarray:
            if self.nodes is not None:
                return summary(self.nodes.simulate(theta, self._noise))
            return self.replicates.summarise(
                summary, theta, 0, -(-_SIMULATIONS // self.term.n_rows)
            )

        return LeastSquares(residuals, self.prior, self.sds, self._usual_prior, limit)

    @cached_property
    def _noise(self) -> np.ndarray:
        assert self.nodes is not None
        return self.nodes.rule(128 if self.nodes.noise.type.shape[1] == 1 else 256, True)[0]

    def _screen(self, problem: LeastSquares, candidates: np.ndarray, count: int) -> np.ndarray:
        costs = np.concatenate(
            [problem.cost(x)[0] for x in np.array_split(candidates, 1 + len(candidates) // 32)]
        )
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


def _band_means(values: np.ndarray, levels: np.ndarray = _BANDS) -> np.ndarray:
    """Return means between quantiles, along the last axis. Unlike quantiles, they move smoothly."""
    size = values.shape[-1]
    ordered = np.sort(np.clip(values, -1e100, 1e100), axis=-1)
    edges = np.minimum((levels * size).astype(int), size - 1)
    bands = [ordered[..., low : max(high, low + 1)] for low, high in pairwise(edges)]
    return np.stack([band.mean(axis=-1) for band in bands], axis=-1)


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)
