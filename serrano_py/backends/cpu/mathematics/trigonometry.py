"""The circular functions and their inverses."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from serrano_py.backends.cpu.mathematics import coefficients, library
from serrano_py.backends.cpu.mathematics.floats import bits_of, copysign, exact_sum, polynomial
from serrano_py.codegen.values import Operand, Value
from serrano_py.core.dtypes import FLOAT32, FLOAT64, INT32

#: Up to here, 82 bits of 2 / pi are enough to reduce an angle.
_MODERATE = 2.0**22
#: Up to here, the product of the quarter turns in a float64 with 26 bits of pi / 2 is exact.
_MODERATE_FLOAT64 = 2.0**27
#: Adding this to a float64 leaves its nearest integer in its low bits.
_ROUNDER = 1.5 * 2**52
#: What rounding to each type adds to pi / 2.
_HALF_PI_EXCESS = {
    FLOAT32: float(FLOAT32.type(math.pi / 2)) - math.pi / 2,
    FLOAT64: math.fsum([math.pi / 2, *(-piece for piece in coefficients.HALF_PI)]),
}


def _split(x: Value) -> tuple[Value, Value]:
    """A float32 |x| as n pi / 2 + r, with |r| hardly over pi / 4. Returns r, and n's low bits.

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


def _split_float64(x: Value) -> tuple[Value, Value, Value]:
    """As `_split`, for a moderate float64, with r as a head and a tail (Cody and Waite's method).

    The pieces of pi / 2 are taken off one by one. The first two differences are exact.
    """
    shifted = abs(x).fma(2 / math.pi, _ROUNDER)
    n = shifted - _ROUNDER
    first, second, *middle, last = coefficients.HALF_PI
    head, tail = n.fma(-second, n.fma(-first, abs(x))), n * -last
    for piece in middle:
        head, lost = exact_sum(head, n * -piece)
        tail = tail + lost
    return head, tail, bits_of(shifted)


def _odd_series(x: Value, square: Value, tail: Sequence[float]) -> Value:
    return (x * square).fma(polynomial(square, tail), x)


def _sine_and_cosine(x: Value) -> tuple[Value, Value, Value]:
    """sin r, cos r and the low bits of n, where |x| is n pi / 2 + r."""
    odd = coefficients.SIN[x.dtype]
    if x.dtype == FLOAT32:
        r, n = _split(x)
        return _odd_series(r, r * r, odd), polynomial(r * r, (1, *coefficients.COS)), n
    # The leading terms are added last, so that only one rounding is of any size.
    r, tail, n = _split_float64(x)
    square = r * r
    parabola, lost = exact_sum(x.fn.constant(1, FLOAT64), square * -0.5)
    sine = r + (r * square).fma(polynomial(square, odd), tail * parabola)
    rest = (square * square).fma(polynomial(square, coefficients.COS_TAIL), (-r).fma(tail, lost))
    return sine, parabola + rest, n


def _times_sign(x: Value, bits: Value) -> Value:
    """-x where the integer is negative."""
    return (bits_of(x) ^ (bits & np.iinfo(bits.dtype).min)).bits_as(x.dtype)


def _in_quadrant(sine: Value, cosine: Value, n: Value) -> Value:
    """The sine of n pi / 2 + r, from those of r."""
    return _times_sign(n.fn.select((n & 1) == 0, sine, cosine), n << 8 * n.dtype.itemsize - 2)


def _for_any_angle(name: str, x: Value, moderate: Value) -> Value:
    if x.dtype == FLOAT32:
        return moderate
    return library.patched(moderate, abs(x) > _MODERATE_FLOAT64, name, x)


def sin(x: Value) -> Value:
    """Within 2 ULP in float32, and 1 in float64."""
    return _for_any_angle("sin", x, _times_sign(_in_quadrant(*_sine_and_cosine(x)), bits_of(x)))


def cos(x: Value) -> Value:
    """Within 2 ULP in float32, and 1 in float64."""
    sine, cosine, n = _sine_and_cosine(x)
    return _for_any_angle("cos", x, _in_quadrant(sine, cosine, n + 1))


def tan(x: Value) -> Value:
    """Within 4 ULP."""
    select = x.fn.select
    if x.dtype == FLOAT32:
        r, n = _split(x)
        near = _odd_series(r, r * r, coefficients.TAN)
        ratio = select((n & 1) == 0, near, -1 / near)
    else:
        sine, cosine, n = _sine_and_cosine(x)
        ratio = select((n & 1) == 0, sine, -cosine) / select((n & 1) == 0, cosine, sine)
    return _for_any_angle("tan", x, _times_sign(ratio, bits_of(x)))


def _arcsine_parts(x: Value) -> tuple[Value, Value]:
    """Where |x| is over 1/2, and an angle: acos |x| / 2 there, and asin |x| elsewhere."""
    fn, size = x.fn, abs(x)
    is_steep = size > 0.5
    square = fn.select(is_steep, size.fma(-0.5, 0.5), x * x)
    sine = fn.select(is_steep, square.intrinsic("sqrt"), size)
    return is_steep, _odd_series(sine, square, coefficients.ASIN[x.dtype])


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
    """Within 2 ULP."""
    return copysign((_atan_float32 if x.dtype == FLOAT32 else _atan_float64)(abs(x)), x)


def _atan_float32(x: Value) -> Value:
    """Beyond 1 it is pi / 2 less the angle of 1 / x."""
    slope = x.fn.minimum(1 / x, x)
    angle = _odd_series(slope, slope * slope, coefficients.ATAN[FLOAT32])
    return x.fn.select(x > 1, math.pi / 2 - angle - _HALF_PI_EXCESS[FLOAT32], angle)


def _atan_float64(x: Value) -> Value:
    """The point (1, x) is turned back by 0, pi / 4 or pi / 2, to leave a slope of at most 1/2."""

    def by_range(low: Operand, middle: Operand, high: Value) -> Value:
        return x.fn.select(x > 2, high, x.fn.select(x > 0.5, middle, low))

    one = x.fn.constant(1, FLOAT64)
    slope, turns = by_range(x, x - 1, -one) / by_range(1, x + 1, x), by_range(0, one * 0.5, one)
    square = slope * slope
    series = polynomial(square, coefficients.ATAN[FLOAT64])
    head, lost = exact_sum(turns * (math.pi / 2), slope)
    return head + (slope * square).fma(series, turns.fma(-_HALF_PI_EXCESS[FLOAT64], lost))
