"""Panels of int8, and multiplying by one: `panels`, with a word of factors in place of a float.

A panel is (groups, columns, factors of a group), so a vector of it suits a dot instruction. It is
padded with zeros, and so the left side may be padded with anything.
"""

from __future__ import annotations

from typing import Unpack

import numpy as np

from serrano_py.backends.cpu.gemm.dots import Dot
from serrano_py.backends.cpu.gemm.microkernel import Tile, strip_of
from serrano_py.backends.cpu.routines import Kernel
from serrano_py.codegen.target import Target
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import INT32, Array, aligned_empty
from serrano_py.core.operator import Operator, Options
from serrano_py.core.sizes import ceil_divide
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.quantization import INT8

#: Taken off each level of the left side for an instruction that wants it signed.
SIGNED_SHIFT = 128
_UNROLL = 4
_ROWS_PER_FETCH = 64  # that are multiplied in the time that fetching a panel is spread over
_SHIFTS = np.full(4, -SIGNED_SHIFT, INT8).view(INT32)[0]


def tile_for(target: Target, dot: Dot) -> Tile:
    if not dot.whole and target.vector_registers < 32:
        # The sums wait only for an addition, so a few are enough. What counts is to broadcast
        # seldom, which competes with the arithmetic: on Zen 3 this is 15% faster than 6 by 2.
        return Tile(INT32, target.lanes(INT32), vectors=4, rows=2)
    return Tile.of(target, INT32)


def multiply(
    k: Kernel, a: Value, a_pitch: Value, a_list: Value, panel: Value, c: Value, c_pitch: Value,
    rows: Value, groups: Value, adds: Value, upcoming: Value, /, tile: Tile, dot: Dot,
) -> None:  # fmt: skip
    """c = a @ panel, or c += if `adds`, in words. Meanwhile the panel at `upcoming` is fetched."""
    left, right, result = (address.pointer(INT32) for address in (a, panel, c))
    ahead, zero = k.variable(upcoming), k.constant(0, INT32, tile.lanes)
    starts = (
        _shift_undone(k, right, groups, tile, dot) if dot.left == INT8 else [zero] * tile.vectors
    )

    pace = _UNROLL * tile.width * dot.group * tile.rows // _ROWS_PER_FETCH

    def strip(first: Value, height: int) -> None:
        sums = [[k.variable(start) for start in starts] for _ in range(height)]
        lines = strip_of(k, left, a_pitch, a_list, first, height)

        def advance(index: Value) -> None:
            across = _row(right, index, tile)
            for line, totals in zip(lines, sums, strict=True):
                factors = line[index].splat(tile.lanes)
                for total, vector in zip(totals, across, strict=True):
                    total.value = dot.add_to(total.value, factors, vector)

        unrolled = groups & -_UNROLL if height == tile.rows else k.size(0)
        if height == tile.rows:
            for index in k.range(0, unrolled, _UNROLL):
                ahead.value.pointer().prefetch()
                ahead.value = ahead.value + pace
                for offset in range(_UNROLL):
                    advance(index + offset)
        for index in k.range(unrolled, groups):
            advance(index)

        places = [
            (result + ((first + row) * c_pitch + v * tile.lanes), total)
            for row, totals in enumerate(sums)
            for v, total in enumerate(totals)
        ]
        with k.when(adds != 0):
            for place, total in places:
                total.value = total.value + place.load(tile.lanes)
        for place, total in places:
            place.store(total.value)

    whole = rows - rows % tile.rows
    for first in k.range(0, whole, tile.rows):
        strip(first, tile.rows)
    for height in range(1, tile.rows):
        with k.when(rows - whole == height):
            strip(whole, height)


def _row(panel: Pointer, index: Value, tile: Tile) -> list[Value]:
    start = panel + index * tile.width
    return [(start + v * tile.lanes).load(tile.lanes) for v in range(tile.vectors)]


def _shift_undone(k: Kernel, panel: Pointer, groups: Value, tile: Tile, dot: Dot) -> list[Value]:
    """What shifting the left side takes from the sums of each column."""
    sums = [k.variable(k.constant(0, INT32, tile.lanes)) for _ in range(tile.vectors)]
    for index in k.range(0, groups):
        for total, vector in zip(sums, _row(panel, index, tile), strict=True):
            total.value = dot.add_to(total.value, k.constant(_SHIFTS, INT32, tile.lanes), vector)
    return [-total.value for total in sums]


def pack(
    k: Kernel, source: Pointer, down: Value, across: Value, depth: Value, columns: Value,
    panel: Pointer, tile: Tile, dot: Dot,
) -> None:  # fmt: skip
    """Write the loops that copy a matrix of any strides, and at most a tile wide, into `panel`."""
    size, done = tile.width * dot.group, k.variable(0)
    with k.when((across == 1) & (columns == tile.width)):
        done.value = depth & -dot.group
        for top in k.range(0, done.value, dot.group):
            rows = [(source + (top + i) * down).load(tile.width) for i in range(dot.group)]
            while len(rows) > 1:
                half = len(rows) // 2
                rows = list(map(_interleaved, rows[:half], rows[half:]))
            (panel + top * tile.width).store(rows[0])
    for top in k.range(done.value, depth, dot.group):
        (panel + top * tile.width).store(k.constant(0, INT8, size))
        for row in k.range(top, k.minimum(top + dot.group, depth)):
            line = panel + (top * tile.width + (row - top))
            for column in k.range(0, columns):
                line[column * dot.group] = source[row * down + column * across]


def _interleaved(a: Value, b: Value) -> Value:
    return a.shuffle(b, [lane // 2 + lane % 2 * a.lanes for lane in range(2 * a.lanes)])


class PackBytesOperator(Operator):
    """A matrix as panels of the given width: how a quantized weight is kept."""

    def __init__(self, width: int, group: int, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.width, self.group = width, group

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        groups, panels = ceil_divide(x.dims[0], self.group), ceil_divide(x.dims[1], self.width)
        return [TensorSpec((panels, groups, self.width, self.group), x.dtype)]

    def forward(self, x: Array) -> list[Array]:
        padded = np.pad(x, ((0, -x.shape[0] % self.group), (0, -x.shape[1] % self.width)))
        groups, count = padded.shape[0] // self.group, padded.shape[1] // self.width
        panels = aligned_empty((count, groups, self.width, self.group), x.dtype)
        panels[...] = padded.reshape(groups, self.group, count, self.width).transpose(2, 0, 3, 1)
        return [panels]
