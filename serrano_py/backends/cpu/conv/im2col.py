"""im2col: copying out the patch of an image that each output pixel's window sees, as one row.

A convolution asks for a few rows and one KC block at a time, so the whole matrix never exists.
`Unfold` is the same copy as a result of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.tiling import Region, Strided
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import BOOL, DType
from serrano_py.core.sizes import Dim, ceil_divide, product, smaller
from serrano_py.operators.windows import Slide, UnfoldOperator
from serrano_py.plan.steps import View

MOST_LANES = 16  # of floats, on any target
_UNFOLDED_PIECE = 1 << 12


class Image(NamedTuple):
    """Pixels whose channels lie side by side: the first one, and the strides of the other axes."""

    data: Any
    batch: Any
    strides: tuple[Any, ...]

    @staticmethod
    def of(x: View, step: Emitter) -> Image:
        if x.layout.strides[-1] != 1 and x.dims[-1] != 1:
            x = step.dense(x)
        return Image(x, x.layout.strides[0], x.layout.strides[1:-1])


def origins(outputs: Sequence[Value], slides: Sequence[Slide]) -> list[Value]:
    """The coordinates of the first tap, which may lie in the padding."""
    return [output * s.stride - s.before for output, s in zip(outputs, slides, strict=True)]


def within_lines(
    k: Kernel, first: Value, end: Value, line: Value, most: Value | None = None
) -> Iterator[tuple[Value, Value]]:
    """A loop over the starts and lengths of runs of pixels, none of which leaves its `line`."""
    pixel = k.variable(first)
    with k.forever() as loop:
        start = pixel.value
        loop.leave_if(start >= end)
        count = k.minimum(end - start, line - start % line)
        count = count if most is None else k.minimum(count, most)
        yield start, count
        pixel.value = start + count


def gatherer(image: Image, slides: tuple[Slide, ...], channels: Dim, fill: Any = 0) -> Call:
    """`gather` for patches of this many channels."""
    joined = slides[-1].dilation == 1 and image.strides[-1] == channels
    fill = np.array(fill, image.data.dtype)[()]
    return Call(gather, image=image, slides=slides, channels=channels, joined=joined, fill=fill)


class Patches(NamedTuple):
    """A `RowSource` for the driver. The matrix at an index is that group's `channels`."""

    gather: Any
    channels: Any
    buffer_pitch: Any
    #: The image's dtype. The buffer and its pitch are in that of the sums, which may be wider.
    dtype: DType

    def rows(self, k: Kernel, index: Sequence[Value], part: Region, buffer: Pointer) -> Strided:
        rows = Strided(
            buffer.retyped(self.dtype),
            self.buffer_pitch * (buffer.dtype.itemsize // self.dtype.itemsize),
        )
        with k.when(part.width > 0):
            self.gather(part, index[0] * self.channels, rows)
        return rows


def gather(
    k: Kernel, wanted: Region, channel: Value, target: Strided, /, image: Image,
    slides: tuple[Slide, ...], channels: Value, joined: bool, fill: Value,
) -> None:  # fmt: skip
    """The `wanted` part of the matrix of patches, which has a row for each output pixel.

    A patch is a row of taps, each of which is `channels` channels from `channel` on. It is copied
    in runs: a tap at a time, or all the taps of the last axis if they are `joined` in memory.
    Only whole vectors are stored, so each row of the target needs room for one more at its end.
    """
    (first, count, start, length), pitch = wanted, target.pitch
    *outer, last = slides
    stepped = outer if joined else slides
    span = last.taps if joined else k.size(1)
    run, step = span * channels, last.stride * image.strides[-1]
    ahead = outer[-1].stride * image.strides[-2] if outer else count * step
    copier = _Copier(k, fill, pitch, step, ahead)
    for index, outputs in within_lines(k, first, first + count, last.outputs):
        batch, *output = k.unravel(index, [first, *(s.outputs for s in slides)])
        corner, row = origins(output, slides), index - first
        source = image.data + (batch * image.batch + channel + k.offset(corner, image.strides))
        for offset in k.range(-(start % run), length, run):
            taps = k.unravel((start + offset) // run, [slide.taps for slide in stepped])
            shifts = [tap * slide.dilation for tap, slide in zip(taps, stepped, strict=True)]
            is_seen = k.constant(True, BOOL)
            for axis, slide in enumerate(outer):
                is_seen &= is_inside(corner[axis] + shifts[axis], slide.length)
            part = _Run(
                source + k.offset(shifts, image.strides[: len(shifts)]),
                target.start.pointer(fill.dtype) + (row * pitch + offset),
                k.maximum(-offset, 0),
                k.minimum(run, length - offset),
            )
            column = corner[-1] if joined else corner[-1] + shifts[-1]
            copier.line(
                part, outputs, column, last, k.select(is_seen, last.length, 0), span, channels
            )


class _Run(NamedTuple):
    """Where a run is for the first of some output pixels, and which of its elements are wanted."""

    source: Pointer
    target: Pointer
    begin: Value
    end: Value


class _Copier:
    """Copies a run for each output pixel of a line. Rows are `pitch` apart, and runs `step`.

    Meanwhile it fetches what lies `ahead` of each run, for the next line or the next call.
    """

    def __init__(self, k: Kernel, fill: Value, pitch: Value, step: Value, ahead: Value) -> None:
        self._k, self._pitch, self._step, self._ahead = k, pitch, step, ahead
        self._lanes = k.target.lanes(fill.dtype)
        self._fill = fill.splat(self._lanes)

    def line(
        self, run: _Run, outputs: Value, column: Value, slide: Slide, pixels: Value, span: Value,
        channels: Value,
    ) -> None:  # fmt: skip
        """The first run is `span` pixels from `column` on, of a line that has `pixels` in all."""
        k, stride = self._k, slide.stride
        # The runs of the output pixels from `clear` up to `beyond` touch no padding.
        clear = k.minimum((k.maximum(-column, 0) + stride - 1) // stride, outputs)
        room = k.maximum(pixels - span - column + stride, 0)
        beyond = k.maximum(k.minimum(room // stride, outputs), clear)
        for output in k.range(clear, beyond):
            self._copy(run, output, run.begin, run.end)
        for index in k.range(0, outputs - (beyond - clear)):
            output = k.select(index < clear, index, index + beyond - clear)
            here = column + output * stride
            low = k.minimum(k.maximum(-here * channels, run.begin), run.end)
            high = k.maximum(k.minimum((pixels - here) * channels, run.end), low)
            self._pad(run, output, run.begin, low)
            self._copy(run, output, low, high)
            self._pad(run, output, high, run.end)

    def _copy(self, run: _Run, output: Value, begin: Value, end: Value) -> None:
        source = run.source + (output * self._step + begin)
        target = run.target + (output * self._pitch + begin)
        for index, mask in self._k.vectors(end - begin, self._lanes):
            (source + (index + self._ahead)).prefetch()
            (target + index).store((source + index).load(self._lanes, mask))

    def _pad(self, run: _Run, output: Value, begin: Value, end: Value) -> None:
        for index in self._k.range(begin, end, self._lanes):
            (run.target + (output * self._pitch + index)).store(self._fill)


def is_inside(coordinate: Value, length: Value) -> Value:
    return (coordinate >= 0) & (coordinate < length)


def lower_unfold(
    op: UnfoldOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    (x,), (result,) = inputs, outputs
    slides = op.window.slides(x.dims[1:-1], result.dims[1:-2])
    rows, depth = product(result.dims[:-2]), product(result.dims[-2:])
    height = tiling.split(tiling.STREAM, rows, 2 * (depth + MOST_LANES))
    patches = gatherer(Image.of(x, step), slides, x.dims[-1], op.fill)
    row_bytes = smaller(depth, _UNFOLDED_PIECE) * x.dtype.itemsize + step.target.vector_bytes
    step.launch(
        Call(unfold, result=result, rows=rows, depth=depth, height=height, gather=patches),
        tiles=ceil_divide(rows, height),
        scratch=height * row_bytes,
        cost=result.size // 2,
    )


def unfold(
    k: Kernel, tile: Value, /, result: Pointer, rows: Value, depth: Value, height: Value,
    gather: Routine,
) -> None:  # fmt: skip
    """The patches go by way of scratch memory, since `gather` would write into the next tile."""
    first, staged = tile * height, k.scratch(result.dtype)
    count = k.minimum(height, rows - first)
    for start, length in k.blocks(0, depth, _UNFOLDED_PIECE):
        k.leave_if_stopped()
        pitch = length + k.target.lanes(result.dtype)
        gather(Region(first, count, start, length), 0, Strided(staged, pitch))
        for row in k.range(0, count):
            (result + ((first + row) * depth + start)).copy_from(staged + row * pitch, length)
