"""The logarithm, and what is made of it: the inverse hyperbolic functions."""

from __future__ import annotations

import math

import numpy as np

from serrano_py.backends.cpu.mathematics import coefficients
from serrano_py.backends.cpu.mathematics.floats import (
    bits_of,
    copysign,
    exact_product,
    exact_sum,
    pattern,
    polynomial,
    rounder,
)
from serrano_py.codegen.values import Value
from serrano_py.core.dtypes import FLOAT32

#: Beyond this, 1 is lost beside x. Up to it, x ** 2 does not overflow.
_LARGE = 2.0**60
#: What rounding to float64 takes from 2 / 3.
_TWO_THIRDS_LOST = 2.0**-53 / 3


def split(x: Value) -> tuple[Value, Value]:
    """A positive normal number as 2 ** n m, with m between the roots of 1/2 and of 2."""
    dtype, bits, precision = x.dtype, bits_of(x), int(np.finfo(x.dtype).nmant)
    exponent = (bits - pattern(math.sqrt(0.5), dtype)) >> precision
    # Rounding in reverse, since before AVX-512 x86 converts 64-bit integers one at a time.
    n = (exponent + pattern(rounder(dtype), dtype)).bits_as(dtype) - rounder(dtype)
    return n, (bits - (exponent << precision)).bits_as(dtype)


def _split_any(x: Value) -> tuple[Value, Value]:
    """`split` for subnormal numbers too."""
    fn, subnormal = x.fn, x < np.finfo(x.dtype).smallest_normal
    n, m = split(fn.select(subnormal, x * 2.0**64, x))
    return fn.select(subnormal, n - 64, n), m


def log(x: Value) -> Value:
    """Within 4 ULP."""
    fn, (n, m) = x.fn, _split_any(x)
    f = m - 1
    high, low = coefficients.LN2[x.dtype]
    if x.dtype == FLOAT32:
        rest = (f * f).fma(polynomial(f, coefficients.LOG), n * low)
    else:  # a polynomial in f would need three times the terms
        s = f / (m + 1)
        square = s * s
        rest = s.fma(square.fma(polynomial(square, coefficients.LOG_BY_RATIO), -f), n * low)
    special = fn.select(x == 0, -math.inf, fn.select(x < 0, math.nan, x))
    return fn.select((x > 0) & (x < math.inf), n.fma(high, rest + f), special)


def log_in_two_parts(x: Value) -> tuple[Value, Value]:
    """ln x as the sum of two float64s, within a relative 2 ** -64, if x is positive and finite.

    It is n ln 2 + 2 s + 2 s ** 3 / 3 + ..., with s = (m - 1) / (m + 1). What the roundings of these
    three terms and of their sum lose is collected in the second part.
    """
    n, m = _split_any(x)
    divisor, divisor_lost = exact_sum(x.fn.constant(1, x.dtype), m)
    reciprocal = 1 / divisor
    s = (m - 1) * reciprocal
    s_lost = ((-s).intrinsic("fma", divisor, m - 1) - s * divisor_lost) * reciprocal
    square, square_lost = exact_product(s, s)
    cube, cube_lost = exact_product(square, s)
    cubic, lost = exact_product(cube, 2 / 3)
    lost = square_lost.fma(s, cube_lost).fma(2 / 3, cube.fma(_TWO_THIRDS_LOST, lost))
    lost = s_lost.fma(polynomial(square, (2, 2, 2)), lost)  # by the slope, 2 / (1 - s ** 2)
    high, low = coefficients.LN2[x.dtype]
    total, lost = n * high, n.fma(low, lost)
    for term in (s * 2, cubic, cube * square * polynomial(square, coefficients.POWER_LOG)):
        total, error = exact_sum(total, term)
        lost = lost + error
    return total, lost


def log1p(x: Value) -> Value:
    """Within 4 ULP: the logarithm of the rounded sum, corrected by what the rounding lost."""
    total = x + 1
    lost = x.fn.select((total > 0) & (total < math.inf), (x - (total - 1)) / total, 0)
    return x.fn.select(total == 1, x, log(total) + lost)


def _log_of_sum(x: Value, sum_less_one: Value) -> Value:
    """ln(x + root), for a root that tends to x. The sum need not be finite where x is large."""
    fn, large = x.fn, x > _LARGE
    logarithm = log1p(fn.select(large, x, sum_less_one))
    return fn.select(large, logarithm + math.log(2), logarithm)


def asinh(x: Value) -> Value:
    """Within 4 ULP. The root of x ** 2 + 1, less 1, is written so that it does not cancel."""
    size, square = abs(x), x * x
    return copysign(_log_of_sum(size, size + square / ((square + 1).intrinsic("sqrt") + 1)), x)


def acosh(x: Value) -> Value:
    """Within 4 ULP."""
    excess = x - 1
    root = excess.fma(excess, excess * 2).intrinsic("sqrt")
    return x.fn.select(x < 1, math.nan, _log_of_sum(x, excess + root))


def atanh(x: Value) -> Value:
    """Within 4 ULP. It is half the logarithm of (1 + x) / (1 - x)."""
    size = abs(x)
    return copysign(log1p(size * 2 / (1 - size)) * 0.5, x)
