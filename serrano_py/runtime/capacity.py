"""What a scheduler's runs share: its threads, its working memory, and the room to be admitted."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING

from serrano_py.core.caches import compiling
from serrano_py.core.errors import OverloadedError, SerranoError
from serrano_py.core.forking import restart_after_fork
from serrano_py.runtime.arenas import Arenas
from serrano_py.runtime.fibers import Gate, Job
from serrano_py.runtime.pool import Pool, current_pool

if TYPE_CHECKING:
    from serrano_py.runtime.execution import Execution

# Small runs and large ones queue apart, so that a short run never waits behind long ones.
_SMALL_RUN_BYTES = 16 << 20
_SMALL_BYTES_PER_WORKER, _SMALL_RUNS_PER_WORKER = 24 << 20, 8


class Capacity:
    def __init__(self, workers: int, max_pending: int | None) -> None:
        self.workers, self.max_pending = workers, max_pending
        self._closed = False
        self.restart()
        restart_after_fork(self)
        _all.add(self)

    def restart(self) -> None:
        self.arenas = Arenas(self.workers + 2)
        self._pool: Pool | None = None
        self._changed = threading.Condition(threading.Lock())
        self._runs: set[Execution] = set()
        self._small = Gate(
            _SMALL_RUNS_PER_WORKER * self.workers, _SMALL_BYTES_PER_WORKER * self.workers
        )
        self._large = Gate(max(self.workers, 2))

    @property
    def pool(self) -> Pool:
        """The threads, which start when they are first needed."""
        if self._pool is None:
            with compiling():
                if self._pool is None:
                    self._pool = Pool(self.workers)
                    weakref.finalize(self, self._pool.shut_down, False).atexit = False
        return self._pool

    def owns(self, pool: Pool | None) -> bool:
        return pool is not None and pool is self._pool

    def post(self, job: Job) -> None:
        self.pool.post(job)

    def lane(self, nbytes: int) -> Gate:
        return self._small if nbytes <= _SMALL_RUN_BYTES else self._large

    @property
    def pending(self) -> int:
        self._drop_orphans()
        return len(self._runs)

    def enrol(self, execution: Execution) -> None:
        """Count a run as pending, unless it is refused. A nested one counts with its parent."""
        if execution in self._runs or (
            execution.parent and execution.parent.execution in self._runs
        ):
            return
        if self.max_pending is not None and len(self._runs) >= self.max_pending:
            self._drop_orphans()
        with self._changed:
            if self._closed:
                raise SerranoError("The scheduler has been closed.")
            if self.max_pending is not None and len(self._runs) >= self.max_pending:
                raise OverloadedError(
                    f"The scheduler already has its max_pending of {self.max_pending} runs."
                )
            self._runs.add(execution)

    def discharge(self, execution: Execution) -> None:
        self._runs.discard(execution)
        if self._closed:
            with self._changed:
                self._changed.notify_all()

    def close(self, cancel: bool) -> None:
        if self.owns(current_pool()):
            raise SerranoError("A scheduler cannot be closed from one of its own threads.")
        with self._changed:
            self._closed = True
        try:
            self._drain(cancel)
        except KeyboardInterrupt:
            self._drain(cancel=True)
            raise
        finally:
            self._shut_down()

    def _drain(self, cancel: bool) -> None:
        if cancel:
            self._stop_where(lambda execution: True, "The scheduler was closed.")
        while self.pending:
            with self._changed:
                self._changed.wait_for(lambda: not self._runs, timeout=0.05)

    def _shut_down(self) -> None:
        pool = self._pool
        if pool is not None:
            pool.shut_down(wait=True)
        self.arenas = Arenas(0)

    def _drop_orphans(self) -> None:
        """Stop the runs whose event loop has closed under them."""
        self._stop_where(
            lambda execution: (caller := execution.caller) is not None and caller.is_gone(),
            "The event loop was closed.",
        )

    def _stop_where(self, chosen: Callable[[Execution], bool], why: str) -> None:
        for execution in list(self._runs):
            if chosen(execution):
                execution.stop(CancelledError(why))


_all: weakref.WeakSet[Capacity] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that is still in generated code when the interpreter ends would crash it."""
    for capacity in list(_all):
        capacity._closed = True
        capacity._stop_where(lambda execution: True, "The interpreter is exiting.")
        capacity._shut_down()
