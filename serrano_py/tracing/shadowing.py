"""The built-in `len`, `max` and `min`, for values that only a run knows.

Python gives a class no say in these: `len` must return an int, and `max` branches on a comparison.
So when a trace meets one, it starts again with the functions below among the globals of the module
that called it, where they hide the built-ins until the trace ends. On anything but handles they are
the built-ins, so other threads notice nothing.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from serrano_py.core.errors import InputError
from serrano_py.core.forking import lock_held_across_forks
from serrano_py.tracing.handles import Handle, TracedArray, TracedScalar, read
from serrano_py.tracing.tracer import current
from serrano_py.tracing.values import as_number


def _len(x: Any, /) -> Any:
    return x.shape[0] if type(x) is TracedArray and x.ndim else len(x)


def _extreme(builtin: Callable[..., Any], beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def better(best: Any, other: Any) -> Any:
        wins = beats(other, best)
        if not isinstance(wins, Handle) or wins.tracer.decide(wins.read()) is not None:
            return other if wins else best
        if np.ndim(wins):
            raise InputError(f"For {builtin.__name__} of arrays, write np.{builtin.__name__}imum.")
        winner = read(np.where(wins, other, best))
        if not wins.is_number:
            return TracedScalar(wins.tracer, winner)
        result = TracedScalar(wins.tracer, as_number(winner))
        result.bound = max(x.bound if isinstance(x, Handle) else abs(x) for x in (best, other))
        return result

    def extreme(*arguments: Any, **options: Any) -> Any:
        if options or not arguments or current() is None:
            return builtin(*arguments, **options)
        items = [*arguments[0]] if len(arguments) == 1 else arguments
        return functools.reduce(better, items) if items else builtin(items)

    return extreme


_SHADOWS = {"len": _len, "max": _extreme(max, operator.gt), "min": _extreme(min, operator.lt)}
#: How many traces need each module's shadows, by the id of its globals.
_users = Counter[int]()
_lock = lock_held_across_forks()


@contextlib.contextmanager
def shadowing(modules: Collection[dict[str, Any]]) -> Iterator[None]:
    with _lock:
        for names in modules:
            _users[id(names)] += 1
            names.update({name: x for name, x in _SHADOWS.items() if name not in names})
    try:
        yield
    finally:
        with _lock:
            _users.subtract(map(id, modules))
            for names in (names for names in modules if not _users[id(names)]):
                del _users[id(names)]
                for name in [name for name, x in _SHADOWS.items() if names.get(name) is x]:
                    del names[name]
