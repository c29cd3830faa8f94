"""Plots of parameters, weights and influence."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_base import rcParams

from pymc_postbayes.core.inputs import positive
from pymc_postbayes.diagnostics.compare import shared_posteriors
from pymc_postbayes.diagnostics.draws import check_fits, choose, for_each_fit
from pymc_postbayes.diagnostics.fitted import Fitted
from pymc_postbayes.diagnostics.influence import default_values, trace
from pymc_postbayes.diagnostics.outliers import THRESHOLD, robust_weights
from pymc_postbayes.diagnostics.panels import DATA_COLOUR, OUTLIER_COLOUR, as_text, legend, panels
from pymc_postbayes.diagnostics.table import label_text

_MAX_PANELS, _MAX_COLUMNS, _MAX_NAMED = 40, 4, 12


def plot_compare(
    fits: Mapping[str, xr.DataTree],
    *,
    model: pm.Model | None = None,
    var_names: str | Sequence[str] | None = None,
    **kwargs: Any,
) -> Any:
    """Plot each parameter's posterior density under several fits, one parameter to a panel.

    Parameters
    ----------
    fits, model, var_names
        As for `compare`. By default, the largest variables are left out until 40 panels suffice.
    **kwargs
        For ``arviz.plot_dist``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 100)
    ...     y = pm.Normal("y", mu, 1, observed=[4.0, 4.5, 5.0, 5.5, 6.0, 35.0])
    ...     fits = {"Bayes": pb.sample(loss=pb.LogLoss()), "WSM": pb.sample(loss=pb.WSM())}
    >>> plot = pb.plot_compare(fits)
    """
    from arviz_plots import plot_dist  # with Matplotlib, it takes a second to import

    posteriors = shared_posteriors(fits, model, var_names)
    first = next(iter(posteriors.values())).isel(chain=0, draw=0)
    names = list(first.data_vars)
    while var_names is None and len(names) > 1 and sum(first[n].size for n in names) > _MAX_PANELS:
        names.remove(max(names, key=lambda name: first[name].size))
    # Fits of unequal shape are padded with NaN, which a density plot skips.
    extent = {
        dim: max(each.sizes[dim] for each in posteriors.values()) for dim in ("chain", "draw")
    }
    trees = {}
    for name, draws in posteriors.items():
        padding = {dim: (0, size - draws.sizes[dim]) for dim, size in extent.items()}
        padded = draws[names].drop_vars(extent, errors="ignore").pad(padding)
        numbered = padded.assign_coords({dim: range(size) for dim, size in extent.items()})
        trees[str(name)] = xr.DataTree.from_dict({"posterior": numbered})
    hidden = dict.fromkeys(["credible_interval", "point_estimate", "point_estimate_text"], False)
    kwargs["visuals"] = hidden | kwargs.get("visuals", {})
    if (kwargs.get("backend") or rcParams["plot.backend"]) == "matplotlib":
        n_panels = sum(first[name].size for name in names)
        evenly = math.ceil(n_panels / math.ceil(n_panels / _MAX_COLUMNS))
        n_columns = min(n_panels, kwargs.setdefault("col_wrap", evenly))
        size = (2.8 * n_columns + 1.8, 2.4 * math.ceil(n_panels / n_columns))
        figure = {"figsize": size, "layout": "constrained"}
        kwargs["figure_kwargs"] = figure | kwargs.get("figure_kwargs", {})
    plot = plot_dist(trees, **kwargs)
    plot.add_legend("model", title="fit")
    return as_text(plot) if plot.backend == "matplotlib" else plot


def plot_weights(
    idata: xr.DataTree, *, var_name: str | None = None, threshold: float = THRESHOLD, **kwargs: Any
) -> Any:
    """Plot each row's robust weight, and name the rows that fall under a threshold.

    Parameters
    ----------
    idata, var_name, threshold
        As for `outliers`. By default, each observed variable with weights has a panel.
    **kwargs
        For ``arviz.PlotCollection.grid``, such as `figure_kwargs`.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> with pm.Model(coords={"site": list("abcdef")}):
    ...     mu = pm.Normal("mu", 0, 100)
    ...     y = pm.Normal("y", mu, 1, observed=[4.0, 4.5, 35.0, 5.0, 5.5, 6.0], dims="site")
    ...     plot = pb.plot_weights(pb.sample(loss=pb.WSM()))
    """
    weights, threshold = robust_weights(idata), positive(threshold, "threshold")
    names = [str(name) for name in weights]
    names = names if var_name is None else [choose(names, var_name)]
    plot, grid = panels(len(names), 1, (8, 3.2), kwargs)
    for ax, name in zip(grid[:, 0], names, strict=True):
        _draw_weights(ax, weights[name].to_series(), name, threshold)
    return as_text(plot)


def _draw_weights(ax: Any, weights: pd.Series, name: str, threshold: float) -> None:
    index, values = weights.index, weights.to_numpy()
    is_axis = index.nlevels == 1 and index.dtype.kind in "iufM"
    x = index.to_numpy() if is_axis else np.arange(len(index))
    is_low, size = values < threshold, float(np.clip(4000 / len(x), 2, 22))
    ax.axhline(threshold, color="0.6", linestyle="--", linewidth=1)
    for which, colour in ((~is_low, DATA_COLOUR), (is_low, OUTLIER_COLOUR)):
        ax.scatter(x[which], values[which], s=size, color=colour, linewidths=0, zorder=3)
    if is_low.sum() <= _MAX_NAMED:
        style = {"textcoords": "offset points", "ha": "center", "va": "bottom", "size": "small"}
        for row in np.flatnonzero(is_low):
            text = label_text(index[row])
            turn = 90 * (len(text) > 2)
            point = (x[row], values[row])
            ax.annotate(text, point, (0, 5), color=OUTLIER_COLOUR, rotation=turn, **style)
    dims = ", ".join(map(str, index.names))
    ax.set(
        ylim=(-0.04, 1.04),
        xlabel=dims if is_axis else f"position along {dims}",
        ylabel="robust weight",
        title=f"{name}: {is_low.sum()} of {weights.count()} rows under {threshold:g}",
    )
    if not is_axis or index.dtype.kind in "iu":
        ax.locator_params(axis="x", integer=True)


def plot_influence(
    fits: Mapping[str, xr.DataTree] | xr.DataTree,
    *,
    row: Any = None,
    values: Any = None,
    model: pm.Model | Mapping[str, pm.Model] | None = None,
    var_name: str | None = None,
    loss: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Plot how far each fit's posterior moves as one observation is dragged away.

    The vertical scale is that of √KL, so a quadratic curve is straight, and a bounded one is
    visible beside it.

    Parameters
    ----------
    fits, model, loss
        As for `compare`, or one fit.
    row, values, var_name
        As for `influence`. By default, the values are those of the sharpest fit.
    **kwargs
        For ``arviz.PlotCollection.grid``, such as `figure_kwargs`.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Flat("mu")
    ...     y = pm.Normal("y", mu, 1, observed=[4.0, 4.5, 5.0, 5.5, 6.0])
    ...     fits = {"Bayes": pb.sample(loss=pb.LogLoss()), "WSM": pb.sample(loss=pb.WSM())}
    ...     plot = pb.plot_influence(fits, values=[0, 3, 5, 7, 10])
    """
    fits = {"fit": fits} if isinstance(fits, xr.DataTree) else fits
    check_fits(fits)
    models, losses = for_each_fit(model, fits, "model"), for_each_fit(loss, fits, "loss")
    read = {name: Fitted.read(fit, models[name], losses[name]) for name, fit in fits.items()}
    if values is None:
        values = min((default_values(each, var_name, row) for each in read.values()), key=np.ptp)
    curves = [trace(each, var_name, row, values).sortby("value") for each in read.values()]

    plot, [[ax]] = panels(1, 1, (7, 4), kwargs)
    lines = [ax.plot(each["value"], each["kl"], marker=".")[0] for each in curves]
    seen = ax.axvline(curves[0].attrs["observed"], color="0.6", linestyle="--", linewidth=1)
    ax.set_yscale("function", functions=(lambda x: np.sqrt(np.abs(x)) * np.sign(x), np.square))
    top = 1.05 * max(float(each["kl"].max()) for each in curves) or 1.0
    decade = 10 ** np.floor(np.log10(top))
    ticks = [x for x in decade * np.array([0, 0.1, 0.5, 1, 2, 5]) if x <= top]
    ax.set_yticks(ticks, [f"{x:g}" for x in ticks])
    ax.set(
        ylim=(0, top),
        xlabel=f"value given to {curves[0].attrs['entry']}",
        ylabel="influence: KL divergence, nats",
    )
    legend(ax, [*lines, seen], [*fits, "observed"])
    return as_text(plot)
