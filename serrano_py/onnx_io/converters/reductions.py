"""Reductions, running totals and ranking."""

import math
from collections.abc import Callable
from typing import Any

from serrano_py.core.dtypes import FLOAT64, is_float
from serrano_py.core.settings import integers, length_of
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.nodes import Converted, Node, converts
from serrano_py.operators import ranking, reductions
from serrano_py.operators.arithmetic import SqrtOperator
from serrano_py.operators.composite import widen
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.transcendental import ExpOperator, LogOperator
from serrano_py.operators.views import StopGradientOperator

ALIKE: dict[str, type[reductions.Reduction]] = {
    "ReduceMax": reductions.ReduceMaxOperator,
    "ReduceMean": reductions.ReduceMeanOperator,
    "ReduceMin": reductions.ReduceMinOperator,
    "ReduceProd": reductions.ReduceProdOperator,
    "ReduceSum": reductions.ReduceSumOperator,
}


def axes_of(node: Node) -> Any:
    """In ONNX no axes means all of them, unless the node says otherwise."""
    axes, none_means_none = integers(node.setting("axes", ()), "axes"), node["noop_with_empty_axes"]
    return axes if length_of(axes) else () if none_means_none else None


@converts(*ALIKE)
def _reduce(node: Node) -> Converted:
    return node.apply(ALIKE[node.op_type](axes_of(node), node["keepdims"]), node.input(0))


def _real(x: Symbol) -> Symbol:
    return widen(x) if is_float(x.dtype) else x.astype(FLOAT64)


#: Operators of a function that sums over the node's axes, and of the input.
_SUMS: dict[str, Callable[[Callable[[Symbol], Symbol], Symbol], Symbol]] = {
    "ReduceL1": lambda total, x: total(abs(x)),
    "ReduceL2": lambda total, x: SqrtOperator()(total(_real(x) ** 2)),
    "ReduceLogSum": lambda total, x: LogOperator()(total(_real(x))),
    "ReduceSumSquare": lambda total, x: total(x * x),
}


@converts(*_SUMS)
def _of_a_sum(node: Node) -> Converted:
    x, total = node.input(0), reductions.ReduceSumOperator(axes_of(node), node["keepdims"])
    return _SUMS[node.op_type](lambda terms: node.apply(total, terms), widen(x)).astype(x.dtype)


@converts("ReduceLogSumExp")
def _log_sum_exp(node: Node) -> Converted:
    x, axes = _real(node.input(0)), axes_of(node)
    top = reductions.ReduceMaxOperator(axes, keepdims=True)(StopGradientOperator()(x))
    shift = WhereOperator()(abs(top) < math.inf, top, 0)
    total = reductions.ReduceSumOperator(axes, node["keepdims"])
    y = LogOperator()(node.apply(total, ExpOperator()(x - shift))) + total(shift)
    return y.astype(node.input(0).dtype)


@converts("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Converted:
    kind = ranking.ArgMaxOperator if node.op_type == "ArgMax" else ranking.ArgMinOperator
    op = kind(node["axis"], node["keepdims"], node.get("select_last_index", False))
    return node.apply(op, node.input(0))


@converts("TopK")
def _top_k(node: Node) -> Converted:
    k = node.setting("K") if node.opset >= 10 else node["k"]
    op = ranking.TopKOperator(k, node["axis"], node.get("largest", True), node.get("sorted", True))
    return node.apply(op, node.input(0))


@converts("CumSum")
def _cumulative(node: Node) -> Converted:
    op = reductions.CumSumOperator(node.setting("axis"), node["exclusive"], node["reverse"])
    return node.apply(op, node.input(0))
