"""Attention: two products and the formula between them, a few queries at a time.

A tile is a run of queries of one head. It packs that head's keys and values once, and the scores
of each strip of queries never leave the cache. A strip stops after the last key that it can see.
"""

from __future__ import annotations

from serrano_py.backends.cpu.attention import decode
from serrano_py.backends.cpu.attention.heads import CHUNK, STRIP, Heads
from serrano_py.backends.cpu.elementwise import formulas
from serrano_py.backends.cpu.gemm import microkernel
from serrano_py.backends.cpu.gemm.microkernel import Tile
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.rows import Block
from serrano_py.codegen.values import Pointer, Value
from serrano_py.compiler.fused import FusedAttentionOperator
from serrano_py.compiler.masks import visibility
from serrano_py.core import sizes
from serrano_py.core.dtypes import BOOL
from serrano_py.core.sizes import Dim, ceil_divide, product, round_up
from serrano_py.plan.steps import WORKERS, View
from serrano_py.scalar.expression import Scalar

_FEWEST_QUERIES, _MOST_QUERIES = 48, 384  # in a tile: enough to repay the packing
_KEYS_AHEAD = 32  # they may lie too far apart for the processor to foresee them


def lower(
    op: FusedAttentionOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    q, keys, v, *others = inputs
    # Heads are 32, 64 or 128 wide, so a panel of three vectors would be part padding.
    tile, dims = Tile.of(step.target, q.dtype, vectors=2), outputs[0].dims
    heads = Heads.of(op, q, keys, v, dims, step)
    block, length = Block(q.dtype), heads.length
    scores = (*dims[:-1], length)
    masks: list[View | Block] = [block, *others[: op.count]]
    weights = formulas.bind([op.weights], scores, masks, [block])
    epilogue = formulas.bind(op.epilogue, dims, [block, *others[op.count :]], outputs)
    visible = visibility(op.weights)
    routines = {
        "pack_keys": _packing(op.prologues[0], keys, heads.keys.across),
        "pack_values": _packing(op.prologues[1], v, heads.v.down),
        "multiply": Call(microkernel.multiply, tile=tile, fetches=False),
        "weigh": weights.call,
        "epilogue": epilogue.call,
    }

    pairs, sides = product(dims[:-1]) * length, heads.depth + heads.features
    cost = pairs * sides // (2 * tile.lanes) + pairs * weights.cost // 8 + keys.size + v.size
    is_thin = 0 if dims[-2] == length else decode.suits(heads)
    if is_thin != 0:
        decode.launch(step, tile, heads, routines, is_thin, cost, weights.scratch)
    if is_thin == 1:
        return
    count = product(heads.batch)
    height = sizes.apply(_height, heads.queries, count, WORKERS, nonnegative=True)
    wide_length, wide_features = round_up(length, tile.width), round_up(heads.features, tile.width)
    elements = (heads.depth + STRIP) * wide_length + (length + STRIP) * wide_features
    reveal = (
        None if visible is None else formulas.bind([visible], scores, masks, [Block(BOOL)]).call
    )
    step.launch(
        Call(attend, tile=tile, heads=heads, height=height, reveal=reveal, **routines),
        tiles=(1 - is_thin) * count * ceil_divide(heads.queries, height),
        scratch=(1 - is_thin) * (elements * q.dtype.itemsize + weights.scratch),
        cost=(1 - is_thin) * cost,
    )


def _packing(prologue: Scalar, source: View, pitch: Dim) -> Call:
    return Call(microkernel.pack, dtype=source.dtype, ahead=_KEYS_AHEAD * pitch, prologue=prologue)


def _height(queries: int, heads: int, workers: int) -> int:
    """Queries in a tile: all of a head's, unless there are too many or threads would go idle."""
    shared = min(-(-4 * workers // max(1, heads)), queries // _FEWEST_QUERIES) if workers > 1 else 1
    parts = max(1, shared, -(-queries // _MOST_QUERIES))
    return max(1, -(-queries // (parts * STRIP))) * STRIP


def attend(
    k: Kernel, index: Value, /, tile: Tile, heads: Heads, height: Value, reveal: Routine | None,
    pack_keys: Routine, pack_values: Routine, multiply: Routine, weigh: Routine, epilogue: Routine,
) -> None:  # fmt: skip
    batch, q, keys, v, queries, length, depth, features = heads
    down, width = (queries + height - 1) // height, tile.width
    head, top = index // down, index % down * height
    bottom, place = k.minimum(top + height, queries), k.unravel(head, batch)
    lines, key_matrix, value_matrix = (stack.matrix(k, place) for stack in (q, keys, v))
    wide_length, wide_features = ((n + width - 1) & -width for n in (length, features))
    packed_keys = k.scratch(tile.dtype)
    packed_values = packed_keys + depth * wide_length
    scores = packed_values + length * wide_features
    results = scores + STRIP * wide_length
    spare, packed = results + STRIP * wide_features, k.variable(0)

    for first, rows in k.blocks(top, bottom, STRIP):
        k.leave_if_stopped()
        number = head * queries + first
        reach = length if reveal is None else _reach(k, reveal, number, rows, length, scores, width)
        for key, count in k.blocks(packed.value, reach, width):
            source, panel = key_matrix + key * keys.across, packed_keys + key * depth
            pack_keys(source, keys.down, keys.across, depth, count, panel, width, width)
            for column, taken in k.blocks(0, features, width):
                source = value_matrix + (key * v.down + column * v.across)
                panel = packed_values + (column * length + key * width)
                pack_values(source, v.down, v.across, count, taken, panel, width, width)
        packed.value = k.maximum(packed.value, reach)

        for key in k.range(0, reach, width):
            panel, left = packed_keys + key * depth, lines + first * q.down
            multiply(left, q.down, 0, panel, scores + key, wide_length, rows, depth, 0, 0)
        weigh(number, rows, 0, reach, scores, wide_length, spare)
        for key in k.range(0, k.maximum(reach, 1), CHUNK):
            for column in k.range(0, features, width):
                multiply(
                    scores + key, wide_length, 0, packed_values + (column * length + key * width),
                    results + column, wide_features, rows, k.minimum(CHUNK, reach - key), key, 0,
                )  # fmt: skip
        epilogue(number, rows, 0, features, results, wide_features, spare)


def _reach(
    k: Kernel, reveal: Routine, first: Value, rows: Value, length: Value, spare: Pointer, width: int
) -> Value:
    """How many keys a strip needs, in whole panels: all of them, if one of its rows sees none."""
    reach, blind, flags = k.variable(0), k.variable(rows), spare.retyped(BOOL)
    end = k.variable(length)
    with k.forever() as loop:
        # From the back, a panel at a time. Later rows see further, so few are left to look for.
        loop.leave_if((end.value == 0) | (blind.value == 0) | (reach.value == length))
        start = (end.value - 1) & -width
        reveal(first, blind.value, start, end.value - start, flags, width, 0)
        inside, left = k.first_lanes(end.value - start, width), k.variable(0)
        for row in k.range(0, blind.value):
            sees = ((flags + row * width).load(width) & inside).any()
            reach.value = k.maximum(reach.value, k.select(sees, end.value, 0))
            left.value = k.select(sees, left.value, row + 1)
        blind.value, end.value = left.value, start
    return k.select(blind.value == 0, reach.value, length)
