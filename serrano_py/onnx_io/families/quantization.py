"""Quantization. It is saved in ONNX's own operators wherever our opset has them for the types."""

from typing import Any

import numpy as np

from serrano_py.core.dtypes import FLOAT32, FLOAT64, INT32, DType
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import mirrors, writes_alike
from serrano_py.onnx_io.families.windows import attributes_of, window_of
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, type_code, writes
from serrano_py.operators import quantization
from serrano_py.operators.integer_products import ConvIntegerOperator, MatMulIntegerOperator
from serrano_py.operators.quantization import UINT8
from serrano_py.operators.requantization import QLinearConvOperator, QLinearMatMulOperator
from serrano_py.operators.small_types import POWER_OF_TWO

mirrors("DynamicQuantizeLinear", quantization.DynamicQuantizeLinearOperator)
mirrors("QLinearMatMul", QLinearMatMulOperator, constant_inputs=tuple(range(8)))
writes_alike("MatMulInteger", MatMulIntegerOperator)


@converts("QuantizeLinear", constant_inputs=(1, 2))
def _read_quantize(node: OnnxNode) -> Converted:
    scale, zero = node.input(1), node.optional(2)
    op = quantization.QuantizeLinearOperator(
        node.dtype("output_dtype", UINT8 if zero is None else zero.dtype),
        node.get("axis", 1),
        node.get("block_size", 0),
        node.get("saturate", 1),
        node.dtype("precision", _arithmetic_of(scale)),
    )
    return node.apply(op, *node.inputs)


@writes(quantization.QuantizeLinearOperator)
def _write_quantize(
    w: Writer, op: quantization.QuantizeLinearOperator, x: Symbol, scale: Symbol, *zero: Symbol
) -> Any:
    return w.node(
        "QuantizeLinear",
        w.cast(x, op.precision),
        w.cast(scale, op.precision),
        *zero,
        axis=op.axis,
        block_size=op.block_size or None,
        saturate=None if op.saturate else 0,
        output_dtype=None if zero else type_code(op.to),
    )


@converts("DequantizeLinear", constant_inputs=(0, 1, 2))
def _read_dequantize(node: OnnxNode) -> Converted:
    to = node.dtype("output_dtype", _arithmetic_of(node.input(1)))
    op = quantization.DequantizeLinearOperator(to, node.get("axis", 1), node.get("block_size", 0))
    return node.apply(op, *node.inputs)


@writes(quantization.DequantizeLinearOperator)
def _write_dequantize(
    w: Writer, op: quantization.DequantizeLinearOperator, x: Symbol, scale: Symbol, *zero: Symbol
) -> Any:
    working = op.to if scale.dtype == op.to else FLOAT32
    inputs = x, w.cast(scale, working), *zero
    y = w.node("DequantizeLinear", *inputs, axis=op.axis, block_size=op.block_size or None)
    return y if working == op.to else w.cast(y, op.to)


def _arithmetic_of(scale: Symbol) -> DType:
    """The type of a scale, unless it cannot hold a quotient or a product."""
    return {POWER_OF_TWO: FLOAT32, INT32: FLOAT64}.get(scale.dtype, scale.dtype)


@converts("MatMulInteger")
def _read_matmul_integer(node: OnnxNode) -> Converted:
    return node.apply(MatMulIntegerOperator(), *_with_zero_points(node))


@converts("ConvInteger")
def _read_conv_integer(node: OnnxNode) -> Converted:
    op = ConvIntegerOperator(window_of(node, node.input(1)), node["group"])
    return node.apply(op, *_with_zero_points(node))


@writes(ConvIntegerOperator)
def _write_conv_integer(w: Writer, op: ConvIntegerOperator, *inputs: Symbol) -> Any:
    return w.node("ConvInteger", *inputs, group=op.groups, **attributes_of(op.window))


def _with_zero_points(node: OnnxNode) -> list[Symbol]:
    """The inputs without a gap, though a node may have the second zero point alone."""
    a, b, a_zero, b_zero = node.input(0), node.input(1), node.optional(2), node.optional(3)
    if a_zero is None and b_zero is not None:
        return [a, b, node.graph.constant(np.zeros((), a.dtype)), b_zero]
    return node.inputs


@converts("QLinearConv", constant_inputs=tuple(range(9)))
def _read_qlinear_conv(node: OnnxNode) -> Converted:
    op = QLinearConvOperator(window_of(node, node.input(3)), node["group"])
    return node.apply(op, *node.inputs)


@writes(QLinearConvOperator)
def _write_qlinear_conv(w: Writer, op: QLinearConvOperator, *inputs: Symbol) -> Any:
    return w.node("QLinearConv", *inputs, group=op.groups, **attributes_of(op.window))
