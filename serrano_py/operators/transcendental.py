"""Exponentials, logarithms, trigonometry and the error function."""

import math
from typing import ClassVar

from serrano_py.core.dtypes import FLOAT64
from serrano_py.operators import erf_inv_coefficients as fits
from serrano_py.operators.elementwise import ElementwiseOperator
from serrano_py.scalar import primitives as p
from serrano_py.scalar.derivatives import Partials
from serrano_py.scalar.expression import Scalar, polynomial, to_float, where


class ExpOperator(ElementwiseOperator):
    """e ** x."""

    def formula(self, x: Scalar) -> Scalar:
        return p.exp(x)


class Expm1Operator(ElementwiseOperator):
    """e ** x - 1, accurate near 0."""

    def formula(self, x: Scalar) -> Scalar:
        return p.expm1(x)


class LogOperator(ElementwiseOperator):
    """The natural logarithm."""

    def formula(self, x: Scalar) -> Scalar:
        return p.log(x)


class Log1pOperator(ElementwiseOperator):
    """ln(1 + x), accurate near 0."""

    def formula(self, x: Scalar) -> Scalar:
        return p.log1p(x)


class SinOperator(ElementwiseOperator):
    """The sine."""

    def formula(self, x: Scalar) -> Scalar:
        return p.sin(x)


class CosOperator(ElementwiseOperator):
    """The cosine."""

    def formula(self, x: Scalar) -> Scalar:
        return p.cos(x)


class TanOperator(ElementwiseOperator):
    """The tangent."""

    def formula(self, x: Scalar) -> Scalar:
        return p.tan(x)


class AsinOperator(ElementwiseOperator):
    """The inverse sine."""

    def formula(self, x: Scalar) -> Scalar:
        return p.asin(x)


class AcosOperator(ElementwiseOperator):
    """The inverse cosine."""

    def formula(self, x: Scalar) -> Scalar:
        return p.acos(x)


class AtanOperator(ElementwiseOperator):
    """The inverse tangent."""

    def formula(self, x: Scalar) -> Scalar:
        return p.atan(x)


class SinhOperator(ElementwiseOperator):
    """The hyperbolic sine."""

    def formula(self, x: Scalar) -> Scalar:
        return p.sinh(x)


class CoshOperator(ElementwiseOperator):
    """The hyperbolic cosine."""

    def formula(self, x: Scalar) -> Scalar:
        return p.cosh(x)


class TanhOperator(ElementwiseOperator):
    """The hyperbolic tangent."""

    def formula(self, x: Scalar) -> Scalar:
        return p.tanh(x)


class AsinhOperator(ElementwiseOperator):
    """The inverse hyperbolic sine."""

    def formula(self, x: Scalar) -> Scalar:
        return p.asinh(x)


class AcoshOperator(ElementwiseOperator):
    """The inverse hyperbolic cosine."""

    def formula(self, x: Scalar) -> Scalar:
        return p.acosh(x)


class AtanhOperator(ElementwiseOperator):
    """The inverse hyperbolic tangent."""

    def formula(self, x: Scalar) -> Scalar:
        return p.atanh(x)


class ErfOperator(ElementwiseOperator):
    """The error function."""

    def formula(self, x: Scalar) -> Scalar:
        return p.erf(x)


def erf_inv_ratio(w: Scalar) -> Scalar:
    """erfinv(x) / x, from w = -ln(1 - x ** 2)."""
    centre, coefficients = fits.FLOAT64 if w.dtype == FLOAT64 else fits.FLOAT32
    # In this variable one polynomial reaches from 0 to the last float below 1.
    return polynomial(p.log1p(0.25 * w) - centre, coefficients)


class ErfInvOperator(ElementwiseOperator):
    """The inverse of the error function: infinite at -1 and 1, and NaN beyond."""

    def formula(self, x: Scalar) -> Scalar:
        x = to_float(x)
        # Near 1 the factor that vanishes is exact, where 1 - x * x would have lost its digits.
        ratio = erf_inv_ratio(-p.log((1 - x) * (1 + x)))
        return x * where(abs(x) == 1, math.inf, ratio)

    def derivative(self, y: Scalar, x: Scalar) -> Partials:
        return [math.sqrt(math.pi) / 2 * p.exp(y * y)]


class _LogarithmToBase(ElementwiseOperator):
    base: ClassVar[int]

    def formula(self, x: Scalar) -> Scalar:
        # The quotient can miss a whole number by a rounding, and floor(log2(8)) must be 3.
        quotient = p.log(x) / math.log(self.base)
        whole = p.round_even(quotient)
        is_near = abs(whole - quotient) < 1e-4
        power = self.base ** where(is_near, whole, 2)  # a square takes the power's quick path
        return where(is_near & (power == x), whole, quotient)

    def derivative(self, y: Scalar, x: Scalar) -> Partials:
        return [1 / (x * math.log(self.base))]


class Log2Operator(_LogarithmToBase):
    """The logarithm to base 2."""

    base = 2


class Log10Operator(_LogarithmToBase):
    """The logarithm to base 10."""

    base = 10
