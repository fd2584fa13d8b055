"""Attention for many queries, as in the prefill of a prompt, or in an encoder.

As in FlashAttention, the matrix of scores never exists as a whole. A tile is some queries of one
head. It packs that head's keys and values once, and then takes a block of queries at a time through
both products, while their scores stay in the cache. A block has whole rows of scores, so the
softmax is the graph's own formula, and needs no online rescaling.

Under a causal or a padding mask, a block stops after the last key that any of its queries can see.
"""

from __future__ import annotations

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.attention import decode
from serrano_py.backends.cpu.attention.heads import KEY_BLOCK, QUERY_BLOCK, Attention, Heads
from serrano_py.backends.cpu.elementwise import formulas
from serrano_py.backends.cpu.gemm import microkernel, packing
from serrano_py.backends.cpu.gemm.operands import Panel, RegisterTile, Rows
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.tiling import Region, Strided, Units
from serrano_py.backends.rows import Block
from serrano_py.codegen.values import Pointer, Value
from serrano_py.compiler.fused import FusedAttentionOperator
from serrano_py.compiler.masks import visibility
from serrano_py.core.dtypes import BOOL
from serrano_py.core.sizes import Dim, ceil_divide, larger, product, round_up
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import Scalar

_KEYS_AHEAD = 32  # to prefetch: they may lie too far apart for the processor to foresee them


def lower(
    op: FusedAttentionOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    q, keys, v, *others = inputs
    # Heads are 32, 64 or 128 wide, so a panel of three vectors would be part padding.
    tile, dims = RegisterTile.of(step.target, q.dtype, vectors=2), outputs[0].dims
    heads = Heads.of(op, q, keys, v, dims, step)
    block, length = Block(q.dtype), heads.length
    scores = (*dims[:-1], length)
    masks: list[View | Block] = [block, *others[: op.count]]
    softmax = formulas.bind([op.weights], scores, masks, [block])
    attention = Attention(
        heads,
        tile,
        _packer(op.prologues[0], keys, heads.keys.across),
        _packer(op.prologues[1], v, heads.v.down),
        Call(microkernel.multiply, tile=tile, prefetches=False),
        softmax.call,
        formulas.bind(op.epilogue, dims, [block, *others[op.count :]], outputs).call,
    )
    pairs, sides = product(dims[:-1]) * length, heads.depth + heads.features
    cost = pairs * sides // (2 * tile.lanes) + pairs * softmax.cost // 8 + keys.size + v.size

    # If an open size decides between the two kernels, both are launched, and one gets no tiles.
    decodes = 0 if dims[-2] == length else decode.suits(heads)
    if decodes != 0:
        decode.launch(step, attention, op.prologues, decodes, cost, softmax.scratch)
    if decodes == 1:
        return
    count, visible = product(heads.batch), visibility(op.weights)
    if op.count and visible is None:
        step.missed("skipping masked keys", "the softmax does not show which keys have no weight")
    height = tiling.split(tiling.ATTENTION_QUERIES, heads.queries, 1, QUERY_BLOCK, count)
    elements = (heads.depth + QUERY_BLOCK) * round_up(length, tile.nr)
    elements += (length + QUERY_BLOCK) * round_up(heads.features, tile.nr)
    mask = None if visible is None else formulas.bind([visible], scores, masks, [Block(BOOL)]).call
    blocks = count * ceil_divide(heads.queries, height)
    each = 1 + cost // larger(blocks, 1)
    units = Units((1 - decodes) * blocks, each, tiling.split(tiling.ATTENTION_HEADS, blocks, each))
    step.launch(
        Call(compute_tile, attention=attention, height=height, units=units, mask=mask),
        tiles=units.tiles,
        scratch=(1 - decodes) * (elements * q.dtype.itemsize + softmax.scratch),
        cost=(1 - decodes) * cost,
    )


def _packer(prologue: Scalar, source: View, pitch: Dim) -> Call:
    return Call(packing.pack, dtype=source.dtype, ahead=_KEYS_AHEAD * pitch, prologue=prologue)


def compute_tile(
    k: Kernel, tile: Value, /, attention: Attention, height: Value, units: Units,
    mask: Routine | None,
) -> None:  # fmt: skip
    """A unit is `height` queries of one head. The heads of a short text go several to a tile."""
    for number in units.in_tile(k, tile):
        _attend(k, number, attention, height, mask)


def _attend(
    k: Kernel, number: Value, attention: Attention, height: Value, mask: Routine | None
) -> None:
    heads, nr, length = attention.heads, attention.tile.nr, attention.heads.length
    down = (heads.queries + height - 1) // height
    head, top = number // down, number % down * height
    q, keys, v = heads.matrices(k, head)
    padded_length, padded_features = ((n + nr - 1) & -nr for n in (length, heads.features))
    packed_keys = k.scratch(attention.tile.dtype)
    packed_values = packed_keys + heads.depth * padded_length
    scores = Strided(packed_values + length * padded_features, padded_length)
    results = Strided(scores.start + QUERY_BLOCK * padded_length, padded_features)
    spare, packed = results.start + QUERY_BLOCK * padded_features, k.variable(0)

    for first, count in k.blocks(top, k.minimum(top + height, heads.queries), QUERY_BLOCK):
        k.leave_if_stopped()
        block = Region(head * heads.queries + first, count, 0, length)
        needed = length if mask is None else _keys_needed(k, mask, block, scores.start, nr)
        for key, taken in k.blocks(packed.value, needed, nr):
            attention.pack_keys(keys, key, taken, packed_keys + key * heads.depth)
            attention.pack_values(k, v, key, taken, Strided(packed_values + key * nr, length))
        packed.value = k.maximum(packed.value, needed)

        queries = Rows(q + first * heads.q.down, heads.q.down, count)
        for key in k.range(0, needed, nr):
            panel = Panel(packed_keys + key * heads.depth, heads.depth)
            attention.multiply(queries, panel, scores._replace(start=scores.start + key))
        attention.softmax(block._replace(width=needed), scores, spare)
        for key in k.range(0, k.maximum(needed, 1), KEY_BLOCK):
            weights = Rows(scores.start + key, scores.pitch, count)
            depth = k.minimum(KEY_BLOCK, needed - key)
            for column in k.range(0, heads.features, nr):
                panel = Panel(packed_values + (column * length + key * nr), depth, key)
                attention.multiply(weights, panel, results._replace(start=results.start + column))
        attention.epilogue(block._replace(width=heads.features), results, spare)


def _keys_needed(k: Kernel, mask: Routine, block: Region, spare: Pointer, nr: int) -> Value:
    """How many keys a block of queries must read, in whole panels.

    The mask is evaluated from the last panel backwards, until each row has a key that it can see.
    Later rows see further, so only the first few are still `undecided`. If a row is fully masked,
    its softmax is over all the keys, and none can be skipped.
    """
    length, flags = block.width, spare.retyped(BOOL)
    needed, undecided, end = k.variable(0), k.variable(block.height), k.variable(length)
    with k.forever() as loop:
        loop.leave_if((end.value == 0) | (undecided.value == 0) | (needed.value == length))
        start = (end.value - 1) & -nr
        mask(Region(block.top, undecided.value, start, end.value - start), Strided(flags, nr), 0)
        inside, left = k.first_lanes(end.value - start, nr), k.variable(0)
        for row in k.range(0, undecided.value):
            sees = ((flags + row * nr).load(nr) & inside).any()
            needed.value = k.maximum(needed.value, k.select(sees, end.value, 0))
            left.value = k.select(sees, left.value, row + 1)
        undecided.value, end.value = left.value, start
    return k.select(undecided.value == 0, needed.value, length)
