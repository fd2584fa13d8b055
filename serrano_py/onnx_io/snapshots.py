"""One version of a model's files, although another may be deployed while they are read.

The scheme is optimistic: nothing is locked or copied. The links in the model's path are resolved
once, the status of each of its files is noted before anything is read from it, and the load counts
only if the files still have that status at its end.

The model file stays open, so if it holds its own weights, it may be renamed or replaced meanwhile.
Data files are opened for each read, since some exporters write one for each of thousands of
tensors. A deployment replaces them and the model file one after the other, and a load could have
met them halfway. So a model with data files is refused if any of its files has been replaced.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, NamedTuple

from serrano_py.core.errors import ModelError


class _DataFile(NamedTuple):
    path: Path
    status: os.stat_result
    #: The model file's name in the folder where this was found.
    beside: Path


class Snapshot:
    """The model file at `path`, which is open as `file`, and its data files."""

    def __init__(self, path: Path) -> None:
        try:
            if not path.is_file():
                raise ModelError("it is not a file." if path.exists() else "there is no such file.")
            self._link = path.parent.resolve() / path.name
            self._target = self._link.resolve()
            self.file: BinaryIO = self._link.open("rb")
        except OSError as error:
            raise ModelError(f"{error.strerror}.") from None
        self._status = os.fstat(self.file.fileno())
        self._data: dict[str, _DataFile] = {}
        self._refusals: dict[str, str] = {}

    def include(self, locations: Iterable[str]) -> None:
        """Note the data files as they are now. One that is amiss is an error only if it is read."""
        for location in locations:
            try:
                with _reporting(location):
                    self._data[location] = self._find(location)
            except ModelError as error:
                self._refusals[location] = str(error)

    @contextlib.contextmanager
    def data_file(self, location: str) -> Iterator[BinaryIO]:
        """One of those that were included, to read from."""
        if location in self._refusals:
            raise ModelError(self._refusals[location])
        data = self._data[location]
        with _reporting(location), data.path.open("rb") as file:
            yield file
            if not _is_unchanged(data.status, os.fstat(file.fileno())):
                raise _changed(f"its data file {location!r}")

    def verify(self) -> None:
        """Raise unless all that has been read is of one version."""
        now = os.fstat(self.file.fileno())
        if not _is_unchanged(self._status, now, was_moved=not _leads_to(self._target, now)):
            raise _changed("it")
        for location, data in self._data.items():
            if not _leads_to(data.beside, now):
                raise _changed("it")
            with contextlib.suppress(OSError):
                if _is_unchanged(data.status, _status_of(data.beside.parent / location)):
                    continue
            raise _changed(f"its data file {location!r}")

    def _find(self, location: str) -> _DataFile:
        """A model names its own data files, so it must not be able to name any other file."""
        written = PureWindowsPath(os.path.normpath(location))  # either kind of slash divides
        if written.anchor or ".." in written.parts:
            raise ModelError(f"its data file {location!r} is outside the model's folder.")
        # In the hub's cache both the model and its data are links into one folder of blobs.
        models = (self._link, self._target)
        for model in models:
            if os.path.isfile(name := model.parent / location):
                path = name.resolve()
                if not any(path.is_relative_to(each.parent) for each in models):
                    raise ModelError(
                        f"its data file {location!r} is a link to outside the model's folder."
                    )
                return _DataFile(path, _status_of(path), model)
        raise ModelError(f"its data file {location!r} is missing from {self._link.parent}.")


def _is_unchanged(before: os.stat_result, now: os.stat_result, was_moved: bool = False) -> bool:
    """Whether this is the same file, with the same content.

    A copy may keep the size and set the modification time back, but not the change time. That
    also advances when a file gains or loses a name, and then says nothing of the content.
    """
    was_renamed = was_moved or now.st_nlink != before.st_nlink
    return (
        os.path.samestat(before, now)
        and (now.st_size, now.st_mtime_ns) == (before.st_size, before.st_mtime_ns)
        and (was_renamed or now.st_ctime_ns == before.st_ctime_ns)
    )


def _status_of(path: Path) -> os.stat_result:
    """NFS answers `stat` from a cache, which opening the file refreshes."""
    with path.open("rb") as file:
        return os.fstat(file.fileno())


def _leads_to(path: Path, status: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(path.stat(), status)
    return False


def _changed(what: str) -> ModelError:
    return ModelError(f"{what} changed while it was being read: load the model again.")


@contextlib.contextmanager
def _reporting(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read its data file {location!r}: {error.strerror}.") from None
