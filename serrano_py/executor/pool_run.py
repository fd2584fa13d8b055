"""A plan's run on the CPU, whose kernels the pool's threads take from the native walker."""

from __future__ import annotations

import ctypes
import itertools
import threading
from typing import Any

import numpy as np

from serrano_py.core.dtypes import Array
from serrano_py.core.faults import Fault
from serrano_py.core.host import TUPLE_ITEMS_OFFSET
from serrano_py.executor.logs import TASK_STATE, PlanLog
from serrano_py.executor.plan_run import PlanRun
from serrano_py.executor.schedule import Schedule
from serrano_py.executor.targets import substitute_targets
from serrano_py.executor.visits import has_short_tiles
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.plan import BoundPlan
from serrano_py.plan.steps import Home, PythonLaunch, View
from serrano_py.pool.batching import Batch
from serrano_py.pool.threads import BRIEF_CYCLES, Job, RunList, walk_here
from serrano_py.pool.walker import Visit
from serrano_py.runs import ctrl_c
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.driver import Driver, suspend


class PoolRun(PlanRun):
    """One run's state, shared with the walker. `_arrays` is its memory, indexed by buffer base."""

    run_list: RunList
    _resume: Job | None = None
    _batch: Batch | None = None

    def __init__(
        self, run: ActiveRun, bound: BoundPlan, schedule: Schedule, values: dict[Symbol, Any]
    ) -> None:
        PlanRun.__init__(self, run, bound, schedule, values)
        self._state = schedule.memory(schedule.address, bound.table_address, len(schedule.actions))
        self.address = ctypes.addressof(self._state)

    def write_to(self, log: PlanLog) -> None:
        self._log, self._state.ledger = log, log.address
        log.tasks = np.frombuffer(self._state.counters, TASK_STATE)

    async def compute(self, constants: list[Any], run_inline: bool) -> None:
        run, bound, schedule, state = self._run, self._bound, self.schedule, self._state
        plan, pool, values = bound.plan, run.admission.pool, self._values
        arrays = bound.arrays_for(map(values.__getitem__, plan.feeds), constants)
        if self.targets:
            substitute_targets(plan, arrays, self.targets)
        if bound.arena_bytes:
            arrays[0] = pool.arenas.take(bound.arena_bytes)
        self._arrays, self._pinned = arrays, tuple(arrays)
        state.arrays = id(self._pinned) + TUPLE_ITEMS_OFFSET
        try:
            if not schedule.actions:
                state.retired = True
            elif run_inline and schedule.is_only_kernels:
                walk_here(self.address)
            elif (outcome := self._visit()) != Visit.OVER:
                if outcome == Visit.LEFT:
                    await suspend(self._leave_to_pool)
                elif self._stays_here(run_inline):
                    walk_here(self.address, self)
                else:
                    await suspend(self._hand_to_pool)
                run.detach(self._stop)
                run.detach(self._withdraw)
            if state.fault and state.fault != Fault.STOPPED:
                run.stop(
                    self._error(state.fault, state.fault_task, state.bad_index, state.bad_length)
                )
            if run.stopped:
                await self._unwind()
            for symbol, view in plan.results.items():
                values[symbol] = arrays[view.buffer.base]
        finally:
            if state.retired:  # so no thread can touch the memory any more
                if bound.arena_bytes:
                    pool.arenas.give_back(arrays[0])
                del self._arrays, self._pinned, arrays  # an error's traceback keeps this frame

    def _may_visit(self) -> bool:
        """Whether the caller's thread may stand in for a worker (`executor/visits.py`)."""
        run, caller = self._run, self._run.caller
        is_free = caller.is_blocked and caller.free_thread == threading.get_ident()
        if not is_free or run.inline or run.stopped:
            return False
        if self.batches is not None and self.batches.has_company:
            return False  # it had better join a batch
        if self._log is not None:
            # A guest that leaves, being late or in the way of other work, is replaced by a worker.
            # The timeline then shows one thread more than the pool has, so only brief runs visit.
            return self.is_brief
        return self.schedule.is_only_kernels and has_short_tiles(self._bound, self.schedule)

    def _visit(self) -> int:
        """Work on the run as a guest of the pool, if it may. Returns a `Visit`."""
        if not self._may_visit():
            return Visit.REFUSED
        self._state.can_be_left = True
        pool = self._run.admission.pool
        guests = set() if self.batches is None else self.batches.guests
        pool.keep(self)
        try:
            guests.add(self)
            outcome = pool.visit(self.address)
            ctrl_c.deliver()
        except BaseException as interruption:
            # The handler of a signal that came during the visit raises as soon as that returns,
            # and its outcome is lost. The workers may still be in the run, so wait for its end.
            self._run.stop(interruption)
            outcome = Visit.LEFT if self._state.guest else Visit.REFUSED
        guests.discard(self)
        if outcome != Visit.LEFT:
            pool.forget(self)
        return outcome

    def _stays_here(self, run_inline: bool) -> bool:
        """Whether the current thread should walk the plan alone, without the pool."""
        run, schedule, plan = self._run, self.schedule, self._bound.plan
        if run.inline or schedule.awaited_steps:
            return not schedule.awaited_steps
        if schedule.interprets or (run.awaits and schedule.has_edges):
            return False  # its tasks may have to wait
        if run_inline or self._bound.cost < plan.backend.inline_threshold:
            return run_inline or run.may_block
        launches = plan.launches
        return len(launches) == 1 and isinstance(launches[0], PythonLaunch) and run.on_pool

    def _leave_to_pool(self, resume: Job) -> None:
        self._resume = resume
        self._run.admission.pool.take_over(self)

    def _hand_to_pool(self, resume: Job) -> None:
        self._resume = resume
        if self.batches is None:
            self._run.admission.pool.walk(self)
            return
        self._run.attach(self._withdraw)
        self.batches.join(self)
        if self._run.stopped:
            self._withdraw()

    def _withdraw(self) -> None:
        if self.batches is not None and self.batches.withdraw(self):
            self._state.retired = True
            self.did_retire()

    def _stop(self) -> None:
        self.run_list.stop(self)

    # As a `Member` of a batch.

    @property
    def rows(self) -> int:
        return self._bound.shared.rows

    def start_in(self, batch: Batch) -> None:
        self._batch, self._state.batch = batch, batch.address
        self._run.admission.pool.walk(self)

    def _leave_queue(self, has_finished: bool) -> None:
        if self.batches is not None and self._batch is not None:
            self.batches.leave(self, self._batch, has_finished)

    # As a `NativeRun`.

    @property
    def is_brief(self) -> bool:
        is_short = self.schedule.is_only_kernels and self._bound.cost <= BRIEF_CYCLES
        return is_short and self._run.caller.is_blocked

    def did_join(self) -> None:
        self._run.attach(self._stop)
        if self._state.retired:
            self._run.detach(self._stop)

    def perform(self, task: int) -> bool:
        """Start a Python task on this worker. Returns whether it has finished already.

        If the task suspends, the worker goes back to the walker and the coroutine ends on another
        thread. The two race, so whichever of them gets to its end second reports the task as done.
        """
        finishers = itertools.count()
        if self.schedule.untimed[task]:
            self._leave_queue(has_finished=False)

        async def perform_and_settle() -> None:
            try:
                await self._perform(task)
            except GeneratorExit:
                raise
            except BaseException as error:
                self._run.stop(error)
                self._stop()  # in case the run was stopped already, and that has yet to get here
            if next(finishers):
                self._run.admission.pool.settle(self, task)

        Driver(perform_and_settle())()
        return bool(next(finishers))

    def did_retire(self) -> None:
        self._leave_queue(has_finished=not self._state.stopped)
        resume, self._resume = self._resume, None
        assert resume is not None
        resume()

    def _read(self, view: View) -> Array:
        return self._bound.array(view, self._arrays)

    def _write(self, view: View, array: Array) -> None:
        if view.buffer.home is Home.LATE:
            self._arrays[view.buffer.base] = array
        else:
            self._read(view)[...] = array
