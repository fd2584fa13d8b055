"""A product whose result is small and whose K is long, such as X.T @ X or a weight's gradient.

The driver's tiles would be too few to share, and packing B ahead would take as long as the product.
So this is a split-K GEMM: K is cut into chunks of a fixed length, which threads can share, and the
caller adds up their totals. Both sides are packed as they are needed, a KC block at a time.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.gemm import microkernel, packing
from serrano_py.backends.cpu.gemm.driver import RowSource
from serrano_py.backends.cpu.gemm.operands import Panel, RegisterTile, Rows, Stack
from serrano_py.backends.cpu.gemm.packing import Matrix
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.tiling import Grid, Region, Strided
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.sizes import Dim, ceil_divide, larger
from serrano_py.plan.steps import View

_CHUNK, _KC = 2048, 128
#: The most rows and columns of a tile. Every register tile divides them.
TALLEST, WIDEST = 96, 192


class Factors(NamedTuple):
    """`count` products, of `depth` columns of A by as many rows of B."""

    a: Stack
    b: RowSource
    #: The stride along a row that `b` supplies.
    across: Any
    depth: Any
    count: Any


def count_chunks(depth: Dim) -> Dim:
    return larger(ceil_divide(depth, _CHUNK), 1)


def launch(factors: Factors, rows: Dim, columns: Dim, totals: View, step: Emitter) -> None:
    """Write each chunk's totals, which are dense: (chunks, count, rows, columns)."""
    tile = RegisterTile.best(step.target, totals.dtype, columns)
    height = tiling.block_length(rows, TALLEST, tile.mr)
    width = tiling.block_length(columns, WIDEST, tile.nr)
    grid = Grid(rows, columns, height, width)
    call = Call(
        compute_tile, factors=factors, totals=totals, grid=grid, tile=tile,
        pack=Call(packing.pack, dtype=tile.dtype),
        multiply=Call(microkernel.multiply, tile=tile, prefetches=False),
    )  # fmt: skip
    scratch = height * width + _KC * (height + tile.nr + factors.b.buffer_pitch)
    step.launch(
        call,
        tiles=count_chunks(factors.depth) * factors.count * grid.tiles,
        scratch=scratch * tile.dtype.itemsize,
        cost=(factors.depth + 16) * factors.count * rows * columns // tile.lanes,
    )


def compute_tile(
    k: Kernel, number: Value, /, factors: Factors, totals: Pointer, grid: Grid, tile: RegisterTile,
    pack: Routine, multiply: Routine,
) -> None:  # fmt: skip
    """A tile of one product, summed over one chunk."""
    a, b, across, whole_depth, count = factors
    matrix, (top, height, left, width) = grid.locate(k, number)
    start, index = matrix // count * _CHUNK, [matrix % count]
    sums = k.scratch(tile.dtype)
    panel = sums + grid.height * grid.width
    rows_of_a = Strided(panel + _KC * tile.nr, _KC)
    buffer = rows_of_a.start + grid.height * _KC
    sums.clear(grid.height * grid.width)
    for first, depth in k.blocks(start, k.minimum(start + _CHUNK, whole_depth), _KC):
        k.leave_if_stopped()
        corner = a.matrix(k, index) + (top * a.down + first * a.across)
        pack(Matrix(corner, a.down, a.across, height, depth), rows_of_a, depth)
        rows_of_b = b.rows(k, index, Region(first, depth, left, width), buffer)
        for column, used in k.blocks(0, width, tile.nr):
            block = Matrix(rows_of_b.start + column * across, rows_of_b.pitch, across, depth, used)
            pack(block, Strided(panel, tile.nr), tile.nr)
            target = Strided(sums + column, grid.width)
            multiply(Rows(*rows_of_a, height), Panel(panel, depth, 1), target)
    for row in k.range(0, height):
        line = totals + ((matrix * grid.rows + top + row) * grid.columns + left)
        line.copy_from(sums + row * grid.width, width)
