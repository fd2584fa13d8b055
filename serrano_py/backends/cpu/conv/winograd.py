"""3 by 3 convolutions by Winograd's F(2x2, 3x3): 16 products for 2 by 2 output pixels, not 36.

The 4 by 4 pixels under such a *square*, and each filter, become 16 components by additions and
halvings alone. Each component is a matrix product over the channels, and sums of those are the
results. A result is made only of the pixels under its own window, so its error is close to the
direct sum's.

Infinities would meet each other here and not there. So pixels and filters that are not finite, or
large enough for either method to overflow, are made to give NaN, and every NaN is then replaced by
the direct sum. Which method gives a result depends on its own square and filter, and nothing else.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.conv.im2col import Image, is_inside, origins, within_lines
from serrano_py.backends.cpu.gemm import driver
from serrano_py.backends.cpu.gemm.driver import Gemm
from serrano_py.backends.cpu.gemm.operands import PackedB, Panel, Rows
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.tiling import Grid, Region, Strided
from serrano_py.codegen.values import Operand, Pointer, Value
from serrano_py.compiler.winograd import COMPONENTS, TAPS
from serrano_py.core.dtypes import BOOL, CACHE_LINE
from serrano_py.core.sizes import Dims, ceil_divide
from serrano_py.operators.windows import Slide

_CENTRE = 5  # the component that all four results of a square are made of
#: A sum of squares times this overflows unless each number is below 2**44 in float32. Then no sum
#: of products can overflow, over any number of channels that fits in memory.
_MARGIN = 2.0**40
_MOST_SQUARES = 64  # in a tile
_KC = 64  # channels


def launch(
    step: Emitter, direct: Gemm, image: Image, slides: tuple[Slide, ...], dims: Dims,
    epilogue_cost: int,
) -> None:  # fmt: skip
    """`direct` is the same convolution as one product, whose panels and epilogue this shares."""
    tile, channels = direct.b.tile, image.data.dims[-1]
    squares, columns = dims[0] * ceil_divide(dims[1], 2) * ceil_divide(dims[2], 2), dims[3]
    height = tiling.block_length(squares, _MOST_SQUARES, tile.mr // 2)
    # The sums of the widest tile fill half of the L2 cache.
    widest = step.target.l2_bytes // (2 * COMPONENTS * _MOST_SQUARES * tile.dtype.itemsize)
    grain, work = tiling.WINOGRAD_FILTERS._replace(longest=widest), COMPONENTS * height * channels
    width = tiling.split(grain, columns, work, tile.nr, ceil_divide(squares, height))
    grid, kc = Grid(squares, columns, height, width), tiling.block_length(channels, _KC, tile.lanes)
    matrices = height * (width + kc) + kc * tile.nr + 3 * CACHE_LINE
    scratch = COMPONENTS * matrices + kc + height * (6 * width + 2 * direct.a.buffer_pitch)
    call = Call(
        compute_tile, image=image, slides=slides, b=direct.b._replace(depth=channels, kc=kc),
        grid=grid, directly=Call(sum_directly, gemm=direct), epilogue=direct.epilogue,
    )  # fmt: skip
    cost = squares * columns * (COMPONENTS * channels // tile.lanes + epilogue_cost) // 2
    step.launch(call, tiles=grid.tiles, scratch=scratch * tile.dtype.itemsize, cost=cost)


def sum_directly(k: Kernel, part: Region, sums: Strided, buffer: Value, /, gemm: Gemm) -> None:
    dtype = gemm.b.tile.dtype
    sums = sums._replace(start=sums.start.pointer(dtype))
    driver.sum_part(k, gemm, [k.size(0)], part, sums, buffer.pointer(dtype))


@dataclass(frozen=True)
class _Matrices:
    """One for each component. A cache line between them keeps them in different cache sets."""

    data: Pointer
    pitch: Value
    spacing: Value

    @staticmethod
    def at(data: Pointer, rows: Value, pitch: Value) -> _Matrices:
        return _Matrices(data, pitch, rows * pitch + CACHE_LINE // data.dtype.itemsize)

    @property
    def end(self) -> Pointer:
        return self[COMPONENTS]

    def __getitem__(self, component: Operand) -> Pointer:
        return self.data + self.spacing * component

    def elements(self, row: Value, column: Value) -> list[Pointer]:
        first = self.data + (row * self.pitch + column)
        steps = [self.spacing] * (COMPONENTS - 1)
        return list(itertools.accumulate(steps, Pointer.__add__, initial=first))


def compute_tile(
    k: Kernel, number: Value, /, image: Image, slides: tuple[Slide, ...], b: PackedB, grid: Grid,
    directly: Routine, epilogue: Routine,
) -> None:  # fmt: skip
    """Some squares by some filters. K is the channels, and `b` has that many rows for each tap.

    The filters are transformed here, a KC block at a time. So the model keeps only the direct
    method's panels, which are little more than half as much to fetch.
    """
    tile, width = grid.locate(k, number)[1], grid.width
    sums = _Matrices.at(k.scratch(b.tile.dtype), grid.height, width)
    pixels = _Matrices.at(sums.end, grid.height, b.kc)
    filters = _Matrices.at(pixels.end, b.kc, k.size(b.tile.nr))
    blank, results = filters.end, filters.end + b.kc
    redone = Strided(results + 4 * grid.height * width, width)
    blank.clear(b.kc)

    weights, between_taps = b.panels.data + tile.left * b.panels.across, b.depth * b.tile.nr
    for first, depth in driver.kc_blocks(k, b.depth, b.kc):
        for row, run, (batch, y, x) in _runs(k, tile.top, tile.height, slides):
            source = image._replace(data=image.data + (batch * image.batch + first))
            for offset in k.range(0, run):
                under = _under(k, source, slides, [y, x + 2 * offset], blank)
                _transform_pixels(k, under, depth, image.strides[0], pixels, row + offset)
        for column, panel in driver.panels_in(k, b, weights, tile.width, first, depth):
            _transform_filters(k, panel.start, between_taps, depth * b.tile.nr, filters)
            for each in k.range(0, COMPONENTS):
                # Each of the first nine products prefetches one tap of the next block.
                upcoming = panel.upcoming + k.minimum(each, TAPS - 1) * between_taps
                b.microkernel(
                    Rows(pixels[each], b.kc, tile.height),
                    Panel(filters[each], depth, first, upcoming),
                    Strided(sums[each] + column, width),
                )

    lines, length = (slide.outputs for slide in slides)
    for row, run, (batch, y, x) in _runs(k, tile.top, tile.height, slides):
        has_nan = _transform_sums(k, sums, row, run, tile.width, results)
        for line in k.range(0, k.minimum(2, lines - y)):
            top = (batch * lines + y + line) * length + x
            part = tile._replace(top=top, height=k.minimum(2 * run, length - x))
            staged = results + line * 2 * run * width
            with k.when(has_nan):
                directly(part, redone, redone.start + 2 * grid.height * width)
                for element in k.range(0, part.height * width, b.tile.lanes):
                    own, direct = ((x + element).load(b.tile.lanes) for x in (staged, redone.start))
                    (staged + element).store(k.select(own != own, direct, own))
            epilogue(part, Strided(staged, width), 0)


def _runs(
    k: Kernel, top: Value, count: Value, slides: Sequence[Slide]
) -> Iterator[tuple[Value, Value, tuple[Value, Value, Value]]]:
    """A loop over runs of squares along a line: the row in the tile, how many, the first pixel."""
    down, across = ((slide.outputs + 1) // 2 for slide in slides)
    for first, run in within_lines(k, top, top + count, across):
        batch, y, x = k.unravel(first, [first, down, across])
        yield first - top, run, (batch, 2 * y, 2 * x)


def _transform_pixels(
    k: Kernel, under: list[Pointer], channels: Value, line: Value, target: _Matrices, row: Value
) -> None:
    lanes = k.target.lanes(target.data.dtype)
    for channel, mask in k.vectors(channels, lanes):
        for pixel in (*under[10:12], *under[14:]):  # the two lines that are new to the square below
            (pixel + (channel + 2 * line)).prefetch()
        seen = [(pixel + channel).load(lanes, mask) for pixel in under]
        _store(_of_pixels, seen, target.elements(row, channel))


def _transform_filters(
    k: Kernel, panel: Pointer, between_taps: Value, size: Value, target: _Matrices
) -> None:
    lanes = k.target.lanes(panel.dtype)
    for element in k.range(0, size, lanes):
        taps = [(panel + (element + tap * between_taps)).load(lanes) for tap in range(TAPS)]
        _store(_of_filter, taps, target.elements(k.size(0), element))


def _transform_sums(
    k: Kernel, sums: _Matrices, first: Value, run: Value, columns: Value, results: Pointer
) -> Value:
    """Write the two lines of results of a `run` of squares. Returns whether any is NaN."""
    lanes = k.target.lanes(results.dtype)
    is_nan = k.variable(k.constant(False, BOOL, lanes))
    for square in k.range(0, run):
        for column in k.range(0, columns, lanes):
            components = [each.load(lanes) for each in sums.elements(first + square, column)]
            is_nan.value |= components[_CENTRE] != components[_CENTRE]
            for pixel, result in enumerate(_both_ways(_of_sums, components)):
                row = pixel // 2 * 2 * run + 2 * square + pixel % 2
                (results + (row * sums.pitch + column)).store(result)
    return is_nan.value.any()


def _under(
    k: Kernel, image: Image, slides: Sequence[Slide], pixel: list[Value], blank: Pointer
) -> list[Pointer]:
    """The 4 by 4 pixels under the square at `pixel`. Those in the padding are `blank`."""
    by_axis = [
        [(is_inside(origin + i, slide.length), (origin + i) * stride) for i in range(4)]
        for origin, slide, stride in zip(origins(pixel, slides), slides, image.strides, strict=True)
    ]
    return [
        k.select(a & b, (image.data + (y + x)).integer(), blank.integer()).pointer(blank.dtype)
        for (a, y), (b, x) in itertools.product(*by_axis)
    ]


def _store(
    transform: Callable[..., list[Value]], square: list[Value], targets: list[Pointer]
) -> None:
    """Store the components of a `square` of numbers, with a NaN unless all are moderate."""
    components = _both_ways(transform, square)
    # Starting from 1 keeps the squares of tiny numbers from being slow subnormals.
    one = square[0].fn.constant(1, square[0].dtype)
    energy = functools.reduce(lambda total, x: x.fma(x, total), square, one)
    components[_CENTRE] = (energy * _MARGIN).fma(0, components[_CENTRE])
    for target, component in zip(targets, components, strict=True):
        target.store(component)


def _both_ways(transform: Callable[..., list[Value]], square: list[Value]) -> list[Value]:
    """`transform` along the columns and then the rows of a square that is listed row by row."""
    side = math.isqrt(len(square))
    columns = [transform(*square[column::side]) for column in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


def _of_pixels(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    return [a - c, b + c, c - b, b - d]


def _of_filter(a: Value, b: Value, c: Value) -> list[Value]:
    ends = (a + c) * 0.5
    return [a, b.fma(0.5, ends), b.fma(-0.5, ends), c]


def _of_sums(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    return [a + b + c, b - c - d]
