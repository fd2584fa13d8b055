"""The structs that kernels, the walker and Python share. Every field is one 64-bit word."""

import ctypes
import functools

from serrano_py.jit.builder import words


class WorkerState(ctypes.Structure):
    """One thread's place in a pool."""

    _fields_ = words(
        "thread",
        "bell",  # a lock that the thread sleeps on; 0 if it never waits for others
        "next_sleeper",
        "run",  # with `task`: what the thread has claimed, and not yet settled
        "task",
        "claimed_at",
        "last_run",
        "had_job",
        "scratch",
        "scratch_block",
        "scratch_bytes",
        "bad_index",  # with `bad_length`: what a kernel says of an index out of range
        "bad_length",
    )


class RunState(ctypes.Structure):
    """One pass through a plan."""

    _fields_ = words(
        "schedule",  # a `Task` for each task, and then their lists of successors
        "table",  # the bound plan's words
        "tasks",
        "arrays",  # the run's array objects, one after another
        "next",
        "progress",  # a `TaskState` for each task
        "ready",  # a stack of the tasks that have unclaimed tiles
        "depth",
        "open_tiles",
        "remaining",  # tasks that have not ended
        "active",  # tiles that are claimed and not settled
        "served",  # nanoseconds of threads' time, on the pool's clock
        "stopped",
        "retired",  # set once, by whoever takes the run out of the list
        "fault",
        "fault_task",
        "bad_index",
        "bad_length",
    )


class Task(ctypes.Structure):
    """A launch or a callback, and its place among the others."""

    _fields_ = words(
        "launch",  # where its words are in the table, or -1 if Python runs it
        "waits",  # for how many tasks
        "first_successor",  # with `end_successor`: a range of words in the schedule
        "end_successor",
        "glued",  # whether the thread that makes it ready goes on to it at once
    )


class TaskState(ctypes.Structure):
    """How far one task has come. All zeros is the start."""

    _fields_ = words("arrived", "tiles", "claimed", "done", "start", "end", "thread")


@functools.cache
def run_memory(room: int) -> type[RunState]:
    """A `RunState` that is followed by the progress, and then the stack, of `room` tasks."""

    class RunMemory(RunState):
        _fields_ = [("counters", TaskState * room), ("stack", ctypes.c_int64 * room)]

    return RunMemory
