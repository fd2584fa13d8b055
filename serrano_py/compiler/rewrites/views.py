"""Removing views, and moving them to where they cancel, so that none stands in fusion's way."""

from __future__ import annotations

from typing import TYPE_CHECKING

from serrano_py.compiler.rewrites.matching import Node, Outcome, before_regrouping, input_of
from serrano_py.core.operator import Operator
from serrano_py.operators.elementwise import ElementwiseOperator, FormulaOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.views import BroadcastOperator, ReshapeOperator, TransposeOperator

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace


def absorb_broadcasts(trace: Trace, node: Node[ElementwiseOperator]) -> Outcome:
    """f(broadcast(x)) is f(x), since a formula broadcasts its inputs to its own shape."""
    sources = [x if (s := input_of(BroadcastOperator, x)) is None else s for x in node.inputs]
    return Node(node.op, sources, node.specs)


def merge_reshapes(trace: Trace, node: Node[ReshapeOperator]) -> Outcome:
    """reshape(reshape(x)) is reshape(x)."""
    source = input_of(ReshapeOperator, node.inputs[0])
    return None if source is None else Node(node.op, [source], node.specs)


def remove_no_op(trace: Trace, node: Node[Operator]) -> Outcome:
    """A node whose result is its only input."""
    if len(node.inputs) != 1:
        return None
    op, (x,), _ = node
    match op:
        case FormulaOperator():
            is_copy = len(op.roots) == 1 and op.roots[0].primitive == "argument"
            is_no_op = is_copy and x.spec.dims == node.dims
        case ReshapeOperator() | BroadcastOperator():
            is_no_op = x.spec.dims == node.dims
        case TransposeOperator():
            is_no_op = op.order(x.ndim) == tuple(range(x.ndim))
        case _:
            is_no_op = isinstance(op, ConcatOperator)
    return [x] if is_no_op else None


def sink_below_matmul(trace: Trace, node: Node[MatMulOperator]) -> Outcome:
    """reshape(a) @ b is reshape(a @ b), if the reshape only regroups the rows of a.

    Exporters flatten a batch before a Gemm and restore it afterwards. Once the first reshape has
    sunk below the product and its bias, it meets the second, and they cancel.
    """
    a, b = node.inputs
    if b.ndim != 2 or (source := before_regrouping(a, 1)) is None:
        return None
    return [(source @ b).reshape(node.dims)]


def sink_below_elementwise(trace: Trace, node: Node[FormulaOperator]) -> Outcome:
    """f(reshape(x), bias) is reshape(f(x, bias)), if the reshape only regroups the rows of x."""
    if not node.inputs:
        return None
    x, *others = node.inputs
    if x.spec.dims != node.dims or any(each.ndim > 1 for each in others):
        return None
    if (source := before_regrouping(x, 1)) is None:
        return None
    results = trace.add(FormulaOperator(node.op.roots, source.spec.dims), [source, *others])
    return [y.reshape(node.dims) for y in results]
