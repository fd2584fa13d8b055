"""B as it is, in floats or wide integers, which is the format of any B that no other takes.

A constant B is packed once, and any other by a launch before the product (`packing.py`).
"""

from __future__ import annotations

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.gemm import driver, microkernel, packing
from serrano_py.backends.cpu.gemm.operands import PackedB, RegisterTile
from serrano_py.backends.cpu.gemm.product import Product
from serrano_py.backends.cpu.routines import Call, Emitter
from serrano_py.core.dtypes import CACHE_LINE
from serrano_py.core.sizes import Dim
from serrano_py.plan.steps import View

#: The part of the L2 cache that holds a KC block of A, and that of one panel and of the next.
_L2_SHARE = 15 / 16


def prepare(product: Product, step: Emitter) -> tuple[View, PackedB]:
    a, b, depth = product.a, product.b, product.depth
    tile = product.register_tile(step)
    kc = kc_for(depth, tile, step)
    # A loop finds a small weight in the cache, where prefetching it only takes time.
    is_cached = step.is_in_loop and isinstance(b.size, int) and b.size <= _room(tile, step)
    multiply = Call(microkernel.multiply, tile=tile, prefetches=not is_cached)
    panels = product.panels(tile.nr, 1, Call(packing.pack, dtype=b.dtype), step)
    return a, PackedB(panels, tile, depth, product.kc(tile, kc, step), multiply, work=depth)


def kc_for(depth: Dim, tile: RegisterTile, step: Emitter) -> Dim:
    """In elements that are as wide as the sums."""
    most = _room(tile, step) // (driver.MC + 2 * tile.nr)
    return tiling.block_length(depth, most, CACHE_LINE // 4)


def _room(tile: RegisterTile, step: Emitter) -> int:
    return int(_L2_SHARE * step.target.l2_bytes) // tile.dtype.itemsize
