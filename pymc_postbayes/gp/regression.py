"""The result of `fit`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from pymc_postbayes.core.inputs import as_floats
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.gp import trees
from pymc_postbayes.gp.data import Columns, Data
from pymc_postbayes.gp.dense import DensePosterior
from pymc_postbayes.gp.kernels import Kernel, NamedKernel
from pymc_postbayes.gp.result import Curve, Fit
from pymc_postbayes.gp.sparse import SparsePosterior, chunks
from pymc_postbayes.gp.threads import threads_for
from pymc_postbayes.gp.user_kernel import UserKernel, with_intercept
from pymc_postbayes.gp.weighting import Weighting

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FARTHEST = 1e100  # in scales, so that squares stay finite
_PLOT_POINTS = 400
_CODE = "Python code"  # stands in a stored file for a function that must be passed again


@dataclass(frozen=True, eq=False)
class Setup:
    """The data and the prior. The response is modelled as mean(X) + offset + scale × a GP."""

    data: Data
    kernel_source: Any  # a name, or PyMC's object
    mean_source: Any | None
    offset: float
    scale: float
    frees_trends: bool = False  # whether the kernel's lines and polynomials get an intercept

    @cached_property
    def X(self) -> np.ndarray:
        return self.data.X[self.data.observed]

    @cached_property
    def y(self) -> np.ndarray:
        deviations = self.data.y[self.data.observed] - self.baseline(self.X)
        return np.clip(deviations, -_FARTHEST * self.scale, _FARTHEST * self.scale) / self.scale

    @cached_property
    def kernel(self) -> Kernel:
        source = self.kernel_source
        if isinstance(source, str):
            return NamedKernel(source, self.X, self.scale)
        source = with_intercept(source, self.X) if self.frees_trends else source
        return UserKernel(source, self.X, self.scale)

    def baseline(self, X: np.ndarray) -> np.ndarray:
        return self.offset + mean_at(self.mean_source, X)


def mean_at(mean_func: Any | None, X: np.ndarray) -> np.ndarray:
    if mean_func is None:
        return np.zeros(len(X))
    values = trees.number(pt.as_tensor(mean_func(X))).ravel()
    if len(values) not in (1, len(X)) or not np.isfinite(values).all():
        raise ValueError(
            f"mean_func must return one finite value for each of the {len(X)} rows, but it "
            f"returned {np.isfinite(values).sum()} finite values of {len(values)}."
        )
    return np.broadcast_to(values, len(X))


class RegressionFit(Fit):
    """A fitted robust conjugate GP, dense or sparse. `pb.gp.fit` makes one.

    Attributes
    ----------
    weights : ndarray or Series
        Each row's weight in [0, 1]: near 0 for an outlier, and NaN if y is missing.
    hyperparameters : dict
        In the units of the data: ``"sigma"``, ``"eta"``, ``"ls"`` and any others of the kernel.
    cov_func, mean_func
        The fitted prior, as PyMC's objects.
    inducing : ndarray or None
        The inducing points of a sparse fit.
    """

    family = "regression"

    def __init__(
        self,
        setup: Setup,
        theta: np.ndarray,
        weighting: Weighting,
        inducing: np.ndarray | None,
        jitter: float | None,
    ) -> None:
        self.setup, self.weighting, self.inducing, self._jitter = setup, weighting, inducing, jitter
        self._theta, self._noise = theta[1:], np.exp(theta[0])
        sigma = float(setup.scale * np.sqrt(self._noise))
        self.hyperparameters = {"sigma": sigma, **setup.kernel.describe(self._theta)}
        self.weights = setup.data.label(weighting.weights(setup.y))

        prior = setup.kernel, self._theta, setup.X
        z, noise = self._observations(weighting, setup.y)
        scaled_jitter = None if jitter is None else jitter / setup.scale**2
        self._posterior: DensePosterior | SparsePosterior = (
            DensePosterior(*prior, z, noise + (scaled_jitter or 0))
            if inducing is None
            else SparsePosterior(*prior, z, noise, inducing, scaled_jitter)
        )

    def __repr__(self) -> str:
        short = partial(np.array2string, formatter={"float": "{:.3g}".format})
        values = ", ".join(f"{k}={short(np.array(v))}" for k, v in self.hyperparameters.items())
        low = np.count_nonzero(self.weights < 0.5)
        return f"<GP fit to {len(self.setup.y)} rows, {low} with weight under 0.5: {values}>"

    @property
    def cov_func(self) -> Any:
        return self.setup.kernel.to_pymc(self._theta)

    @property
    def mean_func(self) -> Any:
        source = self.setup.mean_source
        return pm.gp.mean.Constant(self.setup.offset) if source is None else source

    def predict(
        self, Xnew: Any = None, *, pred_noise: bool = False, diag: bool = True, **where: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and variance at each new input, or at those of the data.

        With `pred_noise`, the variance is that of a new observation which is not an outlier.
        As in PyMC, ``diag=False`` gives the whole covariance matrix.
        """
        mean, variance = super().predict(Xnew, pred_noise=pred_noise, **where)
        return mean, variance if diag else self.covariance(Xnew, pred_noise=pred_noise)

    def covariance(self, Xnew: Any = None, *, pred_noise: bool = False) -> np.ndarray:
        """Return the posterior covariance matrix at the new inputs, or at those of the data."""
        covariance = self._joint(self._read(Xnew), 0)[1]
        return covariance + pred_noise * self.hyperparameters["sigma"] ** 2 * np.eye(
            len(covariance)
        )

    def plot(self, column: int | str = 0, **options: Any) -> "Axes":
        """Plot the mean and its 95% band along one input, and the data shaded by weight.

        The options are `pred_noise` and `ax`.
        """
        return super().plot(column=column, **options)

    def influence(self, row: int, values: Any) -> np.ndarray:
        """Return the posterior influence function: how far each other value of one y would move it.

        It is KL(posterior ‖ posterior with ``y[row]`` replaced), at the fitted hyperparameters,
        centres and thresholds. Only that row's latent value changes its marginal, from N(M, V) to
        N(M′, V′), so the divergence is ½ [V/V′ − 1 + log(V′/V) + (M − M′)²/V′].

        Parameters
        ----------
        row : int
            The row's position in the data.
        values : array_like
            Replacements for its response.

        Examples
        --------
        >>> x = np.linspace(0, 6, 40)
        >>> y = np.sin(x) + np.random.default_rng(1).normal(0, 0.1, 40)
        >>> bool(pb.gp.fit(x, y).influence(20, 1e6) < 1)
        True
        >>> bool(pb.gp.fit(x, y, weight=None).influence(20, 1e6) > 1e9)
        True
        """
        setup, observed = self.setup, self.setup.data.observed
        if not (isinstance(row, int | np.integer) and -len(observed) <= row < len(observed)):
            raise ValueError(f"row must be a position below {len(observed)}, not {row!r}.")
        if not observed[row]:
            raise ValueError(f"Row {row} has no response, and so no influence.")
        j = int(observed[:row].sum())
        others_mean, others_variance = self._posterior.leave_out(j)

        def marginal(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            z, noise = self._observations(self.weighting[j], y)
            gain = others_variance / (others_variance + noise)
            return others_mean + gain * (z - others_mean), gain * noise

        replaced = (as_floats(values, "values") - setup.baseline(setup.X[[j]])[0]) / setup.scale
        (mean, variance), (new_mean, new_variance) = marginal(setup.y[j]), marginal(replaced)
        ratio = variance / new_variance
        return (ratio - 1 - np.log(ratio) + (mean - new_mean) ** 2 / new_variance) / 2

    def _observations(self, weighting: Weighting, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = weighting.rows(y)
        return rows.y + self._noise * rows.shift, self._noise * rows.inflation

    def _read(self, Xnew: Any) -> np.ndarray:
        return self.setup.data.X if Xnew is None else self.setup.data.columns.read(Xnew, "Xnew")

    def _marginals(self, Xnew: Any) -> tuple[np.ndarray, np.ndarray]:  # type: ignore[override]
        return self.moments(self._read(Xnew))

    def moments(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the latent mean and variance at the rows of a float matrix, without any checks."""
        with threads_for(len(self._posterior.basis) ** 3):
            mean, variance = latent_moments(self.setup.kernel, self._theta, self._posterior, X)
        return self.setup.baseline(X) + self.setup.scale * mean, self.setup.scale**2 * variance

    def _joint(self, X: np.ndarray, draws: int) -> tuple[np.ndarray, np.ndarray]:
        kernel, basis = self.setup.kernel, self._posterior.basis
        floats = len(X) * (kernel.copies // 2 * (len(X) + len(basis)) + 3 * draws)
        what = f"The joint distribution at {len(X):,} points" + f", in {draws:,} draws," * (
            draws > 0
        )
        check_memory(floats, what, "Use fewer, or `predict` for each point's own variance.")
        mean, lost, kept = self._posterior.project(kernel.between(basis, X)(self._theta).values)
        covariance = kernel.between(X)(self._theta).values - lost.T @ lost + kept.T @ kept
        return self.setup.baseline(X) + self.setup.scale * mean, self.setup.scale**2 * covariance

    def _paths(  # type: ignore[override]
        self, Xnew: Any, size: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, Mapping[str, Any]]:
        mean, covariance = self._joint(self._read(Xnew), size)
        # The matrix is singular wherever points are close, so a Cholesky factor would not do.
        values, vectors = np.linalg.eigh(covariance)
        used = values > len(values) * np.finfo(float).eps * values[-1]
        root = vectors[:, used] * np.sqrt(values[used])
        index = self.setup.data.index if Xnew is None else getattr(Xnew, "index", None)
        is_flat = isinstance(index, pd.Index) and index.nlevels == 1 and len(index) == len(mean)
        labels = np.asarray(index) if is_flat else np.arange(len(mean))
        return mean + rng.standard_normal((size, used.sum())) @ root.T, {"point": labels}

    def _curve(self, column: int | str = 0) -> Curve:  # type: ignore[override]
        """Follow one input with the others at a central row, and move the data to that slice."""
        data = self.setup.data
        j = data.columns.position(column)
        x, centre = data.X[:, j], np.quantile(data.X, 0.5, axis=0, method="nearest")
        is_whole = (x == np.round(x)).all() and np.ptp(x) < 10 and len(centre) > 1
        grid = np.unique(x) if is_whole else np.linspace(x.min(), x.max(), _PLOT_POINTS)

        def along(values: np.ndarray) -> np.ndarray:
            return np.where(np.arange(len(centre)) == j, values[:, None], centre)

        y, y_label = data.y, data.y_name
        if len(centre) > 1:
            y = y - self.moments(data.X)[0] + self.moments(along(x))[0]
            y_label += ", other inputs at their medians"
        points = data.columns.values(j, x), y, np.asarray(self.weights)
        at = data.columns.values(j, grid)
        return Curve(at, *self.moments(along(grid)), points, data.columns.label(j), y_label)

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        setup, data, weighting = self.setup, self.setup.data, self.weighting
        metadata = {
            "kernel": _plain(setup.kernel_source),
            "mean_func": _plain(setup.mean_source),
            "columns": data.columns.to_plain(),
            "y_name": data.y_name,
            "offset": setup.offset,
            "scale": setup.scale,
            "frees_trends": setup.frees_trends,
            "k": weighting.k,
            "jitter": self._jitter,
            "hyperparameters": {k: np.array(v).tolist() for k, v in self.hyperparameters.items()},
        }
        arrays = {name: getattr(weighting, name) for name in ("centre", "threshold", "gain")}
        arrays |= {"X": data.X, "y": data.y}
        if self.inducing is not None:
            arrays["inducing"] = self.inducing
        if data.index is not None:
            labels = np.asarray(data.index)
            arrays["index"] = labels if labels.dtype != object else np.array([*map(str, labels)])
        return metadata, arrays

    @classmethod
    def _restore(cls, metadata: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        index = pd.Index(arrays["index"]) if "index" in arrays else None
        columns = Columns.from_plain(metadata["columns"])
        data = Data(columns, arrays["X"], arrays["y"], index, metadata["y_name"])
        sources = [_source(metadata[name], name) for name in ("kernel", "mean_func")]
        scaling = metadata["offset"], metadata["scale"]
        setup = Setup(data, sources[0], sources[1], *scaling, metadata.get("frees_trends", False))
        values = metadata["hyperparameters"]
        theta = np.r_[2 * np.log(values["sigma"] / setup.scale), setup.kernel.encode(values)]
        weighting = Weighting(arrays["centre"], arrays["threshold"], arrays["gain"], metadata["k"])
        return cls(setup, theta, weighting, arrays.get("inducing"), metadata["jitter"])


def latent_moments(
    kernel: Kernel, theta: np.ndarray, posterior: DensePosterior | SparsePosterior, X: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    mean, variance = np.empty((2, len(X)))
    for rows in chunks(len(X), len(posterior.basis)):
        mean[rows], lost, kept = posterior.project(
            kernel.between(posterior.basis, X[rows])(theta).values
        )
        variance[rows] = (
            kernel.diagonal(X[rows])(theta).values - (lost**2).sum(0) + (kept**2).sum(0)
        )
    return mean, np.maximum(variance, 0)


def _plain(source: Any) -> Any:
    with suppress(TypeError):
        return source if isinstance(source, str) else trees.to_plain(source)
    return _CODE


def _source(stored: Any, name: str) -> Any:
    if isinstance(stored, str) and stored == _CODE:
        raise ValueError(
            f"This fit's {name} holds Python code, which is not stored. Pass it again, as it was "
            f"given to `fit`: pb.gp.load(path, {name}=...)."
        )
    return trees.from_plain(stored)
