"""Running the elementwise stretches of a Program as single Numba loops, for long jobs.

A loop takes about half a second to compile, once for each machine. It keeps no temporary arrays,
holds no lock on the interpreter, and is vectorised through exp and log.
"""

import hashlib
import importlib.util
import math
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
from pytensor.tensor.elemwise import Elemwise

from pymc_postbayes.graphs.program import Program, Step

type Shape = tuple[int, ...]

_LEAST_ENTRIES, _SHORT = 2**14, 12
_COMPILING = threading.Lock()

# Within a loop every value is a float, so a truth value is 0 or 1.
_FORMULAS: Mapping[type, str] = {
    **{ps.Sub: "{} - {}", ps.TrueDiv: "{} / {}", ps.Neg: "-{}", ps.Reciprocal: "1 / {}"},
    **{ps.Sqr: "{0} * {0}", ps.Sqrt: "np.sqrt({})", ps.Abs: "abs({})", ps.Identity: "{}"},
    **{ps.Exp: "simd.exp({})", ps.Log: "simd.log({})", ps.Log1p: "simd.log1p({})"},
    **{ps.Softplus: "simd.softplus({})", ps.Sigmoid: "simd.sigmoid({})"},
    **{ps.Switch: "{1} if {0} != 0 else {2}", ps.Second: "{1}", ps.Sign: "np.sign({})"},
    **{ps.Maximum: "{1} if {0} < {1} else {0}", ps.Minimum: "{1} if {0} > {1} else {0}"},
    ps.Clip: "{1} if {0} < {1} else {2} if {0} > {2} else {0}",
}
_TESTS: Mapping[type, str] = {
    **{ps.LT: "{} < {}", ps.LE: "{} <= {}", ps.GT: "{} > {}", ps.GE: "{} >= {}"},
    **{ps.EQ: "{} == {}", ps.NEQ: "{} != {}", ps.AND: "{} * {} != 0", ps.OR: "{} + {} != 0"},
    **{ps.Invert: "{} == 0", ps.IsNan: "{0} != {0}", ps.IsInf: "abs({}) == np.inf"},
}
_MODULE = """import numpy as np
from numba import njit
from pymc_postbayes.graphs import simd

@njit(cache=True, nogil=True, fastmath={{"contract"}}, error_model="numpy")
def loop({arguments}):
{body}
"""


def fuse(program: Program) -> Program:
    """Return a Program with the same results, in which each elementwise stretch is one step."""
    steps: list[Step] = []
    stretch: list[Step] = []

    def close(later: Sequence[Step]) -> None:
        reads, writes = _ends(stretch, later, program)
        if writes:
            inner = Program(reads, writes, tuple(stretch), {})
            steps.append(Step(_Stretch(inner, program.known), reads, writes, None))
        stretch.clear()

    for position, step in enumerate(program.steps):
        if _formula(step, program.known):
            stretch.append(step)
            continue
        if any(each.writes[0] in step.reads for each in stretch):
            close(program.steps[position:])
        steps.append(step)
    close(())
    return replace(program, steps=tuple(steps))


def _formula(step: Step, known: Mapping[int, Any]) -> str | None:
    """Return a step as scalar code with a place for each operand, if it has such a form."""
    if step.node is None or not isinstance(step.node.op, Elemwise):
        return None
    op, dtype = step.node.op.scalar_op, step.node.outputs[0].dtype
    if dtype == "bool":
        return f"1.0 if {_TESTS[type(op)]} else 0.0" if type(op) in _TESTS else None
    if not dtype.startswith("float"):
        return None
    if isinstance(op, ps.Add | ps.Mul):
        return (" + " if isinstance(op, ps.Add) else " * ").join(["{}"] * len(step.reads))
    if isinstance(op, ps.Pow):
        exponent = _literal(known.get(step.reads[1]))
        if exponent is None or exponent % 0.5 or not 0 < abs(exponent) < 9:
            return None
        factors = ["{0}"] * int(abs(exponent)) + ["np.sqrt({0})"] * bool(exponent % 1)
        return f"{'' if exponent > 0 else '1 / '}({' * '.join(factors)})"
    return "{}" if isinstance(op, ps.Cast) else _FORMULAS.get(type(op))


def _literal(value: Any) -> float | None:
    """Return a constant of the formula. Other numbers are data, and would spoil the cache."""
    if value is None or np.size(value) != 1:
        return None
    number = float(np.ravel(value)[0])
    return number if abs(number) < 9 and number % 0.5 == 0 else None


class _Stretch:
    """Elementwise steps, of which those with large results of one shape make one loop."""

    def __init__(self, program: Program, known: Mapping[int, Any]) -> None:
        self.program = program
        literals = {i: _literal(known.get(i)) for i in program.inputs}
        self.literals = {i: value for i, value in literals.items() if value is not None}
        self._plans: dict[tuple[Shape, ...], Program] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}}

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        key = tuple(map(np.shape, arguments))
        if key not in self._plans:
            self._plans[key] = self._plan(key)
        return self._plans[key](*arguments)

    def _plan(self, given: Sequence[Shape]) -> Program:
        program = self.program
        shapes = dict(zip(program.inputs, given, strict=True))
        groups: dict[Shape, list[Step]] = {}
        for step in program.steps:
            shapes[step.writes[0]] = shape = np.broadcast_shapes(*(shapes[i] for i in step.reads))
            groups.setdefault(shape, []).append(step)
        steps: list[Step] = []
        # Broadcasting only enlarges, so smaller results are never made from larger ones.
        for shape in sorted(groups, key=lambda shape: (math.prod(shape), len(shape))):
            group = groups[shape]
            is_costly = len(group) > 3 or any("simd" in str(_formula(s, {})) for s in group)
            if math.prod(shape) < _LEAST_ENTRIES or not is_costly:
                steps += group
                continue
            others = [step for step in program.steps if shapes[step.writes[0]] != shape]
            steps.append(_loop(group, *_ends(group, others, program), shapes, self.literals))
        return replace(program, steps=tuple(steps))


def _ends(
    steps: Sequence[Step], others: Sequence[Step], program: Program
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the registers that some steps need from outside, and those needed of them."""
    written = [step.writes[0] for step in steps]
    needed = {i for step in others for i in step.reads}.union(program.outputs)
    reads = dict.fromkeys(i for step in steps for i in step.reads if i not in written)
    return tuple(reads), tuple(i for i in written if i in needed)


def _loop(
    steps: Sequence[Step],
    reads: tuple[int, ...],
    writes: tuple[int, ...],
    shapes: Mapping[int, Shape],
    literals: Mapping[int, float],
) -> Step:
    """Write and load the code for steps whose results have one shape."""
    shape = shapes[writes[0]]
    axes = [axis for axis in range(-len(shape), 0) if shape[axis] > 1]
    if shape[axes[-1]] < _SHORT:  # such as a mixture's components: no use as the inner loop
        axes = [axes[-1], *axes[:-1]]

    def counters(i: int) -> list[str]:
        padded = (1,) * len(shape) + shapes[i]
        return [f"i{k}" if padded[axis] > 1 else "0" for k, axis in enumerate(axes)]

    names = {i: f"x{k}" for k, i in enumerate([*reads, *(step.writes[0] for step in steps)])}
    levels: list[list[str]] = [[] for _ in range(len(axes) + 1)]
    for k, i in enumerate(reads):
        # A value read ahead of the inner loop needs no check that an output overlaps it.
        depth = max((j + 1 for j, name in enumerate(counters(i)) if name != "0"), default=0)
        value = literals.get(i, f"in{k}[{', '.join(counters(i))}]")
        levels[depth].append(f"{names[i]} = {value}")
    for step in steps:
        formula = str(_formula(step, literals)).format(*(names[i] for i in step.reads))
        levels[-1].append(f"{names[step.writes[0]]} = {formula}")
    levels[-1] += [f"out{k}[{', '.join(counters(i))}] = {names[i]}" for k, i in enumerate(writes)]
    for k, level in enumerate(levels[:-1]):
        level.append(f"for i{k} in range(out0.shape[{k}]):")
    body = "\n".join("    " * (k + 1) + line for k, level in enumerate(levels) for line in level)
    arguments = [f"in{k}" for k in range(len(reads))] + [f"out{k}" for k in range(len(writes))]
    with _COMPILING:
        loop = _load(_MODULE.format(arguments=", ".join(arguments), body=body))
    is_test = {step.writes[0]: step.node.outputs[0].dtype == "bool" for step in steps}
    dtypes = [bool if is_test[i] else float for i in writes]
    return Step(_caller(loop, shape, axes, dtypes), reads, writes, None)


def _caller(loop: Any, shape: Shape, axes: Sequence[int], dtypes: Sequence[type]) -> Any:
    """Wrap a loop over `axes`, whose arrays are stored in that order and have no other axes."""
    order = [axis % len(shape) for axis in axes]
    order += [axis for axis in range(len(shape)) if axis not in order]
    stored, back = [shape[axis] for axis in order], np.argsort(order)

    def arranged(x: Any) -> np.ndarray:
        x = np.array(x, copy=None, ndmin=len(shape)).transpose(order)
        x = np.ascontiguousarray(x, float).reshape(x.shape[: len(axes)])
        x.flags.writeable = False  # Numba compiles again for each mix of writeable arguments
        return x

    def run(*arguments: Any) -> Sequence[np.ndarray]:
        outputs: list[np.ndarray] = [np.empty(stored[: len(axes)], dtype) for dtype in dtypes]
        loop(*map(arranged, arguments), *outputs)
        return [x.reshape(stored).transpose(back) for x in outputs]

    return run


@cache
def _load(source: str) -> Any:
    """Import a loop from a file in PyTensor's cache, since Numba caches only what has a file."""
    helpers = Path(__file__).with_name("simd.py").read_bytes()
    name = f"postbayes_{hashlib.sha256(helpers + source.encode()).hexdigest()[:24]}"
    path = Path(pytensor.config.base_compiledir) / "postbayes" / f"{name}.py"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(source)
        draft.replace(path)
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.loop
