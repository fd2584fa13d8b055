"""Affine quantization: a quantized value q stands for the real number (q - zero) * scale.

The scale and the zero point are given per tensor, per axis or per block (`Granular`). Either way
they are reshaped to broadcast, and the conversion is one elementwise formula:
`NearestLevelOperator` quantizes and `LevelValueOperator` dequantizes. Those two names are written
into saved files.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from serrano_py.core.assumptions import all_fit, concrete, show
from serrano_py.core.dtypes import (
    FLOAT32,
    INT32,
    Array,
    DType,
    as_dtype,
    is_float,
    is_integer,
    widened,
)
from serrano_py.core.errors import InputError
from serrano_py.core.layout import Layout
from serrano_py.core.operator import Gradients, Options, Symbols
from serrano_py.core.settings import axis_in, integer
from serrano_py.core.sizes import Dims, ceil_divide
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.arithmetic import CastOperator
from serrano_py.operators.composite import Composite
from serrano_py.operators.creation import RangeOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.small_types import bits_in, cast_to, limits_of
from serrano_py.operators.views import SliceOperator, ViewOperator
from serrano_py.scalar import primitives as p
from serrano_py.scalar.expression import Scalar, cast

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)


class NearestLevelOperator(CastOperator):
    """Quantize: round(x) + zero as the integer type `to`, saturating. Ties go to even."""

    def formula(self, x: Scalar, zero: Scalar | None = None) -> Scalar:
        q = p.round_even(x) if zero is None else p.round_even(x) + cast(zero, x.dtype)
        if bits_in(self.to) < 8:  # a cast saturates only in whole bytes
            limits = limits_of(self.to)
            q = cast(p.minimum(p.maximum(q, limits.min), limits.max), INT8)
        return cast(q, self.to)


class LevelValueOperator(CastOperator):
    """Dequantize: (q - zero) * scale, computed in float32, as the float `to`."""

    def formula(self, q: Scalar, scale: Scalar, zero: Scalar | None = None) -> Scalar:  # type: ignore[override]
        last = q if zero is None else zero  # a zero point may be a float
        exact = INT32 if is_integer(last.dtype) else last.dtype
        steps = cast(q, exact) if zero is None else cast(q, exact) - cast(zero, exact)
        return cast(steps, widened(self.to)) * cast(scale, widened(self.to))


class AllowInt8ActivationsOperator(ViewOperator):
    """The identity on a block-quantized weight, which marks it for an integer GEMM.

    x is a matrix of (q - zero) * scale, with a scale for each block of a column. A product with it
    on the right may quantize its activations to int8, block by block, and use integer dot products.
    """

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [x]

    def forward(self, x: Array) -> list[Array]:
        return [x]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return upstream

    def view(self, layout: Layout, dims: Dims) -> Layout:
        return layout


class Granular(Composite):
    """A conversion `to` a type, whose scale and zero point are per tensor or per index of `axis`.

    With a `block_size` they are per block: they have the rank of the tensor, and each serves that
    many indices of `axis`.
    """

    def __init__(
        self, to: Any, axis: int = 1, block_size: int = 0, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.to, self.axis = as_dtype(to), integer(axis, "axis")
        self.block_size = integer(block_size, "block_size")
        if self.block_size < 0:
            raise InputError(f"block_size cannot be negative, as {block_size} is.")

    def convert(self, x: Symbol, scale: Symbol, *zero: Symbol) -> Symbol:
        """The conversion, given a scale and perhaps a zero point that broadcast to `x`."""
        raise NotImplementedError

    def compose(self, x: Symbol, scale: Symbol, zero: Symbol | None = None) -> list[Symbol]:
        given = [scale] if zero is None else [scale, zero]
        if all(map(is_single, given)):
            return [self.convert(x, *(each.reshape(()) for each in given))]
        axis = axis_in(self.axis, x.ndim)
        if self.block_size:
            return [by_block(self.convert, x, given, axis, self.block_size)]
        return [self.convert(x, *(along(each, x, axis) for each in given))]


class QuantizeLinearOperator(Granular):
    """The value of the type `to` that is nearest to x / scale + zero.

    The division is done in the type `precision`. `saturate` matters only to floats of eight bits.
    """

    def __init__(
        self,
        to: Any,
        axis: int = 1,
        block_size: int = 0,
        saturate: bool = True,
        precision: Any = FLOAT32,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(to, axis, block_size, **options)
        self.saturate, self.precision = bool(saturate), as_dtype(precision)
        if not is_float(self.precision):
            raise InputError(f"precision must be a float type, not {self.precision}.")

    def convert(self, x: Symbol, scale: Symbol, *zero: Symbol) -> Symbol:
        check_zero_points(self.to, *zero)
        ratio = x.astype(self.precision) / scale.astype(self.precision)
        if is_integer(self.to):
            return ratio.record(NearestLevelOperator(self.to), [ratio, *zero])[0]
        for each in zero:  # subtracting keeps the sign of a zero, which adding 0 would lose
            ratio = ratio.astype(FLOAT32) - (0 - each.astype(FLOAT32))
        return cast_to(self.to, self.saturate)(ratio)


class DequantizeLinearOperator(Granular):
    """(x - zero) * scale as the float `to`."""

    def compose(self, x: Symbol, scale: Symbol, zero: Symbol | None = None) -> list[Symbol]:
        fitting = zero is not None and (zero.dtype, zero.spec.dims) == (x.dtype, scale.spec.dims)
        is_idle = zero is not None and fitting and is_integer(x.dtype) and is_zero(zero)
        return super().compose(x, scale, None if is_idle else zero)

    def convert(self, x: Symbol, scale: Symbol, *zero: Symbol) -> Symbol:
        check_zero_points(x.dtype, *zero)
        if not is_float(self.to):
            raise InputError(f"the result must be of a float type, not {self.to}.")
        return LevelValueOperator(self.to)(x, scale, *zero)


class DynamicQuantizeLinearOperator(Composite):
    """x as uint8, with the scale and the zero point that spread its values and 0 over that type."""

    def compose(self, x: Symbol) -> list[Symbol]:
        if x.dtype != FLOAT32:
            raise InputError(f"takes float32, not {x.dtype}.")
        low, high = x.min(initial=0, keepdims=True), x.max(initial=0, keepdims=True)
        scale = WhereOperator()(high == low, 1, (high - low) / 255)
        zero = NearestLevelOperator(UINT8)(-low / scale)
        return [NearestLevelOperator(UINT8)(x / scale, zero), scale.reshape(()), zero.reshape(())]


def by_block(
    convert: Callable[..., Symbol], x: Symbol, given: Sequence[Symbol], axis: int, size: int
) -> Symbol:
    """`convert(x, *given)`, where an element of each of `given` serves `size` indices of `axis`.

    `axis` is split into (blocks, size), so that the scales broadcast over the second. No scale is
    then repeated in memory, and a matrix product can dequantize the weight as it reads it.
    """
    dims = x.spec.dims
    wanted = (*dims[:axis], ceil_divide(dims[axis], size), *dims[axis + 1 :])
    for each in given:
        if not all_fit(each.spec.dims, wanted):
            raise InputError(
                f"{show(dims)} in blocks of {size} along axis {axis} needs a scale and a zero"
                f" point of the shape {show(wanted)}, not {show(each.spec.dims)}."
            )
    if (missing := concrete(-dims[axis] % size)) is None:
        blocks = x.record(RangeOperator(0, x.lengths[axis]), [])[0] // size
        return convert(x, *(GatherOperator(axis)(each, blocks) for each in given))
    if missing and concrete(wanted[axis]) == 1:
        return convert(x, *given)
    # Pad a short last block with any values, since the padding is sliced off again.
    whole = ConcatOperator(axis)(x, prefix(x, missing, axis)) if missing else x
    outer, inner = given[0].lengths[: axis + 1], x.lengths[axis + 1 :]
    spread = (each.reshape(*outer, 1, *inner) for each in given)
    y = convert(whole.reshape(*outer, size, *inner), *spread).reshape(whole.lengths)
    return prefix(y, x.lengths[axis], axis) if missing else y


def prefix(x: Symbol, length: Any, axis: int = -1) -> Symbol:
    """The first `length` indices of `axis`."""
    is_all = isinstance(length, int) and x.spec.dims[axis] == length
    return x if is_all else SliceOperator([0], [length], [axis])(x)


def is_single(parameter: Symbol) -> bool:
    """Whether a scale or a zero point serves a whole tensor."""
    return parameter.ndim < 2 and concrete(parameter.spec.size) == 1


def is_zero(zero: Symbol) -> bool:
    """Whether a zero point is 0 throughout, in every run."""
    values = zero.array if zero.array is not None and zero.is_const else zero.known
    return values is not None and not values.any()


def along(parameter: Symbol, x: Symbol, axis: int) -> Symbol:
    """A scale or a zero point for all of `x`, or for each index of `axis`, ready to broadcast."""
    if is_single(parameter):
        return parameter.reshape(())
    if not all_fit(parameter.spec.dims, x.spec.dims[axis : axis + 1]):
        raise InputError(
            f"axis {axis} of {show(x.spec.dims)} needs one scale and zero point, or one for each"
            f" index, not {show(parameter.spec.dims)}."
        )
    return parameter.reshape(*parameter.lengths, *[1] * (x.ndim - axis - 1))


def check_zero_points(dtype: DType, *zeros: Symbol) -> None:
    for zero in zeros:
        if zero.dtype != dtype:
            raise InputError(f"the zero point must be {dtype} like the values, not {zero.dtype}.")
