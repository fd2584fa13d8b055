"""Arithmetic, rounding and extremes."""

import math
from collections.abc import Sequence
from typing import Any, Unpack

from serrano_py.core.dtypes import DType, as_dtype
from serrano_py.core.operator import Options, Symbols
from serrano_py.operators.elementwise import ElementwiseOperator, WithConstant, real
from serrano_py.scalar import primitives as p
from serrano_py.scalar.derivatives import Partials
from serrano_py.scalar.expression import Scalar, cast, floor_mod, to_float, where


class AddOperator(ElementwiseOperator):
    """a + b."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a + b


class SubtractOperator(ElementwiseOperator):
    """a - b."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a - b


class MultiplyOperator(ElementwiseOperator):
    """a * b."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a * b


class DivideOperator(ElementwiseOperator):
    """a / b. Integers truncate toward zero, and an integer zero divisor is an `InputError`."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return p.divide(a, b)


class TrueDivideOperator(ElementwiseOperator):
    """NumPy's `/`, which gives floats for integers."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a / b

    def _type_numbers(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """An int is divided as a float, so it need not fit: a uint8 may be divided by 256."""
        return super()._type_numbers([float(x) if type(x) is int else x for x in inputs])


class FloorDivideOperator(ElementwiseOperator):
    """NumPy's `//`, which rounds down."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a // b


class PowOperator(ElementwiseOperator):
    """a ** b. A negative base needs a whole exponent.

    An integer to the power of a negative integer is an `InputError`.
    """

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a**b

    def _behind_checks(self, inputs: Symbols) -> Symbols:
        return self._behind_exponent_checks(inputs)


class MaxOperator(ElementwiseOperator):
    """The larger of a and b, or NaN if either is. A tie gives each half the gradient."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return p.maximum(a, b)


class MinOperator(ElementwiseOperator):
    """The smaller of a and b, or NaN if either is. A tie gives each half the gradient."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return p.minimum(a, b)


class SquareDifferenceOperator(ElementwiseOperator):
    """(a - b) ** 2."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return (a - b) * (a - b)


class NegativeOperator(ElementwiseOperator):
    """-x."""

    def formula(self, x: Scalar) -> Scalar:
        return -x


class AbsOperator(ElementwiseOperator):
    """|x|, with a gradient of 0 at 0."""

    def formula(self, x: Scalar) -> Scalar:
        return abs(x)


class SquareOperator(ElementwiseOperator):
    """x ** 2."""

    def formula(self, x: Scalar) -> Scalar:
        return x * x


class ReciprocalOperator(ElementwiseOperator):
    """1 / x."""

    def formula(self, x: Scalar) -> Scalar:
        return 1 / to_float(x)


class SqrtOperator(ElementwiseOperator):
    """The square root."""

    def formula(self, x: Scalar) -> Scalar:
        return p.sqrt(x)


class RsqrtOperator(ElementwiseOperator):
    """1 / sqrt(x)."""

    def formula(self, x: Scalar) -> Scalar:
        return 1 / p.sqrt(x)


class FloorOperator(ElementwiseOperator):
    """The largest whole number that is at most x."""

    def formula(self, x: Scalar) -> Scalar:
        return p.floor(x)


class CeilOperator(ElementwiseOperator):
    """The smallest whole number that is at least x."""

    def formula(self, x: Scalar) -> Scalar:
        return p.ceil(x)


class RoundOperator(ElementwiseOperator):
    """The nearest whole number; ties go to the even one."""

    def formula(self, x: Scalar) -> Scalar:
        return p.round_even(x)


class DegreesOperator(ElementwiseOperator):
    """Radians as degrees."""

    def formula(self, x: Scalar) -> Scalar:
        return to_float(x) * (180 / math.pi)


class RadiansOperator(ElementwiseOperator):
    """Degrees as radians."""

    def formula(self, x: Scalar) -> Scalar:
        return to_float(x) * (math.pi / 180)


class AddConstantOperator(WithConstant):
    """x + constant."""

    def formula(self, x: Scalar) -> Scalar:
        return x + self.constant


class SubtractConstantOperator(WithConstant):
    """x - constant."""

    def formula(self, x: Scalar) -> Scalar:
        return x - self.constant


class ConstantSubtractOperator(WithConstant):
    """constant - x."""

    def formula(self, x: Scalar) -> Scalar:
        return self.constant - x


class ScaleOperator(WithConstant):
    """constant * x."""

    def formula(self, x: Scalar) -> Scalar:
        return self.constant * x


class MaxConstantOperator(WithConstant):
    """The larger of x and the constant. A tie gives x half the gradient."""

    def formula(self, x: Scalar) -> Scalar:
        return p.maximum(x, self.constant)


class MinConstantOperator(WithConstant):
    """The smaller of x and the constant. A tie gives x half the gradient."""

    def formula(self, x: Scalar) -> Scalar:
        return p.minimum(x, self.constant)


class SignOperator(ElementwiseOperator):
    """-1, 0 or 1 by the sign of x, and NaN for NaN."""

    def formula(self, x: Scalar) -> Scalar:
        return where(x == x, cast(x > 0, x.dtype) - cast(x < 0, x.dtype), x)


class ModOperator(ElementwiseOperator):
    """The remainder of a / b, with the sign of a, or with that of b if `floored`."""

    def __init__(self, floored: bool = False, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.floored = bool(floored)

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return floor_mod(a, b) if self.floored else p.remainder(a, b)

    def derivative(self, y: Scalar, a: Scalar, b: Scalar) -> Partials:
        return [1, -p.round_even((a - y) / b)]


class SafeDivideOperator(ElementwiseOperator):
    """a / b where that is finite; elsewhere 0, with a gradient of 0."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return _finite_or_zero(a / b)


class SafeReciprocalOperator(ElementwiseOperator):
    """1 / x where that is finite; elsewhere 0, with a gradient of 0."""

    def formula(self, x: Scalar) -> Scalar:
        return _finite_or_zero(1 / to_float(x))


class ClampOperator(ElementwiseOperator):
    """x limited to [min, max]. NaN survives, and the gradient is 0 at both edges and outside."""

    def __init__(
        self, min: float | None = None, max: float | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.min = None if min is None else real(min, "min")
        self.max = None if max is None else real(max, "max")

    def formula(self, x: Scalar) -> Scalar:
        if self.min is not None:
            x = where(x <= self.min, self.min, x)
        return x if self.max is None else where(x >= self.max, self.max, x)


class ClipOperator(ElementwiseOperator):
    """A clamp whose bounds are tensors. Where they cross, the upper one wins.

    At a bound the gradient goes to x, as in PyTorch's `clamp`.
    """

    def formula(self, x: Scalar, low: Scalar, high: Scalar) -> Scalar:
        x = where(x < low, low, x)
        return where(x > high, high, x)


class CastOperator(ElementwiseOperator):
    """x as the dtype `to`. Floats truncate toward zero and saturate in integers; NaN gives 0."""

    def __init__(self, to: Any, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.to = as_dtype(to)

    def formula(self, x: Scalar) -> Scalar:
        return cast(x, self.to)

    def _result_type(self, y: Scalar, elements: list[Scalar]) -> DType:
        return self.to


def _finite_or_zero(x: Scalar) -> Scalar:
    return where(abs(x) < math.inf, x, 0)
