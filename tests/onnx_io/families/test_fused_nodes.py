"""ONNX Runtime's fused float operators, against ONNX Runtime."""

from collections import Counter

import numpy as np
import onnx
import pytest

import serrano_py as sr
from serrano_py.models.requests import Request, program_for
from tests.onnx_io.families.fused_nodes import (
    CASES,
    Fused,
    LengthOf,
    X,
    attention,
    conv,
    grouped,
    ints,
    multi_head,
    real,
    rotary,
)
from tests.onnx_io.families.reference import numpy_forms
from tests.onnx_io.small_models import onnx_runtime_results


def assert_agree(got, expected):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_node_and_its_saved_file_agree_with_onnx_runtime(case, tmp_path):
    expected, model = onnx_runtime_results(case.model, case.feeds), sr.load(case.model)
    assert_agree(model.run(case.feeds).values(), expected)
    assert case.feeds_a_size or numpy_forms(model, case.feeds) == []
    model.save(path := tmp_path / "saved.onnx")
    saved, node = onnx.load(path), case.model.graph.node[-1]
    assert_agree(onnx_runtime_results(saved, case.feeds), expected)
    assert_agree(sr.load(path).run(case.feeds).values(), expected)
    if node.domain:
        again = saved.graph.node[-1]
        assert (again.op_type, again.input, again.output) == (node.op_type, node.input, node.output)


@pytest.mark.parametrize("case", {str(case): case for case in CASES}.values(), ids=str)
def test_gradients_are_the_slopes_of_onnx_runtimes_results(case):
    """Of the last case of each operator."""
    weights = {w.name: onnx.numpy_helper.to_array(w) for w in case.model.graph.initializer}
    model = sr.load(case.model)
    values = {name: weights[name] for name in model.parameters} | case.feeds
    moves = {
        name: real(*x.shape, seed=1000 + seed)
        for seed, (name, x) in enumerate(values.items())
        if x.dtype.kind == "f"
    }

    def moved(step):
        given = values | {name: values[name] + step * move for name, move in moves.items()}
        proto = onnx.ModelProto.FromString(case.model.SerializeToString())
        for w in proto.graph.initializer:
            w.CopyFrom(onnx.numpy_helper.from_array((weights | given)[w.name], w.name))
        return onnx_runtime_results(proto, {name: given[name] for name in case.feeds})[0]

    slopes = (moved(1e-4).astype(float) - moved(-1e-4)) / 2e-4
    upstream = real(*slopes.shape, seed=999)
    _, grads = model.grad(case.feeds, {"y": upstream}, list(moves))
    slope = sum((grads[name] * move).sum() for name, move in moves.items())
    tolerance = 0.01 * (1 + np.linalg.norm(slopes))
    assert slope == pytest.approx((slopes * upstream).sum(), abs=tolerance)


@pytest.mark.parametrize("case", {str(case): case for case in CASES[::-1]}.values(), ids=str)
def test_float16_stays_float16_and_near_float32(case):
    def halved(x):
        return x.astype("float16") if x.dtype == "float32" else x

    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    for w in proto.graph.initializer:
        w.CopyFrom(onnx.numpy_helper.from_array(halved(onnx.numpy_helper.to_array(w)), w.name))
    for value in proto.graph.input:
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    y = sr.load(proto).run({name: halved(x) for name, x in case.feeds.items()})["y"]
    expected = halved(onnx_runtime_results(case.model, case.feeds)[0])
    np.testing.assert_allclose(y, expected, rtol=0.01, atol=0.01, strict=True)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Fused("Gelu", X, approximate="tanh"), "attribute 'approximate' is not supported"),
        (Fused("QuickGelu", X, alpha=2), "'alpha' must be of the type FLOAT"),
        (Fused("Gelu", X, X), "cannot have 2 inputs"),
        (Fused("BiasGelu", X, None), "lacks its input 'B'"),
        (Fused("Attention", X, real(8, 24)), "lacks its attribute 'num_heads'"),
        (Fused("MultiHeadAttention", real(2, 3, 2, 3, 4), num_heads=2), "a packed query"),
        (Fused("SimplifiedLayerNormalization", X, X, X, domain=""), "takes no bias"),
        (conv("Swish"), "activation='Swish'"),
        (conv("Clip", 0.0), "takes 2 parameters, not 1"),
        (attention(do_rotary=1), "do_rotary=1"),
        (attention(unidirectional=2), "unidirectional=2"),
        (attention(past_present_share_buffer=1), "past_present_share_buffer=1"),
        (attention(np.ones((2, 1, 3, 3), "int32")), "a mask of 4 axes"),
        (multi_head(*[None] * 6, ints([[0]])), "input 'cache_indirection' is not supported"),
        (rotary(X, [4], 2, scale=2.0), "scale=2.0"),
        (grouped([6], 1, 5, q_norm=real(16), k_norm=real(16)), "input 'q_norm_weight'"),
        (grouped([6], 1, 5, causal=0, local_window_size=2), "unless it is causal"),
        (grouped([6], 1, 5, outputs="ykvq"), "output 'output_qk' is not supported"),
    ],
    ids=str,
)
def test_what_is_not_supported_is_refused_by_name(case, words):
    with pytest.raises(sr.ModelError, match=words):
        sr.load(case.model)


@pytest.mark.parametrize(
    "case",
    [
        attention(ints(3, 1, 2)),
        grouped([13], 1, 12, rotary_dim=16),
        grouped([6], 1, 2, sliding_window_cache=1, local_window_size=3),
        grouped([9, 3], 1, 2, total=LengthOf(3)),
    ],
    ids=[
        "a mask of no known form",
        "a position past the tables",
        "a cache below its window",
        "more keys than the cache has",
    ],
)
def test_feeds_that_do_not_fit_are_an_input_error(case):
    with pytest.raises(sr.InputError, match=case.op_type):
        sr.load(case.model).run(case.feeds)


def test_a_lone_sequence_extends_its_cache_by_a_plain_concat():
    case = grouped([6], 1, 5, packed=True)
    plan = program_for(sr.load(case.model).graph, Request()).plans.plan(None)
    assert plan.rest is None
    kinds = Counter(step.operator._operator_kind for step in plan.steps)
    assert (kinds["Concat"], kinds["FusedAttention"], kinds["Gather"]) == (2, 1, 0)


def test_padding_in_the_cache_of_a_lone_sequence_is_an_error():
    case = grouped([3], 1, 5, total=LengthOf(6))
    with pytest.raises(sr.InputError, match=r"GroupQueryAttention.*cannot hold padding"):
        sr.load(case.model).run(case.feeds)


def test_padded_chunks_agree_with_onnx_runtime_in_the_rows_that_count():
    case = grouped([7, 4], 3, 9, counts=ints(2, 1), rotary_dim=16)
    ours, theirs = sr.load(case.model).run(case.feeds), onnx_runtime_results(case.model, case.feeds)
    for row, (count, total) in enumerate([(2, 7), (1, 4)]):
        assert_agree([ours["y"][row, :count]], [theirs[0][row, :count]])
        assert_agree([ours["k"][row, :, :total]], [theirs[1][row, :, :total]])


def test_a_batch_of_further_prompts_is_as_onnx_runtime_gives_it_with_query_seqlens():
    """Without that input, ONNX Runtime takes only one such prompt at a time."""
    counted, plain = grouped([7, 5], 3, 9, counts=ints(3, 3)), grouped([7, 5], 3, 9)
    feeds = {name: counted.feeds[name] for name in plain.feeds}
    expected = onnx_runtime_results(counted.model, counted.feeds)[0]
    assert_agree([sr.load(plain.model).run(feeds)["y"]], [expected])
