"""Attention of a few queries to many keys, as in a step of decoding.

All its time goes on reading the KV cache, and a model may have fewer KV heads than there are
threads. So the keys are split among the threads, as in Flash-Decoding. It takes four launches: the
scores, the softmax of each row, a partial result for each block of keys, and the sum of those.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.attention.heads import KEY_BLOCK, QUERY_BLOCK, Attention, Heads
from serrano_py.backends.cpu.gemm.operands import Panel, Rows
from serrano_py.backends.cpu.gemm.packing import Matrix
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Grid, Region, Strided
from serrano_py.codegen.values import Value
from serrano_py.core import sizes
from serrano_py.core.sizes import Dim, ceil_divide, product, round_up

_VALUES_AT_ONCE = 16  # to pack, so that each is read whole while its neighbours are prefetched


def suits(heads: Heads) -> Dim:
    """1 if this kernel is the faster for these sizes, and else 0."""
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


def launch(step: Emitter, attention: Attention, wanted: Dim, cost: Dim, scratch: Dim) -> None:
    """There are neither tiles nor buffers in a run for which `wanted` is 0."""
    heads, tile = attention.heads, attention.tile
    count, blocks = wanted * product(heads.batch), ceil_divide(heads.length, KEY_BLOCK)
    keys, features = blocks * KEY_BLOCK, round_up(heads.features, tile.nr)
    buffers = _Buffers(
        step.allocate((count, heads.queries, keys), tile.dtype),
        step.allocate((count, blocks, heads.queries, features), tile.dtype),
        keys,
        features,
    )
    span = tiling.split(tiling.ATTENTION_KEYS, heads.length, 1, KEY_BLOCK, count)
    grid = Grid(1, heads.length, 1, span)
    by_keys = {
        "tiles": count * grid.tiles,
        "cost": wanted * (cost // 2),
        "scratch": (heads.depth * tile.nr + KEY_BLOCK * features) * tile.dtype.itemsize,
    }
    operands = {"attention": attention, "buffers": buffers}
    step.launch(Call(score, grid=grid, **operands), **by_keys)
    step.launch(Call(softmax, **operands), tiles=count, scratch=wanted * scratch, cost=0)
    step.launch(Call(weigh_values, grid=grid, **operands), **by_keys)
    step.launch(Call(finish, **operands), tiles=count, cost=0)


def score(k: Kernel, number: Value, /, attention: Attention, buffers: _Buffers, grid: Grid) -> None:
    heads, (head, tile) = attention.heads, grid.locate(k, number)
    (q, keys, _), panel = heads.matrices(k, head), k.scratch(attention.tile.dtype)
    queries, packed = Rows(q, heads.q.down, heads.queries), Panel(panel, heads.depth)
    nr, first_to_pack = attention.tile.nr, k.variable(tile.left)
    if attention.one_query is not None:
        with k.when(heads.queries == 1):
            # Whole panels are read in place, and a short last one is packed. NR is a power of two.
            in_place, across = tile.width & -nr, heads.keys.across
            source = Matrix(keys + tile.left * across, 1, across, heads.depth, in_place)
            scores = buffers.scores_of(heads, head, tile.left).start
            attention.one_query.with_keys(q, source, scores)
            first_to_pack.value = tile.left + in_place
    for first, count in k.blocks(first_to_pack.value, tile.left + tile.width, nr):
        attention.pack_keys(keys, first, count, panel)
        attention.multiply(queries, packed, buffers.scores_of(heads, head, first))


def softmax(k: Kernel, head: Value, /, attention: Attention, buffers: _Buffers) -> None:
    heads = attention.heads
    rows = Region(head * heads.queries, heads.queries, 0, heads.length)
    attention.softmax(rows, buffers.scores_of(heads, head), k.scratch())


def weigh_values(
    k: Kernel, number: Value, /, attention: Attention, buffers: _Buffers, grid: Grid
) -> None:
    heads, nr, (head, tile) = attention.heads, attention.tile.nr, grid.locate(k, number)
    v, packed = heads.matrices(k, head)[2], k.scratch(attention.tile.dtype)
    end, first_to_pack = tile.left + tile.width, k.variable(tile.left)
    if attention.one_query is not None:
        with k.when(heads.queries == 1):
            for first, count in k.blocks(tile.left, end, KEY_BLOCK):
                attention.one_query.with_values(
                    buffers.scores_of(heads, head, first).start,
                    Matrix(v + first * heads.v.down, heads.v.down, 1, count, heads.features),
                    buffers.partial_of(heads, head, first).start,
                )
            first_to_pack.value = end
    for first, count in k.blocks(first_to_pack.value, end, KEY_BLOCK):
        for key, taken in k.blocks(0, count, _VALUES_AT_ONCE):
            attention.pack_values(k, v, first + key, taken, Strided(packed + key * nr, KEY_BLOCK))
        weights = Rows(*buffers.scores_of(heads, head, first), heads.queries)
        sums = buffers.partial_of(heads, head, first)
        for column in k.range(0, buffers.features, nr):
            panel = Panel(packed + column * KEY_BLOCK, count)
            attention.multiply(weights, panel, sums._replace(start=sums.start + column))


def finish(k: Kernel, head: Value, /, attention: Attention, buffers: _Buffers) -> None:
    heads, lanes = attention.heads, attention.tile.lanes
    total, size = buffers.partial_of(heads, head), heads.queries * buffers.features
    for start in k.range(size, buffers.keys // KEY_BLOCK * size, size):
        for index in k.range(0, size, lanes):
            term = (total.start + (start + index)).load(lanes)
            (total.start + index).store((total.start + index).load(lanes) + term)
    attention.epilogue(Region(head * heads.queries, heads.queries, 0, heads.features), total, 0)
