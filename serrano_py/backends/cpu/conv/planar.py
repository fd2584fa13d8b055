"""Convolution and pooling with the channels first, where a vector holds neighbouring pixels.

The result is made in *blocks*: a rectangle of output pixels, for one group of one image. What a
block's windows cover is first copied to scratch memory, the *stage*, in a form that has no borders
and no strides:

- Padding is written out.
- A stride of s deals the pixels into s *phases* (the polyphase decomposition). Each tap then reads
  consecutive pixels of one phase.
- All phases have one pitch, and so do the sums. A tap is then one offset for the whole block,
  whose rows are taken as one long line. So short rows fill vectors too. The sums that fall between
  one row's end and the next one's start mean nothing, and are never stored.

What is left is a product of the filters, read in place, by a matrix whose rows are the stage at a
list of offsets. A result's terms are taken in the order of that list, whatever the blocks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.conv.im2col import is_inside
from serrano_py.backends.cpu.elementwise.elements import Total
from serrano_py.backends.cpu.elementwise.formulas import BoundFormula
from serrano_py.backends.cpu.gemm.microkernel import Accumulators
from serrano_py.backends.cpu.gemm.operands import RegisterTile
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.tiling import Grid, Region, Strided, Units
from serrano_py.backends.totals import neutral
from serrano_py.codegen.target import Target
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import INT32, INT64, DType
from serrano_py.core.sizes import Dim, Dims, larger, round_up
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.operators.pooling import WindowMaxOperator, WindowReduction
from serrano_py.operators.windows import Slide
from serrano_py.plan.steps import View

_L1_SHARE = 1 / 2  # for the stage and the sums
_FEWEST_PIXELS, _SHORTEST_ROW = 384, 64  # in a block, even if its stage then needs the L2 cache
_HALOS = 3  # a block is this many times as long as what it shares with the next, on each axis
_MOST_VECTORS, _POOLED_VECTORS = 8, 4  # of pixels that are totalled together


class Planes(NamedTuple):
    """Images whose rows are dense: the first pixel, and the strides of the other axes."""

    data: Any
    batch: Any
    channel: Any
    row: Any


class Stage(NamedTuple):
    """The layout of scratch memory. The stage is (channels, vertical phase, horizontal phase)."""

    #: From row to row, and from one phase, or one filter's sums, to the next.
    pitch: Any
    plane: Any
    #: The channels and the filters of one group.
    channels: Any
    filters: Any


@dataclass(frozen=True)
class Phases:
    """The horizontal stride, which decides the shuffles, and what stands for the padding."""

    count: int
    fill: Any


def launch(
    op: CorrelateOperator | WindowReduction, x: View, w: View | None, dims: Dims,
    epilogue: BoundFormula, step: Emitter,
) -> None:  # fmt: skip
    x = x if x.layout.strides[-1] == 1 else step.dense(x)
    slides, strides = op.window.slides(x.dims[2:], dims[2:]), x.layout.strides[:-1]
    if len(slides) == 1:  # a signal is an image of one row
        slides, strides = (Slide(1, 1, 1, 1, 1, 0), *slides), (*strides, 0)
    (down, across), image = slides, Planes(x, *strides)
    kind = "max" if isinstance(op, WindowMaxOperator) else "sum"
    groups: Dim
    if isinstance(op, CorrelateOperator) and w is not None:
        groups, channels, filters = op.groups, w.dims[1], w.dims[0] // op.groups
        tile = _register_tile(step.target, x.dtype, filters)
        totals = Call(multiply, filters=step.dense(w), tile=tile)
    else:
        groups, channels, filters = dims[1], 1, 1
        lanes = step.target.vector_bytes // max(x.dtype.itemsize, 4)
        tile = RegisterTile(x.dtype, lanes, _POOLED_VECTORS, 1)
        totals = Call(pool, kind=kind, tile=tile)

    planes, depth = channels * down.stride * across.stride + tile.mr, channels * op.window.taps
    room = int(_L1_SHARE * step.target.l1_bytes) // x.dtype.itemsize
    grid = _blocks(down, across, larger(room // planes, _FEWEST_PIXELS))
    pitch = grid.width + _reach(across)
    # Whole register tiles are read and written, so each plane has room for one more.
    plane = round_up((grid.height + _reach(down)) * pitch + tile.nr, tile.lanes)
    stage, phases = (
        Stage(pitch, plane, channels, filters),
        Phases(across.stride, neutral(kind, x.dtype)),
    )
    work = planes + filters * (depth + epilogue.cost)
    blocks = Units.of(dims[0] * groups * grid.tiles, plane * work // tile.lanes, overhead=200)
    call = Call(
        compute_blocks, units=blocks, grid=grid, groups=groups, slides=slides, stage=stage,
        tile=tile, totals=totals, epilogue=epilogue.call,
        copy=Call(fill_stage, image=image, slides=slides, stage=stage, phases=phases, tile=tile),
    )  # fmt: skip
    scratch = planes * plane * x.dtype.itemsize + depth * INT64.itemsize
    step.launch(call, tiles=blocks.tiles, cost=blocks.cost, scratch=scratch)


def _register_tile(target: Target, dtype: DType, filters: Dim) -> RegisterTile:
    """A row for each of some filters, and as many vectors of pixels as then fit in registers."""
    assert isinstance(filters, int)
    mr = math.ceil(filters / math.ceil(filters / RegisterTile.of(target, dtype).mr))
    vectors = min((target.vector_registers - 1) // (mr + 1), _MOST_VECTORS)
    return RegisterTile(dtype, target.lanes(dtype), vectors, mr)


def _reach(slide: Slide) -> Any:
    """How far into its phase the last tap lies."""
    return (slide.taps - 1) * slide.dilation // slide.stride


def _blocks(down: Slide, across: Slide, pixels: Dim) -> Grid:
    """Blocks of about so many `pixels`, in rows that are as long as their halos allow."""
    fewest_rows = max(_HALOS * _reach(down), 1)
    longest = larger(pixels // fewest_rows, max(_HALOS * _reach(across), _SHORTEST_ROW))
    width = tiling.block_length(across.outputs, longest, 1)
    tallest = larger(pixels // (width + _reach(across)), fewest_rows)
    return Grid(down.outputs, across.outputs, tiling.block_length(down.outputs, tallest, 1), width)


class Terms(NamedTuple):
    """The stage, the list of `depth` offsets into it, and how many pixels are wanted."""

    stage: Any
    offsets: Any
    depth: Any
    pixels: Any

    def each(
        self, k: Kernel, tile: RegisterTile, pixel: Value
    ) -> Iterator[tuple[Value, list[Value]]]:
        """A loop over the list, whose body gets the vectors that the pixels from `pixel` on see."""
        start, offsets = self.stage.pointer(tile.dtype) + pixel, self.offsets.pointer(INT64)
        k.leave_if_stopped()
        for term in k.range(0, self.depth):
            yield term, tile.load_row(start + offsets[term])


def compute_blocks(
    k: Kernel, number: Value, /, units: Units, grid: Grid, groups: Value,
    slides: tuple[Slide, Slide], stage: Stage, tile: RegisterTile, copy: Routine, totals: Routine,
    epilogue: Routine,
) -> None:  # fmt: skip
    (down, across), sums = slides, k.scratch(tile.dtype)
    staged = sums + tile.mr * stage.plane
    offsets = (staged + stage.channels * down.stride * across.stride * stage.plane).retyped(INT64)
    depth = _list_offsets(k, offsets, down, across, stage)
    for unit in units.in_tile(k, number):
        matrix, block = grid.locate(k, unit)
        image, group = k.unravel(matrix, [matrix, groups])
        copy(block, image, group * stage.channels, staged)
        terms = Terms(staged, offsets, depth, (block.height - 1) * stage.pitch + block.width)
        for first, count in k.blocks(0, stage.filters, tile.mr):
            totals(terms, group * stage.filters + first, count, Strided(sums, stage.plane))
            for index in k.range(0, count):
                top = (matrix * stage.filters + first + index) * grid.rows + block.top
                epilogue(
                    block._replace(top=top), Strided(sums + index * stage.plane, stage.pitch), 0
                )


def _list_offsets(k: Kernel, offsets: Pointer, down: Slide, across: Slide, stage: Stage) -> Value:
    """Where in the stage the first output pixel's terms are, in the order of a filter's weights."""
    taps, phases = down.taps * across.taps, down.stride * across.stride
    for i in k.range(0, down.taps):
        for j in k.range(0, across.taps):
            row, column = i * down.dilation, j * across.dilation
            phase = row % down.stride * across.stride + column % across.stride
            within = row // down.stride * stage.pitch + column // across.stride
            for channel in k.range(0, stage.channels):
                offset = (channel * phases + phase) * stage.plane + within
                offsets[channel * taps + i * across.taps + j] = offset
    depth: Value = stage.channels * taps
    return depth


def fill_stage(
    k: Kernel, block: Region, batch: Value, first_channel: Value, staged: Value, /, image: Planes,
    slides: tuple[Slide, Slide], stage: Stage, phases: Phases, tile: RegisterTile,
) -> None:  # fmt: skip
    """Copy what the windows of a `block` cover. A row's last vector spills into the next row."""
    (down, across), lanes = slides, tile.lanes
    top, left = block.top * down.stride - down.before, block.left * phases.count - across.before
    rows, columns = block.height + _reach(down), block.width + _reach(across)
    for channel in k.range(0, stage.channels):
        plane = image.data + (batch * image.batch + (first_channel + channel) * image.channel)
        for row in k.range(0, rows):
            for phase in k.range(0, down.stride):
                line = top + row * down.stride + phase
                is_seen = is_inside(line, down.length)
                source = plane + k.select(is_seen, line, 0) * image.row
                read = functools.partial(_padded, k, source, k.select(is_seen, across.length, 0))
                first_phase = (channel * down.stride + phase) * phases.count
                target = staged.pointer(tile.dtype) + (
                    first_phase * stage.plane + row * stage.pitch
                )
                for column in k.range(0, columns, lanes):
                    pixels = read(left + column * phases.count, lanes * phases.count, phases.fill)
                    for each in range(phases.count):
                        dealt = pixels.shuffle(pixels, range(each, pixels.lanes, phases.count))
                        (target + (each * stage.plane + column)).store(dealt)


def _padded(k: Kernel, line: Pointer, length: Value, first: Value, lanes: int, fill: Any) -> Value:
    """So many pixels from `first` on, with `fill` for those outside the `length` of the `line`."""
    pixels = k.variable(k.constant(fill, line.dtype, lanes))
    is_whole = (first >= 0) & (first + lanes <= length)
    with k.when(is_whole):
        pixels.value = (line + first).load(lanes)
    with k.when(~is_whole & (first < length) & (first > -lanes)):
        inside = k.first_lanes(k.minimum(length - first, lanes), lanes)
        inside &= k.iota(lanes, INT32) >= k.maximum(-first, 0).to(INT32)
        pixels.value = k.select(inside, (line + first).load(lanes, inside), fill)
    return pixels.value


def multiply(
    k: Kernel, terms: Terms, first: Value, count: Value, sums: Strided, /, filters: Pointer,
    tile: RegisterTile,
) -> None:  # fmt: skip
    """The sums of `count` filters from the `first` on. The last fills any rows that are left."""
    rows = [(filters + (first + k.minimum(i, count - 1)) * terms.depth) for i in range(tile.mr)]
    rows = [row.opaque() for row in rows]
    for pixel in k.range(0, terms.pixels, tile.nr):
        totals = Accumulators(k, tile, tile.mr)
        for term, seen in terms.each(k, tile, pixel):
            totals.add_outer_product((row[term] for row in rows), seen)
        totals.store(sums._replace(start=sums.start + pixel * tile.dtype.itemsize), k.size(0))


def pool(
    k: Kernel, terms: Terms, first: Value, count: Value, sums: Strided, /, kind: str,
    tile: RegisterTile,
) -> None:  # fmt: skip
    """As `multiply`, for the one "max" or "sum" of each window."""
    for pixel in k.range(0, terms.pixels, tile.nr):
        totals = [Total(k, kind, tile.dtype, tile.lanes) for _ in range(tile.vectors)]
        for _, seen in terms.each(k, tile, pixel):
            for total, vector in zip(totals, seen, strict=True):
                total.take(vector)
        for index, total in enumerate(totals):
            target = sums.start.pointer(tile.dtype) + (pixel + index * tile.lanes)
            target.store(total.by_lane.to(tile.dtype))
