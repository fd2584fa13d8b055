"""Room for many arrays side by side, so that they lie on huge pages.

A decode step reads each weight once, and on small pages misses the TLB at every 4 KiB. In a virtual
machine that costs a tenth of the bandwidth or more. NumPy asks for huge pages only for an array of
4 MiB, and the weights of most layers are smaller. So those of a plan are kept in one mapping.
"""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

import numpy as np

from serrano_py.core.dtypes import Array
from serrano_py.core.host import FEWEST_BYTES_ON_HUGE_PAGES, fresh_pages, release_pages

Key = TypeVar("Key", bound=Hashable)

#: A smaller array would waste much of its last page, and a larger one has huge pages already.
_SIZES = range(64 << 10, 4 << 20)


class Slab(Generic[Key]):
    """A place for each of the arrays that are to come, given their bytes, if they gain from one."""

    def __init__(self, sizes: Mapping[Key, int]) -> None:
        self._spans, end = dict[Key, tuple[int, int]](), 0
        for key, nbytes in sizes.items():
            if nbytes in _SIZES:
                self._spans[key] = end, nbytes
                end += -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        self._pages = fresh_pages(end) if end >= FEWEST_BYTES_ON_HUGE_PAGES else None

    def holding(self, key: Key, array: Array) -> Array:
        """A copy of `array` in its place; or `array` itself, if it has none.

        The place goes back to the system with the copy, so one survivor does not keep the rest.
        """
        if self._pages is None or key not in self._spans:
            return array
        start, nbytes = self._spans[key]
        copy = np.ndarray(array.shape, array.dtype, self._pages, start)
        copy[...] = array
        weakref.finalize(copy, release_pages, self._pages, start, nbytes).atexit = False
        return copy
