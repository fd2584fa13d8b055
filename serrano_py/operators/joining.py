"""Joining tensors, splitting them, and repeating them."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from serrano_py.core.assumptions import all_fit, fits, is_less, minimum, show
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError
from serrano_py.core.layout import Layout
from serrano_py.core.operator import Gradients, Options, Symbols
from serrano_py.core.settings import axis_in, integer, integers, length_of
from serrano_py.core.sizes import Dim, Dims, ceil_divide, starts, total
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite
from serrano_py.operators.views import (
    Assembly,
    BroadcastOperator,
    SliceOperator,
    UnsqueezeOperator,
    checked_shape,
    required,
)

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def with_length(x: TensorSpec, axis: int, length: Dim | None) -> TensorSpec:
    return TensorSpec([*x.dims[:axis], length, *x.dims[axis + 1 :]], x.dtype)


class ConcatOperator(Assembly):
    """The inputs end to end along `axis`."""

    _moves_elements = True
    has_gaps = False

    def __init__(self, axis: int = 0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis = integer(axis, "axis")

    def infer(self, first: TensorSpec, *others: TensorSpec) -> list[TensorSpec]:
        axis = axis_in(self.axis, first.ndim)
        for other in others:
            if other.dtype != first.dtype:
                raise InputError(f"cannot join {first.dtype} with {other.dtype}: cast one.")
            if other.ndim != first.ndim or not all_fit(
                with_length(first, axis, 0).dims, with_length(other, axis, 0).dims
            ):
                raise InputError(
                    f"cannot join {show(first.dims)} with {show(other.dims)} along axis {axis}."
                )
        lengths = list(zip(first.dims, *(x.dims for x in others), strict=True))
        dims = [next((n for n in each if isinstance(n, int)), each[0]) for each in lengths]
        return [with_length(first.with_dims(dims), axis, total(lengths[axis]))]

    def regions(self, result: Layout, shapes: list[Dims]) -> list[Layout]:
        axis = axis_in(self.axis, len(result.dims))
        lengths = [shape[axis] for shape in shapes]
        return [result.slice(axis, *part) for part in zip(starts(lengths), lengths, strict=True)]

    def forward(self, *inputs: Array) -> list[Array]:
        return [np.concatenate(inputs, self.axis)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        split = SplitOperator(self.axis, [x.lengths[self.axis] for x in inputs])
        return upstream[0].record(split, upstream)


class StackOperator(Composite):
    """The inputs, which have one shape, side by side along a new `axis`."""

    def __init__(self, axis: int = 0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis = integer(axis, "axis")

    def compose(self, first: Symbol, *others: Symbol) -> list[Symbol]:
        return [ConcatOperator(self.axis)(*map(UnsqueezeOperator(self.axis), (first, *others)))]


class SplitOperator(Composite):
    """x cut along `axis` into pieces of the given `sizes`, or into `parts` equal ones.

    Where the axis does not divide evenly, the last part is the shorter.
    """

    _takes_strings = True
    _symbolic_settings = ("sizes",)

    def __init__(
        self,
        axis: int = 0,
        sizes: Any = None,
        parts: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.axis, self.sizes = integer(axis, "axis"), integers(sizes, "sizes")
        self.parts = None if parts is None else integer(parts, "parts")
        if (sizes is None) == (parts is None) or (self.parts is not None and self.parts < 1):
            raise InputError("Split: give either sizes, or a positive number of parts.")

    def _sizes(self, length: Dim) -> Dims:
        if self.parts is not None:
            each = ceil_divide(length, self.parts)
            ends = [minimum(each * part, length) for part in range(self.parts)] + [length]
            return tuple(end - start for start, end in itertools.pairwise(ends))
        if any(is_less(size, 0) for size in self.sizes) or not fits(total(self.sizes), length):
            raise InputError(f"cannot split a length of {show(length)} into {show(self.sizes)}.")
        return tuple(self.sizes)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        axis = axis_in(self.axis, x.ndim)
        return [with_length(x, axis, size) for size in self._sizes(x.dims[axis])]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        axis = axis_in(self.axis, x.ndim)
        return [with_length(x, axis, None) for _ in range(length_of(self.sizes))]

    def compose(self, x: Symbol) -> list[Symbol]:
        sizes = self._sizes(x.spec.dims[self.axis])
        parts = zip(starts(sizes), sizes, strict=True)
        return [SliceOperator(start, start + size, self.axis)(x) for start, size in parts]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [ConcatOperator(self.axis)(*upstream)]


class TileOperator(Composite):
    """x repeated along each axis, as often as `repeats` says for it."""

    _takes_strings = True
    _symbolic_settings = ("repeats",)

    def __init__(self, repeats: Any, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.repeats = required(repeats, "repeats")

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if len(checked_shape(self.repeats)) != x.ndim:
            raise InputError(f"{show(x.dims)} needs {x.ndim} repeats, not {show(self.repeats)}.")
        return [TensorSpec([n * r for n, r in zip(x.dims, self.repeats, strict=True)], x.dtype)]

    def compose(self, x: Symbol) -> list[Symbol]:
        pairs = [(self.repeats[axis], length) for axis, length in enumerate(x.lengths)]
        spread = x.reshape([n for _, length in pairs for n in (1, length)])
        repeated = BroadcastOperator([n for pair in pairs for n in pair])(spread)
        return [repeated.reshape([count * length for count, length in pairs])]
