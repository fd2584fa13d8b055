"""Making what runs share, such as a plan: once, off the event loop, and stalling nobody else."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Any

from serrano_py.core.host import at_fork
from serrano_py.pool.threads import blocking
from serrano_py.runs.active import PROGRESS_INTERVAL, ActiveRun

_under_way: dict[Hashable, Future[None]] = {}
at_fork(after_in_child=_under_way.clear)  # their threads are not in the child


async def build(
    run: ActiveRun, key: Hashable, make: Callable[..., object], *arguments: Any, long: bool = True
) -> None:
    """Call `make`, which fills a cache; or wait, holding no thread, for the run that is doing so.

    Look in the cache again afterwards: the other run may have failed, or made something else.
    If it may take `long`, another thread serves the pool meanwhile.
    """
    await run.leave_loop()
    other = _under_way.setdefault(key, own := Future[None]())
    if other is not own and run.inline:  # it may be in the middle of a walk, which cannot pause
        with blocking():
            while not wait([other], PROGRESS_INTERVAL).done:
                run.check()
        return
    if other is not own:
        post = run.post if run.caller.free_thread is None else run.caller.post
        await run.wait(lambda wake: other.add_done_callback(lambda _: post(wake)))
        run.check()
        return
    try:
        with blocking() if long else contextlib.nullcontext():
            run.call(make, *arguments)
    finally:
        _under_way.pop(key, None)
        own.set_result(None)
    if long and run.on_pool and not run.inline:
        await run.to_pool()  # until one of the two threads has ended, the pool has one too many
