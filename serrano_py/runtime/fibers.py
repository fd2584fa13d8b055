"""Coroutines that belong to no event loop.

A run is written as straight-line code in a generator. Where it has to wait, it yields a function
that arranges for it to be resumed, and whichever thread ends the wait carries on with it. So a
waiting run holds no thread, and a call that never waits never leaves its caller's.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

Result = TypeVar("Result")
Job: TypeAlias = Callable[[], Any]
Fiber: TypeAlias = Generator[Callable[[Job], Any], None, Result]


class Task:
    """Calling it runs a fiber to its next wait. `done` gets the result, or the error."""

    __slots__ = ("_done", "_fiber")

    def __init__(self, fiber: Fiber[Any], done: Callable[[Any, BaseException | None], Any]) -> None:
        self._fiber: Fiber[Any] | None = fiber
        self._done = done

    def __call__(self) -> None:
        if (fiber := self._fiber) is None:
            return
        try:
            arrange = next(fiber)
            while True:
                try:
                    arrange(self)
                    return
                except BaseException as interruption:  # Ctrl-C, on the caller's own thread
                    arrange = fiber.throw(interruption)
        except StopIteration as stop:
            outcome: tuple[Any, BaseException | None] = stop.value, None
        except BaseException as error:
            outcome = None, error
        done, self._fiber, self._done = self._done, None, _nothing
        try:
            done(*outcome)
        finally:
            del outcome, done  # the error's traceback holds this frame


def _nothing(result: Any, error: BaseException | None) -> None:
    pass


class Once:
    """A job that several threads may race to call. Only the first call does anything."""

    __slots__ = ("_job",)

    def __init__(self, job: Job) -> None:
        self._job = [job]

    def __call__(self) -> None:
        try:
            job = self._job.pop()
        except IndexError:
            return
        job()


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
