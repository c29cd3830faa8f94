"""The ensemble filter, for large states and for simulators that have no derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_postbayes.core.inputs import as_floats, count, positive
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.kalman import forward, weighing
from pymc_postbayes.kalman.algebra import Array
from pymc_postbayes.kalman.labels import moments, read_observations, verdicts
from pymc_postbayes.kalman.model import read_names
from pymc_postbayes.kalman.rules import Rule, read_rule
from pymc_postbayes.kalman.run import Run
from pymc_postbayes.kalman.scatter import warn_if_understated
from pymc_postbayes.kalman.system import System, numbers, read
from pymc_postbayes.weights import Masked


class Ensemble:
    """A nonlinear state-space model, filtered by moving an ensemble of simulated states.

        x_t = f(x_{t−1}) + N(0, Q),     y_t = h(x_t) + N(0, R)

    Parameters
    ----------
    f : callable
        Maps a NumPy array of members × n to the next one. It may be random.
    h : callable or array_like
        Maps members × n to members × d, or is the matrix H.
    Q, R, m0, P0, states
        As for `StateSpace`. m0 has one entry for each state.
    members : int, default 100
    inflation : float, default 1
        Multiplies the predicted covariance, to offset the sampling error of a small ensemble.
    taper : pair of array_like, optional
        Correlations, n × d and d × d, that multiply the ensemble's covariances of states with
        sensors and among sensors. With fewer members than states the filter needs them.
    takes_step : bool, default False
        Whether f and h take the step's position as a second argument.

    Examples
    --------
    >>> model = pb.kalman.Ensemble(f=np.tanh, h=1, Q=0.1, R=0.1, m0=[0, 0], P0=1)
    >>> model.filter([[0.3, 0.1], [0.2, 50.0]], random_seed=1).sensor_weight.values.round(2)
    array([[1., 1.],
           [1., 0.]])
    """

    def __init__(
        self,
        *,
        f: Callable[..., Any],
        h: Any,
        Q: Any,
        R: Any,
        m0: Any,
        P0: Any,
        members: int = 100,
        inflation: float = 1.0,
        taper: tuple[Any, Any] | None = None,
        states: Sequence[str] | None = None,
        takes_step: bool = False,
    ) -> None:
        self._m0, self._takes_step = numbers(m0, "m0").ravel(), takes_step
        n = self.n_states = len(self._m0)
        self.members, self.inflation = count(members, "members"), positive(inflation, "inflation")
        if self.members < 2:
            raise ValueError("An ensemble needs at least 2 members to have a covariance.")
        if callable(h):
            d = self._call(h, "h", np.tile(self._m0, (2, 1)), 0).shape[1]
        else:
            d = (n, 1, *np.shape(h)[-2:-1] * 2)[min(np.ndim(h), 2)]
            h = read(h, "H", n, d)
        self._f, self._h, self.n_sensors, self._R = f, h, d, read(R, "R", n, d)
        self._start, self._drift = _read_root(P0, "P0", n), _read_root(Q, "Q", n)
        self._tapers = (1.0, 1.0) if taper is None else [numbers(x, "taper") for x in taper]
        if taper is not None and (found := [*map(np.shape, self._tapers)]) != [(n, d), (d, d)]:
            raise ValueError(f"taper must be a pair of shapes {(n, d)} and {(d, d)}, not {found}.")
        self.states = read_names(states, n)

    def filter(
        self,
        y: Any,
        weight: Any = "auto",
        *,
        per_sensor: bool = False,
        reset_after: Any = "auto",
        random_seed: Any = None,
    ) -> xr.Dataset:
        """Return the ensemble's moments after each observation.

        The arguments and the result are those of ``StateSpace.filter``, with the states' variances
        `state_var` in place of their covariance. `weight` may also be `pb.weights.Masked`.
        """
        n, d, rng = self.n_states, self.n_sensors, np.random.default_rng(random_seed)
        data = read_observations(y, d)
        series, steps = data.values.shape[:2]
        H = self._R[:1] if callable(self._h) else self._h
        once = self._start
        System(once, H, self._drift, self._R, once, once).check_length(steps)
        masked = weight if isinstance(weight, Masked) else None
        rule = read_rule(None if masked else weight, per_sensor, reset_after, d)
        check_memory(
            series * steps * (2 * n + 3 * d) + 6 * self.members * (n + d) + 3 * n * d + 36 * d * d,
            f"Filtering {n} states with {self.members:,} members",
            "Use fewer members or steps.",
        )
        run = Run.empty(series, steps, 0, d)
        means, variances = np.empty((2, series, steps, n))
        roots = self._start, self._drift, _root(self._R)
        for s in range(series):
            judge = _Judge(d, rule)
            X = self._m0 + _noise(roots[0], 0, self.members, rng)
            for t, observed in enumerate(data.values[s]):
                X = self._call(self._f, "f", X, t, n) + _noise(roots[1], t, self.members, rng)
                X = _spread(X, self.inflation)
                X = self._absorb(
                    X, observed, t, _noise(roots[2], t, len(X), rng), judge, masked, rng
                )
                mean = means[s, t] = _mean(X)
                variances[s, t] = np.square(X - mean).sum(axis=0) / (len(X) - 1)
                run.by_sensor[:, s, t] = judge.run.by_sensor[:, 0, 0]
                run.by_step[:, s, t] = judge.run.by_step[:, 0, 0]
            run.memory[s] = judge.run.memory[0]
        warn_if_understated(run.memory)
        run.by_step[forward.LEAST_WEIGHT] = np.fmin.reduce(run.by_sensor[forward.WEIGHT], axis=2)
        arrays = moments(run) | verdicts(run)
        del arrays["state_cov"]
        arrays |= {"state_mean": (("state",), means), "state_var": (("state",), variances)}
        return data.dataset(arrays, self.states)

    def _absorb(
        self,
        X: Array,
        y: Array,
        t: int,
        noise: Array,
        judge: "_Judge",
        masked: Masked | None,
        rng: np.random.Generator,
    ) -> Array:
        R, (expected, spread, V) = self._R[min(t, len(self._R) - 1)], self._predict(X, t)
        judge.weigh(y, expected, V, R, t)
        if masked is None and (widening := judge.widening(V)) > 1:
            _, spread, V = self._predict(X := _spread(X, widening), t)
        C = (X - _mean(X)).T @ spread * (self._tapers[0] / (len(X) - 1))
        if masked is not None:
            X, judge.weights[:] = masked_update(X, y - expected - spread - noise, C, V + R, masked)
            return X
        residual, added, scale = judge.verdict(R)
        S, e = V + scale * R, residual - spread
        noise = noise if scale == 1 else np.sqrt(scale) * noise
        if added.any():
            used = np.isfinite(added)
            S = (S + np.diag(added))[np.ix_(used, used)]
            C, e, noise, added = C[:, used], e[:, used], noise[:, used], added[used]
            if added.any():
                noise += np.sqrt(added) * rng.standard_normal(noise.shape)
        return X + (e - noise + _mean(noise)) @ np.linalg.solve(S, C.T)

    def _predict(self, X: Array, t: int) -> tuple[Array, Array, Array]:
        """Return the mean of the members' observations, their departures, and their covariance."""
        if callable(self._h):
            Y = self._call(self._h, "h", X, t, self.n_sensors)
        else:
            Y = X @ self._h[min(t, len(self._h) - 1)].T
        spread = Y - (expected := _mean(Y))
        return expected, spread, spread.T @ spread * (self._tapers[1] / (len(X) - 1))

    def _call(self, function: Any, name: str, X: Array, t: int, width: int | None = None) -> Array:
        found = as_floats(function(X.copy(), t) if self._takes_step else function(X.copy()), name)
        values = found[:, None] if found.ndim == 1 else found
        if values.ndim != 2 or values.shape != (len(X), width or values.shape[1]):
            raise ValueError(
                f"{name} must map members × states to members × {width or 'sensors'}, but for "
                f"shape {X.shape} it returned {found.shape}."
            )
        if not np.isfinite(values).all():
            raise FloatingPointError(f"{name} returned a value that is not finite at step {t}.")
        return values


class _Judge:
    """Weights and resets from the linear filter, whose state here is the predicted observation."""

    def __init__(self, d: int, rule: Rule) -> None:
        self.run, self._rule = Run.empty(1, 1, d, d), rule
        self.weights = self.run.by_sensor[forward.WEIGHT, 0, 0]
        is_given = rule.codes[weighing.SHAPE] > weighing.AUTO
        self._is_joint = is_given and not rule.codes[weighing.PER_SENSOR]
        self._system = System.read(d, d, F=1, H=1, Q=0, R=0, state_offset=0, sensor_offset=0)

    def weigh(self, y: Array, expected: Array, V: Array, R: Array, t: int) -> None:
        self.run.by_step[forward.RESET] = self.run.jumps[:] = 0
        system = self._system._replace(R=R[None])
        self.run.fill(y[None, None], system, expected[None], V, self._rule, t)

    def widening(self, V: Array) -> float:
        """Return what a reset multiplies the ensemble's covariance by."""
        if not self.run.by_step.item(forward.RESET):
            return 1.0
        return 1 + np.max(self.run.jumps[0, 0] / np.maximum(V.diagonal(), 1e-300))

    def verdict(self, R: Array) -> tuple[Array, Array, float]:
        """Return the residual, the noise added to each sensor, and what R was multiplied by."""
        d = len(R)
        rows = forward.rows_of(self.run.space, d, d)
        is_joint = self._is_joint and not self.run.by_step.item(forward.RESET)
        u = rows[weighing.U, 0] if is_joint else 1.0
        return rows[weighing.RESIDUAL, :d], rows[weighing.EXTRA, :d], 1 / u if u > 0 else 1.0


def masked_update(X: Array, e: Array, C: Array, S: Array, weight: Masked) -> tuple[Array, Array]:
    """Move members X by the gain C S⁻¹ times their masked residuals e. Return the weights too."""
    present = ~np.isnan(e[0])
    e, C, S = e[:, present], C[:, present], S[np.ix_(present, present)]
    size = np.minimum(np.abs(e), 1e150)
    mask = (
        size if weight.per_member else np.sqrt((size**2).mean(axis=0, keepdims=True))
    ) < weight.c
    weights = np.full(len(present), np.nan)
    weights[present] = mask.mean(axis=0)
    return X + (mask * e) @ np.linalg.solve(S, C.T), weights


def _mean(X: Array) -> Array:
    return X.sum(axis=0) / len(X)  # which takes a third of the time of X.mean in a small ensemble


def _spread(X: Array, multiple: float) -> Array:
    return X if multiple == 1 else X + (np.sqrt(multiple) - 1) * (X - _mean(X))


def _read_root(value: Any, name: str, n: int) -> Array:
    """Read a covariance among the states. A number or a vector never becomes a dense matrix."""
    values = numbers(value, name)
    if values.shape in ((), (n,)) and (values >= 0).all():
        return np.sqrt(values) * np.ones((1, n))
    return _root(read(value, name, n, 1))


def _root(stack: Array) -> Array:
    """Return matrices U with UᵀU equal to each covariance, or their diagonals if that is all."""
    sd = np.sqrt(np.maximum(np.diagonal(stack, axis1=1, axis2=2), 0))
    if np.count_nonzero(stack) == np.count_nonzero(sd):
        return sd
    unit = np.where(sd > 0, sd, 1)
    values, vectors = np.linalg.eigh(stack / unit[:, :, None] / unit[:, None, :])
    return np.sqrt(np.maximum(values, 0))[:, :, None] * vectors.mT * unit[:, None, :]


def _noise(roots: Array, t: int, members: int, rng: np.random.Generator) -> Array:
    root = roots[min(t, len(roots) - 1)]
    z = rng.standard_normal((members, len(root)))
    return z * root if root.ndim == 1 else z @ root
