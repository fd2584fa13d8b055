"""The built-in `len`, `max`, `min` and `type`, for handles.

Python gives a class no say in these: `len` must return an int, `max` branches on a comparison, and
`type` ignores `__class__`. So when a trace meets one, it starts again with its *shadow* among the
globals of the module that names it, where that hides the built-in until the trace ends. On anything
but handles a shadow does what the built-in does, so other threads notice nothing.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from types import GenericAlias
from typing import Any

import numpy as np

from serrano_py.core.errors import InputError
from serrano_py.core.forking import lock_held_across_forks
from serrano_py.tracing.handles import Handle, TracedArray, TracedScalar, read
from serrano_py.tracing.tracer import Shadows, current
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


class _LikeType(type):
    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        if cls is not _Type:  # a metaclass that was defined meanwhile
            return super().__call__(*arguments, **options)
        is_handle = len(arguments) == 1 and isinstance(arguments[0], Handle)
        return arguments[0].__class__ if is_handle else type(*arguments, **options)

    def __instancecheck__(cls, value: Any) -> bool:
        return type.__instancecheck__(type if cls is _Type else cls, value)


class _Type(type, metaclass=_LikeType):
    """It is a class, since `type` is also subclassed and given to `isinstance`."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]


_SHADOWS = {
    "len": _len,
    "max": _extreme(max, operator.gt),
    "min": _extreme(min, operator.lt),
    "type": _Type,
}
#: How many traces need each shadow in each module.
_users = Counter[tuple[int, str]]()
_lock = lock_held_across_forks()


@contextlib.contextmanager
def shadowing(shadows: Shadows) -> Iterator[None]:
    with _lock:
        for (module, name), names in shadows.items():
            _users[module, name] += 1
            names.setdefault(name, _SHADOWS[name])
    try:
        yield
    finally:
        with _lock:
            for (module, name), names in shadows.items():
                _users[module, name] -= 1
                if not _users[module, name]:
                    del _users[module, name]
                    if names.get(name) is _SHADOWS[name]:
                        del names[name]
