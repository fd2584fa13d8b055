"""Runs' working memory, kept from one run to the next because fresh pages are slow to touch."""

import threading

import numpy as np

from serrano_py.core.dtypes import Array, aligned_empty

_MOST_BYTES = 1 << 30


class Arenas:
    """Keeps up to `count` blocks that are not in use, and at most a gibibyte."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._lock = threading.Lock()
        self._free: list[Array] = []

    def take(self, nbytes: int) -> Array:
        with self._lock:
            fitting = [i for i, block in enumerate(self._free) if nbytes <= block.size]
            if fitting:
                return self._free.pop(min(reversed(fitting), key=lambda i: self._free[i].size))
            del self._free[:1]  # outgrown, and this run's block will take its place
        # With room to grow, since a decoder's next run needs a little more than this one.
        return aligned_empty((nbytes + nbytes // 4,), np.dtype(np.uint8))

    def give_back(self, block: Array) -> None:
        with self._lock:
            self._free.append(block)
            while len(self._free) > self._count or sum(b.size for b in self._free) > _MOST_BYTES:
                del self._free[0]
