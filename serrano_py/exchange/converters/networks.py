"""Products, softmax and normalization."""

from serrano_py.core.dtypes import FLOAT32
from serrano_py.core.settings import axis_in
from serrano_py.exchange.nodes import Converted, Node, converts
from serrano_py.operators import linear, normalization
from serrano_py.operators.composite import widen
from serrano_py.operators.views import FlattenOperator


@converts("MatMul")
def _matmul(node: Node) -> Converted:
    return node.apply(linear.MatMulOperator(), *node.inputs)


@converts("Gemm")
def _gemm(node: Node) -> Converted:
    op = linear.GemmOperator(node["alpha"], node["beta"], node["transA"], node["transB"])
    return node.apply(op, *node.inputs)


@converts("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Converted:
    kind = getattr(normalization, f"{node.op_type}Operator")
    x = node.input(0)
    axis = axis_in(node["axis"], x.ndim)
    if node.opset >= 13 or axis == x.ndim - 1:
        return node.apply(kind(axis), x)
    # Before opset 13 it is over all the axes from `axis` on, together.
    return node.apply(kind(), FlattenOperator(axis)(x)).reshape(x.lengths)


@converts("LayerNormalization")
def _layer_normalization(node: Node) -> Converted:
    op, x = normalization.LayerNormOperator(node["axis"], node["epsilon"]), node.input(0)
    stash = node.dtype("stash_type", FLOAT32)
    y = node.apply(op, *node.inputs)
    mean = op.average(widen(x)).astype(stash) if node.wants(1) else None
    return y, mean, op.standardize(x)[1].astype(stash) if node.wants(2) else None
