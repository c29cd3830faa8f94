"""The weighted minimiser: Σ w_i loss_i(θ) + penalty, for many weight vectors at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# From a batch of θ, and which problems they belong to, to values and gradients.
type Evaluate = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_ARMIJO, _CURVATURE = 1e-4, 0.9
_MAX_TRIALS = 60


@dataclass(frozen=True)
class Solution:
    """The minimiser of each problem in a batch, and what it took to find it."""

    theta: np.ndarray
    value: np.ndarray
    converged: np.ndarray
    evaluations: np.ndarray

    def take(self, rows: np.ndarray, other: "Solution", is_better: np.ndarray) -> None:
        """Adopt another attempt at some problems where it is better, and count its effort."""
        self.evaluations[rows] += other.evaluations
        for name in ("theta", "value", "converged"):
            getattr(self, name)[rows[is_better]] = getattr(other, name)[is_better]


def minimise(
    evaluate: Evaluate,
    start: np.ndarray,
    factor: np.ndarray,
    *,
    tolerance: float = 1e-6,
    max_evaluations: int = 500,
    is_smooth: bool = False,
) -> Solution:
    """Run BFGS on each row of `start`, with one batched evaluation for each step of all of them.

    The search moves along the columns of `factor`, whose outer product should be near the inverse
    Hessian; a stack gives each problem its own. It ends when a Newton step would gain under
    ``tolerance / 2``: for an objective in nats, ``sqrt(tolerance)`` posterior sds from the minimum.
    The line search asks only for the weak Wolfe conditions, under which BFGS also converges on a
    loss with kinks. If the loss `is_smooth`, a last step is trusted to shrink the error as much as
    all steps so far have.
    """
    n_problems, size = len(start), factor.shape[-1]

    def times(rows: np.ndarray, matrix: np.ndarray, which: np.ndarray) -> np.ndarray:
        return rows @ matrix if matrix.ndim == 2 else (rows[:, None] @ matrix[which])[:, 0]

    theta = start.astype(float)
    value, gradient = evaluate(theta, np.arange(n_problems))
    result = Solution(theta, np.array(value), np.zeros(n_problems, bool), np.ones(n_problems, int))

    shrinkage = 1.0
    with np.errstate(all="ignore"):
        which = np.arange(n_problems)
        state = _Search(which, theta.copy(), value, times(gradient, factor, which), size)
        for evaluations in range(1, max_evaluations + 1):
            if is_smooth and evaluations > 1:
                worst = np.fmax.reduce(state.slope / state.last_slope, initial=0.01)
                shrinkage = min(max(worst, shrinkage if evaluations > 2 else 0), 1)
            converged = (state.slope * shrinkage >= -tolerance) & np.isfinite(state.value)
            failed = ~np.isfinite(state.slope + state.value) | (state.trials > _MAX_TRIALS)
            done = converged | failed | (evaluations == max_evaluations)
            if done.any():
                which = state.which[done]
                # Along a flat direction, a step that gains nothing may still be enormous.
                is_safe = converged & (
                    np.vecdot(state.direction, state.direction) < 1e4 * tolerance
                )
                last_step = np.where(is_safe[done, None], state.direction[done], 0)
                result.theta[which] = state.theta[done] + times(last_step, factor.mT, which)
                result.value[which] = state.value[done]
                result.converged[which] = converged[done]
                result.evaluations[which] = evaluations
                if done.all():
                    break
                state.keep(~done)
            trial = state.theta + times(
                state.length[:, None] * state.direction, factor.mT, state.which
            )
            value, gradient = evaluate(trial, state.which)
            state.advance(trial, value, times(gradient, factor, state.which))
    return result


class _Search:
    """The unfinished problems, each at its own stage of its own line search."""

    def __init__(
        self,
        which: np.ndarray,
        theta: np.ndarray,
        value: np.ndarray,
        gradient: np.ndarray,
        size: int,
    ) -> None:
        self.which, self.theta, self.value, self.gradient = which, theta, np.array(value), gradient
        self.inverse = np.tile(np.eye(size), (len(which), 1, 1))
        self.direction = -gradient
        self.slope = np.vecdot(gradient, self.direction)
        self.last_slope = np.full(len(which), -1e-300)
        self.length = np.ones(len(which))
        self.short = np.zeros(len(which))
        self.long = np.full(len(which), np.inf)
        self.trials = np.zeros(len(which), int)

    def keep(self, mask: np.ndarray) -> None:
        vars(self).update({name: array[mask] for name, array in vars(self).items()})

    def advance(self, trial: np.ndarray, value: np.ndarray, gradient: np.ndarray) -> None:
        slope = np.vecdot(gradient, self.direction)
        rise = value - self.value
        rounding = 1e-13 * np.abs(self.value)
        fell = (rise <= _ARMIJO * self.length * self.slope + rounding) & np.isfinite(slope + value)
        flattened = slope >= _CURVATURE * self.slope
        # A bracket that has closed without flattening ends at a wall; the point is still progress.
        accepted = fell & (flattened | (self.long < 1.01 * self.length))

        self.short = np.where(fell, self.length, self.short)
        self.long = np.where(fell, self.long, self.length)
        parabola = -self.slope * self.length / (2 * (rise - self.slope * self.length))
        shrunk = self.length * np.clip(np.nan_to_num(parabola, nan=0), 0.1, 0.5)
        next_length = np.where(self.short > 0, (self.short + self.long) / 2, shrunk)
        next_length = np.where(np.isinf(self.long), 3 * self.length, next_length)

        rows = np.flatnonzero(accepted)
        self._update_inverse(rows, gradient[rows] - self.gradient[rows], flattened[rows])
        self.theta[rows], self.value[rows] = trial[rows], value[rows]
        self.gradient[rows] = gradient[rows]
        self.direction[rows] = -(self.inverse[rows] @ gradient[rows, :, None])[..., 0]
        self.last_slope = np.where(accepted & (self.trials == 0), self.slope, -1e-300)
        self.slope = np.vecdot(self.gradient, self.direction)
        self.length = np.where(accepted, 1, next_length)
        self.short[rows], self.long[rows] = 0, np.inf
        self.trials = np.where(accepted, 0, self.trials + 1)

    def _update_inverse(self, rows: np.ndarray, change: np.ndarray, usable: np.ndarray) -> None:
        step = self.length[rows, None] * self.direction[rows]
        scale = np.where(usable, 1 / np.vecdot(step, change), 0)[:, None]
        mapped = (self.inverse[rows] @ change[..., None])[..., 0]
        half = scale * (step * (1 + scale * np.vecdot(change, mapped)[:, None]) / 2 - mapped)
        self.inverse[rows] += np.stack([half, step], axis=2) @ np.stack([step, half], axis=1)


def inverse_root(hessian: np.ndarray) -> np.ndarray:
    """Return F with F Fᵀ = |H|⁻¹: negative curvature is reflected, and none is made small."""
    hessian = np.nan_to_num(hessian, posinf=1e300, neginf=1e300)
    diagonal = np.abs(np.diag(hessian))
    scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))
    scaled = hessian * scale * scale[:, None]
    try:
        root = np.linalg.cholesky(scaled)
        if np.diag(root).min() > 1e-6:
            return scale[:, None] * np.linalg.inv(root).T
    except np.linalg.LinAlgError:
        pass
    eigenvalues, vectors = np.linalg.eigh(scaled)
    floor = 1e-14 * max(np.abs(eigenvalues).max(), 1) if diagonal.all() else 1e-6
    return scale[:, None] * vectors / np.sqrt(np.maximum(np.abs(eigenvalues), floor))
