"""A few columns side by side, such as the coordinates of many points, kept apart while possible.

An ODE's right-hand side under vmap picks the columns of its state, computes on them and stacks the
results, which the solver adds to the state and hands back to it. Done as written, each stage would
interleave its columns in memory for the next to part them. Scalar replacement of aggregates avoids
that: a formula of a stack is a stack of formulas, and a column of a stack is that column. Only a
stack that something else reads is ever made.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from serrano_py.compiler.rewrites.matching import Node, Outcome, reads_rows
from serrano_py.core.settings import axis_in
from serrano_py.core.sizes import nominal
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.views import Cut, SliceOperator
from serrano_py.scalar.expression import FUNCTIONS, argument, ordered, position, where

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

_MOST_COLUMNS, _FEWEST_INTERLEAVED = 8, 256


def interleave(trace: Trace, node: Node[ConcatOperator]) -> Outcome:
    """A few single columns side by side, as in `stack([x, y, z], -1)`, are a choice by position.

    One formula then writes whole rows, where a copy of each column would scatter its elements.
    """
    op, columns, (spec,) = node
    is_last = axis_in(op.axis, spec.ndim) == spec.ndim - 1
    if not is_last or len(columns) > _MOST_COLUMNS or any(x.spec.dims[-1] != 1 for x in columns):
        return None
    if all(x in trace.constant_exprs for x in columns) or nominal(spec.size) < _FEWEST_INTERLEAVED:
        return None
    root = argument(0, spec.dtype)
    for number in range(1, len(columns)):
        root = where(position() == number, argument(number, spec.dtype), root)
    (y,) = trace.add(FormulaOperator([root], spec.dims), columns)
    trace.columns[y] = columns
    return [y]


def pick(trace: Trace, node: Node[SliceOperator]) -> Outcome:
    """stack(columns)[..., j : j + 1] is columns[j]."""
    (x,) = node.inputs
    if not (columns := _columns_of(trace, x)) or node.dims[-1] != 1:
        return None
    match [*node.op.cuts(x.spec.dims)]:
        case [Cut(axis, int(start))] if axis == x.ndim - 1:
            return [columns[start]]
    return None


def apply_to_each(trace: Trace, node: Node[FormulaOperator]) -> Outcome:
    """f(stack(a, b), y) is stack(f(a, y[..., 0]), f(b, y[..., 1])), if f is light."""
    op, inputs, _ = node
    stacks = (_columns_of(trace, x) for x in inputs if x.spec.dims == node.dims)
    count = max(map(len, stacks), default=0)
    if not count or not trace.options.is_for_cpu or len(op.roots) > 1 or reads_rows(op):
        return None
    if any(part.primitive in FUNCTIONS for part in ordered(op.roots)):
        return None  # each column has its own copy of the code

    def column(x: Symbol, number: int) -> Symbol:
        """Without the last axis, as the formulas that make and read columns mostly are."""
        if x.ndim and x.spec.dims[-1] != 1:
            x = SliceOperator(number, number + 1, -1)(x)
        return x.reshape(x.spec.dims[:-1])

    each = FormulaOperator(op.roots, node.dims[:-1])
    results = [trace.add(each, [column(x, j) for x in inputs])[0] for j in range(count)]
    return [ConcatOperator(-1)(*(y.reshape((*y.spec.dims, 1)) for y in results))]


def _columns_of(trace: Trace, x: Symbol) -> Sequence[Symbol]:
    return (
        trace.columns.get(x, ()) if x.operation and trace.provenance.may_redo(x.operation) else ()
    )
