"""Products of floats, and packing their right sides.

A block is summed a slab of the inner axis at a time. The slabs are the same for every tiling, so a
result depends neither on the number of threads nor on the other runs of a batch.
"""

from __future__ import annotations

from serrano_py.backends.cpu.elementwise import formulas
from serrano_py.backends.cpu.gemm import decoded, driver, int4, microkernel
from serrano_py.backends.cpu.gemm.driver import Stack, even_share, stacks
from serrano_py.backends.cpu.gemm.microkernel import PackOperator, Tile
from serrano_py.backends.cpu.gemm.narrow_weights import narrow_weight
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.rows import Block
from serrano_py.codegen.values import Value
from serrano_py.compiler.fused import FusedMatMulOperator
from serrano_py.core import sizes
from serrano_py.core.dtypes import CACHE_LINE
from serrano_py.core.layout import Layout
from serrano_py.core.sizes import ceil_divide, product
from serrano_py.plan.steps import View

_SLAB_SHARE = 15 / 16  # of the second-level cache, for a tile's rows, its panel and the next
#: The rows in a tile of packing and in one call of it, which read memory in few, long streams.
_PACKING, _TURNED_PACKING = (64, 8), (512, 256)


def with_unit_step(view: View, step: Emitter) -> View:
    """`view` with the elements of each row side by side, as the left side of a product needs."""
    if view.layout.strides[-1] == 1 or view.dims[-1] == 1:
        return view
    target = step.allocate(view.dims, view.dtype)
    rearrange(view, target, step)
    return target


def lower(op: FusedMatMulOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    a, b, *others = inputs
    dims, depth = outputs[0].dims, a.dims[-1]
    epilogue = formulas.bind(op.epilogue, dims, [Block(a.dtype), *others], outputs)
    if (expr := step.expression_of(b)) is not None and (weight := narrow_weight(expr)):
        method = int4 if int4.suits(weight) else decoded
        method.launch(step, weight, with_unit_step(a, step), dims, epilogue)
        return
    tile = Tile.best(step.target, a.dtype, dims[-1])
    room = int(_SLAB_SHARE * step.target.second_cache) // a.dtype.itemsize
    deepest = room // (driver.MOST_ROWS + 2 * tile.width)
    slab = sizes.apply(even_share, depth, deepest, CACHE_LINE // 4, nonnegative=True)
    # A loop finds a small weight in the cache, where fetching it ahead only takes time.
    is_cached = step.is_in_loop and isinstance(b.size, int) and b.size <= room
    multiply = Call(microkernel.multiply, tile=tile, fetches=not is_cached)
    summation = Call(sum_block, tile=tile, depth=depth, slab=slab, multiply=multiply)
    a, b = with_unit_step(a, step), _packed(b, tile, step)
    driver.launch(step, tile, depth, summation, a, b, dims, epilogue)


def sum_block(
    k: Kernel, a: Value, a_pitch: Value, a_list: Value, count: Value, b: Value, left: Value,
    length: Value, c: Value, c_pitch: Value, spare: Value, /, tile: Tile, depth: Value, slab: Value,
    multiply: Routine,
) -> None:  # fmt: skip
    lines, panel, sums = a.pointer(tile.dtype), b.pointer(tile.dtype), c.pointer(tile.dtype)
    for start, thickness in driver.slabs(k, depth, slab):
        for column, here, upcoming in driver.panels_of(k, left, length, depth, start, slab, tile):
            multiply(
                lines + start, a_pitch, a_list, panel + here, sums + column, c_pitch, count,
                thickness, start, panel + upcoming,
            )  # fmt: skip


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
        step.last.is_packing = True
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
            height=height, rows_at_once=rows_at_once, pack=Call(microkernel.pack, dtype=source.dtype),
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
