"""Letting a product read its operands through views, with no copy in between.

Exporters transpose, repeat and scale keys and queries between the kernel that makes them and the
one that multiplies them. In the exporter's order, each scaling and each reshape of repeated heads
is a pass over memory. In the right order, the scaling is the first kernel's epilogue, and the rest
are only strides.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from serrano_py.compiler.rewrites.matching import (
    Declined,
    Node,
    Outcome,
    before_regrouping,
    behind_views,
    input_of,
    made_by,
    reads_rows,
    through_views,
)
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.views import ReshapeOperator, TransposeOperator

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace


def transpose_before_restacking(trace: Trace, node: Node[TransposeOperator]) -> Outcome:
    """reshape(x).mT is reshape(x.mT), if the reshape only changes how the matrices are stacked.

    Grouped-query attention repeats its keys by a broadcast and such a reshape. That reshape would
    be a copy, but if it comes last, fusion leaves it out.
    """
    (x,) = node.inputs
    swap = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    if node.op.order(x.ndim) != swap or (source := before_regrouping(x, 2)) is None:
        return None
    return [source.mT.reshape([x.spec.dims[axis] for axis in swap])]


def hoist_elementwise(trace: Trace, node: Node[MatMulOperator]) -> Outcome:
    """An operand f(view(x)) becomes view(f(x)), so that f can join the kernel that makes x."""
    a, b = node.inputs
    left, right = _hoisted(trace, a), None if b in trace.prologues else _hoisted(trace, b)
    if not isinstance(left, Symbol) and not isinstance(right, Symbol):
        return left or right
    operands = [new if isinstance(new, Symbol) else old for old, new in ((a, left), (b, right))]
    return Node(node.op, operands, node.specs)


def _hoisted(trace: Trace, x: Symbol) -> Symbol | Declined | None:
    if (reshaped := input_of(ReshapeOperator, x)) is not None:
        inner = _hoisted(trace, reshaped)
        return inner.reshape(x.spec.dims) if isinstance(inner, Symbol) else inner
    made = made_by(x, FormulaOperator)
    if made is None or made.inputs[0].spec.dims != x.spec.dims or len(made.outputs) > 1:
        return None
    source, views = behind_views(made.inputs[0])
    if not views or x in trace.constant_exprs or not trace.provenance.may_redo(made):
        return None
    assert isinstance(made.operator, FormulaOperator)
    if reads_rows(made.operator):
        return Declined("the formula depends on where in its row an element is")
    with trace.provenance.redoing(made):
        y = FormulaOperator(made.operator.roots, source.spec.dims)(source)
    return through_views(views, y)
