"""One pass over a stream of batches, which its delegates see as one run."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from serrano_py.core.containers import tensors_in
from serrano_py.core.dtypes import read_only
from serrano_py.core.errors import SerranoError
from serrano_py.core.operator import Operator
from serrano_py.core.tensor import Tensor
from serrano_py.distributed.callers import Caller
from serrano_py.distributed.remote import RemoteModel, check_open, on_loop
from serrano_py.distributed.sources import Source
from serrano_py.distributed.workers import BatchResult
from serrano_py.models.model import Arrays
from serrano_py.runs.active import PROGRESS_INTERVAL
from serrano_py.runs.listeners import (
    BEGIN,
    END,
    FAIL,
    RUN_BEGIN,
    RUN_END,
    RUN_PROGRESS,
    Listener,
)
from serrano_py.runs.run import Run, StepRecord, logs_of

Result = TypeVar("Result")

#: A stream may have no end.
_MOST_RECORDS = 100_000
#: Seconds for a read that is under way to end, so that its source can be used again after the map.
_PATIENCE = 0.25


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

    share = 1.0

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


class Map:
    def __init__(
        self,
        client: Any,
        caller: Caller,
        source: Source,
        listeners: Sequence[Listener],
        expected: int,
    ) -> None:
        self._client, self._caller, self._listeners = client, caller, listeners
        self._source = source
        self._run, self._log = Run(), _BatchLog(expected)
        logs_of(self._run).append(self._log)
        #: The batches that have been asked of the source, and those that have been sent.
        self._reads: deque[Future[Arrays]] = deque()
        self._steps: deque[_Batch] = deque()
        self._owed: list[Listener] = []
        self._exhausted = False
        #: What reading a batch raised. It waits its turn, so that no earlier result is lost.
        self._source_error: BaseException | None = None
        self._reported = time.perf_counter()

    async def results(
        self, prepare: Callable[[], Coroutine[Any, Any, tuple[RemoteModel, int]]]
    ) -> AsyncGenerator[Arrays, None]:
        self._source.start()
        try:
            for listener in self._listeners:
                self._owed.append(listener)
                await self._tell([listener], RUN_BEGIN, self._run)
            remote, in_flight = await self._result(on_loop(self._client, prepare))
            self._run.start = time.perf_counter()
            while await self._send_until_result(remote, in_flight):
                yield await self._next_result()
            if self._source_error is not None:
                raise self._source_error
        except GeneratorExit:
            if self._steps or self._source_error or not self._exhausted:
                self._run.error = CancelledError("The loop over the results was left.")
            raise
        except BaseException as error:
            self._run.error = error
            raise
        finally:
            try:
                await self._end()
            finally:
                await self._stop_reading()

    async def _send_until_result(self, remote: RemoteModel, in_flight: int) -> bool:
        """Send batches as they come, until the oldest is done. False if there are no more."""
        reads, steps, source = self._reads, self._steps, self._source
        while True:
            while not self._exhausted and len(reads) + len(steps) < in_flight:
                reads.append(source.read())
            await self._caller.checkpoint()  # results that are all ready must not starve the loop
            has_ended = source.ended.done()  # first, since it may answer a last read and then end
            while reads and reads[0].done():
                await self._send(remote, reads.popleft().result())
            if has_ended:
                self._exhausted, self._source_error = True, source.ended.exception()
                self._log.expected = self._log.taken
                reads.clear()
            if steps and steps[0].future.done():
                return True
            awaited: list[Future[Any]] = [steps[0].future] if steps else []
            awaited += [reads[0], source.ended] if reads else []
            if not awaited:
                return False
            await self._wait(awaited)

    async def _send(self, remote: RemoteModel, feeds: Arrays) -> None:
        log = self._log
        self._steps.append(step := _Batch(log.taken))
        log.taken += 1
        for listener in self._listeners:
            step.owed.append(listener)
            await self._tell([listener], BEGIN[False], step.op)
        step.future = on_loop(self._client, remote.compute, feeds)

    async def _next_result(self) -> Arrays:
        step, log = self._steps[0], self._log
        (outputs, seconds, thread), end = await self._result(step.future)
        label, kind = step.op.operator_label, step.op._operator_kind
        log.kept.append(StepRecord(self._run.id, label, kind, (), thread, end - seconds, end))
        log.completed += 1
        if any(END[False] in listener.callbacks for listener in step.owed):
            # Delegates may keep what they are shown, and the caller may write to its own.
            tensors = [
                Tensor(read_only(array.copy()), name)
                for name, y in outputs.items()
                for array in tensors_in(y)
            ]
            await self._tell(step.owed, END[False], step.op, tensors)
        self._steps.popleft()
        return outputs

    async def _result(self, future: Future[Result]) -> Result:
        while not future.done():
            await self._wait([future])
        await self._report_progress()
        if future.cancelled():
            raise SerranoError("The event loop of the Dask client has been shut down.")
        if future.exception():
            check_open(self._client)  # which says more than a broken connection's error
        return future.result()

    async def _wait(self, futures: Sequence[Future[Any]]) -> None:
        await self._report_progress()
        check_open(self._client)
        await self._caller.wait(futures, PROGRESS_INTERVAL)

    async def _report_progress(self) -> None:
        if time.perf_counter() - self._reported >= PROGRESS_INTERVAL:
            self._reported = time.perf_counter()
            await self._tell(list(self._listeners), RUN_PROGRESS, self._run)

    async def _stop_reading(self) -> None:
        self._source.stop()
        is_cancelled = not isinstance(self._run.error, Exception | None)
        try:
            if not (is_cancelled or self._source.ended.done()):
                await self._caller.wait([self._source.ended], _PATIENCE)
        finally:
            await self._source.interrupt()

    async def _end(self) -> None:
        """Stop what is under way, and pay every callback that is owed, even if one raises."""
        run, errors = self._run, []
        for step in self._steps:
            step.future.cancel()
        run.end = time.perf_counter()
        owed: list[tuple[list[Listener], str, tuple[Any, ...]]]
        owed = [(step.owed, FAIL, (step.op, run.error)) for step in self._steps]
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
                await self._caller.call(callback, *arguments, shielded=shielded)
