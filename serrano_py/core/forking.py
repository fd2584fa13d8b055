"""Objects whose locks and threads do not survive a fork, and which start afresh in the child."""

import os
import weakref
from typing import Protocol


class Restartable(Protocol):
    def restart(self) -> None:
        """Forget the other threads, and whatever they held or were doing."""


_registered: weakref.WeakSet[Restartable] = weakref.WeakSet()


def restart_after_fork(item: Restartable) -> None:
    _registered.add(item)


def _restart_all() -> None:
    for item in list(_registered):
        item.restart()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
