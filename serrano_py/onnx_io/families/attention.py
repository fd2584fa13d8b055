"""Attention and rotary positions, whose bodies in the schema copy far more than they need to."""

import functools
import math
import operator
from typing import Any

from serrano_py.core.dtypes import BOOL, FLOAT32, FLOAT64
from serrano_py.core.errors import ModelError
from serrano_py.core.inference import check_shape
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.families.fused_attention import scores_of
from serrano_py.onnx_io.families.strictness import in_range, require_same, rows_at
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import attention
from serrano_py.operators.attention import AttentionOperator, capped
from serrano_py.operators.composite import widen
from serrano_py.operators.creation import FillOperator
from serrano_py.operators.indexing import positions
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.transformers import RotaryEmbeddingOperator


def _by_head(node: OnnxNode, x: Symbol, attribute: str) -> Symbol:
    """`x` as (batch, heads, length, features). If it has 3 axes, the attribute counts its heads."""
    heads = node[attribute]
    if x.ndim == 4:
        check_shape(x.spec, "an input", None, heads or None, None, None)
        return x
    if x.ndim != 3 or (heads or 0) < 1:
        raise ModelError(f"takes 4 axes, or 3 and {attribute}, not {x.shape} and {heads}.")
    batch, length, width = x.lengths
    return x.reshape([batch, length, heads, width // heads]).transpose(0, 2, 1, 3)


def _like_input(node: OnnxNode, y: Symbol) -> Symbol:
    """The inverse of `_by_head`, in the type and the rank of the node's first input."""
    (batch, heads, length, features), y = y.lengths, y.astype(node.input(0).dtype)
    if node.input(0).ndim == 4:
        return y
    return y.transpose(0, 2, 1, 3).reshape([batch, length, heads * features])


@converts("Attention")
def _read_attention(node: OnnxNode) -> Converted:
    scale, softcap = node["scale"], max(node["softcap"], 0.0)  # only a positive one caps
    if scale is not None and scale <= 0:
        raise ModelError(f"its attribute scale must be positive, not {scale}.")
    q = _by_head(node, node.input(0), "q_num_heads")
    k, v = (_by_head(node, node.input(index), "kv_num_heads") for index in (1, 2))
    offset: Any = None
    if node.optional(4) is not None or node.optional(5) is not None:
        k, v = (ConcatOperator(2)(node.input(index), new) for index, new in ((4, k), (5, v)))
        offset = node.input(4).lengths[2]
    mask, causal = _given_mask(node, k), node.flag("is_causal")
    if (visible := _visible_keys(node, q, k, offset)) is not None:
        causal = False
        if mask is None or mask.dtype == BOOL:
            mask = visible if mask is None else mask & visible
        else:
            mask = WhereOperator()(visible, mask, -math.inf)
    q = q.astype(FLOAT64) if node.dtype("softmax_precision", FLOAT32) == FLOAT64 else q
    op, masks = AttentionOperator(causal, scale, softcap), [] if mask is None else [mask]
    y = node.apply(op, q, k, v, *masks)
    y = _like_input(node, require_same(y, q, k, {0: 0}, "Q and K must have one batch size."))
    stage = node.choice("qk_matmul_output_mode", range(4))
    return y, k, v, _scores(op, stage, q, k, mask).astype(y.dtype) if node.wants(3) else None


def _scores(op: AttentionOperator, stage: int, q: Symbol, k: Symbol, mask: Symbol | None) -> Symbol:
    """The scores after so many of their three stages: the cap, the masks and the softmax."""
    scores = scores_of(q, k, op.scale)
    if stage >= 1:
        scores = capped(scores, op.softcap)
    if stage >= 2:
        scores = op.masked(scores, mask)
    return attention.MaskedSoftmaxOperator()(scores) if stage == 3 else scores


def _given_mask(node: OnnxNode, k: Symbol) -> Symbol | None:
    if (mask := node.optional(3)) is None:
        return None
    mask = mask if mask.dtype == BOOL else mask.astype(widen(k).dtype)
    if node.opset < 24 or not mask.ndim or mask.spec.dims[-1] == k.spec.dims[2]:
        return mask
    shape = [*mask.lengths[:-1], k.lengths[2] - mask.lengths[-1]]
    hidden = FillOperator(shape, False if mask.dtype == BOOL else -math.inf, mask.dtype)
    padded: Symbol = ConcatOperator(-1)(mask, *node.graph.apply(hidden, []))
    return padded


def _visible_keys(node: OnnxNode, q: Symbol, k: Symbol, offset: Any) -> Symbol | None:
    """Which keys each query's position lets it see; None where `is_causal` alone says it."""
    before, after = (node.get(f"{side}_window_size", -1) for side in ("left", "right"))
    if min(before, after) < -1:
        raise ModelError(f"a window's size is -1 or more, not {min(before, after)}.")
    keys, conditions = positions(k, 2, 3), []
    if (valid := node.optional(6)) is not None:
        if offset is not None:
            raise ModelError("cannot have both nonpad_kv_seqlen and past keys.")
        check_shape(valid.spec, "nonpad_kv_seqlen", None)
        valid = in_range(valid, k.lengths[2] + 1, "length").reshape([q.lengths[0], 1, 1, 1])
        offset = valid - q.lengths[2]
        conditions.append(keys < valid)
    if offset is None and before == after == -1:
        return None
    ahead = keys - (positions(q, 2, 4) + (0 if offset is None else offset))
    after = 0 if node["is_causal"] else after
    conditions += [side <= size for side, size in ((-ahead, before), (ahead, after)) if size >= 0]
    return functools.reduce(operator.and_, conditions) if conditions else None


@converts("RotaryEmbedding", constant_inputs=(1, 2))
def _read_rotary_embedding(node: OnnxNode) -> Converted:
    x, position_ids = widen(_by_head(node, node.input(0), "num_heads")), node.optional(3)
    cos, sin = node.input(1), node.input(2)
    check_shape(cos.spec, "cos_cache", *[None] * (3 if position_ids is None else 2))
    check_shape(sin.spec, "sin_cache", *cos.spec.dims)
    if position_ids is not None:
        check_shape(position_ids.spec, "position_ids", None, None)
        cos, sin = (rows_at(table, position_ids, "position") for table in (cos, sin))
    rotated = node["rotary_embedding_dim"] or x.lengths[-1]
    if isinstance(rotated, int) and (rotated < 0 or rotated % 2):
        raise ModelError(f"cannot rotate {rotated} features in pairs.")
    angles = (
        rows.reshape([rows.lengths[0], 1, rows.lengths[1], rotated // 2]) for rows in (cos, sin)
    )
    y = node.apply(RotaryEmbeddingOperator(node.flag("interleaved")), x, *angles)
    problem = "every token needs a position of its own: they must be (batch, length)."
    return _like_input(node, require_same(y, x, cos, {0: 0, 2: 1}, problem))


@writes(attention.MaskedSoftmaxOperator)
def _write_masked_softmax(w: Writer, op: attention.MaskedSoftmaxOperator, x: Symbol) -> Any:
    """Not as the softmax that it derives from, which gives NaN where all is masked."""
    return w.composed(lambda graph, own: op.compose(own), [x])
