"""How far a plan's run has come, and where its time went, also inside loops and branches.

The walker keeps totals for each task in a ledger (`codegen/ledger.py`), which is read here while
it is being written. The body of a native loop is among the plan's own tasks. A body that Python
interprets has plans of its own, and all the passes through one of those write to one ledger.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from serrano_py.codegen.abi import TaskState
from serrano_py.codegen.ledger import Ledger, Part, Tally
from serrano_py.core.dtypes import Array
from serrano_py.executor.schedule import NativeLoop, Schedule, StepTasks
from serrano_py.executor.task_times import PartsIn, TaskTimes
from serrano_py.graph.bodies import Body
from serrano_py.graph.loops import LoopOperator
from serrano_py.plan.plan import BoundPlan
from serrano_py.plan.steps import PythonLaunch, Step
from serrano_py.runs.records import (
    AWAITED,
    ON_CPU,
    TO_CPU,
    TO_GPU,
    StepRecord,
    ThreadPart,
    combined,
    including,
)
from serrano_py.runs.run import StepLog

TASK_STATE, _TALLY, _PART = np.dtype(TaskState), np.dtype(Tally), np.dtype(Part)
#: Threads beside the pool's that may work on a task: the caller's, and stand-ins. The time of any
#: more is counted, but is missing from timelines.
_OTHER_THREADS = 3


class PlanLog:
    """The passes through one plan: a run's only one, or one for each iteration of a loop."""

    #: The counters of the latest pass, if the walker does it.
    tasks: Array | None = None
    _busy = 0

    def __init__(self, bound: BoundPlan, schedule: Schedule, workers: int, share: float) -> None:
        self._bound, self._schedule, self.share, self._passes = bound, schedule, share, 1
        self._workers, count = workers, len(schedule.actions)
        self.tallies = np.zeros(count, _TALLY)
        self._parts = np.empty(count * (workers + _OTHER_THREADS), _PART)
        self._first_part = start = self._parts.ctypes.data
        self._ledger = Ledger(self.tallies.ctypes.data, start, start + self._parts.nbytes)
        self.address = ctypes.addressof(self._ledger)
        #: The logs of the branches and loops that Python interprets, by task.
        self.interpreted: dict[int, InterpreterLog] = {}
        #: Copies to and from a GPU, which are recorded like steps and not counted as such.
        self.copies: list[StepRecord] = []

    def repeat(self, bound: BoundPlan, share: float) -> None:
        """Another pass begins."""
        self._bound, self.share, self.tasks, self._passes = bound, share, None, self._passes + 1
        if self.copies:
            self.copies = _one_of_each(self.copies)

    @property
    def is_inline_repeat(self) -> bool:
        """Whether the latest pass needed no new plan, and never left the thread that began it."""
        backend, schedule = self._bound.plan.backend, self._schedule
        may_wait = (
            backend.queue or schedule.interprets or schedule.awaited_steps or schedule.has_edges
        )
        return self._passes > 1 and self._bound.cost < backend.inline_threshold and not may_wait

    def new_busy_time(self) -> float:
        """The seconds in its tasks since this was last asked."""
        before, self._busy = self._busy, sum(self.tallies["busy"].tolist())
        return float(self._busy - before) / 1e9

    def interpreter(self, task: int, launch: PythonLaunch) -> InterpreterLog:
        if task not in self.interpreted:
            self.interpreted[task] = InterpreterLog(launch, self._workers)
        return self.interpreted[task]

    @property
    def total(self) -> int:
        return len(self._bound.plan.steps)

    @property
    def completed(self) -> int:
        return int(np.count_nonzero(self.tallies["end"][self._schedule.ends]))

    @property
    def iterations(self) -> int:
        has_loops = self.interpreted or self._schedule.loops
        return self._iterations_in(self._schedule.nest) if has_loops else 0

    def _iterations_in(self, nest: Sequence[int | NativeLoop]) -> int:
        count = 0
        for each in nest:
            if not isinstance(each, NativeLoop):
                count += self.interpreted[each].iterations if each in self.interpreted else 0
            elif each.is_conditional:
                count += int(self.tallies["iterations"][each.head])
            else:
                count += self._iterations_in(each.nest)
        return count

    def _snapshot(self) -> Array:
        """One copy of bytes, so that all of its fields are of nearly the same moment."""
        return self.tallies.view(np.uint8).copy().view(_TALLY)

    # Progress. A task's is the number of its passes that are done, with a fraction for the last.

    @property
    def fraction(self) -> float:
        tasks, tallies = self.tasks, self._snapshot()
        progress = tallies["rounds"].astype(float)
        if tasks is not None:
            counters = tasks[: len(progress)].copy()
            progress += counters["done"] / np.maximum(counters["tiles"], 1) % 1
        for task, log in list(self.interpreted.items()):
            progress[task] += log.fraction
        return self._fraction_of(self._schedule.nest, self._passes - 1, progress, tallies)

    def _fraction_of(
        self, nest: Sequence[int | NativeLoop], earlier: int, progress: Array, tallies: Array
    ) -> float:
        """How much of a plan or a body is done, in the pass that follows `earlier` ones."""
        done = total = 0.0
        for each in nest:
            task = each.exit if isinstance(each, NativeLoop) else each
            passes = float(progress[task])
            if isinstance(each, NativeLoop):
                head = tallies[each.head]
                iterations, begun, limit = (int(head[x]) for x in ("iterations", "begun", "limit"))
                if begun:
                    last = self._fraction_of(each.nest, iterations - 1, progress, tallies)
                    passes += (begun - 1 + last) / limit
            effort = self._bound.value(self._schedule.efforts[task])
            done, total = done + effort * min(max(passes - earlier, 0), 1), total + effort
        return done / max(total, 1)

    # Records.

    def records(self, run_id: int) -> list[StepRecord]:
        times = self._times()
        found = list(self._records_of(self._schedule.steps, times, run_id))
        copies = list(self.copies) if self._passes == 1 else _one_of_each(list(self.copies))
        return found + [copy._replace(run_id=run_id) for copy in copies]

    def _times(self) -> TaskTimes:
        tallies = self._snapshot()
        used = self._parts.view(np.uint8)[: self._ledger.free - self._first_part]
        times = TaskTimes(tallies, used.copy().view(_PART))
        if self.tasks is not None:
            times.sharers = np.maximum(self.tasks["sharers"], 1).tolist()
        for loop in self._schedule.loops:
            times.share_out(loop, tallies["sampled"][loop.head : loop.exit].tolist())
        for task, log in list(self.interpreted.items()):
            times.parts[task] = log.parts
            times.busy[task] = sum(part.busy for part in times.parts[task])
        return times

    def _records_of(
        self, steps: Sequence[StepTasks], times: TaskTimes, run_id: int
    ) -> Iterator[StepRecord]:
        """Those that have ended at least once. A loop's body is there before the loop has ended."""
        for step, tasks, bodies in steps:
            hidden: list[StepRecord] = []
            for head, body in bodies:
                if self.tallies["iterations"][head]:
                    yield from self._records_of(body, times, run_id)
            for task in tasks if self.interpreted else ():
                if log := self.interpreted.get(task):
                    for inner in log.records(run_id):
                        if log.shows_bodies or inner.kind in (TO_CPU, TO_GPU):
                            yield inner
                        else:
                            hidden.append(inner)
            first, last = tasks[0], tasks[-1]
            if times.end[last]:
                record = StepRecord(
                    run_id,
                    step.label,
                    self._kind(step),
                    step.nodes,
                    AWAITED if step.awaits else times.thread[first],
                    times.start[first],
                    times.end[last],
                    times.sharers[last],
                    busy=sum(map(times.busy.__getitem__, tasks)),
                    _parts=PartsIn(times, tasks),
                )
                yield including(record, hidden) if hidden else record

    def _kind(self, step: Step) -> str:
        if self._bound.plan.backend.queue is None:
            return step.kind
        return step.kind + ON_CPU * any(isinstance(each, PythonLaunch) for each in step.launches)


class InterpreterLog:
    """A branch or a loop that Python interprets, over all the times that its run comes to it."""

    def __init__(self, launch: PythonLaunch, workers: int) -> None:
        self.shows_bodies, self._workers = launch.shows_bodies, workers
        self._is_conditional = isinstance(launch.operator, LoopOperator)
        self._logs: dict[tuple[Body, Schedule], PlanLog] = {}
        self._begun = 0
        #: The iterations that have ended, of how many, and the logs of the one under way. It is
        #: replaced as a whole, since another thread reads it.
        self._position: tuple[int, int, list[PlanLog]] = (0, 1, [])
        self._parts: dict[int, ThreadPart] = {}

    def begin_iteration(self, body: Body, ended: int, limit: int) -> None:
        self._body, self._begun, self._position = body, self._begun + 1, (ended, limit, [])

    def end(self) -> None:
        self._position = (0, 1, [])

    def log_for(self, bound: BoundPlan, schedule: Schedule, share: float) -> PlanLog:
        """The log for a segment of the iteration under way."""
        key = self._body, schedule
        if log := self._logs.get(key):
            log.repeat(bound, share)
        else:
            log = self._logs[key] = PlanLog(bound, schedule, self._workers, share)
        self._position[2].append(log)
        return log

    def end_iteration(self, start: float) -> None:
        """Starting a short body may take longer than its steps do, and is the loop's own work.

        For any other, the time since `start` may include waiting for a thread or compiling.
        """
        logs = self._position[2]
        in_steps = sum(log.new_busy_time() for log in logs)
        if all(log.is_inline_repeat for log in logs):
            self.note_work(start + in_steps)

    def note_work(self, start: float) -> None:
        """This thread has been interpreting since `start`."""
        thread, end = threading.get_ident(), time.perf_counter()
        _, first, _, busy = self._parts.get(thread) or (thread, start, end, 0.0)
        self._parts[thread] = ThreadPart(thread, first, end, busy + end - start)

    @property
    def parts(self) -> list[ThreadPart]:
        return list(self._parts.values())

    @property
    def fraction(self) -> float:
        ended, limit, logs = self._position
        return (ended + sum(log.share * log.fraction for log in logs)) / limit

    @property
    def iterations(self) -> int:
        if self._is_conditional:
            return self._begun
        return sum(log.iterations for log in list(self._logs.values()))

    def records(self, run_id: int) -> list[StepRecord]:
        """A body whose shapes change may have several plans. Their like steps are one record."""
        groups: dict[Any, list[StepRecord]] = {}
        for (body, _), log in list(self._logs.items()):
            seen = Counter[Any]()
            for record in log.records(run_id):
                name = body, record.label, record.kind
                groups.setdefault((name, seen[name]), []).append(record)
                seen[name] += 1
        return [*map(combined, groups.values())]


def _one_of_each(copies: Iterable[StepRecord]) -> list[StepRecord]:
    groups: dict[tuple[str, str], list[StepRecord]] = {}
    for copy in copies:
        groups.setdefault((copy.label, copy.kind), []).append(copy)
    return [*map(combined, groups.values())]


def add_log(
    logs: list[StepLog] | InterpreterLog,
    bound: BoundPlan,
    schedule: Schedule,
    workers: int,
    share: float,
) -> PlanLog:
    """A log for a pass that is this `share` of a run's work, or of an iteration's."""
    if isinstance(logs, InterpreterLog):
        return logs.log_for(bound, schedule, share)
    logs.append(log := PlanLog(bound, schedule, workers, share))
    return log
