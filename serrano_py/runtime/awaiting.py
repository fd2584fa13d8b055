"""Waiting for a run under asyncio, uvloop or trio."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from typing import Any, cast

import anyio
import anyio.lowlevel

from serrano_py.core.cancellation import Stopped, current_run
from serrano_py.runtime.blocking import PROGRESS_INTERVAL
from serrano_py.runtime.execution import Execution, Request
from serrano_py.runtime.fibers import Job
from serrano_py.runtime.listeners import RUN_BEGIN, RUN_END, RUN_PROGRESS, Callback, callbacks
from serrano_py.runtime.pool import blocking, current_pool

_A_YEAR = 365 * 24 * 3600


async def run_awaiting(execution: Execution) -> Any:
    """The run's result. A cancellation stops the work, and is raised once that has stopped."""
    if current_pool() is None:
        return await _Awaiting(execution).result()
    with blocking():  # an operator has started an event loop of its own
        return await _Awaiting(execution).result()


class _Awaiting:
    thread: int | None = None

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self.loop_thread: int | None = threading.get_ident()
        self._loop = cast(Any, anyio.lowlevel.current_token().native_token)
        # The loop's own method, because anyio's would block a worker until the loop answers.
        self._call_soon = (
            getattr(self._loop, "call_soon_threadsafe", None) or self._loop.run_sync_soon
        )
        self._requests: deque[Request] = deque()
        self._news = anyio.Event()
        self._over = self._gone = False
        #: A cancellation, which must be raised whatever else went wrong before it.
        self._interruption: BaseException | None = None
        self._tripwire: weakref.ref[Any] | None = None

    # Called on any thread.

    def ended(self) -> None:
        self._over = True
        self._wake()

    def may_start(self) -> None:
        pass

    def await_callback(self, request: Request) -> None:
        self._requests.append(request)
        self._wake()

    def post(self, job: Job) -> None:
        raise AssertionError("No work is done on an event loop.")

    def _wake(self) -> None:
        try:
            self._call_soon(lambda: self._news.set())
        except RuntimeError:  # the loop has closed
            self._gone = True
        if self._gone:
            self._abandon()

    def _abandon(self) -> None:
        """Nobody is left to await anything, so let the run unwind without."""
        self._gone = True
        if not self._over:
            self._execution.stop(CancelledError("The event loop was closed."))
        for request in list(self._requests):
            request.finished()

    # Called on the loop.

    async def result(self) -> Any:
        execution = self._execution
        if execution.listeners:
            await self._tell(RUN_BEGIN)
        if not execution.stopped:
            await self._guarded(anyio.lowlevel.checkpoint_if_cancelled)
        if execution.stopped:
            execution.run.end = time.perf_counter()
        elif callbacks(execution.listeners, RUN_PROGRESS):
            await self._serve_and_report()
        else:
            await self._serve()
        if execution.listeners:
            if execution.error is None:
                await self._tell(RUN_PROGRESS)
            execution.run.error = self._interruption or execution.error
            await self._tell(RUN_END)
        if self._interruption is None:
            return execution.conclude()
        with contextlib.suppress(BaseException):
            execution.conclude()
        try:
            raise self._interruption
        finally:
            self._interruption = None

    async def _serve(self) -> None:
        """Start the run, and await its lock-step callbacks until it is over."""
        self._execution.start(self)
        if not self._over:
            self._watch_for_close()
        # A second `Task.cancel` pierces anyio's shield, hence the loop around it.
        while not self._over:
            if self._requests:
                request = self._requests[0]
                token = current_run.set(request.scope)
                await self._call(
                    request.callback, *request.arguments, shielded=request.scope.shielded
                )
                current_run.reset(token)
                self._requests.popleft().finished()
            elif self._interruption is None:
                await self._guarded(self._wait)
            else:
                with anyio.CancelScope(shield=True):
                    await self._guarded(self._wait)
        tripwire, self._tripwire = self._tripwire, None
        if tripwire is not None and (timer := tripwire()) is not None:
            timer.cancel()

    def _watch_for_close(self) -> None:
        """An asyncio loop may close under its tasks, and the only sign is that it drops its timers.

        A run that went on waiting for it would keep its place in the scheduler for ever.
        """
        if hasattr(self._loop, "call_later"):
            self._tripwire = weakref.ref(
                self._loop.call_later(_A_YEAR, int),
                lambda _: self._abandon() if self._loop.is_closed() else None,
            )

    async def _wait(self) -> None:
        await self._news.wait()
        self._news = anyio.Event()

    async def _serve_and_report(self) -> None:
        """Progress has a task of its own, so that a slow report never holds up the work."""
        pause = anyio.CancelScope()

        async def report() -> None:
            nonlocal pause
            while not self._over and not self._execution.stopped:
                with anyio.CancelScope() as pause:
                    await anyio.sleep(PROGRESS_INTERVAL)
                    if self._over or self._execution.stopped:
                        return
                if not pause.cancel_called:
                    await self._tell(RUN_PROGRESS, in_own_task=True)

        async def both() -> None:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(report)
                await self._serve()
                pause.cancel()
                if self._execution.stopped:
                    tasks.cancel_scope.cancel()

        await self._guarded(both)

    async def _tell(self, name: str, in_own_task: bool = False) -> None:
        """Every delegate is told, even if one raises. That stops the run."""
        execution = self._execution
        for callback in callbacks(execution.listeners, name):
            if not in_own_task:
                await self._call(callback, execution.run, shielded=name == RUN_END)
                continue
            try:
                await _made(callback, execution.run)
            except Exception as error:
                execution.stop(error)

    async def _call(self, callback: Callback, *arguments: Any, shielded: bool) -> None:
        async def call() -> None:
            await _made(callback, *arguments)

        async def call_until_stopped() -> None:
            # Not every stop is this task's cancellation, and `Task.cancel` strikes only once.
            def interrupt() -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._call_soon(scope.cancel)

            with anyio.CancelScope() as scope:
                self._execution.attach(interrupt)
                try:
                    await call()
                finally:
                    self._execution.detach(interrupt)

        async def call_shielded() -> None:
            with anyio.CancelScope(shield=True):
                await self._guarded(call)

        async def in_task() -> None:
            # `Task.cancel` reaches only this task, and a task group outwaits it however often.
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(call_shielded)

        awaited = in_task if shielded else call_until_stopped
        await self._guarded(awaited if callback.is_async else call)

    async def _guarded(self, function: Callable[[], Awaitable[None]]) -> None:
        """Whatever `function` raises stops the run, and is kept for the caller."""
        try:
            await function()
        except BaseException as error:
            if self._gone or isinstance(error, GeneratorExit):
                # The task is being destroyed, and can await nothing more.
                self._abandon()
                raise
            if not isinstance(error, Exception | Stopped) and self._interruption is None:
                self._interruption = error
            self._execution.stop(error)


async def _made(callback: Callback, *arguments: Any) -> None:
    if callback.is_async:
        await callback.function(*arguments)
    else:
        callback.call(*arguments)
