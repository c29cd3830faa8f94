"""Running a scan's loop in Python, which beats compiling if it runs once or acts on many rows."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.scan.op import Scan

type Step = Callable[..., Sequence[Any]]


def is_forward_loop(op: Any) -> bool:
    """Say whether an Op is a scan that only appends to its outputs, as a gradient's does not."""
    return isinstance(op, Scan) and not op.info.n_mit_mot


def run_loop(info: Any, step: Step, n_steps: Any, *outer: Any) -> list[Any]:
    traces, carried = _traces(info, step, int(n_steps), outer)
    return [*map(np.array, traces), *carried]


def run_loops(info: Any, step: Step, n_steps: np.ndarray, *outer: np.ndarray) -> list[Any]:
    """Run a batch of loops of one length together. Each array has the batch as its first axis."""
    size, n_timed = max(map(len, outer)), info.n_seqs + info.n_mit_sot + info.n_sit_sot

    def filled(x: np.ndarray) -> np.ndarray:
        return x if len(x) == size else np.broadcast_to(x, (size, *x.shape[1:]))

    given = [*(filled(x).swapaxes(0, 1) for x in outer[:n_timed]), *map(filled, outer[n_timed:])]
    traces, carried = _traces(info, lambda *x: [*map(filled, step(*x))], n_steps.item(), given)
    return [*(np.stack(trace, axis=1) for trace in traces), *carried]


def _traces(info: Any, step: Step, n_steps: int, outer: Sequence[Any]) -> tuple[list, Sequence]:
    taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    rest = deque(outer)
    carried: Sequence[Any]
    sequences, buffers, carried, _ = (
        [rest.popleft() for _ in range(count)]
        for count in (info.n_seqs, len(taps), info.n_untraced_sit_sot, info.n_nit_sot)
    )
    traces = [list(buffer[: -min(lags)]) for buffer, lags in zip(buffers, taps, strict=True)]
    traces += [[] for _ in range(info.n_nit_sot)]
    for t in range(n_steps):
        past = [trace[lag] for trace, lags in zip(traces, taps, strict=False) for lag in lags]
        results = step(*(sequence[t] for sequence in sequences), *past, *carried, *rest)
        for trace, result in zip(traces, results, strict=False):
            trace.append(result)
        carried = results[len(traces) : len(traces) + len(carried)]
        if info.as_while and results[-1]:
            break
    return traces, carried
