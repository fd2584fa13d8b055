"""Softmax and normalizations. The compiler fuses the parts of each into one kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from serrano_py.core.assumptions import all_fit, broadcast, fits, show
from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError
from serrano_py.core.inference import check_shape
from serrano_py.core.operator import Gradients, Options, Symbols
from serrano_py.core.settings import axis_in, integer
from serrano_py.core.sizes import Dim, product
from serrano_py.core.specs import TensorSpec
from serrano_py.core.weights import NewWeight, scale_and_shift
from serrano_py.operators.arithmetic import RsqrtOperator, SqrtOperator
from serrano_py.operators.composite import Composite, widen
from serrano_py.operators.elementwise import apply_formula, real, without_unused
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.reductions import ReduceMaxOperator
from serrano_py.operators.transcendental import ExpOperator, Log1pOperator
from serrano_py.operators.windows import channels_first, channels_last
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
        return widen(x) - ReduceMaxOperator(self.axis, keepdims=True)(widen(x))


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
        # Leave the maximum's own exp(0) = 1 out of the sum and use log1p. Otherwise that 1 would
        # round away the digits of a small loss.
        is_top = shifted == 0
        ties = self.total(is_top.astype(shifted.dtype)) - 1
        others = self.total(WhereOperator()(is_top, 0, ExpOperator()(shifted))) + ties
        return [(shifted - Log1pOperator()(others)).astype(x.dtype)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        g = widen(*upstream)
        chances = without_unused(ExpOperator()(widen(*outputs)), self.total(abs(g)))
        return [g - chances * self.total(g)]


def _scaled(y: Symbol, weight: Symbol | None = None, bias: Symbol | None = None) -> Symbol:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


class TrailingNorm(Composite):
    """A normalization over the axes from `axis` on."""

    def __init__(
        self,
        axis: int = -1,
        epsilon: float = 1e-5,
        affine: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.axis, self.epsilon = integer(axis, "axis"), real(epsilon, "epsilon")
        self.affine = bool(affine)

    def _missing_weights(self, *inputs: TensorSpec) -> list[NewWeight]:
        if not (self.affine and inputs):
            return []
        (x,) = self._checked(inputs[0])
        return scale_and_shift(x.dims[self.axis :], x.dtype)[len(inputs) - 1 :]

    def _checked(self, x: TensorSpec, *factors: TensorSpec | None) -> list[TensorSpec]:
        check_float(x)
        axis_in(self.axis, x.ndim)
        for factor in factors:
            if factor is not None and not all_fit(broadcast(x.dims, factor.dims), x.dims):
                raise InputError(f"cannot scale or shift {show(x.dims)} by {show(factor.dims)}.")
        return [x]

    def average(self, x: Symbol) -> Symbol:
        return x.mean(range(axis_in(self.axis, x.ndim), x.ndim), keepdims=True)


class LayerNormOperator(TrailingNorm):
    """x with mean 0 and variance 1 over the axes from `axis` on, times a weight, plus a bias.

    Both are optional. With `affine`, a call on a symbol makes those that it is not given.
    """

    def infer(
        self, x: TensorSpec, weight: TensorSpec | None = None, bias: TensorSpec | None = None
    ) -> list[TensorSpec]:
        return self._checked(x, weight, bias)

    def standardize(self, x: Symbol) -> tuple[Symbol, Symbol]:
        """`x` normalized, and the reciprocal of its standard deviation."""
        centred = widen(x) - self.average(widen(x))
        scale = RsqrtOperator()(self.average(centred * centred) + self.epsilon)
        return centred * scale, scale

    def compose(
        self, x: Symbol, weight: Symbol | None = None, bias: Symbol | None = None
    ) -> list[Symbol]:
        return [_scaled(self.standardize(x)[0], weight, bias).astype(x.dtype)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (normal, scale), g = self.standardize(inputs[0]), widen(*upstream)
        normal = without_unused(normal, g)
        inner = g * without_unused(inputs[1], g) if len(inputs) > 1 else g
        unscaled = inner - self.average(inner) - normal * self.average(inner * normal)
        return [unscaled * without_unused(scale, unscaled), g * normal, g][: len(inputs)]


class RMSNormOperator(TrailingNorm):
    """x over its root mean square on the axes from `axis` on, times an optional weight.

    With `affine`, a call on a symbol alone makes the weight.
    """

    def _missing_weights(self, *inputs: TensorSpec) -> list[NewWeight]:
        return super()._missing_weights(*inputs)[:-1]  # it has no bias

    def infer(self, x: TensorSpec, weight: TensorSpec | None = None) -> list[TensorSpec]:
        return self._checked(x, weight)

    def compose(self, x: Symbol, weight: Symbol | None = None) -> list[Symbol]:
        return [_scaled(self.standardize(x)[0], weight).astype(x.dtype)]

    def standardize(self, x: Symbol) -> tuple[Symbol, Symbol]:
        """`x` normalized, and the reciprocal of its root mean square."""
        wide = widen(x)
        scale = RsqrtOperator()(self.average(wide * wide) + self.epsilon)
        return wide * scale, scale


class ChannelNorm(Composite):
    """A normalization within each example, with a weight and a bias for each channel."""

    def __init__(
        self,
        epsilon: float = 1e-5,
        affine: bool = False,
        channels_last: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.epsilon = real(epsilon, "epsilon")
        self.affine, self.channels_last = bool(affine), bool(channels_last)

    def standardized(self, x: Symbol) -> Symbol:
        """`x`, whose channels come first, with mean 0 and variance 1."""
        raise NotImplementedError

    def _channels(self, x: TensorSpec) -> Dim:
        check_float(x)
        if x.ndim < 2:
            raise InputError(f"takes a batch of channels, not {show(x.dims)}.")
        return x.dims[-1 if self.channels_last else 1]

    def _missing_weights(self, *inputs: TensorSpec) -> list[NewWeight]:
        if not (self.affine and inputs):
            return []
        return scale_and_shift((self._channels(inputs[0]),), inputs[0].dtype)[len(inputs) - 1 :]

    def infer(
        self, x: TensorSpec, weight: TensorSpec | None = None, bias: TensorSpec | None = None
    ) -> list[TensorSpec]:
        channels = self._channels(x)
        for name, vector in {"the weight": weight, "the bias": bias}.items():
            if vector is not None:
                check_shape(vector, name, channels)
        return [x]

    def compose(self, x: Symbol, *vectors: Symbol) -> list[Symbol]:
        y = self.standardized(widen(channels_first(x) if self.channels_last else x))
        y = _scaled(y, *(v.reshape(v.lengths[0], *[1] * (x.ndim - 2)) for v in vectors))
        return [(channels_last(y) if self.channels_last else y).astype(x.dtype)]


class InstanceNormOperator(ChannelNorm):
    """Each channel of (batch, channels, ...) with mean 0 and variance 1 in each example.

    A weight and a bias for each channel are optional, and `affine` is as in `LayerNormOperator`.
    """

    def _channels(self, x: TensorSpec) -> Dim:
        if x.ndim < 3:
            raise InputError(f"takes a batch, channels and a further axis, not {show(x.dims)}.")
        return super()._channels(x)

    def standardized(self, x: Symbol) -> Symbol:
        # Without a reshape, the channels stay last from one convolution to the next.
        return LayerNormOperator(2, self.epsilon)(x)


class GroupNormOperator(ChannelNorm):
    """Like `InstanceNormOperator`, but over each of `num_groups` runs of neighbouring channels."""

    def __init__(
        self,
        num_groups: int,
        epsilon: float = 1e-5,
        affine: bool = False,
        channels_last: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(epsilon, affine, channels_last, **options)
        self.num_groups = integer(num_groups, "num_groups")
        if self.num_groups < 1:
            raise InputError(f"GroupNorm: cannot have {num_groups} groups: give at least 1.")

    def _channels(self, x: TensorSpec) -> Dim:
        if not fits((channels := super()._channels(x)) % self.num_groups, 0):
            raise InputError(
                f"{show(channels)} channels do not divide into {self.num_groups} groups."
            )
        return channels

    def standardized(self, x: Symbol) -> Symbol:
        batch, channels, *space = x.lengths
        rows = x.reshape(batch, self.num_groups, product([channels // self.num_groups, *space]))
        return LayerNormOperator(2, self.epsilon)(rows).reshape(x.lengths)
