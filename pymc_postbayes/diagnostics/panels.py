"""Grids of panels as ArviZ's `PlotCollection`, in which users' labels stay text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

OUTLIER_COLOUR, DATA_COLOUR = "#d62728", "#303030"


def panels(
    n_rows: int, n_columns: int, size: tuple[float, float], options: Mapping[str, Any]
) -> tuple[Any, np.ndarray]:
    """Return a collection and its grid of Matplotlib axes, each of about `size` inches."""
    from arviz_plots import PlotCollection  # with Matplotlib, it takes a second to import

    if options.get("backend", "matplotlib") != "matplotlib":
        raise ValueError('This plot is drawn only with backend="matplotlib".')
    figure = {"figsize": (size[0] * n_columns, size[1] * n_rows), "layout": "constrained"}
    grid = xr.Dataset({"panel": (("row", "column"), np.zeros((n_rows, n_columns)))})
    plot = PlotCollection.grid(
        grid.assign_coords(row=range(n_rows), column=range(n_columns)),
        rows=["row"],
        cols=["column"],
        **{
            **options,
            "backend": "matplotlib",
            "figure_kwargs": figure | options.get("figure_kwargs", {}),
        },
    )
    return plot, np.reshape(plot.viz["figure"].item().axes, (n_rows, n_columns))


def legend(ax: Any, handles: Sequence[Any], labels: Sequence[Any]) -> None:
    """Add a legend that keeps labels which begin with an underscore, as Matplotlib's would not."""
    made = ax.legend(handles, ["-"] * len(handles), frameon=False)
    for text, label in zip(made.get_texts(), labels, strict=True):
        text.set_text(str(label))


def as_text(plot: Any) -> Any:
    """Stop Matplotlib from reading a label with dollar signs as a formula."""
    figure = plot.viz["figure"].item()
    legends = [*figure.legends, *filter(None, (ax.get_legend() for ax in figure.axes))]
    texts = [text for each in legends for text in each.get_texts()]
    for ax in figure.axes:
        texts += [ax.title, ax.xaxis.label, ax.yaxis.label, *ax.texts]
    for text in texts:
        text.set_parse_math(False)
    return plot
