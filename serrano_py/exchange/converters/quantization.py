"""Casts between all element types, and quantization."""

import math

import numpy as np

from serrano_py.core.dtypes import FLOAT32, FLOAT64, INT32, DType, is_float, is_integer
from serrano_py.core.errors import ModelError
from serrano_py.exchange.converters.images import window_of
from serrano_py.exchange.nodes import Converted, Node, converts
from serrano_py.graph.symbol import Symbol
from serrano_py.operators import quantization, small_types
from serrano_py.operators.composite import widen
from serrano_py.operators.integer_products import (
    ConvIntegerOperator,
    MatMulIntegerOperator,
    for_lines,
)
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.quantization import UINT8, along
from serrano_py.operators.small_types import POWER_OF_TWO, bits_in

_INFINITY_SATURATES_SINCE = 24  # in the types without a negative zero; before, it became NaN


@converts("Cast", "CastLike")
def _cast(node: Node) -> Converted:
    x, to = node.input(0), node.dtype("to") if node.op_type == "Cast" else node.input(1).dtype
    saturate = bool(node.get("saturate", 1))
    round_mode = node.choice("round_mode", small_types.ROUND_MODES, "up")
    if to == POWER_OF_TWO:
        return node.apply(small_types.PowerOfTwoOperator(round_mode, saturate), x)
    if is_integer(x.dtype) and bits_in(x.dtype) < 8:  # ml_dtypes lacks casts between its own types
        x = x.astype(np.int8)
    if to.name.endswith("fnuz") and is_float(x.dtype) and node.opset < _INFINITY_SATURATES_SINCE:
        x = WhereOperator()(abs(widen(x)) == math.inf, math.nan, widen(x))
    return node.apply(small_types.cast_to(to, saturate), x)


@converts("BitCast")
def _bit_cast(node: Node) -> Converted:
    return node.apply(small_types.BitCastOperator(node.dtype("to")), node.input(0))


@converts("QuantizeLinear", constant_inputs=(1, 2))
def _quantize(node: Node) -> Converted:
    scale, zero = node.input(1), node.optional(2)
    op = quantization.QuantizeLinearOperator(
        node.dtype("output_dtype", UINT8 if zero is None else zero.dtype),
        node.get("axis", 1),
        node.get("block_size", 0),
        node.get("saturate", 1),
        node.dtype("precision", _arithmetic_of(scale)),
    )
    return node.apply(op, *node.inputs)


@converts("DequantizeLinear", constant_inputs=(0, 1, 2))
def _dequantize(node: Node) -> Converted:
    x, scale = node.input(0), node.input(1)
    to = node.dtype("output_dtype", _arithmetic_of(scale))
    op = quantization.DequantizeLinearOperator(to, node.get("axis", 1), node.get("block_size", 0))
    return node.apply(op, x, scale, *node.inputs[2:])


def _arithmetic_of(scale: Symbol) -> DType:
    """The type of a scale, unless it cannot hold a quotient or a product."""
    return {POWER_OF_TWO: FLOAT32, INT32: FLOAT64}.get(scale.dtype, scale.dtype)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node) -> Converted:
    return node.apply(quantization.DynamicQuantizeLinearOperator(), node.input(0))


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> Converted:
    return node.apply(MatMulIntegerOperator(), *_with_zero_points(node))


@converts("ConvInteger")
def _conv_integer(node: Node) -> Converted:
    op = ConvIntegerOperator(window_of(node, node.input(1)), node["group"])
    return node.apply(op, *_with_zero_points(node))


def _with_zero_points(node: Node) -> list[Symbol]:
    """The inputs without a gap, though a node may have the second zero point alone."""
    a, b, a_zero, b_zero = node.input(0), node.input(1), node.optional(2), node.optional(3)
    if a_zero is None and b_zero is not None:
        return [a, b, node.graph.constant(np.zeros((), a.dtype)), b_zero]
    return node.inputs


@converts("QLinearMatMul", constant_inputs=tuple(range(8)))
def _qlinear_matmul(node: Node) -> Converted:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = map(node.input, range(8))
    if is_integer(a.dtype) and is_integer(b.dtype):
        sums = node.apply(MatMulIntegerOperator(), a, b, a_zero, b_zero)
    else:
        sums = (widen(a) - _per_line(a_zero, a, -2)) @ (widen(b) - _per_line(b_zero, b, -1))
    scale = _per_line(a_scale, a, -2) * _per_line(b_scale, b, -1)
    if min(a.ndim, b.ndim) == 1 and scale.ndim > 1:
        scale = scale[..., 0, :] if a.ndim == 1 else scale[..., 0]
    return _requantized(sums, scale, y_scale, y_zero)


def _per_line(parameter: Symbol, x: Symbol, axis: int) -> Symbol:
    if x.ndim > 1:
        return for_lines(parameter, x, axis).astype(FLOAT32)
    return _single(parameter, "a vector").astype(FLOAT32)


@converts("QLinearConv", constant_inputs=tuple(range(9)))
def _qlinear_conv(node: Node) -> Converted:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = map(node.input, range(8))
    sums = node.apply(ConvIntegerOperator(window_of(node, w), node["group"]), x, w, x_zero, w_zero)
    if (bias := node.optional(8)) is not None:
        sums = sums + along(bias, sums, 1)
    scale = _single(x_scale, "the input") * along(w_scale, sums, 1)
    return _requantized(sums, scale, y_scale, y_zero)


def _requantized(sums: Symbol, scale: Symbol, y_scale: Symbol, y_zero: Symbol) -> Converted:
    """The levels of `sums * scale`."""
    steps = sums.astype(FLOAT32) * (scale / widen(_single(y_scale, "the result")))
    one = sums.graph.constant(np.float32(1))
    return quantization.QuantizeLinearOperator(y_zero.dtype)(
        steps, one, _single(y_zero, "the result")
    )


def _single(parameter: Symbol, owner: str) -> Symbol:
    if not quantization.is_single(parameter):
        raise ModelError(f"{owner} takes one scale and zero point, not {parameter.shape}.")
    return parameter.reshape(()) if parameter.ndim else parameter
