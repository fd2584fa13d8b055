"""Letting a product read its operands where they lie.

Exporters turn, repeat and scale keys and queries between the kernel that makes them and the one
that multiplies them. In the right order those are views, and the scale is part of the first kernel.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from serrano_py.compiler.layouts import reads_rows
from serrano_py.core.dtypes import widened
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import product
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.views import BroadcastOperator, ReshapeOperator, TransposeOperator
from serrano_py.scalar.expression import argument, cast

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

VIEWS = (BroadcastOperator, ReshapeOperator, TransposeOperator)


def restacked(x: Symbol) -> Symbol | None:
    """The tensor that `x` reshapes, if both are stacks of the same matrices."""
    made = made_by(x, ReshapeOperator)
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
    if (reshape := made_by(x, ReshapeOperator)) is not None:
        inner = computed_first(trace, reshape.inputs[0])
        return x if inner is reshape.inputs[0] else inner.reshape(x.spec.dims)
    made = made_by(x, FormulaOperator)
    if made is None or made.inputs[0].spec.dims != x.spec.dims or len(made.outputs) > 1:
        return x
    source, views = _behind_views(made.inputs[0])
    assert isinstance(made.operator, FormulaOperator)
    if (
        not views
        or x in trace.constant_exprs
        or reads_rows(made.operator)
        or not trace.may_redo(made)
    ):
        return x
    with trace.redoing(made):
        y = FormulaOperator(made.operator.roots, source.spec.dims)(source)
    return _through(views, y)


def narrowed(trace: Trace, a: Symbol, b: Symbol) -> list[Symbol] | None:
    """Both factors in the narrow types that they stand for, if the device multiplies those."""
    if not trace.options.narrow_factors or (
        a in trace.constant_exprs and b in trace.constant_exprs
    ):
        return None
    found = []
    for x in (a, b):
        views: list[Operator] = []
        while (narrow := _narrow_form(trace, x)) is None:
            if (view := made_by(x, *VIEWS)) is None:
                return None
            x, views = view.inputs[0], [view.operator, *views]
        if narrow.dtype not in trace.options.narrow_factors:
            return None
        found.append(_through(views, narrow))
    return found


def _narrow_form(trace: Trace, x: Symbol) -> Symbol | None:
    if (narrow := before_widening(x)) is None and x in trace.narrow_types:
        return x.astype(trace.narrow_types[x])
    return narrow


def before_widening(wide: Symbol) -> Symbol | None:
    """The narrow floats that `wide` is a cast of."""
    made = made_by(wide, FormulaOperator)
    if made is None or (x := made.inputs[0]).spec.dims != wide.spec.dims:
        return None
    assert isinstance(made.operator, FormulaOperator)
    widening = cast(argument(0, x.dtype), widened(x.dtype))
    (root, *others) = made.operator.roots
    return x if root is widening and root.args and not others else None


def _behind_views(x: Symbol) -> tuple[Symbol, list[Operator]]:
    """What `x` is a view of, and the operators that lead from there to it."""
    views: list[Operator] = []
    while (view := made_by(x, *VIEWS)) is not None:
        x, views = view.inputs[0], [view.operator, *views]
    return x, views


def _through(views: list[Operator], x: Symbol) -> Symbol:
    for op in views:
        x = op(x)
    return x


def made_by(x: Symbol, *kinds: type) -> Operation | None:
    """The node that made `x`, if it is of one of these kinds, has one input and casts nothing."""
    made = x.operation
    if made is None or type(made.operator) not in kinds or len(made.inputs) != 1:
        return None
    return made if made.operator.output_type is None else None
