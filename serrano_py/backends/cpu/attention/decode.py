"""Attention of a few queries to many keys, as in a step of decoding.

All its time goes on reading keys and values, and a model may have fewer heads of those than there
are threads. So a tile is some chunks of one head, and each stage is a launch of its own.
"""

from __future__ import annotations

from typing import Any

from serrano_py.backends.cpu.attention.heads import CHUNK, STRIP, Heads
from serrano_py.backends.cpu.gemm.microkernel import Tile
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core import sizes
from serrano_py.core.sizes import Dim, ceil_divide, product, round_up
from serrano_py.plan.steps import WORKERS

_TILES_PER_WORKER, _MOST_CHUNKS = 2, 32
_ROWS_AT_ONCE = 16  # of values, so that each is read whole while its neighbours are fetched


def suits(heads: Heads) -> Dim:
    """1 or 0."""
    return sizes.apply(_suits, heads.queries, heads.length, nonnegative=True)


def _suits(queries: int, length: int) -> int:
    return int(0 < queries <= STRIP and length > CHUNK)


def launch(
    step: Emitter, tile: Tile, heads: Heads, routines: dict[str, Call], wanted: Dim, cost: Dim,
    scratch: Dim,
) -> None:  # fmt: skip
    """There are neither tiles nor buffers in a run for which `wanted` is 0."""
    count, chunks = wanted * product(heads.batch), ceil_divide(heads.length, CHUNK)
    span = sizes.apply(_span, chunks, count, WORKERS, nonnegative=True) * CHUNK
    features = round_up(heads.features, tile.width)
    arguments = routines | {
        "tile": tile, "heads": heads, "span": span,
        "scores": step.allocate((count, heads.queries, chunks * CHUNK), tile.dtype),
        "sums": step.allocate((count, chunks, heads.queries, features), tile.dtype),
    }  # fmt: skip
    reading = {
        "tiles": count * ceil_divide(heads.length, span), "cost": wanted * (cost // 2),
        "scratch": (heads.depth * tile.width + CHUNK * features) * tile.dtype.itemsize,
    }  # fmt: skip
    step.launch(Call(score, **arguments), **reading)
    step.launch(Call(weigh_scores, **arguments), tiles=count, scratch=wanted * scratch, cost=0)
    step.launch(Call(sum_chunks, **arguments), **reading)
    step.launch(Call(finish, **arguments), tiles=count, cost=0)


def _span(chunks: int, heads: int, workers: int) -> int:
    """The chunks in a tile."""
    parts = -(-_TILES_PER_WORKER * workers // max(heads, 1))
    return min(max(-(-chunks // parts), 1), _MOST_CHUNKS)


def _keys_of(k: Kernel, index: Value, heads: Heads, span: Value) -> tuple[Value, Value, Value]:
    """A tile's head, and the start and the end of its keys."""
    across = (heads.length + span - 1) // span
    start = index % across * span
    return index // across, start, k.minimum(start + span, heads.length)


def _pitch(heads: Heads) -> Value:
    """Of the scores."""
    pitch: Value = (heads.length + CHUNK - 1) & -CHUNK
    return pitch


def score(
    k: Kernel, index: Value, /, tile: Tile, heads: Heads, span: Value, scores: Pointer,
    pack_keys: Routine, multiply: Routine, **_: Any,
) -> None:  # fmt: skip
    head, start, end = _keys_of(k, index, heads, span)
    q, keys, place, width = heads.q, heads.keys, k.unravel(head, heads.batch), tile.width
    lines, matrix, panel = q.matrix(k, place), keys.matrix(k, place), k.scratch(tile.dtype)
    for first, count in k.blocks(start, end, width):
        source = matrix + first * keys.across
        pack_keys(source, keys.down, keys.across, heads.depth, count, panel, width, width)
        target = scores + (head * heads.queries * _pitch(heads) + first)
        multiply(lines, q.down, 0, panel, target, _pitch(heads), heads.queries, heads.depth, 0, 0)


def weigh_scores(
    k: Kernel, head: Value, /, heads: Heads, scores: Pointer, weigh: Routine, **_: Any
) -> None:
    first, pitch = head * heads.queries, _pitch(heads)
    weigh(first, heads.queries, 0, heads.length, scores + first * pitch, pitch, k.scratch())


def sum_chunks(
    k: Kernel, index: Value, /, tile: Tile, heads: Heads, span: Value, scores: Pointer,
    sums: Pointer, pack_values: Routine, multiply: Routine, **_: Any,
) -> None:  # fmt: skip
    head, start, end = _keys_of(k, index, heads, span)
    v, rows, width, pitch = heads.v, heads.queries, tile.width, _pitch(heads)
    matrix, packed = v.matrix(k, k.unravel(head, heads.batch)), k.scratch(tile.dtype)
    features = (heads.features + width - 1) & -width
    for first, count in k.blocks(start, end, CHUNK):
        for key, taken in k.blocks(0, count, _ROWS_AT_ONCE):
            source = matrix + (first + key) * v.down
            for column, length in k.blocks(0, heads.features, width):
                panel = packed + (column * CHUNK + key * width)
                pack_values(
                    source + column * v.across, v.down, v.across, taken, length, panel, width, width
                )
        weights = scores + (head * rows * pitch + first)
        target = sums + (head * pitch + first) // CHUNK * rows * features
        for column in k.range(0, features, width):
            panel = packed + column * CHUNK
            multiply(weights, pitch, 0, panel, target + column, features, rows, count, 0, 0)


def finish(
    k: Kernel, head: Value, /, tile: Tile, heads: Heads, sums: Pointer, epilogue: Routine, **_: Any
) -> None:
    features = (heads.features + tile.width - 1) & -tile.width
    size, chunks = heads.queries * features, _pitch(heads) // CHUNK
    total = sums + head * chunks * size
    for start in k.range(size, chunks * size, size):
        for index in k.range(0, size, tile.lanes):
            term = (total + (start + index)).load(tile.lanes)
            (total + index).store((total + index).load(tile.lanes) + term)
    epilogue(head * heads.queries, heads.queries, 0, heads.features, total, features, 0)
