"""Reading a regression's inputs and response, and finding their scales."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_postbayes.core.inputs import (
    as_floats,
    check_alignment,
    check_observations,
    first,
    row_labels,
)
from pymc_postbayes.core.series import Clock
from pymc_postbayes.gp.weighting import robust_sd

_LEAST_VARYING = 0.2
_TIMES = ("datetime64", "datetime", "date", "period", "timedelta64", "timedelta")


@dataclass(frozen=True)
class Columns:
    """The inputs' names, if they had any, and the clock of each one that holds times."""

    names: tuple[str, ...] | None
    clocks: tuple[Clock | None, ...]

    @classmethod
    def of(cls, X: Any) -> "Columns":
        names, columns = _split(X, "X")
        timed = [pd.api.types.infer_dtype(column) in _TIMES for column in columns]
        clocks = [Clock.of(x, "X") if is_ else None for x, is_ in zip(columns, timed, strict=True)]
        return cls(names, tuple(clocks))

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Columns":
        clocks = tuple(clock and Clock(**clock) for clock in plain["clocks"])
        return cls(plain["names"] and tuple(plain["names"]), clocks)

    def to_plain(self) -> dict[str, Any]:
        return asdict(self)

    def read(self, X: Any, what: str) -> np.ndarray:
        """Return a matrix of finite floats. Named columns are matched by name."""
        width = len(self.clocks)
        if isinstance(X, pd.Series) and self._is_row(X):
            X = X.to_frame().T.infer_objects()
        names, columns = _split(X, what)
        if names and self.names and names != self.names and max(width, len(names)) > 1:
            if not (missing := [name for name in self.names if name not in names]):
                columns = [columns[names.index(name)] for name in self.names]
            elif tuple(map(str, range(width))) not in (names, self.names):  # mere positions
                raise ValueError(f"{what} lacks the columns {missing}, which the fit uses.")
        if len(columns) == 1 and np.ndim(X) == 1 and len(columns[0]) == width:
            columns = [columns[0].take([j]) for j in range(width)]  # one point
        if len(columns) != width:
            raise ValueError(
                f"{what} has {len(columns)} column(s), but the fit has {width}. Give one row for "
                "each point and one column for each input."
            )
        return np.column_stack([self._numbers(j, x, what) for j, x in enumerate(columns)])

    def _is_row(self, X: pd.Series) -> bool:
        """Tell one row of a table, which is labelled by the columns, from one column."""
        if not self.names or (X.index.dtype.kind != "O" and len(X) != len(self.names)):
            return False
        return set(self.names) <= set(map(str, X.index))

    def position(self, column: int | str) -> int:
        if isinstance(column, str) and self.names and column in self.names:
            return self.names.index(column)
        if isinstance(column, int | np.integer) and 0 <= column < len(self.clocks):
            return int(column)
        choices = list(self.names or range(len(self.clocks)))
        raise ValueError(f"column must be one of {choices}, not {column!r}.")

    def label(self, j: int) -> str:
        return self.names[j] if self.names else "x" if len(self.clocks) == 1 else f"X[:, {j}]"

    def values(self, j: int, numbers: np.ndarray) -> Any:
        """Turn one column's numbers back into dates, if that is what they were."""
        clock = self.clocks[j]
        if clock is None or clock.origin is None:
            return numbers
        return (pd.Timestamp(clock.origin) + pd.to_timedelta(numbers, "D")).round("us")

    def _numbers(self, j: int, column: Any, what: str) -> np.ndarray:
        where = f"column {self.names[j] if self.names else j!r} of {what}"
        if clock := self.clocks[j]:
            return clock.numbers(column, f"The values in {where}")
        numbers = as_floats(column, f"The values in {where}")
        if not np.isfinite(numbers).all():
            raise ValueError(
                f"There is a missing or infinite value in {where}, at row "
                f"{first(~np.isfinite(numbers))}. Drop that row or fill it in."
            )
        return numbers


@dataclass(frozen=True, eq=False)
class Data:
    """Every row that the user gave, with NaN where the response is missing."""

    columns: Columns
    X: np.ndarray
    y: np.ndarray
    index: pd.Index | None
    y_name: str

    @classmethod
    def read(cls, X: Any, y: Any) -> "Data":
        values = as_floats(y, "y")
        if values.ndim == 2 and values.shape[1] == 1:
            values = values[:, 0]
        if values.ndim != 1:
            raise ValueError(
                f"y must hold one value for each row, but its shape is {values.shape}. "
                "Fit each response separately."
            )
        check_observations(values, "y")
        columns = Columns.of(X)
        inputs = columns.read(X, "X")
        if len(inputs) != len(values):
            raise ValueError(f"X has {len(inputs)} rows, but y has {len(values)} values.")
        if np.count_nonzero(~np.isnan(values)) < 2:
            raise ValueError("y has one observation, and a fit needs at least two.")
        check_alignment(X=X, y=y)
        index = next((each for each in map(row_labels, (y, X)) if each is not None), None)
        name = getattr(y, "name", None)
        return cls(columns, inputs, values, index, str(name or "y"))

    @property
    def observed(self) -> np.ndarray:
        return ~np.isnan(self.y)

    def label(self, weights: np.ndarray) -> np.ndarray | pd.Series:
        """Spread the observed rows' weights over all the rows, under the user's index."""
        values = np.full(len(self.y), np.nan)
        values[self.observed] = weights
        return values if self.index is None else pd.Series(values, self.index, name="weight")


def locate_and_scale(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's median and spread. That of a constant column is infinite: it is ignored.

    The spread is a standard deviation in which a few wild values have been reined in.
    """
    centre = np.median(X, axis=0)
    low, high = np.quantile(X, [0.05, 0.95], axis=0, method="nearest")
    tamed = np.where(high > low, np.clip(X, 2 * low - high, 2 * high - low), X)
    spread = (tamed - centre).std(axis=0)
    return centre, np.where(np.ptp(X, axis=0) > 1e-15 * np.abs(centre), spread, np.inf)


def response_scale(deviations: np.ndarray, level: float) -> float:
    """Return a scale that outliers do not move, even if nearly all the deviations are zero."""
    nonzero = deviations[deviations != 0]
    if len(nonzero) >= _LEAST_VARYING * len(deviations) and len(nonzero) > 2:
        return float(robust_sd(nonzero))
    if len(deviations) <= 3 and len(nonzero):
        return float(np.abs(nonzero).min())
    return float(np.abs(nonzero).min(initial=abs(level) or 1.0))


def informative_rows(y: np.ndarray) -> np.ndarray:
    """Mark the rows that show how large the noise is. A pile of equal values does not.

    Counts and censored values have such a pile, and their other rows are no outliers. Only where
    the pile is nearly everything is it the function.
    """
    values, counts = np.unique(y, return_counts=True)
    is_pile = counts.max() > 2 and 0.25 < counts.max() / len(y) <= 1 - _LEAST_VARYING
    return y != values[counts.argmax()] if is_pile else np.ones(len(y), bool)


def _split(X: Any, what: str) -> tuple[tuple[str, ...] | None, list[Any]]:
    """Return the names of a table's columns, as text, and the columns."""
    if isinstance(X, xr.DataArray) and X.ndim == 2:
        X = X.to_pandas()
    names: tuple[str, ...] | None
    if isinstance(X, Mapping):
        X = pd.DataFrame({name: np.atleast_1d(values) for name, values in X.items()})
    if hasattr(X, "columns"):
        labels = list(X.columns)
        if len(set(labels)) < len(labels):
            raise ValueError(f"{what} has several columns of one name. Rename them.")
        columns = [
            X[label] if isinstance(X, pd.DataFrame) else np.asarray(X[label]) for label in labels
        ]
        names = tuple(map(str, labels))
    elif isinstance(X, pd.Series | pd.Index):
        if isinstance(X, pd.Series) and X.dtype == object:
            X = X.infer_objects()
        names, columns = (X.name,) if isinstance(X.name, str) else None, [X]
    else:
        try:
            array = np.asanyarray(X)
        except ValueError:
            raise ValueError(f"The rows of {what} differ in length.") from None
        if array.ndim > 2:
            raise ValueError(f"{what} must have rows and columns, but its shape is {array.shape}.")
        names, columns = None, list(array.T) if array.ndim == 2 else [array.reshape(-1)]
    if not columns or not len(columns[0]):
        raise ValueError(f"{what} is empty.")
    return names, columns
