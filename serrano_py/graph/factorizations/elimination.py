"""Gaussian elimination, triangular substitution and Cholesky's method, as scans over columns.

A scan's shapes are fixed, so each step updates the whole matrix and masks what it must not touch.
"""

from __future__ import annotations

import math

from serrano_py.graph.scans import scan
from serrano_py.graph.symbol import Symbol
from serrano_py.numpy_api.creation import ones_like, zeros_like
from serrano_py.numpy_api.operands import length, spread, steps
from serrano_py.operators.arithmetic import SignOperator, SqrtOperator
from serrano_py.operators.indexing import GatherElementsOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.linalg.base import MatrixOperator, identity_like, where
from serrano_py.operators.linalg.systems import SubstitutionOperator
from serrano_py.operators.transcendental import ExpOperator, LogOperator


def squared(a: Symbol) -> Symbol:
    """`a` reshaped so that its last two axes have the same length, a fixed one if possible."""
    side = length(a, -1 if isinstance(a.spec.dims[-1], int) else -2)
    return a.reshape([*a.lengths[:-2], side, side])


def _pivoted(matrix: Symbol, rows: Symbol, k: Symbol) -> tuple[Symbol, Symbol]:
    """Partial pivoting: the row that is to be row `k`, and `matrix` with row `k` in its place.

    Row `k` changes its sign on the way, so that the exchange leaves the determinant as it is.
    """
    chosen = where(rows < k, -1, abs(matrix[..., k, None])).argmax(-2, keepdims=True)
    row = GatherElementsOperator(-2)(matrix, spread(chosen, [length(matrix, -1)]))
    return row, where(rows == chosen, -matrix[..., k, None, :], matrix)


def _eliminate(a: Symbol, *right: Symbol) -> tuple[Symbol, Symbol]:
    """Gauss-Jordan elimination.

    It gives what the `right`-hand sides have become, and pivots whose product is the determinant.
    """
    a = squared(a)
    side = length(a, -1)
    indices = steps(a, side)
    rows = indices[:, None]

    def step(matrix: Symbol, pivots: Symbol, k: Symbol) -> list[Symbol]:
        row, matrix = _pivoted(matrix, rows, k)
        pivot = row[..., k, None]
        row = row / where(pivot == 0, 1, pivot)
        matrix = where(rows == k, row, matrix - matrix[..., k, None] * row)
        return [matrix, where(rows == k, pivot, pivots)]

    augmented = ConcatOperator(-1)(*_stacked_alike(a, *right)) if right else a
    unknown = ones_like(augmented, shape=[*augmented.lengths[:-1], 1])
    reduced, pivots = scan(step, [augmented, unknown], [indices])
    return reduced[..., side:], pivots[..., 0]


def _stacked_alike(a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
    return spread(a, [*b.lengths[:-2], 1, 1]), spread(b, [*a.lengths[:-2], 1, 1])


def _unless_singular(x: Symbol, pivots: Symbol) -> Symbol:
    return where((pivots == 0).any(-1)[..., None, None], math.nan, x)


def solve(op: MatrixOperator, a: Symbol, b: Symbol) -> list[Symbol]:
    return [_unless_singular(*_eliminate(a, b))]


def det(op: MatrixOperator, a: Symbol) -> list[Symbol]:
    pivots = _eliminate(a)[1]
    product, (sign, logarithm) = pivots.prod(-1), _sign_and_logarithm(pivots)
    has_left_range = (product == 0) | ~(abs(product) < math.inf)
    return [where(has_left_range, sign * ExpOperator()(logarithm), product)]


def log_det(op: MatrixOperator, a: Symbol) -> list[Symbol]:
    return _sign_and_logarithm(_eliminate(a)[1])


def _sign_and_logarithm(factors: Symbol) -> list[Symbol]:
    return [SignOperator()(factors).prod(-1), LogOperator()(abs(factors)).sum(-1)]


def cofactors(op: MatrixOperator, a: Symbol) -> list[Symbol]:
    """Elimination finds an M of determinant 1 for which U = M A is upper triangular.

    Then adj(A) = adj(U) M. The adjugate of U grows by one column in each step. That takes no
    division, so a singular matrix is no special case:

        adj [[U, u], [0, d]] = [[d adj(U), -adj(U) u], [0, det(U)]]
    """
    a = squared(a)
    side = length(a, -1)
    indices = steps(a, side)
    rows = indices[:, None]

    def step(matrix: Symbol, adjugate: Symbol, determinant: Symbol, k: Symbol) -> list[Symbol]:
        row, matrix = _pivoted(matrix, rows, k)
        pivot, column = row[..., k, None], matrix[..., k, None]
        multiples = where(rows > k, column / where(pivot == 0, 1, pivot), 0)
        border = where(rows == k, determinant, -(adjugate * column.mT).sum(-1, keepdims=True))
        return [
            where(rows == k, row, matrix - multiples * row),
            where(indices == k, border, adjugate * pivot),
            determinant * pivot,
        ]

    augmented = ConcatOperator(-1)(*_stacked_alike(a, identity_like(a)))
    start = [augmented, zeros_like(a), ones_like(a, shape=[*a.lengths[:-2], 1, 1])]
    reduced, adjugate, _ = scan(step, start, [indices])
    return [(adjugate @ reduced[..., side:]).mT]


def substitute(op: SubstitutionOperator, a: Symbol, b: Symbol) -> list[Symbol]:
    a = squared(a)
    indices = steps(a, length(a, -1))
    rows = indices[:, None]

    def step(x: Symbol, k: Symbol) -> list[Symbol]:
        row = x[..., k, None, :] / a[..., k, k, None, None]
        is_later = rows > k if op.lower else rows < k
        return [where(rows == k, row, where(is_later, x - a[..., k, None] * row, x))]

    (x,) = scan(step, [_stacked_alike(a, b)[1]], [indices], reverse=not op.lower)
    return [_unless_singular(x, a[..., indices, indices])]


def cholesky(op: MatrixOperator, a: Symbol) -> list[Symbol]:
    """Each step takes one column of the factor, and subtracts its outer product from the rest."""
    a = squared(a)
    indices = steps(a, length(a, -1))

    def step(rest: Symbol, factor: Symbol, k: Symbol) -> list[Symbol]:
        root = SqrtOperator()(rest[..., k, k, None, None])
        column = where(indices[:, None] < k, 0, rest[..., k, None] / root)
        return [rest - column * column.mT, where(indices == k, column, factor)]

    factor = scan(step, [a, ones_like(a)], [indices])[1]
    # A pivot that is not positive makes every later one NaN, and so the last.
    return [where(factor[..., -1:, -1:] > 0, factor, math.nan)]
