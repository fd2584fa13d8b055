"""Keeping an outer product out of memory, since it is far larger than its two factors.

The per-example gradient of a weight is one for each example. Clipping those reads them twice, for
their norms and for their sum, and a multiplication in each pass costs less than a load would.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from serrano_py.compiler.rewrites.matching import Node, Outcome
from serrano_py.core.sizes import nominal
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator, renumbered
from serrano_py.operators.linear import MatMulOperator
from serrano_py.scalar.expression import Scalar, argument

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

#: The fewest elements of a product that is worth it, in all and for each one of a factor.
_LARGE, _EXPANSION = 1 << 16, 8


def multiply_elementwise(trace: Trace, node: Node[MatMulOperator]) -> Outcome:
    """A column times a row has nothing to add up."""
    a, b = node.inputs
    return [a * b] if trace.options.is_for_cpu and a.spec.dims[-1] == 1 else None


def rematerialize(trace: Trace, node: Node[FormulaOperator]) -> Outcome:
    """A formula that reads an outer product multiplies the factors itself."""
    products = {
        x: made for x in node.inputs if x.spec.dims == node.dims and (made := _product(trace, x))
    }
    if not products:
        return None
    symbols = [*node.inputs, *(x for made in products.values() for x in made.inputs)]
    elements = {x: argument(index, x.dtype) for index, x in enumerate(symbols)}

    def element(x: Symbol) -> Scalar:
        if x not in products:
            return elements[x]
        a, b = products[x].inputs
        return elements[a] * elements[b]

    roots, used = renumbered(node.op._on_elements([*map(element, node.inputs)]))
    return Node(FormulaOperator(roots, node.dims), [symbols[index] for index in used], node.specs)


def _product(trace: Trace, x: Symbol) -> Operation | None:
    """The node that makes `x`, if it only multiplies two values that it broadcasts widely."""
    made, size = x.operation, nominal(x.spec.size)
    if made is None or type(made.operator) is not FormulaOperator or size < _LARGE:
        return None
    root, *others = made.operator.roots
    is_product = root is argument(0, x.dtype) * argument(1, x.dtype) and not others
    are_small = all(nominal(each.spec.size) * _EXPANSION <= size for each in made.inputs)
    return made if is_product and are_small and trace.may_redo(made) else None
