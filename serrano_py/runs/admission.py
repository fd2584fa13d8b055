"""A scheduler's register of pending runs: refusing too many, closing, and stopping at exit.

Which of the pending runs may work now is decided in `room.py`.
"""

from __future__ import annotations

import atexit
import functools
import threading
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError

from serrano_py.core.caches import COMPILE_LOCK
from serrano_py.core.cancellation import current_run
from serrano_py.core.errors import OverloadedError, SerranoError
from serrano_py.core.forking import restart_after_fork
from serrano_py.core.host import usable_memory
from serrano_py.pool.threads import Pool, current_pool
from serrano_py.runs.active import ActiveRun, RunScope
from serrano_py.runs.room import Room

#: The fraction of the process's usable memory that runs may hold. The rest is for weights, states,
#: feeds and the program.
_SHARE_FOR_RUNS = 1 / 4


class Admission:
    """One pool, and the runs that are pending on it.

    Its threads end when this is closed or dropped.
    """

    def __init__(self, workers: int, max_pending: int | None, batching: bool) -> None:
        self.workers, self.max_pending, self.batching = workers, max_pending, batching
        self._closed = _exiting.is_set()
        self._start_afresh()
        restart_after_fork(self)
        _all.add(self)

    def _restart(self) -> None:
        # After a fork, the old pool's locks may be held by threads that no longer exist. So keep it
        # alive for ever, and never run its finalizer.
        self._retirement.detach()
        _inherited.append((self.pool, self._runs))
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.pool = Pool(self.workers)
        self._retirement = weakref.finalize(self, self.pool.shut_down, False)
        self._retirement.atexit = False
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._runs: dict[ActiveRun, None] = {}
        #: The runs that are awaited, by the thread of their event loop.
        self._awaited: dict[int, dict[ActiveRun, None]] = {}
        self.room = Room(int(_SHARE_FOR_RUNS * usable_memory()))

    @property
    def pending(self) -> int:
        return len(self._runs)

    @property
    def is_refusing(self) -> bool:
        """Whether it is closed or full. `enrol` makes a few exceptions."""
        limit = self.max_pending
        return self._closed or (limit is not None and len(self._runs) >= limit)

    def runs_awaited_on(self, thread: int | None) -> Collection[ActiveRun]:
        """The runs of the event loop on `thread`. Other threads may change the collection."""
        return () if thread is None else self._awaited.get(thread, ())

    def runs_that_need(self, thread: int | None) -> list[ActiveRun]:
        """The runs with async callbacks or operators, which cannot end if `thread` blocks."""
        return [run for run in list(self.runs_awaited_on(thread)) if run.needs_loop]

    def enrol(self, run: ActiveRun) -> None:
        """Count a run as pending, or refuse it.

        A call nested in an accepted run is never refused.
        """
        with self._lock:
            if self.is_refusing and run not in self._runs and not self._is_within_a_run(run.parent):
                if self._closed:
                    raise SerranoError("The scheduler has been closed.")
                if not run.is_continuation:
                    raise OverloadedError(
                        f"The scheduler already has its max_pending of {self.max_pending} runs."
                    )
            self._runs[run] = None
        if (thread := run.caller.loop_thread) is not None:
            self._awaited.setdefault(thread, {})[run] = None

    def _is_within_a_run(self, scope: object) -> bool:
        return isinstance(scope, RunScope) and not self._runs.keys().isdisjoint(
            [scope.run, *scope.run.ancestors()]
        )

    def discharge(self, run: ActiveRun) -> None:
        self._runs.pop(run, None)
        if (thread := run.caller.loop_thread) in self._awaited:
            self._awaited[thread].pop(run, None)
        if self._closed:
            with self._changed:
                self._changed.notify_all()

    def close(self, cancel: bool) -> None:
        if current_pool() is self.pool or self._is_within_a_run(current_run.get()):
            raise SerranoError("A scheduler cannot be closed from within one of its own runs.")
        self._check_loop_is_spared()
        with self._changed:
            self._closed = True
        try:
            self._drain(cancel)
        except KeyboardInterrupt:
            self._drain(cancel=True)
            self.pool.shut_down(wait=True)
            raise
        self.pool.shut_down(wait=True)

    def _check_loop_is_spared(self) -> None:
        if self.runs_that_need(threading.get_ident()):
            raise SerranoError(
                "Closing would block the event loop that pending runs need for their async"
                " delegates or operators: await those runs first, or use close_async."
            )

    def _drain(self, cancel: bool) -> None:
        if cancel:
            self._stop_all("The scheduler was closed.")
        while self.pending:
            self._check_loop_is_spared()  # a run that was being planned may now need the loop
            with self._changed:
                self._changed.wait_for(lambda: not self._runs, timeout=0.05)

    def _stop_all(self, why: str) -> None:
        # The latest first, or each run that ends would let a queued one start.
        for run in reversed(list(self._runs)):
            run.stop(CancelledError(why))


_all: weakref.WeakSet[Admission] = weakref.WeakSet()
_inherited: list[object] = []
_exiting = threading.Event()


def _report_unless_stopped(
    report: Callable[[threading.ExceptHookArgs], object], failure: threading.ExceptHookArgs
) -> None:
    """Hide the errors of daemon threads whose calls were stopped by the interpreter's exit."""
    if not isinstance(failure.exc_value, CancelledError | SerranoError):
        report(failure)


@atexit.register
def _stop_everything() -> None:
    """Stop all runs at exit. A thread that was still in a kernel or in LLVM would crash."""
    _exiting.set()
    threading.excepthook = functools.partial(_report_unless_stopped, threading.excepthook)
    for admission in list(_all):
        admission._closed = True
        admission._stop_all("The interpreter is exiting.")
    for admission in list(_all):
        admission.pool.shut_down(wait=True)
    COMPILE_LOCK.acquire()  # for good: daemon threads may be loading models
