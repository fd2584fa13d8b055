"""One pass over a stream of batches, which its delegates see as one run."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from serrano_py.core import inference
from serrano_py.core.dtypes import read_only
from serrano_py.core.errors import InputError, SerranoError
from serrano_py.core.operator import Operator
from serrano_py.core.tensor import Tensor, as_array
from serrano_py.distributed.callers import EXHAUSTED, Awaiting, Blocking
from serrano_py.distributed.remote import RemoteModel, check_open, on_loop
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
        self, client: Any, caller: Blocking | Awaiting, listeners: Sequence[Listener], expected: int
    ) -> None:
        self._client, self._caller, self._listeners = client, caller, listeners
        self._run, self._log = Run(), _BatchLog(expected)
        logs_of(self._run).append(self._log)
        self._steps: deque[_Batch] = deque()
        self._owed: list[Listener] = []
        self._exhausted = False
        #: What taking a batch raised. It waits its turn, so that no earlier result is lost.
        self._bad_batch: Exception | None = None
        self._reported = time.perf_counter()

    async def results(
        self, prepare: Callable[[], Coroutine[Any, Any, tuple[RemoteModel, int]]]
    ) -> AsyncGenerator[Arrays, None]:
        try:
            for listener in self._listeners:
                self._owed.append(listener)
                await self._tell([listener], RUN_BEGIN, self._run)
            remote, in_flight = await self._result(on_loop(self._client, prepare))
            self._run.start = time.perf_counter()
            while await self._fill(remote, in_flight):
                yield await self._next_result()
            if self._bad_batch is not None:
                raise self._bad_batch
        except GeneratorExit:
            if self._steps or self._bad_batch or not self._exhausted:
                self._run.error = CancelledError("The loop over the results was left.")
            raise
        except BaseException as error:
            self._run.error = error
            raise
        finally:
            await self._end()

    async def _fill(self, remote: RemoteModel, in_flight: int) -> bool:
        """Send batches while there is room. Returns whether any is under way."""
        log = self._log
        while not self._exhausted and len(self._steps) < in_flight:
            if (feeds := await self._take()) is None:
                self._exhausted, log.expected = True, log.taken
                break
            self._steps.append(step := _Batch(log.taken))
            log.taken += 1
            for listener in self._listeners:
                step.owed.append(listener)
                await self._tell([listener], BEGIN[False], step.op)
            step.future = on_loop(self._client, remote.compute, feeds)
        return bool(self._steps)

    async def _take(self) -> Arrays | None:
        try:
            batch = await self._caller.take()
            return None if batch is EXHAUSTED else _copied(batch)
        except Exception as error:
            self._bad_batch = error
            return None

    async def _next_result(self) -> Arrays:
        step, log = self._steps[0], self._log
        (outputs, seconds, thread), end = await self._result(step.future)
        label, kind = step.op.operator_label, step.op._operator_kind
        log.kept.append(StepRecord(self._run.id, label, kind, (), thread, end - seconds, end))
        log.completed += 1
        if any(END[False] in listener.callbacks for listener in step.owed):
            # Delegates may keep what they are shown, and the caller may write to its own.
            tensors = [Tensor(read_only(y.copy()), name) for name, y in outputs.items()]
            await self._tell(step.owed, END[False], step.op, tensors)
        self._steps.popleft()
        return outputs

    async def _result(self, future: Future[Result]) -> Result:
        while True:
            if time.perf_counter() - self._reported >= PROGRESS_INTERVAL:
                self._reported = time.perf_counter()
                await self._tell(list(self._listeners), RUN_PROGRESS, self._run)
            if future.cancelled():
                raise SerranoError("The event loop of the Dask client has been shut down.")
            if not future.done() or future.exception():
                check_open(self._client)  # which says more than a broken connection's error
            if future.done():
                return future.result()
            await self._caller.wait(future)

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


def _copied(batch: Any) -> Arrays:
    """It is sent a moment later, by when its source may have reused the memory."""
    if not isinstance(batch, Mapping):
        raise InputError(f"A batch is a dictionary of feeds, not a {type(batch).__name__}.")
    feeds = {}
    for name, value in batch.items():
        with inference.blaming(f"Input {name!r}"):
            feeds[name] = as_array(value).copy()
    return feeds
