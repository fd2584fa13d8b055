"""The expected values are what Transformers 5.27 makes of the same folders."""

import json

import pytest
import tokenizer_settings

import serrano_py as sr
from tests.examples import miniatures

CONFIG = {"bos_token": "<a>", "eos_token": "<b>", "own_token": "<c>", "add_bos_token": True}
MAP = {"bos_token": {"content": "<x>"}, "eos_token": None, "own_token": "<y>", "pad_token": "<z>"}


def settings_in(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return tokenizer_settings.read(folder)


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({}, {"bos": "<x>", "own": "<c>", "pad": "<z>"}),
        ({"added_tokens_decoder": {}}, {"bos": "<a>", "eos": "<b>", "own": "<c>"}),
        (
            {"extra_special_tokens": {"image_token": "<i>"}},
            {"bos": "<x>", "own": "<c>", "pad": "<z>", "image": "<i>"},
        ),
    ],
)
def test_the_map_of_special_tokens_overrides_only_an_older_config(tmp_path, more, named):
    settings = settings_in(tmp_path, tokenizer_config=CONFIG | more, special_tokens_map=MAP)
    assert tokenizer_settings.named_tokens(settings) == {f"{k}_token": x for k, x in named.items()}


def test_tokens_that_only_the_settings_declare_are_found(tmp_path):
    config = {"eos_token": "<|endoftext|>", "additional_special_tokens": ["<b>"]}
    config["added_tokens_decoder"] = {"257": {"content": "<a>", "rstrip": True}}
    tokenizer = miniatures.byte_tokenizer()
    tokenizer_settings.add_tokens(tokenizer, settings_in(tmp_path, tokenizer_config=config))
    assert tokenizer.encode("<|endoftext|><a> <b>").ids == [256, 257, 258]


def test_the_default_template_is_found(tmp_path):
    for several in [[{"name": "default", "template": "A"}], {"rag": "B", "default": "A"}]:
        assert tokenizer_settings.template_source(tmp_path, {"chat_template": several}) == "A"
    (others := tmp_path / "additional_chat_templates").mkdir()
    (others / "rag.jinja").write_text("B")
    with pytest.raises(sr.ModelError, match="default"):
        tokenizer_settings.template_source(tmp_path, {"chat_template": "A"})
    (tmp_path / "chat_template.jinja").write_text("C")
    assert tokenizer_settings.template_source(tmp_path, {"chat_template": "A"}) == "C"
