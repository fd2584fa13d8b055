"""What is proved of a decoder, against NumPy's runs of it over whole texts."""

import asyncio
import logging
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e5m2

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.generation import Generator
from serrano_py.generation.summaries import Summarizer
from serrano_py.graph.values import interpret
from serrano_py.operators import NonZeroOperator, ScatterElementsOperator, ScatterNDOperator
from serrano_py.operators.quantization import DynamicQuantizeLinearOperator

_rng = np.random.default_rng(0)
TEXT = _rng.integers(0, 20, 40)
TABLE, MIXING = _rng.standard_normal((20, 6), np.float32), _rng.standard_normal((6, 6), np.float32)
TRIANGLE = np.tri(32, dtype=np.float32)
LOWEST = np.finfo(np.float32).min


def causal(run):
    return np.where(run.keys <= run.queries, run.scores, -np.inf)


def decoder(mask=causal, angle=lambda run: run.positions, feed_forward=lambda run: run.x, depth=2):
    """Layers of attention. `mask` gives the masked scores, and `angle` a number for a token."""
    graph = sr.Graph()
    ids, positions = (graph.input(x, (1, "new"), "int64")[0] for x in ("input_ids", "position_ids"))
    ones = graph.input("attention_mask", (1, "total"), "int64")[0]
    total, new = F.shape(ones)[0], F.shape(ids)[0]
    run = SimpleNamespace(
        ids=ids, positions=positions, ones=ones, total=total, new=new, graph=graph
    )
    run.past, run.keys, run.queries = total - new, F.range(total), positions[:, None]
    x = F.gather(TABLE, ids) + np.cos(angle(run).astype("float32").reshape(-1, 1) * TABLE[0])
    for layer in range(depth):
        run.layer = layer
        past = graph.input(f"past_key_values.{layer}", (1, "past", 6))
        mixing = graph.parameter(f"mixing{layer}", np.roll(MIXING, layer))
        keys = graph.output(f"present.{layer}", np.concatenate([past, (x @ mixing)[None]], 1))[0]
        run.scores = x @ keys.T / 8
        weights = F.softmax(mask(run))[:, :total]
        run.x = x + weights @ keys
        x = np.tanh(feed_forward(run))
    graph.output("logits", (x @ TABLE.T)[None])
    return graph


def outputs_of(graph, start, end, past=None):
    """By the NumPy forms of the nodes: the last token's logits, and the presents."""
    feeds = [TEXT[None, start:end], np.arange(start, end)[None], np.ones((1, end), np.int64)]
    names = ["logits", *(name for name in graph.outputs if name != "logits")]
    feeds += [x[:, :start] for x in past or [np.zeros((1, 0, 6), np.float32) for _ in names[1:]]]
    values = dict(zip(graph.inputs.values(), feeds, strict=True))
    logits, *presents = interpret([graph.outputs[name] for name in names], values)
    return logits[0, -1], *presents


def reusable(graph, origin, start, end):
    """Whether a run may go on from the first `start` rows of a cache that ended at `origin`.

    If it is said to, NumPy must agree.
    """
    decoder = Generator(sr.Model(graph))._decoder
    prover = decoder.prover(decoder.checked_context(None), may_trace=True)
    if not (prover.have_same_keys(origin, end) and prover.is_safe(start, end)):
        return False
    _, *past = outputs_of(graph, 0, origin)
    for got, want in zip(
        outputs_of(graph, start, end, past), outputs_of(graph, 0, end), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=1e-4)
    return True


def joined(run):
    new = F.range(run.new)
    own = np.where(new < new[:, None] + 1, np.float32(0), LOWEST)
    return run.scores + np.concatenate([F.zeros([run.new, run.past]), own], 1)


def stored(run):
    seen = run.graph.parameter(f"seen{run.layer}", TRIANGLE)
    seen = seen[run.past : run.total, : run.total]
    return run.scores * seen - 1e4 * (1 - seen)


def assigned(run):
    rows, columns = F.range(run.new)[:, None], run.keys
    grid = np.stack([rows + 0 * columns, columns + 0 * rows], -1)
    return ScatterNDOperator()(run.scores, grid, causal(run))


def unless_all_hidden(run):
    hidden = (run.keys > run.queries) | (run.keys < run.queries - 3)
    return run.scores + LOWEST * (hidden & ~hidden.min(-1, keepdims=True)).astype("float32")


@pytest.mark.parametrize(
    "mask",
    [
        causal,
        joined,
        stored,
        assigned,
        unless_all_hidden,
        lambda run: causal(run) + (1 - run.ones.astype("float32")) * LOWEST,
        lambda run: np.where(run.queries - run.keys < 3, causal(run), LOWEST),
        lambda run: causal(run) + (run.keys - run.queries).astype("float32") / 4,
        lambda run: np.pad(causal(run), [(0, 0), (0, 1)]),  # a sink
    ],
)
def test_a_causal_mask_is_seen_however_it_is_spelt(mask):
    assert reusable(decoder(mask), 12, 7, 15)


@pytest.mark.parametrize(
    "mask",
    [
        lambda run: np.where(run.keys <= run.queries + 1, run.scores, -np.inf),
        lambda run: np.where(run.keys < run.queries, run.scores, LOWEST),
        lambda run: np.where(run.keys <= F.range(run.new)[:, None], run.scores, -np.inf),
        lambda run: np.where(run.keys <= run.queries, run.scores, -5),
        lambda run: np.where((run.keys <= run.queries) & (run.queries < 9), run.scores, LOWEST),
        lambda run: np.where(run.keys < 9, run.scores, causal(run)),
        lambda run: np.where(run.keys >= run.total - 4, causal(run), LOWEST),
        lambda run: causal(run) / run.total.astype("float32"),
    ],
)
def test_a_mask_that_only_looks_causal(mask):
    assert not reusable(decoder(mask), 12, 7, 15)


@pytest.mark.parametrize(
    "angle",
    [
        lambda run: np.cumsum(run.ones)[run.past :] - 1,
        lambda run: F.range(run.ones.sum())[run.positions],
        lambda run: run.positions + run.ids,
    ],
)
def test_positions_are_seen_however_they_are_spelt(angle):
    assert reusable(decoder(angle=angle), 12, 7, 15)


class Doubling(sr.Operator):
    def infer(self, x):
        return [x]

    def forward(self, x):
        return [x * len(x)]


@pytest.mark.parametrize(
    "angle",
    [
        lambda run: F.range(run.new),
        lambda run: run.positions + run.past,
        lambda run: run.positions + run.ids.max(),
        lambda run: run.positions + run.ids[0],
        lambda run: run.positions + run.ids[::-1],
        lambda run: np.sort(run.ids),
        lambda run: np.cumsum(run.ids),
        lambda run: run.positions + np.flatnonzero(run.ids).sum(),
        lambda run: Doubling()(run.positions),
    ],
)
def test_keys_that_depend_on_the_run(angle):
    assert not reusable(decoder(angle=angle), 15, 7, 15)


@pytest.mark.parametrize(
    "factor",
    [
        lambda run: np.where(run.positions.max() + 1 > 10, 2, 1),
        lambda run: np.where(run.ones.sum().astype("float32") / 10 > 1, 2, 1),
        lambda run: 1 + (run.positions >= 10).max().astype("int64"),
        lambda run: 1 + np.clip(run.total - 10, 0, 1),
        lambda run: 1 + run.positions[-1] // 10,
        lambda run: F.gather(np.array([1, 2]), (run.positions.max() > 9).astype("int64")),
        lambda run: F.cond(run.positions.max() > 9, lambda: run.ones[0] * 2, lambda: run.ones[0]),
        lambda run: F.cond(run.total <= 10, lambda: run.ones[0], lambda: run.ones[0] * 2),
    ],
)
def test_a_cache_serves_on_either_side_of_a_threshold_and_not_across_it(factor):
    graph = decoder(angle=lambda run: run.positions * factor(run))
    cases = [(6, 6, 9), (10, 10, 11), (12, 4, 15), (12, 4, 9)]
    assert [reusable(graph, *case) for case in cases] == [True, False, True, False]


def test_keys_that_differ_for_every_length():
    graph = decoder(angle=lambda run: run.positions / np.maximum(run.positions.max() + 1.0, 10))
    cases = [(6, 6, 10), (10, 10, 11), (14, 14, 15), (15, 7, 15)]
    assert [reusable(graph, *case) for case in cases] == [True, False, False, True]


def test_layers_that_repeat_are_proved_once(monkeypatch):
    def nodes_followed(depth):
        followed = []
        with monkeypatch.context() as patch:
            patch.setattr(
                "serrano_py.generation.symbolic.check_cancelled", lambda: followed.append(1)
            )
            assert reusable(decoder(depth=depth), 12, 7, 15)
        return len(followed)

    assert 0 < nodes_followed(8) == nodes_followed(16)


@pytest.mark.parametrize("odd", [1, 2, 4, 6, 7])
def test_one_odd_layer_among_those_that_repeat(odd):
    def mask(run):
        reach = int(run.layer == odd)
        return np.where(run.keys <= run.queries + reach, run.scores, -np.inf)

    assert not reusable(decoder(mask, depth=9), 12, 7, 15)


@pytest.mark.parametrize("odd", [None, 6])
def test_layers_that_differ_only_in_the_values_of_their_weights(odd):
    def mask(run):
        reach = run.graph.parameter(f"reach{run.layer}", np.array(int(run.layer == odd)))
        return np.where(run.keys <= run.queries + reach, run.scores, -np.inf)

    assert reusable(decoder(mask, depth=9), 12, 7, 15) == (odd is None)


def test_a_threshold_in_every_layer():
    graph = decoder(
        feed_forward=lambda run: run.x * (1 + (run.total > 10)).astype("float32"), depth=8
    )
    assert [reusable(graph, *case) for case in [(6, 6, 9), (10, 10, 11)]] == [True, False]


RAMP = np.arange(-31, 1, dtype=np.float32) / 3


@pytest.mark.parametrize(
    ("table", "use", "is_safe"),
    [
        (RAMP, lambda run, bias: causal(run) + bias, True),
        (
            RAMP,
            lambda run, bias: np.where(run.keys <= run.queries, run.scores + bias, LOWEST),
            True,
        ),
        (RAMP**2 / 9, lambda run, bias: causal(run) + bias, False),
        (RAMP.astype(bfloat16), lambda run, bias: causal(run) + bias.astype("f"), False),
        (RAMP.astype(float8_e5m2), lambda run, bias: causal(run) + bias.astype("f"), False),
        (RAMP, lambda run, bias: causal(run) + np.tanh(bias), False),
        (RAMP, lambda run, bias: np.where(run.keys > 0, causal(run) + bias, 0), False),
        (RAMP, lambda run, bias: np.pad(causal(run) + bias, [(0, 0), (0, 1)]), False),
    ],
)
def test_a_bias_that_counts_back_from_the_last_token(table, use, is_safe):
    def mask(run):
        return use(run, run.graph.constant(table)[32 - run.total :])

    assert reusable(decoder(mask), 12, 7, 15) == is_safe


def experts(expert, by_elements):
    """Each token goes to the expert once for each of its first two features that is positive."""

    def feed_forward(run):
        experts, tokens = (x[0] for x in np.split(NonZeroOperator()(run.x[:, :2].T > 0), 2))
        rows = expert(F.gather(run.x, tokens)) * F.gather(TABLE, experts)
        if by_elements:
            targets = tokens[:, None] + np.zeros(6, np.int64)
            return ScatterElementsOperator(0, "add")(run.x, targets, rows)
        return ScatterNDOperator("add")(run.x, tokens[:, None], rows)

    return decoder(feed_forward=feed_forward)


@pytest.mark.parametrize("by_elements", [False, True])
def test_an_expert_that_works_row_by_row(by_elements):
    assert reusable(experts(lambda rows: F.softmax(rows @ MIXING), by_elements), 12, 7, 15)


@pytest.mark.parametrize(
    "expert",
    [
        lambda rows: rows[::-1],
        lambda rows: rows - rows.max(0),
        lambda rows: rows + rows[:1],
        lambda rows: np.cumsum(rows, 0),
        lambda rows: np.sort(rows, 0),
        lambda rows: F.softmax(rows, axis=0),
        lambda rows: rows.T.reshape(-1, 6),
        lambda rows: rows @ (rows.T @ rows),
        lambda rows: rows / F.shape(rows)[0].astype("float32"),
        lambda rows: rows * (F.range(F.shape(rows)[0]) < 4)[:, None],  # it has a capacity
        lambda rows: F.cond(F.shape(rows)[0] > 9, lambda: rows, lambda: -rows),
    ],
)
def test_an_expert_that_mixes_or_counts_its_rows(expert):
    assert not reusable(experts(expert, by_elements=False), 12, 7, 15)


@pytest.mark.parametrize(
    ("angle", "reason"),
    [
        (lambda run: run.positions, None),
        (lambda run: run.positions + run.ids.max(), "may depend on later tokens"),
        (lambda run: run.positions + run.past, "'logits' may differ"),
        (lambda run: F.range(run.ids.max() + 99)[run.positions], "data decides the shape"),
    ],
)
def test_the_log_says_why_a_cache_is_not_used(angle, reason, caplog):
    generator = Generator(sr.Model(decoder(angle=angle)))
    with caplog.at_level(logging.INFO, "serrano_py"):
        list(generator.stream(TEXT[:5], 2))
        said = caplog.messages
        list(generator.stream(TEXT[:9], 3))
    assert caplog.messages == said
    assert reason in said[0] if reason else not said


def greedy(graph, length):
    return int(outputs_of(graph, 0, length)[0].argmax())


def test_a_generator_counts_what_it_reuses(monkeypatch):
    monkeypatch.setattr("serrano_py.generation.decoders._CHUNK", 4)
    graph = decoder(angle=lambda run: run.positions * np.where(run.positions.max() > 9, 2, 1))
    generator, runs = Generator(sr.Model(graph)), []
    counter = SimpleNamespace(run_will_begin=runs.append)
    for length, cached, count in [(6, 0, 2), (9, 6, 1), (18, 0, 3), (13, 12, 1), (8, 0, 2)]:
        assert generator.cached(TEXT[:length]) == cached
        runs.clear()
        assert list(generator.stream(TEXT[:length], 1, delegate=counter)) == [greedy(graph, length)]
        assert (generator.reused, len(runs)) == (cached, count)
    stream = generator.stream(TEXT[:10], 2)
    assert [generator.reused for _ in stream] == [8, 0]


def test_a_proof_for_each_length_does_not_stall_a_stream(monkeypatch):
    monkeypatch.setattr("serrano_py.generation.decoders._CHUNK", 2)
    monkeypatch.setattr("serrano_py.generation.reuse._MOST_VARIANTS", 1)
    graph = decoder(
        angle=lambda run: F.cond(run.total > 3, lambda: -run.positions, lambda: run.positions)
    )
    assert list(Generator(sr.Model(graph)).stream(TEXT[:7], 1)) == [greedy(graph, 7)]


def test_streams_share_their_proofs_and_make_them_off_the_event_loop(monkeypatch):
    model, threads, execute = sr.Model(decoder()), [], Summarizer._execute

    def noted(*arguments):
        threads.append(threading.current_thread())
        return execute(*arguments)

    async def listen(length):
        return [token async for token in Generator(model).stream_async(TEXT[:length], 5)]

    async def everyone():
        await asyncio.gather(*map(listen, [4, 7, 9]))

    monkeypatch.setattr(Summarizer, "_execute", noted)
    asyncio.run(everyone())
    assert len(threads) == 2  # a whole run, and a continuation
    assert threading.current_thread() not in threads


def test_a_proof_lapses_with_a_parameter_that_it_read():
    generator = Generator(model := sr.Model(decoder(stored)))
    list(generator.stream(TEXT[:9], 1))
    assert generator.cached(TEXT[:12]) == 9
    model.update({"seen0": np.tri(32, k=1, dtype=np.float32)})
    list(generator.stream(TEXT[:9], 1))
    assert generator.cached(TEXT[:12]) == 0


def test_attention_without_a_mask_is_refused():
    with pytest.raises(sr.ModelError, match="causal mask"):
        list(Generator(sr.Model(decoder(lambda run: run.scores))).stream(TEXT[:5]))


def test_a_prompt_is_not_cut_where_its_tokens_share_a_scale(monkeypatch):
    def angle(run):
        quantized, scale, _ = DynamicQuantizeLinearOperator()(run.positions.astype("float32") ** 3)
        return quantized * scale

    monkeypatch.setattr("serrano_py.generation.decoders._CHUNK", 4)
    generator, runs = Generator(sr.Model(graph := decoder(angle=angle))), []
    for length in (9, 30):
        runs.clear()
        counter = SimpleNamespace(run_will_begin=runs.append)
        assert list(generator.stream(TEXT[:length], 1, delegate=counter)) == [greedy(graph, length)]
        assert (generator.reused, len(runs)) == (0, 1)


def with_shared_scales(angle=lambda run: run.positions):
    def quantized(run):
        q, scale, zero = DynamicQuantizeLinearOperator()(run.x)
        return (q.astype("float32") - zero.astype("float32")) * scale

    return decoder(angle=angle, feed_forward=quantized)


def test_shared_scales_give_the_bits_of_a_plain_loop(monkeypatch):
    def plain_loop(prompt, count):
        new, end, logits = list(prompt), 0, []
        past = {f"past_key_values.{i}": np.zeros((1, 0, 6)) for i in range(2)}
        for _ in range(count):
            start, end = end, end + len(new)
            feeds = {"position_ids": [range(start, end)], "attention_mask": [[1] * end]}
            outputs = model.run(feeds | past | {"input_ids": [new]})
            past = {name: outputs[name.replace("past_key_values", "present")] for name in past}
            logits.append(outputs["logits"][0, -1])
            new = [logits[-1].argmax()]
        return logits

    def choose(_, logits, tokens):
        seen.append(logits.copy())
        return int(logits.argmax())

    monkeypatch.setattr("serrano_py.generation.decoders._CHUNK", 4)
    monkeypatch.setattr("serrano_py.generation.sampling.Sampler.choose", choose)
    generator = Generator(model := sr.Model(with_shared_scales()))
    for kept, added in [(0, 9), (99, 0), (99, 6), (5, 1)]:
        prompt, seen = [*generator.tokens[:kept], *TEXT[:added]], []
        list(generator.stream(prompt, 4))
        np.testing.assert_array_equal(seen, plain_loop(prompt, 4))


def test_a_cache_that_lapses_in_mid_stream_is_not_cut_where_tokens_share_a_scale(monkeypatch):
    monkeypatch.setattr("serrano_py.generation.decoders._CHUNK", 4)
    graph = with_shared_scales(lambda run: run.positions * np.where(run.total % 15 == 1, 2, 1))
    runs = []
    counter = SimpleNamespace(run_will_begin=runs.append)
    assert len(list(Generator(sr.Model(graph)).stream(TEXT[:15], 4, delegate=counter))) == len(runs)
