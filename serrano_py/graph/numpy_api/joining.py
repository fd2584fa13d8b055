"""Joining, splitting, repeating and padding."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced, integer
from serrano_py.graph.lengths import is_number
from serrano_py.graph.numpy_api.operands import (
    Length,
    Operand,
    along,
    cast,
    check_rank,
    common,
    fixed_length,
    larger,
    length,
    lift,
    listed,
    on_axis,
    resized,
    smaller,
    spread,
    steps,
    where,
)
from serrano_py.graph.numpy_api.shapes import atleast_3d, moveaxis, with_rank
from serrano_py.graph.numpy_api.sorting import searchsorted
from serrano_py.graph.numpy_api.table import implements
from serrano_py.operators import joining
from serrano_py.operators.indexing import CheckedClassOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def _joinable(arrays: Sequence[Symbol], dtype: Any) -> list[Symbol]:
    if not arrays:
        raise InputError("needs at least one array.")
    return common(*(cast(x, dtype) for x in arrays))


@implements(np.concatenate)
def concatenate(
    arrays: Sequence[Symbol], axis: int | None = 0, out: None = None, *, dtype: Any = None
) -> Symbol:
    parts = [on_axis(x, axis)[0] for x in _joinable(arrays, dtype)]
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


@implements(np.append)
def append(arr: Symbol, values: Symbol, axis: int | None = None) -> Symbol:
    return concatenate([arr, values], axis)


@implements(np.insert)
def insert(arr: Symbol, obj: Symbol, values: Symbol, axis: int | None = None) -> Symbol:
    arr, axis = on_axis(arr, axis)
    check_rank(obj, 0, 1)
    size, new = length(arr, axis), with_rank(values.astype(arr.dtype), arr.ndim)
    new = spread(moveaxis(new, 0, axis) if obj.ndim == 0 else new, resized(arr, axis, obj.size))
    before = CheckedClassOperator(size + 1, "index")(where(obj < 0, obj + size, obj))
    # The sort is stable, so what is new stays ahead of the element whose place it was given.
    places = concatenate([spread(before, [length(new, axis)]), steps(arr, size)])
    return along(concatenate([new, arr], axis), axis, places.argsort())


@implements(np.unstack)
def unstack(x: Symbol, *, axis: int = 0) -> tuple[Symbol, ...]:
    return tuple(along(x, axis, index) for index in range(fixed_length(x, axis)))


@implements(np.array_split)
def array_split(ary: Symbol, indices_or_sections: Any, axis: int = 0) -> list[Symbol]:
    cuts = indices_or_sections
    if _is_count(cuts):
        each, spare = divmod(length(ary, axis), cuts)
        cuts = [part * each + smaller(part, spare) for part in range(1, cuts)]
    return [along(ary, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


@implements(np.split)
def split(ary: Symbol, indices_or_sections: Any, axis: int = 0) -> list[Symbol]:
    if not _is_count(parts := indices_or_sections):
        return array_split(ary, indices_or_sections, axis)
    sizes = [length(ary, axis) // parts] * parts
    return list(ary.record(joining.SplitOperator(axis, sizes), [ary]))


def _is_count(indices_or_sections: Any) -> bool:
    is_count = isinstance(indices_or_sections, int | np.integer) or is_number(indices_or_sections)
    if is_count and not (
        isinstance(indices_or_sections, int | np.integer) and indices_or_sections > 0
    ):
        raise InputError(f"the number of sections is a positive int, not {indices_or_sections!r}.")
    return is_count


@implements(np.vsplit)
def vsplit(ary: Symbol, indices_or_sections: Any) -> list[Symbol]:
    check_rank(ary, 2)
    return split(ary, indices_or_sections, 0)


@implements(np.hsplit)
def hsplit(ary: Symbol, indices_or_sections: Any) -> list[Symbol]:
    return split(ary, indices_or_sections, int(ary.ndim > 1))


@implements(np.tile)
def tile(A: Symbol, reps: Any) -> Symbol:
    counts = listed(reps)
    x = with_rank(A, len(counts))
    return joining.TileOperator([*[1] * (x.ndim - len(counts)), *counts])(x)


@implements(np.repeat)
def repeat(a: Symbol, repeats: Operand, axis: int | None = None) -> Symbol:
    a, axis = on_axis(a, axis)
    size, counts = length(a, axis), lift(a.graph, repeats)
    check_rank(counts, 0, 1)
    if counts.dtype.kind not in "iub":
        raise InputError(f"repeats must be integers, not {counts.dtype}.")
    if counts.ndim == 0:
        copies = spread(a.reshape(resized(a, axis, size, 1)), resized(a, axis, size, counts))
        return copies.reshape(resized(a, axis, size * counts))
    counts = spread(counts, [size]).reshape(size).astype(INT64)
    total = counts.sum()
    counts = CheckedClassOperator(larger(total, 0) + 1, "count")(counts)
    return along(a, axis, searchsorted(counts.cumsum(), steps(a, total), "right"))


#: For each place on a padded axis, the one of `size` that it copies.
_SOURCES: dict[str, Callable[[Any, Length], Any]] = {
    "edge": lambda place, size: smaller(larger(place, 0), size - 1),
    "wrap": lambda place, size: place % larger(size, 1),
    "reflect": lambda place, size: size - 1 - abs(place % larger(2 * size - 2, 1) - (size - 1)),
    "symmetric": lambda place, size: smaller(
        place % larger(2 * size, 1), (-1 - place) % larger(2 * size, 1)
    ),
}


@implements(np.pad)
def pad(
    array: Symbol,
    pad_width: Any,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: Any = 0,
) -> Symbol:
    widths, values = _pairs(pad_width, array.ndim), _pairs(constant_values, array.ndim)
    for axis, (before, after) in enumerate(widths):
        numbers = [integer(x, "pad_width") for x in (before, after) if not isinstance(x, Traced)]
        if min(numbers, default=0) < 0:
            raise InputError(f"pad_width cannot be negative, as in {pad_width}.")
        if numbers == [0, 0]:
            continue
        if mode == "constant":
            first, last = (
                spread(lift(array.graph, value).astype(array.dtype), resized(array, axis, width))
                for value, width in zip(values[axis], (before, after), strict=True)
            )
            array = concatenate([first, array, last], axis)
        else:
            size = length(array, axis)
            places = steps(array, before + size + after) - before
            array = along(array, axis, _SOURCES[mode](places, size))
    return array


def _pairs(value: Any, rank: int) -> list[list[Any]]:
    """What is before and after each axis, from one for all, one pair for all, or one for each."""
    items = listed(value)
    pairs = [items] if listed(items[0])[0] is items[0] else [listed(item) for item in items]
    if len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise InputError(f"{value} is not a (before, after) for each of {rank} axes.")
    return [[pair[0], pair[-1]] for pair in pairs] * (rank // len(pairs))
