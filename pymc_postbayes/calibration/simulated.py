"""The MMD loss of a simulator: deterministic, and accurate enough that its error does not show."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_postbayes.calibration.roles import Hierarchy
from pymc_postbayes.calibration.sandwich import SandwichCalibration
from pymc_postbayes.core.kernels import Kernel
from pymc_postbayes.core.minimise import inverse_root
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.rows import Column
from pymc_postbayes.losses.base import Bound
from pymc_postbayes.simulation import emulator
from pymc_postbayes.simulation.comparisons import Columns, Pooled, RowWise
from pymc_postbayes.simulation.emulator import Polynomial
from pymc_postbayes.simulation.features import resolving_lengths, robust_scales
from pymc_postbayes.simulation.nodes import Nodes
from pymc_postbayes.simulation.replicates import Replicates, SimulatedTerm
from pymc_postbayes.simulation.start import Start

# Errors in a parameter's centre, in posterior sds. The larger adds 4% to its variance.
_NODE_ERROR, _EMULATOR_ERROR, _NOTABLE_ERROR = 0.1, 0.2, 0.4
_CHEAP_WORK, _MAX_WORK = 2e5, 2e7  # kernel values in one evaluation
_ROUGH_MISFIT = 3  # sds of the data
_STRIDE = 2  # sds of a design, within which a rough emulator is trusted
_MAX_EMULATED = 20  # parameters
_MAX_MOVES, _MAX_PASSES, _MAX_SETS = 8, 8, 40000


class SimulatorFit:
    """Finds θ, a root `factor` of its covariance, a `rate`, and the loss as a `bound`."""

    def __init__(self, term: SimulatedTerm, prior: Objective, hierarchy: Hierarchy) -> None:
        self.term, self.prior, self.hierarchy = term, prior, hierarchy
        term.parameters.require_continuous("the search for a simulator's fit")
        if hierarchy.scales:
            raise ValueError(
                f"'{hierarchy.scales[0].name}' is the scale of latent effects, which the MMD of "
                f"'{term.name}' cannot integrate out. Draw the effects inside the simulator."
            )
        self.replicates = Replicates(term)
        self.rate: float | None = None
        nodes = self._find_start()
        self.replicates.check_independent(self.theta)
        bound = (nodes and self._on_nodes(nodes)) or self._emulated()

        comparison, columns = self.comparison, dict(bound.columns)
        weights = comparison.weights(self.replicates, self.theta)
        settings: dict[str, Any] = {"bandwidth": np.exp(np.log(comparison.unit).mean(axis=0))}
        settings["outlier_share"] = self._outlier_share(bound)
        weight = term.array(columns, weights)
        self.bound = replace(
            bound, columns=columns, weight=weight, settings=settings, start=self.theta
        )

    def _find_start(self) -> Nodes | None:
        start = Start(self.replicates, self.prior)
        is_alike, is_noisy = self.replicates.examine(start.candidates()[::-1])
        nodes = Nodes.of(self.term, is_alike)
        start = replace(start, nodes=nodes)
        self._prior_sds, self._widest = start.sds, np.inf
        runners = (
            start.for_like_rows(*self._kernel(True))
            if is_alike
            else start.for_unlike_rows(is_noisy)
        )
        self.theta, self.factor = runners.theta[0], runners.axes[0] / 2
        self.comparison = self._compare(is_alike)
        if not is_noisy:
            self._require_trend()
        return nodes

    def _kernel(self, is_alike: bool) -> tuple[Kernel, Any]:
        """Return the kernel and its unit, or None where each row is to have its own."""
        term = self.term
        kernel, length = term.observation.loss.shape
        if length is not None or not is_alike:
            return kernel, length and np.full(term.event_size, length)
        unit = robust_scales(term.points, term.counts, term.name)
        lengths = resolving_lengths(term.points / unit[:, None], term.counts)
        return replace(kernel, lengths=lengths), unit

    def _compare(self, is_alike: bool) -> Pooled | RowWise:
        is_free, kind = self.term.observation.loss.free_mass, Pooled if is_alike else RowWise
        return kind.around(self.replicates, self.theta, *self._kernel(is_alike), is_free)

    def _require_trend(self) -> None:
        """Tell a noiseless curve, such as an ODE's solution, from noise with a seed of its own."""
        data, sets = self.term.points, self.replicates.draw(self.theta, 0, 1)
        assert sets is not None
        errors = np.median(np.abs(data - sets[:, 0]), axis=1)
        spread = np.median(np.abs(data - np.median(data, axis=1, keepdims=True)), axis=1)
        if np.all(errors > 0.8 * spread):
            sign = "its best fit, all generators give the same values, which do not follow the rows"
            raise self.replicates.ignores_generator(self.theta, sign)

    def _on_nodes(self, nodes: Nodes) -> Bound | None:
        """Double the nodes until that no longer moves the fit, or give up if they grow costly."""
        term = self.term

        def build(size: int) -> Bound:
            noise, weights = nodes.rule(size)
            columns: Columns = {nodes.noise: Column(noise)}
            summary = self.comparison.of_nodes(nodes.values, term.array(columns, weights), columns)
            return self._bound(summary, columns, self.comparison.work(size))

        can_emulate = term.observation.learning_rate == "auto" and len(term.index) <= 10
        limit = _CHEAP_WORK if can_emulate else _MAX_WORK
        size = 64 if isinstance(self.comparison, Pooled) else 16
        while self.comparison.work(size) <= limit:
            finer = self._settled(lambda: build(2 * size))  # noqa: B023
            if self._gap(build(size), finer) < _NODE_ERROR:
                return build(size)
            size *= 2
        return None

    def _approach(self) -> None:
        """Follow rough emulators downhill, until one has its minimum and its spread in view."""
        index, size = self.term.index, len(self.term.index)
        for move in range(_MAX_MOVES):
            before, factor = self.theta, self.factor
            rough = _Runs(self, 3 * emulator.n_terms(size, 2) + 20, move)
            rough.simulate(2 if self.comparison.shares_noise else 1)
            self._settled(partial(rough.bound, reach=_STRIDE))
            root = np.linalg.qr(factor[index].T, mode="r").T
            axes, widths, _ = np.linalg.svd(np.linalg.solve(root, self.factor[index]), False)
            step = np.linalg.solve(root, (self.theta - before)[index]) / self.comparison.spread
            is_still = np.linalg.norm(step) < min(0.8 * np.sqrt(size), 0.9 * _STRIDE)
            is_curved, is_shrinking = rough.misfit > _ROUGH_MISFIT, widths.min() < 0.4
            is_growing = widths.max() > 1.8 and np.isinf(self._widest)
            if is_still and not (is_curved or is_shrinking or is_growing):
                self._narrow()
                return
            if is_curved and not is_shrinking:  # a polynomial follows a curved ridge only so far
                self._widest = 0.7 * np.linalg.norm(factor[index] / self._prior_sds[index, None], 2)
            # At the edge of what was simulated, a row-wise curvature may be the barrier's.
            least = 0.3 if is_still or isinstance(self.comparison, Pooled) else 1.3
            self.factor = np.zeros_like(factor)
            self.factor[index, :size] = root @ axes * np.clip(widths, least, 2.5)
            self._narrow()
            if isinstance(self.comparison, RowWise):
                self.comparison = self._compare(False)

    def _narrow(self) -> None:
        """Keep the factor within the widest that an emulator can follow, in the prior's sds."""
        sds, index = self._prior_sds[self.term.index, None], self.term.index
        axes, widths, turns = np.linalg.svd(self.factor[index] / sds, full_matrices=False)
        self._is_narrowed = widths.max() > 1.5 * self._widest
        self.factor = self.factor.copy()
        self.factor[index] = sds * axes * np.minimum(widths, self._widest) @ turns

    def _emulated(self) -> Bound:
        """Simulate around the fit until two halves of the simulations give the same emulator."""
        term, size = self.term, len(self.term.index)
        if size > _MAX_EMULATED:
            raise ValueError(
                f"'{term.name}' has {size} parameters, and a simulator that is costly or cannot be "
                f"differentiated is fitted only up to {_MAX_EMULATED}. Fix some, or give it a logp."
            )
        self._approach()
        degree = 3 if size <= 7 else 2
        runs = _Runs(self, max(5 * emulator.n_terms(size, degree) // 2, 100), _MAX_MOVES)
        runs.simulate(2)
        while True:
            bound = self._settled(runs.bound)
            error = self._gap(runs.bound(slice(0, None, 2)), runs.bound(slice(1, None, 2))) / 2
            most = _MAX_SETS // (len(runs.points) * self.comparison.sets_per_pass)
            most = min(most, _MAX_PASSES) if isinstance(self.comparison, Pooled) else most
            if error < _EMULATOR_ERROR or len(runs.passes) + 2 > most:
                break
            wanted = len(runs.passes) * min((error / _EMULATOR_ERROR) ** 2, 3)
            runs.simulate(2 * int(np.ceil((min(wanted, most) - len(runs.passes)) / 2)))
        offset = (self.theta - runs.points.mean(axis=0))[term.index]
        if (
            offset @ np.linalg.solve(np.atleast_2d(np.cov(runs.points[:, term.index].T)), offset)
            > 4 * size
        ):
            raise ValueError(
                f"The search for the fit of '{term.name}' did not settle; it was still moving at "
                f"{term.describe(self.theta)}. Give narrower priors, or initvals near the fit."
            )
        self._narrow()
        if self._is_narrowed:
            warnings.warn(
                f"The data determine the parameters of '{term.name}' only along a curved ridge, "
                "which the draws follow for part of its length. Their spread is too small along "
                "it. Fix a parameter, or give narrower priors.",
                stacklevel=2,
            )
        if not error < _NOTABLE_ERROR:
            warnings.warn(
                f"The simulator of '{term.name}' is so noisy that the draws' centre has an error "
                f"of about {error:.1f} posterior sds, which their spread does not include.",
                stacklevel=2,
            )
        return bound

    def _bound(self, summary: Any, columns: Columns, work: int, barrier: Any = 0) -> Bound:
        rows = pt.specify_shape(self.comparison.rows(summary, columns) + barrier, self.term.n_rows)
        self._summary = summary, dict(columns)
        bound = Bound(self.term, rows, columns, work=work)
        if isinstance(self.comparison, RowWise):
            return bound
        mean = self.term.rows(summary, columns)
        return replace(
            bound, curvature=partial(self.comparison.curvature, mean, factor=self.factor)
        )

    def _settled(self, build: Any) -> Bound:
        """Move to the minimum of a loss. A free mass is fixed at 1 if it would be above that."""
        bound = build()
        self._locate(bound)
        comparison = self.comparison
        if isinstance(comparison, Pooled) and self.term.observation.loss.free_mass:
            summary, columns = self._summary
            is_free = comparison.mass(self.term.evaluate(summary, self.theta, columns)) < 1
            if is_free != comparison.is_free:
                self.comparison = replace(comparison, is_free=is_free)
                bound = build()
                self._locate(bound)
        return bound

    def _locate(self, bound: Bound) -> None:
        calibration = SandwichCalibration(bound, self.hierarchy, self.theta)
        calibration.rate = self.rate or calibration.rate
        for _ in range(4):
            objective = replace(self.prior, losses=[(self.term, calibration.pieces()[0])])
            self.theta = objective.descend(self.theta, None, 1e-3, attempts=6).theta[0]
            if calibration.update(self.theta, self.prior) < 0.3:
                break
        self.rate, self.factor = calibration.rate, calibration.factor
        given = self.term.observation.learning_rate
        if given != "auto" and given < self.rate:
            wider = replace(self.prior, losses=[(self.term, bound.rows(given))])
            self.factor = inverse_root(wider.hessian(self.theta))

    def _gap(self, one: Bound, other: Bound) -> float:
        """Return how far apart two losses put the fit, in posterior sds for each parameter."""
        index = self.term.index
        points = emulator.design(self.theta, self.factor, index, 32 + 2 * len(index))
        values = [
            np.concatenate([objective.value(x) for x in np.array_split(points, 4)])
            for objective in (Objective([(self.term, b.rows(self.rate))], []) for b in (one, other))
        ]
        gaps = np.subtract(*values)
        return float(np.std(gaps[np.isfinite(gaps)]) / np.sqrt(len(index)))

    def _outlier_share(self, bound: Bound) -> float:
        comparison, counts = self.comparison, self.term.counts
        if isinstance(comparison, RowWise):
            return float(counts @ (comparison.closeness < 0.1) / counts.sum())
        summary, columns = self._summary
        return max(1 - comparison.mass(self.term.evaluate(summary, self.theta, columns)), 0.0)


class _Runs:
    """Passes of the simulator over one design around the fit."""

    def __init__(self, fit: SimulatorFit, size: int, number: int = 0) -> None:
        self.fit, self.number, term = fit, number, fit.term
        self.points = emulator.design(
            fit.theta, fit.comparison.spread * fit.factor, term.index, size
        )
        self.passes: list[np.ndarray] = []
        self._places = term.rows(emulator.coordinates(term)).values(term.at(self.points))

    def simulate(self, count: int) -> None:
        fit, comparison = self.fit, self.fit.comparison
        for _ in range(count):
            # Each row's own loss is too noisy to difference, unless all points share their noise.
            seeds = 10**9 * (self.number + 1) + 10**4 * len(self.passes)
            seeds += 0 if comparison.shares_noise else np.arange(len(self.points))
            sets = comparison.sets_per_pass
            self.passes.append(
                fit.replicates.summarise(comparison.summary, self.points, seeds, sets)
            )
        mean = np.mean(self.passes, axis=0)
        self._is_valid = np.isfinite(mean).all(axis=1)
        if self._is_valid.mean() < 0.4:
            raise fit.replicates.refuse("in most of the region that the data support")
        self._polynomial = Polynomial.fit(self._places[self._is_valid], mean[self._is_valid])

    @property
    def misfit(self) -> float:
        comparison = self.fit.comparison
        return (
            comparison.misfit(self._polynomial.error, len(self.passes))
            if isinstance(comparison, Pooled)
            else 0.0
        )

    def bound(self, chosen: slice = slice(None), reach: float | None = None) -> Bound:
        fit, term = self.fit, self.fit.term
        values = np.mean(self.passes[chosen], axis=0)[self._is_valid]
        columns: Columns = {}
        monomials, distance = self._polynomial.graph(term, columns)
        reach = reach or 0.75 * self._polynomial.radius
        excess = pt.maximum(distance - term.array(columns, np.array(reach)), 0)
        summary = monomials @ term.array(columns, self._polynomial.solver @ values)
        # At the calibrated rate this costs tens of nats one sd beyond the design.
        barrier = term.array(columns, np.array(10 / term.counts.sum())) * excess**2
        return replace(fit._bound(summary, columns, 0, barrier), takes_other_data=False)
