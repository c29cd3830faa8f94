"""The extended filter: the linear step, on Jacobians that PyTensor derives."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph

from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.graphs.program import Program
from pymc_postbayes.graphs.walk import inline
from pymc_postbayes.kalman.algebra import Array
from pymc_postbayes.kalman.forward import RESET
from pymc_postbayes.kalman.model import StateSpace
from pymc_postbayes.kalman.rules import Rule
from pymc_postbayes.kalman.run import Run
from pymc_postbayes.kalman.system import System, numbers

_WORTH_COMPILING = 50_000  # steps in all calls, which on NumPy take about as long as compiling does


class Extended(StateSpace):
    """A nonlinear state-space model, filtered by linearising it at each step.

        x_t = f(x_{t−1}) + N(0, Q),     y_t = h(x_t) + N(0, R)

    It has every method of `StateSpace`. The smoother and the draws use the filter's linearisation.

    Parameters
    ----------
    f, h : callable
        Each maps the state, a PyTensor vector, to a vector, a scalar or a list of scalars.
    Q, R, m0, P0, states
        As for `StateSpace`. m0 has one entry for each state.
    takes_step : bool, default False
        Whether f and h take the step's position as a second argument, to look up known inputs.

    Examples
    --------
    >>> pendulum = pb.kalman.Extended(
    ...     f=lambda x: [x[0] + 0.1 * x[1], x[1] - 0.1 * pm.math.sin(x[0])],
    ...     h=lambda x: pm.math.sin(x[0]),
    ...     Q=[1e-4, 1e-2], R=0.01, m0=[0.5, 0], P0=0.1,
    ... )
    >>> pendulum.filter([0.48, 0.47, 30.0, 0.43]).weight.values.round(2)
    array([1., 1., 0., 1.])
    """

    def __init__(
        self,
        *,
        f: Callable[..., Any],
        h: Callable[..., Any],
        Q: Any,
        R: Any,
        m0: Any,
        P0: Any,
        states: Sequence[str] | None = None,
        takes_step: bool = False,
    ) -> None:
        start = numbers(m0, "m0").ravel()
        n = len(start)
        Run.check_size(1, 1, n, 1)
        x, t = self._inputs = pt.vector("x", shape=(n,), dtype="float64"), pt.lscalar("t")
        moved, seen = (_trace(g, name, x, t, takes_step) for name, g in (("f", f), ("h", h)))
        values = Program.from_graph([x, t], inline([moved, seen]))(start, np.array(0))
        if len(values[0]) != n:
            raise ValueError(f"f returns {len(values[0])} value(s), but m0 has {n} state(s).")
        d = len(values[1])
        H, sensor_offset = graph_replace(_tangent(seen, x, d), {x: moved}, strict=False)
        F, state_offset = _tangent(moved, x, n)
        self._outputs = [F[None], H[None], state_offset[None, None], sensor_offset[None, None]]
        self._evaluate: Callable[..., Any] = Program.from_graph(
            self._inputs, inline(rewrite_graph(self._outputs, clone=True))
        )
        self._steps_taken = 0
        super().__init__(F=np.eye(n), H=np.zeros((d, n)), Q=Q, R=R, m0=start, P0=P0, states=states)

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return pytensor.function(
            self._inputs, self._outputs, on_unused_input="ignore", trust_input=True
        )

    def _linearise(self, system: System, m: Array, t: int) -> System:
        """Return the linear model that agrees with f at m, and with h at f(m)."""
        found = self._evaluate(m[0], np.array(t))
        F, H, state_offset, sensor_offset = (np.array(x, float, order="C") for x in found)
        return System(F, H, system.Q, system.R, state_offset, sensor_offset)

    def _fill(
        self, run: Run, y: Array, system: System, m0: Array, P0: Array, rule: Rule, t: int = 0
    ) -> list[System]:
        (series, steps, d), n = y.shape, self.n_states
        check_memory(series * steps * (n + d) * (n + 1), "Keeping the Jacobians", "Use online().")
        self._steps_taken += series * steps
        if self._steps_taken > _WORTH_COMPILING:
            self._evaluate = self._compiled
        followed = []
        for s in range(series):
            one, m, P = Run.empty(1, 1, n, d), m0, P0
            shapes = (n, n), (d, n), (1, n), (1, d)
            F, H, state_offset, sensor_offset = (np.empty((steps, *shape)) for shape in shapes)
            for k in range(steps):
                now = self._linearise(system.at(k, {}) if system.varying else system, m, t + k)
                F[k], H[k], _, _, state_offset[k], sensor_offset[k] = now
                one.by_step[RESET], one.jumps[0, 0] = run.by_step[RESET, s, k], run.jumps[s, k]
                one.fill(y[s : s + 1, k : k + 1], now, m, P, rule, t + k)
                run.put(s, k, one)
                m, P = one.means[0], one.covs[0, 0]
            followed.append(System(F, H, system.Q, system.R, state_offset, sensor_offset))
        return followed


def _trace(function: Any, name: str, x: Variable, t: Variable, takes_step: bool) -> Variable:
    try:
        value = function(x, t) if takes_step else function(x)
        if isinstance(value, list | tuple | np.ndarray):
            value = pt.stack(list(value))
        return pt.as_tensor(value).astype("float64").ravel()
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        raise ValueError(
            f"{name} must map the state, a PyTensor vector of {x.type.shape[0]}, to a vector, "
            f"using operators and pm.math or pytensor.tensor functions. It failed with: {error}"
        ) from error


def _tangent(value: Variable, x: Variable, size: int) -> list[Variable]:
    """Return the slope and the intercept of the linear function that touches `value` at x."""
    value = pt.specify_shape(value, size)
    slope = pytensor.gradient.jacobian(value, x, disconnected_inputs="ignore", vectorize=True)
    return [slope, value - slope @ x]
