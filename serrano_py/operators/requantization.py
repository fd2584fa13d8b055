"""Quantized products and convolutions: an integer product, requantized to the output's scale."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from serrano_py.core.assumptions import show
from serrano_py.core.dtypes import FLOAT32, is_integer
from serrano_py.core.errors import InputError
from serrano_py.core.inference import check_shape
from serrano_py.operators.composite import Composite, widen
from serrano_py.operators.convolution import Filtering
from serrano_py.operators.integer_products import (
    ConvIntegerOperator,
    MatMulIntegerOperator,
    for_lines,
)
from serrano_py.operators.quantization import QuantizeLinearOperator, along, is_single

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class QLinearMatMulOperator(Composite):
    """a @ b, quantized. a may have a scale for each row, and b one for each column."""

    def compose(
        self, a: Symbol, a_scale: Symbol, a_zero: Symbol, b: Symbol, b_scale: Symbol,
        b_zero: Symbol, y_scale: Symbol, y_zero: Symbol,
    ) -> list[Symbol]:  # fmt: skip
        if is_integer(a.dtype) and is_integer(b.dtype):
            sums = MatMulIntegerOperator()(a, b, a_zero, b_zero)
        else:
            sums = (widen(a) - _per_line(a_zero, a, -2)) @ (widen(b) - _per_line(b_zero, b, -1))
        scale = _per_line(a_scale, a, -2) * _per_line(b_scale, b, -1)
        if min(a.ndim, b.ndim) == 1 and scale.ndim > 1:
            scale = scale[..., 0, :] if a.ndim == 1 else scale[..., 0]
        return [requantized(sums, scale, y_scale, y_zero)]


class QLinearConvOperator(Filtering, Composite):
    """A convolution, quantized. The bias is in int32, with the scale of the accumulator."""

    def compose(
        self, x: Symbol, x_scale: Symbol, x_zero: Symbol, w: Symbol, w_scale: Symbol,
        w_zero: Symbol, y_scale: Symbol, y_zero: Symbol, bias: Symbol | None = None,
    ) -> list[Symbol]:  # fmt: skip
        sums = ConvIntegerOperator(self.window, self.groups)(x, w, x_zero, w_zero)
        if bias is not None:
            check_shape(bias.spec, "the bias", w.spec.dims[0])
            sums = sums + along(bias, sums, 1)
        scale = single(x_scale, "the input") * along(w_scale, sums, 1)
        return [requantized(sums, scale, y_scale, y_zero)]


def requantized(sums: Symbol, scale: Symbol, y_scale: Symbol, y_zero: Symbol) -> Symbol:
    """`sums * scale`, quantized with the output's scale and zero point."""
    y_scale, y_zero = single(y_scale, "the result"), single(y_zero, "the result")
    steps, one = sums.astype(FLOAT32) * (scale / widen(y_scale)), sums.graph.constant(np.float32(1))
    return QuantizeLinearOperator(y_zero.dtype).convert(steps, one, y_zero)


def _per_line(parameter: Symbol, x: Symbol, axis: int) -> Symbol:
    aligned = for_lines(parameter, x, axis) if x.ndim > 1 else single(parameter, "a vector")
    return aligned.astype(FLOAT32)


def single(parameter: Symbol, owner: str) -> Symbol:
    if not is_single(parameter):
        raise InputError(
            f"{owner} takes one scale and zero point, not {show(parameter.spec.dims)}."
        )
    return parameter.reshape(())
