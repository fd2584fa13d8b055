import socket

import minilm
import numpy as np
import onnxruntime
import pytest
import search

import serrano_py as sr
from tests import hub
from tests.examples import miniatures


@pytest.fixture
def folder(tmp_path):
    return miniatures.write_embedder(tmp_path)


@pytest.fixture
def ranking(folder, capsys):
    async def rank(*arguments):
        options = ["--model", str(folder), "--query", "red", *map(str, arguments)]
        await search.main(search.parser().parse_intermixed_args(options))
        printed = capsys.readouterr()
        rows = printed.out.split("\n\n")[1].splitlines()
        return [tuple(row.split(maxsplit=1)) for row in rows], printed.err

    return rank


@pytest.mark.parametrize("batch_size", [1, 2, 8])
async def test_sentences_are_ranked_by_cosine_whatever_the_batches(ranking, batch_size):
    rows, _ = await ranking("blue pink gold", "red green", "red", "--batch-size", batch_size)
    # Each text also has [CLS] and [SEP]: 3 / sqrt(3 * 3), 3 / sqrt(3 * 4) and 2 / sqrt(3 * 5).
    assert rows == [("1.000", "red"), ("0.866", "red green"), ("0.516", "blue pink gold")]


@pytest.mark.parametrize(
    "content", [b"blue\nred\n", b"\xef\xbb\xbfblue\r\n\r\n  red ", b"blue\rred\r"], ids=repr
)
async def test_a_file_has_a_sentence_on_each_line(ranking, tmp_path, content):
    (tmp_path / "lines.txt").write_bytes(content)
    rows, _ = await ranking("--file", tmp_path / "lines.txt")
    assert rows == [("1.000", "red"), ("0.667", "blue")]


@pytest.mark.parametrize(
    ("content", "message"), [("red".encode("utf-16"), "not UTF-8"), (b" \n\n", "no sentences")]
)
async def test_a_file_that_cannot_be_used_is_refused(ranking, tmp_path, content, message):
    (tmp_path / "lines.txt").write_bytes(content)
    with pytest.raises(sr.InputError, match=message):
        await ranking("--file", tmp_path / "lines.txt")


async def test_a_long_sentence_is_cut_with_a_note(ranking):
    ((score, _),), notes = await ranking("blue " * 254 + "red " * 500)
    assert float(score) == pytest.approx(2 / np.sqrt(3 * (2 + 254**2)), abs=1e-3)
    assert "only 256 of 756 tokens" in notes


async def test_control_characters_do_not_reach_the_terminal(ranking):
    ((_, sentence),), _ = await ranking("red \x1b[2J")
    assert sentence == r"red \x1b[2J"


async def test_a_folder_may_have_the_layout_of_the_hub(tmp_path):
    embedder = await minilm.Embedder.load(miniatures.write_embedder(tmp_path, "onnx/model.onnx"))
    (vector,) = await embedder.embed(embedder.tokenize(["red green"]))
    assert vector.tolist() == [0, 0, 0.5, 0.5, 0.5, 0.5, 0, 0, 0, 0, 0, 0]


async def test_a_folder_with_a_bad_or_missing_file_is_refused(folder):
    (folder / "tokenizer.json").write_text("<html>")
    with pytest.raises(sr.ModelError, match="is not a tokenizer"):
        await minilm.Embedder.load(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(sr.ModelError, match=r"no tokenizer\.json in"):
        await minilm.Embedder.load(folder)


def test_a_terminal_without_accents_gets_them_spelt_out(folder):
    result = miniatures.run("search.py", "--model", folder, "café", PYTHONIOENCODING="ascii")
    assert r"caf\xe9" in result.stdout, result.stderr


@pytest.mark.parametrize("connects", [False, True], ids=["refusing", "silent"])
def test_no_hub_and_no_folder_is_one_line(tmp_path, connects):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if connects:
            server.listen()
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        result = miniatures.run(
            "search.py", HF_HOME=str(tmp_path), HF_ENDPOINT=endpoint, HF_HUB_ETAG_TIMEOUT="1"
        )
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert "Cannot fetch Xenova/all-MiniLM-L6-v2" in line and "folder" in line


@pytest.mark.hub
def test_the_default_search_finds_the_sentences_about_requests():
    hub.fetch(minilm.REPO, *minilm.FILES)
    result = miniatures.run("search.py")
    assert result.returncode == 0, result.stderr
    _, rows, profile = result.stdout.split("\n\n")
    assert "Set a timeout" in "".join(rows.splitlines()[:2])
    assert "100%" in result.stderr and "Attention" in profile


@pytest.mark.hub
def test_minilm_agrees_with_onnx_runtime_at_several_shapes():
    path = hub.fetch(minilm.REPO, *minilm.FILES) / "onnx" / "model.onnx"
    model, peer, rng = sr.load(path), onnxruntime.InferenceSession(path), np.random.default_rng(0)
    for batch, length in [(1, 1), (1, 7), (3, 33), (8, 16), (2, 257)]:
        feeds = {
            "input_ids": rng.integers(0, 30522, (batch, length)),
            "attention_mask": 1 * (np.arange(length) < rng.integers(1, length + 1, (batch, 1))),
            "token_type_ids": rng.integers(0, 2, (batch, length)),
        }
        (expected,) = peer.run(None, feeds)
        np.testing.assert_allclose(model.run(feeds)["last_hidden_state"], expected, atol=2e-4)
