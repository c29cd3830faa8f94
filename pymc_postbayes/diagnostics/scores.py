"""Out-of-sample scores of each row, and their totals with standard errors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pymc_postbayes.core.term import DataTerm
from pymc_postbayes.diagnostics.density import LogDensity, NoLogScore
from pymc_postbayes.diagnostics.draws import thinned
from pymc_postbayes.diagnostics.fitted import Fitted, chunks
from pymc_postbayes.diagnostics.folds import Groups
from pymc_postbayes.diagnostics.held_out import HeldOut
from pymc_postbayes.diagnostics.outliers import THRESHOLD
from pymc_postbayes.diagnostics.psis import good_k
from pymc_postbayes.diagnostics.replicates import CannotSimulate, replicate

OUTLIER_CHANCE = 0.001
UNGROUPED = -1
_ENTRIES, _FEWEST_DRAWS = 2**23, 500  # rows × draws, beyond which the draws are thinned
_UNORDERED = ("Categorical",)


@dataclass(frozen=True)
class RowScores:
    """One fit's scores on the rows of one term. Those that do not exist are NaN."""

    labels: pd.Index
    counts: np.ndarray
    groups: np.ndarray
    log: np.ndarray
    crps: np.ndarray
    is_outlying: np.ndarray
    is_unreliable: np.ndarray
    notes: list[str]


def score_rows(fitted: Fitted, groups: Groups) -> dict[str, RowScores]:
    """Score each row of each term by the fit to the other rows, or to the other `groups`."""
    n_entries = sum(term.values.size for term in fitted.terms.values())
    fitted = replace(fitted, theta=thinned(fitted.theta, max(_ENTRIES // n_entries, _FEWEST_DRAWS)))
    return {name: _score_term(fitted, term, groups) for name, term in fitted.terms.items()}


def total(
    values: np.ndarray, counts: np.ndarray, groups: np.ndarray | int = UNGROUPED
) -> tuple[float, float]:
    """Return Σ counts × values, and its standard error, in which a group's rows err together."""
    values, counts, groups = (x[counts > 0] for x in np.broadcast_arrays(values, counts, groups))
    alone = groups == UNGROUPED
    with np.errstate(all="ignore"):
        result = counts @ values
        offsets = values - result / counts.sum()
        sums = np.bincount(groups[~alone], (counts * offsets)[~alone])
        n = counts[alone].sum() + len(np.unique(groups[~alone]))
        squares = counts[alone] @ offsets[alone] ** 2 + sums @ sums
        return float(result), float(np.sqrt(squares * n / (n - 1)))


def crps(samples: np.ndarray, weights: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return E|Y − y| − ½ E|Y − Y′| for weighted samples along the last axis."""
    order = samples.argsort(axis=-1)
    errors = np.take_along_axis(samples, order, -1) - y[..., None]
    weights = np.take_along_axis(np.broadcast_to(weights, samples.shape), order, -1)
    return 2 * np.vecdot(weights * errors, (errors > 0) - weights.cumsum(axis=-1) + weights / 2)


def trimmed_rows(scores: Mapping[str, Mapping[str, RowScores]]) -> dict[str, np.ndarray]:
    """Mark the rows that some fit finds implausible. A fit that rejects most rows has no say."""
    marks = {}
    for name, first in next(iter(scores.values())).items():
        found = [terms[name].is_outlying for terms in scores.values()]
        found = [each for each in found if first.counts @ each < first.counts.sum() / 2]
        marks[name] = np.any([np.zeros(len(first.counts), bool), *found], axis=0)
    return marks


def _score_term(fitted: Fitted, term: DataTerm, groups: Groups) -> RowScores:
    notes, density, simulated = [], None, None
    try:
        density = LogDensity(term)
    except NoLogScore as error:
        notes.append(str(error))
    try:
        simulated = _simulate(term, fitted.theta)
    except CannotSimulate as error:
        if density is None:
            raise ValueError(notes[0]) from error
        notes.append(f"There is no CRPS. {error}")
    held = HeldOut.of(fitted, term, groups, refit=True)
    log, distance, chance = np.full((3, term.n_rows), np.nan)
    if density is not None:
        log = held.log_scores(density)[0]
    if simulated is not None:
        every = np.arange(term.n_rows)
        distance, chance = _sample_scores(held, density, fitted.theta, simulated, every)
        for rows, theta in held.moved_rows():
            found = _sample_scores(held, density, theta, _simulate(term, theta), rows)
            distance[rows], chance[rows] = found
    is_outlying = chance < OUTLIER_CHANCE
    # A user's own weights need not measure how implausible a row is.
    if term.observation.loss.follows_model:
        weights = fitted.resolved(term).robust_weights(fitted.centre)
        is_outlying |= False if weights is None else weights < THRESHOLD
    if term.family in _UNORDERED:
        distance[:] = np.nan
    is_present = term.counts > 0
    return RowScores(
        fitted.per_row(term, log).to_series().index if term.shape else pd.RangeIndex(1),
        term.counts,
        groups.get(term.name, np.full(term.n_rows, UNGROUPED)),
        log,
        distance,
        is_outlying & is_present,
        (held.pareto_k[held.folds.of_row] > good_k(len(fitted.theta))) & is_present,
        notes,
    )


def _simulate(term: DataTerm, theta: np.ndarray) -> np.ndarray:
    # With one seed for all fits, most of the noise cancels in their differences.
    simulated = replicate(term.observation, term.parameters, theta, np.random.default_rng(0))
    return simulated.reshape(len(theta), *term.values.shape)


def _sample_scores(
    held: HeldOut,
    density: LogDensity | None,
    theta: np.ndarray,
    simulated: np.ndarray,
    rows: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return some rows' CRPS, and the chance of a value that is no likelier than the one seen."""
    term = held.term
    if density is not None:
        is_rarer = density(theta, simulated) <= density(theta) + 1e-9
    samples = np.moveaxis(simulated.reshape(len(theta), term.n_rows, -1), 0, -1)
    y = term.values.reshape(term.n_rows, -1)
    distance, chance = np.ones((2, len(rows)))
    for part in chunks(len(rows), samples[0].size):
        some, weights = rows[part], np.exp(held.row_log_weights(rows[part]))
        by_entry = crps(np.ascontiguousarray(samples[some]), weights[:, None], y[some])
        distance[part] = by_entry.mean(axis=1)
        if density is not None:
            chance[part] = np.vecdot(weights, is_rarer[some])
    return distance, chance
