"""Queues whose waiters hold no thread. The simplest is a first-come, first-served lock."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from serrano_py.pool.threads import Job


class Ticket:
    """One waiter's entry in a queue. `granted` says that it has been let in."""

    __slots__ = ("granted", "notify")

    def __init__(self) -> None:
        self.granted = False
        self.notify: Job | None = None


AnyTicket = TypeVar("AnyTicket", bound=Ticket)


class WaitQueue(ABC, Generic[AnyTicket]):
    """Tickets enter, are let in, and leave. A subclass has the policy, which runs under a lock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def enter(self, ticket: AnyTicket) -> bool:
        """Queue `ticket`. Returns whether it got in at once. It must `leave` either way."""
        self._change(self._add, ticket)
        return ticket.granted

    def when_granted(self, ticket: AnyTicket, job: Job) -> None:
        with self._lock:
            ticket.notify, granted = job, ticket.granted
        if granted:
            job()

    def leave(self, ticket: AnyTicket) -> None:
        self._change(self._remove, ticket)

    def _change(self, change: Callable[[AnyTicket], None], ticket: AnyTicket) -> None:
        with self._lock:
            change(ticket)
            jobs = [granted.notify for granted in self._grant() if granted.notify]
        for job in jobs:
            job()

    @abstractmethod
    def _add(self, ticket: AnyTicket) -> None: ...

    @abstractmethod
    def _remove(self, ticket: AnyTicket) -> None: ...

    @abstractmethod
    def _grant(self) -> list[AnyTicket]:
        """Let in whoever may come in now."""


class Gate(WaitQueue[Ticket]):
    """A first-come, first-served lock, whose waiters are callbacks and not threads."""

    def __init__(self) -> None:
        self._restart()

    def _restart(self) -> None:
        super().__init__()
        #: The ticket that is inside, and then those that wait.
        self._queue = OrderedDict[Ticket, None]()

    @property
    def is_taken(self) -> bool:
        return bool(self._queue)

    def _add(self, ticket: Ticket) -> None:
        self._queue[ticket] = None

    def _remove(self, ticket: Ticket) -> None:
        self._queue.pop(ticket, None)

    def _grant(self) -> list[Ticket]:
        first = next(iter(self._queue), None)
        if first is None or first.granted:
            return []
        first.granted = True
        return [first]
