"""Activation functions."""

import math
from collections.abc import Sequence
from typing import Literal, Unpack

from serrano_py.core.assumptions import all_fit, broadcast, show
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Options
from serrano_py.core.sizes import Dims
from serrano_py.operators.arithmetic import ClampOperator
from serrano_py.operators.elementwise import ElementwiseOperator, real
from serrano_py.scalar import primitives as p
from serrano_py.scalar.derivatives import Partials
from serrano_py.scalar.expression import Scalar, to_float, where


class ReLUOperator(ElementwiseOperator):
    """max(x, 0). NaN survives, and the gradient at 0 is 0."""

    def formula(self, x: Scalar) -> Scalar:
        return where(x <= 0, 0, x)


class LeakyReLUOperator(ElementwiseOperator):
    """x where it is positive, and alpha * x elsewhere."""

    def __init__(self, alpha: float = 0.01, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.alpha = real(alpha, "alpha")

    def formula(self, x: Scalar) -> Scalar:
        return where(x > 0, x, self.alpha * x)


class ELUOperator(ElementwiseOperator):
    """x where it is positive, and alpha * (e ** x - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.alpha = real(alpha, "alpha")

    def formula(self, x: Scalar) -> Scalar:
        return where(x > 0, x, self.alpha * p.expm1(x))


class SeluOperator(ElementwiseOperator):
    """gamma times the ELU, with the constants that make a network self-normalising."""

    def __init__(
        self,
        alpha: float = 1.6732632423543772,
        gamma: float = 1.0507009873554805,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.alpha, self.gamma = real(alpha, "alpha"), real(gamma, "gamma")

    def formula(self, x: Scalar) -> Scalar:
        return self.gamma * where(x > 0, x, self.alpha * p.expm1(x))


class ThresholdedReLUOperator(ElementwiseOperator):
    """x where it exceeds alpha, and 0 elsewhere. NaN survives."""

    def __init__(self, alpha: float = 1.0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.alpha = real(alpha, "alpha")

    def formula(self, x: Scalar) -> Scalar:
        return where(x <= self.alpha, 0, x)


class GeluOperator(ElementwiseOperator):
    """x times the normal distribution function of x, exact or by its "tanh" approximation."""

    def __init__(
        self, approximate: Literal["none", "tanh"] = "none", **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        if approximate not in ("none", "tanh"):
            raise InputError(f"Gelu: approximate is 'none' or 'tanh', not {approximate!r}.")
        self.approximate = approximate

    def formula(self, x: Scalar) -> Scalar:
        x = to_float(x)
        if self.approximate == "tanh":
            return 0.5 * x * (1 + p.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return 0.5 * x * (1 + p.erf(x * math.sqrt(0.5)))

    def derivative(self, y: Scalar, x: Scalar) -> Partials:
        # Written out, the derivative has one guarded product. Differentiating the formula would
        # give several.
        x = to_float(x)
        if self.approximate == "tanh":
            t = p.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
            density = math.sqrt(0.5 / math.pi) * (1 - t * t) * (1 + 3 * 0.044715 * x * x)
            return [0.5 * (1 + t) + where(abs(t) == 1, 0, x * density)]
        density = math.sqrt(0.5 / math.pi) * p.exp(-0.5 * x * x)
        return [0.5 * (1 + p.erf(x * math.sqrt(0.5))) + x * density]


class SigmoidOperator(ElementwiseOperator):
    """1 / (1 + e ** -x)."""

    def formula(self, x: Scalar) -> Scalar:
        small = p.exp(-abs(to_float(x)))  # never overflows, so the lower tail keeps its digits
        return where(x < 0, small, 1) / (1 + small)

    def derivative(self, y: Scalar, x: Scalar) -> Partials:
        return [y * (1 - y)]


class SoftplusOperator(ElementwiseOperator):
    """ln(1 + e ** x), accurate in both tails."""

    def formula(self, x: Scalar) -> Scalar:
        x = to_float(x)
        return p.maximum(x, 0) + p.log1p(p.exp(-abs(x)))

    def derivative(self, y: Scalar, x: Scalar) -> Partials:
        return [SigmoidOperator()(x)]


class LogSigmoidOperator(ElementwiseOperator):
    """ln(sigmoid(x)), accurate in both tails."""

    def formula(self, x: Scalar) -> Scalar:
        return -SoftplusOperator()(-to_float(x))


class SoftsignOperator(ElementwiseOperator):
    """x / (1 + |x|)."""

    def formula(self, x: Scalar) -> Scalar:
        x = to_float(x)  # the lowest integer has no absolute value
        return x / (1 + abs(x))


class PReluOperator(ElementwiseOperator):
    """x, times a slope where x is negative. The slope broadcasts to x, from the last axis."""

    def formula(self, x: Scalar, slope: Scalar) -> Scalar:
        return where(x < 0, slope * x, x)

    def _result_dims(self, shapes: Sequence[Dims]) -> Dims:
        if not all_fit(broadcast(*shapes), shapes[0]):
            raise InputError(f"the slope {show(shapes[1])} is larger than x {show(shapes[0])}.")
        return shapes[0]


class HardSigmoidOperator(ElementwiseOperator):
    """alpha * x + beta, limited to [0, 1]. The default alpha is PyTorch's; ONNX's is 0.2."""

    def __init__(self, alpha: float = 1 / 6, beta: float = 0.5, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.alpha, self.beta = real(alpha, "alpha"), real(beta, "beta")

    def formula(self, x: Scalar) -> Scalar:
        return ClampOperator(0, 1)(self.alpha * x + self.beta)


class HardSwishOperator(ElementwiseOperator):
    """x times its hard sigmoid."""

    def formula(self, x: Scalar) -> Scalar:
        return x * HardSigmoidOperator()(x)


class SwishOperator(ElementwiseOperator):
    """x * sigmoid(alpha * x)."""

    def __init__(self, alpha: float, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.alpha = real(alpha, "alpha")

    def formula(self, x: Scalar) -> Scalar:
        return x * SigmoidOperator()(self.alpha * x)


class SiLUOperator(ElementwiseOperator):
    """x * sigmoid(x), also called swish."""

    def formula(self, x: Scalar) -> Scalar:
        return x * SigmoidOperator()(x)


class MishOperator(ElementwiseOperator):
    """x * tanh(softplus(x))."""

    def formula(self, x: Scalar) -> Scalar:
        return x * p.tanh(SoftplusOperator()(x))
