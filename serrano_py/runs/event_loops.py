"""An asyncio or trio event loop, as the pool's threads see it.

The loop's thread is what limits a server with many cores, so what need not be done for each call is
done once for all the calls that are under way on one loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.lowlevel

from serrano_py.pool.threads import Job

_A_YEAR = 365 * 24 * 3600


def _load_anyio_backend() -> None:
    """anyio imports a back end when it is first used in a loop, and stalls that loop for 40 ms.

    So use it now: in the loop that is running, or else in an asyncio loop that is made for this.
    """

    async def use() -> None:
        anyio.get_cancelled_exc_class()

    try:
        anyio.get_cancelled_exc_class()
    except RuntimeError:  # this is no task
        # Two loops cannot run on one thread, as they would if this were a callback.
        with (
            contextlib.suppress(RuntimeError),
            contextlib.closing(asyncio.new_event_loop()) as loop,
            contextlib.closing(use()) as coroutine,
        ):
            loop.run_until_complete(coroutine)


_load_anyio_backend()


class _ThisThread(threading.local):
    #: Weak, so that a loop which has ended is not kept.
    latest: Callable[[], EventLoop | None] = staticmethod(lambda: None)


_this_thread = _ThisThread()


class EventLoop:
    def __init__(self, native: Any) -> None:
        self._native = native
        self.is_asyncio = isinstance(native, asyncio.AbstractEventLoop)
        # The loop's own method, because anyio's would block a worker until the loop answers.
        self._call_soon = native.call_soon_threadsafe if self.is_asyncio else native.run_sync_soon
        self._jobs: deque[Job] = deque()
        self._is_due = False
        self._close_callbacks: set[Job] = set()
        self._sentinel: weakref.ref[asyncio.TimerHandle] | None = None

    @staticmethod
    def current() -> EventLoop:
        native, loop = anyio.lowlevel.current_token().native_token, _this_thread.latest()
        if loop is None or loop._native is not native:
            _this_thread.latest = weakref.ref(loop := EventLoop(native))
        return loop

    def call_soon(self, job: Job) -> None:
        """From any thread. It may raise `RuntimeError` if the loop has closed.

        Waking a loop is a system call on each side. Runs that end together share one.
        """
        self._jobs.append(job)
        if not self._is_due:
            self._is_due = True
            self._call_soon(self._call_jobs)

    def _call_jobs(self) -> None:
        self._is_due = False
        while self._jobs:
            self._jobs.popleft()()

    def new_wait(self) -> tuple[Callable[[], Awaitable[object]], Job]:
        """What begins one task's wait, and a job for this loop that ends it, if it is not over."""
        if not self.is_asyncio:
            event = anyio.Event()
            return event.wait, event.set
        future = self._native.create_future()  # an event would only wrap one, and take longer
        return lambda: future, lambda: future.done() or future.set_result(None)

    def watch_for_close(self, callback: Job) -> None:
        """Have `callback` called if the loop closes before `stop_watching`.

        An asyncio loop may close while it has tasks, and the only sign is that it drops its timers.
        So set a timer that never fires, and watch a weak reference to it.
        """
        if self.is_asyncio and not self._close_callbacks:
            # The timer may outlive this call by far, and must not keep its context variables.
            timer = self._native.call_later(_A_YEAR, int, context=contextvars.Context())
            self._sentinel = weakref.ref(timer, self._sentinel_was_dropped)
        self._close_callbacks.add(callback)

    def stop_watching(self, callback: Job) -> None:
        self._close_callbacks.discard(callback)
        if not self._close_callbacks and self._sentinel is not None:
            timer, self._sentinel = self._sentinel(), None
            if timer is not None:
                timer.cancel()

    def _sentinel_was_dropped(self, _: object) -> None:
        while self._native.is_closed() and self._close_callbacks:
            self._close_callbacks.pop()()


class Bell:
    """An event that any thread can set and one task awaits. A ring before the wait is not lost."""

    _is_rung = False
    #: The loop and the job that end the wait under way, if there is one.
    _waker: tuple[EventLoop, Job] | None = None

    def ring(self) -> None:
        """It may raise `RuntimeError` if the loop has closed."""
        # Every ring wakes the waiter. If it relied on an earlier ring, it could race with the end
        # of the wait that clears that one, and the next wait would never end.
        self._is_rung = True
        if (waker := self._waker) is not None:
            waker[0].call_soon(waker[1])

    async def wait(self, loop: EventLoop) -> None:
        """Wait for a ring. This clears all earlier rings, so check the condition again after it."""
        wait, wake = loop.new_wait()
        self._waker = loop, wake
        try:
            if not self._is_rung:
                await wait()
        finally:
            self._waker, self._is_rung = None, False
