"""Refusing work that cannot fit in memory, before any of it is allocated."""

import psutil

_BYTES_PER_FLOAT = 8
_TRIVIAL = 1e6  # floats: asking the system would take longer than such work does


def check_memory(floats: float, what: str, advice: str) -> None:
    """Raise MemoryError if this many float64 values exceed the memory that is available now."""
    if floats < _TRIVIAL:
        return
    needed, available = _BYTES_PER_FLOAT * floats, psutil.virtual_memory().available
    if needed > available:
        raise MemoryError(
            f"{what} needs about {needed / 2**30:,.1f} GB of memory, and "
            f"{available / 2**30:,.1f} GB is available. {advice}"
        )
