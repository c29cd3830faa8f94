"""The linear Gaussian state-space model, and all that can be asked of it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_postbayes.core.draws import as_datatree
from pymc_postbayes.core.inputs import check_alignment, count, row_labels
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.plotting import plot_band
from pymc_postbayes.core.stored import PathLike
from pymc_postbayes.kalman import backward, weighing
from pymc_postbayes.kalman.algebra import Array
from pymc_postbayes.kalman.forward import LOG_LIKELIHOOD, WEIGHT
from pymc_postbayes.kalman.labels import Observations, moments, read_observations, verdicts
from pymc_postbayes.kalman.online import OnlineFilter
from pymc_postbayes.kalman.rules import Rule, read_rule
from pymc_postbayes.kalman.run import Run
from pymc_postbayes.kalman.scatter import warn_if_understated
from pymc_postbayes.kalman.system import System, read, sizes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_RERUNS = 4


class StateSpace:
    """A linear Gaussian state-space model, with filters that outliers cannot move.

        x_t = F x_{t−1} + state_offset + N(0, Q),     y_t = H x_t + sensor_offset + N(0, R)

    Parameters
    ----------
    F, H, Q, R : array_like
        n × n, d × n, n × n and d × d, for n states and d sensors, or with a first axis for the
        step. Q and R are covariances. A number stands for that multiple of the identity, and a
        vector for a diagonal, or for H's only row.
    m0, P0 : array_like
        The mean and covariance of the state *before* the first prediction.
    state_offset, sensor_offset : array_like, default 0
        Vectors, or one for each step, such as the effects of known inputs.
    states : sequence of str, optional
        Names for the states.

    Examples
    --------
    >>> ssm = pb.kalman.StateSpace(F=1, H=1, Q=0.01, R=1, m0=0, P0=1e6)
    >>> y = [5.0, 5.4, 4.6, 1000.0, np.nan, 5.0]
    >>> ssm.filter(y).state_mean.values.ravel().round(1)
    array([5. , 5.2, 5. , 5. , 5. , 5. ])
    >>> ssm.smooth(y).weight.values.round(1)
    array([ 1.,  1.,  1.,  0., nan,  1.])
    """

    def __init__(
        self,
        *,
        F: Any,
        H: Any,
        Q: Any,
        R: Any,
        m0: Any,
        P0: Any,
        state_offset: Any = 0.0,
        sensor_offset: Any = 0.0,
        states: Sequence[str] | None = None,
    ) -> None:
        n, d = self.n_states, self.n_sensors = sizes(F, H)
        self.system = System.read(
            n, d, F=F, H=H, Q=Q, R=R, state_offset=state_offset, sensor_offset=sensor_offset
        )
        self._by_step = {  # offsets whose labels must agree with the data's
            name: x
            for name, x in (("state_offset", state_offset), ("sensor_offset", sensor_offset))
            if name in self.system.varying and row_labels(x) is not None
        }
        self.m0, self.P0 = read(m0, "m0", n, d)[0], read(P0, "P0", n, d)[0]
        self.states = read_names(states, n)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.n_states} state(s), {self.n_sensors} sensor(s)>"

    def filter(
        self, y: Any, weight: Any = "auto", *, per_sensor: bool = False, reset_after: Any = "auto"
    ) -> xr.Dataset:
        """Return the moments of each state given the observations up to it.

        An observation of weight u counts as one with noise R / u.

        Parameters
        ----------
        y : array_like
            steps × d, or series × steps × d. With one sensor: a vector, or a data frame with a
            column for each series. A NaN or masked entry is left out, and the rest of its row kept.
        weight : "auto", None or a weight from `pb.weights`
            "auto" is the ordinary filter until an observation leaves its 99% predictive region, and
            then discounts the sensors at fault. None is the ordinary filter throughout.
        per_sensor : bool, default False
            Whether a weight from `pb.weights` is applied to each sensor separately.
        reset_after : int, None or "auto"
            After this many rejections in a row on one side, believe that the state has jumped. A
            burst of outliers that long is believed too. "auto" is 10 for the default weight, and
            None, for never, otherwise.

        Returns
        -------
        xarray.Dataset
            `state_mean` and `state_cov`; each sensor's one-step `predicted_mean` and
            `predicted_var`; its `sensor_weight`, NaN if missing; `weight`, the least of a step's;
            and `reset`. The ordinary filter adds each step's `log_likelihood`.
        """
        data, rule = self._read(y, weight, per_sensor, reset_after)
        return self._dataset(data, self._filtered(data, rule)[0], rule)

    def smooth(
        self, y: Any, weight: Any = "auto", *, per_sensor: bool = False, reset_after: Any = "auto"
    ) -> xr.Dataset:
        """Return the moments of each state given all observations, as `filter` lays them out.

        The weights are the filter's, except that a reset moves back to where its jump began.
        """
        data, rule = self._read(y, weight, per_sensor, reset_after)
        return self._dataset(data, self._smoothed(data, rule)[0], rule)

    def forecast(
        self,
        y: Any,
        steps: int,
        weight: Any = "auto",
        *,
        per_sensor: bool = False,
        reset_after: Any = "auto",
        **future: Any,
    ) -> xr.Dataset:
        """Filter y, and return the moments of the states and observations of the next `steps`.

        Matrices and offsets that vary need their `future` values, by name. An evenly spaced time
        index is continued; after any other, the steps are labelled by position.

        Examples
        --------
        >>> ssm = pb.kalman.StateSpace(F=1, H=1, Q=0.5, R=1, m0=0, P0=0.5)
        >>> ssm.forecast([2.0], steps=2).predicted_var.values.ravel()
        array([2. , 2.5])
        """
        data, rule = self._read(y, weight, per_sensor, reset_after)
        sizes = self.n_states, self.n_sensors
        Run.check_size(len(data.values), count(steps, "steps"), *sizes, copies=2)
        ahead, system = data.extended(steps), self.system.replace(future)
        if missing := sorted(set(self.system.varying) - set(future)):
            raise ValueError(f"{missing} vary by step, so forecast needs their future values too.")
        system.check_length(steps)
        past = self._filtered(data, rule)[0]
        runs = [Run.empty(1, steps, *sizes) for _ in data.values]
        for run, means, covs in zip(runs, past.means, past.covs, strict=True):
            self._fill(run, ahead.values[:1], system, means[-1:], covs[-1], rule, len(means))
        arrays = {
            name: (dims, np.concatenate([moments(run)[name][1] for run in runs]))
            for name, (dims, _) in moments(past).items()
        }
        return ahead.dataset(arrays, self.states)

    def sample(
        self,
        y: Any,
        draws: int = 1000,
        weight: Any = "auto",
        *,
        per_sensor: bool = False,
        reset_after: Any = "auto",
        chains: int = 4,
        random_seed: Any = None,
    ) -> xr.DataTree:
        """Return independent draws of the whole path, whose moments are those of `smooth`.

        They are ``posterior["x"]``, and the weights are ``robust_weight["y"]``.

        Examples
        --------
        >>> ssm = pb.kalman.StateSpace(F=1, H=1, Q=0.1, R=1, m0=0, P0=100)
        >>> ssm.sample([1.0, 2.0, 1.5], draws=50, random_seed=1).posterior["x"].shape
        (4, 50, 3, 1)
        """
        data, rule = self._read(y, weight, per_sensor, reset_after)
        size = count(chains, "chains") * count(draws, "draws")
        paths, run = self.paths(data, rule, size, np.random.default_rng(random_seed))
        return as_tree(paths, data, run.by_sensor[WEIGHT], self.states, chains)

    def plot(
        self,
        y: Any,
        weight: Any = "auto",
        *,
        sensor: Any = None,
        state: Any = None,
        ax: "Axes | None" = None,
        **options: Any,
    ) -> "Axes":
        """Plot a sensor's smoothed signal, its 95% band, and its readings shaded by weight.

        `sensor` is a label or a position, by default the first. With `state`, that state is plotted
        instead. Dashed lines mark resets. Further `options` are those of `smooth`.
        """
        data, rule = self._read(y, weight, **options)
        if len(data.values) > 1:
            raise ValueError(f"y holds {len(data.values)} series. Plot one at a time.")
        run, (system,) = self._smoothed(data, rule)
        time = data.coords["time"]
        time = time.to_timestamp() if isinstance(time, pd.PeriodIndex) else time
        if state is None:
            j, label = _position(sensor, data.coords.get("sensor"), self.n_sensors, "sensor")
            row, offset = system.H[:, j], system.sensor_offset[:, 0, j]
            points = time, data.values[0, :, j], run.by_sensor[WEIGHT, 0, :, j]
        else:
            i, label = _position(state, self.states, self.n_states, "state")
            row, offset, points = np.eye(self.n_states)[i : i + 1], np.zeros(1), None
        variance = (row[:, None, :] @ run.covs[0] @ row[:, :, None])[:, 0, 0]
        mean = (row * run.means[0]).sum(axis=1) + offset
        ax = plot_band(time, mean, np.sqrt(np.maximum(variance, 0)), points=points, ax=ax)
        for when in time[verdicts(run)["reset"][1][0]]:
            ax.axvline(when, color="grey", linestyle="--", linewidth=0.8)
        ax.set(xlabel="time", ylabel=label)
        return ax

    def online(
        self, weight: Any = "auto", *, per_sensor: bool = False, reset_after: Any = "auto"
    ) -> OnlineFilter:
        """Return a filter that takes one observation at a time, with the arguments of `filter`."""
        rule = read_rule(weight, per_sensor, reset_after, self.n_sensors)
        return OnlineFilter(self.system, self.m0, self.P0, rule, self._linearise)

    def resume(self, checkpoint: PathLike) -> OnlineFilter:
        """Return an online filter of this model, with the state and weight of a saved one."""
        return self.online().restore(checkpoint)

    _linearise: Any = None

    def _read(
        self, y: Any, weight: Any, per_sensor: bool = False, reset_after: Any = "auto"
    ) -> tuple[Observations, Rule]:
        data = read_observations(y, self.n_sensors)
        self.system.check_length(data.values.shape[1])
        check_alignment(y=y, **self._by_step)
        if self._linearise is None and not self.system.varying:
            data.warn_if_uneven()
        return data, read_rule(weight, per_sensor, reset_after, self.n_sensors)

    def _fill(
        self, run: Run, y: Array, system: System, m0: Array, P0: Array, rule: Rule, t: int = 0
    ) -> list[System]:
        """Filter y from step t, and return the linear system that each series followed."""
        run.fill(y, system, m0, P0, rule, t)
        return [system] * len(y)

    def _filtered(self, data: Observations, rule: Rule) -> tuple[Run, list[System]]:
        series, steps, d = data.values.shape
        run = Run.empty(series, steps, self.n_states, d)
        systems = self._fill(run, data.values, self.system, self.m0, self.P0, rule)
        warn_if_understated(run.memory)
        return run, systems

    def settled(self, data: Observations, rule: Rule) -> tuple[Run, list[System]]:
        """Filter until each reset stands where its jump began. For use within the package."""
        run, systems = self._filtered(data, rule)
        for _ in range(_MOST_RERUNS):
            if not run.backdate():
                break
            systems = self._fill(run, data.values, self.system, self.m0, self.P0, rule)
        return run, systems

    def _smoothed(self, data: Observations, rule: Rule) -> tuple[Run, list[System]]:
        run, systems = self.settled(data, rule)
        for system, *filtered in zip(systems, run.jumps, run.means, run.covs, strict=True):
            backward.smooth(system.F, system.Q, system.state_offset, *filtered)
        return run, systems

    def paths(
        self, data: Observations, rule: Rule, size: int, rng: np.random.Generator
    ) -> tuple[Array, Run]:
        """Return draws as draw × series × step × state. For use within the package."""
        series, steps = data.values.shape[:2]
        check_memory(
            steps * self.n_states * ((series + 1) * size + (series + 2) * self.n_states),
            f"Drawing {size:,} paths of {series * steps:,} steps",
            "Ask for fewer draws, or use smooth.",
        )
        run, systems = self.settled(data, rule)
        paths = np.empty((size, series, steps, self.n_states))
        for s, system in enumerate(systems):
            dynamics = system.F, system.Q, system.state_offset, run.jumps[s]
            paths[:, s] = backward.draw_paths(
                *dynamics, run.means[s], run.covs[s], np.arange(steps), size, rng
            )
        return paths, run

    def _dataset(self, data: Observations, run: Run, rule: Rule) -> xr.Dataset:
        arrays = moments(run) | verdicts(run)
        if rule.codes[weighing.SHAPE] == weighing.PLAIN:
            arrays["log_likelihood"] = (), run.by_step[LOG_LIKELIHOOD]
        return data.dataset(arrays, self.states)


def as_tree(
    paths: Array, data: Observations, weights: Array, states: Any, chains: int, name: str = "y"
) -> xr.DataTree:
    """Return draws of the path with the data and their weights, as ArviZ reads them."""
    tree = as_datatree(
        {"x": paths if "series" in data.coords else paths[:, 0]},
        chains=chains,
        dims={"x": (*data.axes, "state")},
        coords={dim: data.coords[dim] for dim in data.axes}
        | ({} if states is None else {"state": states}),
    )
    for group, values in (("observed_data", data.values), ("robust_weight", weights)):
        tree[group] = data.dataset({name: (("sensor",), values)}, None)
    return tree


def read_names(states: Sequence[str] | None, n: int) -> list[str] | None:
    names = None if states is None else [states] if isinstance(states, str) else list(states)
    if names is not None and not len(names) == len(set(names)) == n:
        raise ValueError(f"states must be {n} different names, one for each state, not {states!r}.")
    return names


def _position(key: Any, labels: Any, size: int, what: str) -> tuple[int, str]:
    """Return the position and the title of a sensor or a state."""
    known = [] if labels is None else list(labels)
    position = 0 if key is None else known.index(key) if key in known else key
    if position not in range(size):
        raise ValueError(f"{what} must be one of {known or list(range(size))}, not {key!r}.")
    return position, str(known[position]) if known else f"{what} {position}"
