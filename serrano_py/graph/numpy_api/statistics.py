"""Spread, order statistics, counts, and the reductions that leave NaN out."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from serrano_py.core.dtypes import FLOAT64, INT64, is_float
from serrano_py.core.errors import InputError
from serrano_py.graph.lengths import is_number
from serrano_py.graph.numpy_api import reductions
from serrano_py.graph.numpy_api.creation import linspace, ones_like
from serrano_py.graph.numpy_api.indexing import take_along_axis
from serrano_py.graph.numpy_api.joining import concatenate
from serrano_py.graph.numpy_api.operands import (
    Axes,
    Length,
    Operand,
    axes_of,
    cast,
    check_rank,
    common,
    count,
    inexact,
    larger,
    lift,
    smaller,
    spread,
    where,
)
from serrano_py.graph.numpy_api.padding import pad
from serrano_py.graph.numpy_api.shapes import moveaxis, squeeze, with_rank
from serrano_py.graph.numpy_api.sorting import searchsorted, sort
from serrano_py.graph.numpy_api.table import implements
from serrano_py.operators.arithmetic import RoundOperator, SqrtOperator
from serrano_py.operators.composite import widen
from serrano_py.operators.indexing import CheckedClassOperator, ScatterAddOperator
from serrano_py.operators.views import UnsqueezeOperator
from serrano_py.scalar.numpy_form import highest, lowest

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


Method = Literal["linear", "lower", "higher", "midpoint", "nearest"]


@implements(np.var)
def var(
    a: Symbol,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Operand = True,
    mean: Symbol | None = None,
    correction: float | None = None,
) -> Symbol:
    a = inexact(cast(a, dtype))
    x = widen(a)
    centred = x - (x.mean(axis, keepdims=True, where=where) if mean is None else mean)
    freedom = reductions.counted(x, axis, keepdims, where) - (
        ddof if correction is None else correction
    )
    total = (centred * centred).sum(axis, keepdims=keepdims, where=where)
    return (total / lift(a.graph, larger(freedom, 0)).astype(total.dtype)).astype(a.dtype)


@implements(np.std)
def std(
    a: Symbol,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Operand = True,
    mean: Symbol | None = None,
    correction: float | None = None,
) -> Symbol:
    return SqrtOperator()(
        var(a, axis, dtype, None, ddof, keepdims, where=where, mean=mean, correction=correction)
    )


@implements(np.average)
def average(
    a: Symbol,
    axis: Axes = None,
    weights: Symbol | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    a = inexact(a)
    if weights is None:
        weights = ones_like(a)
    elif weights.ndim != a.ndim:
        axes = axes_of(a, axis)
        if weights.ndim != len(axes):
            raise InputError(f"weights of {weights.shape} do not fit axis {axis} of {a.shape}.")
        weights = moveaxis(with_rank(weights, a.ndim), range(-len(axes), 0), axes)
    a, weights = common(a, weights)
    total = spread(weights, a.lengths).sum(axis, keepdims=keepdims)
    result = (a * weights).sum(axis, keepdims=keepdims) / total
    return (result, total) if returned else result


@implements(np.cov)
def cov(
    m: Symbol,
    y: Symbol | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Symbol | None = None,
    aweights: Symbol | None = None,
    *,
    dtype: Any = None,
) -> Symbol:
    def variables(x: Symbol) -> Symbol:
        check_rank(x, 0, 2)
        return x.T if x.ndim == 2 and not rowvar else with_rank(x, 2)

    x = concatenate([variables(each) for each in (m, y) if each is not None])
    x = x.astype(FLOAT64 if dtype is None else dtype)
    ddof = int(not bias) if ddof is None else ddof
    ones = ones_like(x, shape=x.lengths[1:])
    importance = ones if aweights is None else aweights.astype(x.dtype)
    weights = importance if fweights is None else importance * fweights.astype(x.dtype)
    centred = x - average(x, 1, weights, keepdims=True)
    freedom = weights.sum() - ddof * (weights * importance).sum() / weights.sum()
    result: Symbol = centred @ (centred * weights).T / larger(freedom, 0)
    return squeeze(result)


@implements(np.corrcoef)
def corrcoef(
    x: Symbol, y: Symbol | None = None, rowvar: bool = True, *, dtype: Any = None
) -> Symbol:
    c = cov(x, y, rowvar, dtype=dtype)
    if c.ndim == 0:
        return c / c
    deviations = SqrtOperator()(c.diagonal())
    return (c / deviations[:, None] / deviations).clip(-1, 1)


def _quantiles(
    a: Symbol, q: Operand, axis: Axes, keepdims: bool, method: str, skips_nan: bool
) -> Symbol:
    """With the axes of `q` first."""
    axes, fractions = axes_of(a, axis), lift(a.graph, q)
    if fractions.known is not None and not np.all((fractions.known >= 0) & (fractions.known <= 1)):
        raise InputError("q must be from 0 to 1 for a quantile, and to 100 for a percentile.")
    kept = [n for each, n in enumerate(a.lengths) if each not in axes]
    lines = moveaxis(a, axes, range(-len(axes), 0)).reshape([*kept, count(a, axes)])
    is_present = lines == lines
    present = is_present.sum(-1, keepdims=True)
    # One more element, so that even an empty line has one to pick.
    ordered = pad(
        sort(where(is_present, lines, a.dtype.type(highest(a.dtype)))),
        [(0, 0)] * len(kept) + [(0, 1)],
    )
    last = larger(present - 1, 0)
    place = last * fractions.reshape(-1).astype(FLOAT64)
    if method not in ("lower", "higher", "nearest"):
        ordered = inexact(ordered)
        ordered = ordered if is_number(q) else common(ordered, inexact(fractions))[0]
    y = _between(ordered, place, last, method)
    if is_float(y.dtype):
        y = where(
            (present == 0) if skips_nan else (present < larger(count(a, axes), 1)), math.nan, y
        )
    y = moveaxis(y, -1, 0).reshape([*fractions.lengths, *kept])
    return UnsqueezeOperator([each + fractions.ndim for each in axes])(y) if keepdims else y


def _between(ordered: Symbol, place: Symbol, last: Symbol, method: str) -> Symbol:
    """The value of each sorted line at places that need not be whole."""

    def at(index: Any) -> Symbol:
        return take_along_axis(ordered, index.astype(INT64))

    below, above = math.floor(place), math.ceil(place)
    if method in ("lower", "higher", "nearest"):
        return at({"lower": below, "higher": above, "nearest": RoundOperator()(place)}[method])
    if method == "midpoint":
        return where(below == above, at(below), (at(below) + at(above)) / 2)
    low, high, share = (
        at(below),
        at(smaller(below + 1, last)),
        (place - below).astype(ordered.dtype),
    )
    return where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))


def _median(skips_nan: bool) -> Callable[..., Symbol]:
    def median(
        a: Symbol,
        axis: Axes = None,
        out: None = None,
        overwrite_input: bool = False,
        keepdims: bool = False,
    ) -> Symbol:
        return _quantiles(a, 0.5, axis, keepdims, "midpoint", skips_nan)

    return median


def _quantile(whole: int, skips_nan: bool) -> Callable[..., Symbol]:
    def quantile(
        a: Symbol,
        q: Operand,
        axis: Axes = None,
        out: None = None,
        overwrite_input: bool = False,
        method: Method = "linear",
        keepdims: bool = False,
    ) -> Symbol:
        fractions = (q if is_number(q) else lift(a.graph, q)) / whole
        return _quantiles(a, fractions, axis, keepdims, method, skips_nan)

    return quantile


implements(np.median)(_median(skips_nan=False))
implements(np.nanmedian)(_median(skips_nan=True))
implements(np.quantile)(_quantile(1, skips_nan=False))
implements(np.nanquantile)(_quantile(1, skips_nan=True))
implements(np.percentile)(_quantile(100, skips_nan=False))
implements(np.nanpercentile)(_quantile(100, skips_nan=True))


@implements(np.bincount)
def bincount(x: Symbol, weights: Symbol | None = None, minlength: Length = 0) -> Symbol:
    check_rank(x, 1, 1)
    if x.dtype.kind not in "iub":
        raise InputError(f"counts integers, not {x.dtype}.")
    size = larger(x.astype(INT64).max(initial=-1) + 1, minlength)
    amounts = ones_like(x, INT64) if weights is None else weights.astype(FLOAT64)
    return ScatterAddOperator([size])(amounts, CheckedClassOperator(size, "value")(x))


@implements(np.histogram)
def histogram(
    a: Symbol,
    bins: Operand = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Symbol | None = None,
) -> tuple[Symbol, Symbol]:
    if isinstance(bins, str) and not is_number(bins):
        raise InputError(f"bins is a number or the edges: the rule {bins!r} is not supported.")
    x, edges = a.reshape(-1), lift(a.graph, bins)
    if edges.ndim == 0:
        low, high = (
            inexact(lift(a.graph, end)) for end in ((x.min(), x.max()) if range is None else range)
        )
        low, high = where(low > high, 0, low), where(low > high, 1, high)  # of no elements
        margin = (low == high).astype(low.dtype) / 2
        edges = linspace(low - margin, high + margin, bins + 1, dtype=inexact(x).dtype)
    # What is outside goes to a bin at either end, and those are cut off.
    places = where(x == edges[-1], edges.size - 1, searchsorted(edges, x, "right"))
    amounts = ones_like(x, INT64) if weights is None else weights.reshape(-1)
    counts = ScatterAddOperator([edges.size + 1])(amounts, places)[1:-1]
    if density:
        counts = counts / (edges[1:] - edges[:-1]).astype(FLOAT64) / counts.sum()
    return counts, edges


def _without_nan(x: Symbol, neutral: Any) -> Symbol:
    return where(x == x, x, x.dtype.type(neutral))


@implements(np.nansum)
def nansum(
    a: Symbol, axis: Axes = None, dtype: Any = None, out: None = None, keepdims: bool = False
) -> Symbol:
    return _without_nan(a, 0).sum(axis, dtype, keepdims=keepdims)


@implements(np.nanprod)
def nanprod(
    a: Symbol, axis: Axes = None, dtype: Any = None, out: None = None, keepdims: bool = False
) -> Symbol:
    return _without_nan(a, 1).prod(axis, dtype, keepdims=keepdims)


@implements(np.nancumsum)
def nancumsum(a: Symbol, axis: int | None = None, dtype: Any = None, out: None = None) -> Symbol:
    return _without_nan(a, 0).cumsum(axis, dtype)


@implements(np.nancumprod)
def nancumprod(a: Symbol, axis: int | None = None, dtype: Any = None, out: None = None) -> Symbol:
    return _without_nan(a, 1).cumprod(axis, dtype)


@implements(np.nanmean)
def nanmean(
    a: Symbol, axis: Axes = None, dtype: Any = None, out: None = None, keepdims: bool = False
) -> Symbol:
    return a.mean(axis, dtype, keepdims=keepdims, where=a == a)


@implements(np.nanvar)
def nanvar(
    a: Symbol,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> Symbol:
    variance = var(a, axis, dtype, None, ddof, keepdims, where=a == a)
    return where((a == a).sum(axis, keepdims=keepdims) > ddof, variance, math.nan)


@implements(np.nanstd)
def nanstd(
    a: Symbol,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> Symbol:
    return SqrtOperator()(nanvar(a, axis, dtype, None, ddof, keepdims))


def _unless_all_nan(y: Symbol, a: Symbol, axis: Axes, keepdims: bool) -> Symbol:
    return where((a == a).any(axis, keepdims=keepdims), y, math.nan) if is_float(a.dtype) else y


@implements(np.nanmax)
def nanmax(a: Symbol, axis: Axes = None, out: None = None, keepdims: bool = False) -> Symbol:
    y = _without_nan(a, lowest(a.dtype)).max(axis, keepdims=keepdims)
    return _unless_all_nan(y, a, axis, keepdims)


@implements(np.nanmin)
def nanmin(a: Symbol, axis: Axes = None, out: None = None, keepdims: bool = False) -> Symbol:
    y = _without_nan(a, highest(a.dtype)).min(axis, keepdims=keepdims)
    return _unless_all_nan(y, a, axis, keepdims)


@implements(np.nanargmax)
def nanargmax(
    a: Symbol, axis: int | None = None, out: None = None, *, keepdims: bool = False
) -> Symbol:
    return _without_nan(a, lowest(a.dtype)).argmax(axis, keepdims=keepdims)


@implements(np.nanargmin)
def nanargmin(
    a: Symbol, axis: int | None = None, out: None = None, *, keepdims: bool = False
) -> Symbol:
    return _without_nan(a, highest(a.dtype)).argmin(axis, keepdims=keepdims)
