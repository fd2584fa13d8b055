"""The kernel of `RoundRowsOperator`, which gives the bits of its NumPy form.

A block is one vector, which LLVM cuts into as many registers as it needs. A stage of the transform
is then a shuffle that brings each element's partner beside it, and a multiply-add by 1 or -1.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from serrano_py.backends.cpu.elementwise import elements
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import FLOAT32, INT32
from serrano_py.core.sizes import product
from serrano_py.operators.rounding import SMALLEST_MAGNITUDE, RoundRowsOperator, signs
from serrano_py.plan.steps import View

#: Adding this to a small float32 rounds it to an integer, which is left in the lowest bits.
_ROUNDER = 1.5 * 2**23


@dataclass(frozen=True)
class _Settings:
    limit: int
    zero: int
    block: int


def lower(op: RoundRowsOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    (x, *floors), (rounded, largest) = inputs, outputs
    least = [step.dense(y.laid_out(y.layout.broadcast(largest.dims))) for y in floors]
    length = x.dims[-1]
    rows = Units.of(product(x.dims[:-1]), cycles=length)
    call = Call(
        round_rows, x=step.dense(x), least=tuple(least), rounded=rounded, largest=largest,
        length=length, rows=rows, settings=_Settings(op.limit, op.zero, op.block),
    )  # fmt: skip
    step.launch(call, tiles=rows.tiles, cost=rows.cost, scratch=length * FLOAT32.itemsize)


def round_rows(
    k: Kernel, tile: Value, /, x: Pointer, least: tuple[Pointer, ...], rounded: Pointer,
    largest: Pointer, length: Value, rows: Units, settings: _Settings,
) -> None:  # fmt: skip
    block, rotated = settings.block, k.scratch(FLOAT32)
    for row in rows.in_tile(k, tile):
        # Magnitudes are ordered as their bits are, and NaN comes last.
        most = k.variable(k.constant(SMALLEST_MAGNITUDE, FLOAT32, block).bits_as(INT32))
        for index in k.range(0, length, block):
            vector = _rotated(k, (x + (row * length + index)).load(block))
            (rotated + index).store(vector)
            most.value = k.maximum(most.value, abs(vector).bits_as(INT32))
        bits = elements.across(most.value, k.maximum)
        for floors in least:
            bits = k.maximum(bits, abs(floors[row]).bits_as(INT32))
        largest[row] = magnitude = bits.bits_as(FLOAT32)
        factor = settings.limit / magnitude
        for index in k.range(0, length, block):
            steps = (rotated + index).load(block) * factor + (_ROUNDER + settings.zero)
            (rounded + (row * length + index)).store(steps.bits_as(INT32).to(rounded.dtype))


def _rotated(k: Kernel, x: Value) -> Value:
    def signed(size: float, pattern: Sequence[int]) -> Value:
        plus, minus = (k.constant(each, FLOAT32, x.lanes) for each in (size, -size))
        return plus.shuffle(minus, [0 if sign > 0 else x.lanes for sign in pattern])

    x, lanes = x * signed(1 / x.lanes, signs(x.lanes)), range(x.lanes)
    for distance in (1 << stage for stage in range(x.lanes.bit_length() - 1)):
        partners = x.shuffle(x, [lane ^ distance for lane in lanes])
        x = x.fma(signed(1, [-1 if lane & distance else 1 for lane in lanes]), partners)
    return x
