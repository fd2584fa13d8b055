"""Which runs of a model go through it together, and when.

A run that finds room starts at once, and those who find none make up the next batch. There is room
for two batches, since each fills the gaps in which the threads of the other have to wait.

Streams that come back for their next step would then settle into small batches that take turns for
ever: each is under way when another returns. So while callers are seen to come back, a small batch
waits for the one under way to end, and then gives its members a moment to return. Requests that
arrive at random seldom seem to come back, and are not kept waiting for that.
"""

from __future__ import annotations

import ctypes
import threading
import time
from typing import Protocol

from serrano_py.codegen.abi import BATCH_ROWS, BATCH_RUNS, BatchState
from serrano_py.pool.alarms import Alarm

#: With this many rows a batch is efficient enough that idle threads would cost more.
_ENOUGH_ROWS = 64
#: As shares of the last pass: the wait for each next return, and for all of them together.
_PATIENCE, _LONGEST_WAIT = 1 / 8, 1
#: The first of a batch always finds the queue empty, so it takes a few to show a lone caller.
_LONE_JOINS = 4


class Member(Protocol):
    @property
    def rows(self) -> int:
        """The most that it brings to any shared step."""

    def start_in(self, batch: Batch) -> None:
        """Give it to the pool."""


class Batch:
    """Its members keep it, and so the walker's part of it, alive."""

    def __init__(self, members: list[Member]) -> None:
        self._state = BatchState(expected=len(members))
        self.address = ctypes.addressof(self._state) if len(members) > 1 else 0
        #: The members whose end the queue waits for.
        self.awaited = set(members)
        self.began = time.perf_counter()


class BatchQueue:
    """The runs of one model on one pool. Any thread may call it."""

    def __init__(self, side_by_side: int) -> None:
        """It takes this many batches `side_by_side` to occupy the pool."""
        self._side_by_side = side_by_side
        #: The batches that admission lets in. Twice `side_by_side` may be under way, and that many
        #: more are ready to follow.
        self._window = 3 * side_by_side
        self._lock = threading.Lock()
        self._waiting: dict[Member, None] = {}
        self._under_way: set[Batch] = set()
        self._returns = _Returns(0, 0.0, likelihood=1.0)
        self._alarm = Alarm()
        #: How many runs in a row have found no other here.
        self._lone_joins = _LONE_JOINS
        #: Runs that found no company, and went alone as guests of the pool. They are company for
        #: the next, or a pool with a worker for every caller would never see a batch.
        self.guests: set[Member] = set()

    @property
    def has_company(self) -> bool:
        """Whether a run that joined now would be likely to meet another."""
        return not self._is_empty or self._lone_joins < _LONE_JOINS

    @property
    def _is_empty(self) -> bool:
        return not (self._waiting or self._under_way or self.guests)

    def load_of(self, rows: int) -> float:
        """The part of the queue's window that a member with this many rows fills."""
        return max(rows / BATCH_ROWS, 1 / BATCH_RUNS) / self._window

    def join(self, member: Member) -> None:
        with self._lock:
            self._lone_joins = self._lone_joins + 1 if self._is_empty else 0
            self._waiting[member] = None
            self._returns.count_one()
        self._start_if_due()

    def withdraw(self, member: Member) -> bool:
        """Whether it was still waiting, and so will never start."""
        with self._lock:
            return self._waiting.pop(member, False) is None

    def leave(self, member: Member, batch: Batch, has_finished: bool) -> None:
        """The queue no longer waits for `member`: it has ended, or may take any time."""
        with self._lock:
            if has_finished and batch in self._under_way:  # and the others are about to
                duration = time.perf_counter() - batch.began
                self._returns = _Returns(
                    len(batch.awaited), duration, self._returns.next_likelihood
                )
                batch.awaited.clear()
            elif has_finished:
                self._returns.extend()
            batch.awaited.discard(member)
            if not batch.awaited:
                self._under_way.discard(batch)
        self._start_if_due()

    def _start_if_due(self) -> None:
        while self._waiting:
            with self._lock:
                if not (members := self._next()):
                    return
                self._under_way.add(batch := Batch(members))
            for member in members:
                member.start_in(batch)

    def _next(self) -> list[Member]:
        """Take the next batch's members, unless it is better to wait for more."""
        members, rows = list[Member](), 0
        if len(self._under_way) >= 2 * self._side_by_side:
            return []
        for member in self._waiting:
            if len(members) == BATCH_RUNS or rows + member.rows > BATCH_ROWS:
                break
            members.append(member)
            rows += member.rows
        if members and rows < _ENOUGH_ROWS and self._returns.are_expected:
            if len(self._under_way) >= self._side_by_side:
                return []
            if (delay := self._returns.time_left) > 0 and self._alarm.set(
                delay, self._start_if_due
            ):
                return []
        for member in members:
            del self._waiting[member]
        return members


class _Returns:
    """Counts the arrivals that closely follow a batch's end, as returns of its members."""

    def __init__(self, released: int, duration: float, likelihood: float) -> None:
        self._released, self._count, self._likelihood = released, 0, likelihood
        #: One return may be chance, so it takes more than one batch to show that they come.
        self.are_expected = likelihood > 0.7
        now, self._patience = time.perf_counter(), _PATIENCE * duration
        self._until, self._latest = now + self._patience, now + _LONGEST_WAIT * duration

    def extend(self) -> None:
        patience = self._patience * (2 if self._count > 1 else 1)  # two are hardly a coincidence
        self._until = min(time.perf_counter() + patience, self._latest)

    def count_one(self) -> None:
        if self._count < self._released and time.perf_counter() < self._latest:
            self._count += 1
            self.extend()

    @property
    def next_likelihood(self) -> float:
        return (self._likelihood + (self._count / self._released if self._released else 1)) / 2

    @property
    def time_left(self) -> float:
        return self._until - time.perf_counter() if self._count < self._released else 0


def runs_to_fill(workers: int) -> int:
    """How many runs to keep under way: two full batches, or on a large pool eight a worker."""
    return max(2 * BATCH_RUNS, 8 * workers)
