"""Recognising a graph that treats every row alike, and reducing it to one row."""

from collections.abc import Collection, Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import Elemwise

from pymc_postbayes.graphs.program import evaluate
from pymc_postbayes.graphs.walk import dependents, is_constant, operation, sources, unwrap

_FAR = 1e60


class NotElementwise(Exception):
    """The graph mixes entries of the data, so it has no form for one entry."""


def scalarise(
    outputs: Sequence[Variable],
    leaves: dict[Variable, Variable],
    y: Variable,
    stops: Collection[Variable],
) -> list[Variable]:
    """Rewrite `outputs`, elementwise in `y`, as scalar graphs in double precision.

    Whatever lies between the outputs and `y` or `stops` is copied. The other subgraphs become
    scalar placeholders, which are added to `leaves`, keyed by the subgraph that they stand for.
    """
    on_data = dependents(outputs, [y])
    inside = on_data | dependents(outputs, stops)
    done: dict[Variable, Variable] = {}

    def convert(var: Variable) -> Variable:
        var = unbroadcast(var)
        if var not in done:
            done[var] = build(var)
        return done[var]

    def build(var: Variable) -> Variable:
        if var in inside and var is not y and var not in stops:
            op, inputs = var.owner.op, var.owner.inputs
            is_cast = isinstance(op, Elemwise) and isinstance(op.scalar_op, ps.Cast)
            if is_cast and unwrap(inputs[0]) is y:
                return convert(inputs[0])
            if isinstance(op, Elemwise):
                operands = [convert(each) for each in inputs]
                if isinstance(op.scalar_op, ps.Sub) and isinstance(operands[0], Constant):
                    # The open end of a truncation would give a scale's gradient as 0 × ∞.
                    operands[0] = pt.constant(np.clip(operands[0].data, -_FAR, _FAR))
                return op(*operands, return_list=True)[var.index]
            if var in on_data:
                raise NotElementwise
        dtype = "bool" if var.dtype == "bool" else "float64"
        if all(var.type.broadcastable) and is_constant(var):
            return pt.constant(np.asarray(evaluate(var).item(), dtype))
        if var not in leaves:
            leaves[var] = pt.scalar(dtype=dtype)
        return leaves[var]

    return [convert(var) for var in outputs]


def unbroadcast(var: Variable) -> Variable:
    """Skip whatever only repeats a value, which a row at a time makes no difference."""
    while isinstance(op := operation(var := unwrap(var)), Alloc | ps.Second):
        var = var.owner.inputs[isinstance(op, ps.Second)]
    return var


def merge_stops(output: Variable, y: Variable, stops: Sequence[Variable]) -> list[Variable]:
    """Replace stops that are only ever used together, as in ``a + b * x``, by their combination."""
    stops = sources(output, stops)
    on_data = dependents([output], [y])
    for node in toposort([output], blockers=stops):
        var = unwrap(node.outputs[0])
        merged = sources(var, stops)
        if var in on_data or var in stops or not merged:
            continue
        gains_rows = not all(var.type.broadcastable) and all(merged[0].type.broadcastable)
        if len(merged) > 1 or gains_rows or not isinstance(node.op, Elemwise):
            still_used = sources(output, [*stops, var])
            if not set(merged).intersection(still_used):
                stops = still_used
    return stops
