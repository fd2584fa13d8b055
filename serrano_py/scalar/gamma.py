"""The gamma function and its relatives, for float64 elements.

From 8 on they are Stirling's series and its derivatives. The recurrence
`gamma(x + 1) = x * gamma(x)` takes a smaller argument there, or else to a polynomial around 2,
which keeps the relative accuracy of the logarithm at its roots. Negative arguments are reflected:
`gamma(x) * gamma(1 - x) = pi / sin(pi * x)`. Every case is computed, and one is then selected.
"""

import math

from serrano_py.scalar import primitives as p
from serrano_py.scalar import special_coefficients as fits
from serrano_py.scalar.derivatives import guided
from serrano_py.scalar.expression import Scalar, polynomial, where

_LARGE = 8
#: The Bernoulli numbers of even index. From `_LARGE` on, further terms are lost in the rounding.
_BERNOULLI = {
    2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6,
    16: -3617 / 510, 18: 43867 / 798,
}  # fmt: skip


def _stirling_rest(x: Scalar) -> Scalar:
    """ln gamma(x), less `(x - 1/2) ln x - x + ln(2 pi) / 2`."""
    r = 1 / x
    return r * polynomial(r * r, [b / (n * (n - 1)) for n, b in _BERNOULLI.items()])


def _offset(x: Scalar) -> Scalar:
    """How far x is from the nearest integer. It is exact, so a pole is met exactly."""
    return x - p.round_even(x)


def _is_pole(x: Scalar) -> Scalar:
    return (x <= 0) & (x == p.round_even(x))


def _around_two(x: Scalar) -> tuple[Scalar, Scalar]:
    """For x from -1/2 to `_LARGE`: ln gamma at the nearest point around 2, and a factor.

    Gamma of x is gamma there times the factor, or over it if x is below 3/2.
    """
    z = _offset(x)
    factor = where(x < 1.5, where(x <= 0.5, x * (x + 1), x), 1)
    for k in range(2, _LARGE):
        factor = factor * where(p.round_even(x) > k, z + k, 1)
    return z * polynomial(z, fits.LOG_GAMMA), factor


def gammaln(x: Scalar) -> Scalar:
    """ln |gamma(x)|."""
    size = where(x < -0.5, -x, x)
    near, factor = _around_two(size)
    log = p.log(where(size < _LARGE, abs(factor), size))
    far = (size - 0.5) * (log - 1) + (math.log(2 * math.pi) - 1) / 2 + _stirling_rest(size)
    y = where(size < _LARGE, where(size < 1.5, near - log, near + log), far)
    reflected = -p.log(abs(x / math.pi * p.sin(math.pi * _offset(x)))) - y
    y = where(x < -0.5, where(_is_pole(x), math.inf, reflected), y)
    return guided(where(abs(x) == math.inf, x, y), [x], lambda y, x: [digamma(x)])


def gamma(x: Scalar) -> Scalar:
    size = p.minimum(where(x < -0.5, -x, x), 200)
    near, factor = _around_two(size)
    # Gamma of `size` is kept as two factors: it can overflow where its reflection is in range.
    root = size ** (size / 2 - 0.25)
    far = math.sqrt(2 * math.pi) * root * p.exp(-size)
    first = where(size < _LARGE, where(size < 1.5, 1 / factor, factor), far)
    first = first * p.exp(where(size < _LARGE, near, _stirling_rest(size)))
    second = where(size < _LARGE, 1, root)
    is_even = _offset(p.round_even(x) / 2) == 0
    sine = p.sin(math.pi * where(is_even, _offset(x), -_offset(x)))
    reflected = where(_is_pole(x), math.nan, -math.pi / (x * sine * first) / second)
    direct = where(_offset(x) == 0, p.round_even(first * second), first * second)  # a factorial
    return guided(where(x < -0.5, reflected, direct), [x], lambda y, x: [y * digamma(x)])


def _recurrence(x: Scalar) -> tuple[list[Scalar], Scalar, Scalar]:
    """The reciprocals of the recurrence's arguments, the large one after them, and pi * x.

    A negative x is reflected first. For any other the angle is unused, and kept off the poles.
    """
    start = where(x < 0, 1 - x, x)
    reciprocals = [1 / start, *(1 / (start + k) for k in range(1, _LARGE))]
    return reciprocals, start + _LARGE, math.pi * where(x < 0, _offset(x), 0.5)


def digamma(x: Scalar) -> Scalar:
    """The derivative of `gammaln`."""
    reciprocals, end, angle = _recurrence(x)
    r = 1 / end
    series = r * r * polynomial(r * r, [b / n for n, b in _BERNOULLI.items()])
    y = p.log(end) - sum(reversed(reciprocals), series + 0.5 * r)
    reflected = where(angle == 0, math.nan, y - math.pi * p.cos(angle) / p.sin(angle))
    z = x - fits.DIGAMMA_ROOT[0] - fits.DIGAMMA_ROOT[1]
    y = where(abs(z) < 0.125, z * polynomial(z, fits.DIGAMMA_NEAR_ROOT), y)
    return guided(where(x < 0, reflected, y), [x], lambda y, x: [_trigamma(x)])


def _trigamma(x: Scalar) -> Scalar:
    """The derivative of `digamma`. Each of its cases is smooth, and so gives the higher orders."""
    reciprocals, end, angle = _recurrence(x)
    r = 1 / end
    series = r + r * r * (0.5 + r * polynomial(r * r, [*_BERNOULLI.values()]))
    y = sum((each * each for each in reversed(reciprocals)), series)
    return where(x < 0, (math.pi / p.sin(angle)) ** 2 - y, y)


def betaln(a: Scalar, b: Scalar) -> Scalar:
    """ln |gamma(a) gamma(b) / gamma(a + b)|."""
    low, high = p.minimum(a, b), p.maximum(a, b)
    # Where the pole of gamma(low) cancels one of gamma(low + high), the limit is a reflection.
    # `high` is tested too, since a small fraction is rounded away in the sum.
    cancels = _is_pole(low) & (low > -math.inf) & _is_pole(-high) & _is_pole(low + high)
    other = where(cancels, 1 - low - high, low)
    low, high = p.minimum(other, high), p.maximum(other, high)
    total = low + high
    # Two large logarithms would cancel, so their Stirling series are subtracted term by term.
    far = low * (1 - p.log(total)) - (high - 0.5) * p.log1p(low / high)
    far = where(high == math.inf, -low * high, far + (_stirling_rest(high) - _stirling_rest(total)))
    y = gammaln(low) + where(p.minimum(high, total) < _LARGE, gammaln(high) - gammaln(total), far)
    y = where(_is_pole(low) | _is_pole(high), math.inf, y)
    return guided(y, [a, b], lambda y, a, b: [digamma(each) - digamma(a + b) for each in (a, b)])
