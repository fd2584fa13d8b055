"""Matrix products and factorizations."""

import functools
from typing import Any

from serrano_py.core.dtypes import FLOAT64, INT32, promoted
from serrano_py.core.errors import ModelError
from serrano_py.graph import factorizations
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import reads_alike
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import linear
from serrano_py.operators.composite import widen
from serrano_py.operators.einsum import EinsumOperator
from serrano_py.operators.linalg.base import MatrixOperator
from serrano_py.operators.linalg.determinants import DetOperator

reads_alike("MatMul", linear.MatMulOperator)
reads_alike("Einsum", EinsumOperator)
reads_alike("Det", DetOperator)


@writes(MatrixOperator)
def _write_factorization(w: Writer, op: MatrixOperator, *matrices: Symbol) -> Any:
    if isinstance(op, DetOperator) and matrices[0].dtype != FLOAT64:  # which ONNX Runtime lacks
        return w.node("Det", *matrices)
    return w.composed(functools.partial(factorizations.composed, op), matrices)


@writes(linear.MatMulOperator)
def _write_matmul(w: Writer, op: Any, a: Symbol, b: Symbol) -> Any:
    dtype = promoted(a.dtype, b.dtype)
    working = INT32 if dtype.kind in "biu" and dtype.itemsize < 4 else dtype  # ONNX has no smaller
    left, right = w.cast(a, working), w.cast(b, working)
    if a.ndim > 1 and b.ndim == 1:
        # ONNX Runtime fuses a Transpose into the product that follows, wrongly if b is a vector.
        column = w.node("MatMul", left, w.node("Unsqueeze", right, w.vector(-1)))
        y = w.node("Squeeze", column, w.vector(-1))
    else:
        y = w.node("MatMul", left, right)
    return y if working == dtype else w.cast(y, dtype)


@converts("Gemm")
def _read_gemm(node: OnnxNode) -> Converted:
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


@writes(linear.GemmOperator)
def _write_gemm(w: Writer, op: linear.GemmOperator, *inputs: Symbol) -> Any:
    return w.node(
        "Gemm", *inputs, alpha=float(op.alpha), beta=float(op.beta),
        transA=int(op.transpose_a), transB=int(op.transpose_b),
    )  # fmt: skip
