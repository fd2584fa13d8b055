"""Packages that import some of their names on first use (PEP 562), so that a process starts sooner.

Such a package writes those imports as usual, where editors and type checkers see them:

    if TYPE_CHECKING:
        from serrano_py.staging.function import Function, jit
    else:
        __getattr__, __dir__ = lazy_imports()

The block never runs, but it is in the package's bytecode, which is where we read it. It names only
the package's own modules, because `lint-imports` does not look into it. Code that would put off an
import writes `from serrano_py.backends import cuda`, and then `cuda.CudaBackend` in a function.

An import takes milliseconds, so nothing that an awaited call does on its event loop may be lazy.
"""

from __future__ import annotations

import contextvars
import dis
import functools
import importlib
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from serrano_py.core.forking import IMPORT_LOCK


def lazy_imports() -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for the package that calls this."""
    caller = sys._getframe(1)
    code, package = caller.f_code, sys.modules[caller.f_globals["__name__"]]

    def __getattr__(name: str) -> Any:
        if (source := _sources_in(code).get(name)) is None:
            raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")
        with IMPORT_LOCK:
            # A module's own code must not see the trace or the run that happens to need it first.
            value = contextvars.Context().run(_imported, source, name)
        setattr(package, name, value)
        return value

    def __dir__() -> list[str]:
        return sorted({*vars(package), *_sources_in(code)})

    return __getattr__, __dir__


@functools.cache
def import_all(package: ModuleType) -> None:
    """Make all of a package's lazy imports, for the tables that its modules fill."""
    with IMPORT_LOCK:
        for name in dir(package):
            getattr(package, name)


def _imported(source: str, name: str) -> Any:
    """What `from source import name` gives, without a call to the `__getattr__` of `source`."""
    names = vars(importlib.import_module(source))
    return names[name] if name in names else importlib.import_module(f"{source}.{name}")


@functools.cache
def _sources_in(code: CodeType) -> dict[str, str]:
    """The `source` of each `from source import name` in a module's code, by `name`."""
    sources, source = {}, ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            source = instruction.argval
        elif instruction.opname == "IMPORT_FROM":
            sources[instruction.argval] = source
    return sources
