"""The polynomial degree of a graph, which decides conjugacy without probing any values."""

from collections.abc import Mapping
from math import inf

import numpy as np
import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, extra_ops, math, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_postbayes.graphs.program import evaluate
from pymc_postbayes.graphs.walk import is_constant, operation, unwrap

# Linear in the first input, provided that the others are fixed.
_LINEAR_IN_FIRST = (
    ViewOp,
    DimShuffle,
    CheckAndRaise,
    math.Sum,
    basic.Alloc,
    basic.ExtractDiag,
    basic.Split,
    basic.ScalarFromTensor,
    basic.TensorFromScalar,
    extra_ops.Repeat,
    JoinDims,
    SplitDims,
    Reshape,
    SpecifyShape,
    subtensor.Subtensor,
    subtensor.AdvancedSubtensor,
    ps.TrueDiv,
    ps.Neg,
    ps.Identity,
)
_LINEAR_IN_ALL = (ps.Add, ps.Sub, basic.Join, basic.MakeVector)
_ASSIGNMENTS = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)


def degree(output: Variable, given: Mapping[Variable, float]) -> float:
    """Bound the total degree of `output`, given those of some inputs; ∞ if it is no polynomial."""
    degrees = dict(given)
    for node in toposort([output], blockers=list(given)):
        found = [degrees.get(var, 0) for var in node.inputs]
        if any(found):
            degrees.update(dict.fromkeys(node.outputs, _node_degree(node, found, degrees)))
    return degrees.get(output, 0)


def _node_degree(node: Apply, found: list[float], degrees: Mapping[Variable, float]) -> float:
    op = node.op
    if isinstance(op, Elemwise):
        op = op.scalar_op
    elif isinstance(op, Blockwise):
        op = op.core_op
    first, others = found[0], found[1:]
    match op:
        case Shape() | Shape_i():
            return 0
        case CheckParameterValue() if "mean(value" in op.msg:
            return first  # ZeroSumNormal's constraint, which its transform always meets
        case _ if isinstance(op, _LINEAR_IN_FIRST) and not any(others):
            return first
        case _ if isinstance(op, _LINEAR_IN_ALL):
            return max(found)
        case _ if isinstance(op, _ASSIGNMENTS) and not any(found[2:]):
            return max(found)
        case extra_ops.CumOp() if op.mode == "add":
            return first
        case ps.Cast() if node.outputs[0].dtype.startswith("float"):
            return first
        case ps.Mul() | math.Dot():
            return sum(found)
        case ps.Sqr():
            return 2 * first
        case ps.Pow() if not any(others):
            exponent = _whole_exponent(node.inputs[1])
            return exponent and first * exponent
        case ps.Second():
            return found[1]
        case ps.Switch() | SolveBase() if not first:
            return max(others)
        case ps.Log() if isinstance(operation(inner := unwrap(node.inputs[0])), ps.Exp):
            return degrees.get(inner.owner.inputs[0], 0)
        case OpFromGraph():
            given = {var: k for var, k in zip(op.inner_inputs, found, strict=True) if k}
            return max(degree(out, given) for out in op.inner_outputs)
    return inf


def _whole_exponent(var: Variable) -> float:
    if not is_constant(var):
        return inf
    values = np.unique(evaluate(var))
    return values.item() if values.size == 1 and values.item() in range(9) else inf
