"""Finding out which callbacks a delegate has."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from serrano_py.core.errors import InputError
from serrano_py.core.protocols import OperatorCalculationDelegate
from serrano_py.runtime.ctrl_c import interruptible

BEGIN = {False: "operator_will_begin_computation", True: "operator_will_begin_grads_computation"}
END = {False: "operator_did_end_computation", True: "operator_did_end_grads_computation"}
FAIL = "operator_did_fail"
RUN_BEGIN, RUN_PROGRESS, RUN_END = "run_will_begin", "run_did_progress", "run_did_end"

_LOCK_STEP = (*BEGIN.values(), *END.values(), FAIL)
_NAMES = (*_LOCK_STEP, RUN_BEGIN, RUN_PROGRESS, RUN_END)
_INHERITED = {
    getattr(OperatorCalculationDelegate, name) for name in (*BEGIN.values(), *END.values())
}


class Callback(NamedTuple):
    function: Callable[..., Any]
    is_async: bool

    @interruptible
    def call(self, *arguments: Any) -> None:
        """Call one that is a plain `def`."""
        outcome = self.function(*arguments)
        if outcome is not None and inspect.iscoroutine(outcome):
            outcome.close()
            raise InputError(
                f"A delegate's plain def returned the coroutine {outcome.__qualname__},"
                " which nothing would await: make it an async def."
            )


class Listener:
    """One delegate's callbacks, by name."""

    __slots__ = ("awaits", "callbacks", "delegate", "lock_step", "sees_every_node")

    def __init__(self, delegate: Any) -> None:
        if isinstance(delegate, type):
            raise InputError(f"A delegate is an instance: write {delegate.__name__}().")
        self.delegate = delegate
        #: Whether it asks for runs in which no node is fused.
        self.sees_every_node = getattr(delegate, "sees_every_node", False) is True
        self.callbacks = {
            name: Callback(method, inspect.iscoroutinefunction(method))
            for name in _NAMES
            if (method := getattr(delegate, name, None)) is not None
            and getattr(method, "__func__", None) not in _INHERITED
        }
        steps = [self.callbacks[name] for name in _LOCK_STEP if name in self.callbacks]
        self.lock_step = bool(steps)
        #: Whether the work may have to wait for the event loop.
        self.awaits = any(callback.is_async for callback in steps)

    def refuse_async(self) -> None:
        for name, callback in self.callbacks.items():
            if callback.is_async:
                raise InputError(
                    f"{type(self.delegate).__name__}.{name} is an async def, which only an async"
                    " call can await: use the method that ends in _async, or make it a plain def."
                )


def listeners_of(*delegates: Any) -> list[Listener]:
    """Each argument is None, a delegate or a list of them. One that comes twice counts once."""
    found: dict[int, Any] = {}
    for each in delegates:
        if each is not None:
            # A delegate may be a subclass of list itself.
            several = isinstance(each, list | tuple) and not any(hasattr(each, n) for n in _NAMES)
            found |= {id(d): d for d in (each if several else [each]) if d is not None}
    return [*map(Listener, found.values())] if found else []


def merged(first: Sequence[Listener], second: Iterable[Listener]) -> list[Listener]:
    return [*first, *(b for b in second if all(a.delegate is not b.delegate for a in first))]


def callbacks(listeners: Sequence[Listener], name: str) -> list[Callback]:
    return [listener.callbacks[name] for listener in listeners if name in listener.callbacks]
