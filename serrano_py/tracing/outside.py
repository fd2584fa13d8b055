"""Noticing that a traced function has changed something outside itself.

Its Python code runs only while it is traced, so such a change would not happen again in later
calls. A write of a traced value is refused where it is made. But `counts += 1` on a global array
involves no handle, and shows only afterwards, in the array's checksum. A draw shows likewise, in the
state of its generator.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import pickle
import random
import zlib
from collections.abc import Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from serrano_py.core import trees
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced
from serrano_py.tracing.values import is_symbolic


class Surroundings:
    """The arrays and objects that the code of some functions names."""

    def __init__(self) -> None:
        #: Each with its name and its checksum.
        self.arrays: list[tuple[Array, str, int]] = []
        #: The attributes of each method's `self`, and a copy of them.
        self._objects: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._generators: set[Any] = set()
        self._seen: dict[int, Any] = {}

    def watch(self, function: Any, owner: Any = None) -> None:
        """Watch what `function` names, and what the functions of its module that it names do."""
        if type(function) is MethodType:
            function, owner = function.__func__, function.__self__
        if type(function) is not FunctionType or self._has_seen(function):
            return
        if hasattr(owner, "__dict__") and not self._has_seen(owner):
            self._objects.append((vars(owner), dict(vars(owner))))
        for name, value in _named_by(function, owner):
            with contextlib.suppress(RecursionError):
                for x in trees.flatten(value)[0]:
                    if type(x) is np.ndarray and _can_change(x) and not self._has_seen(x):
                        self.arrays.append((x, name, _checksum(x)))
                    elif type(x) is FunctionType and x.__globals__ is function.__globals__:
                        self.watch(x, owner)
                    else:
                        self.watch_if_generator(x)

    def watch_if_generator(self, x: Any) -> None:
        """`np.random.rand` and `random.random` are methods of a hidden one."""
        source = x.__self__ if type(x) in (MethodType, BuiltinMethodType) else x
        if type(source) in (np.random.Generator, np.random.RandomState, random.Random):
            self._generators.add(source)

    def generator_states(self) -> dict[Any, bytes]:
        return {generator: pickle.dumps(generator) for generator in self._generators}

    def _has_seen(self, x: Any) -> bool:
        has_seen, self._seen[id(x)] = id(x) in self._seen, x
        return has_seen

    def check(self) -> None:
        for attributes, before in self._objects:
            found = {name: xs for name, value in [*attributes.items()] if (xs := _handles_in(value))}
            for name in [name for name, xs in found.items() if not any(map(_is_traced, xs))]:
                attributes[name] = trees.mapped(_constant_of, attributes[name])  # a lazy table
                del found[name]
            if kept := [*found]:
                for name in kept:
                    del attributes[name]
                attributes.update({name: before[name] for name in kept if name in before})
                raise InputError(
                    f"A traced method cannot assign an array to self.{kept[0]}: return it, and"
                    " assign it outside."
                )
        for array, name, checksum in self.arrays:
            if _checksum(array) != checksum:
                raise InputError(
                    f"The array {name!r} was written while the function was traced, which later"
                    " calls would not repeat. Pass it as an argument."
                )


def _named_by(function: FunctionType, owner: Any) -> Iterator[tuple[str, Any]]:
    code, namespaces = function.__code__, (getattr(owner, "__dict__", {}), vars(type(owner)))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents
    for (name, *attributes), is_global in _names_in(code):
        for names in [function.__globals__] if is_global else namespaces:
            if name in names:
                yield name, _through_modules(names[name], attributes)


def _through_modules(value: Any, attributes: list[str]) -> Any:
    """What a dotted name such as `np.random.rand` leads to, as far as it goes through modules."""
    for name in attributes:
        if type(value) is ModuleType:
            # `getattr` may import or warn, so it is only for `np.random`, which is loaded lazily.
            value = getattr(value, name, None) if name == "random" else vars(value).get(name)
    return value


@functools.lru_cache(maxsize=256)
def _names_in(code: CodeType) -> set[tuple[tuple[str, ...], bool]]:
    """What this code and the functions inside it read, and whether each is a global.

    An attribute comes by itself, and a global with the attributes that follow it.
    """
    found: list[tuple[list[str], bool]] = []
    dotted: list[str] = []
    for x in dis.get_instructions(code):
        if x.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            dotted.append(x.argval)
        elif x.opname != "EXTENDED_ARG":
            dotted = [x.argval]
        if x.opcode in dis.hasname:
            is_global = x.opname == "LOAD_GLOBAL"
            found.append((dotted if is_global else [x.argval], is_global))
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return {(tuple(names), is_global) for names, is_global in found}.union(*inner)


def _can_change(array: Array) -> bool:
    return bool(array.flags.writeable) and not array.dtype.hasobject


def _checksum(array: Array) -> int:
    return zlib.crc32(array.ravel("K").view(np.uint8).data)


def _is_handle(x: Any) -> bool:
    return isinstance(x, Traced) and hasattr(x, "tracer")


def _handles_in(value: Any) -> list[Any]:
    with contextlib.suppress(RecursionError):
        return [*filter(_is_handle, trees.flatten(value)[0])]
    return []


def _is_traced(handle: Any) -> bool:
    """Whether it depends on the call. An array that follows from constants alone does not."""
    if not hasattr(handle, "storage"):
        return True
    return is_symbolic(handle.storage.latest) or any(view.is_symbolic for view in handle.views)


def _constant_of(x: Any) -> Any:
    return np.array(x.read()) if _is_handle(x) else x
