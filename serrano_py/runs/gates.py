"""A first-come, first-served semaphore whose waiters hold no thread."""

from __future__ import annotations

import threading

from serrano_py.pool.threads import Job


class Ticket:
    """A place in a gate's queue, or inside it."""

    __slots__ = ("granted", "notify", "weight")

    def __init__(self, weight: int = 0) -> None:
        self.weight, self.granted = weight, False
        self.notify: Job | None = None


class Gate:
    """Lets in at most `count` tickets of at most `weight` together, in the order that they came."""

    def __init__(self, count: int = 1, weight: float = float("inf")) -> None:
        self._count, self._weight = count, weight
        self.restart()

    def restart(self) -> None:
        self._lock = threading.Lock()
        self._queue: dict[Ticket, None] = {}
        self._inside: set[Ticket] = set()
        self._load = 0

    @property
    def is_taken(self) -> bool:
        return bool(self._inside)

    def enter(self, ticket: Ticket) -> bool:
        """Queue `ticket`. Returns whether it got in at once. It must `leave` either way."""
        with self._lock:
            self._queue[ticket] = None
            self._grant()
            return ticket.granted

    def when_granted(self, ticket: Ticket, job: Job) -> None:
        with self._lock:
            ticket.notify, granted = job, ticket.granted
        if granted:
            job()

    def leave(self, ticket: Ticket) -> None:
        with self._lock:
            self._queue.pop(ticket, None)
            if ticket in self._inside:
                self._inside.remove(ticket)
                self._load -= ticket.weight
            jobs = [granted.notify for granted in self._grant() if granted.notify]
        for job in jobs:
            job()

    def _grant(self) -> list[Ticket]:
        granted = []
        for ticket in self._queue:
            if len(self._inside) >= self._count or self._load + ticket.weight > self._weight:
                break
            ticket.granted = True
            self._inside.add(ticket)
            self._load += ticket.weight
            granted.append(ticket)
        for ticket in granted:
            del self._queue[ticket]
        return granted
