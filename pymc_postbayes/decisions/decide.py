"""Choosing the decision with the least worst-case expected cost."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pymc as pm
from pymc.util import get_random_generator

from pymc_postbayes.core.inputs import count, zero_or_positive
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.decisions.balls import Ball, KLBall, MMDBall, Simplex, kernel_features
from pymc_postbayes.decisions.conic import Unbounded, solve
from pymc_postbayes.decisions.scenarios import Scenarios, checked, like_columns, read_scenarios

_LARGE_GAP = 1e-4  # between primal and dual, in sds of the cost
_FLOATS_PER_ENTRY = 200  # of a scenario, in cvxpy and the solver


@dataclass(frozen=True, eq=False)
class Decision:
    """What `decide` chose.

    Attributes
    ----------
    x : float, numpy.ndarray or list
        The value of the decision variable, or of each of them.
    worst_case_cost : float
        The dual value: no distribution in the ball gives `x` a higher expected cost.
    expected_cost : float
        That of `x` under the predictive distribution.
    gap : float
        The dual value less the primal one, which is the expected cost under `worst_case`.
    radius : float
        The radius used.
    bandwidth : numpy.ndarray or None
        The kernel's, for an MMD ball.
    scenarios : numpy.ndarray
        The distinct scenarios and support points, along a first axis.
    probabilities, worst_case : numpy.ndarray
        The probability of each of them, under the predictive and under the worst distribution.
    """

    x: Any
    worst_case_cost: float
    expected_cost: float
    gap: float
    radius: float
    bandwidth: np.ndarray | None = field(repr=False)
    scenarios: np.ndarray = field(repr=False)
    probabilities: np.ndarray = field(repr=False)
    worst_case: np.ndarray = field(repr=False)


def decide(
    predictive: Any,
    cost: Callable[[Any, np.ndarray], Any],
    x: Any,
    *,
    constraints: Sequence[Any] = (),
    ball: Literal["mmd", "kl"] = "mmd",
    radius: float | Literal["auto"] = "auto",
    support: Any = None,
    bandwidth: Any = "auto",
    draws: int = 500,
    var_name: str | None = None,
    model: pm.Model | None = None,
    random_seed: Any = None,
) -> Decision:
    """Minimise the worst expected cost over a ball of distributions around the predictive P.

        x = argmin_x  max { E_Q cost(x, ξ) : distance(Q, P) ≤ `radius` }

    It needs cvxpy: ``pip install pymc-postbayes[cvxpy]``.

    Parameters
    ----------
    predictive : xarray.DataTree or array_like
        A fit, or equally likely scenarios ξ along a first axis. For a fit, ξ is a draw from its
        group `predictions` if it has one, and otherwise one new row of the observed variable.
    cost : callable
        ``cost(x, scenarios)`` returns a cvxpy expression, convex in x, with an entry for each
        scenario. `scenarios` is a NumPy array with one to a row.
    x : cvxpy.Variable or list
        The decision. Its value is set, as after any cvxpy problem.
    constraints : list of cvxpy constraints, optional
    ball : {"mmd", "kl"}, default "mmd"
        The distance: the maximum mean discrepancy under a Gaussian kernel, or KL(Q ‖ P).
    radius : float or "auto", default "auto"
        0 gives the sample-average decision. "auto" is the error to expect from a fit to n rows: for
        MMD, √((1 − E k(ξ, ξ′)) / n), and for KL, the number of parameters over 2n.
    support : array_like, optional
        Further values of ξ, which P does not predict but to which an MMD ball may move mass. By
        default Q only reweighs the scenarios. An unbounded cost has no worst case without a limit.
    bandwidth : "auto", float or array_like, default "auto"
        The kernel's, in the units of ξ. "auto" is the median distance between scenarios.
    draws : int, default 500
        How many scenarios stand for a fit's predictive distribution.
    var_name : str, optional
        The observed variable, if there are several.
    model, random_seed
        As in ``pm.sample_posterior_predictive``.

    Returns
    -------
    Decision

    Examples
    --------
    A newsvendor pays 3 for each copy left over, and 8 for each one short.

    >>> import cvxpy as cp
    >>> def cost(order, demand):
    ...     return 3 * cp.pos(order - demand) + 8 * cp.pos(demand - order)
    >>> with pm.Model():
    ...     mu, sigma = pm.Normal("mu", 0, 100), pm.HalfNormal("sigma", 50)
    ...     y = pm.Normal("y", mu, sigma, observed=[18, 21, 23, 24, 25, 26, 27, 29, 32, 95])
    ...     fit = pb.sample(loss=pb.WSM(), random_seed=1)
    ...     decision = pb.decide(fit, cost, cp.Variable(nonneg=True), random_seed=1)
    >>> round(decision.x)
    30
    """
    try:
        import cvxpy as cp
    except ImportError as error:
        raise ImportError("pb.decide needs cvxpy: pip install pymc-postbayes[cvxpy]") from error
    variables = list(x) if isinstance(x, list | tuple) else [x]
    if not (variables and all(isinstance(each, cp.Variable) for each in variables)):
        raise TypeError(f"x must be a cvxpy.Variable or a list of them, not {x!r}.")
    if ball not in ("mmd", "kl"):
        raise ValueError(f'ball must be "mmd" or "kl", not {ball!r}.')
    if ball == "kl" and support is not None:
        raise ValueError('A KL ball only reweighs the scenarios. Drop support, or use ball="mmd".')
    radius = zero_or_positive(radius, "radius", "auto")
    rng = get_random_generator(random_seed)
    scenarios = read_scenarios(predictive, model, var_name, count(draws, "draws"), rng)
    points, centre = _merge(scenarios.values, like_columns(support, predictive))
    what = f"A decision over {len(points):,} scenarios"
    check_memory(_FLOATS_PER_ENTRY * points.size, what, "Use fewer of them.")
    region, radius, lengths = _build_ball(ball, radius, scenarios, points, centre, bandwidth)

    costs = _checked_costs(cost(x, points), points, variables)
    worst, bound, unit = _minimise(region, centre, costs, list(constraints))
    found = np.asarray(costs.value)
    gap = float(bound - worst @ found)
    if abs(gap) > _LARGE_GAP * unit:
        warnings.warn(
            f"The solver left a gap of {gap:.3g} between the primal and dual costs. Divide what "
            "the cost squares or exponentiates by its typical size.",
            stacklevel=2,
        )
    values = [np.array(each.value)[()] for each in variables]
    chosen = values if isinstance(x, list | tuple) else values[0]
    expected = float(centre @ found)
    return Decision(chosen, float(bound), expected, gap, radius, lengths, points, centre, worst)


def _merge(scenarios: np.ndarray, support: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct points, and the predictive probability of each."""
    further = scenarios[:0] if support is None else checked(support, "The support points")
    if further.shape[1:] != scenarios.shape[1:]:
        raise ValueError(
            f"The support has shape {further.shape}, but each of its rows must be a scenario, of "
            f"shape {scenarios.shape[1:]}."
        )
    points, which = np.unique(np.concatenate([scenarios, further]), axis=0, return_inverse=True)
    counts = np.bincount(which.ravel()[: len(scenarios)], minlength=len(points))
    return points, counts / len(scenarios)


def _build_ball(
    kind: str,
    radius: Any,
    source: Scenarios,
    points: np.ndarray,
    centre: np.ndarray,
    bandwidth: Any,
) -> tuple[Ball | None, float, np.ndarray | None]:
    if radius == 0:
        return None, 0.0, None
    if radius == "auto" and source.n_rows is None:
        raise ValueError(
            "Scenarios do not say how many rows of data lie behind them, which sets the radius. "
            "Pass the fit, or a number as radius."
        )
    n_rows = source.n_rows or 1
    if kind == "kl":
        radius = (source.n_parameters or 0) / (2 * n_rows) if radius == "auto" else radius
        return (
            Simplex() if radius >= -np.log(centre.min()) else KLBall(centre, radius),
            radius,
            None,
        )
    features, lengths = kernel_features(points, centre, bandwidth)
    if radius == "auto":
        radius = float(np.sqrt(max(1 - np.sum((centre @ features) ** 2), 1e-12) / n_rows))
    return MMDBall(centre, radius, features), radius, lengths


def _checked_costs(costs: Any, points: np.ndarray, variables: Sequence[Any]) -> Any:
    import cvxpy as cp

    if not isinstance(costs, cp.Expression) or costs.shape not in (
        (len(points),),
        (len(points), 1),
    ):
        raise ValueError(
            f"cost must return a cvxpy expression with one entry for each of the {len(points)} "
            f"scenarios, but it returned a {type(costs).__name__} of shape {np.shape(costs)}."
        )
    if not costs.is_convex():
        raise ValueError(
            "cvxpy cannot show that the cost is convex in x. Write it with cvxpy's functions, such "
            "as cp.pos, cp.abs and cp.maximum; to maximise a profit, return minus it."
        )
    if {each.id for each in variables}.isdisjoint(each.id for each in costs.variables()):
        raise ValueError("The cost does not depend on x. Build it from its first argument.")
    return costs.flatten(order="C")


def _minimise(
    ball: Ball | None, centre: np.ndarray, costs: Any, constraints: list[Any]
) -> tuple[np.ndarray, float, float]:
    """Set the variables. Return the worst distribution, the dual value, and the costs' spread."""
    import cvxpy as cp

    plain = cp.Problem(cp.Minimize(centre @ costs), constraints)
    if plain.is_mixed_integer():
        raise ValueError(
            "pb.decide needs continuous variables, and some are integers. Relax them, and round "
            "the result."
        )
    # The sample-average decision shows the size of the variables and of the costs.
    try:
        size = solve(centre @ costs, constraints)
        offset = float(centre @ costs.value)
        spread = float(np.sqrt(centre @ (costs.value - offset) ** 2))
    except Unbounded:  # which a ball may cure
        if ball is None:
            raise
        size, offset, spread = 1.0, 0.0, 1.0
    spread = max(spread, 1e-3 * abs(offset)) or size
    if ball is None:
        return centre, offset, spread
    unit = spread / size
    objective, own = ball.dual((costs - offset) / unit)
    solve(objective, [*own, *constraints], size)
    worst, bound = ball.certify((costs.value - offset) / unit)
    return worst, offset + unit * bound, spread
