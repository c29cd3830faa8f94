"""Fitting the numbers in any of PyMC's covariance functions."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache, reduce
from itertools import count
from operator import add
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.gp import cov

from pymc_postbayes.gp import trees
from pymc_postbayes.gp.data import locate_and_scale
from pymc_postbayes.gp.kernels import SHRINKAGES, Block, BlockAt
from pymc_postbayes.graphs.program import Program

_FITTED: dict[type, tuple[str, ...]] = {
    cov.Stationary: ("ls", "period", "alpha"),
    cov.WrappedPeriodic: ("period",),
    cov.Polynomial: ("offset",),
    cov.Coregion: ("W", "kappa"),
    cov.Constant: ("c",),
    cov.WhiteNoise: ("sigma",),
}
_UNCONSTRAINED = "W"
_IGNORE_SHIFTS = cov.Stationary | cov.WrappedPeriodic | cov.Combination | cov.Exponentiated
_SIZE_ONLY = cov.Constant | cov.WhiteNoise
_NUDGE = 1e-5


class _Slot(NamedTuple):
    name: str
    value: np.ndarray
    node: Any

    @property
    def is_positive(self) -> bool:
        return self.name.rpartition(".")[2] != _UNCONSTRAINED


class UserKernel:
    """A sum of terms, each η² times a shape whose own hyperparameters are the slots.

    θ holds the log of the whole variance, then each term's log share if there are several terms,
    then the slots.
    """

    def __init__(self, kernel: Any, X: np.ndarray, y_scale: float) -> None:
        self.y_scale, (self.centre, self.spread) = y_scale, locate_and_scale(X)
        self.sample = X[:: max(len(X) // 500, 1)]
        nodes = list(trees.nodes(kernel))
        self.copies = 12 + 4 * len(nodes) * X.shape[1]
        # PyMC expands squared distances, which loses their digits far from the origin.
        is_stationary = all(isinstance(node, _IGNORE_SHIFTS | _SIZE_ONLY) for node in nodes)
        self.origin = self.centre * is_stationary

        terms = trees.parts(kernel) if isinstance(kernel, cov.Add) else [kernel]
        self.shapes, sizes = zip(*map(_shape_and_size, terms), strict=True)
        self.slots, self.etas = _name_slots(self.shapes)
        self.names = ["eta", *(self.etas if len(terms) > 1 else [])]
        self.names += [slot.name for slot in self.slots for _ in range(slot.value.size)]
        self.idle = np.zeros(len(self.names), bool)
        values = {slot.name: slot.value for slot in self.slots}
        self.levels = np.array([self._mean_variance(shape) for shape in self.shapes])
        self.given: Any = self.encode(values | dict(zip(self.etas, np.sqrt(sizes), strict=True)))

    def between(self, X: np.ndarray, Z: np.ndarray | None = None) -> BlockAt:
        return self._block(lambda k: k(X - self.origin, None if Z is None else Z - self.origin))

    def diagonal(self, X: np.ndarray) -> BlockAt:
        return self._block(lambda k: k(X - self.origin, diag=True))

    def starts(self) -> Iterator[np.ndarray]:
        """Balance the terms, and scale the lengthscales together from the spread of the inputs."""
        wrapped = [
            node.cov_func
            for shape in self.shapes
            for node in trees.nodes(shape)
            if isinstance(node, cov.WrappedPeriodic)
        ]
        lengths = [
            slot
            for slot in self.slots
            if slot.name.rpartition(".")[2] == "ls"
            and not (isinstance(slot.node, cov.Periodic | cov.Cosine) or slot.node in wrapped)
        ]
        typical = {slot.name: np.log(slot.value).mean() for slot in lengths}
        for share in SHRINKAGES if lengths else [1.0]:
            theta = self.given.copy()
            theta[: len(theta) - sum(slot.value.size for slot in self.slots)] = 0
            for slot in lengths:
                spread = np.nan_to_num(self.spread, posinf=1.0)[slot.node.active_dims]
                span = np.sqrt(len(spread)) * spread
                span = span if slot.value.size > 1 else np.linalg.norm(spread)
                relative = typical[slot.name] - max(typical.values())
                theta[np.equal(self.names, slot.name)] = np.log(share * span) + relative
            yield theta

    def roughened(self, theta: np.ndarray, column: int) -> Iterator[np.ndarray]:
        return self.starts()

    def metric(self, X: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return (X - self.centre) / (self.spread * np.sqrt(X.shape[1]))

    def describe(self, theta: np.ndarray) -> dict[str, Any]:
        sizes, values = self._unpack(theta, np)
        etas = self.y_scale * np.sqrt(sizes)
        named = zip([*self.etas, *(s.name for s in self.slots)], [*etas, *values], strict=True)
        return {name: value if np.ndim(value) else float(value) for name, value in named}

    def encode(self, hyperparameters: Mapping[str, Any]) -> np.ndarray:
        etas = np.array([hyperparameters[name] for name in self.etas])
        variances = np.log((etas / self.y_scale) ** 2 * self.levels)
        entries = [[variances.max()], variances - variances.max() if len(etas) > 1 else []]
        for slot in self.slots:
            value = np.ravel(hyperparameters[slot.name])
            entries.append(np.log(value) if slot.is_positive else value)
        return np.concatenate(entries)

    def to_pymc(self, theta: np.ndarray) -> Any:
        sizes, values = self._unpack(theta, np)
        return self._assemble(self.y_scale**2 * sizes, values)

    def _unpack(self, theta: Any, maths: Any) -> tuple[Any, list[Any]]:
        """Return the terms' η² and the slots' values, as numbers or as graphs."""
        terms = len(self.shapes)
        position = 1 + terms * (terms > 1)
        sizes = maths.exp(theta[0] + (theta[1:position] if terms > 1 else 0)) / self.levels
        values = []
        for slot in self.slots:
            value = theta[position : position + slot.value.size].reshape(slot.value.shape)
            values.append(maths.exp(value) if slot.is_positive else value)
            position += slot.value.size
        return sizes, values

    def _assemble(self, sizes: Any, values: list[Any]) -> Any:
        remaining = iter(values)

        def fill(node: Any, name: str, value: Any) -> Any:
            return next(remaining) if _is_fitted(node, name, value) else value

        terms = []
        for shape, term in zip(self.shapes, count()):
            if isinstance(shape, _SIZE_ONLY):
                power = 1 if isinstance(shape, cov.Constant) else 0.5
                terms.append(type(shape)(sizes[term] ** power))
            else:
                terms.append(trees.edited(shape, fill) * sizes[term])
        # PyMC cannot add two terms unless one of them reads the inputs.
        return reduce(add, sorted(terms, key=lambda term: isinstance(term, _SIZE_ONLY)))

    def _block(self, apply: Callable[[Any], Any]) -> BlockAt:
        symbol = pt.tensor(shape=(len(self.names),), dtype="float64")
        K = apply(self._assemble(*self._unpack(symbol, pt)))
        forward = Program.from_graph([symbol], [K])

        @cache
        def backward() -> Program:
            G = K.type()
            return Program.from_graph([symbol, G], [pt.grad(None, symbol, known_grads={K: G})])

        def block(theta: np.ndarray) -> Block:
            (values,) = forward(theta)

            def push(v: np.ndarray) -> np.ndarray:
                """Differences suffice here, since only the curvature uses them."""
                moved = [forward(theta + step)[0] @ v for step in _NUDGE * np.eye(len(theta))[1:]]
                base = values @ v
                return np.column_stack([base, *((each - base) / _NUDGE for each in moved)])

            return Block(values, lambda G: backward()(theta, G)[0], push)

        return block

    def _mean_variance(self, shape: Any) -> float:
        return float(trees.number(shape(self.sample - self.origin, diag=True)).mean()) or 1.0


def with_intercept(kernel: Any, X: np.ndarray) -> Any:
    """Centre a sum's lines and polynomials on the inputs, and give a line an intercept.

    A Linear kernel alone pins the line to the prior mean at its `c`, which suits only a mean that
    was chosen for it. Far from the data, `c` also leaves the matrix too ill-conditioned to fit.
    """
    centre, spread = locate_and_scale(X)
    terms = list(trees.parts(kernel)) if isinstance(kernel, cov.Add) else [kernel]
    shapes, sizes = zip(*map(_shape_and_size, terms), strict=True)
    lacks_level = False
    for i, shape in enumerate(shapes):
        trend, *others = trees.parts(shape) if isinstance(shape, cov.Prod) else [shape]
        if others or type(trend) not in (cov.Linear, cov.Polynomial):
            continue
        width, dims = trend.input_dim, trend.active_dims
        if type(trend) is cov.Linear:
            terms[i], lacks_level = sizes[i] * cov.Linear(width, centre[dims], dims), True
        elif trees.number(trend.offset) > 0:  # without one, c is a root that the user chose
            offset = float(np.sum(np.nan_to_num(spread[dims], posinf=0.0) ** 2)) or 1.0
            terms[i] = sizes[i] * cov.Polynomial(width, centre[dims], trend.d, offset, dims)
    if lacks_level and not any(isinstance(shape, cov.Constant) for shape in shapes):
        terms.append(cov.Constant(1.0))
    return cov.Add(terms) if len(terms) > 1 else terms[0]


def _shape_and_size(term: Any) -> tuple[Any, float]:
    """Split a term into its constant factor and the rest."""
    if isinstance(term, cov.WhiteNoise):
        return cov.WhiteNoise(1.0), _size(term.sigma) ** 2
    if isinstance(term, cov.Constant) or not isinstance(term, cov.BaseCovariance):
        return cov.Constant(1.0), _size(getattr(term, "c", term))
    if not isinstance(term, cov.Prod):
        return term, 1.0
    kernels = [part for part in trees.parts(term) if isinstance(part, cov.BaseCovariance)]
    sizes = [_size(x) for x in trees.parts(term) if not isinstance(x, cov.BaseCovariance)]
    return cov.Prod(kernels), float(np.prod(sizes))


def _size(factor: Any) -> float:
    value = trees.number(factor)
    if value.size != 1 or not 0 < value.item() < np.inf:
        raise ValueError(f"A kernel's factors must be positive numbers, but one is {value}.")
    return value.item()


def _is_fitted(node: Any, name: str, value: Any) -> bool:
    if isinstance(node, cov.Prod):
        return any(value is part for part in trees.parts(node))
    if not any(isinstance(node, kind) and name in names for kind, names in _FITTED.items()):
        return False
    return name not in ("offset", "kappa") or bool(np.all(trees.number(value) > 0))


def _name_slots(shapes: tuple[Any, ...]) -> tuple[list[_Slot], list[str]]:
    """Return the slots and the names of the terms' η. Among several kernels, names say whose."""
    leaves = [[n for n in trees.nodes(s) if not isinstance(n, cov.Combination)] for s in shapes]
    is_alone, seen = sum(map(len, leaves)) == 1, Counter[str]()

    def label(node: Any, attribute: str) -> str:
        kind = type(node).__name__
        seen[f"{kind}.{attribute}"] += 1
        rank = seen[f"{kind}.{attribute}"]
        return attribute if is_alone else f"{kind}{f'_{rank}' * (rank > 1)}.{attribute}"

    slots = []

    def collect(node: Any, name: str, value: Any) -> Any:
        if _is_fitted(node, name, value):
            name = "factor" if isinstance(node, cov.Prod) else name
            slot = _Slot(label(node, name), trees.number(value), node)
            if not np.isfinite(slot.value).all() or (slot.is_positive and (slot.value <= 0).any()):
                raise ValueError(f"The kernel's {slot.name} must be positive, not {slot.value}.")
            slots.append(slot)
        return value

    for shape in shapes:
        if not isinstance(shape, _SIZE_ONLY):
            trees.edited(shape, collect)
    return slots, [label(each[0], "eta") for each in leaves] if len(shapes) > 1 else ["eta"]
