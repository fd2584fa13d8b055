"""Python's operators on handles, and Python's own rules where all operands are Python numbers.

An open int is an int64 in the graph, and Python's ints never overflow. So each carries a bound on
its magnitude, as in interval arithmetic. If a result might not fit, the function is traced for the
operands' values, and Python computes it. An int that only a run knows, such as a loop's counter,
gets a check instead.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from serrano_py.core.dtypes import BOOL, INT64
from serrano_py.numpy_api.operands import require
from serrano_py.tracing import calls, handles
from serrano_py.tracing.values import as_number

_BEYOND_INT64 = 2**63
_LOGICAL = (operator.and_, operator.or_, operator.xor)
_DIVIDING = (operator.truediv, operator.floordiv, operator.mod, divmod)
#: How the operators that can make an int longer combine their operands' bounds.
_GROWTH: dict[Callable[..., Any], Callable[[Any, Any], Any]] = {
    operator.add: operator.add,
    operator.sub: operator.add,
    operator.mul: operator.mul,
    operator.pow: lambda a, b: a ** min(b, 64),
    operator.lshift: lambda a, b: a << min(b, 64),
}


def operate(function: Callable[..., Any], *operands: Any) -> Any:
    if not all(map(_is_operand, operands)):
        return NotImplemented  # so that `[0] * n` and `n == "all"` mean what they do for an int
    if not all(x.is_number if isinstance(x, handles.Handle) else _is_python(x) for x in operands):
        is_repetition = function is operator.mul and isinstance(operands[0], int) != isinstance(operands[1], int)
        if is_repetition and not any(hasattr(x, "ndim") for x in operands):
            return NotImplemented
        return calls.call(function, operands, {})
    return _on_numbers(function, *operands)


def _is_operand(x: Any) -> bool:
    return x is not None and not isinstance(x, str | bytes | dict | set)


def _is_python(x: Any) -> bool:
    return type(x) in (bool, int, float, complex)


def _on_numbers(function: Callable[..., Any], *operands: Any) -> Any:
    if function not in _LOGICAL:
        operands = tuple(map(_as_int_if_bool, operands))
    result = calls.call(function, operands, {})
    first, last = operands[0], operands[-1]
    if function in _DIVIDING and isinstance(last, float | int) and function is not divmod:
        result = _checked(result, last != 0, "A number is divided by zero.") if isinstance(result, float) else result
    if function is operator.pow and isinstance(first, int | float) and isinstance(last, float):
        problem = "A negative number to a fractional power is complex: make it complex first."
        result = _checked(result, (first >= 0) | (last % 1 == 0), problem)
    if all(isinstance(x, int) for x in operands):
        if function is operator.pow and isinstance(result, float):
            _pin(last)  # its sign decides whether the power is an int
        elif isinstance(result, int) and not isinstance(result, bool):
            bounds = [abs(x) if _is_python(x) else x.bound for x in operands]
            bound = _GROWTH[function](*bounds) if function in _GROWTH else max(bounds)
            result = _bounded(result, bound, function, operands)
    return result


def _as_int_if_bool(x: Any) -> Any:
    if _is_python(x) or x.dtype != BOOL:
        return x
    number = handles.TracedScalar(x.tracer, as_number(x.read().astype(INT64)))
    number.bound = 1
    return number


def _bounded(result: Any, bound: int, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    if bound >= _BEYOND_INT64:
        for x in operands:
            _pin(x)
        a, b = (np.multiply(x, 1.0) for x in operands)
        estimate = a * 2**b if function is operator.lshift else function(a, b)
        problem = "An int has grown past 64 bits, which a traced one cannot: use a float."
        result = _checked(result, abs(estimate) < float(_BEYOND_INT64), problem)
    result.bound = min(bound, _BEYOND_INT64 - 1)
    return result


def _pin(x: Any) -> None:
    if not _is_python(x):
        x.tracer.concrete(x.read())


def _checked(result: Any, condition: Any, problem: str) -> Any:
    checked = require(result.read(), handles.read(condition), problem)
    return handles.TracedScalar(result.tracer, as_number(checked))
