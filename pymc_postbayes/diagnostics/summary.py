"""Means, sds and intervals of draws, with ArviZ's labels."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base import rcParams

from pymc_postbayes.diagnostics.draws import SAMPLE_DIMS
from pymc_postbayes.diagnostics.table import label_text


def as_matrix(draws: xr.Dataset) -> tuple[list[str], np.ndarray]:
    """Return a label for each entry of the variables, and their draws with shape (entry, draw)."""
    labels, rows = [], []
    for name, array in draws.data_vars.items():
        own = [dim for dim in array.dims if dim not in (*SAMPLE_DIMS, "sample")]
        entries = product(*(map(label_text, array.get_index(dim)) for dim in own))
        found = [f"{name}[{', '.join(entry)}]" if own else str(name) for entry in entries]
        labels += found
        rows += [array.transpose(*own, ...).values.reshape(len(found), -1)] if found else []
    return labels, np.vstack(rows).astype(float)


def summarise(
    draws: xr.Dataset, ci_prob: float | None, weights: np.ndarray | None = None
) -> pd.DataFrame:
    """Return the statistics of ``az.summary`` for each entry, for draws that may have weights."""
    ci_prob = check_probability(ci_prob)
    labels, x = as_matrix(draws)
    tails = [(1 - ci_prob) / 2, (1 + ci_prob) / 2]
    if weights is None:
        ends = np.quantile(x, tails, axis=1)
        weights = np.full(x.shape[1], 1 / x.shape[1])
    else:
        ends = np.quantile(x, tails, axis=1, weights=weights, method="inverted_cdf")
    mean = x[:, 0] + (x - x[:, :1]) @ weights  # exact for a constant
    with np.errstate(all="ignore"):
        sd = np.sqrt((x - mean[:, None]) ** 2 @ weights / (1 - weights @ weights))
    interval = f"eti{int(ci_prob * 100)}"
    columns = {"mean": mean, "sd": sd, f"{interval}_lb": ends[0], f"{interval}_ub": ends[1]}
    return pd.DataFrame(columns, labels)


def beside(tables: Mapping[Any, pd.DataFrame], baseline: Any, level: str) -> pd.DataFrame:
    """Interleave summaries by parameter, and add each mean's shift from the baseline's."""
    first = tables[baseline]
    parts = []
    for table in tables.values():
        table = table if table.index.equals(first.index) else table.reindex(first.index)
        parts.append(table.assign(shift=(table["mean"] - first["mean"]) / first["sd"]))
    order = np.arange(len(first) * len(parts)).reshape(len(parts), -1).T.ravel()
    keys = pd.Index(list(tables), tupleize_cols=False)
    index = pd.MultiIndex.from_product([first.index, keys], names=["parameter", level])
    return pd.concat(parts).iloc[order].set_axis(index)


def check_probability(ci_prob: Any) -> float:
    ci_prob = rcParams["stats.ci_prob"] if ci_prob is None else ci_prob
    if not 0 < ci_prob < 1:
        raise ValueError(f"ci_prob must lie between 0 and 1, not {ci_prob!r}.")
    return float(ci_prob)
