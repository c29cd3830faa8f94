"""Where a density lives and whether it is smooth there, read from the graph of its logarithm."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.math import All, Max, Min
from scipy import special

from pymc_postbayes.graphs.degree import degree
from pymc_postbayes.graphs.walk import dependents, inline, operation, rebuild, unwrap

# Their graphs branch on y, but every branch is the same smooth function.
SMOOTH_FAMILIES = ("ExGaussian", "LogitNormal")

_KINKS = (
    *(ps.Abs, ps.Sign, ps.Clip, ps.Maximum, ps.Minimum, ps.Floor, ps.Ceil, ps.Trunc),
    *(ps.RoundHalfToEven, ps.Mod, ps.IntDiv, ps.LT, ps.LE, ps.GT, ps.GE, Max, Min),
)


@dataclass(frozen=True)
class Support:
    """An interval for each row, with a map z(y) from it to the real line.

    For counts the ends belong to the support, and z is y itself.
    """

    lower: Any = -np.inf
    upper: Any = np.inf
    discrete: bool = False

    @property
    def _bounded(self) -> tuple[bool, bool]:
        if self.discrete:
            return False, False
        return bool(np.isfinite(self.lower).all()), bool(np.isfinite(self.upper).all())

    @property
    def is_real_line(self) -> bool:
        return not self.discrete and not any(self._bounded)

    def to_real(self, y: np.ndarray) -> np.ndarray:
        below, above = self._bounded
        if not (below or above):
            return y
        with np.errstate(divide="ignore"):
            z = (np.log(y - self.lower) if below else 0) - (np.log(self.upper - y) if above else 0)
        return np.clip(z, -700, 700)

    def to_real_graph(self, y: Variable, lower: Variable, upper: Variable) -> Variable:
        below, above = self._bounded
        if not (below or above):
            return y
        return (pt.log(y - lower) if below else 0) - (pt.log(upper - y) if above else 0)

    def from_real(self, z: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            match self._bounded:
                case True, True:
                    return self.lower + (self.upper - self.lower) * special.expit(z)
                case True, False:
                    return self.lower + np.exp(z)
                case False, True:
                    return self.upper - np.exp(-z)
        return z

    def stretch(self, y: Variable, lower: Variable, upper: Variable) -> Variable:
        """Return dy/dz, which vanishes at each end, as a graph of y and the ends."""
        match self._bounded:
            case True, True:
                return (y - lower) * (upper - y) / (upper - lower)
            case True, False:
                return y - lower
            case False, True:
                return upper - y
        return pt.constant(1.0, dtype="float64")


@dataclass
class Anatomy:
    """What the graph of a log-density shows.

    `interior` is the log-density inside its support. Each of `edges` is an affine graph of y that
    is positive inside, with whether it may be zero. `atoms` are tests for special values of y.
    """

    interior: Variable
    edges: list[tuple[Variable, bool]]
    atoms: list[Variable]


def dissect(logp: Variable, y: Variable, discrete: bool) -> Anatomy:
    """Separate a log-density from the tests that it makes on y."""
    found = Anatomy(logp, [], [])

    def is_affine(var: Variable) -> bool:
        return degree(var, {y: 1}) == 1

    def resolve(node: Apply, inputs: list[Variable]) -> Sequence[Variable] | None:
        op = operation(node.outputs[0])
        if isinstance(op, ps.Switch) and degree(inputs[0], {y: 1}):
            test, if_true, if_false = inputs
            if not discrete and (truth := _almost_surely(test, y, found.atoms)) is not None:
                return [if_true if truth else if_false]
            for inside, kept, other in ((True, if_true, if_false), (False, if_false, if_true)):
                edges = list(_edges(test, inside)) if _is_minus_infinity(other) else [None]
                if all(edge is not None and degree(edge[0], {y: 1}) <= 1 for edge in edges):
                    found.edges.extend(edge for edge in edges if edge and is_affine(edge[0]))
                    return [kept]
        elif isinstance(op, ps.Log | ps.Sqrt | ps.Log1p | ps.Pow) and is_affine(inputs[0]):
            edge = inputs[0] + 1 if isinstance(op, ps.Log1p) else inputs[0]
            if degree(node.outputs[0], {y: 1}) == np.inf:  # a whole power takes any sign
                found.edges.append((edge, isinstance(op, ps.Sqrt | ps.Pow)))
        return None

    [found.interior] = rebuild([logp], {}, resolve)
    return found


def ends(
    edges: Sequence[tuple[Variable, bool]],
    at: Callable[[Variable, float], np.ndarray],
    discrete: bool,
) -> tuple[Any, Any]:
    """Solve each edge for y, given a way to evaluate it at one y, and intersect the half-lines."""
    lower, upper = np.array(-np.inf), np.array(np.inf)
    for edge, closed in edges:
        with np.errstate(all="ignore"):
            offset = at(edge, 0.0)
            step = float(np.max(np.abs(offset), where=np.isfinite(offset), initial=1))
            slope = (at(edge, step) - offset) / step
            root = np.where(np.isfinite(offset), -offset / slope, np.nan)
        shift = 1 if discrete and not closed else 0
        lower = np.fmax(lower, _collapse(np.where(slope > 0, root + shift, -np.inf)))
        upper = np.fmin(upper, _collapse(np.where(slope < 0, root - shift, np.inf)))
    return _collapse(lower), _collapse(upper)


def has_kink(output: Variable, roots: Sequence[Variable]) -> bool:
    """Say whether `output` passes `roots` through an operation with a corner or a jump."""
    varying = dependents([output], roots)
    nodes = list(toposort([output], blockers=roots))
    corners = {
        node.outputs[0]
        for node in nodes
        if isinstance(operation(node.outputs[0]), _KINKS) and node.outputs[0] in varying
    }
    return output in corners or any(
        not corners.isdisjoint(node.inputs) and not _rounds_corner(node) for node in nodes
    )


def _rounds_corner(node: Apply) -> bool:
    """|x|^p has two derivatives when p ≥ 2, and log |x| is smooth wherever it is finite."""
    op = operation(node.outputs[0])
    if not isinstance(operation(node.inputs[0]), ps.Abs):
        return False
    exponent = unwrap(node.inputs[-1])
    is_high = isinstance(exponent, Constant) and bool(np.all(exponent.data >= 2))
    return isinstance(op, ps.Sqr | ps.Log) or (isinstance(op, ps.Pow) and is_high)


def _almost_surely(test: Variable, y: Variable, atoms: list[Variable]) -> bool | None:
    """Return the outcome of a test at all but isolated values of y, if there is one."""
    test = unwrap(test)
    op = operation(test)
    if not degree(test, {y: 1}):
        return None
    if isinstance(op, ps.EQ | ps.NEQ):
        atoms.append(pt.eq(*test.owner.inputs))
        return isinstance(op, ps.NEQ)
    if isinstance(op, ps.IsNan | ps.IsInf):
        return False
    if isinstance(op, ps.AND | ps.OR):
        parts = [_almost_surely(part, y, atoms) for part in test.owner.inputs]
        decisive = isinstance(op, ps.OR)
        if decisive in parts or None not in parts:
            return decisive if decisive in parts else not decisive
    return None


def _edges(test: Variable, outcome: bool) -> Iterator[tuple[Variable, bool] | None]:
    """Write "`test` has this outcome" as inequalities that all hold; None for any other part."""
    test = unwrap(test)
    op = operation(test)
    if isinstance(op, ps.AND if outcome else ps.OR):
        for part in test.owner.inputs:
            yield from _edges(part, outcome)
    elif isinstance(op, ps.Invert):
        yield from _edges(test.owner.inputs[0], not outcome)
    elif isinstance(op, ps.GT | ps.GE | ps.LT | ps.LE):
        left, right = test.owner.inputs
        larger_left = isinstance(op, ps.GT | ps.GE) == outcome
        yield (
            left - right if larger_left else right - left,
            isinstance(op, ps.GE | ps.LE) == outcome,
        )
    else:
        yield None


def _is_minus_infinity(var: Variable) -> bool:
    var = unwrap(var)
    return isinstance(var, Constant) and bool(np.all(np.isneginf(var.data)))


def _collapse(values: np.ndarray) -> Any:
    return float(values.flat[0]) + 0.0 if np.all(values == values.flat[0]) else values


def split_checks(rows: Variable, y: Variable) -> tuple[Variable, list[Variable]]:
    """Take PyMC's checks on parameters out of a log-density, as a list of conditions."""
    conditions: list[Variable] = []
    on_data = dependents([rows], [y])

    def collect(var: Variable) -> None:
        if isinstance(operation(var), All | MakeVector | ScalarFromTensor):
            for part in var.owner.inputs:
                collect(part)
        else:
            conditions.append(var)

    def rule(node: Apply, new: list[Variable]) -> list[Variable] | None:
        if isinstance(node.op, CheckParameterValue) and on_data.isdisjoint(node.inputs[1:]):
            for condition in new[1:]:
                collect(condition)
            return new[:1]
        return None

    outside = [var for var in ancestors([rows]) if var not in on_data]
    [rows] = rebuild([rows], {}, rule, outside)
    return inline([rows], outside, reductions=False)[0], conditions
