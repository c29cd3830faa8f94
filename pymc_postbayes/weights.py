"""Weight functions, for the losses, the Gaussian processes and the Kalman filters.

For a loss, a weight is any callable from y to w(y), written with operators and PyTensor functions.
The losses use u = w², and differentiate it themselves. A filter centres each weight on its own
prediction, so its weights are functions of the residual e = y − ŷ.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pymc_postbayes.core.inputs import as_floats, check_alignment, first, positive

__all__ = ["IMQ", "Constant", "Mahalanobis", "Masked", "Plateau", "ScoreMatching", "Threshold"]


# The formulas, in ratio = residual² / c². They run on NumPy, in PyTensor and under Numba.


def imq(ratio: Any) -> Any:
    """Return the squared inverse multiquadric weight u."""
    return 1 / (1 + ratio)


def imq_slope(residual: Any, c_squared: Any, ratio: Any) -> Any:
    """Return −∂ log u / ∂y for `imq`. Score matching moves y by this times the noise variance."""
    return 2 * residual / (c_squared * (1 + ratio))


def plateau(ratio: Any) -> Any:
    """Return a u that is 1 out to c, and then falls as the fourth power of the residual."""
    return (1 / np.maximum(ratio, 1.0)) ** 2


@dataclass(frozen=True)
class Constant:
    """The weight w = 1, which gives Hyvärinen's score matching. It is not robust.

    Examples
    --------
    >>> pb.weights.Constant()(np.array([0.0, 100.0]))
    array([1., 1.])
    """

    def __call__(self, y: Any) -> Any:
        return y**0


@dataclass(frozen=True, eq=False)
class IMQ:
    """The inverse multiquadric weight, w(y) = (1 + (y − centre)² / c²)^(−1/2).

    It bounds an outlier's influence on a location, but leaves it some on a scale. In a Kalman
    filter it is u = 1 / (1 + eᵀe / c²), and `centre` stays 0.

    Parameters
    ----------
    centre : float or array_like
        Where the weight is 1: one value, or one for each row.
    c : float or array_like
        The distance from the centre, in the units of y, at which w² has halved.

    Examples
    --------
    >>> pb.weights.IMQ(centre=0.0, c=3.0)(np.array([0.0, 4.0]))
    array([1. , 0.6])
    """

    centre: Any = 0.0
    c: Any = 1.0

    def __post_init__(self) -> None:
        check_alignment(centre=self.centre, c=self.c)
        for name in ("centre", "c"):
            value = as_floats(getattr(self, name), f"IMQ's {name}")
            is_bad = ~np.isfinite(value) | (name == "c") & (value <= 0)
            if is_bad.any():
                where = f" at position {first(is_bad)}" if value.ndim else ""
                raise ValueError(
                    f"IMQ needs a finite centre and a positive c, but {name} is "
                    f"{value[is_bad][0]}{where}."
                )
            value.flags.writeable = False
            object.__setattr__(self, name, value if value.ndim else float(value))

    def __call__(self, y: Any) -> Any:
        return imq(((y - np.asarray(self.centre)) / np.asarray(self.c)) ** 2) ** 0.5


@dataclass(frozen=True)
class _Standardised:
    """A filter's weight, of a distance that has no units."""

    c: float | Literal["auto"] = "auto"
    scale: Literal["noise", "predictive"] = "noise"

    def __post_init__(self) -> None:
        name = type(self).__name__
        object.__setattr__(self, "c", positive(self.c, f"{name}'s c", "auto"))
        if self.scale not in ("noise", "predictive"):
            raise ValueError(
                f'{name}\'s scale must be "noise" or "predictive", not {self.scale!r}.'
            )


@dataclass(frozen=True)
class Mahalanobis(_Standardised):
    """The filter weight u = 1 / (1 + D / c²), for a squared Mahalanobis distance D.

    Parameters
    ----------
    c : float or "auto"
        A distance, not its square. "auto" is the one that 1% of clean observations exceed.
    scale : {"noise", "predictive"}, default "noise"
        D is eᵀR⁻¹e, as published, or eᵀS⁻¹e for the predictive covariance S. Only the second can
        tell an outlier from an uncertain prediction.

    Examples
    --------
    >>> ssm = pb.kalman.StateSpace(F=1, H=1, Q=0, R=1, m0=0, P0=1)
    >>> ssm.filter([4.0], weight=pb.weights.Mahalanobis(c=3)).weight.values
    array([0.36])
    """


@dataclass(frozen=True)
class Threshold(_Standardised):
    """The filter weight u = 1 if D < c², and 0 otherwise. The arguments are as for `Mahalanobis`.

    Examples
    --------
    >>> ssm = pb.kalman.StateSpace(F=1, H=1, Q=0, R=1, m0=0, P0=1)
    >>> ssm.filter([4.0, 2.0], weight=pb.weights.Threshold(c=3)).weight.values
    array([0., 1.])
    """


@dataclass(frozen=True)
class Plateau(_Standardised):
    """The filter weight u = min(1, c² / D)². The arguments are as for `Mahalanobis`.

    Examples
    --------
    >>> ssm = pb.kalman.StateSpace(F=1, H=1, Q=0, R=1, m0=0, P0=3)
    >>> ssm.filter([12.0], weight=pb.weights.Plateau(c=3)).weight.values
    array([0.0625])
    """

    scale: Literal["noise", "predictive"] = "predictive"


@dataclass(frozen=True)
class ScoreMatching(_Standardised):
    """The score-matching filter: the weight of `Mahalanobis`, with y moved by −R ∇ log u.

    The shift makes the loss Fisher-consistent. The arguments are as for `Mahalanobis`.

    Examples
    --------
    >>> ssm = pb.kalman.StateSpace(F=1, H=1, Q=0, R=1, m0=0, P0=3)
    >>> ssm.filter([6.0], weight=pb.weights.ScoreMatching(c=3)).state_mean.values
    array([[3.7]])
    """

    scale: Literal["noise", "predictive"] = "predictive"


@dataclass(frozen=True)
class Masked:
    """The published weights of the ensemble filter, which zero the residuals that reach c.

    Parameters
    ----------
    c : float
        In the units of y.
    per_member : bool, default False
        Whether each member tests its own residual. Otherwise a sensor's root mean square over the
        members decides for all of them.

    Examples
    --------
    >>> model = pb.kalman.Ensemble(f=lambda x: x, h=1, Q=0.1, R=1, m0=0, P0=1)
    >>> model.filter([0.5, 100.0], weight=pb.weights.Masked(c=8), random_seed=1).weight.values
    array([1., 0.])
    """

    c: float
    per_member: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "c", positive(self.c, "Masked's c"))
