"""One pass over a stream of batches, which its delegates see as one run."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from serrano_py.core.containers import tensors_in
from serrano_py.core.dtypes import read_only
from serrano_py.core.errors import SerranoError
from serrano_py.core.operator import Operator
from serrano_py.core.tensor import result_tensor
from serrano_py.distributed.remote import RemoteModel, check_open, on_loop
from serrano_py.distributed.workers import BatchResult
from serrano_py.models.maps.pipeline import Pipeline
from serrano_py.models.maps.sources import Source
from serrano_py.models.runner import Arrays
from serrano_py.runs.listeners import (
    BEGIN,
    END,
    FAIL,
    RUN_BEGIN,
    RUN_END,
    RUN_PROGRESS,
    Listener,
)
from serrano_py.runs.records import StepRecord
from serrano_py.runs.run import Run, logs_of

Result = TypeVar("Result")

#: A stream may have no end.
_MOST_RECORDS = 100_000


class BatchOperator(Operator):
    """What delegates are shown for one batch."""


class _Batch:
    def __init__(self, index: int) -> None:
        self.op = BatchOperator(operator_label=f"batch {index}")
        self.future: Future[tuple[BatchResult, float]] = Future()
        #: Those that have heard of its beginning, and not yet of an end.
        self.owed: list[Listener] = []


class _BatchLog:
    """The run's ledger. Its `expected` is 0 for as long as the number of batches is unknown."""

    share, iterations = 1.0, 0

    def __init__(self, expected: int) -> None:
        self.expected, self.taken, self.completed = expected, 0, 0
        self.kept: deque[StepRecord] = deque(maxlen=_MOST_RECORDS)

    @property
    def total(self) -> int:
        return max(self.expected, self.taken)

    @property
    def fraction(self) -> float:
        return self.completed / self.total if self.expected else 0.0

    def records(self, run_id: int) -> list[StepRecord]:
        return list(self.kept)


class ClusterMap(Pipeline[_Batch]):
    def __init__(
        self,
        client: Any,
        source: Source,
        listeners: Sequence[Listener],
        prepare: Callable[[], Coroutine[Any, Any, tuple[RemoteModel, int]]],
        draws: Iterator[int | None],
    ) -> None:
        """`prepare` gives the model on the cluster, and the depth of the source's window.

        `draws` gives each batch its position in the model's seeded random streams, if it has any.
        """
        super().__init__(source)
        self._client, self._listeners, self._prepare = client, listeners, prepare
        self._draws = draws
        self._run, self._log = Run(), _BatchLog(source.expected)
        logs_of(self._run).append(self._log)
        self._owed: list[Listener] = []

    async def _begin(self) -> None:
        for listener in self._listeners:
            self._owed.append(listener)
            await self._tell([listener], RUN_BEGIN, self._run)
        preparation = self._on_loop(self._prepare)
        while not preparation.done():
            await self._attend()
            await self._sleep()
        self._remote, self._source.window.depth = self._result(preparation)
        self._run.start = time.perf_counter()

    async def _send(self, feeds: Arrays) -> None:
        log = self._log
        self._sent.append(step := _Batch(log.taken))
        log.taken += 1
        for listener in self._listeners:
            step.owed.append(listener)
            await self._tell([listener], BEGIN[False], step.op)
        step.future = self._on_loop(self._remote.compute, feeds, next(self._draws))

    async def _take(self) -> Arrays:
        step, log = self._sent[0], self._log
        (outputs, seconds, thread), end = self._result(step.future)
        label, kind = step.op.operator_label, step.op._operator_kind
        log.kept.append(StepRecord(self._run.id, label, kind, (), thread, end - seconds, end))
        log.completed += 1
        if any(END[False] in listener.callbacks for listener in step.owed):
            # Delegates may keep what they are shown, and the caller may write to its own.
            tensors = [
                result_tensor(read_only(array.copy()), name)
                for name, y in outputs.items()
                for array in tensors_in(y)
            ]
            await self._tell(step.owed, END[False], step.op, tensors)
        self._sent.popleft()
        return outputs

    def _on_loop(
        self, function: Callable[..., Coroutine[Any, Any, Result]], *arguments: Any
    ) -> Future[Result]:
        future = on_loop(self._client, function, *arguments)
        future.add_done_callback(self._consumer.wake)
        return future

    def _result(self, future: Future[Result]) -> Result:
        if future.cancelled():
            raise SerranoError("The event loop of the Dask client has been shut down.")
        if future.exception():
            check_open(self._client)  # which says more than a broken connection's error
        return future.result()

    async def _attend(self) -> None:
        if self._is_exhausted:
            self._log.expected = self._log.taken
        await super()._attend()

    async def _sleep(self) -> None:
        check_open(self._client)
        await super()._sleep()

    async def _report_progress(self) -> None:
        await self._tell(list(self._listeners), RUN_PROGRESS, self._run)

    async def _end(self) -> None:
        """Stop what is under way, and make every callback that is still due, even if one raises."""
        run, errors = self._run, []
        for step in self._sent:
            step.future.cancel()
        run.end, run.error = time.perf_counter(), self._error
        owed: list[tuple[list[Listener], str, tuple[Any, ...]]]
        owed = [(step.owed, FAIL, (step.op, run.error)) for step in self._sent]
        owed += [(list(self._listeners), RUN_PROGRESS, (run,))] * (run.error is None)
        for listeners, name, arguments in [*owed, (self._owed, RUN_END, (run,))]:
            while listeners:
                try:
                    await self._tell(listeners, name, *arguments)
                except BaseException as error:
                    errors.append(error)
                    run.error = run.error or error
        for failure in errors:
            if failure is run.error or not isinstance(failure, Exception):  # a cancellation, say
                raise failure

    async def _tell(self, listeners: list[Listener], name: str, *arguments: Any) -> None:
        """Takes each out of `listeners` as it is told, so that after an error the rest remain."""
        while listeners:
            if callback := listeners.pop(0).callbacks.get(name):
                shielded = name in (END[False], FAIL, RUN_END)
                await self._consumer.call(callback, *arguments, shielded=shielded)
