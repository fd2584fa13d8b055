"""B as int8, for an A of uint8. The sums are exact, in int32.

It is the micro-kernel for floats, with a dot instruction (`dots.py`) for its multiply-add. B's
padding is zeros, and so A may be padded with anything. B stays bytes in memory: for an instruction
that takes 16-bit factors, each KC block of a panel is first widened into the L1 cache.
"""

from __future__ import annotations

import numpy as np

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.elementwise.lowering import lower_formula
from serrano_py.backends.cpu.gemm import dots, packing
from serrano_py.backends.cpu.gemm.dots import SMALL_FACTOR, Dot
from serrano_py.backends.cpu.gemm.microkernel import Accumulators, Words, sum_rows
from serrano_py.backends.cpu.gemm.operands import PackedB, Panel, RegisterTile, Rows
from serrano_py.backends.cpu.gemm.packing import Groups
from serrano_py.backends.cpu.gemm.product import Product
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Strided
from serrano_py.codegen.target import Target
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core import inference
from serrano_py.core.dtypes import INT32, Array
from serrano_py.core.sizes import Dim, ceil_divide, round_up
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.quantization import INT8
from serrano_py.operators.rounding import RoundRowsOperator
from serrano_py.operators.views import ViewOperator
from serrano_py.plan.constants import ConstantExpr, Derived, Literal
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import argument, cast

#: Subtracted from each element of A for an instruction that wants it signed, as Arm's does.
_SIGNED_SHIFT = 128
_L1_SHARE = 3 / 4  # for a KC block of one panel


def prepare(product: Product, step: Emitter) -> tuple[View, PackedB] | None:
    a, b = product.a, product.b
    if b.dtype != INT8:
        return None
    dot = dots.best_for(step.target, dots.prefers_small(step.target) and _has_seven_bits(b))
    tile = _tile_for(step.target, dot, product.columns)
    groups = ceil_divide(product.depth, dot.group)
    block_bytes = int(_L1_SHARE * step.target.l1_bytes)
    kc = tiling.block_length(groups, block_bytes // (tile.nr * INT32.itemsize), 1) * dot.group
    a = _in_words(a, dot, step)
    routine = Call(packing.pack_groups, layout=Groups(INT8, tile.nr, dot.group))
    panels = product.panels(tile.nr, dot.group, routine, step)
    kernel = Call(multiply, tile=tile, dot=dot)
    return a, PackedB(panels, tile, groups * dot.group, kc, kernel, groups, scratch=block_bytes)


def _tile_for(target: Target, dot: Dot, columns: Dim) -> RegisterTile:
    if not dot.whole and target.vector_registers < 32:
        # A sum waits only for an addition, so a few are enough. What counts is to broadcast
        # seldom, which competes with the arithmetic: on Zen 3 this is 15% faster than 6 by 2.
        return RegisterTile(INT32, target.lanes(INT32), vectors=4, mr=2)
    return RegisterTile.best(target, INT32, columns)


def _has_seven_bits(b: View) -> bool:
    """Whether `b` is a constant of reduced range, as is usual for processors without VNNI."""
    expr = source = b.buffer.expr
    while isinstance(source, Derived) and isinstance(source.operator, ViewOperator):
        source = source.inputs[0]
    if isinstance(source, Derived) and isinstance(source.operator, RoundRowsOperator):
        return source.operator.limit <= SMALL_FACTOR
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
    groups = b.depth // dot.group
    panel = _widened(k, b.start.pointer(INT8), groups, tile, dot).retyped(INT32)
    initial = _shift_undone(k, panel, groups, tile, dot) if dot.left == INT8 else []
    words = Words(dot.left, dot.add_to, initial, widening=dot.right.itemsize)
    sum_rows(k, a, b._replace(start=panel.integer()), c, tile, words)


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
