"""Picking elements by their indices or by a condition."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from serrano_py.core.dtypes import BOOL
from serrano_py.core.errors import InputError
from serrano_py.numpy_api.arguments import as_indices, whole
from serrano_py.numpy_api.operands import (
    Length,
    Operand,
    along,
    check_rank,
    common,
    larger,
    length,
    lift,
    listed,
    on_axis,
    require,
    smaller,
    steps,
    where,
)
from serrano_py.numpy_api.shapes import broadcast_arrays, moveaxis, with_rank
from serrano_py.numpy_api.subscripts import flat_indices
from serrano_py.numpy_api.table import implements
from serrano_py.operators.indexing import (
    CheckedClassOperator,
    GatherOperator,
    NonZeroOperator,
    ScatterAddOperator,
    flat_index,
    positions,
)
from serrano_py.operators.joining import ConcatOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

_MOST_CUTS = 8


@implements(np.take)
def take(
    a: Symbol,
    indices: Symbol,
    axis: int | None = None,
    out: None = None,
    mode: Literal["raise", "wrap", "clip"] = "raise",
) -> Symbol:
    a, axis = on_axis(a, axis)
    if mode != "raise" or indices.dtype.kind not in "iu":
        indices = as_indices(indices, "indices")
    if mode == "wrap":
        indices = indices % larger(length(a, axis), 1)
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
def choose(a: Symbol, choices: Operand, out: None = None) -> Symbol:
    if isinstance(choices, list | tuple) and choices:
        choices = broadcast_arrays(*common(*choices, like=a))
    options = lift(a.graph, choices)
    which = CheckedClassOperator(length(options, 0), "choice")(as_indices(a, "a"))
    # Each choice broadcasts against `a`, so the axes that it lacks go after the first.
    options = options[(slice(None), *[None] * (a.ndim + 1 - options.ndim))]
    return take_along_axis(options, with_rank(which, options.ndim), 0)[0]


@implements(np.diagonal)
def diagonal(a: Symbol, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Symbol:
    offset = whole(offset, "offset")
    block = moveaxis(a, (axis1, axis2), (-2, -1))[..., larger(-offset, 0) :, larger(offset, 0) :]
    indices = steps(a, smaller(length(block, -2), length(block, -1)))
    return block[..., indices, indices]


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
    return flat_indices(a)


@implements(np.where)
def where_or_nonzero(condition: Symbol, x: Operand = None, y: Operand = None) -> Any:
    if x is None and y is None:
        return nonzero(condition)
    if x is None or y is None:
        raise InputError("takes both x and y, or neither.")
    return where(condition, *common(x, y, like=condition))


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
    indices = steps(arr, length(arr, axis))
    if not isinstance(obj, slice) and (obj := lift(arr.graph, obj)).dtype != BOOL:
        obj = as_indices(obj, "obj")
        if cuts := known_cuts(obj, length(arr, axis)):
            return ConcatOperator(axis)(*between(arr, axis, cuts, 1))
    dropped = indices[obj].reshape(-1)
    is_dropped = ScatterAddOperator(indices.lengths)(dropped + 1, dropped) > 0
    return compress(~is_dropped, arr, axis)


def known_cuts(indices: Symbol, size: Length) -> list[Length]:
    """The `indices` from the front, if they are a few rising constants, so that slices will do."""
    if indices.known is None or indices.known.dtype == object or indices.size > _MOST_CUTS:
        return []
    cuts = indices.known.ravel().tolist()
    is_rising = all(a < b and (a < 0) == (b < 0) for a, b in itertools.pairwise(cuts))
    return [cut + size if cut < 0 else cut for cut in cuts] if is_rising else []


def between(x: Symbol, axis: int, cuts: list[Length], width: int) -> list[Symbol]:
    """What is left of `x` around the `cuts`, each of which takes `width` elements out."""
    is_inside = (cuts[0] >= 0) & (cuts[-1] + width <= length(x, axis))
    x = require(x, is_inside, "an index is out of range.")
    starts = [0, *(cut + width for cut in cuts)]
    return [along(x, axis, slice(*ends)) for ends in zip(starts, [*cuts, None], strict=True)]


@implements(np.unravel_index)
def unravel_index(indices: Symbol, shape: Any) -> tuple[Symbol, ...]:
    lengths = [whole(each, "shape") for each in listed(shape)]
    flat = CheckedClassOperator(math.prod(lengths), "index")(as_indices(indices, "indices"))
    for each in lengths:
        flat = require(flat, each >= 0, "the shape has a negative length.")
    return tuple(flat // math.prod(lengths[axis + 1 :]) % n for axis, n in enumerate(lengths))
