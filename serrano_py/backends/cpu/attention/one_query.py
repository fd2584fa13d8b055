"""The two products of a head that has one query, with its keys and values read where they lie.

Packing pays when several queries share a panel. For one query it is a copy of the whole KV cache at
each token, during which memory stands idle half of the time. Here keys are transposed in registers
and values are multiplied as they are loaded. Each sum is in the order of the micro-kernel's, so the
bits are those of the packed products.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from serrano_py.backends.cpu.attention.heads import Heads
from serrano_py.backends.cpu.elementwise import elements
from serrano_py.backends.cpu.gemm.microkernel import Accumulators
from serrano_py.backends.cpu.gemm.operands import RegisterTile
from serrano_py.backends.cpu.gemm.packing import Matrix
from serrano_py.backends.cpu.routines import Call, Kernel
from serrano_py.backends.cpu.tiling import Strided
from serrano_py.codegen.shuffles import transposed
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import DType
from serrano_py.scalar.expression import Scalar, ordered

#: How far ahead keys and values are prefetched.
_KEYS_AHEAD = 32
#: The most vectors of sums at a time, so that they stay in registers.
_MOST_VECTORS = 8


class Products(NamedTuple):
    """Two routines. Each takes the address of a row, a `Matrix`, and that of their product."""

    with_keys: Any
    with_values: Any


def products_for(
    heads: Heads, tile: RegisterTile, prologues: tuple[Scalar, Scalar]
) -> Products | None:
    """None unless each key and each value lies in whole vectors."""
    widths = heads.depth, heads.features
    if not all(isinstance(n, int) and n and n % tile.lanes == 0 for n in widths):
        return None
    if heads.keys.down != 1 or heads.v.across != 1:
        return None
    vectors = max(n for n in range(1, _MOST_VECTORS + 1) if heads.features % (n * tile.lanes) == 0)
    column, row = (RegisterTile(tile.dtype, tile.lanes, n, 1) for n in (1, vectors))
    return Products(
        Call(multiply_keys, tile=column, dtype=heads.keys.data.dtype, prologue=prologues[0]),
        Call(multiply_values, tile=row, dtype=heads.v.data.dtype, prologue=prologues[1]),
    )


def multiply_keys(
    k: Kernel, query: Value, keys: Matrix, scores: Value, /, tile: RegisterTile, dtype: DType,
    prologue: Scalar,
) -> None:  # fmt: skip
    """The columns of `keys` are the keys, and there are whole vectors of them."""
    q, start, lanes = query.pointer(tile.dtype), keys.start.pointer(dtype), tile.lanes
    for key in k.range(0, keys.columns, lanes):
        sums = Accumulators(k, tile, 1)
        for row in k.range(0, keys.rows, lanes):
            places = [start + ((key + i) * keys.across + row) for i in range(lanes)]
            square = [_read(k, each, keys.across, lanes, prologue) for each in places]
            for i, vector in enumerate(transposed(square)):
                sums.add_outer_product([q[row + i]], [vector])
        sums.store(Strided(scores, 1), key)


def multiply_values(
    k: Kernel, weights: Value, values: Matrix, result: Value, /, tile: RegisterTile, dtype: DType,
    prologue: Scalar,
) -> None:  # fmt: skip
    w, start, lanes = weights.pointer(tile.dtype), values.start.pointer(dtype), tile.lanes
    for column in k.range(0, values.columns, tile.nr):
        sums = Accumulators(k, tile, 1)
        for key in k.range(0, values.rows):
            places = [start + (key * values.down + column + i) for i in range(0, tile.nr, lanes)]
            row = [_read(k, each, values.down, lanes, prologue) for each in places]
            sums.add_outer_product([w[key]], row)
        sums.store(Strided(result, 1), column)


def _read(k: Kernel, place: Pointer, pitch: Value, lanes: int, prologue: Scalar) -> Value:
    (place + _KEYS_AHEAD * pitch).prefetch()
    stored = place.load(lanes)
    return elements.evaluate(k, ordered([prologue]), lambda _: stored, lanes)[prologue]
