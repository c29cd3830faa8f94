"""Filtering one observation at a time, in constant memory."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from pymc_postbayes.core import stored
from pymc_postbayes.core.streams import in_order, read_point
from pymc_postbayes.kalman.algebra import Array
from pymc_postbayes.kalman.forward import LEAST_WEIGHT, RESET
from pymc_postbayes.kalman.rules import Rule
from pymc_postbayes.kalman.run import Run
from pymc_postbayes.kalman.system import System

type Linearise = Callable[[System, Array, int], System]

_KIND, _FORMAT = "Kalman filter checkpoint", 1


class Update(NamedTuple):
    """One step's entries of what ``StateSpace.filter`` returns."""

    state_mean: Array
    state_cov: Array
    weight: float
    reset: bool
    sensor_weight: Array
    predicted_mean: Array
    predicted_var: Array


class OnlineFilter:
    """A filter that keeps only its latest belief. ``StateSpace.online`` makes one.

    Attributes
    ----------
    steps : int
        The number of updates so far.

    Examples
    --------
    >>> online = pb.kalman.StateSpace(F=1, H=1, Q=0, R=1, m0=0, P0=1).online()
    >>> online.update(2.0).state_mean
    array([1.])
    >>> online.update(1e300).weight, online.state_mean
    (0.0, array([1.]))
    """

    def __init__(
        self, system: System, m0: Array, P0: Array, rule: Rule, linearise: Linearise | None = None
    ) -> None:
        self._system, self._rule, self._linearise = system, rule, linearise
        self._is_constant = linearise is None and not system.varying
        self._shape = (1, 1, system.H.shape[1])
        self._run = Run.empty(1, 1, len(P0), self._shape[2])
        self._run.means[0], self._run.covs[0] = m0, P0
        self._names: list[str] | None = None  # of the sensors, once labelled ones have come
        self.steps = 0

    @property
    def state_mean(self) -> Array:
        return self._run.means[0, 0].copy()

    @property
    def state_cov(self) -> Array:
        return self._run.covs[0, 0].copy()

    def update(self, y: Any, **matrices: Any) -> Update:
        """Predict one step, and absorb its observation. If this raises, nothing has changed.

        Parameters
        ----------
        y : array_like
            One value for each sensor, NaN if missing. None only predicts. Labelled values are
            matched by name to the first that had labels.
        **matrices
            Any of F, H, Q, R, state_offset and sensor_offset, for this step alone.
        """
        run, system = self._run, self._system
        (values, names), m, P = self._read(y), run.means[0], run.covs[0, 0]
        if matrices or not self._is_constant:
            system = system.at(self.steps, matrices)
            if self._linearise is not None:
                system = self._linearise(system, m, self.steps)
        run.by_step[RESET, 0, 0] = 0
        run.fill(values, system, m, P, self._rule, self.steps)
        self.steps, self._names = self.steps + 1, names
        sensors = run.by_sensor[:, 0, 0].copy()
        weight, reset = run.by_step.item(LEAST_WEIGHT), run.by_step.item(RESET) > 0
        return Update(m[0].copy(), P.copy(), weight, reset, sensors[0], sensors[1], sensors[2])

    def _read(self, y: Any) -> tuple[Array, list[str] | None]:
        if y is None:
            return np.full(self._shape, np.nan), self._names
        values, labels = read_point(y)
        if values.size != self._shape[2]:
            raise ValueError(
                f"y has shape {values.shape}, but one step has {self._shape[2]} value(s), one for "
                "each sensor."
            )
        return in_order(values.reshape(self._shape), labels, self._names)

    def save(self, path: stored.PathLike) -> None:
        """Write a checkpoint, which `pb.kalman.load` opens in any later release."""
        state = {"mean": self.state_mean, "cov": self.state_cov, "memory": self._run.memory[0]}
        arrays = state | self._system._asdict() | self._rule._asdict()
        metadata = {"steps": self.steps, "is_linear": self._linearise is None, "names": self._names}
        stored.save(path, _KIND, _FORMAT, metadata, arrays)

    def restore(self, path: stored.PathLike) -> Self:
        """Take the belief, the step count and the weight of a checkpoint, and keep this model."""
        found = stored.load(path, _KIND, _FORMAT)
        saved, own = found.arrays["H"].shape[:0:-1], self._system.H.shape[:0:-1]
        if saved != own:
            raise ValueError(f"{path} has {saved} states and sensors, but this model has {own}.")
        self._rule = Rule(*(found.arrays[name] for name in Rule._fields))
        self._run.means[:], self._run.covs[:] = found.arrays["mean"], found.arrays["cov"]
        self._run.memory[:], self.steps = found.arrays["memory"], found.metadata["steps"]
        self._names = found.metadata.get("names")
        return self


def load(path: stored.PathLike) -> OnlineFilter:
    """Return the online filter that ``save(path)`` wrote, with its model, ready to go on."""
    found = stored.load(path, _KIND, _FORMAT)
    if not found.metadata["is_linear"]:
        raise ValueError(
            f"{path} is from an extended filter, whose functions are not stored. Build the model "
            "again, and call model.resume(path)."
        )
    arrays = found.arrays
    system = System(*(arrays[name] for name in System._fields))
    rule = Rule(*(arrays[name] for name in Rule._fields))
    return OnlineFilter(system, arrays["mean"], arrays["cov"], rule).restore(path)
