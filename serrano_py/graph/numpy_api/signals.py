"""Differences, integrals, windows and interpolation along an axis."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from serrano_py.core.dtypes import BOOL, FLOAT64, is_float
from serrano_py.core.errors import InputError
from serrano_py.graph.numpy_api.joining import concatenate, pad
from serrano_py.graph.numpy_api.operands import (
    Axes,
    Length,
    Operand,
    along,
    axes_of,
    axis_of,
    check_rank,
    inexact,
    larger,
    length,
    listed,
    resized,
    smaller,
    spread,
    steps,
    where,
)
from serrano_py.graph.numpy_api.shapes import moveaxis, with_rank
from serrano_py.graph.numpy_api.sorting import searchsorted
from serrano_py.graph.numpy_api.table import implements

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


Mode = Literal["full", "same", "valid"]


def _neighbours(x: Symbol, axis: int) -> tuple[Symbol, Symbol]:
    """All but the last along `axis`, and all but the first."""
    earlier = along(x, axis, slice(None, -1))
    return earlier, along(x, axis, slice(1, None)).reshape(earlier.lengths)


@implements(np.diff)
def diff(
    a: Symbol,
    n: int = 1,
    axis: int = -1,
    prepend: Symbol | None = None,
    append: Symbol | None = None,
) -> Symbol:
    if n < 0:
        raise InputError(f"the order cannot be negative, as {n} is.")
    if n and (prepend is not None or append is not None):
        parts = [x for x in (prepend, a, append) if x is not None]
        a = concatenate([x if x.ndim else spread(x, resized(a, axis, 1)) for x in parts], axis)
    for _ in range(n):
        earlier, later = _neighbours(a, axis)
        a = later != earlier if a.dtype == BOOL else later - earlier
    return a


@implements(np.gradient)
def gradient(f: Symbol, *varargs: Symbol, axis: Axes = None) -> Any:
    f, axes = inexact(f), axes_of(f, axis)
    spacings = list(varargs) or [f.graph.constant(1.0)]
    if len(spacings) == 1 and spacings[0].ndim == 0:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise InputError(f"takes one spacing, or one for each of {len(axes)} axes.")
    slopes = tuple(
        _slope(f, each, inexact(spacing)) for each, spacing in zip(axes, spacings, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


def _slope(f: Symbol, axis: int, spacing: Symbol) -> Symbol:
    """The mean of the slopes on either side, of which the one over the shorter gap counts more."""
    lines = moveaxis(f, axis, -1)
    places = steps(f, length(f, axis))
    before, after = larger(places - 1, 0), smaller(places, places.size - 2)
    gaps = (diff(spacing) if spacing.ndim else spacing).astype(f.dtype)
    slopes = diff(lines) / gaps
    share = gaps[after] / (gaps[before] + gaps[after]) if gaps.ndim else 0.5
    return moveaxis(share * slopes[..., before] + (1 - share) * slopes[..., after], -1, axis)


@implements(np.trapezoid)
def trapezoid(y: Symbol, x: Symbol | None = None, dx: Operand = 1.0, axis: int = -1) -> Symbol:
    if x is not None:
        dx = diff(x if x.ndim == 1 else moveaxis(x, axis, -1))
    earlier, later = _neighbours(moveaxis(y, axis, -1), -1)
    areas: Symbol = (later + earlier) * dx / 2.0
    return areas.sum(-1)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Symbol, window_shape: Any, axis: Axes = None) -> Symbol:
    widths = listed(window_shape)
    axes = [axis_of(x, each) for each in (range(x.ndim) if axis is None else listed(axis))]
    if len(widths) != len(axes):
        raise InputError(
            f"takes a window's length for each of {len(axes)} axes, not {window_shape}."
        )
    for each, width in zip(axes, widths, strict=True):
        windows = length(x, each) - width + 1
        places = steps(x, windows).reshape(windows, 1) + steps(x, width)
        x = moveaxis(along(x, each, places), each + 1, -1)
    return x


@implements(np.convolve)
def convolve(a: Symbol, v: Symbol, mode: Mode = "full") -> Symbol:
    return _sliding_products(with_rank(a, 1), with_rank(v, 1)[::-1], mode, is_late=0)


@implements(np.correlate)
def correlate(a: Symbol, v: Symbol, mode: Mode = "valid") -> Symbol:
    return _sliding_products(a, v, mode, is_late=smaller(larger(v.size - a.size, 0), 1))


def _sliding_products(a: Symbol, v: Symbol, mode: Mode, is_late: Length) -> Symbol:
    """The product of `v` with each window of `a`. Where "same" has no centre, it may start late."""
    check_rank(a, 1, 1)
    check_rank(v, 1, 1)
    short, long = smaller(a.size, v.size), larger(a.size, v.size)
    start, size = {
        "full": (0, a.size + v.size - 1),
        "same": ((short - 1 + is_late) // 2, long),
        "valid": (short - 1, long - short + 1),
    }[mode]
    return pad(a, v.size - 1)[start + steps(a, size)[:, None] + steps(a, v.size)] @ v


@implements(np.interp)
def interp(
    x: Symbol, xp: Symbol, fp: Symbol, left: Operand = None, right: Operand = None
) -> Symbol:
    check_rank(fp, 1, 1)
    x, xp, fp = x.astype(FLOAT64), xp.astype(FLOAT64), fp.astype(FLOAT64).reshape(xp.lengths)
    low = larger(searchsorted(xp, x, "right") - 1, 0)
    high = smaller(low + 1, xp.size - 1)
    slope = where(low == high, 0, (fp[high] - fp[low]) / (xp[high] - xp[low]))
    y = where(x < xp[0], fp[0] if left is None else left, fp[low] + slope * (x - xp[low]))
    return where(x > xp[-1], fp[-1] if right is None else right, y)


@implements(np.unwrap)
def unwrap(
    p: Symbol, discont: float | None = None, axis: int = -1, *, period: float = 2 * math.pi
) -> Symbol:
    if not is_float(p.dtype) and isinstance(period, int):
        raise InputError("a whole period is not supported for integers: cast them to floats.")
    p = inexact(p)  # or unsigned differences would wrap
    jumps = diff(p, axis=axis, prepend=along(p, axis, slice(1)))
    turns = math.ceil(abs(jumps) / period - 0.5) * where(jumps < 0, -1, 1).astype(jumps.dtype)
    turns = where(abs(jumps) < (discont or 0), 0, turns)
    return p - turns.cumsum(axis) * period
