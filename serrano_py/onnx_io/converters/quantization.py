"""Casts between all element types, and quantization."""

import math

import numpy as np

from serrano_py.core.dtypes import FLOAT32, FLOAT64, INT32, DType, is_float, is_integer
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.converters.images import window_of
from serrano_py.onnx_io.nodes import Converted, Node, converts
from serrano_py.operators import quantization, small_types
from serrano_py.operators.composite import widen
from serrano_py.operators.integer_products import ConvIntegerOperator, MatMulIntegerOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.quantization import UINT8
from serrano_py.operators.requantization import QLinearConvOperator, QLinearMatMulOperator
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
    to = node.dtype("output_dtype", _arithmetic_of(node.input(1)))
    op = quantization.DequantizeLinearOperator(to, node.get("axis", 1), node.get("block_size", 0))
    return node.apply(op, *node.inputs)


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
    return node.apply(QLinearMatMulOperator(), *node.inputs)


@converts("QLinearConv", constant_inputs=tuple(range(9)))
def _qlinear_conv(node: Node) -> Converted:
    op = QLinearConvOperator(window_of(node, node.input(3)), node["group"])
    return node.apply(op, *node.inputs)
