"""NumPy's namespace, wrapped so that a call in a trace gives a handle even if it is given none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from serrano_py.tracing import calls
from serrano_py.tracing.tracer import current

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


class _ArrayType(type):
    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        is_plain = len(arguments) <= 2 and options.keys() <= {"shape", "dtype"}
        return calls.call(np.zeros if is_plain else np.ndarray, arguments, options)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, np.ndarray)


class ArrayConstructor(np.ndarray[Any, Any], metaclass=_ArrayType):
    """What `np.ndarray` is during a trace, since some programs call it for `np.empty`."""
