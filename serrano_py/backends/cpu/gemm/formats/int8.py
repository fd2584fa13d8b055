"""B as int8, for an A of uint8. The sums are exact, in int32.

A dot instruction (`dots.py`) multiplies a 32-bit word of A by one of B in each lane. So this is the
micro-kernel for floats, with a word of two or four factors in the place of each float. B's padding
is zeros, and so A may be padded with anything. B stays bytes in memory: for an instruction that
takes 16-bit factors, each KC block of a panel is first widened into the L1 cache.
"""

from __future__ import annotations

import numpy as np

from serrano_py.backends.cpu.elementwise.lowering import lower_formula
from serrano_py.backends.cpu.gemm import dots
from serrano_py.backends.cpu.gemm.dots import SMALL_FACTOR, Dot
from serrano_py.backends.cpu.gemm.microkernel import Accumulators
from serrano_py.backends.cpu.gemm.operands import PackedB, Panel, RegisterTile, Rows
from serrano_py.backends.cpu.gemm.packing import Matrix
from serrano_py.backends.cpu.gemm.product import Product
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Strided
from serrano_py.codegen.target import Target
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core import inference
from serrano_py.core.dtypes import INT32, Array
from serrano_py.core.sizes import ceil_divide, round_up
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.quantization import INT8
from serrano_py.plan.constants import ConstantExpr, Derived, Literal
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import argument, cast

#: Subtracted from each element of A for an instruction that wants it signed, as Arm's does.
_SIGNED_SHIFT = 128
_L1_SHARE = 3 / 4  # for a KC block of one panel
_UNROLL = 4
_ROWS_PER_PREFETCH = 64  # the prefetch of the next panel is spread over the time that these take


def prepare(product: Product, step: Emitter) -> tuple[View, PackedB] | None:
    a, b = product.a, product.b
    if b.dtype != INT8:
        return None
    dot = dots.best_for(step.target, _has_seven_bits(b))
    tile, groups = _tile_for(step.target, dot), ceil_divide(a.dims[-1], dot.group)
    block_bytes = int(_L1_SHARE * step.target.l1_bytes)
    kc = block_bytes // (tile.nr * INT32.itemsize) * dot.group
    a, routine = _in_words(a, dot, step), Call(pack, tile=tile, dot=dot)
    panels = product.panels(tile.nr, dot.group, routine, step)
    kernel = Call(multiply, tile=tile, dot=dot)
    return a, PackedB(panels, tile, groups * dot.group, kc, kernel, groups, scratch=block_bytes)


def _tile_for(target: Target, dot: Dot) -> RegisterTile:
    if not dot.whole and target.vector_registers < 32:
        # A sum waits only for an addition, so a few are enough. What counts is to broadcast
        # seldom, which competes with the arithmetic: on Zen 3 this is 15% faster than 6 by 2.
        return RegisterTile(INT32, target.lanes(INT32), vectors=4, mr=2)
    return RegisterTile.of(target, INT32)


def _has_seven_bits(b: View) -> bool:
    """Whether `b` is a constant of reduced range, as is usual for processors without VNNI."""
    expr = b.buffer.expr
    if expr is None or expr.parameters:
        return False
    values = _value_of(expr)
    return bool(values.min(initial=0) >= -SMALL_FACTOR and values.max(initial=0) <= SMALL_FACTOR)


def _value_of(expr: ConstantExpr) -> Array:
    if isinstance(expr, Derived):
        return inference.forward(expr.operator, [*map(_value_of, expr.inputs)])[expr.output]
    assert isinstance(expr, Literal)
    return expr.array


def _in_words(a: View, dot: Dot, step: Emitter) -> View:
    """A in the type that the instruction reads, with each row padded to whole words."""
    *outer, depth = a.dims
    padded = round_up(depth, dot.group)
    if dot.left == a.dtype and padded == depth:
        return step.dense(a)
    words, x = step.allocate((*outer, padded), dot.left), argument(0, a.dtype)
    root = cast(x ^ _SIGNED_SHIFT if dot.left == INT8 else x, dot.left)
    used = words.laid_out(words.layout._replace(dims=a.dims))
    lower_formula(FormulaOperator([root], a.dims), [a], [used], step)
    return words


def multiply(k: Kernel, a: Rows, b: Panel, c: Strided, /, tile: RegisterTile, dot: Dot) -> None:
    groups, ahead = b.depth // dot.group, k.variable(b.upcoming)
    panel = _widened(k, b.start.pointer(INT8), groups, tile, dot).retyped(INT32)
    initial = _shift_undone(k, panel, groups, tile, dot) if dot.left == INT8 else []
    pace = _UNROLL * tile.nr * dot.group * tile.mr // _ROWS_PER_PREFETCH

    def row_tile(top: Value, height: int) -> None:
        sums = Accumulators(k, tile, height, initial)
        rows = [row.retyped(INT32) for row in a.pointers(k, dot.left, top, height)]

        def step(p: Value) -> None:
            words = tile.load_row(panel + p * tile.nr)
            sums.add_outer_product((row[p] for row in rows), words, dot.add_to)

        unrolled = groups & -_UNROLL if height == tile.mr else k.size(0)
        if height == tile.mr:
            for p in k.range(0, unrolled, _UNROLL):
                ahead.value.pointer().prefetch()
                ahead.value = ahead.value + pace
                for offset in range(_UNROLL):
                    step(p + offset)
        for p in k.range(unrolled, groups):
            step(p)
        sums.store(c, top, adds=b.first)

    whole = a.count - a.count % tile.mr
    for top in k.range(0, whole, tile.mr):
        row_tile(top, tile.mr)
    for height in range(1, tile.mr):
        with k.when(a.count - whole == height):
            row_tile(whole, height)


def _widened(k: Kernel, block: Pointer, groups: Value, tile: RegisterTile, dot: Dot) -> Pointer:
    if dot.right == block.dtype:
        return block
    wide, size = k.scratch(dot.right), tile.nr * dot.group
    for start in k.range(0, groups * size, size):
        (wide + start).store((block + start).load(size).to(dot.right))
    return wide


def _shift_undone(
    k: Kernel, panel: Pointer, groups: Value, tile: RegisterTile, dot: Dot
) -> list[Value]:
    """What shifting A takes from the sums of each column."""
    sums, shifts = Accumulators(k, tile, 1), np.full(4, -_SIGNED_SHIFT, INT8).view(INT32)[0]
    for p in k.range(0, groups):
        words = tile.load_row(panel + p * tile.nr)
        sums.add_outer_product([k.constant(shifts, INT32)], words, dot.add_to)
    return [-total.value for total in sums.rows[0]]


def pack(
    k: Kernel, source: Matrix, target: Strided, width: Value, /, tile: RegisterTile, dot: Dot
) -> None:
    """As `packing.pack`, with each group of rows interleaved."""
    _, down, across, depth, columns = source
    start, panel, done = source.start.pointer(INT8), target.start.pointer(INT8), k.variable(0)
    with k.when((across == 1) & (columns == tile.nr)):
        done.value = depth & -dot.group
        for top in k.range(0, done.value, dot.group):
            rows = [(start + (top + i) * down).load(tile.nr) for i in range(dot.group)]
            while half := len(rows) // 2:
                rows = [*map(_interleaved, rows[:half], rows[half:])]
            (panel + top * tile.nr).store(rows[0])
    for top in k.range(done.value, depth, dot.group):
        (panel + top * tile.nr).store(k.constant(0, INT8, tile.nr * dot.group))
        for row in k.range(top, k.minimum(top + dot.group, depth)):
            line = panel + (top * tile.nr + (row - top))
            for column in k.range(0, columns):
                line[column * dot.group] = start[row * down + column * across]


def _interleaved(a: Value, b: Value) -> Value:
    return a.shuffle(b, [lane // 2 + lane % 2 * a.lanes for lane in range(2 * a.lanes)])
