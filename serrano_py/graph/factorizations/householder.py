"""QR by Householder reflections, with LAPACK's signs.

Reflection k maps column k, from the diagonal down, onto the diagonal. One scan applies them to the
matrix, which leaves R, and a second applies them in reverse to the identity, which gives Q.
"""

from __future__ import annotations

from serrano_py.graph.scans import scan
from serrano_py.graph.symbol import Symbol
from serrano_py.numpy_api.creation import eye
from serrano_py.numpy_api.operands import length, spread, steps
from serrano_py.operators.arithmetic import SqrtOperator
from serrano_py.operators.linalg.base import scale_of, shorter_side, triangle, where
from serrano_py.operators.linalg.qr import QROperator


def qr(op: QROperator, a: Symbol) -> list[Symbol]:
    q, r = factored(a, complete=op.mode == "complete")
    return [r] if op.mode == "r" else [q, r]


def factored(a: Symbol, *, complete: bool) -> tuple[Symbol, Symbol]:
    height, rank = length(a, -2), shorter_side(a)
    rows = steps(a, height)[:, None]

    def step(r: Symbol, k: Symbol) -> list[Symbol]:
        column = where(rows >= k, r[..., k, None], 0)
        column = column / scale_of(column)
        head, tail = column[..., k, None, :], where(rows > k, column, 0)
        below = (tail * tail).sum(-2, keepdims=True)
        radius = SqrtOperator()(head * head + below)
        lead = head + where(1 / head < 0, -radius, radius)  # the sign of -0.0 counts
        # With a length of sqrt(2), the reflection is I - n n'. As in LAPACK, a column that has only
        # zeros below the diagonal is left alone.
        normal = where(rows == k, lead, tail) * SqrtOperator()(2 / (lead * lead + below))
        normal = where(below == 0, 0, normal)
        return [*_reflect(r, normal), normal]

    r, normals = scan(step, [a], [steps(a, rank)])
    kept = height if complete else rank
    start = spread(eye(height, kept, like=a), [*a.lengths[:-1], 1])
    (q,) = scan(_reflect, [start], [normals], reverse=True)
    return q, triangle(r[..., :kept, :], lower=False)


def _reflect(x: Symbol, normal: Symbol) -> list[Symbol]:
    return [x - normal * (normal * x).sum(-2, keepdims=True)]
