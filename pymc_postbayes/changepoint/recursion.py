"""The run-length recursion that every segment model shares.

A hypothesis is the start of the current segment, and sits in one of K slots. A model keeps each
slot's parameter posterior in a state of its own class, for which it implements `absorb`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from pymc_postbayes.graphs.jit import INLINED, inlined, kernel
from pymc_postbayes.graphs.simd import exp
from pymc_postbayes.graphs.views import borrow, on_stack

LARGEST = 1e60  # in scaled units; values are cut here, so that their fourth powers stay finite
SEEN, FRESH, LEADING, LAST_ALARM, GRACE, PATIENCE = range(6)  # the entries of `Beam.clock`
LOG_DENSITY, LEADER, PARENT, ALARM, WEIGHT = range(5)  # the columns of a report
_SPARED = 1e300  # the rank of a hypothesis that must not be pruned


class Beam(NamedTuple):
    """The hypotheses in play. A slot that is not yet in use has a log-probability of −∞."""

    log_probability: np.ndarray
    score: np.ndarray  # the log-probability of the best segmentation that ends in this segment
    start: np.ndarray
    clock: np.ndarray
    hazard: np.ndarray  # row n − 1 holds h, log h and log(1 − h) for a segment of n points
    scale: np.ndarray  # each column's origin and unit; NaN until they are known


def new_beam(keep: int, grace: int, hazard: np.ndarray, columns: int) -> Beam:
    """Return the beam before any data. Hypotheses younger than `grace` points are never pruned."""
    certain = np.where(np.arange(keep) == 0, 0.0, -np.inf)
    with np.errstate(divide="ignore"):
        table = np.column_stack([hazard, np.log(hazard), np.log1p(-hazard)])
    clock = np.array([0, -1, 0, 0, min(grace, keep // 2), 0], dtype=np.int64)
    start = np.zeros(keep, dtype=np.int64)
    return Beam(certain, certain.copy(), start, clock, table, np.full((columns, 2), np.nan))


def absorb(
    state: Any,
    column: int,
    z: float,
    fresh: int,
    parent: int,
    log_density: np.ndarray,
    weight: np.ndarray,
) -> None:
    """Give one column's scaled value, which may be NaN, to every slot.

    Slot `fresh`, unless it is −1, first starts a segment after that of slot `parent`. Each slot
    adds its log predictive density to `log_density`, and writes the weight that it gave the value.
    """
    raise NotImplementedError("absorb exists only in compiled code.")


def absorbs(kind: type) -> Callable[[Callable], Callable]:
    """Register a function as `absorb` for states of one class. Only those in use are compiled."""

    def register(function: Callable) -> Callable:
        @overload(absorb, jit_options=INLINED, strict=False)
        def choose(
            state: Any, column: Any, z: Any, fresh: Any, parent: Any, log_density: Any, weight: Any
        ) -> Any:
            return function if state.instance_class is kind else None

        return function

    return register


@kernel
def run(
    state: Any,
    beam: Beam,
    y: np.ndarray,
    threshold: float,
    report: np.ndarray,
    probabilities: np.ndarray,
    lengths: np.ndarray,
    work: np.ndarray,  # (columns + 2) × slots
) -> None:
    """Advance over the rows of y, and fill one row of `report` for each.

    If `probabilities` and `lengths` have rows, they get each slot's probability and segment length.
    """
    state, y, report, work = borrow((state, y, report, work))
    probabilities, lengths = borrow((probabilities, lengths))
    log_p, score, start, clock, hazard, scale = borrow(beam)
    keep, columns = len(start), y.shape[1]
    log_density, p = work[columns], work[columns + 1]
    for t in range(len(y)):
        for k in range(keep):
            log_density[k] = 0.0
        log_unit, missing = 0.0, True
        for j in range(columns):
            z = _scaled(y[t, j], scale[j, 0], scale[j, 1])
            absorb(state, j, z, clock[FRESH], clock[LEADING], log_density, work[j])
            if not math.isnan(z):
                log_unit, missing = log_unit + math.log(scale[j, 1]), False
        clock[SEEN] += 1
        report[t, LOG_DENSITY] = _reweigh(log_p, score, log_density, p) - log_unit
        if len(lengths):
            for k in range(keep):
                probabilities[t, k], lengths[t, k] = p[k], clock[SEEN] - start[k]
        leader = clock[LEADING] = _largest(score)
        for j in range(columns):
            report[t, WEIGHT + j] = math.nan if math.isnan(y[t, j]) else min(work[j, leader], 1.0)
        report[t, LEADER] = start[leader]
        report[t, ALARM] = _alarm(start, p, leader, clock, threshold)
        report[t, PARENT] = _branch(log_p, score, start, p, missing, clock, hazard)


@inlined
def _scaled(y: float, origin: float, unit: float) -> float:
    z = (y - origin) / unit
    return math.copysign(LARGEST, z) if abs(z) > LARGEST else z


@inlined
def _largest(values: np.ndarray) -> int:
    at, best = 0, values[0]
    for k in range(1, len(values)):
        if values[k] > best:
            at, best = k, values[k]
    return at


@inlined
def _reweigh(log_p: np.ndarray, score: np.ndarray, log_density: np.ndarray, p: np.ndarray) -> float:
    """Apply Bayes' rule in place, and return the log of the predictive density."""
    for k in range(len(p)):
        p[k] = log_p[k] + log_density[k]
    peak = p[_largest(p)]
    for k in range(len(p)):
        log_p[k] = p[k] - peak
        score[k] += log_density[k] - peak
    for k in range(len(p)):
        p[k] = exp(log_p[k])
    total = 0.0
    for k in range(len(p)):
        total += p[k]
    log_total, inverse = math.log(total), 1 / total
    for k in range(len(p)):
        p[k] *= inverse
        log_p[k] -= log_total
    return peak + log_total


@inlined
def _alarm(
    start: np.ndarray, p: np.ndarray, leader: int, clock: np.ndarray, threshold: float
) -> float:
    """Return the probability of a change since the last alarm if it warrants a new one, or 0."""
    if not clock[LAST_ALARM] < start[leader] < clock[SEEN] - clock[PATIENCE]:
        return 0.0
    changed = 0.0
    for k in range(len(p)):
        changed += p[k] * (start[k] > clock[LAST_ALARM])
    if changed < threshold:
        return 0.0
    clock[LAST_ALARM] = clock[SEEN] - 1
    return min(changed, 1.0)


@inlined
def _branch(
    log_p: np.ndarray,
    score: np.ndarray,
    start: np.ndarray,
    p: np.ndarray,
    missing: bool,
    clock: np.ndarray,
    hazard: np.ndarray,
) -> int:
    """Put a new segment in the least probable slot, and return the best start of the one before."""
    seen, grace, leader = clock[SEEN], clock[GRACE], clock[LEADING]
    top = score[leader]
    ending, best, parent, least, worst = 0.0, -np.inf, leader, np.inf, 0
    for k in range(len(p)):
        n = seen - start[k]
        row = min(n, len(hazard)) - 1
        score[k] -= top
        ending += p[k] * hazard[row, 0]
        if score[k] + hazard[row, 1] > best:
            best, parent = score[k] + hazard[row, 1], k
        log_p[k] += hazard[row, 2]
        score[k] += hazard[row, 2]
        spared = (k == leader or n <= grace) and log_p[k] > -np.inf
        rank = _SPARED if spared else log_p[k]
        if rank < least:
            least, worst = rank, k
    if missing and grace and 0 <= clock[FRESH] != leader:
        worst = clock[FRESH]  # starts within a gap are all alike, so the latest stands for them
    before = start[parent]
    log_p[worst], score[worst], start[worst], clock[FRESH] = math.log(ending), best, seen, worst
    return before


@kernel
def replay(
    state: Any, scale: np.ndarray, y: np.ndarray, begins: np.ndarray, weights: np.ndarray
) -> None:
    """Run a state of one slot along a known segmentation, and record each value's weight."""
    state, scale, y, begins, weights = borrow((state, scale, y, begins, weights))
    log_density, weight = on_stack(1, 1, 1)[0, 0], on_stack(1, 1, 1)[0, 0]
    log_density[0] = 0.0
    for t in range(len(y)):
        fresh, parent = int(begins[t]) - 1, len(weight) - 1  # the one slot follows itself
        for j in range(y.shape[1]):
            z = _scaled(y[t, j], scale[j, 0], scale[j, 1])
            absorb(state, j, z, fresh, parent, log_density, weight)
            weights[t, j] = math.nan if math.isnan(z) else min(weight[0], 1.0)


@kernel
def smooth(
    probabilities: np.ndarray, lengths: np.ndarray, hazard: np.ndarray, begins: np.ndarray
) -> None:
    """Add to zeros the probability, given the whole series, that a segment starts at each point."""
    probabilities, lengths, hazard, begins = borrow((probabilities, lengths, hazard, begins))
    size, keep = lengths.shape
    for k in range(keep):
        begins[size - lengths[size - 1, k]] += probabilities[size - 1, k]
    for t in range(size - 2, -1, -1):
        total = 0.0
        for k in range(keep):
            total += probabilities[t, k] * hazard[min(lengths[t, k], len(hazard)) - 1, 0]
        if total > 1e-300:
            factor = begins[t + 1] / total
            for k in range(keep):
                ending = probabilities[t, k] * hazard[min(lengths[t, k], len(hazard)) - 1, 0]
                begins[t + 1 - lengths[t, k]] += ending * factor
