"""A map on the model's own scheduler, in which each request is an ordinary run."""

from __future__ import annotations

import contextlib
import functools
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

from serrano_py.core.cancellation import Stopped
from serrano_py.core.delegation import Delegates
from serrano_py.core.tensor import as_data
from serrano_py.models.calls import Call
from serrano_py.models.maps.consumers import Awaiting, Blocking, Consumer, spawn
from serrano_py.models.maps.copies import copier
from serrano_py.models.maps.pipeline import Pipeline
from serrano_py.models.maps.sources import source_of
from serrano_py.models.maps.windows import BudgetedWindow
from serrano_py.models.requests import depends_on_order
from serrano_py.models.runner import Runner
from serrano_py.pool.batching import runs_to_fill
from serrano_py.pool.threads import Job, current_pool
from serrano_py.runs.active import ActiveRun, Caller
from serrano_py.runs.awaiting import run_awaiting
from serrano_py.runs.blocking import refuse_async
from serrano_py.runs.listeners import CountsRuns


class _Request(NamedTuple):
    run: ActiveRun
    future: Future[Any]


class _LocalMap(Pipeline[_Request]):
    def __init__(
        self,
        consumer: Consumer,
        runner: Runner,
        requests: Any,
        outputs: tuple[str, ...] | None,
        delegate: Delegates,
    ) -> None:
        self._runner, self._outputs, self._delegate = runner, outputs, delegate
        #: A run like those to come, which is never started. Making it checks the delegates.
        self._sample = sample = runner.new_run(delegate)
        depth = runs_to_fill(sample.admission.workers)
        # With a depth of 1 a request starts only when the loop asks for its result. So what runs
        # assign or draw is as in a plain loop, even if that is left or a request fails.
        self._window = BudgetedWindow(1 if depends_on_order(runner.graph, outputs) else depth)
        super().__init__(
            source_of(requests, copier(runner, outputs, as_data), self._window, consumer)
        )
        #: The runs that have not ended, oldest first. Any thread may remove one.
        self._running: dict[ActiveRun, None] = {}
        self._counters: list[CountsRuns] = []
        self._has_sent = self._has_failed = False

    @abstractmethod
    def _start(self, request: _Request, work: Any, *arguments: Any) -> None:
        """Start `work(request.run, *arguments)`, and leave its outcome in the future."""

    async def _begin(self) -> None:
        for listener in self._sample.listeners:
            if isinstance(counter := listener.delegate, CountsRuns):
                counter._map_will_begin(self._source.expected)
                self._counters.append(counter)

    @property
    def _may_send(self) -> bool:
        if self._has_failed:  # no later result will be wanted
            return False
        admission = self._sample.admission
        if admission.max_pending is None or not self._running:
            return True
        # Reading ahead is optional, so it leaves half of `max_pending` to other callers.
        return max(len(self._running), admission.pending) < admission.max_pending // 2

    async def _send(self, feeds: dict[str, Any]) -> None:
        run, future = request = _Request(self._runner.new_run(self._delegate), Future())
        # As with a stream of tokens, overload may refuse a map only before it has begun.
        run.is_continuation, self._has_sent = self._has_sent, True
        self._sent.append(request)
        self._running[run] = None
        future.add_done_callback(functools.partial(self._did_end, run))
        self._start(request, self._runner.compute, Call(feeds, self._outputs))

    def _did_end(self, run: ActiveRun, future: Future[Any]) -> None:
        if future.exception() is not None:
            self._has_failed = True
        del self._running[run]
        self._consumer.wake()

    async def _take(self) -> dict[str, Any]:
        outputs: dict[str, Any] = self._sent.popleft().future.result()[0]
        self._window.measure(outputs)
        return outputs

    async def _end(self) -> None:
        # The latest first, or each run that ends would let a queued one start.
        for run in reversed(list(self._running)):
            run.stop(CancelledError("The map has ended."))
        try:
            await self._consumer.outlast(self._is_busy)
        finally:
            self._sent.clear()  # an error's traceback keeps the map
            for counter in self._counters:
                counter._map_did_end(self._source.expected, is_complete=self._error is None)

    def _is_busy(self) -> bool:
        return bool(self._running)


class AwaitingMap(_LocalMap):
    """Each request is awaited by a task of its own, as if it were a call of `run_async`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(Awaiting(), *arguments)
        #: Keeps the tasks, which asyncio holds only weakly.
        self._tasks: dict[ActiveRun, Job] = {}

    def _start(self, request: _Request, work: Any, *arguments: Any) -> None:
        run, future = request

        async def compute() -> None:
            with _failing(future):
                future.set_result(await run_awaiting(run, work, *arguments))

        def did_leave() -> None:
            del self._tasks[run]
            if not future.done():  # a loop that closes cancels tasks that have not begun
                future.set_exception(CancelledError("The event loop was closed."))

        self._tasks[run] = spawn(compute, did_leave)

    async def _report_progress(self) -> None:
        """Each task reports its own run's."""


class BlockingMap(_LocalMap):
    """The runs' work goes on without the consumer, but their `run_*` callbacks wait for it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(Blocking(), *arguments)
        refuse_async(self._sample)
        self._jobs: deque[Job] = deque()
        self._interruption: BaseException | None = None

    async def _begin(self) -> None:
        self._pool, self._thread = self._sample.admission.pool, threading.get_ident()
        await super()._begin()

    def _start(self, request: _Request, work: Any, *arguments: Any) -> None:
        # Only during this call is the thread free to plan, or to do a short run itself. Later it
        # may be in the body of the user's loop, for any length of time.
        caller = _SharedCaller(self, request)
        caller.free_thread = threading.get_ident()
        request.run.start(caller, work, arguments)
        caller.free_thread = None

    def post(self, job: Job) -> None:
        self._jobs.append(job)
        self._consumer.wake()

    def _did_end(self, run: ActiveRun, future: Future[Any]) -> None:
        if isinstance(error := future.exception(), KeyboardInterrupt):
            self._interruption = error  # it landed in a delegate or a compile, and cannot wait
        super()._did_end(run, future)

    async def _attend(self) -> None:
        self._do_jobs()
        await super()._attend()
        if self._interruption is not None:
            raise self._interruption
        if (parent := self._sample.parent) is not None and parent.stopped:
            raise Stopped  # the map is in an operator or a delegate, whose run has been cancelled

    async def _report_progress(self) -> None:
        for run in list(self._running):
            run.report_progress()

    def _is_busy(self) -> bool:
        self._do_jobs()
        return bool(self._running)

    def _do_jobs(self) -> None:
        while self._jobs:
            self._jobs.popleft()()

    async def _end(self) -> None:
        # A forked child has a new pool, and the runs that it inherited go on only in its parent.
        if self._pool is not self._sample.admission.pool:
            return
        # The garbage collector may close a forgotten map in the middle of one of the map's own
        # runs, on a pool's thread. Waiting would never end there, so the runs are left to finish.
        if current_pool() is not None and threading.get_ident() != self._thread:
            return
        await super()._end()
        if self._interruption not in (None, self._error):
            raise KeyboardInterrupt


class _SharedCaller(Caller):
    """The consumer of a blocking map, as one of its many runs sees it."""

    def __init__(self, owner: BlockingMap, request: _Request) -> None:
        self._owner, self._request = owner, request
        request.run.follow_parent()

    def post(self, job: Job) -> None:
        self._owner.post(job)

    def run_did_end(self) -> None:
        run, future = self._request
        with _failing(future):
            future.set_result(run.outcome())


@contextlib.contextmanager
def _failing(future: Future[Any]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        future.set_exception(error)
