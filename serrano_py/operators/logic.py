"""Comparisons, logic and selection. Logical operators take any nonzero value as true."""

import math
from collections.abc import Sequence
from typing import Any, Unpack

from serrano_py.core.dtypes import BOOL
from serrano_py.core.operator import Options
from serrano_py.core.settings import one_of
from serrano_py.operators.elementwise import ElementwiseOperator, WithConstant, dtype_of
from serrano_py.scalar.expression import Scalar, cast, comparable, where


def _comparable(x: Any, other: Any) -> Any:
    if type(x) is not int or type(other) in (bool, int, float):
        return x
    return comparable(x, dtype_of(other))


class Comparison(ElementwiseOperator):
    """A comparison of two values. Integers compare exactly, whatever their types."""

    def _type_numbers(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if len(inputs) == 2:
            a, b = inputs
            inputs = [_comparable(a, b), _comparable(b, a)]
        return super()._type_numbers(inputs)


class EqualOperator(Comparison):
    """a == b."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a == b


class NotEqualOperator(Comparison):
    """a != b."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a != b


class LessOperator(Comparison):
    """a < b."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a < b


class LessEqualOperator(Comparison):
    """a <= b."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a <= b


class GreaterOperator(Comparison):
    """a > b."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a > b


class GreaterEqualOperator(Comparison):
    """a >= b."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a >= b


class EqualConstantOperator(WithConstant):
    """x == constant."""

    def formula(self, x: Scalar) -> Scalar:
        return x == self.constant


class NotEqualConstantOperator(WithConstant):
    """x != constant."""

    def formula(self, x: Scalar) -> Scalar:
        return x != self.constant


class LessConstantOperator(WithConstant):
    """x < constant."""

    def formula(self, x: Scalar) -> Scalar:
        return x < self.constant


class LessEqualConstantOperator(WithConstant):
    """x <= constant."""

    def formula(self, x: Scalar) -> Scalar:
        return x <= self.constant


class GreaterConstantOperator(WithConstant):
    """x > constant."""

    def formula(self, x: Scalar) -> Scalar:
        return x > self.constant


class GreaterEqualConstantOperator(WithConstant):
    """x >= constant."""

    def formula(self, x: Scalar) -> Scalar:
        return x >= self.constant


class LogicalNotOperator(ElementwiseOperator):
    """Whether x is zero."""

    def formula(self, x: Scalar) -> Scalar:
        return ~cast(x, BOOL)


class LogicalAndOperator(ElementwiseOperator):
    """Whether both are nonzero."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return cast(a, BOOL) & cast(b, BOOL)


class LogicalOrOperator(ElementwiseOperator):
    """Whether either is nonzero."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return cast(a, BOOL) | cast(b, BOOL)


class LogicalXorOperator(ElementwiseOperator):
    """Whether exactly one is nonzero."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return cast(a, BOOL) ^ cast(b, BOOL)


class BitwiseAndOperator(ElementwiseOperator):
    """a & b, of integers or bools."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a & b


class BitwiseOrOperator(ElementwiseOperator):
    """a | b, of integers or bools."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a | b


class BitwiseXorOperator(ElementwiseOperator):
    """a ^ b, of integers or bools."""

    def formula(self, a: Scalar, b: Scalar) -> Scalar:
        return a ^ b


class BitwiseNotOperator(ElementwiseOperator):
    """~x, of integers or bools."""

    def formula(self, x: Scalar) -> Scalar:
        return ~x


class WhereOperator(ElementwiseOperator):
    """a where the condition is nonzero, and b elsewhere."""

    def formula(self, condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
        return where(condition, a, b)

    def _type_numbers(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return [*inputs[:1], *super()._type_numbers(inputs[1:])]


class IsNaNOperator(ElementwiseOperator):
    """Whether x is NaN."""

    def formula(self, x: Scalar) -> Scalar:
        return x != x


class IsInfOperator(ElementwiseOperator):
    """Whether x is one of the chosen infinities."""

    def __init__(
        self, detect_negative: bool, detect_positive: bool, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.detect_negative, self.detect_positive = bool(detect_negative), bool(detect_positive)

    def formula(self, x: Scalar) -> Scalar:
        return ((x == -math.inf) & self.detect_negative) | ((x == math.inf) & self.detect_positive)


class BitShiftOperator(ElementwiseOperator):
    """x shifted by a number of bits. A negative number, or too large a one, shifts them all out."""

    def __init__(self, direction: str, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.direction = one_of(direction, "direction", "LEFT", "RIGHT")

    def formula(self, x: Scalar, count: Scalar) -> Scalar:
        last = 8 * x.dtype.itemsize - 1
        within = (count >= 0) & (count <= last)
        count = where(within, count, last)
        if self.direction == "LEFT":
            return where(within, x << count, 0)
        return x >> count if x.dtype.kind == "i" else where(within, x >> count, 0)
