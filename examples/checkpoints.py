"""A model's files, from the Hugging Face hub or from a folder."""

from pathlib import Path

from huggingface_hub import constants, model_info, snapshot_download, try_to_load_from_cache
from tokenizers import Tokenizer

import serrano_py as sr


def find(repo: str, names: list[str], folder: Path | None = None) -> list[Path]:
    """The files `names` of `repo`, or of a folder that is laid out like it or is flat."""
    if folder is None:
        cached = [try_to_load_from_cache(repo, name) for name in names]
        if all(isinstance(path, str) for path in cached):
            return [Path(path) for path in cached]
        folder = _download(repo, names)
    return [_file(folder, name) for name in names]


def read_tokenizer(path: Path) -> Tokenizer:
    """The tokenizer in `path`, without the padding and truncation that the file may ask for.

    A text that spells a special token, such as `[SEP]`, stays text.
    """
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises no narrower class
        raise sr.ModelError(f"{path} is not a tokenizer: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return tokenizer


def _download(repo: str, names: list[str]) -> Path:
    try:
        # The download would wait for ever on a hub that takes the connection and says nothing.
        model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Path(snapshot_download(repo, allow_patterns=names))
    except Exception as error:  # which class depends on the HTTP client of the hub's version
        raise sr.ModelError(
            f"Cannot fetch {repo} from the Hugging Face hub ({type(error).__name__}):"
            f" name a folder that holds {', '.join(names)} instead (see --help)."
        ) from error


def _file(folder: Path, name: str) -> Path:
    for path in (folder / name, folder / Path(name).name):
        if path.is_file():
            return path
    raise sr.ModelError(f"There is no {name} in {folder}.")
