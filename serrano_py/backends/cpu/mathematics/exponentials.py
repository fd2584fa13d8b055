"""The exponential, and what is made of it: the hyperbolic functions and erf."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from serrano_py.backends.cpu.mathematics import coefficients
from serrano_py.backends.cpu.mathematics.floats import (
    bias,
    bits_of,
    copysign,
    exact_sum,
    pattern,
    polynomial,
    power_of_two,
    rounder,
)
from serrano_py.codegen.values import Value
from serrano_py.core.dtypes import FLOAT32, FLOAT64

#: Below this, e ** x rounds to 0.
_UNDERFLOW = {FLOAT32: -104, FLOAT64: -746}
#: Above this it is infinite.
_OVERFLOW = {FLOAT32: 89, FLOAT64: 710}
#: Beyond this, e ** -x is lost beside 1.
_NEGLIGIBLE = {FLOAT32: 20, FLOAT64: 40}
#: From here on, erf rounds to 1.
_ERF_IS_ONE = {FLOAT32: 4, FLOAT64: 6}


def _doublings(x: Value) -> tuple[Value, Value]:
    """The whole n nearest to x / ln 2, and an integer that ends in n + bias."""
    shifted = x.fma(1 / math.log(2), rounder(x.dtype))
    return shifted - rounder(x.dtype), bits_of(shifted)


def _split(x: Value) -> tuple[Value, Value]:
    """x as n ln 2 + r with |r| <= ln 2 / 2. Returns r, and an integer that ends in n + bias."""
    high, low = coefficients.LN2[x.dtype]
    n, biased = _doublings(x)
    return n.fma(-low, n.fma(-high, x)), biased


def _series(r: Value, tail: Sequence[float]) -> Value:
    """e ** r - 1."""
    return (r * r).fma(polynomial(r, tail), r)


def exp(x: Value) -> Value:
    """Within 2 ULP, subnormal results included."""
    fn, dtype = x.fn, x.dtype
    # Lanes that underflow compute exp(0) instead: a subnormal is very slow on some processors,
    # and a masked softmax is full of them.
    vanishes = x < _UNDERFLOW[dtype]
    r, biased = _split(fn.select(vanishes, 0, fn.minimum(_OVERFLOW[dtype], x)))
    return fn.select(vanishes, 0, _scaled(_series(r, coefficients.EXP[dtype]) + 1, biased))


def _scaled(x: Value, biased: Value) -> Value:
    """x 2 ** n. The power may be out of range where the result is not, so it comes in halves."""
    twice_biased = biased - (pattern(rounder(x.dtype), x.dtype) - 2 * bias(x.dtype))
    half = twice_biased >> 1
    return x * power_of_two(half) * power_of_two(twice_biased - half)


def exp_of_two_parts(head: Value, tail: Value) -> Value:
    """e ** (head + tail) for a tiny tail. Only the last sum's rounding is of any size."""
    fn, dtype = head.fn, head.dtype
    x = fn.maximum(_UNDERFLOW[dtype], fn.minimum(_OVERFLOW[dtype], head))
    high, low = coefficients.LN2[dtype]
    n, biased = _doublings(x)
    r, r_lost = exact_sum(n.fma(-high, x), n.fma(-low, fn.select(x == head, tail, 0)))
    linear, lost = exact_sum(fn.constant(1, dtype), r)
    rest = (r * r).fma(polynomial(r, coefficients.EXPM1[dtype]), r_lost.fma(linear, lost))
    return _scaled(linear + rest, biased)


def exp_of_nonpositive(x: Value) -> Value:
    """The same results as `exp`, with fewer instructions, for a softmax or a sigmoid."""
    vanishes = x < _UNDERFLOW[x.dtype]
    r, biased = _split(x.fn.select(vanishes, 0, x))
    # Nothing overflows, so the power of two is simply raised into the range of normal numbers.
    lift = 8 * x.dtype.itemsize
    lowered = _series(r, coefficients.EXP[x.dtype]).fma(2.0**-lift, 2.0**-lift)
    return x.fn.select(vanishes, 0, lowered * power_of_two(biased + lift))


def _itself_if_tiny(x: Value, result: Value) -> Value:
    """For a function of slope 1 that is computed at half its size, which spoils a subnormal."""
    return x.fn.select(abs(x) < np.finfo(x.dtype).eps / 4, x, result)


def expm1(x: Value) -> Value:
    """Within 4 ULP."""
    fn, dtype = x.fn, x.dtype
    r, biased = _split(fn.maximum(-_NEGLIGIBLE[dtype], fn.minimum(_OVERFLOW[dtype], x)))
    half = power_of_two(biased - 1)  # the last 2 ** n is out of range
    return _itself_if_tiny(x, half.fma(_series(r, coefficients.EXPM1[dtype]), half - 0.5) * 2)


def _hyperbolic(x: Value, sign: int) -> Value:
    """(e ** |x| + sign * e ** -|x|) / 2, by the addition theorem for n ln 2 + r."""
    fn, dtype = x.fn, x.dtype
    r, biased = _split(fn.minimum(_OVERFLOW[dtype] + 0.5, abs(x)))
    square, tail = r * r, coefficients.EXPM1[dtype]
    cosh_less_one = square * polynomial(square, tail[::2])
    sinh_of_r = (square * r).fma(polynomial(square, tail[1::2]), r)
    # These are 2 ** n / 4, which is in range, and 2 ** -n / 4, which stops short of the subnormals.
    n = biased - pattern(rounder(dtype), dtype)
    rising = power_of_two(biased - 2)
    falling = power_of_two(bias(dtype) - 2 - fn.minimum(n, _NEGLIGIBLE[dtype]))
    same, other = (rising + falling, rising - falling)[::sign]
    return (other.fma(sinh_of_r, same * cosh_less_one) + same) * 2


def sinh(x: Value) -> Value:
    """Within 4 ULP."""
    return _itself_if_tiny(x, copysign(_hyperbolic(x, -1), x))


def cosh(x: Value) -> Value:
    """Within 4 ULP."""
    return _hyperbolic(x, 1)


def tanh(x: Value) -> Value:
    """Within 4 ULP. With t = e ** 2|x| - 1 it is t / (t + 2), which never cancels."""
    r, biased = _split(x.fn.minimum(_NEGLIGIBLE[x.dtype], abs(x) * 2))
    scale = power_of_two(biased)
    t = scale.fma(_series(r, coefficients.EXPM1[x.dtype]), scale - 1)
    return copysign(t / (t + 2), x)


def erf(x: Value) -> Value:
    """Within 4 ULP: an odd polynomial below 1, and 1 - e ** polynomial from there on."""
    size = x.fn.minimum(_ERF_IS_ONE[x.dtype], abs(x))
    near = size.fma(polynomial(size * size, coefficients.ERF_NEAR[x.dtype]), size)
    r, biased = _split(polynomial(size - 1, coefficients.ERF_FAR[x.dtype]))
    far = (-(_series(r, coefficients.EXP[x.dtype]) + 1)).fma(power_of_two(biased), 1)
    return copysign(x.fn.select(size >= 1, far, near), x)


def fast_exp(x: Value) -> Value:
    """Within a relative 3e-6 from -87 to 88. The limits make the exponent that of 0 and of inf."""
    r, biased = _split(x.fn.maximum(-88, x.fn.minimum(89, x)))
    return polynomial(r, coefficients.FAST_EXP) * power_of_two(biased)


def fast_tanh(x: Value) -> Value:
    return _odd_ratio(x, 7, coefficients.FAST_TANH_P, coefficients.FAST_TANH_Q)


def fast_erf(x: Value) -> Value:
    return _odd_ratio(x, 3.45, coefficients.FAST_ERF_P, coefficients.FAST_ERF_Q)


def _odd_ratio(x: Value, limit: float, above: Sequence[float], below: Sequence[float]) -> Value:
    """x p(x ** 2) / q(x ** 2), within 3e-6 of a function that is flat beyond the limit.

    The sweep shows that it never leaves [-1, 1], so the result needs no clamping.
    """
    x = x.fn.maximum(-limit, x.fn.minimum(limit, x))
    square = x * x
    return x * polynomial(square, above) / polynomial(square, below)
