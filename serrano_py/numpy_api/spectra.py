"""Eigenvalues and singular values, and what follows from them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from serrano_py.core.assumptions import fits
from serrano_py.core.dtypes import FLOAT64, INT64, promoted
from serrano_py.core.errors import InputError
from serrano_py.core.settings import one_of
from serrano_py.numpy_api.creation import vander
from serrano_py.numpy_api.linalg import square_matrices
from serrano_py.numpy_api.operands import (
    Operand,
    check_rank,
    inexact,
    larger,
    length,
    lift,
    require,
    where,
)
from serrano_py.numpy_api.sorting import sort
from serrano_py.numpy_api.table import implements
from serrano_py.operators.linalg.base import offsets, scale_of, wide
from serrano_py.operators.linalg.pseudoinverse import PseudoinverseOperator
from serrano_py.operators.linalg.spectra import EighOperator, SVDOperator
from serrano_py.operators.normalization import norm_of
from serrano_py.operators.small_types import limits_of
from serrano_py.operators.views import StopGradientOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

#: The default of an argument for which None means something else.
_ABSENT: Any = object()


def _is_in_loop(a: Symbol) -> bool:
    return a.graph.open_bodies > 0


def _lower_first(a: Symbol, UPLO: str) -> Symbol:
    a = square_matrices(a)
    return a if one_of(str(UPLO).upper(), "UPLO", "L", "U") == "L" else a.mT


def _matrices(a: Symbol, hermitian: bool) -> Symbol:
    """Of a symmetric matrix, NumPy reads only the lower triangle."""
    return where(offsets(a := square_matrices(a)) >= 0, a, a.mT) if hermitian else inexact(a)


class Eigen(NamedTuple):
    eigenvalues: Symbol
    eigenvectors: Symbol


@implements(np.linalg.eigh)
def eigh(a: Symbol, UPLO: str = "L") -> Eigen:
    return Eigen(*EighOperator(True, _is_in_loop(a))(_lower_first(a, UPLO)))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Symbol, UPLO: str = "L") -> Symbol:
    return EighOperator(False, _is_in_loop(a))(_lower_first(a, UPLO))


class SVD(NamedTuple):
    U: Symbol
    S: Symbol
    Vh: Symbol


@implements(np.linalg.svd)
def svd(
    a: Symbol, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    if hermitian and not compute_uv:
        return -sort(-abs(eigvalsh(a)))
    op = SVDOperator(compute_uv, _is_in_loop(a), full=compute_uv and full_matrices)
    results = op(_matrices(a, hermitian))
    return SVD(*results) if compute_uv else results


@implements(np.linalg.svdvals)
def svdvals(x: Symbol) -> Symbol:
    values: Symbol = svd(x, compute_uv=False)
    return values


def _rounding(a: Symbol) -> Any:
    """The share of the largest singular value below which NumPy takes one for 0."""
    return larger(length(a, -2), length(a, -1)) * float(limits_of(inexact(a).dtype).eps)


def _is_significant(s: Symbol, share: Operand) -> Symbol:
    return s > s[..., :1] * lift(s.graph, share)[..., None]


def _rank(is_significant: Symbol, s: Symbol) -> Symbol:
    """An integer cannot be NaN, as the other results are if the matrix is not finite."""
    return require(is_significant.sum(-1), s == s, "the matrix holds a NaN or an infinity.")


@implements(np.linalg.matrix_rank)
def matrix_rank(
    A: Symbol, tol: Symbol | None = None, hermitian: bool = False, *, rtol: Operand = None
) -> Symbol:
    if tol is not None and rtol is not None:
        raise InputError("takes tol or rtol, and not both.")
    if A.ndim < 2:
        return A.any().astype(INT64)
    s = svd(A, compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return _rank(s > tol[..., None], s)
    return _rank(_is_significant(s, _rounding(A) if rtol is None else rtol), s)


@implements(np.linalg.pinv)
def pinv(
    a: Symbol, rcond: Operand = None, hermitian: bool = False, *, rtol: Operand = _ABSENT
) -> Symbol:
    if rcond is not None and rtol is not _ABSENT:
        raise InputError("takes rcond or rtol, and not both.")
    a = _matrices(a, hermitian)
    u, s, vh = svd(matrices := wide(a), full_matrices=False)
    if rcond is None:
        rcond = 1e-15 if rtol is _ABSENT else _rounding(a) if rtol is None else rtol
    inverse = PseudoinverseOperator()(matrices, u, s, vh, _is_significant(s, rcond))
    return inverse.astype(a.dtype)


@implements(np.linalg.lstsq)
def lstsq(a: Symbol, b: Symbol, rcond: Operand = None) -> tuple[Symbol, Symbol, Symbol, Symbol]:
    check_rank(a, 2, 2)
    check_rank(b, 1, 2)
    if not fits(a.spec.dims[0], b.spec.dims[0]):
        raise InputError(f"a and b need the same number of rows, not {a.shape} and {b.shape}.")
    dtype, a, b = promoted(inexact(a).dtype, inexact(b).dtype), wide(a), wide(b)
    # LAPACK takes a share that is not between 0 and 1 to mean its own precision.
    share = lift(a.graph, _rounding(a) if rcond is None else rcond).astype(FLOAT64)
    share = where((share > 0) & (share < 1), share, math.ulp(1) / 2)
    unit = StopGradientOperator()(scale_of(a)).reshape(())  # or 1 / s could overflow
    u, s, vh = svd(scaled := a / unit, full_matrices=False)
    kept = _is_significant(s, share)
    inverse = PseudoinverseOperator()(scaled, u, s, vh, kept)
    # A product with the pseudoinverse alone leaves a residual that grows with the condition number.
    # One step of iterative refinement takes that out, and in exact arithmetic adds nothing.
    x = inverse @ (b / unit)
    x = x + where(abs(step := inverse @ (b / unit - scaled @ x)) < math.inf, step, 0)
    rank, residuals, s = _rank(kept, s), ((b - a @ x) ** 2).sum(0).reshape(-1), s * unit
    is_overdetermined = (rank == length(a, 1)) & (rank < length(a, 0))
    residuals = residuals[: is_overdetermined * residuals.size]
    return x.astype(dtype), residuals.astype(dtype), rank.astype(np.int32), s.astype(dtype)


@implements(np.polyfit)
def polyfit(
    x: Symbol,
    y: Symbol,
    deg: int,
    rcond: Operand = None,
    full: Literal[False] = False,
    w: Symbol | None = None,
) -> Symbol:
    if not isinstance(deg, int | np.integer) or deg < 0:
        raise InputError(f"deg is an int that is not negative, not {deg!r}.")
    check_rank(x, 1, 1)
    check_rank(y, 1, 2)
    powers = vander(require(inexact(x), length(x, 0) > 0, "needs at least one point."), deg + 1)
    if w is not None:
        check_rank(w, 1, 1)
        w = inexact(w).reshape(length(x, 0), 1)
        powers, y = powers * w, y * (w if y.ndim == 2 else w[:, 0])
    scales = norm_of((powers * powers).sum(0), 2)  # columns of one length are better conditioned
    share = _rounding(x[None]) if rcond is None else rcond
    return (lstsq(powers / scales, y, share)[0].T / scales).T
