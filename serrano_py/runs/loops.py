"""Awaiting a user's `async def`: on the caller's event loop, or on one of ours if it has none."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import anyio

from serrano_py.core.cancellation import current_run
from serrano_py.core.host import at_fork
from serrano_py.pool.threads import Job
from serrano_py.runs.event_loops import EventLoop

if TYPE_CHECKING:
    from serrano_py.runs.active import RunScope

Call = Callable[[], Awaitable[None]]


async def await_call(call: Call, scope: RunScope) -> None:
    """Await `call()` in this task, which only the run cancels. What it raises stops the run.

    The task is shielded from the caller's cancellation, which arrives by way of the run instead.
    """
    run, cancel_scope, token = scope.run, anyio.CancelScope(shield=True), current_run.set(scope)
    # asyncio's code expects to be cancelled once, and to await as it cleans up. A scope would
    # cancel each of those awaits too, as trio's code expects.
    loop = EventLoop.current()
    task = asyncio.current_task() if loop.is_asyncio else None
    cancels: list[Callable[[], object]] = [cancel_scope.cancel if task is None else task.cancel]

    def interrupt() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon(lambda: cancels and cancels.pop()())

    try:
        with cancel_scope:
            if not scope.shielded:
                run.attach(interrupt)
            await call()
    except GeneratorExit:
        raise
    except BaseException as error:
        if cancels or not isinstance(error, asyncio.CancelledError):
            run.stop(error)
    cancels.clear()
    run.detach(interrupt)
    current_run.reset(token)


def call_on_own_loop(call: Call, scope: RunScope, context: contextvars.Context, done: Job) -> None:
    """Await `call()` on a background event loop, for a caller that has no loop.

    There is one loop for each depth of nesting, since a nested sync call may block the loop above.
    """
    loop = _loop_at(sum(1 for _ in scope.run.ancestors()))

    async def await_and_resume() -> None:
        await await_call(call, scope)
        done()

    def start() -> None:
        _tasks.add(task := loop.create_task(await_and_resume(), context=context))
        task.add_done_callback(_tasks.discard)

    loop.call_soon_threadsafe(start)


_loops: dict[int, asyncio.AbstractEventLoop] = {}
_tasks: set[asyncio.Task[None]] = set()  # a loop holds them only weakly
at_fork(after_in_child=_loops.clear)  # their threads are not in the child


def _loop_at(depth: int) -> asyncio.AbstractEventLoop:
    if depth not in _loops:
        loop = asyncio.new_event_loop()

        def serve() -> None:
            with contextlib.closing(loop):
                loop.run_forever()

        try:  # before the loop is shared: one that no thread runs would hang every later call
            threading.Thread(target=serve, name="serrano loop", daemon=True).start()
        except RuntimeError:
            loop.close()
            raise
        if _loops.setdefault(depth, loop) is not loop:
            loop.call_soon_threadsafe(loop.stop)
    return _loops[depth]
