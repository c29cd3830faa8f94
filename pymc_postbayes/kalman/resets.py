"""When a filter believes that the state has jumped, and how it then widens its prediction."""

import numpy as np

from pymc_postbayes.graphs.jit import inlined, routine
from pymc_postbayes.kalman import weighing as w
from pymc_postbayes.kalman.algebra import Array, clear
from pymc_postbayes.kalman.lanes import compact
from pymc_postbayes.kalman.step import condition, predict, project
from pymc_postbayes.kalman.weighing import AGE, BALANCE, COUNT, FIRST, SILENCE, TEMPLATE

_LEANING = 1.5  # a z-score that, though accepted, is no evidence against a jump
_AGREEMENT = 2.0  # the number of rejections that one accepted reading cancels
_EITHER_SIDE = 5  # rejections on both sides must last this many times longer
_TRIAL_CROSS, _TRIAL_S = w.COV + 1, w.COV + 2


@inlined
def note(memory: Array, j: int, is_present: bool, e: float, variance: float, gate: float) -> None:
    """Extend, hold or shorten sensor j's run of rejections."""
    memory[SILENCE, j] = 0.0 if is_present else memory[SILENCE, j] + 1
    balance = memory[BALANCE, j]
    if gate * variance < e * e:
        if e * e < w.UNBELIEVABLE * variance:
            if memory[COUNT, j] == 0:
                memory[FIRST, j] = e
            memory[BALANCE, j] += 1.0 if e > 0 else -1.0
            memory[COUNT, j] += 1
    elif memory[COUNT, j] == 0:
        return
    elif is_present and not (e * balance > 0 and e * e > _LEANING**2 * variance):
        memory[BALANCE, j] -= min(max(balance, -_AGREEMENT), _AGREEMENT)
        memory[COUNT, j] = max(memory[COUNT, j] - _AGREEMENT, 0.0)
    memory[AGE, j] = memory[AGE, j] + 1 if memory[COUNT, j] > 0 else 0.0


@inlined
def is_due(memory: Array, j: int, patience: int) -> bool:
    return abs(memory[BALANCE, j]) >= patience or memory[COUNT, j] >= _EITHER_SIDE * patience


@routine
def attempt(
    squares: Array,
    rows: Array,
    memory: Array,
    jump: Array,
    gate: float,
    patience: int,
    n: int,
    d: int,
) -> int:
    """Add enough process noise to cover the residuals, unless other sensors rule a jump out.

    Returns the number of steps since the jump, counting this one, or 0 if there is no reset.
    """
    compact()
    Ht, S, P = squares[w.HT], squares[w.PREDICTIVE], squares[w.PRIOR]
    e, template = rows[w.RESIDUAL, 0], memory[TEMPLATE]
    for i in range(n):
        jump[i] = 0.0
        # The least variance yet, so that repeated resets do not compound an unobserved state's.
        template[i] = min(template[i], P[i, i]) if template[i] > 0 else P[i, i]
    age, furthest, reach = 0.0, -1, 0.0
    for j in range(d):
        # A sensor that is a step or two behind joins in, or it would have to start again.
        is_involved = is_due(memory, j, max(patience - 3, 1))
        if not (is_involved and gate < e[j] ** 2 / S[j, j] < w.UNBELIEVABLE):
            continue
        seen = 0.0
        for i in range(n):
            seen += Ht[i, j] ** 2 * template[i]
        if seen > 0:
            # What the sensor reads must cover its residual. The rest, such as a velocity, need only
            # cover the residual's drift, and more would let the next outlier throw them far off.
            for i in range(n):
                change = e[j] if Ht[i, j] else e[j] - memory[FIRST, j]
                jump[i] = max(jump[i], change**2 / seen * template[i])
            age = max(age, memory[AGE, j])
            if e[j] ** 2 > reach * S[j, j]:
                furthest, reach = j, e[j] ** 2 / S[j, j]
    if furthest < 0:
        return 0
    unseen = _unseen_variance(squares, rows, memory, jump, furthest, patience, n, d)
    is_refuted = e[furthest] ** 2 > w.FAR * unseen
    for j in range(d):
        if j == furthest or not is_refuted:
            memory[BALANCE, j] = memory[COUNT, j] = memory[AGE, j] = 0.0
    for i in range(n):
        jump[i] = 0.0 if is_refuted else jump[i]
        P[i, i] += jump[i]
    project(squares[w.CROSS], S, P, Ht, squares[w.NOISE], n, d)
    return 0 if is_refuted else int(age)


@inlined
def _unseen_variance(
    squares: Array, rows: Array, memory: Array, jump: Array, j: int, patience: int, n: int, d: int
) -> float:
    """Return how large a jump in sensor j the contented sensors could have missed, as a variance.

    They are the ones with recent readings and few rejections. Filtering the jump's covariance with
    them alone tells a broken sensor, which they contradict, from a change that only it can see.
    """
    compact()
    P, cross, S = squares[w.COV], squares[_TRIAL_CROSS], squares[_TRIAL_S]
    witnesses = 0
    for k in range(d):
        is_witness = 2 * memory[COUNT, k] < patience and memory[SILENCE, k] < patience
        is_witness &= rows[w.RESIDUAL, 0, k] ** 2 < w.FAR * squares[w.PREDICTIVE, k, k]
        rows[w.EXTRA, 0, k] = 0.0 if is_witness else np.inf
        witnesses += is_witness
    if witnesses == 0:
        return np.inf
    for i in range(n):
        clear(P, i, n)
        P[i, i] = jump[i]
    gain, scratch = squares[w.GAIN], squares[w.SCRATCH]
    for _ in range(min(max(patience, 2), 20)):
        project(cross, S, P, squares[w.HT], squares[w.NOISE], n, d)
        w.refactor(squares, rows, S, d)
        condition(P, gain, P, cross, squares[w.LINV], rows[w.PRECISION], scratch, n, d)
        predict(P, P, squares[w.FT], squares[w.PROCESS], scratch, n)
    return S[j, j] + squares[w.PREDICTIVE, j, j]
