"""Sampling images between their pixels: grid sampling, deformable convolution and col2im.

Interpolation is written as gathers and arithmetic, which have kernels, so it needs none itself.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from serrano_py.core.assumptions import fits, show
from serrano_py.core.dtypes import FLOAT64, INT64, is_float
from serrano_py.core.errors import InputError
from serrano_py.core.inference import check_shape
from serrano_py.core.operator import Gradients, Options, Symbols
from serrano_py.core.settings import integers, is_pending, length_of, one_of
from serrano_py.core.sizes import product
from serrano_py.core.specs import TensorSpec, unknown
from serrano_py.operators.arithmetic import ClipOperator, FloorOperator, MaxOperator, RoundOperator
from serrano_py.operators.composite import Composite, widen
from serrano_py.operators.indexing import GatherOperator, positions
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.views import BroadcastOperator
from serrano_py.operators.windows import (
    FoldOperator,
    UnfoldOperator,
    Window,
    channels_last,
    checked,
)

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

_FAR = 2.0**40  # outside any image, and yet safe to count from in int64
_CUBIC = -0.75
#: Up to this many channels would leave most of a vector empty, so its lanes hold samples instead.
_FEW_CHANNELS = 4


class Tap(NamedTuple):
    """One of the pixels that a sample reads along one axis."""

    pixel: Symbol
    weight: Any
    is_read: Any


def _weights(coordinate: Symbol, mode: str) -> list[tuple[Symbol, Any]]:
    """The pixels round `coordinate`, which may lie outside the image, and the share of each."""
    coordinate = ClipOperator()(coordinate, -_FAR, _FAR)
    if mode == "nearest":
        return [(RoundOperator()(coordinate).astype(INT64), 1)]
    floor = FloorOperator()(coordinate)
    low, t = floor.astype(INT64), coordinate - floor
    if mode == "linear":
        return [(low, 1 - t), (low + 1, t)]
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [_CUBIC * d * (1 - d) * (1 - d) for d in (t, 1 - t)]
    return [(low - 1, far[0]), (low, near[0]), (low + 1, near[1]), (low + 2, far[1])]


def _taps(coordinate: Symbol, length: Any, mode: str, padding: str, aligned: bool) -> list[Tap]:
    taps = []
    for pixel, weight in _weights(coordinate, mode):
        if padding == "reflection":
            period = MaxOperator()(coordinate.graph.lift(2 * (length - aligned)), 1)
            folded = pixel % period
            nearest = WhereOperator()(folded < length, folded, period - folded - (not aligned))
        else:
            nearest = ClipOperator()(pixel, 0, length - 1)
        taps.append(Tap(nearest, weight, nearest == pixel if padding == "zeros" else True))
    return taps


def _sampled(x: Symbol, axes: Sequence[list[Tap]]) -> Symbol:
    """Samples (batch, ..., channels) of images (batch, channels, ...), from taps (batch, ...)."""
    batch, channels, *lengths = x.lengths
    rows = x.transpose([0, *range(2, x.ndim), 1]).reshape([math.prod([batch, *lengths]), channels])
    return _interpolated(rows, positions(x, 0, axes[0][0].pixel.ndim), lengths, axes)


def _sampled_planes(x: Symbol, axes: Sequence[list[Tap]]) -> Symbol:
    """Samples of images, from taps. All three are (batch, channels, ...)."""
    rank = axes[0][0].pixel.ndim
    planes = positions(x, 0, rank) * x.lengths[1] + positions(x, 1, rank)
    return _interpolated(x.reshape(x.size), planes, x.lengths[2:], axes)


def _interpolated(
    pixels: Symbol, image: Symbol, lengths: Sequence[Any], axes: Sequence[list[Tap]]
) -> Symbol:
    """The weighted sum of the pixels that each sample reads.

    The first axis of `pixels` runs through all the images, and a second may hold their channels.
    `image` is the number of the one that each sample is taken from.
    """
    terms, spread = [], (..., *[None] * (pixels.ndim - 1))
    for taps in itertools.product(*axes):
        index = image
        for tap, length in zip(taps, lengths, strict=True):
            index = index * length + tap.pixel
        weight = math.prod(tap.weight for tap in taps)
        term = GatherOperator()(pixels, index)
        term = term * (weight if isinstance(weight, int) else weight[spread])
        is_read = functools.reduce(operator.and_, (tap.is_read for tap in taps))
        terms.append(term if is_read is True else WhereOperator()(is_read[spread], term, 0))
    total: Symbol = functools.reduce(operator.add, terms)
    return total


class GridSampleOperator(Composite):
    """x (batch, channels, *lengths) at each point of a grid (batch, *points, coordinates).

    The coordinates run from -1 to 1, the last axis first. The `mode` is "linear", "nearest" or
    "cubic", and what lies outside x is "zeros", its "border" or its "reflection".
    """

    def __init__(
        self,
        mode: str = "linear",
        padding_mode: str = "zeros",
        align_corners: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        renamed = {"bilinear": "linear", "bicubic": "cubic"}.get(mode, mode)  # in opset 20
        self.mode = one_of(renamed, "mode", "linear", "nearest", "cubic")
        self.padding_mode = one_of(padding_mode, "padding_mode", "zeros", "border", "reflection")
        self.align_corners = bool(align_corners)

    def infer(self, x: TensorSpec, grid: TensorSpec) -> list[TensorSpec]:
        most = 3 if self.mode == "cubic" else 6  # the taps multiply with each axis
        if not 1 <= (rank := x.ndim - 2) <= most:
            raise InputError(f"takes images of 1 to {most} axes, not the shape {show(x.dims)}.")
        check_shape(grid, "the grid", x.dims[0], *[None] * rank, rank)
        return [x.with_dims([*x.dims[:2], *grid.dims[1:-1]])]

    def compose(self, x: Symbol, grid: Symbol) -> list[Symbol]:
        axes, grid, aligned = [], widen(grid), self.align_corners
        is_planar = isinstance(channels := x.spec.dims[1], int) and channels <= _FEW_CHANNELS
        if is_planar:
            # Each channel computes the taps again. All steps then have one shape, and are fused.
            grid = BroadcastOperator([*x.lengths[:2], *grid.lengths[1:]])(grid[:, None])
        for axis, length in enumerate(x.lengths[2:]):
            span = x.graph.lift(length - aligned).astype(grid.dtype)
            coordinate = ((grid[..., -1 - axis] + 1) * span - (not aligned)) / 2
            axes.append(_taps(coordinate, length, self.mode, self.padding_mode, aligned))
        exact = is_float(x.dtype) or self.mode == "nearest"
        images = widen(x) if exact else x.astype(FLOAT64)
        if is_planar:
            return [_sampled_planes(images, axes).astype(x.dtype)]
        return [_sampled(images, axes).astype(x.dtype).transpose([0, -1, *range(1, x.ndim - 1)])]


class Windowed(Composite):
    """An operator with a window that slides as a convolution's does."""

    def __init__(self, strides: Any, dilations: Any, pads: Any, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.strides, self.dilations = (
            integers(strides, "strides"),
            integers(dilations, "dilations"),
        )
        self.pads = integers(pads, "pads")

    def window(self, kernel: Any) -> Window:
        return Window.of(kernel, self.strides, self.dilations, self.pads)


class DeformConvOperator(Windowed):
    """A convolution each of whose taps is moved by its own offset and scaled by its own mask."""

    def __init__(
        self,
        kernel_shape: Any,
        strides: Any,
        dilations: Any,
        pads: Any,
        group: int,
        offset_group: int,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(strides, dilations, pads, **options)
        self.kernel_shape = self.window(kernel_shape).kernel
        self.group, self.offset_group = checked((group, offset_group), 2, 1, "the groups")

    def infer(
        self,
        x: TensorSpec,
        weight: TensorSpec,
        offset: TensorSpec,
        bias: TensorSpec,
        mask: TensorSpec | None = None,
    ) -> list[TensorSpec]:
        window = self.window(self.kernel_shape)
        window.check_rank(x)
        (batch, channels, *lengths), taps = x.dims, self.offset_group * window.taps
        check_shape(weight, "W", None, channels // self.group, *window.kernel)
        filters, out_shape = weight.dims[0], window.output_lengths(tuple(lengths))
        splits = (channels, self.group), (filters, self.group), (channels, self.offset_group)
        if len(lengths) > 6 or not all(fits(n // parts * parts, n) for n, parts in splits):
            raise InputError(f"cannot convolve {show(x.dims)} by {show(weight.dims)} in groups.")
        check_shape(offset, "the offset", batch, taps * len(lengths), *out_shape)
        check_shape(bias, "B", filters)
        if mask is not None:
            check_shape(mask, "the mask", batch, taps, *out_shape)
        return [x.with_dims([batch, filters, *out_shape])]

    def compose(
        self, x: Symbol, weight: Symbol, offset: Symbol, bias: Symbol, mask: Symbol | None = None
    ) -> list[Symbol]:
        (batch, channels, *_), out_shape = x.lengths, offset.lengths[2:]
        count, taps, filters = math.prod(out_shape), math.prod(self.kernel_shape), weight.lengths[0]
        patches = self._patches(widen(x), widen(offset))
        patches = patches.reshape([batch, self.offset_group, taps, count, patches.lengths[-1]])
        if mask is not None:
            patches = patches * mask.reshape([*patches.lengths[:-1], 1])
        depth = channels // self.group * taps
        columns = patches.transpose(0, 1, 4, 2, 3).reshape([batch, self.group, depth, count])
        y = widen(weight).reshape([self.group, filters // self.group, depth]) @ columns
        y = y.reshape([batch, filters, count]) + bias[:, None]
        return [y.astype(x.dtype).reshape([batch, filters, *out_shape])]

    def _patches(self, x: Symbol, offset: Symbol) -> Symbol:
        """What the taps see: (batch * offset groups, *kernel, *out_shape, channels of a group)."""
        window, (batch, channels, *lengths) = self.window(self.kernel_shape), x.lengths
        images, rank = batch * self.offset_group, len(lengths)
        moves = offset.reshape([images, *window.kernel, rank, *offset.lengths[2:]])
        axes = []
        for axis, length in enumerate(lengths):
            move = moves[(*[slice(None)] * (1 + rank), axis)]
            tap, output = (positions(move, first + axis, move.ndim) for first in (1, 1 + rank))
            usual = (
                tap * window.dilations[axis] + output * window.strides[axis] - window.before[axis]
            )
            axes.append(_taps(usual.astype(move.dtype) + move, length, "linear", "zeros", False))
        return _sampled(x.reshape([images, channels // self.offset_group, *lengths]), axes)


class Col2ImOperator(Windowed):
    """Images that are the sums of the blocks in x, which is (batch, channels * taps, blocks)."""

    _symbolic_settings = ("image_shape", "block_shape")

    def __init__(
        self,
        image_shape: Any,
        block_shape: Any,
        strides: Any,
        dilations: Any,
        pads: Any,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(strides, dilations, pads, **options)
        self.image_shape = integers(image_shape, "image_shape")
        self.block_shape = integers(block_shape, "block_shape")

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        window = self.window(self.block_shape)
        check_shape(x, "the input", None, None, None)
        images = x.with_dims([x.dims[0], x.dims[1] // window.taps, *self.image_shape])
        window.check_rank(images)
        count = product(window.output_lengths(images.dims[2:]))
        check_shape(x, "the input", None, images.dims[1] * window.taps, count)
        return [images]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return [unknown(2 + length_of(self.image_shape), x.dtype)]

    def compose(self, x: Symbol) -> list[Symbol]:
        window, (batch, depth, _) = self.window(self.block_shape), x.lengths
        blocks = x.reshape(
            [batch, depth // window.taps, window.taps, *window.output_lengths(self.image_shape)]
        )
        patches = blocks.transpose([0, *range(3, blocks.ndim), 2, 1])
        images = FoldOperator(window, self.image_shape)(patches)
        return [images.transpose([0, -1, *range(1, images.ndim - 1)])]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        # As one node, since its parts cannot be built until a plan knows the block's shape.
        blocks = Im2ColOperator(self.block_shape, self.strides, self.dilations, self.pads)
        return [blocks(*upstream).reshape(inputs[0].lengths)]


class Im2ColOperator(Windowed):
    """The transpose of `Col2Im`: the block at each position of the window."""

    _symbolic_settings = ("block_shape",)

    def __init__(
        self, block_shape: Any, strides: Any, dilations: Any, pads: Any, **options: Unpack[Options]
    ) -> None:
        super().__init__(strides, dilations, pads, **options)
        self.block_shape = integers(block_shape, "block_shape")

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return [unknown(3, x.dtype)]

    def compose(self, x: Symbol) -> list[Symbol]:
        if is_pending(self.block_shape):
            raise InputError("Col2Im's gradient can be saved only if its block shape is constant.")
        patches = UnfoldOperator(self.window(self.block_shape))(channels_last(x))
        batch, *out_shape, taps, channels = patches.lengths
        blocks = patches.transpose([0, -1, -2, *range(1, x.ndim - 1)])
        return [blocks.reshape([batch, channels * taps, product(out_shape)])]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (x,), window = inputs, (self.strides, self.dilations, self.pads)
        return [Col2ImOperator(x.lengths[2:], self.block_shape, *window)(*upstream)]
