"""What every fitted Gaussian process offers, however it was computed."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import xarray as xr

from pymc_postbayes.core import stored
from pymc_postbayes.core.draws import as_datatree
from pymc_postbayes.core.inputs import count
from pymc_postbayes.core.plotting import plot_band

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_KIND = "Gaussian process fit"
_FORMAT = 1
_MODULES = {"regression": ".regression", "series": ".series.result"}  # by family


class Curve(NamedTuple):
    """The latent function along one input, and the data as (x, y, weight), ready to plot."""

    x: Any
    mean: np.ndarray
    variance: np.ndarray
    points: tuple[Any, np.ndarray, np.ndarray]
    x_label: str
    y_label: str


class Fit(ABC):
    """A fitted Gaussian process: the result of `fit` and of `fit_series`.

    Attributes
    ----------
    weights : array_like
        Each row's weight in [0, 1], labelled as y was: near 0 for an outlier, NaN if y is missing.
    hyperparameters : dict
        In the units of the data. ``"sigma"`` is the standard deviation of the noise.
    """

    family: ClassVar[str]  # names the subclass in stored files, so it must never change
    weights: Any
    hyperparameters: dict[str, Any]

    def predict(
        self, Xnew: Any = None, *, pred_noise: bool = False, **where: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and variance at each new input, or at those of the data.

        With `pred_noise`, the variance is that of a new observation which is not an outlier.
        """
        mean, variance = self._marginals(Xnew, **where)
        return mean, variance + self.hyperparameters["sigma"] ** 2 if pred_noise else variance

    def sample(
        self,
        Xnew: Any = None,
        draws: int = 1000,
        *,
        chains: int = 4,
        pred_noise: bool = False,
        random_seed: Any = None,
        **where: Any,
    ) -> xr.DataTree:
        """Return joint draws of the function as ``posterior["f"]``, and with `pred_noise` of "y".

        The draws are independent, and the hyperparameters stay at their fitted values.
        """
        draws, chains = count(draws, "draws"), count(chains, "chains")
        rng = np.random.default_rng(random_seed)
        f, coords = self._paths(Xnew, chains * draws, rng, **where)
        values = {"f": f}
        if pred_noise:
            values["y"] = rng.normal(f, self.hyperparameters["sigma"])
        dims = dict.fromkeys(values, tuple(coords))
        return as_datatree(values, chains=chains, dims=dims, coords=coords)

    def plot(self, *, pred_noise: bool = False, ax: "Axes | None" = None, **where: Any) -> "Axes":
        """Plot the mean, its 95% band, and the data shaded by weight."""
        curve = self._curve(**where)
        sd = np.sqrt(curve.variance + pred_noise * self.hyperparameters["sigma"] ** 2)
        ax = plot_band(curve.x, curve.mean, sd, points=curve.points, ax=ax)
        ax.set(xlabel=curve.x_label, ylabel=curve.y_label)
        return ax

    def save(self, path: stored.PathLike) -> None:
        """Write the fit, with its data, to a file that `pb.gp.load` opens in any later release."""
        metadata, arrays = self._state()
        stored.save(path, _KIND, _FORMAT, {"family": self.family, **metadata}, arrays)

    @abstractmethod
    def _marginals(self, Xnew: Any, **where: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance of the latent function. None means the data's inputs."""

    @abstractmethod
    def _paths(
        self, Xnew: Any, size: int, rng: np.random.Generator, **where: Any
    ) -> tuple[np.ndarray, Mapping[str, Any]]:
        """Return `size` joint draws along the first axis, and the other axes' coords in order."""

    @abstractmethod
    def _curve(self, **where: Any) -> Curve:
        """Return what `plot` draws."""

    @abstractmethod
    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the metadata, which must suit JSON, and the arrays that `_restore` needs."""

    @classmethod
    @abstractmethod
    def _restore(cls, metadata: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        """Rebuild a fit from what `_state` returned."""


def load(path: stored.PathLike, **functions: Any) -> Fit:
    """Open a fit that ``fit.save(path)`` wrote.

    Python code is not stored. If the `kernel` or `mean_func` held any, pass it again by that name.
    """
    file = stored.load(path, _KIND, _FORMAT)
    import_module(_MODULES[file.metadata["family"]], __package__)
    families = {subclass.family: subclass for subclass in Fit.__subclasses__()}
    return families[file.metadata["family"]]._restore(file.metadata | functions, file.arrays)
