"""The tails of the normal distribution, to relative accuracy.

`1 - erf(x)` has no digits left in a tail. There erfc(x) is `erfcx(x) * exp(-x ** 2)`, where the
scaled function erfcx falls only like 1 / x. As in Shepherd and Laframboise's method, x / (x + 4)
maps the positive axis to an interval, on which one polynomial gives `(x + 1/2) * erfcx(x)`.
"""

import math

from serrano_py.core.dtypes import FLOAT64
from serrano_py.scalar import primitives as p
from serrano_py.scalar import special_coefficients as fits
from serrano_py.scalar.derivatives import guided
from serrano_py.scalar.expression import Scalar, polynomial, where


def _erfcx(x: Scalar) -> Scalar:
    """For x >= 0."""
    finite = p.minimum(x, 1e30)
    u = finite / (finite + 4)
    coefficients = fits.ERFCX_FLOAT64 if x.dtype == FLOAT64 else fits.ERFCX_FLOAT32
    return (0.5 + u * polynomial(2 * u - 1, coefficients)) / (x + 0.5)


def _bell(size: Scalar, rate: float) -> Scalar:
    """exp(-rate * size ** 2), for a rate of 1 or 1/2.

    The exponential would magnify the rounding of the square by hundreds. So that is split into the
    square of a short number, which is exact, and a small rest.
    """
    size = p.minimum(size, 40)
    short = p.round_even(size * 256) / 256
    return p.exp(-rate * short * short) * p.exp(rate * (short - size) * (short + size))


def _density(x: Scalar) -> Scalar:
    return p.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _scaled_tail(x: Scalar) -> Scalar:
    """The probability beyond |x|, over exp(-x ** 2 / 2). Unlike `abs`, it has a slope at 0."""
    return 0.5 * _erfcx(where(x < 0, -x, x) * math.sqrt(0.5))


def _tail(x: Scalar) -> Scalar:
    return _scaled_tail(x) * _bell(abs(x), 0.5)


def erf(x: Scalar) -> Scalar:
    """Without the primitive, which ONNX Runtime lacks in float64. Near 0 it is Taylor's series."""
    terms = [(-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(13)]
    near, far = 2 / math.sqrt(math.pi) * x * polynomial(x * x, terms), 1 - erfc(abs(x))
    return where(abs(x) < 0.5, near, where(x < 0, -far, far))


def erfc(x: Scalar) -> Scalar:
    tail = _erfcx(abs(x)) * _bell(abs(x), 1)
    y = where(x < 0, 2 - tail, tail)
    return guided(y, [x], lambda y, x: [-2 / math.sqrt(math.pi) * p.exp(-x * x)])


def ndtr(x: Scalar) -> Scalar:
    """The cumulative distribution function."""
    return guided(where(x < 0, _tail(x), 1 - _tail(x)), [x], lambda y, x: [_density(x)])


def log_ndtr(x: Scalar) -> Scalar:
    y = where(x < 0, p.log(_scaled_tail(x)) - 0.5 * x * x, p.log1p(-_tail(x)))
    return guided(y, [x], lambda y, x: [_inverse_mills_ratio(x)])


def _inverse_mills_ratio(x: Scalar) -> Scalar:
    """The density over `ndtr`. On the left both underflow, so their common factor is left out."""
    return where(x < 0, 1 / math.sqrt(2 * math.pi) / _scaled_tail(x), _density(x) / ndtr(x))
