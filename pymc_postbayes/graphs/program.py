"""Running a graph with NumPy.

Compiling a graph takes seconds, far more than most fits here. PyTensor's Python linker starts at
once, but it refuses to broadcast at run time and calls some scalar Ops entry by entry. A Program
broadcasts freely, so one scalar graph serves any number of rows, draws and quadrature nodes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise

from pymc_postbayes.graphs.loops import run_loop, run_loops
from pymc_postbayes.graphs.operations import Function, implementation
from pymc_postbayes.graphs.walk import inline, vectorised

type Special = Callable[[Apply], Function | None]

_COMPILED_CALL = 250  # NumPy calls that take as long as entering one compiled scan of a batch


class Step(NamedTuple):
    """A function from some registers to others, and the node that it stands for, if only one."""

    function: Function
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    node: Any


@dataclass(frozen=True)
class Program:
    """Steps that read and write numbered registers, some of which are `known` in advance."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    steps: tuple[Step, ...]
    known: Mapping[int, Any]

    @classmethod
    def from_graph(
        cls,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        special: Special = lambda node: None,
    ) -> "Program":
        """Translate a graph. Repeated work is merged, and shared variables are read now.

        `special` may give a node another function than its usual one.
        """
        registers = {var: i for i, var in enumerate(inputs)}
        known: dict[int, Any] = {}
        merged: dict[Any, tuple[int, ...]] = {}
        steps: list[Step] = []

        def register(var: Variable) -> int:
            if var not in registers:
                registers[var] = len(registers)
                known[registers[var]] = _stored_value(var)
            return registers[var]

        for node in toposort(outputs, blockers=inputs):
            reads = tuple(register(var) for var in node.inputs)
            if (node.op, reads) not in merged:
                merged[node.op, reads] = tuple(len(registers) + i for i in range(node.nout))
                function = special(node) or _batch_of_loops(node) or implementation(node)
                steps.append(Step(function, reads, merged[node.op, reads], node))
            for var, written in zip(node.outputs, merged[node.op, reads], strict=True):
                registers[var if var not in registers else object()] = written
        results = tuple(register(var) for var in outputs)
        return cls(tuple(range(len(inputs))), results, tuple(steps), known).given({})

    def given(self, values: Mapping[int, Any]) -> "Program":
        """Fix the inputs at some positions, and do once all the work that needs no others."""
        known = {**self.known, **{self.inputs[i]: value for i, value in values.items()}}
        steps = []
        with np.errstate(all="ignore"):
            for step in self.steps:
                if all(i in known for i in step.reads):
                    results = step.function(*(known[i] for i in step.reads))
                    known.update(zip(step.writes, results, strict=True))
                else:
                    steps.append(step)
        needed = {i for step in steps for i in step.reads}.union(self.outputs)
        inputs = tuple(register for i, register in enumerate(self.inputs) if i not in values)
        known = {i: value for i, value in known.items() if i in needed}
        return Program(inputs, self.outputs, tuple(steps), known)

    @cached_property
    def _plan(self) -> list[tuple[Any, ...]]:
        # Dropping each array after its last use lets the allocator reuse warm memory.
        last_use = {i: k for k, step in enumerate(self.steps) for i in step.reads}
        expiring: list[list[int]] = [[] for _ in self.steps]
        for i, k in last_use.items():
            if i not in self.outputs:
                expiring[k].append(i)
        return [(*step[:3], expired) for step, expired in zip(self.steps, expiring, strict=True)]

    @np.errstate(all="ignore")
    def __call__(self, *arguments: Any) -> list[Any]:
        values = dict(self.known)
        values.update(zip(self.inputs, arguments, strict=True))
        for function, reads, writes, expired in self._plan:
            # On small arrays this loop costs as much as the arithmetic, hence the common cases.
            if len(writes) != 1 or not 0 < len(reads) < 3:
                values.update(zip(writes, function(*[values[i] for i in reads]), strict=True))
            elif len(reads) == 2:
                [values[writes[0]]] = function(values[reads[0]], values[reads[1]])
            else:
                [values[writes[0]]] = function(values[reads[0]])
            for i in expired:
                del values[i]
        results = [values[i] for i in self.outputs]
        return [x if isinstance(x, np.random.Generator) else np.asarray(x) for x in results]


def evaluate(output: Variable) -> np.ndarray:
    """Return the value of a graph that has no inputs."""
    return Program.from_graph([], [output], uncompiled)()[0]


def uncompiled(node: Apply, special: Special | None = None) -> Function | None:
    """Give a scan a loop in Python, for a Program that runs too seldom to repay compiling it."""
    if not isinstance(node.op, Scan):
        return None
    inputs = [var.type() for var in node.op.fgraph.inputs]
    step = Program.from_graph(inputs, inline(node.op.fgraph.bind(inputs)), special or uncompiled)
    return partial(run_loop, node.op.info, step)


def _batch_of_loops(node: Apply) -> Function | None:
    op: Any = node.op.core_op if isinstance(node.op, Blockwise) else None
    if not isinstance(op, Scan) or op.info.as_while or node.inputs[0].ndim != 1:
        return None
    inputs = [var.type() for var in op.fgraph.inputs]
    batch, outputs = vectorised(inline(op.fgraph.bind(inputs)), inputs)
    step, one_by_one = Program.from_graph(batch, outputs), implementation(node)

    def run(n_steps: np.ndarray, *outer: np.ndarray) -> Sequence[Any]:
        is_quicker = n_steps[0] * len(step.steps) < _COMPILED_CALL * max(map(len, outer))
        if is_quicker and not np.ptp(n_steps):
            return run_loops(op.info, step, int(n_steps[0]), *outer)
        return one_by_one(n_steps, *outer)

    return run


def _stored_value(var: Variable) -> Any:
    if isinstance(var, Constant):
        return var.data
    if isinstance(var, SharedVariable):
        return var.get_value(borrow=True)
    raise ValueError(f"The graph needs a value for {var}.")
