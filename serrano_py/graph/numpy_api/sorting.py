"""Sorting, searching in what is sorted, and sets. Every sort is stable, and puts NaN last."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from serrano_py.core.dtypes import INT64, is_float
from serrano_py.graph.numpy_api.indexing import flatnonzero, take_along_axis
from serrano_py.graph.numpy_api.operands import (
    along,
    check_rank,
    common,
    larger,
    length,
    on_axis,
    spread,
    steps,
    where,
)
from serrano_py.graph.numpy_api.table import implements
from serrano_py.operators import ranking
from serrano_py.operators.composite import widen
from serrano_py.operators.indexing import ScatterAddOperator
from serrano_py.operators.joining import ConcatOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


Kind = Literal[None, "quicksort", "mergesort", "heapsort", "stable"]


def _sorted(x: Symbol, axis: int | None) -> Sequence[Symbol]:
    """The elements in order, and where each came from."""
    x, axis = on_axis(x, axis)
    return x.record(ranking.TopKOperator(length(x, axis), axis, largest=False), [x])


@implements(np.sort)
def sort(
    a: Symbol, axis: int | None = -1, kind: Kind = None, *, stable: bool | None = None
) -> Symbol:
    return _sorted(a, axis)[0]


@implements(np.argsort)
def argsort(
    a: Symbol, axis: int | None = -1, kind: Kind = None, *, stable: bool | None = None
) -> Symbol:
    return _sorted(a, axis)[1]


@implements(np.partition)
def partition(a: Symbol, kth: Any, axis: int | None = -1) -> Symbol:
    """What is sorted is partitioned at every place."""
    return sort(a, axis)


@implements(np.argpartition)
def argpartition(a: Symbol, kth: Any, axis: int | None = -1) -> Symbol:
    return argsort(a, axis)


@implements(np.lexsort)
def lexsort(keys: Sequence[Symbol], axis: int = -1) -> Symbol:
    order = argsort(keys[0], axis)
    for key in keys[1:]:
        order = take_along_axis(order, argsort(take_along_axis(key, order, axis), axis), axis)
    return order


def _unsorted(values: Symbol, order: Symbol) -> Symbol:
    """Each of `values` at the place that `order` took it from."""
    return ScatterAddOperator(order.lengths)(values, order)


@implements(np.searchsorted)
def searchsorted(
    a: Symbol, v: Symbol, side: Literal["left", "right"] = "left", sorter: Symbol | None = None
) -> Symbol:
    """Both are sorted as one, and each of `v` counts the elements of `a` that come before it."""
    check_rank(a, 1, 1)
    known, sought = common(a, v.reshape(-1))
    # On a tie the sort keeps the order in which the two are joined.
    if side == "left":
        order = argsort(ConcatOperator()(sought, known))
        counts = _unsorted((order >= v.size).cumsum(), order)[: v.size]
    else:
        order = argsort(ConcatOperator()(known, sought))
        counts = _unsorted((order < a.size).cumsum(), order)[a.size :]
    return counts.reshape(v.lengths)


@implements(np.digitize)
def digitize(x: Symbol, bins: Symbol, right: bool = False) -> Symbol:
    places = searchsorted(bins, x, "left" if right else "right")
    return where((bins[:1] > bins[-1:]).any(), bins.size - places, places)


@implements(np.isin)
def isin(
    element: Symbol, test_elements: Symbol, assume_unique: bool = False, invert: bool = False
) -> Symbol:
    known = test_elements.reshape(-1)
    found = searchsorted(known, element, "right") > searchsorted(known, element, "left")
    return (found & (element == element)) ^ bool(invert)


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
    places = steps(x, x.size)
    previous = values[larger(places - 1, 0)]
    is_new = (values != previous) & (previous == previous) if equal_nan else values != previous
    is_new = is_new | (places == 0)
    starts = flatnonzero(is_new)
    groups = is_new.cumsum() - 1
    counts = ScatterAddOperator(starts.lengths)(spread(x.graph.constant(1), groups.lengths), groups)
    return UniqueAll(
        values[starts], order[starts], _unsorted(groups, order).reshape(x.lengths), counts
    )


def _distinct_slices(x: Symbol, axis: int) -> UniqueAll:
    keys = widen(x) if is_float(x.dtype) else x.astype(INT64)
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
    found = _distinct(ar, equal_nan) if axis is None else _distinct_slices(ar, axis)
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
