"""Running the operators of a list side by side, each as soon as those before it have ended."""

from __future__ import annotations

import graphlib
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Container

from serrano_py.pool.threads import Job
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.driver import Driver, suspend


async def perform_all(
    run: ActiveRun,
    order: graphlib.TopologicalSorter[int],
    perform: Callable[[int], Awaitable[None]],
    awaiting: Container[int],
) -> None:
    """Perform the tasks of `order` concurrently, each once those before it are done.

    At most one task per worker is under way, so that a delegate hears of a beginning only when the
    work does begin. Those that are `awaiting` hold no worker, and so do not count.
    """
    await suspend(_TaskGraph(run, order, perform, awaiting).start)
    run.check()


class _TaskGraph:
    def __init__(
        self,
        run: ActiveRun,
        order: graphlib.TopologicalSorter[int],
        perform: Callable[[int], Awaitable[None]],
        awaiting: Container[int],
    ) -> None:
        self._run, self._order, self._perform, self._awaiting = run, order, perform, awaiting
        self._lock = threading.Lock()
        self._ready: deque[int] = deque()
        self._under_way, self._free_workers = 1, run.admission.workers
        self._when_done: list[Job] = []

    def start(self, when_done: Job) -> None:
        self._when_done.append(when_done)
        self._advance()

    async def _task(self, index: int) -> None:
        try:
            await self._run.to_pool()
            await self._perform(index)
        except GeneratorExit:
            raise
        except BaseException as error:
            self._run.stop(error)
        self._advance(index)

    def _advance(self, *ended: int) -> None:
        with self._lock:
            self._order.done(*ended)
            self._free_workers += sum(index not in self._awaiting for index in ended)
            starting = [] if self._run.stopped else self._take()
            self._under_way += len(starting) - 1
            is_done = not self._under_way
        for index in starting:
            Driver(self._task(index))()
        if is_done:
            self._when_done.pop()()

    def _take(self) -> list[int]:
        ready = sorted(self._order.get_ready())
        self._ready += (index for index in ready if index not in self._awaiting)
        working = [self._ready.popleft() for _ in range(min(self._free_workers, len(self._ready)))]
        self._free_workers -= len(working)
        return [index for index in ready if index in self._awaiting] + working
