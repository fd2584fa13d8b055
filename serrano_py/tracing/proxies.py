"""NumPy's namespace, wrapped so that a call in a trace gives a handle even if it is given none."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import numpy as np

from serrano_py.numpy_api.complexes.pairs import is_weak
from serrano_py.tracing import calls
from serrano_py.tracing.handles import Handle
from serrano_py.tracing.tracer import current
from serrano_py.tracing.values import all_in

#: Memory that nobody has written would differ from one trace to the next.
_CLEARED: dict[Any, Any] = {np.empty: np.zeros, np.empty_like: np.zeros_like}


def proxy_for(original: Any) -> Any:
    """Constants, classes and dtypes are NumPy's own."""
    if original is np.isscalar or original is np.iterable:  # which only ask what a handle is
        return original
    if any(original is each for each in (np.linalg, np.fft, np.mgrid, np.ogrid, np.r_, np.c_)):
        return Proxy(original)
    return Proxy(original) if callable(original) and not isinstance(original, type) else original


class Proxy:
    """It passes for a function, a ufunc, a module or an object such as `np.mgrid`."""

    def __init__(self, original: Any) -> None:
        self.__wrapped__, self.__doc__ = original, original.__doc__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        function: Callable[..., Any] = self.__wrapped__
        if current() is None:
            return function(*arguments, **options)
        return calls.call(_CLEARED.get(function, function), arguments, options)

    def __getitem__(self, index: Any) -> Any:
        items = index if type(index) is tuple else (index,)
        is_join = self.__wrapped__ is np.r_ or self.__wrapped__ is np.c_
        if is_join and _has_handles(items) and str not in map(type, items):
            return _joined(self.__wrapped__, items)
        # Any handle in the index is asked for its value, so there are no symbols in the result.
        found = self.__wrapped__[index]
        return found if current() is None else calls.call(_copied, [found], {})

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__wrapped__, name)
        return found if name.startswith("_") else vars(self).setdefault(name, proxy_for(found))

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == getattr(other, "__wrapped__", other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return Proxy, (self.__wrapped__,)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _copied(grids: Any) -> Any:
    return type(grids)(map(np.copy, grids)) if isinstance(grids, list | tuple) else np.copy(grids)


def _has_handles(operand: Any) -> bool:
    return any(isinstance(x, Handle) for x in all_in(operand))


def _joined(joiner: Any, items: tuple[Any, ...]) -> Any:
    """`np.r_[items]` or `np.c_[items]`."""
    items = tuple(np.r_[x] if type(x) is slice else x for x in items)
    arrays = [calls.call(np.asarray, [x], {}) for x in items]
    types = (x.__class__() if is_weak(x) else a.dtype for x, a in zip(items, arrays, strict=True))
    dtype = np.result_type(*types)
    if joiner is np.r_:
        return np.concatenate([np.atleast_1d(x).astype(dtype) for x in arrays])
    columns = (x if x.ndim > 1 else x.reshape(-1, 1) for x in arrays)
    return np.concatenate([x.astype(dtype) for x in columns], axis=-1)


# Classes. Code calls `np.float32` and `np.ndarray`, but more often compares them or passes them on,
# and there no stand-in would do. So one is given only where the bytecode shows a call.


def is_constructor(original: Any) -> bool:
    return isinstance(original, type) and (
        original is np.ndarray or issubclass(original, np.number | np.bool_)
    )


def constructor_for(kind: type, frame: FrameType) -> Any:
    """`kind`, or its traced form if the code in `frame` is looking it up to call it."""
    if current() is None:
        return kind
    span = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    if span not in _callees_in(frame.f_code):
        return kind
    return _new_array if kind is np.ndarray else functools.partial(_converted, kind)


@functools.lru_cache(maxsize=256)
def _callees_in(code: CodeType) -> set[tuple[int | None, ...]]:
    """Where in the source the expressions are that this code calls.

    A call begins where its callee does, which is the last thing loaded that begins there.
    """
    latest: dict[tuple[int | None, ...], tuple[int | None, ...]] = {}
    callees = set()
    for each in dis.get_instructions(code):
        span = (*(each.positions or ()),)
        start = span[::2]  # the first line and the first column
        if each.opname.startswith("CALL"):
            callees.add(latest.get(start, ()))
        elif each.opname.startswith("LOAD_"):
            latest[start] = span
    return callees


def _new_array(*arguments: Any, **options: Any) -> Any:
    """Some programs call `np.ndarray` for `np.empty`."""
    is_plain = len(arguments) <= 2 and options.keys() <= {"shape", "dtype"}
    return calls.call(np.zeros if is_plain else np.ndarray, arguments, options)


def _converted(kind: type, *arguments: Any) -> Any:
    if len(arguments) != 1 or not _has_handles(arguments):
        return kind(*arguments)
    array = calls.call(np.asarray, [*arguments, kind], {})
    return array if array.ndim else array[()]
