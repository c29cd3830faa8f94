"""A model's matrices, checked and laid out for the kernels."""

from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_postbayes.core.inputs import as_floats, first
from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.kalman.algebra import Array

_SQUARES = 6  # the matrices of a model, and the copy that checks one
_ROUNDING = 1e-6  # on the scale of correlations: enough for matrices made in float32


class System(NamedTuple):
    """Stacks of matrices, with one entry for all steps or one for each. An offset is a row."""

    F: Array
    H: Array
    Q: Array
    R: Array
    state_offset: Array
    sensor_offset: Array

    @classmethod
    def read(cls, n: int, d: int, **given: Any) -> "System":
        return cls(**{name: read(given[name], name, n, d) for name in cls._fields})

    @property
    def varying(self) -> dict[str, int]:
        """The number of steps of each matrix that varies."""
        return {name: len(x) for name, x in zip(self._fields, self, strict=True) if len(x) > 1}

    def check_length(self, steps: int) -> None:
        for name, length in self.varying.items():
            if length != steps:
                raise ValueError(
                    f"{name} varies over {length} steps, but there are {steps} observations. Give "
                    "one for each step, along the first axis."
                )

    def at(self, t: int, changes: dict[str, Any]) -> "System":
        """Return step t's matrices, with those in `changes` in their place."""
        for name, length in self.varying.items():
            if t >= length and name not in changes:
                raise ValueError(f"{name} was given for {length} steps. Pass the next as {name}=.")
        system = System(*(x if len(x) == 1 else x[t : t + 1] for x in self)).replace(changes)
        system.check_length(1)
        return system

    def replace(self, changes: dict[str, Any]) -> "System":
        if unknown := sorted(set(changes) - set(self._fields)):
            raise TypeError(f"Unknown arguments {unknown}. The matrices are {list(self._fields)}.")
        d, n = self.H.shape[1:]
        return self._replace(**{name: read(x, name, n, d) for name, x in changes.items()})


def sizes(F: Any, H: Any) -> tuple[int, int]:
    """Return the numbers of states and of sensors, which F and H decide."""
    n, shape = (numbers(F, "F").shape or (1,))[-1], numbers(H, "H").shape
    return n, n if not shape else 1 if len(shape) == 1 else shape[-2]


def numbers(value: Any, name: str) -> Array:
    if isinstance(value, Variable):
        raise TypeError(
            f"{name} is a PyTensor variable, and filtering needs numbers. To learn it in a PyMC "
            "model, use pb.kalman.Potential."
        )
    values = as_floats(value, name)
    if values.size == 0:
        raise ValueError(f"{name} is empty.")
    if not np.isfinite(values).all():
        raise ValueError(
            f"{name} has a missing or infinite entry, at position {first(~np.isfinite(values))}."
        )
    return values


def read(value: Any, name: str, n: int, d: int) -> Array:
    """Return one of a model's arguments as a checked stack."""
    values = numbers(value, name)
    if values.ndim < 2 and name in ("F", "H", "Q", "R", "P0"):
        side = d if name == "R" else n
        check_memory(
            _SQUARES * side * (d if name == "H" else side),
            f"A model of {n:,} states and {d:,} sensors",
            "Every matrix is dense. For many states, use pb.kalman.Ensemble with fewer sensors.",
        )
    stack = as_stack(values, values.shape, name, n, d)
    return np.ascontiguousarray(_covariances(stack, name) if name in ("Q", "R", "P0") else stack)


def as_stack(x: Any, shape: tuple[int, ...], name: str, n: int, d: int) -> Any:
    """Give an array or a PyTensor variable of this shape its three axes."""
    size = d if name in ("R", "sensor_offset") else n
    may_vary = name not in ("m0", "P0")
    if name in ("m0", "state_offset", "sensor_offset"):
        if shape in ((), (size,), (1, size)):
            return x * np.ones((1, 1, size))
        if shape == (size, 1) or (may_vary and (shape[1:] or (1,)) == (size,)):
            return x.reshape((-1, 1, size))
        forms = f"a number or a vector of {size}" + may_vary * f", or steps × {size}"
    else:
        matrix = (d, n) if name == "H" else (size, size)
        if shape == matrix or (shape == (n,) and name == "H" and d == 1):
            return x.reshape((1, *matrix))
        if matrix[0] == matrix[1] and (shape == () or (shape == (size,) and name != "H")):
            return x * np.eye(size)[None]
        if may_vary and shape[1:] == matrix:
            return x
        forms = f"{matrix[0]} × {matrix[1]}" + may_vary * f", or steps × {matrix[0]} × {matrix[1]}"
    raise ValueError(
        f"{name} has shape {shape}, but with {n} state(s) and {d} sensor(s) it must be {forms}."
    )


def _covariances(stack: Array, name: str) -> Array:
    variances = np.diagonal(stack, axis1=1, axis2=2)
    if np.count_nonzero(stack) == np.count_nonzero(variances > 0):
        return stack
    variances = np.abs(variances)
    floor = np.maximum(1e-8 * variances.max(axis=1, keepdims=True), 1e-300)
    sd = np.sqrt(np.maximum(variances, floor))
    with np.errstate(over="ignore"):
        scaled = np.clip(stack / sd[:, :, None] / sd[:, None, :], -2, 2)
    faults = {
        "symmetric": np.abs(scaled - scaled.mT).max(axis=(1, 2)) > _ROUNDING,
        "positive semi-definite": np.linalg.eigvalsh(scaled)[:, 0] < -_ROUNDING,
    }
    for quality, fails in faults.items():
        if fails.any():
            where = f" at step {first(fails)}" if len(stack) > 1 else ""
            raise ValueError(
                f"{name} must be a symmetric, positive semi-definite covariance matrix, but it is "
                f"not {quality}{where}."
            )
    return stack / 2 + stack.mT / 2
