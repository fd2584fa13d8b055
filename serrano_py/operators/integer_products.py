"""Matrix products and convolutions of 8-bit quantized values, with int32 accumulation.

They are exact until the accumulator wraps around. All reduce to one uint8 by int8 product, with
corrections for the zero points (`centred_product`). Only a grouped convolution goes through floats,
which are wide enough to hold its sums exactly.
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
from serrano_py.operators.quantization import (
    INT8,
    UINT8,
    along,
    check_zero_points,
    is_single,
    is_zero,
)
from serrano_py.operators.reductions import ReduceSumOperator
from serrano_py.operators.windows import UnfoldOperator, channels_first, channels_last
from serrano_py.scalar.expression import Scalar, argument, cast

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

#: The largest product of two 8-bit values, once their zero points are subtracted.
LARGEST_TERM = 255 * 255
_EXACT_IN_FLOAT32 = 2**24


class ByteMatMulOperator(Operator):
    """uint8 matrices times int8 matrices, in int32: the one integer product that has a kernel."""

    def infer(self, a: TensorSpec, b: TensorSpec) -> list[TensorSpec]:
        if (a.dtype, b.dtype) != (UINT8, INT8) or min(a.ndim, b.ndim) < 2:
            raise InputError(f"takes matrices of uint8 and of int8, not {a} and {b}.")
        return [TensorSpec(MatMulOperator().infer(a, b)[0].dims, INT32)]

    def forward(self, a: Array, b: Array) -> list[Array]:
        # NumPy multiplies only floats quickly, and float64 holds every such sum exactly.
        return [np.matmul(a, b, dtype=FLOAT64).astype(INT64).astype(INT32)]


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
        method = self._as_product if self.groups == 1 else self._in_floats
        return [channels_first(method(x, w, x_zero, w_zero))]

    def _as_product(
        self, x: Symbol, w: Symbol, x_zero: Symbol | None, w_zero: Symbol | None
    ) -> Symbol:
        unfold, window = UnfoldOperator(self.window), self.window
        if x_zero is None or not (window.same or any(window.before) or any(window.after)):
            patches = unfold(x)
        else:  # unfolding pads with 0, but the padding must be the zero point
            patches = unfold(x - x_zero) + x_zero
        *out_shape, taps, channels = patches.lengths
        filters = w.reshape(w.lengths[0], channels, taps).mT.reshape(w.lengths[0], taps * channels)
        w_zero = None if w_zero is None else w_zero.reshape(w_zero.lengths[:1])
        return centred_product(
            patches.reshape(*out_shape, taps * channels), filters.T, x_zero, w_zero
        )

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
