"""The pool and its runs as the walker's code sees them."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Iterator

from serrano_py.codegen.abi import Launch, RunState, Task, TaskState
from serrano_py.codegen.builder import Function, Record, words
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import CACHE_LINE, INT64

#: How far ahead of the others a run may get and still keep its thread, whose caches it has warmed.
QUANTUM_NS = 1_000_000


class Outlook(enum.IntEnum):
    """What an idle worker can expect."""

    NOTHING = 0
    #: A kernel is in progress, and its end may bring work within microseconds.
    RUNNING = 1
    WORK = 2


def _padding(name: str) -> list[str]:
    return [f"{name}_{index}" for index in range(CACHE_LINE // INT64.itemsize)]


class PoolState(ctypes.Structure):
    """What the threads of one pool share. `lock` guards it, and every run in its list."""

    _fields_ = words(
        "lock",
        "is_private",  # whether one thread has it to itself
        "runs",  # the head of the list of the runs that may have a tile to claim
        "sleepers",  # the head of the list of sleeping workers
        "vacancies",  # how many of those no guest stands in for, and so may be woken
        "warmth",  # for how many nanoseconds idle workers stay awake after a guest has left
        "welcome",  # after how many nanoseconds a guest leaves its run, or stops it
        "jobs",  # how many Python jobs wait
        "work",  # unclaimed tiles and jobs
        "running",  # kernels in progress
        "clock",  # virtual time: the service that a new run is taken to have had
        "contenders",  # how many runs and threads wanted service at the last choice
        # Idle workers watch the next two without the lock. They have a cache line to themselves,
        # so that watching does not slow the threads that write the fields above at every tile.
        *_padding("before"),
        "outlook",  # an `Outlook`, as of the last time that the lock was released
        "warm_until",
        *_padding("after"),
    )


class RunRecord(Record):
    def __init__(self, address: Value) -> None:
        super().__init__(RunState, address)

    def task(self, index: Value) -> Record:
        return Record(Task, self.schedule + index * ctypes.sizeof(Task))

    def state_of(self, task: Value) -> Record:
        return Record(TaskState, self.progress + task * ctypes.sizeof(TaskState))

    def launch(self, offset: Value) -> Pointer:
        return self.table.pointer(INT64) + offset

    @property
    def top(self) -> Value:
        return self.ready.pointer(INT64)[self.depth - 1]

    def open(self, pool: Record, task: Value) -> None:
        """Let threads claim the tiles of `task`."""
        fn, spec = self.address.fn, self.task(task)
        tiles = fn.variable(1)  # Python's tasks, and launches with nothing to do, count as one
        with fn.when(spec.launch >= 0):
            tiles.value = fn.maximum(self.launch(spec.launch)[Launch.TILES], 1)
        self.state_of(task).tiles = tiles.value
        self.ready.pointer(INT64)[self.depth] = task
        self.add(depth=1, open_tiles=tiles.value, untimed=spec.untimed)
        pool.add(work=tiles.value)
        contend(pool, self)


def contend(pool: Record, run: Record) -> None:
    """Put `run` in the pool's list. Time spent outside it, waiting, earns no claim on the pool."""
    fn = run.address.fn
    with fn.when(run.listed == 0):
        run.next, pool.runs, run.listed = pool.runs, run.address, 1
        run.served = fn.maximum(run.served, pool.clock - QUANTUM_NS)


def linked(fn: Function, head: Value, link: str) -> Iterator[RunRecord]:
    """A loop over the runs of a list, each of which has the next in its field `link`."""
    cursor = fn.variable(head)
    with fn.forever() as loop:
        loop.leave_if(cursor.value == 0)
        yield (run := RunRecord(cursor.value))
        cursor.value = getattr(run, link)


def unlink(fn: Function, head: Pointer, link: str, run: RunRecord) -> None:
    """Take `run` out of the list whose head is stored at `head`."""
    slot = fn.variable(head.integer())
    with fn.forever() as loop:
        found = slot.value.pointer(INT64)[0]
        loop.leave_if(found == run.address)
        slot.value = RunRecord(found).field(link).integer()
    slot.value.pointer(INT64)[0] = getattr(run, link)
