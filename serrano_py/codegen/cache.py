"""Machine code on disk, so that the next process need not compile it again.

An entry is code that this process will run. So it counts only if nobody but this user and root
could have written it, and if its checksum, which covers its name too, is right. Any trouble is just
a miss.

The folder may hold the user's own files too. The checksum is also what tells an entry from those,
so nothing without a right one is ever removed.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import itertools
import os
import stat
from pathlib import Path

import platformdirs

from serrano_py.core.drafts import new_draft, sweep
from serrano_py.core.host import is_superuser, why_untrusted

MOST_BYTES = 128 << 20
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_NAMES = "[0-9a-f]" * 2 * _CHECKSUM_BYTES + _SUFFIX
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
        code, status = _content(path)
        if code is not None and not why_untrusted(status):
            with contextlib.suppress(OSError):
                os.utime(path)
            return code
    return None


def write(key: str, code: bytes) -> None:
    """A reader sees a whole entry or none, and any two writers have the same to say."""
    with contextlib.suppress(OSError):
        if (path := _path_of(key)) is None:
            return
        # Root's entries serve whoever may enter their folder, as in a container's image.
        with new_draft(path.parent, 0o644 if is_superuser() else 0o600) as draft:
            with draft.file:
                draft.file.write(_checksum(path, code) + code)
            draft.path.replace(path)
        if not next(_writes) % _WRITES_BETWEEN_TRIMS:
            trim(MOST_BYTES)


def candidates() -> dict[Path, os.stat_result]:
    """The files that are named as entries are."""
    if (cache := folder()) is None:
        return {}
    found = {}
    for path in map(cache.joinpath, glob.glob(_NAMES, root_dir=cache)):
        with contextlib.suppress(OSError):  # another process may just have removed it
            if stat.S_ISREG((status := path.lstat()).st_mode):
                found[path] = status
    return found


def is_entry(path: Path) -> bool:
    """Whether this is a file that `write` wrote, as far as this user can tell."""
    with contextlib.suppress(OSError):
        return _content(path)[0] is not None
    return False


def trim(nbytes: int) -> None:
    """Remove all but the entries that were used last and fit in `nbytes`."""
    if (cache := folder()) is not None:
        sweep(cache)
    for path, status in sorted(candidates().items(), key=lambda entry: -entry[1].st_mtime_ns):
        if (nbytes := nbytes - status.st_size) < 0 and is_entry(path):
            path.unlink(missing_ok=True)


def _make_folder(cache: Path) -> None:
    """One that root has named is open for others to read. Any other is private."""
    is_shared = is_superuser() and "SERRANO_CACHE_DIR" in os.environ
    cache.mkdir(0o755 if is_shared else 0o700, parents=True, exist_ok=True)


def _path_of(key: str) -> Path | None:
    if (cache := folder()) is None:
        return None
    if not cache.is_dir():
        _make_folder(cache)
    name = hashlib.sha256(key.encode()).hexdigest() + _SUFFIX
    return None if why_untrusted(cache.stat()) else cache / name


def _content(path: Path) -> tuple[bytes | None, os.stat_result]:
    """The code in a file, or None if its checksum is wrong; and the status of that very file."""
    with path.open("rb") as file:
        checksum, code = file.read(_CHECKSUM_BYTES), file.read()
        return code if checksum == _checksum(path, code) else None, os.fstat(file.fileno())


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()
