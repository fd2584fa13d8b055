"""Joining, splitting and repeating."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.dtypes import BOOL
from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced, number
from serrano_py.numpy_api.arguments import as_indices, converted, in_one_type, whole
from serrano_py.numpy_api.indexing import between, flatnonzero, known_cuts
from serrano_py.numpy_api.operands import (
    Operand,
    along,
    check_rank,
    fixed_length,
    holds_symbols,
    is_single,
    larger,
    length,
    lift,
    listed,
    on_axis,
    require,
    resized,
    smaller,
    spread,
    steps,
    where,
)
from serrano_py.numpy_api.shapes import atleast_3d, moveaxis, with_rank
from serrano_py.numpy_api.sorting import searchsorted
from serrano_py.numpy_api.table import implements
from serrano_py.operators import joining
from serrano_py.operators.indexing import CheckedClassOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def _joinable(arrays: Sequence[Operand], dtype: Any) -> list[Symbol]:
    if not holds_symbols(*arrays):
        raise InputError("needs at least one array.")
    return in_one_type(arrays, dtype, "same_kind")


@implements(np.concatenate)
def concatenate(
    arrays: Sequence[Operand], axis: int | None = 0, out: None = None, *, dtype: Any = None
) -> Symbol:
    parts = [on_axis(x, axis)[0] for x in _joinable(list(arrays), dtype)]
    return joining.ConcatOperator(axis or 0)(*parts)


@implements(np.stack)
def stack(
    arrays: Sequence[Symbol], axis: int = 0, out: None = None, *, dtype: Any = None
) -> Symbol:
    return joining.StackOperator(axis)(*_joinable(arrays, dtype))


@implements(np.vstack)
def vstack(tup: Sequence[Symbol], *, dtype: Any = None) -> Symbol:
    return concatenate([with_rank(x, 2) for x in tup], dtype=dtype)


@implements(np.hstack)
def hstack(tup: Sequence[Symbol], *, dtype: Any = None) -> Symbol:
    return concatenate([with_rank(x, 1) for x in tup], int(tup[0].ndim > 1), dtype=dtype)


@implements(np.dstack)
def dstack(tup: Sequence[Symbol]) -> Symbol:
    return concatenate([atleast_3d(x) for x in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Sequence[Symbol]) -> Symbol:
    return concatenate([x if x.ndim > 1 else with_rank(x, 2).T for x in tup], 1)


@implements(np.block, takes_complex=True)
def block(arrays: Any) -> Any:
    """The innermost lists are joined along the last axis, the next along the one before."""
    depth, level = 0, [arrays]
    while any(are_lists := [isinstance(each, list | tuple) for each in level]):
        if not all(are_lists) or not all(type(each) is list and each for each in level):
            raise InputError("takes lists that are nested to one depth, and none is empty.")
        depth, level = depth + 1, [item for each in level for item in each]
    rank = max(depth, *map(np.ndim, level))

    def joined(nest: Any, axes: int) -> Any:
        if not axes:
            x: Any = nest if isinstance(nest, Traced) else np.asarray(nest)
            return x[(None,) * (rank - x.ndim)]
        return np.concatenate([joined(each, axes - 1) for each in nest], -axes)

    return joined(arrays, depth)


@implements(np.append)
def append(arr: Symbol, values: Symbol, axis: int | None = None) -> Symbol:
    return concatenate([arr, values], axis)


@implements(np.insert)
def insert(arr: Symbol, obj: Any, values: Operand, axis: int | None = None) -> Symbol:
    arr, axis = on_axis(arr, axis)
    size = length(arr, axis)
    obj = steps(arr, size)[obj] if isinstance(obj, slice) else lift(arr.graph, obj)
    check_rank(obj, int(obj.dtype == BOOL), 1)
    obj = flatnonzero(obj) if obj.dtype == BOOL else as_indices(obj, "obj")
    new = with_rank(converted(arr.graph, values, arr.dtype), arr.ndim)
    new = spread(moveaxis(new, 0, axis) if obj.ndim == 0 else new, resized(arr, axis, obj.size))
    if cuts := known_cuts(obj, size):
        first, *others = between(arr, axis, cuts, 0)
        pairs = zip(array_split(new, len(cuts), axis), others, strict=True)
        return concatenate([first, *itertools.chain(*pairs)], axis)
    before = CheckedClassOperator(size + 1, "index")(where(obj < 0, obj + size, obj))
    # The sort is stable, so a new element stays ahead of the old one with the same index.
    keys = concatenate([spread(before, [length(new, axis)]), steps(arr, size)])
    return along(concatenate([new, arr], axis), axis, keys.argsort())


@implements(np.unstack)
def unstack(x: Symbol, *, axis: int = 0) -> tuple[Symbol, ...]:
    return tuple(along(x, axis, index) for index in range(fixed_length(x, axis)))


@implements(np.array_split)
def array_split(ary: Symbol, indices_or_sections: Any, axis: int = 0) -> list[Symbol]:
    cuts = indices_or_sections
    if parts := _sections(indices_or_sections):
        each, spare = divmod(length(ary, axis), parts)
        cuts = [part * each + smaller(part, spare) for part in range(1, parts)]
    return [along(ary, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


@implements(np.split)
def split(ary: Symbol, indices_or_sections: Any, axis: int = 0) -> list[Symbol]:
    if not (parts := _sections(indices_or_sections)):
        return array_split(ary, indices_or_sections, axis)
    sizes = [length(ary, axis) // parts] * parts
    return list(ary.record(joining.SplitOperator(axis, sizes), [ary]))


def _sections(indices_or_sections: Any) -> int | None:
    """How many equal parts are asked for, or None if it gives the indices to cut at."""
    if not is_single(count := indices_or_sections):
        return None
    if isinstance(count, Traced) or number(count, "sections") < 1 or count % 1:
        raise InputError(f"the number of sections is a positive int, not {count!r}.")
    return int(count)


@implements(np.vsplit)
def vsplit(ary: Symbol, indices_or_sections: Any) -> list[Symbol]:
    check_rank(ary, 2)
    return split(ary, indices_or_sections, 0)


@implements(np.hsplit)
def hsplit(ary: Symbol, indices_or_sections: Any) -> list[Symbol]:
    return split(ary, indices_or_sections, int(ary.ndim > 1))


@implements(np.tile)
def tile(A: Symbol, reps: Any) -> Symbol:
    counts = [whole(each, "reps") for each in listed(reps)]
    x = with_rank(A, len(counts))
    return joining.TileOperator([*[1] * (x.ndim - len(counts)), *counts])(x)


@implements(np.resize)
def resize(a: Symbol, new_shape: Any) -> Symbol:
    """The elements start again when they run out. With none, the result is zeros."""
    lengths = [whole(each, "new_shape") for each in listed(new_shape)]
    padded = concatenate([a.reshape(-1), np.zeros(1, a.dtype)])
    for each in lengths:
        padded = require(padded, each >= 0, "a length cannot be negative.")
    return padded[steps(a, math.prod(lengths)) % larger(a.size, 1)].reshape(lengths)


@implements(np.repeat)
def repeat(a: Symbol, repeats: Symbol, axis: int | None = None) -> Symbol:
    a, axis = on_axis(a, axis)
    size, counts = length(a, axis), as_indices(repeats, "repeats")
    check_rank(counts, 0, 1)
    if counts.ndim == 0:
        copies = spread(a.reshape(resized(a, axis, size, 1)), resized(a, axis, size, counts))
        return copies.reshape(resized(a, axis, size * counts))
    counts = spread(counts, [size]).reshape(size)
    total = counts.sum()
    counts = CheckedClassOperator(larger(total, 0) + 1, "count")(counts)
    return along(a, axis, searchsorted(counts.cumsum(), steps(a, total), "right"))
