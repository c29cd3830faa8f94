"""Solving a cvxpy problem with Clarabel, whatever the units of its variables."""

import warnings
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

_TOLERANCES = dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], 1e-10)
_STEP_FRACTIONS = (0.9, 0.8, 0.7, 0.5)  # shorter steps get an exponential cone past a stall


class Unbounded(ValueError):
    """The objective has no minimum."""


def solve(objective: Any, constraints: Sequence[Any], size: float | None = None) -> float:
    """Minimise, and set the variables. `size` is their magnitude, and the one found is returned.

    A solver balances a cone programme's matrix, but not its right-hand side, and its tolerances
    suit a solution near 1. Dividing that side by `size` divides the solution by it.
    """
    import cvxpy as cp

    problem = cp.Problem(cp.Minimize(objective), list(constraints))
    data, chain, inverse = problem.get_problem_data(cp.CLARABEL, solver_opts={})
    sides = np.abs(data["b"][data["b"] != 0])
    size = size or (float(np.median(sides)) if len(sides) else 1.0)

    origin, reach, solution = np.zeros(len(data["c"])), size, None
    for fraction in _STEP_FRACTIONS:
        scaled, worth = _rescaled(data, origin, reach)
        options = _TOLERANCES | {"max_step_fraction": fraction}
        found = chain.solve_via_data(problem, scaled, solver_opts=options)
        if not str(found.status).endswith("Solved"):
            continue
        origin = origin + reach * np.array(found.x)
        kept = {name: getattr(found, name) for name in ("status", "solve_time", "iterations")}
        solution = SimpleNamespace(x=origin, z=worth * np.array(found.z), obj_val=0.0, **kept)
        if str(found.status) == "Solved":
            break
        # Starting again from a rough solution removes any large offset from the data.
        reach = _magnitude(data["b"] - data["A"] @ origin) or reach
    if solution is None:
        raise _failure(str(found.status))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Solution may be inaccurate")  # the gap says by how much
        problem.unpack_results(solution, chain, inverse)
    return max(_magnitude(origin), 1e-3 * size)


def _rescaled(
    data: dict[str, Any], origin: np.ndarray, size: float
) -> tuple[dict[str, Any], float]:
    """Return the programme in (x − origin) / size, and what its objective was divided by."""
    objective = {"c": data["c"]}
    if "P" in data:
        objective = {"c": data["c"] + data["P"] @ origin, "P": size * data["P"]}
    worth = max(abs(x).max() for x in objective.values()) or 1.0
    scaled = {name: x / worth for name, x in objective.items()}
    return data | scaled | {"b": (data["b"] - data["A"] @ origin) / size}, worth


def _magnitude(values: np.ndarray) -> float:
    return float(np.linalg.norm(values) / np.sqrt(max(len(values), 1)))


def _failure(status: str) -> ValueError:
    if status.endswith("DualInfeasible"):
        return Unbounded("The cost falls without limit. Add constraints that bound x.")
    return ValueError(
        f"The solver stopped with the status {status}. See that some x meets the constraints. If "
        "so, divide what the cost squares or exponentiates by its typical size, as in "
        "cp.square((x - scenarios) / 1000)."
    )
