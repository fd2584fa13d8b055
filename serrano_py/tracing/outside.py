"""Noticing that traced code has changed something outside itself.

A function's Python code runs only while it is traced, and a loop's body only once, so such a change
would not happen again. A write of a traced value is refused where it is made. But `counts += 1` on
a global array involves no handle, and shows only afterwards, in the array's checksum. A draw shows
likewise, in the state of its generator.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import zlib
from collections.abc import Iterator
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from serrano_py.core import trees
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced
from serrano_py.tracing import naming
from serrano_py.tracing.values import is_symbolic

_ONLY_ONCE = "The body of a loop, a branch or a vmap runs once, when it is traced, so it cannot"


class Surroundings:
    """The arrays, generators and objects that the code of some functions names."""

    def __init__(self) -> None:
        #: Each with its name and its checksum.
        self.arrays: list[tuple[Array, str, int]] = []
        #: The user's functions that are watched.
        self._functions: list[FunctionType] = []
        #: The attributes of each method's `self`, and a copy of them.
        self._objects: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._generators: set[Any] = set()
        self._seen: dict[int, Any] = {}

    def watch(self, function: Any, owner: Any = None) -> None:
        """Watch what `function` names, and so on for the functions in its closure and module."""
        if type(function) is functools.partial:
            function = function.func
        if type(function) is MethodType:
            function, owner = function.__func__, function.__self__
        if type(function) is not FunctionType or self._has_seen(function):
            return
        if hasattr(owner, "__dict__") and not self._has_seen(owner):
            self._objects.append((vars(owner), dict(vars(owner))))
        for name, value in naming.closure_of(function).items():
            self._watch_value(name, value, owner, module=None)
        if function.__globals__.get("__name__", "").partition(".")[0] in ("numpy", "serrano_py"):
            return
        self._functions.append(function)
        for name, value in [*naming.globals_of(function), *naming.attributes_of(function, owner)]:
            self._watch_value(name, value, owner, function.__globals__)

    def _watch_value(self, name: str, value: Any, owner: Any, module: Any) -> None:
        """A function in `value` is watched only if it is of this `module`, when there is one."""
        for x in _leaves_of(value):
            self.watch_if_generator(x)
            if type(x) is np.ndarray and _can_change(x) and not self._has_seen(x):
                self.arrays.append((x, name, _checksum(x)))
            function = x.__func__ if type(x) is MethodType else x
            if type(function) is FunctionType and (
                module is None or function.__globals__ is module
            ):
                self.watch(x, owner)

    def watch_if_generator(self, x: Any) -> None:
        """`np.random.rand` and `random.random` are methods of a hidden one."""
        source = x.__self__ if type(x) in (MethodType, BuiltinMethodType) else x
        if type(source) in (np.random.Generator, np.random.RandomState, random.Random):
            self._generators.add(source)

    def _has_seen(self, x: Any) -> bool:
        has_seen, self._seen[id(x)] = id(x) in self._seen, x
        return has_seen

    def generator_states(self) -> dict[Any, bytes]:
        return {generator: pickle.dumps(generator) for generator in self._generators}

    def modules_naming(self, builtin: str) -> list[dict[str, Any]]:
        """The globals of those of the functions that use this built-in."""
        users = (f for f in self._functions if (builtin,) in naming.global_names(f.__code__))
        return [f.__globals__ for f in users]

    @contextlib.contextmanager
    def around_body(self, *functions: Any) -> Iterator[None]:
        """Refuse a body that changes what the function around it has made without a handle."""
        inner = Surroundings()
        inner._seen = {id(array): array for array, _, _ in self.arrays}  # checked at the end
        for function in functions:
            inner.watch(function)
        states, variables = inner.generator_states(), inner._nonlocals()
        yield
        inner.check()
        if inner.generator_states() != states:
            raise InputError(
                f"{_ONLY_ONCE} draw from NumPy's generator. Draw with F.random_normal or its"
                " family."
            )
        for (function, name), value in inner._nonlocals().items():
            if variables.get((function, name)) is not value:
                raise InputError(f"{_ONLY_ONCE} assign to {name!r}. Carry the value, or return it.")

    def _nonlocals(self) -> dict[tuple[FunctionType, str], Any]:
        return {
            (function, name): value
            for function in self._functions
            for name, value in naming.closure_of(function).items()
            if name in naming.nonlocal_names(function.__code__)
        }

    def check(self) -> None:
        for attributes, before in self._objects:
            _take_handles_out(attributes, before)
        for array, name, checksum in self.arrays:
            if _checksum(array) != checksum:
                raise InputError(
                    f"The array {name!r} was written while the function was traced, which later"
                    " calls or iterations would not repeat. Pass it as an argument or a carry."
                )


def _take_handles_out(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    """Leave an object without handles. It may keep a table that follows from constants alone."""
    refused = []
    for name, value in [*attributes.items()]:
        handles = [*filter(_is_handle, _leaves_of(value))]
        if not all(map(_is_constant, handles)):
            refused.append(name)
            del attributes[name]
        elif handles:
            attributes[name] = trees.mapped(_without_handle, value)
    if refused:
        attributes.update({name: before[name] for name in refused if name in before})
        raise InputError(
            f"A traced method cannot assign an array to self.{refused[0]}: return it, and assign it"
            " outside."
        )


def _leaves_of(value: Any) -> list[Any]:
    try:
        return trees.flatten(value)[0]
    except RecursionError:  # it holds itself
        return []


def _is_handle(x: Any) -> bool:
    return isinstance(x, Traced) and hasattr(x, "tracer")


def _is_constant(handle: Any) -> bool:
    if not hasattr(handle, "storage") or is_symbolic(handle.storage.latest):
        return False
    return not any(view.is_symbolic for view in handle.views)


def _without_handle(x: Any) -> Any:
    return np.array(x.read()) if _is_handle(x) else x


def _can_change(array: Array) -> bool:
    return bool(array.flags.writeable) and not array.dtype.hasobject


def _checksum(array: Array) -> int:
    return zlib.crc32(array.ravel("K").view(np.uint8).data)
