"""A call on handles: read their values, make the same call on those, and give handles back.

If every operand is known, NumPy itself makes the call. Otherwise `numpy_api` adds nodes for it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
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
from serrano_py.tracing.values import Value, all_in, each_in, is_symbolic

Callee = Callable[..., Any]

#: Most of NumPy's functions give a scalar in place of an array without axes. These do not.
_GIVING_ARRAYS = {"where", "copy", "array", "asarray", "asanyarray", "astype", "reshape"}
_GIVING_ARRAYS |= {"zeros", "ones", "full", "zeros_like", "ones_like", "full_like"}


def call(function: Callee, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """What `function` gives. It is one of NumPy's, one of Python's operators, or a `method`."""
    if (tracer := current()) is None:
        return function(*handles.read([*arguments]), **handles.read({**options}))
    if (written := writing.call(function, arguments, options)) is not NotImplemented:
        return written
    operands = [handles.adopted(tracer, x) for x in arguments]
    values, keywords = handles.read([operands, {**options}])
    result = pinning(lambda _: evaluate(tracer, function, values, keywords), None, values, keywords)
    arrays = [i for i, x in enumerate(operands) if type(x) is handles.TracedArray]
    name = function.__name__

    def handle_for(y: Value, item: int | None = None) -> Any:
        for position in arrays if item is None or name not in views.OF_EACH else {item} & {*arrays}:
            source: handles.TracedArray = operands[position]
            take = functools.partial(evaluate_at, tracer, function, position, values, keywords)
            take = take if item is None else functools.partial(_item_of, take, item)
            others = [values[:position], values[position + 1 :], keywords]
            if is_view := _is_view(name, take, others, source, y):
                is_same = y is source.read() and name not in views.ALWAYS
                return source if is_same else source.viewed(views.by_function(name, take, others), y)
            if is_view is None:
                copy = handles.owning(tracer, y, is_c_ordered=views.asks_for_c_order(others))
                copy.storage.suspect([source.storage])
                return copy
        is_c_ordered = _keeps_order(function) and views.asks_for_c_order(keywords)
        is_c_ordered &= all(operands[position].is_untransposed for position in arrays)
        is_array = name in _GIVING_ARRAYS and not (is_method(function) and 0 not in arrays)
        y = y.length if type(y) is OpenAxis else y
        return handles.owning(tracer, y, is_array, is_c_ordered)

    if isinstance(result, list | tuple):
        items = iter([handle_for(y, item) for item, y in enumerate(all_in(result))])
        return each_in(lambda _: next(items), result)
    return handle_for(result)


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
        first, *others = values
        return function(tracer.lift(first) if type(first) is np.ndarray else first, *others, **keywords)


def evaluate_at(
    tracer: Tracer,
    function: Callee,
    position: int,
    values: Sequence[Value],
    keywords: Mapping[str, Value],
    x: Value,
) -> Value:
    """The same call, with `x` as the operand at `position`."""
    return evaluate(tracer, function, [*values[:position], x, *values[position + 1 :]], keywords)


def _item_of(take: views.Take, item: int, x: Value) -> Value:
    return take(x)[item]


def pinning(work: Callable[[Any], Any], argument: Any, *operands: Any) -> Any:
    """`work(argument)`. If that is refused, it may be that it needs an open number as an int."""
    try:
        return work(argument)
    except (InputError, TypeError):
        if (tracer := current()) is not None:
            for x in all_in(operands):
                if is_symbolic(x) and not x.ndim:
                    tracer.concrete(x)
        raise


def _is_view(
    name: str, take: views.Take, others: Any, source: handles.TracedArray, result: Value
) -> bool | None:
    """Whether NumPy's `result` would be a view of `source`; None if that cannot be known."""
    value = source.read()
    if not is_symbolic(result):
        is_array = type(result) is np.ndarray and not is_symbolic(value)
        return is_array and (result is value or np.may_share_memory(result, value))
    if name in views.ALWAYS:
        return True
    is_symbolic_call = any(map(is_symbolic, all_in(others)))
    if name in views.RESHAPING_IF_POSSIBLE:
        if others[-1].get("copy"):
            return False
        if source.is_contiguous and views.asks_for_c_order(others):
            return True
        stand_in = None if is_symbolic_call else source.storage.stand_in(source.views)
        return None if stand_in is None else views.shares_memory(take, stand_in)
    if name in views.SOMETIMES and not is_symbolic_call:
        return views.shares_memory(take, np.ones([2] * value.ndim, value.dtype))
    return False


def _keeps_order(function: Callee) -> bool:
    is_operator = getattr(function, "__module__", None) == "_operator" and function.__name__ != "getitem"
    return is_operator or isinstance(function, np.ufunc) or function.__name__ in views.KEEPING_ORDER


# Members of an array, as functions of it.


class _Member:
    def __init__(self, name: str, is_called: bool) -> None:
        self.__name__, self._is_called = name, is_called

    def __call__(self, x: Value, *arguments: Any, **options: Any) -> Any:
        if not hasattr(x, self.__name__):
            raise table.unsupported(f"ndarray.{self.__name__}")
        member = getattr(x, self.__name__)
        return member(*arguments, **options) if self._is_called else member


method = functools.cache(functools.partial(_Member, is_called=True))
attribute = functools.cache(functools.partial(_Member, is_called=False))


def is_method(function: Callee) -> bool:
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
    if len(tracer.graph.parameters) > count and not hasattr(op, "function"):
        raise InputError(f"{title(op)}: in a function a layer makes no weights, so pass them in.")
    return [handles.owning(tracer, y, is_c_ordered=True) for y in results]


def _fixed(setting: Any) -> Any:
    if not isinstance(setting, handles.Handle):
        return setting
    return setting.concrete("This setting of an operator cannot depend on data.")[()]
