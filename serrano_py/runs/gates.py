"""A first-come, first-served lock whose waiters hold no thread."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Generic

from typing_extensions import TypeVar

from serrano_py.pool.threads import Job


class Ticket:
    """A place in a gate's queue, or inside it."""

    __slots__ = ("granted", "notify")

    def __init__(self) -> None:
        self.granted = False
        self.notify: Job | None = None


AnyTicket = TypeVar("AnyTicket", bound=Ticket, default=Ticket)


class Gate(Generic[AnyTicket]):
    """Lets in one ticket at a time, in the order that they came.

    A subclass has another policy by way of `_add`, `_remove` and `_grant`, which run under the
    lock.
    """

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._lock = threading.Lock()
        #: The ticket that is inside, and then those that wait.
        self._queue = OrderedDict[AnyTicket, None]()

    @property
    def is_taken(self) -> bool:
        return bool(self._queue)

    def enter(self, ticket: AnyTicket) -> bool:
        """Queue `ticket`. Returns whether it got in at once. It must `leave` either way."""
        with self._lock:
            self._add(ticket)
            jobs = [granted.notify for granted in self._grant() if granted.notify]
        for job in jobs:
            job()
        return ticket.granted

    def when_granted(self, ticket: AnyTicket, job: Job) -> None:
        with self._lock:
            ticket.notify, granted = job, ticket.granted
        if granted:
            job()

    def leave(self, ticket: AnyTicket) -> None:
        with self._lock:
            self._remove(ticket)
            jobs = [granted.notify for granted in self._grant() if granted.notify]
        for job in jobs:
            job()

    def _add(self, ticket: AnyTicket) -> None:
        self._queue[ticket] = None

    def _remove(self, ticket: AnyTicket) -> None:
        self._queue.pop(ticket, None)

    def _grant(self) -> list[AnyTicket]:
        """Let in whoever may come in now."""
        first = next(iter(self._queue), None)
        if first is None or first.granted:
            return []
        first.granted = True
        return [first]
