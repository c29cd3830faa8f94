"""Running chunks of draws on threads, on a user's executor or on a Dask cluster."""

import os
import pickle
import socket
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import closing
from typing import Any

import cloudpickle
import numpy as np
from pymc.progress_bar import create_simple_progress, default_progress_theme
from threadpoolctl import threadpool_limits

from pymc_postbayes.inference.bootstrap.solver import Solver

type Draws = dict[str, np.ndarray]
# A chunk's number, size and seed. Its draws depend on nothing else, so not on who solves it.
type Chunk = tuple[int, int, int]

_SCATTERS = 3
_QUEUED = 512  # chunks submitted ahead, which is enough to keep any number of threads busy
_KEPT_SOLVERS = 2
_solvers: dict[str, Solver] = {}  # in a worker, by job


def check_executor(executor: Any) -> None:
    if not (executor is None or isinstance(executor, Executor) or hasattr(executor, "scatter")):
        raise TypeError(
            "executor must be a Dask Client or a concurrent.futures.Executor, not "
            f"{type(executor).__name__}."
        )


def solve_all(
    solver: Solver,
    size: int,
    rng: np.random.Generator,
    cores: int,
    executor: Any,
    progressbar: bool,
) -> Draws:
    """Return `size` draws, or after Ctrl-C those that are finished."""
    sizes = np.diff([*range(0, size, solver.chunk_size), size])
    seeds = rng.integers(2**63, size=len(sizes))
    pending = {k: (k, int(sizes[k]), int(seeds[k])) for k in range(len(sizes))}
    done: dict[int, Draws] = {}
    finished = 0
    progress = create_simple_progress(bool(progressbar), default_progress_theme)
    with progress:
        task = progress.add_task("Bootstrapping", completed=0, total=size)
        try:
            with closing(_results(solver, pending, cores, executor)) as results:
                for number, draws in results:
                    done[number] = draws
                    del pending[number]
                    finished += sizes[number]
                    progress.update(task, completed=finished)
        except KeyboardInterrupt:
            if not done:
                raise
        progress.update(task, refresh=True, completed=finished)
    chunks = [done[number] for number in sorted(done)]
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _results(solver: Solver, pending: dict[int, Chunk], cores: int, executor: Any) -> Any:
    """Yield finished chunks until none is `pending`. What workers lose is solved here."""
    if isinstance(executor, ThreadPoolExecutor):
        yield from _on_threads(solver, list(pending.values()), executor)
    elif executor is not None:
        job, payload = uuid.uuid4().hex, cloudpickle.dumps(solver)
        try:
            run = _on_executor if isinstance(executor, Executor) else _on_dask
            yield from run(job, payload, pending, executor)
        except _Lost as lost:
            warnings.warn(
                f"The executor failed ({lost.__cause__!r}), so the remaining draws are solved in "
                "this process. They are the same draws.",
                stacklevel=4,
            )
    if pending:
        with ThreadPoolExecutor(cores) as pool:
            yield from _on_threads(solver, list(pending.values()), pool)


class _Lost(Exception):
    """Workers, or the data on them, are gone."""


def _solve(solver: Solver, chunk: Chunk) -> tuple[int, Draws]:
    number, size, seed = chunk
    # Once it has freed a block this large, glibc reuses smaller ones, and their pages stay mapped.
    np.empty(31 * 2**20, np.uint8)
    return number, solver.solve(size, np.random.default_rng(seed))


def _on_threads(solver: Solver, chunks: Sequence[Chunk], pool: Executor) -> Iterator[Any]:
    futures: deque[Future] = deque()
    with threadpool_limits(1):
        try:
            for chunk in chunks:
                futures.append(pool.submit(_solve, solver, chunk))
                if len(futures) > _QUEUED:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            _cancel(futures)


def _remote(job: str, payload: bytes | None, chunk: Chunk) -> tuple[Any, Any]:
    """Solve a chunk in a worker. Return who did, and None if it has not had the data yet."""
    worker = socket.gethostname(), os.getpid()
    solver = _solvers.get(job)
    if solver is None:
        if payload is None:
            return worker, None
        for old in list(_solvers)[: 1 - _KEPT_SOLVERS]:
            _solvers.pop(old, None)
        _solvers[job] = solver = pickle.loads(payload)
    with threadpool_limits(1):
        return worker, _solve(solver, chunk)


def _on_executor(
    job: str, payload: bytes, pending: dict[int, Chunk], executor: Executor
) -> Iterator[Any]:
    """Send the data only with a chunk that a worker has handed back for want of them."""
    running: dict[Future, tuple[Chunk, Any]] = {}
    held_back: list[Chunk] = []
    served = set()

    def submit(chunk: Chunk, meant_for: Any = None) -> None:
        data = None if meant_for is None else payload
        running[_or_lost(executor.submit, _remote, job, data, chunk)] = chunk, meant_for

    try:
        for chunk in list(pending.values()):
            submit(chunk)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                chunk, meant_for = running.pop(future)
                worker, result = _or_lost(future.result)
                if result is not None:
                    yield result
                    if meant_for not in (None, worker):
                        served.discard(meant_for)
                elif worker not in served:
                    served.add(worker)
                    submit(chunk, worker)
                else:
                    held_back.append(chunk)
            # Until its data arrive, a worker would only hand these back again.
            if not any(meant_for for _, meant_for in running.values()):
                served.clear()
                while held_back:
                    submit(held_back.pop())
    finally:
        _cancel(running)


def _on_dask(job: str, payload: bytes, pending: dict[int, Chunk], client: Any) -> Iterator[Any]:
    """Dask moves the chunks of a dead worker itself, unless the data died with it."""
    from distributed import as_completed

    for attempt in range(_SCATTERS):
        data = _or_lost(client.scatter, payload, broadcast=True, hash=False)
        futures = [client.submit(_remote, job, data, c, pure=False) for c in pending.values()]
        try:
            for future in as_completed(futures, loop=client.loop):
                yield _or_lost(future.result)[1]
            return
        except _Lost:
            if attempt == _SCATTERS - 1:
                raise
        finally:
            client.cancel([*futures, data])


def _or_lost(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Take any failure for the executor's. If it is the model's, it will recur in this process."""
    try:
        return call(*arguments, **options)
    except Exception as error:
        raise _Lost from error


def _cancel(futures: Any) -> None:
    for future in futures:
        future.cancel()
