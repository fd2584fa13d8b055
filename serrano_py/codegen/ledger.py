"""What native code writes down of a run that delegates watch, for `executor/logs.py` to read.

Every number here is a total, which only grows. So one entry stands for all the iterations of a
loop, and a ledger's size follows from its plan. A run that nobody watches has no ledger.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

from serrano_py.codegen.builder import Function, Record, words
from serrano_py.codegen.values import Value
from serrano_py.core.dtypes import INT32, INT64
from serrano_py.core.host import CLOCK, CLOCK_STORES


class Ledger(ctypes.Structure):
    _fields_ = words(
        "tallies",  # a `Tally` for each task
        "free",  # with `end`: the room that is left for a `Part`, and more
        "end",
    )


class Tally(ctypes.Structure):
    """One task. Times are `time.perf_counter_ns`."""

    _fields_ = words(
        "thread",  # with `start`: the first claim of one of its tiles
        "start",
        "end",  # when it last ended
        "rounds",  # how often it has
        "busy",  # the time in its tiles
        "parts",  # the head of their list
        "sampled",  # its time in those iterations of a loop's head that were timed
        # For the head of a loop:
        "iterations",  # that have begun, in all passes; at the end of a branch's side, 1 if taken
        "begun",  # with `limit`: those of the pass under way, or 0
        "limit",
    )


class Part(ctypes.Structure):
    """What one thread did of one task: from its first tile to its last, and the time in them."""

    _fields_ = words("task", "thread", "start", "end", "busy", "next")


def now(fn: Function) -> Value:
    """`time.perf_counter_ns()`."""
    if not CLOCK_STORES:
        return fn.call_c(CLOCK, INT64)
    result = fn.array(1, INT64)
    fn.call_c(CLOCK, INT32, result)
    return result[0]


def tally_of(run: Record, task: Value) -> Record:
    return Record(Tally, Record(Ledger, run.ledger).tallies + task * ctypes.sizeof(Tally))


@contextlib.contextmanager
def if_watched(run: Record, task: Value) -> Iterator[Record]:
    """A block that has the task's `Tally`, and is skipped if the run has no ledger."""
    with task.fn.when(run.ledger != 0):
        yield tally_of(run, task)


def note_claim(run: Record, task: Value, worker: Record, time: Value) -> None:
    with if_watched(run, task) as tally, task.fn.when(tally.start == 0):
        tally.start, tally.thread = time, worker.thread


def note_tile(run: Record, task: Value, worker: Record, time: Value) -> None:
    """The worker has left a tile. The runs that shared it get equal parts of its time."""
    fn = task.fn
    with if_watched(run, task) as tally:
        busy = (time - worker.claimed_at) // worker.claimed
        tally.add(busy=busy)
        own = fn.variable(tally.parts)
        with fn.forever() as search:
            search.leave_if(own.value == 0)
            search.leave_if(Record(Part, own.value).thread == worker.thread)
            own.value = Record(Part, own.value).next
        ledger = Record(Ledger, run.ledger)
        with fn.when((own.value == 0) & (ledger.free < ledger.end)):
            new = Record(Part, ledger.free)
            new.task, new.thread, new.next = task, worker.thread, tally.parts
            new.start, new.end, new.busy = worker.claimed_at, time, 0
            own.value = tally.parts = new.address
            ledger.add(free=ctypes.sizeof(Part))
        with fn.when(own.value != 0):
            part = Record(Part, own.value)
            part.end, part.busy = time, part.busy + busy


def note_end(run: Record, task: Value, time: Value) -> None:
    with if_watched(run, task) as tally:
        tally.end, tally.rounds = time, tally.rounds + 1
