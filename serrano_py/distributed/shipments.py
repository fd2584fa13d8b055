"""All that is said to Dask.

It is said on the client's own event loop, where its methods are coroutines whether the client is
asynchronous or not, and comes back as plain futures that any thread or loop can wait for.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
import weakref
from collections.abc import Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

import cloudpickle

from serrano_py.core.errors import SerranoError
from serrano_py.distributed.workers import Lease, Outcome, Replica, run_batch, withdraw
from serrano_py.runtime.model import Arrays, Model

Result = TypeVar("Result")


class Shipment:
    """One version of a model's parameters on the cluster, for as long as this object lives."""

    def __init__(self, model: Model, client: Any) -> None:
        self._client, self._name = client, f"serrano-{uuid.uuid4().hex}"
        self._version = weakref.ref(model._version)
        self.arrived = self._soon(self._send(model))
        weakref.finalize(self, _recall, client, self._name).atexit = False  # the lease sees to that

    def serves(self, model: Model) -> bool:
        """Whether these are still the model's parameters, and have not failed to arrive."""
        arrived = self.arrived
        failed = arrived.done() and (arrived.cancelled() or arrived.exception() is not None)
        return self._version() is model._version and not failed

    def count_threads(self) -> Future[int]:
        return self._soon(self._count_threads())

    def compute(self, feeds: Arrays) -> Future[tuple[Outcome, float]]:
        """A batch's outcome, and the time that it came back. Cancelling the future stops it."""
        return self._soon(self._compute(feeds))

    def check_connected(self) -> None:
        if self._client.status in ("closing", "closed"):
            raise SerranoError("The Dask client has been closed.")

    def _soon(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        try:
            self.check_connected()
        except SerranoError:
            work.close()
            raise
        return asyncio.run_coroutine_threadsafe(work, self._client.loop.asyncio_loop)

    async def _send(self, model: Model) -> None:
        client = await self._client  # an asynchronous one may not have connected yet
        pickled = await asyncio.to_thread(_pickled, model)
        await client.register_plugin(Lease(self._name, client.id), self._name)
        await client.register_plugin(Replica(pickled), self._name)

    async def _count_threads(self) -> int:
        return sum((await self._client.nthreads()).values())

    async def _compute(self, feeds: Arrays) -> tuple[Outcome, float]:
        task = self._client.submit(run_batch, self._name, feeds, pure=False)

        def forget(fetch: asyncio.Future[Outcome]) -> None:
            task.release()
            if not fetch.cancelled():
                fetch.exception()  # or asyncio would log one that nobody is waiting for

        # Dask has all who fetch results at once share one request. So a fetch is never cancelled:
        # that would cancel theirs too, and can leave the client unable to fetch anything.
        (fetch := asyncio.ensure_future(task)).add_done_callback(forget)
        try:
            await asyncio.wait([fetch])
            return fetch.result(), time.perf_counter()
        except CancelledError as error:  # Dask's, which is no asyncio cancellation
            raise SerranoError(f"The cluster gave up a batch: {error}") from None
        finally:
            if not task.done():
                task.release()


def _pickled(model: Model) -> bytes:
    """With cloudpickle, so that a user's operators need not be importable on the workers."""
    parts = model.graph, model._mode, model._optimize, model._fast_math
    pickled: bytes = cloudpickle.dumps(parts)
    return pickled


def _recall(client: Any, name: str) -> None:
    async def recall() -> None:
        with contextlib.suppress(OSError):  # the connection has gone, and the lease with it
            if client.status == "running":
                await client.run_on_scheduler(withdraw, name)

    if client.status == "running":
        client.loop.add_callback(recall)
