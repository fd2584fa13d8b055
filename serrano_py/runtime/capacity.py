"""What a scheduler's runs share: its threads, its working memory, and the room to be admitted."""

from __future__ import annotations

import atexit
import threading
import weakref
from concurrent.futures import CancelledError

from serrano_py.core.caches import COMPILE_LOCK
from serrano_py.core.cancellation import current_run
from serrano_py.core.errors import OverloadedError, SerranoError
from serrano_py.core.forking import restart_after_fork
from serrano_py.runtime.arenas import Arenas
from serrano_py.runtime.execution import Execution, Scope
from serrano_py.runtime.fibers import Gate, Job
from serrano_py.runtime.pool import Pool, current_pool

# Small runs and large ones queue apart, so that a short run never waits behind long ones.
_SMALL_RUN_BYTES = 16 << 20
_SMALL_BYTES_PER_WORKER, _SMALL_RUNS_PER_WORKER = 24 << 20, 8


class Capacity:
    def __init__(self, workers: int, max_pending: int | None) -> None:
        self.workers, self.max_pending = workers, max_pending
        self._closed = _exiting.is_set()
        self._start_afresh()
        restart_after_fork(self)
        _all.add(self)

    def restart(self) -> None:
        # The parent's threads may have held any lock of theirs, so none of it is ever cleaned up.
        if self._retirement is not None:
            self._retirement.detach()
        _inherited.append((self._pool, self._runs))
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.arenas = Arenas(self.workers + 2)
        self._pool: Pool | None = None
        self._retirement: weakref.finalize[[bool], Capacity] | None = None
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._runs: dict[Execution, None] = {}
        self._small = Gate(
            _SMALL_RUNS_PER_WORKER * self.workers, _SMALL_BYTES_PER_WORKER * self.workers
        )
        self._large = Gate(max(self.workers, 2))

    @property
    def pool(self) -> Pool:
        """The threads, which start when they are first needed."""
        if self._pool is None:
            with self._changed:
                if self._pool is None:
                    self._pool = Pool(self.workers)
                    self._retirement = weakref.finalize(self, self._pool.shut_down, False)
                    self._retirement.atexit = False
        return self._pool

    def owns(self, pool: Pool | None) -> bool:
        return pool is not None and pool is self._pool

    def post(self, job: Job) -> None:
        self.pool.post(job)

    def lane(self, nbytes: int) -> Gate:
        return self._small if nbytes <= _SMALL_RUN_BYTES else self._large

    @property
    def pending(self) -> int:
        return len(self._runs)

    def runs_that_need(self, thread: int) -> list[Execution]:
        """The runs with async callbacks for an event loop on `thread`."""
        return [run for run in list(self._runs) if run.needs_loop_on(thread)]

    def enrol(self, execution: Execution) -> None:
        """Count a run as pending, unless it is refused. One that an accepted run makes never is."""
        with self._lock:
            may_refuse = self._closed or self.max_pending is not None
            if (
                may_refuse
                and execution not in self._runs
                and not self._is_within_a_run(execution.parent)
            ):
                if self._closed:
                    raise SerranoError("The scheduler has been closed.")
                if self.max_pending is not None and len(self._runs) >= self.max_pending:
                    raise OverloadedError(
                        f"The scheduler already has its max_pending of {self.max_pending} runs."
                    )
            self._runs[execution] = None

    def _is_within_a_run(self, scope: object) -> bool:
        return isinstance(scope, Scope) and not self._runs.keys().isdisjoint(
            [scope.execution, *scope.execution.ancestors()]
        )

    def discharge(self, execution: Execution) -> None:
        self._runs.pop(execution, None)
        if self._closed:
            with self._changed:
                self._changed.notify_all()

    def close(self, cancel: bool) -> None:
        if self.owns(current_pool()) or self._is_within_a_run(current_run.get()):
            raise SerranoError("A scheduler cannot be closed from within one of its own runs.")
        if self.runs_that_need(threading.get_ident()):
            raise SerranoError(
                "Closing would block the event loop that pending runs need for their async"
                " delegates: await those runs first, or call close in another thread."
            )
        with self._changed:
            self._closed = True
        try:
            self._drain(cancel)
        except KeyboardInterrupt:
            self._drain(cancel=True)
            self._shut_down()
            raise
        self._shut_down()

    def _drain(self, cancel: bool) -> None:
        if cancel:
            self._stop_all("The scheduler was closed.")
        while self.pending:
            with self._changed:
                self._changed.wait_for(lambda: not self._runs, timeout=0.05)

    def _shut_down(self) -> None:
        pool = self._pool
        if pool is not None:
            pool.shut_down(wait=True)
        self.arenas = Arenas(0)

    def _stop_all(self, why: str) -> None:
        # The latest first, or each run that ends would let a queued one start.
        for execution in reversed(list(self._runs)):
            execution.stop(CancelledError(why))


_all: weakref.WeakSet[Capacity] = weakref.WeakSet()
_inherited: list[object] = []
_exiting = threading.Event()


@atexit.register
def _stop_everything() -> None:
    """A thread that is still in generated code, or in LLVM, at the end would crash the process."""
    _exiting.set()
    for capacity in list(_all):
        capacity._closed = True
        capacity._stop_all("The interpreter is exiting.")
    for capacity in list(_all):
        capacity._shut_down()
    COMPILE_LOCK.acquire()  # for good: daemon threads may be loading models
