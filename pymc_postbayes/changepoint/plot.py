"""The plot of a series above its run lengths."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pymc_postbayes.core.plotting import plot_points
from pymc_postbayes.core.series import Series

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CELLS = 600, 150  # of the run-length image, across and up
_FAINTEST = 1e-4
_MOST_COLUMNS = 12


def plot_segmentation(
    series: Series,
    changes: np.ndarray,
    weights: np.ndarray,
    record: tuple[np.ndarray, np.ndarray],
    figure: "Figure | None",
) -> np.ndarray:
    import matplotlib.pyplot as plt  # slow to import, and only plots need it

    x, size = _positions(series.index), len(weights)
    rows, weights = series.values.reshape(size, -1), weights.reshape(size, -1)
    panels = min(rows.shape[1], _MOST_COLUMNS)
    figure = figure or plt.figure(figsize=(9, 2.2 * (panels + 1)), layout="constrained")
    axes = np.asarray(figure.subplots(panels + 1, sharex=True))
    for column, ax in enumerate(axes[:-1]):
        good = np.where(weights[:, column] >= 0.5, rows[:, column], np.nan)
        ax.plot(x, good, color="0.75", linewidth=0.7, zorder=0)
        plot_points(ax, np.asarray(x), rows[:, column], weights[:, column], rows[:0, column])
        ax.vlines(x[changes], 0, 1, transform=ax.get_xaxis_transform(), color="C0", linewidth=1.2)
        ax.set_ylabel("y" if series.columns is None else str(series.columns[column]))
    _plot_run_lengths(axes[-1], x, *record)
    axes[-1].set_xlabel(x.name or "")
    return axes


def _positions(index: pd.Index) -> pd.Index:
    """Return the index if it can serve as an axis, and otherwise 0, 1, 2, …."""
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex):
        return index.tz_localize(None)
    usable = index.dtype.kind in "iuf" and index.is_monotonic_increasing
    return index if usable else pd.RangeIndex(len(index))


def _plot_run_lengths(
    ax: "Axes", x: pd.Index, probabilities: np.ndarray, lengths: np.ndarray
) -> None:
    from matplotlib.colors import LogNorm

    t = np.arange(0, len(x), -(-len(x) // _CELLS[0]))
    column, slot = np.nonzero(probabilities[t] > _FAINTEST)
    length, mass = lengths[t[column], slot], probabilities[t[column], slot]
    height = -(-length.max() // _CELLS[1])
    image = np.zeros((length.max() // height + 2, len(t)))
    np.add.at(image, (length // height, column), mass)
    runs, norm = height * np.arange(len(image)), LogNorm(_FAINTEST, 1)
    mesh = ax.pcolormesh(np.asarray(x[t]), runs, image, norm=norm, cmap="Greys", rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label="probability")
    ax.set_ylabel("run length")
