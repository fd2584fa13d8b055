"""A model whose batches run on the workers of a Dask cluster."""

from __future__ import annotations

import operator
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Mapping
from typing import Any

import distributed

from serrano_py.core.errors import InputError
from serrano_py.distributed.callers import Awaiting, Blocking, iterate
from serrano_py.distributed.maps import Map
from serrano_py.distributed.shipments import Shipment
from serrano_py.runtime.listeners import listeners_of
from serrano_py.runtime.model import Arrays, Model

Feeds = Mapping[str, Any]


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
        self._lock = threading.Lock()
        self._shipment: Shipment | None = None

    def map(self, batches: Iterable[Feeds], delegate: Any = None) -> Generator[Arrays, None, None]:
        """The outputs for each batch of feeds, in order. Leaving the loop cancels the rest."""
        if self._client.asynchronous:
            raise InputError("map would block the event loop of its own client: use map_async.")
        _check_batches(batches, Iterable)
        listeners = listeners_of(self._model._delegate, delegate)
        for listener in listeners:
            listener.refuse_async()
        each = Map(Blocking(batches), listeners, operator.length_hint(batches))
        return iterate(each.results(self._shipped, self._in_flight))

    def map_async(
        self, batches: Iterable[Feeds] | AsyncIterable[Feeds], delegate: Any = None
    ) -> AsyncGenerator[Arrays, None]:
        """Like `map`, for `async for`. The batches may come from an async iterable too."""
        _check_batches(batches, Iterable, AsyncIterable)
        listeners = listeners_of(self._model._delegate, delegate)
        each = Map(Awaiting(batches), listeners, operator.length_hint(batches))
        return each.results(self._shipped, self._in_flight)

    def _shipped(self) -> Shipment:
        """The model's current parameters. Earlier ones stay until the last map on them ends."""
        with self._lock:
            if self._shipment is None or not self._shipment.serves(self._model):
                self._shipment = Shipment(self._model, self._client)
            return self._shipment


def _check_batches(batches: Any, *kinds: type) -> None:
    if isinstance(batches, Mapping) or not isinstance(batches, kinds):
        raise InputError(
            f"Expected batches to iterate over, such as [feeds], not a {type(batches).__name__}."
        )
