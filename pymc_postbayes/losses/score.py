"""The score s = ∂ log p / ∂y of a density, and its slope, derived from the log-density's graph."""

import weakref

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph

from pymc_postbayes.core.density import Density
from pymc_postbayes.graphs.calculus import derivative, simplified_derivative
from pymc_postbayes.graphs.degree import degree

_MAX_TABLE_ENTRIES = 2**24
_derived: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


def score_and_slope(density: Density) -> tuple[Variable, Variable]:
    """Return s, and each component's derivative in its own component of y."""
    if density not in _derived:
        y = density.term.y
        score = simplified_derivative(density.kernel, y)
        _derived[density] = tuple(
            _tabulated(each, density) for each in (score, own_slope(score, y))
        )
    return _derived[density]


def own_slope(values: Variable, y: Variable) -> Variable:
    """Differentiate each entry of `values`, broadcast against y, in the matching entry of y."""
    if y.ndim < 2:
        return simplified_derivative(values + pt.zeros_like(y), y)
    is_one_for_a_row = values.ndim < 2 or values.type.broadcastable[1]
    if is_one_for_a_row:
        return derivative(values, y)
    axis = pt.tensor(shape=y.type.shape[1:])
    along_axis = derivative(values * axis, y) @ axis
    return vectorize_graph(along_axis, {axis: pt.constant(np.eye(y.type.shape[1]))}).T


def _tabulated(expression: Variable, density: Density) -> Variable:
    """Replace an array that is affine in the predictors by its table of coefficients.

    In an exponential family this does the work on the sufficient statistics once.
    """
    term = density.term
    rows = term.rows(expression)
    sizes = [predictor.size for predictor in rows.predictors]
    is_affine = degree(expression, dict.fromkeys(rows.slots, 1)) == 1
    if (
        term.elementwise
        or not is_affine
        or sum(sizes) * term.values.size > _MAX_TABLE_ENTRIES
        or any(map(term.varies_by_row, rows.predictors))
    ):
        return expression
    flat = term.rows(pt.broadcast_to(expression, term.values.shape).ravel())

    def at(point: np.ndarray) -> np.ndarray:
        parts = np.split(point[None], np.cumsum(sizes)[:-1], axis=1)
        return np.nan_to_num(flat.values(dict(zip(rows.predictors, parts, strict=True)))[0]).clip(
            -1e100, 1e100
        )

    offset = at(np.zeros(sum(sizes)))
    step = 1 + np.median(np.abs(offset))
    table = np.column_stack([(at(step * unit) - offset) / step for unit in np.eye(sum(sizes))])
    return (pt.constant(offset) + pt.constant(table) @ pt.concatenate(list(rows.slots))).reshape(
        term.values.shape
    )
