"""Bounded caches, cached properties, and the lock under which kernels are compiled."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.forking import lock_held_across_forks

Key = TypeVar("Key")
Item = TypeVar("Item")

#: Held for one kernel at a time, since LLVM and NVRTC are called from one thread at a time.
COMPILE_LOCK = lock_held_across_forks()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Hold the compile lock. A run that is cancelled while it waits for it stops waiting."""
    while not COMPILE_LOCK.acquire(timeout=0.005):
        check_cancelled()
    try:
        yield
    finally:
        COMPILE_LOCK.release()


class BoundedCache(Generic[Key, Item]):
    """An approximate LRU cache. It has no lock: a race only ever costs a miss."""

    def __init__(self, capacity: int) -> None:
        self._half = max(capacity // 2, 1)
        # Two generations, so that nothing is ever reordered or iterated under another thread.
        self._young: dict[Key, Item] = {}
        self._old: dict[Key, Item] = {}

    def get(self, key: Key) -> Item | None:
        item = self._young.get(key)
        if item is None and (item := self._old.get(key)) is not None:
            self.put(key, item)
        return item

    def put(self, key: Key, item: Item) -> Item:
        if len(self._young) >= self._half:
            self._old, self._young = self._young, {}
        self._young[key] = item
        return item


class cached_property(Generic[Item]):
    """Like that of `functools`, but with no lock. Of threads that race, all get the first result.

    Python 3.11's holds one lock for all instances while it computes, and a child that is forked
    meanwhile would wait for that for ever.
    """

    def __init__(self, compute: Callable[[Any], Item]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Item:
        if instance is None:
            return self  # type: ignore[return-value]
        # From now on the instance's own attribute hides this descriptor.
        item: Item = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return item
