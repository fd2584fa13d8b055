"""Products of uint8 by int8 with an epilogue, tiled as those of floats are.

Weights stay bytes in memory. For an instruction that takes 16-bit factors, a tile widens one slab
of a panel at a time into the first-level cache.
"""

from __future__ import annotations

from serrano_py.backends.cpu.elementwise import formulas
from serrano_py.backends.cpu.gemm import byte_panels, dots, driver
from serrano_py.backends.cpu.gemm.byte_panels import SIGNED_SHIFT, PackBytesOperator
from serrano_py.backends.cpu.gemm.dots import SMALL_FACTOR, Dot
from serrano_py.backends.cpu.gemm.driver import Stack, stacks
from serrano_py.backends.cpu.gemm.microkernel import Tile
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.rows import Block
from serrano_py.codegen.target import Target
from serrano_py.codegen.values import Pointer, Value
from serrano_py.compiler.fused import FusedMatMulOperator
from serrano_py.core import inference, sizes
from serrano_py.core.dtypes import INT32, Array
from serrano_py.core.layout import Layout
from serrano_py.core.sizes import ceil_divide, product
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.quantization import INT8
from serrano_py.plan.constants import ConstantExpr, Derived, Literal
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import argument, cast

_PACKED_IN_A_TILE = 1 << 15


def _slab_bytes(target: Target) -> int:
    """Of a panel, which stays in the first-level cache while rows stream by."""
    return target.first_cache * 3 // 4


def lower(op: FusedMatMulOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    a, b, *others = inputs
    dot, dims = dots.best_for(step.target, _is_small(b)), outputs[0].dims
    tile = byte_panels.tile_for(step.target, dot)
    groups = ceil_divide(a.dims[-1], dot.group)
    multiply = Call(byte_panels.multiply, tile=tile, dot=dot)
    summation = Call(sum_block, tile=tile, dot=dot, groups=groups, multiply=multiply)
    a, b = _factors(a, dot, step), _packed(b, tile, dot, step)
    epilogue = formulas.bind(op.epilogue, dims, [Block(INT32), *others], outputs)
    driver.launch(step, tile, groups, summation, a, b, dims, epilogue, _slab_bytes(step.target))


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


def sum_block(
    k: Kernel, a: Value, a_pitch: Value, a_list: Value, count: Value, b: Value, left: Value,
    length: Value, c: Value, c_pitch: Value, spare: Value, /, tile: Tile, dot: Dot, groups: Value,
    multiply: Routine,
) -> None:  # fmt: skip
    """The inner axis is counted in groups of factors, each of which is a word of the left side."""
    lines, levels, sums = a.pointer(INT32), b.pointer(INT8), c.pointer(INT32)
    slab = _slab_bytes(k.target) // (tile.width * INT32.itemsize)
    for start, thickness in driver.slabs(k, groups, slab):
        for column, here, upcoming in driver.panels_of(k, left, length, groups, start, slab, tile):
            panel = _widened(k, levels + here * dot.group, thickness, spare, tile, dot)
            multiply(
                lines + start, a_pitch // dot.group, a_list, panel, sums + column, c_pitch, count,
                thickness, start, levels + upcoming * dot.group,
            )  # fmt: skip


def _widened(
    k: Kernel, slab: Pointer, groups: Value, spare: Value, tile: Tile, dot: Dot
) -> Pointer:
    """A slab of a panel in the type that the instruction reads."""
    if dot.right == slab.dtype:
        return slab
    wide, size = spare.pointer(dot.right), tile.width * dot.group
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
