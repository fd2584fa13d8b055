"""Operators that rank, accumulate and route elements, and those that only report on them."""

from __future__ import annotations

from typing import Any

import numpy as np

from serrano_py.core.dtypes import INT64, DType, is_float, widened
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.descriptions import op_type_of
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import attention, debugging, indexing, ranking, reductions, routing


def _working(dtype: DType) -> DType:
    """A type with the same order and sums as `dtype`, for which runtimes have these operators."""
    return widened(dtype) if is_float(dtype) else INT64 if dtype.itemsize < 8 else dtype


@writes(ranking.ArgExtreme)
def _arg_extreme(w: Writer, op: ranking.ArgExtreme, x: Symbol) -> Any:
    return w.node(
        op_type_of(op), w.cast(x, _working(x.dtype)),
        axis=op.axis, keepdims=int(op.keepdims), select_last_index=int(op.select_last_index),
    )  # fmt: skip


@writes(ranking.TopKOperator)
def _top_k(w: Writer, op: ranking.TopKOperator, x: Symbol) -> Any:
    if isinstance(op.k, int) and op.k == 0:  # which ONNX's TopK refuses
        nothing = w.node("Slice", x, *map(w.vector, (0, 0, op.axis)))
        return nothing, w.cast(nothing, INT64)
    working = _working(x.dtype)
    values, indices = w.node(
        "TopK", w.cast(x, working), w.vector(op.k),
        outputs=2, axis=op.axis, largest=int(op.largest), sorted=int(op.sorted),
    )  # fmt: skip
    return values if working == x.dtype else w.cast(values, x.dtype), indices


@writes(reductions.CumSumOperator)
def _cumsum(w: Writer, op: reductions.CumSumOperator, x: Symbol) -> Any:
    result = op._infer_open(x.spec)[0].dtype
    working = widened(result) if is_float(result) else INT64
    sums = w.node(
        "CumSum", w.cast(x, working), w.scalar(op.axis),
        exclusive=int(op.exclusive), reverse=int(op.reverse),
    )  # fmt: skip
    return sums if working == result else w.cast(sums, result)


@writes(attention.MaskedSoftmaxOperator)
def _masked_softmax(w: Writer, op: attention.MaskedSoftmaxOperator, x: Symbol) -> Any:
    """Not as the softmax that it derives from, which gives NaN where all is masked."""
    return w.composed(lambda graph, own: op.compose(own), [x])


@writes(debugging.Probe)
def _probe(w: Writer, op: debugging.Probe, x: Symbol, *shown: Symbol) -> Any:
    return w.node("Identity", x)


@writes(indexing.CheckedClassOperator)
def _checked_class(w: Writer, op: indexing.CheckedClassOperator, x: Symbol) -> Any:
    """ONNX has no assertion, but a Gather out of range is an error, which serves as one."""
    count, zero, classes = w.scalar(op.count), np.int64(0), w.cast(x, INT64)
    unwrapped = w.node("Where", w.node("Less", classes, zero), count, classes)
    return w.node("Gather", w.node("Range", zero, count, np.int64(1)), unwrapped)


@writes(routing.LastWriterOperator)
def _last_writer(w: Writer, op: routing.LastWriterOperator, targets: Symbol) -> Any:
    nobody, one = np.array([-1], INT64), np.int64(1)
    last = w.node("ReduceMax", w.node("Concat", targets, nobody, axis=0))
    unwritten = w.node("ConstantOfShape", w.node("Add", last, one), value=nobody)
    places = w.node("Range", np.int64(0), w.node("Size", targets), one)
    return w.node("ScatterElements", unwritten, targets, places, reduction="max")
