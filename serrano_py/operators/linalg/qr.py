"""The QR factorization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np

from serrano_py.core import assumptions
from serrano_py.core.dtypes import Array
from serrano_py.core.operator import Options, Symbols
from serrano_py.core.settings import one_of
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.creation import zeros_like
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.linalg.base import (
    NOISE,
    MatrixOperator,
    Upstream,
    antisymmetric,
    check_matrices,
    half_triangle,
    identity_like,
    may_exceed,
    offsets,
    shorter_side,
    triangle,
    where,
    wide,
)
from serrano_py.operators.linalg.systems import SolveOperator, SubstitutionOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class QROperator(MatrixOperator):
    """Q and R as `np.linalg.qr` gives them in this `mode`, or R alone.

    Q is made from the leading columns, as many as there are rows less one. The gradient needs those
    to be independent, and is NaN if they are not.
    """

    def __init__(
        self, mode: Literal["reduced", "complete", "r"], **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.mode = one_of(mode, "mode", "reduced", "complete", "r")

    def infer(self, a: TensorSpec) -> list[TensorSpec]:
        check_matrices(a)
        *batch, rows, columns = a.dims
        inner = rows if self.mode == "complete" else assumptions.minimum(rows, columns)
        q, r = a.with_dims([*batch, rows, inner]), a.with_dims([*batch, inner, columns])
        return [r] if self.mode == "r" else [q, r]

    def lapack(self, a: Array) -> Sequence[Any]:
        factors = np.linalg.qr(a, self.mode)
        return [factors] if self.mode == "r" else factors

    def adjoint(self, inputs: Symbols, outputs: Symbols, upstream: Upstream) -> Sequence[Symbol]:
        (a,) = inputs
        if self.mode == "r":
            outputs, upstream = list(QROperator("reduced")(a)), [None, *upstream]
        q, r = map(wide, outputs)
        for_q, for_r = (
            zeros_like(y) if g is None else g for y, g in zip((q, r), upstream, strict=True)
        )
        for_r, (rows, columns) = triangle(for_r, lower=False), a.spec.dims[-2:]
        if self.mode != "complete" and assumptions.is_less(columns, rows):
            return [_of_tall(q, r, for_q, for_r)]
        # Each of the first `rank` columns makes a Householder reflection. The others do not affect
        # Q, and their part of R is Q' times them. So the last pivot of a square matrix may be 0.
        rank = shorter_side(a[..., 1:, :])
        for_q = for_q + a[..., rank:] @ for_r[..., rank:].mT
        first, last, for_last = q[..., :rank], q[..., rank:], for_q[..., rank:]
        for_first = for_q[..., :rank] - last @ (for_last.mT @ first)  # the two stay orthogonal
        if self.mode == "complete" and may_exceed(a, -2):
            for_first = for_first + _through_rotation(first, last, for_last)
        leading = _of_tall(first, r[..., :rank, :rank], for_first, for_r[..., :rank, :rank])
        return [ConcatOperator(-1)(leading, q @ for_r[..., rank:])]


def _of_tall(q: Symbol, r: Symbol, for_q: Symbol, for_r: Symbol) -> Symbol:
    """The gradient where R is square.

    Q' dA R^-1 is the antisymmetric Q' dQ plus the upper triangular dR R^-1, so its lower triangle
    decides the first, and the rest the second.
    """
    lower = half_triangle(r @ for_r.mT - for_q.mT @ q)
    # A column that depends on those before it leaves a pivot of rounding errors. As 0 it gives NaN.
    is_dependent = (offsets(r) == 0) & (abs(r) <= NOISE * abs(r).max(-2, keepdims=True, initial=0))
    scaled = for_q + q @ (lower + lower.mT)
    return SubstitutionOperator(lower=False)(where(is_dependent, 0, r), scaled.mT).mT


def _through_rotation(first: Symbol, last: Symbol, for_last: Symbol) -> Symbol:
    """What the `last` columns of a square Q add to the gradient of the `first`, as they rotate.

    Q is a product of one reflection for each of the first, so it leaves the vectors (-Z, I) fixed,
    with (Q11 - I) Z = Q12. Differentiating that gives the rotation of the last among themselves.
    Where there is no such Z a reflection was skipped, and Q is discontinuous: then only objectives
    that are invariant under the rotation have a gradient.
    """
    rank = first.lengths[-1]
    corner = first[..., :rank, :]
    z = SolveOperator()(corner - identity_like(corner), last[..., :rank, :])
    z = where(z != z, 0, z)
    return (2 * last - first @ z) @ (antisymmetric(last.mT @ for_last) @ z.mT)
