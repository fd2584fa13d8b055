"""Softmax and layer normalization. The compiler fuses the parts of each into one kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from serrano_py.core.assumptions import all_fit, broadcast, show
from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Options, Symbols
from serrano_py.core.settings import axis_in, integer
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.arithmetic import RsqrtOperator, SqrtOperator
from serrano_py.operators.composite import Composite, widen
from serrano_py.operators.elementwise import apply_formula, real, without_unused
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.transcendental import ExpOperator, Log1pOperator
from serrano_py.scalar.derivatives import chained

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def check_float(x: TensorSpec) -> None:
    if not is_float(x.dtype):
        raise InputError(f"takes floats, not {x.dtype}.")


def norm_of(total: Symbol, p: int) -> Symbol:
    """The p-norm whose powers sum to `total`. As in PyTorch, its gradient is 0 where it is 0."""
    return WhereOperator()(total == 0, 0, SqrtOperator()(total) if p == 2 else total ** (1 / p))


class AlongAxis(Composite):
    """An operator that maps each line of floats along `axis` to another."""

    def __init__(self, axis: int = -1, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis = integer(axis, "axis")

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_float(x)
        axis_in(self.axis, x.ndim)
        return [x]

    def total(self, x: Symbol) -> Symbol:
        return x.sum(self.axis, keepdims=True)

    def below_maximum(self, x: Symbol) -> Symbol:
        """`x` shifted so that its exponential cannot overflow."""
        return widen(x) - widen(x).max(self.axis, keepdims=True)


class SoftmaxOperator(AlongAxis):
    """e ** x, scaled to sum to 1 along `axis`."""

    def compose(self, x: Symbol) -> list[Symbol]:
        weights = ExpOperator()(self.below_maximum(x))
        return [(weights / self.total(weights)).astype(x.dtype)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        y, g = widen(*outputs), widen(*upstream)
        return [apply_formula(chained, g - self.total(apply_formula(chained, g, y)), y)]


class LogSoftmaxOperator(AlongAxis):
    """The logarithm of the softmax along `axis`, without its underflow."""

    def compose(self, x: Symbol) -> list[Symbol]:
        shifted = self.below_maximum(x)
        # The maximum's own 1 stays out of the sum, or it would swallow the digits of a small loss.
        is_top = shifted == 0
        ties = self.total(is_top.astype(shifted.dtype)) - 1
        others = self.total(WhereOperator()(is_top, 0, ExpOperator()(shifted))) + ties
        return [(shifted - Log1pOperator()(others)).astype(x.dtype)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        g = widen(*upstream)
        chances = without_unused(ExpOperator()(widen(*outputs)), self.total(abs(g)))
        return [g - chances * self.total(g)]


class LayerNormOperator(Composite):
    """x with mean 0 and variance 1 over the axes from `axis` on, times a weight, plus a bias."""

    def __init__(self, axis: int = -1, epsilon: float = 1e-5, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis, self.epsilon = integer(axis, "axis"), real(epsilon, "epsilon")

    def infer(
        self, x: TensorSpec, weight: TensorSpec | None = None, bias: TensorSpec | None = None
    ) -> list[TensorSpec]:
        check_float(x)
        axis_in(self.axis, x.ndim)
        for factor in (weight, bias):
            if factor is not None and not all_fit(broadcast(x.dims, factor.dims), x.dims):
                raise InputError(f"cannot scale or shift {show(x.dims)} by {show(factor.dims)}.")
        return [x]

    def average(self, x: Symbol) -> Symbol:
        return x.mean(range(axis_in(self.axis, x.ndim), x.ndim), keepdims=True)

    def standardize(self, x: Symbol) -> tuple[Symbol, Symbol]:
        """`x` normalized, and the reciprocal of its standard deviation."""
        centred = widen(x) - self.average(widen(x))
        scale = RsqrtOperator()(self.average(centred * centred) + self.epsilon)
        return centred * scale, scale

    def compose(
        self, x: Symbol, weight: Symbol | None = None, bias: Symbol | None = None
    ) -> list[Symbol]:
        y, _ = self.standardize(x)
        y = y if weight is None else y * weight
        return [(y if bias is None else y + bias).astype(x.dtype)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (normal, scale), g = self.standardize(inputs[0]), widen(*upstream)
        normal = without_unused(normal, g)
        inner = g * without_unused(inputs[1], g) if len(inputs) > 1 else g
        unscaled = inner - self.average(inner) - normal * self.average(inner * normal)
        return [unscaled * without_unused(scale, unscaled), g * normal, g][: len(inputs)]
