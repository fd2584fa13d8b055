"""A and B as bfloat16, for an instruction that multiplies pairs and adds those to a float32.

Only `precision="bfloat16"` makes such a product, on a target that has the instruction, and with an
even K. The instruction takes subnormal numbers for zeros.
"""

from __future__ import annotations

from serrano_py.backends.cpu.gemm import dots, microkernel, packing
from serrano_py.backends.cpu.gemm.formats import floats
from serrano_py.backends.cpu.gemm.operands import PackedB, Panel, RegisterTile, Rows
from serrano_py.backends.cpu.gemm.product import Product
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Strided
from serrano_py.core.dtypes import BFLOAT16, FLOAT32
from serrano_py.plan.steps import View

_PAIR = FLOAT32.itemsize // BFLOAT16.itemsize


def prepare(product: Product, step: Emitter) -> tuple[View, PackedB] | None:
    if product.b.dtype != BFLOAT16:
        return None
    tile, pairs = RegisterTile.best(step.target, FLOAT32, product.columns), product.depth // _PAIR
    routine = Call(packing.pack_groups, layout=packing.Groups(BFLOAT16, tile.nr, _PAIR))
    panels, kc = product.panels(tile.nr, _PAIR, routine, step), floats.kc_for(pairs, tile, step)
    kernel = Call(multiply, tile=tile)
    return product.a, PackedB(panels, tile, product.depth, _PAIR * kc, kernel, work=pairs)


def multiply(k: Kernel, a: Rows, b: Panel, c: Strided, /, tile: RegisterTile) -> None:
    microkernel.sum_rows(k, a, b, c, tile, microkernel.Words(BFLOAT16, dots.add_bfloat16_pairs))
