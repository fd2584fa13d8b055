"""The gradient of a convolution for its filters: the result's gradient, transposed, times patches.

The product is small, and its K, the output pixels, is long. So this is a split-K GEMM: K is cut
into chunks of a fixed length, which threads can share, and a second launch adds up their totals.
Both sides are packed as they are needed, a KC block at a time.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.conv import im2col
from serrano_py.backends.cpu.conv.im2col import MOST_LANES, Image
from serrano_py.backends.cpu.gemm import microkernel, packing
from serrano_py.backends.cpu.gemm.operands import Panel, RegisterTile, Rows
from serrano_py.backends.cpu.gemm.packing import Matrix
from serrano_py.backends.cpu.reductions import totals
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.tiling import Grid, Region, Strided
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.layout import Layout
from serrano_py.core.sizes import ceil_divide, larger, product
from serrano_py.operators.convolution import FilterGradientOperator
from serrano_py.operators.reductions import ReduceSumOperator
from serrano_py.plan.steps import View

_CHUNK, _KC = 2048, 128  # pixels
_MC, _NC = 96, 192


class _Operands(NamedTuple):
    #: The result's gradient, as (pixels, groups * the grid's rows).
    gradient: Any
    pixels: Any
    groups: Any
    #: The routine for the patches, and the channels of a group.
    gather: Any
    channels: Any


def lower(
    op: FilterGradientOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    x, g, (result,) = inputs[0], step.dense(inputs[1]), outputs
    tile, pixels = RegisterTile.of(step.target, x.dtype), product(g.dims[:-1])
    rows, channels = result.dims[0] // op.groups, result.dims[2]
    columns, chunks = op.window.taps * channels, larger(ceil_divide(pixels, _CHUNK), 1)
    height = tiling.block_length(rows, _MC, tile.mr)
    width = tiling.block_length(columns, _NC, tile.nr)
    grid = Grid(rows, columns, height, width)
    parts = result if chunks == 1 else step.allocate((chunks, result.size), x.dtype)
    slides = op.window.slides(x.dims[1:-1], g.dims[1:-1])
    gather = im2col.gatherer(Image.of(x, step), slides, channels)
    call = Call(
        compute_tile, operands=_Operands(g, pixels, op.groups, gather, channels), result=parts,
        grid=grid, tile=tile, pack=Call(packing.pack, dtype=x.dtype),
        multiply=Call(microkernel.multiply, tile=tile, prefetches=False),
    )  # fmt: skip
    scratch = height * width + _KC * (height + width + MOST_LANES + tile.nr)
    step.launch(
        call,
        tiles=chunks * op.groups * grid.tiles,
        scratch=scratch * x.dtype.itemsize,
        cost=(pixels + 16) * result.size // tile.lanes,
    )
    if parts is not result:
        flat = result.laid_out(Layout.dense((1, result.size)))
        totals.lower(ReduceSumOperator(0, keepdims=True), [parts], [flat], step)


def compute_tile(
    k: Kernel, number: Value, /, operands: _Operands, result: Pointer, grid: Grid,
    tile: RegisterTile, pack: Routine, multiply: Routine,
) -> None:  # fmt: skip
    """Some filters of one group by some elements of their patches, summed over one chunk."""
    g, pixels, groups, gather, channels = operands
    matrix, (top, height, left, width) = grid.locate(k, number)
    chunk, group, filters = matrix // groups, matrix % groups, groups * grid.rows
    sums = k.scratch(tile.dtype)
    panel = sums + grid.height * grid.width
    a = Strided(panel + _KC * tile.nr, _KC)
    patches = Strided(a.start + grid.height * _KC, grid.width + MOST_LANES)
    sums.clear(grid.height * grid.width)
    for first, depth in k.blocks(chunk * _CHUNK, k.minimum((chunk + 1) * _CHUNK, pixels), _KC):
        k.leave_if_stopped()
        start = g + (first * filters + group * grid.rows + top)
        pack(Matrix(start, 1, filters, height, depth), a, depth)
        gather(Region(first, depth, left, width), group * channels, patches)
        for column, used in k.blocks(0, width, tile.nr):
            block = Matrix(patches.start + column, patches.pitch, 1, depth, used)
            pack(block, Strided(panel, tile.nr), tile.nr)
            multiply(Rows(*a, height), Panel(panel, depth, 1), Strided(sums + column, grid.width))
    for row in k.range(0, height):
        target = result + ((matrix * grid.rows + top + row) * grid.columns + left)
        target.copy_from(sums + row * grid.width, width)
