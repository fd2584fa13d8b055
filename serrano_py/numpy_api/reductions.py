"""Reductions, and running totals."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.annotations import Integers
from serrano_py.core.dtypes import BOOL, INT64, UINT64, is_float, widened
from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced
from serrano_py.numpy_api import operands
from serrano_py.numpy_api.operands import (
    Axes,
    Operand,
    axes_of,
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
    smaller,
    spread,
)
from serrano_py.numpy_api.shapes import broadcast_to
from serrano_py.numpy_api.table import implements
from serrano_py.operators import ranking, reductions
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.views import UnsqueezeOperator
from serrano_py.scalar.expression import constant

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def _countable(x: Symbol, dtype: Any) -> Symbol:
    """In `dtype`, or else in the type that NumPy sums in: 64 bits for every integer."""
    if dtype is not None or is_float(x.dtype):
        return cast(x, dtype)
    return x.astype(UINT64 if x.dtype.kind == "u" else INT64)


def reduced_axes(x: Symbol, axis: Any) -> Any:
    """NumPy lets a reduction take a single number for a vector, with the axis 0 or -1."""
    return None if x.ndim == 0 and isinstance(axis, int) and axis in (0, -1) else axis


def mask_for(x: Symbol, where: Operand) -> Symbol:
    """The argument `where` of a reduction: bools that broadcast to the shape of `x`."""
    mask = lift(x.graph, where)
    if mask.dtype != BOOL and isinstance(where, Traced | np.ndarray):
        raise InputError(f"where= takes bools, not {mask.dtype}.")
    return broadcast_to(mask.astype(BOOL), x.lengths)


def _masked(x: Symbol, where: Operand, neutral: Operand) -> Symbol:
    if where is True:
        return x
    return operands.where(mask_for(x, where), x, _as_type_of(x, neutral))


def _as_type_of(x: Symbol, initial: Operand) -> Symbol:
    if isinstance(initial, int | float):
        initial = constant(initial, x.dtype).detail  # which refuses a number that does not fit
    start = lift(x.graph, initial)
    if start.ndim:
        raise InputError(f"initial= is one number, not a tensor of the shape {start.shape}.")
    return start.astype(x.dtype)


def counted(x: Symbol, axis: Any, keepdims: bool, where: Operand) -> Symbol:
    """How many elements each result of a reduction takes in, as int64."""
    if where is True:
        return lift(x.graph, count(x, reduced_axes(x, axis))).astype(INT64)
    return sum(mask_for(x, where), axis, keepdims=keepdims)


def divided(total: Symbol, divisor: Symbol) -> Symbol:
    """`total` over a count that its type may not hold, in that type."""
    return (total / divisor.astype(widened(inexact(total).dtype))).astype(total.dtype)


def as_lines(x: Symbol, axis: Axes) -> Symbol:
    """`x` with the axes that a reduction takes merged into one, which comes last."""
    axes = sorted(axes_of(x, axis))
    kept = [each for each in range(x.ndim) if each not in axes]
    return x.transpose([*kept, *axes]).reshape([*(length(x, n) for n in kept), count(x, axes)])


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
    total = reductions.ReduceSumOperator(reduced_axes(a, axis), keepdims)(terms).astype(terms.dtype)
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
    factors, axes = _masked(_countable(a, dtype), where, 1), reduced_axes(a, axis)
    if initial is None:
        return reductions.ReduceProdOperator(axes, keepdims)(factors).astype(factors.dtype)
    # It is the first factor: after a 0, the others cannot overflow.
    total = prod(_with_first(as_lines(factors, axes), -1, initial), -1, factors.dtype)
    return UnsqueezeOperator(axes_of(a, axes))(total) if keepdims else total


def _with_first(x: Symbol, axis: int, first: Operand) -> Symbol:
    return ConcatOperator(axis)(spread(_as_type_of(x, first), resized(x, axis, 1)), x)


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
    if where is True and is_float(a.dtype):
        return reductions.ReduceMeanOperator(axis, keepdims)(a)
    total = sum(a, axis, widened(a.dtype), keepdims=keepdims, where=where)
    return divided(total, counted(a, axis, keepdims, where)).astype(a.dtype)


def _extreme(
    op: reductions.Extreme, pick: Callable[..., Symbol], a: Symbol, initial: Operand, mask: Operand
) -> Symbol:
    if initial is None:
        if mask is not True:
            raise InputError("where= needs initial=, for the results that it leaves empty.")
        return op(op.nonempty(a) if is_float(a.dtype) else a)  # it checks integers itself
    # An empty axis is no error here. By ONNX's rule its maximum is the lowest integer and its
    # minimum the highest, so `initial` wins.
    op._follows_onnx = not is_float(a.dtype)
    y, start = op(_masked(a, mask, initial)), _as_type_of(a, initial)
    # An `initial` that every number beats changes nothing. Its node would only get in the way of
    # fusing a softmax.
    loser = -math.inf if pick is larger else math.inf
    return y if isinstance(initial, float) and initial == loser else pick(y, start)


@implements(np.max, np.amax)
def max(
    a: Symbol,
    axis: Integers[Symbol] | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: Operand = None,
    where: Operand = True,
) -> Symbol:
    op = reductions.ReduceMaxOperator(reduced_axes(a, axis), keepdims)
    return _extreme(op, larger, a, initial, where)


@implements(np.min, np.amin)
def min(
    a: Symbol,
    axis: Integers[Symbol] | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: Operand = None,
    where: Operand = True,
) -> Symbol:
    op = reductions.ReduceMinOperator(reduced_axes(a, axis), keepdims)
    return _extreme(op, smaller, a, initial, where)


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


def _arg_extreme(
    kind: type[ranking.ArgExtreme], a: Symbol, axis: int | None, keepdims: bool
) -> Symbol:
    axis = reduced_axes(a, axis)
    lines, line_axis = on_axis(a, axis)
    index = kind(line_axis, keepdims)(lines)
    return index.reshape([1] * a.ndim) if keepdims and axis is None else index


@implements(np.argmax)
def argmax(
    a: Symbol, axis: int | None = None, out: None = None, *, keepdims: bool = False
) -> Symbol:
    return _arg_extreme(ranking.ArgMaxOperator, a, axis, keepdims)


@implements(np.argmin)
def argmin(
    a: Symbol, axis: int | None = None, out: None = None, *, keepdims: bool = False
) -> Symbol:
    return _arg_extreme(ranking.ArgMinOperator, a, axis, keepdims)


@implements(np.cumsum)
def cumsum(a: Symbol, axis: int | None = None, dtype: Any = None, out: None = None) -> Symbol:
    terms, axis = on_axis(_countable(a, dtype), reduced_axes(a, axis))
    return reductions.CumSumOperator(axis)(terms).astype(terms.dtype)


@implements(np.cumprod)
def cumprod(a: Symbol, axis: int | None = None, dtype: Any = None, out: None = None) -> Symbol:
    factors, axis = on_axis(_countable(a, dtype), reduced_axes(a, axis))
    return reductions.CumProdOperator(axis)(factors)


def _cumulative(running: Callable[..., Symbol], neutral: int) -> Callable[..., Symbol]:
    def cumulative(
        x: Symbol, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
    ) -> Symbol:
        if axis is None:
            check_rank(x, 0, 1)
        y = running(x, axis, dtype)
        return _with_first(y, axis or 0, neutral) if include_initial else y

    return cumulative


implements(np.cumulative_sum)(_cumulative(cumsum, 0))
implements(np.cumulative_prod)(_cumulative(cumprod, 1))


def _as_reduce(reduction: Callable[..., Symbol]) -> Callable[..., Symbol]:
    def reduce(
        array: Symbol,
        axis: Axes = 0,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Operand = None,
        where: Operand = True,
    ) -> Symbol:
        result = reduction(
            cast(array, dtype), axis, keepdims=keepdims, initial=initial, where=where
        )
        return cast(result, dtype)

    return reduce


def _with_initial(
    reduction: Callable[..., Symbol], combine: Callable[..., Symbol]
) -> Callable[..., Symbol]:
    """`any` or `all`, which take `initial` only as methods of their ufuncs."""

    def reduce(a: Symbol, axis: Axes, initial: Operand, **options: Any) -> Symbol:
        y = reduction(a, axis, **options)
        return y if initial is None else combine(y, _as_type_of(y, initial))

    return reduce


def _as_accumulate(running: Callable[[Symbol, int], Symbol]) -> Callable[..., Symbol]:
    def accumulate(array: Symbol, axis: int = 0, dtype: Any = None, out: None = None) -> Symbol:
        return cast(running(cast(array, dtype), axis_of(array, axis)), dtype)

    return accumulate


implements(np.add.reduce)(_as_reduce(sum))
implements(np.multiply.reduce)(_as_reduce(prod))
implements(np.maximum.reduce)(_as_reduce(max))
implements(np.minimum.reduce)(_as_reduce(min))
implements(np.logical_or.reduce)(_as_reduce(_with_initial(any, operator.or_)))
implements(np.logical_and.reduce)(_as_reduce(_with_initial(all, operator.and_)))
implements(np.add.accumulate)(_as_accumulate(cumsum))
implements(np.multiply.accumulate)(_as_accumulate(cumprod))
implements(np.maximum.accumulate)(
    _as_accumulate(lambda x, axis: reductions.CumMaxOperator(axis)(x))
)
implements(np.minimum.accumulate)(
    _as_accumulate(lambda x, axis: reductions.CumMinOperator(axis)(x))
)
