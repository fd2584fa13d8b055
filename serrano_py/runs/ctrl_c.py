"""Keeping Ctrl-C out of a run's bookkeeping.

Python raises KeyboardInterrupt between any two bytecodes of the main thread. In a loop of short
calls that is often halfway through counting a job or ending a run, which would hang later calls.
So for the length of a sync call the signal is raised only where the thread waits or is in a
user's code, and elsewhere is put off until the next such wait or the end of the call.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` adds microseconds, to make enums
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from serrano_py.core.host import at_fork

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

_interruptible: set[CodeType] = set()
_put_off: list[int] = []


class _ThreadRole(threading.local):
    def __init__(self) -> None:
        self.is_main = threading.current_thread() is threading.main_thread()


_this_thread = _ThreadRole()
# Whichever thread forks is the child's main one.
at_fork(after_in_child=lambda: setattr(_this_thread, "is_main", True))


def interruptible(function: Function) -> Function:
    """Marks a function whose callers expect any exception from it, at any moment."""
    _interruptible.add(function.__code__)
    return function


def guarded(work: Callable[[], Result]) -> Result:
    """Call `work`, which Ctrl-C reaches only within what is `interruptible`."""
    if not _this_thread.is_main:
        return work()
    # A program's own handler, such as that of `asyncio.run`, is left alone.
    outermost = _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler
    try:
        if outermost:
            _signal.signal(_signal.SIGINT, _handle)
        return work()
    finally:
        if outermost and _signal.getsignal(_signal.SIGINT) is _handle:
            _signal.signal(_signal.SIGINT, _signal.default_int_handler)
        if _put_off:
            deliver()


def deliver() -> None:
    """Raise the interruption that has been put off, if there is one."""
    if _put_off and _this_thread.is_main:
        _put_off.clear()
        raise KeyboardInterrupt


def _handle(number: int, frame: FrameType | None) -> None:
    while frame is not None and frame.f_code not in _interruptible:
        if frame.f_code is guarded.__code__:
            _put_off.append(number)
            return
        frame = frame.f_back
    _put_off.clear()
    raise KeyboardInterrupt
