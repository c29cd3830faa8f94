"""A predictor as a fixed matrix times a few effects, which are all that is not linear in θ.

A non-centred hierarchy has this form. A quadratic loss then needs no more rows than effects.
"""

from itertools import pairwise

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_postbayes.core.parameters import ThetaFunction
from pymc_postbayes.core.predictor import Predictor
from pymc_postbayes.core.profile import At
from pymc_postbayes.core.rows import Rows
from pymc_postbayes.core.sums import weighted
from pymc_postbayes.graphs.calculus import ArrayFunction
from pymc_postbayes.graphs.degree import degree
from pymc_postbayes.graphs.walk import dependents, rebuild

_LEAST_ROWS, _ROWS_PER_EFFECT, _MAX_ENTRIES = 400, 4, 2**24


class Factored(Predictor):
    """``matrix @ effects(θ) + offset``, in the place of a `whole` predictor."""

    def __init__(
        self, whole: Predictor, effects: ThetaFunction, matrix: np.ndarray, offset: np.ndarray
    ) -> None:
        super().__init__(whole.graph, whole.function, whole.is_linked)
        self.effects, self.matrix, self.offset = effects, matrix, offset
        self.index, self.size = effects.index, len(matrix)

    def value(self, theta: np.ndarray) -> np.ndarray:
        return self.effects.value(theta) @ self.matrix.T + self.offset

    def pullback(self, theta: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        return self.effects.value_and_pullback(theta, cotangent @ self.matrix)[1]

    def _differentiate(self, theta: np.ndarray) -> np.ndarray:
        return self.matrix @ self.effects.derivatives(theta, self.index).T


def factored(rows: Rows, counts: np.ndarray, mode: np.ndarray) -> tuple[Rows, np.ndarray]:
    """Return rows and counts with the same sum up to a constant, and quicker predictors if any."""
    if not rows.elementwise:
        return rows, counts
    rows = rows.with_predictors([_factor(each, mode) for each in rows.predictors])
    predictor, *others = rows.predictors
    is_quadratic = degree(rows.expression, dict.fromkeys(rows.slots, 1)) <= 2
    if others or not (is_quadratic and isinstance(predictor, Factored)):
        return rows, counts
    at: At = {predictor: predictor.value(mode[None])}
    slope, bend = (weighted(np.ravel(x), counts) for x in (rows.slopes(at), rows.curvatures(at)))
    if not np.all((bend > 0) | ((bend == 0) & (slope == 0))):
        return rows, counts
    # The sum is half the squared length of these residuals, which a rotation leaves as it is.
    root = np.sqrt(bend)
    residuals = np.column_stack([root[:, None] * predictor.matrix, slope / (root + (bend == 0))])
    triangle = np.linalg.qr(residuals, mode="r")
    matrix, effects = triangle[:, :-1], predictor.effects
    offset = triangle[:, -1] - matrix @ effects.value(mode[None])[0]
    slot = pt.dscalar()
    squares = Rows(slot**2 / 2, {slot: Factored(predictor, effects, matrix, offset)}, {})
    return squares, np.ones(len(matrix))


def _factor(predictor: Predictor, mode: np.ndarray) -> Predictor:
    if predictor.affine or predictor.size < _LEAST_ROWS:
        return predictor
    graph, parameters = predictor.function.graph, predictor.function.parameters
    values = {block.value: block.take(mode) for block in parameters.blocks}
    ends = _linear_in(graph, list(values))
    shapes = [parameters.at(var, mode).shape for var in ends]
    edges = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in shapes)])
    size = int(edges[-1])
    if size * _ROWS_PER_EFFECT > predictor.size or size * predictor.size > _MAX_ENTRIES:
        return predictor
    joined = pt.tensor(shape=(size,), dtype="float64")
    parts = map(pt.reshape, (joined[a:b] for a, b in pairwise(edges)), shapes)
    [linear] = rebuild([graph], dict(zip(ends, parts, strict=True)))
    outer = ArrayFunction([joined], linear, values)
    matrix = outer.pushforward(np.zeros(size), tangents=[np.eye(size)]).T
    effects = ThetaFunction(parameters, pt.concatenate([var.ravel() for var in ends]))
    return Factored(predictor, effects, matrix.copy(), outer.value(np.zeros((1, size)))[0])


def _linear_in(output: Variable, roots: list[Variable]) -> list[Variable]:
    """Return the variables nearest to the roots in which the output is still affine."""
    varying, pending = dependents([output], roots), [output]
    is_end: dict[Variable, bool] = {}
    while pending:
        if (var := pending.pop()) not in is_end:
            inputs = [x for x in var.owner.inputs if x in varying] if var.owner else []
            is_end[var] = not inputs or degree(var, dict.fromkeys(inputs, 1)) != 1
            pending += [] if is_end[var] else inputs
    return [var for var in is_end if is_end[var]]
