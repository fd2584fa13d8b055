"""The part that lives on the cluster."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import threading
import time
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import distributed

from serrano_py.core.errors import SerranoError
from serrano_py.models.model import Model, adopting, runner_of
from serrano_py.models.runner import Arrays
from serrano_py.runs.run import Run
from serrano_py.serving.scheduler import Scheduler

_ATTEMPTS = 3  # to send a model to a worker that lives


class BatchResult(NamedTuple):
    outputs: Arrays
    #: A duration, since the clocks of two machines cannot be compared.
    seconds: float
    #: A number that tells this thread from those of other workers.
    thread: int


class Replica(distributed.WorkerPlugin):
    """One worker's copy of a model.

    Dask sends a plugin once to each worker, later ones included. Scattered data would be lost
    with the workers that hold it, and Dask drops its idle copies and fetches them again.
    """

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        self._model: Model | None = None

    def setup(self, worker: distributed.Worker) -> None:
        self._lock, self._threads = threading.Lock(), worker.state.nthreads
        self._drawing = threading.Lock()

    def model(self) -> Model:
        """Compiled by the first task, since `setup` runs on the worker's event loop."""
        with self._lock:
            if self._model is None:
                graph, options = pickle.loads(self._pickled)
                scheduler = Scheduler(self._threads)
                self._model = adopting(graph, dataclasses.replace(options, scheduler=scheduler))
                self._pickled = b""
            return self._model

    @contextlib.contextmanager
    def drawing_as(self, draw: int | None) -> Iterator[None]:
        """Make the block's run number `draw` in the seeded streams. Such runs go one at a time."""
        if draw is None:
            yield
            return
        with self._drawing:
            runner_of(self.model()).graph.draws.count = draw - 1
            yield


class Lease(distributed.SchedulerPlugin):
    """A plugin that removes a model's replicas when its client leaves, as Dask would not."""

    def __init__(self, name: str, client: str) -> None:
        self._name, self._client = name, client

    def remove_client(self, scheduler: distributed.Scheduler, client: str) -> None:
        if client == self._client:
            scheduler.loop.add_callback(uninstall, self._name, scheduler)


async def install(
    name: str, client: str, pickled: bytes, dask_scheduler: distributed.Scheduler
) -> None:
    """Give each worker a replica, as `Client.register_plugin` would.

    That fails as soon as one worker does, while the others are still receiving.
    """
    dask_scheduler.worker_plugins[name] = plugin = pickle.dumps(Replica(pickled))
    try:
        await _broadcast({"op": "plugin-add", "name": name, "plugin": plugin}, dask_scheduler)
    finally:
        # The lease begins only now, since a removal could overtake the weights.
        dask_scheduler.add_plugin(Lease(name, client), name=name)
        if client not in dask_scheduler.clients:
            await uninstall(name, dask_scheduler)


async def _broadcast(message: dict[str, Any], scheduler: distributed.Scheduler) -> None:
    """Returns once each worker has had `message`, or has left the cluster."""
    workers = list(scheduler.workers)
    for _ in range(_ATTEMPTS):
        replies = await scheduler.broadcast(msg=message, workers=workers, on_error="return")
        workers = [w for w in scheduler.workers if isinstance(replies.get(w), Exception)]
        if not workers:
            return
    raise replies[workers[0]]


def is_installed(name: str, dask_scheduler: distributed.Scheduler) -> bool:
    return name in dask_scheduler.plugins


async def uninstall(name: str, dask_scheduler: distributed.Scheduler) -> None:
    if is_installed(name, dask_scheduler):
        dask_scheduler.remove_plugin(name)
        await dask_scheduler.unregister_worker_plugin(None, name)


def run_batch(name: str, feeds: Arrays, draw: int | None) -> BatchResult:
    worker: Any = distributed.get_worker()
    if (replica := worker.plugins.get(name)) is None:
        raise SerranoError(
            "The model left the cluster when the Dask client lost its connection:"
            " start a new map, which sends it again."
        )
    model = replica.model()
    with replica.drawing_as(draw):
        start = time.perf_counter()
        # Naming the outputs leaves out the assignments, which would set the replicas apart.
        outputs = model.run(feeds, model.outputs, delegate=_StopsUnwanted(worker))
    thread = zlib.crc32(f"{worker.address} {threading.get_ident()}".encode())
    return BatchResult(outputs, time.perf_counter() - start, thread)


class _StopsUnwanted:
    """Dask only marks a running task as cancelled, and lets it finish. This stops its kernels."""

    def __init__(self, worker: distributed.Worker) -> None:
        self._task = worker.state.tasks[worker.get_current_task()]

    def run_did_progress(self, run: Run) -> None:
        if self._task.state == "cancelled":
            raise distributed.Reschedule  # no error: Dask may yet come to want the task again
