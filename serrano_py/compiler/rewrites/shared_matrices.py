"""Multiplying a whole stack by one matrix in one product, as a Jacobian does.

The gradient of a product zeroes the infinities and NaNs of an operand that only meet zeros of the
upstream gradient (`graph/usage.py`). Under vmap each row of the batch has its own zeros, and so
would get its own copy of that operand. But the copies differ only in what is not finite. So one
product with the finite part serves them all, and two more count the other terms of each sum.
Nearly every matrix is finite, and needs only the plain product. So a branch skips those three
products unless the matrix has an infinity or a NaN.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from serrano_py.compiler.rewrites.matching import Node, Outcome, behind_views, input_of
from serrano_py.core import settings
from serrano_py.core.assumptions import is_less
from serrano_py.core.dtypes import is_float
from serrano_py.core.sizes import nominal, product
from serrano_py.graph.bodies import Body
from serrano_py.graph.control import IfOperator
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator, apply_formula, renumbered
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.views import TransposeOperator
from serrano_py.scalar.derivatives import is_unused
from serrano_py.scalar.expression import Scalar, argument, cast, where
from serrano_py.scalar.simplification import simplified

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

#: The fewest matrices in a stack that is worth it.
_FEWEST = 8
#: Terms are counted in floats, which float32 does exactly up to here.
_DEEPEST = 1 << 24


def multiply_columns_together(trace: Trace, node: Node[MatMulOperator]) -> Outcome:
    """A matrix times a stack of columns is those columns, as rows, times its transpose."""
    a, b = node.inputs
    is_stack = b.ndim > 2 and b.spec.dims[-1] == 1 and nominal(product(b.spec.dims[:-2])) >= _FEWEST
    if not (trace.options.is_for_cpu and a.ndim == 2 and is_stack):
        return None
    return [(b.reshape(b.spec.dims[:-1]) @ a.T).reshape(node.dims)]


def share_masked_operand(trace: Trace, node: Node[MatMulOperator]) -> Outcome:
    """A product with a stack of copies of one matrix, each without its own unused elements."""
    a, b = node.inputs
    if (
        not trace.options.is_for_cpu
        or min(a.ndim, b.ndim) < 3
        or a.spec.dims[:-2] != b.spec.dims[:-2]
    ):
        return None
    depth = a.spec.dims[-1]
    if nominal(product(node.dims[:-2])) < _FEWEST or not is_less(depth, _DEEPEST):
        return None
    if (right := _masked(trace, b, is_transposed=False)) is not None:
        return [_product(a, *right)]
    if (left := _masked(trace, a, is_transposed=True)) is not None:
        return [_product(_transposed(b), *left).mT]
    return None


def _transposed(x: Symbol) -> Symbol:
    *stack, rows, columns = x.spec.dims
    return x.reshape([*stack, columns, rows]) if 1 in (rows, columns) else x.mT


def _masked(trace: Trace, x: Symbol, is_transposed: bool) -> tuple[Symbol, Symbol] | None:
    """The matrix of which `x`, or its transpose, holds masked copies; and the use of its rows.

    The uses are a row for each copy, with 0 where that row of the matrix is masked.
    """
    if (source := input_of(TransposeOperator, x)) is not None:
        assert x.operation is not None and isinstance(x.operation.operator, TransposeOperator)
        swap = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
        is_swap = x.operation.operator.order(x.ndim) == swap
        return _masked(trace, source, not is_transposed) if is_swap else None
    made = x.operation
    if made is None or type(made.operator) is not FormulaOperator or not is_float(x.dtype):
        return None
    element, use = argument(0, x.dtype), argument(1, x.dtype)
    roots, order = renumbered(simplified([where(is_unused(element, use), 0, element)]))
    if [*map(id, made.operator.roots)] != [*map(id, roots)] or not trace.provenance.may_redo(made):
        return None
    matrix, uses = (made.inputs[order.index(index)] for index in range(2))
    *stack, rows, columns = x.spec.dims
    lines = (1, columns) if is_transposed else (rows, 1)
    if matrix.spec.dims != (rows, columns) or uses.spec.dims != (*stack, *lines):
        return None
    return (matrix.T, uses) if is_transposed else (matrix, _transposed(uses))


def _product(stack: Symbol, matrix: Symbol, uses: Symbol) -> Symbol:
    """The plain product, which the masked one replaces if `matrix` is not finite."""
    is_finite = apply_formula(lambda x: abs(x) < math.inf, behind_views(matrix)[0]).all()
    operands = stack @ matrix, stack, matrix, uses
    plain = Body.of(lambda _, result, *others: [result], operands)
    masked = Body.of(lambda _, result, *others: [_masked_product(*others)], operands)
    branch = settings.replace(IfOperator(plain, masked), _shows_bodies=False)
    return stack.graph.add(branch, [is_finite, *operands])[0]


def _masked_product(stack: Symbol, matrix: Symbol, uses: Symbol) -> Symbol:
    """`stack @ matrix`, less the terms in which an infinity or a NaN of `matrix` has no use.

    A sum with such terms left in it is infinite if they are all the same infinity, and else NaN.
    """

    def sign(x: Scalar) -> Scalar:
        return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)

    def total(finite: Scalar, count: Scalar, balance: Scalar) -> Scalar:
        rest = where(abs(balance) == count, balance * math.inf, math.nan)
        return where(count == 0, finite, finite + rest)

    # Its sign stands in for an infinity, so that an infinity of the stack meets no 0 there.
    finite = apply_formula(lambda x: where(abs(x) < math.inf, x, sign(x)), matrix)
    is_special = apply_formula(lambda x: cast(~(abs(x) < math.inf), x.dtype), matrix)
    count = apply_formula(lambda use: cast(use != 0, use.dtype), uses) @ is_special
    balance = apply_formula(sign, stack) @ (finite * is_special)
    return apply_formula(total, stack @ finite, count, balance)
