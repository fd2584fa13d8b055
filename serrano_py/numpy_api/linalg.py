"""Solving, determinants and triangular factors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from serrano_py.core.errors import InputError
from serrano_py.numpy_api.operands import inexact, spread
from serrano_py.numpy_api.table import implements
from serrano_py.operators.linalg.base import identity_like, side_of
from serrano_py.operators.linalg.determinants import DetOperator, LogDetOperator
from serrano_py.operators.linalg.qr import QROperator
from serrano_py.operators.linalg.systems import CholeskyOperator, SolveOperator, solved

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def square_matrices(a: Symbol) -> Symbol:
    """`a` in floats, if it is a stack of square matrices."""
    side_of((a := inexact(a)).spec)
    return a


@implements(np.linalg.solve)
def solve(a: Symbol, b: Symbol) -> Symbol:
    return solved(SolveOperator(), inexact(a), inexact(b))


@implements(np.linalg.inv)
def inv(a: Symbol) -> Symbol:
    return solve(a, identity_like(square_matrices(a)))


@implements(np.linalg.det)
def det(a: Symbol) -> Symbol:
    return DetOperator()(inexact(a))


class SignAndLog(NamedTuple):
    sign: Symbol
    logabsdet: Symbol


@implements(np.linalg.slogdet)
def slogdet(a: Symbol) -> SignAndLog:
    return SignAndLog(*LogDetOperator()(inexact(a)))


@implements(np.linalg.matrix_power)
def matrix_power(a: Symbol, n: int) -> Symbol:
    square_matrices(a)
    if not isinstance(n, int | np.integer):
        raise InputError(f"the exponent is an int, not {n!r}.")
    if n < 0:
        return matrix_power(inv(a), -n)
    if n < 2:
        return a if n else spread(identity_like(a), a.lengths)
    even = matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even


@implements(np.linalg.cholesky)
def cholesky(a: Symbol, *, upper: bool = False) -> Symbol:
    return cholesky(square_matrices(a).mT).mT if upper else CholeskyOperator()(inexact(a))


class QR(NamedTuple):
    Q: Symbol
    R: Symbol


@implements(np.linalg.qr)
def qr(a: Symbol, mode: Literal["reduced", "complete", "r"] = "reduced") -> Any:
    factors = QROperator(mode)(inexact(a))
    return factors if mode == "r" else QR(*factors)
