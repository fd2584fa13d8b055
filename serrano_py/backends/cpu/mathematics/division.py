"""Exact quotients and remainders, from the division of floats.

No processor here divides vectors of integers, or has a remainder for floats. A rounded quotient is
close enough to the true one that a remainder, which is computed exactly, can put it right.
"""

from __future__ import annotations

import numpy as np

from serrano_py.backends.cpu.mathematics import library
from serrano_py.backends.cpu.mathematics.floats import copysign
from serrano_py.codegen.values import Value
from serrano_py.core.dtypes import FLOAT32, FLOAT64, INT32, UINT64


def fmod(x: Value, y: Value) -> Value:
    """The exact remainder, with the sign of x.

    While every integer up to the quotient is a float, rounding can only take the quotient up to the
    next one. The remainder is then negative, and a float too, so a fused `fma` gives it exactly.
    """
    fn, a, b = x.fn, abs(x), abs(y)
    if not fn.target.has_fma:
        return library.in_every_lane("fmod", x, y)
    quotient = (a / b).intrinsic("trunc")
    rest = (-quotient).intrinsic("fma", b, a)
    rest = fn.select(a < b, a, fn.select(rest < 0, rest + b, rest))
    is_huge = quotient >= 2.0 ** (np.finfo(x.dtype).nmant + 1)
    return library.patched(copysign(rest, x), is_huge, "fmod", x, y)


def quotient(a: Value, b: Value) -> Value:
    """Of integers, truncated. It must exist: b is not 0, nor -1 under the most negative a."""
    if a.lanes == 1 or (a.dtype.itemsize == 8 and not a.fn.target.has("avx512dq")):
        return a / b  # without 64-bit products and conversions, vectors would gain nothing
    if a.dtype.itemsize == 8:
        size = _long_quotient(abs(a).to(UINT64), abs(b).to(UINT64)).to(a.dtype)
        return a.fn.select((a ^ b) < 0, -size, size)
    # A quotient that is not whole is at least 1 / b from an integer, and rounding moves it less.
    wide, whole = (FLOAT64, a.dtype) if a.dtype.itemsize == 4 else (FLOAT32, INT32)
    return (a.to(wide) / b.to(wide)).truncated(whole).to(a.dtype)


def _long_quotient(a: Value, b: Value) -> Value:
    """Long division of uint64 in two digits, each estimated in float64 and never too high.

    The first estimate has 49 correct bits. The second has all the others, but may be 1 short.
    """
    reciprocal = (1 - 2.0**-50) / b.to(FLOAT64)
    first = (a.to(FLOAT64) * reciprocal).truncated(UINT64)
    rest = a - first * b
    second = (rest.to(FLOAT64) * reciprocal).truncated(UINT64)
    return first + second + (rest - second * b >= b).to(UINT64)
