"""Looking for mass that a proposal never reaches, such as the far end of a curved ridge.

Its draws' weights cannot show such mass. But the weight p / q rises along the way there, so
climbing it from the heaviest draws finds the place, and a Gaussian put there measures the mass.
"""

import numpy as np

from pymc_postbayes.core.minimise import inverse_root, minimise
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.inference.metropolis.mixture import Mixture
from pymc_postbayes.inference.sweep import values_at

_TAME, _UNREACHED = 3.0, 30.0  # weights, as multiples of the mean
_SCOUTS, _SURVEY_DRAWS = 8, 200
_STEP = 1e-5


def unreached_mass(
    objective: Objective,
    mixture: Mixture,
    theta: np.ndarray,
    log_weight: np.ndarray,
    rng: np.random.Generator,
) -> float:
    """Return the largest share of the posterior found in one place where the weights are huge."""
    log_mean = np.logaddexp.reduce(log_weight) - np.log(len(theta))
    if log_weight.max() - log_mean < np.log(_TAME):
        return 0.0
    whitening = np.linalg.inv(mixture.factor)

    def lightness(points: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, gradient = objective.value_and_gradient(points)
        here = mixture.log_density(points)
        ahead = [mixture.log_density(points + _STEP * axis) for axis in mixture.factor.T]
        return value + here + log_mean, gradient + (ahead - here).T / _STEP @ whitening

    starts = theta[np.argsort(-log_weight)[:_SCOUTS]]
    found = minimise(lightness, starts, mixture.factor, tolerance=0.01, max_evaluations=60)
    largest = 0.0
    for peak in found.theta[found.value < -np.log(_UNREACHED)]:
        # Along a ridge there is no curvature, so the distance travelled bounds the spread.
        distance = np.linalg.norm(whitening @ (peak - mixture.centre))
        precision = objective.hessian(peak) + whitening.T @ whitening * (3 / max(distance, 3)) ** 2
        survey = Mixture.gaussian(peak, inverse_root(precision))
        points, log_survey = survey.draw(_SURVEY_DRAWS, rng)
        log_posterior = -values_at(objective, points) - log_mean
        is_unreached = log_posterior - mixture.log_density(points) > np.log(_UNREACHED)
        largest = max(largest, np.exp(log_posterior - log_survey)[is_unreached].sum() / len(points))
    return largest
