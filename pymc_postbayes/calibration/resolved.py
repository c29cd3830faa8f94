"""A term with its learning rate and guards resolved, and the ways of resolving them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from pytensor.graph.basic import Variable

from pymc_postbayes.calibration.judge import Judge
from pymc_postbayes.core.objective import Objective
from pymc_postbayes.core.parameters import Block
from pymc_postbayes.core.profile import default_power
from pymc_postbayes.core.rows import Rows
from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.losses.base import Bound


@dataclass
class ResolvedTerm:
    """A term's share of the negative log posterior: Σ_i counts_i Σ `pieces`, plus two penalties.

    The penalties are graphs of the model's variables. A bootstrap has its own spread, so it takes
    `resampled` in place of the pieces and the `top_up`.
    """

    bound: Bound
    rate: float
    pieces: Sequence[Rows]
    resampled: Sequence[Rows]
    judge: Judge | None = None
    top_up: Variable | None = None
    guard: Variable | None = None
    is_guarded: bool = False
    unguarded: Sequence[Rows] = ()
    """If `resampled` and the `guard` keep θ near one minimum, the same loss without them."""

    @property
    def term(self) -> DataTerm:
        return self.bound.term

    @property
    def penalties(self) -> list[Variable]:
        return [penalty for penalty in (self.top_up, self.guard) if penalty is not None]

    def robust_weights(self, theta: np.ndarray) -> np.ndarray | None:
        """Return each row's weight in [0, 1], or None if the loss has no weights."""
        if self.judge is not None and (
            self.bound.weight is None or self.term.observation.loss.follows_model
        ):
            reference = self.judge.reference
            return np.exp(
                -default_power(self.term.event_size) * reference.power * reference.deviance
            )
        return self.bound.weights(theta)


class Calibration(Protocol):
    """A way to find one term's learning rate, which may depend on where the posterior lies."""

    term: DataTerm

    @property
    def unsettled(self) -> Sequence[Block]:
        """The variables whose estimates the calibration depends on."""

    def pieces(self) -> list[Rows]:
        """Return the row functions whose sum is the loss as now calibrated."""

    def update(self, theta: np.ndarray, rest: Objective) -> float:
        """Calibrate at θ, which minimises the pieces plus the `rest`. Return how much changed."""

    def resolve(self) -> ResolvedTerm: ...


class GivenRate:
    """A rate that the user gave, which needs no calibrating."""

    unsettled: Sequence[Block] = ()

    def __init__(self, bound: Bound, rate: float) -> None:
        self.term, rows = bound.term, [bound.rows(rate)]
        self._resolved = ResolvedTerm(bound, rate, rows, rows)

    def pieces(self) -> list[Rows]:
        return list(self._resolved.pieces)

    def update(self, theta: np.ndarray, rest: Objective) -> float:
        return 0.0

    def resolve(self) -> ResolvedTerm:
        return self._resolved
