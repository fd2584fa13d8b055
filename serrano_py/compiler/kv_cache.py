"""Keeping a past from being copied: a feed that a graph extends, returns and attends to.

Widening it or scaling it would take a pass over all of it for each new token.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from serrano_py.compiler.layouts import reads_rows
from serrano_py.compiler.operands import VIEWS, before_widening, made_by
from serrano_py.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.scalar.expression import argument, ordered, substitute

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

_FLOATS = (BFLOAT16, FLOAT16, FLOAT32)


def joined_narrow(trace: Trace, op: ConcatOperator, parts: Sequence[Symbol]) -> Symbol | None:
    """`op` of a widened past and more, if the graph returns that. It is rounded for all readers."""
    past = before_widening(parts[0])
    if past is None or not trace.is_feed(past) or not trace.returns(past.dtype):
        return None
    return op(past, *(x.astype(past.dtype) for x in parts[1:])).astype(FLOAT32)


def computed_last(trace: Trace, x: Symbol) -> Symbol | None:
    """`x` as one formula of a view of a past, if it is that. Attention applies it as it reads."""
    chain: list[Operation] = []
    while (made := made_by(x, FormulaOperator, *VIEWS)) and trace.may_redo(made):
        op, source = made.operator, made.inputs[0]
        if isinstance(op, FormulaOperator) and (
            len(op.roots) > 1 or reads_rows(op) or source.spec.dims != x.spec.dims
        ):
            return None
        chain.append(made)
        x = source
    joined = x.operation
    is_past = (
        joined and isinstance(joined.operator, ConcatOperator) and trace.is_feed(joined.inputs[0])
    )
    formulas = [each for each in chain if isinstance(each.operator, FormulaOperator)]
    if not (is_past and formulas):
        return None
    root = argument(0, x.dtype)
    for made in reversed(chain):
        if isinstance(made.operator, FormulaOperator):
            (root,) = substitute(made.operator.roots, {argument(0, root.dtype): root})
        else:
            x = made.operator(x)
    if not all(part.dtype in _FLOATS for part in ordered([root])):
        return None
    (y,) = trace.primitive(FormulaOperator([root], x.spec.dims), [x], [chain[0].outputs[0].spec])
    trace.prologues.add(y)
    return y
