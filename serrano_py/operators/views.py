"""Views: operators that only change how their input is indexed, and so seldom cost a copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Unpack

import numpy as np

from serrano_py.core import assumptions
from serrano_py.core.assumptions import fits, is_equal, is_less, maximum, minimum, show
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError
from serrano_py.core.layout import Layout
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.settings import axes_in, axis_in, integer, integers, length_of
from serrano_py.core.sizes import Dim, Dims, ceil_divide, product, variable
from serrano_py.core.specs import TensorSpec, unknown

_ENDLESS = 2**62  # no axis is this long, so exporters write larger numbers for "to the end"


class ViewOperator(Operator):
    """An operator whose result is its input's memory under another layout."""

    _moves_elements = True

    def view(self, layout: Layout, dims: Dims) -> Layout | None:
        """Where the result, of shape `dims`, lies; None if the input must be made dense first."""
        raise NotImplementedError


class Reshaping(ViewOperator):
    """An operator that keeps the elements in their order. A subclass defines only `infer`."""

    def view(self, layout: Layout, dims: Dims) -> Layout | None:
        return layout.reshape(dims)

    def forward(self, x: Array) -> list[Array]:
        shape: Any = self.infer(TensorSpec(x.shape, bool))[0].dims
        return [x.reshape(shape)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [upstream[0].reshape(inputs[0].lengths)]


class IdentityOperator(Reshaping):
    """x itself."""

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [x]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return upstream


class StopGradientOperator(Reshaping):
    """x itself, through which no gradient flows."""

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [x]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [None]


class ReshapeOperator(Reshaping):
    """x in another shape, in which -1 stands for what is left.

    Unless `allowzero` is set, 0 stands for the length that x has on that axis, as in ONNX.
    """

    _symbolic_settings = ("shape",)

    def __init__(self, shape: Any, allowzero: bool = False, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.shape, self.allowzero = required(shape, "shape"), bool(allowzero)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        dims = list(_numbered(self.shape))
        for axis, dim in enumerate(dims[: 0 if self.allowzero else x.ndim]):
            if dim != x.dims[axis] and is_equal(dim, 0):
                dims[axis] = x.dims[axis]
        open_axes = [axis for axis, dim in enumerate(dims) if is_less(dim, 0)]
        if len(open_axes) == 1 and is_equal(dims[open_axes[0]], -1):
            rest = product(dim for axis, dim in enumerate(dims) if axis not in open_axes)
            if rest != 0:
                dims[open_axes.pop()] = x.size // rest
        if open_axes or not fits(product(dims), x.size):
            raise InputError(f"cannot reshape {show(x.dims)} to {show(self.shape)}.")
        return [TensorSpec(dims, x.dtype)]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return [unknown(length_of(self.shape), x.dtype)]


class FlattenOperator(Reshaping):
    """x as a matrix, with the axes before `axis` as its rows."""

    def __init__(self, axis: int = 1, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis = integer(axis, "axis")

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        axis = x.ndim if self.axis == x.ndim else axis_in(self.axis, x.ndim)
        return [TensorSpec((product(x.dims[:axis]), product(x.dims[axis:])), x.dtype)]


class SqueezeOperator(Reshaping):
    """x without the given axes of length 1; by default, without all of them."""

    _symbolic_settings = ("axes",)

    def __init__(self, axes: Any = None, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axes = integers(axes, "axes")

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if self.axes is None:
            return [TensorSpec([dim for dim in x.dims if not is_equal(dim, 1)], x.dtype)]
        axes = axes_in(self.axes, x.ndim)
        if not all(fits(x.dims[axis], 1) for axis in axes):
            raise InputError(f"cannot drop the axes {axes} of {show(x.dims)}: each must be 1.")
        return [TensorSpec([d for axis, d in enumerate(x.dims) if axis not in axes], x.dtype)]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return [unknown(x.ndim - length_of(self.axes), x.dtype)]


class UnsqueezeOperator(Reshaping):
    """x with axes of length 1 at the given positions of the result."""

    _symbolic_settings = ("axes",)

    def __init__(self, axes: Any, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axes = required(axes, "axes")

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        dims = list(x.dims)
        for axis in sorted(axes_in(self.axes, x.ndim + len(self.axes))):
            dims.insert(axis, 1)
        return [TensorSpec(dims, x.dtype)]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return [unknown(x.ndim + length_of(self.axes), x.dtype)]


class TransposeOperator(ViewOperator):
    """x with its axes in the order `perm`; by default, reversed."""

    def __init__(self, perm: Any = None, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.perm = integers(perm, "perm")

    def order(self, rank: int) -> tuple[int, ...]:
        if self.perm is not None and len(self.perm) != rank:
            raise InputError(f"the permutation {self.perm} does not fit a tensor of rank {rank}.")
        return axes_in(range(rank)[::-1] if self.perm is None else self.perm, rank)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec([x.dims[axis] for axis in self.order(x.ndim)], x.dtype)]

    def view(self, layout: Layout, dims: Dims) -> Layout:
        return layout.permute(self.order(len(dims)))

    def forward(self, x: Array) -> list[Array]:
        return [x.transpose(self.order(x.ndim))]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [upstream[0].transpose(np.argsort(self.order(inputs[0].ndim)))]


class BroadcastOperator(ViewOperator):
    """x broadcast against `shape`."""

    _symbolic_settings = ("shape",)

    def __init__(self, shape: Any, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.shape = required(shape, "shape")

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec(assumptions.broadcast(x.dims, checked_shape(self.shape)), x.dtype)]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return [unknown(max(x.ndim, length_of(self.shape)), x.dtype)]

    def view(self, layout: Layout, dims: Dims) -> Layout:
        return layout.broadcast(dims)

    def forward(self, x: Array) -> list[Array]:
        return [np.broadcast_to(x, np.broadcast_shapes(x.shape, self.shape))]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return upstream


class StridedOperator(ViewOperator):
    """A gather along `axis` whose indices, of this `shape`, go up from `start` in even `steps`.

    Only the compiler makes one, and it has checked that the indices are in range.
    """

    def __init__(self, axis: int, start: int, shape: Sequence[int], steps: Sequence[int]) -> None:
        super().__init__()
        self.axis, self.start, self.shape, self.steps = axis, start, tuple(shape), tuple(steps)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [x.with_dims([*x.dims[: self.axis], *self.shape, *x.dims[self.axis + 1 :]])]

    def view(self, layout: Layout, dims: Dims) -> Layout:
        before, (stride, *after) = layout.strides[: self.axis], layout.strides[self.axis :]
        strides = (*before, *(step * stride for step in self.steps), *after)
        return Layout(dims, strides, layout.offset + self.start * stride)

    def indices(self) -> Array:
        terms = map(np.multiply, np.indices(self.shape, sparse=True), self.steps)
        return np.asarray(sum(terms, self.start))

    def forward(self, x: Array) -> list[Array]:
        return [x.take(self.indices(), self.axis)]


class Cut(NamedTuple):
    """What a slice keeps of one axis."""

    axis: int
    start: Dim
    length: Dim
    step: Dim


class Slicing(Operator):
    """The settings that choose a slice, with ONNX's meaning: bounds are clamped to the axis."""

    _symbolic_settings: ClassVar[tuple[str, ...]] = ("starts", "ends", "axes", "steps")

    def __init__(
        self,
        starts: Any,
        ends: Any,
        axes: Any = None,
        steps: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.starts, self.ends = required(starts, "starts"), required(ends, "ends")
        self.axes, self.steps = integers(axes, "axes"), integers(steps, "steps")

    def cuts(self, dims: Dims) -> Iterator[Cut]:
        count = len(self.starts)
        axes = axes_in(range(count) if self.axes is None else self.axes, len(dims))
        steps = (1,) * count if self.steps is None else self.steps
        if not count == len(self.ends) == len(axes) == len(steps):
            raise InputError("starts, ends, axes and steps must have one length.")
        for axis, start, end, step in zip(axes, self.starts, self.ends, steps, strict=True):
            yield Cut(axis, *_clamp(dims[axis], start, end, step))

    def window(self, layout: Layout) -> Layout:
        for cut in self.cuts(layout.dims):
            layout = layout.slice(*cut)
        return layout

    def numpy_index(self, shape: tuple[int, ...]) -> tuple[Any, ...]:
        index = [slice(None)] * len(shape)
        for axis, start, length, step in self.cuts(shape):
            end: Any = start + length * step
            index[axis] = slice(start, end if end >= 0 else None, step) if length else slice(0)
        return *index, ...


def _clamp(length: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim, Dim]:
    if is_equal(step, 0):
        raise InputError("a step cannot be 0.")
    if isinstance(step, int):
        step = max(-(2**40), min(step, 2**40))  # so that a stride in bytes fits in 64 bits
    backward = bool(is_less(step, 0))

    def clamped(index: Dim, lowest: int) -> Dim:
        highest = length - backward
        if isinstance(index, int) and abs(index) >= _ENDLESS:
            return highest if index > 0 else minimum(lowest, highest)
        if (negative := is_less(index, 0)) is None:
            return variable()
        return minimum(maximum(index + length if negative else index, lowest), highest)

    first, last = clamped(start, 0), clamped(end, -backward)
    span, stride = (first - last, -step) if backward else (last - first, step)
    return first, ceil_divide(maximum(span, 0), stride), step


class SliceOperator(Slicing, ViewOperator):
    """x[start:end:step] on each of the given axes; by default, on the first ones."""

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        dims = list(x.dims)
        for cut in self.cuts(x.dims):
            dims[cut.axis] = cut.length
        return [TensorSpec(dims, x.dtype)]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        if isinstance(self.axes, TensorSpec):
            return [unknown(x.ndim, x.dtype)]
        axes = axes_in(range(length_of(self.starts)) if self.axes is None else self.axes, x.ndim)
        return [TensorSpec([None if i in axes else d for i, d in enumerate(x.dims)], x.dtype)]

    def view(self, layout: Layout, dims: Dims) -> Layout:
        return self.window(layout)

    def forward(self, x: Array) -> list[Array]:
        return [x[self.numpy_index(x.shape)]]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        unslice = UnsliceOperator(inputs[0].lengths, self.starts, self.ends, self.axes, self.steps)
        return [unslice(*upstream)]


class Assembly(Operator):
    """An operator whose result is its inputs, each copied to its own region, among zeros."""

    #: Whether any of the result is left for the zeros.
    has_gaps = True

    def regions(self, result: Layout, shapes: list[Dims]) -> list[Layout]:
        """Where in the result each input goes."""
        raise NotImplementedError


class UnsliceOperator(Slicing, Assembly):
    """Zeros of the given shape, with x in the given slice of them."""

    _symbolic_settings = ("shape", *Slicing._symbolic_settings)

    def __init__(
        self,
        shape: Any,
        starts: Any,
        ends: Any,
        axes: Any = None,
        steps: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(starts, ends, axes, steps, **options)
        self.shape = required(shape, "shape")

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        window = self.window(Layout.dense(checked_shape(self.shape)))
        if not assumptions.all_fit(window.dims, x.dims):
            raise InputError(f"cannot put {show(x.dims)} in a slice of {show(window.dims)}.")
        return [TensorSpec(self.shape, x.dtype)]

    def regions(self, result: Layout, shapes: list[Dims]) -> list[Layout]:
        return [self.window(result)]

    def forward(self, x: Array) -> list[Array]:
        result = np.zeros(self.shape, x.dtype)
        result[self.numpy_index(self.shape)] = x
        return [result]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [SliceOperator(self.starts, self.ends, self.axes, self.steps)(*upstream)]


def required(value: Any, name: str) -> Any:
    """The setting `name` as `integers` gives it, where it has no default."""
    if value is None:
        raise InputError(f"{name} must be integers, not None.")
    return integers(value, name)


def _numbered(shape: Dims) -> Dims:
    if any(isinstance(dim, str) for dim in shape):
        raise InputError(f"the shape {shape} names an axis, which only a graph's inputs can do.")
    return shape


def checked_shape(shape: Dims) -> Dims:
    if any(is_less(dim, 0) for dim in _numbered(shape)):
        raise InputError(f"the shape {show(shape)} has a negative length.")
    return shape
