"""What a function's code names outside itself, read from its bytecode."""

from __future__ import annotations

import contextlib
import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


def globals_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """A dotted name such as `np.random.rand` is followed as far as it goes through modules."""
    for name, *attributes in global_names(function.__code__):
        value = function.__globals__.get(name)
        for each in attributes:
            if type(value) is ModuleType:
                # `getattr` may import or warn, so it is only for `np.random`, which loads lazily.
                value = getattr(value, each, None) if each == "random" else vars(value).get(each)
        yield name, value


def attributes_of(function: FunctionType, owner: Any) -> Iterator[tuple[str, Any]]:
    """Those of `owner` and its class that the function may read."""
    for code in _codes_in(function.__code__):
        for names in getattr(owner, "__dict__", {}), vars(type(owner)):
            yield from ((name, names[name]) for name in code.co_names if name in names)


@functools.lru_cache(maxsize=256)
def global_names(code: CodeType) -> set[tuple[str, ...]]:
    """Each global that is read, with the attributes that follow it."""
    found: list[list[str]] = []
    dotted: list[str] = []
    for x in _instructions_in(code):
        if x.opname == "LOAD_GLOBAL":
            found.append(dotted := [x.argval])
        elif x.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            dotted.append(x.argval)
        elif x.opname != "EXTENDED_ARG":
            dotted = []
    return {*map(tuple, found)}


@functools.lru_cache(maxsize=256)
def nonlocal_names(code: CodeType) -> set[str]:
    """The variables of enclosing functions that are assigned to."""
    stored = {x.argval for x in _instructions_in(code) if x.opname == "STORE_DEREF"}
    return stored.intersection(code.co_freevars)


def _instructions_in(code: CodeType) -> Iterator[dis.Instruction]:
    return (x for each in _codes_in(code) for x in dis.get_instructions(each))


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of the functions which it defines."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes_in(inner)
