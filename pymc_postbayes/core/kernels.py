"""The kernels of the maximum mean discrepancy, on arrays and on graphs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

# In noise sds. A location's error is then about 1.05 times that of least squares on clean data.
DEFAULT_BANDWIDTH = 1.5
_FAR = 1e100  # clipping to it keeps a remote value's gradient zero, where it would be 0 × ∞

# Of the squared distance in bandwidths, and the module whose functions suit it.
PROFILES: Mapping[str, Callable[[Any, Any], Any]] = {
    "gaussian": lambda squared, xp: xp.exp(-0.5 * squared),
    "laplace": lambda squared, xp: xp.exp(-xp.sqrt(squared + 1e-300)),
    "imq": lambda squared, xp: 1 / xp.sqrt(1 + squared),
}


@dataclass(frozen=True)
class Kernel:
    """A sum of kernels of one shape. Each of `lengths` is a bandwidth, as a multiple of a unit."""

    name: str
    lengths: tuple[float, ...] = (1.0,)

    def __call__(self, squared: Any) -> Any:
        """Return k at squared distances, which are measured in the unit."""
        xp = pt if isinstance(squared, Variable) else np
        parts = [
            PROFILES[self.name](squared if length == 1 else squared * length**-2, xp)
            for length in self.lengths
        ]
        return sum(parts[1:], parts[0])

    def between(self, left: Any, right: Any) -> Any:
        """Return k for points that broadcast together, with their components on the first axis."""
        is_graph = isinstance(left, Variable) or isinstance(right, Variable)
        xp, size = (
            pt if is_graph else np,
            (left.type if isinstance(left, Variable) else left).shape[0],
        )
        left, right = xp.clip(left, -_FAR, _FAR), xp.clip(right, -_FAR, _FAR)
        squares = [(left[k] - right[k]) ** 2 for k in range(size)]
        return self(sum(squares[1:], squares[0]))
