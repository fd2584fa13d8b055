import signal
import subprocess
import sys
from collections import Counter

import generate
import gpt2
import layers
import numpy as np
import pytest

import serrano_py as sr
from serrano_py.delegates import Profiler
from tests import hub
from tests.examples import miniatures, references


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    folder, profiler = tmp_path_factory.mktemp("gpt2"), Profiler()
    weights = miniatures.write_gpt2(folder)
    return generate.Writer(folder, delegate=profiler), weights, profiler


def dictating(tokens, seen=None):
    """A choice that takes `tokens` in turn, whatever the logits, and keeps those in `seen`."""
    tokens = iter(tokens)

    def choose(logits):
        if seen is not None:
            seen.append(logits)
        return next(tokens)

    return choose


@pytest.mark.parametrize("prompt", [1, 5, 40])
async def test_logits_from_past_keys_equal_numpy_on_the_whole_text(miniature, prompt):
    writer, weights, _ = miniature
    ids, seen = np.random.default_rng(prompt).integers(0, 256, 64).tolist(), []
    stream = writer.tokens(ids[:prompt], 64 - prompt, dictating(ids[prompt:], seen))
    assert [token async for token in stream] == ids[prompt:]
    expected = [references.gpt2(weights, ids[:end]) for end in range(prompt, 64)]
    np.testing.assert_allclose(seen, expected, atol=2e-4)


async def test_the_network_is_fused(miniature):
    writer, _, profiler = miniature
    profiler.clear()
    assert [token async for token in writer.tokens([1, 2, 3], 2, dictating([4, 5]))] == [4, 5]
    kinds = Counter(record.kind for record in profiler.records)
    assert (kinds["Attention"], kinds["LayerNorm"], kinds["MatMul"]) == (2 * 2, 2 * 5, 2 * 9)


async def test_characters_come_whole_and_the_boundary_ends_the_text(miniature):
    writer = miniature[0]
    choose = dictating([*writer.tokenize("é€!", 1), 256])
    assert [piece async for piece in writer.text([1], 20, choose)] == ["é", "€", "!"]


def test_a_prompt_must_leave_room_and_may_be_empty(miniature):
    writer = miniature[0]
    assert writer.tokenize("", 63) == [256]
    with pytest.raises(sr.InputError, match=r"5 tokens and 60 new ones .* window of 64"):
        writer.tokenize("hello", 60)


def test_sampling_follows_the_softmax_of_the_likeliest_tokens():
    logits, choose = np.log([1.0, 3.0, 0.9, 2.0]), generate.sampler(0.5, top_k=3, seed=0)
    shares = np.bincount([choose(logits) for _ in range(5000)]) / 5000
    np.testing.assert_allclose(shares, np.array([1, 9, 0, 4]) / 14, atol=0.02)
    assert generate.sampler(0.0)(logits) == 1


@pytest.mark.parametrize("temperature", [-1.0, np.nan, np.inf])
def test_a_bad_temperature_is_refused(temperature):
    with pytest.raises(sr.InputError, match="temperature"):
        generate.sampler(temperature)


@pytest.mark.hub
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_the_real_model_counts_on_until_ctrl_c_stops_it():
    hub.fetch(gpt2.REPO, *layers.FILES)
    expected = b"1, 2, 3, 4, 5, 6, 7, 8, 9, 10,"
    with subprocess.Popen(
        [sys.executable, miniatures.EXAMPLES / "generate.py", "1, 2, 3, 4, 5,", "-n", "1000"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell's background job ignores the signal, and so would its children.
    ) as process:
        start = process.stdout.read(len(expected))
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    assert (start, process.returncode, errors.strip()) == (expected, 130, b"")
