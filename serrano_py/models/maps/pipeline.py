"""One pass over a stream of requests, wherever they are computed.

It is a sliding window. Requests are sent as they are read, so many are under way at once, and the
loop is given the oldest as soon as that is done. Only when the loop comes back for the next does
the window move on, so a slow loop holds the source back.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator
from concurrent.futures import CancelledError, Future
from typing import Any, Generic, Protocol, TypeVar

from serrano_py.models.maps.sources import Source
from serrano_py.runs.active import PROGRESS_INTERVAL

#: Seconds for a read that is under way to end, so that its source can be used again after the map.
_PATIENCE = 0.25


class _HasFuture(Protocol):
    @property
    def future(self) -> Future[Any]: ...


Sent = TypeVar("Sent", bound=_HasFuture)


class Pipeline(ABC, Generic[Sent]):
    """The order of a map's events. A subclass says what it is to send a request."""

    def __init__(self, source: Source) -> None:
        self._source, self._consumer = source, source.consumer
        #: The requests whose results have not been taken. Each wakes the consumer when it is done.
        self._sent: deque[Sent] = deque()
        #: What has ended the map early.
        self._error: BaseException | None = None
        self._reported = time.perf_counter()

    async def results(self) -> AsyncGenerator[dict[str, Any], None]:
        source = self._source
        source.start()
        try:
            await self._begin()
            source.resume()
            while await self._send_until_result():
                yield await self._take()
                source.window.leave()
                source.resume()
            if source.error is not None:  # raised only now, so that no earlier result is lost
                raise source.error
        except GeneratorExit:
            if self._sent or source.error or not self._is_exhausted:
                self._error = CancelledError("The loop over the results was left.")
            raise
        except BaseException as error:
            self._error = error
            raise
        finally:
            source.stop()
            try:
                await self._end()
            finally:
                await self._stop_reading()

    @abstractmethod
    async def _begin(self) -> None: ...

    @abstractmethod
    async def _send(self, feeds: dict[str, Any]) -> None:
        """Start a request, and add it to `_sent`."""

    @abstractmethod
    async def _take(self) -> dict[str, Any]:
        """Remove the oldest request, which is done, and return its outputs or raise its error."""

    @abstractmethod
    async def _report_progress(self) -> None: ...

    @abstractmethod
    async def _end(self) -> None:
        """Stop what is under way."""

    @property
    def _may_send(self) -> bool:
        """Whether to send another request. If not, one that is under way must change that."""
        return True

    @property
    def _is_exhausted(self) -> bool:
        # In this order, since the reader may add a last request and then end.
        return self._source.has_ended and not self._source.ready

    async def _send_until_result(self) -> bool:
        """Send requests as they come, until the oldest is done. False if there are no more."""
        while True:
            await self._consumer.checkpoint()  # much that is ready must not starve an event loop
            await self._attend()
            if self._source.ready and self._may_send:
                await self._send(self._source.ready.popleft())
            elif self._sent and self._sent[0].future.done():
                return True
            elif not self._sent and self._is_exhausted:
                return False
            else:
                await self._sleep()

    async def _attend(self) -> None:
        """The periodic work that the consumer does whenever it is inside the map."""
        if time.perf_counter() - self._reported >= PROGRESS_INTERVAL:
            await self._report_progress()
            self._reported = time.perf_counter()

    async def _sleep(self) -> None:
        await self._consumer.sleep(PROGRESS_INTERVAL)

    async def _stop_reading(self) -> None:
        is_cancelled = not isinstance(self._error, Exception | None)
        deadline = time.perf_counter() + (0 if is_cancelled else _PATIENCE)
        try:
            while not self._source.has_ended and (left := deadline - time.perf_counter()) > 0:
                await self._consumer.sleep(left)
        finally:
            await self._source.interrupt()
