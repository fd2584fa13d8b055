"""3 by 3 convolutions by Winograd's F(2, 3): 16 products for a square of four places, not 36.

The 4 by 4 pixels under a square, and each filter, become 16 components by additions and halvings
alone. Each component is a matrix product over the channels, and sums of those are the results. A
result is made only of the pixels under its own window, with an error close to the direct sum's.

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

from serrano_py.backends.cpu.conv.im2col import Image, is_inside, origins, within_lines
from serrano_py.backends.cpu.elementwise.formulas import Rows
from serrano_py.backends.cpu.gemm.driver import even_share, panels_of, slabs
from serrano_py.backends.cpu.gemm.microkernel import Tile
from serrano_py.backends.cpu.routines import MOST_SHARED_ROWS, Call, Emitter, Kernel, Routine
from serrano_py.codegen.values import Operand, Pointer, Value
from serrano_py.core import sizes
from serrano_py.core.dtypes import BOOL, CACHE_LINE
from serrano_py.core.sizes import Dim, Dims, ceil_divide
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.operators.windows import Slide
from serrano_py.plan.steps import WORKERS, View

_COMPONENTS, _TAPS = 16, 9
_CENTRE = 5  # the component that all four results of a square are made of
#: A sum of squares times this overflows unless each number is below 2**44 in float32. Then no sum
#: of products can overflow, over any number of channels that fits in memory.
_MARGIN = 2.0**40
_MOST_SQUARES, _DEEPEST = 64, 64  # in a tile, and the channels in a slab
_FEWEST_CHANNELS = 16  # with fewer, the transforms cost more than the products that they save
_LARGEST_TILE = 45_000_000  # multiply-adds
_TILES_PER_WORKER = 2


def chosen(op: CorrelateOperator, channels: Dim, dims: Dims) -> Dim:
    """1 if this method is the faster for a result of these `dims`, and else 0."""
    window = op.window
    if op.groups > 1 or window.kernel != (3, 3) or {*window.strides, *window.dilations} != {1}:
        return 0
    if any(isinstance(n, int) and n < _FEWEST_CHANNELS for n in (channels, dims[-1])):
        return 0  # whatever the image's size, so that no plan compiles this for nothing
    return sizes.apply(_pays, *dims[1:], channels, nonnegative=True)


def _pays(lines: int, places: int, filters: int, channels: int) -> int:
    """The batch has no say, and no image is taken that could share a launch with other runs."""
    products = _COMPONENTS * -(-lines // 2) * -(-places // 2)
    is_large = lines * places > MOST_SHARED_ROWS and min(filters, channels) >= _FEWEST_CHANNELS
    return int(is_large and 3 * products <= 2 * _TAPS * lines * places)


def launch(
    step: Emitter, tile: Tile, image: Image, slides: tuple[Slide, ...],
    weights: View, dims: Dims, multiply: Call, directly: Call, spare: Dim, epilogue: Rows,
) -> None:  # fmt: skip
    """`directly` is the direct sum, which needs `spare` elements of memory for each place."""
    squares, columns = dims[0] * ceil_divide(dims[1], 2) * ceil_divide(dims[2], 2), dims[3]
    height = sizes.apply(even_share, squares, _MOST_SQUARES, tile.rows // 2, nonnegative=True)
    strips, channels = ceil_divide(squares, height), image.data.dims[-1]
    most = step.target.second_cache // (2 * _COMPONENTS * _MOST_SQUARES * tile.dtype.itemsize)
    width = sizes.apply(
        _width, strips, height, columns, channels, tile.width, WORKERS, most, nonnegative=True
    )
    slab = sizes.apply(even_share, channels, _DEEPEST, tile.lanes, nonnegative=True)
    matrices = height * (width + slab) + slab * tile.width + 3 * CACHE_LINE
    scratch = _COMPONENTS * matrices + slab + height * (6 * width + 2 * spare)
    step.launch(
        Call(
            block, tile=tile, image=image, slides=slides, channels=channels, weights=weights,
            squares=squares, columns=columns, height=height, width=width, slab=slab,
            multiply=multiply, directly=directly, epilogue=epilogue.call,
        ),
        tiles=strips * ceil_divide(columns, width),
        scratch=scratch * tile.dtype.itemsize,
        cost=squares * columns * (_COMPONENTS * channels // tile.lanes + epilogue.cost) // 2,
    )  # fmt: skip


def _width(
    strips: int, height: int, columns: int, channels: int, panel: int, workers: int, most: int
) -> int:
    """Filters in a tile, in whole panels. The more there are, the less is transformed twice.

    The sums of the `most` fill half of the second-level cache.
    """
    wanted = -(-workers * _TILES_PER_WORKER // max(1, strips)) if workers > 1 else 1
    work = max(1, _COMPONENTS * height * channels)
    return even_share(
        columns, max(min(columns // wanted, _LARGEST_TILE // work, most), panel), panel
    )


@dataclass(frozen=True)
class _Matrices:
    """One for each component. They are a little out of step, so as to share no set of the cache."""

    data: Pointer
    pitch: Value
    spacing: Value

    @staticmethod
    def at(data: Pointer, rows: Value, pitch: Value) -> _Matrices:
        return _Matrices(data, pitch, rows * pitch + CACHE_LINE // data.dtype.itemsize)

    @property
    def end(self) -> Pointer:
        return self[_COMPONENTS]

    def __getitem__(self, component: Operand) -> Pointer:
        return self.data + self.spacing * component

    def elements(self, row: Value, column: Value) -> list[Pointer]:
        first = self.data + (row * self.pitch + column)
        steps = [self.spacing] * (_COMPONENTS - 1)
        return list(itertools.accumulate(steps, Pointer.__add__, initial=first))


def block(
    k: Kernel, index: Value, /, tile: Tile, image: Image, slides: tuple[Slide, ...],
    channels: Value, weights: Pointer, squares: Value, columns: Value, height: Value, width: Value,
    slab: Value, multiply: Routine, directly: Routine, epilogue: Routine,
) -> None:  # fmt: skip
    """Some squares by some filters.

    The filters are transformed here, a slab at a time. So the model keeps only the direct method's
    panels, which are little more than half as much to fetch.
    """
    strip, part = k.unravel(index, [index, (columns + width - 1) // width])
    top, left, depth = strip * height, part * width, _TAPS * channels
    count, length = k.minimum(height, squares - top), k.minimum(width, columns - left)
    sums = _Matrices.at(k.scratch(tile.dtype), height, width)
    pixels = _Matrices.at(sums.end, height, slab)
    filters = _Matrices.at(pixels.end, slab, k.size(tile.width))
    blank, results = filters.end, filters.end + slab
    redone = results + 4 * height * width
    blank.clear(slab)

    for start, thickness in slabs(k, channels, slab):
        for row, run, (batch, y, x) in _runs(k, top, count, slides):
            source = image._replace(data=image.data + (batch * image.batch + start))
            for offset in k.range(0, run):
                under = _under(k, source, slides, [y, x + 2 * offset], blank)
                _transform_pixels(k, under, thickness, image.strides[0], pixels, row + offset)
        for column, here, upcoming in panels_of(k, left, length, depth, start, slab, tile):
            between_taps = channels * tile.width
            _transform_filters(k, weights + here, between_taps, thickness * tile.width, filters)
            for each in k.range(0, _COMPONENTS):
                tap = k.minimum(each, _TAPS - 1)  # of the next slab, to fetch meanwhile
                multiply(
                    pixels[each], slab, 0, filters[each], sums[each] + column, width, count,
                    thickness, start, weights + (upcoming + tap * between_taps),
                )  # fmt: skip

    lines, places = (slide.places for slide in slides)
    for row, run, (batch, y, x) in _runs(k, top, count, slides):
        has_nan = _transform_sums(k, sums, row, run, length, results)
        inside = k.minimum(2 * run, places - x)
        for line in k.range(0, k.minimum(2, lines - y)):
            first, staged = (
                (batch * lines + y + line) * places + x,
                results + line * 2 * run * width,
            )
            with k.when(has_nan):
                directly(first, inside, 0, left, length, redone, width, redone + 2 * height * width)
                for element in k.range(0, inside * width, tile.lanes):
                    own, direct = ((each + element).load(tile.lanes) for each in (staged, redone))
                    (staged + element).store(k.select(own != own, direct, own))
            epilogue(first, inside, left, length, staged, width, 0)


def _runs(
    k: Kernel, top: Value, count: Value, slides: Sequence[Slide]
) -> Iterator[tuple[Value, Value, tuple[Value, Value, Value]]]:
    """A loop over runs of squares along a line: the row in the tile, how many, the first place."""
    down, across = ((slide.places + 1) // 2 for slide in slides)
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
        taps = [(panel + (element + tap * between_taps)).load(lanes) for tap in range(_TAPS)]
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
            for place, result in enumerate(_both_ways(_of_sums, components)):
                row = place // 2 * 2 * run + 2 * square + place % 2
                (results + (row * sums.pitch + column)).store(result)
    return is_nan.value.any()


def _under(
    k: Kernel, image: Image, slides: Sequence[Slide], place: list[Value], blank: Pointer
) -> list[Pointer]:
    """The 4 by 4 pixels under the square at `place`. Those in the padding are `blank`."""
    by_axis = [
        [(is_inside(origin + i, slide.length), (origin + i) * stride) for i in range(4)]
        for origin, slide, stride in zip(origins(place, slides), slides, image.strides, strict=True)
    ]
    return [
        k.select(a & b, (image.data + (down + across)).integer(), blank.integer()).pointer(
            blank.dtype
        )
        for (a, down), (b, across) in itertools.product(*by_axis)
    ]


def _store(
    transform: Callable[..., list[Value]], square: list[Value], targets: list[Pointer]
) -> None:
    """Store the components of a `square` of numbers, with a NaN unless all are moderate."""
    components = _both_ways(transform, square)
    # Starting from 1 keeps the squares of tiny numbers from being slow subnormals.
    energy = functools.reduce(
        lambda total, x: x.fma(x, total), square, square[0].fn.constant(1, square[0].dtype)
    )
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
