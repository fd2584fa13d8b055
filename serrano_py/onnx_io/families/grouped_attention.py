"""ONNX Runtime's GroupQueryAttention and RotaryEmbedding, of which its chat models are built."""

import math

from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import ModelError
from serrano_py.core.inference import check_shape
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.contrib import ContribNode, converts_contrib
from serrano_py.onnx_io.families import fused_attention, key_caches
from serrano_py.onnx_io.families.fused_attention import joined_heads, split_heads
from serrano_py.onnx_io.nodes import Converted
from serrano_py.operators.attention import MaskedSoftmaxOperator
from serrano_py.operators.composite import widen
from serrano_py.operators.indexing import (
    CheckedIndexOperator,
    GatherElementsOperator,
    GatherOperator,
    positions,
)
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.padding import PadOperator
from serrano_py.operators.transcendental import TanhOperator
from serrano_py.operators.transformers import RotaryEmbeddingOperator
from serrano_py.operators.views import BroadcastOperator

_PASTS, _TABLES = ("past_key", "past_value"), ("cos_cache", "sin_cache")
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
    given, places = node.input("input"), node.input("position_ids")
    heads, turned = node["num_heads"], node["rotary_embedding_dim"]
    node.choice("scale", [1.0])
    node.get("is_packed_batching")  # it only lets a sequence be longer than the tables
    x = given
    if given.ndim == 3 and not turned:
        batch, length, width = x.lengths
        features = 2 * node.input("cos_cache").lengths[-1]
        x = x.reshape([batch, length, width // features, features]).transpose(0, 2, 1, 3)
    elif given.ndim != 4:
        x = split_heads(x, heads)
    if places.ndim < 2:
        places = (places.reshape(()) + positions(x, 2, 3))[None]
    pairs = turned // 2 if turned else x.spec.dims[3] // 2
    check_shape(node.input("cos_cache").spec, "cos_cache", None, pairs)
    y = RotaryEmbeddingOperator(node["interleaved"])(x, *_angles(node, places))
    return y if given.ndim == 4 else joined_heads(y)


def _angles(node: ContribNode, places: Symbol) -> list[Symbol]:
    """The cosines and sines of positions that are (batch, length), for all heads alike."""
    check_shape(places.spec, "the positions", None, None)
    return [GatherOperator()(node.input(name), places)[:, None] for name in _TABLES]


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
    if node.size is None:
        raise ModelError("lacks its input 'total_sequence_length'.")
    q, k, v = _projections(node)
    if any(node.optional(name) is not None for name in _PASTS):
        for name in _PASTS:
            check_shape(node.input(name).spec, name, *k.spec.dims[:2], None, None)
    starts, ends = _new_rows(node, q)
    places = starts + positions(q, 2, 4)
    q, k = _with_positions(node, q, k, places)
    # A layer that shares another's cache brings no keys, and its queries' keys are there already.
    starts = _where(q.graph.lift(k.lengths[2]) == 0, ends, starts)
    if key_caches.only_appends(node, k):
        ends = key_caches.without_padding(ends, node.input("past_key"), starts)
    keys = key_caches.cached(node, "key", k, starts, ends)
    values = key_caches.cached(node, "value", v, starts, ends)
    y, scores = _attend(node, q, keys.rows, values.rows, _mask(node, keys.places, places, ends))
    return y, keys.present, values.present, None if node["sliding_window_cache"] else scores


def _projections(node: ContribNode) -> list[Symbol]:
    """The queries, keys and values by head."""
    counts = [node["num_heads"], node["kv_num_heads"], node["kv_num_heads"]]
    if node.optional("key") is None and node.optional("value") is None:
        packed, first = split_heads(node.input("query"), sum(counts)), counts[0]
        return [packed[:, :first], packed[:, first : first + counts[1]], packed[:, -counts[2] :]]
    given = map(node.input, ("query", "key", "value"))
    return [split_heads(x, count) for x, count in zip(given, counts, strict=True)]


def _new_rows(node: ContribNode, q: Symbol) -> tuple[Symbol, Symbol]:
    """Where each row's new keys start in the cache, and where those that are no padding end."""
    batch, _, length, _ = q.lengths
    last = node.input("seqlens_k").astype(INT64).reshape([batch, 1, 1, 1])
    # A negative one must not count from the end.
    ends = CheckedIndexOperator()(_where(last < 0, last - node.size, last), node.size) + 1
    if (counts := node.optional("query_seqlens")) is not None:
        return ends - counts.reshape([batch, 1, 1, 1]), ends
    is_first_prompt = q.graph.lift(node.size - length) == 0
    return _where(is_first_prompt, 0, ends - length), ends


def _with_positions(node: ContribNode, q: Symbol, k: Symbol, places: Symbol) -> list[Symbol]:
    rotate = RotaryEmbeddingOperator(node["rotary_interleaved"])
    given, *_ = map(node.optional, ["position_ids", *_TABLES])  # all are idle without do_rotary
    if not node["do_rotary"]:
        return [q, k]
    places = places[:, 0, :, 0]
    if given is not None:
        check_shape(given.spec, "position_ids", q.spec.dims[0], None)
        # Of a first prompt's positions, ONNX Runtime reads only the very first.
        is_first_prompt = q.graph.lift(node.size - q.lengths[2]) == 0
        places = _where(is_first_prompt, given[:1, :1] + places, given[:, : q.lengths[2]])
    return [rotate(x, *_angles(node, places[:, : x.lengths[2]])) for x in (q, k)]


def _mask(node: ContribNode, keys: Symbol, places: Symbol, ends: Symbol) -> Symbol:
    visible, window = keys < ends, node["local_window_size"]
    if node.choice("causal", [0, 1]):
        visible = visible & (keys <= places)
    elif window != -1:
        raise ModelError("cannot have a local_window_size unless it is causal.")
    if window >= 0:
        visible = visible & (keys > places - window)
    if (bias := node.optional("attention_bias")) is None:
        return visible
    check_shape(bias.spec, "attention_bias", None, None, places.spec.dims[2], None)
    # It has no columns for the room that a cache has to spare.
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
    scale, softcap, sink = node["scale"], node["softcap"], node.optional("head_sink")
    stage = node.choice("qk_output", [0, 1, 2])
    if node["smooth_softmax"] == 1 or sink is not None:
        # A sink is one more key, whose score is given and whose value is 0.
        k, v = (PadOperator([0, 1], axes=[2])(x) for x in (k, v))
        shape = q.lengths[:3]
        column = BroadcastOperator((*shape, 1))(
            q.graph.lift(widen(q).dtype.type(0)) if sink is None else widen(sink)[:, None, None]
        )
        mask = ConcatOperator(3)(BroadcastOperator((*shape, 1))(_additive(mask, q)), column)
    y = fused_attention.attended(q, k, v, mask, scale, softcap)
    if not (stage and node.wants(3)):
        return y, None
    scores = fused_attention.scores_of(q, k, scale)
    scores = softcap * TanhOperator()(scores / softcap) if softcap else scores
    scores = scores + _additive(mask, q)
    shown = (
        MaskedSoftmaxOperator()(scores) if stage == 2 else _where(scores == -math.inf, 0, scores)
    )
    return y, shown[..., : node.size].astype(q.dtype)


def _additive(mask: Symbol, q: Symbol) -> Symbol:
    return _where(mask, widen(q).dtype.type(0), -math.inf) if mask.dtype == bool else mask
