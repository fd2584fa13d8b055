"""What a folder says of its tokenizer besides `tokenizer.json`, read as Transformers does."""

from pathlib import Path
from typing import Any

import console
import layers
from tokenizers import AddedToken, Tokenizer

import serrano_py as sr

STANDARD = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
FLAGS = ["single_word", "lstrip", "rstrip", "normalized", "special"]


def read_json(path: Path) -> dict[str, Any]:
    return layers.read_config(path) if path.is_file() else {}


def read(folder: Path) -> dict[str, Any]:
    """`special_tokens_map.json` counts only beside an older config, which lists no added tokens."""
    config = read_json(folder / "tokenizer_config.json")
    is_older = "added_tokens_decoder" not in config
    older = read_json(folder / "special_tokens_map.json") if is_older else {}
    # The map overrides the standard tokens, and the config keeps those of the model's own.
    own = {k: v for k, v in config.items() if k not in STANDARD and isinstance(v, str)}
    settings, extras = config | older | own, []
    for each in (config, older):
        extra = each.get("extra_special_tokens") or each.get("additional_special_tokens") or []
        if isinstance(extra, dict):
            settings |= extra
        else:
            extras += extra
    return settings | {"extra_special_tokens": extras}


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The tokens that a template has as variables, such as `bos_token`."""
    tokens = {name: each for name, each in settings.items() if name.endswith("_token")}
    return {name: token.content for name, each in tokens.items() if (token := as_token(each))}


def add_tokens(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """Make `tokenizer` find the tokens that only the settings declare."""
    listed = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda x: int(x[0]))
    tokenizer.add_tokens([as_token({"special": False} | each) for _, each in listed])
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    named = [each for name, each in settings.items() if name.endswith("_token")]
    tokens = filter(None, map(as_token, [*named, *settings["extra_special_tokens"]]))
    tokenizer.add_special_tokens([token for token in tokens if token.content not in known])


def as_token(setting: Any) -> AddedToken | None:
    """A token is a string, or a dictionary with its flags. `add_bos_token` is neither."""
    if isinstance(setting, str):
        return AddedToken(setting, special=True)
    if not isinstance(setting, dict) or "content" not in setting:
        return None
    flags = {"special": True} | {name: setting[name] for name in FLAGS if name in setting}
    return AddedToken(setting["content"], **flags)


def template_source(folder: Path, settings: dict[str, Any]) -> str:
    """The default template. Any file of one takes the place of all those in the settings."""
    files = {"default": folder / "chat_template.jinja"}
    files |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    sources = {name: console.read_text(path) for name, path in files.items() if path.is_file()}
    source = sources or settings.get("chat_template")
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}
    if isinstance(source, dict):
        source = source.get("default")
    if not source:
        raise sr.ModelError(
            f"{folder} has no chat template, in chat_template.jinja or tokenizer_config.json,"
            " or none that is named 'default'."
        )
    return source
