"""Places for the threads of a server that make many short sync calls at once.

One such caller visits the pool, and the workers help it. Several need no help, since they keep the
processors busy as they are. Handing their runs to the workers would only add two wake-ups to each,
and the tiles of all would pass through the pool's one lock. So each caller walks its run alone, in
one of as many places as the pool has workers, and the rest wait for theirs without the GIL.
"""

from __future__ import annotations

import itertools
import threading


class Place:
    """Its holder sets `is_taken`. The lock is one that `with` releases wherever Ctrl-C lands."""

    __slots__ = ("is_taken", "lock")

    def __init__(self) -> None:
        self.lock, self.is_taken = threading.RLock(), False  # a signal's handler may call too


class Places:
    def __init__(self, count: int) -> None:
        self._all = [Place() for _ in range(count)]
        self._in_rotation = itertools.cycle(self._all)

    def choose(self) -> Place:
        """A free one if there is any, and else each in its turn."""
        for place in self._all:
            if not place.is_taken:
                return place
        return next(self._in_rotation)

    @property
    def are_several_taken(self) -> bool:
        return sum([place.is_taken for place in self._all]) > 1
