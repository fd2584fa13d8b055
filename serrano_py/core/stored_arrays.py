"""A large array that need not be in memory in its plain form."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from serrano_py.core.dtypes import Array, frozen


class Weight:
    """A parameter's value, or a constant. Once it is packed, only the packed form may be kept."""

    def __init__(self, stored: Array | Callable[[], Array]) -> None:
        """It is given as an array, or as what reads that from a file which is still open."""
        self._plain = (lambda: None) if callable(stored) else weakref.ref(stored)
        self._make = stored if callable(stored) else lambda: stored
        self._needs_file = callable(stored)

    @property
    def array(self) -> Array:
        array = self._plain()
        if array is None:
            array = frozen(self._make())
            self._plain = weakref.ref(array)
        return array

    def unpacked(self) -> Array:
        """`array` with any strides, which may save a copy. The caller must not write to it."""
        array = self._plain()
        return self._make() if array is None else array

    __call__ = unpacked

    def keep_only(self, make: Callable[[], Array]) -> None:
        self._make, self._needs_file = make, False

    def leave_file(self) -> None:
        if self._needs_file:
            array = self.array
            self.keep_only(lambda: array)
