"""How a map waits, takes batches and calls delegates: with an event loop, or without one.

A map is written once, as an async generator. Under `Blocking` none of its awaits ever suspends,
so `iterate` can step through it with no loop at all.
"""

from __future__ import annotations

import concurrent.futures
from collections.abc import AsyncGenerator, AsyncIterable, Coroutine, Generator, Iterable
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

from serrano_py.runs.active import PROGRESS_INTERVAL
from serrano_py.runs.listeners import Callback

Item = TypeVar("Item")

#: What `take` gives after the last batch.
EXHAUSTED = object()


class Blocking:
    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = iter(batches)

    async def take(self) -> Any:
        return next(self._batches, EXHAUSTED)

    async def wait(self, future: concurrent.futures.Future[Any]) -> None:
        """Until `future` is done, or it is time to report progress."""
        concurrent.futures.wait([future], PROGRESS_INTERVAL)

    async def call(self, callback: Callback, *arguments: Any, shielded: bool) -> None:
        callback.call(*arguments)


class Awaiting:
    def __init__(self, batches: Iterable[Any] | AsyncIterable[Any]) -> None:
        self._batches = aiter(batches) if isinstance(batches, AsyncIterable) else iter(batches)

    async def take(self) -> Any:
        await anyio.lowlevel.checkpoint()  # results that are all ready must not starve the loop
        if isinstance(self._batches, AsyncIterable):
            return await anext(self._batches, EXHAUSTED)
        return next(self._batches, EXHAUSTED)

    async def wait(self, future: concurrent.futures.Future[Any]) -> None:
        await anyio.to_thread.run_sync(
            concurrent.futures.wait, [future], PROGRESS_INTERVAL, abandon_on_cancel=True
        )

    async def call(self, callback: Callback, *arguments: Any, shielded: bool) -> None:
        if not callback.is_async:
            callback.call(*arguments)
            return
        with anyio.CancelScope(shield=shielded):
            await callback.function(*arguments)


def iterate(generator: AsyncGenerator[Item, None]) -> Generator[Item, None, None]:
    try:
        while True:
            yield _finish(generator.asend(None))
    except StopAsyncIteration:
        return
    finally:
        _finish(generator.aclose())


def _finish(step: Coroutine[Any, Any, Item]) -> Item:
    try:
        step.send(None)
    except StopIteration as stop:
        value: Item = stop.value
        return value
    raise AssertionError("A blocking map never suspends.")
