"""Running a scan's loop in Python, which beats compiling if it runs once or acts on many rows."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

type Step = Callable[..., Sequence[Any]]


def run_loop(info: Any, step: Step, n_steps: Any, *outer: Any) -> list[Any]:
    traces, carried = _traces(info, step, int(n_steps), outer)
    return [*map(np.array, traces), *carried]


def run_loops(info: Any, step: Step, n_steps: int, *outer: np.ndarray) -> list[Any]:
    """Run a batch of loops of one length together. Each array has the batch as its first axis."""
    size, n_timed = max(map(len, outer)), info.n_seqs + len(_lags(info))

    def filled(x: np.ndarray) -> np.ndarray:
        return x if len(x) == size else np.broadcast_to(x, (size, *x.shape[1:]))

    given = [*(filled(x).swapaxes(0, 1) for x in outer[:n_timed]), *map(filled, outer[n_timed:])]
    traces, carried = _traces(info, lambda *x: [*map(filled, step(*x))], n_steps, given)
    return [*(np.stack(trace, axis=1) for trace in traces), *carried]


def _lags(info: Any) -> list[Sequence[int]]:
    return [*info.mit_mot_in_slices, *info.mit_sot_in_slices, *info.sit_sot_in_slices]


def _traces(info: Any, step: Step, n_steps: int, outer: Sequence[Any]) -> tuple[list, Sequence]:
    """Return each output's values as a list over time, and the states that keep no history."""
    lags, rest = _lags(info), deque(outer)
    carried: Sequence[Any]
    sequences, buffers, carried, _ = (
        [rest.popleft() for _ in range(count)]
        for count in (info.n_seqs, len(lags), info.n_untraced_sit_sot, info.n_nit_sot)
    )
    # A gradient's scan revises its first outputs in place. All the others only grow.
    origins, n_revised = [-min(each) for each in lags], info.n_mit_mot
    traces = [list(x if k < n_revised else x[: origins[k]]) for k, x in enumerate(buffers)]
    traces += [[] for _ in range(info.n_nit_sot)]
    reads = [(traces[k], origins[k] + lag) for k, each in enumerate(lags) for lag in each]
    revisions = [
        (traces[k], origins[k] + lead)
        for k, each in enumerate(info.mit_mot_out_slices)
        for lead in each
    ]
    for t in range(n_steps):
        past = [trace[t + offset] for trace, offset in reads]
        results = iter(step(*(sequence[t] for sequence in sequences), *past, *carried, *rest))
        for trace, offset in revisions:
            trace[t + offset] = next(results)
        for trace in traces[n_revised:]:
            trace.append(next(results))
        carried = [next(results) for _ in carried]
        if info.as_while and next(results):
            break
    return traces, carried
