"""Runs' working memory, kept from one run to the next because fresh pages are slow to touch."""

from __future__ import annotations

import threading

import numpy as np

from serrano_py.core.dtypes import Array, aligned_empty

_MOST_BYTES = 1 << 30
#: Beyond the few that large runs need, there is room for the many of a batch of small ones.
_SPARE_BYTES_PER_BLOCK, _MOST_BLOCKS = 8 << 20, 256


class Arenas:
    """Keeps `count` blocks that are not in use, or more small ones; and at most a gibibyte."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._lock = threading.Lock()
        #: The oldest first.
        self._free: list[Array] = []
        self._sizes: list[int] = []

    def take(self, nbytes: int) -> Array:
        with self._lock:
            fitting = [size for size in self._sizes if size >= nbytes]
            if fitting:  # the newest of the smallest
                index = len(self._sizes) - 1 - self._sizes[::-1].index(min(fitting))
                del self._sizes[index]
                return self._free.pop(index)
            del self._free[:1], self._sizes[:1]  # outgrown: this run's block will take its place
        # With room to grow, since a decoder's next run needs a little more than this one.
        return aligned_empty((nbytes + nbytes // 4,), np.dtype(np.uint8))

    def give_back(self, block: Array) -> None:
        with self._lock:
            self._free.append(block)
            self._sizes.append(block.size)
            while self._keeps_too_much():
                del self._free[0], self._sizes[0]

    def _keeps_too_much(self) -> bool:
        count, total = len(self._sizes), sum(self._sizes)
        if count <= self._count:
            return total > _MOST_BYTES
        return total > self._count * _SPARE_BYTES_PER_BLOCK or count > max(
            _MOST_BLOCKS, self._count
        )
