"""Attention of a few queries to many keys, as in a step of decoding.

All its time goes on reading the KV cache, and a model may have fewer KV heads than there are
threads. So the keys are split among the threads, as in Flash-Decoding. It takes four launches: the
scores, the softmax of each row, a partial result for each block of keys, and the sum of those.

A cache that grows in place has the heads of one position side by side. Reading it a head at a time
would take short pieces that lie far apart, which memory delivers at two thirds of the speed of one
stream. So a tile of a long cache has all the heads, and takes a *chunk* of positions through each
of them in turn. With each load it prefetches a line of the next chunk, in the order of memory.

Every sum is in the order of the micro-kernel's, so the bits are those of `prefill.py`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.attention.heads import KEY_BLOCK, QUERY_BLOCK, Attention, Heads
from serrano_py.backends.cpu.elementwise import elements
from serrano_py.backends.cpu.gemm.microkernel import Accumulators
from serrano_py.backends.cpu.gemm.operands import Panel, RegisterTile, Rows, Stack
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Grid, Region, Strided, Units
from serrano_py.codegen.shuffles import transposed
from serrano_py.codegen.values import Value
from serrano_py.core import sizes
from serrano_py.core.sizes import Dim, ceil_divide, product, round_up
from serrano_py.plan.steps import WORKERS
from serrano_py.scalar.expression import Scalar, ordered

#: Keys and values are read in vectors of at least so many lanes, and at most so many at a time.
_FEWEST_LANES, _MOST_VECTORS = 4, 8


def suits(heads: Heads) -> Dim:
    """1 if this kernel can read these heads and is the faster for their sizes, and else 0."""
    widths = heads.depth, heads.features
    are_vectors = all(isinstance(n, int) and n and not n % _FEWEST_LANES for n in widths)
    if not are_vectors or heads.keys.down != 1 or heads.v.across != 1:
        return 0
    return sizes.apply(_suits, heads.queries, heads.length, nonnegative=True)


def _suits(queries: int, length: int) -> int:
    return int(0 < queries <= QUERY_BLOCK and length > KEY_BLOCK)


class _Buffers(NamedTuple):
    """`scores` is (heads, queries, keys), and `partial` (heads, blocks, queries, features)."""

    scores: Any
    partial: Any
    #: The last axis of each, with its padding.
    keys: Any
    features: Any

    def scores_of(self, heads: Heads, head: Value, key: Value | int = 0) -> Strided:
        return Strided(self.scores + (head * heads.queries * self.keys + key), self.keys)

    def partial_of(self, heads: Heads, head: Value, key: Value | int = 0) -> Strided:
        block = (head * self.keys + key) // KEY_BLOCK
        return Strided(self.partial + block * heads.queries * self.features, self.features)


def launch(
    step: Emitter, attention: Attention, prologues: tuple[Scalar, Scalar], wanted: Dim, cost: Dim,
    scratch: Dim,
) -> None:  # fmt: skip
    """There are neither tiles nor buffers in a run for which `wanted` is 0."""
    heads, tile = attention.heads, attention.tile
    count, blocks = wanted * product(heads.batch), ceil_divide(heads.length, KEY_BLOCK)
    keys, features = blocks * KEY_BLOCK, round_up(heads.features, tile.lanes)
    buffers = _Buffers(
        step.allocate((count, heads.queries, keys), tile.dtype),
        step.allocate((count, blocks, heads.queries, features), tile.dtype),
        keys,
        features,
    )
    grid, half = _grid(heads, count), wanted * (cost // 2)
    operands = {"attention": attention, "buffers": buffers}
    keys_row, values_row = (_row_of(tile, n) for n in (heads.depth, heads.features))
    step.launch(
        Call(score, grid=grid, reader=_Reader(keys_row, prologues[0], heads.depth), **operands),
        tiles=grid.tiles,
        cost=half,
        scratch=heads.depth * tile.nr * tile.dtype.itemsize,
    )
    # The softmax and the final sum are so short that several heads go in a tile.
    rows = _heads_of(count, cycles=heads.queries * keys)
    totals = _heads_of(count, cycles=heads.queries * blocks * (features // tile.lanes))
    call = Call(softmax, units=rows, **operands)
    step.launch(call, tiles=rows.tiles, scratch=wanted * scratch, cost=0)
    weigh = Call(
        weigh_values,
        grid=grid,
        reader=_Reader(values_row, prologues[1], heads.features),
        **operands,
    )
    step.launch(weigh, tiles=grid.tiles, cost=half)
    step.launch(Call(finish, units=totals, **operands), tiles=totals.tiles, cost=0)


def _heads_of(count: Dim, cycles: Dim) -> Units:
    return Units(count, cycles, tiling.split(tiling.ATTENTION_HEADS, count, cycles + 1))


def _grid(heads: Heads, count: Dim) -> Grid:
    """Tiles of one head, or of all `count` of them, by whole blocks of keys."""
    height: Dim = 1
    if (heads.keys.batch, heads.v.batch) == ((heads.depth,), (heads.features,)):
        height = sizes.apply(_heads_in_tile, count, heads.length, WORKERS, nonnegative=True)
    others = ceil_divide(count, height)
    span = tiling.split(tiling.ATTENTION_KEYS, heads.length, height, KEY_BLOCK, others)
    return Grid(count, heads.length, height, span)


def _heads_in_tile(count: int, length: int, workers: int) -> int:
    """All, if the blocks of keys alone make enough tiles."""
    wanted = workers * cast(int, tiling.ATTENTION_KEYS.per_worker)
    return count if count and length > (wanted - 1) * KEY_BLOCK else 1


def _row_of(tile: RegisterTile, width: int) -> RegisterTile:
    """The most of a key or a value that whole vectors cover, and that stays in registers."""
    lanes = math.gcd(tile.lanes, width)
    vectors = max(n for n in range(1, _MOST_VECTORS + 1) if width % (n * lanes) == 0)
    return RegisterTile(tile.dtype, lanes, vectors, mr=1)


class _Chunk(NamedTuple):
    """The keys or the values of `head` at `length` positions from `first` on, a row for each."""

    head: Value
    first: Value
    length: Value
    rows: Strided
    #: As many rows again, which are to be prefetched while these are read.
    upcoming: Strided

    def prefetch(self, row: Value, column: Value) -> None:
        (self.upcoming.start + (row * self.upcoming.pitch + column)).prefetch()


def _chunks(
    k: Kernel, attention: Attention, cache: Stack, pitch: Value, width: Value, tile: Region
) -> Iterator[_Chunk]:
    """A loop over the chunks of a tile, in a `cache` whose rows of `width` are `pitch` apart."""
    batch, size = attention.heads.batch, attention.tile.nr
    corner = cache.matrix(k, k.unravel(tile.top, batch))
    # Several heads lie side by side, and each prefetches an equal part of their next chunk.
    upcoming_pitch = k.select(tile.height > 1, width, pitch)
    for first, count in k.blocks(tile.left, tile.left + tile.width, size):
        for index in k.range(0, tile.height):
            rows = Strided(corner + (first * pitch + index * width), pitch)
            upcoming = corner + ((first + size) * pitch + index * size * width)
            yield _Chunk(tile.top + index, first, count, rows, Strided(upcoming, upcoming_pitch))


@dataclass(frozen=True)
class _Reader:
    """Reads keys or values of this `width`, in vectors like `row`'s, through the `prologue`."""

    row: RegisterTile
    prologue: Scalar
    width: int

    def vector(self, k: Kernel, chunk: _Chunk, row: Value, column: Value) -> Value:
        stored = (chunk.rows.start + (row * chunk.rows.pitch + column)).load(self.row.lanes)
        parts = ordered([self.prologue])
        return elements.evaluate(k, parts, lambda _: stored, self.row.lanes)[self.prologue]


def score(
    k: Kernel, number: Value, /, attention: Attention, buffers: _Buffers, grid: Grid,
    reader: _Reader,
) -> None:  # fmt: skip
    """Each chunk of keys is transposed in registers, a square at a time, into one panel."""
    heads, (_, tile) = attention.heads, grid.locate(k, number)
    panel, nr, lanes = k.scratch(attention.tile.dtype), attention.tile.nr, reader.row.lanes
    for chunk in _chunks(k, attention, heads.keys, heads.keys.across, heads.depth, tile):
        q, keys, _ = heads.matrices(k, chunk.head)
        with k.when(chunk.length == nr):
            for key in k.range(0, nr, lanes):
                for column in k.range(0, heads.depth, lanes):
                    for i in range(lanes):  # as many vectors as the square has, but row by row
                        element = (column + i) * lanes
                        chunk.prefetch(key + element // reader.width, element % reader.width)
                    square = [reader.vector(k, chunk, key + i, column) for i in range(lanes)]
                    for i, vector in enumerate(transposed(square)):
                        (panel + ((column + i) * nr + key)).store(vector)
        with k.when(chunk.length < nr):
            attention.pack_keys(keys, chunk.first, chunk.length, panel)
        scores = buffers.scores_of(heads, chunk.head, chunk.first)
        attention.multiply(Rows(q, heads.q.down, heads.queries), Panel(panel, heads.depth), scores)


def softmax(
    k: Kernel, number: Value, /, attention: Attention, buffers: _Buffers, units: Units
) -> None:
    heads = attention.heads
    for head in units.in_tile(k, number):
        rows = Region(head * heads.queries, heads.queries, 0, heads.length)
        attention.softmax(rows, buffers.scores_of(heads, head), k.scratch())


def weigh_values(
    k: Kernel, number: Value, /, attention: Attention, buffers: _Buffers, grid: Grid,
    reader: _Reader,
) -> None:  # fmt: skip
    """Values are read in place. A chunk goes on with its block's sums where the last left them."""
    heads, (_, tile), row = attention.heads, grid.locate(k, number), reader.row
    for chunk in _chunks(k, attention, heads.v, heads.v.down, heads.features, tile):
        scores = buffers.scores_of(heads, chunk.head, chunk.first)
        partial = buffers.partial_of(heads, chunk.head, chunk.first)
        with k.when(chunk.first % KEY_BLOCK == 0):
            partial.start.clear(heads.queries * partial.pitch)
        for query in k.range(0, heads.queries):
            weights = scores.start + query * scores.pitch
            for column in k.range(0, heads.features, row.nr):
                target = partial.start + (query * partial.pitch + column)
                sums = Accumulators(k, row, 1, row.load_row(target))
                for key in k.range(0, chunk.length):
                    offsets = range(0, row.nr, row.lanes)
                    for offset in offsets:
                        chunk.prefetch(key, column + offset)
                    value = [reader.vector(k, chunk, key, column + i) for i in offsets]
                    sums.add_outer_product([weights[key]], value)
                sums.store(Strided(target.integer(), 0), k.size(0))


def finish(
    k: Kernel, number: Value, /, attention: Attention, buffers: _Buffers, units: Units
) -> None:
    heads, lanes = attention.heads, attention.tile.lanes
    size = heads.queries * buffers.features
    for head in units.in_tile(k, number):
        total = buffers.partial_of(heads, head)
        for start in k.range(size, buffers.keys // KEY_BLOCK * size, size):
            for index in k.range(0, size, lanes):
                term = (total.start + (start + index)).load(lanes)
                (total.start + index).store((total.start + index).load(lanes) + term)
        attention.epilogue(Region(head * heads.queries, heads.queries, 0, heads.features), total, 0)
