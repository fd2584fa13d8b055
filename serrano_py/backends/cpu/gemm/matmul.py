"""A matrix product with its epilogue: choosing a format for B, and handing it to the driver."""

from __future__ import annotations

from collections.abc import Callable

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.elementwise import formulas
from serrano_py.backends.cpu.gemm import driver
from serrano_py.backends.cpu.gemm.driver import Gemm, RowBlocking
from serrano_py.backends.cpu.gemm.formats import decoded, floats, int4, int8
from serrano_py.backends.cpu.gemm.operands import PackedB, Stack, tallest
from serrano_py.backends.cpu.routines import Emitter
from serrano_py.backends.rows import Block
from serrano_py.compiler.fused import FusedMatMulOperator
from serrano_py.core.layout import collapse
from serrano_py.core.sizes import Dims
from serrano_py.plan.steps import View

#: `format(a, b, the result's dims, step)` launches whatever A and B need before their product.
#: It gives A as its micro-kernel reads it, and B packed; or None, if B is not for this format.
Format = Callable[[View, View, Dims, Emitter], tuple[View, PackedB] | None]
#: The first that takes B is used.
FORMATS: tuple[Format, ...] = (int8.prepare, int4.prepare, decoded.prepare, floats.prepare)


def lower(op: FusedMatMulOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    dims = outputs[0].dims
    a, b = next(filter(None, (prepare(inputs[0], inputs[1], dims, step) for prepare in FORMATS)))
    epilogue = formulas.bind(op.epilogue, dims, [Block(b.tile.dtype), *inputs[2:]], outputs)

    strides = a.layout.broadcast((*dims[:-2], *a.dims[-2:])).strides
    batch, (of_a, of_b) = collapse(dims[:-2], [strides[:-2], b.panels.batch])
    rows = Stack(a, of_a, down=a.layout.strides[-2], across=1)
    batch, m, (rows, panels) = tallest(batch, dims[-2], rows, b.panels._replace(batch=of_b))

    gemm = Gemm(rows, b._replace(panels=panels), batch, m, dims[-1], epilogue.call)
    mc = tiling.block_length(m, driver.MC, b.tile.mr)
    driver.launch(step, gemm, RowBlocking(mc, mc), tiling.GEMM_COLUMNS, epilogue.cost)
