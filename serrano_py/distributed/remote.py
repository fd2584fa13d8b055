"""All the calls to Dask's client.

They are made on the client's own event loop, where its methods are coroutines whether the client is
asynchronous or not. Results come back as plain futures that any thread or loop can wait for.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

import cloudpickle

from serrano_py.core.errors import SerranoError
from serrano_py.distributed.workers import BatchResult, install, is_installed, run_batch, uninstall
from serrano_py.models.model import Model, runner_of
from serrano_py.models.runner import Arrays

Result = TypeVar("Result")


def check_open(client: Any) -> None:
    if client.status in ("closing", "closed"):
        raise SerranoError("The Dask client has been closed.")


def on_loop(
    client: Any, work: Callable[..., Coroutine[Any, Any, Result]], *arguments: Any
) -> Future[Result]:
    check_open(client)
    return asyncio.run_coroutine_threadsafe(work(*arguments), client.loop.asyncio_loop)


class RemoteModel:
    """One version of a model's parameters on the cluster, for as long as this object lives."""

    def __init__(self, model: Model, client: Any) -> None:
        self._client, self._name = client, f"serrano-{uuid.uuid4().hex}"
        self._version = weakref.ref(runner_of(model).parameters)
        weakref.finalize(self, _remove, client, self._name).atexit = False  # the lease sees to that

    async def send(self, model: Model) -> None:
        """With cloudpickle, so that a user's operators need not be importable on the workers."""
        options = runner_of(model).options.portable
        pickled = await asyncio.to_thread(lambda: cloudpickle.dumps((model.graph, options)))
        await self._client.run_on_scheduler(install, self._name, self._client.id, pickled)

    async def serves(self, model: Model) -> bool:
        """Only the scheduler knows whether it is still there: a lost connection ends the lease."""
        if self._version() is not runner_of(model).parameters:
            return False
        return bool(await self._client.run_on_scheduler(is_installed, self._name))

    async def compute(self, feeds: Arrays, draw: int | None) -> tuple[BatchResult, float]:
        """A batch's result, and the time that it came back. Cancelling this stops the batch."""
        task = self._client.submit(run_batch, self._name, feeds, draw, pure=False)

        def forget(fetch: asyncio.Future[BatchResult]) -> None:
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


def _remove(client: Any, name: str) -> None:
    async def remove() -> None:
        with contextlib.suppress(OSError):  # the connection has gone, and the lease with it
            if client.status == "running":
                await client.run_on_scheduler(uninstall, name)

    if client.status == "running":
        client.loop.add_callback(remove)
