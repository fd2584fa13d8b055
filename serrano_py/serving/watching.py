"""An operator's call as its delegates see it: one step, however many kernels it takes."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Any, Self, TypeVar

from serrano_py.core.protocols import ComputableOperator
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.dispatch import StepCallbacks
from serrano_py.runs.listeners import Listener
from serrano_py.runs.records import AWAITED, ON_CPU, TO_CPU, TO_GPU, StepRecord, parts_of
from serrano_py.runs.run import StepLog

Results = TypeVar("Results")


class OperatorLog:
    total = 1

    def __init__(self, label: str, kind: str, share: float) -> None:
        self._label, self._kind, self.share = label, kind, share
        #: The logs of the plans that it runs.
        self.parts: list[StepLog] = []
        self.thread, self.start, self.end = 0, 0.0, 0.0

    @property
    def completed(self) -> int:
        return int(bool(self.end))

    @property
    def fraction(self) -> float:
        return 1.0 if self.end else sum(part.share * part.fraction for part in self.parts)

    @property
    def iterations(self) -> int:
        return sum(part.iterations for part in self.parts)

    def records(self, run_id: int) -> list[StepRecord]:
        label = self._label
        parts = [record for part in self.parts for record in part.records(run_id)]
        kind = self._kind + ON_CPU * any(part.kind.endswith(ON_CPU) for part in parts)
        thread = self.thread if all(part.thread != AWAITED for part in parts) else AWAITED
        record = StepRecord(run_id, label, kind, (label,), thread, self.start, self.end)
        if steps := [part for part in parts if part.kind not in (TO_CPU, TO_GPU)]:
            work = [each for step in steps for each in parts_of(step)]
            record = record._replace(busy=sum(step.busy for step in steps), _parts=work)
        copies = [part._replace(label=label) for part in parts if part.kind in (TO_CPU, TO_GPU)]
        return [record, *copies] * self.completed


class WatchedStep:
    """Leaving its block by an exception stops the run, and tells the delegates of the failure."""

    def __init__(
        self,
        run: ActiveRun,
        listeners: Sequence[Listener],
        op: ComputableOperator,
        gradients: bool,
        log: OperatorLog,
    ) -> None:
        self._run, self._log = run, log
        self._callbacks = StepCallbacks(run, listeners, op, gradients)

    async def begin(self) -> None:
        await self._callbacks.begin()
        self._log.thread, self._log.start = threading.get_ident(), time.perf_counter()

    async def end(self, results: Results) -> Results:
        self._log.end = time.perf_counter()
        await self._callbacks.end(lambda: results)
        return results

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None and not isinstance(error, GeneratorExit):
            self._run.stop(error)
            await self._callbacks.fail()
