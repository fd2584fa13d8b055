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
    return generate.load(folder, delegate=profiler), weights, profiler


@pytest.mark.parametrize("prompt", [1, 5, 40])
def test_logits_from_a_kv_cache_equal_numpy_on_the_whole_text(miniature, prompt):
    writer, weights, _ = miniature
    model, ids = writer.model, np.random.default_rng(prompt).integers(0, 256, 64)
    past = {name: np.zeros((1, 3, 0, 4)) for name in model.inputs if name != "input_ids"}
    state = sr.State(model, past, {x: x.replace("past_key_values", "present") for x in past})
    steps = np.split(ids, range(prompt, 64))
    logits = [model.run({"input_ids": [step]}, state=state)["logits"][0] for step in steps]
    expected = [references.gpt2(weights, ids[: end + 1]) for end in range(64)]
    np.testing.assert_allclose(np.concatenate(logits), expected, atol=2e-4)


async def test_the_network_is_fused(miniature):
    writer, _, profiler = miniature
    profiler.clear()
    async for _ in writer.complete([1, 2, 3], 2):
        pass
    kinds = Counter(record.kind for record in profiler.records)
    assert (kinds["Attention"], kinds["LayerNorm"], kinds["MatMul"]) == (2 * 2, 2 * 5, 2 * 9)


def test_a_prompt_must_leave_room_and_may_be_empty(miniature):
    writer = miniature[0]
    assert writer.tokenize("", 63) == [256]
    with pytest.raises(sr.InputError, match=r"5 tokens and 60 new ones .* window of 64"):
        writer.tokenize("hello", 60)


@pytest.mark.parametrize("temperature", [-1.0, np.nan, np.inf])
def test_a_bad_temperature_is_refused(miniature, temperature):
    with pytest.raises(sr.InputError, match="temperature"):
        miniature[0].complete([1], 1, temperature=temperature)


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
