"""What one row of the speed table times."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """A public call, and the fastest thing that a user could run instead.

    `build(n)` makes the data for size n, and returns our call and the peer's, or None for the peer
    if there is none. Neither takes arguments. It must be picklable, and is not timed. The sizes are
    `tiny`, `usual` and ten times `usual`. Time should grow as n to the power `time_power` at most,
    and memory as n to the power `memory_power`.
    """

    title: str
    peer: str
    build: Callable
    tiny: int
    usual: int
    time_power: float = 1
    memory_power: float = 1

    @property
    def large(self):
        return 10 * self.usual
