"""Keeping small linear algebra on one thread.

NumPy and SciPy each bring a BLAS whose idle threads spin. Calls that alternate between the two
every few milliseconds can run ten times slower on all cores than on one.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

from threadpoolctl import ThreadpoolController

_LONG_CALL = 1e10  # in operations: enough that the other library's threads have gone to sleep


def threads_for(operations: float) -> AbstractContextManager:
    """Return a context for a series of matrix calls of about this size."""
    return nullcontext() if operations > _LONG_CALL else _controller().limit(limits=1)


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
