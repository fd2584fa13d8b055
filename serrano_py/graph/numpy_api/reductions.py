"""Reductions, and running totals."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.annotations import Integers
from serrano_py.core.dtypes import BOOL, INT64, is_float
from serrano_py.core.errors import InputError
from serrano_py.graph.numpy_api import operands
from serrano_py.graph.numpy_api.operands import (
    Axes,
    Length,
    Operand,
    along,
    axis_of,
    cast,
    check_rank,
    count,
    inexact,
    larger,
    length,
    lift,
    on_axis,
    resized,
    scan,
    smaller,
    spread,
    steps,
)
from serrano_py.graph.numpy_api.table import implements
from serrano_py.operators import ranking, reductions
from serrano_py.operators.composite import widen
from serrano_py.operators.joining import ConcatOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def _countable(x: Symbol, dtype: Any) -> Symbol:
    """In `dtype`, or else in the type that NumPy sums in, where small integers cannot overflow."""
    if dtype is not None or is_float(x.dtype):
        return cast(x, dtype)
    return x.astype(np.uint64 if x.dtype.kind == "u" else INT64)


def _masked(x: Symbol, mask: Operand, neutral: Any) -> Symbol:
    return x if mask is True else operands.where(mask, x, x.dtype.type(neutral))


def _as_type_of(x: Symbol, initial: Operand) -> Symbol:
    return lift(x.graph, initial).astype(x.dtype)


def counted(x: Symbol, axis: Any, keepdims: bool, mask: Operand) -> Length:
    """How many elements each result of a reduction takes in."""
    if mask is True:
        return count(x, axis)
    return spread(lift(x.graph, mask), x.lengths).sum(axis, keepdims=keepdims).astype(x.dtype)


@implements(np.sum)
def sum(
    a: Symbol,
    axis: Integers[Symbol] | None = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Operand = None,
    where: Operand = True,
) -> Symbol:
    terms = _masked(_countable(a, dtype), where, 0)
    total = reductions.ReduceSumOperator(axis, keepdims)(terms).astype(terms.dtype)
    return total if initial is None else total + _as_type_of(total, initial)


@implements(np.prod)
def prod(
    a: Symbol,
    axis: Integers[Symbol] | None = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Operand = None,
    where: Operand = True,
) -> Symbol:
    factors = _masked(_countable(a, dtype), where, 1)
    total = reductions.ReduceProdOperator(axis, keepdims)(factors).astype(factors.dtype)
    return total if initial is None else total * _as_type_of(total, initial)


@implements(np.mean)
def mean(
    a: Symbol,
    axis: Integers[Symbol] | None = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Operand = True,
) -> Symbol:
    a = inexact(a) if dtype is None else a.astype(dtype)
    if where is True:
        return reductions.ReduceMeanOperator(axis, keepdims)(a)
    total = sum(widen(a), axis, keepdims=keepdims, where=where)
    return cast(total / counted(widen(a), axis, keepdims, where), a.dtype)


def _extreme(
    op: reductions.Extreme, pick: Callable[..., Symbol], a: Symbol, initial: Operand, mask: Operand
) -> Symbol:
    if initial is None:
        if mask is not True:
            raise InputError("where= needs initial=, for the results that it leaves empty.")
        return op(a)
    start = _as_type_of(a, initial)
    return pick(op(a if mask is True else operands.where(mask, a, start)), start)


@implements(np.max, np.amax)
def max(
    a: Symbol,
    axis: Integers[Symbol] | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: Operand = None,
    where: Operand = True,
) -> Symbol:
    return _extreme(reductions.ReduceMaxOperator(axis, keepdims), larger, a, initial, where)


@implements(np.min, np.amin)
def min(
    a: Symbol,
    axis: Integers[Symbol] | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: Operand = None,
    where: Operand = True,
) -> Symbol:
    return _extreme(reductions.ReduceMinOperator(axis, keepdims), smaller, a, initial, where)


@implements(np.ptp)
def ptp(a: Symbol, axis: Axes = None, out: None = None, keepdims: bool = False) -> Symbol:
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Symbol, axis: Axes = None, *, keepdims: bool = False) -> Symbol:
    return sum(a.astype(BOOL), axis, keepdims=keepdims)


@implements(np.any)
def any(
    a: Symbol, axis: Axes = None, out: None = None, keepdims: bool = False, *, where: Operand = True
) -> Symbol:
    return sum(a.astype(BOOL), axis, keepdims=keepdims, where=where) > 0


@implements(np.all)
def all(
    a: Symbol, axis: Axes = None, out: None = None, keepdims: bool = False, *, where: Operand = True
) -> Symbol:
    return ~any(~a.astype(BOOL), axis, keepdims=keepdims, where=where)


def _place(kind: type[ranking.ArgExtreme], a: Symbol, axis: int | None, keepdims: bool) -> Symbol:
    lines, line_axis = on_axis(a, axis)
    place = kind(line_axis, keepdims)(lines)
    return place.reshape([1] * a.ndim) if keepdims and axis is None else place


@implements(np.argmax)
def argmax(
    a: Symbol, axis: int | None = None, out: None = None, *, keepdims: bool = False
) -> Symbol:
    return _place(ranking.ArgMaxOperator, a, axis, keepdims)


@implements(np.argmin)
def argmin(
    a: Symbol, axis: int | None = None, out: None = None, *, keepdims: bool = False
) -> Symbol:
    return _place(ranking.ArgMinOperator, a, axis, keepdims)


@implements(np.cumsum)
def cumsum(a: Symbol, axis: int | None = None, dtype: Any = None, out: None = None) -> Symbol:
    terms, axis = on_axis(_countable(a, dtype), axis)
    return reductions.CumSumOperator(axis)(terms).astype(terms.dtype)


@implements(np.cumprod)
def cumprod(a: Symbol, axis: int | None = None, dtype: Any = None, out: None = None) -> Symbol:
    return _running(operator.mul, *on_axis(_countable(a, dtype), axis))


def _running(combine: Callable[[Symbol, Symbol], Symbol], x: Symbol, axis: int) -> Symbol:
    """Each element combined with all before it, in rounds that double how far back each reaches."""
    size = length(x, axis)
    places = steps(x, size)
    before = places[(..., *[None] * (x.ndim - axis - 1))]

    def double(y: Symbol, reach: Symbol) -> list[Symbol]:
        earlier = along(y, axis, larger(places - reach, 0))
        return [operands.where(before < reach, y, combine(earlier, y))]

    reaches = x.graph.constant(2 ** np.arange(62))
    rounds = (size - 1).bit_length() if isinstance(size, int) else (reaches < size).sum()
    return scan(double, [x], reaches[: larger(rounds, 1)])[0]


def _cumulative(running: Callable[..., Symbol], neutral: int) -> Callable[..., Symbol]:
    def cumulative(
        x: Symbol, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
    ) -> Symbol:
        if axis is None:
            check_rank(x, 0, 1)
        y, axis = running(x, axis, dtype), axis or 0
        if not include_initial:
            return y
        return ConcatOperator(axis)(spread(_as_type_of(y, neutral), resized(y, axis, 1)), y)

    return cumulative


implements(np.cumulative_sum)(_cumulative(cumsum, 0))
implements(np.cumulative_prod)(_cumulative(cumprod, 1))


def _as_reduce(reduction: Callable[..., Symbol]) -> Callable[..., Symbol]:
    def reduce(
        array: Symbol, axis: Axes = 0, dtype: Any = None, out: None = None, keepdims: bool = False
    ) -> Symbol:
        return cast(reduction(cast(array, dtype), axis, keepdims=keepdims), dtype)

    return reduce


def _as_accumulate(running: Callable[[Symbol, int], Symbol]) -> Callable[..., Symbol]:
    def accumulate(array: Symbol, axis: int = 0, dtype: Any = None, out: None = None) -> Symbol:
        return cast(running(cast(array, dtype), axis_of(array, axis)), dtype)

    return accumulate


implements(np.add.reduce)(_as_reduce(sum))
implements(np.multiply.reduce)(_as_reduce(prod))
implements(np.maximum.reduce)(_as_reduce(max))
implements(np.minimum.reduce)(_as_reduce(min))
implements(np.logical_or.reduce)(_as_reduce(any))
implements(np.logical_and.reduce)(_as_reduce(all))
implements(np.add.accumulate)(_as_accumulate(cumsum))
implements(np.multiply.accumulate)(_as_accumulate(cumprod))
implements(np.maximum.accumulate)(_as_accumulate(functools.partial(_running, larger)))
implements(np.minimum.accumulate)(_as_accumulate(functools.partial(_running, smaller)))
