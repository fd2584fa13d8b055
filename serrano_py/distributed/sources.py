"""Reading a map's batches while the map goes on.

A live source may wait for ever for its next batch, or until its consumer has seen the last result.
So it is read apart from the map: a plain iterable on a thread of its own, and an async one in a
task of its own. It is always the same thread or task, since a generator may hold what belongs to
one, such as a connection or a timeout. A batch is read only when the map has asked for it.
"""

from __future__ import annotations

import asyncio
import importlib
import queue
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any, TypeAlias

import anyio
import anyio.lowlevel

from serrano_py.core import inference
from serrano_py.core.containers import ContainerSpec, unboxed
from serrano_py.core.errors import InputError
from serrano_py.core.tensor import as_array
from serrano_py.distributed.callers import Caller
from serrano_py.executor.feeds import as_dictionary, claim_named, fitted
from serrano_py.models.model import Arrays, Model

#: The feeds of the next batch, None if there is none, or what the source raised. After either of
#: the last two, no further read is answered.
Read: TypeAlias = Future[Arrays | None]

_EXHAUSTED = object()
#: Seconds for a read that is under way to end, so that its source can be used again after the map.
_PATIENCE = 0.25


class ThreadSource:
    def __init__(self, batches: Iterable[Any], model: Model) -> None:
        self._batches, self._model = iter(batches), model
        self._reads: queue.SimpleQueue[Read | None] = queue.SimpleQueue()
        self._is_started = self._is_stopped = False
        self._ended = threading.Event()

    def read(self) -> Read:
        if not self._is_started:
            # A daemon, since nothing can interrupt a source that blocks.
            threading.Thread(
                target=copy_context().run, args=[self._serve], name="serrano source", daemon=True
            ).start()
            self._is_started = True
        self._reads.put(read := Read())
        return read

    async def stop(self, caller: Caller) -> None:
        self._is_stopped = True
        self._reads.put(None)
        if self._is_started and not self._ended.is_set():
            await caller.finish(self._ended.wait, _PATIENCE)

    def _serve(self) -> None:
        while (read := self._reads.get()) is not None and not self._is_stopped:
            try:
                read.set_result(feeds := _feeds_of(next(self._batches, _EXHAUSTED), self._model))
            except BaseException as error:
                read.set_exception(error)
                break
            if feeds is None:
                break
        self._ended.set()


class TaskSource:
    """Its task is in no task group, which a generator such as a map must not hold over a yield."""

    def __init__(self, batches: AsyncIterable[Any], model: Model) -> None:
        self._batches, self._model = aiter(batches), model
        self._cancel: Callable[[], object] | None = None
        self._reads: deque[Read] = deque()

    def read(self) -> Read:
        if self._cancel is None:
            self._start()
        self._reads.append(read := Read())
        self._asked.release()
        return read

    async def stop(self, caller: Caller) -> None:
        if self._cancel is not None:
            self._cancel()
            with anyio.CancelScope(shield=True):
                await self._ended.wait()

    def _start(self) -> None:
        self._asked, self._ended = anyio.Semaphore(0), anyio.Event()
        if isinstance(anyio.lowlevel.current_token().native_token, asyncio.AbstractEventLoop):
            # asyncio's code expects to be cancelled once, and to await as it cleans up.
            task = asyncio.create_task(self._serve())
            task.add_done_callback(lambda _: self._ended.set())
            self._cancel = task.cancel
            return

        async def serve_in_scope() -> None:
            try:
                with scope:
                    await self._serve()
            finally:
                self._ended.set()

        scope, trio = anyio.CancelScope(), importlib.import_module("trio")
        trio.lowlevel.spawn_system_task(serve_in_scope, context=copy_context())
        self._cancel = scope.cancel

    async def _serve(self) -> None:
        while True:
            await self._asked.acquire()
            read = self._reads.popleft()
            try:
                batch = await anext(self._batches, _EXHAUSTED)
                read.set_result(_feeds_of(batch, self._model))
            except BaseException as error:
                read.set_exception(error)
                if isinstance(error, anyio.get_cancelled_exc_class()):
                    raise
                return
            if batch is _EXHAUSTED:
                return


def _feeds_of(batch: Any, model: Model) -> Arrays | None:
    """What a worker's run will read of `batch`, copied before the source may reuse its memory."""
    if batch is _EXHAUSTED:
        return None
    if not isinstance(batch, Mapping):
        raise InputError(f"A batch is a dictionary of feeds, not a {type(batch).__name__}.")
    inputs = model._graph.inputs | model._graph.defaults
    needed = model._inputs_for(tuple(model._graph.outputs))
    feeds = as_dictionary(batch, inputs, needed)
    claim_named(feeds, "Input")
    for name in filter(needed.__contains__, batch):
        if isinstance(inputs[name].spec, ContainerSpec):
            feeds[name] = unboxed(fitted(feeds[name], inputs[name], "Input"))
        else:
            with inference.blaming(f"Input {name!r}"):
                feeds[name] = as_array(feeds[name]).copy()
    return feeds
