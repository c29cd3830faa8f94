"""Least trimmed squares, which finds the bulk of the data whatever the rest does."""

import numpy as np
from scipy import linalg, special

_STARTS, _FINALISTS, _SAMPLE = 300, 10, 500
_REMOTE = 4.5  # robust sds


@np.errstate(all="ignore")  # an enormous outlier may overflow, and is then as far out as can be
def standardised_residuals(
    design: np.ndarray,
    response: np.ndarray,
    counts: np.ndarray,
    noise_design: np.ndarray | None = None,
) -> np.ndarray:
    """Fit an intercept and `design` to the half of the rows that they suit best.

    Returns each row's residual in robust sds, whose logarithm is linear in `noise_design` if that
    is given. With too few rows for a regression, only the intercept is fitted. The random starts
    are seeded, and do not depend on the order of the rows.
    """
    rng = np.random.default_rng(0)
    sample = _sample_rows(response, counts, max(_SAMPLE, 8 * design.shape[1]))
    # A cluster of remote covariates can tilt even a trimmed fit, so it has no say.
    distance = remoteness(design[sample])
    sample = sample[distance <= max(_REMOTE, np.quantile(distance, 0.55))]
    centre, scale = np.median(design[sample], axis=0), _spread(design[sample])
    basis = np.column_stack([np.ones(len(sample)), (design[sample] - centre) / scale])
    columns = _independent_columns(basis)
    if len(sample) < 2 * len(columns) + 2:
        columns = np.zeros(1, int)
    level = np.median(response[sample])
    x, y = basis[:, columns], np.clip(response[sample] - level, -1e100, 1e100)
    n, p = x.shape
    half = min((n + p + 1) // 2, n)

    starts = max(_STARTS * 100 // max(p * p, 100), 10)
    subsets = _smallest(rng.random((starts, n)), min(p + 1, n))
    distance = np.abs(x).max(axis=1) + np.abs(y) / _spread(y)
    subsets[:3] = _smallest(np.stack([np.abs(y), distance, np.abs(x).sum(axis=1)]), half)
    for step in range(12):
        coefficients = _least_squares(x, y, subsets)
        squares = (y - coefficients @ x.T) ** 2
        subsets = _smallest(squares, half)
        order = np.argsort((squares * subsets).sum(axis=1))
        subsets = subsets[order[: _FINALISTS if step >= 1 else None]]

    best, sd = coefficients[order[0]], np.ones(len(response))
    for _ in range(2 if noise_design is None else 5):  # half of the rows give only a rough line
        residuals = y - x @ best
        sd[:] = _noise(residuals, half, p, np.abs(response[sample]))
        if noise_design is not None and np.isfinite(sd[0]):
            sd *= _relative_noise(noise_design, sample, residuals / sd[0])
        weights = (np.abs(residuals) <= 2.5 * sd[sample]) * np.nan_to_num(
            sd.min() / sd[sample], nan=1
        ) ** 2
        best = _least_squares(x, y, weights[None] / weights.mean())[0]
    slopes = np.zeros(design.shape[1] + 1)
    slopes[columns] = best
    slopes[1:] /= scale
    return (response - level - slopes[0] - (design @ slopes[1:] - centre @ slopes[1:])) / sd


def _relative_noise(design: np.ndarray, sample: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Fit the median of log |residual|, which unlike a trimmed fit leaves no small group out."""
    basis = (design - np.median(design[sample], axis=0)) / _spread(design[sample])
    basis = np.column_stack([np.ones(len(design)), basis])
    # A pseudo-row for each column pulls a group of very few rows to the common noise.
    x = np.vstack([basis[sample], np.eye(basis.shape[1])])
    y = np.r_[np.log(np.abs(residuals) / special.ndtri(0.75) + 1e-6), np.zeros(basis.shape[1])]
    fitted = np.zeros(len(y))
    for _ in range(30):
        coefficients = _least_squares(x, y, 1 / np.maximum(np.abs(y - fitted), 0.1)[None])[0]
        fitted = x @ coefficients
    seen = fitted[: len(sample)]
    return np.exp(np.clip(basis @ coefficients, seen.min(), seen.max()))


def remoteness(design: np.ndarray) -> np.ndarray:
    """Return each row's largest distance from a column's median, in robust sds."""
    distance = np.abs(design - np.median(design, axis=0)) / _spread(design)
    return distance.max(axis=1, initial=0) * special.ndtri(0.775)


def _sample_rows(response: np.ndarray, counts: np.ndarray, most: int) -> np.ndarray:
    """Take rows in proportion to their counts, evenly through the sorted responses."""
    order = np.argsort(response)
    cumulative = np.cumsum(counts[order])
    size = int(min(max(cumulative[-1], np.count_nonzero(counts)), most))
    return order[np.searchsorted(cumulative, (np.arange(size) + 0.5) * cumulative[-1] / size)]


def _spread(values: np.ndarray) -> np.ndarray:
    distance = np.abs(values - np.median(values, axis=0))
    spread = np.quantile(distance, 0.55, axis=0)
    spread = np.where(spread > 0, spread, distance.max(axis=0))
    return np.where(spread > 1e-12 * np.abs(np.median(values, axis=0)), spread, np.inf)


def _independent_columns(basis: np.ndarray) -> np.ndarray:
    # Rows are scaled so that one remote row cannot make the columns look parallel.
    tamed = basis / np.abs(basis).max(axis=1, keepdims=True)
    triangle, order = linalg.qr(tamed, mode="r", pivoting=True)
    size = np.abs(np.diag(triangle))
    return np.sort(order[: np.count_nonzero(size > 1e-7 * size[0])])


def _smallest(values: np.ndarray, count: int) -> np.ndarray:
    return (values <= np.partition(values, count - 1, axis=1)[:, count - 1, None]) * 1.0


def _least_squares(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    p = x.shape[1]
    if p <= 32:
        grams = (weights @ (x[:, :, None] * x[:, None, :]).reshape(len(x), -1)).reshape(-1, p, p)
    else:
        grams = np.array([x.T @ (w[:, None] * x) for w in weights])
    diagonal = np.einsum("bii->bi", grams)
    diagonal += 1e-12 * diagonal + 1e-12  # a subset may miss a factor level
    return np.linalg.solve(grams, ((weights * y) @ x)[..., None])[..., 0]


def _noise(residuals: np.ndarray, half: int, p: int, magnitude: np.ndarray) -> float:
    size = np.sort(np.abs(residuals))
    n = len(size)
    rounding = 1e-9 * size[-1:].clip(max=np.median(magnitude) + size[3 * n // 4]) + 1e-300
    if size[half - 1] <= rounding:  # most rows are tied, so the others set the scale
        return float(np.median(size[size > rounding])) if size[-1] > rounding else np.inf
    return size[half - 1] / special.ndtri((1 + half / (n + 1)) / 2) * (1 + 2 / max(n - p, 1))
