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


def restart_after_fork(item: Restartable) -> None:
    _registered.add(item)


def lock_held_across_forks() -> threading.RLock:
    """A lock that a fork waits for, so that no child inherits what it guards in mid-change."""
    lock = threading.RLock()
    at_fork(
        before=lock.acquire,
        after_in_parent=lock.release,
        # Looked up in the child, since a lock has no such method where nothing forks.
        after_in_child=lambda: lock._at_fork_reinit(),  # type: ignore[attr-defined]
    )
    return lock


def _restart_all() -> None:
    for item in list(_registered):
        item._restart()


at_fork(after_in_child=_restart_all)
