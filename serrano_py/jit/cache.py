"""Machine code on disk, so that the next process need not compile it again.

An entry is code that this process will run. So it counts only if nobody else could have written it,
and if its checksum, which covers its name too, is right. Any trouble is just a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import tempfile
from pathlib import Path

import platformdirs

from serrano_py.core.host import is_private

MOST_BYTES = 128 << 20
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_WRITES_BETWEEN_TRIMS = 1024
_writes = itertools.count()


def folder() -> Path | None:
    """None if the cache is turned off, or if the user has no home, as in some containers."""
    if (given := os.environ.get("SERRANO_CACHE_DIR")) is not None:
        return Path(os.path.expanduser(given)) if given else None
    try:
        own = platformdirs.user_cache_path("serrano_py", appauthor=False)
    except RuntimeError:
        return None
    return own / "kernels" if own.is_absolute() else None  # older releases leave the "~" in it


def read(key: str) -> bytes | None:
    """`key` is all that decides the code."""
    with contextlib.suppress(OSError):
        if (path := _path_of(key)) is None:
            return None
        with path.open("rb") as file:
            if not is_private(os.fstat(file.fileno())):
                return None
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
        if checksum == _checksum(path, code):
            with contextlib.suppress(OSError):
                os.utime(path)
            return code
    return None


def write(key: str, code: bytes) -> None:
    """A reader sees a whole entry or none, and any two writers have the same to say."""
    with contextlib.suppress(OSError):
        if (path := _path_of(key)) is None:
            return
        handle, draft = tempfile.mkstemp(_SUFFIX, "partial-", path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(path, code) + code)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        if not next(_writes) % _WRITES_BETWEEN_TRIMS:
            trim(MOST_BYTES)


def entries() -> dict[Path, os.stat_result]:
    found, place = {}, folder()
    for path in place.glob(f"*{_SUFFIX}") if place else ():
        with contextlib.suppress(FileNotFoundError):  # another process has just removed it
            found[path] = path.stat()
    return found


def trim(nbytes: int) -> None:
    """Remove all but the entries that were used last and fit in `nbytes`."""
    for path, status in sorted(entries().items(), key=lambda entry: -entry[1].st_mtime_ns):
        if (nbytes := nbytes - max(status.st_size, 1)) < 0:
            path.unlink(missing_ok=True)


def _path_of(key: str) -> Path | None:
    if (place := folder()) is None:
        return None
    if not place.is_dir():
        place.mkdir(0o700, parents=True, exist_ok=True)
    name = hashlib.sha256(key.encode()).hexdigest() + _SUFFIX
    return place / name if is_private(place.stat()) else None


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()
