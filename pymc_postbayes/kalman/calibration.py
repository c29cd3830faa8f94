"""The pilot fit of a state-space model's parameters, and the learning rate that follows from it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy.optimize import minimize
from scipy.special import ndtri

from pymc_postbayes.core.parameters import Parameters
from pymc_postbayes.graphs.program import Program
from pymc_postbayes.graphs.walk import inline
from pymc_postbayes.kalman.algebra import Array
from pymc_postbayes.kalman.forward import WEIGHT
from pymc_postbayes.kalman.labels import Observations
from pymc_postbayes.kalman.model import StateSpace
from pymc_postbayes.kalman.objective import RESIDUAL, VARIANCE
from pymc_postbayes.kalman.op import Settings, evaluate
from pymc_postbayes.kalman.rules import read_rule
from pymc_postbayes.kalman.weighing import FAR
from pymc_postbayes.weights import plateau

POWER = 0.25  # keeps 94% of the efficiency for a mean, and 89% for a variance
_CAUTIOUS_POWER = 0.6  # for the pilot's second round, which must not settle on inflated variances
_OUTLIER = 3.5  # in predictive standard deviations
_MOST_BLURS, _MOST_RESTARTS, _MOST_SCALED, _MOST_LEAPING = 12, 6, 200, 20
_NORMAL_SCORES = ndtri((np.arange(50) + 0.5) / 50)


class Calibration(NamedTuple):
    """The data arguments of `objective`, and the rate that multiplies it."""

    y: Array
    scale: Array
    jumps: Array
    rate: float


def uncalibrated(data: Observations, n: int, rate: float) -> Calibration:
    return Calibration(data.values, np.ones_like(data.values), np.zeros((0, 1, n)), rate)


class Pilot:
    """A robust fit of the posterior's mode, which runs on NumPy and compiles no graph."""

    def __init__(
        self,
        parameters: Parameters,
        matrices: Sequence[Variable],
        in_F_and_H: bool,
        data: Observations,
        as_model: Callable[[Sequence[Array]], StateSpace],
    ) -> None:
        self._parameters, self._data, self._as_model = parameters, data, as_model
        self._n, self._in_F_and_H = matrices[-1].type.shape[-1], in_F_and_H
        values = [block.value for block in parameters.blocks]
        graphs = inline([parameters.in_values(x) for x in matrices])
        self._read = Program.from_graph(values, graphs)
        # Given the loss's slopes in the matrices, this has the slopes of the whole cost in θ.
        slopes = [x.type() for x in graphs]
        (log_prior,) = inline([parameters.model.logp(parameters.rvs)])
        linear = pt.add(*(pt.sum(x * slope) for x, slope in zip(graphs, slopes, strict=True)))
        gradients = pt.grad(linear - log_prior, values, disconnected_inputs="ignore")
        self._chain = Program.from_graph([*values, *slopes], inline([log_prior, *gradients]))

    def calibrate(self) -> Calibration:
        """Drop the observations that the fit rejects, fix its jumps, and set the rate."""
        theta, found = self._parameters.initial, uncalibrated(self._data, self._n, 1.0)
        # A start whose predictions are far off is on the loss's plateau. Blurring them with added
        # noise brings the data within reach, until the model's own variances can take over.
        for _ in range(_MOST_BLURS):
            e, variance = (_medians(np.abs(x), found.y) for x in self._terms(theta, found))
            blur = np.where(e**2 > 4 * variance, e**2 / 2, 0.0)
            if not blur.any():
                break
            theta = self._fit(theta, found, POWER, blur)
        for power in (POWER, _CAUTIOUS_POWER):
            theta = self._fit(theta, found, power)
        for _ in range(3):
            theta = self._fit(theta, self._screened(theta), POWER)

        found = self._screened(theta)
        e, variance = self._terms(theta, found)
        z = e[variance > 0] / np.sqrt(variance[variance > 0])
        return found._replace(scale=variance ** (POWER / 2), rate=_rate(z))

    def _blocks(self, theta: Array) -> list[Array]:
        return [block.take(theta) for block in self._parameters.blocks]

    def _evaluate(self, theta: Array, found: Calibration, power: float, blur: Any) -> tuple:
        matrices = self._read(*self._blocks(theta))
        matrices[3], is_screened = matrices[3] + blur, found.y is not self._data.values
        return evaluate([*matrices, *found[:3]], Settings(power, is_screened, self._in_F_and_H))

    def _terms(self, theta: Array, found: Calibration, blur: Any = 0.0) -> tuple[Array, Array]:
        """Return each observation's residual and variance, which are zero if it is missing."""
        terms = self._evaluate(theta, found, POWER, blur)[2]
        return terms[:, RESIDUAL], terms[:, VARIANCE]

    def _screened(self, theta: Array) -> Calibration:
        model, y = self._as_model(self._read(*self._blocks(theta))), self._data.values
        rule = read_rule("auto", False, "auto", y.shape[2])
        run = model.settled(self._data, rule)[0]
        is_outlier = run.by_sensor[WEIGHT] < plateau(_OUTLIER**2 / rule.gates[0, 1])
        jumps = np.pad(run.jumps, [(0, 0), (0, 0), (0, self._n - model.n_states)])
        y = np.where(is_outlier, np.nan, y)
        return Calibration(y, np.ones_like(y), jumps if jumps.any() else jumps[:0], 1.0)

    def _fit(self, theta: Array, found: Calibration, power: float, blur: Any = 0.0) -> Array:
        """Descend, and start again with fresh units for as long as the variances change much."""
        variance = self._terms(theta, found, blur)[1]
        for _ in range(_MOST_RESTARTS):
            # An observation's loss has the units y^(−γ), which its present variance removes.
            found = found._replace(scale=variance ** (power / 2))
            theta = self._descend(theta, found, power, blur)
            before, variance = variance, self._terms(theta, found, blur)[1]
            if np.allclose(_medians(before, found.y), _medians(variance, found.y), 0.5, 0):
                break
        return theta

    def _descend(self, start: Array, found: Calibration, power: float, blur: Any) -> Array:
        size = max(int(np.count_nonzero(~np.isnan(found.y))), 1)
        units = self._units(start, found, blur)

        def per_observation(move: Array) -> tuple[float, Array]:
            theta = start + units * move
            loss, slopes, _ = self._evaluate(theta, found, power, blur)
            log_prior, *parts = self._chain(*self._blocks(theta), *slopes)
            cost, slope = loss - log_prior, units * np.concatenate([x.ravel() for x in parts])
            if not (np.isfinite(cost) and np.isfinite(slope).all()):
                return 1e3, np.zeros_like(theta)
            # The cost runs over many orders of magnitude when the start's variances are far off.
            return np.arcsinh(cost / size), slope / np.hypot(cost, size)

        options = {"maxiter": 200, "ftol": 1e-4 / size, "gtol": 1e-9}
        move = np.zeros_like(start)
        leaps = np.kron(
            [[-8], [-3], [3], [5], [8], [13]], np.eye(min(len(move), _MOST_LEAPING), len(move))
        )
        for _ in range(_MOST_RESTARTS):
            best = minimize(per_observation, move, jac=True, method="L-BFGS-B", options=options)
            # The cost is flat in the log of a variance that has become negligible, so leap too.
            costs = [per_observation(best.x + leap)[0] for leap in leaps]
            if min(costs) > best.fun - options["ftol"]:
                break
            move = best.x + leaps[np.argmin(costs)]
        return start + units * best.x

    def _units(self, theta: Array, found: Calibration, blur: Any) -> Array:
        """Return for each parameter a step that moves the predictions by about their spread."""
        units = np.ones(len(theta))
        e, variance = self._terms(theta, found, blur)
        counted = (variance > 0) & (e**2 < FAR * variance)
        for i in range(len(theta) if len(theta) <= _MOST_SCALED and counted.any() else 0):
            step = 1e-4 * (1 + abs(theta[i]))
            moved = self._terms(theta + step * (np.arange(len(theta)) == i), found, blur)
            shift = np.sqrt(np.mean((moved[0] - e)[counted] ** 2 / variance[counted])) / step
            # What acts on a variance is on a log scale, or near enough.
            if shift > 0 and np.allclose(moved[1], variance, rtol=1e-12, atol=0):
                units[i] = 1 / shift
        return units


def _medians(x: Array, y: Array) -> Array:
    """Return each sensor's median of x where y is present."""
    columns = (x[..., j][~np.isnan(y[..., j])] for j in range(y.shape[2]))
    return np.array([np.median(column) if len(column) else 1.0 for column in columns])


def _rate(z: Array) -> float:
    """Return the largest rate that is overconfident in neither a predictive mean nor its variance.

    For each, that is the loss's curvature over the variance of its slope. Normal scores steady
    those averages in a short series, and bound the rate.
    """

    def ratio(z: Array) -> float:
        closeness = np.exp(-POWER * z**2 / 2)
        slope = closeness * (1 - z**2) - POWER * (1 + POWER) ** -1.5  # in the log of the sd
        curvature = closeness * z**2 * (2 + POWER - POWER * z**2) - POWER * slope
        for_mean = np.mean(closeness * (1 - POWER * z**2)) / np.mean((closeness * z) ** 2)
        return min(for_mean, np.mean(curvature) / np.mean(slope**2))

    normal = ((1 + 2 * POWER) / (1 + POWER)) ** 1.5
    return float(np.clip(ratio(np.r_[z, _NORMAL_SCORES]), normal / 20, normal))
