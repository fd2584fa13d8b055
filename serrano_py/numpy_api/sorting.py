"""Sorting, searching in what is sorted, and sets. Every sort is stable, and puts NaN last."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from serrano_py.core.dtypes import INT64, is_float, is_integer, promoted, widened
from serrano_py.core.errors import InputError
from serrano_py.numpy_api.arguments import as_indices, require_shape
from serrano_py.numpy_api.indexing import flatnonzero, take_along_axis
from serrano_py.numpy_api.operands import (
    along,
    axis_of,
    check_rank,
    common,
    length,
    lift,
    on_axis,
    require,
    steps,
    where,
)
from serrano_py.numpy_api.table import implements
from serrano_py.operators import ranking
from serrano_py.operators.arithmetic import CastOperator
from serrano_py.operators.composite import widen
from serrano_py.operators.indexing import CheckedClassOperator, ScatterAddOperator
from serrano_py.operators.joining import ConcatOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


Kind = Literal[None, "quicksort", "mergesort", "heapsort", "stable"]


def _sorted(x: Symbol, axis: int | None) -> Sequence[Symbol]:
    """The elements in order, and where each came from."""
    x, axis = on_axis(x, axis)
    return x.record(ranking.TopKOperator(length(x, axis), axis, largest=False), [x])


def _check_kind(kind: Kind, stable: bool | None) -> None:
    if kind is not None and stable is not None:
        raise InputError("takes either kind or stable, not both.")


@implements(np.sort)
def sort(
    a: Symbol, axis: int | None = -1, kind: Kind = None, *, stable: bool | None = None
) -> Symbol:
    _check_kind(kind, stable)
    return _sorted(a, axis)[0]


@implements(np.argsort)
def argsort(
    a: Symbol, axis: int | None = -1, kind: Kind = None, *, stable: bool | None = None
) -> Symbol:
    _check_kind(kind, stable)
    return _sorted(a if a.ndim else a[None], axis)[1]


def _partitioned(a: Symbol, kth: Symbol, axis: int | None) -> Sequence[Symbol]:
    """A sorted array is partitioned at every index, so `kth` only has to be in range."""
    check_rank(kth, 0, 1)
    a, axis = on_axis(a, axis)
    kth, size = as_indices(kth, "kth", "iu"), length(a, axis)
    is_inside = (-size <= kth) & (kth < size) | (a.size == 0)
    return _sorted(require(a, is_inside, f"kth is out of range for axis {axis}."), axis)


@implements(np.partition)
def partition(a: Symbol, kth: Symbol, axis: int | None = -1) -> Symbol:
    return _partitioned(a, kth, axis)[0]


@implements(np.argpartition)
def argpartition(a: Symbol, kth: Symbol, axis: int | None = -1) -> Symbol:
    return _partitioned(a, kth, axis)[1]


@implements(np.lexsort)
def lexsort(keys: Sequence[Symbol], axis: int = -1) -> Symbol:
    """A stable sort by each key in turn, so the last key decides first."""
    if not keys:
        raise InputError("needs at least one key.")
    first, *others = keys
    order = _sorted(first, axis_of(first, axis))[1]
    for other in others:
        key = require_shape(other, first.lengths, "the keys of np.lexsort must have one shape.")
        order = take_along_axis(order, argsort(take_along_axis(key, order, axis), axis), axis)
    return order


def _unsorted(values: Symbol, order: Symbol) -> Symbol:
    """Each of `values` at the index that `order` took it from."""
    return ScatterAddOperator(order.lengths)(values, order)


@implements(np.searchsorted)
def searchsorted(
    a: Symbol, v: Symbol, side: Literal["left", "right"] = "left", sorter: Symbol | None = None
) -> Symbol:
    check_rank(a, 1, 1)
    if sorter is not None:
        sorter = require_shape(sorter, a.lengths, "the sorter needs one index for each element.")
        a = a[CheckedClassOperator(a.size, "sorter's index")(as_indices(sorter, "sorter", "iu"))]
    return ranking.SearchSortedOperator(side == "right")(*_comparable(a, v))


def _comparable(*operands: Symbol) -> list[Symbol]:
    # A cast rounds a narrow float that a plan holds in float32, so it is ranked as it is stored.
    return common(
        *(x if widened(x.dtype) == x.dtype else CastOperator(x.dtype)(x) for x in operands)
    )


@implements(np.digitize)
def digitize(x: Symbol, bins: Symbol, right: bool = False) -> Symbol:
    check_rank(bins, 1, 1)
    indices = searchsorted(sort(bins), x, "left" if right else "right")
    earlier, later = bins[:-1], bins[1:]
    # NaN sorts last, so two or more bins that begin with it are falling.
    falls = (later < earlier).any() | (earlier[:1] != earlier[:1]).any()
    indices = require(indices, ~falls | ~(later > earlier), "the bins must only rise or only fall.")
    return where(falls, bins.size - indices, indices)


@implements(np.isin)
def isin(
    element: Symbol, test_elements: Symbol, assume_unique: bool = False, invert: bool = False
) -> Symbol:
    known, can_match = test_elements.reshape(-1), element.graph.constant(True)
    dtypes = element.dtype, known.dtype
    if all(map(is_integer, dtypes)) and is_float(promoted(*dtypes)):
        # Uint64 beside a signed type would be rounded to float64. What the two can share is in
        # the range of int64, and there the cast keeps all else negative.
        element, known = element.astype(INT64), known.astype(INT64)
        can_match = element >= 0
    known, element = _comparable(known, element)
    ordered = sort(known)
    places = searchsorted(ordered, element)
    # One more element gives the place beyond the end something to read.
    candidates = ConcatOperator()(ordered, element.graph.constant(np.zeros(1, ordered.dtype)))
    found: Symbol = (candidates[places] == element) & (places < known.size)
    return (found & can_match) ^ bool(invert)


class UniqueAll(NamedTuple):
    values: Symbol
    indices: Symbol
    inverse_indices: Symbol
    counts: Symbol


class UniqueCounts(NamedTuple):
    values: Symbol
    counts: Symbol


class UniqueInverse(NamedTuple):
    values: Symbol
    inverse_indices: Symbol


def _distinct(x: Symbol, equal_nan: bool) -> UniqueAll:
    values, order = _sorted(x, None)
    previous = ConcatOperator()(values[:1], values[:-1]).reshape(values.lengths)
    is_new = (values != previous) & (previous == previous) if equal_nan else values != previous
    is_new = is_new | (steps(x, x.size) == 0)
    starts = flatnonzero(is_new)
    groups = is_new.cumsum() - 1
    ends = ConcatOperator()(starts, lift(x.graph, x.size).reshape(1))[1:]
    counts = ends.reshape(starts.lengths) - starts
    return UniqueAll(
        values[starts], order[starts], _unsorted(groups, order).reshape(x.lengths), counts
    )


def _distinct_slices(x: Symbol, axis: int) -> UniqueAll:
    keys = widen(x) if is_float(x.dtype) else x.astype(INT64)
    if x.dtype == np.uint64:
        keys = keys ^ np.iinfo(INT64).min  # or the upper half, now negative, would come first
    _, first, inverse, counts = x.record(ranking.UniqueOperator(axis, sorted=True), [keys])
    return UniqueAll(along(x, axis, first), first, inverse, counts)


@implements(np.unique)
def unique(
    ar: Symbol,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    if axis is None or (ar.ndim == 1 and axis in (0, -1)):
        found = _distinct(ar, equal_nan)
    else:
        found = _distinct_slices(ar, axis)
    wanted = tuple(itertools.compress(found, [True, return_index, return_inverse, return_counts]))
    return wanted if len(wanted) > 1 else found.values


@implements(np.unique_all)
def unique_all(x: Symbol) -> UniqueAll:
    return _distinct(x, equal_nan=False)


@implements(np.unique_counts)
def unique_counts(x: Symbol) -> UniqueCounts:
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


@implements(np.unique_inverse)
def unique_inverse(x: Symbol) -> UniqueInverse:
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


@implements(np.unique_values)
def unique_values(x: Symbol) -> Symbol:
    return unique_all(x).values


@implements(np.union1d)
def union1d(ar1: Symbol, ar2: Symbol) -> Symbol:
    return _distinct(ConcatOperator()(*common(ar1.reshape(-1), ar2.reshape(-1))), True).values


@implements(np.setdiff1d)
def setdiff1d(ar1: Symbol, ar2: Symbol) -> Symbol:
    values = _distinct(ar1, equal_nan=True).values
    return values[isin(values, ar2, invert=True)]


@implements(np.intersect1d)
def intersect1d(ar1: Symbol, ar2: Symbol) -> Symbol:
    values = unique_values(common(ar1, ar2)[0])
    return values[isin(values, ar2)]
