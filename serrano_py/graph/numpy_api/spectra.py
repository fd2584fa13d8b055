"""Eigenvalues and singular values by Jacobi's rotations, and what follows from them.

The rotations are a scan of a fixed length, so its gradient is theirs. A vector's sign is arbitrary,
and need not be the one that LAPACK picks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from serrano_py.core.dtypes import FLOAT64, Array, promoted
from serrano_py.core.errors import InputError
from serrano_py.graph.numpy_api.creation import eye, tril, vander
from serrano_py.graph.numpy_api.indexing import diagonal_of_matrices, take_along_axis
from serrano_py.graph.numpy_api.joining import concatenate
from serrano_py.graph.numpy_api.linalg import qr, square_matrices
from serrano_py.graph.numpy_api.operands import (
    Operand,
    check_rank,
    fixed_length,
    inexact,
    larger,
    length,
    lift,
    limits,
    scan,
    spread,
    steps,
    where,
)
from serrano_py.graph.numpy_api.table import implements
from serrano_py.graph.numpy_api.ufuncs import UFUNCS
from serrano_py.operators.arithmetic import RsqrtOperator
from serrano_py.operators.normalization import norm_of

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def _tournament(side: int) -> Array:
    """For each round, the partner of each column, or itself. In a sweep every two meet once."""
    odd = side - 1 + side % 2
    rounds = np.arange(odd)[:, None]
    partners = (2 * rounds - np.arange(odd)) % odd
    if odd < side:  # the last column takes the one that would sit out
        partners = np.hstack([np.where(partners == rounds, odd, partners), rounds])
    # Convergence is quadratic once it sets in, which takes about log2(side) sweeps.
    return np.tile(partners, (2 * side.bit_length() + 6, 1))


def _rotation(diagonal: Symbol, across: Symbol, partners: Symbol) -> Callable[[Symbol], Symbol]:
    """What turns each pair of columns so that the element `across` from them vanishes."""
    own, other = steps(partners, partners.size), diagonal[..., partners]
    gap, across = other - diagonal, across + across[..., partners]
    radius = UFUNCS[np.hypot](gap, across)
    # Equal values are left alone: a turn by rounding errors would have a boundless derivative.
    is_settled = (own == partners) | (radius <= 1e-15 * (abs(diagonal) + abs(other)))
    is_rising = (gap > 0) | ((gap == 0) & (own < partners))
    tangent = where(is_settled, 0, across / (gap + where(is_rising, radius, -radius)))[..., None, :]
    return lambda x: (x - tangent * x[..., partners]) * RsqrtOperator()(1 + tangent * tangent)


def _rotated(step: Callable[..., Sequence[Symbol]], a: Symbol) -> Sequence[Symbol]:
    """The square `a` after every round of `step`, and the product of the rotations."""
    side = fixed_length(a, -1)
    return scan(
        step, [a, spread(eye(side, like=a), a.lengths)], a.graph.constant(_tournament(side))
    )


def _in_order(order: Symbol, values: Symbol, *matrices: Symbol) -> list[Symbol]:
    columns = (take_along_axis(x, order[..., None, :]) for x in matrices)
    return [take_along_axis(values, order), *columns]


class Eigen(NamedTuple):
    eigenvalues: Symbol
    eigenvectors: Symbol


@implements(np.linalg.eigh)
def eigh(a: Symbol, UPLO: Literal["L", "U"] = "L") -> Eigen:
    def step(x: Symbol, vectors: Symbol, partners: Symbol) -> list[Symbol]:
        own = steps(partners, partners.size)
        turn = _rotation(x[..., own, own], x[..., own, partners], partners)
        return [turn(turn(x).mT), turn(vectors)]

    half = square_matrices(a if UPLO == "L" else a.mT)[0]
    x, vectors = _rotated(step, tril(half) + tril(half, -1).mT)
    values = diagonal_of_matrices(x)
    return Eigen(
        *(y.astype(inexact(a).dtype) for y in _in_order(values.argsort(), values, vectors))
    )


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Symbol, UPLO: Literal["L", "U"] = "L") -> Symbol:
    return eigh(a, UPLO).eigenvalues


class SVD(NamedTuple):
    U: Symbol
    S: Symbol
    Vh: Symbol


@implements(np.linalg.svd)
def svd(
    a: Symbol, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """The columns of R, from QR, are turned until they are orthogonal."""

    def step(x: Symbol, vectors: Symbol, partners: Symbol) -> list[Symbol]:
        turn = _rotation((x * x).sum(-2), (x * x[..., partners]).sum(-2), partners)
        return [turn(x), turn(vectors)]

    check_rank(a, 2)
    height, width = a.spec.dims[-2:]
    if isinstance(height, int) and not (isinstance(width, int) and width <= height):
        found = svd(a.mT, full_matrices, compute_uv)
        return SVD(found.Vh.mT, found.S, found.U.mT) if compute_uv else found
    side, dtype = fixed_length(a, -1), inexact(a).dtype
    q, r = qr(a.astype(FLOAT64), "complete" if full_matrices and compute_uv else "reduced")
    x, v = _rotated(step, r[..., :side, :].reshape([*a.lengths[:-2], side, side]))
    s = norm_of((x * x).sum(-2), 2)
    s, x, v = _in_order((-s).argsort(), s, x, v)
    if not compute_uv:
        return s.astype(dtype)
    # A division by s would do, but a singular value of 0 needs a vector too.
    directions, scales = qr(x)
    directions = where(diagonal_of_matrices(scales)[..., None, :] < 0, -directions, directions)
    u = concatenate([q[..., :side] @ directions, q[..., side:]], -1)
    return SVD(u.astype(dtype), s.astype(dtype), v.mT.astype(dtype))


@implements(np.linalg.svdvals)
def svdvals(x: Symbol) -> Symbol:
    values: Symbol = svd(x, compute_uv=False)
    return values


def _rounding(a: Symbol) -> Any:
    """The share of the largest singular value below which NumPy takes one for 0."""
    return larger(length(a, -2), length(a, -1)) * float(limits(inexact(a)).eps)


def _is_significant(s: Symbol, share: Operand) -> Symbol:
    return s > s[..., :1] * lift(s.graph, share)[..., None]


@implements(np.linalg.matrix_rank)
def matrix_rank(
    A: Symbol, tol: Symbol | None = None, hermitian: bool = False, *, rtol: Operand = None
) -> Symbol:
    s = svdvals(A)
    if tol is not None:
        return (s > tol[..., None]).sum(-1)
    return _is_significant(s, _rounding(A) if rtol is None else rtol).sum(-1)


@implements(np.linalg.pinv)
def pinv(
    a: Symbol, rcond: Operand = None, hermitian: bool = False, *, rtol: Operand = None
) -> Symbol:
    share = next(each for each in (rcond, rtol, 1e-15) if each is not None)
    return _pseudoinverse(svd(a, full_matrices=False), share)


def _pseudoinverse(parts: SVD, share: Operand) -> Symbol:
    reciprocals = where(_is_significant(parts.S, share), 1 / parts.S, 0)
    return (parts.Vh.mT * reciprocals[..., None, :]) @ parts.U.mT


@implements(np.linalg.lstsq)
def lstsq(a: Symbol, b: Symbol, rcond: Operand = None) -> tuple[Symbol, Symbol, Symbol, Symbol]:
    check_rank(a, 2, 2)
    check_rank(b, 1, 2)
    dtype, wide = promoted(inexact(a).dtype, inexact(b).dtype), a.astype(FLOAT64)
    parts, share = svd(wide, full_matrices=False), _rounding(wide) if rcond is None else rcond
    x, rank = _pseudoinverse(parts, share) @ b, _is_significant(parts.S, share).sum()
    residuals = ((b - wide @ x) ** 2).sum(0).reshape(-1)
    is_overdetermined = (rank == length(a, 1)) & (rank < length(a, 0))
    residuals = residuals[: is_overdetermined * residuals.size]
    return x.astype(dtype), residuals.astype(dtype), rank.astype(np.int32), parts.S.astype(dtype)


@implements(np.polyfit)
def polyfit(x: Symbol, y: Symbol, deg: int) -> Symbol:
    if not isinstance(deg, int | np.integer) or deg < 0:
        raise InputError(f"deg is an int that is not negative, not {deg!r}.")
    powers = vander(inexact(x), deg + 1)
    scales = norm_of((powers * powers).sum(0), 2)  # columns of one length are better conditioned
    return (lstsq(powers / scales, y, _rounding(x[None]))[0].T / scales).T
