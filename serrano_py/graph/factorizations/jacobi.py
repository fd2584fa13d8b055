"""Eigenvalues and singular values by Jacobi's method, with a parallel ordering.

A Givens rotation of two columns zeroes one off-diagonal element. The columns are paired as in a
round-robin tournament: the rotations of one round touch different columns, and so are one step of a
scan, and in a sweep of rounds every two columns meet. The number of sweeps is fixed, because a scan
has no convergence test.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from serrano_py.graph.factorizations.elimination import squared
from serrano_py.graph.factorizations.householder import factored
from serrano_py.graph.scans import scan
from serrano_py.graph.symbol import Symbol
from serrano_py.numpy_api.creation import eye
from serrano_py.numpy_api.indexing import take_along_axis
from serrano_py.numpy_api.operands import Length, length, spread, steps
from serrano_py.operators.arithmetic import RsqrtOperator, SqrtOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.linalg.base import may_exceed, offsets, scale_of, shorter_side, where
from serrano_py.operators.linalg.spectra import EighOperator, SVDOperator

#: The side that an open axis is taken to have at most, for the number of sweeps.
_LONGEST = 4095


def _tournament(like: Symbol, side: Length) -> Symbol:
    """For each round, the partner of each column, or the column itself if it sits out."""
    odd = side - 1 + side % 2
    # Convergence is quadratic once it sets in, which takes about log2(side) sweeps.
    sweeps = 2 * (side if isinstance(side, int) else _LONGEST).bit_length() + 6
    rounds, columns = steps(like, odd * sweeps)[:, None] % odd, steps(like, side)
    partners = (2 * rounds + odd - columns) % odd
    # If the side is even, the last column takes the one that would sit out.
    return where(columns == odd, rounds, where((columns == rounds) & (side > odd), odd, partners))


def _rotation(diagonal: Symbol, across: Symbol, partners: Symbol) -> Callable[[Symbol], Symbol]:
    """A function that rotates each pair of columns to zero their off-diagonal element `across`."""
    own, other = steps(partners, partners.size), diagonal[..., partners]
    gap, across = other - diagonal, across + across[..., partners]
    radius = SqrtOperator()(gap * gap + across * across)
    is_settled = (own == partners) | (radius <= 1e-15 * (abs(diagonal) + abs(other)) + 1e-150)
    is_rising = (gap > 0) | ((gap == 0) & (own < partners))
    tangent = where(is_settled, 0, across / (gap + where(is_rising, radius, -radius)))[..., None, :]
    return lambda x: (x - tangent * x[..., partners]) * RsqrtOperator()(1 + tangent * tangent)


def _rotated(step: Callable[..., Sequence[Symbol]], a: Symbol) -> Sequence[Symbol]:
    """The square `a` after every round of `step`, and the product of the rotations."""
    side = length(a, -1)
    return scan(step, [a, spread(eye(side, like=a), a.lengths)], [_tournament(a, side)])


def _diagonal(x: Symbol) -> Symbol:
    return x[..., (own := steps(x, length(x, -1))), own]


def _in_order(order: Symbol, values: Symbol, *matrices: Symbol) -> list[Symbol]:
    columns = (take_along_axis(x, order[..., None, :]) for x in matrices)
    return [take_along_axis(values, order), *columns]


def eigh(op: EighOperator, a: Symbol) -> list[Symbol]:
    def step(x: Symbol, vectors: Symbol, partners: Symbol) -> list[Symbol]:
        rotate = _rotation(_diagonal(x), x[..., steps(x, partners.size), partners], partners)
        return [rotate(rotate(x).mT), rotate(vectors)]

    a = squared(a)
    symmetric = where(offsets(a) >= 0, a, a.mT)
    scale = scale_of(symmetric)
    x, vectors = _rotated(step, symmetric / scale)
    values = _diagonal(x) * scale[..., 0]
    return _in_order(values.argsort(), values, vectors)[: 1 + op.vectors]


def svd(op: SVDOperator, a: Symbol) -> list[Symbol]:
    """QR reduces the matrix to a square, whose columns one-sided Jacobi makes orthogonal."""

    def step(x: Symbol, vectors: Symbol, partners: Symbol) -> list[Symbol]:
        rotate = _rotation((x * x).sum(-2), (x * x[..., partners]).sum(-2), partners)
        return [rotate(x), rotate(vectors)]

    rank, scale = shorter_side(a), scale_of(a)
    core, left, right = a / scale, None, None
    if may_exceed(a, -2):
        left, core = factored(core, complete=op.full)
    if may_exceed(a, -1):
        right, core = factored(core[..., :rank, :].mT, complete=op.full)
        core = core.mT
    x, v = _rotated(step, core[..., :rank, :rank].reshape([*a.lengths[:-2], rank, rank]))
    s = SqrtOperator()((x * x).sum(-2)) * scale[..., 0]
    s, x, v = _in_order((-s).argsort(), s, x, v)
    # A division of the columns by s would do, but a singular value of 0 needs a vector too.
    u, r = factored(x, complete=False)
    u = where(_diagonal(r)[..., None, :] < 0, -u, u)
    return [_within(left, u), s, _within(right, v).mT] if op.vectors else [s]


def _within(basis: Symbol | None, vectors: Symbol) -> Symbol:
    """`vectors`, which are in terms of the first columns of `basis`, and then its other columns."""
    if basis is None:
        return vectors
    rank = length(vectors, -1)
    return ConcatOperator(-1)(basis[..., :rank] @ vectors, basis[..., rank:])
