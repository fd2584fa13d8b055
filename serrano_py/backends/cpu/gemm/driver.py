"""Cutting a matrix product into tiles, for one run or for a batch of them.

A tile is a block of the result. A *summation*, which is particular to the type of the factors, adds
it up in scratch memory, and the epilogue then takes it from the cache to wherever it belongs:

    summation(a, a_pitch, a_list, rows, b, first column, columns, sums, sums' pitch, spare memory)

The first three say where the rows of `a` are, as `panels.strip_of` reads them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from serrano_py.backends.cpu.elementwise.formulas import Rows
from serrano_py.backends.cpu.gemm.microkernel import Tile
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.codegen.abi import BATCH_ROWS
from serrano_py.codegen.values import Operand, Pointer, Value
from serrano_py.core import sizes
from serrano_py.core.dtypes import INT64, DType
from serrano_py.core.layout import collapse
from serrano_py.core.sizes import Dim, Dims, ceil_divide, product
from serrano_py.plan.steps import WORKERS, View

MOST_ROWS = BATCH_ROWS
_MOST_COLUMNS = 384
# Multiply-adds in a tile: few enough to cancel and to share out, enough to be worth a claim.
_LARGEST_TILE, _SMALLEST_TILE = 12_000_000, 250_000
_TILES_PER_WORKER = 8
_THIN = 24  # rows
#: A batch's tiles are cut before its rows are known, as if for this many.
_LIKELY_BATCH_ROWS = 48


class Stack(NamedTuple):
    """Matrices: the first one, the strides of the batch axes, and the strides within each."""

    data: Any
    batch: tuple[Any, ...]
    down: Any
    across: Any

    def matrix(self, k: Kernel, place: list[Value]) -> Pointer:
        start: Pointer = self.data + k.offset(place, self.batch)
        return start


def stacks(batch: Dims, *views: View) -> tuple[Dims, list[Stack]]:
    """The fewest batch axes that reach the matrices of all `views`, which broadcast to `batch`."""
    spread = [view.layout.broadcast((*batch, *view.dims[-2:])).strides for view in views]
    batch, strides = collapse(batch, [each[:-2] for each in spread])
    return batch, [
        Stack(view, outer, *view.layout.strides[-2:])
        for view, outer in zip(views, strides, strict=True)
    ]


def launch(
    step: Emitter, tile: Tile, depth: Dim, summation: Call, a: View, b: View, dims: Dims,
    epilogue: Rows, spare: int = 0,
) -> None:  # fmt: skip
    """`b` is packed. `depth` counts instructions, and the summation needs `spare` bytes."""
    (rows, columns), itemsize = dims[-2:], tile.dtype.itemsize
    batch, (left, right) = stacks(dims[:-2], a, b)
    if batch and right.batch[-1] == 0 and (rows == 1 or left.batch[-1] == left.down * rows):
        # Matrices that follow one another and share their right side are one tall matrix.
        left = Stack(left.data, left.batch[:-1], left.batch[-1] if rows == 1 else left.down, 1)
        right = right._replace(batch=right.batch[:-1])
        batch, rows = batch[:-1], batch[-1] * rows
    height = sizes.apply(even_share, rows, MOST_ROWS, tile.rows, nonnegative=True)
    strips = product(batch) * ceil_divide(rows, height)
    width = sizes.apply(
        _width, strips, height, columns, depth, tile.width, WORKERS, nonnegative=True
    )
    arguments = {
        "dtype": tile.dtype, "a": left, "b": right, "rows": rows, "columns": columns,
        "spare": spare, "summation": summation, "epilogue": epilogue.call,
    }  # fmt: skip
    elements = product(dims)
    products = (elements + 8 * strips * columns) * depth // (2 * tile.lanes)  # or fetching panels
    step.launch(
        Call(block, batch=batch, height=height, width=width, **arguments),
        tiles=strips * ceil_divide(columns, width),
        scratch=spare + height * width * itemsize,
        cost=products + elements * epilogue.cost // 8,
    )
    if not batch and step.may_share(b, rows):
        width = shared_width(1, columns, depth, tile)
        step.share(
            Call(shared_block, width=width, **arguments),
            weight=b,
            rows=rows,
            tiles=ceil_divide(columns, width),
            scratch=spare + BATCH_ROWS * (width * itemsize + INT64.itemsize),
        )


def even_share(total: int, most: int, multiple: int) -> int:
    """The size of each of the fewest parts of `total` that are no larger than about `most`."""
    each = -(-total // max(1, -(-total // most)))
    return max(1, -(-each // multiple)) * multiple


def _width(strips: int, height: int, columns: int, depth: int, panel: int, workers: int) -> int:
    """Columns in a tile, in whole panels."""
    count, work = max(1, -(-columns // panel)), max(1, height * panel * depth)
    # A thin product waits for memory, and nothing has fetched the first panel of each tile.
    shares = _TILES_PER_WORKER // 2 if height <= _THIN else _TILES_PER_WORKER
    wanted = -(-workers * shares // max(1, strips)) if workers > 1 else 1
    each = max(count // wanted, -(-_SMALLEST_TILE // work))
    each = max(1, min(each, count, _LARGEST_TILE // work, _MOST_COLUMNS // panel))
    return -(-count // -(-count // each)) * panel


def shared_width(groups: int, columns: Dim, depth: Dim, tile: Tile) -> Dim:
    """Columns in a tile that a batch shares. It is the same for all who read the weight."""
    likely = groups, _LIKELY_BATCH_ROWS, columns, depth, tile.width, WORKERS
    return sizes.apply(_width, *likely, nonnegative=True)


def block(
    k: Kernel, index: Value, /, dtype: DType, batch: tuple[Value, ...], a: Stack, b: Stack,
    rows: Value, columns: Value, height: Value, width: Value, spare: Value, summation: Routine,
    epilogue: Routine,
) -> None:  # fmt: skip
    across, down = (columns + width - 1) // width, (rows + height - 1) // height
    matrix, top, left = (
        index // across // down,
        index // across % down * height,
        index % across * width,
    )
    count, length = k.minimum(height, rows - top), k.minimum(width, columns - left)
    place, sums = k.unravel(matrix, batch), (k.scratch() + spare).retyped(dtype)
    lines, panels = a.matrix(k, place) + top * a.down, b.matrix(k, place)
    summation(lines, a.down, 0, count, panels, left, length, sums, width, k.scratch())
    epilogue(matrix * rows + top, count, left, length, sums, width, 0)


def shared_block(
    k: Kernel, index: Value, /, dtype: DType, b: Stack, columns: Value, width: Value, spare: Value,
    summation: Routine, **_: Any,
) -> None:  # fmt: skip
    """Some columns of the weight by the rows of all runs, each of which has its own epilogue."""
    left, length = index * width, k.minimum(width, columns - index * width)
    sums = (k.scratch() + spare).retyped(dtype)
    lines, count = (sums + BATCH_ROWS * width).retyped(INT64), k.variable(0)
    for own in k.sharers():
        for row in k.range(0, own.rows):
            lines[count.value + row] = (own.a.data + row * own.a.down).integer()
        count.value = count.value + own.rows
    summation(0, 0, lines, count.value, b.data, left, length, sums, width, k.scratch())
    count.value = 0
    for own in k.sharers():
        own.epilogue(0, own.rows, left, length, sums + count.value * width, width, 0)
        count.value = count.value + own.rows


def slabs(k: Kernel, depth: Value, slab: Operand) -> Iterator[tuple[Value, Value]]:
    """A loop over the starts and thicknesses of slabs. With no depth, one slab writes the zeros."""
    for start in k.range(0, k.maximum(depth, 1), slab):
        k.leave_if_stopped()
        yield start, k.minimum(slab, depth - start)


def panels_of(
    k: Kernel, left: Value, length: Value, depth: Value, start: Value, slab: Operand, tile: Tile
) -> Iterator[tuple[Value, Value, Value]]:
    """A loop over a tile's panels: the column in the tile, and where this slab and the next are."""
    for column in k.range(0, length, tile.width):
        here = (left + column) * depth + start * tile.width
        is_last = column + tile.width >= length
        next_slab = left * depth + (start + slab) * tile.width
        yield column, here, k.select(is_last, next_slab, here + depth * tile.width)
