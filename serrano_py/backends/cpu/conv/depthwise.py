"""Operators in which channels do not mix: pooling, depthwise convolution and folding.

Each pixel of the result combines a few pixels of the input. The kernel lists where those are, once
for a run of pixels along a line. It then totals one vector of channels for several neighbours at a
time, which share the pixels and the weights that they load.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.conv.im2col import MOST_LANES, Image, is_inside, origins, within_lines
from serrano_py.backends.cpu.elementwise.elements import Total
from serrano_py.backends.cpu.elementwise.formulas import BoundFormula
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.tiling import Region, Strided
from serrano_py.codegen.values import Pointer, Value
from serrano_py.compiler.fused import Windowed
from serrano_py.core.dtypes import INT64
from serrano_py.core.sizes import Dims, ceil_divide, larger, product, round_up, smaller
from serrano_py.operators.pooling import WindowMaxOperator
from serrano_py.operators.windows import FoldOperator, Slide
from serrano_py.plan.steps import View
from serrano_py.scalar.numpy_form import lowest

_BLOCK_ELEMENTS = 1 << 13  # that wait in the cache for the epilogue
_PIXELS = 8  # that are totalled together
_MOST_UNROLLED = 39  # columns that those read, since each takes time to compile
_MOST_UNCLIPPED = 8  # taps along an axis: so few keep their number, and can be unrolled
_UNSIGNED = np.dtype(np.uint64)  # in which one comparison finds a column outside on either side


@dataclass(frozen=True)
class Unrolling:
    """Neighbouring `taps` of windows that are `stride` apart, which share what they load."""

    taps: int
    stride: int

    @staticmethod
    def of(slide: Slide) -> Unrolling:
        columns = (_PIXELS - 1) * slide.stride + slide.taps
        is_short = slide.dilation == 1 and isinstance(columns, int) and columns <= _MOST_UNROLLED
        return Unrolling(slide.taps if is_short else 1, slide.stride)

    def readers(self) -> dict[int, list[tuple[int, int]]]:
        """The pixels and taps that read each column, from left to right."""
        found = defaultdict(list)
        for pixel, tap in itertools.product(range(_PIXELS), range(self.taps)):
            found[pixel * self.stride + tap].append((pixel, tap))
        return found


def launch(
    op: Windowed, x: View, weights: View | None, dims: Dims, epilogue: BoundFormula, step: Emitter
) -> None:
    window, folds = op.window, isinstance(op, FoldOperator)
    lengths = (dims[1:-1], x.dims[1:-2]) if folds else (x.dims[1:-1], dims[1:-1])
    image, slides = Image.of(x, step), window.slides(*lengths)
    if weights is None and not folds:  # padding takes no part in pooling
        slides = tuple(s.clipped() if s.taps > _MOST_UNCLIPPED else s for s in slides)
    taps = product(slide.taps for slide in slides)
    if len(slides) > 1 and slides[-1][:3] == (1, 1, 1) and slides[-1].before == 0:
        # An image that is one pixel wide is one line.
        strides = image.strides[: len(slides) - 1] + image.strides[len(slides) :]
        image, slides = image._replace(strides=strides), slides[:-1]
    rows, pitch = product(dims[:-1]), round_up(larger(dims[-1], 1), MOST_LANES)
    height = tiling.split(tiling.DEPTHWISE_PIXELS, rows, pitch * taps)
    most = smaller(height, round_up(ceil_divide(_BLOCK_ELEMENTS, pitch), 2 * _PIXELS))
    call = Call(
        combine, kind="max" if isinstance(op, WindowMaxOperator) else "sum", folds=folds,
        image=image, weights=weights, slides=slides, rows=rows, channels=dims[-1], height=height,
        most=most, pitch=pitch, epilogue=epilogue.call,
        unrolling=Unrolling(1, 1) if folds else Unrolling.of(slides[-1]),
    )  # fmt: skip
    scratch = (most + 2) * pitch * x.dtype.itemsize + 2 * taps * INT64.itemsize
    cost = rows * pitch * (taps + epilogue.cost) // 8
    step.launch(call, tiles=ceil_divide(rows, height), scratch=scratch, cost=cost)


def combine(
    k: Kernel, tile: Value, /, kind: str, folds: bool, image: Image, weights: Pointer | None,
    slides: tuple[Slide, ...], rows: Value, channels: Value, height: Value, most: Value,
    pitch: Value, epilogue: Routine, unrolling: Unrolling,
) -> None:  # fmt: skip
    """A tile is `height` of the result's pixels, of which there are `rows` in all.

    At `most` so many are totalled into scratch memory, `pitch` apart, before the epilogue takes
    them. After those come a spare pixel, for totals beyond the end, and what `_Sources` needs.
    """
    block, top = k.scratch(image.data.dtype), tile * height
    lanes = k.target.vector_bytes // max(block.dtype.itemsize, 4)
    sources = _Sources(k, image, slides, folds, unrolling, block + (most + 1) * pitch, pitch, kind)
    lengths = [slide.length if folds else slide.outputs for slide in slides]
    # In a fold, the pixels that have the same taps on them are a stride apart.
    period = slides[-1].stride if folds else k.size(1)

    def totals(index: Value, channel: Value, mask: Value | None) -> list[Value]:
        if weights is None:
            pooled = [Total(k, kind, block.dtype, lanes) for _ in range(_PIXELS)]
            for _, source, readers in sources.each(index, channel):
                seen = source.load(lanes, mask)
                for pixel, _ in readers:
                    pooled[pixel].take(seen)
            return [total.by_lane.to(block.dtype) for total in pooled]
        sums = [k.variable(k.constant(0, block.dtype, lanes)) for _ in range(_PIXELS)]
        factors: dict[int, Value] = {}
        for entry, source, readers in sources.each(index, channel):
            seen = source.load(lanes, mask)
            for pixel, tap in readers:
                if tap not in factors:
                    row = entry * unrolling.taps + tap
                    factors[tap] = (weights + (row * channels + channel)).load(lanes, mask)
                sums[pixel].value = seen.fma(factors[tap], sums[pixel].value)
        return [running.value for running in sums]

    for first, count in within_lines(k, top, k.minimum(top + height, rows), lengths[-1], most):
        batch, *outer, column = k.unravel(first, [first, *lengths])
        for phase in k.range(0, k.minimum(period, count)):
            k.leave_if_stopped()
            run = (count - phase + period - 1) // period
            sources.find(batch, [*outer, column + phase], run)
            for channel, mask in k.vectors(channels, lanes):
                for index in k.range(0, run, _PIXELS):
                    sources.fetch_ahead(index, channel, run)
                    for offset, total in enumerate(totals(index, channel, mask)):
                        row = k.minimum(phase + (index + offset) * period, count)  # or a spare one
                        (block + (row * pitch + channel)).store(total)
        epilogue(Region(first, count, 0, channels), Strided(block, pitch), 0)


def _each_tap(k: Kernel, slides: Sequence[Slide], step: int = 1) -> Iterator[list[Value]]:
    """Nested loops over a window, whose body gets the tap's distances from the first."""
    if not slides:
        yield []
        return
    for outer in _each_tap(k, slides[:-1]):
        for tap in k.range(0, slides[-1].taps, step):
            yield [*outer, tap * slides[-1].dilation]


class _Sources:
    """The list of the pixels that make up the first of a run of pixels along a line of the result.

    An entry is an address and its column in the image, both of which move evenly along the run.
    Where the column is outside the image, a blank pixel in scratch memory is read instead.
    """

    def __init__(
        self, k: Kernel, image: Image, slides: Sequence[Slide], folds: bool,
        unrolling: Unrolling, blank: Pointer, pitch: Value, kind: str,
    ) -> None:  # fmt: skip
        self._k, self._image, self._slides, self._folds = k, image, slides, folds
        self._blank, self._entries = blank, (blank + pitch).retyped(INT64)
        self._count, self._unrolling = k.variable(0), unrolling
        self._columns = slides[-1].outputs if folds else slides[-1].length
        self._step = image.strides[len(slides) - 1]
        for index in k.range(0, pitch):
            blank[index] = lowest(blank.dtype) if kind == "max" else 0

    def find(self, batch: Value, pixel: list[Value], run: Value) -> None:
        """Make the list for a `run` that starts at this `pixel` of the result."""
        k, image = self._k, self._image
        self._count.value = 0
        for coordinates, column in self._covers(pixel, run) if self._folds else self._taps(pixel):
            source = image.data + (batch * image.batch + k.offset(coordinates, image.strides))
            entry = self._entries + 2 * self._count.value
            entry[0], entry[1] = source.integer(), column
            self._count.value = self._count.value + 1

    def each(
        self, index: Value, channel: Value
    ) -> Iterator[tuple[Value, Pointer, list[tuple[int, int]]]]:
        """A loop over the entries, and in it what the pixels of the run from `index` on read."""
        k, dtype, columns = self._k, self._blank.dtype, self._columns.to(_UNSIGNED)
        shift, step = index * self._unrolling.stride, self._step * dtype.itemsize
        moved, blank = shift * step + channel * dtype.itemsize, self._blank.integer()
        for entry in k.range(0, self._count.value):
            address, first = self._entries[2 * entry] + moved, self._entries[2 * entry + 1] + shift
            previous = 0
            for column, readers in self._unrolling.readers().items():
                address, previous = address + (column - previous) * step, column
                inside = (first + column).to(_UNSIGNED) < columns
                yield entry, k.select(inside, address, blank).pointer(dtype), readers

    def fetch_ahead(self, index: Value, channel: Value, run: Value) -> None:
        """Start fetching what is new to the next line, or to the next `run` of the only line.

        The processor's own prefetcher cannot follow reads that go a vector of each pixel at a time.
        """
        k, count, unrolling = self._k, self._count.value, self._unrolling
        if len(self._slides) > 1:
            above, ahead = self._slides[-2], self._image.strides[len(self._slides) - 2]
            lines = k.size(1) if self._folds else k.minimum(above.stride, above.taps)
        else:
            lines, ahead = k.size(1), run * unrolling.stride * self._step
        # Windows overlap, so that only their last taps see anything new. Patches do not.
        for entry in k.range(0 if self._folds else count - 1, count):
            start = self._entries[2 * entry].pointer(self._blank.dtype)
            for line in k.range(1, lines + 1):
                pixel = start + (line * ahead + index * unrolling.stride * self._step + channel)
                for _ in range(_PIXELS * min(unrolling.stride, unrolling.taps)):
                    pixel.prefetch()
                    pixel += self._step

    def _taps(self, window: list[Value]) -> Iterator[tuple[list[Value], Value]]:
        """Nested loops over a window. A tap above or below the image gets a column beyond it."""
        corner = origins(window, self._slides)
        for shifts in _each_tap(self._k, self._slides, self._unrolling.taps):
            *outer, column = coordinates = [a + b for a, b in zip(corner, shifts, strict=True)]
            for coordinate, slide in zip(outer, self._slides[:-1], strict=True):
                column = self._k.select(is_inside(coordinate, slide.length), column, self._columns)
            yield coordinates, column

    def _covers(self, pixel: list[Value], run: Value) -> Iterator[tuple[list[Value], Value]]:
        """Nested loops over the windows that have a tap on `pixel`, and that tap.

        They start `run` windows before the line does, for the sake of the pixels that follow.
        """
        k = self._k
        if not pixel:
            yield [k.size(0)], k.size(0)
            return
        slide = self._slides[len(pixel) - 1]
        padded = pixel[-1] + slide.before
        earliest = k.maximum(padded - (slide.taps - 1) * slide.dilation + run * slide.stride, 0)
        first = (earliest + slide.stride - 1) // slide.stride - run
        end = k.minimum(padded // slide.stride + 1, slide.outputs)
        for (*windows, tap), _ in self._covers(pixel[:-1], k.size(0)):
            for window in k.range(first, end):
                distance = padded - window * slide.stride
                with k.when(distance % slide.dilation == 0):
                    yield [*windows, window, tap * slide.taps + distance // slide.dilation], window
