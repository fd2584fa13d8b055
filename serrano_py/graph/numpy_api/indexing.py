"""Picking elements by their indices or by a condition."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from serrano_py.core.dtypes import BOOL, INT64
from serrano_py.core.errors import InputError
from serrano_py.graph.numpy_api.operands import (
    Operand,
    check_rank,
    common,
    length,
    lift,
    listed,
    on_axis,
    smaller,
    steps,
    where,
)
from serrano_py.graph.numpy_api.shapes import broadcast_arrays, moveaxis
from serrano_py.graph.numpy_api.table import implements
from serrano_py.operators.indexing import (
    CheckedClassOperator,
    GatherOperator,
    NonZeroOperator,
    ScatterAddOperator,
    flat_index,
    positions,
)

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


@implements(np.take)
def take(
    a: Symbol,
    indices: Symbol,
    axis: int | None = None,
    out: None = None,
    mode: Literal["raise", "wrap", "clip"] = "raise",
) -> Symbol:
    a, axis = on_axis(a, axis)
    if indices.dtype == BOOL or indices.spec.size == 0:  # an empty list is one of floats
        indices = indices.astype(INT64)
    if mode == "wrap":
        indices = indices % length(a, axis)
    elif mode == "clip":
        indices = indices.clip(0, length(a, axis) - 1)
    return GatherOperator(axis)(a, indices)


@implements(np.take_along_axis)
def take_along_axis(arr: Symbol, indices: Symbol, axis: int | None = -1) -> Symbol:
    arr, axis = on_axis(arr, axis)
    if indices.ndim != arr.ndim or indices.dtype.kind not in "iu":
        raise InputError(f"cannot index {arr.shape} by {indices.dtype} {indices.shape}.")
    coordinates = [
        indices if each == axis else positions(arr, each, arr.ndim) for each in range(arr.ndim)
    ]
    return GatherOperator()(arr.reshape(-1), flat_index(coordinates, arr.lengths))


@implements(np.choose)
def choose(a: Symbol, choices: Sequence[Operand], out: None = None) -> Symbol:
    options = common(*choices, like=a)
    which, *options = broadcast_arrays(CheckedClassOperator(len(options), "choice")(a), *options)
    return take_along_axis(lift(a.graph, options), which[None], 0)[0]


@implements(np.diagonal)
def diagonal(a: Symbol, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Symbol:
    block = moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    places = steps(a, smaller(length(block, -2), length(block, -1)))
    return block[..., places, places]


@implements(np.linalg.diagonal)
def diagonal_of_matrices(x: Symbol, *, offset: int = 0) -> Symbol:
    return diagonal(x, offset, -2, -1)


@implements(np.argwhere)
def argwhere(a: Symbol) -> Symbol:
    return NonZeroOperator()(a).T


@implements(np.nonzero)
def nonzero(a: Symbol) -> tuple[Symbol, ...]:
    check_rank(a, 1)
    return tuple(NonZeroOperator()(a))


@implements(np.flatnonzero)
def flatnonzero(a: Symbol) -> Symbol:
    return nonzero(a.reshape(-1))[0]


@implements(np.where)
def where_or_nonzero(condition: Symbol, x: Operand = None, y: Operand = None) -> Any:
    if x is None and y is None:
        return nonzero(condition)
    if x is None or y is None:
        raise InputError("takes both x and y, or neither.")
    return where(condition, x, y)


@implements(np.compress)
def compress(condition: Symbol, a: Symbol, axis: int | None = None, out: None = None) -> Symbol:
    check_rank(condition, 1, 1)
    return take(a, flatnonzero(condition), axis)


@implements(np.extract)
def extract(condition: Symbol, arr: Symbol) -> Symbol:
    return take(arr, flatnonzero(condition))


@implements(np.delete)
def delete(arr: Symbol, obj: Any, axis: int | None = None) -> Symbol:
    arr, axis = on_axis(arr, axis)
    places = steps(arr, length(arr, axis))
    dropped = places[obj].reshape(-1)
    is_dropped = ScatterAddOperator(places.lengths)(dropped + 1, dropped) > 0
    return compress(~is_dropped, arr, axis)


@implements(np.unravel_index)
def unravel_index(indices: Symbol, shape: Any) -> tuple[Symbol, ...]:
    lengths = listed(shape)
    flat = CheckedClassOperator(math.prod(lengths), "index")(indices)
    return tuple(flat // math.prod(lengths[axis + 1 :]) % n for axis, n in enumerate(lengths))
