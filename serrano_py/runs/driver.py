"""Coroutines that belong to no event loop.

A run is an `async def`. Where it has to wait it arranges to be resumed, and whichever thread ends
the wait carries on with it. So a waiting run holds no thread, and a call that never waits never
leaves its caller's.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from serrano_py.pool.threads import Job


@types.coroutine
def suspend(arrange: Callable[[Job], object]) -> Generator[Any, None, None]:
    """Stop here until somebody calls the job that `arrange` is given."""
    yield arrange


class Driver:
    """Calling it runs a coroutine to its next wait. The coroutine handles its own errors."""

    __slots__ = ("_coroutine",)

    def __init__(self, coroutine: Coroutine[Any, None, None]) -> None:
        self._coroutine = coroutine.__await__()

    def __call__(self) -> None:
        arrange = next(self._coroutine, None)
        while arrange is not None:
            try:
                arrange(self)
                return
            except BaseException as interruption:  # Ctrl-C, on the caller's own thread
                arrange = None
                with contextlib.suppress(StopIteration):
                    arrange = self._coroutine.throw(interruption)


class Once:
    """A job that several threads may race to call. Only the first call does anything."""

    __slots__ = ("_job",)

    def __init__(self, job: Job) -> None:
        self._job = [job]

    def __call__(self) -> None:
        try:
            job = self._job.pop()
        except IndexError:
            return
        job()
