"""Matrix products and convolutions of 8-bit quantized values, with int32 accumulation.

They are exact until the accumulator wraps around. All reduce to a product or a convolution of uint8
by int8, with corrections for the zero points (`centred_product`). Only a grouped convolution goes
through floats, which are wide enough to hold its sums exactly.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from serrano_py.core.assumptions import all_fit, broadcast, concrete, show
from serrano_py.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array, DType
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import product
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite
from serrano_py.operators.convolution import CorrelateOperator, Filtering
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.padding import Margin, framed
from serrano_py.operators.quantization import (
    INT8,
    UINT8,
    along,
    check_zero_points,
    is_single,
    is_zero,
)
from serrano_py.operators.reductions import ReduceSumOperator
from serrano_py.operators.windows import UnfoldOperator, Window, channels_first, channels_last
from serrano_py.scalar.expression import Scalar, argument, cast

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

#: The largest product of two 8-bit values, once their zero points are subtracted.
LARGEST_TERM = 255 * 255
_EXACT_IN_FLOAT32 = 2**24


class ByteMatMulOperator(Operator):
    """uint8 matrices times int8 matrices, in int32."""

    def infer(self, a: TensorSpec, b: TensorSpec) -> list[TensorSpec]:
        if (a.dtype, b.dtype) != (UINT8, INT8) or min(a.ndim, b.ndim) < 2:
            raise InputError(f"takes matrices of uint8 and of int8, not {a} and {b}.")
        return [TensorSpec(MatMulOperator().infer(a, b)[0].dims, INT32)]

    def forward(self, a: Array, b: Array) -> list[Array]:
        # NumPy multiplies only floats quickly, and float64 holds every such sum exactly.
        return [np.matmul(a, b, dtype=FLOAT64).astype(INT64).astype(INT32)]


class ByteCorrelateOperator(Filtering):
    """`CorrelateOperator` for an image of uint8 and filters of int8, in int32.

    It has one group and no padding, which would have to be the image's zero point.
    """

    def infer(self, x: TensorSpec, w: TensorSpec) -> list[TensorSpec]:
        if (x.dtype, w.dtype, self.groups) != (UINT8, INT8, 1) or self.window.pads:
            raise InputError(f"takes uint8 and int8, in one group and unpadded, not {x} and {w}.")
        return [TensorSpec(CorrelateOperator(self.window).infer(x, w)[0].dims, INT32)]

    def forward(self, x: Array, w: Array) -> list[Array]:
        (sums,) = CorrelateOperator(self.window).forward(x.astype(FLOAT64), w.astype(FLOAT64))
        return [sums.astype(INT64).astype(INT32)]


class MatMulIntegerOperator(Composite):
    """(a - a_zero) @ (b - b_zero), with a zero point for each row of a and each column of b."""

    def compose(
        self, a: Symbol, b: Symbol, a_zero: Symbol | None = None, b_zero: Symbol | None = None
    ) -> list[Symbol]:
        check_quantized(a, a_zero)
        check_quantized(b, b_zero)
        MatMulOperator().infer(a.spec, b.spec)
        left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        y = centred_product(left, right, _offset(a_zero, left, -2), _offset(b_zero, right, -1))
        y = y[..., 0, :] if a.ndim == 1 else y
        return [y[..., 0] if b.ndim == 1 else y]


class ConvIntegerOperator(Filtering, Composite):
    """The convolution of x - x_zero by w - w_zero, with a zero point for each filter."""

    def compose(
        self, x: Symbol, w: Symbol, x_zero: Symbol | None = None, w_zero: Symbol | None = None
    ) -> list[Symbol]:
        check_quantized(x, x_zero)
        check_quantized(w, w_zero)
        self.window.check_rank(x.spec)
        if x_zero is not None and not is_single(x_zero):
            raise InputError(f"the input takes one zero point, not {show(x_zero.spec.dims)}.")
        x = channels_last(x)
        CorrelateOperator(self.window, self.groups).infer(x.spec, w.spec)
        x_zero = None if x_zero is None else x_zero.reshape(())
        w_zero = _offset(w_zero, w.reshape(w.lengths[0], product(w.lengths[1:])), -2)
        if self.groups > 1:
            return [channels_first(self._in_floats(x, w, x_zero, w_zero))]
        w_zero = None if w_zero is None else w_zero.reshape(w_zero.lengths[:1])
        return [channels_first(centred_convolution(self.window, x, w, x_zero, w_zero))]

    def _in_floats(
        self, x: Symbol, w: Symbol, x_zero: Symbol | None, w_zero: Symbol | None
    ) -> Symbol:
        terms = concrete(product(w.spec.dims[1:]))
        is_short = terms is not None and terms * LARGEST_TERM <= _EXACT_IN_FLOAT32
        dtype = FLOAT32 if is_short else FLOAT64
        if w_zero is not None and w_zero.ndim:
            w_zero = w_zero.reshape(w_zero.lengths[0], *[1] * (w.ndim - 1))
        x, w = (
            q.astype(dtype) if zero is None else q.astype(dtype) - zero.astype(dtype)
            for q, zero in ((x, x_zero), (w, w_zero))
        )
        sums = CorrelateOperator(self.window, self.groups)(x, w)
        return (sums if is_short else sums.astype(INT64)).astype(INT32)


def centred_product(a: Symbol, b: Symbol, a_zero: Symbol | None, b_zero: Symbol | None) -> Symbol:
    """(a - a_zero) @ (b - b_zero), where the zero points are constant along the inner axis.

    Multiplied out, that is the product of the raw bytes and two correction terms, which need only
    the column sums of b and the row sums of a. Those of a weight are computed once, by constant
    folding.
    """
    (a, a_zero), (b, b_zero) = _recoded(a, a_zero, UINT8), _recoded(b, b_zero, INT8)
    y = ByteMatMulOperator()(a, b)
    if a_zero is not None:
        y = y - a_zero * ReduceSumOperator(-2, keepdims=True)(b.astype(INT32))
    if b_zero is not None:
        centred = a.astype(INT32) if a_zero is None else a.astype(INT32) - a_zero
        y = y - b_zero * ReduceSumOperator(-1, keepdims=True)(centred)
    return y


def centred_convolution(
    window: Window, x: Symbol, w: Symbol, x_zero: Symbol | None, w_zero: Symbol | None
) -> Symbol:
    """`centred_product` for the patches of `x`, which has one zero point and its channels last."""
    (x, x_zero), (w, w_zero) = _recoded(x, x_zero, UINT8), _recoded(w, w_zero, INT8)
    if window.pads:
        filler = x.graph.constant(np.uint8(0)) if x_zero is None else x_zero.astype(UINT8)
        for axis, pads in enumerate(window.margins(x.spec.dims[1:-1]), 1):
            x = framed(x, Margin(axis, *pads), filler)
        window = Window.of(window.kernel, window.strides, window.dilations)
    y = ByteCorrelateOperator(window)(x, w)
    if x_zero is not None:
        y = y - x_zero * ReduceSumOperator(range(1, w.ndim))(w.astype(INT32))
    if w_zero is not None:
        centred = x.astype(INT32) if x_zero is None else x.astype(INT32) - x_zero
        patches = UnfoldOperator(window)(ReduceSumOperator(-1, keepdims=True)(centred))
        y = y - w_zero * ReduceSumOperator(-2)(patches)
    return y


def _recoded(q: Symbol, zero: Symbol | None, dtype: DType) -> tuple[Symbol, Symbol | None]:
    """The same real numbers quantized as `dtype`: values and zero point both shift by 128."""
    zero = None if zero is None else zero.astype(INT32)
    if q.dtype != dtype:
        shift = q.graph.constant(np.int32(128 if dtype == UINT8 else -128))
        (q,) = q.record(FormulaOperator([with_top_bit_flipped(q.dtype)]), [q])
        zero = shift if zero is None else zero + shift
    return q, None if zero is None or is_zero(zero) else zero


def with_top_bit_flipped(dtype: DType) -> Scalar:
    """The formula that shifts uint8 down by 128 into int8, or int8 up into uint8."""
    return cast(cast(argument(0, dtype), UINT8) ^ 128, INT8 if dtype == UINT8 else UINT8)


def for_lines(parameter: Symbol, matrices: Symbol, axis: int) -> Symbol:
    """A scale or a zero point for the rows (axis -2) or the columns (-1), ready to broadcast."""
    if parameter.ndim < 2:
        return along(parameter, matrices, matrices.ndim + axis)
    dims = matrices.spec.dims
    lines = (*dims[:-2], dims[-2], 1) if axis == -2 else (*dims[:-2], 1, dims[-1])
    if not all_fit(broadcast(parameter.spec.dims, lines), lines):
        raise InputError(
            f"a scale or a zero point of {show(dims)} must broadcast to {show(lines)},"
            f" which {show(parameter.spec.dims)} does not."
        )
    return parameter


def _offset(zero: Symbol | None, matrices: Symbol, axis: int) -> Symbol | None:
    """A zero point ready to broadcast, unless there is nothing to subtract."""
    aligned = None if zero is None else for_lines(zero, matrices, axis)
    return None if zero is None or is_zero(zero) else aligned


def check_quantized(q: Symbol, zero: Symbol | None) -> None:
    if q.dtype not in (INT8, UINT8):
        raise InputError(f"takes int8 or uint8, not {q.dtype}.")
    if zero is not None:
        check_zero_points(q.dtype, zero)
