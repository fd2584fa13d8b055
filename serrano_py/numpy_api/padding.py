"""Padding, one axis after another: so a corner is padded from the sides that are there already."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from serrano_py.core.dtypes import is_integer
from serrano_py.core.errors import InputError
from serrano_py.numpy_api.arguments import converted, whole
from serrano_py.numpy_api.joining import concatenate
from serrano_py.numpy_api.operands import (
    Length,
    along,
    axis_of,
    holds_symbols,
    is_single,
    larger,
    length,
    listed,
    require,
    resized,
    smaller,
    spread,
)
from serrano_py.numpy_api.table import implements
from serrano_py.operators.padding import SOURCES, Margin, extended

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


_STATISTICS: dict[str, Callable[..., Any]] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}

Mode = Literal[
    "constant",
    "empty",
    "linear_ramp",
    "edge",
    "wrap",
    "reflect",
    "symmetric",
    "maximum",
    "minimum",
    "mean",
    "median",
]


@implements(np.pad)
def pad(
    array: Symbol, pad_width: Any, mode: Mode = "constant", *, constant_values: Any = None
) -> Symbol:
    if constant_values is not None and mode != "constant":
        raise InputError(f"constant_values is for the mode 'constant', not {mode!r}.")
    if isinstance(pad_width, dict):
        by_axis = {axis_of(array, axis): width for axis, width in pad_width.items()}
        pad_width = [_pairs(by_axis.get(axis, 0), 1)[0] for axis in range(array.ndim)] or 0
    values = _pairs(0 if constant_values is None else constant_values, array.ndim)
    repeated = []
    for axis, widths in enumerate(_pairs(pad_width, array.ndim)):
        before, after = (whole(width, "pad_width") for width in widths)
        if not holds_symbols(before, after) and before == after == 0:
            continue
        array = require(array, smaller(before, after) >= 0, "pad_width cannot be negative.")
        if mode in ("constant", "empty"):
            fills = [_constant(array, value) for value in values[axis]]
            array = _between(array, axis, fills, (before, after))
        else:
            has_source = (length(array, axis) > 0) | (before + after == 0)
            array = require(array, has_source, f"the mode {mode!r} cannot extend an empty axis.")
            if mode in SOURCES:
                repeated.append(Margin(axis, larger(before, 0), larger(after, 0)))
            else:
                array = _extrapolated(array, axis, before, after, mode)
    return extended(array, repeated, mode)


def _between(array: Symbol, axis: int, fills: Sequence[Symbol], widths: Sequence[Length]) -> Symbol:
    """`array` with a fill before it and one after it, each broadcast to its width."""
    first, last = (
        spread(fill, resized(array, axis, width)) for fill, width in zip(fills, widths, strict=True)
    )
    return concatenate([first, array, last], axis)


def _extrapolated(array: Symbol, axis: int, before: Length, after: Length, mode: Mode) -> Symbol:
    """`array` with a padding that is computed from its own elements."""
    if mode == "linear_ramp":
        up, down = (
            np.linspace(
                np.int64(0), along(array, axis, edge), width, False, dtype=array.dtype, axis=axis
            )
            for edge, width in [(0, before), (-1, after)]
        )
        return concatenate([up, array, np.flip(down, axis)], axis)
    fill = _STATISTICS[mode](array, axis, keepdims=True)
    fill = fill.round() if is_integer(array.dtype) else fill
    return _between(array, axis, [fill.astype(array.dtype)] * 2, (before, after))


def _constant(array: Symbol, value: Any) -> Symbol:
    """`value` in the dtype of `array`. As in NumPy, an int wraps around: -1 pads uint8 with 255."""
    if not is_single(value):
        raise InputError(f"constant_values has one number for each side, not {value!r}.")
    return converted(array.graph, np.array(value) if type(value) is int else value, array.dtype)


def _pairs(value: Any, rank: int) -> list[list[Any]]:
    """What is before and after each axis, from one for all, one pair for all, or one for each."""
    items = listed(value)
    pairs = [items] if all(map(is_single, items)) else [listed(item) for item in items]
    if len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise InputError(f"{value} is not a (before, after) for each of {rank} axes.")
    return [[pair[0], pair[-1]] for pair in pairs] * (rank // len(pairs))
