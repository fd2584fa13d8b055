"""The structs that kernels, the walker and Python share. Every field is one 64-bit word."""

import ctypes
import enum
import functools
from collections.abc import Iterator

from serrano_py.codegen.builder import Function, Record, words
from serrano_py.codegen.values import Value

#: The most runs that share a step, and the most rows that they have between them. A product
#: reads its weights again for every so many rows anyway, so a larger batch would gain nothing.
BATCH_RUNS, BATCH_ROWS = 64, 192


class Launch(enum.IntEnum):
    """Where things are among a launch's words. The kernel's arguments follow its code."""

    TILES = 0
    SCRATCH = 1
    CODE = 2
    #: Before a launch that runs can share: this run's rows, or 0 if it has too many; and which of
    #: its arrays the weight is.
    ROWS = -2
    WEIGHT = -1


class Claim(ctypes.Structure):
    """One run's part in the tile that a thread has claimed."""

    _fields_ = words("run", "task", "code", "fault")  # `code` is the address of that word


class WorkerState(ctypes.Structure):
    """One thread's place in a pool."""

    _fields_ = [
        *words(
            "thread",
            "bell",  # a lock that the thread sleeps on
            "next_sleeper",
            "run",  # the one whose arrays its kernel sees
            "task",  # the one that its kernel is for, unless the tile is shared
            "claimed",  # how many of `claims` it has yet to settle: one, unless the tile is shared
            "claimed_at",
            "retired",  # the head of the list of the runs that it was the last to leave
            "last_run",
            "had_job",
            "scratch",
            "scratch_block",
            "scratch_bytes",
            "bad_index",  # with `bad_length`: what a kernel says of an index out of range
            "bad_length",
        ),
        ("claims", Claim * BATCH_RUNS),
    ]


def claim_at(worker: Record, index: Value) -> Record:
    return Record(Claim, worker.field("claims").integer() + index * ctypes.sizeof(Claim))


def claims_of(fn: Function, worker: Record) -> Iterator[Record]:
    """A loop over the worker's claims."""
    for index in fn.range(0, worker.claimed):
        yield claim_at(worker, index)


class RunState(ctypes.Structure):
    """One pass through a plan."""

    _fields_ = words(
        "schedule",  # a `Task` for each task, and then their lists of successors
        "table",  # the bound plan's words
        "tasks",
        "arrays",  # the run's array objects, one after another
        "batch",  # a `BatchState`, or 0
        "ledger",  # a `Ledger` if delegates watch the run, or 0
        "guest",  # the `WorkerState` of its caller, if that one works on it and sees it end, or 0
        "can_be_left",  # whether that guest may leave it to the workers, and wait for its end
        "bell",  # that guest's, while it sleeps until another thread ends a tile
        "next",
        "listed",  # whether it is in the pool's list
        "next_member",
        "progress",  # a `TaskState` for each task
        "ready",  # a stack of the tasks that have unclaimed tiles
        "depth",
        "parked",  # a stack of the tasks that are ready, and wait for the rest of the batch
        "parked_depth",
        "sharing",  # one more than the task that is its part in the batch's step, or 0
        "passed",  # how many of its tasks have been parked and let go
        "open_tiles",
        "remaining",  # tasks that are ready and have not ended
        "active",  # tiles that are claimed and not settled
        "untimed",  # how many of those two kinds of tile may take any time
        "served",  # nanoseconds of threads' time, on the pool's clock
        "stopped",
        "retired",  # set once, by whoever takes the run out of the list
        "fault",
        "fault_task",
        "bad_index",
        "bad_length",
    )


class BatchState(ctypes.Structure):
    """Runs that wait for one another at their products. They share one step at a time."""

    _fields_ = words(
        "expected",  # members that have yet to be admitted
        "members",  # the head of their list
        "tiles",  # of the step
        "unclaimed",
    )


class Task(ctypes.Structure):
    """A launch or a callback, and its place among the others."""

    _fields_ = words(
        "launch",  # where its words are in the table, or -1 if Python runs it
        "shared",  # where those of the same launch for a whole batch are, or 0
        "untimed",  # whether it is a user's code, which no batch waits for
        "waits",  # for how many tasks
        "first_successor",  # with `end_successor`: a range of words in the schedule
        "end_successor",
        "exit",  # for the head of a loop: the task that follows when it is over
        "glued",  # whether the thread that makes it ready goes on to it at once
    )


class TaskState(ctypes.Structure):
    """How far one task has come. All zeros is the start."""

    _fields_ = words("arrived", "tiles", "claimed", "claimed_from_end", "done", "sharers")


@functools.cache
def run_memory(room: int) -> type[RunState]:
    """A `RunState` that is followed by the progress, and then the stacks, of `room` tasks."""

    class RunMemory(RunState):
        _fields_ = [("counters", TaskState * room), ("stacks", ctypes.c_int64 * (2 * room))]

    return RunMemory
