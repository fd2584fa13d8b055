"""x ** y, as the exponential of y ln |x|.

The exponential magnifies the logarithm's error, so that is computed in more precision than x has:
in float64 for a float32, and as the sum of two for a float64.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from serrano_py.backends.cpu.mathematics import coefficients, exponentials, library, logarithms
from serrano_py.backends.cpu.mathematics.floats import (
    bits_of,
    copysign,
    exact_product,
    polynomial,
    power_of_two,
    rounder,
)
from serrano_py.codegen.values import Value
from serrano_py.core.dtypes import FLOAT32, FLOAT64

#: 2 ** t is 0 or infinite in float32 well before this, and is a normal float64 up to it.
_FARTHEST = 200


def power(x: Value, y: Value) -> Value:
    """Within 0.6 ULP in float32 and 1 in float64. A result that is a float comes out exactly.

    The exponents that programs use most have formulas of their own, which take a tenth of the time.
    """
    if x.dtype != FLOAT32 and not x.fn.target.has_fma:
        return library.in_every_lane("pow", x, y)
    fn, result = x.fn, x.fn.variable(x)
    is_simple = functools.reduce(operator.or_, [y == exponent for exponent in _SIMPLE])
    with fn.when(~is_simple.all()):
        result.value = _general(x, y)
    with fn.when(is_simple.any()):
        for exponent, formula in _SIMPLE.items():
            with fn.when((y == exponent).any()):
                result.value = fn.select(y == exponent, formula(x), result.value)
    return result.value


def _cube(x: Value) -> Value:
    """With one rounding."""
    if x.dtype == FLOAT32:
        wide = x.to(FLOAT64)
        return (wide * wide * wide).to(FLOAT32)
    square, lost = exact_product(x, x)
    return x.fn.select(abs(square * x) < math.inf, square.fma(x, lost * x), square * x)


def _root(x: Value) -> Value:
    """Unlike sqrt, pow gives +0 for -0, and infinity for -infinity."""
    return x.fn.select(x == -math.inf, math.inf, x.intrinsic("sqrt") + 0)


_SIMPLE: dict[float, Callable[[Value], Value]] = {
    2: lambda x: x * x,
    3: _cube,
    0.5: _root,
    -1: lambda x: 1 / x,
}


def _general(x: Value, y: Value) -> Value:
    if x.dtype == FLOAT32:
        size = _exp2(_times_log2(y.to(FLOAT64), abs(x).to(FLOAT64))).to(FLOAT32)
    else:
        head, tail = logarithms.log_in_two_parts(abs(x))
        product, lost = exact_product(y, head)
        size = exponentials.exp_of_two_parts(product, y.fma(tail, lost))
    result = x.fn.variable(size)
    is_plain = (x > 0) & (x + abs(y) < math.inf)
    with x.fn.when((~is_plain).any()):
        result.value = _with_special_cases(x, y, result.value)
    return result.value


def _times_log2(y: Value, x: Value) -> Value:
    """Within a relative 1e-11."""
    n, m = logarithms.split(x)
    s = (m - 1) / (m + 1)
    return (s * y).fma(polynomial(s * s, coefficients.POWER_LOG2), n * y)


def _exp2(t: Value) -> Value:
    """Within a relative 3e-9."""
    t = t.fn.maximum(-_FARTHEST, t.fn.minimum(_FARTHEST, t))
    shifted = t + rounder(FLOAT64)
    r = t - (shifted - rounder(FLOAT64))
    return polynomial(r, (1, *coefficients.POWER_EXP2)) * power_of_two(bits_of(shifted))


def _with_special_cases(x: Value, y: Value, result: Value) -> Value:
    """C's x ** y, from a result that is |x| ** y if both are finite and x is not 0."""
    fn, size = x.fn, abs(x)
    growth = (size - 1) * y
    limit = fn.select(growth < 0, 0, growth * math.inf)
    result = fn.select((size > 0) & (size < math.inf) & (abs(y) < math.inf), result, limit)
    is_whole = _is_whole(y)
    result = fn.select(is_whole & ~_is_whole(y * 0.5), copysign(result, x), result)
    result = fn.select((x < 0) & (size < math.inf) & ~is_whole, math.nan, result)
    return fn.select((y == 0) | (x == 1) | ((size == 1) & (abs(y) == math.inf)), 1, result)


def _is_whole(y: Value) -> Value:
    return y.intrinsic("trunc") == y
