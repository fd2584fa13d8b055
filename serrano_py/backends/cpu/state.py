"""The structs that Python and the native walker share. Every field is one 64-bit word."""

import ctypes
import enum
import functools

from serrano_py.backends.cpu.builder import words


class PoolState(ctypes.Structure):
    """What the threads of one pool share. `lock` guards it, and every walk in its list."""

    _fields_ = words(
        "lock",
        "walks",  # the head of the list of admitted walks
        "sleepers",  # the head of the list of sleeping workers
        "jobs",  # how many Python jobs wait
        "work",  # unclaimed tiles and jobs, which idle workers watch without the lock
        "running",  # kernels in progress, whose end may bring more work within microseconds
        "clock",  # the service that the walk which was picked last had had
    )


class WorkerState(ctypes.Structure):
    """One thread's place in a pool."""

    _fields_ = words(
        "thread",
        "bell",  # a lock that the thread sleeps on; 0 if it never waits for others
        "next_sleeper",
        "walk",  # with `entry`: what the thread has claimed, and not yet settled
        "entry",
        "claimed_at",
        "last_walk",
        "had_job",
        "scratch",
        "scratch_block",
        "scratch_bytes",
        "bad_index",  # with `bad_length`: what a kernel says of an index out of range
        "bad_length",
    )


class WalkState(ctypes.Structure):
    """One pass through a plan."""

    _fields_ = words(
        "wiring",  # an `Entry` for each entry, and then their lists of successors
        "table",  # the binding's words
        "arrays",  # the run's array objects, one after another
        "entries",
        "next",
        "progress",  # a `Progress` for each entry
        "ready",  # a stack of the entries that have unclaimed tiles
        "depth",
        "open_tiles",
        "remaining",  # entries that have not ended
        "active",  # tiles that are claimed and not settled
        "served",  # nanoseconds of threads' time, on the pool's clock
        "stopped",
        "retired",  # set once, by whoever takes the walk out of the list
        "fault",
        "fault_entry",
        "bad_index",
        "bad_length",
    )


class Entry(ctypes.Structure):
    """A launch or a callback, and its place among the others."""

    _fields_ = words(
        "launch",  # where its words are in the table, or -1 if Python runs it
        "waits",  # for how many entries
        "first_successor",  # with `end_successor`: a range of words in the wiring
        "end_successor",
        "glued",  # whether the thread that makes it ready goes on to it at once
    )


class Progress(ctypes.Structure):
    """How far one entry has come. All zeros is the start."""

    _fields_ = words("arrived", "tiles", "claimed", "done", "start", "end", "thread")


@functools.cache
def walk_memory(room: int) -> type[WalkState]:
    """A `WalkState` that is followed by the progress, and then the stack, of `room` entries."""

    class WalkMemory(WalkState):
        _fields_ = [("counters", Progress * room), ("stack", ctypes.c_int64 * room)]

    return WalkMemory


class Event(enum.IntEnum):
    """Why a worker has come back to Python."""

    JOB = 1
    ENTRY = 2
    RETIRED = 3
