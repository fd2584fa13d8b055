"""Determinants, and their derivatives of every order, which exist at singular matrices too.

The usual formula for the gradient, det(A) A^-T, is 0 times infinity there. The gradient is the
matrix of cofactors, and that and its own derivatives are polynomials in A.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.dtypes import Array
from serrano_py.core.operator import Gradients, Symbols
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.arithmetic import MinConstantOperator
from serrano_py.operators.composite import Composite
from serrano_py.operators.indexing import GatherOperator, positions
from serrano_py.operators.linalg.base import (
    MatrixOperator,
    Upstream,
    identity_like,
    side_of,
    where,
)
from serrano_py.operators.linalg.lapack import finite, on_each_matrix
from serrano_py.operators.linalg.spectra import SVDOperator
from serrano_py.operators.linalg.systems import SolveOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class DetOperator(MatrixOperator):
    """The determinant of each matrix on the last two axes."""

    def infer(self, a: TensorSpec) -> list[TensorSpec]:
        side_of(a)
        return [a.with_dims(a.dims[:-2])]

    def lapack(self, a: Array) -> Sequence[Any]:
        return [np.linalg.det(a)]

    def adjoint(self, inputs: Symbols, outputs: Symbols, upstream: Upstream) -> Sequence[Symbol]:
        (g,) = upstream
        assert g is not None
        return [g[..., None, None] * CofactorsOperator()(*inputs)]


class LogDetOperator(MatrixOperator):
    """The sign of each determinant, and the logarithm of its magnitude."""

    def infer(self, a: TensorSpec) -> list[TensorSpec]:
        return DetOperator().infer(a) * 2

    def lapack(self, a: Array) -> Sequence[Any]:
        return np.linalg.slogdet(a)

    def adjoint(self, inputs: Symbols, outputs: Symbols, upstream: Upstream) -> Sequence[Symbol]:
        (a,), (_, g) = inputs, upstream
        scale = 0 if g is None else g[..., None, None]
        return [SolveOperator()(a.mT, scale * identity_like(a))]


class CofactorsOperator(MatrixOperator):
    """The gradient of the determinant."""

    def infer(self, a: TensorSpec) -> list[TensorSpec]:
        side_of(a)
        return [a]

    def forward(self, *inputs: Array) -> list[Array]:
        # The product with the inverse is accurate however near to singular the matrix is, since
        # both factors come from the same LU. Only where it fails is the SVD needed.
        (a,), (cofactors,) = inputs, super().forward(*inputs)
        failed = ~(np.isfinite(cofactors).all((-2, -1)) & cofactors.any((-2, -1)))
        (cofactors[failed],) = on_each_matrix(_cofactors_by_svd, [a[failed]], [a[failed].shape])
        return [cofactors]

    def lapack(self, a: Array) -> Sequence[Any]:
        return [np.linalg.det(a)[:, None, None] * np.linalg.inv(a).mT]

    def adjoint(self, inputs: Symbols, outputs: Symbols, upstream: Upstream) -> Sequence[Symbol]:
        (g,) = upstream
        assert g is not None
        return [CofactorsDerivativeOperator()(*inputs, g)]


def _cofactors_by_svd(a: Array) -> list[Array]:
    """In the singular vectors' bases, each cofactor is the product of the other singular values."""
    u, s, vh = np.linalg.svd(finite(a))
    others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[:, None]).prod(-1)
    return [np.linalg.det(u @ vh)[:, None, None] * (u * others[:, None]) @ vh]


class CofactorsDerivativeOperator(Composite):
    """The mixed derivative of the cofactors of `a` along k `directions`, in float64.

    Against one more direction it is the (k + 1)th derivative of the determinant, which is symmetric
    in all of them. So this operator is its own gradient.

    It works in the bases of the singular vectors, where `a` is diagonal, with a formula that
    divides by that diagonal. A determinant is affine in each diagonal element, so it is the mean of
    its values with that element moved up and moved down. The k + 1 smallest are moved away from 0
    in this way. If still another is 0, so is the result.
    """

    def infer(self, a: TensorSpec, *directions: TensorSpec) -> list[TensorSpec]:
        return [a]

    def compose(self, a: Symbol, *directions: Symbol) -> list[Symbol]:
        u, s, vh = SVDOperator(vectors=True)(a)
        moved = len(directions) + 1
        from_end = positions(s, s.ndim - 1, s.ndim)[::-1]
        step = 2 * where(from_end <= moved, s, 0).max(-1, keepdims=True, initial=0)
        table = np.array([(*ways, 0.0) for ways in itertools.product((-1, 1), repeat=moved)])
        ways = GatherOperator(1)(table, MinConstantOperator(moved)(from_end))
        diagonals = s[..., None, :] + ways * where(step == 0, 1, step)[..., None]

        divisors = where(diagonals == 0, 1, diagonals)[..., None]
        quotients = [(u.mT @ g @ vh.mT)[..., None, :, :] / divisors for g in directions]
        terms = _adjugate_derivative(quotients).mT / divisors * diagonals.prod(-1)[..., None, None]
        return [DetOperator()(u @ vh)[..., None, None] * (u @ terms.mean(-3) @ vh)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (a, *directions), derivative = inputs, CofactorsDerivativeOperator()
        for_directions = [
            derivative(a, *directions[:index], *directions[index + 1 :], *upstream)
            for index in range(len(directions))
        ]
        return [derivative(*inputs, *upstream), *for_directions]


def _adjugate_derivative(directions: Sequence[Symbol]) -> Symbol:
    """The mixed derivative of the adjugate at the identity, by Faddeev and LeVerrier's recurrence.

    It follows from differentiating A adj(A) = det(A) I along each subset of the directions.
    """
    identity = identity_like(directions[0])

    @functools.cache
    def along(subset: frozenset[int]) -> Symbol:
        products = [
            directions[i] @ along(subset - {i}) if len(subset) > 1 else directions[i]
            for i in sorted(subset)
        ]
        of_determinant = (products[0] * identity).sum((-2, -1), keepdims=True)
        return functools.reduce(
            lambda total, each: total - each, products, of_determinant * identity
        )

    return along(frozenset(range(len(directions))))
