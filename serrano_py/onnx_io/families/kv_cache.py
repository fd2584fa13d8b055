"""The KV cache of GroupQueryAttention: (batch, heads, slots, features) for keys and for values.

Every sequence of a batch has its own length, and fills the front of a cache that may have spare
slots. The `starts` and `ends` of each sequence's new keys are (batch, 1, 1, 1). `past` is the cache
as the node's input, and `present` as its output.
"""

from typing import Any, NamedTuple

import numpy as np

from serrano_py.core.assumptions import fits, fits_within, is_equal, is_less, maximum, show
from serrano_py.core.dtypes import FLOAT32, INT64
from serrano_py.core.errors import ModelError
from serrano_py.core.sizes import Size
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.contrib import ContribNode
from serrano_py.operators.arithmetic import ClampOperator, MaxOperator, RoundOperator
from serrano_py.operators.creation import RangeOperator
from serrano_py.operators.indexing import CheckedIndexOperator, GatherOperator, positions
from serrano_py.operators.joining import ConcatOperator, StackOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.requirements import require

_where = WhereOperator()


class Cached(NamedTuple):
    #: The cache that the node returns.
    present: Symbol
    #: The rows that queries attend to, and the position of each.
    rows: Symbol
    positions: Symbol


def only_appends(node: ContribNode, k: Symbol) -> bool:
    """Whether this is one sequence whose cache grows by just the new keys: a plain `Concat`."""
    past = node.optional("past_key")
    if past is None or not isinstance(node.size, Size):
        return False
    if node["sliding_window_cache"] or node.optional("query_seqlens") is not None:
        return False
    wanted = [(k.spec.dims[0], 1), (node.size, past.spec.dims[2] + k.spec.dims[2])]
    # Before any feed is seen, `fits` takes them to be so.
    return all(fits(a, b) and is_equal(a, b) for a, b in wanted)


def without_padding(ends: Symbol, past: Symbol, starts: Symbol) -> Symbol:
    """`ends`, after a run-time check that the new keys start right at the end of `past`."""
    problem = "the past of a lone sequence cannot hold padding, which seqlens_k says that it does."
    return require(ends, starts == past.lengths[2], problem)


def check_total(node: ContribNode, k: Symbol) -> None:
    """Refuse a total length that the cache neither grows to nor has room for."""
    if isinstance(node.size, Symbol) or node["sliding_window_cache"]:
        return
    past, total, new = node.optional("past_key"), node.size, k.spec.dims[2]
    held = 0 if past is None else past.spec.dims[2]
    if not fits_within(new, total) or (is_less(held, total) and not fits(total, held + new)):
        raise ModelError(
            f"total_sequence_length cannot be {show(total)} with {show(new)} new keys and a past"
            f" of {show(held)}: it must be their sum, or the past must have room for it."
        )


def with_room(node: ContribNode, starts: Symbol, length: Any) -> Symbol:
    """`starts`, after a run-time check that a padded chunk of this `length` fits from there."""
    if node["sliding_window_cache"]:
        return starts
    held = 0 if (past := node.optional("past_key")) is None else past.lengths[2]
    has_room = (starts <= held) & ((starts + length <= held) | (starts + length <= node.size))
    return require(starts, has_room, "the cache has no room for the queries and their padding.")


def cached(node: ContribNode, part: str, new: Symbol, starts: Symbol, ends: Symbol) -> Cached:
    """The cache of the `part` "key" or "value", with the `new` rows in it."""
    past, scale = node.optional(f"past_{part}"), _scale(node, part, new)
    stored = new if scale is None else _quantized(new / scale, node["kv_cache_bit_width"])
    joined = stored if past is None else ConcatOperator(2)(past, stored)
    if node.choice("sliding_window_cache", [0, 1]):
        found = _sliding(node, node.input(f"past_{part}"), joined, starts, ends)
    else:
        present = joined
        if not only_appends(node, new):
            present = _written(node, past, joined, starts, new.lengths[2])
        found = Cached(present, present, positions(present, 2, 3))
    if scale is None:
        return found
    rows = _unpacked(found.rows, node["kv_cache_bit_width"]) * scale
    return found._replace(rows=rows.astype(new.dtype))


def _written(
    node: ContribNode, past: Symbol | None, joined: Symbol, starts: Symbol, count: Any
) -> Symbol:
    """The cached rows before `starts`, then the `count` new rows that end `joined`, then zeros."""
    total: Any = node.size
    if past is not None and isinstance(total, Symbol):
        total = MaxOperator()(total.astype(INT64), past.lengths[2])
    elif past is not None:
        total = maximum(total, past.spec.dims[2])
    slots = node.graph.apply(RangeOperator(total, dtype=INT64), [])[0]
    ahead = slots - starts[..., 0]
    sources = _where(ahead < 0, slots, joined.lengths[2] - count + ahead)
    return _picked(joined, sources, ahead < count)


def _sliding(
    node: ContribNode, past: Symbol, joined: Symbol, starts: Symbol, ends: Symbol
) -> Cached:
    """A sliding-window cache. When it is full, it drops all the rows that have left the window."""
    window, room = node["local_window_size"], past.lengths[2]
    if window < 1:
        raise ModelError("a sliding_window_cache needs a local_window_size above 0.")
    if is_less(past.spec.dims[2], window):
        held = show(past.spec.dims[2])
        raise ModelError(f"a sliding cache of {held} slots cannot hold a window of {window}.")
    stride = room - window + 1

    def dropped(length: Symbol) -> Any:
        return (MaxOperator()(length - room, 0) + stride - 1) // stride * stride

    slots = positions(joined, 2, 3)
    old = dropped(starts) + slots
    # An empty slot gets the position `ends`, which no query sees.
    row_positions = _where(slots >= room, starts + slots - room, _where(old < starts, old, ends))
    kept = dropped(ends) + positions(past, 2, 3)
    sources = _where(kept < starts, kept - dropped(starts), room + kept - starts)
    return Cached(_picked(joined, sources[:, 0], (kept < ends)[:, 0]), joined, row_positions)


def _picked(rows: Symbol, sources: Symbol, is_used: Symbol) -> Symbol:
    """The `rows` at the slots `sources`, (batch, 1, slots), for each head; zeros where not used."""
    batch, heads, slots, features = rows.lengths
    firsts = (positions(rows, 0, 3) * heads + positions(rows, 1, 3)) * slots
    within = CheckedIndexOperator()(_where(is_used, sources, 0), slots)
    found = GatherOperator()(rows.reshape([batch * heads * slots, features]), firsts + within)
    return _where(is_used[..., None], found, 0)


def _scale(node: ContribNode, part: str, new: Symbol) -> Symbol | None:
    """The scale of a quantized cache, or None if it holds floats."""
    kind = node.choice(f"{part[0]}_quant_type", ["NONE", "PER_TENSOR", "PER_CHANNEL"])
    node.choice("kv_cache_bit_width", [0] if kind == "NONE" else [4, 8])
    if kind == "NONE":
        return None
    stored = np.dtype("int8" if node["kv_cache_bit_width"] == 8 else "uint8")
    if (past := node.optional(f"past_{part}")) is not None and past.dtype != stored:
        raise ModelError(f"a quantized past_{part} of {past.dtype} is not supported.")
    shape = [] if kind == "PER_TENSOR" else [new.lengths[1], 1, new.lengths[3]]
    return node.input(f"{part[0]}_scale").reshape(shape).astype(FLOAT32)


def _quantized(x: Symbol, bits: int) -> Symbol:
    """Quantize `x`. Values of 4 bits are stored with 8 added, two to a byte, low half first."""
    half = 1 << bits - 1
    q: Symbol = ClampOperator(-half, half - 1)(RoundOperator()(x))
    if bits == 8:
        return q.astype("int8")
    return (q[..., ::2] + 8 + (q[..., 1::2] + 8) * 16).astype("uint8")


def _unpacked(stored: Symbol, bits: int) -> Symbol:
    if bits == 8:
        return stored.astype(FLOAT32)
    pairs: Symbol = StackOperator(-1)(stored % 16, stored // 16)
    return pairs.reshape([*stored.lengths[:3], 2 * stored.lengths[3]]).astype(FLOAT32) - 8
