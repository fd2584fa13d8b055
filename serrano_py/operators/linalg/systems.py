"""Linear systems, and Cholesky's factorization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from serrano_py.core.assumptions import broadcast, fits, show
from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.dtypes import FLOAT64, Array, is_float, promoted
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Options, Symbols
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite
from serrano_py.operators.linalg.base import (
    MatrixOperator,
    Upstream,
    check_matrices,
    for_lower_triangle,
    half_triangle,
    offsets,
    side_of,
    triangle,
    where,
    wide,
)

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

#: The side up to which a triangular system goes to LAPACK whole.
_BLOCK = 64


class LinearSystem(MatrixOperator):
    """x with a @ x = b, for matrices whose leading axes broadcast. NaN where a is singular."""

    def infer(self, a: TensorSpec, b: TensorSpec) -> list[TensorSpec]:
        side = side_of(a)
        check_matrices(b)
        if not fits(side, b.dims[-2]):
            raise InputError(f"a is {show(a.dims)}, so b needs {show(side)} rows: {show(b.dims)}.")
        batch = broadcast(a.dims[:-2], b.dims[:-2])
        return [TensorSpec([*batch, *b.dims[-2:]], promoted(a.dtype, b.dtype))]


class SolveOperator(LinearSystem):
    """A general system, solved by LU with partial pivoting."""

    def lapack(self, a: Array, b: Array) -> Sequence[Any]:
        return [np.linalg.solve(a, b)]

    def adjoint(self, inputs: Symbols, outputs: Symbols, upstream: Upstream) -> Sequence[Symbol]:
        (a, _), (x,), (g,) = inputs, outputs, upstream
        assert g is not None
        for_b = SolveOperator()(a.mT, g)
        return [-(for_b @ wide(x).mT), for_b]


class SubstitutionOperator(LinearSystem):
    """A triangular system, solved by substitution. Only the `lower` or upper triangle is read."""

    def __init__(self, lower: bool, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.lower = bool(lower)

    def lapack(self, a: Array, b: Array) -> Sequence[Any]:
        _substitute(a, x := b.copy(), self.lower)
        return [x]

    def adjoint(self, inputs: Symbols, outputs: Symbols, upstream: Upstream) -> Sequence[Symbol]:
        (a, _), (x,), (g,) = inputs, outputs, upstream
        assert g is not None
        for_b = SubstitutionOperator(not self.lower)(a.mT, g)
        return [triangle(-(for_b @ wide(x).mT), lower=self.lower), for_b]


def _substitute(a: Array, x: Array, lower: bool) -> None:
    """Replace the right-hand sides `x` by the solutions.

    NumPy has no triangular solve. Its general one is back substitution if the matrix is upper
    triangular, since no pivot moves, and a lower one is that read backwards. But it would first
    eliminate the zeros, in cubic time. So it gets only small blocks on the diagonal, and products
    do the rest, as in LAPACK's own recursive form.
    """
    check_cancelled()
    if (side := a.shape[-1]) <= _BLOCK:
        step = -1 if lower else 1
        x[:, ::step] = np.linalg.solve(np.triu(a[:, ::step, ::step]), x[:, ::step])
        return
    halves = slice(None, side // 2), slice(side // 2, None)
    first, second = halves if lower else halves[::-1]
    _substitute(a[:, first, first], x[:, first], lower)
    x[:, second] -= a[:, second, first] @ x[:, first]
    _substitute(a[:, second, second], x[:, second], lower)


class SolveTriangularOperator(Composite):
    """x with a @ x = b, where a is upper triangular, or `lower`. Its other triangle is not read.

    With `unit_diagonal` its diagonal is taken to be 1. b is a vector or a stack of matrices, and
    leading axes broadcast. A zero on the diagonal gives NaN.
    """

    def __init__(
        self, lower: bool = False, unit_diagonal: bool = False, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.lower, self.unit_diagonal = bool(lower), bool(unit_diagonal)

    def compose(self, a: Symbol, b: Symbol) -> list[Symbol]:
        a, b = (x if is_float(x.dtype) else x.astype(FLOAT64) for x in (a, b))
        side_of(a.spec)
        if self.unit_diagonal:
            a = where(offsets(a) == 0, 1, a)
        return [solved(SubstitutionOperator(self.lower), a, b)]


def solved(system: LinearSystem, a: Symbol, b: Symbol) -> Symbol:
    """As in NumPy, a `b` with one axis is a vector, and any other a stack of matrices."""
    return system(a, b[:, None])[..., 0] if b.ndim == 1 else system(a, b)


class CholeskyOperator(MatrixOperator):
    """The lower triangular L with L @ L.T = a, from the lower triangle of a.

    It is NaN where a is not positive definite.
    """

    def infer(self, a: TensorSpec) -> list[TensorSpec]:
        return [a.with_dims([*a.dims[:-2], *[side_of(a)] * 2])]

    def lapack(self, a: Array) -> Sequence[Any]:
        return [np.linalg.cholesky(a)]

    def adjoint(self, inputs: Symbols, outputs: Symbols, upstream: Upstream) -> Sequence[Symbol]:
        # dA = dL L' + L dL', so L^-1 dA L^-T is the lower triangular L^-1 dL plus its transpose.
        factor, (g,) = wide(outputs[0]), upstream
        assert g is not None
        inner = half_triangle(factor.mT @ triangle(g, lower=True))
        back = SubstitutionOperator(lower=False)
        return [for_lower_triangle(back(factor.mT, back(factor.mT, inner).mT))]
