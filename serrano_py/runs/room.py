"""Admission control: which of the runs that wait get to work, and in what order.

The pool shares its time equally among the runs that it has. So admitting more of them than keep it
busy would only make each slower, and take memory. There are three rules.

**Time.** Runs of one program and of like cost make up a *flow*, and each flow has a queue and a
window of its own, as in fair queuing. Each run fills a part of the window, its `load`. So one
model's burst delays nobody else's requests, and a short run never waits behind long ones. A run
that stops to await a user's code gives its part up.

**Memory.** There is one budget. Runs of like size may hold half of what those of other sizes leave
of it, which is the dynamic threshold of Choudhury and Hahne. So there is always room for a small
run. One run of each size is let in whatever it needs, so a large one cannot starve either. Runs
that await a user's code count apart from the others, since they may be waiting for those.

**Order.** A flow is served in order of arrival. Under overload that order admits each run just
before its caller gives up, and nobody gets an answer. So while callers are seen to give up, and the
queue is too long to be served before they would, the newest goes first (adaptive LIFO). A run that
has waited far longer than those callers did is evidently patient, and goes before even that.

A run may ask for a further seat while it holds one: for a later segment, for a body, or by a
nested call. Those are later *stages*, with flows and sizes of their own. A holder therefore only
ever waits for a later stage than its own, and there can be no deadlock.
"""

from __future__ import annotations

import time
from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from serrano_py.runs.gates import Ticket, WaitQueue

#: The sum of the loads at which a window is full: 1, less what rounding may have lost.
_FULL = 1 - 1e-9
#: The share of the budget that runs of one size may hold, however much the others have taken.
_RESERVE = 1 / 32
#: A caller counts as patient once it has waited this many times as long as those that gave up.
#: Their giving up is forgotten after the same time.
_PATIENT = 2
#: The weight of the latest sample in a moving average.
_SMOOTHING = 1 / 16


class Demand(NamedTuple):
    """What a stage of a run asks for."""

    flow: Hashable
    #: The part of its flow's window that it fills, from 0 to 1.
    load: float
    nbytes: int
    #: Whether it has an operator's `async def` to wait for.
    awaits: bool = False


class Seat(Ticket):
    """One stage of a run, which has been admitted or is waiting to be."""

    __slots__ = ("arrival", "flow", "has_given_up", "load", "nbytes", "size")

    def __init__(self, demand: Demand, stage: Hashable) -> None:
        super().__init__()
        self.load, self.nbytes = demand.load, demand.nbytes
        #: Sizes within a factor of 4 count as alike.
        self.size = stage, demand.awaits, demand.nbytes.bit_length() // 2
        # Those that await may hold their memory for long, so a small one must not queue behind
        # them.
        self.flow = self.size if demand.awaits else stage, demand.flow
        self.arrival, self.has_given_up = time.perf_counter(), False


class _Flow:
    """A queue, its window, and what it has seen of its callers' patience."""

    def __init__(self) -> None:
        self.waiting = OrderedDict[Seat, None]()
        self.admitted, self.load = 0, 0.0
        #: How many callers have lately given up, after how long, and until when that is believed.
        self._quitters, self._patience, self._believed_until = 0, 0.0, 0.0
        #: The mean time between two admissions while any run waits, and when the last one was.
        self._interval = self._last_admission = 0.0

    @property
    def may_admit(self) -> bool:
        return bool(self.waiting) and self.load < _FULL

    def note_admission(self, seat: Seat) -> None:
        now = time.perf_counter()
        latest = now - max(self._last_admission, seat.arrival)
        self._interval += _SMOOTHING * (latest - self._interval)
        self._last_admission = now

    def note_giving_up(self, seat: Seat) -> None:
        now = time.perf_counter()
        waited = now - seat.arrival
        if now > self._believed_until:
            self._quitters, self._patience = 0, 0.0
        # Where timeouts differ, keep the longest, so that its callers are not taken for patient
        # ones. A far shorter wait says nothing of them, and so does not extend the estimate.
        if _PATIENT * waited > self._patience:
            self._quitters, self._patience = self._quitters + 1, max(self._patience, waited)
            self._believed_until = now + _PATIENT * self._patience

    def next_in_line(self) -> Seat:
        oldest, now = next(iter(self.waiting)), time.perf_counter()
        callers_give_up = self._quitters > 1 and now <= self._believed_until
        # Without this test, clients that come straight back would overtake the oldest until it
        # timed out too, and so keep the flow in this order for good.
        is_too_long = len(self.waiting) * self._interval > self._patience / 2
        is_patient = now - oldest.arrival > _PATIENT * self._patience
        if callers_give_up and is_too_long and not is_patient:
            return next(reversed(self.waiting))
        return oldest


class Room(WaitQueue[Seat]):
    """The admission queue of one pool, whose runs share a `budget` of bytes."""

    def __init__(self, budget: int) -> None:
        super().__init__()
        self._budget = budget
        self._flows: dict[Hashable, _Flow] = {}
        #: The flows that may have a run to admit, least recently served first. Between two changes,
        #: it holds only those that are short of memory.
        self._due: dict[_Flow, None] = {}
        self._held, self._held_by_size = 0, Counter[Hashable]()

    def stand_aside(self, seat: Seat) -> None:
        """The holder of `seat` has no work for the pool for now. It keeps only its memory."""
        self._change(self._unload, seat)

    def _add(self, seat: Seat) -> None:
        flow = self._flows.get(seat.flow) or self._flows.setdefault(seat.flow, _Flow())
        flow.waiting[seat] = self._due[flow] = None

    def _unload(self, seat: Seat) -> None:
        if seat.granted and seat.load:
            flow = self._flows[seat.flow]
            flow.load, seat.load, self._due[flow] = flow.load - seat.load, 0, None

    def _remove(self, seat: Seat) -> None:
        flow = self._flows[seat.flow]
        if seat.granted:
            self._unload(seat)
            self._count(flow, seat, -1)
        else:
            del flow.waiting[seat]
        if seat.has_given_up and flow.waiting:
            flow.note_giving_up(seat)
        if not flow.admitted and not flow.waiting:
            del self._flows[seat.flow]

    def _grant(self) -> list[Seat]:
        granted: list[Seat] = []
        # Once a run has to wait for memory, none of its size may take what it is waiting for.
        short_of_memory: set[Hashable] = set()
        for flow in list(self._due):
            before = len(granted)
            while flow.may_admit:
                seat = flow.next_in_line()
                if seat.size in short_of_memory or not self._has_memory_for(seat):
                    short_of_memory.add(seat.size)
                    break
                del flow.waiting[seat]
                seat.granted, flow.load = True, flow.load + seat.load
                self._count(flow, seat, +1)
                flow.note_admission(seat)
                granted.append(seat)
            if not flow.may_admit:
                del self._due[flow]
            elif len(granted) > before:
                self._due[flow] = self._due.pop(flow)
        return granted

    def _has_memory_for(self, seat: Seat) -> bool:
        alike = self._held_by_size[seat.size]
        left_by_others = self._budget - (self._held - alike)
        return not alike or alike + seat.nbytes <= max(left_by_others / 2, _RESERVE * self._budget)

    def _count(self, flow: _Flow, seat: Seat, sign: int) -> None:
        flow.admitted += sign
        self._held += sign * seat.nbytes
        self._held_by_size[seat.size] += sign * seat.nbytes
