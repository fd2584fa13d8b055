import json
from collections import Counter

import answer
import distilbert
import layers
import numpy as np
import pytest

import serrano_py as sr
from serrano_py.delegates import Profiler
from tests import hub
from tests.examples import miniatures, references


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilbert")
    weights = miniatures.write_distilbert(folder)
    return answer.Reader(folder), weights


def test_the_network_equals_numpy_and_ignores_padding(miniature):
    reader, weights = miniature
    ids, lengths = np.random.default_rng(0).integers(0, 12, (3, 19)), np.array([19, 7, 1])
    outputs = reader.model.run(
        {"input_ids": ids, "attention_mask": np.arange(19) < lengths[:, None]}
    )
    for row, length in enumerate(lengths):
        got = [outputs[name][row, :length] for name in ("start_logits", "end_logits")]
        np.testing.assert_allclose(
            got, references.distilbert(weights, ids[row, :length]), atol=1e-4
        )


def test_the_network_is_fused(miniature):
    (reader, _), profiler = miniature, Profiler()
    reader.model.run({"input_ids": [[2, 5, 3]], "attention_mask": [[1, 1, 1]]}, delegate=profiler)
    kinds = Counter(record.kind for record in profiler.records)
    assert (kinds["Attention"], kinds["LayerNorm"], kinds["MatMul"]) == (2, 5, 13)
    assert not kinds["Elementwise"] + kinds["Softmax"] + kinds["Gelu"] + kinds["Add"]


@pytest.mark.parametrize(
    ("length", "starts"), [(1, [0]), (44, [0]), (45, [0, 28]), (101, [0, 28, 56, 84])]
)
async def test_the_answer_is_the_best_span_of_any_piece(miniature, length, starts):
    # The window of 48 leaves 44 tokens for a piece, and 16 of them are in the next piece too.
    reader, weights = miniature
    context = np.random.default_rng(length).integers(4, 12, length)
    words, expected = [miniatures.WORDS[i] for i in context], []
    for question in (4, 9):
        spans = []
        for at in starts:
            ids = [2, question, 3, *context[at : at + 44], 3]
            first, last = references.distilbert(weights, ids)[:, 3:-1]
            pairs = [(i, j) for j in range(len(last)) for i in range(j + 1) if j - i < 30]
            spans += [(first[i] + last[j], words[at + i : at + j + 1]) for i, j in pairs]
        expected.append(" ".join(max(spans)[1]))
    assert await reader.answer(["red", "pink"], " ".join(words)) == expected


@pytest.mark.parametrize(
    ("question", "context", "message"),
    [("red", " ", "context is blank"), ("", "red", "blank"), ("red " * 20, "red", "22 tokens")],
)
async def test_what_cannot_be_asked_is_refused(miniature, question, context, message):
    with pytest.raises(sr.InputError, match=message):
        await miniature[0].answer([question], context)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", "version https://git-lfs", "Cannot read the weights"),
        ("config.json", "<html>", "not JSON"),
        ("config.json", json.dumps({"activation": "relu"}), "must have 'gelu'"),
    ],
)
def test_a_bad_folder_is_refused(tmp_path, name, content, message):
    miniatures.write_distilbert(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(sr.ModelError, match=message):
        answer.Reader(tmp_path)


@pytest.mark.hub
def test_the_real_model_finds_answers_at_both_ends_of_a_long_text(tmp_path):
    hub.fetch(distilbert.REPO, *layers.FILES)
    filler = "Gulls nest on the cliffs, and the tide goes out twice a day. " * 25
    text = f"The harbour ferry is called Marigold. {filler}{answer.CONTEXT}"
    (tmp_path / "text.txt").write_text(text, encoding="utf-8-sig")
    questions = ["What is the ferry called?", "Who built the lighthouse?"]
    result = miniatures.run("answer.py", "--file", tmp_path / "text.txt", *questions)
    assert result.stdout.splitlines()[1::2] == ["    Marigold", "    Agnes Moray"], result.stderr
    assert "4/4 runs" in result.stderr
