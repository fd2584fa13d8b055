"""Products of uint8 by int8 with an epilogue, tiled as those of floats are.

Weights stay bytes in memory. For an instruction that takes 16-bit factors, a tile widens one slab
of a panel at a time into the first-level cache.
"""

from __future__ import annotations

from serrano_py.backends.cpu import byte_panels, dots, formulas
from serrano_py.backends.cpu.byte_panels import SIGNED_SHIFT, PackBytesOperator
from serrano_py.backends.cpu.dots import SMALL_FACTOR, Dot
from serrano_py.backends.cpu.matmul import Stack, stacks, tile_height, tile_width
from serrano_py.backends.cpu.panels import Tile
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.rows import Block
from serrano_py.compiler.fused import FusedMatMulOperator
from serrano_py.core import inference, sizes
from serrano_py.core.dtypes import INT32, Array
from serrano_py.core.layout import Layout
from serrano_py.core.sizes import ceil_divide, product
from serrano_py.jit.target import Target
from serrano_py.jit.values import Pointer, Value
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.quantization import INT8
from serrano_py.plan.constants import ConstantExpr, Derived, Literal
from serrano_py.plan.steps import WORKERS, View
from serrano_py.scalar.expression import argument, cast

_PACKED_IN_A_TILE = 1 << 15


def _slab_bytes(target: Target) -> int:
    """Of a panel, which stays in the first-level cache while rows stream by."""
    return target.first_cache * 3 // 4


def lower(op: FusedMatMulOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    a, b, *others = inputs
    dot, dims = dots.best_for(step.target, _is_small(b)), outputs[0].dims
    tile = byte_panels.tile_for(step.target, dot)
    (rows, columns), groups = dims[-2:], ceil_divide(a.dims[-1], dot.group)
    batch, (left, right) = stacks(dims[:-2], _factors(a, dot, step), _packed(b, tile, dot, step))
    if batch and right.batch[-1] == 0 and (rows == 1 or left.batch[-1] == left.down * rows):
        # Matrices that follow one another and share their right side are one tall matrix.
        left = Stack(left.data, left.batch[:-1], left.batch[-1] if rows == 1 else left.down, 1)
        right = right._replace(batch=right.batch[:-1])
        batch, rows = batch[:-1], batch[-1] * rows
    height = sizes.apply(tile_height, rows, tile.rows, nonnegative=True)
    strips = product(batch) * ceil_divide(rows, height)
    width = sizes.apply(
        tile_width, strips, height, columns, groups, tile.width, WORKERS, nonnegative=True
    )
    epilogue = formulas.bind(op.epilogue, dims, [Block(INT32), *others], outputs)
    elements = product(dims)
    products = (elements + 8 * strips * columns) * groups // (2 * tile.lanes)  # or fetching panels
    step.launch(
        Call(
            block, tile=tile, dot=dot, batch=batch, a=left, b=right, rows=rows, columns=columns,
            groups=groups, height=height, width=width, epilogue=epilogue.call,
            multiply=Call(byte_panels.multiply, tile=tile, dot=dot),
        ),
        tiles=strips * ceil_divide(columns, width),
        scratch=_slab_bytes(step.target) + height * width * INT32.itemsize,
        cost=products + elements * epilogue.cost // 8,
    )  # fmt: skip


def _is_small(b: View) -> bool:
    """Whether `b` is a constant of seven bits, as quantizers make them for processors like this."""
    expr = b.buffer.expr
    if expr is None or expr.parameters:
        return False
    levels = _value_of(expr)
    return bool(levels.min(initial=0) >= -SMALL_FACTOR and levels.max(initial=0) <= SMALL_FACTOR)


def _value_of(expr: ConstantExpr) -> Array:
    if isinstance(expr, Derived):
        return inference.forward(expr.operator, [*map(_value_of, expr.inputs)])[expr.output]
    assert isinstance(expr, Literal)
    return expr.array


def block(
    k: Kernel, index: Value, /, tile: Tile, dot: Dot, batch: tuple[Value, ...], a: Stack, b: Stack,
    rows: Value, columns: Value, groups: Value, height: Value, width: Value, epilogue: Routine,
    multiply: Routine,
) -> None:  # fmt: skip
    across, down = (columns + width - 1) // width, (rows + height - 1) // height
    matrix, top = index // across // down, index // across % down * height
    place, left = k.unravel(matrix, batch), index % across * width
    lines = (a.matrix(k, place) + top * a.down).retyped(INT32)
    panels = b.matrix(k, place) + left * groups * dot.group
    count, length = k.minimum(height, rows - top), k.minimum(width, columns - left)
    sums = (k.scratch() + _slab_bytes(k.target)).retyped(INT32)
    slab, size = _slab_bytes(k.target) // (tile.width * INT32.itemsize), tile.width * dot.group
    for start in k.range(0, k.maximum(groups, 1), slab):  # with no depth, one slab writes the zeros
        k.leave_if_stopped()
        thickness = k.minimum(slab, groups - start)
        for column in k.range(0, length, tile.width):
            here = column * groups * dot.group + start * size
            is_last = column + tile.width >= length
            upcoming = k.select(is_last, (start + slab) * size, here + groups * size)
            panel = _widened(k, panels + here, thickness, tile, dot)
            multiply(
                lines + start, a.down // dot.group, panel, sums + column, width, count, thickness,
                start, panels + upcoming,
            )  # fmt: skip
    epilogue(matrix * rows + top, count, left, length, sums, width, 0)


def _widened(k: Kernel, slab: Pointer, groups: Value, tile: Tile, dot: Dot) -> Pointer:
    """A slab of a panel in the type that the instruction reads."""
    if dot.right == slab.dtype:
        return slab
    wide, size = k.scratch(dot.right), tile.width * dot.group
    for start in k.range(0, groups * size, size):
        (wide + start).store((slab + start).load(size).to(dot.right))
    return wide


def _factors(a: View, dot: Dot, step: Emitter) -> View:
    """The left side in the type that the instruction reads, with each row in whole words."""
    *outer, depth = a.dims
    padded = sizes.round_up(depth, dot.group)
    if dot.left == a.dtype and padded == depth:
        return step.dense(a)
    factors, level = step.allocate((*outer, padded), dot.left), argument(0, a.dtype)
    root = cast(level ^ SIGNED_SHIFT if dot.left == INT8 else level, dot.left)
    used = factors.laid_out(factors.layout._replace(dims=a.dims))
    formulas.lower(FormulaOperator([root], a.dims), [a], [used], step)
    return factors


def _packed(b: View, tile: Tile, dot: Dot, step: Emitter) -> View:
    """The right side as panels, in a view whose last two axes only say how large they are."""
    *batch, depth, columns = b.dims
    padded = sizes.round_up(depth, dot.group), sizes.round_up(columns, tile.width)
    packed = None if batch else step.derive(b, PackBytesOperator(tile.width, dot.group))
    if packed is not None:
        return packed.laid_out(Layout.dense(padded))
    # A matrix that is broadcast over the batch is packed once.
    own = tuple(1 if s == 0 else n for n, s in zip(batch, b.layout.strides, strict=False))
    packed = step.allocate((*own, *padded), INT8)
    outer, (source,) = stacks(own, b.laid_out(b.layout._replace(dims=(*own, depth, columns))))
    across = ceil_divide(columns, tile.width)
    count, each = product(own) * across, ceil_divide(_PACKED_IN_A_TILE, (depth + 1) * tile.width)
    step.launch(
        Call(
            pack_panels, tile=tile, dot=dot, batch=outer, source=source, target=packed, depth=depth,
            columns=columns, across=across, count=count, each=each,
        ),
        tiles=ceil_divide(count, each),
        cost=packed.size,
    )  # fmt: skip
    return packed


def pack_panels(
    k: Kernel, index: Value, /, tile: Tile, dot: Dot, batch: tuple[Value, ...], source: Stack,
    target: Pointer, depth: Value, columns: Value, across: Value, count: Value, each: Value,
) -> None:  # fmt: skip
    """A tile is `each` of the `count` panels, of which a matrix has `across`."""
    size = ((depth + dot.group - 1) & -dot.group) * tile.width
    for panel in k.range(index * each, k.minimum((index + 1) * each, count)):
        left = panel % across * tile.width
        start = source.matrix(k, k.unravel(panel // across, batch)) + left * source.across
        byte_panels.pack(
            k, start, source.down, source.across, depth, k.minimum(tile.width, columns - left),
            target + panel * size, tile, dot,
        )  # fmt: skip
