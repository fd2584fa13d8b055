import io
import json
import shutil

import assistants
import chat
import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

import serrano_py as sr
from tests.examples import miniatures, references
from tests.operators.oracles import forbid_numpy_forms


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    weights = miniatures.write_llama(folder)
    return folder, weights, assistants.Assistant.load(folder)


def test_the_network_equals_numpy(miniature):
    _, weights, assistant = miniature
    model, ids = assistant.writer.model, np.random.default_rng(0).integers(0, 256, 20)
    past = {name: np.zeros((1, 2, 0, 4)) for name in model.inputs if name != "input_ids"}
    state = sr.State(model, past, {x: x.replace("past_key_values", "present") for x in past})
    logits = [model.run({"input_ids": [x]}, state=state)["logits"][0] for x in np.split(ids, [9])]
    expected = [references.llama(weights, ids[: end + 1]) for end in range(20)]
    np.testing.assert_allclose(np.concatenate(logits), expected, atol=5e-4)


def test_bfloat16_weights_stay_as_they_are_stored(miniature, tmp_path, monkeypatch):
    shutil.copytree(miniature[0], tmp_path, dirs_exist_ok=True)
    stored = {name: array.astype(bfloat16) for name, array in miniature[1].items()}
    save_file(stored, tmp_path / "model.safetensors")
    model, ids = assistants.Assistant.load(tmp_path).writer.model, [5, 70, 200]
    past = {name: np.zeros((1, 2, 0, 4)) for name in model.inputs if name != "input_ids"}
    expected = references.llama({name: a.astype("float32") for name, a in stored.items()}, ids)
    forbid_numpy_forms(monkeypatch)
    logits = model.run(past | {"input_ids": [ids]})["logits"]
    np.testing.assert_allclose(logits[0, -1], expected, atol=5e-4)
    assert {array.dtype for array in model.parameters.values()} == {np.dtype(bfloat16)}


def test_a_conversation_with_an_export_forgets_what_does_not_fit(
    miniature, tmp_path, monkeypatch, capsys
):
    folder, weights, assistant = miniature
    (tmp_path / "onnx").mkdir()
    assistant.writer.model.save(tmp_path / "onnx" / "decoder.onnx")
    shutil.copy(folder / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(miniatures.TEMPLATE)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "<|endoftext|>"}}')
    (tmp_path / "genai_config.json").write_text('{"model": {"context_length": 80}}')
    typed = f"Hi\n\n{'x' * 80}\nMore\n{'y' * 30}\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
    chat.main(chat.parser().parse_args(["--model", str(tmp_path), "-t0", "-n6", "--system=S"]))

    first = references.reply(weights, "system:S;user:Hi;assistant:", 6)
    second = references.reply(
        weights, f"system:S;user:Hi;assistant:{first};user:More;assistant:", 6
    )
    third = references.reply(weights, f"system:S;user:{'y' * 30};assistant:", 6)
    printed, errors = capsys.readouterr()
    assert printed.split("\n") == [first, "", second, third, ""]
    assert "more than the model's window of 80" in errors
    assert errors.count("oldest turns") == 1


def test_a_full_window_makes_room_for_several_turns(miniature):
    conversation = chat.Chat(miniature[2], None, count=4)
    lengths = [len(conversation.hear("Hi")) for _ in range(9)]  # each turn adds 19 tokens
    assert lengths == [18, 37, 56, 75, 94, 113, 56, 75, 94]


def test_what_is_typed_stays_text(miniature):
    ids = chat.Chat(miniature[2], None, count=4).hear("<|endoftext|>")
    assert len(ids) == len("user:<|endoftext|>;assistant:")


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"tokenizer_config.json": {}}, "no chat template"),
        ({"config.json": {}}, "max_position_embeddings"),
        ({"a.onnx": "", "b.onnx": ""}, "Name one of these decoders"),
        ({"config.json": {"n_positions": 9, "model_type": "gpt2"}}, "must have 'llama'"),
    ],
)
def test_a_folder_that_will_not_do_says_why(miniature, tmp_path, files, reason):
    shutil.copytree(miniature[0], tmp_path, dirs_exist_ok=True)
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(sr.ModelError, match=reason):
        assistants.Assistant.load(tmp_path)
