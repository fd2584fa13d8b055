"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.assumptions import all_fit, fits
from serrano_py.core.errors import InputError
from serrano_py.graph.numpy_api.indexing import diagonal
from serrano_py.graph.numpy_api.joining import stack
from serrano_py.graph.numpy_api.operands import (
    along,
    axes_of,
    axis_of,
    cast,
    common,
    length,
    resized,
)
from serrano_py.graph.numpy_api.shapes import moveaxis, with_rank
from serrano_py.graph.numpy_api.table import implements
from serrano_py.operators.einsum import EinsumOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Symbol, b: Symbol, axes: Any = 2) -> Symbol:
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    left, right = axes_of(a, left), axes_of(b, right)
    if not all_fit([a.spec.dims[axis] for axis in left], [b.spec.dims[axis] for axis in right]):
        raise InputError(f"the axes {left} of {a.shape} do not match {right} of {b.shape}.")
    a, b = moveaxis(a, left, range(-len(left), 0)), moveaxis(b, right, range(len(right)))
    if len(left) == 1 and b.ndim <= 2:
        return a @ b
    rows, inner, columns = (
        a.lengths[: a.ndim - len(left)],
        b.lengths[: len(right)],
        b.lengths[len(right) :],
    )
    depth = math.prod(inner)
    y = a.reshape([*rows, *inner]).reshape(math.prod(rows), depth) @ b.reshape(
        depth, math.prod(columns)
    )
    return y.reshape([*rows, *columns])


@implements(np.dot)
def dot(a: Symbol, b: Symbol, out: None = None) -> Symbol:
    return tensordot(a, b, (-1, -min(b.ndim, 2))) if a.ndim and b.ndim else a * b


@implements(np.inner)
def inner(a: Symbol, b: Symbol) -> Symbol:
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.vdot)
def vdot(a: Symbol, b: Symbol) -> Symbol:
    return a.reshape(-1) @ b.reshape(-1)


@implements(np.outer, np.linalg.outer)
def outer(a: Symbol, b: Symbol, out: None = None) -> Symbol:
    return a.reshape(-1)[:, None] * b.reshape(-1)


@implements(np.linalg.matmul)
def matmul(x1: Symbol, x2: Symbol) -> Symbol:
    return x1 @ x2


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Symbol, x2: Symbol, *, axis: int = -1, keepdims: bool = False) -> Symbol:
    x1, x2 = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    terms = x1 * x2.reshape(resized(x2, -1, length(x1, -1)))  # the summed axis does not broadcast
    y = terms.sum(-1, terms.dtype, keepdims=keepdims)
    return moveaxis(y, -1, axis) if keepdims else y


@implements(np.einsum)
def einsum(subscripts: Any, *operands: Symbol, dtype: Any = None, optimize: Any = False) -> Symbol:
    if not isinstance(subscripts, str):
        raise InputError("on symbols the subscripts are one string, such as 'ij,jk->ik'.")
    return EinsumOperator(subscripts)(*common(*(cast(x, dtype) for x in operands)))


@implements(np.kron)
def kron(a: Symbol, b: Symbol) -> Symbol:
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    blocks = a[(slice(None), None) * a.ndim] * b[(None, slice(None)) * b.ndim]
    return blocks.reshape([m * n for m, n in zip(a.lengths, b.lengths, strict=True)])


@implements(np.cross, np.linalg.cross)
def cross(
    a: Symbol, b: Symbol, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Symbol:
    if axis is not None:
        axisa = axisb = axisc = axis
    if not fits(a.spec.dims[axis_of(a, axisa)], 3) or not fits(b.spec.dims[axis_of(b, axisb)], 3):
        raise InputError(f"takes vectors of length 3, which {a.shape} and {b.shape} do not hold.")
    u, v = (
        [along(x.reshape(resized(x, each, 3)), each, index) for index in range(3)]
        for x, each in ((a, axisa), (b, axisb))
    )
    return stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axisc)


@implements(np.trace)
def trace(
    a: Symbol, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None
) -> Symbol:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@implements(np.linalg.trace)
def trace_of_matrices(x: Symbol, *, offset: int = 0, dtype: Any = None) -> Symbol:
    return trace(x, offset, -2, -1, dtype)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Symbol]) -> Symbol:
    return functools.reduce(dot, arrays)
