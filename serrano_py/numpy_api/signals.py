"""Differences, integrals, windows and interpolation along an axis."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from serrano_py.core.dtypes import BOOL, FLOAT64, INT32, is_float, widened
from serrano_py.core.errors import InputError
from serrano_py.numpy_api.arguments import require_shape, whole
from serrano_py.numpy_api.joining import concatenate
from serrano_py.numpy_api.operands import (
    Axes,
    Length,
    Operand,
    along,
    axes_of,
    axis_of,
    check_rank,
    common,
    inexact,
    larger,
    length,
    listed,
    require,
    resized,
    smaller,
    spread,
    steps,
    where,
)
from serrano_py.numpy_api.shapes import moveaxis, with_rank
from serrano_py.numpy_api.sorting import searchsorted
from serrano_py.numpy_api.table import implements
from serrano_py.operators.signals import ConvolveOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


Mode = Literal["full", "same", "valid"]


def _neighbours(x: Symbol, axis: int) -> tuple[Symbol, Symbol]:
    """All but the last along `axis`, and all but the first."""
    earlier = along(x, axis, slice(None, -1))
    return earlier, along(x, axis, slice(1, None)).reshape(earlier.lengths)


def _triples(x: Symbol) -> tuple[Symbol, Symbol, Symbol]:
    """The inner elements along the last axis, between those before them and those after."""
    before, centre = _neighbours(x[..., :-1], -1)
    return before, centre, x[..., 2:].reshape(before.lengths)


@implements(np.diff)
def diff(
    a: Symbol,
    n: int = 1,
    axis: int = -1,
    prepend: Symbol | None = None,
    append: Symbol | None = None,
) -> Symbol:
    if whole(n, "n") < 0:
        raise InputError(f"the order cannot be negative, as {n} is.")
    if n and (prepend is not None or append is not None):
        parts = [x for x in (prepend, a, append) if x is not None]
        a = concatenate([x if x.ndim else spread(x, resized(a, axis, 1)) for x in parts], axis)
    for _ in range(n):
        earlier, later = _neighbours(a, axis)
        a = later != earlier if a.dtype == BOOL else later - earlier
    return a


@implements(np.ediff1d)
def ediff1d(ary: Symbol, to_end: Symbol | None = None, to_begin: Symbol | None = None) -> Symbol:
    earlier, later = _neighbours(ary.reshape(-1), 0)
    parts = [x for x in (to_begin, later - earlier, to_end) if x is not None]
    return concatenate(parts, None, dtype=ary.dtype)


@implements(np.gradient)
def gradient(f: Symbol, *varargs: Symbol, axis: Axes = None) -> Any:
    if f.dtype == BOOL:
        raise InputError("bools cannot be subtracted: cast them to numbers.")
    f, axes = inexact(f), axes_of(f, axis)
    spacings = list(varargs) or [f.graph.constant(1.0)]
    if len(spacings) == 1 and spacings[0].ndim == 0:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise InputError(f"takes one spacing, or one for each of {len(axes)} axes.")
    slopes = tuple(
        moveaxis(_slopes(moveaxis(f, each, -1), inexact(spacing)), -1, each)
        for each, spacing in zip(axes, spacings, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


def _slopes(f: Symbol, spacing: Symbol) -> Symbol:
    """Central differences along the last axis, and one-sided ones at its ends."""
    size = length(f, -1)
    f = require(f, size >= 2, "np.gradient needs at least two elements along each of its axes.")
    before, centre, after = _triples(f)
    if spacing.ndim:
        problem = "np.gradient needs one coordinate for each element along the axis."
        gaps = diff(require_shape(spacing, [size], problem))
        first_gap, last_gap = gaps[:1], gaps[-1:]
        inner = _parabola_slopes(before, centre, after, gaps)
    else:
        first_gap = last_gap = spacing.astype(widened(f.dtype))
        inner = (after - before) / (2 * first_gap)
    parts = [diff(f[..., :2]) / first_gap, inner, diff(f[..., -2:]) / last_gap]
    return concatenate(parts, -1, dtype=f.dtype).reshape(f.lengths)


def _parabola_slopes(before: Symbol, centre: Symbol, after: Symbol, gaps: Symbol) -> Symbol:
    """The slope at `centre` of the parabola through each three points, which are `gaps` apart."""
    left, right = _neighbours(gaps, 0)
    span = left + right
    weighted = (
        -right / (left * span) * before
        + (right - left) / (left * right) * centre
        + left / (right * span) * after
    )
    # Where all gaps are equal NumPy takes the central difference, so a NaN at the centre is not
    # read. The rest of the slope, `skew`, is 0 there, but its derivative by the gaps is not.
    skew = (right - left) / span * ((centre - before) / left - (after - centre) / right)
    even = (after - before) / span + where(skew == 0, skew, 0)
    return where((gaps == gaps[:1]).all(), even, weighted)


@implements(np.trapezoid)
def trapezoid(y: Symbol, x: Symbol | None = None, dx: Operand = 1.0, axis: int = -1) -> Symbol:
    if x is not None and x.ndim == 1:
        dx = moveaxis(with_rank(diff(x), y.ndim), -1, axis)
    elif x is not None:
        dx = diff(x, axis=axis)
    earlier, later = _neighbours(y, axis)
    sums, widths = common(later + earlier, dx)
    return (widths * sums / 2.0).sum(axis)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Symbol, window_shape: Any, axis: Axes = None) -> Symbol:
    widths = [whole(each, "window_shape") for each in listed(window_shape)]
    axes = [axis_of(x, each) for each in (range(x.ndim) if axis is None else listed(axis))]
    if len(widths) != len(axes):
        raise InputError(
            f"takes a window's length for each of {len(axes)} axes, not {window_shape}."
        )
    for each, width in zip(axes, widths, strict=True):
        fits = (width >= 0) & (width <= length(x, each))
        x = require(x, fits, f"a window must be from 0 to as long as axis {each}.")
        x = moveaxis(_windows(x, each, width), each + 1, -1)
    return x


def _windows(x: Symbol, axis: int, width: Length) -> Symbol:
    """`x` with two axes for one: where a window starts, and the offset in it."""
    count = length(x, axis) - width + 1
    return along(x, axis, steps(x, count)[:, None] + steps(x, width))


@implements(np.convolve)
def convolve(a: Symbol, v: Symbol, mode: Mode = "full") -> Symbol:
    return _convolution(with_rank(a, 1), with_rank(v, 1), mode, is_late=0)


@implements(np.correlate)
def correlate(a: Symbol, v: Symbol, mode: Mode = "valid") -> Symbol:
    check_rank(v, 1, 1)
    return _convolution(a, v[::-1], mode, is_late=_is_shorter(a, v))


def _is_shorter(a: Symbol, v: Symbol) -> Length:
    """1 or 0, in arithmetic that a plan can do on open lengths."""
    return smaller(larger(v.size - a.size, 0), 1)


def _convolution(a: Symbol, v: Symbol, mode: Mode, is_late: Length) -> Symbol:
    """The mode "same" takes the middle of the full result.

    If that leaves an odd number out, the spare one is at the end, or at the start if `is_late` is
    1, as NumPy's `correlate` may have it.
    """
    check_rank(a, 1, 1)
    check_rank(v, 1, 1)
    width, size = smaller(a.size, v.size), larger(a.size, v.size)
    start, count = {
        "full": (0, size + width - 1),
        "same": ((width - 1 + is_late) // 2, size),
        "valid": (width - 1, size - width + 1),
    }[mode]
    a, v = common(require(a, width > 0, "cannot convolve an empty vector."), v)
    working = INT32 if a.dtype == BOOL else widened(a.dtype)
    return ConvolveOperator(start, count)(a.astype(working), v.astype(working)).astype(a.dtype)


@implements(np.interp)
def interp(
    x: Symbol, xp: Symbol, fp: Symbol, left: Symbol | None = None, right: Symbol | None = None
) -> Symbol:
    check_rank(xp, 1, 1)
    xp = require(xp, xp.size > 0, "np.interp needs at least one point.")
    fp = require_shape(fp, xp.lengths, "np.interp needs xp and fp of one length.")
    x, xp, fp = x.astype(FLOAT64), xp.astype(FLOAT64), fp.astype(FLOAT64)
    low = larger(searchsorted(xp, x, "right") - 1, 0)
    high = smaller(low + 1, xp.size - 1)
    x0, x1, y0, y1 = xp[low], xp[high], fp[low], fp[high]
    slope = (y1 - y0) / where(low == high, 1, x1 - x0)
    y = y0 + slope * (x - x0)
    # Where that is NaN, NumPy tries three things: at one of the points it reads only that point,
    # between equal heights it takes the height, and else it follows the line from its other end.
    # A NaN in x stays, unless there is only one point.
    rescued = where(x == x0, y0, where(y0 == y1, y0, y1 + slope * (x - x1)))
    y = where(y == y, y, where((x == x) | (xp.size == 1), rescued, x))
    y = where(x < xp[0], fp[0] if left is None else left.reshape(()), y)
    return where(x > xp[-1], fp[-1] if right is None else right.reshape(()), y)


@implements(np.unwrap)
def unwrap(
    p: Symbol, discont: Operand = None, axis: int = -1, *, period: Operand = 2 * math.pi
) -> Symbol:
    """Each jump is replaced by the nearest to 0 that differs from it by whole periods."""
    jumps = diff(p, axis=axis)
    dtype = common(jumps, period)[0].dtype
    half = period / 2 if is_float(dtype) else period // 2
    nearest = (jumps + half) % period - half
    # A jump of exactly half a period is as near either way, and keeps its sign.
    nearest = where((nearest == -half) & (jumps > 0) & (2 * half == period), half, nearest)
    is_small = abs(jumps) < (period / 2 if discont is None else discont)
    corrections = where(is_small, 0, nearest - jumps).cumsum(axis, dtype)
    first, rest = along(p, axis, slice(1)), along(p, axis, slice(1, None))
    return concatenate([first, rest + corrections], axis).reshape(p.lengths)
