"""A sign analysis: values that cannot be negative, such as squares, magnitudes and their sums.

It lets `graph/poles.py` skip its checks for the square root in a norm.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from serrano_py.core import settings
from serrano_py.operators.elementwise import ElementwiseOperator
from serrano_py.operators.normalization import SoftmaxOperator
from serrano_py.operators.reductions import Reduction
from serrano_py.scalar.expression import ORDERS, Scalar

if TYPE_CHECKING:
    from serrano_py.graph.operation import Operation
    from serrano_py.graph.symbol import Symbol

#: How many steps back to look. A sum of squares shows itself within a few.
_DEPTH = 12


def is_nonnegative(x: Symbol, depth: int = _DEPTH) -> bool:
    """True only if the way that `x` is computed shows it."""
    if x.known is not None:
        return x.known.dtype == object or bool((x.known >= 0).all())
    if x.operation is None or not depth:
        return False
    op, inputs = x.operation.operator, x.operation.inputs
    if isinstance(op, ElementwiseOperator) and settings.is_builtin(op):
        return is_nonnegative_part(formula_at(x.operation), inputs, depth)
    if isinstance(op, Reduction) or op._moves_elements:
        return all(is_nonnegative(each, depth - 1) for each in inputs if each.dtype == x.dtype)
    return isinstance(op, SoftmaxOperator)


def is_square(x: Symbol) -> bool:
    """Whether `x` is computed as an even power, and at most rearranged since."""
    if x.operation is None:
        return False
    op = x.operation.operator
    if not isinstance(op, ElementwiseOperator) or not settings.is_builtin(op):
        return op._moves_elements and is_square(x.operation.inputs[0])
    part = formula_at(x.operation)
    while part.primitive == "cast":
        (part,) = part.args
    if part.primitive == "argument":
        return is_square(x.operation.inputs[part.detail])
    return _is_even_power(part)


def formula_at(operation: Operation) -> Scalar:
    """An elementwise node's formula, with its constants put in, and one argument for one symbol."""
    op = operation.operator
    assert isinstance(op, ElementwiseOperator)
    return op._expressions_at(operation.inputs)[0]


def is_nonnegative_part(part: Scalar, inputs: Sequence[Symbol], depth: int = _DEPTH) -> bool:
    """`is_nonnegative` for a part of a formula whose arguments are the `inputs`."""

    def holds(operand: Scalar) -> bool:
        return depth > 0 and is_nonnegative_part(operand, inputs, depth - 1)

    match part.primitive, part.args:
        case "argument", _:
            return is_nonnegative(inputs[part.detail], depth)
        case "constant", _:
            return bool(part.detail >= 0)
        case "abs" | "sqrt" | "exp" | "cosh", _:
            return True
        case "cast" | "guided", (value, *_):
            return holds(value)
        case _ if _is_even_power(part):
            return True
        case "add" | "multiply" | "divide" | "minimum", (a, b):
            return holds(a) and holds(b)
        case "maximum", (a, b):
            return holds(a) or holds(b)
        case "power", (base, _):
            return holds(base)
        case "where", (condition, a, b):
            # `a if b <= a else b` is a maximum, as in a ReLU or a clamp.
            is_maximum = condition.primitive in ORDERS and _are(condition.args, b, a)
            return (any if is_maximum else all)(map(holds, (a, b)))
    return False


def _is_even_power(part: Scalar) -> bool:
    if part.primitive == "multiply":
        return part.args[0] is part.args[1]
    return part.primitive == "power" and _is_even(part.args[1])


def _is_even(x: Scalar) -> bool:
    if x.primitive == "cast":
        return _is_even(x.args[0])
    return x.primitive == "constant" and x.detail % 2 == 0


def _are(parts: Sequence[Scalar], *others: Scalar) -> bool:
    return all(map(operator.is_, parts, others))  # `==` would make a formula
