"""The reductions that leave NaN out. The quantiles that do so are with the others."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError
from serrano_py.numpy_api import operands, reductions
from serrano_py.numpy_api.operands import Axes, Operand, cast, lift, require
from serrano_py.numpy_api.statistics import lost_freedom, var
from serrano_py.numpy_api.table import implements
from serrano_py.operators.arithmetic import SqrtOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def _without_nan(x: Symbol, neutral: float) -> Symbol:
    return operands.where(x == x, x, neutral) if is_float(x.dtype) else x


def _present(a: Symbol, where: Operand) -> Symbol:
    """Which elements a reduction takes in."""
    return a == a if where is True else (a == a) & reductions.mask_for(a, where)


def _check_dtype(a: Symbol, dtype: Any) -> None:
    if is_float(a.dtype) and dtype is not None and not is_float(np.dtype(dtype)):
        raise InputError(f"the dtype must be a float, which can be NaN, and not {np.dtype(dtype)}.")


def _total(reduction: Callable[..., Symbol], neutral: int) -> Callable[..., Symbol]:
    def total(
        a: Symbol,
        axis: Axes = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Operand = None,
        where: Operand = True,
    ) -> Symbol:
        return reduction(_without_nan(a, neutral), axis, dtype, None, keepdims, initial, where)

    return total


implements(np.nansum)(_total(reductions.sum, 0))
implements(np.nanprod)(_total(reductions.prod, 1))


@implements(np.nancumsum)
def nancumsum(a: Symbol, axis: int | None = None, dtype: Any = None, out: None = None) -> Symbol:
    return _without_nan(a, 0).cumsum(axis, dtype)


@implements(np.nancumprod)
def nancumprod(a: Symbol, axis: int | None = None, dtype: Any = None, out: None = None) -> Symbol:
    return _without_nan(a, 1).cumprod(axis, dtype)


@implements(np.nanmean)
def nanmean(
    a: Symbol,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Operand = True,
) -> Symbol:
    _check_dtype(a, dtype)
    return a.mean(axis, dtype, keepdims=keepdims, where=_present(a, where))


@implements(np.nanvar)
def nanvar(
    a: Symbol,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Operand = True,
    mean: Operand = None,
    correction: float | None = None,
) -> Symbol:
    _check_dtype(a, dtype)
    ddof, present = lost_freedom(ddof, correction), _present(a, where)
    variance = var(a, axis, dtype, None, ddof, keepdims, where=present, mean=mean)
    if not is_float(a.dtype):
        return variance
    has_freedom = present.sum(axis, keepdims=keepdims) > ddof
    return cast(operands.where(has_freedom, variance, math.nan), dtype or a.dtype)


@implements(np.nanstd)
def nanstd(
    a: Symbol,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Operand = True,
    mean: Operand = None,
    correction: float | None = None,
) -> Symbol:
    v = nanvar(a, axis, dtype, None, ddof, keepdims, where=where, mean=mean, correction=correction)
    return SqrtOperator()(v).astype(v.dtype)


def _extreme(reduction: Callable[..., Symbol], loser: float) -> Callable[..., Symbol]:
    """`loser` is the infinity that any number beats."""

    def extreme(
        a: Symbol,
        axis: Axes = None,
        out: None = None,
        keepdims: bool = False,
        initial: Operand = None,
        where: Operand = True,
    ) -> Symbol:
        if not is_float(a.dtype):
            return reduction(a, axis, None, keepdims, initial, where)
        has_number = _present(a, where).any(axis, keepdims=keepdims)
        if initial is not None:
            initial = lift(a.graph, initial).astype(a.dtype)
            has_number, initial = has_number | (initial == initial), _without_nan(initial, loser)
        y = reduction(_without_nan(a, loser), axis, None, keepdims, initial, where)
        return operands.where(has_number, y, math.nan)

    return extreme


implements(np.nanmax)(_extreme(reductions.max, -math.inf))
implements(np.nanmin)(_extreme(reductions.min, math.inf))


def _arg_extreme(reduction: Callable[..., Symbol], loser: float) -> Callable[..., Symbol]:
    def arg_extreme(
        a: Symbol, axis: int | None = None, out: None = None, *, keepdims: bool = False
    ) -> Symbol:
        index = reduction(_without_nan(a, loser), axis, keepdims=keepdims)
        has_number = (a == a).any(axis) if is_float(a.dtype) else True
        return require(index, has_number, "a line of only NaN has no maximum or minimum.")

    return arg_extreme


implements(np.nanargmax)(_arg_extreme(reductions.argmax, -math.inf))
implements(np.nanargmin)(_arg_extreme(reductions.argmin, math.inf))
