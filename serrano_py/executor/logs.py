"""How far a plan's run has come, and when each of its steps began and ended."""

from __future__ import annotations

import numpy as np

from serrano_py.core.dtypes import Array
from serrano_py.executor.schedule import Schedule
from serrano_py.jit.abi import TaskState
from serrano_py.plan.plan import BoundPlan
from serrano_py.plan.steps import PythonLaunch, Step
from serrano_py.runs.run import AWAITED, ON_CPU, StepRecord

TASK_STATE = np.dtype(TaskState)


class PlanLog:
    """Reads `tasks`, the counters that the walker keeps anyway, while they are being written."""

    def __init__(self, bound: BoundPlan, schedule: Schedule, tasks: Array, share: float) -> None:
        self._bound, self._schedule, self.tasks, self.share = bound, schedule, tasks, share
        #: Copies to and from a GPU, which are recorded like steps and not counted as such.
        self.copies: list[StepRecord] = []

    @property
    def total(self) -> int:
        return len(self._bound.plan.steps)

    @property
    def completed(self) -> int:
        return int(np.count_nonzero(self.tasks["end"][self._schedule.ends]))

    @property
    def fraction(self) -> float:
        launches = self.tasks[self._schedule.launches]
        done = launches["done"] / np.maximum(launches["tiles"], 1)
        return float(done @ np.array(self._bound.costs, float) / max(self._bound.cost, 1))

    def records(self, run_id: int) -> list[StepRecord]:
        ends = self.tasks["end"][self._schedule.ends].tolist()  # first, so that each has its start
        firsts = self.tasks[self._schedule.starts]
        sharers = np.maximum(self.tasks["sharers"][self._schedule.ends], 1).tolist()
        threads = firsts["thread"].view(np.uint64)
        threads[self._schedule.awaited_steps] = AWAITED
        columns = threads.tolist(), firsts["start"].tolist(), ends, sharers
        return [
            StepRecord(run_id, s.label, self._kind(s), s.nodes, by, start / 1e9, end / 1e9, batch)
            for s, by, start, end, batch in zip(self._bound.plan.steps, *columns, strict=True)
            if end
        ] + [copy._replace(run_id=run_id) for copy in list(self.copies)]

    def _kind(self, step: Step) -> str:
        if self._bound.plan.backend.queue is None:
            return step.kind
        return step.kind + ON_CPU * any(isinstance(each, PythonLaunch) for each in step.launches)
