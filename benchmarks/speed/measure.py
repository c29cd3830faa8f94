"""Time one side of a case, in new processes that share a compile cache."""

import logging
import multiprocessing
import os
import statistics
import tempfile
import time
import tracemalloc
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

OURS, PEER = 0, 1
_ENOUGH_SECONDS = 0.5
_MAX_REPEATS = 25


def measure(case, side):
    """Return seconds by occasion and, for our side, the peak bytes allocated at two sizes."""
    with tempfile.TemporaryDirectory() as cache:
        flags = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
        with patch.dict(os.environ, flags):
            cold = _in_new_process(_cold, case, side)
            return cold and cold | _in_new_process(_cached, case, side)


def _in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _be_quiet) as pool:
        return pool.submit(function, *arguments).result()


def _be_quiet():
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")


def _cold(case, side):
    """Time the first call with empty caches, and then the tiny size."""
    call = case.build(case.usual)[side]
    if call is None:
        return {}
    cold, tiny = _once(call), case.build(case.tiny)[side]
    return {"cold": cold, "tiny": _repeated(tiny, is_warm=False)}


def _cached(case, side):
    """Time the first call with filled caches, its repeats, and then the large size."""
    call, large = (case.build(n)[side] for n in (case.usual, case.large))
    found = {"cached": _once(call), "usual": _repeated(call, is_warm=True)}
    found["large"] = _repeated(large, is_warm=False)
    if side == OURS:
        found |= {"usual_bytes": _peak(call), "large_bytes": _peak(large)}
    return found


def _once(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _repeated(call, is_warm):
    """Return the median time of the repeats. The first call at a size may compile."""
    if not is_warm:
        call()
    times = [_once(call)]
    while sum(times) < _ENOUGH_SECONDS and len(times) < _MAX_REPEATS:
        times.append(_once(call))
    return statistics.median(times)


def _peak(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
