"""The native loop in which a pool's threads claim the tiles of ready tasks.

It only claims, counts and sleeps. A thread comes back to Python for a job, for a task that is
Python's to run, or to report that a run has ended; so a plan of kernels takes the GIL once.

Time is shared as in weighted fair queuing. Each run counts the time that threads have served it,
and the one that has had least goes next. A new run starts from the pool's virtual clock, which is a
little behind the runs under way, so a short run overtakes. The clock also moves on by each tile's
time over the number of contenders. Without that, a stream of short runs would all start from the
same point, and a long run that is past it would never be served again.

Handing a run over and getting it back takes two wake-ups, which is more than many runs' work. So a
sync caller may `visit` a pool that has nothing else to do. As a *guest* it stands in for a
sleeping worker, which stays asleep meanwhile, so no more threads work than the pool has. The others
help it, and then stay awake for a moment, since a script's next call comes soon. A guest serves no
other run and hears no cancellation. So it leaves its run to the workers as soon as other work
arrives, or when it has stayed too long. A run that nobody could wait for is stopped instead.
"""

from __future__ import annotations

import ctypes
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from serrano_py.codegen import ledger
from serrano_py.codegen.abi import (
    BatchState,
    Launch,
    RunState,
    TaskState,
    WorkerState,
    claim_at,
    claims_of,
    run_memory,
)
from serrano_py.codegen.builder import Function, Record, Register, module_text
from serrano_py.codegen.linker import Library
from serrano_py.codegen.target import Target, host
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.caches import compiling
from serrano_py.core.dtypes import CACHE_LINE, INT32, INT64
from serrano_py.core.faults import Fault
from serrano_py.core.host import IS_FREE_THREADED
from serrano_py.pool import rendezvous
from serrano_py.pool.records import QUANTUM_NS, Outlook, PoolState, RunRecord, linked, unlink

_LOCK_TRIES = 200
#: How long a thread waits for another's kernel before it sleeps. Waking it costs about as much.
_SPIN_NS = 100_000
#: The most bytes of scratch memory that a thread keeps while it has no work.
KEPT_SCRATCH = 1 << 21
#: The most tasks of a run whose state is on the stack.
MOST_TINY_TASKS = 256


class Event(enum.IntEnum):
    """Why a worker has come back to Python."""

    JOB = 1
    TASK = 2
    RETIRED = 3
    #: To wait for its bell there, where Python is free-threaded.
    IDLE = 4


class Visit(enum.IntEnum):
    """How a guest's visit has ended."""

    REFUSED = 0
    #: The run has retired.
    OVER = 1
    #: The workers go on with the run. None of them reports its end until it is handed over.
    LEFT = 2


class Walker(NamedTuple):
    """The entry points. Only `serve` and `visit` give up the GIL: the others take a microsecond."""

    #: (pool, worker, a run to start or 0) -> Event. Settles the worker's claims, and works until
    #: Python is needed.
    serve: Callable[[int, int, int], int]
    #: (pool, guest, run, `may_run_inline`) -> Visit.
    visit: Callable[[int, int, int, int], int]
    #: (pool, a run that its guest has left) -> whether it has retired meanwhile.
    hand_over: Callable[[int, int], int]
    #: (pool, run). Starts a run.
    admit: Callable[[int, int], int]
    #: (pool, run) -> whether the run has retired. Lets no further tile of it be claimed.
    stop: Callable[[int, int], int]
    #: (pool, run, task) -> whether the run has retired. Ends a task that its worker left.
    settle: Callable[[int, int, int], int]
    #: (pool). Counts one more job.
    announce: Callable[[int], int]
    #: (private list, guest, a `RunState` to copy, arrays) -> whether the run has ended well. It is
    #: for kernels of microseconds, and keeps the GIL: getting that back may take far longer.
    walk_tiny: Callable[[int, int, int, int], int]
    library: Library


_ENTRY_POINTS = [name for name in Walker._fields if name != "library"]


@functools.cache
def walker() -> Walker:
    with compiling():  # `cache` lets first calls race, and all of them must get the same code
        return _compiled()


@functools.cache
def _compiled() -> Walker:
    functions = {fn.name: fn for fn in write(host())}
    library = Library(module_text([*functions.values()]), _ENTRY_POINTS, host())

    def entry(name: str, prototype: Any = ctypes.PYFUNCTYPE) -> Any:
        # A void pointer is the word that ctypes converts soonest.
        words = [ctypes.c_void_p] * len(functions[name].parameters)
        return prototype(ctypes.c_int64, *words)(library.addresses[name])

    calls = {name: entry(name) for name in _ENTRY_POINTS}
    calls |= {name: entry(name, ctypes.CFUNCTYPE) for name in ("serve", "visit")}
    return Walker(**calls, library=library)


def write(target: Target) -> list[Function]:
    """The entry points, and then the functions that they share."""
    functions = []
    for name in (*_ENTRY_POINTS, "start", "count_tile", "advance"):
        method = getattr(_WalkerWriter, name)
        functions.append(fn := Function(name, method.__code__.co_argcount, target))
        method(_WalkerWriter(fn, fn.parameters[0]), *fn.parameters[1:])
    return functions


class _WalkerWriter:
    """Writes the code. Between `_lock` and `_unlock` it neither blocks nor needs the GIL."""

    def __init__(self, fn: Function, address: Value) -> None:
        self.fn, self.pool = fn, Record(PoolState, address)

    def serve(self, address: Value, newcomer: Value) -> None:
        fn, pool, worker = self.fn, self.pool, Record(WorkerState, address)
        self._lock()
        with fn.when(newcomer != 0):
            self._call("start", newcomer)
        idle_since = fn.variable(self._now())
        with fn.forever() as loop:
            now, chosen = self._now(), fn.variable(0)
            with fn.when(worker.claimed != 0):
                run, idle_since.value = RunRecord(worker.run), now
                self._settle_claims(worker, now)
                with fn.when(worker.retired != 0):
                    self._return(Event.RETIRED)
                with fn.when(run.depth != 0):
                    chosen.value = fn.select(run.task(run.top).glued != 0, run.address, 0)
            with fn.when(chosen.value == 0):
                chosen.value = self._least_served(worker)
                # Jobs and tiles take turns, so that neither can starve the other.
                with fn.when((pool.jobs != 0) & ((worker.had_job == 0) | (chosen.value == 0))):
                    pool.jobs, pool.work, worker.had_job = pool.jobs - 1, pool.work - 1, 1
                    self._return(Event.JOB)
            with fn.when(chosen.value == 0):
                with fn.when(pool.is_private != 0):  # whose one run was stopped
                    self._return(Event.RETIRED)
                self._idle(worker, idle_since)
            loop.repeat_if(chosen.value == 0)
            self._work(worker, RunRecord(chosen.value), now)

    def visit(self, address: Value, newcomer: Value, may_run_inline: Value) -> None:
        fn, pool = self.fn, self.pool
        guest, run = Record(WorkerState, address), RunRecord(newcomer)
        self._lock()
        # Whatever waits for a thread has come first, and must not find the vacancies all taken.
        with fn.when((pool.work != 0) | (pool.vacancies == 0)):
            self._return(Visit.REFUSED)
        # Such a run is not worth a wake-up, unless it is one of a series that will share that.
        with fn.when((may_run_inline != 0) & ((now := self._now()) > pool.warm_until)):
            pool.warm_until = now + pool.warmth
            self._return(Visit.REFUSED)
        pool.add(vacancies=-1)
        run.guest, deadline = address, self._now() + pool.welcome
        self._call("start", newcomer)
        with fn.forever() as loop:
            now = self._now()
            with fn.when(guest.claimed != 0):
                self._settle_claims(guest, now)
            loop.leave_if(run.retired != 0)
            others_wait, is_late = pool.work > run.open_tiles, now > deadline
            loop.leave_if((run.can_be_left != 0) & (others_wait | is_late))
            # Only a shortcut is still here when it is late. It cannot be left, so it is stopped.
            with fn.when(is_late & (run.remaining != 0)):
                self._stop(run)
                loop.leave_if(self._retire_if_over(run))
            with fn.when(must_wait := run.depth == 0):
                self._wait_for_helpers(guest, run)
            loop.repeat_if(must_wait)
            self._work(guest, run, now)
        pool.vacancies, pool.warm_until = pool.vacancies + 1, self._now() + pool.warmth
        self._return(fn.select(run.retired != 0, Visit.OVER, Visit.LEFT))

    def hand_over(self, address: Value) -> None:
        self._lock()
        run = RunRecord(address)
        run.guest = 0
        self._return(run.retired)

    def walk_tiny(self, address: Value, blank: Value, arrays: Value) -> None:
        """`serve`, with the run's state on the stack, which is cheaper than Python's memory."""
        fn, word = self.fn, INT64.itemsize
        memory = fn.array(ctypes.sizeof(run_memory(MOST_TINY_TASKS)) // word, INT64)
        run, given = RunRecord(memory.integer()), RunRecord(blank)
        used = ctypes.sizeof(RunState) + given.tasks * ctypes.sizeof(TaskState)
        for index in fn.range(0, used // word):
            memory[index] = 0
        run.schedule, run.table, run.tasks = given.schedule, given.table, given.tasks
        run.arrays = arrays
        self._call("serve", address, run.address)
        guest = Record(WorkerState, address)
        with fn.when(guest.scratch_bytes > KEPT_SCRATCH):
            self._free_scratch(guest)
        fn.leave(fn.size((run.retired != 0) & (run.fault == 0)))

    def admit(self, address: Value) -> None:
        self._lock()
        self._call("start", address)
        # A thread that woke now might take the processor from this one, which has more to admit.
        fn, batch = self.fn, RunRecord(address).batch
        with fn.when(batch != 0), fn.when(Record(BatchState, batch).expected != 0):
            self._unlock()
            fn.leave()
        self._unlock_and_wake()

    def stop(self, address: Value) -> None:
        self._lock()
        self._stop(run := RunRecord(address))
        self._advance_batch(run)
        self._return(self._retire_if_over(run))

    def settle(self, address: Value, task: Value) -> None:
        self._lock()
        has_retired = self._call("count_tile", address, task, self._now(), self.fn.size(0))
        self._advance_batch(RunRecord(address))
        self._return(has_retired)

    def announce(self) -> None:
        self._lock()
        self.pool.add(jobs=1, work=1)
        self._unlock_and_wake()

    def _call(self, name: str, *arguments: Value) -> Value:
        return self.fn.call_c(name, INT64, self.pool.address, *arguments)

    # Claiming and running.

    def _least_served(self, worker: Record) -> Value:
        """The run with a tile to claim that has had least time.

        A run that has none leaves the list until it has, so those that only wait cost nothing.
        """
        fn, pool = self.fn, self.pool
        best, least = fn.variable(0), fn.variable(2**63 - 1)
        link, contenders = fn.variable(pool.field("runs").integer()), fn.variable(pool.running)
        with fn.forever() as loop:
            run = RunRecord(link.value.pointer(INT64)[0])
            loop.leave_if(run.address == 0)
            claimable = fn.variable(run.depth)
            with fn.when(run.sharing != 0):
                claimable.value = run.depth + Record(BatchState, run.batch).unclaimed
            with fn.when(claimable.value == 0):
                link.value.pointer(INT64)[0], run.listed = run.next, 0
            loop.repeat_if(claimable.value == 0)
            link.value, contenders.value = run.field("next").integer(), contenders.value + 1
            served = run.served - fn.select(run.address == worker.last_run, QUANTUM_NS, 0)
            with fn.when(served <= least.value):
                best.value, least.value = run.address, served
        pool.contenders = contenders.value
        return best.value

    def _work(self, worker: Record, run: RunRecord, now: Value) -> None:
        """Claim a tile of `run`: one of its own if it has any, and else one of its batch's."""
        fn, pool = self.fn, self.pool
        tile, offset, is_shared = fn.variable(0), fn.variable(0), run.depth == 0
        with fn.when(~is_shared):
            task = run.top
            state, offset.value = run.state_of(task), run.task(task).launch
            # A guest works from the front and its helpers from the end. So each thread has much
            # the same part of an array from one call to the next, and finds it in its own cache.
            from_end = (run.guest != 0) & (run.guest != worker.address)
            last = state.tiles - 1 - state.claimed_from_end
            tile.value = fn.select(from_end, last, state.claimed - state.claimed_from_end)
            state.add(claimed_from_end=fn.size(from_end))
            self._claim(worker, run, task, offset.value, now)
            run.add(depth=-fn.size(state.claimed == state.tiles), open_tiles=-1)
        with fn.when(is_shared):
            batch, offset.value = Record(BatchState, run.batch), run.task(run.sharing - 1).shared
            tile.value, batch.unclaimed = batch.tiles - batch.unclaimed, batch.unclaimed - 1
            for member in linked(fn, batch.members, "next_member"):
                with fn.when(member.sharing != 0):
                    task = member.sharing - 1
                    self._claim(worker, member, task, member.task(task).shared, now)
        # Python's tasks may move the clock far on, and a run that has stayed in the list meanwhile
        # must not then keep the pool until it has caught up.
        run.served = fn.maximum(run.served, pool.clock - QUANTUM_NS)
        pool.work, pool.clock = pool.work - 1, fn.maximum(pool.clock, run.served - QUANTUM_NS)
        worker.run, worker.last_run = run.address, run.address
        worker.claimed_at, worker.had_job = now, 0
        with fn.when(offset.value < 0):
            self._return(Event.TASK)
        launch = run.launch(offset.value)
        with fn.when(launch[Launch.TILES] != 0):  # an empty launch is not worth leaving the lock
            pool.add(running=1)
            self._unlock_and_wake()
            self._call_kernel(worker, launch, tile.value)
            self._lock()
            pool.add(running=-1)

    def _call_kernel(self, worker: Record, launch: Pointer, tile: Value) -> None:
        fn, code = self.fn, launch + Launch.CODE
        fault = fn.variable(Fault.NO_MEMORY)
        with fn.when(self._grow_scratch(worker, launch[Launch.SCRATCH])):
            fault.value = fn.call_address(code[0], code, worker.address, tile)
        with fn.when(fault.value != 0):
            for claim in claims_of(fn, worker):
                claim.fault = fault.value

    def _claim(
        self, worker: Record, run: RunRecord, task: Value, offset: Value, now: Value
    ) -> None:
        """While it has a part in a tile, a run cannot retire, and so its memory stays."""
        state, claim = run.state_of(task), claim_at(worker, worker.claimed)
        ledger.note_claim(run, task, worker, now)
        state.claimed, run.active = state.claimed + 1, run.active + 1
        claim.run, claim.task, claim.fault, worker.task = run.address, task, 0, task
        claim.code, worker.claimed = (
            (run.launch(offset) + Launch.CODE).integer(),
            worker.claimed + 1,
        )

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

    def start(self, address: Value) -> None:
        fn, pool, run = self.fn, self.pool, RunRecord(address)
        count = run.tasks
        run.progress = address + ctypes.sizeof(RunState)
        run.ready = run.progress + count * ctypes.sizeof(TaskState)
        run.parked = run.ready + count * INT64.itemsize
        run.served = pool.clock
        with fn.when(run.batch != 0):
            batch = Record(BatchState, run.batch)
            run.next_member, batch.members = batch.members, address
            batch.add(expected=-1)
        for index in fn.range(0, count):
            task = count - 1 - index  # the earliest goes on top
            with fn.when(run.task(task).waits == 0):
                rendezvous.park_or_open(fn, pool, run, task)
        self._advance_batch(run)

    def _settle_claims(self, worker: Record, now: Value) -> None:
        fn, pool, elapsed = self.fn, self.pool, now - worker.claimed_at
        RunRecord(worker.run).add(served=elapsed)
        pool.add(clock=elapsed // fn.maximum(pool.contenders, 1))
        worker.retired = 0
        for claim in claims_of(fn, worker):
            run = RunRecord(claim.run)
            ledger.note_tile(run, claim.task, worker, now)
            with fn.when((claim.fault > 0) & (run.stopped == 0)):
                # The head of a loop runs other tasks inline, and says in `worker.task` which.
                culprit = fn.select(worker.claimed == 1, worker.task, claim.task)
                run.fault, run.fault_task = claim.fault, culprit
                run.bad_index, run.bad_length = worker.bad_index, worker.bad_length
                self._stop(run)
            has_retired = self._call("count_tile", run.address, claim.task, now, claim.fault) != 0
            with fn.when(has_retired & (run.guest == 0)):
                run.next, worker.retired = worker.retired, run.address
            with fn.when(run.bell != 0):
                self._release(run.bell)
                run.bell = 0
        worker.claimed = 0
        self._advance_batch(RunRecord(worker.run))

    def count_tile(self, address: Value, task: Value, now: Value, fault: Value) -> None:
        """Count one tile of `task` as done. Returns whether that retired the run."""
        fn, run = self.fn, RunRecord(address)
        state, spec = run.state_of(task), run.task(task)
        run.add(active=-1, untimed=-spec.untimed)
        with fn.when(run.stopped == 0):
            state.add(done=1)
            with fn.when(state.done == state.tiles):
                run.add(remaining=-1)
                ledger.note_end(run, task, now)
                run.sharing = fn.select(run.sharing == task + 1, 0, run.sharing)
                is_over = fault == Fault.LOOP_IS_OVER
                with fn.when(is_over):
                    rendezvous.park_or_open(fn, self.pool, run, spec.exit)
                end = fn.select(is_over, 0, spec.end_successor)
                for index in fn.range(spec.first_successor, end):
                    successor = run.schedule.pointer(INT64)[index]
                    waiting = run.state_of(successor)
                    waiting.add(arrived=1)
                    with fn.when(waiting.arrived == run.task(successor).waits):
                        rendezvous.park_or_open(fn, self.pool, run, successor)
        fn.leave(self._retire_if_over(run))

    def _advance_batch(self, run: RunRecord) -> None:
        with self.fn.when(run.batch != 0):
            self._call("advance", run.batch)

    def advance(self, batch: Value) -> None:
        rendezvous.advance(self.fn, self.pool, batch)

    def _stop(self, run: RunRecord) -> None:
        self.pool.add(work=-run.open_tiles)
        run.stopped, run.depth, run.open_tiles, run.parked_depth, run.sharing = 1, 0, 0, 0, 0

    def _retire_if_over(self, run: RunRecord) -> Value:
        # A thread may be in the middle of a tile when a run is stopped, so it is the last one
        # to leave that retires the run and has its memory given back, and not the canceller.
        fn = self.fn
        ended = (run.remaining == 0) | (run.stopped != 0)
        over = ended & (run.active == 0) & (run.retired == 0)
        with fn.when(over):
            with fn.when(run.listed != 0):
                unlink(fn, self.pool.field("runs"), "next", run)
            with fn.when(run.batch != 0):
                unlink(fn, Record(BatchState, run.batch).field("members"), "next_member", run)
            run.retired = 1
        return over

    # Sleeping and waking, on CPython's own locks, which work on every system without the GIL.

    def _wait_for_helpers(self, guest: Record, run: RunRecord) -> None:
        """Until the guest's run may have a tile for it, or have ended."""
        fn, deadline = self.fn, self._now() + _SPIN_NS
        self._unlock_and_wake()
        with fn.forever() as spin:
            spin.leave_if((run.depth != 0) | (run.retired != 0) | (self._now() > deadline))
            fn.relax()
        self._lock()
        # A helper may have taken the tile that ended the spin, and as in `_idle` more will follow.
        with fn.when((run.depth == 0) & (run.retired == 0) & (self._now() > deadline)):
            run.bell = guest.bell
            self._unlock()
            self._acquire(guest.bell, wait=True)
            self._lock()

    def _idle(self, worker: Record, since: Register) -> None:
        """Wait until there may be work: awake while some is likely to come soon, and else asleep.

        Another thread may take the work first. That is no reason to sleep, since the end of its
        tile is likely to bring more, and a decode step has hundreds of such moments. A worker that
        has had no tile `since` a while ago does sleep, so a large pool thins out to what is needed.
        """
        fn, pool, deadline = self.fn, self.pool, since.value + _SPIN_NS

        def is_worth_spinning() -> Value:
            now, outlook = self._now(), pool.outlook
            is_due = ((outlook == Outlook.RUNNING) & (now < deadline)) | (now < pool.warm_until)
            return is_due & (outlook != Outlook.WORK)

        self._unlock()
        with fn.forever() as spin:
            spin.leave_if(~is_worth_spinning())
            fn.relax()
        with fn.when(
            (pool.runs == 0) & (pool.running == 0) & (worker.scratch_bytes > KEPT_SCRATCH)
        ):
            self._free_scratch(worker)
        self._lock()
        with fn.when((pool.work == 0) & ~is_worth_spinning()):
            worker.next_sleeper, pool.sleepers = pool.sleepers, worker.address
            pool.add(vacancies=1)
            self._unlock()
            if IS_FREE_THREADED:
                fn.leave(Event.IDLE)
            self._acquire(worker.bell, wait=True)
            since.value = self._now()
            self._lock()

    def _unlock_and_wake(self) -> None:
        """Two threads are woken at most, and each of those wakes two more."""
        fn, pool = self.fn, self.pool
        bells = [fn.variable(0), fn.variable(0)]
        for count, bell in enumerate(bells):
            with fn.when((pool.work > count) & (pool.vacancies != 0)):
                sleeper = Record(WorkerState, pool.sleepers)
                bell.value, pool.sleepers = sleeper.bell, sleeper.next_sleeper
                pool.add(vacancies=-1)
        self._unlock()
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

    def _unlock(self) -> None:
        fn, pool = self.fn, self.pool
        without_work = fn.select(pool.running != 0, Outlook.RUNNING, Outlook.NOTHING)
        outlook = fn.select(pool.work != 0, Outlook.WORK, without_work)
        with fn.when(outlook != pool.outlook):  # a store would take the line from its watchers
            pool.outlook = outlook
        self._release(pool.lock)

    def _acquire(self, lock: Value, wait: Value | bool) -> Value:
        flag = self.fn.size(wait).to(INT32)
        return self.fn.call_c("PyThread_acquire_lock", INT32, lock, flag) != 0

    def _release(self, lock: Value) -> None:
        self.fn.call_c("PyThread_release_lock", None, lock)

    def _now(self) -> Value:
        return ledger.now(self.fn)
