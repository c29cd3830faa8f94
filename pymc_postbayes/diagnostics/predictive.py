"""Posterior predictive checks, with a column of panels for each fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import get_random_generator

from pymc_postbayes.diagnostics.draws import (
    check_fits,
    choose,
    for_each_fit,
    group,
    inferred_parameters,
    observed_array,
    read_theta,
    thinned,
    training_model,
)
from pymc_postbayes.diagnostics.panels import DATA_COLOUR, OUTLIER_COLOUR, as_text, legend, panels
from pymc_postbayes.diagnostics.replicates import replicate
from pymc_postbayes.diagnostics.summary import check_probability
from pymc_postbayes.model.observations import find_observations

_DRAWS, _FEWEST_DRAWS, _ENTRIES = 1000, 100, 2**23
_MAX_BINS, _MAX_ROWS = 50, 2000
_FAR = 3.0  # a value this many spans beyond the central 80% would squeeze the rest into one bin


def plot_predictive(
    fits: Mapping[str, xr.DataTree] | xr.DataTree,
    *,
    model: pm.Model | Mapping[str, pm.Model] | None = None,
    var_name: str | None = None,
    ci_prob: float | None = None,
    random_seed: Any = None,
    **kwargs: Any,
) -> Any:
    """Check each fit's predictions against the data, side by side and on shared scales.

    The upper panel is the data's histogram, with an interval for each bar under the fit. The lower
    one is each row's predictive interval and value, in order of the predictions. ArviZ's
    ``plot_ppc_dist`` would pool the fits. The predictions are simulated here.

    Parameters
    ----------
    fits, model, ci_prob
        As for `compare`, or one fit.
    var_name : str, optional
        The observed variable, if there are several.
    random_seed : optional
        As in ``pm.sample_posterior_predictive``.
    **kwargs
        For ``arviz.PlotCollection.grid``, such as `figure_kwargs`.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> with pm.Model():
    ...     mu, sigma = pm.Normal("mu", 0, 100), pm.HalfNormal("sigma", 50)
    ...     time = pm.Normal("time", mu, sigma, observed=pb.datasets.newcomb()["time"])
    ...     fits = {"Bayes": pb.sample(loss=pb.LogLoss()), "WSM": pb.sample(loss=pb.WSM())}
    ...     plot = pb.plot_predictive(fits)
    """
    fits = {"fit": fits} if isinstance(fits, xr.DataTree) else fits
    check_fits(fits)
    models, rng = for_each_fit(model, fits, "model"), get_random_generator(random_seed)
    ci_prob = check_probability(ci_prob)
    checks = [_simulate(fit, models[label], var_name, rng) for label, fit in fits.items()]
    name, y, _, simulated = checks[0]
    edges = _bins(y, np.all(y % 1 == 0) and np.all(simulated % 1 == 0))

    shared = {"sharey": "row"} | kwargs.get("figure_kwargs", {})
    plot, grid = panels(2, len(fits), (4.2, 3), kwargs | {"figure_kwargs": shared})
    for k, (label, (_, y, counts, simulated)) in enumerate(zip(fits, checks, strict=True)):
        handles = _draw_histogram(grid[0, k], y, counts, simulated, edges, ci_prob, f"C{k}")
        grid[0, k].set(title=str(label), xlabel=name)
        _draw_intervals(grid[1, k], y, counts, simulated, edges, ci_prob, f"C{k}")
        if not k:
            legend(grid[0, 0], handles, ["observed", f"{ci_prob:.0%} interval"])
    grid[0, 0].set_ylabel("rows")
    grid[1, 0].set_ylabel(name)
    return as_text(plot)


def _simulate(
    fit: xr.DataTree, model: pm.Model | None, var_name: str | None, rng: np.random.Generator
) -> tuple[str, np.ndarray, np.ndarray, np.ndarray]:
    """Return the variable's name, its values, their counts, and simulated sets of them."""
    model = training_model(fit, model)
    observations = {each.name: each for each in find_observations(model)}
    name, parameters = choose(list(observations), var_name), inferred_parameters(model)
    y = observed_array(model, observations[name]).values
    size = int(np.clip(_ENTRIES // y.size, _FEWEST_DRAWS, _DRAWS))
    theta = thinned(read_theta(fit, parameters), size)
    simulated = replicate(observations[name], parameters, theta, rng)
    counts = np.asarray(group(fit, "calibration").get(f"frequency_weights_{name}", 1.0))
    counts = np.broadcast_to(counts.T, y.T.shape).T
    is_used = ~np.isnan(y) & (counts > 0)
    return name, y[is_used], counts[is_used], simulated[:, is_used]


def _bins(y: np.ndarray, is_discrete: Any) -> np.ndarray:
    low, high = np.quantile(y, [0.1, 0.9], method="nearest")
    reach = _FAR * (high - low) or np.inf
    shown = y[(y >= low - reach) & (y <= high + reach)]
    margin = 0.15 * np.ptp(shown) or 1.0
    low, high = shown.min() - margin, shown.max() + margin
    n_bins = int(np.clip(3 * np.sqrt(len(y)), 10, _MAX_BINS))
    if not is_discrete:
        return np.linspace(low, high, n_bins + 1)
    low = max(np.ceil(low), min(shown.min(), 0))
    width = np.ceil((high - low + 1) / n_bins)
    return np.arange(low, np.floor(high) + width + 1, width) - 0.5


def _draw_histogram(
    ax: Any,
    y: np.ndarray,
    counts: np.ndarray,
    simulated: np.ndarray,
    edges: np.ndarray,
    ci_prob: float,
    colour: str,
) -> list[Any]:
    # The bins have one width. Values beyond them fall in two more, which are dropped.
    sets, width = np.vstack([y, simulated]), len(edges) + 1
    bins = np.clip(np.nan_to_num((sets - edges[0]) / (edges[1] - edges[0]) + 1), 0, width - 1)
    cells = bins.astype(int) + width * np.arange(len(sets))[:, None]
    bars = np.bincount(cells.ravel(), np.tile(counts, len(sets)), width * len(sets))
    bars = bars.reshape(len(sets), width)[:, 1:-1]
    low, high = np.quantile(bars[1:], _tails(ci_prob), axis=0)
    band = ax.stairs(high, edges, baseline=low, fill=True, color=colour, alpha=0.4)
    seen = ax.stairs(bars[0], edges, color=DATA_COLOUR, linewidth=1.3)
    if n_far := np.count_nonzero((y < edges[0]) | (y > edges[-1])):
        style = {"transform": ax.transAxes, "ha": "right", "color": OUTLIER_COLOUR, "size": "small"}
        ax.text(0.98, 0.5, f"{n_far} off the scale", **style)
    return [seen, band]


def _draw_intervals(
    ax: Any,
    y: np.ndarray,
    counts: np.ndarray,
    simulated: np.ndarray,
    edges: np.ndarray,
    ci_prob: float,
    colour: str,
) -> None:
    low, high = np.quantile(simulated, _tails(ci_prob), axis=0, method="nearest")
    is_inside = (low <= y) & (y <= high)
    coverage = np.average(is_inside, weights=counts)
    order = thinned(np.argsort(simulated.mean(axis=0)), _MAX_ROWS)
    y, is_inside, x = y[order], is_inside[order], np.arange(len(order))
    ax.fill_between(x, low[order], high[order], step="mid", color=colour, alpha=0.4, linewidth=0)
    size, shown = float(np.clip(2000 / len(y), 2, 16)), np.clip(y, edges[0], edges[-1])
    for which, marker in ((y == shown, "o"), (y > shown, "^"), (y < shown, "v")):
        colours = np.where(is_inside[which], DATA_COLOUR, OUTLIER_COLOUR)
        area = size if marker == "o" else 30
        ax.scatter(x[which], shown[which], s=area, c=colours, marker=marker, linewidths=0)
    margin = 0.05 * np.ptp(edges)
    ax.set(
        ylim=(edges[0] - margin, edges[-1] + margin),
        xticks=[],
        xlabel="rows, in order of prediction",
        title=f"{coverage:.0%} within their {ci_prob:.0%} intervals",
    )
    ax.title.set_size("medium")


def _tails(ci_prob: float) -> list[float]:
    return [(1 - ci_prob) / 2, (1 + ci_prob) / 2]
