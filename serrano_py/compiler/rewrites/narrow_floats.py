"""Doing without float32 copies of the values that are stored as float16 or bfloat16."""

from __future__ import annotations

from typing import TYPE_CHECKING

from serrano_py.compiler.rewrites.matching import (
    VIEWS,
    Node,
    Outcome,
    before_widening,
    made_by,
    through_views,
)
from serrano_py.core.operator import Operator
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.scalar.expression import argument, cast

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace


def cancel_casts(trace: Trace, node: Node[FormulaOperator]) -> Outcome:
    """narrow(widen(x)) is x."""
    op, inputs, _ = node
    if not len(op.roots) == len(inputs) == 1 or (narrow := before_widening(inputs[0])) is None:
        return None
    goes_back = op.roots[0] is cast(argument(0, inputs[0].dtype), narrow.dtype)
    return [narrow] if goes_back and narrow.spec.dims == node.dims else None


def gather_before_widening(trace: Trace, node: Node[GatherOperator]) -> Outcome:
    """widen(table)[indices] is widen(table[indices]), so an embedding table stays narrow."""
    wide, indices = node.inputs
    if (table := before_widening(wide)) is None:
        return None
    return [node.op(table, indices).astype(node.specs[0].dtype)]


def multiply_narrow(trace: Trace, node: Node[MatMulOperator]) -> Outcome:
    """widen(a) @ widen(b) reads a and b themselves, on a device that sums those in float32."""
    if not trace.options.narrow_factors or all(x in trace.constant_exprs for x in node.inputs):
        return None
    factors = []
    for x in node.inputs:
        if (narrow := _narrow_factor(trace, x)) is None:
            return None
        factors.append(narrow)
    return trace.primitive(node.op, factors, node.specs)


def _narrow_factor(trace: Trace, x: Symbol) -> Symbol | None:
    """`x` in the narrow type that it, or what it is a view of, has in the graph."""
    views: list[Operator] = []
    while (narrow := before_widening(x)) is None and x not in trace.narrow_types:
        if (view := made_by(x, *VIEWS)) is None:
            return None
        x, views = view.inputs[0], [view.operator, *views]
    if narrow is None:
        narrow = x.astype(trace.narrow_types[x])
    return through_views(views, narrow) if narrow.dtype in trace.options.narrow_factors else None
