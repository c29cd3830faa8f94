"""Time whole calls, cold and warm, each in a process of its own."""

import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import numpy as np

from benchmarks.common import header, row


def measure(build, side, repeats=3):
    """Return the first call's time, the median of some more, and the peak memory in GB."""
    call, times = build()[side], []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return (
        times[0],
        np.median(times[1:]),
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    )


def in_new_process(build, side, repeats=3):
    with tempfile.TemporaryDirectory() as cache:
        empty_cache = patch.dict(
            os.environ, PYTENSOR_FLAGS=f"base_compiledir={cache}", NUMBA_CACHE_DIR=cache
        )
        with empty_cache, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure, build, side, repeats).result()


def race(cases):
    """Print a table. A case is a title, the peer's name, and a function that builds both calls."""
    header(
        "Fit", "Cold, s", "Warm, s", "Peak, GB", "Peer", "Cold, s", "Warm, s", "Peer ÷ ours, warm"
    )
    for title, peer, build in cases:
        ours, theirs = (in_new_process(build, side) for side in (0, 1))
        ratio = f"{theirs[1] / ours[1]:.3g}"
        row(title, *(f"{x:.2f}" for x in ours), peer, *(f"{x:.2f}" for x in theirs[:2]), ratio)
