"""The robust objective as a PyTensor Op, which Numba's backend calls without leaving Numba."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pymc_postbayes.graphs import jit, views
from pymc_postbayes.kalman.labels import Observations
from pymc_postbayes.kalman.objective import objective

N_MATRICES = 8
_SHARED_SOURCES = jit.__file__, views.__file__


class Settings(NamedTuple):
    """The last three arguments of `objective`."""

    power: float
    is_screened: bool
    in_F_and_H: bool


class FilterLoss(Op):
    """Maps the first eleven arguments of `objective` to the loss and its eight gradients.

    It also carries what `sample_states` needs, because an Op survives cloning and pickling.
    """

    def __init__(self, settings: Settings, data: Observations, n_states: int, rate: float) -> None:
        self.settings, self.data, self.n_states, self.rate = settings, data, n_states, rate

    def make_node(self, *arguments: Any) -> Apply:
        inputs = [pt.as_tensor(x).astype("float64") for x in arguments]
        return Apply(self, inputs, [pt.dscalar(), *(x.type() for x in inputs[:N_MATRICES])])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[Any]]) -> None:
        loss, slopes, _ = evaluate(inputs, self.settings)
        for cell, value in zip(outputs, (np.array(loss), *slopes), strict=True):
            cell[0] = value

    def infer_shape(self, *arguments: Any) -> list[tuple]:
        return [(), *arguments[-1][:N_MATRICES]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[i < N_MATRICES] * node.nout for i in range(node.nin)]

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        if not all(isinstance(each.type, DisconnectedType) for each in cotangents[1:]):
            raise NotImplementedError("pb.kalman.Potential has first derivatives only.")
        data = [DisconnectedType()() for _ in inputs[N_MATRICES:]]
        return [*(cotangents[0] * slope for slope in outputs[1:]), *data]


def evaluate(inputs: Any, settings: Settings) -> tuple:
    """Call `objective` with arrays of the one type that it is compiled for."""
    arguments: list[Any] = [np.require(x, float, ["C", "W"]) for x in inputs]
    arguments += settings
    return objective(*arguments)


@register_funcify_and_cache_key(FilterLoss)
def _in_numba(op: FilterLoss, node: Apply, **_: Any) -> tuple[Any, str]:
    power, is_screened, in_F_and_H = op.settings

    @numba_njit(fastmath=False)
    def filter_loss(F: Any, H: Any, Q: Any, r: Any, a: Any, b: Any, m0: Any, P0: Any,
                    y: Any, scale: Any, jumps: Any) -> Any:  # fmt: skip
        loss, slopes, _ = objective(
            F.copy(), H.copy(), Q.copy(), r.copy(), a.copy(), b.copy(), m0.copy(), P0.copy(),
            y.copy(), scale.copy(), jumps.copy(), power, is_screened, in_F_and_H,
        )  # fmt: skip
        return (np.asarray(loss), *slopes)

    # PyTensor's cache holds a copy of the kernel, which must not outlive its source.
    key = hashlib.sha256(repr(op.settings).encode())
    for source in [*sorted(Path(__file__).parent.glob("*.py")), *map(Path, _SHARED_SOURCES)]:
        key.update(source.read_bytes())
    return filter_loss, key.hexdigest()
