"""Writing a file as `open(path, "wb")` would leave it, except that a failure leaves the old one."""

import contextlib
import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from serrano_py.core.host import flush_to_disk, rename_over


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file whose content becomes that of `path` only if the block ends without error.

    A pipe or a device has no content to keep, and is written as the block goes.
    """
    if os.path.exists(path) or os.path.lexists(os.path.realpath(path)):  # the latter in a cycle
        # Opening it, without emptying it, leaves each refusal and its message to the system.
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC)) as old:
            if not os.path.isfile(path):
                yield old
                return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if (file := _stand_in(draft, path)) is None:
            with tempfile.TemporaryFile() as spare:
                yield spare
                _overwrite(path, spare)
            return
        with file:
            yield file
            flush_to_disk(file)
        _rename(draft, target)
    except OSError as error:
        error.filename = os.fspath(path) if error.filename == str(draft) else error.filename
        raise
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def create_like(path: Path, original: str | os.PathLike[str]) -> IO[bytes]:
    """A new file, with the permissions of `original` if that exists, and its owner if allowed."""
    if not os.path.exists(original):
        return path.open("xb")
    # Whoever opened it before it had its permissions could go on reading it afterwards.
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    if (owner := _owner(original)) != _owner(path):
        with contextlib.suppress(OSError):
            os.chown(path, *owner)
    with contextlib.suppress(OSError):  # some file systems have no permissions
        shutil.copystat(original, path)  # with its access control list
    return file


def _stand_in(draft: Path, path: str | os.PathLike[str]) -> IO[bytes] | None:
    """A file to rename over `path`. None if that can be written, but none like it can be made."""
    if not os.path.exists(path):
        return create_like(draft, path)
    if os.path.exists(os.path.realpath(path)):  # a file that is only open has no name
        with contextlib.suppress(PermissionError):
            file = create_like(draft, path)
            if _owner(draft) == _owner(path):
                return file
            file.close()
    return None


def _rename(draft: Path, target: Path) -> None:
    try:
        rename_over(draft, target)
    except OSError as error:
        if error.errno != errno.EBUSY:  # as a file is that is mounted into a container
            raise
        with draft.open("rb") as content:
            _overwrite(target, content)


def _overwrite(path: str | os.PathLike[str], content: IO[bytes]) -> None:
    content.seek(0)
    with open(path, "wb") as file:
        shutil.copyfileobj(content, file)


def _owner(path: str | os.PathLike[str]) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_uid, status.st_gid
