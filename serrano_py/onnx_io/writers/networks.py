"""Products, softmax and normalization."""

from __future__ import annotations

from typing import Any

from serrano_py.core.dtypes import promoted
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import layers, linear, normalization


@writes(linear.MatMulOperator)
def _matmul(w: Writer, op: Any, a: Symbol, b: Symbol) -> Any:
    dtype = promoted(a.dtype, b.dtype)
    return w.node("MatMul", w.cast(a, dtype), w.cast(b, dtype))


@writes(linear.GemmOperator)
def _gemm(w: Writer, op: linear.GemmOperator, *inputs: Symbol) -> Any:
    return w.node(
        "Gemm", *inputs, alpha=float(op.alpha), beta=float(op.beta),
        transA=int(op.transpose_a), transB=int(op.transpose_b),
    )  # fmt: skip


@writes(normalization.SoftmaxOperator, normalization.LogSoftmaxOperator)
def _softmax(w: Writer, op: Any, x: Symbol) -> Any:
    op_type = "Softmax" if isinstance(op, normalization.SoftmaxOperator) else "LogSoftmax"
    return w.node(op_type, x, axis=op.axis)


@writes(normalization.LayerNormOperator)
def _layer_norm(w: Writer, op: normalization.LayerNormOperator, x: Symbol, *factors: Symbol) -> Any:
    usual = all(f.dtype == x.dtype and f.shape == x.shape[op.axis :] for f in factors)
    if not factors or not usual:
        return w.composed(lambda graph, *own: op.compose(*own), [x, *factors])
    return w.node("LayerNormalization", x, *factors, axis=op.axis, epsilon=float(op.epsilon))


@writes(layers.BatchNormOperator)
def _batch_norm(w: Writer, op: layers.BatchNormOperator, x: Symbol, *vectors: Symbol) -> Any:
    usual = len(vectors) == 4 and all(vector.dtype == x.dtype for vector in vectors)
    if op.training or op.channels_last or not usual:
        return w.composed(lambda graph, *own: op.compose(*own), [x, *vectors])
    return w.node(
        "BatchNormalization", x, *vectors, epsilon=float(op.epsilon), momentum=float(op.momentum)
    )
