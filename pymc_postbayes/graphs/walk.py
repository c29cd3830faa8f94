"""Walking and rebuilding graphs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import reduce

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Prod, Sum
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape

_MAX_UNROLLED = 16


def operation(var: Variable) -> object:
    """Return the Op that made `var`, or its scalar Op if that is elementwise."""
    if var.owner is None:
        return None
    op = var.owner.op
    return op.scalar_op if isinstance(op, Elemwise) else op


def dependents(outputs: Sequence[Variable], roots: Iterable[Variable]) -> set[Variable]:
    """Return the variables under `outputs` whose values, not just shapes, depend on `roots`."""
    found = set(roots)
    for node in toposort(outputs, blockers=list(found)):
        if not isinstance(node.op, Shape | Shape_i) and not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def sources(output: Variable, roots: Sequence[Variable]) -> list[Variable]:
    """Return those of `roots` that the value of `output` depends on directly."""
    seen, pending, ends = set(), [output], set(roots)
    while pending:
        var = pending.pop()
        if var not in seen:
            seen.add(var)
            if var not in ends and var.owner and not isinstance(var.owner.op, Shape | Shape_i):
                pending.extend(var.owner.inputs)
    return [root for root in roots if root in seen]


def is_constant(var: Variable) -> bool:
    return all(each.owner or isinstance(each, Constant) for each in ancestors([var]))


def is_random(var: Variable) -> bool:
    return any(isinstance(each.type, RandomType) for each in ancestors([var]))


def unwrap(var: Variable) -> Variable:
    """Skip views, shape annotations and leading axes of length one."""
    while var.owner is not None:
        op = var.owner.op
        pads_left = isinstance(op, DimShuffle) and op.is_left_expand_dims
        if not (pads_left or isinstance(op, ViewOp | SpecifyShape)):
            break
        var = var.owner.inputs[0]
    return var


def rebuild(
    outputs: Sequence[Variable],
    replace: Mapping[Variable, Variable],
    rule: Callable[[Apply, list[Variable]], Sequence[Variable] | None] | None = None,
    blockers: Collection[Variable] = (),
) -> list[Variable]:
    """Copy a graph with substitutions, leaving the original and every unaffected node as they are.

    `rule` may return the outputs of a node from its new inputs. Unlike ``graph_replace``, this
    never clones what lies above a replacement, so model variables keep their identity.
    """
    new = dict(replace)
    for node in toposort(outputs, blockers=[*replace, *blockers]):
        inputs = [new.get(var, var) for var in node.inputs]
        made = rule(node, inputs) if rule else None
        if made is None and any(a is not b for a, b in zip(inputs, node.inputs, strict=True)):
            made = node.clone_with_new_inputs(inputs, strict=False).outputs
        for old, var in zip(node.outputs, made or (), strict=False):
            new.setdefault(old, var)
    return [new.get(var, var) for var in outputs]


def inline(
    outputs: Sequence[Variable], blockers: Collection[Variable] = (), reductions: bool = True
) -> list[Variable]:
    """Expand inner graphs, and turn PyMC's parameter checks into a log-density of −∞.

    Without `reductions`, Ops such as logsumexp stay whole, since their insides only look kinked.
    """

    def expands(op: OpFromGraph) -> bool:
        if op.is_inline:
            return True
        is_entrywise = all(isinstance(n.op, Elemwise | DimShuffle) for n in op.fgraph.toposort())
        is_users = type(op) is OpFromGraph and op.pullback_overrides is not None
        return (reductions or is_entrywise) and not is_users

    def rule(node: Apply, inputs: list[Variable]) -> Sequence[Variable] | None:
        if isinstance(node.op, OpFromGraph) and expands(node.op):
            return inline(node.op.fgraph.bind(inputs), inputs, reductions)
        core = node.op.core_op if isinstance(node.op, Blockwise) else None
        if isinstance(core, OpFromGraph) and expands(core):
            single = [var.type() for var in core.fgraph.inputs]
            inner = inline(core.fgraph.bind(single), single, reductions)
            batched = vectorize_graph(inner, dict(zip(single, inputs, strict=True)))
            return [pt.atleast_Nd(x, n=y.ndim) for x, y in zip(batched, node.outputs, strict=True)]
        if isinstance(node.op, CheckParameterValue) and node.op.can_be_replaced_by_ninf:
            return [pt.switch(pt.all(inputs[1:]), inputs[0], -np.inf)]
        if isinstance(node.op, Shape) and None not in inputs[0].type.shape:
            return [pt.constant(np.array(inputs[0].type.shape, "int64"))]
        if isinstance(node.op, Prod) and inputs[0].dtype.startswith("float"):
            return [_product(inputs[0], node.op.axis)]
        # NumPy would refuse the axis of such a sum.
        is_idle_sum = isinstance(node.op, Sum) and inputs[0].ndim == 0
        if is_idle_sum or isinstance(node.op, CheckAndRaise):
            return inputs[:1]
        return None

    return rebuild(outputs, {}, rule, blockers)


def vectorised(
    outputs: Sequence[Variable], inputs: Sequence[Variable]
) -> tuple[list[Variable], list[Variable]]:
    """Return new inputs and outputs that each have a first axis for a batch."""
    batch = [pt.tensor(dtype=var.dtype, shape=(None, *var.type.shape)) for var in inputs]
    found = vectorize_graph(outputs, dict(zip(inputs, batch, strict=True)))
    padded = [pt.atleast_Nd(new, n=old.ndim + 1) for old, new in zip(outputs, found, strict=True)]
    return batch, inline(padded)


def _product(x: Variable, axes: Sequence[int] | None) -> Variable:
    """Return a product in a form that PyTensor can differentiate twice."""
    for axis in sorted(range(x.ndim) if axes is None else axes, reverse=True):
        length = x.type.shape[axis]
        if length and length <= _MAX_UNROLLED:
            x = reduce(pt.mul, (x[(slice(None),) * axis + (k,)] for k in range(length)))
        else:
            x = pt.prod(x, axis, no_zeros_in_input=True)
    return x
