"""The plot that fitted curves share: a mean, its band, and the data shaded by weight."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BAND_PROBABILITY = 0.95
_FAR = 3.0  # a rejected point this many spans beyond the rest would flatten the curve
_REJECTED = 0.5


def axes(ax: "Axes | None") -> "Axes":
    """Return the user's axes, or those of a new figure."""
    import matplotlib.pyplot as plt  # slow to import, and only plots need it

    return plt.subplots(figsize=(8, 4), layout="constrained")[1] if ax is None else ax


def plot_band(
    x: Any,
    mean: np.ndarray,
    sd: np.ndarray,
    *,
    points: tuple[Any, np.ndarray, np.ndarray] | None = None,
    label: str = "mean",
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a mean with its 95% band, and `points` = (x, y, weight) from dark (1) to red (0).

    x may hold dates. Rejected points far off the scale become arrowheads at its edge.
    """
    ax, reach = axes(ax), ndtri((1 + _BAND_PROBABILITY) / 2) * sd
    (line,) = ax.plot(x, mean, label=label, zorder=3)
    band = f"{_BAND_PROBABILITY:.0%} interval"
    ax.fill_between(x, mean - reach, mean + reach, color=line.get_color(), alpha=0.25, label=band)
    if points is not None:
        at, y, weight = map(np.asarray, points)
        plot_points(ax, at, y, weight, np.concatenate([mean - reach, mean + reach]))
    if np.asarray(x).dtype.kind in "MO":  # dates, whose default labels overlap
        from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

        if isinstance(locator := ax.xaxis.get_major_locator(), AutoDateLocator):
            ax.xaxis.set_major_formatter(ConciseDateFormatter(locator, locator.tz))
    ax.legend(frameon=False)
    return ax


def plot_points(
    ax: "Axes", x: np.ndarray, y: np.ndarray, weight: np.ndarray, band: np.ndarray
) -> None:
    """Shade points by weight. The vertical scale spans the trusted ones and the band."""
    from matplotlib.colors import LinearSegmentedColormap

    trusted = np.concatenate([band, y[weight >= _REJECTED]])
    low, high = np.nanmin(trusted), np.nanmax(trusted)
    above, below = y > high + _FAR * (high - low), y < low - _FAR * (high - low)
    shown = ~(above | below | np.isnan(y))
    colours = LinearSegmentedColormap.from_list("weight", ["#d62728", "#f0a860", "#303030"])
    style: dict[str, Any] = {"cmap": colours, "vmin": 0, "vmax": 1, "linewidths": 0}
    size = float(np.clip(6000 / len(y), 2, 18))
    dots = ax.scatter(x[shown], y[shown], s=size, c=weight[shown], **style)
    edges = np.concatenate([trusted, y[shown]])
    for far, edge, marker in ((above, np.nanmax(edges), "^"), (below, np.nanmin(edges), "v")):
        if far.any():
            height = np.full(far.sum(), edge)
            ax.scatter(x[far], height, color=colours(0.0), marker=marker, label="off the scale")
    ax.figure.colorbar(dots, ax=ax, label="weight")
