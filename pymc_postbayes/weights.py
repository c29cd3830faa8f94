"""Weight functions for score matching and the kernel Stein discrepancy.

A weight is any callable from y to w(y), written with operators and PyTensor functions. The losses
use w², and differentiate it themselves.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_postbayes.core.inputs import as_floats

__all__ = ["IMQ", "Constant"]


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

    It bounds an outlier's influence on a location, but leaves it some on a scale.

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
        for name in ("centre", "c"):
            value = as_floats(getattr(self, name), f"IMQ's {name}")
            if not np.isfinite(value).all() or (name == "c" and (value <= 0).any()):
                raise ValueError(
                    f"IMQ needs a finite centre and a positive c, but {name} is {value}."
                )
            value.flags.writeable = False
            object.__setattr__(self, name, value if value.ndim else float(value))

    def __call__(self, y: Any) -> Any:
        return (1 + ((y - np.asarray(self.centre)) / np.asarray(self.c)) ** 2) ** -0.5
