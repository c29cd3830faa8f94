"""Pareto-smoothed importance sampling (Vehtari and others, 2024), for many rows at once.

ArviZ gives the same numbers, but goes row by row, and refuses the constant ratios of a row that a
robust loss ignores.
"""

import numpy as np
from scipy import special

MIN_DRAWS = 25  # a fifth of them make the tail, which needs five


def good_k(n_draws: int) -> float:
    """Return the Pareto k above which so many weighted draws are not to be trusted."""
    return float(min(1 - 1 / np.log10(n_draws), 0.7))


@np.errstate(all="ignore")
def smooth(log_ratios: np.ndarray, efficiency: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """Return normalised log weights along the last of two axes, and each row's Pareto k.

    `efficiency` is the effective sample size over the number of draws.
    """
    n_draws = log_ratios.shape[1]
    if n_draws < MIN_DRAWS:
        raise ValueError(f"The fit has {n_draws} draws, and this needs at least {MIN_DRAWS}.")
    is_ample = n_draws * efficiency > 225
    n_tail = int(3 * np.sqrt(n_draws / efficiency) if is_ample else n_draws / 5)
    log_weights = np.nan_to_num(log_ratios, nan=-1e300, posinf=1e300, neginf=-1e300)
    log_weights -= log_weights.max(axis=1, keepdims=True)

    top = np.argpartition(log_weights, -n_tail - 1, axis=1)[:, -n_tail - 1 :]
    top = np.take_along_axis(top, np.take_along_axis(log_weights, top, 1).argsort(axis=1), 1)
    largest = np.take_along_axis(log_weights, top, 1)
    cutoff = np.exp(largest[:, :1])
    k, scale = _fit_pareto(np.exp(largest[:, 1:]) - cutoff)
    chances = np.arange(0.5, n_tail) / n_tail
    tail = np.minimum(np.log(cutoff + scale * np.expm1(-k * np.log1p(-chances)) / k), 0)
    is_fitted = np.isfinite(tail).all(axis=1, keepdims=True)
    np.put_along_axis(log_weights, top[:, 1:], np.where(is_fitted, tail, largest[:, 1:]), 1)
    # Ties in the tail mean that the ratios are bounded, unless they come from underflow.
    is_level = (cutoff > 1 - 1e-9) | (~is_fitted & (cutoff > 1e-3))
    k = np.where(is_level, 0.0, np.where(is_fitted, k, np.inf))
    return log_weights - log_sum(log_weights)[:, None], k[:, 0]


@np.errstate(all="ignore")
def log_sum(values: np.ndarray) -> np.ndarray:
    """Return log Σ exp along the last axis, several times as fast as SciPy does."""
    top = np.nan_to_num(values.max(axis=-1), posinf=0, neginf=0)
    return top + np.log(np.exp(values - top[..., None]).sum(axis=-1))


def _fit_pareto(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the shape and scale of sorted rows, as Zhang and Stephens (2009) do."""
    n = excess.shape[1]
    n_nodes = 30 + int(np.sqrt(n))
    quartile = excess[:, [int(n / 4 - 0.5)]]
    offsets = 1 - np.sqrt(n_nodes / np.arange(0.5, n_nodes))
    nodes = 1 / excess[:, -1:] + offsets / (3 * quartile)
    shapes = np.column_stack([np.log1p(-node[:, None] * excess).mean(axis=1) for node in nodes.T])
    evidence = special.softmax(n * (np.log(-nodes / shapes) - shapes - 1), axis=1)
    best = np.where(quartile > excess[:, :1], np.vecdot(nodes, evidence)[:, None], np.nan)
    shape = np.log1p(-best * excess).mean(axis=1, keepdims=True)
    return (n * shape + 5) / (n + 10), -shape / best  # a prior worth ten draws, at 0.5
