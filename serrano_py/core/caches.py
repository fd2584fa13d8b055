"""Bounded caches, and the lock under which expensive things are made for them."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

from serrano_py.core.cancellation import check_cancelled

Key = TypeVar("Key")
Item = TypeVar("Item")

#: Held across a fork, so that a child never inherits LLVM, or a plan, in mid-change.
COMPILE_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=COMPILE_LOCK.acquire,
        after_in_parent=COMPILE_LOCK.release,
        after_in_child=COMPILE_LOCK._at_fork_reinit,  # type: ignore[attr-defined]
    )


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
    """Keeps the items that were used last. It has no lock: a race only ever costs a miss."""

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
