"""Letting a product read its operands where they lie.

Exporters turn, repeat and scale keys and queries between the kernel that makes them and the one
that multiplies them. In the right order those are views, and the scale is part of the first kernel.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from serrano_py.compiler.layouts import reads_rows
from serrano_py.core.sizes import product
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.views import BroadcastOperator, ReshapeOperator, TransposeOperator

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

_VIEWS = (BroadcastOperator, ReshapeOperator, TransposeOperator)


def restacked(x: Symbol) -> Symbol | None:
    """The tensor that `x` reshapes, if both are stacks of the same matrices."""
    made = _made_by(x, ReshapeOperator)
    if made is None or min(x.ndim, made.inputs[0].ndim) < 3:
        return None
    source = made.inputs[0]
    old, new = source.spec.dims, x.spec.dims
    return source if old[-2:] == new[-2:] and product(old[:-2]) == product(new[:-2]) else None


def turned_first(op: TransposeOperator, x: Symbol) -> Symbol | None:
    """`op` of `x`, if it turns matrices that were restacked: they are turned as they lay before."""
    turn = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    if op.order(x.ndim) != turn or (source := restacked(x)) is None:
        return None
    return source.mT.reshape([x.spec.dims[axis] for axis in turn])


def computed_first(trace: Trace, x: Symbol) -> Symbol:
    """`x`, with a function of single elements that it applies to a view applied before the view."""
    if (reshape := _made_by(x, ReshapeOperator)) is not None:
        inner = computed_first(trace, reshape.inputs[0])
        return x if inner is reshape.inputs[0] else inner.reshape(x.spec.dims)
    made = _made_by(x, FormulaOperator)
    if made is None or made.inputs[0].spec.dims != x.spec.dims or len(made.outputs) > 1:
        return x
    source, views = made.inputs[0], []
    while (view := _made_by(source, *_VIEWS)) is not None:
        source = view.inputs[0]
        views.append(view.operator)
    assert isinstance(made.operator, FormulaOperator)
    if not views or x in trace.recipes or reads_rows(made.operator) or not trace.may_redo(made):
        return x
    with trace.redoing(made):
        y: Symbol = FormulaOperator(made.operator.roots, source.spec.dims)(source)
    for op in reversed(views):
        y = op(y)
    return y


def _made_by(x: Symbol, *kinds: type) -> Operation | None:
    made = x.operation
    if made is None or type(made.operator) not in kinds or len(made.inputs) != 1:
        return None
    return made if made.operator.output_type is None else None
