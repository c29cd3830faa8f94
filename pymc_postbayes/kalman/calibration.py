"""The pilot fit of a state-space model's parameters, and the learning rate that follows from it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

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
from pymc_postbayes.kalman.op import FilterLoss, evaluate
from pymc_postbayes.kalman.rules import read_rule
from pymc_postbayes.weights import plateau

POWER = 0.25  # keeps 94% of the efficiency for a mean, and 89% for a variance
_CAUTIOUS_POWER = 0.6  # for the pilot's second round, which must not settle on inflated variances
_OUTLIER = 3.5  # in predictive standard deviations
_NORMAL_SCORES = ndtri((np.arange(50) + 0.5) / 50)


class Calibration(NamedTuple):
    """The data arguments of `objective`, and the rate that multiplies it."""

    y: Array
    scale: Array
    jumps: Array
    rate: float


def uncalibrated(data: Observations, n: int, rate: float) -> Calibration:
    return Calibration(data.values, np.ones_like(data.values), np.zeros((0, 1, n)), rate)


def calibrate(
    parameters: Parameters,
    matrices: Sequence[Variable],
    in_F_and_H: bool,
    data: Observations,
    as_model: Callable[[Sequence[Array]], StateSpace],
) -> Calibration:
    """Fit a pilot, drop the observations that it rejects, fix its jumps, and set the rate."""
    values = [block.value for block in parameters.blocks]
    graphs = [parameters.in_values(x) for x in matrices]
    read = Program.from_graph(values, inline(graphs))
    n = matrices[-1].type.shape[-1]

    def at(theta: Array) -> list[Array]:
        return read(*(block.take(theta) for block in parameters.blocks))

    def standardised(theta: Array, found: Calibration) -> tuple[Array, Array]:
        """Return the z-scores of the observations that count, and every one's variance."""
        terms = evaluate([*at(theta), *found[:3]], POWER, False)[2]
        counted = terms[:, VARIANCE] > 0
        return terms[:, RESIDUAL][counted] / np.sqrt(terms[:, VARIANCE][counted]), terms[
            :, VARIANCE
        ]

    def judged(theta: Array) -> Calibration:
        model, rule = as_model(at(theta)), read_rule("auto", False, "auto", data.values.shape[2])
        run = model.settled(data, rule)[0]
        is_outlier = run.by_sensor[WEIGHT] < plateau(_OUTLIER**2 / rule.gates[0, 1])
        jumps = np.pad(run.jumps, [(0, 0), (0, 0), (0, n - model.n_states)])
        return uncalibrated(data, n, 1.0)._replace(
            y=np.where(is_outlier, np.nan, data.values), jumps=jumps if jumps.any() else jumps[:0]
        )

    # An observation's loss has the units y^(−γ). Its variance at the pilot removes them.
    theta, found = parameters.initial, uncalibrated(data, n, 1.0)
    fits = {
        power: _fitter(parameters, graphs, FilterLoss(power, in_F_and_H, data, n, 1.0))
        for power in (POWER, _CAUTIOUS_POWER)
    }
    theta = fits[POWER](theta, found._replace(scale=found.scale * _spread(data.values) ** POWER))
    for stage, power in enumerate((_CAUTIOUS_POWER, POWER, POWER)):
        found = judged(theta) if stage else found
        theta = fits[power](
            theta, found._replace(scale=standardised(theta, found)[1] ** (power / 2))
        )
    found = judged(theta)
    z, variances = standardised(theta, found)
    return found._replace(scale=variances ** (POWER / 2), rate=_rate(z))


def _spread(y: Array) -> Array:
    """Return the typical size of each sensor's changes."""
    changes = (np.abs(np.diff(each[~np.isnan(each)] / 2)) for each in np.moveaxis(y, 2, 0))
    return np.array([2 * np.median(x[x > 0]) if x.any() else 1.0 for x in changes])


def _fitter(
    parameters: Parameters, matrices: Sequence[Variable], op: FilterLoss
) -> Callable[[Array, Calibration], Array]:
    """Return a function that finds the posterior's mode from a start, without compiling."""
    values, data = [block.value for block in parameters.blocks], [pt.dtensor3() for _ in range(3)]
    cost = op(*matrices, *data)[0] - parameters.model.logp(parameters.rvs)
    (cost,) = inline([cost])
    slopes = pt.grad(cost, values, disconnected_inputs="ignore")
    program = Program.from_graph([*values, *data], inline([cost, *slopes]))

    def fit(start: Array, found: Calibration) -> Array:
        size = np.count_nonzero(~np.isnan(found.y))

        def per_observation(theta: Array) -> tuple[float, Array]:
            value, *parts = program(*(block.take(theta) for block in parameters.blocks), *found[:3])
            slope = np.concatenate([part.ravel() for part in parts])
            if not (np.isfinite(value) and np.isfinite(slope).all()):
                return 1e100, np.zeros_like(theta)
            # The cost runs over many orders of magnitude when the start's variances are far off.
            return np.arcsinh(value / size), slope / np.hypot(value, size)

        options = {"maxiter": 200, "ftol": 1e-4 / size, "gtol": 1e-9}
        return minimize(per_observation, start, jac=True, method="L-BFGS-B", options=options).x

    return fit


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
