"""Walking over the places of a window, and copying out the patches that it sees there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.values import Pointer, Value
from serrano_py.compiler.steps import View
from serrano_py.core.dtypes import CACHE_LINE
from serrano_py.core.sizes import Dim, ceil_divide, larger, product
from serrano_py.operators.windows import Slide, UnfoldOperator

_TILE_ELEMENTS = 1 << 15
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


class Odometer:
    """The coordinates of one element after another, with divisions only for the first."""

    def __init__(self, k: Kernel, first: Sequence[Value], lengths: Sequence[Value]) -> None:
        """There is no length for the first coordinate, which never turns over."""
        self._k, self._lengths = k, lengths
        self._digits = [k.variable(coordinate) for coordinate in first]

    @staticmethod
    def at(k: Kernel, index: Value, lengths: Sequence[Value]) -> Odometer:
        return Odometer(k, k.unravel(index, [index, *lengths]), lengths)

    @property
    def coordinates(self) -> list[Value]:
        return [digit.value for digit in self._digits]

    def advance(self) -> None:
        carry = self._k.size(1)
        for digit, length in zip(self._digits[:0:-1], self._lengths[::-1], strict=True):
            raised = digit.value + carry
            digit.value = self._k.select(raised == length, 0, raised)
            carry = self._k.size(raised == length)
        self._digits[0].value = self._digits[0].value + carry


def origins(places: Sequence[Value], slides: Sequence[Slide]) -> list[Value]:
    """The coordinates of the first tap, which may lie in the padding."""
    return [place * s.stride - s.before for place, s in zip(places, slides, strict=True)]


def gatherer(image: Image, slides: tuple[Slide, ...], channels: Dim, fill: Any = 0) -> Call:
    """`gather` for patches of this many channels."""
    joined = slides[-1].dilation == 1 and image.strides[-1] == channels
    fill = np.array(fill, image.data.dtype)[()]
    return Call(gather, image=image, slides=slides, channels=channels, joined=joined, fill=fill)


def gather(
    k: Kernel, first: Value, count: Value, start: Value, length: Value, channel: Value,
    target: Value, pitch: Value, /, image: Image, slides: tuple[Slide, ...], channels: Value,
    joined: bool, fill: Value,
) -> None:  # fmt: skip
    """Elements `start` to `start + length` of the patches at `count` places from `first` on.

    A patch is a row of taps, each of which is `channels` channels from `channel` on. It is copied
    in runs: a tap at a time, or all the taps of the last axis if they are `joined` in memory.
    Only whole vectors are stored, so the target needs room for one more after its end.
    """
    lanes = k.target.vector_bytes // max(fill.dtype.itemsize, 4)
    *outer, last = slides
    stepped = outer if joined else slides
    run = last.taps * channels if joined else channels
    first_run, skipped = start // run, start % run
    first_taps = k.unravel(first_run, [slide.taps for slide in stepped])
    places = Odometer.at(k, first, [slide.places for slide in slides])

    def pad(line: Pointer, begin: Value, end: Value) -> None:
        for index in k.range(begin, end, lanes):
            (line + index).store(fill.splat(lanes))

    for row in k.range(0, count):
        batch, *place = places.coordinates
        corner = origins(place, slides)
        source = image.data + (batch * image.batch + channel + k.offset(corner, image.strides))
        left = -corner[-1] * channels if joined else k.size(0)
        right = (last.length - corner[-1]) * channels if joined else run
        taps = Odometer(k, first_taps or [first_run], [slide.taps for slide in stepped[1:]])
        for done in k.range(-skipped, length, run):
            shifts = [t * slide.dilation for t, slide in zip(taps.coordinates, stepped)]  # noqa: B905
            begin, end = k.maximum(-done, 0), k.minimum(run, length - done)
            low, high = k.maximum(left, begin), k.minimum(right, end)
            is_seen = low < high
            for origin, shift, slide in zip(corner, shifts, stepped):  # noqa: B905
                is_seen &= is_inside(origin + shift, slide.length)
            low, high = k.select(is_seen, low, begin), k.select(is_seen, high, begin)
            line = target.pointer(fill.dtype) + (row * pitch + done)
            pixels = source + (k.offset(shifts, image.strides[: len(shifts)]) + low)
            pad(line, begin, low)
            for index, mask in k.vectors(high - low, lanes):
                (line + (low + index)).store((pixels + index).load(lanes, mask))
            pad(line, high, end)
            taps.advance()
        places.advance()


def is_inside(coordinate: Value, length: Value) -> Value:
    return (coordinate >= 0) & (coordinate < length)


def each_tap(k: Kernel, slides: Sequence[Slide]) -> Iterator[list[Value]]:
    """Nested loops over a window, whose body gets the tap's distances from the first."""
    if not slides:
        yield []
        return
    for outer in each_tap(k, slides[:-1]):
        for tap in k.range(0, slides[-1].taps):
            yield [*outer, tap * slides[-1].dilation]


def lower_unfold(
    op: UnfoldOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    (x,), (result,) = inputs, outputs
    slides = op.window.slides(x.dims[1:-1], result.dims[1:-2])
    rows, depth = product(result.dims[:-2]), product(result.dims[-2:])
    height = ceil_divide(_TILE_ELEMENTS, larger(depth, 1))
    patches = gatherer(Image.of(x, step), slides, x.dims[-1], op.fill)
    step.launch(
        Call(unfold, result=result, rows=rows, depth=depth, height=height, gather=patches),
        tiles=ceil_divide(rows, height),
        scratch=(_TILE_ELEMENTS + _UNFOLDED_PIECE) * x.dtype.itemsize + CACHE_LINE,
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
        gather(first, count, start, length, 0, staged, length)
        for row in k.range(0, count):
            (result + ((first + row) * depth + start)).copy_from(staged + row * length, length)
