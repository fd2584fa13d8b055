"""Waiting for a run in a plain call, or handing back a future for it."""

from __future__ import annotations

import contextvars
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from serrano_py.core.cancellation import Stopped
from serrano_py.runtime.execution import Body, Execution, Request
from serrano_py.runtime.fibers import Fiber, Job
from serrano_py.runtime.listeners import RUN_BEGIN, RUN_END, RUN_PROGRESS, callbacks
from serrano_py.runtime.pool import blocking, current_pool

PROGRESS_INTERVAL = 0.05


class _WithoutLoop:
    """A caller that makes the `run_*` callbacks by plain calls."""

    thread: int | None = None

    def __init__(self, execution: Execution) -> None:
        self.execution = execution

    def may_start(self) -> None:
        pass

    def await_callback(self, request: Request) -> None:
        raise AssertionError("An async delegate is refused before the run begins.")

    def is_gone(self) -> bool:
        return False

    def tell(self, name: str) -> None:
        """Every delegate is told, even if one raises. That stops the run."""
        execution = self.execution
        for callback in callbacks(execution.listeners, name):
            try:
                callback.function(execution.run)
            except BaseException as error:
                execution.stop(error)

    def tell_end(self) -> None:
        execution, run = self.execution, self.execution.run
        if execution.error is None:
            self.tell(RUN_PROGRESS)
        run.error, run.end = execution.error, run.end or time.perf_counter()
        self.tell(RUN_END)


def _refuse_async(execution: Execution) -> None:
    for listener in (*execution.listeners, *execution.watchers):
        listener.refuse_async()


class _Blocked(_WithoutLoop):
    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        self.thread = threading.get_ident()
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._over = False

    def ended(self) -> None:
        self._over = True
        self._jobs.put(None)

    def post(self, job: Job) -> None:
        self._jobs.put(job)

    def wait(self, report: bool) -> None:
        while not self._over:
            try:
                job = self._next()
            except queue.Empty:
                if report and not self.execution.stopped:
                    self.tell(RUN_PROGRESS)
            else:
                if job is not None:
                    job()

    def _next(self) -> Job | None:
        if not self._jobs.empty() or current_pool() is None:
            # The timeout also lets Ctrl-C through on systems where it does not end the wait.
            return self._jobs.get(timeout=PROGRESS_INTERVAL)
        with blocking():
            return self._jobs.get(timeout=PROGRESS_INTERVAL)


def run_blocking(execution: Execution) -> Any:
    """The run's result. Ctrl-C stops the work, and is raised once that has stopped."""
    caller, parent = _Blocked(execution), execution.parent
    # A pool's thread does the work itself: waiting for the others could exhaust the pool.
    execution.inline = current_pool() is not None
    if execution.listeners or execution.watchers:
        _refuse_async(execution)
        caller.tell(RUN_BEGIN)

    def follow_parent() -> None:
        execution.stop(Stopped())

    try:
        if parent is not None and not parent.shielded:
            parent.execution.attach(follow_parent)
        execution.start(caller)
        caller.wait(report=True)
    except BaseException as interruption:
        execution.stop(interruption)
        if execution.caller is not None:
            caller.wait(report=False)
        raise
    finally:
        if parent is not None:
            parent.execution.detach(follow_parent)
        if execution.listeners:
            caller.tell_end()
    return execution.conclude()


class _Future(Future[Any]):
    """One that an operator or a delegate may wait for without exhausting the pool."""

    def result(self, timeout: float | None = None) -> Any:
        return self._waited(super().result, timeout)

    def exception(self, timeout: float | None = None) -> Any:
        return self._waited(super().exception, timeout)

    def _waited(self, method: Callable[[float | None], Any], timeout: float | None) -> Any:
        if self.done():
            return method(timeout)
        with blocking():
            return method(timeout)


class Submission(_WithoutLoop):
    """A run that nobody waits for. Its `run_*` callbacks are made on the pool, one at a time."""

    def __init__(self, make: Callable[[Body], Execution], body: Body) -> None:
        def on_pool(execution: Execution) -> Fiber[Any]:
            yield from execution.to_pool()
            self._begin()
            execution.check()
            return (yield from body(execution))

        super().__init__(make(on_pool))
        self.future = _Future()
        self._context = contextvars.copy_context()
        self._lock = threading.RLock()
        self._begun = self._running = self._over = False
        self._timer: threading.Timer | None = None

    def start(self) -> Future[Any]:
        execution = self.execution
        _refuse_async(execution)
        try:
            execution.capacity.enrol(execution)
        except Exception as refusal:
            self._begin()
            execution.stop(refusal)
            self.tell_end()
            raise
        self.future.add_done_callback(
            lambda future: execution.stop(CancelledError()) if future.cancelled() else None
        )
        execution.start(self)
        return self.future

    def post(self, job: Job) -> None:
        self.execution.post(job)

    def may_start(self) -> None:
        self._running = True
        if not self.future.set_running_or_notify_cancel():
            self.execution.stop(CancelledError())
        elif callbacks(self.execution.listeners, RUN_PROGRESS):
            self._report_later()

    def ended(self) -> None:
        if self.execution.on_pool or not self.execution.listeners:
            self._finish()
        else:
            self.post(self._finish)

    def tell(self, name: str) -> None:
        self._context.copy().run(super().tell, name)

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self.tell(RUN_BEGIN)

    def _report_later(self) -> None:
        self._timer = threading.Timer(PROGRESS_INTERVAL, self.post, [self._report])
        self._timer.daemon = True
        self._timer.start()

    def _report(self) -> None:
        with self._lock:
            if not self._over:
                self.tell(RUN_PROGRESS)
            if not self._over:
                self._report_later()

    def _finish(self) -> None:
        with self._lock:
            self._over = True
            if self._timer is not None:
                self._timer.cancel()
            self._begin()
            self.tell_end()
        future = self.future
        if not self._running and not future.set_running_or_notify_cancel():
            return
        if not future.cancelled():
            try:
                result = self.execution.conclude()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
