"""Decoders with a context. The miniature encoder-decoder is held to NumPy over the whole text."""

import asyncio

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.delegates import Profiler
from serrano_py.generation import Generator
from serrano_py.generation.summaries import Summarizer
from tests import hub
from tests.generation.test_decoders import summing

VOCABULARY, HEADS, WIDTH = 50, 2, 16
SIZE = HEADS * WIDTH
_rng = np.random.default_rng(0)
WEIGHTS = {
    name: _rng.standard_normal(shape, np.float32) * scale
    for name, shape, scale in [
        ("tokens", (VOCABULARY, SIZE), 1),
        ("positions", (100, SIZE), 1),
        ("qkv", (SIZE, 3 * SIZE), 0.25),
        ("cross", (SIZE, 2 * SIZE), 0.5),
        ("head", (SIZE, VOCABULARY), 0.25),
    ]
}
CACHE = [f"0.{side}.{x}" for side in ("decoder", "encoder") for x in ("key", "value")]


def split(x, count):
    return tuple(x.reshape(*x.shape[:2], count, HEADS, WIDTH).transpose(2, 0, 3, 1, 4))


def attend(q, k, v, visible):
    scores = np.where(visible, q @ (k.swapaxes(2, 3) / 4), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)) @ v


def layer(w, ids, positions, past, cross, mask, is_visible):
    """The logits, and the keys and values of self-attention."""
    x = np.take(w["tokens"], ids, 0) + np.take(w["positions"], positions, 0)
    q, *new = split(x @ w["qkv"], 3)
    k, v = (np.concatenate(pair, 2) for pair in zip(past, new, strict=True)) if past else new
    y = attend(q, k, v, is_visible(k))
    y = y + attend(y, *cross, mask[:, None, None] > 0)
    return (x + y.swapaxes(1, 2).reshape(x.shape)) @ w["head"], k, v


def merged(fault="", **options):
    """As Optimum merges two graphs. With a cache, it gives placeholders for the encoder's keys."""
    graph = sr.Graph()
    w = {name: graph.parameter(name, array) for name, array in WEIGHTS.items()}
    ids = graph.input("input_ids", ("batch", "new"), "int64")
    positions = graph.input("cache_position", ("new",), "int64")
    hidden = graph.input("encoder_hidden_states", ("batch", "source", SIZE))
    mask = graph.input("encoder_attention_mask", ("batch", "source"), "int64")
    past = [graph.input(f"past_key_values.{x}", ("batch", HEADS, x[2:9], WIDTH)) for x in CACHE]

    def is_causal(k):
        return F.range(F.shape(k)[2]) <= positions[:, None]

    def without_cache():
        source = hidden
        if fault == "keys read the tokens":
            source = hidden + (ids.sum() % 3).astype("float32")
        elif fault == "keys read the length":
            source = hidden * (F.shape(ids)[1] % 3).astype("float32")
        elif fault == "one length":
            source = hidden.reshape(1, 7, SIZE)
        cross = split(source @ w["cross"], 2)
        if fault == "appended":
            cross = [np.concatenate(pair, 2) for pair in zip(past[2:], cross, strict=True)]
        return *layer(w, ids, positions, None, cross, mask, is_causal), *cross

    def with_cache():
        cross = past[:1:-1] if fault == "swapped" else past[2:]
        if fault == "one cached length":
            cross = [x.reshape(1, HEADS, 7, WIDTH) for x in cross]
        seen = np.ones_like(mask) if fault == "no source mask" else mask
        places = positions[:1] if fault == "one token" else positions
        nothing = graph.constant(np.zeros((0, HEADS, 1, WIDTH), np.float32))
        return *layer(w, ids, places, past[:2], cross, seen, is_causal), nothing, nothing

    if fault == "not merged":  # as Optimum once wrote decoder_with_past_model.onnx
        results = *with_cache()[:3], *past[2:]
    else:
        results = F.cond(graph.input("use_cache_branch", (1,), "bool"), with_cache, without_cache)
    for name, y in zip(["logits", *(f"present.{x}" for x in CACHE)], results, strict=True):
        graph.output(name, y)
    return sr.Model(graph, **options)


@pytest.fixture(scope="module")
def model():
    return merged()


def context_of(length):
    return {
        "encoder_hidden_states": np.random.default_rng(length).standard_normal(
            (1, length, SIZE), np.float32
        ),
        "encoder_attention_mask": (np.arange(length) % 3 != 1)[None].astype(np.int64),
    }


def greedy(context, prompt, count, w=WEIGHTS, fault=""):
    tokens, (hidden, mask) = list(prompt), context.values()
    for _ in range(count):
        source = {
            "keys read the tokens": hidden + sum(tokens) % 3,
            "keys read the length": hidden * (len(tokens) % 3),
        }.get(fault, hidden)
        cross, causal = split(source @ w["cross"], 2), np.tri(len(tokens), dtype=bool)
        logits, *_ = layer(w, [tokens], range(len(tokens)), None, cross, mask, lambda _: causal)  # noqa: B023
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def converse(model, length, fault=""):
    """Check prompts that go on from the cache and back into it. Returns what each has reused."""
    context, reused = context_of(length), []
    generator = Generator(model, context=context)
    for kept, added in [(0, [5, 6, 7, 8]), (99, []), (99, [9, 10, 11]), (3, [20]), (0, [3])]:
        prompt = generator.tokens[:kept] + added
        expected = generator.cached(prompt)
        assert list(generator.stream(prompt, 4)) == greedy(context, prompt, 4, fault=fault)
        assert generator.reused == expected
        reused.append(expected)
    return reused


@pytest.mark.parametrize("length", [1, 4, 7, 150])
def test_the_tokens_are_those_of_runs_over_the_whole_text(model, length):
    assert converse(model, length) == [0, 7, 11, 3, 0]


@pytest.mark.parametrize(
    ("fault", "length", "reused"),
    [
        ("one token", 7, [0, 7, 0, 3, 0]),
        ("one token", 150, [0, 7, 11, 3, 0]),  # a few steps cost less than the encoder's keys
        ("one length", 7, [0, 7, 11, 3, 0]),
        ("appended", 7, [0, 7, 11, 3, 0]),
        ("one cached length", 7, [0] * 5),
        ("swapped", 7, [0] * 5),
        ("no source mask", 7, [0] * 5),
        ("keys read the tokens", 7, [0] * 5),
        ("keys read the length", 7, [0] * 5),
    ],
)
def test_a_cache_is_reused_only_where_that_changes_nothing(fault, length, reused):
    assert converse(merged(fault), length, fault) == reused


def test_without_optimization():
    assert converse(merged(optimize=False), 7) == [0, 7, 11, 3, 0]


def test_one_proof_serves_sources_of_all_lengths(model, monkeypatch):
    converse(model, 9)
    monkeypatch.delattr(Summarizer, "_execute")
    for length in (2, 5, 31):
        converse(model, length)


def test_the_encoders_keys_are_computed_once_and_never_copied(model):
    context = context_of(150)
    generator = Generator(model, context=context)
    next(stream := generator.stream([1, 2], 5))
    keys = generator._kv_cache.values["past_key_values.0.encoder.key"]
    list(stream)
    twin, profiler = generator.copy(), Profiler()
    assert list(twin.stream([1, 9], 3, delegate=profiler)) == greedy(context, [1, 9], 3)
    assert twin._kv_cache.values["past_key_values.0.encoder.key"] is keys
    kinds = [record.kind for record in profiler.records]
    assert kinds.count("MatMul") == 3 * 2 and kinds.count("Attention") == 3 * 2
    assert "TrueDivide" not in kinds  # attention scales the keys as it reads


def test_an_update_reaches_the_encoders_keys():
    model, context = merged(), context_of(7)
    changed = WEIGHTS | {"cross": -WEIGHTS["cross"]}
    generator = Generator(model, context=context)
    stream = generator.stream([1, 2], 9)
    text, twin = [1, 2, next(stream), next(stream)], generator.copy()
    model.update({"cross": changed["cross"]})
    want = greedy(context, text, 7, changed)
    assert list(stream) == want != greedy(context, text, 7)
    assert list(twin.stream(text, 7)) == want and twin.reused == 0


def test_later_changes_do_not_reach_a_generator(model):
    context = context_of(7)
    generator = Generator(model, context=context)
    context["encoder_hidden_states"][:] = 0
    context.pop("encoder_attention_mask")[:] = 1
    assert list(generator.stream([1], 8)) == greedy(context_of(7), [1], 8)


def test_streams_of_different_sources_go_side_by_side_and_one_can_be_cancelled(model):
    async def listen(generator, count, **options):
        return [token async for token in generator.stream_async([1, 2], count, **options)]

    async def main():
        victim = Generator(model, context=context_of(7))
        task = asyncio.create_task(listen(victim, 90))
        others = asyncio.gather(*(listen(Generator(model, context=x), 9) for x in contexts))
        sampled = asyncio.create_task(listen(Generator(model, context=contexts[0]), 9, **sampling))
        while len(victim.tokens) < 4:
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return await others, await sampled, await listen(victim, 9)

    contexts, sampling = [*map(context_of, (3, 20, 150))], {"temperature": 2.0, "seed": 1}
    others, sampled, resumed = asyncio.run(main())
    assert others == [greedy(x, [1, 2], 9) for x in contexts]
    assert resumed == greedy(context_of(7), [1, 2], 9)
    alone = Generator(model, context=contexts[0]).stream([1, 2], 9, **sampling)
    assert sampled == list(alone) != others[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoder_attention_mask": None}, "lacks .*encoder_attention_mask"),
        ({"attention_mask": [[1]]}, "cannot hold 'attention_mask'.*encoder_attention_mask"),
        ({"input_ids": [[1]]}, "cannot hold 'input_ids'"),
        ({"encoder_hidden_states": np.zeros((7, SIZE))}, "encoder_hidden_states.*shape"),
        ({"encoder_hidden_states": np.zeros((1, 7, 3))}, "encoder_hidden_states.*shape"),
        ({"encoder_hidden_states": np.zeros((2, 7, SIZE))}, "batch of one"),
        ({"encoder_attention_mask": [[1, 1]]}, "'source' has the length 7 .* and 2"),
        ({"encoder_attention_mask": np.ones((1, 7))}, "encoder_attention_mask.*dtype"),
    ],
)
def test_a_context_that_does_not_fit(model, changes, message):
    context = {name: x for name, x in (context_of(7) | changes).items() if x is not None}
    with pytest.raises(sr.InputError, match=message):
        Generator(model, context=context)


def test_a_context_that_is_absent_or_no_dictionary(model):
    with pytest.raises(sr.ModelError, match=r"encoder_hidden_states.*context="):
        Generator(model)
    with pytest.raises(sr.InputError, match="dictionary"):
        Generator(model, context=np.zeros((1, 7, SIZE)))


def test_a_decoder_that_only_hands_on_the_encoders_keys():
    with pytest.raises(sr.ModelError, match=r"computes 'present.0.encoder.key'.*merged"):
        Generator(merged("not merged"), context=context_of(7))


def test_a_context_that_only_the_graph_refuses():
    with pytest.raises(sr.InputError, match=r"context of the shapes .*\(1, 8, 32\)"):
        list(Generator(merged("one length"), context=context_of(8)).stream([1]))


_SHIFTED = """
    shifted = Add(input_ids, shift)
    present = Concat<axis = 1>(past, shifted)
    sums = ReduceSum(present, axes)"""


def test_a_decoder_with_a_constant_input():
    model = summing(_SHIFTED, ", int64[1, ?] shift")
    for shift in (2, 5):
        generator, tokens = Generator(model, context={"shift": [[shift]]}), [1, 2, 3]
        for _ in range(4):
            tokens.append((sum(tokens) + shift * len(tokens)) % 97)
        assert list(generator.stream(tokens[:3], 4)) == tokens[3:]
        assert generator.cached(tokens) == 6


def test_a_context_that_is_as_long_as_the_prompt_must_be():
    generator = Generator(summing(_SHIFTED, ", int64[1, ?] shift"), context={"shift": [[4, 5, 6]]})
    stream = generator.stream([1, 2, 3])
    assert next(stream) == 21
    with pytest.raises(sr.InputError, match="broadcast"):
        next(stream)


def test_a_context_that_would_make_several_rows_of_logits():
    body = """
        present = Concat<axis = 1>(past, input_ids)
        sums = Add(input_ids, shift)"""
    generator = Generator(summing(body, ", int64[?, 1] shift"), context={"shift": [[1], [2]]})
    with pytest.raises(sr.InputError, match="batch of one"):
        list(generator.stream([1]))


def test_a_branch_on_the_length_of_the_context():
    body = """
        present = Concat<axis = 1>(past, input_ids)
        count = Size(source)
        three = Constant<value_int = 3>()
        is_long = Greater(count, three)
        sums = If(is_long) <
            then_branch = long () => (int64[1, ?] own) { own = ReduceSum(input_ids, axes) },
            else_branch = short () => (int64[1, ?] all) { all = ReduceSum(present, axes) }
        >"""
    model = summing(body, ", int64[n] source")
    for length, reused in [(2, 4), (5, 0), (3, 4)]:
        generator = Generator(model, context={"source": [0] * length})
        assert list(generator.stream([1, 2], 3)) == [3, 6, 12]
        assert generator.cached(generator.tokens) == reused


@pytest.mark.hub
def test_whisper():
    ort = pytest.importorskip("onnxruntime")
    files = "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"
    encoder, decoder = (hub.fetch("Xenova/whisper-tiny.en", *files) / name for name in files)
    features = np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32) / 4
    hidden = ort.InferenceSession(encoder).run(None, {"input_features": features})[0]
    model, session = sr.load(decoder), ort.InferenceSession(decoder)
    feeds = {x: np.zeros((1, 6, 0, 64), np.float32) for x in model.inputs if x.startswith("past")}
    feeds |= {"encoder_hidden_states": hidden, "use_cache_branch": np.array([False])}
    generator = Generator(model, context={"encoder_hidden_states": hidden})
    for kept, added, reused in [(0, [50257, 50362, 383, 2068], 0), (5, [7586, 21831, 625], 5)]:
        tokens = generator.tokens[:kept] + added
        for token in generator.stream(list(tokens), 6):
            (logits,) = session.run(["logits"], feeds | {"input_ids": np.array([tokens])})
            assert token == logits[0, -1].argmax()
            tokens.append(token)
        assert generator.reused == reused
