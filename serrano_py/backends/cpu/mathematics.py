"""Transcendental functions of vectors.

The common float32 ones are polynomials, whose coefficients come from `tests/backends/cpu/fit.py`
and whose error bounds `sweep.py` beside it checks on every float32. The rest call the C library,
one lane at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from serrano_py.backends.cpu import coefficients
from serrano_py.core.dtypes import FLOAT32, INT32
from serrano_py.jit.values import Value

_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
#: Adding this leaves a float's nearest integer, plus the exponent's bias, in its lowest bits.
_ROUNDER = 1.5 * 2**23 + 127


def apply(name: str, *arguments: Value) -> Value:
    """The function that C calls `name`, or its fast form."""
    if arguments[0].dtype == FLOAT32 and name in _FLOAT32:
        return _FLOAT32[name](*arguments)
    return _by_lane(name.removeprefix("fast_"), arguments)


def _by_lane(name: str, arguments: Sequence[Value]) -> Value:
    fn = arguments[0].fn
    arguments = fn.unify(*arguments)
    dtype, lanes = arguments[0].dtype, arguments[0].lanes
    arrays = [fn.array(lanes, dtype) for _ in arguments]
    for array, argument in zip(arrays, arguments, strict=True):
        array.store(argument)
    for lane in fn.range(0, lanes):
        spelt = f"{name}f" if dtype == FLOAT32 else name
        arrays[0][lane] = fn.call_c(spelt, dtype, *(array[lane] for array in arrays))
    return arrays[0].load(lanes)


def _polynomial(x: Value, ascending: Sequence[float]) -> Value:
    total = x.fma(ascending[-1], ascending[-2])
    for coefficient in ascending[-3::-1]:
        total = total.fma(x, coefficient)
    return total


def _split(x: Value) -> tuple[Value, Value]:
    """x as n ln 2 + r with |r| <= ln 2 / 2. Returns r, and a float whose low bits are n + 127."""
    shifted = x.fma(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    return n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x)), shifted


def _power_of_two(biased: Value) -> Value:
    return (biased << 23).bits_as(FLOAT32)


def _exp(x: Value) -> Value:
    """Within 2 ULP, subnormal results included."""
    fn = x.fn
    # Lanes that underflow compute exp(0) instead: a subnormal is very slow on some processors,
    # and a masked softmax is full of them.
    vanishes = x < -104
    r, shifted = _split(fn.select(vanishes, 0, fn.minimum(89, x)))
    near_one = (r * r).fma(_polynomial(r, coefficients.EXP), r) + 1
    # 2 ** n may be out of range where the result is not, so it is applied in two halves.
    twice_biased = shifted.bits_as(INT32) - (int(np.float32(_ROUNDER).view(np.int32)) - 254)
    half = twice_biased >> 1
    return fn.select(
        vanishes, 0, near_one * _power_of_two(half) * _power_of_two(twice_biased - half)
    )


def exp_of_nonpositive(x: Value) -> Value:
    """The same results as `exp`, with fewer instructions, for a softmax or a sigmoid."""
    if x.dtype != FLOAT32:
        return apply("exp", x)
    vanishes = x < -104
    r, shifted = _split(x.fn.select(vanishes, 0, x))
    # Nothing overflows, so the power of two is simply raised into the range of normal numbers.
    lowered = (r * r).fma(_polynomial(r, coefficients.EXP), r).fma(2**-32, 2**-32)
    return x.fn.select(vanishes, 0, lowered * _power_of_two(shifted.bits_as(INT32) + 32))


def _expm1_parts(x: Value) -> tuple[Value, Value]:
    r, shifted = _split(x)
    return (r * r).fma(_polynomial(r, coefficients.EXPM1), r), shifted.bits_as(INT32)


def _expm1(x: Value) -> Value:
    """Within 4 ULP."""
    fn = x.fn
    small, biased = _expm1_parts(fn.maximum(-20, fn.minimum(89, x)))
    half = _power_of_two(biased - 1)  # 2 ** 128 is out of range
    return fn.select(abs(x) < 2**-25, x, half.fma(small, half - 0.5) * 2)


def _tanh(x: Value) -> Value:
    """Within 4 ULP. With t = e ** 2|x| - 1 it is t / (t + 2), which never cancels."""
    small, biased = _expm1_parts(x.fn.minimum(20, abs(x) * 2))
    scale = _power_of_two(biased)
    t = scale.fma(small, scale - 1)
    return (t / (t + 2)).intrinsic("copysign", x)


def _erf(x: Value) -> Value:
    """Within 4 ULP: an odd polynomial below 1, and 1 - e ** polynomial from there on."""
    size = x.fn.minimum(4, abs(x))
    near = size.fma(_polynomial(size * size, coefficients.ERF_NEAR), size)
    r, shifted = _split(_polynomial(size - 1, coefficients.ERF_FAR))
    tail = (r * r).fma(_polynomial(r, coefficients.EXP), r) + 1
    far = (-tail).fma(_power_of_two(shifted.bits_as(INT32)), 1)
    return x.fn.select(size >= 1, far, near).intrinsic("copysign", x)


def _log(x: Value) -> Value:
    """Within 4 ULP. x is 2 ** n (1 + f), with 1 + f between the roots of 1/2 and of 2."""
    fn = x.fn
    subnormal = x < 2.0**-126
    bits = fn.select(subnormal, x * 2**23, x).bits_as(INT32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    f = (bits - (exponent << 23)).bits_as(FLOAT32) - 1
    n = fn.select(subnormal, exponent - 23, exponent).to(FLOAT32)
    series = (f * f).fma(_polynomial(f, coefficients.LOG), n * _LN2_LOW) + f
    special = fn.select(x == 0, -math.inf, fn.select(x < 0, math.nan, x))
    return fn.select((x > 0) & (x < math.inf), n.fma(_LN2_HIGH, series), special)


def _log1p(x: Value) -> Value:
    """Within 4 ULP: the logarithm of the rounded sum, corrected by what the rounding lost."""
    total = x + 1
    lost = x.fn.select((total > 0) & (total < math.inf), (x - (total - 1)) / total, 0)
    return x.fn.select(total == 1, x, _log(total) + lost)


def _fast_exp(x: Value) -> Value:
    """Within a relative 3e-6 from -87 to 88. The limits make the exponent that of 0 and of inf."""
    r, shifted = _split(x.fn.maximum(-88, x.fn.minimum(89, x)))
    return _polynomial(r, coefficients.FAST_EXP) * _power_of_two(shifted.bits_as(INT32))


def _odd_ratio(x: Value, limit: float, above: Sequence[float], below: Sequence[float]) -> Value:
    """x p(x ** 2) / q(x ** 2), within 3e-6 of a function that is flat beyond the limit.

    The sweep shows that it never leaves [-1, 1], so the result needs no clamping.
    """
    x = x.fn.maximum(-limit, x.fn.minimum(limit, x))
    square = x * x
    return x * _polynomial(square, above) / _polynomial(square, below)


_FLOAT32: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "erf": _erf,
    "log": _log,
    "log1p": _log1p,
    "fast_exp": _fast_exp,
    "fast_tanh": lambda x: _odd_ratio(x, 7, coefficients.FAST_TANH_P, coefficients.FAST_TANH_Q),
    "fast_erf": lambda x: _odd_ratio(x, 3.45, coefficients.FAST_ERF_P, coefficients.FAST_ERF_Q),
}
