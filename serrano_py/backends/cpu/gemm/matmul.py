"""A matrix product with its epilogue: choosing a format for B, and handing it to the driver."""

from __future__ import annotations

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.elementwise import formulas
from serrano_py.backends.cpu.elementwise.lowering import lower_product, lower_sum
from serrano_py.backends.cpu.gemm import driver, formats, packing, split_k
from serrano_py.backends.cpu.gemm.driver import Gemm, RowBlocking
from serrano_py.backends.cpu.gemm.operands import Stack, tallest
from serrano_py.backends.cpu.gemm.product import Product
from serrano_py.backends.cpu.routines import Emitter
from serrano_py.backends.rows import Block
from serrano_py.compiler.fused import FusedMatMulOperator
from serrano_py.core import sizes
from serrano_py.core.assumptions import is_less
from serrano_py.core.dtypes import BFLOAT16
from serrano_py.core.layout import SHORT, collapse
from serrano_py.core.sizes import Dims
from serrano_py.plan.steps import View

#: From this K on, a small product is split along it.
_DEEP = 8192


def lower(op: FusedMatMulOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    (x, w), dims = inputs[:2], outputs[0].dims
    is_wide = type(op) is FusedMatMulOperator and x.dtype != BFLOAT16  # as wide as its sums
    if is_wide and _is_thin(x, w, dims):
        lower_product(op.epilogue, inputs, outputs, step)
        return
    if is_wide and _is_deep(x, w, dims):
        _lower_split(op, inputs, outputs, step)
        return
    product = Product(x, w, step.expression_of(w), dims[:-2], x.dims[-1], dims[-1])
    a, b = formats.prepare(product, step)
    a = packing.with_unit_step(a, step)
    epilogue = formulas.bind(op.epilogue, dims, [Block(b.tile.dtype), *inputs[2:]], outputs)

    strides = a.layout.broadcast((*dims[:-2], *a.dims[-2:])).strides
    batch, (of_a, of_b) = collapse(dims[:-2], [strides[:-2], b.panels.batch])
    rows = Stack(a, of_a, down=a.layout.strides[-2], across=1)
    batch, m, (rows, panels) = tallest(batch, dims[-2], rows, b.panels._replace(batch=of_b))

    gemm = Gemm(rows, b._replace(panels=panels), batch, m, dims[-1], epilogue.call)
    mc = tiling.block_length(m, driver.MC, b.tile.mr)
    driver.launch(step, gemm, RowBlocking(mc, mc), tiling.GEMM_COLUMNS, epilogue.cost)


def _is_thin(a: View, b: View, dims: Dims) -> bool:
    """Whether packing B, and padding it to whole panels, would take longer than the product.

    A weight is packed ahead of the runs, and so only its padding counts.
    """
    *batch, m, n = dims
    if n == 1 or b.buffer.expr is not None:
        return n == 1
    if all(isinstance(side, int) and side <= SHORT for side in (m, a.dims[-1])):
        return True
    return m == 1 and sizes.product(b.dims[:-2]) == sizes.product(batch)


def _is_deep(a: View, b: View, dims: Dims) -> bool:
    """Whether it is one small product of a long K. Open sizes are guarded."""
    if b.buffer.expr is not None or len(dims) != 2:
        return False
    bounds = [(_DEEP - 1, a.dims[1]), (dims[0], split_k.TALLEST + 1), (dims[1], split_k.WIDEST + 1)]
    return all(is_less(*pair) for pair in bounds)


def _lower_split(
    op: FusedMatMulOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    (x, w, *others), dims = inputs, outputs[0].dims
    a, b = (Stack(each, (0,), *each.layout.strides) for each in (x, w))
    totals = step.allocate((split_k.count_chunks(x.dims[1]), *dims), x.dtype)
    split_k.launch(split_k.Factors(a, b, b.across, x.dims[1], 1), dims[0], dims[1], totals, step)
    chunks_last = totals.laid_out(totals.layout.permute([1, 2, 0]))
    lower_sum(op.epilogue, [chunks_last], others, outputs, step)
