"""The micro-kernel for floats and for dot instructions, and the accumulators that all are built on.

A micro-kernel holds an MR by NR block of C in registers while it runs down one panel of B. At each
step it loads a row of the panel, broadcasts one element from each of MR rows of A, and adds their
outer product to the block. That is MR * NR multiply-adds for MR + NR loads, which is why it can
keep the multipliers busy. A is not packed: each row has an address register of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from serrano_py.backends.cpu.gemm.operands import Panel, RegisterTile, Rows
from serrano_py.backends.cpu.routines import Kernel
from serrano_py.backends.cpu.tiling import Strided
from serrano_py.codegen.values import Value
from serrano_py.core.dtypes import CACHE_LINE, DType

#: With fewer rows there are too few independent sums to hide the latency of a multiply-add.
_SMALLEST_EFFICIENT_MR = 3
_UNROLL = 8
#: A product of few rows waits for memory, and so prefetches several parts of the next panel side
#: by side. One stream cannot keep memory busy on Zen 3. On Zen 5, four slow a single row by a
#: tenth, so the smallest row tiles have fewer.
_STREAMS, _STREAMS_OF_SMALLEST = 4, 2


def _fma(total: Value, a: Value, b: Value) -> Value:
    return a.fma(b, total)


class Accumulators:
    """`height` rows of NR sums, in registers. Each row starts as `initial`, or as zeros."""

    def __init__(
        self, k: Kernel, tile: RegisterTile, height: int, initial: Sequence[Value] = ()
    ) -> None:
        self._k, self._tile = k, tile
        initial = initial or [k.constant(0, tile.dtype, tile.lanes)] * tile.vectors
        self.rows = [[*map(k.variable, initial)] for _ in range(height)]

    def add_outer_product(
        self,
        column: Iterable[Value],
        row: Sequence[Value],
        multiply_add: Callable[[Value, Value, Value], Value] = _fma,
    ) -> None:
        """A rank-1 update, by one element for each row of A and by the vectors of a row of B."""
        for element, sums in zip(column, self.rows, strict=True):
            factor = element.splat(self._tile.lanes)
            for total, vector in zip(sums, row, strict=True):
                total.value = multiply_add(total.value, factor, vector)

    def store(self, c: Strided, top: Value, adds: Value | None = None) -> None:
        """Write them to C from row `top` on. Where `adds` is not 0, add them to what is there."""
        start, lanes = c.start.pointer(self._tile.dtype), self._tile.lanes
        targets = [
            (start + ((top + i) * c.pitch + j * lanes), total)
            for i, sums in enumerate(self.rows)
            for j, total in enumerate(sums)
        ]
        if adds is not None:
            with self._k.when(adds != 0):
                for target, total in targets:
                    total.value = total.value + target.load(lanes)
        for target, total in targets:
            target.store(total.value)


class Words(NamedTuple):
    """How the factors are multiplied. Narrow ones come in groups, each as wide as one sum.

    A dot instruction multiplies such a *word* of A by one of B in each lane, and adds all of the
    group's products to the sum. So a word takes the place of a float, and the loops are the same.
    """

    #: The type of A's elements, which K counts.
    factors: DType
    multiply_add: Callable[[Value, Value, Value], Value] = _fma
    #: The row that the sums start from, if that is not zeros.
    initial: Sequence[Value] = ()
    #: How many times smaller the next panel is, if this one has been widened.
    widening: int = 1


def multiply(
    k: Kernel, a: Rows, b: Panel, c: Strided, /, tile: RegisterTile, prefetches: bool = True
) -> None:
    """The micro-kernel for a panel of the sums' own type."""
    sum_rows(k, a, b, c, tile, Words(tile.dtype), prefetches)


def sum_rows(
    k: Kernel, a: Rows, b: Panel, c: Strided, tile: RegisterTile, words: Words,
    prefetches: bool = True,
) -> None:  # fmt: skip
    """All the rows of `a` by a panel, MR rows at a time."""
    panel, row_bytes = b.start.pointer(tile.dtype), tile.nr * tile.dtype.itemsize // words.widening
    depth = b.depth // (tile.dtype.itemsize // words.factors.itemsize)
    row_tiles = k.maximum((a.count + tile.mr - 1) // tile.mr, 1)
    # Each row tile prefetches an equal part of the next panel, so that memory is busy throughout.
    ahead, pace = k.variable(b.upcoming), (row_bytes + row_tiles - 1) // row_tiles
    lines_in_row = -(-row_bytes // CACHE_LINE)

    def prefetch(steps: int, streams: int) -> None:
        """The share of the next panel that is due in so many `steps`, in that many `streams`."""
        part, stride = depth * row_bytes // streams, pace * (steps // streams)
        for stream, line in itertools.product(range(streams), range(lines_in_row)):
            (ahead.value + stream * part + stride * line // lines_in_row).pointer().prefetch()
        ahead.value = ahead.value + stride

    def row_tile(top: Value, height: int, streams: int, unroll: int = _UNROLL) -> None:
        sums = Accumulators(k, tile, height, words.initial)
        starts = a.pointers(k, words.factors, top, height)
        rows = [start.opaque().retyped(tile.dtype) for start in starts]

        def step(p: Value) -> None:
            vectors = tile.load_row(panel + p * tile.nr)
            sums.add_outer_product((row[p] for row in rows), vectors, words.multiply_add)

        for p in k.range(0, depth & -unroll, unroll):
            if streams:
                prefetch(unroll, streams)
            for offset in range(unroll):
                step(p + offset)
        for p in k.range(depth & -unroll, depth):
            step(p)
        sums.store(c, top, adds=b.first)

    done = k.variable(0)
    if prefetches:  # Many rows leave memory time to spare, and each prefetch displaces a load.
        with k.when(row_tiles >= _UNROLL):
            for top in k.range(0, a.count - tile.mr - _SMALLEST_EFFICIENT_MR + 1, tile.mr):
                row_tile(top, tile.mr, streams=1)
                done.value = top + tile.mr
        # A lone row tile has the whole next panel to prefetch. Fully unrolled, it would skip half.
        with k.when(a.count == tile.mr):
            row_tile(done.value, tile.mr, _STREAMS, _UNROLL // 2)
            k.leave()
    with k.forever() as loop:
        top, left = done.value, a.count - done.value
        loop.leave_if(left <= 0)
        # Where the last row tile would be too small, the last two get half of the rows each.
        is_halved = (left > tile.mr) & (left < tile.mr + _SMALLEST_EFFICIENT_MR)
        height = k.select(is_halved, left // 2, k.minimum(left, tile.mr))
        for each in range(tile.mr, 0, -1):
            with k.when(height == each):
                streams = _STREAMS if each > _SMALLEST_EFFICIENT_MR else _STREAMS_OF_SMALLEST
                unroll = _UNROLL if each == tile.mr else _UNROLL // 2
                row_tile(top, each, streams if prefetches else 0, unroll)
        done.value = top + height
