"""Attention: two products and the formula between them, a few queries at a time.

A tile is a run of queries of one head. It packs that head's keys and values once, and the scores
of each strip of queries never leave the cache. A single strip would not repay that: it reads the
values where they lie, and each panel of keys as soon as it is packed. The sums are the same.
"""

from __future__ import annotations

from serrano_py.backends.cpu import formulas, panels
from serrano_py.backends.cpu.matmul import with_unit_step
from serrano_py.backends.cpu.panels import Tile
from serrano_py.backends.cpu.products import Stack, stacks
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.rows import Block
from serrano_py.compiler.fused import FusedAttentionOperator
from serrano_py.core import sizes
from serrano_py.core.dtypes import CACHE_LINE
from serrano_py.core.sizes import ceil_divide, product, round_up
from serrano_py.jit.values import Pointer, Value
from serrano_py.plan.steps import WORKERS, View

_STRIP = 24  # queries whose scores exist together
_FEWEST_QUERIES, _MOST_QUERIES = 48, 384  # in a tile: enough to repay the packing


def lower(
    op: FusedAttentionOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    q, keys, v, *others = inputs
    # Heads are 32, 64 or 128 wide, so a panel of three vectors would be part padding.
    tile, dims = Tile.of(step.target, q.dtype, vectors=2), outputs[0].dims
    features, (depth, length) = dims[-1], keys.dims[-2:]
    q = _stacked_like(q, keys, step) if op.splits_heads else q
    batch, queries, (q_stack, k_stack, v_stack) = _heads(
        (keys.dims if op.splits_heads else dims)[:-2], with_unit_step(q, step), keys, v
    )
    block = Block(q.dtype)
    weights = formulas.bind(
        [op.weights], (*dims[:-1], length), [block, *others[: op.count]], [block]
    )
    epilogue = formulas.bind(op.epilogue, dims, [block, *others[op.count :]], outputs)
    height = sizes.apply(_height, queries, product(batch), WORKERS, nonnegative=True)
    wide_length, wide_features = round_up(length, tile.width), round_up(features, tile.width)
    elements = (depth + _STRIP) * wide_length + (length + _STRIP) * wide_features
    pairs = product(dims[:-1]) * length
    products = pairs * (depth + features) // (2 * tile.lanes)
    step.launch(
        Call(
            attend, tile=tile, batch=batch, q=q_stack, keys=k_stack, v=v_stack, queries=queries,
            length=length, depth=depth, features=features, height=height,
            pack=Call(panels.pack, dtype=q.dtype), weigh=weights.call, epilogue=epilogue.call,
            multiply=Call(panels.multiply, tile=tile, fetches=False),
            multiply_in_place=Call(panels.multiply, tile=tile, fetches=False, pitch=v_stack.down),
        ),
        tiles=product(batch) * ceil_divide(queries, height),
        scratch=elements * q.dtype.itemsize + weights.scratch,
        cost=products + pairs * weights.cost // 8 + keys.size + v.size,
    )  # fmt: skip


def _stacked_like(q: View, keys: View, step: Emitter) -> View:
    dims = (*keys.dims[:-2], *q.dims[-2:])
    layout = q.layout.reshape(dims)
    return _stacked_like(step.dense(q), keys, step) if layout is None else q.laid_out(layout)


def _heads(
    batch: sizes.Dims, q: View, keys: View, v: View
) -> tuple[sizes.Dims, sizes.Dim, list[Stack]]:
    """The axes of heads and the queries in each. Heads that share keys and values count as one."""
    batch, found = stacks(batch, q, keys, v)
    own, queries = found[0], q.dims[-2]
    is_shared = batch and found[1].batch[-1] == found[2].batch[-1] == 0
    if not (is_shared and (queries == 1 or own.batch[-1] == own.down * queries)):
        return batch, queries, found
    found[0] = own._replace(down=own.batch[-1] if queries == 1 else own.down)
    return batch[:-1], batch[-1] * queries, [each._replace(batch=each.batch[:-1]) for each in found]


def _height(queries: int, heads: int, workers: int) -> int:
    """Queries in a tile: all of a head's, unless there are too many or threads would go idle."""
    shared = min(-(-4 * workers // max(1, heads)), queries // _FEWEST_QUERIES) if workers > 1 else 1
    parts = max(1, shared, -(-queries // _MOST_QUERIES))
    return max(1, -(-queries // (parts * _STRIP))) * _STRIP


def attend(
    k: Kernel, index: Value, /, tile: Tile, batch: tuple[Value, ...], q: Stack, keys: Stack,
    v: Stack, queries: Value, length: Value, depth: Value, features: Value, height: Value,
    pack: Routine, multiply: Routine, multiply_in_place: Routine, weigh: Routine, epilogue: Routine,
) -> None:  # fmt: skip
    down, width = (queries + height - 1) // height, tile.width
    head, top = index // down, index % down * height
    bottom, place = k.minimum(top + height, queries), k.unravel(head, batch)
    lines, key_matrix, value_matrix = (stack.matrix(k, place) for stack in (q, keys, v))
    wide_length, wide_features = ((n + width - 1) // width * width for n in (length, features))
    packed_keys = k.scratch(tile.dtype)
    packed_values = packed_keys + depth * wide_length
    scores = packed_values + length * wide_features
    results = scores + _STRIP * wide_length
    spare = results + _STRIP * wide_features

    is_single = bottom - top <= _STRIP
    is_in_place = is_single & (v.across == 1) & (features == wide_features)
    with k.when(~is_in_place):
        for column, count in k.blocks(0, features, width):
            source, panel = value_matrix + column * v.across, packed_values + column * length
            pack(source, v.down, v.across, length, count, panel, width, width)

    for first, rows in k.blocks(top, bottom, _STRIP):
        k.leave_if_stopped()
        for column, count in k.blocks(0, length, width):
            panel = packed_keys + k.select(is_single, k.size(0), column * depth)
            with k.when(is_in_place & (keys.down == 1)):
                _fetch(k, key_matrix + (column + width) * keys.across, keys.across, width, depth)
                _fetch(k, value_matrix + column * v.down, v.down, width, features)
            with k.when(first == top):
                source = key_matrix + column * keys.across
                pack(source, keys.down, keys.across, depth, count, panel, width, width)
            multiply(
                lines + first * q.down, q.down, 0, panel, scores + column, wide_length, rows, depth,
                0, 0,
            )  # fmt: skip
        weigh(head * queries + first, rows, 0, length, scores, wide_length, spare)
        for column in k.range(0, features, width):
            left, rest = (scores, wide_length, 0), (results + column, wide_features, rows, length)
            with k.when(is_in_place):
                multiply_in_place(*left, value_matrix + column, *rest, 0, 0)
            with k.when(~is_in_place):
                multiply(*left, packed_values + column * length, *rest, 0, 0)
        epilogue(head * queries + first, rows, 0, features, results, wide_features, spare)


def _fetch(k: Kernel, start: Pointer, pitch: Value, rows: int, length: Value) -> None:
    """Rows that lie too far apart for the processor to foresee them."""
    for row in k.range(0, rows):
        for column in k.range(0, length, CACHE_LINE // start.dtype.itemsize):
            (start + (row * pitch + column)).prefetch()
