"""Matrix products with an epilogue.

A tile is a block of the result. It is summed in scratch memory, a slab of the inner axis at a
time, and the epilogue then takes it from the cache to wherever it belongs. The slabs are the same
for every tiling, so a result does not depend on the number of threads.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from serrano_py.backends.cpu import formulas, panels
from serrano_py.backends.cpu.panels import PackOperator, Tile
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.rows import Block
from serrano_py.compiler.fused import FusedMatMulOperator
from serrano_py.core import sizes
from serrano_py.core.dtypes import CACHE_LINE
from serrano_py.core.layout import Layout, collapse
from serrano_py.core.sizes import Dims, ceil_divide, product
from serrano_py.jit.values import Pointer, Value
from serrano_py.plan.steps import WORKERS, View

_SLAB_SHARE = 15 / 16  # of the second-level cache, for a tile's rows, its panel and the next
_MOST_ROWS = 192
_MOST_COLUMNS = 384
# Multiply-adds in a tile: few enough to cancel and to share out, enough to be worth a claim.
_LARGEST_TILE, _SMALLEST_TILE = 12_000_000, 250_000
_TILES_PER_WORKER = 8
_THIN = 24  # rows
#: The rows in a tile of packing and in one call of it, which read memory in few, long streams.
_PACKING, _TURNED_PACKING = (64, 8), (512, 256)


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


def with_unit_step(view: View, step: Emitter) -> View:
    """`view` with the elements of each row side by side, as the left side of a product needs."""
    if view.layout.strides[-1] == 1 or view.dims[-1] == 1:
        return view
    target = step.allocate(view.dims, view.dtype)
    rearrange(view, target, step)
    return target


def lower(op: FusedMatMulOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    a, b, *others = inputs
    dims = outputs[0].dims
    (rows, columns), depth = dims[-2:], a.dims[-1]
    tile = Tile.best(step.target, a.dtype, columns)
    batch, (left, right) = stacks(dims[:-2], with_unit_step(a, step), _packed(b, tile, step))
    if batch and right.batch[-1] == 0 and (rows == 1 or left.batch[-1] == left.down * rows):
        # Matrices that follow one another and share their right side are one tall matrix.
        down = left.batch[-1] if rows == 1 else left.down
        left, right = (
            Stack(left.data, left.batch[:-1], down, 1),
            right._replace(batch=right.batch[:-1]),
        )
        batch, rows = batch[:-1], batch[-1] * rows
    height = sizes.apply(tile_height, rows, tile.rows, nonnegative=True)
    strips = product(batch) * ceil_divide(rows, height)
    width = sizes.apply(
        tile_width, strips, height, columns, depth, tile.width, WORKERS, nonnegative=True
    )
    room = int(_SLAB_SHARE * step.target.second_cache) // a.dtype.itemsize
    slab = sizes.apply(
        even_share, depth, room // (_MOST_ROWS + 2 * tile.width), CACHE_LINE // 4, nonnegative=True
    )
    epilogue = formulas.bind(op.epilogue, dims, [Block(a.dtype), *others], outputs)
    elements = product(dims)
    products = (elements + 8 * strips * columns) * depth // (2 * tile.lanes)  # or fetching panels
    step.launch(
        Call(
            block, tile=tile, batch=batch, a=left, b=right, rows=rows, columns=columns, depth=depth,
            height=height, width=width, slab=slab, multiply=Call(panels.multiply, tile=tile),
            epilogue=epilogue.call,
        ),
        tiles=strips * ceil_divide(columns, width),
        scratch=height * width * a.dtype.itemsize,
        cost=products + elements * epilogue.cost // 8,
    )  # fmt: skip


def even_share(total: int, most: int, multiple: int) -> int:
    """The size of each of the fewest parts of `total` that are no larger than about `most`."""
    each = -(-total // max(1, -(-total // most)))
    return max(1, -(-each // multiple)) * multiple


def tile_height(rows: int, multiple: int) -> int:
    """Rows in a tile: about the same in each, in whole strips."""
    return even_share(rows, _MOST_ROWS, multiple)


def tile_width(strips: int, height: int, columns: int, depth: int, panel: int, workers: int) -> int:
    """Columns in a tile, in whole panels."""
    count, work = max(1, -(-columns // panel)), max(1, height * panel * depth)
    # A thin product waits for memory, and nothing has fetched the first panel of each tile.
    shares = _TILES_PER_WORKER // 2 if height <= _THIN else _TILES_PER_WORKER
    wanted = -(-workers * shares // max(1, strips)) if workers > 1 else 1
    each = max(count // wanted, -(-_SMALLEST_TILE // work))
    each = max(1, min(each, count, _LARGEST_TILE // work, _MOST_COLUMNS // panel))
    return -(-count // -(-count // each)) * panel


def block(
    k: Kernel, index: Value, /, tile: Tile, batch: tuple[Value, ...], a: Stack, b: Stack,
    rows: Value, columns: Value, depth: Value, height: Value, width: Value, slab: Value,
    multiply: Routine, epilogue: Routine,
) -> None:  # fmt: skip
    across, down = (columns + width - 1) // width, (rows + height - 1) // height
    matrix, top, left = (
        index // across // down,
        index // across % down * height,
        index % across * width,
    )
    place = k.unravel(matrix, batch)
    lines, panel = a.matrix(k, place) + top * a.down, b.matrix(k, place) + left * depth
    count, length = k.minimum(height, rows - top), k.minimum(width, columns - left)
    sums = k.scratch(tile.dtype)
    for start in k.range(0, k.maximum(depth, 1), slab):  # with no depth, one slab writes the zeros
        k.leave_if_stopped()
        thickness = k.minimum(slab, depth - start)
        for column in k.range(0, length, tile.width):
            here = column * depth + start * tile.width
            is_last = column + tile.width >= length
            upcoming = k.select(is_last, (start + slab) * tile.width, here + depth * tile.width)
            multiply(
                lines + start, a.down, panel + here, sums + column, width, count, thickness, start,
                panel + upcoming,
            )  # fmt: skip
    epilogue(matrix * rows + top, count, left, length, sums, width, 0)


def _packed(b: View, tile: Tile, step: Emitter) -> View:
    """The right side as panels, in a view whose last two axes only say how large they are."""
    *batch, depth, columns = b.dims
    padded = sizes.round_up(columns, tile.width)
    packed = None if batch else step.derive(b, PackOperator(tile.width))
    if packed is None:
        # A matrix that is broadcast over the batch is packed once.
        own = (1 if s == 0 else n for n, s in zip(batch, b.layout.strides, strict=False))
        b = b.laid_out(b.layout._replace(dims=(*own, depth, columns)))
        packed = step.allocate((*b.dims[:-2], depth, padded), b.dtype)
        _launch_pack(b, packed, tile.width, depth * tile.width, tile.width, padded, step)
    return packed.laid_out(Layout.dense((*b.dims[:-2], depth, padded)))


def rearrange(source: View, target: View, step: Emitter) -> None:
    """Copy matrices into dense rows, which is fast even if they are transposed."""
    width = 2 * step.target.lanes(source.dtype)
    _launch_pack(source, target, width, width, target.layout.strides[-2], source.dims[-1], step)


def _launch_pack(
    source: View, target: View, width: int, spacing: sizes.Dim, pitch: sizes.Dim,
    padded: sizes.Dim, step: Emitter,
) -> None:  # fmt: skip
    batch, (start, end) = stacks(source.dims[:-2], source, target)
    rows, columns = source.dims[-2:]
    height, rows_at_once = _TURNED_PACKING if source.layout.strides[-2] == 1 else _PACKING
    group = sizes.apply(_group, sizes.smaller(rows, height), width, nonnegative=True)
    step.launch(
        Call(
            pack_panels, batch=batch, source=start, target=end, rows=rows, columns=columns,
            padded=padded, width=width, group=group, spacing=spacing, pitch=pitch,
            height=height, rows_at_once=rows_at_once, pack=Call(panels.pack, dtype=source.dtype),
        ),
        tiles=product(batch) * ceil_divide(rows, height) * ceil_divide(columns, group),
        cost=source.size,
    )  # fmt: skip


def _group(rows: int, width: int) -> int:
    """Columns in a tile of packing."""
    return width * max(1, (1 << 16) // (width * max(1, rows)))


def pack_panels(
    k: Kernel, index: Value, /, batch: tuple[Value, ...], source: Stack, target: Stack,
    rows: Value, columns: Value, padded: Value, width: Value, group: Value, spacing: Value,
    pitch: Value, height: Value, rows_at_once: Value, pack: Routine,
) -> None:  # fmt: skip
    """Panels of `width` columns, which start `spacing` apart and whose rows are `pitch` apart."""
    across, down = (columns + group - 1) // group, (rows + height - 1) // height
    place = k.unravel(index // across // down, batch)
    top, left = index // across % down * height, index % across * group
    start, end = source.matrix(k, place), target.matrix(k, place)
    for row, count in k.blocks(top, k.minimum(top + height, rows), rows_at_once):
        for column, length in k.blocks(left, k.minimum(left + group, columns), width):
            pack(
                start + (row * source.down + column * source.across), source.down, source.across,
                count, length, end + (column // width * spacing + row * pitch), pitch,
                k.minimum(width, padded - column),
            )  # fmt: skip
