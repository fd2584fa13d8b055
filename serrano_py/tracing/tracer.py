"""The state of one trace, and how it gets a Python value where the code insists on one."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

from serrano_py.core.cancellation import check_cancelled, current_run
from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError
from serrano_py.core.tensor import as_array
from serrano_py.core.sizes import Variable, atoms_of
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.values import SMALL, interpret, is_determined
from serrano_py.numpy_api.complexes.pairs import Complex
from serrano_py.tracing.constants import Constants, Copies
from serrano_py.tracing.values import Symbolic, Value, each_in, is_symbolic, parts_of

#: The calls on traced arrays that one trace may make. A Python loop is unrolled into them.
MOST_CALLS = 50_000
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (np.__file__, os.path.dirname(__file__))
)


class Retrace(BaseException):
    """Abandons a trace, which has noted what the next attempt must do otherwise.

    It is no `Exception`, so that the user's own `except` lets it pass.
    """


@dataclass(eq=False)
class Scope:
    """A function, or the body of a loop, a branch or a `vmap` in it. It writes only its own."""

    is_open: bool = True
    #: The storages from further out that it has read.
    captured: set[Any] = field(default_factory=set)


class Tracer:
    def __init__(self, graph: Graph, copies: Copies) -> None:
        self.graph, self.constants = graph, Constants(graph, copies)
        self.run = current_run.get()
        self.scopes = [Scope()]
        #: The lengths and numbers of the call that are left open, by their variables or symbols.
        self.open: dict[Variable | Symbol, Hashable] = {}
        #: Those of them that the code has turned out to need as Python values.
        self.needed: set[Hashable] = set()
        #: No open int or length is larger than this, in any call that the trace serves.
        self.largest = 2**31
        #: By id, the globals of the modules that need `shadowing.py`.
        self.shadowed: dict[int, dict[str, Any]] = {}
        #: What a gradient is being taken for. As a Python float, it would silently lose that.
        self.differentiated: set[Symbol] = set()
        #: The models that are inlined, with their parameters as symbols here.
        self.models: dict[Any, dict[str, Symbol]] = {}
        self._calls = 0

    @contextlib.contextmanager
    def scope(self) -> Iterator[Scope]:
        self.scopes.append(inner := Scope())
        try:
            yield inner
        finally:
            inner.is_open = False
            self.scopes.pop()
            self.scopes[-1].captured |= inner.captured

    def check_is_current(self) -> None:
        if current() is not self:
            raise InputError(
                "This array belongs to a trace that has ended, or to another thread's. To get an"
                " array out of a traced function, return it."
            )

    def shadow_if_calling(self, *builtins: str) -> None:
        """Start again with traced forms of these built-ins, if the user's code may be in one."""
        frame = users_frame()
        names = set(builtins).intersection(frame.f_code.co_names) - frame.f_globals.keys()
        if names and id(frame.f_globals) not in self.shadowed:
            self.shadowed[id(frame.f_globals)] = frame.f_globals
            raise Retrace

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Around each call that adds nodes, which are named after the user's line.

        Meanwhile no trace is current, since an operator's own methods deal in symbols.
        """
        check_cancelled()
        self._calls += 1
        if self._calls > MOST_CALLS:
            raise TooLongError(
                f"The function makes more than {MOST_CALLS:,} calls on arrays, since a Python loop"
                " is unrolled. Write the loop with F.fori_loop, whose body is compiled once."
            )
        outer, frame = self.graph.name_prefix, users_frame()
        self.graph.name_prefix = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}/"
        try:
            with making(None):
                yield
        finally:
            self.graph.name_prefix = outer

    def lift(self, value: Value) -> Symbolic:
        if is_symbolic(value):
            symbolic: Symbolic = value
            return symbolic
        array = np.asarray(value)
        if array.dtype.kind == "c":
            return Complex(*map(self.constants.symbol_for, (array.real, array.imag)))
        return self.constants.symbol_for(as_array(value))

    def as_operands(self, operands: Any) -> Any:
        """`operands` for a call on symbols. A small array stays one, since it may be a setting."""

        def as_operand(x: Any) -> Any:
            if type(x) is np.ndarray and x.size > SMALL:
                return self.lift(x)
            self.constants.note(x)
            return x

        return each_in(as_operand, operands)

    def concrete(self, value: Value) -> Any:
        """NumPy's own value, or None if that depends on the data in the arguments.

        If it depends on open lengths or numbers, the trace starts again with those fixed.
        """
        if not is_symbolic(value):
            return value
        sources = [self._sources_of(x) for x in parts_of(value)]
        if any(each is None for each in sources):
            return None
        if needed := {source for each in sources for source in each or ()}:
            self.needed |= needed
            raise Retrace
        real, *imag = (
            interpret([x], {})[0] if x.known is None else x.known.astype(x.dtype)
            for x in parts_of(value)
        )
        return np.stack([real, *imag], -1).view(value.dtype)[..., 0] if imag else real

    def _sources_of(self, root: Symbol) -> set[Hashable] | None:
        """The open lengths and numbers that decide `root`; None if anything else has a part."""
        found: set[Variable | Symbol] = set()
        seen, stack = {root}, [root]
        while stack:
            x = stack.pop()
            if x in self.differentiated and is_float(root.dtype):
                return None
            if x.known is not None:
                sizes = x.known.flat if x.known.dtype == object else ()
                found |= {a for size in sizes for a in atoms_of(size) if isinstance(a, Variable)}
            elif x in self.open:
                found.add(x)
            elif x.operation is None or not is_determined(x.operation.operator):
                return None
            else:
                stack += (fresh := set(x.operation.inputs) - seen)
                seen |= fresh
        return {self.open[each] for each in found} if found <= self.open.keys() else None


class TooLongError(InputError):
    """A trace has passed `MOST_CALLS`. Trying again with more values fixed would not help."""


class _State(threading.local):
    tracer: Tracer | None = None


_state = _State()


def current() -> Tracer | None:
    """The trace that this thread is making. An operator that the trace runs at once is outside."""
    tracer = _state.tracer
    return tracer if tracer is None or tracer.run is current_run.get() else None


@contextlib.contextmanager
def making(tracer: Tracer | None) -> Iterator[None]:
    outer, _state.tracer = _state.tracer, tracer
    try:
        yield
    finally:
        _state.tracer = outer


def is_users(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    return not name.startswith(_LIBRARIES) and name != contextlib.__file__


def users_frame() -> FrameType:
    """The innermost frame that is neither ours nor NumPy's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_users(frame):
        frame = frame.f_back
    return frame
