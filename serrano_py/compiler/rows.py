"""A slice of a product's rows is taken before the product, so that the others cost nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.views import SliceOperator
from serrano_py.scalar.expression import ordered

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

_MOST_FORMULAS = 8


def chosen_first(
    trace: Trace, op: SliceOperator | GatherOperator, x: Symbol, *index: Symbol
) -> Symbol | None:
    """`op` of `x`, if that is a product with a matrix, or formulas of one, and read only here."""
    axes = (
        [cut.axis for cut in op.cuts(x.spec.dims)] if isinstance(op, SliceOperator) else [op.axis]
    )
    if any(each.ndim for each in index) or any(axis % x.ndim == x.ndim - 1 for axis in axes):
        return None
    chain: list[Operation] = []
    while (made := x.operation) and len(chain) <= _MOST_FORMULAS and trace.has_one_reader(made):
        chain.append(made)
        if isinstance(made.operator, MatMulOperator) and made.inputs[1].ndim == 2:
            break
        rows = [each for each in made.inputs if each.ndim > 1]
        if not (_is_rowwise(made.operator) and [each.spec.dims for each in rows] == [x.spec.dims]):
            return None
        x = rows[0]
    else:
        return None
    product, *formulas = reversed(chain)
    chosen = op(product.inputs[0], *index)
    with trace.redoing(product):
        y: Symbol = chosen @ product.inputs[1]
    for made in formulas:
        assert isinstance(made.operator, FormulaOperator)
        with trace.redoing(made):
            inputs = [y if each.ndim > 1 else each for each in made.inputs]
            (y,) = trace.add(FormulaOperator(made.operator.roots, y.spec.dims), inputs)
    return y


def _is_rowwise(op: object) -> bool:
    return (
        isinstance(op, FormulaOperator)
        and len(op.roots) == 1
        and all(part.primitive != "position" for part in ordered(op.roots))
    )
