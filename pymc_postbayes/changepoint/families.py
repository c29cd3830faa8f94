"""The exponential families of the score-matching detector, each with a Gaussian prior."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import gammaln

from pymc_postbayes.changepoint.model import finite
from pymc_postbayes.core.inputs import positive

KNOWN_VARIANCE, GAUSSIAN, EXPONENTIAL, GAMMA = range(4)


@dataclass(frozen=True, kw_only=True)
class Family(ABC):
    """A density for one column. θ is its natural parameter, and must exceed `lower`."""

    prior_mean: Any
    prior_cov: Any

    kind: ClassVar[int]
    lower: ClassVar[tuple[float, ...]]
    published_rate: ClassVar[float] = 0.1

    def __post_init__(self) -> None:
        size = len(self.lower)
        mean = finite(np.atleast_1d(self.prior_mean), "prior_mean", (size,))
        cov = np.atleast_1d(self.prior_cov)
        cov = finite(np.diag(cov) if cov.ndim == 1 else cov, "prior_cov", (size, size))
        if not np.allclose(cov, np.transpose(cov)) or np.linalg.eigvalsh(cov).min() <= 0:
            raise ValueError(f"prior_cov must be symmetric and positive definite, not {cov}.")
        object.__setattr__(self, "prior_mean", tuple(mean))
        object.__setattr__(self, "prior_cov", tuple(map(tuple, cov)))

    @property
    def is_positive(self) -> bool:
        return self.kind in (EXPONENTIAL, GAMMA)

    @abstractmethod
    def parameters(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        """Return the usual parameters, from natural ones along the first axis."""

    @abstractmethod
    def moments(self, theta: np.ndarray) -> tuple[Any, Any]:
        """Return the mean and variance of x."""

    @abstractmethod
    def log_likelihood(self, theta: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the log-likelihood of all of x, up to a constant."""

    def log_reference_prior(self, theta: np.ndarray) -> np.ndarray:
        """Return the log prior of the ordinary posterior against which a rate is calibrated."""
        departure = theta.T - self.prior_mean
        return -np.sum(departure @ np.linalg.inv(self.prior_cov) * departure, axis=1) / 2


@dataclass(frozen=True, kw_only=True)
class Gaussian(Family):
    """A normal distribution with θ = (μ/σ², 1/σ²). The defaults are those of the well log.

    Parameters
    ----------
    prior_mean, prior_cov : array_like
        The Gaussian prior on θ. A vector as `prior_cov` is its diagonal.

    Examples
    --------
    >>> pb.changepoint.Gaussian(prior_mean=(0, 1), prior_cov=(10, 1)).prior_cov
    ((10.0, 0.0), (0.0, 1.0))
    """

    prior_mean: Any = (0.0, 10.0)
    prior_cov: Any = (100.0, 100.0)

    kind = GAUSSIAN
    lower = (-np.inf, 0.0)
    published_rate = 0.000421

    def parameters(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        return {"level": theta[0] / theta[1], "sigma": theta[1] ** -0.5}

    def moments(self, theta: np.ndarray) -> tuple[Any, Any]:
        return theta[0] / theta[1], 1 / theta[1]

    def log_likelihood(self, theta: np.ndarray, x: np.ndarray) -> np.ndarray:
        squares = x.var() + (x.mean() - theta[0] / theta[1]) ** 2
        return len(x) / 2 * (np.log(theta[1]) - theta[1] * squares)

    def log_reference_prior(self, theta: np.ndarray) -> np.ndarray:
        # Normal-inverse-gamma (0, 1, 1, 1), times the Jacobian θ₂⁻³.
        return -np.log(theta[1]) / 2 - theta[1] - theta[0] ** 2 / theta[1] / 2


@dataclass(frozen=True, kw_only=True)
class GaussianMean(Family):
    """A normal distribution with a known variance, and θ = μ.

    Parameters
    ----------
    variance : float
        σ², in standardised units unless the model has ``standardise=False``.
    prior_mean, prior_cov : float
        The mean and variance of the Gaussian prior on μ.

    Examples
    --------
    >>> pb.changepoint.GaussianMean(variance=0.25, prior_cov=4).prior_cov
    ((4.0,),)
    """

    variance: float
    prior_mean: Any = 0.0
    prior_cov: Any = 1.0

    kind = KNOWN_VARIANCE
    lower = (-np.inf,)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "variance", positive(self.variance, "variance"))

    def parameters(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        return {"level": theta[0]}

    def moments(self, theta: np.ndarray) -> tuple[Any, Any]:
        return theta[0], self.variance

    def log_likelihood(self, theta: np.ndarray, x: np.ndarray) -> np.ndarray:
        return -len(x) * (x.mean() - theta[0]) ** 2 / (2 * self.variance)


@dataclass(frozen=True, kw_only=True)
class Exponential(Family):
    """An exponential distribution, with its rate as θ.

    Its weight is m(x) = x, as published. That is not bounded, so a large value moves θ far.

    Parameters
    ----------
    prior_mean, prior_cov : float
        The mean and variance of the Gaussian prior on θ.

    Examples
    --------
    >>> pb.changepoint.Exponential().prior_mean
    (1.0,)
    """

    prior_mean: Any = 1.0
    prior_cov: Any = 1.0

    kind = EXPONENTIAL
    lower = (0.0,)

    def parameters(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        return {"rate": theta[0]}

    def moments(self, theta: np.ndarray) -> tuple[Any, Any]:
        return 1 / theta[0], theta[0] ** -2

    def log_likelihood(self, theta: np.ndarray, x: np.ndarray) -> np.ndarray:
        return len(x) * (np.log(theta[0]) - theta[0] * x.mean())


@dataclass(frozen=True, kw_only=True)
class Gamma(Family):
    """A gamma distribution with θ = (shape − 1, rate). Its loss is valid for shapes above 2.

    Parameters
    ----------
    prior_mean, prior_cov : array_like
        The Gaussian prior on θ. A vector as `prior_cov` is its diagonal.

    Examples
    --------
    >>> pb.changepoint.Gamma().prior_cov
    ((50.0, 0.0), (0.0, 3.0))
    """

    prior_mean: Any = (0.0, 1.0)
    prior_cov: Any = (50.0, 3.0)

    kind = GAMMA
    lower = (-1.0, 0.0)
    published_rate = 0.049

    def parameters(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        return {"shape": theta[0] + 1, "rate": theta[1]}

    def moments(self, theta: np.ndarray) -> tuple[Any, Any]:
        return (theta[0] + 1) / theta[1], (theta[0] + 1) / theta[1] ** 2

    def log_likelihood(self, theta: np.ndarray, x: np.ndarray) -> np.ndarray:
        shape, rate = theta[0] + 1, theta[1]
        return len(x) * (
            shape * (np.log(rate) + np.log(x).mean()) - gammaln(shape) - rate * x.mean()
        )
