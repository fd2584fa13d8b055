"""Products, softmax and layer normalization."""

from serrano_py.core.dtypes import FLOAT32
from serrano_py.core.errors import ModelError
from serrano_py.core.settings import axis_in
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.nodes import Converted, Node, converts
from serrano_py.operators import linear, normalization
from serrano_py.operators.composite import widen
from serrano_py.operators.indexing import positions
from serrano_py.operators.ranking import ArgMaxOperator
from serrano_py.operators.rare.einsum import EinsumOperator
from serrano_py.operators.views import FlattenOperator


@converts("MatMul")
def _matmul(node: Node) -> Converted:
    return node.apply(linear.MatMulOperator(), *node.inputs)


@converts("Gemm")
def _gemm(node: Node) -> Converted:
    a, *others = node.inputs
    alpha, beta, transpose_a, transpose_b = map(node.get, ("alpha", "beta", "transA", "transB"))
    if a.ndim == 2 or node.opset < 29:
        return node.apply(linear.GemmOperator(alpha, beta, transpose_a, transpose_b), a, *others)
    if not a.ndim or others[0].ndim != 2:
        raise ModelError(f"cannot multiply {a.shape} by {others[0].shape}.")
    b, *addends = map(widen, others)
    left = widen(a.mT if transpose_a and a.ndim > 1 else a)
    y = node.apply(linear.MatMulOperator(), left, b.T if transpose_b else b)
    y = y if alpha == 1 else y * alpha
    if addends and beta:
        addend = addends[0] if beta == 1 else addends[0] * beta
        y = (y + addend).reshape(y.lengths)  # which fails if the addend is the larger
    return y.astype(a.dtype)


@converts("Einsum")
def _einsum(node: Node) -> Converted:
    return node.apply(EinsumOperator(node["equation"]), *node.inputs)


@converts("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node) -> Converted:
    x = node.input(0)
    axis = axis_in(node["axis"], x.ndim)
    if node.opset >= 13 or axis == x.ndim - 1:
        return _along(node, x, axis)
    # Before opset 13 it is over all the axes from `axis` on, together.
    return _along(node, FlattenOperator(axis)(x), 1).reshape(x.lengths)


def _along(node: Node, x: Symbol, axis: int) -> Converted:
    if node.op_type == "Hardmax":
        return (node.apply(ArgMaxOperator(axis), x) == positions(x, axis, x.ndim)).astype(x.dtype)
    return node.apply(getattr(normalization, f"{node.op_type}Operator")(axis), x)


@converts("LayerNormalization")
def _layer_normalization(node: Node) -> Converted:
    op, x = normalization.LayerNormOperator(node["axis"], node["epsilon"]), node.input(0)
    stash = node.dtype("stash_type", FLOAT32)
    y = node.apply(op, *node.inputs)
    mean = op.average(widen(x)).astype(stash) if node.wants(1) else None
    return y, mean, op.standardize(x)[1].astype(stash) if node.wants(2) else None
