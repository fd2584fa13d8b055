"""A walk whose kernels run on a device that has a queue and a memory of its own.

One thread hands the plan over in order, and sleeps while the device works. Python's entries find
the queue empty, so a run that is parked in one has nothing under way.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from serrano_py.backends.faults import error_for
from serrano_py.compiler.plan import Binding
from serrano_py.compiler.steps import Home, PythonLaunch, Step, View
from serrano_py.core.dtypes import Array
from serrano_py.core.residents import Data, Resident, on_host
from serrano_py.graph.symbol import Symbol
from serrano_py.runtime.fibers import Fiber
from serrano_py.runtime.pool import blocking
from serrano_py.runtime.run import ON_CPU, TO_CPU, TO_GPU, StepRecord
from serrano_py.runtime.walk import Account, Walk
from serrano_py.runtime.wiring import Wiring


class QueueWalk(Walk):
    """`_late` holds the values that only Python's steps read and write, by base."""

    _ledger: _Ledger | None = None

    def run(
        self, values: dict[Symbol, Any], fixed: list[Any], at_once: bool, account: Account | None
    ) -> Fiber[None]:
        execution, plan = self._execution, self._binding.plan
        if not (at_once or execution.on_pool):
            yield from execution.to_pool()
        if account is not None:
            account(ledger := _Ledger(self._binding, self._wiring))
            self._ledger = ledger
        assert plan.backend.queue is not None
        self._queue = plan.backend.queue(self._binding, execution.check)
        try:
            yield from self._walk(values, fixed)
        except GeneratorExit:
            raise
        except BaseException as error:
            execution.stop(error)
        finally:
            try:
                self._queue.close()
            except Exception as error:
                execution.stop(error)
        if execution.stopped:
            yield from self._conclude()

    def _walk(self, values: dict[Symbol, Any], fixed: list[Any]) -> Fiber[None]:
        plan, queue = self._binding.plan, self._queue
        feeds = [values[symbol] for symbol in plan.feeds]
        self._late: dict[int, Data] = dict(enumerate(feeds, 1))
        results_stay = any(isinstance(value, Resident) for value in values.values())
        with self._copying(TO_GPU, "feeds", any(not isinstance(x, Resident) for x in feeds)):
            queue.load(feeds, fixed, results_stay)
        for stretch in self._wiring.stretches:
            if isinstance(stretch, range):
                self._submit(stretch)
                continue
            self._step = self._wiring.actions[stretch].step
            began = time.perf_counter()
            yield from self._perform(stretch)
            if self._ledger is not None:
                self._ledger.performed(stretch, began)
        self._execution.check()
        with self._copying(TO_CPU, "results", not results_stay):
            for symbol, view in plan.results.items():
                late = self._late[view.buffer.base] if view.buffer.home is Home.LATE else None
                values[symbol] = queue.result(view, late)

    def _submit(self, launches: range) -> None:
        self._execution.check()
        binding, stamp = self._binding, None if self._ledger is None else self._ledger.stamp
        is_long = sum(binding.costs[launches.start : launches.stop]) > binding.plan.backend.brief
        with blocking() if is_long else contextlib.nullcontext():
            failure = self._queue.submit(launches, stamp, not self._wiring.has_edges)
        if failure is not None:
            step = self._wiring.actions[self._wiring.launches[failure.launch]].step
            raise error_for(failure.fault, step, failure.bad_index, failure.bad_length)

    def _read(self, view: View) -> Array:
        if view.buffer.home is Home.LATE:
            late = self._late[view.buffer.base]
            with self._copying(TO_CPU, self._step.label, isinstance(late, Resident)):
                return on_host(late)
        with self._copying(TO_CPU, self._step.label, self._queue.must_copy(view)):
            return self._queue.read(view)

    def _lend(self, view: View) -> Data:
        if view.buffer.home is Home.LATE:
            return self._late[view.buffer.base]
        return self._queue.lend(view) or self._read(view)

    def _write(self, view: View, array: Data) -> None:
        if view.buffer.home is Home.LATE:
            self._late[view.buffer.base] = array
        elif isinstance(array, Resident):
            target = self._queue.lend(view)
            assert target is not None
            target.fill(array)
        else:
            with self._copying(TO_GPU, self._step.label, True):
                self._queue.write(view, array)

    @contextlib.contextmanager
    def _copying(self, kind: str, label: str, crosses: bool) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if crosses and self._ledger is not None:
            end, thread = time.perf_counter(), threading.get_ident()
            self._ledger.copies.append(StepRecord(0, label, kind, (), thread, start, end))


class _Ledger:
    """The times of each launch, which are 0 until it has ended."""

    share = 1.0

    def __init__(self, binding: Binding, wiring: Wiring) -> None:
        self._binding, self._wiring = binding, wiring
        self._starts, self._ends = np.zeros((2, len(binding.costs)))
        self._threads = np.zeros(len(binding.costs), np.uint64)
        self._firsts, self._lasts = np.searchsorted(wiring.launches, [wiring.starts, wiring.ends])
        self.copies: list[StepRecord] = []

    def stamp(self, first: int, times: Sequence[float]) -> None:
        launches = slice(first, first + len(times) - 1)
        self._threads[launches] = threading.get_ident()
        self._starts[launches], self._ends[launches] = times[:-1], times[1:]

    def performed(self, entry: int, start: float) -> None:
        """A step on the CPU takes the time between its copies."""
        if isinstance(self._wiring.actions[entry].work, PythonLaunch):
            own = list(itertools.takewhile(lambda copy: copy.start >= start, reversed(self.copies)))
            start = max([start, *(copy.end for copy in own if copy.kind == TO_CPU)])
            end = min([time.perf_counter(), *(copy.start for copy in own if copy.kind == TO_GPU)])
            self.stamp(int(np.searchsorted(self._wiring.launches, entry)), [start, end])

    @property
    def total(self) -> int:
        return len(self._binding.plan.steps)

    @property
    def completed(self) -> int:
        return int(np.count_nonzero(self._ends[self._lasts]))

    @property
    def fraction(self) -> float:
        spent = sum(itertools.compress(self._binding.costs, self._ends))
        return spent / max(self._binding.cost, 1)

    def records(self, run_id: int) -> list[StepRecord]:
        columns = self._threads[self._firsts], self._starts[self._firsts], self._ends[self._lasts]
        steps = zip(self._binding.plan.steps, *(each.tolist() for each in columns), strict=True)
        return [
            StepRecord(run_id, step.label, _kind_of(step), step.nodes, thread, start, end)
            for step, thread, start, end in steps
            if end
        ] + [copy._replace(run_id=run_id) for copy in list(self.copies)]


def _kind_of(step: Step) -> str:
    return step.kind + ON_CPU * any(isinstance(each, PythonLaunch) for each in step.launches)
