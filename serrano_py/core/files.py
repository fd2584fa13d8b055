"""Replacing a file atomically: the result is as after `open(path, "wb")`, or else the old file.

The content goes into a draft, which is then renamed over the file. Where no rename can do that (a
mount point, a read-only folder, another user's file), the finished draft is copied over the file
(`overwriting.py`).
"""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias

from serrano_py.core.drafts import Draft, is_draft, new_draft, sweep
from serrano_py.core.host import flush_to_disk, rename_over
from serrano_py.core.overwriting import discard_backup, overwrite

StrPath: TypeAlias = str | os.PathLike[str]

#: A draft that takes another file's permissions is private until then: whoever had opened it
#: before could go on reading it afterwards.
_PRIVATE, _AS_OPEN_GIVES = 0o600, 0o666
_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)


@contextlib.contextmanager
def replacing(path: StrPath, like: Path | None = None) -> Iterator[IO[bytes]]:
    """A file whose content becomes that of `path` only if the block ends without error.

    A new file gets the permissions of `like`, and its owner if that is allowed. A pipe or a device
    has no content to keep, and is written as the block goes.
    """
    target = Path(os.path.realpath(path))
    with naming(path):
        # A cycle of links fails only the first test.
        if not os.path.exists(path) and not os.path.lexists(target):
            with _creating(target, like) as file:
                yield file
            return
        # Opening it, without emptying it, leaves each refusal and its message to the system.
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC)) as old:
            if not os.path.isfile(path):
                yield old
                return
        with _updating(path, target) as file:
            yield file


@contextlib.contextmanager
def naming(path: StrPath) -> Iterator[None]:
    """Make an `OSError` name `path`, if it names no file or only a draft."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or is_draft(str(error.filename))):
            error.filename = os.fspath(path)
            del error.filename2
        raise


@contextlib.contextmanager
def _creating(target: Path, like: Path | None) -> Iterator[IO[bytes]]:
    sweep(target.parent)
    with new_draft(target.parent, _AS_OPEN_GIVES if like is None else _PRIVATE) as draft:
        if like is not None:
            _copy_owner(like, draft.path)
            _copy_permissions(like, draft.path)
        yield draft.file
        _finish(draft)
        rename_over(draft.path, target)
    discard_backup(target)


@contextlib.contextmanager
def _updating(path: StrPath, target: Path) -> Iterator[IO[bytes]]:
    has_name = target.exists()  # a file that is only open, as /dev/fd/3 may be, has none
    with _draft_in_or_elsewhere(target.parent if has_name else None) as draft:
        is_beside = has_name and draft.path.parent == target.parent
        if can_stand_in := is_beside and _copy_owner(target, draft.path):
            _copy_permissions(target, draft.path)
        yield draft.file
        _finish(draft)
        if not (can_stand_in and _rename_unless_mounted(draft.path, target)):
            overwrite(Path(path), draft.path)
    discard_backup(target)


@contextlib.contextmanager
def _draft_in_or_elsewhere(folder: Path | None) -> Iterator[Draft]:
    """A private draft in `folder`, or in the temporary folder if that cannot be written."""
    with contextlib.ExitStack() as stack:

        def draft_in(directory: Path) -> Draft:
            sweep(directory)
            return stack.enter_context(new_draft(directory, _PRIVATE))

        try:
            draft = draft_in(folder or Path(tempfile.gettempdir()))
        except OSError as error:
            if error.errno not in _NOT_WRITABLE:
                raise
            draft = draft_in(Path(tempfile.gettempdir()))
        yield draft


def _copy_owner(original: Path, draft: Path) -> bool:
    """Give `draft` the owner of `original`. Returns whether that was allowed."""

    def owner_of(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_uid, status.st_gid

    if (owner := owner_of(original)) != owner_of(draft):
        with contextlib.suppress(OSError):
            os.chown(draft, *owner)
    return owner == owner_of(draft)


def _copy_permissions(original: Path, draft: Path) -> None:
    with contextlib.suppress(OSError):  # some file systems have no permissions
        shutil.copystat(original, draft)  # with its access control list


def _finish(draft: Draft) -> None:
    flush_to_disk(draft.file)
    draft.file.close()  # Windows renames no file that is open


def _rename_unless_mounted(draft: Path, target: Path) -> bool:
    try:
        rename_over(draft, target)
    except OSError as error:
        if error.errno != errno.EBUSY:  # EBUSY: the file is a mount point, as in a container
            raise
        return False
    return True
