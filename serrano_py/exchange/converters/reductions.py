"""Reductions."""

from typing import Any

from serrano_py.core.settings import integers, length_of
from serrano_py.exchange.nodes import Converted, Node, converts
from serrano_py.operators import reductions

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
