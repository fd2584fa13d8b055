"""Objects whose locks and threads do not survive a fork, and which start afresh in the child."""

from __future__ import annotations

import threading
import weakref
from typing import Protocol

from serrano_py.core.host import at_fork


class Restartable(Protocol):
    def _restart(self) -> None:
        """Forget the other threads, and whatever they held or were doing."""


_registered: weakref.WeakSet[Restartable] = weakref.WeakSet()

#: Held during a lazy import, since a child would wait for ever for a module that is half imported.
#: A fork takes it before the other locks, which a module's own code may need.
IMPORT_LOCK = threading.RLock()
_locks: list[threading.RLock] = []
#: Those that the fork in progress has taken, in order.
_taken: list[threading.RLock] = []


def restart_after_fork(item: Restartable) -> None:
    _registered.add(item)


def lock_held_across_forks() -> threading.RLock:
    """A lock that a fork waits for, so that no child inherits what it guards in mid-change."""
    _locks.append(lock := threading.RLock())
    return lock


def _take_locks() -> None:
    IMPORT_LOCK.acquire()
    _taken.append(IMPORT_LOCK)
    for lock in _locks[::-1]:  # an upper layer's is newer, and is held around a lower one's
        lock.acquire()
        _taken.append(lock)


def _release_locks() -> None:
    taken, _taken[:] = _taken[::-1], []  # while no other thread can begin a fork
    for lock in taken:
        lock.release()


def _restart_all() -> None:
    _taken.clear()
    for lock in IMPORT_LOCK, *_locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]
    for item in list(_registered):
        item._restart()


at_fork(before=_take_locks, after_in_parent=_release_locks, after_in_child=_restart_all)
