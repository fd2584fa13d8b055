"""ONNX Runtime's 8-bit matrix products, whose int32 sums are scaled back to floats."""

from serrano_py.core.assumptions import all_fit
from serrano_py.core.dtypes import FLOAT32, INT32
from serrano_py.core.errors import InputError
from serrano_py.core.inference import check_shape
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.contrib import ContribNode, converts_contrib
from serrano_py.onnx_io.families.qlinear import Quantized, quantized
from serrano_py.onnx_io.nodes import Converted
from serrano_py.operators.composite import widen
from serrano_py.operators.integer_products import MatMulIntegerOperator
from serrano_py.operators.quantization import DynamicQuantizeLinearOperator, along, is_single
from serrano_py.operators.requantization import requantized, single


@converts_contrib(
    "MatMulIntegerToFloat",
    "A B a_scale b_scale a_zero_point? b_zero_point? bias?",
    frozen_inputs=(2, 3),
)
def _read_to_float(node: ContribNode) -> Converted:
    left = quantized(node, "A", "a_scale", "a_zero_point")
    right = quantized(node, "B", "b_scale", "b_zero_point")
    return scaled_product(left, right, node.optional("bias"))


@converts_contrib("DynamicQuantizeMatMul", "A B b_scale b_zero_point? bias?", frozen_inputs=(2,))
def _read_dynamic(node: ContribNode) -> Converted:
    right = quantized(node, "B", "b_scale", "b_zero_point")
    return dynamic_product(node.input("A"), right, node.optional("bias"))


@converts_contrib(
    "QGemm", "A a_scale a_zero_point B b_scale b_zero_point C? y_scale? y_zero_point?",
    frozen_inputs=(1, 4, 7), alpha=1.0, transA=0, transB=0,
)  # fmt: skip
def _read_gemm(node: ContribNode) -> Converted:
    """C has the scale of the sums. Without a scale of its own the result is in floats."""
    a, a_scale, a_zero, b, b_scale, b_zero = map(node.input, range(6))
    c, y_scale, y_zero = map(node.optional, range(6, 9))
    if a.ndim != 2 or b.ndim != 2:
        raise InputError(f"takes matrices, not {a.spec} and {b.spec}.")
    check_shape(b_zero.spec, "b_zero_point", *b_scale.spec.dims)
    a, b = a.T if node["transA"] else a, b.T if node["transB"] else b
    product = MatMulIntegerOperator()(a, b, single(a_zero, "A"), b_zero)
    sums = product if c is None else product + c
    if c is not None and (c.dtype != INT32 or not all_fit(sums.spec.dims, product.spec.dims)):
        raise InputError(f"cannot add {c.spec} to a product of {product.spec}.")
    scale = node["alpha"] * single(a_scale, "A") * along(b_scale, sums, 1)
    if y_scale is None and y_zero is None:
        return sums.astype(FLOAT32) * scale
    if y_scale is None or y_zero is None:
        raise InputError("takes y_scale and y_zero_point together, or neither.")
    return requantized(sums, scale, y_scale, y_zero)


def dynamic_product(x: Symbol, b: Quantized, bias: Symbol | None) -> Symbol:
    """`scaled_product` of the floats `x`, which are quantized by their own range."""
    return scaled_product(Quantized(*x.record(DynamicQuantizeLinearOperator(), [x])), b, bias)


def scaled_product(a: Quantized, b: Quantized, bias: Symbol | None) -> Symbol:
    """The product of the dequantized `a` and `b`, plus `bias`, computed in integers."""
    sums = MatMulIntegerOperator()(a.q, b.q, a.zero, b.zero)
    if bias is not None:
        # ONNX Runtime's optimizer also fuses a bias that has leading axes of length 1.
        check_shape(bias.spec, "the bias", *[1] * (bias.ndim - 1), b.q.spec.dims[-1])
        bias = bias.reshape(bias.lengths[-1])
    if b.q.ndim > 2 and not is_single(b.scale):
        check_shape(b.scale.spec, "the scales of a stack", *b.q.spec.dims[:-2], 1, None)
    left, right = (widen(s.reshape(()) if is_single(s) else s) for s in (a.scale, b.scale))
    y = sums.astype(FLOAT32) * (left * right)
    return (y if bias is None else y + bias).astype(a.scale.dtype)
