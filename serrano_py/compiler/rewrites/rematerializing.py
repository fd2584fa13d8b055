"""Rematerialization: computing a cheap value in each formula that reads it, and never storing it.

An outer product is far larger than its two factors. The per-example gradient of a weight is one for
each example. Clipping those reads them twice, for their norms and for their sum, and a
multiplication in each pass costs less than a load would.

A run's number times a constant vector is small, but would be a step of its own, since fusion does
not repeat work for each row. A dynamically quantized layer has three such steps beside its product.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from serrano_py.compiler.rewrites.matching import Node, Outcome, input_of
from serrano_py.core.sizes import nominal
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator, renumbered
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.views import ReshapeOperator
from serrano_py.scalar.expression import argument, ordered

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

#: The fewest elements of a product that is worth it, in all and for each one of a factor.
_LARGE, _EXPANSION = 1 << 16, 8


def multiply_elementwise(trace: Trace, node: Node[MatMulOperator]) -> Outcome:
    """A column times a row has nothing to add up."""
    a, b = node.inputs
    return [a * b] if trace.options.is_for_cpu and a.spec.dims[-1] == 1 else None


def outer_product(trace: Trace, node: Node[FormulaOperator]) -> Outcome:
    """A formula that reads an outer product multiplies the factors itself."""
    whole = {x: _maker(trace, x) for x in node.inputs if x.spec.dims == node.dims}
    return _absorbing(node, {x: made for x, made in whole.items() if made and _is_outer(made)})


def scaled_constant(trace: Trace, node: Node[FormulaOperator]) -> Outcome:
    """A formula that broadcasts a light formula of numbers and constants computes that itself."""
    small = {x: _maker(trace, x) for x in node.inputs if x.spec.dims != node.dims}
    return _absorbing(
        node, {x: made for x, made in small.items() if made and _is_light(trace, made)}
    )


def _maker(trace: Trace, x: Symbol) -> Operation | None:
    """The formula that makes `x` and nothing else. A single number may have been reshaped since."""
    source = input_of(ReshapeOperator, x) if x.spec.size == 1 else None
    made = (x if source is None else source).operation
    if made is None or type(made.operator) is not FormulaOperator or len(made.outputs) > 1:
        return None
    return made if trace.provenance.may_redo(made) else None


def _absorbing(node: Node[FormulaOperator], makers: Mapping[Symbol, Operation]) -> Outcome:
    """`node` with the formulas of these `makers` in the place of the inputs that they make."""
    if not makers:
        return None
    operands = {
        x: [each.reshape(()) if x.spec.size == 1 else each for each in made.inputs]
        for x, made in makers.items()
    }
    symbols = [*node.inputs, *itertools.chain(*operands.values())]
    stored = {x: argument(index, x.dtype) for index, x in enumerate(symbols)}
    computed = {
        x: _formula(made)._on_elements([stored[each] for each in operands[x]])[0]
        for x, made in makers.items()
    }
    elements = stored | computed
    roots, used = renumbered(node.op._on_elements([elements[x] for x in node.inputs]))
    return Node(FormulaOperator(roots, node.dims), [symbols[index] for index in used], node.specs)


def _formula(made: Operation) -> FormulaOperator:
    assert isinstance(made.operator, FormulaOperator)
    return made.operator


def _is_outer(made: Operation) -> bool:
    """Whether it has a large result, and only multiplies two values that it broadcasts widely."""
    (y,), (root,) = made.outputs, _formula(made).roots
    if (size := nominal(y.spec.size)) < _LARGE:
        return False
    are_small = all(nominal(each.spec.size) * _EXPANSION <= size for each in made.inputs)
    return are_small and root is argument(0, y.dtype) * argument(1, y.dtype)


def _is_light(trace: Trace, made: Operation) -> bool:
    """Whether it is a product or a cast, or both, in which only single numbers vary by run."""
    constants = trace.constant_exprs
    if made.outputs[0] in constants or any(
        x.spec.size != 1 and x not in constants for x in made.inputs
    ):
        return False
    work = sorted(part.primitive for part in ordered(_formula(made).roots) if part.args)
    return work in (["cast"], ["multiply"], ["cast", "multiply"])
