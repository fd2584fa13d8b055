"""The native loop in which a pool's threads claim the tiles of ready entries.

It only claims, counts and sleeps. A thread comes back to Python for a job, for an entry that is
Python's to run, or to report that a walk has ended; so a plan of kernels takes the GIL once.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

from serrano_py.backends.cpu.builder import Function, Record, module_text
from serrano_py.backends.cpu.jit import Library
from serrano_py.backends.cpu.state import (
    Entry,
    Event,
    PoolState,
    Progress,
    WalkState,
    WorkerState,
)
from serrano_py.backends.cpu.target import Target, host
from serrano_py.backends.cpu.values import Value
from serrano_py.backends.faults import Fault
from serrano_py.core.caches import compiling
from serrano_py.core.dtypes import CACHE_LINE, INT32, INT64

_LOCK_TRIES = 200
#: How long a thread waits for another's kernel before it sleeps. Waking it costs about as much.
_SPIN_NS = 100_000
#: How far ahead of the others a walk may get and still keep its thread, whose caches it has warmed.
_QUANTUM_NS = 1_000_000
_KEPT_SCRATCH = 1 << 21


class Walker(NamedTuple):
    """The entry points. Only `serve` gives up the GIL: the others return within a microsecond."""

    #: (pool, worker, a walk to start or 0) -> Event. Settles the worker's entry, and works until
    #: Python is needed.
    serve: Callable[[int, int, int], int]
    #: (pool, walk). Starts a walk.
    admit: Callable[[int, int], int]
    #: (pool, walk) -> whether the walk has retired. Lets no further tile of it be claimed.
    stop: Callable[[int, int], int]
    #: (pool, walk, entry) -> whether the walk has retired. Ends an entry that its worker left.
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
    for method in (_Pool.serve, _Pool.admit, _Pool.stop, _Pool.settle, _Pool.announce):
        fn = Function(method.__name__, method.__code__.co_argcount, target)
        method(_Pool(fn, fn.parameters[0]), *fn.parameters[1:])
        functions.append(fn)
    return functions


class _Pool:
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
            with fn.when(worker.walk != 0):
                walk = Record(WalkState, worker.walk)
                walk.served = walk.served + now - worker.claimed_at
                with fn.when(self._settle(walk, worker.entry, now)):
                    self._return(Event.RETIRED)
                worker.walk = 0
                with fn.when(walk.depth != 0):
                    glued = self._entry(walk, self._top(walk)).glued != 0
                    chosen.value = fn.select(glued, walk.address, 0)
            with fn.when(chosen.value == 0):
                chosen.value = self._least_served(worker)
                # Jobs and tiles take turns, so that neither can starve the other.
                with fn.when((pool.jobs != 0) & ((worker.had_job == 0) | (chosen.value == 0))):
                    pool.jobs, pool.work, worker.had_job = pool.jobs - 1, pool.work - 1, 1
                    self._return(Event.JOB)
            with fn.when(chosen.value == 0):
                with fn.when(worker.bell == 0):  # alone in its pool, whose one walk was stopped
                    self._return(Event.RETIRED)
                self._idle(worker)
            loop.repeat_if(chosen.value == 0)
            self._work(worker, Record(WalkState, chosen.value), now)

    def admit(self, address: Value) -> None:
        self._lock()
        self._start(address)
        self._unlock_and_wake()

    def stop(self, address: Value) -> None:
        walk = Record(WalkState, address)
        self._lock()
        self._stop(walk)
        self._return(self._retire_if_over(walk))

    def settle(self, address: Value, entry: Value) -> None:
        self._lock()
        self._return(self._settle(Record(WalkState, address), entry, self._now()))

    def announce(self) -> None:
        self._lock()
        self.pool.jobs, self.pool.work = self.pool.jobs + 1, self.pool.work + 1
        self._unlock_and_wake()

    # Claiming and running.

    def _least_served(self, worker: Record) -> Value:
        """The walk with a tile to claim that has had least time, so a short one overtakes."""
        fn = self.fn
        cursor, best, least = fn.variable(self.pool.walks), fn.variable(0), fn.variable(2**63 - 1)
        with fn.forever() as loop:
            loop.leave_if(cursor.value == 0)
            walk = Record(WalkState, cursor.value)
            served = walk.served - fn.select(walk.address == worker.last_walk, _QUANTUM_NS, 0)
            with fn.when((walk.depth != 0) & (served <= least.value)):
                best.value, least.value = walk.address, served
            cursor.value = walk.next
        return best.value

    def _work(self, worker: Record, walk: Record, now: Value) -> None:
        fn, pool = self.fn, self.pool
        entry = self._top(walk)
        progress, launch = self._progress(walk, entry), self._entry(walk, entry).launch
        tile = progress.claimed
        with fn.when(tile == 0):
            progress.start, progress.thread = now, worker.thread
        progress.claimed = tile + 1
        walk.depth = walk.depth - fn.size(tile + 1 == progress.tiles)
        walk.open_tiles, walk.active, pool.work = (
            walk.open_tiles - 1,
            walk.active + 1,
            pool.work - 1,
        )
        pool.clock = fn.maximum(pool.clock, walk.served - _QUANTUM_NS)
        worker.walk, worker.entry, worker.claimed_at = walk.address, entry, now
        worker.last_walk, worker.had_job = walk.address, 0
        with fn.when(launch < 0):
            self._return(Event.ENTRY)
        pool.running = pool.running + 1
        self._unlock_and_wake()

        words = walk.table.pointer(INT64) + launch
        fault = fn.variable(0)
        with fn.when(words[0] != 0):
            fault.value = fn.select(self._grow_scratch(worker, words[1]), 0, Fault.NO_MEMORY)
            with fn.when(fault.value == 0):
                fault.value = fn.call_address(words[2], words + 2, worker.address, tile)

        self._lock()
        pool.running = pool.running - 1
        with fn.when((fault.value != 0) & (walk.stopped == 0)):
            walk.fault, walk.fault_entry = fault.value, entry
            walk.bad_index, walk.bad_length = worker.bad_index, worker.bad_length
            self._stop(walk)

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
        fn, pool, walk = self.fn, self.pool, Record(WalkState, address)
        count = walk.entries
        walk.progress = address + ctypes.sizeof(WalkState)
        walk.ready = walk.progress + count * ctypes.sizeof(Progress)
        walk.next, walk.served, walk.remaining, pool.walks = pool.walks, pool.clock, count, address
        for index in fn.range(0, count):
            entry = count - 1 - index  # the earliest goes on top
            with fn.when(self._entry(walk, entry).waits == 0):
                self._make_ready(walk, entry)

    def _settle(self, walk: Record, entry: Value, now: Value) -> Value:
        """Count one tile of `entry` as done. Returns whether that retired the walk."""
        fn, progress = self.fn, self._progress(walk, entry)
        walk.active = walk.active - 1
        with fn.when(walk.stopped == 0):
            progress.done = progress.done + 1
            with fn.when(progress.done == progress.tiles):
                progress.end, walk.remaining = now, walk.remaining - 1
                wired = self._entry(walk, entry)
                for index in fn.range(wired.first_successor, wired.end_successor):
                    successor = walk.wiring.pointer(INT64)[index]
                    waiting = self._progress(walk, successor)
                    waiting.arrived = waiting.arrived + 1
                    with fn.when(waiting.arrived == self._entry(walk, successor).waits):
                        self._make_ready(walk, successor)
        return self._retire_if_over(walk)

    def _make_ready(self, walk: Record, entry: Value) -> None:
        fn, launch = self.fn, self._entry(walk, entry).launch
        tiles = fn.variable(1)  # Python's entries, and launches with nothing to do, count as one
        with fn.when(launch >= 0):
            tiles.value = fn.maximum(walk.table.pointer(INT64)[launch], 1)
        self._progress(walk, entry).tiles = tiles.value
        walk.ready.pointer(INT64)[walk.depth] = entry
        walk.depth, walk.open_tiles = walk.depth + 1, walk.open_tiles + tiles.value
        self.pool.work = self.pool.work + tiles.value

    def _stop(self, walk: Record) -> None:
        self.pool.work = self.pool.work - walk.open_tiles
        walk.stopped, walk.depth, walk.open_tiles = 1, 0, 0

    def _retire_if_over(self, walk: Record) -> Value:
        # A thread may be in the middle of a tile when a walk is stopped, so it is the last one
        # to leave that retires the walk and has its memory given back, and not the canceller.
        fn = self.fn
        ended = (walk.remaining == 0) | (walk.stopped != 0)
        over = ended & (walk.active == 0) & (walk.retired == 0)
        with fn.when(over):
            link = fn.variable(self.pool.field("walks").integer())
            with fn.forever() as loop:
                linked = link.value.pointer(INT64)[0]
                loop.leave_if(linked == walk.address)
                link.value = Record(WalkState, linked).field("next").integer()
            link.value.pointer(INT64)[0] = walk.next
            walk.retired = 1
        return over

    def _top(self, walk: Record) -> Value:
        return walk.ready.pointer(INT64)[walk.depth - 1]

    def _entry(self, walk: Record, entry: Value) -> Record:
        return Record(Entry, walk.wiring + entry * ctypes.sizeof(Entry))

    def _progress(self, walk: Record, entry: Value) -> Record:
        return Record(Progress, walk.progress + entry * ctypes.sizeof(Progress))

    # Sleeping and waking, on CPython's own locks, which work on every system without the GIL.

    def _idle(self, worker: Record) -> None:
        fn, pool = self.fn, self.pool
        self._release(pool.lock)
        deadline = self._now() + _SPIN_NS
        with fn.forever() as spin:
            spin.leave_if((pool.work != 0) | (pool.running == 0) | (self._now() > deadline))
            fn.relax()
        with fn.when((pool.walks == 0) & (worker.scratch_bytes > _KEPT_SCRATCH)):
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
