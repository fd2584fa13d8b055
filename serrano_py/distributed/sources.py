"""Reading a map's batches while the map goes on.

A live source may wait for ever for its next batch, or until its consumer has seen the last result.
So it is read apart from the map: a plain iterable on a thread of its own, and an async one in a
task of its own. It is always the same thread or task, since a generator may hold what belongs to
one, such as a connection or a timeout. A batch is read only when the map has asked for it.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any

import anyio
import anyio.lowlevel

from serrano_py.core import inference
from serrano_py.core.containers import ContainerSpec, unboxed
from serrano_py.core.errors import InputError
from serrano_py.core.tensor import as_array
from serrano_py.executor.feeds import as_dictionary, claim_named, fitted
from serrano_py.models.model import Arrays, Model


class Source(ABC):
    """The reader of one map's batches, which answers `read`s in order until it has `ended`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._unanswered: deque[Future[Arrays]] = deque()
        self._is_stopped = False
        #: Done once no further read will be answered. It has the error, if the source raised one.
        self.ended: Future[None] = Future()

    def read(self) -> Future[Arrays]:
        """Ask for the feeds of one more batch."""
        self._unanswered.append(feeds := Future[Arrays]())
        self._wake()
        return feeds

    def stop(self) -> None:
        """Let the reader end, after the read that is under way."""
        self._is_stopped = True
        self._wake()

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    async def interrupt(self) -> None:
        """End the read that is under way, if that can be done."""

    @abstractmethod
    def _wake(self) -> None:
        """Let the reader take one more turn."""

    def _answer(self, batch: Any) -> None:
        self._unanswered.popleft().set_result(_feeds_of(batch, self._model))

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        """However the reader ends, even by a cancellation, the map must not go on waiting."""
        try:
            with contextlib.suppress(StopIteration, StopAsyncIteration):
                yield
        except BaseException as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)


class ThreadSource(Source):
    def __init__(self, batches: Iterable[Any], model: Model) -> None:
        super().__init__(model)
        self._batches, self._turns = batches, threading.Semaphore(0)

    def start(self) -> None:
        # A daemon, since nothing can interrupt a source that blocks.
        threading.Thread(
            target=copy_context().run, args=[self._serve], name="serrano source", daemon=True
        ).start()

    async def interrupt(self) -> None:
        """A thread cannot be interrupted."""

    def _wake(self) -> None:
        self._turns.release()

    def _serve(self) -> None:
        with self._ending():
            # The iterator is made and let go on this thread, so that a generator which the caller
            # has not kept also runs its `finally` here.
            batches, self._batches = iter(self._batches), ()
            try:
                while self._next_turn():
                    self._answer(next(batches))
            finally:
                del batches

    def _next_turn(self) -> bool:
        self._turns.acquire()
        return not self._is_stopped


class TaskSource(Source):
    """Its task is in no task group, which a generator such as a map must not hold over a yield."""

    def __init__(self, batches: AsyncIterable[Any], model: Model) -> None:
        super().__init__(model)
        self._batches = aiter(batches)
        self._turns, self._has_left = anyio.Semaphore(0), anyio.Event()

    def start(self) -> None:
        if isinstance(anyio.lowlevel.current_token().native_token, asyncio.AbstractEventLoop):
            # asyncio's code expects to be cancelled once, and to await as it cleans up.
            task = asyncio.create_task(self._serve())
            task.add_done_callback(lambda _: self._has_left.set())
            self._cancel: Callable[[], object] = task.cancel
            return

        async def serve_in_scope() -> None:
            try:
                with scope:
                    await self._serve()
            finally:
                self._has_left.set()

        scope, trio = anyio.CancelScope(), importlib.import_module("trio")
        trio.lowlevel.spawn_system_task(serve_in_scope, context=copy_context())
        self._cancel = scope.cancel

    async def interrupt(self) -> None:
        self._cancel()
        with anyio.CancelScope(shield=True):
            await self._has_left.wait()

    def _wake(self) -> None:
        self._turns.release()

    async def _serve(self) -> None:
        with self._ending():
            while await self._next_turn():
                self._answer(await anext(self._batches))

    async def _next_turn(self) -> bool:
        try:
            await self._turns.acquire()
        except anyio.get_cancelled_exc_class() as cancellation:
            # A timeout or a task group that a generator holds over its yield cancels this task.
            # Only the generator can turn that into the error which it stands for.
            if isinstance(self._batches, AsyncGenerator) and not self._is_stopped:
                await self._batches.athrow(cancellation)
            raise
        return not self._is_stopped


def _feeds_of(batch: Any, model: Model) -> Arrays:
    """What a worker's run will read of `batch`, copied before the source may reuse its memory."""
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
