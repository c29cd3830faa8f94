"""The arrays that one run of a filter fills."""

from typing import NamedTuple

import numpy as np

from pymc_postbayes.core.memory import check_memory
from pymc_postbayes.kalman.algebra import Array
from pymc_postbayes.kalman.forward import FINISHED, RESET, run_filter
from pymc_postbayes.kalman.rules import Rule
from pymc_postbayes.kalman.step import workspace
from pymc_postbayes.kalman.system import System
from pymc_postbayes.kalman.weighing import TAILS


class Run(NamedTuple):
    """The outputs of `run_filter`, with axes for series and step, and its working memory."""

    memory: Array
    means: Array
    covs: Array
    jumps: Array
    by_sensor: Array
    by_step: Array
    space: Array

    @staticmethod
    def check_size(series: int, steps: int, n: int, d: int, copies: int = 1) -> None:
        check_memory(
            copies * series * steps * (n * n + 2 * n + 3 * d + 3) + 24 * max(n, d) ** 2,
            f"Keeping the moments of {n} states over {series * steps:,} steps",
            "The filter from online() keeps only the latest.",
        )

    @classmethod
    def empty(cls, series: int, steps: int, n: int, d: int) -> "Run":
        cls.check_size(series, steps, n, d)
        return cls(
            np.zeros((series, TAILS + 1, max(n, d))),
            np.empty((series, steps, n)),
            np.empty((series, steps, n, n)),
            np.zeros((series, steps, n)),
            np.empty((3, series, steps, d)),
            np.zeros((3, series, steps)),
            workspace(n, d),
        )

    def fill(self, y: Array, system: System, m0: Array, P0: Array, rule: Rule, t: int = 0) -> None:
        """Filter y, whose first step is the series' t-th."""
        failed = run_filter(y, (*system,), m0, P0, *rule, (*self,))  # plain tuples dispatch faster
        if failed == FINISHED:
            return
        if np.isinf(y[:, failed]).any():
            raise ValueError(
                f"y is infinite at step {t + failed}. Correct it, or set it to NaN to leave it out."
            )
        raise FloatingPointError(
            f"The prediction for step {t + failed} is not finite. The dynamics may be unstable in "
            "a state that no sensor observes, or a plain filter may have followed a huge value."
        )

    def put(self, series: int, t: int, step: "Run") -> None:
        """Store a run of one step."""
        self.means[series, t], self.covs[series, t] = step.means[0, 0], step.covs[0, 0]
        self.jumps[series, t] = step.jumps[0, 0]
        self.by_sensor[:, series, t] = step.by_sensor[:, 0, 0]
        self.by_step[:, series, t] = step.by_step[:, 0, 0]

    def backdate(self) -> bool:
        """Move each reset to where its jump began, for another run. Return whether any moved."""
        ages = self.by_step[RESET]
        series, t = np.nonzero(ages > 1)
        began, jumps = t + 1 - ages[series, t].astype(int), self.jumps[series, t]
        ages[series, t] = self.jumps[series, t] = 0
        ages[series, began] = 1
        np.add.at(self.jumps, (series, began), jumps)
        self.memory[:] = 0
        return len(t) > 0
