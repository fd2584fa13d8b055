"""The circular functions and their inverses, in float32."""

from __future__ import annotations

import math
from collections.abc import Sequence

from serrano_py.backends.cpu.mathematics import coefficients
from serrano_py.backends.cpu.mathematics.floats import bits_of, copysign, polynomial
from serrano_py.codegen.values import Value
from serrano_py.core.dtypes import FLOAT32, FLOAT64, INT32

#: Up to here, 82 bits of 2 / pi are enough to reduce an angle.
_MODERATE = 2.0**22
#: Adding this to a float64 leaves its nearest integer in its low bits.
_ROUNDER = 1.5 * 2**52
#: What rounding to float32 adds to pi / 2.
_HALF_PI_EXCESS = float(FLOAT32.type(math.pi / 2)) - math.pi / 2


def _split(x: Value) -> tuple[Value, Value]:
    """|x| as n pi / 2 + r, with |r| hardly over pi / 4. Returns r, and the low bits of n.

    A float32 can be within 2 ** -29 of such a multiple, so the quarter turns are counted as the sum
    of two float64s, of which the head is exact.
    """
    fn, size = x.fn, abs(x).to(FLOAT64)
    first, *others = coefficients.TWO_OVER_PI
    head, tail = fn.variable(size * first), fn.variable(size * math.fsum(others))
    is_large = abs(x) > _MODERATE
    with fn.when(is_large.any()):
        for part, exact in zip((head, tail), _quarter_turns(size), strict=True):
            part.value = fn.select(is_large, exact, part.value)
    shifted = head.value + _ROUNDER
    fraction = head.value - (shifted - _ROUNDER) + tail.value
    return (fraction * (math.pi / 2)).to(FLOAT32), bits_of(shifted).to(INT32)


def _quarter_turns(size: Value) -> tuple[Value, Value]:
    """The head and tail for an angle of any size, less whole turns (Payne and Hanek's method).

    Each piece of 2 / pi is short enough for its product with a float32 to be exact.
    """
    fn, count = size.fn, len(coefficients.TWO_OVER_PI)
    pieces = fn.array(count, FLOAT64)
    for number, piece in enumerate(coefficients.TWO_OVER_PI):
        pieces[number] = piece
    head, tail = (fn.variable(fn.constant(0, FLOAT64, size.lanes)) for _ in range(2))
    for index in fn.range(0, count):
        product = size * pieces[index]
        term = product - (product * 0.25).intrinsic("rint") * 4
        coarse = term + _ROUNDER / 2**40 - _ROUNDER / 2**40  # multiples of 2 ** -40 add exactly
        head.value, tail.value = head.value + coarse, tail.value + (term - coarse)
    return head.value, tail.value


def _odd_series(x: Value, square: Value, tail: Sequence[float]) -> Value:
    return (x * square).fma(polynomial(square, tail), x)


def _sine_and_cosine(r: Value) -> tuple[Value, Value]:
    square = r * r
    return _odd_series(r, square, coefficients.SIN), polynomial(square, (1, *coefficients.COS))


def _times_sign(x: Value, bits: Value) -> Value:
    """-x where the integer is negative."""
    return (bits_of(x) ^ (bits & -(2**31))).bits_as(FLOAT32)


def _sine(r: Value, n: Value) -> Value:
    """Of n pi / 2 + r."""
    sine, cosine = _sine_and_cosine(r)
    return _times_sign(r.fn.select((n & 1) == 0, sine, cosine), n << 30)


def sin(x: Value) -> Value:
    """Within 2 ULP."""
    return _times_sign(_sine(*_split(x)), bits_of(x))


def cos(x: Value) -> Value:
    """Within 2 ULP."""
    r, n = _split(x)
    return _sine(r, n + 1)


def tan(x: Value) -> Value:
    """Within 4 ULP."""
    r, n = _split(x)
    near = _odd_series(r, r * r, coefficients.TAN)
    return _times_sign(x.fn.select((n & 1) == 0, near, -1 / near), bits_of(x))


def _arcsine_parts(x: Value) -> tuple[Value, Value]:
    """Where |x| is over 1/2, and an angle: acos |x| / 2 there, and asin |x| elsewhere."""
    fn, size = x.fn, abs(x)
    is_steep = size > 0.5
    square = fn.select(is_steep, size.fma(-0.5, 0.5), x * x)
    sine = fn.select(is_steep, square.intrinsic("sqrt"), size)
    return is_steep, _odd_series(sine, square, coefficients.ASIN)


def asin(x: Value) -> Value:
    """Within 4 ULP."""
    is_steep, angle = _arcsine_parts(x)
    return copysign(x.fn.select(is_steep, angle.fma(-2, math.pi / 2), angle), x)


def acos(x: Value) -> Value:
    """Within 2 ULP."""
    is_steep, angle = _arcsine_parts(x)
    steep = x.fn.select(x < 0, angle.fma(-2, math.pi), angle * 2)
    return x.fn.select(is_steep, steep, math.pi / 2 - copysign(angle, x))


def atan(x: Value) -> Value:
    """Within 2 ULP. Beyond 1 it is pi / 2 less the angle of 1 / x."""
    fn, size = x.fn, abs(x)
    slope = fn.minimum(1 / size, size)
    angle = _odd_series(slope, slope * slope, coefficients.ATAN)
    return copysign(fn.select(size > 1, math.pi / 2 - angle - _HALF_PI_EXCESS, angle), x)
