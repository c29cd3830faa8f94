"""Choosing where to evaluate an expensive function next, when some evaluations are wrong."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from scipy.optimize import minimize
from scipy.special import erfcx, ndtr

from pymc_postbayes.core.inputs import as_floats, zero_or_positive
from pymc_postbayes.gp.data import Columns
from pymc_postbayes.gp.regression import RegressionFit
from pymc_postbayes.gp.result import Fit
from pymc_postbayes.gp.threads import threads_for

_CANDIDATES = 2048
_POLISHED = 4
_NUDGE = 1e-5


def ucb(fit: Fit, Xnew: Any, *, width: float = 2.0, maximize: bool = True) -> np.ndarray:
    """Return the upper confidence bound, mean + width × sd, of the function or of minus it.

    Examples
    --------
    >>> x = np.linspace(0, 6, 20)
    >>> bounds = pb.gp.ucb(pb.gp.fit(x, np.sin(x)), [1.5, 4.5])
    >>> bounds.round(2)
    array([ 1.  , -0.98])
    """
    return _bound(width, maximize)(*fit.predict(Xnew))


def expected_improvement(
    fit: Fit, Xnew: Any, *, margin: float = 0.0, maximize: bool = True
) -> np.ndarray:
    """Return sd (d Φ(d) + φ(d)), where d = (mean − best − margin) / sd.

    The best so far is the best posterior mean at the evaluated points. The best observation would
    be an outlier whenever there is a favourable one.

    Examples
    --------
    >>> x = np.array([0.0, 0.5, 1.0, 2.2, 2.7, 3.5, 4.0])
    >>> gains = pb.gp.expected_improvement(pb.gp.fit(x, np.sin(x)), [1.5, 3.8])
    >>> bool(gains[0] > 0.1 > gains[1])
    True
    """
    return np.exp(_log_improvement(fit, margin, maximize)(*fit.predict(Xnew)))


def suggest(
    fit: RegressionFit,
    bounds: Any,
    *,
    acquisition: Literal["ei", "ucb"] = "ei",
    maximize: bool = True,
    width: float = 2.0,
    margin: float = 0.0,
    random_seed: Any = None,
) -> np.ndarray:
    """Return the point of a box at which to evaluate next: one step of Bayesian optimisation.

    Parameters
    ----------
    fit : RegressionFit
        A fit to the evaluations so far.
    bounds : array_like or dict
        A (low, high) pair for each input, in their order or under their names.
    acquisition : "ei" or "ucb"
        Maximise `expected_improvement`, with its `margin`, or `ucb`, with its `width`.
    maximize : bool
        False seeks the function's minimum.

    Examples
    --------
    >>> x = np.linspace(0, 6, 15)
    >>> y = np.sin(x)
    >>> y[11] = 40.0  # a false record
    >>> pb.gp.suggest(pb.gp.fit(x, y), [(0, 6)], random_seed=1).round(1)
    array([1.6])
    """
    if acquisition not in ("ei", "ucb"):
        raise ValueError(f'acquisition must be "ei" or "ucb", not {acquisition!r}.')
    is_ucb = acquisition == "ucb"
    score = _bound(width, maximize) if is_ucb else _log_improvement(fit, margin, maximize)
    low, high = _box(bounds, fit.setup.data.columns).T
    rng, size = np.random.default_rng(random_seed), len(low)

    def loss(unit: np.ndarray) -> np.ndarray:
        return -score(*fit.moments(low + unit * (high - low))) / (fit.setup.scale if is_ucb else 1)

    def with_slope(unit: np.ndarray) -> tuple[float, np.ndarray]:
        values = loss(unit + _NUDGE * np.vstack([np.zeros(size), np.eye(size), -np.eye(size)]))
        return values[0], (values[1 : size + 1] - values[size + 1 :]) / (2 * _NUDGE)

    # Late in a search, all the promise lies close to the best point.
    leader = fit.setup.X[np.argmax(_sign(maximize) * fit.moments(fit.setup.X)[0])]
    steps = rng.normal(size=(_CANDIDATES // 8, size)) * 10 ** rng.uniform(
        -3, -1, (_CANDIDATES // 8, 1)
    )
    nearby = np.clip((leader - low) / (high - low) + steps, 0, 1)
    candidates = np.vstack([rng.random((_CANDIDATES, size)), nearby])
    with threads_for(len(fit.setup.X) ** 2):
        polished = [
            minimize(with_slope, start, jac=True, bounds=[(0, 1)] * size, options={"maxfun": 30})
            for start in candidates[np.argsort(loss(candidates))[:_POLISHED]]
        ]
    return np.clip(low + min(polished, key=lambda each: each.fun).x * (high - low), low, high)


type _Score = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of a mean and a variance


def _sign(maximize: bool) -> int:
    return 1 if maximize else -1


def _bound(width: float, maximize: bool) -> _Score:
    width = zero_or_positive(width, "width")
    return lambda mean, variance: _sign(maximize) * mean + width * np.sqrt(variance)


def _log_improvement(fit: Fit, margin: float, maximize: bool) -> _Score:
    """Work in logs, since the improvement underflows over most of a well-explored box."""
    observed = ~np.isnan(np.asarray(fit.weights))
    best = np.max(_sign(maximize) * fit.predict()[0][observed]) + zero_or_positive(margin, "margin")
    least_sd = 1e-6 * fit.hyperparameters["sigma"]

    def score(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        sd = np.maximum(np.sqrt(variance), least_sd)
        d = (_sign(maximize) * mean - best) / sd
        above, below = np.maximum(d, 0), np.clip(d, -1e5, 0)
        mills = np.sqrt(np.pi / 2) * erfcx(-below / np.sqrt(2))
        log_density = -(d**2 + np.log(2 * np.pi)) / 2
        ahead = np.log(above * ndtr(above) + np.exp(-(above**2) / 2) / np.sqrt(2 * np.pi))
        return np.log(sd) + np.where(d > 0, ahead, log_density + np.log1p(below * mills))

    return score


def _box(bounds: Any, columns: Columns) -> np.ndarray:
    size = len(columns.clocks)
    if isinstance(bounds, Mapping):
        if set(map(str, bounds)) != set(columns.names or ()):
            raise ValueError(
                f"bounds names {list(bounds)}, but the fit's inputs are named {columns.names}."
            )
        bounds = [bounds[name] for name in sorted(bounds, key=lambda x: columns.position(str(x)))]
    box = np.atleast_2d(as_floats(bounds, "bounds"))
    if box.shape != (size, 2) or not (np.isfinite(box).all() and (box[:, 0] < box[:, 1]).all()):
        raise ValueError(
            f"bounds must be {size} finite (low, high) pair(s), one for each input and with low "
            f"below high, not {box.tolist()}."
        )
    return box
