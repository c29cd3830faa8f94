"""What the recursion needs from a model of one segment."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from pymc_postbayes.changepoint.recursion import LARGEST
from pymc_postbayes.core.inputs import as_floats

type Hazard = float | Callable[[int], float] | np.ndarray | list[float]

_WILD = 10  # a value this many central ranges from the rest has no say in the scale


class SegmentModel(ABC):
    """An immutable description. The numbers that change live in the state that `state` makes."""

    hazard: ClassVar[Any] = 1 / 100
    keep: ClassVar[int] = 50
    grace: ClassVar[int] = 0  # for how many points a new hypothesis is safe from pruning
    slot_axis: ClassVar[int] = 2  # of the state's `slots`

    @abstractmethod
    def state(self, columns: int, keep: int) -> Any:
        """Return a named tuple of arrays, of a class for which `absorb` is registered."""

    @abstractmethod
    def scale(self, column: int, values: np.ndarray) -> tuple[float, float]:
        """Return a column's origin and unit, from the values that are known so far."""

    @abstractmethod
    def prime(self, state: Any, column: int, z: np.ndarray, scale: np.ndarray, ahead: bool) -> None:
        """Set a column's prior from scaled values, which either lie ahead or have just passed."""

    @abstractmethod
    def forecast(self, state: Any, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance of a slot's next scaled row, unless that is an outlier."""

    @abstractmethod
    def draw(
        self,
        state: Any,
        column: int,
        z: np.ndarray,
        weights: np.ndarray,
        size: int,
        rng: np.random.Generator,
    ) -> dict[str, np.ndarray]:
        """Draw a segment's parameters, in scaled units, given its values and its final state."""

    @property
    def needs_warmup(self) -> bool:
        return True

    def check(self, y: np.ndarray) -> None:  # noqa: B027
        """Refuse rows that the model cannot describe."""

    def check_season(self) -> None:  # noqa: B027
        """Refuse to have a seasonal pattern subtracted from the data."""


def scaled(values: np.ndarray, scale: Any) -> np.ndarray:
    origin, unit = scale
    with np.errstate(over="ignore"):
        return np.clip((values - origin) / unit, -LARGEST, LARGEST)


def middle(values: np.ndarray) -> float:
    """Return the lower median, which is one of the values and so cannot overflow."""
    at = (len(values) - 1) // 2
    return float(np.partition(values, at)[at])


def central_range(values: np.ndarray, tail: float) -> tuple[float, float]:
    """Return the least and greatest of the values, without this share of them at each end."""
    at = round(tail * (len(values) - 1))
    low, high = np.partition(values, [at, -1 - at])[[at, -1 - at]]
    return float(low), float(high)


def mean_and_sd(values: np.ndarray) -> tuple[float, float]:
    """Return the mean and sd of all but the wildest values, with a positive sd for a constant."""
    centre, (low, high) = middle(values), central_range(values, 0.05 if len(values) > 40 else 0.2)
    unit = high / 2 - low / 2 or abs(centre) or 1.0
    z = scaled(values, (centre, unit))
    z = z[np.abs(z) < (2 * _WILD if high > low else LARGEST)]
    return centre + unit * z.mean(), unit * (z.std() or 1.0)


def finite(value: Any, what: str, shape: tuple[int, ...] = ()) -> Any:
    """Return finite numbers of a given shape as a float or as nested lists."""
    values = as_floats(value, what)
    if values.shape != shape or not np.isfinite(values).all():
        form = f"finite numbers of shape {shape}" if shape else "a finite number"
        raise ValueError(f"{what} must be {form}, not {value!r}.")
    return values.tolist()


def hazard_table(hazard: Hazard, longest: int) -> np.ndarray:
    """Return the probability that a segment ends after 1, 2, … points. The last entry repeats."""
    listed = [hazard(n) for n in range(1, longest + 1)] if callable(hazard) else hazard
    table = np.atleast_1d(as_floats(listed, "The hazard"))
    if table.ndim != 1 or not table.size or not ((table >= 0) & (table <= 1)).all():
        raise ValueError(
            "The hazard must be a probability, a list of them, or a function that gives one for "
            "each segment length. For segments of about 100 points, pass hazard=1/100."
        )
    differs = np.flatnonzero(table != table[-1])
    return table[: differs[-1] + 2 if len(differs) else 1]
