"""A plan's run on a device that has a command queue and a memory of its own, such as a GPU.

One thread submits the plan's launches in order, and sleeps while the device works. The queue is
drained before each Python task, so a run that waits in one has nothing in flight on the device.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from serrano_py.core.device_arrays import Data, DeviceArray, on_host
from serrano_py.core.dtypes import Array
from serrano_py.executor.plan_run import PlanRun
from serrano_py.plan.steps import Home, PythonLaunch, View
from serrano_py.pool.threads import blocking
from serrano_py.runs.records import TO_CPU, TO_GPU, StepRecord


class QueueRun(PlanRun):
    """`_late` holds the values that only Python's steps read and write, by base."""

    async def compute(self, constants: list[Any], run_inline: bool) -> None:
        run, plan = self._run, self._bound.plan
        if not (run_inline or run.on_pool):
            await run.to_pool()
        assert plan.backend.queue is not None
        self._queue = plan.backend.queue(self._bound, run.check)
        try:
            await self._hand_over(constants)
        except GeneratorExit:
            raise
        except BaseException as error:
            run.stop(error)
        finally:
            try:
                self._queue.close()
            except Exception as error:
                run.stop(error)
        if run.stopped:
            await self._unwind()

    async def _hand_over(self, constants: list[Any]) -> None:
        plan, queue, values = self._bound.plan, self._queue, self._values
        feeds = [values[symbol] for symbol in plan.feeds]
        self._late: dict[int, Data] = dict(enumerate(feeds, 1))
        # Results go where the caller's feeds came from, but a state's stay on the device.
        results_stay = any(
            isinstance(value, DeviceArray) for x, value in values.items() if x not in plan.carried
        )
        staying = [
            v.buffer.base for y, v in plan.results.items() if results_stay or y in plan.carried
        ]
        with self._copying(TO_GPU, "feeds", any(not isinstance(x, DeviceArray) for x in feeds)):
            queue.load(feeds, constants, staying)
        for stretch in self.schedule.stretches:
            if isinstance(stretch, range):
                self._submit(stretch)
                continue
            self._step = self.schedule.actions[stretch].step
            began = time.perf_counter()
            await self._perform(stretch)
            if isinstance(self.schedule.actions[stretch].work, PythonLaunch):
                self._stamp_python(stretch, began)
        self._run.check()
        with self._copying(TO_CPU, "results", not results_stay):
            for symbol, view in plan.results.items():
                late = self._late[view.buffer.base] if view.buffer.home is Home.LATE else None
                values[symbol] = queue.result(view, late)

    def _submit(self, launches: range) -> None:
        self._run.check()
        bound, stamp = self._bound, None if self._log is None else self._stamp
        is_long = (
            sum(bound.costs[launches.start : launches.stop]) > bound.plan.backend.inline_threshold
        )
        with blocking() if is_long else contextlib.nullcontext():
            failure = self._queue.submit(launches, stamp, not self.schedule.has_edges)
        if failure is not None:
            task = self.schedule.launches[failure.launch]
            raise self._error(failure.fault, task, failure.bad_index, failure.bad_length)

    def _stamp(self, first: int, times: Sequence[float]) -> None:
        """Write in the log what the walker would, for launches that ran one after another."""
        assert self._log is not None
        tallies, nanoseconds = self._log.tallies, np.multiply(times, 1e9).astype(np.int64)
        tasks = self.schedule.launches[first : first + len(times) - 1]
        is_first = tallies["rounds"][tasks] == 0
        tallies["thread"].view(np.uint64)[tasks[is_first]] = threading.get_ident()
        tallies["start"][tasks[is_first]] = nanoseconds[:-1][is_first]
        tallies["busy"][tasks] += np.diff(nanoseconds)
        tallies["end"][tasks] = nanoseconds[1:]
        tallies["rounds"][tasks] += 1

    def _stamp_python(self, task: int, start: float) -> None:
        """A step on the CPU takes the time between its copies."""
        if self._log is not None:
            own = [*itertools.takewhile(lambda c: c.start >= start, reversed(self._log.copies))]
            start = max([start, *(copy.end for copy in own if copy.kind == TO_CPU)])
            end = min([time.perf_counter(), *(copy.start for copy in own if copy.kind == TO_GPU)])
            self._stamp(int(np.searchsorted(self.schedule.launches, task)), [start, end])

    def _read(self, view: View) -> Array:
        if view.buffer.home is Home.LATE:
            late = self._late[view.buffer.base]
            with self._copying(TO_CPU, self._step.label, isinstance(late, DeviceArray)):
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
        elif isinstance(array, DeviceArray):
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
        if crosses and self._log is not None:
            end, thread = time.perf_counter(), threading.get_ident()
            self._log.copies.append(StepRecord(0, label, kind, (), thread, start, end))
