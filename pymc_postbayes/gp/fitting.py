"""The one call that fits a robust conjugate Gaussian process."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance

from pymc_postbayes.core.inputs import count, positive
from pymc_postbayes.gp.data import Data, response_scale
from pymc_postbayes.gp.estimate import TRAINING_ROWS, Estimator
from pymc_postbayes.gp.kernels import NAMED
from pymc_postbayes.gp.regression import RegressionFit, Setup, mean_at
from pymc_postbayes.gp.threads import threads_for
from pymc_postbayes.gp.training import Objective
from pymc_postbayes.gp.weighting import Weighting
from pymc_postbayes.graphs.walk import is_random
from pymc_postbayes.weights import IMQ

type Weight = Literal["auto", "imq"] | IMQ | None

_LARGEST_SQUARABLE = 1e150


def fit(
    X: Any,
    y: Any,
    kernel: Any = "expquad",
    inducing: Any = None,
    *,
    mean_func: Any = None,
    weight: Weight = "auto",
    outlier_share: float | None = None,
    objective: Objective | None = None,
    sigma: float | None = None,
    fixed: bool | str | Sequence[str] = (),
    jitter: float | None = None,
    random_seed: Any = 0,
) -> RegressionFit:
    """Fit a Gaussian process regression that outliers cannot move.

    The posterior is that of an ordinary GP given z = y − σ² ∂ log w²/∂y with noise variances
    σ⁴/(2w²), where w is each row's weight. By default a row is judged by how well the others
    predict it, and the hyperparameters are fitted to the rows that pass.

    Parameters
    ----------
    X : array_like or table
        One row for each observation, in any units. A vector is one input. Columns may hold dates.
    y : array_like
        The response. Rows where it is NaN are left out.
    kernel : str or pm.gp.cov kernel
        "expquad", "matern52", "matern32" or "matern12" has a lengthscale for each input. The
        numbers in a PyMC kernel are starting values, in the units of the data.
    inducing : int or array_like, optional
        For a sparse fit: how many inducing points to choose, or the points.
    mean_func : pm.gp.mean function or float, optional
        The prior mean, which is not fitted. By default it is the median of y, and a Linear or
        Polynomial term of the kernel is centred on the inputs and has an intercept.
    weight : "auto", "imq", pb.weights.IMQ or None
        "imq" is the published weight: centred on the prior mean, with a quantile as threshold.
        None gives an ordinary GP.
    outlier_share : float, optional
        With ``weight="imq"``, the share of rows beyond the threshold; 0.1 by default.
    objective : "evidence" or "loo", optional
        What the hyperparameters maximise: the marginal likelihood of the trusted rows, or their
        leave-one-out log score. The latter is the default for a dense fit with an IMQ weight.
    sigma : float, optional
        The standard deviation of the noise, if it is known.
    fixed : bool, str or sequence of str
        The hyperparameters of a PyMC kernel to leave as given, such as "period". True means all.
    jitter : float, optional
        A variance to add to the diagonal of the final kernel matrix, to reproduce other software.
    random_seed
        Chooses the inducing points of a sparse fit, and the rows that set its hyperparameters.

    Returns
    -------
    RegressionFit
        With `predict`, `sample`, `weights`, `hyperparameters`, `influence`, `plot` and `save`.

    Examples
    --------
    >>> x = np.linspace(0, 6, 60)
    >>> y = np.sin(x) + np.random.default_rng(1).normal(0, 0.05, 60)
    >>> y[[10, 40]] += 5
    >>> fit = pb.gp.fit(x, y)
    >>> np.flatnonzero(fit.weights < 0.5)
    array([10, 40])
    >>> mean, variance = fit.predict([np.pi / 2])
    >>> mean.round(1)
    array([1.])
    """
    data = Data.read(X, y)
    setup = set_up(data, kernel, mean_func, is_robust=weight is not None)
    setup = replace(setup, frees_trends=mean_func is None and not _holds_trends(fixed))
    weighting = fixed_weighting(weight, outlier_share, setup)
    objective = choose_objective(objective, weight, is_sparse=inducing is not None)
    estimator = Estimator(setup, weighting, objective, *_free_and_held(setup, sigma, fixed))
    jitter = None if jitter is None else positive(jitter, "jitter")
    if inducing is None:
        with threads_for(len(setup.y) ** 3):
            return RegressionFit(setup, *estimator.dense(), None, jitter)
    is_number, rng = isinstance(inducing, Real), np.random.default_rng(random_seed)
    points = count(inducing, "inducing") if is_number else data.columns.read(inducing, "inducing")
    size = points if isinstance(points, int) else len(points)
    with threads_for(min(len(setup.y), TRAINING_ROWS) * size**2):
        return RegressionFit(setup, *estimator.sparse(points, size, rng), jitter)


def set_up(data: Data, kernel: Any, mean_func: Any, is_robust: bool) -> Setup:
    X, y = data.X[data.observed], data.y[data.observed]
    if isinstance(mean_func, Real):
        mean_func = pm.gp.mean.Constant(float(mean_func))
    _check_prior(kernel, mean_func, X[:2])
    deviations = y - mean_at(mean_func, X)
    # The lower median is one of the values, so ties deviate from it by exactly zero.
    middle = float(np.quantile(deviations, 0.5, method="lower"))
    scale = response_scale(deviations - middle, middle)
    if not is_robust:
        if np.abs(deviations).max() > _LARGEST_SQUARABLE:
            raise ValueError(
                f"y has a value of size {np.abs(deviations).max():.3g}, whose square overflows. "
                "Remove it, or use the default weight, which rejects it."
            )
        middle, scale = float(deviations.mean()), float(deviations.std()) or scale
    return Setup(data, kernel, mean_func, middle if mean_func is None else 0.0, scale)


def _check_prior(kernel: Any, mean_func: Any, X: np.ndarray) -> None:
    if not (isinstance(kernel, BaseCovariance) or (isinstance(kernel, str) and kernel in NAMED)):
        raise ValueError(
            f"kernel must be one of {list(NAMED)} or an instance of a pm.gp.cov kernel, such as "
            f"pm.gp.cov.Matern52({X.shape[1]}, ls=1.0), not {kernel!r}."
        )
    if (width := getattr(kernel, "input_dim", X.shape[1])) != X.shape[1]:
        raise ValueError(f"The kernel's input_dim is {width}, but X has {X.shape[1]} column(s).")
    if not (mean_func is None or callable(mean_func)):
        raise ValueError(f"mean_func must be a pm.gp.mean function or a number, not {mean_func!r}.")
    for name, function in (("kernel", kernel), ("mean_func", mean_func)):
        if callable(function) and is_random(pt.as_tensor(function(X))):
            raise ValueError(
                f"The {name} holds random variables. Give `fit` numbers to start from, or put "
                "priors on hyperparameters with pb.gp.RCGP in a model block."
            )


def fixed_weighting(weight: Weight, outlier_share: float | None, setup: Setup) -> Weighting | None:
    """Return the weights in the scaled units, unless they are to follow the fit."""
    is_published, n = isinstance(weight, str) and weight == "imq", len(setup.y)
    if outlier_share is not None and not is_published:
        raise ValueError('outlier_share applies only to weight="imq". The default needs none.')
    if weight is None:
        return Weighting.fixed(0.0, np.inf, n)
    if is_published:
        return Weighting.fixed(0.0, _quantile_threshold(setup.y, outlier_share), n)
    if isinstance(weight, IMQ):
        observed = setup.data.observed
        if {np.shape(weight.centre), np.shape(weight.c)} - {(), observed.shape}:
            raise ValueError(f"IMQ's centre and c must be numbers, or {len(observed)} of each.")
        centre, c = (
            np.broadcast_to(x, observed.shape)[observed] for x in (weight.centre, weight.c)
        )
        return Weighting.fixed((centre - setup.baseline(setup.X)) / setup.scale, c / setup.scale, n)
    if isinstance(weight, str) and weight == "auto":
        return None
    raise ValueError(f'weight must be "auto", "imq", a pb.weights.IMQ or None, not {weight!r}.')


def _quantile_threshold(deviations: np.ndarray, share: float | None) -> float:
    share = 0.1 if share is None else positive(share, "outlier_share")
    if share >= 1:
        raise ValueError(f"outlier_share must be below 1, not {share}.")
    if threshold := float(np.quantile(np.abs(deviations), 1 - share)):
        return threshold
    raise ValueError(
        f'Over {1 - share:.0%} of y equals the prior mean, so weight="imq" has a threshold of '
        "zero. Use the default weight, or a pb.weights.IMQ with a threshold of your own."
    )


def choose_objective(objective: Objective | None, weight: Weight, is_sparse: bool) -> Objective:
    if objective is None:
        return "evidence" if is_sparse or weight in ("auto", None) else "loo"
    if objective not in ("evidence", "loo"):
        raise ValueError(f'objective must be "evidence" or "loo", not {objective!r}.')
    if is_sparse and objective == "loo":
        raise ValueError('A sparse fit maximises a bound on the evidence, and cannot use "loo".')
    return objective


def _holds_trends(fixed: bool | str | Sequence[str]) -> bool:
    """Tell whether the user holds numbers whose meaning would change with an intercept."""
    if isinstance(fixed, bool):
        return fixed
    names = [fixed] if isinstance(fixed, str) else fixed
    return any(name == "eta" or name.endswith("offset") for name in names)


def _free_and_held(
    setup: Setup, sigma: float | None, fixed: bool | str | Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return which entries of θ are fitted, and the values of the others."""
    kernel = setup.kernel
    if isinstance(fixed, bool):
        fixed = kernel.names if fixed else []
    wanted = {fixed} if isinstance(fixed, str) else set(fixed)
    if wanted and kernel.given is None:
        raise ValueError(
            "`fixed` needs values to hold. Give them in a PyMC kernel, such as "
            f"kernel=2.0**2 * pm.gp.cov.ExpQuad({setup.X.shape[1]}, ls=0.5)."
        )
    spellings = [{name, name.rpartition(".")[2]} for name in kernel.names]
    if unknown := wanted.difference(*spellings):
        raise ValueError(
            f"`fixed` has {sorted(unknown)}, but the kernel's hyperparameters are "
            f"{list(dict.fromkeys(kernel.names))}. To hold the noise, pass its value as `sigma`."
        )
    free = np.array([sigma is None, *(wanted.isdisjoint(each) for each in spellings)])
    free[1:] &= ~kernel.idle
    free[1] = not any(name.rpartition(".")[2] == "eta" for name in wanted)
    noise = 0.0 if sigma is None else 2 * np.log(positive(sigma, "sigma") / setup.scale)
    return free, np.r_[noise, np.zeros(len(kernel.names)) if kernel.given is None else kernel.given]
