"""The two routines under every product: packing a panel of the right side, and multiplying by it.

A panel is a few vectors wide and as deep as the inner axis, with its rows one after another. The
product keeps a tile of the result in registers while it runs down the panel once.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from serrano_py.backends.cpu.elementwise import elements
from serrano_py.backends.cpu.routines import Kernel
from serrano_py.codegen.target import Target
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import CACHE_LINE, INT64, Array, DType, aligned_empty
from serrano_py.core.operator import Options
from serrano_py.core.sizes import Dim, ceil_divide
from serrano_py.core.specs import TensorSpec
from serrano_py.plan.constants import Repacking
from serrano_py.scalar.expression import Scalar, argument

_MOST_ROWS = 8  # each needs an address register
_LOWEST_STRIP = 3
_UNROLL = 8
#: Parts of a panel that a thin product fetches side by side, and those for the lowest strips.
#: One stream cannot keep memory busy on Zen 3, and on Zen 5 four slow a single row by a tenth.
_STREAMS, _LOW_STREAMS = 4, 2


@dataclass(frozen=True)
class Tile:
    """The part of a result that lives in registers."""

    dtype: DType
    lanes: int
    vectors: int
    rows: int

    @staticmethod
    def of(target: Target, dtype: DType, vectors: int = 3) -> Tile:
        """The highest that leaves registers for a row of the panel and for one more number."""
        rows = min(_MOST_ROWS, (target.vector_registers - vectors - 1) // vectors)
        return Tile(dtype, target.lanes(dtype), vectors, rows)

    @staticmethod
    def best(target: Target, dtype: DType, columns: Dim) -> Tile:
        """The one that gets through this many columns soonest, padding included."""
        tiles = [Tile.of(target, dtype, vectors) for vectors in (3, 2, 1)]
        if not isinstance(columns, int):
            return tiles[0]
        return min(tiles, key=lambda tile: -(-columns // tile.width) * tile.width * tile.slowness)

    @property
    def slowness(self) -> float:
        """The time for a multiply-add, to which each load adds about half as much again."""
        return 1 + (self.rows + self.vectors) / (2 * self.rows * self.vectors)

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


def strip_of(
    k: Kernel, start: Pointer, pitch: Value, listed: Value, first: Value, height: int
) -> list[Pointer]:
    """Rows of a left side: `pitch` apart, or as many bytes from `start` as a `listed` says."""
    lines = [k.variable((start + (first + row) * pitch).integer()) for row in range(height)]
    with k.when(listed != 0):
        for row, line in enumerate(lines):
            line.value = line.value + listed.pointer(INT64)[first + row]
    return [line.value.pointer(start.dtype) for line in lines]


def multiply(
    k: Kernel, a: Value, a_pitch: Value, a_list: Value, panel: Value, c: Value, c_pitch: Value,
    rows: Value, depth: Value, adds: Value, upcoming: Value, /, tile: Tile, fetches: bool = True,
) -> None:  # fmt: skip
    """c = a @ panel, or c += if `adds`. Meanwhile it `fetches` the panel at `upcoming`."""
    left, right, result = (address.pointer(tile.dtype) for address in (a, panel, c))
    row_bytes, strips = (
        tile.width * tile.dtype.itemsize,
        k.maximum((rows + tile.rows - 1) // tile.rows, 1),
    )
    # The strips share the fetching evenly, so that memory is busy for as long as they are.
    ahead, pace = k.variable(upcoming), (row_bytes + strips - 1) // strips
    lines_in_row = -(-row_bytes // CACHE_LINE)

    def fetch(steps: int, streams: int) -> None:
        part, stride = depth * row_bytes // streams, pace * (steps // streams)
        for stream, line in itertools.product(range(streams), range(lines_in_row)):
            (ahead.value + stream * part + stride * line // lines_in_row).pointer().prefetch()
        ahead.value = ahead.value + stride

    def strip(first: Value, height: int, streams: int) -> None:
        zero = k.constant(0, tile.dtype, tile.lanes)
        sums = [[k.variable(zero) for _ in range(tile.vectors)] for _ in range(height)]
        lines = [line.opaque() for line in strip_of(k, left, a_pitch, a_list, first, height)]

        def advance(index: Value) -> None:
            start = right + index * tile.width
            across = [(start + v * tile.lanes).load(tile.lanes) for v in range(tile.vectors)]
            for line, totals in zip(lines, sums, strict=True):
                factor = line[index].splat(tile.lanes)
                for total, vector in zip(totals, across, strict=True):
                    total.value = factor.fma(vector, total.value)

        unroll = _UNROLL if height == tile.rows else _UNROLL // 2
        for index in k.range(0, depth & -unroll, unroll):
            if streams:
                fetch(unroll, streams)
            for offset in range(unroll):
                advance(index + offset)
        for index in k.range(depth & -unroll, depth):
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

    done = k.variable(0)
    if fetches:  # Many strips have time to spare, and each prefetch takes the place of a load.
        with k.when(strips >= _UNROLL):
            for first in k.range(0, rows - tile.rows - _LOWEST_STRIP + 1, tile.rows):
                strip(first, tile.rows, streams=1)
                done.value = first + tile.rows
    with k.forever() as loop:
        first, left_over = done.value, rows - done.value
        loop.leave_if(left_over <= 0)
        # A very low strip has too few sums to hide their latency, so the last two share alike.
        is_shared = (left_over > tile.rows) & (left_over < tile.rows + _LOWEST_STRIP)
        height = k.select(is_shared, left_over // 2, k.minimum(left_over, tile.rows))
        for each in range(tile.rows, 0, -1):
            with k.when(height == each):
                streams = _STREAMS if each > _LOWEST_STRIP else _LOW_STREAMS
                strip(first, each, streams if fetches else 0)
        done.value = first + height


def pack(
    k: Kernel, source: Value, down: Value, across: Value, rows: Value, columns: Value,
    target: Value, pitch: Value, width: Value, /, dtype: DType, ahead: Value | None = None,
    prologue: Scalar | None = None,
) -> None:  # fmt: skip
    """Copy a matrix of any strides into rows that are `pitch` apart, padded to `width`.

    Each element goes through the `prologue`. For a large one that comes from memory, it fetches
    what lies so many elements `ahead`.
    """
    root = argument(0, dtype) if prologue is None else prologue
    lanes = min(k.target.lanes(root.dtype), 8 if ahead is None else 16)
    start, end = source.pointer(dtype), target.pointer(root.dtype)

    def load(offset: Value) -> Value:
        if ahead is not None:
            (start + (offset + ahead)).prefetch()
        return elements.evaluate(k, root, (start + offset).load(lanes))

    turned_rows, turned_columns = k.variable(0), k.variable(0)
    with k.when((down == 1) & (across != 1)):
        turned_rows.value, turned_columns.value = rows & -lanes, columns & -lanes
        for column in k.range(0, turned_columns.value, lanes):
            for row in k.range(0, turned_rows.value, lanes):
                block = [load((column + i) * across + row) for i in range(lanes)]
                for i, vector in enumerate(_transposed(block)):
                    (end + ((row + i) * pitch + column)).store(vector)
        # What is left of the columns, such as the three of an image, is read along them too.
        for column in k.range(turned_columns.value, columns):
            for row in k.range(0, turned_rows.value, lanes):
                vector = load(column * across + row)
                for i in range(lanes):
                    end[(row + i) * pitch + column] = vector.lane(i)
        turned_columns.value = columns
    for row in k.range(k.select(turned_columns.value == width, turned_rows.value, 0), rows):
        line: Pointer = end + row * pitch
        done = k.variable(k.select(row < turned_rows.value, turned_columns.value, 0))
        with k.when(across == 1):
            done.value = columns & -lanes
            for column in k.range(0, done.value, lanes):
                (line + column).store(load(row * down + column))
        for column in k.range(done.value, columns):
            line[column] = elements.evaluate(k, root, start[row * down + column * across])
        for column in k.range(columns, width):
            line[column] = 0


def _transposed(vectors: list[Value]) -> list[Value]:
    """Swap the off-diagonal blocks, then those within each block, down to single lanes."""
    lanes, size = len(vectors), len(vectors) // 2
    while size:
        low = [lane + lanes - size if lane & size else lane for lane in range(lanes)]
        high = [lane + lanes if lane & size else lane + size for lane in range(lanes)]
        vectors = [
            vectors[i & ~size].shuffle(vectors[i | size], high if i & size else low)
            for i in range(lanes)
        ]
        size //= 2
    return vectors


class PackOperator(Repacking):
    """A matrix as panels of the given width: how a weight is kept."""

    def __init__(self, width: int, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.width = width

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec((ceil_divide(x.dims[1], self.width), x.dims[0], self.width), x.dtype)]

    def forward(self, x: Array) -> list[Array]:
        (depth, columns), width = x.shape, self.width
        whole, rest = divmod(columns, width)
        panels = aligned_empty((whole + bool(rest), depth, width), x.dtype)
        panels[:whole] = x[:, : whole * width].reshape(depth, whole, width).transpose(1, 0, 2)
        if rest:
            panels[whole] = np.pad(x[:, whole * width :], ((0, 0), (0, width - rest)))
        return [panels]

    def restore(self, packed: Array, spec: TensorSpec, index: int) -> Any:
        shape: Any = spec.dims
        padded = packed.transpose(1, 0, 2).reshape(shape[0], packed.shape[0] * self.width)
        return padded[:, : shape[1]]
