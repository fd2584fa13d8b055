"""Noticing that a traced function has changed something outside itself.

Its Python code runs only while it is traced, so such a change would not happen again in later
calls. A write of a traced value is refused where it is made. But `counts += 1` on a global array
involves no handle, and shows only afterwards, in the array's checksum.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import zlib
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from serrano_py.core import trees
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced


class Surroundings:
    """The arrays and objects that the code of some functions names."""

    def __init__(self) -> None:
        #: Each with its name and its checksum.
        self.arrays: list[tuple[Array, str, int]] = []
        #: The attributes of each method's `self`, and a copy of them.
        self._objects: list[tuple[dict[str, Any], dict[str, Any]]] = []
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

    def _has_seen(self, x: Any) -> bool:
        has_seen, self._seen[id(x)] = id(x) in self._seen, x
        return has_seen

    def check(self) -> None:
        for attributes, before in self._objects:
            if kept := [name for name, value in attributes.items() if _holds_handles(value)]:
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
    for name, is_global in _names_in(code):
        for names in [function.__globals__] if is_global else namespaces:
            if name in names:
                yield name, names[name]


@functools.lru_cache(maxsize=256)
def _names_in(code: CodeType) -> set[tuple[str, bool]]:
    """The globals and the attributes that this code and the functions inside it read."""
    loads = (x for x in dis.get_instructions(code) if x.opcode in dis.hasname)
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return {(x.argval, x.opname == "LOAD_GLOBAL") for x in loads}.union(*inner)


def _can_change(array: Array) -> bool:
    return bool(array.flags.writeable) and not array.dtype.hasobject


def _checksum(array: Array) -> int:
    return zlib.crc32(array.ravel("K").view(np.uint8).data)


def _holds_handles(value: Any) -> bool:
    with contextlib.suppress(RecursionError):
        return any(hasattr(x, "tracer") for x in trees.flatten(value)[0] if isinstance(x, Traced))
    return False
