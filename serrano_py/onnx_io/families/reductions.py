"""Reductions and running totals."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from serrano_py.core.dtypes import (
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    DType,
    is_float,
    is_small_integer,
    widened,
)
from serrano_py.core.errors import ModelError
from serrano_py.core.operator import Operator
from serrano_py.core.settings import axis_in, integers, is_pending, length_of
from serrano_py.core.specs import unknown
from serrano_py.graph.graph import Graph
from serrano_py.graph.scans import closed_scan
from serrano_py.graph.symbol import Symbol
from serrano_py.numpy_api.padding import pad
from serrano_py.numpy_api.shapes import moveaxis
from serrano_py.onnx_io.alike import reads_alike
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import OPSET, Input, Writer, type_proto, writes
from serrano_py.operators import reductions
from serrano_py.operators.composite import widen
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import norm_of
from serrano_py.operators.transcendental import ExpOperator, LogOperator
from serrano_py.operators.views import StopGradientOperator

reads_alike("CumProd", reductions.CumProdOperator)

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


def _in_type_of_terms(node: OnnxNode, op: Operator) -> Symbol:
    """ONNX does not widen small integers, as our sums and products do."""
    x = node.input(0)
    total: Symbol = node.apply(op, x)
    return total.astype(x.dtype) if is_small_integer(x.dtype) else total


@converts(*_KINDS)
def _read_reduce(node: OnnxNode) -> Converted:
    return _in_type_of_terms(node, _KINDS[node.op_type](_axes_of(node), node["keepdims"]))


@converts("CumSum")
def _read_cumsum(node: OnnxNode) -> Converted:
    return _in_type_of_terms(node, node.operator(reductions.CumSumOperator))


@writes(reductions.Reduction)
def _write_reduction(w: Writer, op: reductions.Reduction, x: Symbol) -> Any:
    def reduced(op_type: str, terms: Input) -> Any:
        none = op.axes is not None and not length_of(op.axes)
        return w.node(
            op_type, terms, w.vector(op.axes),
            keepdims=int(op.keepdims), noop_with_empty_axes=int(none) or None,
        )  # fmt: skip

    op_type = next(name for name, kind in _KINDS.items() if isinstance(op, kind))
    result: DType = op._result_type(x.dtype)
    working = _working(op, result)
    y = reduced(op_type, w.cast(x, working))
    y = y if working == result else w.cast(y, result)
    if op._follows_onnx or not is_float(result):
        return y
    # ONNX leaves these two cases open, and ONNX Runtime gives a number for both.
    if isinstance(op, reductions.Extreme):
        has_nan = reduced("ReduceMax", nan_flags(w, x))
        is_nan = w.node("Equal", has_nan, np.int32(1))
    elif op_type == "ReduceMean" and _may_be_empty(op, x):
        is_nan = w.node("Equal", w.node("Size", x), np.int64(0))
    else:
        return y
    return w.node("Where", is_nan, np.array(math.nan, result), y)


def _working(op: reductions.Reduction, dtype: DType) -> DType:
    """A type with the same results as `dtype`, for which runtimes have the operator."""
    if dtype == UINT64 and isinstance(op, reductions.Total):
        return INT64  # which wraps around to the same bits
    return INT32 if dtype.kind in "biu" and dtype.itemsize < 4 else dtype


def _may_be_empty(op: reductions.Reduction, x: Symbol) -> bool:
    axes = range(x.ndim) if is_pending(op.axes) else op.reduced(x.ndim)
    return not all(isinstance(dim := x.spec.dims[axis], int) and dim > 0 for axis in axes)


def nan_flags(w: Writer, x: Symbol) -> Any:
    """An int32 for each element of `x`: 1 if it is NaN, and else 0."""
    return w.cast(w.node("IsNaN", w.cast(x, widened(x.dtype))), INT32)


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


@writes(reductions.CumMaxOperator, reductions.CumMinOperator)
def _write_running_extreme(w: Writer, op: reductions.RunningExtreme, x: Symbol) -> Any:
    """As a Scan. It takes a row of padding too, so that there is a first one to start from."""

    def step(carried: list[Symbol], rows: list[Symbol], _: list[Symbol]) -> list[Symbol]:
        return [op._pick(*carried, *rows)] * 2

    def by_scan(graph: Graph, x: Symbol) -> list[Symbol]:
        rows = pad(moveaxis(x, op.axis, 0), {0: (0, 1)})
        _, extremes = closed_scan(step, [rows[0]], [rows], [], reverse=False)
        return [moveaxis(extremes[:-1], 0, op.axis)]

    return w.composed(by_scan, [x])


@writes(reductions.CumProdOperator)
def _write_cumprod(w: Writer, op: reductions.CumProdOperator, x: Symbol) -> Any:
    """As a Scan, since ONNX has CumProd only from opset 26 on."""
    if is_pending(op.axis):
        raise ModelError(
            f"CumProd along a computed axis is newer than opset {OPSET}, which files use."
        )
    axis, working = axis_in(op.axis, x.ndim), FLOAT64 if is_float(x.dtype) else INT64
    # Prepend a row of ones. It starts the product, and gives the Scan one iteration even if the
    # axis is empty.
    pads = np.zeros((2, x.ndim), INT64)
    pads[int(op.reverse), axis] = 1
    one, axes = np.ones((), working), w.vector(axis)
    rows = w.node("Pad", w.cast(x, working), pads.ravel(), one)
    first = w.node("Gather", rows, np.int64(-op.reverse), axis=axis)
    before, row, after, stacked = w.fresh_names(4)
    kind = type_proto(unknown(x.ndim - 1, working))
    body = onnx.helper.make_graph(
        [
            onnx.helper.make_node("Mul", [before, row], [after]),
            onnx.helper.make_node("Identity", [after], [stacked]),
        ],
        "turn",
        [onnx.helper.make_value_info(name, kind) for name in (before, row)],
        [onnx.helper.make_value_info(name, kind) for name in (after, stacked)],
    )
    _, products = w.node(
        "Scan", first, rows, outputs=2, body=body, num_scan_inputs=1,
        scan_input_axes=[axis], scan_input_directions=[int(op.reverse)],
        scan_output_axes=[axis], scan_output_directions=[int(op.reverse)],
    )  # fmt: skip
    start, end = (0, -1) if op.exclusive != op.reverse else (1, np.iinfo(INT64).max)
    return w.cast(w.node("Slice", products, w.vector(start), w.vector(end), axes), x.dtype)
