"""Slicing a product's rows before they are computed.

A language model's prefill needs the logits of its last token only. Pushed through the last product,
that slice saves multiplying every other token by the whole vocabulary.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from serrano_py.compiler.rewrites.matching import Declined, Node, Outcome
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


def push_through(trace: Trace, node: Node[SliceOperator | GatherOperator]) -> Outcome:
    """f(a @ b)[rows] is f(a[rows] @ b), if nothing else reads the other rows."""
    op, (x, *index), _ = node
    if not (chain := _chain_from_product(trace, x)):
        return None
    product, *formulas = chain
    a, b = trace.factors.get(product.outputs[0], product.inputs)
    axes = (
        [cut.axis for cut in op.cuts(x.spec.dims)] if isinstance(op, SliceOperator) else [op.axis]
    )
    if any(axis % x.ndim == x.ndim - 1 for axis in axes):
        return None  # columns, as where a Split parts queries, keys and values: all are needed
    if b.ndim != 2:
        return Declined("the product's right side is a stack of matrices")
    if any(each.ndim for each in index):
        return Declined("its indices are a tensor, and not one number")
    rows = op(a, *index)
    with trace.provenance.redoing(product):
        y: Symbol = rows @ b
    for made in formulas:
        assert isinstance(made.operator, FormulaOperator)
        with trace.provenance.redoing(made):
            inputs = [y if each.ndim > 1 else each for each in made.inputs]
            (y,) = trace.add(FormulaOperator(made.operator.roots, y.spec.dims), inputs)
    return [y]


def _chain_from_product(trace: Trace, x: Symbol) -> list[Operation]:
    """A product and the formulas that lead from it to `x`, each with one reader. Else empty."""
    chain: list[Operation] = []
    while (
        (made := x.operation)
        and len(chain) <= _MOST_FORMULAS
        and trace.provenance.has_one_reader(made)
    ):
        chain.insert(0, made)
        if isinstance(made.operator, MatMulOperator) or x in trace.factors:
            return chain
        matrices = [each for each in made.inputs if each.ndim > 1]
        if [each.spec.dims for each in matrices] != [x.spec.dims] or not _treats_rows_alike(made):
            break
        x = matrices[0]
    return []


def _treats_rows_alike(made: Operation) -> bool:
    op = made.operator
    return (
        isinstance(op, FormulaOperator)
        and len(op.roots) == 1
        and all(part.primitive != "position" for part in ordered(op.roots))
    )
