"""The gradient of a convolution for its filters: the result's gradient, transposed, times patches.

The product is small and its inner axis, the places, is long. So that axis is cut into chunks of a
fixed length, which threads can share, and a second launch adds up their totals.
"""

from __future__ import annotations

from serrano_py.backends.cpu.conv import im2col
from serrano_py.backends.cpu.conv.im2col import MOST_LANES, Image
from serrano_py.backends.cpu.gemm import microkernel
from serrano_py.backends.cpu.gemm.driver import even_share
from serrano_py.backends.cpu.gemm.microkernel import Tile
from serrano_py.backends.cpu.reductions.totals import lower as lower_reduction
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core import sizes
from serrano_py.core.sizes import ceil_divide, larger, product
from serrano_py.operators.convolution import FilterGradientOperator
from serrano_py.operators.reductions import ReduceSumOperator
from serrano_py.plan.steps import View

_CHUNK, _SLAB = 2048, 128  # places
_MOST_ROWS, _MOST_COLUMNS = 96, 192


def lower(
    op: FilterGradientOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    x, g, (result,) = inputs[0], step.dense(inputs[1]), outputs
    tile, places = Tile.of(step.target, x.dtype), product(g.dims[:-1])
    rows, channels = result.dims[0] // op.groups, result.dims[2]
    columns, chunks = op.window.taps * channels, larger(ceil_divide(places, _CHUNK), 1)
    height = sizes.apply(even_share, rows, _MOST_ROWS, tile.rows, nonnegative=True)
    width = sizes.apply(even_share, columns, _MOST_COLUMNS, tile.width, nonnegative=True)
    totals = result if chunks == 1 else step.allocate((chunks, result.size), x.dtype)
    slides = op.window.slides(x.dims[1:-1], g.dims[1:-1])
    scratch = height * width + _SLAB * (height + width + MOST_LANES + tile.width)
    step.launch(
        Call(
            block, tile=tile, g=g, totals=totals, places=places, groups=op.groups, rows=rows,
            columns=columns, channels=channels, height=height, width=width,
            gather=im2col.gatherer(Image.of(x, step), slides, channels),
            pack=Call(microkernel.pack, dtype=x.dtype),
            multiply=Call(microkernel.multiply, tile=tile, fetches=False),
        ),
        tiles=chunks * op.groups * ceil_divide(rows, height) * ceil_divide(columns, width),
        scratch=scratch * x.dtype.itemsize,
        cost=(places + 16) * result.size // tile.lanes,
    )  # fmt: skip
    if totals is not result:
        lower_reduction(ReduceSumOperator(0, keepdims=True), [totals], [result], step)


def block(
    k: Kernel, index: Value, /, tile: Tile, g: Pointer, totals: Pointer, places: Value,
    groups: Value, rows: Value, columns: Value, channels: Value, height: Value, width: Value,
    gather: Routine, pack: Routine, multiply: Routine,
) -> None:  # fmt: skip
    """Some filters of one group by some elements of their patches, summed over one chunk."""
    across, down = (columns + width - 1) // width, (rows + height - 1) // height
    chunk, group, strip, part = k.unravel(index, [index, groups, down, across])
    top, left = group * rows + strip * height, part * width
    count, length = k.minimum(height, rows - strip * height), k.minimum(width, columns - left)
    sums, filters, pitch = k.scratch(tile.dtype), groups * rows, width + MOST_LANES
    panel = sums + height * width
    lines = panel + _SLAB * tile.width
    seen = lines + height * _SLAB
    sums.clear(height * width)
    for first, depth in k.blocks(chunk * _CHUNK, k.minimum((chunk + 1) * _CHUNK, places), _SLAB):
        k.leave_if_stopped()
        pack(g + (first * filters + top), 1, filters, count, depth, lines, _SLAB, depth)
        gather(first, depth, left, length, group * channels, seen, pitch)
        for column, used in k.blocks(0, length, tile.width):
            pack(seen + column, pitch, 1, depth, used, panel, tile.width, tile.width)
            multiply(lines, _SLAB, 0, panel, sums + column, width, count, depth, 1, panel)
    for row in k.range(0, count):
        target = totals + ((chunk * filters + top + row) * columns + left)
        target.copy_from(sums + row * width, length)
