"""Waiting for a run under asyncio, uvloop or trio."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from typing import cast

import anyio
import anyio.abc
import anyio.lowlevel

from serrano_py.pool.threads import Job, blocking, current_pool
from serrano_py.runs.active import (
    PROGRESS_INTERVAL,
    ActiveRun,
    Arguments,
    Caller,
    Result,
    RunScope,
    Work,
)
from serrano_py.runs.driver import Once
from serrano_py.runs.event_loops import Bell, EventLoop
from serrano_py.runs.listeners import RUN_PROGRESS, callbacks
from serrano_py.runs.loops import await_call


async def run_awaiting(
    run: ActiveRun, work: Work[*Arguments, Result], *arguments: *Arguments
) -> Result:
    """`work(run, *arguments)`. A cancellation stops it, and is raised once it has stopped."""
    caller = _AwaitingCaller(run)
    await caller.catching(anyio.lowlevel.checkpoint_if_cancelled)
    run.start(caller, work, arguments)
    if current_pool() is None:
        await caller.wait()
    else:
        with blocking():  # an operator has started an event loop of its own
            await caller.wait()
    return cast(Result, run.outcome())


class _AwaitingCaller(Caller):
    def __init__(self, run: ActiveRun) -> None:
        self._run, self.loop_thread = run, threading.get_ident()
        self._loop, self._bell = EventLoop.current(), Bell()
        self._jobs: deque[Job] = deque()
        self._calls: deque[tuple[Callable[[], Awaitable[None]], RunScope, Job]] = deque()
        #: What tells the run that a call is over, for each call that is queued or under way.
        self._unfinished: set[Job] = set()
        self._over = self._cancelled = self._gone = False
        self._next_report = math.inf
        if run.listeners and callbacks(run.listeners, RUN_PROGRESS):
            self._next_report = anyio.current_time() + PROGRESS_INTERVAL

    # Called on any thread.

    def post(self, job: Job) -> None:
        self._jobs.append(job)
        self._wake()

    def call_on_loop(self, call: Callable[[], Awaitable[None]], scope: RunScope, done: Job) -> None:
        self._unfinished.add(done := Once(done))
        self._calls.append((call, scope, done))
        self._wake()

    def run_did_end(self) -> None:
        self._over = True
        self._wake()

    def _wake(self) -> None:
        try:
            self._bell.ring()
        except RuntimeError:  # the loop has closed
            self._gone = True
        if self._gone:
            self._abandon()

    def _abandon(self) -> None:
        """The event loop has gone, so stop the run and let it unwind without awaiting anything."""
        self._gone = True
        if not self._over:
            self._run.stop(CancelledError("The event loop was closed."))
        for done in list(self._unfinished):
            done()

    # Called on the loop.

    async def wait(self) -> None:
        """Until the run is over, however often this task is cancelled."""
        if self._over:
            return
        # A run that went on waiting for a closed loop would stay pending in the scheduler for ever.
        self._loop.watch_for_close(self._abandon)
        await self.catching(self._serve)
        self._loop.stop_watching(self._abandon)

    async def _serve(self, tasks: anyio.abc.TaskGroup | None = None) -> None:
        """Do what the run posts until it is over. A task group is made only if a call needs one."""
        while not self._over:
            if self._jobs:
                self._jobs.popleft()()
            elif self._calls and tasks is None:
                async with anyio.create_task_group() as group:
                    await self._serve(group)
            else:
                # A call stays queued until a task takes it: asyncio may cancel one that is new.
                for _ in range(len(self._calls)):
                    if tasks is not None:
                        tasks.start_soon(self._make_call)
                await self.catching(self._sleep)

    def _sleep(self) -> Awaitable[None]:
        needs_scope = self._cancelled or self._next_report < math.inf
        return self._sleep_in_scope() if needs_scope else self._bell.wait(self._loop)

    async def _sleep_in_scope(self) -> None:
        # A second `Task.cancel` pierces the shield, and is caught like the first.
        with anyio.CancelScope(deadline=self._next_report, shield=self._cancelled):
            await self._bell.wait(self._loop)
        if anyio.current_time() >= self._next_report:
            self._run.report_progress()
            self._next_report = anyio.current_time() + PROGRESS_INTERVAL

    async def catching(self, function: Callable[[], Awaitable[None]]) -> None:
        """Await `function`. An interruption stops the run, and replaces the run's own error."""
        try:
            await function()
        except BaseException as interruption:
            if self._gone or isinstance(interruption, GeneratorExit):
                self._abandon()  # the task is being destroyed, and can await nothing more
                raise
            is_first, self._cancelled = not self._cancelled, True
            self._run.stop(interruption, overrides=is_first)

    async def _make_call(self) -> None:
        if not self._calls:
            return
        call, scope, done = self._calls.popleft()
        try:
            await await_call(call, scope)
        except GeneratorExit:
            self._abandon()
            raise
        self._unfinished.discard(done)
        done()
