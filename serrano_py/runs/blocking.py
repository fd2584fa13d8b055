"""Waiting for a run in a plain call."""

from __future__ import annotations

import contextlib
import queue
import threading
from typing import Any

from serrano_py.pool.threads import Job, blocking, current_pool
from serrano_py.runs import ctrl_c
from serrano_py.runs.active import PROGRESS_INTERVAL, ActiveRun, Arguments, Caller, Result, Work


def run_blocking(run: ActiveRun, work: Work[*Arguments, Result], *arguments: *Arguments) -> Result:
    """`work(run, *arguments)`. Ctrl-C stops it, and is raised once it has stopped."""
    # On a pool's thread the call runs inline: if workers waited for workers, the pool could
    # deadlock.
    run.inline = current_pool() is not None
    if run.listeners or run.node_listeners:
        refuse_async(run)
    result: Result = ctrl_c.guarded(_BlockingCaller(run, work, arguments).result)
    return result


def refuse_async(run: ActiveRun) -> None:
    for listener in (*run.listeners, *run.node_listeners):
        listener.refuse_async()


class _BlockingCaller(Caller):
    is_blocked, _over = True, False

    def __init__(
        self, run: ActiveRun, work: Work[*Arguments, Any], arguments: tuple[*Arguments]
    ) -> None:
        self._run, self._work, self._arguments = run, work, arguments
        self.free_thread = threading.get_ident()
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def post(self, job: Job) -> None:
        self._jobs.put(job)

    def run_did_end(self) -> None:
        self._over = True
        self._jobs.put(None)

    def result(self) -> Any:
        self._run.follow_parent()
        self._run.start(self, self._work, self._arguments)
        if not self._over:
            self._wait()
        return self._run.outcome()

    def _wait(self) -> None:
        interrupted = False
        while not self._over:
            try:
                job = self._next()
            except BaseException as interruption:
                if interrupted:  # a second Ctrl-C gives up on a `forward` that will not return
                    raise
                interrupted = True
                self._run.stop(interruption)
            else:
                (job or self._run.report_progress)()

    @ctrl_c.interruptible
    def _next(self) -> Job | None:
        ctrl_c.deliver()
        # The timeout also lets Ctrl-C through on systems where it does not end the wait.
        with contextlib.suppress(queue.Empty):
            if not self._jobs.empty():
                return self._jobs.get()
            with blocking():
                return self._jobs.get(timeout=PROGRESS_INTERVAL)
        return None
