"""From a user's series to a fit."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd

from pymc_postbayes import weights
from pymc_postbayes.core.inputs import as_floats, positive, zero_or_positive
from pymc_postbayes.core.series import Clock
from pymc_postbayes.gp.series import process
from pymc_postbayes.gp.series.grid import Grid, arrange, check_labels, read_sites
from pymc_postbayes.gp.series.matern import read_order
from pymc_postbayes.gp.series.peaks import smooth_peaks
from pymc_postbayes.gp.series.result import SeriesFit
from pymc_postbayes.gp.series.search import Hyperparameters, accommodate, has_pattern, search
from pymc_postbayes.kalman.algebra import Array

_LARGEST = 1e150  # values are cut here, so that their squares are finite


def fit_series(
    t: Any,
    y: Any,
    sites: Any = None,
    nu: float = 1.5,
    *,
    weight: Any = "auto",
    ls: Any = None,
    eta: float | None = None,
    sigma: float | None = None,
    ls_sites: Any = None,
    eta_sites: float | None = None,
    nu_sites: float | None = None,
    mean_func: float | None = None,
) -> SeriesFit:
    """Fit a robust Gaussian process to a series, in a time linear in its length.

    The kernel is eta² Matérn(t − t′), or with sites (eta² Matérn(t − t′) + eta_sites²) times
    Matérn(s − s′). With r an observation's distance from its centre, the posterior is that of an
    ordinary GP given y + 2σ² r / (c² + r²) with noise variance σ² (1 + r² / c²).

    Parameters
    ----------
    t : array_like
        Numbers, dates or durations, in any order, with any gaps and repeats.
    y : array_like
        One value for each time, or times × sites. NaN is missing.
    sites : array_like, optional
        Coordinates: a row for each column of y, or for each value if y is a vector. Each time
        costs the cube of the number of different sites.
    nu : {0.5, 1.5, 2.5}, default 1.5
        The smoothness in time.
    weight : "auto", "imq", pb.weights.IMQ or None
        "auto" centres each weight on what all other observations predict. "imq" is the published
        weight, centred on the filter's prediction, with c its standard deviation. An `IMQ` has a
        fixed centre and c. None gives an ordinary GP, fitted by maximum likelihood.
    ls, eta, sigma, ls_sites : float, optional
        The lengthscale, the standard deviations of f and of the noise, and the lengthscale of each
        coordinate. Those not given are fitted. With dates, `ls` is in days, or a timedelta.
    eta_sites : float, optional
        The standard deviation of a pattern over the sites that does not change. It is fitted if
        `eta` is and the sites' usual values differ, and is otherwise 0.
    nu_sites : {0.5, 1.5, 2.5}, optional
        The smoothness in space, by default `nu`.
    mean_func : float, optional
        The constant prior mean. By default it is the median of y.

    Returns
    -------
    SeriesFit
        With `predict`, `sample`, `weights`, `hyperparameters`, `plot` and `save`.

    Examples
    --------
    >>> t = np.linspace(0, 12, 200)
    >>> y = np.sin(t) + np.random.default_rng(1).normal(0, 0.1, 200)
    >>> y[[0, 90, 91]] += 5
    >>> fit = pb.gp.fit_series(t, y)
    >>> np.flatnonzero(fit.weights < 0.1)
    array([ 0, 90, 91])
    >>> mean, variance = fit.predict([np.pi / 2])
    >>> mean.round(1)
    array([1.])
    """
    orders = read_order(nu, "nu"), read_order(nu if nu_sites is None else nu_sites, "nu_sites")
    weighting = _read_weight(weight)
    values = np.atleast_1d(as_floats(y, "y"))
    check_labels(t, y, sites)
    clock, times = Clock.read(t, "The times")
    grid = arrange(times, values, None if sites is None else read_sites(sites))
    process.check_size(len(grid.times), grid.values.shape[1], orders[0])
    mean = float(np.nanmedian(values) if mean_func is None else _read_mean(mean_func))
    centred = np.clip(grid.values - mean, -_LARGEST, _LARGEST)
    grid = replace(grid, values=centred)

    if isinstance(ls, timedelta | np.timedelta64) and clock.kind != "numbers":
        ls = pd.Timedelta(ls) / pd.Timedelta(days=1)
    given = {"ls": ls, "eta": eta, "sigma": sigma}
    scalars = [np.nan if x is None else positive(x, name) for name, x in given.items()]
    scalars.append(_read_eta_sites(eta_sites, eta, grid))
    fixed = Hyperparameters.of(np.r_[scalars, _read_ls_sites(ls_sites, grid.sites)])
    found = search(grid, orders, fixed, is_robust=weighting != process.PLAIN)

    prior, gaps = found.process(grid.sites, orders), process.gaps_of(grid.times)
    if weighting == process.DEFAULT:
        smoothed = prior.recentre(gaps, centred)
        if (ls is None or eta is None) and (peaks := smooth_peaks(smoothed.left_out)).any():
            found = accommodate(grid, orders, fixed, smoothed.left_out, peaks)
            smoothed = found.process(grid.sites, orders).recentre(gaps, centred, peaks)
    elif isinstance(weight, weights.IMQ):
        judged = np.array([centred + mean - weight.centre, np.full(centred.shape, weight.c**2)])
        smoothed = prior.smooth(gaps, centred, weighting, judged)
    else:
        smoothed = prior.smooth(gaps, centred, weighting)
    return SeriesFit(grid, clock, orders, found, mean, weighting, smoothed, y)


def _read_weight(weight: Any) -> process.Weighting:
    if weight is None or isinstance(weight, weights.Constant):
        return process.PLAIN
    if isinstance(weight, str) and weight in ("auto", "imq"):
        return process.DEFAULT if weight == "auto" else process.PUBLISHED
    if isinstance(weight, weights.IMQ) and np.ndim(weight.centre) == np.ndim(weight.c) == 0:
        return process.PUBLISHED
    raise ValueError(
        'weight must be "auto", "imq", None, or pb.weights.IMQ with one centre and one c, not '
        f"{weight!r}."
    )


def _read_mean(mean: Any) -> float:
    value = as_floats(mean, "mean_func, a constant here,")
    if value.ndim or not np.isfinite(value):
        raise ValueError(
            f"mean_func must be one finite number, not {mean!r}. Subtract a trend from y."
        )
    return float(value)


def _read_eta_sites(given: Any, eta: Any, grid: Grid) -> float:
    if given is None:
        return np.nan if eta is None and has_pattern(grid) else 0.0
    if grid.values.shape[1] == 1:
        raise ValueError("eta_sites describes how sites differ, so it needs two or more of them.")
    return zero_or_positive(given, "eta_sites")


def _read_ls_sites(ls: Any, sites: Array | None) -> Array:
    width = 0 if sites is None else sites.shape[1]
    if ls is None:
        return np.full(width, np.nan)
    values = [positive(each, "ls_sites") for each in as_floats(ls, "ls_sites").ravel()]
    if width == 0 or len(values) not in (1, width):
        raise ValueError(
            f"ls_sites has {len(values)} value(s), but the sites have {width} coordinate(s)."
        )
    return np.resize(values, width)
