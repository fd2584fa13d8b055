"""Norms, and the factorisations that take a known number of steps: one for each column.

Eigenvalues and singular values take as many as the data needs, and are not composed.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from serrano_py.core.assumptions import fits
from serrano_py.core.dtypes import FLOAT64, promoted
from serrano_py.core.errors import InputError
from serrano_py.graph.numpy_api.creation import eye, triu
from serrano_py.graph.numpy_api.indexing import take_along_axis
from serrano_py.graph.numpy_api.joining import concatenate
from serrano_py.graph.numpy_api.operands import (
    Axes,
    axes_of,
    check_rank,
    fixed_length,
    inexact,
    length,
    spread,
    steps,
    where,
)
from serrano_py.graph.numpy_api.table import implements
from serrano_py.operators.arithmetic import SignOperator, SqrtOperator
from serrano_py.operators.composite import widen
from serrano_py.operators.normalization import norm_of
from serrano_py.operators.transcendental import LogOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


@implements(np.linalg.vector_norm)
def vector_norm(x: Symbol, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Symbol:
    if isinstance(ord, str):
        raise InputError(f"a vector has no norm of the order {ord!r}.")
    x = inexact(x)
    if ord == math.inf:
        return abs(x).max(axis, keepdims=keepdims, initial=0)
    if ord == -math.inf:
        return abs(x).min(axis, keepdims=keepdims)
    if ord in (0, 1):
        return (abs(x) if ord else x != 0).sum(axis, x.dtype, keepdims=keepdims)
    powers = widen(x) ** 2 if ord == 2 else abs(widen(x)) ** float(ord)
    return norm_of(powers.sum(axis, keepdims=keepdims), ord).astype(x.dtype)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Symbol, *, keepdims: bool = False, ord: Any = "fro") -> Symbol:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.norm)
def norm(x: Symbol, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Symbol:
    axes = axes_of(x, axis)
    if ord is None or (len(axes) == 2 and ord == "fro"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise InputError(
            f"ord={ord!r} is not supported over {len(axes)} axes:"
            " a matrix takes 'fro', 1, -1, inf or -inf."
        )
    sums = vector_norm(x, axis=axes[abs(ord) != 1], keepdims=True, ord=1)
    return vector_norm(sums, axis=axes, keepdims=keepdims, ord=ord * math.inf)


def _check_square(a: Symbol) -> None:
    if a.ndim < 2 or not fits(*a.spec.dims[-2:]):
        raise InputError(f"takes square matrices, not {a.shape}.")


def _square(a: Symbol) -> tuple[Symbol, int]:
    """The matrices in float64, which NumPy factors in too, and their side."""
    _check_square(a)
    side = fixed_length(a, -1 if isinstance(a.shape[-1], int) else -2)
    return a.astype(FLOAT64).reshape([*a.lengths[:-2], side, side]), side


def _eliminate(matrix: Symbol, side: int) -> tuple[Symbol, Symbol]:
    """Gauss-Jordan elimination of the first `side` columns, with partial pivoting.

    It gives what the other columns have become, and pivots whose product is the determinant.
    """
    rows = steps(matrix, side)[:, None]
    pivots = [matrix[..., :0, :0].sum(-1)[..., None, :]]
    for k in range(side):
        chosen = abs(matrix[..., k:, :1]).argmax(-2, keepdims=True) + k
        row = take_along_axis(matrix, chosen, -2)
        matrix = where(rows == chosen, matrix[..., k : k + 1, :], matrix)
        pivot = row[..., :1]
        row = row[..., 1:] / where(pivot == 0, 1, pivot)
        matrix = where(rows == k, row, matrix[..., 1:] - matrix[..., :1] * row)
        pivots.append(where(chosen == k, pivot, -pivot))
    return matrix, concatenate(pivots, -1)[..., 0, :]


@implements(np.linalg.solve)
def solve(a: Symbol, b: Symbol) -> Symbol:
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    check_rank(b, 2)
    matrix, side = _square(a)
    matrix, right = (spread(x, [*other.lengths[:-2], 1, 1]) for x, other in ((matrix, b), (b, a)))
    x, pivots = _eliminate(concatenate([matrix, right], -1), side)
    x = where((pivots == 0).any(-1)[..., None, None], math.nan, x)
    return x.astype(promoted(inexact(a).dtype, inexact(b).dtype))


@implements(np.linalg.inv)
def inv(a: Symbol) -> Symbol:
    return solve(a, eye(_square(a)[1], dtype=a.dtype, like=a))


@implements(np.linalg.det)
def det(a: Symbol) -> Symbol:
    return _eliminate(*_square(a))[1].prod(-1).astype(inexact(a).dtype)


class SignAndLog(NamedTuple):
    sign: Symbol
    logabsdet: Symbol


@implements(np.linalg.slogdet)
def slogdet(a: Symbol) -> SignAndLog:
    pivots = _eliminate(*_square(a))[1]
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
    rest, side = _square(a)
    rows, columns = steps(a, side)[:, None], [rest[..., :0]]
    for k in range(side):
        column = where(
            rows < k, 0, rest[..., k : k + 1] / SqrtOperator()(rest[..., k : k + 1, k : k + 1])
        )
        rest = rest - column * column.mT
        columns.append(column)
    return concatenate(columns, -1).astype(inexact(a).dtype)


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
