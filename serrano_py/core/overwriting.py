"""Copying a finished draft over a file that no rename can replace, without risking its content.

The old content is first copied to a backup. The file's first byte is then set to zero, and gets its
true value last. Neither ONNX nor JSON may begin with a zero, so no reader takes a mixture of the
two versions for a whole one.

After an error the backup is copied back. A killed process cannot do that, so its backup must stay
and be found again: the name follows from the file's path, and no sweep of drafts removes it. It is
complete whenever the file begins with a zero, and goes only when the file is whole again.
"""

import contextlib
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from serrano_py.core.host import flush_to_disk

_UNFINISHED = b"\0"
_BLOCK = 1 << 20


def overwrite(path: Path, draft: Path) -> None:
    """Give the file at `path` the content of `draft`, leaving a backup in the draft's folder."""
    with (
        open(path, "r+b", buffering=0) as file,  # so that no failed write is tried again later
        draft.open("rb") as new,
    ):
        # If an earlier overwrite was cut short, the file is not worth saving: keep that one's
        # backup.
        if backup_of(path):
            _copy(new, file)
        else:
            _copy_with_backup(new, file, _backup_in(draft.parent, path))


def backup_of(path: Path) -> Path | None:
    """Where the last whole content of `path` is, if an overwrite has been cut short there."""
    with contextlib.suppress(OSError):
        if path.is_file() and _is_unfinished(path):  # opening a pipe would wait for its writer
            return next(filter(Path.is_file, _possible_backups(path)), None)
    return None


def discard_backup(path: Path) -> None:
    """The file is whole, however it was written. Another user's backup may have to stay."""
    with contextlib.suppress(OSError):
        for backup in filter(Path.exists, _possible_backups(path)):
            backup.unlink()


def _is_unfinished(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == _UNFINISHED


def _possible_backups(path: Path) -> Iterator[Path]:
    yield _backup_in(path.resolve().parent, path)
    yield _backup_in(Path(tempfile.gettempdir()), path)


def _backup_in(folder: Path, path: Path) -> Path:
    return folder / f".serrano-{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]}.old"


def _copy_with_backup(new: IO[bytes], file: IO[bytes], backup: Path) -> None:
    backup.unlink(missing_ok=True)  # of a process that was killed while the file was whole
    with open(backup, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as old:
        is_saved = False
        try:
            shutil.copyfileobj(file, old, _BLOCK)
            flush_to_disk(old)
            is_saved = True
            _copy(new, file)
        except BaseException:
            if is_saved:
                _restore(old, file, backup)
            with contextlib.suppress(OSError):
                old.close()  # Windows removes no file that is open
            backup.unlink()
            raise


def _copy(source: IO[bytes], file: IO[bytes]) -> None:
    """The file grows before its old bytes change, so a full disk leaves little to undo."""
    old_size, new_size = file.seek(0, io.SEEK_END), source.seek(0, io.SEEK_END)
    _mark_unfinished(file)
    flush_to_disk(file)
    _copy_range(source, file, max(old_size, 1), new_size)
    flush_to_disk(file)
    _copy_range(source, file, 1, min(old_size, new_size))
    file.truncate(new_size)
    flush_to_disk(file)
    _copy_range(source, file, 0, 1)
    flush_to_disk(file)


def _restore(old: IO[bytes], file: IO[bytes], backup: Path) -> None:
    """Only what differs is written, since a write needs room if the file system copies on write."""
    try:
        size = old.seek(0, io.SEEK_END)
        file.truncate(size)
        for start in range(1, size, _BLOCK):
            if _read_range(old, start, start + _BLOCK) != _read_range(file, start, start + _BLOCK):
                _mark_unfinished(file)  # the copy may have failed after its last byte
                _copy_range(old, file, start, start + _BLOCK)
        if _read_range(old, 0, 1) != _read_range(file, 0, 1):
            _copy_range(old, file, 0, 1)
        flush_to_disk(file)
    except BaseException as error:
        error.add_note(f"The old content could not be put back, and is kept in {str(backup)!r}.")
        raise


def _mark_unfinished(file: IO[bytes]) -> None:
    file.seek(0)
    file.write(_UNFINISHED)


def _read_range(file: IO[bytes], start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _copy_range(source: IO[bytes], file: IO[bytes], start: int, stop: int) -> None:
    """Copy the bytes of `source` from `start` to `stop` to the same offsets in `file`."""
    file.seek(start)
    while start < stop and (block := _read_range(source, start, min(stop, start + _BLOCK))):
        start += file.write(block)  # which may take only a part
