"""Convolutions over any number of axes, and their transposes.

`ConvOperator` is a composite that moves the channels last and calls `CorrelateOperator`, the
primitive that has kernels. The NumPy forms use im2col: they unfold the input into patches, and
multiply those by the filters as a matrix. A transposed convolution is the reverse (col2im): a
matrix product gives the patches, and `FoldOperator` adds them up. Where it can, it is computed as
an ordinary convolution instead, whose channels are then interleaved.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, Unpack

from serrano_py.core.assumptions import all_fit, fits, is_less, show
from serrano_py.core.dtypes import Array, promoted, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.settings import integer, integers
from serrano_py.core.sizes import Dims, product
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite
from serrano_py.operators.windows import (
    FoldOperator,
    UnfoldOperator,
    Window,
    channels_first,
    channels_last,
    checked,
)

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

#: Phases may add at most one pixel to so many of the image's, on each axis. Beyond that, the
#: products with padding cost more than the patches of col2im do.
_PIXELS_PER_ADDED = 4


class Filtering(Operator):
    """The settings of a convolution, whose channels form `groups` that do not mix."""

    def __init__(self, window: Window, groups: int = 1, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.window = Window.restored(window)
        (self.groups,) = checked([integer(groups, "groups")], 1, 1, "groups")

    def check_weight(self, w: TensorSpec) -> None:
        if not all_fit(w.dims[2:], self.window.kernel) or not fits(w.dims[0] % self.groups, 0):
            raise InputError(
                f"the weight must be (a multiple of {self.groups}, any, *{self.window.kernel}),"
                f" not {show(w.dims)}."
            )

    def is_depthwise(self, w: TensorSpec) -> bool:
        """Whether each channel has one filter to itself, so that no matrix product is left."""
        return self.groups > 1 and w.dims[:2] == (self.groups, 1)

    def spread(self, y: Symbol, w: Symbol) -> Symbol:
        """The patches for col2im: at each pixel of `y`, its channels times the filters `w`."""
        out_shape, taps = y.lengths[:-1], self.window.taps
        each, channels = w.lengths[0] // self.groups, w.lengths[1]
        if self.is_depthwise(w.spec):
            return y[..., None, :] * w.reshape(self.groups, taps).T
        filters = w.reshape(self.groups, each, channels, taps).mT
        rows = y.reshape(product(out_shape), self.groups, each).transpose(1, 0, 2)
        patches = rows @ filters.reshape(self.groups, each, taps * channels)
        patches = patches.reshape(self.groups, product(out_shape), taps, channels)
        return patches.transpose(1, 2, 0, 3).reshape(*out_shape, taps, self.groups * channels)

    def for_input(self, x: Symbol, w: Symbol, g: Symbol) -> Any:
        """The gradient for `x` of its convolution with `w`, given the gradient `g` of the result.

        With a stride of 1 that is itself a convolution, by the filters flipped and with their input
        and output channels swapped. Otherwise it is col2im.
        """
        if (window := self.window.mirrored()) is None:
            return FoldOperator(self.window, x.lengths[1:-1])(self.spread(g, w))
        each, channels = w.lengths[0] // self.groups, w.lengths[1]
        swapped = w.reshape(self.groups, each, channels, window.taps).transpose(0, 2, 1, 3)
        flipped = swapped[..., ::-1].reshape(self.groups * channels, each, *window.kernel)
        return CorrelateOperator(window, self.groups)(g, flipped)


class CorrelateOperator(Filtering):
    """Each of the filters (filters, channels, *kernel) times each patch of x, channels last."""

    def infer(self, x: TensorSpec, w: TensorSpec) -> list[TensorSpec]:
        self.window.check_rank(x)
        self.check_weight(w)
        if not fits(x.dims[-1], w.dims[1] * self.groups):
            raise InputError(
                f"the input has {show(x.dims[-1])} channels, but the weight {show(w.dims)}"
                f" with groups={self.groups} needs {show(w.dims[1] * self.groups)}."
            )
        out_shape = self.window.output_lengths(x.dims[1:-1])
        return [TensorSpec((x.dims[0], *out_shape, w.dims[0]), promoted(x.dtype, w.dtype))]

    def forward(self, x: Array, w: Array) -> list[Array]:
        (patches,) = UnfoldOperator(self.window).forward(x)
        *out_shape, taps, _ = patches.shape
        count, filters, channels = math.prod(out_shape), w.shape[0] // self.groups, w.shape[1]
        left = patches.reshape(count, taps, self.groups, channels).transpose(2, 0, 3, 1)
        right = w.reshape(self.groups, filters, channels * taps).swapaxes(1, 2)
        y = left.reshape(self.groups, count, channels * taps) @ right
        return [y.swapaxes(0, 1).reshape(*out_shape, w.shape[0])]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (x, w), (g,) = inputs, upstream
        if self.is_depthwise(w.spec):
            seen = UnfoldOperator(self.window)(x)
            for_w = (seen * g[..., None, :]).sum(range(g.ndim - 1)).T
        else:
            for_w = FilterGradientOperator(self.window, self.groups)(x, g).mT
        return [self.for_input(x, w, g), for_w.reshape(w.lengths)]


class FilterGradientOperator(Filtering):
    """The sum, over output pixels, of g times the patch of x there: (filters, taps, channels)."""

    def infer(self, x: TensorSpec, g: TensorSpec) -> list[TensorSpec]:
        self.window.check_rank(x)
        divides = all(fits(each.dims[-1] % self.groups, 0) for each in (x, g) if each.ndim)
        wanted = (x.dims[0], *self.window.output_lengths(x.dims[1:-1]))
        if not (divides and all_fit(g.dims[:-1], wanted) and g.dtype == x.dtype):
            raise InputError(f"{show(g.dims)} is not the result of convolving {show(x.dims)}.")
        return [TensorSpec((g.dims[-1], self.window.taps, x.dims[-1] // self.groups), x.dtype)]

    def forward(self, x: Array, g: Array) -> list[Array]:
        (patches,) = UnfoldOperator(self.window).forward(x)
        return [self.of_patches(patches, g, patches.shape, g.shape[-1])]

    def of_patches(self, patches: Any, g: Any, shape: tuple[Any, ...], filters: Any) -> Any:
        """The result, on arrays or on symbols, given patches of this `shape`."""
        count, taps, channels = product(shape[:-2]), self.window.taps, shape[-1] // self.groups
        columns = patches.reshape(count, taps, self.groups, channels).transpose(2, 0, 1, 3)
        transposed = g.reshape(count, self.groups, filters // self.groups).transpose(1, 2, 0)
        totals = transposed @ columns.reshape(self.groups, count, taps * channels)
        return totals.reshape(filters, taps, channels)

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (x, g), (filters, _, channels) = inputs, outputs[0].lengths
        w = upstream[0].mT.reshape(filters, channels, *self.window.kernel)
        return [self.for_input(x, w, g), CorrelateOperator(self.window, self.groups)(x, w)]


class ConvOperator(Filtering, Composite):
    """ONNX's Conv: x is (batch, channels, *lengths), and w is (filters, channels, *kernel)."""

    def compose(self, x: Symbol, w: Symbol, bias: Symbol | None = None) -> list[Symbol]:
        self.window.check_rank(x.spec)
        dtype = promoted(x.dtype, w.dtype)
        x, w = x.astype(widened(dtype)), w.astype(widened(dtype))
        y = CorrelateOperator(self.window, self.groups)(channels_last(x), w)
        return [channels_first(_biased(y, bias).astype(dtype))]


class ConvTransposeOperator(Filtering, Composite):
    """ONNX's ConvTranspose: the gradient of a convolution for its input.

    The result is longer by `output_padding`. If `lengths` gives its lengths, the window must be
    one that finds its own pads.
    """

    def __init__(
        self,
        window: Window,
        groups: int = 1,
        output_padding: Any = None,
        lengths: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(window, groups, **options)
        rank = len(self.window.kernel)
        self.output_padding = checked(integers(output_padding, "pads"), rank, 0, "output_padding")
        self.lengths = None if lengths is None else checked(lengths, rank, 0, "output_shape")

    def compose(self, x: Symbol, w: Symbol, bias: Symbol | None = None) -> list[Symbol]:
        self.window.check_rank(x.spec)
        self.check_weight(w.spec)
        if not fits(x.spec.dims[1], w.spec.dims[0]):
            raise InputError(
                f"the input has {show(x.spec.dims[1])} channels, but the weight"
                f" {show(w.spec.dims)} needs {show(w.spec.dims[0])}."
            )
        dtype = promoted(x.dtype, w.dtype)
        x, w = x.astype(widened(dtype)), w.astype(widened(dtype))
        lengths = self.lengths or [self._length(*each) for each in enumerate(x.lengths[2:])]
        if self._suits_phases(x.spec.dims[2:]):
            y = self._by_phases(channels_last(x), w, lengths)
        else:
            fold = FoldOperator(self.window._replace(after=self.output_padding), lengths)
            y = fold(self.spread(channels_last(x), w))
        return [channels_first(_biased(y, bias).astype(dtype))]

    def _suits_phases(self, image: Dims) -> bool:
        """A plan guards the answer. Empty images and results are left to col2im."""
        window = self.window
        is_plain = self.groups == 1 and window.same is None and set(window.dilations) == {1}
        is_covered = all(map(operator.le, self.output_padding, window.after))
        if not (is_plain and is_covered) or any(map(operator.mod, window.kernel, window.strides)):
            return False
        phase = self._window_of_phases()
        for axis, length in enumerate(image):
            added = phase.before[axis] + phase.after[axis] - (phase.kernel[axis] - 1)
            is_long = is_less(_PIXELS_PER_ADDED * max(added, 0), length)
            if not (is_long and is_less(0, self._length(axis, length))):
                return False
        return True

    def _window_of_phases(self) -> Window:
        """That of a full convolution, less the pixels whose every phase would be cropped."""
        window = self.window
        taps = [*map(operator.floordiv, window.kernel, window.strides)]
        cropped = [*window.before, *map(operator.sub, window.after, self.output_padding)]
        ends = zip(taps * 2, cropped, window.strides * 2, strict=True)
        return Window.of(taps, pads=[max(n - 1 - crop // stride, 0) for n, crop, stride in ends])

    def _by_phases(self, x: Symbol, w: Symbol, lengths: Sequence[Any]) -> Symbol:
        """A sub-pixel convolution, which needs no patches in memory.

        Along an axis of stride s, the outputs whose index is r modulo s meet only the taps that are
        r modulo s. So each such *phase* is an ordinary convolution by those taps, flipped. All the
        phases are computed as the channels of one convolution, and then interleaved. As in any
        padded convolution, a weight that is not finite gives NaN where it meets the padding.
        """
        phase, strides = self._window_of_phases(), self.window.strides
        (channels, filters, *_), taps, rank = w.lengths, phase.kernel, len(strides)
        split = w.reshape(channels, filters, *chain(*zip(taps, strides, strict=True)))
        of_taps, of_phases = range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2)
        flipped = split.transpose(*of_phases, 1, 0, *of_taps)[..., *[slice(None, None, -1)] * rank]
        stacked = flipped.reshape(math.prod(strides) * filters, channels, *taps)
        y = CorrelateOperator(phase)(x, stacked)

        batch, *pixels, _ = y.lengths
        order = chain(*((1 + axis, 1 + rank + axis) for axis in range(rank)))
        y = y.reshape(batch, *pixels, *strides, filters).transpose(0, *order, -1)
        y = y.reshape(batch, *map(operator.mul, pixels, strides), filters)

        crops = []
        for axis, length in enumerate(lengths):
            skipped = taps[axis] - 1 - phase.before[axis]
            start = self.window.before[axis] - skipped * strides[axis]
            crops.append(slice(start, start + length))
        return y[:, *crops]

    def _length(self, axis: int, length: Any) -> Any:
        window = self.window
        if window.same is not None:
            return length * window.strides[axis]
        covered = (length - 1) * window.strides[axis] + window.extents[axis]
        return covered + (self.output_padding[axis] - window.before[axis] - window.after[axis])


def _biased(y: Symbol, bias: Symbol | None) -> Symbol:
    if bias is None:
        return y
    if not all_fit(bias.spec.dims, y.spec.dims[-1:]):
        raise InputError(f"the bias must be {show(y.spec.dims[-1:])}, not {show(bias.spec.dims)}.")
    return y + bias.astype(y.dtype)
