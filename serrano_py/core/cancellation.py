"""How long-running Python code learns that its run has been stopped."""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol


class Stopped(BaseException):
    """Unwinds the work of a stopped run. Its caller gets the reason, and never sees this."""


class Stoppable(Protocol):
    @property
    def stopped(self) -> bool: ...


current_run: ContextVar[Stoppable | None] = ContextVar("current_run", default=None)


def check_cancelled() -> None:
    """Raise if the run that this code is part of has been cancelled, or has failed elsewhere.

    Call it now and then in a long `forward`, and let the exception pass.
    """
    run = current_run.get()
    if run is not None and run.stopped:
        raise Stopped


def cancellable_tiles(count: int, size: int) -> Iterator[slice]:
    """`count` items in tiles of `size`, for a library whose calls cannot be interrupted."""
    for start in range(0, count, size):
        check_cancelled()
        yield slice(start, min(start + size, count))
