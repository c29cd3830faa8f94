"""Checks and conversions for what users pass in."""

from itertools import combinations
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

type Rate = float | Literal["auto"]


def as_floats(data: Any, what: str) -> np.ndarray:
    """Copy array-like data to a new C-ordered array of floats, with NaN for every missing entry."""
    try:
        values = np.ma.asarray(data) if _has_mask(data) else np.asarray(data)
        if values.dtype.kind not in "fiubO":
            raise TypeError(f"their type is {values.dtype}")
        if isinstance(values, np.ma.MaskedArray):
            values = np.where(np.ma.getmaskarray(values), np.nan, values.data)
        if values.dtype.kind == "O":
            values = np.where(pd.isna(values), np.nan, values)
        return values.astype(float, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} must be real numbers in a rectangular array: {error}.") from None


def _has_mask(data: Any) -> bool:
    is_sequence = isinstance(data, (list, tuple))
    return isinstance(data, np.ma.MaskedArray) or (
        is_sequence and np.ma.MaskedArray in map(type, data)
    )


def check_alignment(**given: Any) -> None:
    """Refuse pandas or xarray objects whose rows pair up one way by label and another by position.

    Data with no labels, of another length, or with no label in common are paired by position.
    """
    indexes = {name: index for name, x in given.items() if (index := row_labels(x)) is not None}
    for (name, index), (other_name, other) in combinations(indexes.items(), 2):
        index, other = index.to_flat_index(), other.to_flat_index()
        if len(index) == len(other) and not index.equals(other) and _disagree(index, other):
            raise ValueError(
                f"{name} and {other_name} have different indexes, so it is unclear which rows "
                "belong together. Put them in one order, or pass bare values, as from .to_numpy(), "
                "to pair them by position."
            )


def _disagree(index: pd.Index, other: pd.Index) -> bool:
    # As objects, equal labels compare equal whatever their dtypes.
    index, other = index.astype(object), other.astype(object)
    return not index.equals(other) and bool(index.isin(other).any())


def row_labels(data: Any) -> pd.Index | None:
    """Return the labels of the first axis of a pandas or xarray object, if it has any."""
    if isinstance(data, xr.DataArray):
        return data.indexes.get(data.dims[0]) if data.ndim else None
    return data.index if isinstance(data, pd.Series | pd.DataFrame) else None


def check_observations(values: np.ndarray, name: str) -> None:
    if values.size == 0:
        raise ValueError(f"'{name}' has no observations: its data are empty.")
    if np.isnan(values).all():
        raise ValueError(f"'{name}' has no observations: every value is missing.")
    if np.isinf(values).any():
        raise ValueError(
            f"'{name}' has infinite values, the first at position {first(np.isinf(values))}. "
            "Correct them, or set them to NaN to leave those rows out."
        )


def as_counts(counts: Any, name: str) -> np.ndarray | None:
    """Copy a user's frequency weights, if there are any."""
    return None if counts is None else as_floats(counts, f"The frequency weights of '{name}'")


def frequencies(counts: np.ndarray | None, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Return how many times each row counts, as an array of the rows' shape."""
    if counts is None:
        return np.ones(shape)
    if np.squeeze(counts).shape != tuple(n for n in shape if n != 1):
        raise ValueError(
            f"The frequency weights of '{name}' have shape {counts.shape}, but its rows have "
            f"shape {shape}. Give one weight for each row."
        )
    if not (np.isfinite(counts).all() and (counts >= 0).all() and counts.any()):
        raise ValueError(
            f"The frequency weights of '{name}' must be finite, not negative, and not all zero."
        )
    return counts.reshape(shape)


def per_row(groups: np.ndarray | None, shape: tuple[int, ...], name: str) -> np.ndarray | None:
    """Repeat the groups of the rows' leading axes along their other axes, and flatten them."""
    if groups is None:
        return None
    if groups.shape != shape[: groups.ndim] or not groups.ndim:
        raise ValueError(
            f"The groups of '{name}' have shape {groups.shape}, but its rows have shape {shape}. "
            "Give one label for each row."
        )
    return np.repeat(groups.ravel(), np.prod(shape[groups.ndim :], dtype=int))


def positive(value: Any, what: str, alternative: str | None = None) -> Any:
    """Return a positive, finite number as a float, or the one string that may stand for it."""
    if isinstance(value, str) and value == alternative:
        return value
    number = value[()] if isinstance(value, np.ndarray) else value
    if isinstance(number, bool) or not isinstance(number, Real) or not 0 < number < np.inf:  # type: ignore[operator]
        other = f' or "{alternative}"' if alternative else ""
        raise ValueError(f"{what} must be a positive, finite number{other}, not {value!r}.")
    return float(number)


def zero_or_positive(value: Any, what: str, alternative: str | None = None) -> Any:
    is_zero = not isinstance(value, str) and np.ndim(value) == 0 and value == 0
    return 0.0 if is_zero else positive(value, f"{what}, unless it is 0,", alternative)


def count(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{what} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def first(mask: np.ndarray) -> str:
    """Format the position of the first true entry."""
    return ", ".join(map(str, np.argwhere(np.atleast_1d(mask))[0]))
