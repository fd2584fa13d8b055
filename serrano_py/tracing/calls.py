"""A call on handles: read their values, make the same call on those, and give handles back.

If every operand is known, NumPy itself makes the call. Otherwise `numpy_api` adds nodes for it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from serrano_py.core import settings
from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.errors import InputError
from serrano_py.core.inference import title
from serrano_py.core.operator import Operator
from serrano_py.numpy_api import table
from serrano_py.numpy_api.lengths import OpenAxis
from serrano_py.tracing import handles, views, writing
from serrano_py.tracing.tracer import Tracer, current
from serrano_py.tracing.values import Value, all_in, each_in, is_symbolic, snapshot

Callee = Callable[..., Any]

#: Most of NumPy's functions give a scalar in place of an array without axes. These do not.
_GIVING_ARRAYS = {"where", "copy", "array", "asarray", "asanyarray", "astype", "reshape"}
_GIVING_ARRAYS |= {"zeros", "ones", "full", "zeros_like", "ones_like", "full_like"}


def call(function: Callee, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """What `function` gives. It is one of NumPy's, one of Python's operators, or a `member`."""
    if (tracer := current()) is None:
        return function(*handles.read([*arguments]), **handles.read({**options}))
    if (written := writing.call(function, arguments, options)) is not NotImplemented:
        return written
    if function.__name__ == "squeeze" and len(arguments) == 1 and options.get("axis") is None:
        options = {**options, "axis": _axes_of_length_one(tracer, arguments[0])}
    recorded = _Call(tracer, function, arguments, options)
    with pinning(recorded.values, recorded.keywords):
        result = evaluate(tracer, function, recorded.values, recorded.keywords)
    if not isinstance(result, list | tuple):
        return recorded.handle_for(result, None)
    if hasattr(result, "_fields") and is_symbolic(result[0]):
        result = type(function(np.eye(1)))(*result)  # NumPy's own named tuple, such as `SVDResult`
    items = itertools.count()
    return each_in(lambda y: recorded.handle_for(y, next(items)), result)


def _axes_of_length_one(tracer: Tracer, x: Any) -> tuple[int, ...] | None:
    """A rank is never open, so each open length becomes a guard. None if one depends on data."""
    are_one = [tracer.decide(handles.read(length == 1)) for length in np.shape(x)]
    return None if None in are_one else tuple(i for i, is_one in enumerate(are_one) if is_one)


def evaluate(
    tracer: Tracer, function: Callee, values: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    like = next(filter(is_symbolic, all_in([values, keywords])), None)
    if like is None:
        check_cancelled()
        return function(*values, **keywords)
    with tracer.recording():
        values, keywords = tracer.as_operands([values, keywords])
        # NumPy looks for a symbol only among some of the arguments, so its dispatch is done here.
        if isinstance(ufunc := getattr(function, "__self__", function), np.ufunc):
            method = "__call__" if ufunc is function else function.__name__
            return like.__array_ufunc__(ufunc, method, *values, **keywords)
        if (getattr(function, "__module__", None) or "").startswith("numpy"):
            return table.call(function, like.real, values, keywords)
        first = tracer.lift(values[0]) if type(values[0]) is np.ndarray else values[0]
        return function(first, *values[1:], **keywords)


@contextlib.contextmanager
def pinning(*operands: Any) -> Iterator[None]:
    """If a call is refused, it may need the value of an open number among its `operands`."""
    try:
        yield
    except (InputError, TypeError) as error:
        if (tracer := current()) is not None:
            if isinstance(error, InputError):
                tracer.refusal = error
            for x in all_in(operands):
                if is_symbolic(x) and not x.ndim:
                    tracer.concrete(x)
        raise


class _Call:
    """The operands of one call, and what it takes to tell how its results lie in memory."""

    def __init__(
        self, tracer: Tracer, function: Callee, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        self._tracer, self._function, self._name = tracer, function, function.__name__
        operands = [handles.adopted(tracer, x) for x in arguments]
        self.values, self.keywords = handles.read([operands, {**options}])
        self._arrays = {i: x for i, x in enumerate(operands) if type(x) is handles.TracedArray}

    def handle_for(self, y: Value, item: int | None) -> Any:
        """For the result, or for the one with this number among several."""
        for position, source in self._arrays.items():
            if self._name in views.OF_EACH and item not in (None, position):
                continue
            others = [self.values[:position], self.values[position + 1 :], self.keywords]
            is_view = self._is_view(y, source, self._take(others, item), others)
            if is_view and y is source.read() and self._name not in views.ALWAYS:
                return source
            if is_view:
                take = self._take(snapshot(others), item)
                return source.viewed(views.by_function(self._name, take, others), y)
            if is_view is None:
                copy = handles.owning(self._tracer, y, True, views.asks_for_c_order(others))
                copy.storage.suspect([source.storage])
                return copy
        y = y.length if type(y) is OpenAxis else y
        is_array = self._name in _GIVING_ARRAYS and (
            0 in self._arrays or not is_member(self._function)
        )
        return handles.owning(self._tracer, y, is_array, self._gives_c_order())

    def _take(self, others: list[Any], item: int | None) -> views.Take:
        """The same call, as a function of the one operand that `others` leaves out."""
        tracer, function, (before, after, keywords) = self._tracer, self._function, others

        def take(x: Value) -> Value:
            result = evaluate(tracer, function, [*before, x, *after], keywords)
            return result if item is None else result[item]

        return take

    def _is_view(
        self, y: Value, source: handles.TracedArray, take: views.Take, others: Any
    ) -> bool | None:
        """Whether NumPy's `y` would be a view of `source`; None if that cannot be known."""
        x = source.read()
        if not is_symbolic(y):
            are_real = type(y) is np.ndarray and not is_symbolic(x)
            return are_real and (y is x or np.may_share_memory(y, x))
        if self._name in views.ALWAYS:
            return True
        if self._name == "ascontiguousarray" and y.dtype != x.dtype:
            return False
        can_try = not any(map(is_symbolic, all_in(others)))
        if self._name in views.RESHAPING_IF_POSSIBLE and not self.keywords.get("copy"):
            if source.is_contiguous and views.asks_for_c_order(others):
                return True
            stand_in = source.storage.stand_in(source.views) if can_try else None
            return None if stand_in is None else views.shares_memory(take, stand_in)
        if self._name in views.SOMETIMES and can_try:
            return views.shares_memory(take, np.ones([2] * x.ndim, x.dtype))
        return False

    def _gives_c_order(self) -> bool:
        function = self._function
        is_operator = getattr(operator, self._name, None) is function is not operator.getitem
        return (
            (is_operator or isinstance(function, np.ufunc) or self._name in views.KEEPING_ORDER)
            and views.asks_for_c_order([self.values, self.keywords])
            and all(x.is_untransposed for x in self._arrays.values())
        )


class _Member:
    """A method or an attribute of an array, as a function of it."""

    def __init__(self, name: str, is_called: bool) -> None:
        self.__name__, self._is_called = name, is_called

    def __call__(self, x: Value, *arguments: Any, **options: Any) -> Any:
        if not hasattr(x, self.__name__):
            raise table.unsupported(f"ndarray.{self.__name__}")
        member = getattr(x, self.__name__)
        return member(*arguments, **options) if self._is_called else member


member = functools.cache(_Member)


def is_member(function: Callee) -> bool:
    return type(function) is _Member


def record(op: Operator, inputs: Sequence[Any]) -> list[Any]:
    """The results of an operator. It is a node even on constants, since it may have effects."""
    tracer = current()
    if tracer is None:
        results = op(*handles.read([*inputs]))
        return [*results] if isinstance(results, tuple) else [results]
    changes = {
        name: handles.read(value) if name in op._symbolic_settings else each_in(_fixed, value)
        for name, value in settings.settings_of(op).items()
        if any(isinstance(x, handles.Handle) for x in all_in(value))
    }
    # A call on arrays counts as one that trains, so dropout is on unless it says otherwise.
    op = (settings.rebuild(op, changes) if changes else op)._for_call(True)
    values = handles.read([*inputs])
    with tracer.recording():
        tracer.as_operands([*settings.settings_of(op).values()])
        count = len(tracer.graph.parameters)
        results = tracer.graph.apply(op, tracer.as_operands(values))
    if len(tracer.graph.parameters) > count and tracer.graph.layer_names:
        raise InputError(f"{title(op)}: in a function a layer makes no weights, so pass them in.")
    return [handles.owning(tracer, y, is_c_ordered=True) for y in results]


def _fixed(setting: Any) -> Any:
    if not isinstance(setting, handles.Handle):
        return setting
    return setting.concrete("This setting of an operator cannot depend on data.")[()]
