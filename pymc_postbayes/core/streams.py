"""The labelled columns of a stream, which need not come in the same order each time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_postbayes.core.inputs import as_floats, row_labels


def read_point(y: Any) -> tuple[np.ndarray, pd.Index | None]:
    """Return one time's values, and their labels if they have any."""
    if isinstance(y, (np.ndarray, float, list)):
        return as_floats(y, "y"), None
    y = pd.Series(y) if isinstance(y, Mapping) else y
    if isinstance(y, pd.DataFrame):
        return as_floats(y, "y"), y.columns if len(y) == 1 else y.index
    return as_floats(y, "y"), row_labels(y)


def in_order(
    values: np.ndarray, labels: pd.Index | None, known: list[str] | None
) -> tuple[np.ndarray, list[str] | None]:
    """Put the last axis in the order of the `known` names. Also return the names to keep."""
    names = None if labels is None or len(labels) < 2 else [*map(str, labels)]
    if names and known and names != known:
        if sorted(names) != sorted(known) or len(set(names)) < len(names):
            raise ValueError(f"y has the columns {names}, but the stream's are {known}.")
        values = values.take([names.index(name) for name in known], axis=-1)
    return values, known or names
