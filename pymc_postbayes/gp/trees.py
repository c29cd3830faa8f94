"""PyMC's kernels and mean functions as trees, to copy with other values or to store.

PyMC has no way to list a sum's terms, so the trees are read from the objects' attributes, whatever
their names. That also serves a user's own subclasses. Only public names are stored.
"""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from numbers import Real
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance
from pymc.gp.mean import Mean
from pytensor.graph.basic import Variable

from pymc_postbayes.graphs.program import evaluate

type Edit = Callable[[Any, str, Any], Any]  # from a node, an attribute and its value to a new value

_MODULES = {"cov": (pm.gp.cov, BaseCovariance), "mean": (pm.gp.mean, Mean)}
_LISTS = (pm.gp.cov.Add, pm.gp.cov.Prod, pm.gp.cov.Kron)  # the kernels made from a list of others


def parts(node: Any) -> list[Any]:
    """Return the terms of a sum or the factors of a product."""
    return _kernel_list(vars(node))


def nodes(node: Any) -> Iterator[Any]:
    """Yield every kernel in a tree, parents first."""
    if isinstance(node, BaseCovariance):
        yield node
        node = list(vars(node).values())
    for child in node if isinstance(node, list) else ():
        yield from nodes(child)


def edited(node: Any, edit: Edit) -> Any:
    """Copy a tree, passing each value that is not itself a kernel through `edit`."""

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, BaseCovariance | Mean):
            return edited(value, edit)
        if isinstance(value, list | tuple) and not all(isinstance(x, Real) for x in value):
            return type(value)(visit(name, each) for each in value)
        return edit(node, name, value)

    twin = copy(node)
    vars(twin).update({name: visit(name, value) for name, value in vars(node).items()})
    if isinstance(twin, pm.gp.cov.Coregion) and hasattr(twin, "W"):
        return pm.gp.cov.Coregion(twin.input_dim, twin.W, twin.kappa, None, twin.active_dims)
    return twin


def number(value: Any) -> np.ndarray:
    return np.asarray(evaluate(value) if isinstance(value, Variable) else value, dtype=float)


def to_plain(value: Any) -> Any:
    """Describe a tree for JSON. Python code cannot be described, and raises TypeError."""
    if value is None or isinstance(value, Real):
        return np.asarray(value).item()
    if isinstance(value, list | tuple):
        return {type(value).__name__: [to_plain(each) for each in value]}
    if isinstance(value, np.ndarray):
        return {"array": value.tolist()}
    if isinstance(value, Variable):
        return {"tensor": evaluate(value).tolist()}
    name = type(value).__name__
    for tag, (module, _) in _MODULES.items():
        if getattr(module, name, None) is type(value):
            fields = {"parts": parts(value)} if isinstance(value, _LISTS) else vars(value)
            return {tag: [name, {key: to_plain(each) for key, each in fields.items()}]}
    raise TypeError(f"{value!r} is code.")


def from_plain(plain: Any) -> Any:
    if not isinstance(plain, dict):
        return plain
    ((tag, content),) = plain.items()
    if tag in ("list", "tuple"):
        items = [from_plain(each) for each in content]
        return items if tag == "list" else tuple(items)
    if tag in ("array", "tensor"):
        return np.array(content) if tag == "array" else pt.constant(np.array(content))
    (module, base), (name, attributes) = _MODULES[tag], content
    kind, fields = getattr(module, name), {k: from_plain(each) for k, each in attributes.items()}
    if kind in _LISTS:
        return kind(_kernel_list(fields))
    node = base.__new__(kind)
    vars(node).update(fields)
    return node


def _kernel_list(fields: Mapping[str, Any]) -> list[Any]:
    lists = (value for value in fields.values() if isinstance(value, list | tuple))
    return next(list(each) for each in lists if any(isinstance(x, BaseCovariance) for x in each))
