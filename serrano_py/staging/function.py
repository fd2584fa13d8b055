"""`sr.jit`, and the class of what it returns."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Callable
from types import MethodType
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    overload,
)

from serrano_py.core.delegation import Delegates
from serrano_py.core.errors import InputError
from serrano_py.core.modes import ComputationMode
from serrano_py.core.operator import Operator, Options
from serrano_py.models.model import Model, adopting
from serrano_py.models.options import ModelOptions
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.awaiting import run_awaiting
from serrano_py.runs.blocking import run_blocking
from serrano_py.serving.scheduler import Scheduler, admission_of
from serrano_py.staging import embedding
from serrano_py.staging.cache import Recent, Traces
from serrano_py.staging.signatures import holds_symbols, read_call, taken_apart
from serrano_py.tracing.attempts import invoke
from serrano_py.tracing.handles import adopted
from serrano_py.tracing.tracer import current

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
Owner = TypeVar("Owner")


class FunctionOptions(TypedDict, total=False):
    """The keywords of `jit`, which mean what they do for a `Model`."""

    delegate: Delegates
    scheduler: Scheduler | None
    mode: ComputationMode
    fast_math: bool


class Function(Generic[P, R]):
    """A function of arrays that is traced and compiled when it is called. `jit` makes one.

    Any number of threads and tasks may call it at once. In another traced function, or on
    symbols, it becomes a part of that graph.
    """

    _function: Callable[..., Any]
    _traces: Traces
    _is_bound = False

    def __init__(self, function: Callable[P, R], **options: Unpack[FunctionOptions]) -> None:
        if isinstance(function, Function):
            options = cast(FunctionOptions, function._traces.options) | options
            function = function._function
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise InputError(
                f"jit takes a plain function, not {function!r}. Await its run_async, and put what"
                " has to await in an sr.Operator."
            )
        if unknown := options.keys() - FunctionOptions.__optional_keys__:
            raise TypeError(f"jit() got an unexpected keyword argument {unknown.pop()!r}")
        ModelOptions(**options)  # a bad option is an error now
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces = Traces({**options})
        #: If it is a method, the traces for each `self`, by its id.
        self._by_owner: dict[int, Traces] = {}

    @overload
    def __call__(self, /, *arguments: P.args, **keywords: P.kwargs) -> R: ...
    @overload
    def __call__(self, /, *arguments: Any, delegate: Delegates, **keywords: Any) -> R: ...
    def __call__(  # type: ignore[misc]  # a function's own `delegate` would be shadowed
        self, /, *arguments: Any, delegate: Delegates = None, **keywords: Any
    ) -> Any:
        """What the plain function gives. A `delegate` watches this call, besides the function's."""
        if (tracer := current()) is not None:
            _refuse_delegate(delegate)
            leaves, structure = taken_apart(arguments, keywords)
            return invoke(tracer, self._function, structure, [adopted(tracer, x) for x in leaves])
        traces, (leaves, key) = self._traces, read_call(arguments, keywords)
        recent = traces.recent.get(key)
        if recent is None or (trace := recent.trace_for(leaves)) is None:
            structure = taken_apart(arguments, keywords)[1]
            if holds_symbols(leaves):
                _refuse_delegate(delegate)
                return embedding.on_symbols(self._function, leaves, structure, traces.memory)
            trace = traces.find(leaves, structure) or run_blocking(
                self._new_run(), traces.make, self._function, leaves, structure
            )
            recent = traces.recent.put(key, Recent(trace, leaves))
        inputs = trace.inputs(leaves)
        if delegate is not None or not (outputs := recent.by_shortcut(trace.runner, inputs)):
            outputs = [*trace.model.run(trace.named(inputs), delegate=delegate).values()]
        return trace.result(outputs, leaves)

    @overload
    async def run_async(self, /, *arguments: P.args, **keywords: P.kwargs) -> R: ...
    @overload
    async def run_async(self, /, *arguments: Any, delegate: Delegates, **keywords: Any) -> R: ...
    async def run_async(  # type: ignore[misc]
        self, /, *arguments: Any, delegate: Delegates = None, **keywords: Any
    ) -> Any:
        """Like a call, but tracing, compiling and the work are all off the event loop.

        Cancelling it stops them, and leaves the arguments as they were.
        """
        traces, (leaves, key) = self._traces, read_call(arguments, keywords)
        recent = traces.recent.get(key)
        if recent is None or (trace := recent.trace_for(leaves)) is None:
            structure = taken_apart(arguments, keywords)[1]
            if holds_symbols(leaves):
                raise InputError("On symbols a function only adds nodes: call it, without await.")
            trace = traces.find(leaves, structure) or await run_awaiting(
                self._new_run(), traces.make, self._function, leaves, structure
            )
            traces.recent.put(key, Recent(trace, leaves))
        outputs = await trace.model.run_async(trace.named(trace.inputs(leaves)), delegate=delegate)
        return trace.result([*outputs.values()], leaves)

    def operator(self, **options: Unpack[Options]) -> Operator:
        """An operator whose inputs are the function's arguments, and whose outputs its results."""
        return embedding.FunctionOperator(self, **options)

    def model(self, *examples: Any) -> Model:
        """A model, to save or to serve. An example is an array, or a `TensorSpec` with open axes.

        Its inputs have the names of the function's parameters. Its outputs have the keys of a dict
        that the function returns, and else are `output_0`, `output_1`, ...
        """
        return adopting(embedding.graph_of(self, examples), ModelOptions(**self._traces.options))

    def _new_run(self) -> ActiveRun:
        return ActiveRun(admission_of(self._traces.options.get("scheduler")))

    @overload
    def __get__(self, owner: None, kind: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Function[Concatenate[Owner, Q], R], owner: Owner, kind: type | None = None
    ) -> Function[Q, R]: ...
    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        """The method of `owner`, whose traces last as long as it does."""
        if owner is None:
            return self
        if (traces := self._by_owner.get(id(owner))) is None:
            try:
                weakref.finalize(owner, self._by_owner.pop, id(owner), None)
            except TypeError:
                raise InputError(
                    f"A method of {type(owner).__name__} cannot be traced, since its traces would"
                    " outlive the object: add '__weakref__' to its __slots__, or use a function."
                ) from None
            traces = self._by_owner.setdefault(id(owner), Traces(self._traces.options))
        bound, method = object.__new__(Function), MethodType(self._function, owner)
        vars(bound).update(vars(self), _function=method, __wrapped__=method)
        bound._traces, bound._is_bound = traces, True
        return bound

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name, if it has its plain function's. Else a copy has no delegate and no scheduler."""
        function, name = self._function, getattr(self, "__qualname__", "")
        if self._is_bound:
            return getattr, (cast(MethodType, function).__self__, function.__name__)
        with contextlib.suppress(AttributeError, KeyError):
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        kept = {k: v for k, v in self._traces.options.items() if k in ("mode", "fast_math")}
        return functools.partial(Function, **kept), (function,)

    def __repr__(self) -> str:
        return f"<Function {getattr(self, '__qualname__', self._function)!r}>"


def _refuse_delegate(delegate: Delegates) -> None:
    if delegate is not None:
        raise InputError("Here the function becomes a part of a graph: watch the outermost call.")


@overload
def jit(function: Callable[P, R], /, **options: Unpack[FunctionOptions]) -> Function[P, R]: ...
@overload
def jit(**options: Unpack[FunctionOptions]) -> Callable[[Callable[P, R]], Function[P, R]]: ...
def jit(function: Any = None, /, **options: Unpack[FunctionOptions]) -> Any:
    """Compile a function that is written for NumPy, as `@jit` or as `@jit(fast_math=True)`."""
    if function is None:
        return functools.partial(Function, **options)
    return Function(function, **options)
