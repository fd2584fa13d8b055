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
from serrano_py.operators.arithmetic import MinOperator
from serrano_py.operators.creation import zeros_like
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.linalg.base import (
    MatrixOperator,
    Upstream,
    antisymmetric,
    check_matrices,
    half_triangle,
    identity_like,
    triangle,
    where,
    wide,
)
from serrano_py.operators.linalg.systems import SolveOperator, SubstitutionOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class QROperator(MatrixOperator):
    """Q and R as `np.linalg.qr` gives them in this `mode`, or R alone.

    The gradient needs the leading columns to be independent, and is NaN if they are not.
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
        for_r, rank = triangle(for_r, lower=False), shorter_side(a)
        if self.mode == "complete" and may_exceed(a, -2):
            for_q = for_q[..., :rank] + _through_completion(q, for_q[..., rank:], rank)
            q, r, for_r = q[..., :rank], r[..., :rank, :], for_r[..., :rank, :]
        if not may_exceed(a, -1):
            return [_of_tall(q, r, for_q, for_r)]
        # The columns beyond a square have no say in Q, and their part of R is Q' times them.
        for_q = for_q + a[..., rank:] @ for_r[..., rank:].mT
        leading = _of_tall(q, r[..., :rank], for_q, for_r[..., :rank])
        return [ConcatOperator(-1)(leading, q @ for_r[..., rank:])]


def shorter_side(a: Symbol) -> Any:
    rows, columns = a.lengths[-2:]
    are_fixed = isinstance(rows, int) and isinstance(columns, int)
    return min(rows, columns) if are_fixed else MinOperator()(rows, columns)


def may_exceed(a: Symbol, axis: int) -> bool:
    """Whether one of the last two axes may be longer than the other."""
    return assumptions.is_less(a.spec.dims[-3 - axis], a.spec.dims[axis]) is not False


def _of_tall(q: Symbol, r: Symbol, for_q: Symbol, for_r: Symbol) -> Symbol:
    """The gradient where R is square.

    Q' dA R^-1 is the antisymmetric Q' dQ plus the upper triangular dR R^-1, so its lower triangle
    decides the first, and the rest the second.
    """
    lower = half_triangle(r @ for_r.mT - for_q.mT @ q)
    return SubstitutionOperator(lower=False)(r, (for_q + q @ (lower + lower.mT)).mT).mT


def _through_completion(q: Symbol, g: Symbol, rank: Any) -> Symbol:
    """What the gradient `g` of the last columns of a square Q adds to that of its first `rank`.

    The last must stay orthogonal to the first, which gives one term. They also turn among
    themselves. Q is a product of `rank` reflections, so it leaves the vectors (-Z, I) in place,
    with (Q11 - I) Z = Q12, and differentiating that gives the turn. Where there is no such Z a
    reflection was skipped, and Q jumps: then only objectives that the turn does not change have a
    gradient.
    """
    first, last = q[..., :rank], q[..., rank:]
    corner = first[..., :rank, :]
    z = SolveOperator()(corner - identity_like(corner), last[..., :rank, :])
    z = where(z != z, 0, z)
    turn = antisymmetric(last.mT @ g) @ z.mT
    return (2 * last - first @ z) @ turn - last @ (g.mT @ first)
