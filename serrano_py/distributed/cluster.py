"""A model whose batches run on the workers of a Dask cluster."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Iterator
from typing import Any

import distributed

from serrano_py.core.delegation import Delegates
from serrano_py.core.errors import InputError
from serrano_py.core.tensor import as_array
from serrano_py.distributed.maps import ClusterMap
from serrano_py.distributed.remote import RemoteModel
from serrano_py.models.maps.consumers import Awaiting, Blocking, Consumer, iterate
from serrano_py.models.maps.copies import copier
from serrano_py.models.maps.sources import Feeds, source_of
from serrano_py.models.maps.windows import Window
from serrano_py.models.model import Model, runner_of
from serrano_py.models.requests import depends_on_order
from serrano_py.models.runner import Arrays
from serrano_py.runs.listeners import Listener, listeners_of

#: One to work on, and one that is ready for when that ends.
_BATCHES_PER_THREAD = 2


class ClusterModel:
    """Runs `model` on the workers of `client`. The weights travel once to each worker.

    At most `in_flight` batches are under way or waiting to be read: by default, two for each
    thread that the cluster has when a map begins.
    """

    def __init__(
        self, model: Model, client: distributed.Client, *, in_flight: int | None = None
    ) -> None:
        if not isinstance(model, Model) or not isinstance(client, distributed.Client):
            raise InputError(
                "ClusterModel takes a Model and a distributed.Client, not a"
                f" {type(model).__name__} and a {type(client).__name__}."
            )
        if in_flight is not None and not (isinstance(in_flight, int) and in_flight >= 1):
            raise InputError(f"in_flight must be a whole number from 1 up, not {in_flight!r}.")
        self._model, self._client, self._in_flight = model, client, in_flight
        self._lock = asyncio.Lock()
        self._remote: RemoteModel | None = None

    def map(
        self, batches: Iterable[Feeds], delegate: Delegates = None
    ) -> Generator[Arrays, None, None]:
        """The outputs for each batch of feeds, in order. Leaving the loop cancels the rest.

        To delegates a map is one run, whose steps are the batches. A step begins when its batch is
        sent, and ends just before its outputs are yielded. The callbacks are made in the caller's
        thread or task. If the source has no length, `run.total` counts the batches read so far, and
        `run.fraction` is 0 until the source ends. A loop that is left early gives a
        `CancelledError` as `run.error`.
        """
        if self._client.asynchronous:
            raise InputError("map would block the event loop of its own client: use map_async.")
        listeners = listeners_of(runner_of(self._model).options.delegate, delegate)
        for listener in listeners:
            listener.refuse_async()
        return iterate(self._results(Blocking(), batches, listeners))

    def map_async(
        self, batches: Iterable[Feeds] | AsyncIterable[Feeds], delegate: Delegates = None
    ) -> AsyncGenerator[Arrays, None]:
        """Like `map`, for `async for`. The batches may come from an async iterable too."""
        return self._results(
            Awaiting(), batches, listeners_of(runner_of(self._model).options.delegate, delegate)
        )

    def _results(
        self, consumer: Consumer, batches: Any, listeners: list[Listener]
    ) -> AsyncGenerator[Arrays, None]:
        copy = copier(runner_of(self._model), tuple(self._model.outputs), as_array)
        source = source_of(batches, copy, Window(0), consumer)
        return ClusterMap(self._client, source, listeners, self._prepare, self._draws()).results()

    def _draws(self) -> Iterator[int | None]:
        """Seeded draws are counted here, so that they do not depend on which worker is free."""
        runner = runner_of(self._model)
        is_seeded = depends_on_order(runner.graph, tuple(runner.graph.outputs))
        while True:
            yield int(runner.draw(training=False, is_used=True)[0]) if is_seeded else None

    async def _prepare(self) -> tuple[RemoteModel, int]:
        """The model's current parameters on the cluster, and how many batches may be in flight.

        Earlier parameters stay there until the last map on them ends.
        """
        client = await self._client  # an asynchronous one may not have connected yet
        while client.status == "connecting":  # Dask has no event for the end of a reconnection
            await asyncio.sleep(0.05)
        async with self._lock:
            if (remote := self._remote) is None or not await remote.serves(self._model):
                self._remote = None  # so that the workers need not hold both
                await (remote := RemoteModel(self._model, client)).send(self._model)
                self._remote = remote
        if self._in_flight is not None:
            return remote, self._in_flight
        return remote, _BATCHES_PER_THREAD * max(sum((await client.nthreads()).values()), 1)
