"""Quantization, in ONNX's own operators wherever our opset has them for the types at hand."""

from typing import Any

from serrano_py.core.dtypes import FLOAT32
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.writer import Writer, type_code, writes
from serrano_py.onnx_io.writers.images import _attributes
from serrano_py.operators import integer_products, quantization, requantization


@writes(quantization.QuantizeLinearOperator)
def _quantize(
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


@writes(quantization.DequantizeLinearOperator)
def _dequantize(
    w: Writer, op: quantization.DequantizeLinearOperator, x: Symbol, scale: Symbol, *zero: Symbol
) -> Any:
    working = op.to if scale.dtype == op.to else FLOAT32
    inputs = x, w.cast(scale, working), *zero
    y = w.node("DequantizeLinear", *inputs, axis=op.axis, block_size=op.block_size or None)
    return y if working == op.to else w.cast(y, op.to)


@writes(quantization.DynamicQuantizeLinearOperator)
def _dynamic_quantize(w: Writer, op: quantization.DynamicQuantizeLinearOperator, x: Symbol) -> Any:
    return w.node("DynamicQuantizeLinear", x, outputs=3)


@writes(integer_products.MatMulIntegerOperator)
def _matmul_integer(w: Writer, op: integer_products.MatMulIntegerOperator, *inputs: Symbol) -> Any:
    return w.node("MatMulInteger", *inputs)


@writes(integer_products.ConvIntegerOperator)
def _conv_integer(w: Writer, op: integer_products.ConvIntegerOperator, *inputs: Symbol) -> Any:
    return w.node("ConvInteger", *inputs, group=op.groups, **_attributes(op.window))


@writes(requantization.QLinearMatMulOperator)
def _qlinear_matmul(w: Writer, op: requantization.QLinearMatMulOperator, *inputs: Symbol) -> Any:
    return w.node("QLinearMatMul", *inputs)


@writes(requantization.QLinearConvOperator)
def _qlinear_conv(w: Writer, op: requantization.QLinearConvOperator, *inputs: Symbol) -> Any:
    return w.node("QLinearConv", *inputs, group=op.groups, **_attributes(op.window))
