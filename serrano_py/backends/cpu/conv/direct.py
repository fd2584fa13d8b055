"""Convolution as a matrix product whose left side, the patches, never exists as a whole.

A tile is some places by some filters of one group. For each slab of the inner axis it gathers that
much of its patches into the cache, and multiplies them by the packed filters. The slabs are the
same for every tiling, so a result does not depend on the number of threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from serrano_py.backends.cpu.conv import filters, im2col, winograd
from serrano_py.backends.cpu.conv.im2col import Image
from serrano_py.backends.cpu.elementwise.formulas import Rows
from serrano_py.backends.cpu.gemm import microkernel
from serrano_py.backends.cpu.gemm.driver import even_share, panels_of, shared_width, slabs
from serrano_py.backends.cpu.gemm.microkernel import Tile
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.codegen.abi import BATCH_ROWS
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core import sizes
from serrano_py.core.dtypes import CACHE_LINE, DType
from serrano_py.core.layout import collapse
from serrano_py.core.sizes import Dim, Dims, ceil_divide, larger, product, round_up
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.operators.windows import Slide
from serrano_py.plan.steps import WORKERS, View

_SLAB_SHARE = 5 / 8  # of the first-level cache, where a panel stays while patches stream by
_MOST_ROWS, _MOST_COLUMNS = 108, 512
# Multiply-adds in a tile: few enough to cancel and to share out, enough to be worth a claim.
_LARGEST_TILE, _SMALLEST_TILE = 45_000_000, 500_000
_TILES_PER_WORKER = 4
#: Filters that fit in this part of the second-level cache need few places to share them. Then the
#: images are what must come from memory, so a tile is long, and is summed in short bands.
_LIGHT_SHARE, _BAND, _MOST_BANDS = 1 / 8, 24, 80


class Pixels(NamedTuple):
    """Evenly spaced pixels. Under a window of one tap, they are their own patches."""

    data: Any
    pitch: Any

    def at(self, pixel: Value, channel: Value) -> Pointer:
        element: Pointer = self.data + (pixel * self.pitch + channel)
        return element


def launch(
    op: CorrelateOperator, x: View, w: View, dims: Dims, epilogue: Rows, operands: Sequence[View],
    step: Emitter,
) -> None:  # fmt: skip
    """`operands` are what the `epilogue` reads and writes."""
    columns, channels, itemsize = w.dims[0] // op.groups, w.dims[1], x.dtype.itemsize
    tile, depth = Tile.best(step.target, x.dtype, columns), op.window.taps * channels
    deepest = int(_SLAB_SHARE * step.target.first_cache) // (tile.width * itemsize)
    slab = sizes.apply(even_share, depth, deepest, tile.lanes, nonnegative=True)
    image, slides = Image.of(x, step), op.window.slides(x.dims[1:-1], dims[1:-1])
    weights = filters.packed(w, tile.width, op.groups, step)
    source, multiply = _source(image, slides, channels), Call(microkernel.multiply, tile=tile)
    arguments = {
        "tile": tile, "source": source, "weights": weights, "columns": columns,
        "channels": channels, "depth": depth, "slab": slab, "multiply": multiply,
    }  # fmt: skip
    summation, spare = Call(sum_block, **arguments), slab + tile.lanes

    # If the image's size is open, both methods are launched, and one of them gets no tiles.
    if (by_winograd := winograd.chosen(op, channels, dims)) != 0:
        winograd.launch(
            step, tile, image, slides, weights, (dims[0] * by_winograd, *dims[1:]), multiply,
            summation, spare, epilogue,
        )  # fmt: skip
    if by_winograd == 1:
        return
    rows = product(dims[:-1]) * (1 - by_winograd)

    light = int(_LIGHT_SHARE * step.target.second_cache) // itemsize if op.groups == 1 else 0
    height = sizes.apply(_height, rows, w.size, light, tile.rows, WORKERS, nonnegative=True)
    band = sizes.apply(_band, height, w.size, light, nonnegative=True)
    strips = op.groups * ceil_divide(rows, height)
    width = sizes.apply(
        _width, strips, height, columns, depth, tile.width, WORKERS, nonnegative=True
    )
    images = [each for each in operands if each.dims == dims]
    images += [image.data] if isinstance(source, Pixels) else []
    step.launch(
        Call(
            block, dtype=x.dtype, rows=rows, columns=columns, height=height, band=band,
            width=width, summation=summation, epilogue=epilogue.call,
            streams=tuple(Pixels(each, each.dims[-1]) for each in images if each.layout.is_dense),
        ),
        tiles=strips * ceil_divide(columns, width),
        scratch=band * (width + spare) * itemsize,
        cost=op.groups * rows * round_up(columns, tile.width) * larger(depth, 1) // (2 * tile.lanes)
        + rows * dims[-1] * epilogue.cost // 8,
    )  # fmt: skip
    if step.may_share(weights, rows):
        width = shared_width(op.groups, columns, depth, tile)
        step.share(
            Call(shared_block, rows=rows, width=width, epilogue=epilogue.call, **arguments),
            weight=weights,
            rows=rows,
            tiles=op.groups * ceil_divide(columns, width),
            scratch=BATCH_ROWS * (width + spare) * itemsize,
        )


def _source(image: Image, slides: tuple[Slide, ...], channels: Dim) -> Pixels | Call:
    _, (pitches,) = collapse(image.data.dims[:-1], [(image.batch, *image.strides)])
    if len(pitches) <= 1 and all(s[:5] == (s.length, s.length, 1, 1, 1) for s in slides):
        return Pixels(image.data, sum(pitches))
    return im2col.gatherer(image, slides, channels)


def _height(rows: int, weights: int, light: int, strip: int, workers: int) -> int:
    """Places in a tile, in whole strips."""
    if weights > light:
        return even_share(rows, _MOST_ROWS, strip)
    share = min(rows // (workers * _TILES_PER_WORKER), _LARGEST_TILE // 4 // max(weights, 1))
    return even_share(rows, max(min(share, _MOST_BANDS * _BAND), _MOST_ROWS), _BAND)


def _band(height: int, weights: int, light: int) -> int:
    return height if weights > light else _BAND


def _width(strips: int, height: int, columns: int, depth: int, panel: int, workers: int) -> int:
    """Filters in a tile, in whole panels. The more there are, the less is gathered twice."""
    work = max(1, height * depth)
    wanted = -(-workers * _TILES_PER_WORKER // max(1, strips)) if workers > 1 else 1
    most = min(max(columns // wanted, _SMALLEST_TILE // work), _LARGEST_TILE // work, _MOST_COLUMNS)
    return even_share(columns, max(most, panel), panel)


def block(
    k: Kernel, index: Value, /, dtype: DType, rows: Value, columns: Value, height: Value,
    band: Value, width: Value, summation: Routine, epilogue: Routine, streams: tuple[Pixels, ...],
) -> None:  # fmt: skip
    """While one band is summed, the next band of the `streams` is on its way to the cache."""
    across, down = (columns + width - 1) // width, (rows + height - 1) // height
    group, strip, part = k.unravel(index, [index, down, across])
    left, length, sums = part * width, k.minimum(width, columns - part * width), k.scratch(dtype)
    for top, count in k.blocks(strip * height, k.minimum((strip + 1) * height, rows), band):
        with k.when(band < height):
            for stream in streams:
                line = CACHE_LINE // stream.data.dtype.itemsize
                for element in k.range(0, band * stream.pitch, line):
                    stream.at(top + band, element).prefetch()
        summation(top, count, group, left, length, sums, width, sums + band * width)
        epilogue(top, count, group * columns + left, length, sums, width, 0)


def sum_block(
    k: Kernel, top: Value, count: Value, group: Value, left: Value, length: Value, c: Value,
    c_pitch: Value, spare: Value, /, tile: Tile, source: Pixels | Routine, weights: Pointer,
    columns: Value, channels: Value, depth: Value, slab: Value, multiply: Routine,
) -> None:  # fmt: skip
    """The sums at some places for some filters. A slab of their patches goes in `spare` memory."""
    panel, sums = _filters_of(group, weights, columns, depth, tile), c.pointer(tile.dtype)
    for start, thickness in slabs(k, depth, slab):
        if isinstance(source, Pixels):
            lines, pitch = source.at(top, group * channels + start), source.pitch
        else:
            lines, pitch = spare.pointer(tile.dtype), slab + tile.lanes
            with k.when(thickness > 0):
                source(top, count, start, thickness, group * channels, lines, pitch)
        for column, here, upcoming in panels_of(k, left, length, depth, start, slab, tile):
            multiply(
                lines, pitch, 0, panel + here, sums + column, c_pitch, count, thickness, start,
                panel + upcoming,
            )  # fmt: skip


def shared_block(
    k: Kernel, index: Value, /, tile: Tile, weights: Pointer, columns: Value, channels: Value,
    depth: Value, width: Value, slab: Value, multiply: Routine, **_: Any,
) -> None:  # fmt: skip
    """Some filters by the places of all the runs of a batch, which gather their own patches."""
    group, part = k.unravel(index, [index, (columns + width - 1) // width])
    left, length = part * width, k.minimum(width, columns - part * width)
    panel, sums = _filters_of(group, weights, columns, depth, tile), k.scratch(tile.dtype)
    lines, pitch, count = sums + BATCH_ROWS * width, slab + tile.lanes, k.variable(0)
    for start, thickness in slabs(k, depth, slab):
        count.value = 0
        for own in k.sharers():
            target = lines + count.value * pitch
            if isinstance(own.source, Pixels):
                for row in k.range(0, own.rows):
                    pixel = own.source.at(row, group * channels + start)
                    (target + row * pitch).copy_from(pixel, thickness)
            else:
                own.source(0, own.rows, start, thickness, group * channels, target, pitch)
            count.value = count.value + own.rows
        for column, here, upcoming in panels_of(k, left, length, depth, start, slab, tile):
            multiply(
                lines, pitch, 0, panel + here, sums + column, width, count.value, thickness, start,
                panel + upcoming,
            )  # fmt: skip
    count.value = 0
    for own in k.sharers():
        own.epilogue(
            0, own.rows, group * columns + left, length, sums + count.value * width, width, 0
        )
        count.value = count.value + own.rows


def _filters_of(
    group: Value, weights: Pointer, columns: Value, depth: Value, tile: Tile
) -> Pointer:
    return weights + group * ((columns + tile.width - 1) // tile.width * tile.width) * depth
