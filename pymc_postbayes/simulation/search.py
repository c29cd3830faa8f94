"""Global least squares without gradients, for residuals that may be rough or undefined."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_postbayes.core.objective import Objective

_DAMPINGS = np.array([0.03, 1.0, 30.0])
_STEP = 2.0  # sds over which a slope is measured, so that it outweighs a simulator's noise


@dataclass(frozen=True)
class LeastSquares:
    """Half the sum of squared `residuals`, which are in sds, plus the `prior`.

    Beyond `limit` sds a residual's cost grows only as its logarithm. `sds` are the prior's.
    """

    residuals: Callable[[np.ndarray], np.ndarray]
    prior: Objective
    sds: np.ndarray
    limit: float = 1e6

    @np.errstate(all="ignore")
    def cost(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals = np.clip(self.residuals(theta), -1e100, 1e100)
        cost = self.limit**2 / 2 * np.log1p((residuals / self.limit) ** 2).sum(axis=1)
        return np.nan_to_num(cost + self.prior.value(theta), nan=np.inf, posinf=np.inf), residuals

    @np.errstate(all="ignore")
    def race(self, starts: np.ndarray, axes: np.ndarray, n_finalists: int) -> "Runners":
        """Take Levenberg-Marquardt steps from all starts, dropping the worse ones as they go."""
        cost, residuals = self.cost(starts)
        damping = 0.1 * np.minimum(np.sum(residuals**2, axis=1), 2 * self.limit**2 * 10) + 1
        runners = Runners(starts.copy(), cost, residuals, axes.copy(), damping, np.zeros(len(cost)))
        for iteration in range(1, 41):
            runners = runners.best(len(runners.cost))
            active = np.flatnonzero(runners.stalls < 2)
            if not len(active):
                break
            self._step(runners, active)
            if iteration % 3 == 0:
                runners = runners.best(max(len(runners.cost) * 2 // 3, n_finalists))
        return runners.best(n_finalists)

    def _step(self, runners: "Runners", active: np.ndarray) -> None:
        theta, axes, size = runners.theta[active], runners.axes[active], runners.theta.shape[1]
        points = theta[:, None] + np.concatenate([axes.mT, -axes.mT], axis=1)
        sides = self.residuals(points.reshape(-1, size)).reshape(len(active), 2, size, -1)
        residuals = runners.residuals[active]
        # Where one side is undefined, the other gives the slope.
        halves = np.ma.masked_invalid((sides - residuals[:, None, None]) * [[[1]], [[-1]]])
        is_blind = halves.mask.all(axis=1).any(axis=-1)
        trust = 1 / np.sqrt(1 + (residuals / self.limit) ** 2)
        slopes = np.clip(halves.mean(axis=1).filled(0) * trust[:, None], -1e50, 1e50)

        in_prior_sds = axes / self.sds[:, None]
        metric = in_prior_sds.mT @ in_prior_sds
        curvature = slopes @ slopes.mT
        pull = np.nan_to_num(self.prior.value_and_gradient(theta)[1])[..., None]
        gradient = slopes @ (trust * residuals)[..., None] + axes.mT @ pull
        dampings = runners.damping[active, None] * _DAMPINGS
        systems = curvature[:, None] + (1 + dampings)[..., None, None] * metric[:, None]
        steps = axes[:, None] @ np.linalg.pinv(systems, hermitian=True) @ gradient[:, None]
        trials = theta[:, None] - steps[..., 0]
        costs, found = self.cost(trials.reshape(-1, size))

        chosen = np.argmin(costs.reshape(len(active), -1), axis=1) + 3 * np.arange(len(active))
        gain = runners.cost[active] - costs[chosen]
        better = active[gain > 0]
        runners.theta[better] = trials.reshape(-1, size)[chosen[gain > 0]]
        runners.cost[better] = costs[chosen[gain > 0]]
        runners.residuals[better] = found[chosen[gain > 0]]
        runners.damping[active] = np.where(gain > 0, dampings.ravel()[chosen], 30 * dampings[:, 2])
        runners.damping = np.clip(runners.damping, 0.1, 1e30)

        # The next axes are those along which the residuals change by `_STEP`, within the prior.
        blind = 100 * is_blind[..., None] * np.eye(size)
        sizes, turns = np.linalg.eigh(curvature / _STEP**2 + 4 * metric + blind)
        factors = np.clip(np.maximum(sizes, 0) ** -0.5, 0.05, 5)
        runners.axes[active] = axes @ turns * factors[:, None]
        is_stalled = ~(gain > 0.2) & (np.abs(np.log(factors)).max(axis=1) < 1)
        runners.stalls[active] = np.where(gain > 0.2, 0, runners.stalls[active] + 0.4 + is_stalled)


@dataclass
class Runners:
    """Descents under way. The columns of `axes` span about two sds of each one's fit."""

    theta: np.ndarray
    cost: np.ndarray
    residuals: np.ndarray
    axes: np.ndarray
    damping: np.ndarray
    stalls: np.ndarray

    def best(self, count: int) -> "Runners":
        """Keep the lowest, less those that have failed, or come to where a lower one is."""
        kept: list[int] = []
        for k in np.argsort(self.cost)[: np.isfinite(self.cost).sum()]:
            gaps = (np.linalg.lstsq(self.axes[j], self.theta[k] - self.theta[j])[0] for j in kept)
            if all(np.linalg.norm(gap) > 1.5 for gap in gaps):
                kept.append(k)
        return Runners(*(x[kept[:count]] for x in vars(self).values()))
