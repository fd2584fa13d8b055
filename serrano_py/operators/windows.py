"""The sliding windows of convolution and pooling, with im2col (`Unfold`) and col2im (`Fold`).

Each position of a window makes one *output pixel*. A *tap* is one element of the window's kernel,
and the input pixels under all the taps are that output pixel's *patch*.

Below the public operators an image is (batch, *lengths, channels), or NHWC. With the channels last,
a vector holds neighbouring channels of one pixel, so no stride, dilation or border splits one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Unpack

import numpy as np

from serrano_py.core.assumptions import fits, is_less, show
from serrano_py.core.dtypes import Array, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.settings import integers, number
from serrano_py.core.sizes import Dim, Dims, ceil_divide, larger, smaller
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.views import TransposeOperator, checked_shape

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

_LARGEST = 2**31 - 1  # of any setting, so that products of them and of lengths fit in 64 bits
_MOST_TAPS = 2**24  # a kernel lists all the taps, however small the image is

#: For "same" padding: which end gets the extra pad, if the total is odd.
OddPad = Literal["first", "last"]


class Slide(NamedTuple):
    """A window along one axis, with `length` input pixels and `outputs` output pixels.

    Tap t of output pixel p reads the input pixel `p * stride + t * dilation - before`.
    """

    length: Any
    outputs: Any
    taps: Any
    stride: Any
    dilation: Any
    before: Any

    def clipped(self) -> Slide:
        """Without the taps at either end that read only padding, whichever the output pixel.

        A window may be far longer than its image, which is how some exporters spell a global pool.
        """
        last_start = (self.outputs - 1) * self.stride
        first = larger(ceil_divide(self.before - last_start, self.dilation), 0)
        end = smaller(ceil_divide(self.length + self.before, self.dilation), self.taps)
        return self._replace(
            taps=larger(end - first, 1), before=self.before - first * self.dilation
        )


class Window(NamedTuple):
    """The shape of a window, and how it moves. `Window.of` makes one from unchecked settings."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    #: If set, the pads follow from the lengths, and `after` is only added to what is covered.
    same: OddPad | None = None
    #: ONNX's `ceil_mode`: whether the last window may hang over the end of the padding.
    ceil: bool = False

    @staticmethod
    def of(
        kernel: Sequence[int],
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        same: OddPad | None = None,
        ceil: bool = False,
    ) -> Window:
        """`pads` are in ONNX's order: those before each axis, and then those after."""
        rank = len(kernel)
        pads = checked(pads, 2 * rank, 0, "pads")
        window = Window(
            checked(kernel, rank, 1, "the kernel's lengths"),
            checked(strides, rank, 1, "strides"),
            checked(dilations, rank, 1, "dilations"),
            pads[:rank],
            pads[rank:],
            same,
            ceil and same is None,
        )
        if not rank or window.taps > _MOST_TAPS or max(window.extents) > _LARGEST:
            raise InputError(
                "a window must have an axis, at most 2**24 taps and a span below 2**31,"
                f" not the shape {window.kernel} and the dilations {window.dilations}."
            )
        return window

    @staticmethod
    def restored(fields: Sequence[Any]) -> Window:
        """A window from its fields, which may be plain tuples that a file gave."""
        kernel, strides, dilations, before, after, same, ceil = fields
        return Window.of(kernel, strides, dilations, (*before, *after), same, bool(ceil))

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def extents(self) -> tuple[int, ...]:
        """The elements from the first tap to the last, on each axis."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    @property
    def pads(self) -> bool:
        """Whether any tap may lie outside the image."""
        return bool(self.same or self.ceil or any(self.before) or any(self.after))

    @property
    def pads_are_below_kernel(self) -> bool:
        pads = zip(self.before + self.after, self.kernel * 2, strict=True)
        return all(pad < length for pad, length in pads)

    def mirrored(self) -> Window | None:
        """The window of the transposed convolution, if that is a plain one (at stride 1)."""
        if self.ceil or any(stride != 1 for stride in self.strides):
            return None
        if self.same is not None:
            return self._replace(same="first" if self.same == "last" else "last")
        margins = zip(self.extents * 2, self.before + self.after, strict=True)
        pads = [extent - 1 - pad for extent, pad in margins]
        return Window.of(self.kernel, None, self.dilations, pads) if min(pads) >= 0 else None

    def check_rank(self, x: TensorSpec) -> None:
        if x.ndim != len(self.kernel) + 2:
            raise InputError(
                f"the window {self.kernel} needs an input of rank {len(self.kernel) + 2},"
                f" not {show(x.dims)}."
            )

    def output_lengths(self, lengths: Dims) -> Dims:
        """The number of output pixels on each axis, for an input of these `lengths`."""
        counts = tuple(self._output_length(axis, length) for axis, length in enumerate(lengths))
        if self.same is None and any(is_less(count, 1) for count in counts):
            raise InputError(
                f"a window that spans {self.extents} does not fit in {show(lengths)}"
                f" with the pads {self.before + self.after}."
            )
        return counts

    def _output_length(self, axis: int, length: Dim) -> Dim:
        stride, before = self.strides[axis], self.before[axis]
        if self.same is not None:
            return ceil_divide(length, stride)
        room = length + before + self.after[axis] - self.extents[axis]
        if not self.ceil:
            return room // stride + 1
        # The window that hangs over is dropped if it would start in the padding.
        starting_inside = larger(ceil_divide(length + before, stride), ceil_divide(room, stride))
        return smaller(ceil_divide(room, stride) + 1, starting_inside)

    def slides(self, lengths: Dims, outputs: Dims) -> tuple[Slide, ...]:
        before = (self._before(axis, *each) for axis, each in enumerate(zip(lengths, outputs)))  # noqa: B905
        return tuple(
            map(Slide, lengths, outputs, self.kernel, self.strides, self.dilations, before)
        )

    def margins(self, lengths: Dims) -> list[tuple[Dim, Dim]]:
        """The pixels of padding before and after each axis of an image of these `lengths`."""
        if self.same is None and not self.ceil:
            return list(zip(self.before, self.after, strict=True))
        slides = zip(self.slides(lengths, self.output_lengths(lengths)), self.extents, strict=True)
        return [
            (s.before, larger((s.outputs - 1) * s.stride + extent - s.before - s.length, 0))
            for s, extent in slides
        ]

    def _before(self, axis: int, length: Dim, outputs: Dim) -> Dim:
        if self.same is None:
            return self.before[axis]
        covered = (outputs - 1) * self.strides[axis] + self.extents[axis] + self.after[axis]
        return (larger(covered - length, 0) + (self.same == "first")) // 2


def checked(values: Sequence[int] | None, count: int, least: int, name: str) -> tuple[int, ...]:
    """`count` integers from `least` up, which is also their default."""
    found = (least,) * count if values is None else tuple(values)
    if len(found) != count or not all(type(n) is int and least <= n <= _LARGEST for n in found):
        raise InputError(f"{name} must be {count} integers from {least} to 2**31, not {found}.")
    return found


def overlaps(slides: Sequence[Slide]) -> Iterator[tuple[int, tuple[Any, ...], tuple[Any, ...]]]:
    """For each tap that meets the image: its number, and slices of the output and of the input.

    The two slices pair each output pixel with the input pixel that this tap reads for it.
    """
    for by_axis in itertools.product(*map(_overlaps, slides)):
        taps, outputs, pixels = zip(*by_axis, strict=True)
        number = int(np.ravel_multi_index(taps, [slide.taps for slide in slides]))
        yield number, (slice(None), *outputs), (slice(None), *pixels)


def _overlaps(slide: Slide) -> Iterator[tuple[int, slice, slice]]:
    stride = slide.stride
    for tap in range(slide.taps):
        origin = tap * slide.dilation - slide.before
        first = max(0, -(origin // stride))
        end = min(slide.outputs, -((origin - slide.length) // stride))
        if first < end:
            yield (
                tap,
                slice(first, end),
                slice(origin + first * stride, origin + end * stride, stride),
            )


class UnfoldOperator(Operator):
    """im2col: the patch of each output pixel, as (batch, *output lengths, taps, channels).

    Taps outside the image read `fill`. `places` overrides the output lengths that the window gives.
    """

    _symbolic_settings = ("places",)

    def __init__(
        self, window: Window, places: Any = None, fill: float = 0, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.window, self.places = Window.restored(window), integers(places, "places")
        self.fill = number(fill, "fill")

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        self.window.check_rank(x)
        batch, *lengths, channels = x.dims
        outputs = self.window.output_lengths(tuple(lengths)) if self.places is None else self.places
        if len(outputs) != len(lengths):
            raise InputError(f"{show(x.dims)} cannot have the output lengths {show(outputs)}.")
        return [TensorSpec((batch, *checked_shape(outputs), self.window.taps, channels), x.dtype)]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        outputs = [None] * (x.ndim - 2)
        return [TensorSpec((x.dims[0], *outputs, self.window.taps, x.dims[-1]), x.dtype)]

    def forward(self, x: Array) -> list[Array]:
        shape: Any = self.infer(TensorSpec(x.shape, x.dtype))[0].dims
        patches = np.full(shape, self.fill, x.dtype)
        for tap, outputs, pixels in overlaps(self.window.slides(x.shape[1:-1], shape[1:-2])):
            patches[(*outputs, tap)] = x[pixels]
        return [patches]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [FoldOperator(self.window, inputs[0].lengths[1:-1])(*upstream)]


class FoldOperator(Operator):
    """col2im, the transpose of `Unfold`: each pixel is the sum of the taps that fall on it."""

    _symbolic_settings = ("lengths",)

    def __init__(self, window: Window, lengths: Any, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.window, self.lengths = Window.restored(window), integers(lengths, "lengths")

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        rank = len(self.window.kernel)
        if (x.ndim, len(self.lengths)) != (rank + 3, rank) or not fits(
            x.dims[-2], self.window.taps
        ):
            raise InputError(f"{show(x.dims)} are not patches of the window {self.window.kernel}.")
        return [TensorSpec((x.dims[0], *checked_shape(self.lengths), x.dims[-1]), x.dtype)]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec((x.dims[0], *[None] * (x.ndim - 3), x.dims[-1]), x.dtype)]

    def forward(self, x: Array) -> list[Array]:
        image = np.zeros((x.shape[0], *self.lengths, x.shape[-1]), widened(x.dtype))
        for tap, outputs, pixels in overlaps(self.window.slides(self.lengths, x.shape[1:-2])):
            image[pixels] += x[(*outputs, tap)]
        return [image]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [UnfoldOperator(self.window, inputs[0].lengths[1:-2])(*upstream)]


class ChannelsFirstOperator(TransposeOperator):
    """The transpose from our order of axes (NHWC) to the user's (NCHW).

    The compiler sinks it below whatever follows, until it meets the next `ChannelsLast` and the two
    cancel. So a network changes its layout only at its two ends.
    """

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [channels_last(*upstream)]


class ChannelsLastOperator(TransposeOperator):
    """The transpose from the user's order of axes to ours."""

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [channels_first(*upstream)]


def channels_first(x: Symbol) -> Symbol:
    return x.record(ChannelsFirstOperator([0, x.ndim - 1, *range(1, x.ndim - 1)]), [x])[0]


def channels_last(x: Symbol) -> Symbol:
    return x.record(ChannelsLastOperator([0, *range(2, x.ndim), 1]), [x])[0]
