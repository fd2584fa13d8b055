"""Solving and factoring, in a step for each column."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from serrano_py.core.assumptions import fits
from serrano_py.core.dtypes import FLOAT64, promoted
from serrano_py.core.errors import InputError
from serrano_py.graph.numpy_api.creation import eye, ones_like, triu
from serrano_py.graph.numpy_api.indexing import take_along_axis
from serrano_py.graph.numpy_api.joining import concatenate
from serrano_py.graph.numpy_api.operands import (
    Length,
    check_rank,
    fixed_length,
    inexact,
    length,
    scan,
    spread,
    steps,
    where,
)
from serrano_py.graph.numpy_api.table import implements
from serrano_py.operators.arithmetic import SignOperator, SqrtOperator
from serrano_py.operators.transcendental import LogOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def _check_square(a: Symbol) -> None:
    if a.ndim < 2 or not fits(*a.spec.dims[-2:]):
        raise InputError(f"takes square matrices, not {a.shape}.")


def square_matrices(a: Symbol) -> tuple[Symbol, Length]:
    """The matrices in float64, which NumPy factors in too, and their side."""
    _check_square(a)
    side = length(a, -1 if isinstance(a.shape[-1], int) else -2)
    return a.astype(FLOAT64).reshape([*a.lengths[:-2], side, side]), side


def _eliminate(matrix: Symbol, side: Length) -> tuple[Symbol, Symbol]:
    """Gauss-Jordan elimination of the first `side` columns, with partial pivoting.

    It gives what the other columns have become, and pivots whose product is the determinant.
    """
    turns = steps(matrix, side)
    rows = turns[:, None]

    def step(matrix: Symbol, pivots: Symbol, k: Symbol) -> list[Symbol]:
        chosen = where(rows < k, -1, abs(matrix[..., k, None])).argmax(-2, keepdims=True)
        row = take_along_axis(matrix, chosen, -2)
        matrix = where(rows == chosen, matrix[..., k, None, :], matrix)
        pivot = row[..., k, None]
        row = row / where(pivot == 0, 1, pivot)
        matrix = where(rows == k, row, matrix - matrix[..., k, None] * row)
        return [matrix, where(rows == k, where(chosen == k, pivot, -pivot), pivots)]

    unknown = ones_like(matrix, shape=[*matrix.lengths[:-1], 1])
    matrix, pivots = scan(step, [matrix, unknown], turns)
    return matrix[..., side:], pivots[..., 0]


@implements(np.linalg.solve)
def solve(a: Symbol, b: Symbol) -> Symbol:
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    check_rank(b, 2)
    matrix, side = square_matrices(a)
    matrix, right = (spread(x, [*other.lengths[:-2], 1, 1]) for x, other in ((matrix, b), (b, a)))
    x, pivots = _eliminate(concatenate([matrix, right], -1), side)
    x = where((pivots == 0).any(-1)[..., None, None], math.nan, x.reshape(right.lengths))
    return x.astype(promoted(inexact(a).dtype, inexact(b).dtype))


@implements(np.linalg.inv)
def inv(a: Symbol) -> Symbol:
    return solve(a, eye(square_matrices(a)[1], dtype=a.dtype, like=a))


@implements(np.linalg.det)
def det(a: Symbol) -> Symbol:
    return _eliminate(*square_matrices(a))[1].prod(-1).astype(inexact(a).dtype)


class SignAndLog(NamedTuple):
    sign: Symbol
    logabsdet: Symbol


@implements(np.linalg.slogdet)
def slogdet(a: Symbol) -> SignAndLog:
    pivots = _eliminate(*square_matrices(a))[1]
    parts = SignOperator()(pivots).prod(-1), LogOperator()(abs(pivots)).sum(-1)
    return SignAndLog(*(part.astype(inexact(a).dtype) for part in parts))


@implements(np.linalg.matrix_power)
def matrix_power(a: Symbol, n: int) -> Symbol:
    _check_square(a)
    if not isinstance(n, int | np.integer):
        raise InputError(f"the exponent is an int, not {n!r}.")
    if n < 0:
        return matrix_power(inv(a), -n)
    if n < 2:
        return a if n else spread(eye(length(a, -1), dtype=a.dtype, like=a), a.lengths)
    even = matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even


@implements(np.linalg.cholesky)
def cholesky(a: Symbol, *, upper: bool = False) -> Symbol:
    if upper:
        return cholesky(a.mT).mT
    rest, side = square_matrices(a)
    turns = steps(a, side)

    def step(rest: Symbol, factor: Symbol, k: Symbol) -> list[Symbol]:
        root = SqrtOperator()(rest[..., k, k, None, None])
        column = where(turns[:, None] < k, 0, rest[..., k, None] / root)
        return [rest - column * column.mT, where(turns == k, column, factor)]

    return scan(step, [rest, ones_like(rest)], turns)[1].astype(inexact(a).dtype)


class QR(NamedTuple):
    Q: Symbol
    R: Symbol


@implements(np.linalg.qr)
def qr(a: Symbol, mode: Literal["reduced", "complete", "r"] = "reduced") -> Any:
    """By Householder reflections, with LAPACK's signs. An open axis of rows must be the longer."""
    check_rank(a, 2)
    height, width = length(a, -2), fixed_length(a, -1)
    rank = min(height, width) if isinstance(height, int) else width
    r, rows, mirrors = a.astype(FLOAT64), steps(a, height)[:, None], []
    for k in range(rank):
        head, tail = r[..., k, k, None, None], where(rows > k, r[..., k : k + 1], 0)
        below = (tail * tail).sum(-2, keepdims=True)
        radius = SqrtOperator()(head * head + below)
        lead = head + where(head < 0, -radius, radius)
        normal = where(rows == k, lead, tail)
        scaled = where(below == 0, 0, 2 * normal / (lead * lead + below))
        r = r - scaled * (normal.mT @ r)
        mirrors.append((scaled, normal))
    kept = height if mode == "complete" else rank
    q = spread(eye(height, kept, like=a), [*a.lengths[:-1], 1])
    for scaled, normal in reversed(mirrors):
        q = q - scaled * (normal.mT @ q)
    factors = QR(*(x.astype(inexact(a).dtype) for x in (q, triu(r[..., :kept, :]))))
    return factors.R if mode == "r" else factors
