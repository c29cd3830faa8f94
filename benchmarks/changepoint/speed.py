"""Time for each point, beside fast-bocpd at its defaults, and memory on a long stream."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import pymc_postbayes as pb
from benchmarks.changepoint.series import staircase
from benchmarks.common import header, row
from benchmarks.timing import race

cp = pb.changepoint


def peer():
    import fast_bocpd

    return fast_bocpd.BOCPD(fast_bocpd.GaussianNIG(0, 1, 1, 1), fast_bocpd.ConstantHazard(100))


def data(size):
    y = staircase(np.random.default_rng(0), size // 40 + 1)[0][:size]
    return (y - y.mean()) / y.std()


def per_point(call, y):
    """Return the best of three times, in microseconds, after a call that compiles."""
    call(y[:100])
    times = []
    for _ in range(3):
        began = time.perf_counter()
        call(y)
        times.append(time.perf_counter() - began)
    return min(times) / len(y) * 1e6


def one_by_one(detector, y):
    for value in y.tolist():
        detector.update(value)


def speed(options):
    long, short, stream = data(100_000), data(500), data(20_000)
    walk = np.random.default_rng(0).normal(size=500).cumsum()
    titles = "`detect`, 100,000 points", "`detect`, 500", "`detect`, random walk of 500"
    header("µs for each point", *titles, "`Detector.extend`", "`Detector.update`")

    def times(whole, streamed, build):
        cases = [(whole, long), (whole, short), (whole, walk), (streamed, long)]
        cases.append((lambda y: one_by_one(build(), y), stream))
        return np.array([per_point(call, y) for call, y in cases])

    theirs = times(*[lambda y: peer().batch_update(y)] * 2, peer)
    row("fast-bocpd", *(f"{t:.1f}" for t in theirs))
    for model in cp.Auto(), cp.Robust(), cp.ScoreMatching():
        build = partial(cp.Detector, model)
        ours = times(
            partial(cp.detect, model=model), lambda y, build=build: build().extend(y), build
        )
        cells = (f"{t:.1f} ({other / t:.1f}×)" for t, other in zip(ours, theirs, strict=True))
        row(f"`{type(model).__name__}()`", *cells)

    race(
        [
            (f"{name}, 100,000 points", "fast-bocpd", partial(calls, name))
            for name in ("Auto", "Robust")
        ]
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        header("Points streamed through `Detector()`", "Seconds", "Peak memory, MB")
        for cells in pool.submit(long_stream).result():
            row(*cells)


def calls(name):
    y, model = data(100_000), getattr(cp, name)()
    return lambda: cp.detect(y, model), lambda: peer().batch_update(y)


def long_stream():
    detector, rng, rows = cp.Detector(), np.random.default_rng(0), []
    began = time.perf_counter()
    for chunk in range(1, 1001):
        detector.extend(staircase(rng, 250)[0][:10_000])
        if chunk in (10, 100, 1000):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
            rows.append([f"{detector.seen:,}", f"{time.perf_counter() - began:.1f}", f"{peak:.0f}"])
    return rows
