"""The life of the data files that saves write beside large models.

Each save picks a new name, so that the old model keeps its own data until it is replaced. A data
file is removed only when a save has reason to think it unused, and no model in its folder names it.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from serrano_py.core.drafts import new_draft, sweep
from serrano_py.core.errors import ModelError
from serrano_py.core.overwriting import backup_of
from serrano_py.onnx_io.files import data_files_of

_DATA_FILE = re.compile(r"[^/\\]+\.[0-9a-f]{8}\.data")
_JOURNAL = "journal"


@contextlib.contextmanager
def renewing_data(model: Path, needs_data: bool) -> Iterator[Path]:
    """Yield a new data file's path to a block that replaces `model`, then remove the unused one.

    That is the old data if the block succeeds, and the new if it fails. In case the process is
    killed, a journal lists both for the next save in the folder.
    """
    folder = model.parent
    _clear_up_after_killed_saves(folder)
    old = _named_by(backup_of(model) or model)
    new = f"{model.name}.{secrets.token_hex(4)}.data"
    with contextlib.ExitStack() as stack:
        if needs_data:
            journal = stack.enter_context(new_draft(folder, 0o600, _JOURNAL)).file
            journal.write(json.dumps([new, *old]).encode())
            journal.flush()
        try:
            yield folder / new
        except BaseException:
            # An interruption may follow the replacement.
            if needs_data and new in _named_by(model):
                _remove_unless_named(old, folder)
            elif os.path.exists(folder / new):
                (folder / new).unlink()
            raise
        _remove_unless_named(old, folder)


def _clear_up_after_killed_saves(folder: Path) -> None:
    def settle(journal: IO[bytes]) -> None:
        with contextlib.suppress(ValueError):  # it was cut short, before any data was written
            _remove_unless_named(set(filter(_DATA_FILE.fullmatch, json.load(journal))), folder)

    sweep(folder)  # first, since the draft of a model names its data
    sweep(folder, _JOURNAL, settle)


def _named_by(path: Path) -> set[str]:
    """The data files of our saves that the model at `path` names. The file may be no model."""
    with contextlib.suppress(ModelError, OSError):
        if path.is_file():  # opening a pipe would wait for its writer
            return set(filter(_DATA_FILE.fullmatch, map(os.path.normpath, data_files_of(path))))
    return set()


def _remove_unless_named(unused: set[str], folder: Path) -> None:
    """Remove these data files, unless another file in the folder, such as a copy, names them."""
    if not unused:
        return
    with contextlib.suppress(OSError):  # in doubt the data stays
        for other in filter(Path.is_file, folder.iterdir()):
            if not os.access(other, os.R_OK):
                return
            unused = unused - _named_by(other)
        for name in unused:
            (folder / name).unlink(missing_ok=True)
