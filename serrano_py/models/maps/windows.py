"""How far a map reads ahead of the loop that takes its results."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

from serrano_py.core.containers import nbytes_of

#: For the feeds and the results of the requests in a window.
_BUDGET = 64 << 20
#: The requests that a window holds at least, and at most until it knows the size of a result.
_LEAST, _FIRST = 2, 8


class Window:
    """The requests that have been read, and whose results the loop has not yet finished with.

    The source's reader calls `enter` and the map calls `leave`. They may be two threads, and need
    no lock, because no number is written by both.
    """

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._entered = self._left = 0

    @property
    def has_room(self) -> bool:
        return self._entered - self._left < self.depth

    def enter(self, feeds: Mapping[str, Any]) -> None:
        self._entered += 1

    def leave(self) -> None:
        """The loop has finished with the oldest request."""
        self._left += 1


class BudgetedWindow(Window):
    """One that also keeps to a budget of memory, so that it may be deep for small requests.

    A result's size is known only once it has been allocated, so it is predicted from the largest
    so far. Results may have one size, as a classifier's do, or grow with their feeds, as a
    decoder's logits do, and the window allows for whichever takes more.
    """

    def __init__(self, depth: int) -> None:
        super().__init__(depth)
        self._sizes: deque[int] = deque()
        self._bytes_entered = self._bytes_left = 0
        #: The bytes of the largest result, and how many times those of its feeds that is.
        self._largest, self._growth = 0, 0.0

    @property
    def has_room(self) -> bool:
        count, feeds = self._entered - self._left, self._bytes_entered - self._bytes_left
        if count >= (self.depth if self._left else min(self.depth, _FIRST)):
            return False
        return count < _LEAST or feeds + max(count * self._largest, feeds * self._growth) < _BUDGET

    def enter(self, feeds: Mapping[str, Any]) -> None:
        self._sizes.append(size := _nbytes(feeds))
        self._bytes_entered += size
        super().enter(feeds)

    def measure(self, outputs: Mapping[str, Any]) -> None:
        """Learn from the result of the oldest request."""
        if (size := _nbytes(outputs)) >= self._largest:
            self._largest, self._growth = size, size / max(self._sizes[0], 1)

    def leave(self) -> None:
        self._bytes_left += self._sizes.popleft()
        super().leave()


def _nbytes(values: Mapping[str, Any]) -> int:
    return sum(map(nbytes_of, values.values()))
