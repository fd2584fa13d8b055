"""How a map waits and calls delegates: with an event loop, or without one.

A map is written once, as an async generator. Under `Blocking` none of its awaits ever suspends,
so `iterate` can step through it with no loop at all.

A map has one way to wait. Whatever changes its state then calls `wake`, from any thread, and the
map looks at its state again after each `sleep`. A wake that comes before the sleep is not lost.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import queue
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextvars import copy_context
from typing import Any, TypeAlias, TypeVar

import anyio
import anyio.lowlevel

from serrano_py.pool.threads import Job, blocking
from serrano_py.runs import ctrl_c
from serrano_py.runs.active import PROGRESS_INTERVAL
from serrano_py.runs.event_loops import Bell, EventLoop
from serrano_py.runs.listeners import Callback

Item = TypeVar("Item")


class Blocking:
    def __init__(self) -> None:
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self, *_: object) -> None:
        if self._wakes.empty():
            self._wakes.put(None)

    async def checkpoint(self) -> None:
        ctrl_c.deliver()

    async def sleep(self, seconds: float) -> None:
        """Until the next wake, or for `seconds` at most."""
        with blocking() if self._wakes.empty() else contextlib.nullcontext():
            self._sleep(seconds)

    @ctrl_c.interruptible
    def _sleep(self, seconds: float) -> None:
        ctrl_c.deliver()
        with contextlib.suppress(queue.Empty):
            self._wakes.get(timeout=seconds)

    async def outlast(self, is_busy: Callable[[], object]) -> None:
        """Wait for work that has been stopped. Ctrl-C gives up on a `forward` that never ends."""
        while is_busy():
            await self.sleep(PROGRESS_INTERVAL)

    async def call(self, callback: Callback, *arguments: Any, shielded: bool) -> None:
        callback.call(*arguments)


class Awaiting:
    def __init__(self) -> None:
        self._bell = Bell()

    def wake(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._bell.ring()

    async def checkpoint(self) -> None:
        await anyio.lowlevel.checkpoint()

    async def sleep(self, seconds: float) -> None:
        """Until the next wake, or for `seconds` at most."""
        with anyio.move_on_after(seconds):
            await self._bell.wait(EventLoop.current())

    async def outlast(self, is_busy: Callable[[], object]) -> None:
        """Wait for work that has been stopped, however often this task is cancelled meanwhile."""
        cancellation = None
        while is_busy():
            try:
                with anyio.CancelScope(shield=True):
                    await self.sleep(PROGRESS_INTERVAL)
            except asyncio.CancelledError as error:  # `Task.cancel` pierces the shield
                cancellation = error
        if cancellation is not None:
            raise cancellation

    async def call(self, callback: Callback, *arguments: Any, shielded: bool) -> None:
        if not callback.is_async:
            callback.call(*arguments)
            return
        with anyio.CancelScope(shield=shielded):
            await callback.function(*arguments)


Consumer: TypeAlias = Blocking | Awaiting


def spawn(function: Callable[[], Coroutine[Any, Any, None]], done: Job) -> Job:
    """Start a task that handles its own errors, and return what cancels it.

    The task is in no task group, which a generator such as a map must not hold over a yield.
    `done` is called as it ends, even if it was cancelled before it began.
    """
    if EventLoop.current().is_asyncio:
        # asyncio's code expects to be cancelled once, and to await as it cleans up.
        task = asyncio.create_task(function())
        task.add_done_callback(lambda _: done())
        return task.cancel

    async def call_in_scope() -> None:
        try:
            with scope:
                await function()
        finally:
            done()

    scope, trio = anyio.CancelScope(), importlib.import_module("trio")
    trio.lowlevel.spawn_system_task(call_in_scope, context=copy_context())
    return scope.cancel


def iterate(generator: AsyncGenerator[Item, None]) -> Generator[Item, None, None]:
    # A generator's first step hands it to this thread's event loop, if there is one, which would
    # close it when the loop ends. It must not, since a plain iterator may outlive a loop.
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(None, None)
        step = anext(generator)
    finally:
        sys.set_asyncgen_hooks(*hooks)
    try:
        while True:
            yield _finish(step)
            step = anext(generator)
    except StopAsyncIteration:
        return
    finally:
        _finish(generator.aclose())


def _finish(step: Coroutine[Any, Any, Item]) -> Item:
    try:
        ctrl_c.guarded(lambda: step.send(None))
    except StopIteration as stop:
        value: Item = stop.value
        return value
    raise AssertionError("A blocking map never suspends.")
