"""A fitted series: predictions and joint draws at any times and sites."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.series import Clock, as_times
from pymc_postbayes.gp.result import Curve, Fit
from pymc_postbayes.gp.series import matern
from pymc_postbayes.gp.series.grid import Grid, read_sites
from pymc_postbayes.gp.series.kernels import RESIDUAL, VARIANCE
from pymc_postbayes.gp.series.paths import draw_paths
from pymc_postbayes.gp.series.process import Smoothed, Weighting, check_size, gaps_of
from pymc_postbayes.gp.series.search import Hyperparameters
from pymc_postbayes.kalman.algebra import Array

_CURVE_POINTS = 2000
_ETA_SITES = 3  # its place among the hyperparameters, which a stored file keeps apart


class SeriesFit(Fit):
    """The result of `fit_series`.

    `predict`, `sample` and `plot` take new times in place of `Xnew`. After a fit with sites,
    `predict` and `sample` return times × sites, at the fitted sites or at new ``sites=``, and
    `plot` takes the position of a ``site=``. With neither times nor sites, `predict` is laid out
    as y was.

    Attributes
    ----------
    hyperparameters : dict
        The lengthscale ``"ls"``, in days if the times are dates; the standard deviations ``"eta"``
        of f and ``"sigma"`` of the noise; the prior ``"mean"``; and with sites
        ``"ls_sites"`` and ``"eta_sites"``.
    sites : ndarray or None
        The fitted sites, in the order of the predictions.
    """

    family = "series"

    def __init__(
        self,
        grid: Grid,
        clock: Clock,
        orders: tuple[int, int],
        found: Hyperparameters,
        mean: float,
        weighting: Weighting,
        smoothed: Smoothed,
        labels: Any = None,
    ) -> None:
        """`grid` holds the data less `mean`, and `labels` is y as it was given."""
        self._grid, self._clock, self._orders, self._found = grid, clock, orders, found
        self._mean, self._weighting, self._smoothed, self._labels = (
            mean,
            weighting,
            smoothed,
            labels,
        )
        self._process, self.sites = found.process(grid.sites, orders), grid.sites
        self.hyperparameters = {
            name: float(getattr(found, name)) for name in ("sigma", "eta", "ls")
        }
        self.hyperparameters["mean"] = mean
        if grid.sites is not None:
            self.hyperparameters["ls_sites"] = found.ls_sites.copy()
            self.hyperparameters["eta_sites"] = float(found.eta_sites)

    def __repr__(self) -> str:
        shown = (
            f"{k}={np.round(v, 12)}" if np.ndim(v) else f"{k}={v:.4g}"
            for k, v in self.hyperparameters.items()
        )
        return f"<SeriesFit: Matérn {self._orders[0] - 0.5}, {', '.join(shown)}>"

    @cached_property
    def weights(self) -> Any:
        u, y = self._grid.gather(self._weighting.weights(self._smoothed.judged)), self._labels
        if isinstance(y, xr.DataArray):
            return xr.DataArray(u.reshape(y.shape), y.coords, y.dims, "weight")
        if isinstance(y, pd.DataFrame) and u.ndim == 2:
            return pd.DataFrame(u, y.index, y.columns)
        return (
            pd.Series(u, y.index, name="weight") if isinstance(y, pd.Series | pd.DataFrame) else u
        )

    def _marginals(self, Xnew: Any, **where: Any) -> tuple[Array, Array]:
        kriging, smoothed = self._kriging(**where), self._smoothed
        if Xnew is None and kriging is None:
            variances = np.maximum(np.diagonal(smoothed.covs, axis1=1, axis2=2), 0)
            return self._grid.gather(smoothed.means) + self._mean, self._grid.gather(variances)
        gaps, y, judged, steps = self._with_times(self._times(Xnew))
        smoothed = self._process.smooth(gaps, y, self._weighting, judged)
        means, covs = smoothed.means[steps], smoothed.covs[steps]
        if kriging is None:
            variances = np.diagonal(covs, axis1=1, axis2=2)
        else:
            A, cross = kriging[1:]
            check_memory(2 * len(steps) * A.size, "Predicting there", "Ask for fewer at a time.")
            unexplained = self._found.variance * (1 - np.sum(A * cross, axis=0))
            means, variances = means @ A, np.sum(A * (covs @ A), axis=1) + unexplained
        shape = (-1,) if self.sites is None else means.shape
        return means.reshape(shape) + self._mean, np.maximum(variances, 0).reshape(shape)

    def _paths(
        self, Xnew: Any, size: int, rng: np.random.Generator, **where: Any
    ) -> tuple[Array, Mapping[str, Any]]:
        kriging, times = self._kriging(**where), self._times(Xnew)
        f = draw_paths(self._process, self._weighting, *self._with_times(times), size, rng)
        if kriging is not None:
            # What the fitted sites leave unexplained is independent of the data.
            sites, A, cross = kriging
            check_memory(
                len(sites) * (3 * len(sites) + 5 * size * len(times)),
                "Drawing there",
                "Ask for fewer.",
            )
            K = matern.correlation(sites, sites, self._orders[1], self._found.ls_sites)
            values, vectors = np.linalg.eigh(K - A.T @ cross)
            root = self._found.eta * vectors * np.sqrt(np.maximum(values, 0))
            distinct, steps = np.unique(times, return_inverse=True)
            y, unit = np.full((len(distinct), 1), np.nan), replace(self._process, K=np.ones((1, 1)))
            prior = draw_paths(
                unit,
                self._weighting,
                gaps_of(distinct),
                y,
                np.array([y, y]),
                steps,
                size * len(K),
                rng,
            )
            f = f @ A + prior.reshape(size, len(K), -1).mT @ root.T
        coords = {
            "time": self._clock.labels(times) if Xnew is None else as_times(Xnew, "The times")
        }
        if self.sites is None:
            return f[:, :, 0] + self._mean, coords
        return f + self._mean, coords | {"site": np.arange(f.shape[2])}

    def _curve(self, **where: Any) -> Curve:
        site, grid = where.pop("site", 0), self._grid
        if where or site not in range(grid.values.shape[1]):
            raise ValueError(
                f"plot takes a site from 0 to {grid.values.shape[1] - 1}, and no more."
            )
        x = np.linspace(grid.times[0], grid.times[-1], _CURVE_POINTS)
        x = np.union1d(x, grid.times[:: len(grid.times) // _CURVE_POINTS + 1])
        mean, variance = (
            each.reshape(len(x), -1)[:, site] for each in self._marginals(self._clock.labels(x))
        )
        u = self._weighting.weights(self._smoothed.judged)[:, site]
        points = self._clock.labels(grid.times), grid.values[:, site] + self._mean, u
        label = "y" if self.sites is None else f"site {site}"
        return Curve(self._clock.labels(x), mean, variance, points, "time", label)

    def _times(self, Xnew: Any) -> Array:
        grid = self._grid
        if Xnew is not None:
            return self._clock.numbers(Xnew, "The new times")
        if grid.sites is not None and len(grid.shape) == 1:
            return np.unique(grid.times)
        on_grid = np.broadcast_to(grid.times[:, None], grid.values.shape)
        return grid.gather(on_grid).reshape(grid.shape[0], -1)[:, 0]

    def _with_times(self, times: Array) -> tuple[Array, Array, Array, Array]:
        """Add empty steps for new times. Return the gaps, y, its verdicts, and each time's step."""
        known = self._grid.times
        check_size(len(known) + len(times), len(self._process.K), self._process.blocks)
        new = np.unique(times)
        where = np.searchsorted(known, new)
        is_new = known[np.minimum(where, len(known) - 1)] != new
        merged = np.insert(known, where[is_new], new[is_new])
        y = np.insert(self._grid.values, where[is_new], np.nan, axis=0)
        judged = np.insert(self._smoothed.judged, where[is_new], np.nan, axis=1)
        return gaps_of(merged), y, judged, np.searchsorted(merged, times)

    def _kriging(self, sites: Any = None) -> tuple[Array, Array, Array] | None:
        """Return new sites, and their regression on, and correlation with, the fitted ones."""
        if sites is None:
            return None
        if self.sites is None:
            raise ValueError("This fit has no sites, so it cannot predict at any.")
        new, width = read_sites(sites), self.sites.shape[1]
        new = new.T if np.ndim(sites) == 1 and len(new) == width else new
        if new.shape[1] != width:
            raise ValueError(f"sites has {new.shape[1]} coordinate(s), but the fit had {width}.")
        check_memory(6 * len(self.sites) * len(new), "Predicting there", "Ask for fewer sites.")
        cross = matern.correlation(self.sites, new, self._orders[1], self._found.ls_sites)
        K = self._process.K / self._found.eta**2
        return new, np.linalg.lstsq(K, cross, rcond=1e-12)[0], cross

    def _state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        metadata = {
            "clock": asdict(self._clock),
            "orders": self._orders,
            "mean": self._mean,
            "shape": self._grid.shape,
            "guard": self._weighting.guard,
            "eta_sites": float(self._found.eta_sites),
        }
        arrays = {name: getattr(self._grid, name) for name in ("times", "values", "sites", "cells")}
        arrays["hyperparameters"] = np.delete(self._found.vector, _ETA_SITES)
        arrays["kappa"] = np.array(self._weighting.kappa)
        arrays |= {
            "residual": self._smoothed.judged[RESIDUAL],
            "variance": self._smoothed.judged[VARIANCE],
        }
        return metadata, {name: x for name, x in arrays.items() if x is not None}

    @classmethod
    def _restore(cls, metadata: dict[str, Any], arrays: dict[str, Array]) -> Self:
        grid = Grid(
            arrays["times"],
            arrays["values"],
            arrays.get("sites"),
            arrays.get("cells"),
            tuple(metadata["shape"]),
        )
        vector = np.insert(arrays["hyperparameters"], _ETA_SITES, metadata.get("eta_sites", 0.0))
        found, orders = Hyperparameters.of(vector), tuple(metadata["orders"])
        weighting = Weighting(float(arrays["kappa"]), metadata["guard"])
        judged = np.array([arrays["residual"], arrays["variance"]])
        process = found.process(grid.sites, orders)
        smoothed = process.smooth(gaps_of(grid.times), grid.values, weighting, judged)
        return cls(
            grid, Clock(**metadata["clock"]), orders, found, metadata["mean"], weighting, smoothed
        )
