"""Floats as a mantissa and a power of two, for products whose parts leave the range of float64.

The gradient of a product is made of partial products, which may overflow or underflow where the
gradient itself does neither. So each factor is split into a moderate mantissa and an integer
exponent: the mantissas are multiplied, the exponents are added, and the two are recombined at the
end. Scaling by a power of two is exact, so this changes no bit of a product that stays in range.
And the exponents are integers, which have no gradient, so derivatives of any order pass through.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, cast

import numpy as np

from serrano_py.core.dtypes import FLOAT64, INT64
from serrano_py.operators.elementwise import apply_formula
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.views import StopGradientOperator
from serrano_py.scalar.derivatives import chained
from serrano_py.scalar.expression import Scalar, constant, where

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

#: An exponent counts powers of 2**256. It is 0 for ordinary numbers, and its few useful values can
#: be applied by selects, where a general power would cost more than all the rest.
_BITS = 256
#: This many steps take any product of a few mantissas out of the range of float64.
_MOST_STEPS = 7


def magnitude_of(x: Symbol) -> Symbol:
    """log2 |x|, without a gradient. It is 0 for 0, infinity and NaN, which no scale changes."""
    size = abs(StopGradientOperator()(x))
    return cast("Symbol", np.log2(WhereOperator()((size > 0) & (size < math.inf), size, 1)))


def exponent_near(magnitude: Symbol) -> Symbol:
    return (magnitude / _BITS).round().astype(INT64)


def scaled(x: Symbol, exponent: Symbol) -> Symbol:
    """The float64 `x` times the power that `exponent` stands for, which by itself may not fit."""

    def formula(x: Scalar, exponent: Scalar) -> Scalar:
        up, down = (constant(2.0**bits, FLOAT64) for bits in (_BITS, -_BITS))
        for step in range(_MOST_STEPS):
            x = x * where(abs(exponent) > step, where(exponent > 0, up, down), 1)
        return x

    return apply_formula(formula, x, exponent)


def chained_and_scaled(g: Symbol, mantissa: Symbol, exponent: Symbol) -> Symbol:
    """The chain rule's product of `g` and a partial derivative, which by itself may not fit."""
    own = exponent_near(magnitude_of(g := g.astype(FLOAT64)))
    return scaled(apply_formula(chained, scaled(g, -own), mantissa), own + exponent)


def scaled_sum(a: Symbol, exponent: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
    """`scaled(a, exponent) + b`, as a mantissa and the exponent of the larger term."""
    of_a, of_b = exponent + exponent_near(magnitude_of(a)), exponent_near(magnitude_of(b))
    top = WhereOperator()((a != 0) & ((b == 0) | (of_a > of_b)), of_a, of_b)
    return scaled(a, exponent - top) + scaled(b, -top), top
