"""A walk whose kernels are run by the pool's threads, in the native loop."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from serrano_py.backends.cpu.state import Progress, WalkState
from serrano_py.backends.faults import Fault, error_for
from serrano_py.compiler.plan import Binding
from serrano_py.compiler.steps import Home, PythonLaunch, View
from serrano_py.core.dtypes import Array
from serrano_py.graph.symbol import Symbol
from serrano_py.runtime.fibers import Fiber, Job, Task
from serrano_py.runtime.pool import Pool, Walks, walk_here
from serrano_py.runtime.run import StepRecord
from serrano_py.runtime.walk import Account, Walk
from serrano_py.runtime.wiring import Wiring

_PROGRESS = np.dtype(Progress)
_ITEMS = tuple.__basicsize__  # where a tuple's items begin


class PoolWalk(Walk):
    """`_arrays` are the run's memory, in the order of the plan's bases."""

    _walks: Walks | None = None
    _resume: Job | None = None

    def run(
        self, values: dict[Symbol, Any], fixed: list[Any], at_once: bool, account: Account | None
    ) -> Fiber[None]:
        execution, binding, wiring = self._execution, self._binding, self._wiring
        plan, arenas = binding.plan, execution.capacity.arenas
        arrays: list[Any] = [None] * (1 + len(plan.bases)) + fixed
        self._arrays = arrays
        for base, symbol in enumerate(plan.feeds, 1):
            arrays[base] = values[symbol]
        for base, shape, dtype in binding.allocations:
            arrays[base] = np.empty(shape, dtype)
        if binding.arena_bytes:
            arrays[0] = arenas.take(binding.arena_bytes)
        self._pinned, entries = tuple(arrays), len(wiring.actions)
        state = self._state = wiring.memory(
            wiring.address, binding.table_address, id(self._pinned) + _ITEMS, entries
        )
        self.address = ctypes.addressof(state)
        if account is not None:
            account(_Ledger(binding, wiring, state))
        try:
            if not entries:
                state.retired = True
            elif at_once and not (wiring.calls_python or wiring.has_edges):
                walk_here(self.address)
            else:
                yield from self._walk(at_once)
            if state.fault and state.fault != Fault.STOPPED:
                step = wiring.actions[state.fault_entry].step
                execution.stop(error_for(state.fault, step, state.bad_index, state.bad_length))
            if execution.stopped:
                yield from self._conclude()
            for symbol, view in plan.results.items():
                values[symbol] = arrays[view.buffer.base]
        finally:
            if state.retired:  # so no thread can touch the memory any more
                if binding.arena_bytes:
                    arenas.give_back(arrays[0])
                del self._arrays, self._pinned, arrays  # an error's traceback keeps this frame

    def _walk(self, at_once: bool) -> Fiber[None]:
        if self._stays_here(at_once):
            walk_here(self.address, self)
        else:
            yield self._admit
        self._execution.detach(self.stop)

    def _stays_here(self, at_once: bool) -> bool:
        """Whether the thread in hand should walk the plan alone."""
        execution, wiring, plan = self._execution, self._wiring, self._binding.plan
        if execution.inline:
            return True
        if wiring.steers or (execution.awaits and wiring.has_edges):
            return False  # its entries may park
        if at_once or self._binding.cost < plan.backend.brief:
            return at_once or execution.may_block
        launches = plan.launches
        return len(launches) == 1 and isinstance(launches[0], PythonLaunch) and execution.on_pool

    def _admit(self, resume: Job) -> None:
        self._resume = resume
        self._execution.capacity.pool.admit(self)

    def joined(self, walks: Walks) -> None:
        """The walk is in a native list now, and so can be stopped."""
        self._walks = walks
        self._execution.attach(self.stop)
        if self._state.retired:
            self._execution.detach(self.stop)

    def resume(self) -> None:
        resume, self._resume = self._resume, None
        assert resume is not None
        resume()

    def stop(self) -> None:
        walks = self._walks
        if walks and walks.native.stop(walks.address, self.address) and isinstance(walks, Pool):
            walks.retire(self.address)

    def enter(self, entry: int) -> bool:
        """Run one of Python's entries. False if it has had to park, and will settle itself."""
        fiber = self._perform_or_stop(entry)
        arrange = next(fiber, None)
        if arrange is None:
            return True

        def rest() -> Fiber[None]:
            yield arrange
            yield from fiber

        def settle(result: None, error: BaseException | None) -> None:
            pool = self._execution.capacity.pool
            if pool.native.settle(pool.address, self.address, entry):
                pool.retire(self.address)

        Task(rest(), settle)()
        return False

    def _perform_or_stop(self, entry: int) -> Fiber[None]:
        try:
            yield from self._perform(entry)
        except BaseException as error:
            self._execution.stop(error)
            self.stop()  # in case the run was stopped already, and has yet to reach this walk

    def _read(self, view: View) -> Array:
        return self._binding.array(view, self._arrays)

    def _write(self, view: View, array: Array) -> None:
        if view.buffer.home is Home.LATE:
            self._arrays[view.buffer.base] = array
        else:
            self._read(view)[...] = array


class _Ledger:
    """Reads a walk's progress from the counters that the walker keeps anyway."""

    share = 1.0

    def __init__(self, binding: Binding, wiring: Wiring, state: WalkState) -> None:
        self._binding, self._wiring, self._state = binding, wiring, state

    def _progress(self) -> Array:
        return np.frombuffer(bytes(self._state.counters), _PROGRESS)

    @property
    def total(self) -> int:
        return len(self._binding.plan.steps)

    @property
    def completed(self) -> int:
        return int(np.count_nonzero(self._progress()["end"][self._wiring.ends]))

    @property
    def fraction(self) -> float:
        progress = self._progress()
        launches = self._wiring.launches
        done, tiles = progress["done"][launches].tolist(), progress["tiles"][launches].tolist()
        spent = sum(
            c * d / t for c, d, t in zip(self._binding.costs, done, tiles, strict=True) if d
        )
        return float(spent / max(self._binding.cost, 1))

    def records(self, run_id: int) -> list[StepRecord]:
        progress, wiring = self._progress(), self._wiring
        threads, starts = (progress[name][wiring.starts].tolist() for name in ("thread", "start"))
        ends = progress["end"][wiring.ends].tolist()
        return [
            StepRecord(run_id, step.label, step.kind, step.nodes, thread, start / 1e9, end / 1e9)
            for step, thread, start, end in zip(
                self._binding.plan.steps, threads, starts, ends, strict=True
            )
            if end
        ]
