"""Setting the parameters of several fits side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

import arviz as az
import pandas as pd
import pymc as pm
import xarray as xr

_MAX_PANELS = 40


def compare(
    fits: Mapping[str, xr.DataTree],
    *,
    model: pm.Model | None = None,
    var_names: str | Sequence[str] | None = None,
    ci_prob: float | None = None,
) -> pd.DataFrame:
    """Tabulate each parameter under several fits, which may differ in chains and draws.

    Parameters
    ----------
    fits : dict
        Results of ``pm.sample``, `sample` or `sample_bootstrap`, by name, the baseline first.
    model : pm.Model, optional
        If given, only its free variables are listed by default, and not its Deterministics.
    var_names : str or list of str, optional
        By default, the variables that all the fits have.
    ci_prob : float, optional
        The probability of the equal-tailed intervals. By default, ArviZ's ``stats.ci_prob``.

    Returns
    -------
    pandas.DataFrame
        A row for each parameter and fit, with the `mean`, the `sd`, the interval's ends, and
        `shift` = (mean − baseline's mean) / baseline's sd.

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 100)
    ...     y = pm.Normal("y", mu, 1, observed=[4.0, 4.5, 5.0, 5.5, 6.0, 35.0])
    ...     bayes = pb.sample(loss=pb.LogLoss(), random_seed=1)
    ...     robust = pb.sample(loss=pb.WSM(), random_seed=1)
    >>> table = pb.compare({"Bayes": bayes, "WSM": robust})
    >>> table.loc["mu", "mean"].round(1).to_dict()
    {'Bayes': 10.0, 'WSM': 5.0}
    """
    tables = {
        name: az.summary(draws, kind="stats", ci_kind="eti", ci_prob=ci_prob, round_to="none")
        for name, draws in _shared_posteriors(fits, model, var_names).items()
    }
    baseline = next(iter(tables.values()))
    for table in tables.values():
        table["shift"] = (table["mean"] - baseline["mean"]) / baseline["sd"]
    order = pd.MultiIndex.from_product([baseline.index, list(tables)], names=["parameter", "fit"])
    return pd.DataFrame(pd.concat(tables).swaplevel()).reindex(order)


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
    posteriors = _shared_posteriors(fits, model, var_names)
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
    plot = az.plot_dist(trees, **{**kwargs, "visuals": hidden | kwargs.get("visuals", {})})
    plot.add_legend("model", title="fit")
    return plot


def _shared_posteriors(
    fits: Mapping[str, xr.DataTree], model: pm.Model | None, var_names: str | Sequence[str] | None
) -> dict[str, xr.Dataset]:
    if not isinstance(fits, Mapping) or isinstance(fits, xr.DataTree) or not fits:
        raise TypeError('fits must be a dict of results by name, as in {"Bayes": a, "WSM": b}.')
    for name, fit in fits.items():
        if not isinstance(fit, xr.DataTree) or "posterior" not in fit.children:
            raise TypeError(
                f"The fit '{name}' is not a sampler's result: it has no posterior group."
            )
    posteriors = {name: fit["posterior"].to_dataset() for name, fit in fits.items()}
    first = next(iter(posteriors.values()))
    if var_names is not None:
        names = [var_names] if isinstance(var_names, str) else list(var_names)
    else:
        names = (
            [str(name) for name in first.data_vars]
            if model is None
            else [rv.name for rv in model.free_RVs]
        )
        names = [name for name in names if all(name in draws for draws in posteriors.values())]
    if not names:
        raise ValueError("The fits have no variable in common.")
    for label, draws in posteriors.items():
        for name in names:
            if name not in draws:
                raise ValueError(f"The fit '{label}' has no variable '{name}'.")
            found, expected = (
                each[name].isel(chain=0, draw=0, drop=True) for each in (draws, first)
            )
            if found.sizes != expected.sizes or any(
                set(found[dim].values) != set(expected[dim].values) for dim in found.dims
            ):
                raise ValueError(
                    f"'{name}' has other dims or coords in the fit '{label}' than in the first. "
                    "Leave it out with var_names."
                )
    return {label: draws[names] for label, draws in posteriors.items()}
