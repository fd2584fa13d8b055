"""A run that nobody waits for, and the future that it leaves its result in."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from serrano_py.core.errors import SerranoError
from serrano_py.pool.threads import Job, blocking
from serrano_py.runs import ctrl_c
from serrano_py.runs.active import PROGRESS_INTERVAL, ActiveRun, Arguments, Caller, Result, Work
from serrano_py.runs.blocking import refuse_async, run_blocking
from serrano_py.runs.driver import Once
from serrano_py.runs.listeners import RUN_PROGRESS, callbacks


def submit(
    run: ActiveRun, work: Work[*Arguments, Result], *arguments: *Arguments
) -> Future[Result]:
    """Start `work(run, *arguments)` on the pool. A refusal is raised here, not by the future."""
    refuse_async(run)
    return ctrl_c.guarded(functools.partial(_submit, run, work, *arguments))


def _submit(run: ActiveRun, work: Work[*Arguments, Any], *arguments: *Arguments) -> Future[Any]:
    try:
        run.admission.pool.start()
        run.admission.enrol(run)
    except (SerranoError, RuntimeError) as refusal:
        run.stop(refusal)
        run_blocking(run, work, *arguments)  # which tells the delegates, and raises it
    future = _PoolFuture()
    # Weakly, or a future that is kept would keep the scheduler's threads.
    future.add_done_callback(functools.partial(_stop_if_cancelled, weakref.ref(run)))
    start = Once(functools.partial(run.start, _AbsentCaller(run, future), work, arguments))
    if not run.listeners:  # with nobody to tell, a stopped run need not wait for a thread to end
        run.attach(start)
    run.post(start)
    return future


def _stop_if_cancelled(reference: weakref.ref[ActiveRun], future: Future[Any]) -> None:
    if future.cancelled() and (run := reference()) is not None:
        run.stop(CancelledError())
        run.admission.discharge(run)  # none of its work has started, and none will


class _PoolFuture(Future[Any]):
    """A future that an operator or a delegate may wait for without exhausting the pool."""

    def result(self, timeout: float | None = None) -> Any:
        try:
            with self._waiting():
                return super().result(timeout)
        finally:
            del self  # it holds the error, whose traceback holds this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with self._waiting():
            return super().exception(timeout)

    def _waiting(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.done() else blocking()


class _AbsentCaller(Caller):
    """The caller of a submitted run. Pool threads act for it, with its context variables."""

    def __init__(self, run: ActiveRun, future: Future[Any]) -> None:
        self._run, self._future, self._context = run, future, contextvars.copy_context()
        self._is_running = False
        self._timer: threading.Timer | None = None

    def post(self, job: Job) -> None:
        self._run.post(job)

    async def rejoin(self) -> None:
        if not self._run.on_pool:
            await super().rejoin()

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        self._context.copy().run(function, *arguments)

    def work_will_start(self) -> None:
        self._is_running = True
        if not self._future.set_running_or_notify_cancel():
            self._run.stop(CancelledError())
        elif callbacks(self._run.listeners, RUN_PROGRESS):
            self._report_later()

    def _report_later(self) -> None:
        self._timer = threading.Timer(PROGRESS_INTERVAL, self.post, [self._report])
        self._timer.daemon = True
        with contextlib.suppress(RuntimeError):  # with no thread to wait on, the reports end
            self._timer.start()

    def _report(self) -> None:
        self._run.report_progress()
        if not self._run.over:
            self._report_later()

    def run_did_end(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.cancel()
        future = self._future
        del self._future  # it will hold the error, whose traceback leads back here
        if isinstance(self._run.error, CancelledError):
            future.cancel()  # which works only if the run never started
        started = self._is_running or future.set_running_or_notify_cancel()
        try:
            result = self._run.outcome()
        except BaseException as error:
            if started and not future.cancelled():
                future.set_exception(error)
            del future
        else:
            if started and not future.cancelled():
                future.set_result(result)
