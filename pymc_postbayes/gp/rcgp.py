"""The robust conjugate GP inside a PyMC model, with priors on its hyperparameters."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.gp.cov import BaseCovariance, WhiteNoise
from pymc.gp.util import JITTER_DEFAULT
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise

from pymc_postbayes.core.inputs import as_floats, check_alignment
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.gp import fitting, trees
from pymc_postbayes.gp.data import Data
from pymc_postbayes.gp.regression import RegressionFit, Setup
from pymc_postbayes.gp.training import Objective
from pymc_postbayes.gp.weighting import Rows
from pymc_postbayes.graphs.program import evaluate
from pymc_postbayes.graphs.walk import is_constant, is_random, rebuild

_COPIES = 8  # of the covariance matrix, in a gradient
_PILOT_DENSE_ROWS = 2000
_JITTER_REACH = 10  # PyMC's jitter is kept for a response whose scale is at least 1 over this


@dataclass(frozen=True, eq=False)
class _Judged:
    """The rows that have a response, in the units of the data, with their weights settled."""

    data: Data
    X: np.ndarray
    y: np.ndarray
    rows: Rows
    weights: Any
    sigma: Any
    scale: float  # of the response
    rule: tuple[fitting.Weight, float | None]  # the weight and the share of outliers

    def jitter(self, given: float | None) -> float:
        """PyMC's default would swamp a response in small units, so it shrinks with them."""
        return JITTER_DEFAULT * min(_JITTER_REACH * self.scale, 1) ** 2 if given is None else given

    @property
    def variance(self) -> Any:
        """Each row's noise variance, were it not discounted."""
        variance = pt.broadcast_to(pt.as_tensor(self.sigma) ** 2, self.data.y.shape)
        return variance[np.flatnonzero(self.data.observed)]

    @property
    def z(self) -> Any:
        return self.rows.y + self.variance * self.rows.shift

    @property
    def noise(self) -> Any:
        return self.variance * self.rows.inflation


class RCGP(pm.gp.gp.Base):
    """A robust conjugate Gaussian process, used as ``pm.gp.Marginal`` is.

    Given its hyperparameters, it is an ordinary GP with pseudo-observations z = y − σ² ∂ log w²/∂y
    and noise variances σ⁴/(2w²). The weights w are settled when `marginal_likelihood` is called.

    Parameters
    ----------
    mean_func : pm.gp.mean function
    cov_func : pm.gp.cov kernel

    Attributes
    ----------
    weights : ndarray or Series
        After `marginal_likelihood`, each row's weight in [0, 1]: near 0 for an outlier.

    Examples
    --------
    >>> X = np.linspace(0, 6, 40)[:, None]
    >>> y = np.sin(X[:, 0]) + np.random.default_rng(1).normal(0, 0.1, 40)
    >>> y[7] = 30
    >>> with pm.Model():
    ...     ls, sigma = pm.LogNormal("ls"), pm.HalfNormal("sigma")
    ...     gp = pb.gp.RCGP(cov_func=pm.gp.cov.Matern52(1, ls))
    ...     _ = gp.marginal_likelihood("y", X, y, sigma)
    >>> np.flatnonzero(gp.weights < 0.5)
    array([7])
    """

    _judged: _Judged | None = None

    def __add__(self, other: Any) -> "RCGP":
        if not isinstance(other, RCGP):
            raise TypeError(f"An RCGP can be added only to another, not to {type(other).__name__}.")
        return RCGP(
            mean_func=self.mean_func + other.mean_func, cov_func=self.cov_func + other.cov_func
        )

    @property
    def weights(self) -> Any:
        return self._conditioned().weights

    def marginal_likelihood(
        self,
        name: str,
        X: Any,
        y: Any,
        sigma: Any,
        jitter: float | None = None,
        *,
        weight: fitting.Weight = "auto",
        outlier_share: float | None = None,
        objective: Objective | None = None,
    ) -> Variable:
        """Add y to the model, with the objective of the hyperparameters as its log density.

        Its predictive draws are those of an ordinary GP: new responses without outliers.

        `sigma` is the standard deviation of the noise: one value, or one for each row. `weight`,
        `outlier_share` and `objective` are as in `pb.gp.fit`. The default weights come from such
        a fit, with this kernel or with the default one, whichever predicts better.
        """
        objective = fitting.choose_objective(objective, weight, is_sparse=False)
        judged = self._judged = self._judge(X, y, sigma, weight, outlier_share)
        prior = self.cov_func(judged.X) + judged.jitter(jitter) * pt.eye(len(judged.y))
        K = prior + pt.diag(judged.noise)
        mean = self.mean_func(judged.X)
        if objective == "evidence":
            value = _evidence(judged, mean, K)
        else:
            value = _loo_score(judged, mean, K, is_weighted=weight == "auto")
        for data in (X, y):
            value = _unchanged(value, data, name)
        # A Potential would do for sampling, but PyMC would then distrust every predictive draw.
        return pm.CustomDist(
            name,
            pt.broadcast_to(mean, judged.y.shape),
            prior + pt.diag(judged.variance),
            value,
            dist=lambda mean, cov, _, size: pm.MvNormal.dist(mean, cov, size=size),
            logp=lambda y, mean, cov, value: _if_equal(value, y, judged.y, name),
            signature="(n),(n,n),()->(n)",
            observed=judged.y,
        )

    def conditional(
        self,
        name: str,
        Xnew: Any,
        pred_noise: bool = False,
        given: dict[str, Any] | None = None,
        jitter: float | None = None,
        **kwargs: Any,
    ) -> Variable:
        """Add the function's values at `Xnew` to the model, as an MvNormal.

        For one term of a sum, pass ``given={"gp": the_sum}``.
        """
        gp, Xnew, given, jitter = self._ordinary(Xnew, pred_noise, given, jitter)
        return gp.conditional(name, Xnew, given=given, jitter=jitter, **kwargs)

    def predict(
        self,
        Xnew: Any,
        point: dict[str, Any] | None = None,
        diag: bool = False,
        pred_noise: bool = False,
        given: dict[str, Any] | None = None,
        jitter: float | None = None,
        model: pm.Model | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the covariance, or with `diag` the variance, at one `point`."""
        gp, Xnew, given, jitter = self._ordinary(Xnew, pred_noise, given, jitter)
        n_new = 0 if is_random(pt.as_tensor(Xnew)) else len(_values(Xnew, "Xnew"))
        check_memory(
            _COPIES * n_new * (len(given["X"]) + (0 if diag else n_new)),
            f"Predicting at {n_new:,} points",
            "Use fewer at a time" + ("." if diag else ", or diag=True."),
        )
        # PyMC would add the jitter to this covariance too.
        mean, spread = gp.predict(Xnew, point or {}, diag, False, given, jitter, model)
        return mean, spread if diag or not pred_noise else spread - jitter * np.eye(len(mean))

    def _conditioned(self) -> _Judged:
        if self._judged is None:
            raise AttributeError(
                "This RCGP has no data. Call `marginal_likelihood` first or, if it is a term of a "
                'sum, pass given={"gp": the_sum}.'
            )
        return self._judged

    def _ordinary(
        self, Xnew: Any, pred_noise: bool, given: dict[str, Any] | None, jitter: float | None
    ) -> tuple[pm.gp.Marginal, Any, dict[str, Any], float]:
        """Return the ordinary GP, inputs, data and jitter that have this one's conditional."""
        given = given or {}
        whole = given.get("gp", self)
        judged = whole._judged
        if {"X", "y", "sigma"} <= given.keys():
            data = Data.read(_values(given["X"], "X"), _values(given["y"], "y"))
            if judged and _same(data, judged.data):
                judged = replace(judged, sigma=_noise_sd(given["sigma"], given["y"], data))
            else:
                rule = judged.rule if judged else ("auto", None)
                judged = whole._judge(given["X"], given["y"], given["sigma"], *rule)
        judged = judged or whole._conditioned()
        if pred_noise and judged.sigma.ndim > 0:
            raise ValueError("sigma differs by row, so the noise at new inputs is unknown.")
        kernel = self.cov_func + WhiteNoise(judged.sigma) if pred_noise else self.cov_func
        Xnew = Xnew if isinstance(Xnew, Variable) else judged.data.columns.read(Xnew, "Xnew")
        pseudo = {"X": judged.X, "y": judged.z, "sigma": pt.sqrt(judged.noise), "gp": whole}
        gp = pm.gp.Marginal(mean_func=self.mean_func, cov_func=kernel)
        return gp, Xnew, pseudo, judged.jitter(jitter)

    def _judge(
        self, X: Any, y: Any, sigma: Any, weight: fitting.Weight, outlier_share: float | None
    ) -> _Judged:
        data = Data.read(_values(X, "X"), _values(y, "y"))
        sigma = _noise_sd(sigma, y, data)
        what, advice = f"An RCGP on {len(data.y):,} rows", "Use pb.gp.fit with `inducing`."
        check_memory(_COPIES * len(data.y) ** 2, what, advice)
        setup = fitting.set_up(data, "expquad", lambda X: _at_start(self.mean_func(X)), True)
        weighting = fitting.fixed_weighting(weight, outlier_share, setup)
        if weighting is None:
            pilot = self._pilot(setup)
            setup, weighting = pilot.setup, pilot.weighting
        rows, baseline = weighting.rows(setup.y), setup.baseline(setup.X)
        rows = rows._replace(y=baseline + setup.scale * rows.y, shift=rows.shift / setup.scale)
        weights = data.label(weighting.weights(setup.y))
        y, rule = data.y[data.observed], (weight, outlier_share)
        return _Judged(data, setup.X, y, rows, weights, sigma, setup.scale, rule)

    def _pilot(self, setup: Setup) -> RegressionFit:
        data, level = setup.data, setup.scale * np.median(setup.y)
        kernel = trees.edited(
            self.cov_func, lambda _, __, x: _at_start(x) if isinstance(x, Variable) else x
        )

        def mean_func(X: np.ndarray) -> np.ndarray:
            return setup.baseline(X) + level

        inducing = None if len(data.y) <= _PILOT_DENSE_ROWS else 300
        pilots = [fitting.fit(data.X, data.y, inducing=inducing)]
        if not is_random(kernel(data.X[:2])):  # a function inside it may close over a variable
            pilots.append(fitting.fit(data.X, data.y, kernel, inducing, mean_func=mean_func))
        return min(pilots, key=_typical_loss)


def _typical_loss(pilot: RegressionFit) -> float:
    """Return a pilot's leave-one-out log loss, in which no row counts as worse than an outlier."""
    weighting, setup = pilot.weighting, pilot.setup
    variance = weighting.gain * pilot.hyperparameters["sigma"] ** 2
    squares = (setup.scale * (setup.y - weighting.centre)) ** 2
    return float(np.sum(np.log(variance) + np.minimum(squares / variance, 16)))


def _evidence(judged: _Judged, mean: Any, K: Any) -> Any:
    """Return the log marginal likelihood, in which a row counts as much as it is trusted."""
    rows = judged.rows
    absent = (1 - rows.trust) * pt.log(2 * np.pi * judged.variance) + np.log(rows.inflation)
    return pm.logp(pm.MvNormal.dist(mean, K), rows.y) + absent.sum() / 2


def _loo_score(judged: _Judged, mean: Any, K: Any, is_weighted: bool) -> Any:
    root = pt.linalg.cholesky(K)
    whiten = pt.linalg.solve_triangular(root, np.eye(len(judged.y)), lower=True)
    precision = (whiten**2).sum(axis=0)
    centre = judged.z - whiten.T @ (whiten @ (judged.z - mean)) / precision
    variance = 1 / precision - judged.noise + judged.variance
    y, counts = (judged.rows.y, judged.rows.trust) if is_weighted else (judged.y, 1.0)
    return (counts * pm.logp(pm.Normal.dist(centre, pt.sqrt(variance)), y)).sum()


def _at_start(graph: Any) -> np.ndarray:
    """Evaluate a graph with the model's variables where a sampler would start them."""
    graph = pt.as_tensor(graph)
    free = pm.modelcontext(None).free_RVs
    used = set(ancestors([graph], blockers=free)).intersection(free)
    starts = {rv: pt.constant(_at_start(support_point(rv)).astype(rv.dtype)) for rv in used}
    return evaluate(rebuild([graph], starts)[0])


def _values(data: Any, name: str) -> Any:
    if not isinstance(data, Variable):
        return data
    if is_random(data):
        raise ValueError(f"{name} depends on random variables, but RCGP needs it to be data.")
    return evaluate(data)


def _noise_sd(sigma: Any, y: Any, data: Data) -> Any:
    if isinstance(sigma, BaseCovariance) and not isinstance(sigma, WhiteNoise):
        raise TypeError(
            "sigma must be a standard deviation, since rows are weighted one by one. Add "
            "correlated noise to cov_func."
        )
    sigma = sigma.sigma if isinstance(sigma, WhiteNoise) else sigma
    if isinstance(sigma, Variable):
        return sigma
    check_alignment(y=y, sigma=sigma)
    values = as_floats(sigma, "sigma").squeeze()
    if values.shape not in ((), data.y.shape):
        raise ValueError(
            f"sigma must be one number, or one for each of the {len(data.y)} rows, but its shape "
            f"is {values.shape}."
        )
    used = np.broadcast_to(values, data.y.shape)[data.observed]
    if not np.all((used > 0) & (used < np.inf)):
        raise ValueError("sigma must be positive and finite in every row that has a response.")
    return pt.constant(values)


def _same(one: Data, other: Data) -> bool:
    return np.array_equal(one.X, other.X) and np.array_equal(one.y, other.y, equal_nan=True)


def _unchanged(value: Any, data: Any, name: str) -> Any:
    """Make the objective fail, and not use stale weights, once `pm.set_data` changes its data."""
    if not isinstance(data, Variable) or is_constant(data):
        return value
    return _if_equal(value, data, evaluate(data).ravel().copy(), name)


def _if_equal(value: Any, data: Any, seen: np.ndarray, name: str) -> Any:
    message = f"The data of '{name}' have changed since its weights were set. Build it again."
    is_same = (
        pt.eq(data.size, len(seen))
        & pt.eq(data.ravel()[pt.arange(len(seen)) % data.size], seen).all()
    )
    return CheckAndRaise(ValueError, message)(value, is_same)
