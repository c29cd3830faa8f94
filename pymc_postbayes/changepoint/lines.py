"""Straight lines through the segments of one column, and what their residuals show."""

from dataclasses import dataclass

import numpy as np

_BLOCKS = 8
# The means of 8 blocks hold about 0.75 of a random walk's variance about its line, and 0.25 of that
# of 250 points from an AR(1) process at 0.8.
_STEADY_SHARE = 0.3
_SHORT, _SHORT_RHO = 64, 0.2  # blocks say little about a short segment, so it is judged by its ρ
_CYCLES = 5
_TINY = 1e-300


@dataclass(frozen=True, eq=False)
class Lines:
    """Each field has an entry for every segment."""

    centre: np.ndarray
    level: np.ndarray
    slope: np.ndarray
    variance: np.ndarray
    rho: np.ndarray
    steady: np.ndarray  # whether the residuals forget their past well within the segment
    settled: np.ndarray  # whether it is also long enough for that to be sure

    @classmethod
    def through(cls, x: np.ndarray, changes: np.ndarray, period: int) -> "Lines":
        t, segments = np.flatnonzero(~np.isnan(x)), len(changes) + 1
        edges = np.searchsorted(t, np.concatenate([[0], changes, [len(x)]]))
        sizes = np.diff(edges)
        of = np.repeat(np.arange(segments), sizes)

        def mean(values: np.ndarray) -> np.ndarray:
            return np.bincount(of, values, segments) / np.maximum(sizes, 1)

        centre, level = mean(t), mean(x[t])
        since, departure = t - centre[of], x[t] - level[of]
        slope = mean(since * departure) / (mean(since**2) + _TINY)
        residual = departure - slope[of] * since
        variance = mean(residual**2)
        rho = mean(residual * np.roll(residual, 1) * (of == np.roll(of, 1))) / (variance + _TINY)
        block = of * _BLOCKS + (np.arange(len(t)) - edges[of]) * _BLOCKS // sizes[of]
        slow = mean((np.bincount(block, residual)[block] / np.bincount(block)[block]) ** 2)
        exact = variance <= 1e-24 * mean(x[t] ** 2)
        calm = exact | (slow < _STEADY_SHARE * variance)
        steady = calm | ((sizes < _SHORT) & (rho < _SHORT_RHO))
        # A season never repeats exactly, and over a few cycles its remains look like change.
        steady &= sizes >= _CYCLES * period
        settled = steady & calm & (sizes >= 3 * _BLOCKS)
        return cls(centre, level, slope, variance, rho, steady, settled)

    def gaps(self, changes: np.ndarray) -> np.ndarray:
        """Return how far apart the two lines are at each change, in residual sds."""
        before = self.level[:-1] + self.slope[:-1] * (changes - self.centre[:-1])
        after = self.level[1:] + self.slope[1:] * (changes - self.centre[1:])
        sd = np.sqrt((self.variance[:-1] + self.variance[1:]) / 2 + _TINY)
        return np.abs(after - before) / sd


def filled(x: np.ndarray) -> np.ndarray:
    """Bridge the missing values with straight lines."""
    t = np.flatnonzero(~np.isnan(x))
    return x if len(t) == len(x) else np.interp(np.arange(len(x)), t, x[t])


def place_bends(x: np.ndarray, changes: np.ndarray, lines: list[Lines]) -> np.ndarray:
    """Move each change of slope alone to where two joined lines fit best.

    The recursion lets the level jump at every change, which leaves a bend's place much vaguer.
    """
    possible = np.ones(len(changes), dtype=bool)
    for fit in lines:
        low, high = np.sort([fit.variance[:-1], fit.variance[1:]], axis=0)
        possible &= (fit.steady[:-1] | fit.steady[1:]) & (high <= 3 * low)
        possible &= fit.gaps(changes) < np.maximum(2.5, 6 * np.maximum(fit.rho[:-1], fit.rho[1:]))
    bounds = np.concatenate([[0], changes, [len(x)]])
    for i in np.flatnonzero(possible):
        start, change, stop = bounds[i : i + 3]
        joined, apart, flat = np.zeros(stop - start), 0.0, 0.0
        for column, fit in zip(x[start:stop].T, lines, strict=True):
            rho = np.clip(fit.rho[i : i + 2].mean(), 0, 0.9)
            long_run = fit.variance[i : i + 2].mean() * (1 + rho) / (1 - rho)
            sides = np.split(column, [change - start])
            sizes = np.array([np.count_nonzero(~np.isnan(side)) for side in sides])
            if long_run > 0 and sizes.min() > 3:
                joined += _joined_squares(column) / long_run
                apart += sizes @ fit.variance[i : i + 2] / long_run
                flat += sizes @ [np.nanvar(side) for side in sides] / long_run
        joined[np.isnan(x[start:stop]).all(axis=1)] = np.inf
        # The bend must do about as well as two free lines, and better than two levels.
        if joined.min() < min(apart + 6 * len(lines), flat - 4):
            bounds[i + 1] = start + np.argmin(joined)
    return bounds[1:-1]


def _joined_squares(x: np.ndarray) -> np.ndarray:
    """Return the residual sum of squares of a line that bends just before each point."""
    seen = ~np.isnan(x)
    t = np.arange(len(x)) - np.flatnonzero(seen).mean()
    spread = seen @ t**2
    departure = np.where(seen, x - x[seen].mean(), 0)
    residual = departure - seen * t * (t @ departure) / spread
    n, t1, t2, r0, r1 = (
        np.cumsum(terms[::-1])[::-1]
        for terms in (seen, seen * t, seen * t**2, residual, residual * t)
    )
    knot = t - 1
    total, cross = t1 - knot * n, t2 - knot * t1
    free = cross - knot * total - total**2 / n[0] - cross**2 / spread
    inside = (n >= 4) & (n <= n[0] - 4) & (free > 0)
    gain = np.divide((r1 - knot * r0) ** 2, free, out=np.full(len(x), -np.inf), where=inside)
    return residual @ residual - gain
