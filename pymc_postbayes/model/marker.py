"""The Op that carries a loss inside a model's graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise

from pymc_postbayes.calibration.resolved import ResolvedTerm
from pymc_postbayes.core.recipe import Observation
from pymc_postbayes.graphs.program import evaluate
from pymc_postbayes.graphs.walk import rebuild, unwrap


class LossMarker(OpFromGraph):
    """Each row's log-factor, −learning_rate × loss, with the term that it came from.

    An Op survives cloning, interventions and pickling, where a tag or a model attribute does not.
    Its inputs are the data, the `declared` term's arguments, and whatever else the loss reads.
    """

    def __init__(
        self, *args: Any, declared: Observation, training: Mapping[int, np.ndarray], **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.declared = declared
        self.training = training
        """The values, by input position, of the data that the loss was calibrated on."""

    def pullback(self, inputs: list[Variable], *args: Any) -> Any:
        # The inner graph checks this too, but nutpie does not pass on an error from a logp.
        for position, expected in self.training.items():
            data = inputs[position]
            if isinstance(data, SharedVariable | Constant) and not np.array_equal(
                evaluate(data), expected
            ):
                raise ValueError(_stale_message(self.declared.name))
        return super().pullback(inputs, *args)

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) and self.declared is other.declared  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return super().__hash__()


def read_marker(potential: Variable) -> Observation | None:
    """Return the term that a Potential stands for, if it is a loss."""
    if potential.owner is None or not isinstance(potential.owner.op, LossMarker):
        return None
    declared, (data, *inputs) = potential.owner.op.declared, potential.owner.inputs
    n_arguments = len(declared.recipe.template.inputs) - declared.recipe.n_roots
    return replace(declared, data=data, arguments=inputs[:n_arguments], variable=potential)


def build_marker(resolved: ResolvedTerm, model: pm.Model, guard_data: bool = True) -> Variable:
    """Return the term's log-factor for each row, as a graph of the variables of `model`."""
    term, observation = resolved.term, resolved.term.observation
    follows_data = _follows_data(resolved)
    rows = pt.add(
        *((piece if follows_data else piece.folded()).graph() for piece in resolved.pieces)
    )
    if np.any(term.counts != 1):
        rows = pt.switch(term.counts > 0, term.counts * rows, 0)
    if resolved.penalties:
        rows += pt.add(*resolved.penalties) / term.n_rows
    shape = observation.data.shape[: len(term.shape)] if follows_data else term.shape
    if len(term.shape) != 1:
        rows = pt.broadcast_to(rows, (pt.prod(shape, dtype="int64"),)).reshape(
            shape, ndim=len(term.shape)
        )

    # Reading a Deterministic, and not the expression behind it, lets pm.do on it take effect.
    upstream = set(ancestors(observation.arguments))
    named = {
        var.owner.inputs[0]: var
        for var in model.deterministics
        if var in upstream and unwrap(var) not in model.basic_RVs
    }
    [rows] = rebuild([rows], named, blockers=model.deterministics)

    declared = [observation.data, *observation.arguments]
    ends = {*declared, *model.named_vars.values()}
    further = [
        var
        for var in ancestors([rows], blockers=ends)
        if var not in declared
        and not isinstance(var, Constant)
        and (var in ends or var.owner is None)
    ]
    watched = [] if follows_data or not guard_data else _training_data(declared, model)
    outer = [*declared, *further, *(var for var in watched if var not in (*declared, *further))]
    inner = [var.type() for var in outer]
    training = {outer.index(var): var.get_value() for var in watched}
    unchanged = [_equals(inner[position], value) for position, value in training.items()]

    def checked(var: Variable) -> Variable:
        is_needed = unchanged and isinstance(var.type, pt.TensorType)
        return (
            CheckAndRaise(ValueError, _stale_message(term.name))(var, *unchanged)
            if is_needed
            else var
        )

    # Checking the inputs puts this error ahead of any that a changed shape would cause.
    [rows] = rebuild([rows], dict(zip(outer, map(checked, inner), strict=True)))
    marker = LossMarker(
        inner,
        [-rows],
        declared=replace(observation, arguments=(), data=None, variable=None),
        training=training,
        inline=True,
        name=type(observation.loss).__name__,
        on_unused_input="ignore",
    )
    return marker(*outer)


def _follows_data(resolved: ResolvedTerm) -> bool:
    """Say whether the loss holds no numbers that came from the present data."""
    term = resolved.term
    columns = [column for piece in resolved.pieces for column in piece.columns.values()]
    is_given = term.observation.learning_rate != "auto" and not term.observation.loss.needs_pilot(
        term
    )
    return (
        is_given
        and all(c.graph is not None or c.value.ndim == 0 for c in columns)
        and bool(np.all(term.counts == 1))
    )


def _training_data(inputs: Sequence[Variable], model: pm.Model) -> list[Variable]:
    values = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    found = ancestors(rebuild(inputs, values), blockers=model.free_RVs)
    return [
        var
        for var in found
        if isinstance(var, SharedVariable)
        and isinstance(var.type, pt.TensorType)
        and var not in model.dim_lengths.values()
    ]


def _equals(var: Variable, value: np.ndarray) -> Variable:
    """Compare with a value whose size may differ."""
    flat, expected = var.ravel(), pt.constant(np.ravel(value))
    common = pt.minimum(flat.size, np.size(value))
    return pt.eq(flat.size, np.size(value)) & pt.all(pt.eq(flat[:common], expected[:common]))


def _stale_message(name: str) -> str:
    return (
        f"The data of '{name}' have changed since its loss was calibrated. Use pb.sample, which "
        "calibrates it again, or sample the model that pb.generalise(model) returns."
    )
