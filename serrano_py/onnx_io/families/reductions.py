"""Reductions and running totals."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from serrano_py.core.dtypes import FLOAT64, INT32, INT64, DType, is_float, widened
from serrano_py.core.settings import integers, length_of
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import mirrors, reads_alike
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import reductions
from serrano_py.operators.composite import widen
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import norm_of
from serrano_py.operators.transcendental import ExpOperator, LogOperator
from serrano_py.operators.views import StopGradientOperator

reads_alike("CumSum", reductions.CumSumOperator)
mirrors("CumProd", reductions.CumProdOperator)


_KINDS: dict[str, type[reductions.Reduction]] = {
    "ReduceMax": reductions.ReduceMaxOperator,
    "ReduceMean": reductions.ReduceMeanOperator,
    "ReduceMin": reductions.ReduceMinOperator,
    "ReduceProd": reductions.ReduceProdOperator,
    "ReduceSum": reductions.ReduceSumOperator,
}


def _axes_of(node: OnnxNode) -> Any:
    """In ONNX no axes means all of them, unless the node says otherwise."""
    axes, none_means_none = integers(node.setting("axes", ()), "axes"), node["noop_with_empty_axes"]
    return axes if length_of(axes) else () if none_means_none else None


@converts(*_KINDS)
def _read_reduce(node: OnnxNode) -> Converted:
    return node.apply(_KINDS[node.op_type](_axes_of(node), node["keepdims"]), node.input(0))


@writes(reductions.Reduction)
def _write_reduction(w: Writer, op: reductions.Reduction, x: Symbol) -> Any:
    op_type = next(name for name, kind in _KINDS.items() if isinstance(op, kind))
    result: DType = op._result_type(x.dtype)
    working = INT32 if result.kind in "biu" and result.itemsize < 4 else result
    none = op.axes is not None and not length_of(op.axes)
    y = w.node(
        op_type, w.cast(x, working), w.vector(op.axes),
        keepdims=int(op.keepdims), noop_with_empty_axes=int(none) or None,
    )  # fmt: skip
    return y if working == result else w.cast(y, result)


def _real(x: Symbol) -> Symbol:
    return widen(x) if is_float(x.dtype) else x.astype(FLOAT64)


#: Operators of a function that sums over the node's axes, and of the input.
_SUMS: dict[str, Callable[[Callable[[Symbol], Symbol], Symbol], Symbol]] = {
    "ReduceL1": lambda total, x: total(abs(x)),
    "ReduceL2": lambda total, x: norm_of(total(_real(x) ** 2), 2),
    "ReduceLogSum": lambda total, x: LogOperator()(total(_real(x))),
    "ReduceSumSquare": lambda total, x: total(x * x),
}


@converts(*_SUMS)
def _read_of_a_sum(node: OnnxNode) -> Converted:
    x, total = node.input(0), reductions.ReduceSumOperator(_axes_of(node), node["keepdims"])
    return _SUMS[node.op_type](lambda terms: node.apply(total, terms), widen(x)).astype(x.dtype)


@converts("ReduceLogSumExp")
def _read_log_sum_exp(node: OnnxNode) -> Converted:
    x, axes = _real(node.input(0)), _axes_of(node)
    top = reductions.ReduceMaxOperator(axes, keepdims=True)(StopGradientOperator()(x))
    shift = WhereOperator()(abs(top) < math.inf, top, 0)
    total = reductions.ReduceSumOperator(axes, node["keepdims"])
    y = LogOperator()(node.apply(total, ExpOperator()(x - shift))) + total(shift)
    return y.astype(node.input(0).dtype)


@writes(reductions.SumToOperator)
def _write_sum_to(w: Writer, op: reductions.SumToOperator, x: Symbol) -> Any:
    shape = w.vector(op.shape)
    padded = w.node("Concat", np.ones(x.ndim - length_of(op.shape), INT64), shape, axis=0)
    differ = w.node("Not", w.node("Equal", padded, w.node("Shape", x)))
    axes = w.node("Reshape", w.node("NonZero", differ), w.vector(-1))
    total = w.node("ReduceSum", x, axes, keepdims=1, noop_with_empty_axes=1)
    return w.node("Reshape", total, shape, allowzero=1)


@writes(reductions.CumSumOperator)
def _write_cumsum(w: Writer, op: reductions.CumSumOperator, x: Symbol) -> Any:
    result = op._infer_open(x.spec)[0].dtype
    working = widened(result) if is_float(result) else INT64
    sums = w.node(
        "CumSum", w.cast(x, working), w.scalar(op.axis),
        exclusive=int(op.exclusive), reverse=int(op.reverse),
    )  # fmt: skip
    return sums if working == result else w.cast(sums, result)
