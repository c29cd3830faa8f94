"""Learning a state-space model's parameters inside a PyMC model."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_postbayes.core.inputs import Rate, check_observations, positive
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.core.parameters import Parameters
from pymc_postbayes.graphs.program import Program
from pymc_postbayes.graphs.walk import inline, is_constant
from pymc_postbayes.kalman.algebra import Array
from pymc_postbayes.kalman.calibration import POWER, Pilot, uncalibrated
from pymc_postbayes.kalman.forward import WEIGHT
from pymc_postbayes.kalman.labels import read_observations
from pymc_postbayes.kalman.model import StateSpace, as_tree, read_names
from pymc_postbayes.kalman.op import N_MATRICES, FilterLoss, Settings
from pymc_postbayes.kalman.rules import read_rule
from pymc_postbayes.kalman.system import System, as_stack, numbers

_NAMES = (*System._fields, "m0", "P0")


def Potential(
    name: str,
    *,
    F: Any,
    H: Any,
    Q: Any,
    R: Any,
    m0: Any,
    P0: Any,
    observed: Any,
    state_offset: Any = 0.0,
    sensor_offset: Any = 0.0,
    learning_rate: Rate = "auto",
    model: pm.Model | None = None,
) -> Variable:
    """Add a state-space model's robust loss to a PyMC model, with the states integrated out.

    Along a robust filter, an observation with residual e and predictive variance s has the loss

        s^(−γ/2) [(1 + γ)^(−3/2) − exp(−γ e² / 2s) / γ],     γ = 0.25.

    Parameters
    ----------
    name : str
        The name of the data. The Potential is called ``name + "_loss"``.
    F, H, Q, R, m0, P0, state_offset, sensor_offset
        As for `StateSpace`. Any may depend on the model's variables, or be a list of such entries.
    observed : array_like
        As for ``StateSpace.filter``. Several series share the parameters.
    learning_rate : float or "auto"
        A number multiplies the sum of the losses, and has the units of y^γ. "auto" fits a pilot
        now, drops the observations that it rejects, allows for its jumps, and calibrates the rate.
    model : pm.Model, optional
        By default the model of the enclosing block.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     drift, noise = pm.HalfNormal("drift", 100), pm.HalfNormal("noise", 300)
    ...     term = pb.kalman.Potential(
    ...         "flow", F=1, H=1, Q=drift**2, R=noise**2, m0=1000, P0=1e6,
    ...         observed=pb.datasets.nile()["volume"],
    ...     )
    >>> model.potentials
    [flow_loss]
    """
    model, rate = pm.modelcontext(model), positive(learning_rate, "learning_rate", "auto")
    if isinstance(observed, Variable):
        raise TypeError(
            f"The data of '{name}' must be numbers, not pm.Data or a variable: the loss is "
            "calibrated on them. For new data, build the model again."
        )
    given = (F, H, Q, R, state_offset, sensor_offset, m0, P0)
    graphs = [_as_tensor(x, label) for x, label in zip(given, _NAMES, strict=True)]
    used = set(ancestors(graphs))
    parameters = _parameters(model.root, [rv for rv in model.root.free_RVs if rv in used], name)

    # Building the model in numbers checks the shapes and the covariances.
    probed: dict[str, Any] = {
        k: parameters.at(x, parameters.probe) for k, x in zip(_NAMES, graphs, strict=True)
    }
    probe = StateSpace(**probed)
    n, d = probe.n_states, probe.n_sensors
    data = read_observations(observed, d, f"'{name}'")
    check_observations(data.values, name)
    probe.system.check_length(data.values.shape[1])
    matrices = [
        pt.specify_shape(as_stack(x, probed[k].shape, k, n, d), like.shape)
        for k, x, like in zip(
            _NAMES, graphs, [*probe.system, probe.m0[None], probe.P0[None]], strict=True
        )
    ]
    is_correlated = bool((probe.system.R * (1 - np.eye(d))).any())
    in_F_and_H = not all(map(is_constant, graphs[:2]))
    matrices = _with_noise_as_states(matrices) if is_correlated else _with_variances(matrices)
    size = n + d * is_correlated
    check_memory(
        data.values.shape[1] * (size + 3) * (d + size * in_F_and_H) + 8 * data.values.size,
        f"The gradient of '{name}'",
        "Split the data into several shorter series.",
    )

    if rate == "auto":
        parameters.require_continuous('learning_rate="auto"')
        found = Pilot(parameters, matrices, in_F_and_H, data, partial(_as_model, n=n)).calibrate()
    else:
        found = uncalibrated(data, size, rate)
    loss = FilterLoss(Settings(POWER, rate == "auto", in_F_and_H), data, n, found.rate)(
        *matrices, *found[:3]
    )[0]
    return pm.Potential(f"{name}_loss", -found.rate * loss, model=model)


def sample_states(
    fit: xr.DataTree,
    name: str,
    *,
    states: Sequence[str] | None = None,
    random_seed: Any = None,
    model: pm.Model | None = None,
) -> xr.DataTree:
    """Draw one path of the state for each posterior draw of a `Potential`'s parameters.

    Parameters
    ----------
    fit : xarray.DataTree
        From ``pm.sample``. Thin it with ``fit.sel(draw=slice(None, None, 10))`` for fewer paths.
    name : str
        The name that was given to `Potential`.
    states : sequence of str, optional
        Names for the states.
    random_seed, model
        As in ``pm.sample``.

    Returns
    -------
    xarray.DataTree
        As from ``StateSpace.sample``, with weights that are averaged over the draws, and the
        learning rate in the posterior's attrs. Steps where y is NaN, at its end too, are predicted.
    """
    model, rng = pm.modelcontext(model), np.random.default_rng(random_seed)
    potential = [x for x in model.potentials if x.name == model.name_for(f"{name}_loss")]
    nodes = [
        x.owner for x in ancestors(potential) if x.owner and isinstance(x.owner.op, FilterLoss)
    ]
    if not nodes:
        raise ValueError(f"The model has no pb.kalman.Potential named '{name}'.")
    op, matrices = nodes[0].op, nodes[0].inputs[:N_MATRICES]
    used = set(ancestors(matrices, blockers=model.root.free_RVs))
    rvs = [rv for rv in model.root.free_RVs if rv in used]
    if missing := [rv.name for rv in rvs if rv.name not in fit["posterior"]]:
        raise ValueError(f"The fit has no draws of {missing}, on which '{name}' depends.")
    draws = [fit["posterior"][rv.name].transpose("chain", "draw", ...).values for rv in rvs]
    grid, (series, steps, d) = draws[0].shape[:2], op.data.values.shape
    check_memory(
        math.prod(grid) * series * steps * op.n_states, f"Drawing '{name}'", "Thin the fit first."
    )

    read = Program.from_graph(rvs, inline(matrices, blockers=rvs))
    rule, names = read_rule("auto", False, "auto", d), read_names(states, op.n_states)
    paths = np.empty((math.prod(grid), series, steps, op.n_states))
    weights = np.zeros_like(op.data.values)
    for k, index in enumerate(np.ndindex(grid)):
        ssm = _as_model(read(*(x[index] for x in draws)), op.n_states)
        paths[k : k + 1], run = ssm.paths(op.data, rule, 1, rng)
        weights += run.by_sensor[WEIGHT] / len(paths)
    tree = as_tree(paths, op.data, weights, names, grid[0], name)
    tree["posterior"].attrs["learning_rate"] = op.rate
    return tree


def _as_tensor(value: Any, name: str) -> Variable:
    def is_symbolic(x: Any) -> bool:
        return isinstance(x, Variable) or (isinstance(x, list | tuple) and any(map(is_symbolic, x)))

    if not is_symbolic(value):
        return pt.constant(numbers(value, name))
    if isinstance(value, Variable):
        return pt.as_tensor(value).astype("float64")
    return pt.stack([_as_tensor(entry, name) for entry in value])


def _parameters(model: pm.Model, rvs: list[Variable], name: str) -> Parameters:
    if not rvs:
        raise ValueError(
            f"No matrix of '{name}' depends on a free variable of the model, so there is nothing "
            "to learn. Use pb.kalman.StateSpace."
        )
    return Parameters(model, rvs)


def _with_variances(matrices: list[Variable]) -> list[Variable]:
    F, H, Q, R, *rest = matrices
    return [F, H, Q, R.sum(axis=1, keepdims=True), *rest]


def _with_noise_as_states(matrices: list[Variable]) -> list[Variable]:
    """Append correlated noise to the state, which leaves the sensors none of their own."""
    F, H, Q, R, state_offset, sensor_offset, m0, P0 = matrices
    d, n = H.type.shape[1:]
    old, new = np.eye(n, n + d), np.eye(d, n + d, k=n)
    F, Q, P0 = (old.T @ x @ old for x in (F, Q, P0))
    return [
        *(F, H @ old + new, Q + new.T @ R @ new, pt.zeros((1, 1, d), "float64")),
        *(state_offset @ old, sensor_offset, m0 @ old, P0),
    ]


def _as_model(matrices: Sequence[Array], n: int) -> StateSpace:
    """Undo `_with_variances` or `_with_noise_as_states`, in numbers."""
    F, H, Q, r, state_offset, sensor_offset, m0, P0 = matrices
    return StateSpace(
        F=F[:, :n, :n],
        H=H[:, :, :n],
        Q=Q[:, :n, :n],
        R=Q[:, n:, n:] if Q.shape[1] > n else r * np.eye(r.shape[2]),
        m0=m0[0, 0, :n],
        P0=P0[0, :n, :n],
        state_offset=state_offset[:, 0, :n],
        sensor_offset=sensor_offset[:, 0],
    )
