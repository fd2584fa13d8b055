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
from serrano_py.graph.symbol import Symbol
from serrano_py.numpy_api.complexes.pairs import is_weak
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
    if any(x is None or isinstance(x, str | bytes | dict | set) for x in operands):
        return NotImplemented
    if all(map(is_weak, operands)):
        return _on_numbers(function, *operands)
    if not any(hasattr(x, "ndim") for x in operands):  # as in `[0] * n`, which repeats a list
        return NotImplemented
    return calls.call(function, operands, {})


def _on_numbers(function: Callable[..., Any], *operands: Any) -> Any:
    if function not in _LOGICAL:
        operands = tuple(map(_as_int_if_bool, operands))
    first, last, are_ints = operands[0], operands[-1], all(isinstance(x, int) for x in operands)
    if function is operator.pow and are_ints:
        result = _power_of_ints(first, last)
    else:
        result = calls.call(function, operands, {})
    if function in _DIVIDING and isinstance(result, float):
        return _checked(result, last != 0, "A number is divided by zero.")
    if function is operator.pow and isinstance(result, float) and isinstance(last, float):
        problem = "A negative number to a fractional power is complex: make it complex first."
        return _checked(result, (first >= 0) | (last % 1 == 0), problem)
    if are_ints and isinstance(result, int) and not isinstance(result, bool):
        bounds = [abs(x) if _is_python(x) else x.bound for x in operands]
        bound = _GROWTH[function](*bounds) if function in _GROWTH else max(bounds)
        return _bounded(result, bound, function, operands)
    return result


def _is_python(x: Any) -> bool:
    return not isinstance(x, handles.Handle)


def _power_of_ints(base: Any, exponent: Any) -> Any:
    """It is a float if the exponent is negative. One whose sign only a run knows must not be."""
    tracer, is_negative = (exponent if _is_python(base) else base).tracer, exponent < 0
    if (is_known := tracer.decide(handles.read(is_negative))) is None:
        problem = "An int to a traced power is an int, so that cannot be negative: write 2.0 ** n."
        exponent = _checked(exponent, exponent >= 0, problem)
    elif is_known:
        return (base * 1.0) ** exponent
    return calls.call(_whole_power, [base, exponent], {})


def _whole_power(base: Any, exponent: Any) -> Any:
    """`base ** exponent` as an int, which Python's operator on symbols does not promise."""
    return (base if isinstance(base, Symbol) else exponent)._operate(np.power, base, exponent)


def _as_int_if_bool(x: Any) -> Any:
    if _is_python(x) or x.dtype != BOOL:
        return x
    number = handles.TracedScalar(x.tracer, as_number(x.read().astype(INT64)))
    number.bound = 1
    return number


def _bounded(
    result: Any, bound: int, function: Callable[..., Any], operands: tuple[Any, ...]
) -> Any:
    """The `result` of an operator on ints, whose magnitude is at most `bound`."""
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
    """Trace again with `x` fixed, unless it depends on data."""
    if not _is_python(x):
        x.tracer.concrete(x.read())


def _checked(result: Any, condition: Any, problem: str) -> Any:
    checked = require(result.read(), handles.read(condition), problem)
    return handles.TracedScalar(result.tracer, as_number(checked))
