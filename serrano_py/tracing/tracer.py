"""The state of one trace, and how it gets a Python value where the code insists on one."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from serrano_py.core.cancellation import check_cancelled, current_run
from serrano_py.core.errors import InputError
from serrano_py.core.settings import data_and_fed
from serrano_py.core.tensor import as_array
from serrano_py.graph.graph import Graph
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.values import SMALL
from serrano_py.numpy_api.complexes.pairs import Complex
from serrano_py.tracing.constants import Constants, Copies
from serrano_py.tracing.guards import Derivation, Derivations, Source
from serrano_py.tracing.outside import Surroundings
from serrano_py.tracing.values import Symbolic, Value, each_in, is_symbolic, parts_of

#: The calls on traced arrays that one trace may make. A Python loop is unrolled into them.
MOST_CALLS = 50_000
#: Past this many, Python is likely to be counting, so the values are fixed instead.
_MOST_GUARDS = 32
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (np.__file__, os.path.dirname(__file__))
)
#: What `shadowing.py` is to hide: a module's globals, by their id and the name of a built-in.
Shadows: TypeAlias = dict[tuple[int, str], dict[str, Any]]


class Retrace(BaseException):
    """Abandons a trace, to make it again with the `needed` values fixed and the `shaping` as sizes.

    It is no `Exception`, so that the user's own `except` lets it pass.
    """

    def __init__(self, needed: Collection[int] = (), shaping: Collection[int] = ()) -> None:
        self.needed, self.shaping = needed, shaping


class Opening(NamedTuple):
    """The lengths and numbers of a call that a trace leaves open. Each has an int for a name."""

    names: dict[Source, int]
    #: What they are in the call that is being traced.
    values: dict[int, Any]
    #: No open int or size is larger than this, in any call that the trace serves.
    largest: int = 0
    #: The ints that the graph holds as numbers, and could hold as sizes.
    unsized: Collection[int] = ()


@dataclass(eq=False)
class Scope:
    """A function, or the body of a loop, a branch or a `vmap` in it. It writes only its own."""

    is_open: bool = True
    #: The storages from further out that it has read.
    captured: set[Any] = field(default_factory=set)


class Tracer:
    def __init__(self, graph: Graph, opening: Opening, copies: Copies, shadowed: Shadows) -> None:
        self.graph, self.opening, self.run = graph, opening, current_run.get()
        self.constants, self.surroundings = Constants(graph, copies), Surroundings()
        self.scopes = [Scope()]
        self.shadowed = {**shadowed}
        #: The conditions that the code has branched on, and whether each held.
        self.guards: list[tuple[Derivation, bool]] = []
        #: What a gradient is being taken for. As a Python float, it would silently lose that.
        self.differentiated: set[Symbol] = set()
        #: What `models/inlining.py` keeps for each model that has been called.
        self.models: dict[Any, Any] = {}
        #: Why the trace is being abandoned, if it is.
        self.retrace: Retrace | None = None
        #: What tracing could not do. If the code catches that, it goes where NumPy would not.
        self.refusal: InputError | None = None
        self._derivations, self._calls = Derivations(opening.names), 0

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

    def refuse(self, problem: str) -> NoReturn:
        self.refusal = InputError(problem)
        raise self.refusal

    def shadow_if_calling(self, *builtins: str) -> None:
        """Start again with traced forms of these built-ins, if the user's code may be in one."""
        frame = users_frame()
        if any(name in frame.f_code.co_names for name in builtins):
            self.shadow(builtins, [frame.f_globals])

    def shadow(self, builtins: Sequence[str], modules: Iterable[dict[str, Any]]) -> None:
        """Start again, unless these built-ins are shadowed among these globals already."""
        wanted = {(id(names), name): names for names in modules for name in builtins}
        if not wanted.keys() <= self.shadowed.keys():
            self.shadowed |= wanted
            self._start_again(Retrace())

    def _start_again(self, reason: Retrace) -> NoReturn:
        self.retrace = self.retrace or reason
        raise self.retrace

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Around each call that adds nodes, which are named after the user's line.

        Meanwhile no trace is current, since an operator's own methods deal in symbols.
        """
        check_cancelled()
        self._calls += 1
        if self._calls > MOST_CALLS:
            self.refusal = TooLongError(
                f"The function makes more than {MOST_CALLS:,} calls on arrays, since a Python loop"
                " is unrolled. Write the loop with F.fori_loop, whose body is compiled once."
            )
            raise self.refusal
        outer, frame, start = self.graph.name_prefix, users_frame(), len(self.graph.operations)
        self.graph.name_prefix = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}/"
        try:
            with making(None):
                yield
        finally:
            self.graph.name_prefix = outer
        if self.opening.unsized:
            self._check_shapes(self.graph.operations[start:])

    def _check_shapes(self, operations: Sequence[Operation]) -> None:
        """Start again if an open int has gone into a setting, such as a shape, and is no size."""
        fed = (x for each in operations for x in data_and_fed(each.operator, each.inputs)[1])
        found = filter(None, (self._derivations.of(x) for x in fed if x.known is None))
        if shaping := {name for each in found for name in each.names} & {*self.opening.unsized}:
            self._start_again(Retrace(shaping=shaping))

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

    def is_derived(self, value: Symbol) -> bool:
        """Whether it follows from the call's lengths and numbers, without its data."""
        return self._derivations.of(value) is not None

    def concrete(self, value: Value) -> Any:
        """NumPy's own value, or None if that depends on the data in the arguments.

        If it depends on open lengths or numbers, the trace starts again with those fixed.
        """
        if not is_symbolic(value):
            return value
        barred = self.differentiated if value.dtype.kind in "fc" else ()
        found = [self._derivations.of(x, barred) for x in parts_of(value)]
        parts = [each for each in found if each is not None]
        if len(parts) < len(found):
            return None
        if needed := {name for each in parts for name in each.names}:
            self._start_again(Retrace(needed))
        real, *imag = (each.value_for({}) for each in parts)
        return np.stack([real, *imag], -1).view(value.dtype)[..., 0] if imag else real

    def decide(self, condition: Value) -> bool | None:
        """The truth of one value, or None if that depends on data. It may become a guard."""
        if type(condition) is Symbol and len(self.guards) < _MOST_GUARDS:
            if (found := self._derivations.of(condition)) is None:
                return None
            holds = bool(found.value_for(self.opening.values))
            if found.names:
                self.guards.append((found, holds))
            return holds
        value = self.concrete(condition)
        return None if value is None else bool(value)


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
