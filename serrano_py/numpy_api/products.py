"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.assumptions import all_fit, fits
from serrano_py.core.errors import InputError
from serrano_py.numpy_api.arguments import in_one_type, require_shape, whole
from serrano_py.numpy_api.indexing import diagonal
from serrano_py.numpy_api.joining import stack
from serrano_py.numpy_api.operands import (
    Operand,
    along,
    axes_of,
    axis_of,
    check_rank,
    common,
    graph_among,
    is_single,
    length,
    lift,
    resized,
)
from serrano_py.numpy_api.shapes import moveaxis, with_rank
from serrano_py.numpy_api.table import implements
from serrano_py.operators.einsum import EinsumOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def _times(a: Symbol, b: Symbol) -> Symbol:
    a, b = common(a, b)
    return a * b


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Symbol, b: Symbol, axes: Any = 2) -> Symbol:
    if is_single(axes):
        axes = range(-whole(axes, "axes"), 0), range(axes)
    if len(axes) != 2:
        raise InputError(f"axes is a count, or a pair with the axes of each array, not {axes}.")
    left, right = axes_of(a, axes[0]), axes_of(b, axes[1])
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
    a = require_shape(a, [*rows, *inner], "the axes that np.tensordot sums differ in length.")
    y = a.reshape(math.prod(rows), depth) @ b.reshape(depth, math.prod(columns))
    return y.reshape([*rows, *columns])


@implements(np.dot)
def dot(a: Symbol, b: Symbol, out: None = None) -> Symbol:
    return tensordot(a, b, (-1, -min(b.ndim, 2))) if a.ndim and b.ndim else _times(a, b)


@implements(np.inner)
def inner(a: Symbol, b: Symbol) -> Symbol:
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else _times(a, b)


@implements(np.vdot)
def vdot(a: Symbol, b: Symbol) -> Symbol:
    return a.reshape(-1) @ b.reshape(-1)


@implements(np.outer)
def outer(a: Symbol, b: Symbol, out: None = None) -> Symbol:
    return _times(a.reshape(-1)[:, None], b.reshape(-1))


@implements(np.linalg.outer)
def outer_of_vectors(x1: Symbol, x2: Symbol) -> Symbol:
    check_rank(x1, 1, 1)
    check_rank(x2, 1, 1)
    return outer(x1, x2)


@implements(np.linalg.matmul)
def matmul(x1: Symbol, x2: Symbol) -> Symbol:
    return x1 @ x2


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Symbol, x2: Symbol, *, axis: int = -1, keepdims: bool = False) -> Symbol:
    x1, x2 = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    problem = "the vectors of np.vecdot differ in length: that axis does not broadcast."
    terms = _times(x1, require_shape(x2, resized(x2, -1, length(x1, -1)), problem))
    y = terms.sum(-1, terms.dtype, keepdims=keepdims)
    return moveaxis(y, -1, axis) if keepdims else y


@implements(np.einsum)
def einsum(*operands: Operand, dtype: Any = None, optimize: Any = False) -> Symbol:
    if isinstance(operands[0], str):
        equation, arrays = operands[0], operands[1:]
    else:  # each array is followed by the list of its labels, and the result's list may come last
        arrays, result = operands[:-1:2], operands[-1:] * (len(operands) % 2)
        equation = "->".join([",".join(map(_term, operands[1::2])), *map(_term, result)])
    graph = graph_among(operands)
    factors = in_one_type([lift(graph, x) for x in arrays], dtype, "safe")
    y = EinsumOperator(equation)(*factors)
    terms, arrow, wanted = equation.replace(" ", "").partition("->")
    labelled = [len(term.replace("...", "")) for term in terms.split(",")]
    if arrow and "..." not in wanted and labelled != [x.ndim for x in factors] and not optimize:
        raise InputError(f"the result of {equation!r} needs an ellipsis too.")
    return y


def _term(labels: Any) -> str:
    """The subscripts that a list of numbers and ellipses stands for."""
    letters = dict(enumerate(string.ascii_uppercase + string.ascii_lowercase))
    try:
        return "".join("..." if each is ... else letters[each] for each in labels)
    except (KeyError, TypeError):
        raise InputError(f"labels are a list of 0 to 51 and ..., not {labels!r}.") from None


@implements(np.kron)
def kron(a: Symbol, b: Symbol) -> Symbol:
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    blocks = _times(a[(slice(None), None) * a.ndim], b[(None, slice(None)) * b.ndim])
    return blocks.reshape([m * n for m, n in zip(a.lengths, b.lengths, strict=True)])


@implements(np.cross)
def cross(
    a: Symbol, b: Symbol, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Symbol:
    if axis is not None:
        axisa = axisb = axisc = axis
    if not fits(a.spec.dims[axis_of(a, axisa)], 3) or not fits(b.spec.dims[axis_of(b, axisb)], 3):
        raise InputError(f"takes vectors of length 3, which {a.shape} and {b.shape} do not hold.")
    u, v = (
        [along(x.reshape(resized(x, each, 3)), each, index) for index in range(3)]
        for x, each in zip(common(a, b), (axisa, axisb), strict=True)
    )
    return stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axisc)


@implements(np.linalg.cross)
def cross_on_one_axis(x1: Symbol, x2: Symbol, *, axis: int = -1) -> Symbol:
    return cross(x1, x2, axis=axis)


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
    if len(arrays) < 2:
        raise InputError("needs at least two arrays.")
    if len(arrays) > 2:
        for index, x in enumerate(arrays):
            check_rank(x, 1 if index in (0, len(arrays) - 1) else 2, 2)
    return functools.reduce(dot, arrays)
