"""Finding out which callbacks a delegate has."""

from __future__ import annotations

import difflib
import functools
import inspect
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from serrano_py.core.delegation import Delegates
from serrano_py.core.errors import InputError
from serrano_py.core.protocols import OperatorCalculationDelegate
from serrano_py.runs.ctrl_c import interruptible

#: The names of a step's callbacks, by whether the step is a gradient's.
BEGIN = {False: "operator_will_begin_computation", True: "operator_will_begin_grads_computation"}
END = {False: "operator_did_end_computation", True: "operator_did_end_grads_computation"}
FAIL = "operator_did_fail"
RUN_BEGIN, RUN_PROGRESS, RUN_END = "run_will_begin", "run_did_progress", "run_did_end"
LOAD_PROGRESS = "load_did_progress"

#: The callbacks that the work waits for, and those that no cancellation interrupts.
LOCK_STEP = frozenset([*BEGIN.values(), *END.values(), FAIL])
ENDINGS = frozenset([*END.values(), FAIL, RUN_END])

_OF_RUNS = (*BEGIN.values(), *END.values(), FAIL, RUN_BEGIN, RUN_PROGRESS, RUN_END)
_NAMES = (*_OF_RUNS, LOAD_PROGRESS)
_INHERITED = {
    getattr(OperatorCalculationDelegate, name) for name in (*BEGIN.values(), *END.values())
}


class CountsRuns(ABC):
    """A delegate of ours that counts the runs of a map together, however far apart they come.

    `expected` is their number, or 0 if that is unknown.
    """

    @abstractmethod
    def _map_will_begin(self, expected: int) -> None: ...

    @abstractmethod
    def _map_did_end(self, expected: int, is_complete: bool) -> None: ...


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
        methods = {
            name: method for name in _NAMES if (method := getattr(delegate, name, None)) is not None
        }
        _check(delegate, methods)
        self.callbacks = {
            name: Callback(method, inspect.iscoroutinefunction(method))
            for name, method in methods.items()
            if getattr(method, "__func__", None) not in _INHERITED
        }
        steps = [callback for name, callback in self.callbacks.items() if name in LOCK_STEP]
        self.lock_step = bool(steps)
        #: Whether the work may have to wait for the event loop.
        self.awaits = any(callback.is_async for callback in steps)

    def refuse_async(self, names: Sequence[str] = _OF_RUNS) -> None:
        for name, callback in self.callbacks.items():
            if callback.is_async and name in names:
                raise InputError(
                    f"{type(self.delegate).__name__}.{name} is an async def, which only an async"
                    " call can await: use the method that ends in _async, or make it a plain def."
                )


def _check(delegate: Any, methods: dict[str, Any]) -> None:
    """Refuse what could never be called, and point out a method that was meant to be."""
    kind: Any = type(delegate)
    own = [name for name in getattr(delegate, "__dict__", ()) if callable(vars(delegate)[name])]
    slips = _misspelt(kind, *own)
    for name, meant in slips:
        warnings.warn(
            f"The delegate {kind.__name__} has a method {name}, which is never called."
            f" Did you mean {meant}?",
            stacklevel=_outside_the_package(),
        )
    for name, method in methods.items():
        if not callable(method):
            raise InputError(f"The delegate's {name} must be a method, not {method!r}.")
    if not (methods or slips or hasattr(delegate, "sees_every_node")):
        raise InputError(
            f"{delegate!r} cannot be a delegate: it has none of the methods {', '.join(_NAMES)}."
        )


@functools.lru_cache(maxsize=256)
def _misspelt(kind: Any, *own: str) -> list[tuple[str, str]]:
    """Public methods that are nearly callbacks which the delegate lacks, with those callbacks."""
    names = [name for name in dir(kind) if callable(getattr(kind, name, None))] + list(own)
    absent = [n for n in _NAMES if n not in names or getattr(kind, n, None) in _INHERITED]
    return [
        (name, meant)
        for name in names
        if name not in _NAMES and not name.startswith("_")
        for meant in difflib.get_close_matches(name.lower(), _NAMES, 1, _likeness(name))
        if meant in absent
    ]


def _likeness(name: str) -> float:
    """How similar to a callback's name `name` must be, to count as a misspelling of it.

    That is one wrong letter in seven, or more if it begins as callbacks do.
    """
    return 0.6 if re.match("(run|operator|load)_(will|did)_", name) else 0.85


def _outside_the_package() -> int:
    """The `stacklevel` at which a warning from our caller points to the user's own line."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith("serrano_py."):
        frame, level = frame.f_back, level + 1
    return level


def listeners_of(*delegates: Delegates) -> list[Listener]:
    """A listener for each distinct delegate. Lists are flattened, and None is skipped."""
    found: dict[int, Any] = {}
    for each in delegates:
        if isinstance(each, list | tuple) and not any(hasattr(each, name) for name in _NAMES):
            found |= {id(delegate): delegate for delegate in each if delegate is not None}
        elif each is not None:  # which may be a subclass of list itself
            found[id(each)] = each
    return [*map(Listener, found.values())] if found else []


def merged(first: Sequence[Listener], second: Iterable[Listener]) -> list[Listener]:
    return [*first, *(b for b in second if all(a.delegate is not b.delegate for a in first))]


def callbacks(listeners: Sequence[Listener], name: str) -> list[Callback]:
    return [listener.callbacks[name] for listener in listeners if name in listener.callbacks]
