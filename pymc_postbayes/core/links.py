"""Links, which put a distribution's parameters on an unbounded scale."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_postbayes.core.parameters import Parameters
from pymc_postbayes.graphs.program import Program
from pymc_postbayes.graphs.walk import operation, sources, unwrap


@dataclass(frozen=True)
class Link:
    """A map from a parameter's range to the real line."""

    forward: Callable[[Variable], Variable]
    inverse: Callable[[Variable], Variable]


IDENTITY = Link(lambda x: x, lambda x: x)
LOG = Link(pt.log, pt.exp)
LOGIT = Link(lambda p: pt.log(p) - pt.log1p(-p), pt.sigmoid)


def cancel_link(link: Link, var: Variable, parameters: Parameters) -> Variable | None:
    """Apply `link` to a graph of values by undoing its own exp or sigmoid, if it has one.

    This keeps a GLM's predictor visibly affine in θ, so that its Jacobian is found only once.
    """
    values = [block.value for block in parameters.blocks]

    def undo(var: Variable) -> Variable | None:
        if not sources(var, values):
            inside = np.all(parameters.at(var, parameters.initial) > 0)
            return link.forward(var.astype("float64")) if inside else None
        op, inputs = operation(var), var.owner.inputs if var.owner else []
        if isinstance(op, ps.Exp if link is LOG else ps.Sigmoid):
            return inputs[0]
        if isinstance(op, DimShuffle | Subtensor | AdvancedSubtensor):
            inner = undo(inputs[0])
            return None if inner is None else op(inner, *inputs[1:])
        if unwrap(var) is not var:
            return undo(inputs[0])
        if link is not LOG or not isinstance(op, ps.Mul | ps.TrueDiv | ps.Reciprocal):
            return None
        logs = [undo(factor) for factor in inputs]
        if any(log is None for log in logs):
            return None
        return pt.add(*logs) if isinstance(op, ps.Mul) else pt.add(0, *logs[:-1]) - logs[-1]

    return var if link is IDENTITY else undo(var)


def choose_link(
    var: Variable,
    slot: Variable,
    conditions: list[Variable],
    parameters: Parameters,
    is_custom: bool,
) -> Link:
    """Choose a parameter's link from the range that `conditions` on its placeholder allow.

    A CustomDist seldom states a range, so there a parameter that is built positive gets a log.
    """
    if not conditions:
        is_positive = cancel_link(LOG, parameters.in_values(var), parameters) is not None
        return LOG if is_positive and is_custom else IDENTITY
    if np.any(parameters.at(var, parameters.probe) == 0):
        return IDENTITY
    probes = np.array([-1e9, -1e-9, 1e-9, 1 - 1e-9, 1 + 1e-9, 1e9])
    valid = np.all(Program.from_graph([slot], conditions)(probes), axis=0)
    for link, inside in ((LOG, probes > 0), (LOGIT, (probes > 0) & (probes < 1))):
        if np.array_equal(valid, inside):
            return link
    return IDENTITY
