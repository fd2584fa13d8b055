"""The native loop in which a pool's threads claim the tiles of ready tasks.

It only claims, counts and sleeps. A thread comes back to Python for a job, for a task that is
Python's to run, or to report that a run has ended; so a plan of kernels takes the GIL once.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

from serrano_py.core.caches import compiling
from serrano_py.core.dtypes import CACHE_LINE, INT32, INT64
from serrano_py.core.faults import Fault
from serrano_py.jit.abi import (
    RunState,
    Task,
    TaskState,
    WorkerState,
)
from serrano_py.jit.builder import Function, Record, module_text, words
from serrano_py.jit.linker import Library
from serrano_py.jit.target import Target, host
from serrano_py.jit.values import Value

_LOCK_TRIES = 200
#: How long a thread waits for another's kernel before it sleeps. Waking it costs about as much.
_SPIN_NS = 100_000
#: How far ahead of the others a run may get and still keep its thread, whose caches it has warmed.
_QUANTUM_NS = 1_000_000
_KEPT_SCRATCH = 1 << 21


class PoolState(ctypes.Structure):
    """What the threads of one pool share. `lock` guards it, and every run in its list."""

    _fields_ = words(
        "lock",
        "runs",  # the head of the list of admitted runs
        "sleepers",  # the head of the list of sleeping workers
        "jobs",  # how many Python jobs wait
        "work",  # unclaimed tiles and jobs, which idle workers watch without the lock
        "running",  # kernels in progress, whose end may bring more work within microseconds
        "clock",  # the service that the run which was picked last had had
    )


class Event(enum.IntEnum):
    """Why a worker has come back to Python."""

    JOB = 1
    TASK = 2
    RETIRED = 3


class Walker(NamedTuple):
    """The entry points. Only `serve` gives up the GIL: the others return within a microsecond."""

    #: (pool, worker, a run to start or 0) -> Event. Settles the worker's task, and works until
    #: Python is needed.
    serve: Callable[[int, int, int], int]
    #: (pool, run). Starts a run.
    admit: Callable[[int, int], int]
    #: (pool, run) -> whether the run has retired. Lets no further tile of it be claimed.
    stop: Callable[[int, int], int]
    #: (pool, run, task) -> whether the run has retired. Ends a task that its worker left.
    settle: Callable[[int, int, int], int]
    #: (pool). Counts one more job.
    announce: Callable[[int], int]
    library: Library


@functools.cache
def walker() -> Walker:
    with compiling():  # `cache` lets first calls race, and all of them must get the same code
        return _compiled()


@functools.cache
def _compiled() -> Walker:
    functions = write(host())
    library = Library(module_text(functions), [fn.name for fn in functions], host())
    calls = [
        (ctypes.CFUNCTYPE if fn.name == "serve" else ctypes.PYFUNCTYPE)(
            ctypes.c_int64,
            *[ctypes.c_void_p] * len(fn.parameters),  # the word that ctypes converts soonest
        )(library.addresses[fn.name])
        for fn in functions
    ]
    return Walker._make([*calls, library])


def write(target: Target) -> list[Function]:
    functions = []
    for method in (
        _WalkerWriter.serve,
        _WalkerWriter.admit,
        _WalkerWriter.stop,
        _WalkerWriter.settle,
        _WalkerWriter.announce,
    ):
        fn = Function(method.__name__, method.__code__.co_argcount, target)
        method(_WalkerWriter(fn, fn.parameters[0]), *fn.parameters[1:])
        functions.append(fn)
    return functions


class _WalkerWriter:
    """Writes the code. Between `_lock` and `_unlock` it neither blocks nor needs the GIL."""

    def __init__(self, fn: Function, address: Value) -> None:
        self.fn, self.pool = fn, Record(PoolState, address)

    def serve(self, address: Value, newcomer: Value) -> None:
        fn, pool, worker = self.fn, self.pool, Record(WorkerState, address)
        self._lock()
        with fn.when(newcomer != 0):
            self._start(newcomer)
        with fn.forever() as loop:
            now, chosen = self._now(), fn.variable(0)
            with fn.when(worker.run != 0):
                run = Record(RunState, worker.run)
                run.served = run.served + now - worker.claimed_at
                with fn.when(self._settle(run, worker.task, now)):
                    self._return(Event.RETIRED)
                worker.run = 0
                with fn.when(run.depth != 0):
                    glued = self._task(run, self._top(run)).glued != 0
                    chosen.value = fn.select(glued, run.address, 0)
            with fn.when(chosen.value == 0):
                chosen.value = self._least_served(worker)
                # Jobs and tiles take turns, so that neither can starve the other.
                with fn.when((pool.jobs != 0) & ((worker.had_job == 0) | (chosen.value == 0))):
                    pool.jobs, pool.work, worker.had_job = pool.jobs - 1, pool.work - 1, 1
                    self._return(Event.JOB)
            with fn.when(chosen.value == 0):
                with fn.when(worker.bell == 0):  # alone in its pool, whose one run was stopped
                    self._return(Event.RETIRED)
                self._idle(worker)
            loop.repeat_if(chosen.value == 0)
            self._work(worker, Record(RunState, chosen.value), now)

    def admit(self, address: Value) -> None:
        self._lock()
        self._start(address)
        self._unlock_and_wake()

    def stop(self, address: Value) -> None:
        run = Record(RunState, address)
        self._lock()
        self._stop(run)
        self._return(self._retire_if_over(run))

    def settle(self, address: Value, task: Value) -> None:
        self._lock()
        self._return(self._settle(Record(RunState, address), task, self._now()))

    def announce(self) -> None:
        self._lock()
        self.pool.jobs, self.pool.work = self.pool.jobs + 1, self.pool.work + 1
        self._unlock_and_wake()

    # Claiming and running.

    def _least_served(self, worker: Record) -> Value:
        """The run with a tile to claim that has had least time, so a short one overtakes."""
        fn = self.fn
        cursor, best, least = fn.variable(self.pool.runs), fn.variable(0), fn.variable(2**63 - 1)
        with fn.forever() as loop:
            loop.leave_if(cursor.value == 0)
            run = Record(RunState, cursor.value)
            served = run.served - fn.select(run.address == worker.last_run, _QUANTUM_NS, 0)
            with fn.when((run.depth != 0) & (served <= least.value)):
                best.value, least.value = run.address, served
            cursor.value = run.next
        return best.value

    def _work(self, worker: Record, run: Record, now: Value) -> None:
        fn, pool = self.fn, self.pool
        task = self._top(run)
        progress, launch = self._progress(run, task), self._task(run, task).launch
        tile = progress.claimed
        with fn.when(tile == 0):
            progress.start, progress.thread = now, worker.thread
        progress.claimed = tile + 1
        run.depth = run.depth - fn.size(tile + 1 == progress.tiles)
        run.open_tiles, run.active, pool.work = (
            run.open_tiles - 1,
            run.active + 1,
            pool.work - 1,
        )
        pool.clock = fn.maximum(pool.clock, run.served - _QUANTUM_NS)
        worker.run, worker.task, worker.claimed_at = run.address, task, now
        worker.last_run, worker.had_job = run.address, 0
        with fn.when(launch < 0):
            self._return(Event.TASK)
        pool.running = pool.running + 1
        self._unlock_and_wake()

        launched = run.table.pointer(INT64) + launch
        fault = fn.variable(0)
        with fn.when(launched[0] != 0):
            fault.value = fn.select(self._grow_scratch(worker, launched[1]), 0, Fault.NO_MEMORY)
            with fn.when(fault.value == 0):
                fault.value = fn.call_address(launched[2], launched + 2, worker.address, tile)

        self._lock()
        pool.running = pool.running - 1
        with fn.when((fault.value != 0) & (run.stopped == 0)):
            run.fault, run.fault_task = fault.value, task
            run.bad_index, run.bad_length = worker.bad_index, worker.bad_length
            self._stop(run)

    def _grow_scratch(self, worker: Record, size: Value) -> Value:
        """Whether the worker has that much memory of its own, now."""
        fn = self.fn
        with fn.when(size > worker.scratch_bytes):
            self._free_scratch(worker)
            block = fn.call_c("PyMem_RawMalloc", INT64, size + CACHE_LINE)
            worker.scratch_block, worker.scratch = block, (block + CACHE_LINE) & -CACHE_LINE
            worker.scratch_bytes = fn.select(block == 0, 0, size)
        return size <= worker.scratch_bytes

    def _free_scratch(self, worker: Record) -> None:
        self.fn.call_c("PyMem_RawFree", None, worker.scratch_block)
        worker.scratch_block, worker.scratch_bytes = 0, 0

    # Counting.

    def _start(self, address: Value) -> None:
        fn, pool, run = self.fn, self.pool, Record(RunState, address)
        count = run.tasks
        run.progress = address + ctypes.sizeof(RunState)
        run.ready = run.progress + count * ctypes.sizeof(TaskState)
        run.next, run.served, run.remaining, pool.runs = pool.runs, pool.clock, count, address
        for index in fn.range(0, count):
            task = count - 1 - index  # the earliest goes on top
            with fn.when(self._task(run, task).waits == 0):
                self._make_ready(run, task)

    def _settle(self, run: Record, task: Value, now: Value) -> Value:
        """Count one tile of `task` as done. Returns whether that retired the run."""
        fn, progress = self.fn, self._progress(run, task)
        run.active = run.active - 1
        with fn.when(run.stopped == 0):
            progress.done = progress.done + 1
            with fn.when(progress.done == progress.tiles):
                progress.end, run.remaining = now, run.remaining - 1
                spec = self._task(run, task)
                for index in fn.range(spec.first_successor, spec.end_successor):
                    successor = run.schedule.pointer(INT64)[index]
                    waiting = self._progress(run, successor)
                    waiting.arrived = waiting.arrived + 1
                    with fn.when(waiting.arrived == self._task(run, successor).waits):
                        self._make_ready(run, successor)
        return self._retire_if_over(run)

    def _make_ready(self, run: Record, task: Value) -> None:
        fn, launch = self.fn, self._task(run, task).launch
        tiles = fn.variable(1)  # Python's tasks, and launches with nothing to do, count as one
        with fn.when(launch >= 0):
            tiles.value = fn.maximum(run.table.pointer(INT64)[launch], 1)
        self._progress(run, task).tiles = tiles.value
        run.ready.pointer(INT64)[run.depth] = task
        run.depth, run.open_tiles = run.depth + 1, run.open_tiles + tiles.value
        self.pool.work = self.pool.work + tiles.value

    def _stop(self, run: Record) -> None:
        self.pool.work = self.pool.work - run.open_tiles
        run.stopped, run.depth, run.open_tiles = 1, 0, 0

    def _retire_if_over(self, run: Record) -> Value:
        # A thread may be in the middle of a tile when a run is stopped, so it is the last one
        # to leave that retires the run and has its memory given back, and not the canceller.
        fn = self.fn
        ended = (run.remaining == 0) | (run.stopped != 0)
        over = ended & (run.active == 0) & (run.retired == 0)
        with fn.when(over):
            link = fn.variable(self.pool.field("runs").integer())
            with fn.forever() as loop:
                linked = link.value.pointer(INT64)[0]
                loop.leave_if(linked == run.address)
                link.value = Record(RunState, linked).field("next").integer()
            link.value.pointer(INT64)[0] = run.next
            run.retired = 1
        return over

    def _top(self, run: Record) -> Value:
        return run.ready.pointer(INT64)[run.depth - 1]

    def _task(self, run: Record, task: Value) -> Record:
        return Record(Task, run.schedule + task * ctypes.sizeof(Task))

    def _progress(self, run: Record, task: Value) -> Record:
        return Record(TaskState, run.progress + task * ctypes.sizeof(TaskState))

    # Sleeping and waking, on CPython's own locks, which work on every system without the GIL.

    def _idle(self, worker: Record) -> None:
        fn, pool = self.fn, self.pool
        self._release(pool.lock)
        deadline = self._now() + _SPIN_NS
        with fn.forever() as spin:
            spin.leave_if((pool.work != 0) | (pool.running == 0) | (self._now() > deadline))
            fn.relax()
        with fn.when((pool.runs == 0) & (worker.scratch_bytes > _KEPT_SCRATCH)):
            self._free_scratch(worker)
        self._lock()
        with fn.when(pool.work == 0):
            worker.next_sleeper, pool.sleepers = pool.sleepers, worker.address
            self._release(pool.lock)
            self._acquire(worker.bell, wait=True)
            self._lock()

    def _unlock_and_wake(self) -> None:
        """Two threads are woken at most, and each of those wakes two more."""
        fn, pool = self.fn, self.pool
        bells = [fn.variable(0), fn.variable(0)]
        for count, bell in enumerate(bells):
            with fn.when((pool.work > count) & (pool.sleepers != 0)):
                sleeper = Record(WorkerState, pool.sleepers)
                bell.value, pool.sleepers = sleeper.bell, sleeper.next_sleeper
        self._release(pool.lock)
        for bell in bells:
            with fn.when(bell.value != 0):
                self._release(bell.value)

    def _return(self, result: Value | int) -> None:
        self._unlock_and_wake()
        self.fn.leave(result)

    def _lock(self) -> None:
        fn, tries = self.fn, self.fn.variable(0)
        with fn.forever() as loop:
            loop.leave_if(self._acquire(self.pool.lock, wait=tries.value >= _LOCK_TRIES))
            tries.value = tries.value + 1
            fn.relax()

    def _acquire(self, lock: Value, wait: Value | bool) -> Value:
        flag = self.fn.size(wait).to(INT32)
        return self.fn.call_c("PyThread_acquire_lock", INT32, lock, flag) != 0

    def _release(self, lock: Value) -> None:
        self.fn.call_c("PyThread_release_lock", None, lock)

    def _now(self) -> Value:
        """`time.perf_counter_ns()`."""
        if sys.version_info < (3, 13):
            return self.fn.call_c("_PyTime_GetPerfCounter", INT64)
        result = self.fn.array(1, INT64)
        self.fn.call_c("PyTime_PerfCounterRaw", INT32, result)
        return result[0]
