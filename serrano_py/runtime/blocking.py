"""Waiting for a run in a plain call, or handing back a future for it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from serrano_py.core.cancellation import Stopped
from serrano_py.core.errors import SerranoError
from serrano_py.runtime import ctrl_c
from serrano_py.runtime.execution import Body, Execution, Request
from serrano_py.runtime.fibers import Fiber, Job
from serrano_py.runtime.listeners import RUN_BEGIN, RUN_END, RUN_PROGRESS, callbacks
from serrano_py.runtime.pool import blocking, current_pool

PROGRESS_INTERVAL = 0.05


class _WithoutLoop:
    """A caller that makes the `run_*` callbacks by plain calls."""

    thread: int | None = None
    loop_thread: int | None = None

    def __init__(self, execution: Execution) -> None:
        self.execution = execution

    def may_start(self) -> None:
        pass

    def await_callback(self, request: Request) -> None:
        raise AssertionError("An async delegate is refused before the run begins.")

    def tell(self, name: str) -> None:
        """Every delegate is told, even if one raises. That stops the run."""
        execution = self.execution
        for callback in callbacks(execution.listeners, name):
            try:
                callback.call(execution.run)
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
        self.execution, self.thread = execution, threading.get_ident()
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._over = False

    def ended(self) -> None:
        self._over = True
        self._jobs.put(None)

    def post(self, job: Job) -> None:
        self._jobs.put(job)

    def result(self) -> Any:
        execution = self.execution
        parent = execution.parent
        if execution.listeners:
            self.tell(RUN_BEGIN)
        try:
            if parent is not None and not parent.shielded:
                parent.execution.attach(self._follow_parent)
            execution.start(self)
            if not self._over:
                self._wait()
        finally:
            if parent is not None:
                parent.execution.detach(self._follow_parent)
            if execution.listeners:
                self.tell_end()
        return execution.conclude()

    def _follow_parent(self) -> None:
        self.execution.stop(Stopped())

    def _wait(self) -> None:
        interrupted = False
        while not self._over:
            try:
                job = self._next()
            except BaseException as interruption:
                if interrupted:  # a second Ctrl-C gives up on a `forward` that will not return
                    raise
                interrupted = True
                self.execution.stop(interruption)
            else:
                if job is not None:
                    job()
                elif not self._over and not self.execution.stopped:
                    self.tell(RUN_PROGRESS)

    @ctrl_c.interruptible
    def _next(self) -> Job | None:
        ctrl_c.deliver()
        # The timeout also lets Ctrl-C through on systems where it does not end the wait.
        with contextlib.suppress(queue.Empty):
            if not self._jobs.empty():
                return self._jobs.get()
            with blocking():
                return self._jobs.get(timeout=PROGRESS_INTERVAL)
        return None


def run_blocking(execution: Execution) -> Any:
    """The run's result. Ctrl-C stops the work, and is raised once that has stopped."""
    # A pool's thread does the work itself: waiting for the others could exhaust the pool.
    execution.inline = current_pool() is not None
    if execution.listeners or execution.watchers:
        _refuse_async(execution)
    return ctrl_c.guarded(_Blocked(execution).result)


class _Future(Future[Any]):
    """One that an operator or a delegate may wait for without exhausting the pool."""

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


class Submission(_WithoutLoop):
    """A run that nobody waits for. Its `run_*` callbacks are made on the pool, one at a time."""

    def __init__(self, make: Callable[[Body], Execution], body: Body) -> None:
        def on_pool(execution: Execution) -> Fiber[Any]:
            yield from execution.to_pool()
            self._begin()
            execution.check()
            return (yield from body(execution))

        super().__init__(make(on_pool))
        self._future = _Future()
        self._context = contextvars.copy_context()
        self._lock = threading.RLock()
        self._begun = self._running = self._over = False
        self._timer: threading.Timer | None = None

    def start(self) -> Future[Any]:
        _refuse_async(self.execution)
        return ctrl_c.guarded(self._start)

    def _start(self) -> Future[Any]:
        execution = self.execution
        try:
            execution.capacity.enrol(execution)
        except SerranoError as refusal:
            execution.stop(refusal)
            self._begin()
            self.tell_end()
            execution.conclude()
        future = self._future
        # Weakly, or a future that is kept would keep the scheduler's threads.
        future.add_done_callback(functools.partial(_stop_if_cancelled, weakref.ref(execution)))
        execution.start(self)
        return future

    def post(self, job: Job) -> None:
        self.execution.post(job)

    def may_start(self) -> None:
        self._running = True
        if not self._future.set_running_or_notify_cancel():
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
                self._timer = None
            self._begin()
            self.tell_end()
        future = self._future
        del self._future  # it will hold the error, whose traceback leads back here
        if isinstance(self.execution.error, CancelledError):
            future.cancel()  # which works only if the run never started
        wanted = (self._running or future.set_running_or_notify_cancel()) and not future.cancelled()
        try:
            result = self.execution.conclude()
        except BaseException as error:
            if wanted:
                future.set_exception(error)
            del future
        else:
            if wanted:
                future.set_result(result)


def _stop_if_cancelled(reference: weakref.ref[Execution], future: Future[Any]) -> None:
    if future.cancelled() and (execution := reference()) is not None:
        execution.stop(CancelledError())
