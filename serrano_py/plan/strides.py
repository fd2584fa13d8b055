"""Feeds that a plan reads where they lie, though they are not dense: transposes, slices and so on.

A plan is made for a *pattern* of strides, as it is for a pattern of sizes. The pattern keeps what
decides the order of loops and the kind of loads: which axis is innermost, which strides are small,
and which axes follow on from each other without a gap. Any other stride is a variable.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from numpy import ndarray

from serrano_py.core.dtypes import Array
from serrano_py.core.layout import SHORT, Layout
from serrano_py.core.sizes import Dim, Dims

#: A smaller array is copied in less time than it takes to find its pattern.
_FEWEST_BYTES = 1 << 17


class Spacing(enum.Enum):
    SMALL = "a number that is a part of the pattern"
    DENSE = "the stride of the axis inside it, times that one's length"
    OPEN = "the stride of the axis inside it, plus a variable"


class Stride(NamedTuple):
    axis: int
    spacing: Spacing
    #: The stride itself if it is small, and else its sign.
    factor: int
    #: The number of an open stride's variable.
    variable: int = 0


#: The strides of all the axes, from the innermost outwards.
Pattern: TypeAlias = tuple[Stride, ...]


def is_read_in_place(x: Any) -> bool:
    """Whether `x` is a large array that is not dense, and whose elements kernels can load."""
    return (
        type(x) is ndarray
        and x.nbytes >= _FEWEST_BYTES
        and not x.flags.c_contiguous
        and x.flags.aligned
        and x.dtype.isnative
        and not any(stride % x.itemsize for stride in x.strides)
    )


def pattern_of(array: Array, values: list[int]) -> Pattern:
    """The pattern of `array`. The values of its variables are appended to `values`."""
    pairs = zip(array.shape, array.strides, strict=True)
    strides = [0 if length == 1 else stride // array.itemsize for length, stride in pairs]
    pattern, inner, reach = [], 0, 0
    for axis in sorted(range(array.ndim), key=lambda axis: abs(strides[axis])):
        distance, sign = abs(strides[axis]), -1 if strides[axis] < 0 else 1
        if distance == reach and distance > 0:
            pattern.append(Stride(axis, Spacing.DENSE, sign))
        elif distance <= SHORT:
            pattern.append(Stride(axis, Spacing.SMALL, strides[axis]))
        else:
            pattern.append(Stride(axis, Spacing.OPEN, sign, len(values)))
            values.append(distance - inner)
        inner, reach = distance, distance * array.shape[axis]
    return tuple(pattern)


def layout_of(pattern: Pattern, dims: Dims, variables: Sequence[Dim]) -> Layout:
    """The inverse of `pattern_of`, in symbolic sizes."""
    strides: dict[int, Dim] = {}
    inner: Dim = 0
    reach: Dim = 0
    for axis, spacing, factor, variable in pattern:
        if spacing is Spacing.SMALL:
            inner, strides[axis] = abs(factor), factor
        else:
            inner = reach if spacing is Spacing.DENSE else inner + variables[variable]
            strides[axis] = factor * inner
        reach = inner * dims[axis]
    return Layout(dims, tuple(strides[axis] for axis in range(len(dims))))
