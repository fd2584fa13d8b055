"""How a map waits and calls delegates: with an event loop, or without one.

A map is written once, as an async generator. Under `Blocking` none of its awaits ever suspends,
so `iterate` can step through it with no loop at all.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Coroutine, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeAlias, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

from serrano_py.runs.listeners import Callback

Item = TypeVar("Item")


class Blocking:
    async def checkpoint(self) -> None:
        pass

    async def wait(self, futures: Sequence[Future[Any]], seconds: float) -> None:
        """Until one of `futures` is done, or `seconds` have passed."""
        wait(futures, seconds, FIRST_COMPLETED)

    async def call(self, callback: Callback, *arguments: Any, shielded: bool) -> None:
        callback.call(*arguments)


class Awaiting:
    async def checkpoint(self) -> None:
        await anyio.lowlevel.checkpoint()

    async def wait(self, futures: Sequence[Future[Any]], seconds: float) -> None:
        await anyio.to_thread.run_sync(
            wait, futures, seconds, FIRST_COMPLETED, abandon_on_cancel=True
        )

    async def call(self, callback: Callback, *arguments: Any, shielded: bool) -> None:
        if not callback.is_async:
            callback.call(*arguments)
            return
        with anyio.CancelScope(shield=shielded):
            await callback.function(*arguments)


Caller: TypeAlias = Blocking | Awaiting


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
