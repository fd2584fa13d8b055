"""ONNX Runtime's GroupQueryAttention and RotaryEmbedding, of which its chat models are built."""

import math
from typing import Any

from serrano_py.core.assumptions import fits, fits_within, is_guessing, show
from serrano_py.core.dtypes import FLOAT32
from serrano_py.core.errors import ModelError
from serrano_py.core.inference import check_shape
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.contrib import ContribNode, converts_contrib
from serrano_py.onnx_io.families import fused_attention, kv_cache
from serrano_py.onnx_io.families.fused_attention import joined_heads, split_heads
from serrano_py.onnx_io.families.strictness import check_shared, in_range, rows_at
from serrano_py.onnx_io.nodes import Converted
from serrano_py.operators.attention import MaskedSoftmaxOperator, capped
from serrano_py.operators.composite import widen
from serrano_py.operators.indexing import (
    GatherElementsOperator,
    GatherOperator,
    positions,
)
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.padding import PadOperator
from serrano_py.operators.requirements import require
from serrano_py.operators.transformers import RotaryEmbeddingOperator
from serrano_py.operators.views import BroadcastOperator

_CACHE_INPUTS, _TABLES = ("past_key", "past_value"), ("cos_cache", "sin_cache")
_where = WhereOperator()


@converts_contrib(
    "RotaryEmbedding",
    "input position_ids cos_cache sin_cache",
    "output",
    constant_inputs=(2, 3),
    interleaved=0,
    num_heads=0,
    rotary_embedding_dim=0,
    is_packed_batching=0,
    scale=1.0,
)
def _read_rotary_embedding(node: ContribNode) -> Converted:
    given, position_ids = node.input("input"), node.input("position_ids")
    heads, rotated = node["num_heads"], node["rotary_embedding_dim"]
    node.choice("scale", [1.0])
    node.get("is_packed_batching")  # it only lets a sequence be longer than the tables
    if heads < 0:
        raise ModelError(f"its attribute num_heads cannot be negative, as {heads} is.")
    x, tables = given, _tables(node)
    if given.ndim == 3 and not heads and not rotated:
        batch, length, width = x.lengths
        features = 2 * tables[0].lengths[1]
        x = x.reshape([batch, length, width // features, features]).transpose(0, 2, 1, 3)
    elif given.ndim != 4:
        x = split_heads(x, heads)
    if position_ids.ndim < 2:
        position_ids = (position_ids.reshape(()) + positions(x, 2, 3))[None]
    else:
        check_shape(position_ids.spec, "position_ids", x.spec.dims[0], x.spec.dims[2])
    rotated, pairs = rotated or x.spec.dims[3], tables[0].spec.dims[1]
    if not fits(rotated, 2 * pairs):
        raise ModelError(
            f"cannot rotate {show(rotated)} features by tables of {show(pairs)} pairs."
        )
    angles = (rows_at(table, position_ids, "position")[:, None] for table in tables)
    y = RotaryEmbeddingOperator(node.flag("interleaved"))(x, *angles)
    return y if given.ndim == 4 else joined_heads(y)


def _tables(node: ContribNode) -> tuple[Symbol, Symbol]:
    """The cosines and the sines, each (positions, pairs)."""
    cos, sin = map(node.input, _TABLES)
    check_shape(cos.spec, "cos_cache", None, None)
    check_shape(sin.spec, "sin_cache", *cos.spec.dims)
    return cos, sin


@converts_contrib(
    "GroupQueryAttention",
    "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? sin_cache?"
    " position_ids? attention_bias? head_sink? k_scale? v_scale? q_norm_weight? k_norm_weight?"
    " query_seqlens?",
    "output present_key? present_value? output_qk?",
    constant_inputs=(7, 8, 12, 13),
    size_input=6,
    num_heads=int,
    kv_num_heads=int,
    scale=float | None,
    softcap=0.0,
    causal=1,
    local_window_size=-1,
    do_rotary=0,
    rotary_interleaved=0,
    smooth_softmax=-1,
    qk_output=0,
    qk_norm_epsilon=1e-6,
    sliding_window_cache=0,
    kv_cache_bit_width=0,
    k_quant_type="NONE",
    v_quant_type="NONE",
)
def _read_group_query_attention(node: ContribNode) -> Converted:
    node.get("qk_norm_epsilon")  # it means nothing without the norms' weights, which are refused
    q, k, v = _projections(node)
    if any(node.optional(name) is not None for name in _CACHE_INPUTS):
        past_key, past_value = map(node.input, _CACHE_INPUTS)
        check_shape(past_key.spec, "past_key", *k.spec.dims[:2], None, None)
        check_shape(past_value.spec, "past_value", *past_key.spec.dims)
    appends = kv_cache.only_appends(node, k)
    kv_cache.check_total(node, k)
    starts, ends = _new_rows(node, q)
    query_positions = starts + positions(q, 2, 4)
    q, k = _with_positions(node, q, k, query_positions)
    # A layer that shares another's KV cache has no new keys: they are in the cache already.
    starts = _where(q.graph.lift(k.lengths[2]) == 0, ends, starts)
    if appends:
        ends = kv_cache.without_padding(ends, node.input("past_key"), starts)
    keys = kv_cache.cached(node, "key", k, starts, ends)
    values = kv_cache.cached(node, "value", v, starts, ends)
    y, scores = _attend(
        node, q, keys.rows, values.rows, _mask(node, keys.positions, query_positions, ends)
    )
    return y, keys.present, values.present, None if node["sliding_window_cache"] else scores


def _projections(node: ContribNode) -> list[Symbol]:
    """The queries, keys and values by head."""
    counts = [node["num_heads"], node["kv_num_heads"], node["kv_num_heads"]]
    if min(counts) < 1:
        raise ModelError(f"num_heads and kv_num_heads must be positive, not {counts[:2]}.")
    if node.optional("key") is None and node.optional("value") is None:
        packed, first = split_heads(node.input("query"), sum(counts)), counts[0]
        return [packed[:, :first], packed[:, first : first + counts[1]], packed[:, -counts[2] :]]
    given = map(node.input, ("query", "key", "value"))
    q, k, v = (split_heads(x, count) for x, count in zip(given, counts, strict=True))
    batch, _, length, features = q.spec.dims
    length = length if fits(k.spec.dims[2], length) else 0  # as in a layer that shares a cache
    for name, x in {"keys": k, "values": v}.items():
        check_shape(x.spec, f"the {name} by head", batch, None, length, features)
    return [q, k, v]


def _new_rows(node: ContribNode, q: Symbol) -> tuple[Symbol, Symbol]:
    """Where each row's new keys start in the cache, and where those that are no padding end."""
    batch, _, length, _ = q.lengths
    if not (last := node.input("seqlens_k")).ndim:
        raise ModelError("seqlens_k must have a number for each row, and not be a scalar.")
    ends = in_range(last, node.size, "seqlens_k").reshape([batch, 1, 1, 1]) + 1
    if (counts := node.optional("query_seqlens")) is None:
        starts = _where(_is_first_prompt(node, length), 0, ends - length)
    else:
        check_shape(counts.spec, "query_seqlens", q.spec.dims[0])
        starts = ends - in_range(counts, length + 1, "query_seqlens").reshape([batch, 1, 1, 1])
        starts = kv_cache.with_room(node, starts, length)
    return require(starts, starts >= 0, "seqlens_k counts fewer tokens than are new."), ends


def _is_first_prompt(node: ContribNode, length: Any) -> Any:
    """Whether the `length` new tokens are all that there are.

    A comparison of sizes is decided while planning, and becomes a guard. The plan that a load makes
    must serve both the first prompt and the steps after it, so it compares floats, in a kernel.
    """
    earlier = node.graph.lift(node.size - length)
    return (earlier.astype(FLOAT32) if is_guessing() else earlier) == 0


def _with_positions(
    node: ContribNode, q: Symbol, k: Symbol, query_positions: Symbol
) -> list[Symbol]:
    rotate = RotaryEmbeddingOperator(node.flag("rotary_interleaved"))
    given, *_ = map(node.optional, ["position_ids", *_TABLES])  # all are unused without do_rotary
    if not node.flag("do_rotary"):
        return [q, k]
    query_positions, tables = query_positions[:, 0, :, 0], _tables(node)
    rows = tables[0].spec.dims[0]
    if not isinstance(node.size, Symbol) and not fits_within(node.size, rows):
        raise ModelError(f"tables of {show(rows)} positions cannot serve {show(node.size)} tokens.")
    if given is not None:
        check_shape(given.spec, "position_ids", q.spec.dims[0], q.spec.dims[2])
        # Of a first prompt's positions, ONNX Runtime reads only the very first.
        is_first_prompt = _is_first_prompt(node, q.lengths[2])
        query_positions = _where(is_first_prompt, given[:1, :1] + query_positions, given)
        query_positions = in_range(query_positions, tables[0].lengths[0], "position")

    def rotated(x: Symbol) -> Any:
        own = query_positions[:, : x.lengths[2]]
        return rotate(x, *(GatherOperator()(table, own)[:, None] for table in tables))

    return [rotated(q), rotated(k)]


def _mask(node: ContribNode, keys: Symbol, query_positions: Symbol, ends: Symbol) -> Symbol:
    visible, window = keys < ends, node["local_window_size"]
    if node.choice("causal", [0, 1]):
        visible = visible & (keys <= query_positions)
    elif window != -1:
        raise ModelError("cannot have a local_window_size unless it is causal.")
    if window >= 0:
        visible = visible & (keys > query_positions - window)
    if (bias := node.optional("attention_bias")) is None:
        return visible
    total = None if isinstance(node.size, Symbol) else node.size
    check_shape(bias.spec, "attention_bias", None, None, query_positions.spec.dims[2], total)
    check_shared(bias, "attention_bias", 0, query_positions.spec.dims[0])
    # The bias has no columns for the cache's spare slots.
    columns = _where(keys < bias.lengths[3], keys, 0)
    if keys.ndim == 1:
        return _where(visible, GatherOperator(3)(widen(bias), columns), -math.inf)
    spread = BroadcastOperator((keys.lengths[0], *bias.lengths[1:3], 1))
    return _where(
        visible, GatherElementsOperator(3)(spread(widen(bias)), spread(columns)), -math.inf
    )


def _attend(
    node: ContribNode, q: Symbol, k: Symbol, v: Symbol, mask: Symbol
) -> tuple[Symbol, Symbol | None]:
    """The output, and the scores or the weights if they are wanted."""
    scale, sink = node["scale"], node.optional("head_sink")
    softcap = max(node["softcap"], 0.0)  # only a positive one caps
    stage = node.choice("qk_output", [0, 1, 2])
    if stage and not node.wants(3):
        raise ModelError(f"has qk_output={stage}, and lacks its output 'output_qk'.")
    if sink is not None:
        check_shape(sink.spec, "head_sink", q.spec.dims[1])
    if node["smooth_softmax"] == 1 or sink is not None:
        # An attention sink is one more key, whose score is given and whose value is 0.
        k, v = (PadOperator([0, 1], axes=[2])(x) for x in (k, v))
        shape = q.lengths[:3]
        column = BroadcastOperator((*shape, 1))(
            q.graph.lift(widen(q).dtype.type(0)) if sink is None else widen(sink)[:, None, None]
        )
        mask = ConcatOperator(3)(BroadcastOperator((*shape, 1))(_additive(mask, q)), column)
    y = fused_attention.attended(q, k, v, mask, scale, softcap)
    if not stage:
        return y, None
    scores = capped(fused_attention.scores_of(q, k, scale), softcap) + _additive(mask, q)
    shown = (
        MaskedSoftmaxOperator()(scores) if stage == 2 else _where(scores == -math.inf, 0, scores)
    )
    return y, shown[..., : node.size].astype(q.dtype)


def _additive(mask: Symbol, q: Symbol) -> Symbol:
    return _where(mask, widen(q).dtype.type(0), -math.inf) if mask.dtype == bool else mask
