"""Input that broadcasting or a wrapping index would let through, and that ONNX Runtime refuses."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.models.requests import Request, program_for
from tests.onnx_io.families import quantized_nodes as quantized
from tests.onnx_io.families.fused_nodes import (
    ROOMY,
    SKIP,
    Fused,
    LengthOf,
    X,
    attention,
    embedding,
    grouped,
    ints,
    multi_head,
    real,
    rotary,
)
from tests.onnx_io.families.nodes import Case, Fixed
from tests.operators.quantized_models import random_ints, scales, theirs

Q, KV, TABLE = real(2, 4, 3, 8), real(2, 2, 5, 8), real(9, 4)
POSITIONS = np.array([[0, 1, 2], [8, 3, 3]])


def fed(case, **feeds):
    """`case` with other arrays for some of its open inputs."""
    case.feeds |= feeds
    return case


def embedded(position_ids=None, tables=(8, 8, 8), beta=8):
    words, positions, segments = (real(6, width) for width in tables)
    ids = ints([4, 0, 2], [1, 1, 3])
    given = ids, ids % 2, words, positions, segments, real(8), real(beta), None, position_ids
    return Fused("EmbedLayerNormalization", *given, outputs="ym")


def beams(choices):
    given = *real(3, 4, 1, 8), None, None, None, *real(2, 4, 2, 5, 4), Fixed(ints(3)), choices
    return Fused("MultiHeadAttention", *given, num_heads=2, outputs="ykv")


#: Each under a part of its message.
BAD = {
    "the token -1 ": fed(embedding(outputs="ym"), x0=ints([4, 0, -1], [1, 1, 3])),
    "the token 5 ": fed(embedding(outputs="ym"), x0=ints([4, 0, 5], [1, 1, 3])),
    "the segment -1 ": fed(embedding(outputs="ym"), x1=ints([0, 0, 0], [1, -1, 1])),
    "segment_ids must": fed(embedding(outputs="ym"), x1=ints([0, 1, 1])),
    "the position -2 ": embedded(ints([0, -2, 1])),
    r"position_ids must have the shape \(any, 3\)": embedded(ints([0])),
    "axis 0 of position_ids": embedded(ints(*[[0, 1, 2]] * 3)),
    "position_embedding must": embedded(tables=(8, 1, 8)),
    "beta must": embedded(beta=1),
    "epsilon cannot be negative": embedding(outputs="ym", epsilon=-0.5),
    "skip must": Fused(SKIP, X, real(2, 1, 8), real(8)),
    "takes 2 or 3 axes": Fused(SKIP, X[0], X, real(8)),
    r"beta must have the shape \(8\)": Fused(SKIP, X, X, real(8), real(1)),
    "one rank of 3 or more": Fused("FusedMatMul", real(3, 2, 4), real(4, 5), transBatchA=1),
    r"the bias must have the shape \(24\)": Fused(
        "Attention", X, real(8, 24), real(1), num_heads=2
    ),
    "negative mask_index": attention(ints(3, -1)),
    r"the mask must have the shape \(2, 3\)": attention(ints([1, 1, 0])),
    r"the mask must have the shape \(2, 3, 3\)": attention(np.ones((2, 1, 3), "int32")),
    r"the mask must have the shape \(2, 5\)": multi_head(None, ints([1], [0])),
    "cannot have 4 mask indices": multi_head(None, ints(5, 4, 0, 1)),
    "the keys by head": fed(multi_head(), x0=real(1, 3, 8)),
    "past_value must": multi_head(None, None, None, ROOMY[0], real(2, 2, 7, 4), ints(2), keys=3),
    "past_sequence_length must": multi_head(None, None, None, *ROOMY, ints(-3), keys=3),
    "the beam 2 ": beams(np.full((2, 2, 5), 2, "int32")),
    "the beam -1 ": beams(np.full((2, 2, 5), -1, "int32")),
    "the position -1 ": rotary(X, [[0, 1, 2], [-1, 3, 3]], 2),
    "the position -3 ": rotary(X, [-3], 2),
    r"position_ids must have the shape \(2, 3\)": rotary(X, [[5], [5]], 2),
    "sin_cache must": Fused("RotaryEmbedding", X, POSITIONS, TABLE, real(10, 4)),
    "cannot rotate 8 features": rotary(X, POSITIONS, 2, num_heads=1),
    r"attention_bias must have the shape \(any, any, 1, 6\)": grouped(
        [6], 1, 5, bias=real(1, 1, 1, 4)
    ),
    "head_sink must": grouped([6], 1, 5, sink=real(1)),
    "the position -4 ": grouped([6, 4], 1, 5, rotary_dim=16, position_ids=np.array([[9], [-4]])),
    "the seqlens_k -1 ": fed(grouped([6, 4], 1, 5), x5=ints(5, -1)),
    "fewer tokens than are new": fed(grouped([7], 3, 9), x5=ints(1)),
    "total_sequence_length cannot be 8": grouped([6], 1, 5, total=LengthOf(8)),
    "cannot serve 13 tokens": grouped([6], 1, 13, total=LengthOf(13), rotary_dim=16),
    "the values by head": fed(grouped([7], 3, 4), x2=real(1, 1, 32)),
    r"past_value must have the shape \(1, 2, 9, 16\)": fed(
        grouped([5], 1, 9), x4=real(1, 2, 8, 16)
    ),
    "the query_seqlens 4 ": grouped([7, 5], 3, 9, counts=ints(4, 3)),
    "no room": grouped([9, 5], 3, 9, counts=ints(1, 3)),
    "lacks its output 'output_qk'": grouped([6], 1, 5, qk_output=1),
    "one batch size": Case("Attention", 23, Q[:1], KV, KV),
    "scale must be positive": Case("Attention", 23, Q, KV, KV, scale=-0.5),
    "the length 6 ": Case("Attention", 24, Q, KV, KV, None, None, None, np.array([6, 2])),
    "the length -1 ": Case("Attention", 24, Q, KV, KV, None, None, None, np.array([-1, 2])),
    "the position -8 ": Case("RotaryEmbedding", 23, Q, TABLE, TABLE, -POSITIONS * (POSITIONS == 8)),
    "a position of its own": Case("RotaryEmbedding", 23, Q, TABLE, TABLE, POSITIONS[:, :1]),
    "every token needs": Case("RotaryEmbedding", 23, Q, *real(2, 2, 1, 4)),
    "updates": Case("TensorScatter", 24, KV, real(2, 1, 2, 8)),
    "the write index -1 ": Case(
        "TensorScatter", 24, KV, real(2, 2, 2, 8), np.array([-1, 0]), mode="circular"
    ),
}

#: The same of quantized nodes.
BAD_QUANTIZED = {
    "the token -1 ": quantized.embedding().but(0, np.full((2, 5), -1, "int32")),
    "lacks its input 'gamma_zero_point'": quantized.embedding(without=[16]),
    r"the bias must have the shape \(7\)": quantized.dynamic().but(4, real(1)),
    r"the bias must have the shape \(24\)": quantized.attention().but(2, real(1)),
    r"the bias must have the shape \(6\)": quantized.conv(4).but(8, ints(5)),
    "b_zero_point must": quantized.gemm(columns=(6,)).but(5, np.int8(0)),
    "the zero point must": quantized.Node("QuantizeLinear", [X, scales(3), np.int8(0)], {}),
    r"the scales must be \(7, 4\)": quantized.n_bits().but(2, scales(4, 7)),
    "the group -1 ": quantized.n_bits().but(4, quantized.groups(64) - 1),
    "scales must be positive": quantized.softmax("uint8", opset=13).but(1, np.float32(-0.1)),
    "no pixels": quantized.unary("QLinearGlobalAveragePool", "uint8", 2, 5, 0, 7),
    "pads must be below": quantized.pool(pads=[0, 2, 0, 0]),
    "the length 7 ": quantized.lstm(lengths=[7, 1, 1]),
    "R_scale must": quantized.lstm(by_column=True).but(10, scales(1, 4)),
    "W must": quantized.lstm().but(1, random_ints("int8", 1, 16, 5)),
}


@pytest.mark.parametrize(
    "case",
    [
        Case("Attention", 23, Q, KV, KV),
        Case(
            "RotaryEmbedding", 23, Q, Fixed(TABLE), Fixed(TABLE), POSITIONS, rotary_embedding_dim=8
        ),
        grouped([7, 5], 3, 9, counts=ints(3, 3), rotary_dim=16),
    ],
    ids=str,
)
def test_the_checks_let_a_load_plan_for_guessed_lengths(case):
    assert program_for(sr.load(case.model).graph, Request()).plans.plan(None).steps


def assert_both_refuse(proto, feeds, words):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        theirs(proto, feeds)
    with pytest.raises(sr.SerranoError, match=words):
        sr.load(proto).run(feeds)


@pytest.mark.parametrize("words", BAD)
def test_a_fused_node_refuses_what_onnx_runtime_does(words):
    assert_both_refuse(BAD[words].model, BAD[words].feeds, words)


@pytest.mark.parametrize("words", BAD_QUANTIZED)
def test_a_quantized_node_refuses_what_onnx_runtime_does(words):
    node = BAD_QUANTIZED[words]
    assert_both_refuse(node.proto(is_open=True), node.feeds, words)
