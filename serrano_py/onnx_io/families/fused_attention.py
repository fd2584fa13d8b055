"""ONNX Runtime's Attention and MultiHeadAttention, which its optimizer fuses a layer into.

They mask a key by adding a finite number to its score, so a fully masked row does not give zeros.
`past` and `present` are their names for the KV cache as an input and as an output.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from serrano_py.core.assumptions import fits, fits_within, is_equal, show
from serrano_py.core.dtypes import FLOAT32
from serrano_py.core.errors import ModelError
from serrano_py.core.inference import check_shape
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.contrib import ContribNode, converts_contrib
from serrano_py.onnx_io.families.strictness import check_shared, in_range
from serrano_py.onnx_io.nodes import Converted
from serrano_py.operators.attention import AttentionOperator
from serrano_py.operators.composite import widen
from serrano_py.operators.indexing import GatherElementsOperator, GatherOperator, positions
from serrano_py.operators.joining import ConcatOperator, SplitOperator, StackOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.requirements import require
from serrano_py.operators.views import BroadcastOperator

#: The attributes that all of these operators have.
ATTENTION_ATTRIBUTES: dict[str, Any] = {
    "num_heads": int,
    "unidirectional": 0,
    "scale": float | None,
    "mask_filter_value": -10000.0,
}


@converts_contrib(
    "Attention",
    "input weights bias? mask_index? past? attention_bias? past_sequence_length?",
    "output present?",
    **ATTENTION_ATTRIBUTES,
    qkv_hidden_sizes=tuple[int, ...] | None,
    past_present_share_buffer=0,
    do_rotary=0,
    rotary_embedding_dim=0,
)
def _read_attention(node: ContribNode) -> Converted:
    x, weights, bias = node.input("input"), node.input("weights"), node.optional("bias")
    check_shape(x.spec, "the input", None, None, None)
    check_shape(weights.spec, "the weights", x.spec.dims[2], None)
    node.get("rotary_embedding_dim")  # it means nothing without do_rotary
    if bias is not None:
        check_shape(bias.spec, "the bias", weights.spec.dims[1])
    projected = x @ weights if bias is None else x @ weights + bias
    return self_attention(node, projected, node.optional("attention_bias"))


def self_attention(
    node: ContribNode, projected: Symbol, bias: Symbol | None = None
) -> tuple[Symbol, Symbol | None]:
    """The outputs of Attention, given its queries, keys and values side by side.

    It reads the node's `mask_index`, `past` and attributes. The `bias` is added to the scores.
    """
    for name in ("do_rotary", "past_present_share_buffer"):
        node.choice(name, [0], 0)
    widths = node["qkv_hidden_sizes"] or [projected.lengths[2] // 3] * 3
    if len(widths) != 3:
        raise ModelError(f"qkv_hidden_sizes must be three sizes, not {widths}.")
    q, k, v = (split_heads(x, node["num_heads"]) for x in cut(projected, widths))
    offset, present = 0, None
    if (past := node.optional("past")) is not None:
        check_shape(past.spec, "the past", 2, *k.spec.dims[:2], None, k.spec.dims[3])
        present = ConcatOperator(3)(past, StackOperator()(k, v))
        k, v, offset = present[0], present[1], past.lengths[3]
    elif node.wants(1):
        present = StackOperator()(k, v)
    mask = _additive_mask(node, q, k, offset, _mask_index(node, q), bias)
    return attended(q, k, v, mask, node["scale"]), present


def _mask_index(node: ContribNode, q: Symbol) -> Symbol | None:
    """Attention's mask, unless it has one column: ONNX Runtime takes that to hide nothing."""
    mask = node.optional("mask_index")
    if mask is not None and mask.ndim == 2 and is_equal(mask.spec.dims[1], 1):
        check_shared(mask, "the mask", 0, q.spec.dims[0])
        return None
    if mask is not None and mask.ndim == 1:
        is_start = positions(mask, 0, 1) >= q.lengths[0]
        return require(mask, is_start | (mask >= 0), "a row cannot end at a negative mask_index.")
    return mask


@converts_contrib(
    "MultiHeadAttention",
    "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value?"
    " past_sequence_length? cache_indirection?",
    "output present_key? present_value? qk?",
    size_input=8,
    **ATTENTION_ATTRIBUTES,
)
def _read_multi_head_attention(node: ContribNode) -> Converted:
    q, k, v = _projections(node)
    offset, present = 0, [k, v]
    if node.optional("past_key") is not None or node.optional("past_value") is not None:
        past_key, past_value = node.input("past_key"), node.input("past_value")
        check_shape(past_key.spec, "past_key", None, None, None, None)
        check_shape(past_value.spec, "past_value", *past_key.spec.dims[:3], None)
        offset = past_key.lengths[2] if node.size is None else node.size
        (k, present[0]), (v, present[1]) = (
            _appended(node, past_key, k),
            _appended(node, past_value, v),
        )
    padding, bias = node.optional("key_padding_mask"), node.optional("attention_bias")
    mask = _additive_mask(node, q, k, offset, padding, bias)
    scores = None
    if node.wants(3):
        scores = scores_of(q, k, node["scale"])
        scores = (scores if mask is None else scores + mask).astype(q.dtype)
    return attended(q, k, v, mask, node["scale"]), *present, scores


def _appended(node: ContribNode, past: Symbol, new: Symbol) -> tuple[Symbol, Symbol]:
    """Append `new` to the cache `past`. Returns the rows to attend to, and the new cache."""
    join = ConcatOperator(2)
    if node.size is None:
        return (join(past, new),) * 2
    # The cache is a buffer of a fixed length, of which `size` slots are in use.
    room = past.spec.dims[2] - new.spec.dims[2]
    size = node.size
    if not isinstance(size, Symbol) and not (fits_within(0, size) and fits_within(size, room)):
        raise ModelError(f"past_sequence_length must be from 0 to {show(room)}, not {show(size)}.")
    used, spare = past[:, :, : node.size], past[:, :, node.size + new.lengths[2] :]
    present = join(used, new, spare).reshape(past.lengths)
    if (beams := node.optional("cache_indirection")) is not None:
        check_shape(beams.spec, "cache_indirection", None, None, past.spec.dims[2])
        used = _of_beams(used, beams, new.lengths[2])
    return join(used, new), present


def _of_beams(past: Symbol, beams: Symbol, count: Any) -> Symbol:
    """For beam search: read each slot from the beam that wrote it, in a step of one token."""
    (batch, _, slots, _), width = past.lengths, beams.lengths[1]
    rows = positions(past, 0, 4)
    beams = in_range(beams[..., :slots], width, "beam")
    chosen = rows // width * width + beams.reshape([batch, 1, slots, 1])
    sources = WhereOperator()(past.graph.lift(count) == 1, chosen, rows)
    picked: Symbol = GatherElementsOperator(0)(past, BroadcastOperator(past.lengths)(sources))
    return picked


def _projections(node: ContribNode) -> list[Symbol]:
    """The queries, keys and values by head, with their biases."""
    if node.input("query").ndim == 5 or node.input("key").ndim == 5:
        raise ModelError("a packed query or key, of 5 axes, is not supported.")
    given, heads = [node.input(name) for name in ("query", "key", "value")], node["num_heads"]
    if (bias := node.optional("bias")) is not None:
        check_shape(bias.spec, "the bias", None)
        # Keys and values that come by head are an earlier step's, and have had their biases.
        widths = [x.lengths[2] if x.ndim == 3 else heads * x.lengths[-1] for x in given]
        pairs = zip(given, cut(bias, widths), strict=True)
        given = [x + part if x.ndim == 3 else x for x, part in pairs]
    check_shape(given[0].spec, "the query", None, None, None)
    q, k, v = (x if x.ndim == 4 else split_heads(x, heads) for x in given)
    check_shape(k.spec, "the keys by head", q.spec.dims[0], heads, None, None)
    return [q, k, v]


def _additive_mask(
    node: ContribNode,
    q: Symbol,
    k: Symbol,
    offset: Any,
    padding: Symbol | None,
    bias: Symbol | None,
) -> Symbol | None:
    """The sum of all masks and biases. The first query is at the position `offset`."""
    where, keys, zero = WhereOperator(), positions(k, 2, 3), FLOAT32.type(0)
    hidden, mask = FLOAT32.type(node["mask_filter_value"]), None
    if padding is not None:
        mask = where(_unpadded(node, padding, q, keys), zero, hidden)
    if node.flag("unidirectional"):
        queries = positions(q, 2, 4)
        # Where there are more new keys than queries, the last query still sees them all.
        earlier = (keys <= queries + offset) | (queries == q.lengths[2] - 1)
        mask = where(earlier, zero if mask is None else mask, np.finfo(FLOAT32).min)
    if bias is not None:
        check_shape(bias.spec, "attention_bias", None, None, q.spec.dims[2], k.spec.dims[2])
        mask = widen(bias) if mask is None else mask + bias
    return mask


def _unpadded(node: ContribNode, mask: Symbol, q: Symbol, keys: Symbol) -> Symbol:
    """Which keys each query may see, in a shape that broadcasts to that of the scores."""
    batch, _, queries, _ = q.spec.dims
    if mask.ndim in (2, 3):
        check_shape(mask.spec, "the mask", batch, *[queries] * (mask.ndim - 2), *keys.spec.dims)
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if mask.ndim != 1:
        raise ModelError(f"a mask of {mask.ndim} axes is not supported.")
    (count,) = mask.spec.dims
    if fits(count, batch) and is_equal(count, batch):
        return keys < mask[:, None, None, None]
    with_starts = [] if node.op_type == "MultiHeadAttention" else [2 * batch]
    if not any(fits(count, form) for form in (batch, *with_starts, 3 * batch + 2)):
        raise ModelError(f"a batch of {show(batch)} cannot have {show(count)} mask indices.")
    # Each row's end comes first. Its start follows, but only if there are two numbers for each.
    rows, size = positions(q, 0, 4), q.lengths[0]
    has_starts = q.graph.lift(mask.lengths[0] - 2 * size) == 0
    ends, starts = (GatherOperator()(mask, at) for at in (rows, rows + has_starts * size))
    return (keys < ends) & (keys >= starts * has_starts)


def cut(x: Symbol, widths: Sequence[Any]) -> list[Symbol]:
    """`x` in parts of these lengths along its last axis."""
    return list(SplitOperator(-1, widths)(x))


def split_heads(x: Symbol, heads: int) -> Symbol:
    """(batch, length, heads * features) as (batch, heads, length, features)."""
    if x.ndim != 3 or heads < 1 or not fits(x.spec.dims[2] // heads * heads, x.spec.dims[2]):
        raise ModelError(f"{show(x.spec.dims)} is not (batch, length, {heads} heads * features).")
    batch, length, width = x.lengths
    return x.reshape([batch, length, heads, width // heads]).transpose(0, 2, 1, 3)


def joined_heads(x: Symbol) -> Symbol:
    """The inverse of `split_heads`."""
    batch, heads, length, features = x.lengths
    return x.transpose(0, 2, 1, 3).reshape([batch, length, heads * features])


def attended(
    q: Symbol, k: Symbol, v: Symbol, mask: Symbol | None, scale: float | None, softcap: float = 0.0
) -> Symbol:
    """Attention by head, with the heads joined again. To ONNX Runtime a scale of 0 is none."""
    op = AttentionOperator(scale=scale or None, softcap=softcap)
    return joined_heads(op(q, k, v) if mask is None else op(q, k, v, mask))


def scores_of(q: Symbol, k: Symbol, scale: float | None) -> Symbol:
    """The scaled products that `attended` never stores."""
    (batch, heads, _, features), (_, groups, length, _) = q.lengths, k.lengths
    shared = BroadcastOperator((heads // groups, 1, 1))(widen(k)[:, :, None])
    products = widen(q) @ shared.reshape([batch, heads, length, features]).mT
    return products * (scale or q.graph.lift(features).astype(products.dtype) ** -0.5)
