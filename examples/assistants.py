"""A chat model, from the hub or from the folder that an exporter wrote."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import checkpoints
import layers
import llama
import numpy as np
import tokenizer_settings
from prompts import Prompter
from templates import ChatTemplate, Message
from tokenizer_settings import read_json
from writing import Writer

import serrano_py as sr
from serrano_py.generation import Generator

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = [*layers.FILES, "tokenizer_config.json"]
#: The names that exporters give to a decoder which takes a KV cache.
DECODERS = ["model.onnx", "decoder_model_merged.onnx"]
#: The names of the window in the files of settings, the most trusted first.
WINDOWS = ["context_length", "max_position_embeddings", "n_positions", "model_max_length"]
HELP = "an ONNX export (or one .onnx file in it), or a Llama's safetensors, in place of SmolLM2"


@dataclass
class Assistant:
    name: str
    writer: Writer
    template: ChatTemplate
    prompter: Prompter

    @classmethod
    def load(cls, path: Path | None = None, **options: Any) -> Self:
        """From `path`, or else from the hub. The `options` are those of `sr.Model`."""
        folder = checkpoints.find(REPO, FILES)[0].parent if path is None else folder_of(path)
        tokenizer = checkpoints.read_tokenizer(*checkpoints.find(REPO, ["tokenizer.json"], folder))
        text_settings = tokenizer_settings.read(folder)
        tokenizer_settings.add_tokens(tokenizer, text_settings)
        tokenizer.encode_special_tokens = False  # the template's are found, and see `Prompter`
        special = tokenizer_settings.named_tokens(text_settings)
        template = ChatTemplate(tokenizer_settings.template_source(folder, text_settings), special)
        configs = [
            read_json(folder / "config.json"),
            read_json(folder / "generation_config.json"),
            read_json(folder / "genai_config.json").get("model", {}),
            text_settings,
        ]
        window = next((each[key] for key in WINDOWS for each in configs if each.get(key)), None)
        ends = [each.get("eos_token_id") for each in configs]
        ends.append(tokenizer.token_to_id(special.get("eos_token", "")))
        ends = {int(token) for each in ends if each is not None for token in np.ravel(each)}
        if not (window and ends):
            raise sr.ModelError(
                f"{folder} needs a config.json with max_position_embeddings and eos_token_id."
            )
        model = read_decoder(path if path and path.is_file() else folder, options)
        Generator(model)  # what is no decoder is refused now, and not at the first message
        name = REPO if path is None else folder.resolve().name
        writer = Writer(model, tokenizer, int(window), ends)
        return cls(name, writer, template, Prompter(template, tokenizer))

    def tokenize(self, messages: list[Message], count: int) -> list[int]:
        """The prompt for the next message, if it leaves room for `count` more tokens."""
        return self.writer.fitted(self.prompter.tokens(messages), count)


def folder_of(path: Path) -> Path:
    """The hub keeps a model's ONNX files one folder below its tokenizer."""
    if not path.is_file():
        return path
    folder = path.absolute().parent
    return folder if (folder / "tokenizer.json").is_file() else folder.parent


def read_decoder(path: Path, options: dict[str, Any]) -> sr.Model:
    files = [path] if path.is_file() else [*path.glob("*.onnx"), *path.glob("onnx/*.onnx")]
    if not files:
        config, weights = checkpoints.find(REPO, ["config.json", "model.safetensors"], path)
        return sr.Model(llama.build(llama.settings(config), weights), **options)
    usual = [file for name in DECODERS for file in files if file.name == name]
    if not usual and len(files) > 1:
        raise sr.ModelError(f"Name one of these decoders: {', '.join(sorted(map(str, files)))}.")
    return sr.load((usual or files)[0], **options)
