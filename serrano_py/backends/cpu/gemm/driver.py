"""The one GEMM driver, under every matrix product and direct convolution.

This is Goto's blocking, as in BLIS. B is packed as panels of NR columns. A tile of C is at most MC
rows by some panels, and the inner axis K is cut into blocks of KC:

    for each KC block:                  MC by KC of A stays in the cache
        for each panel of the tile:     KC by NR of B streams through, and the next is prefetched
            for each MR rows:           the micro-kernel, with MR by NR of C in registers

The sums build up in scratch memory. The epilogue then takes them from the cache, through whatever
elementwise formula follows the product, to where they belong. KC is the same for every tiling, so
a result depends neither on the number of threads nor on the other runs of a batch.

Two things vary, and the driver knows nothing else of either. A *row source* supplies A: a `Stack`
in place, or a convolution's patches by im2col. A *format* supplies B and its micro-kernel.

For continuous batching, a tile multiplies some panels by the rows of all the runs that have met at
this weight (`pool/rendezvous.py`). It hands the micro-kernel a list of those rows' addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, cast

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.gemm.operands import PackedB, Panel, Rows
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Grain, Grid, Region, Strided
from serrano_py.codegen.abi import BATCH_ROWS
from serrano_py.codegen.values import Operand, Pointer, Value
from serrano_py.core import sizes
from serrano_py.core.dtypes import CACHE_LINE, INT64
from serrano_py.core.sizes import Dim, ceil_divide, larger, product, round_up

MC = BATCH_ROWS
_FEW_ROWS = 24
#: A batch's tiles are cut before its rows are known, as if for this many.
_LIKELY_BATCH_ROWS = 48


class RowSource(Protocol):
    @property
    def buffer_pitch(self) -> Any:
        """The elements of scratch memory that it needs for each row."""

    def rows(self, k: Kernel, index: Sequence[Value], part: Region, buffer: Pointer) -> Strided:
        """Where this `part` of the matrix at `index` is, after any copying to `buffer`."""


class Gemm(NamedTuple):
    """Products whose results are `m` by `n`, one for each index along the `batch` axes.

    Those are axes of one run's tensors. A batch of *runs* is another thing, and shares a tile.
    """

    a: RowSource
    b: PackedB
    batch: tuple[Any, ...]
    m: Any
    n: Any
    #: A routine of (Region, Strided, scratch): the formula that follows the product, which also
    #: stores C (`elementwise/formulas.py`). It sees the results of the batch as one matrix.
    epilogue: Any
    #: Whether they lie side by side in that, as a convolution's groups do, or one below another.
    side_by_side: bool = False

    def finish(self, matrix: Value, part: Region, sums: Strided) -> None:
        if self.side_by_side:
            self.epilogue(part._replace(left=matrix * self.n + part.left), sums, 0)
        else:
            self.epilogue(part._replace(top=matrix * self.m + part.top), sums, 0)


class RowBlocking(NamedTuple):
    """A tile has `height` rows, and sums them `mc` at a time.

    For a matrix product the two are equal. A convolution with few filters has taller tiles, and
    while it sums some rows it prefetches the next `mc` of each image in `streams`.
    """

    height: Any
    mc: Any
    streams: tuple[Strided, ...] = ()


def launch(step: Emitter, gemm: Gemm, rows: RowBlocking, grain: Grain, epilogue_cost: int) -> None:
    """Cut C into tiles and launch them; and say how a batch of runs would share the product.

    `grain` is for the columns, and `epilogue_cost` is in cycles for eight elements.
    """
    b, count = gemm.b, product(gemm.batch)
    row_tiles = count * ceil_divide(gemm.m, rows.height)
    grid = Grid(gemm.m, gemm.n, rows.height, _width(gemm, grain, rows.height, row_tiles))
    # Bringing a panel from memory takes about as long as multiplying eight rows by it.
    multiply_adds = (
        (count * gemm.m + 8 * row_tiles) * round_up(gemm.n, b.tile.nr) * larger(b.work, 1)
    )
    step.launch(
        Call(compute_tile, gemm=gemm, grid=grid, blocking=rows),
        tiles=count * grid.tiles,
        scratch=_scratch_bytes(gemm, rows.mc, grid.width),
        cost=multiply_adds // (2 * b.tile.lanes) + count * gemm.m * gemm.n * epilogue_cost // 8,
    )
    if not step.may_share(b.panels.data, gemm.m):
        return
    if gemm.batch and not gemm.side_by_side:
        step.missed("batching", "the rows of the left side are not evenly spaced in memory")
    else:
        grid = Grid(1, gemm.n, 1, _width(gemm, tiling.SHARED_COLUMNS, _LIKELY_BATCH_ROWS, count))
        step.share(
            Call(compute_shared_tile, gemm=gemm, grid=grid),
            weight=b.panels.data,
            rows=gemm.m,
            tiles=count * grid.tiles,
            scratch=_scratch_bytes(gemm, BATCH_ROWS, grid.width) + BATCH_ROWS * INT64.itemsize,
        )


def _width(gemm: Gemm, grain: Grain, height: Dim, row_tiles: Dim) -> Dim:
    """With few rows a product waits for memory, and nothing prefetches a tile's first panel.

    Such tiles are therefore half as many, and twice as wide.
    """
    wider = sizes.apply(_widening, height, nonnegative=True)
    grain = grain._replace(per_worker=grain.per_worker // wider, least=grain.least * wider)
    return tiling.split(grain, gemm.n, height * gemm.b.work, gemm.b.tile.nr, row_tiles)


def _widening(height: int) -> int:
    return 2 if height <= _FEW_ROWS else 1


def _scratch_bytes(gemm: Gemm, rows: Dim, width: Dim) -> Dim:
    """For the micro-kernel, the sums and the row source, in that order."""
    nbytes: Dim = rows * (width + gemm.a.buffer_pitch) * gemm.b.tile.dtype.itemsize
    return cast(Dim, nbytes + gemm.b.scratch)


def _sums_in_scratch(k: Kernel, gemm: Gemm, grid: Grid) -> Strided:
    return Strided((k.scratch() + gemm.b.scratch).retyped(gemm.b.tile.dtype), grid.width)


def compute_tile(
    k: Kernel, number: Value, /, gemm: Gemm, grid: Grid, blocking: RowBlocking
) -> None:
    """The kernel that the walker calls: one tile of C, from its sums to its epilogue."""
    (matrix, tile), sums, mc = grid.locate(k, number), _sums_in_scratch(k, gemm, grid), blocking.mc
    for top, height in k.blocks(tile.top, tile.top + tile.height, mc):
        for start, pitch in blocking.streams:
            with k.when(mc < grid.height):
                for element in k.range(0, mc * pitch, CACHE_LINE // start.dtype.itemsize):
                    (start + ((top + mc) * pitch + element)).prefetch()
        part = tile._replace(top=top, height=height)
        sum_part(k, gemm, k.unravel(matrix, gemm.batch), part, sums, sums.start + mc * sums.pitch)
        gemm.finish(matrix, part, sums)


def sum_part(
    k: Kernel, gemm: Gemm, index: Sequence[Value], part: Region, sums: Strided, buffer: Pointer
) -> None:
    """Leave this `part` of the product at `index` in `sums`."""

    def rows_of_a(first: Value, depth: Value) -> Rows:
        rows = gemm.a.rows(k, index, Region(part.top, part.height, first, depth), buffer)
        return Rows(*rows, count=part.height)

    _macrokernel(k, rows_of_a, gemm.b, index, part, sums)


def compute_shared_tile(k: Kernel, number: Value, /, gemm: Gemm, grid: Grid) -> None:
    """Some panels by the rows of all the runs of a batch. Each run has its own epilogue."""
    (matrix, tile), sums = grid.locate(k, number), _sums_in_scratch(k, gemm, grid)
    index, buffer = k.unravel(matrix, gemm.batch), sums.start + BATCH_ROWS * sums.pitch
    addresses = (buffer + BATCH_ROWS * gemm.a.buffer_pitch).retyped(INT64)
    count = k.variable(0)

    def members() -> Iterator[tuple[Gemm, Value]]:
        """A loop over the runs, whose body gets each one's product and its first row in `sums`."""
        count.value = 0
        for own in k.sharers():
            yield own.gemm, count.value
            count.value = count.value + own.gemm.m

    def rows_of_all(first: Value, depth: Value) -> Rows:
        for own, top in members():
            part = Region(k.size(0), own.m, first, depth)
            start, pitch = own.a.rows(k, index, part, buffer + top * own.a.buffer_pitch)
            for row in k.range(0, own.m):
                addresses[top + row] = (start + row * pitch).integer()
        return Rows(0, 0, count.value, addresses)

    _macrokernel(k, rows_of_all, gemm.b, index, tile, sums)
    for own, top in members():
        own_sums = sums._replace(start=sums.start + top * sums.pitch)
        own.finish(matrix, tile._replace(top=0, height=own.m), own_sums)


def _macrokernel(
    k: Kernel,
    rows_of_a: Callable[[Value, Value], Rows],
    b: PackedB,
    index: Sequence[Value],
    part: Region,
    sums: Strided,
) -> None:
    """The two loops around the micro-kernel."""
    first_panel = b.panels.matrix(k, index) + part.left * b.panels.across
    for offset in k.range(0, b.lookahead, CACHE_LINE):
        (first_panel + offset).prefetch(1)
    for first, depth in kc_blocks(k, b.depth, b.kc):
        rows = rows_of_a(first, depth)
        for column, panel in panels_in(k, b, first_panel, part.width, first, depth):
            b.microkernel(rows, panel, sums._replace(start=sums.start + column))


def kc_blocks(k: Kernel, depth: Value, kc: Operand) -> Iterator[tuple[Value, Value]]:
    """A loop over the start and the depth of each block. If K is 0, one block writes the zeros."""
    for first in k.range(0, k.maximum(depth, 1), kc):
        k.leave_if_stopped()
        yield first, k.minimum(kc, depth - first)


def panels_in(
    k: Kernel, b: PackedB, start: Pointer, width: Value, first: Value, depth: Value
) -> Iterator[tuple[Value, Panel]]:
    """A loop over one KC block of the `width` columns at `start`, with each panel's column."""
    down, across, nr = b.panels.down, b.panels.across, b.tile.nr
    for column in k.range(0, width, nr):
        here = column * across + first * down
        upcoming = k.select(column + nr < width, here + nr * across, (first + depth) * down)
        yield column, Panel(start + here, depth, first, start + upcoming)
