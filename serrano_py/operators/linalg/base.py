"""What the operators of linear algebra share, and the notation of their gradient rules.

A rule is a formula in the operator's inputs and results, and never the derivative of an algorithm.
An algorithm pivots, skips what is zero already and stops early, so its derivative is wrong at just
the matrices that people try first, such as the identity. The formulas are built from these same
operators, which gives derivatives of any order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from serrano_py.core import inference
from serrano_py.core.assumptions import fits, is_less, show
from serrano_py.core.dtypes import FLOAT64, Array
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.sizes import Dim
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.arithmetic import MinOperator
from serrano_py.operators.creation import is_zeros
from serrano_py.operators.indexing import positions
from serrano_py.operators.linalg.lapack import on_each_matrix
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import check_float

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

#: The error of a computed value, as a share of the largest one.
NOISE = 32 * float(np.finfo(FLOAT64).eps)

#: The gradients that arrive at an operator's results. One that nothing reads has None.
Upstream = list["Symbol | None"]


class MatrixOperator(Operator):
    """A function of each matrix on the last two axes, which is computed in float64.

    Its NumPy form is LAPACK's. For small matrices, and for saved files, `graph/factorizations` has
    each as a composite too.
    """

    def lapack(self, *stacks: Any) -> Sequence[Any]:
        """The results for stacks of matrices. It may raise `LinAlgError`, which gives NaN."""
        raise NotImplementedError

    def adjoint(self, inputs: Symbols, outputs: Symbols, upstream: Upstream) -> Sequence[Symbol]:
        """The gradient for each input. The `outputs` are in their own type, the rest in float64."""
        raise NotImplementedError

    def _other_signs_of_use(self) -> Sequence[Symbol]:
        """Further tensors that are nonzero for a matrix which the objective depends on."""
        return ()

    def forward(self, *inputs: Array) -> list[Array]:
        shapes: Any = [y.dims for y in self.infer(*map(inference.spec_of, inputs))]
        return on_each_matrix(self.lapack, inputs, shapes)

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        given = [None if is_zeros(g) else wide(g) for g in upstream]
        if all(g is None for g in given):
            return [None] * len(inputs)
        # A matrix that a mask has left out adds nothing, even if it is singular.
        batch = max(x.ndim for x in inputs) - 2
        signs = [*(g for g in given if g is not None), *self._other_signs_of_use()]
        totals = (abs(g).sum(tuple(range(batch, g.ndim))) for g in signs)
        is_unread = (sum(totals, start=0.0) == 0)[..., None, None]  # type: ignore[index]
        grads = self.adjoint([*map(wide, inputs)], outputs, given)
        return [where(is_unread & ~(abs(g) < math.inf), 0, g) for g in grads]


class InterleavedOperator(Operator):
    """`inner`, by the CPU's kernel that has a small matrix in each lane. No graph holds one."""

    def __init__(self, inner: MatrixOperator, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.inner = inner

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        return self.inner.infer(*inputs)

    def forward(self, *inputs: Array) -> list[Array]:
        return self.inner.forward(*inputs)


def check_matrices(x: TensorSpec) -> None:
    check_float(x)
    if x.ndim < 2:
        raise InputError(f"takes matrices, not the shape {show(x.dims)}.")


def side_of(x: TensorSpec) -> Dim:
    """The side of square matrices, as a number if either axis is one."""
    check_float(x)
    if x.ndim < 2 or not fits(*x.dims[-2:]):
        raise InputError(f"takes square matrices, not {show(x.dims)}.")
    return x.dims[-1] if isinstance(x.dims[-1], int) else x.dims[-2]


def shorter_side(a: Symbol) -> Any:
    rows, columns = a.lengths[-2:]
    are_fixed = isinstance(rows, int) and isinstance(columns, int)
    return min(rows, columns) if are_fixed else MinOperator()(rows, columns)


def may_exceed(a: Symbol, axis: int) -> bool:
    """Whether one of the last two axes may be longer than the other."""
    return is_less(a.spec.dims[-3 - axis], a.spec.dims[axis]) is not False


def wide(x: Symbol) -> Symbol:
    return x.astype(FLOAT64)


def where(condition: Symbol, a: Any, b: Any) -> Symbol:
    result: Symbol = WhereOperator()(condition, a, b)
    return result


def offsets(x: Symbol) -> Symbol:
    """Row minus column, for each element of a matrix: 0 on the diagonal, and positive below it."""
    return positions(x, x.ndim - 2, x.ndim) - positions(x, x.ndim - 1, x.ndim)


def identity_like(x: Symbol) -> Symbol:
    return (offsets(x) == 0).astype(x.dtype)


def triangle(x: Symbol, *, lower: bool) -> Symbol:
    return where(offsets(x) >= 0 if lower else offsets(x) <= 0, x, 0)


def half_triangle(x: Symbol) -> Symbol:
    """The lower triangle with half the diagonal. A symmetric matrix is this plus its transpose."""
    return where(offsets(x) == 0, x / 2, triangle(x, lower=True))


def for_lower_triangle(g: Symbol) -> Symbol:
    """The gradient `g` of a symmetric matrix, for the lower triangle that it was read from."""
    return half_triangle(g + g.mT)


def antisymmetric(x: Symbol) -> Symbol:
    return (x - x.mT) / 2


def largest(x: Symbol) -> Symbol:
    """The largest magnitude in each matrix, with both axes kept."""
    return abs(x).max((-2, -1), keepdims=True, initial=0)


def scale_of(x: Symbol) -> Symbol:
    """What to divide each matrix by, so that no product of its elements overflows."""
    return where((size := largest(x)) == 0, 1, size)
