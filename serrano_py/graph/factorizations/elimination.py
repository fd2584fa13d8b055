"""Gaussian elimination and its kin, in one step for each column."""

from __future__ import annotations

import math

from serrano_py.graph.numpy_api.creation import ones_like
from serrano_py.graph.numpy_api.operands import length, spread, steps
from serrano_py.graph.scans import scan
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.arithmetic import SignOperator, SqrtOperator
from serrano_py.operators.indexing import GatherElementsOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.linalg.base import MatrixOperator, identity_like, scale_of, where
from serrano_py.operators.linalg.systems import SubstitutionOperator
from serrano_py.operators.transcendental import ExpOperator, LogOperator

#: What stands in for a pivot of 0 in a matrix whose elements are at most 1.
_TINY = 2.0**-100


def squared(a: Symbol) -> Symbol:
    """Square matrices, with one length for both axes: a number, if either is one."""
    side = length(a, -1 if isinstance(a.spec.dims[-1], int) else -2)
    return a.reshape([*a.lengths[:-2], side, side])


def _eliminate(a: Symbol, *right: Symbol, least: float = 0) -> tuple[Symbol, Symbol]:
    """Gauss-Jordan elimination with partial pivoting, in which a pivot of 0 counts as `least`.

    It gives what the `right`-hand sides have become, and pivots whose product is the determinant.
    """
    a = squared(a)
    side = length(a, -1)
    indices = steps(a, side)
    rows = indices[:, None]

    def step(matrix: Symbol, pivots: Symbol, k: Symbol) -> list[Symbol]:
        chosen = where(rows < k, -1, abs(matrix[..., k, None])).argmax(-2, keepdims=True)
        row = GatherElementsOperator(-2)(matrix, spread(chosen, [length(matrix, -1)]))
        matrix = where(rows == chosen, matrix[..., k, None, :], matrix)
        pivot = where(row[..., k, None] == 0, least, row[..., k, None])
        row = row / where(pivot == 0, 1, pivot)
        matrix = where(rows == k, row, matrix - matrix[..., k, None] * row)
        return [matrix, where(rows == k, where(chosen == k, pivot, -pivot), pivots)]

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
    """They are continuous, so a singular matrix may take those of a regular one beside it."""
    scale = scale_of(a)
    inverse, pivots = _eliminate(a / scale, identity_like(a), least=_TINY)
    return [pivots.prod(-1)[..., None, None] * inverse.mT * scale ** (length(a, -1) - 1)]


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
