"""Formulas that ONNX has an operator for. Like all formulas, they have kernels and gradients."""

import math
from collections.abc import Sequence
from typing import Unpack

from serrano_py.core.assumptions import all_fit, broadcast, show
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Options
from serrano_py.core.sizes import Dims
from serrano_py.operators.activations import SigmoidOperator, SoftplusOperator
from serrano_py.operators.arithmetic import ClampOperator
from serrano_py.operators.elementwise import ElementwiseOperator, real
from serrano_py.operators.rare.base import one_of
from serrano_py.scalar import primitives as p
from serrano_py.scalar.expression import Scalar, where


class ClipOperator(ElementwiseOperator):
    """A clamp whose bounds are tensors. Where they cross, the upper one wins.

    At a bound the gradient goes to x, as in PyTorch's `clamp`.
    """

    def formula(self, x: Scalar, low: Scalar, high: Scalar) -> Scalar:
        x = where(x < low, low, x)
        return where(x > high, high, x)


class PReluOperator(ElementwiseOperator):
    """x, times the slope where it is negative."""

    def formula(self, x: Scalar, slope: Scalar) -> Scalar:
        return where(x < 0, slope * x, x)

    def _result_dims(self, shapes: Sequence[Dims]) -> Dims:
        if not all_fit(broadcast(*shapes), shapes[0]):
            raise InputError(f"the slope {show(shapes[1])} is larger than x {show(shapes[0])}.")
        return shapes[0]


class HardSigmoidOperator(ElementwiseOperator):
    """alpha * x + beta, limited to [0, 1]."""

    def __init__(self, alpha: float, beta: float, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.alpha, self.beta = real(alpha, "alpha"), real(beta, "beta")

    def formula(self, x: Scalar) -> Scalar:
        y: Scalar = ClampOperator(0, 1)(self.alpha * x + self.beta)
        return y


class HardSwishOperator(ElementwiseOperator):
    """x times its hard sigmoid."""

    def formula(self, x: Scalar) -> Scalar:
        gate: Scalar = HardSigmoidOperator(1 / 6, 0.5)(x)
        return x * gate


class SwishOperator(ElementwiseOperator):
    """x * sigmoid(alpha * x)."""

    def __init__(self, alpha: float, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.alpha = real(alpha, "alpha")

    def formula(self, x: Scalar) -> Scalar:
        gate: Scalar = SigmoidOperator()(self.alpha * x)
        return x * gate


class MishOperator(ElementwiseOperator):
    """x * tanh(softplus(x))."""

    def formula(self, x: Scalar) -> Scalar:
        return x * p.tanh(SoftplusOperator()(x))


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
