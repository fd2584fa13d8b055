"""Reading a map's requests while the map goes on.

A live source may wait for ever for its next request, or until its consumer has seen the last
result. So it is read apart from the map: a plain iterable on a thread of its own, and an async one
in a task of its own. It is always the same thread or task, since a generator may hold what belongs
to one, such as a connection or a timeout. Only a list or a tuple is known never to wait, and the
map reads those itself. A request is read only when the window has room for it.
"""

from __future__ import annotations

import contextlib
import operator
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Mapping
from contextvars import copy_context
from typing import Any, TypeAlias

import anyio
import anyio.lowlevel

from serrano_py.core.errors import InputError
from serrano_py.models.maps.consumers import Awaiting, Consumer, spawn
from serrano_py.models.maps.windows import Window

Feeds: TypeAlias = Mapping[str, Any]
#: Takes a request's feeds out of the source's memory, which the source may then reuse.
Copy: TypeAlias = Callable[[Any], dict[str, Any]]


class Source(ABC):
    """The reader of one map's requests. It wakes the consumer for each, and as it ends."""

    def __init__(self, requests: Any, copy: Copy, window: Window, consumer: Consumer) -> None:
        self._requests, self._copy = requests, copy
        self.window, self.consumer = window, consumer
        #: How many requests there will be; 0 if the source does not say.
        self.expected = operator.length_hint(requests)
        #: Those that have been read, for the map to take.
        self.ready: deque[dict[str, Any]] = deque()
        #: Whether nothing more will be added to `ready`, and the error that is why, if any.
        self.has_ended = False
        self.error: BaseException | None = None
        self._is_stopped = False

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def resume(self) -> None:
        """The window may have room again."""

    def stop(self) -> None:
        """Let the reader end, after the read that is under way."""
        self._is_stopped = True
        self.resume()

    @abstractmethod
    async def interrupt(self) -> None:
        """End the read that is under way, if that can be done."""

    @property
    def _must_wait(self) -> bool:
        return not (self._is_stopped or self.window.has_room)

    def _add(self, request: Any) -> None:
        try:
            feeds = self._copy(request)
        except (StopIteration, StopAsyncIteration) as error:  # which would pass for the end
            raise RuntimeError(f"Reading a request raised {type(error).__name__}.") from error
        self.window.enter(feeds)
        self.ready.append(feeds)
        self.consumer.wake()

    def _end(self, error: BaseException | None = None) -> None:
        is_failure = not isinstance(error, StopIteration | StopAsyncIteration)
        self.error, self.has_ended = error if is_failure else None, True
        self.consumer.wake()

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        """However the reader ends, even by a cancellation, the map must not go on waiting."""
        try:
            yield
        except BaseException as error:
            self._end(error)
        else:
            self._end()


class ListSource(Source):
    """The loop may append to a list that has been read to its end, which then opens again."""

    def start(self) -> None:
        self._read = 0
        self.resume()

    def resume(self) -> None:
        if self.error is None and self._read < len(self._requests):
            self.has_ended = False
        try:
            while not (self.has_ended or self._must_wait):
                if self._is_stopped or self._read >= len(self._requests):
                    self._end()
                else:
                    self._add(self._requests[self._read])
                    self._read += 1
        except Exception as error:
            self._end(error)

    async def interrupt(self) -> None:
        """No read is ever under way."""


class ThreadSource(Source):
    def start(self) -> None:
        self._news = threading.Event()
        # A daemon, since nothing can interrupt a source that blocks.
        self._thread = threading.Thread(
            target=copy_context().run, args=[self._serve], name="serrano source", daemon=True
        )
        self._thread.start()

    def resume(self) -> None:
        self._news.set()

    async def interrupt(self) -> None:
        if self.has_ended:  # and otherwise the thread is left to end its read
            self._thread.join()

    def _serve(self) -> None:
        with self._ending():
            # The iterator is made and let go on this thread, so that a generator which the caller
            # has not kept also runs its `finally` here.
            requests, self._requests = iter(self._requests), ()
            try:
                while self._wait_for_room():
                    self._add(next(requests))
            finally:
                del requests

    def _wait_for_room(self) -> bool:
        while self._must_wait:
            self._news.wait()
            self._news.clear()
        return not self._is_stopped


class TaskSource(Source):
    def start(self) -> None:
        self._requests, self._news, self._has_left = aiter(self._requests), anyio.Event(), False
        self._cancel = spawn(self._serve, self._did_leave)

    def resume(self) -> None:
        self._news.set()

    async def interrupt(self) -> None:
        self._cancel()
        await self.consumer.outlast(lambda: not self._has_left)

    def _did_leave(self) -> None:
        self._has_left = True
        self.consumer.wake()

    async def _serve(self) -> None:
        with self._ending():
            while await self._wait_for_room():
                self._add(await anext(self._requests))

    async def _wait_for_room(self) -> bool:
        try:
            await anyio.lowlevel.checkpoint()
            while self._must_wait:
                self._news = anyio.Event()
                await self._news.wait()
        except anyio.get_cancelled_exc_class() as cancellation:
            # A timeout or a task group that a generator holds over its yield cancels this task.
            # Only the generator can turn that into the error which it stands for.
            if isinstance(self._requests, AsyncGenerator) and not self._is_stopped:
                await self._requests.athrow(cancellation)
            raise
        return not self._is_stopped


def source_of(requests: Any, copy: Copy, window: Window, consumer: Consumer) -> Source:
    if isinstance(requests, AsyncIterable) and isinstance(consumer, Awaiting):
        return TaskSource(requests, copy, window, consumer)
    # Python also iterates by index, which is all that a PyTorch `Dataset` offers.
    is_iterable = isinstance(requests, Iterable) or hasattr(requests, "__getitem__")
    if is_iterable and not isinstance(requests, Mapping):
        kind = ListSource if type(requests) in (list, tuple) else ThreadSource
        return kind(requests, copy, window, consumer)
    advice = ": use map_async" if isinstance(requests, AsyncIterable) else ""
    raise InputError(
        f"Expected feeds to iterate over, such as [feeds], not a {type(requests).__name__}{advice}."
    )
