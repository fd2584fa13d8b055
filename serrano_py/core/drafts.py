"""Hidden files that hold work in progress, and that do not pile up when their writers are killed.

A writer holds a lock on its draft, which the system releases if the process dies. So a draft that
can be locked has been abandoned, and the next writer in that folder may remove it.
"""

import contextlib
import glob
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from serrano_py.core.host import is_abandoned, marked_in_use, remove_open_file

_NAME = re.compile(r"\.serrano-[0-9a-f]{16}\.\w+")


class Draft(NamedTuple):
    path: Path
    #: Open for reading and writing. The draft stays ours if this is closed, to be renamed.
    file: IO[bytes]


@contextlib.contextmanager
def new_draft(folder: Path, mode: int, kind: str = "partial") -> Iterator[Draft]:
    """An empty file with the permissions `mode`, which the block may rename, and else removes."""
    while True:
        path = folder / f".serrano-{secrets.token_hex(8)}.{kind}"
        try:
            with (
                open(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file,
                marked_in_use(file),
            ):
                if path.exists():  # or another writer removed it just before it was locked
                    yield Draft(path, file)
                    return
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


def is_draft(path: str) -> bool:
    return bool(_NAME.fullmatch(os.path.basename(path)))


def sweep(
    folder: Path, kind: str = "partial", read: Callable[[IO[bytes]], object] | None = None
) -> None:
    """Remove the abandoned drafts of a kind, as far as that is allowed. `read` sees each first."""
    for name in glob.glob(f".serrano-*.{kind}", root_dir=folder):
        path = folder / name
        with contextlib.suppress(OSError):
            if not is_draft(name) or not path.is_file():
                continue
            with path.open("rb") as file:
                if not is_abandoned(file):
                    continue
                if read is not None:
                    read(file)
                # Under the lock, so that a writer who is about to lock it finds it gone.
                remove_open_file(path, file)
