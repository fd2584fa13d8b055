"""Decoders whose KV caches cannot simply be cut or extended. Each must match a whole run."""

import numpy as np
import onnx
import pytest

import serrano_py as sr
from serrano_py.generation import Generator
from tests.onnx_io.small_models import onnx_runtime_results

TOKENS = np.random.default_rng(0).integers(0, 97, 200).tolist()


def check_conversation(model, next_token):
    """Prompts that go on from the cache, by a little and by a lot, and that go back into it.

    Returns how many tokens of each were not computed again.
    """
    generator, reused = Generator(model), []
    for kept, added in [(0, 4), (999, 9), (0, 200), (999, 3), (999, 150), (190, 1), (4, 1), (2, 0)]:
        want = generator.tokens[:kept] + TOKENS[:added]
        got = list(generator.stream(want, max_tokens=4))
        for _ in range(4):
            want.append(next_token(want))
        assert got == want[-4:]
        reused.append(generator.reused)
    return reused


def summing(body, inputs="", length="new"):
    """A decoder whose `body` makes a `present` and `sums`. The next token is that, modulo 97."""
    text = f"""
        <ir_version: 10, opset_import: ["": 18]>
        g (int64[1, {length}] input_ids, int64[1, past] "past_key_values.0" {inputs})
            => (float[1, ?, 97] logits, int64[1, ?] "present.0")
        <int64 one = {{1}}, int64 size = {{97}}, int64[1] axes = {{1}}, float[2] hot = {{0, 1}}>
        {{
            past = Identity("past_key_values.0")
            {body}
            "present.0" = Identity(present)
            rest = Mod(sums, size)
            logits = OneHot(rest, size, hot)
        }}"""
    return sr.load(onnx.parser.parse_model(text))


def test_a_cache_that_keeps_only_its_last_tokens():
    model = summing("""
        all = Concat<axis = 1>(past, input_ids)
        first = Constant<value_ints = [-5]>()
        last = Constant<value_ints = [9999]>()
        present = Slice(all, first, last, axes)
        sums = ReduceSum(present, axes)
    """)
    check_conversation(model, lambda tokens: sum(tokens[-5:]) % 97)


def test_a_merged_decoder_is_right_only_for_one_token_after_cached_ones():
    body = """
        present = Concat<axis = 1>(past, input_ids)
        sums = If(use_cache_branch) <
            then_branch = one_token () => (int64[1, ?] after) {
                before = ReduceSum(past, axes)
                after = Add(before, input_ids)
            },
            else_branch = no_past () => (int64[1, ?] running) { running = CumSum(input_ids, one) }
        >"""
    check_conversation(summing(body, ", bool[1] use_cache_branch"), lambda x: sum(x) % 97)


def test_a_running_sum_goes_on_from_that_of_the_cache():
    model = summing("""
        present = Concat<axis = 1>(past, input_ids)
        before = ReduceSum(past, axes)
        running = CumSum(input_ids, one)
        sums = Add(before, running)
    """)
    assert check_conversation(model, lambda x: sum(x) % 97) == [0, 7, 4, 203, 210, 190, 4, 1]


def test_a_merged_decoder_keeps_its_cache_for_single_tokens():
    body = """
        present = Concat<axis = 1>(past, input_ids)
        sums = If(use_cache_branch) <
            then_branch = one_token () => (int64[1, ?] after) {
                shape = Constant<value_ints = [1, 1]>()
                last = Reshape(input_ids, shape)
                all = Concat<axis = 1>(past, last)
                after = ReduceSum(all, axes)
            },
            else_branch = no_past () => (int64[1, ?] running) { running = CumSum(input_ids, one) }
        >"""
    model = summing(body, ", bool[1] use_cache_branch")
    assert check_conversation(model, lambda x: sum(x) % 97) == [0, 0, 0, 203, 0, 190, 4, 1]


def test_shapes_that_do_not_fit_several_tokens_after_cached_ones():
    model = summing("""
        present = Concat<axis = 1>(past, input_ids)
        zeros = Sub(input_ids, input_ids)
        same = Add(present, zeros)
        sums = ReduceSum(same, axes)
    """)
    check_conversation(model, lambda tokens: sum(tokens) % 97)


@pytest.mark.parametrize("threshold", [6, 140])
def test_keys_that_depend_on_the_length_of_the_whole(threshold):
    body = f"""
        total = Size(attention_mask)
        threshold = Constant<value_int = {threshold}>()
        is_long = Greater(total, threshold)
        keys = If(is_long) <
            then_branch = long () => (int64[1, ?] twice) {{ twice = Add(input_ids, input_ids) }},
            else_branch = short () => (int64[1, ?] once) {{ once = Identity(input_ids) }}
        >
        present = Concat<axis = 1>(past, keys)
        sums = ReduceSum(present, axes)"""
    model = summing(body, ", int64[1, total] attention_mask")
    check_conversation(model, lambda x: sum(x) * (2 if len(x) > threshold else 1) % 97)


@pytest.mark.parametrize(
    ("attention", "slots", "reused"),
    [
        (
            """GroupQueryAttention<
                num_heads = 1, kv_num_heads = 1, scale = 0.01,
                local_window_size = 7, sliding_window_cache = 1
            >(x, x, x, "past_key_values.k", "past_key_values.v", last, total)""",
            7,
            [0, 7, 0, 203, 210, 0, 0, 0],
        ),
        (
            """GroupQueryAttention<
                num_heads = 1, kv_num_heads = 1, scale = 0.01, do_rotary = 1, smooth_softmax = 1
            >(x, x, x, "past_key_values.k", "past_key_values.v", last, total, cos, sin)""",
            0,
            [0, 7, 4, 203, 210, 190, 4, 1],
        ),
        (
            """MultiHeadAttention<num_heads = 1, scale = 0.01, unidirectional = 1>
            (x, x, x, "", "", "", "past_key_values.k", "past_key_values.v")""",
            0,
            [0, 7, 4, 203, 210, 190, 4, 1],
        ),
    ],
    ids=["sliding", "rotary with a sink", "unidirectional"],
)
def test_fused_attention_keeps_its_cache(attention, slots, reused):
    proto = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
        g (int64[1, new] input_ids, int64[1, total] attention_mask,
           float[1, 1, slots, 16] "past_key_values.k", float[1, 1, slots, 16] "past_key_values.v")
            => (float[1, new, 97] logits, float[1, 1, ?, 16] "present.k", float[1, 1, ?, 16] "present.v")
        <int32[1] one = {{1}}>
        {{
            x = Gather(table, input_ids)
            size = Size(attention_mask)
            total = Cast<to = 6>(size)
            last = Sub(total, one)
            y, "present.k", "present.v" = com.microsoft.{attention}
            logits = MatMul(y, head)
        }}""")  # noqa: E501
    rng = np.random.default_rng(0)
    shapes = {"table": (97, 16), "head": (16, 97), "cos": (400, 8), "sin": (400, 8)}
    for name, shape in shapes.items():
        weight = onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), name)
        proto.graph.initializer.append(weight)

    def next_token(tokens):
        feeds = {f"past_key_values.{x}": np.zeros((1, 1, slots, 16), np.float32) for x in "kv"}
        feeds |= {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), int)}
        return int(onnx_runtime_results(proto, feeds)[0][0, -1].argmax())

    assert check_conversation(sr.load(proto), next_token) == reused


@pytest.mark.parametrize(
    ("present", "length", "reason"),
    [("Concat<axis = 1>(past, input_ids)", 1, "any number of tokens"), ("Neg(past)", "n", "grow")],
)
def test_a_decoder_that_cannot_be_driven(present, length, reason):
    model = summing(f"present = {present}\n sums = Identity(input_ids)", length=length)
    with pytest.raises(sr.ModelError, match=reason):
        Generator(model)


def test_a_cache_whose_first_axis_is_not_the_batch_is_refused():
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        g (int64[batch, new] input_ids, int64[rows, past] "past_key_values.0")
            => (float[batch, new, 97] logits, int64[rows, ?] "present.0")
        <int64 size = {97}, float[2] hot = {0, 1}>
        {
            heads = Concat<axis = 0>(input_ids, input_ids)
            "present.0" = Concat<axis = 1>("past_key_values.0", heads)
            logits = OneHot(input_ids, size, hot)
        }""")
    with pytest.raises(sr.ModelError, match=r"empty KV cache .* \(1, 0\) for 'past_key_values.0'"):
        list(Generator(sr.load(proto)).stream([1, 2, 3]))
