"""Checks and conversions for what users pass in."""

from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import pandas as pd

type Rate = float | Literal["auto"]


def as_floats(data: Any, what: str) -> np.ndarray:
    """Copy array-like data to floats, with NaN for every missing entry."""
    try:
        values = np.ma.asarray(data)
        missing = np.ma.getmaskarray(values) | pd.isna(values.data)
        if values.dtype.kind in "mMUSc":
            raise TypeError(f"their type is {values.dtype}")
        return np.where(missing, np.nan, values.data).astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} must be real numbers in a rectangular array: {error}.") from None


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
    if counts.shape != shape:
        raise ValueError(
            f"The frequency weights of '{name}' have shape {counts.shape}, but its rows have "
            f"shape {shape}. Give one weight for each row."
        )
    if not (np.isfinite(counts).all() and (counts >= 0).all() and counts.any()):
        raise ValueError(
            f"The frequency weights of '{name}' must be finite, not negative, and not all zero."
        )
    return counts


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


def count(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{what} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def first(mask: np.ndarray) -> str:
    """Format the position of the first true entry."""
    return ", ".join(map(str, np.argwhere(np.atleast_1d(mask))[0]))
