"""Global least squares without gradients, for residuals that may be rough or undefined."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_postbayes.core.objective import Objective

_DAMPINGS = np.array([0.03, 1.0, 30.0])
_LEAP = 10  # nats
_STEP = 2.0  # sds over which a slope is measured, unless the residuals are rougher than that


@dataclass(frozen=True)
class LeastSquares:
    """Half the sum of squared `residuals`, which are in sds, plus the `prior`.

    Beyond `limit` sds a residual's cost grows only as its logarithm. `sds` are the prior's,
    and `usual_prior` is its value at its centre.
    """

    residuals: Callable[[np.ndarray], np.ndarray]
    prior: Objective
    sds: np.ndarray
    usual_prior: float
    limit: Any

    @np.errstate(all="ignore")
    def cost(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals = np.clip(self.residuals(theta), -1e100, 1e100)
        cost = np.sum(self.limit**2 / 2 * np.log1p((residuals / self.limit) ** 2), axis=1)
        return np.nan_to_num(cost + self.prior.value(theta), nan=np.inf, posinf=np.inf), residuals

    @np.errstate(all="ignore")
    def race(self, starts: np.ndarray, axes: np.ndarray, n_finalists: int) -> "Runners":
        """Take Levenberg-Marquardt steps from all starts, dropping the worse ones as they go."""
        cost, residuals = self.cost(starts)
        damping = 1 + 0.1 * np.minimum(residuals**2, self.limit**2).sum(axis=1)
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

    def _tamed(self, theta: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Halve steps that leap far into the prior's tail, where a simulator may take for ever."""
        before = self.prior.value(theta)
        ceiling = before + _LEAP + np.maximum(before - self.usual_prior, 0)
        for _ in range(20):
            if not (is_wild := ~(self.prior.value(theta + steps) < ceiling)).any():
                break
            steps = np.where(is_wild[:, None], np.nan_to_num(steps) / 2, steps)
        return theta + steps

    def _step(self, runners: "Runners", active: np.ndarray) -> None:
        theta, axes, size = runners.theta[active], runners.axes[active], runners.theta.shape[1]
        moves = np.concatenate([axes.mT, 0.1 * axes.mT.mean(axis=1, keepdims=True)], axis=1)
        points = theta[:, None] + np.concatenate([moves, -moves], axis=1)
        sides = self.residuals(points.reshape(-1, size)).reshape(len(active), 2, size + 1, -1)
        residuals = runners.residuals[active]
        # Over a very short move, only a rough simulator departs from a line.
        sides, roughness = sides[:, :, :-1], sides[:, :, -1].mean(axis=1) - residuals
        # Where one side is undefined, the other gives the slope.
        halves = np.ma.masked_invalid((sides - residuals[:, None, None]) * [[[1]], [[-1]]])
        is_blind = np.any(halves.count(axis=1) == 0, axis=-1)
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
        trials = self._tamed(np.repeat(theta, len(_DAMPINGS), axis=0), -steps.reshape(-1, size))
        costs, found = self.cost(trials)

        chosen = np.argmin(costs.reshape(len(active), -1), axis=1) + 3 * np.arange(len(active))
        gain = runners.cost[active] - costs[chosen]
        better = active[gain > 0]
        runners.theta[better] = trials[chosen[gain > 0]]
        runners.cost[better] = costs[chosen[gain > 0]]
        runners.residuals[better] = found[chosen[gain > 0]]
        runners.damping[active] = np.where(gain > 0, dampings.ravel()[chosen], 30 * dampings[:, 2])
        runners.damping = np.clip(runners.damping, 0.1, 1e30)

        # The next axes are those along which the residuals change by a `span`, within the prior.
        blind = 100 * is_blind[..., None] * np.eye(size)
        span = np.fmax(_STEP, 3 * np.linalg.norm(roughness * trust, axis=1))[:, None, None]
        sizes, turns = np.linalg.eigh(curvature / span**2 + 4 * metric + blind)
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

    @property
    def leader(self) -> tuple[np.ndarray, np.ndarray]:
        """The first one's θ, and roughly a root of its covariance."""
        return self.theta[0], self.axes[0] / _STEP

    def best(self, count: int) -> "Runners":
        """Keep the lowest, less those that have failed, or come to where a lower one is."""
        kept: list[int] = []
        for k in np.argsort(self.cost)[: np.isfinite(self.cost).sum()]:
            gaps = (np.linalg.lstsq(self.axes[j], self.theta[k] - self.theta[j])[0] for j in kept)
            if all(np.linalg.norm(gap) > 1.5 for gap in gaps):
                kept.append(k)
        return Runners(*(x[kept[:count]] for x in vars(self).values()))
