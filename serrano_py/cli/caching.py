"""`serrano cache`."""

from __future__ import annotations

import argparse
import os
from collections import Counter
from pathlib import Path

from serrano_py.cli.tables import counted
from serrano_py.codegen import cache as kernels
from serrano_py.core.host import why_untrusted
from serrano_py.core.text import printable


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove them all")


def cache(options: argparse.Namespace) -> None:
    """Show where compiled kernels are kept, and how many there are."""
    if (folder := kernels.folder()) is None:
        print("The kernel cache is off. Set SERRANO_CACHE_DIR to a folder to turn it on.")
        return
    if options.clear:
        kernels.trim(0)
    files = kernels.candidates()
    sizes = [status.st_size for path, status in files.items() if kernels.is_entry(path)]
    used, most = sum(sizes) / 2**20, kernels.MOST_BYTES >> 20
    print(f"{printable(str(folder))}: {len(sizes):,} kernels, {used:.1f} of {most} MiB")
    if cause := _why_unusable(folder):
        print(f"It is not used, since {printable(cause)}.")
        return
    causes = (
        why_untrusted(status) if _may(path, os.R_OK) else "this user may not read it"
        for path, status in files.items()
    )
    for cause, count in Counter(filter(None, causes)).items():
        print(f"{counted(count, 'file')} in it cannot be used. The cause for each: {cause}.")
    if os.path.exists(folder) and not _may(folder, os.W_OK):
        print("Nothing is added to it, since it cannot be written.")


def _may(path: Path, mode: int) -> bool:
    return os.access(path, mode, effective_ids=os.access in os.supports_effective_ids)


def _why_unusable(folder: Path) -> str | None:
    nearest = next(filter(os.path.lexists, (folder, *folder.absolute().parents)))
    name = "it" if nearest == folder else str(nearest)
    if not os.path.isdir(nearest):
        return f"{name} is not a folder"
    if nearest == folder and (cause := why_untrusted(folder.stat())):
        return cause
    if not _may(nearest, os.X_OK):
        return f"this user may not enter {name}"
    if nearest != folder and not _may(nearest, os.W_OK):
        return f"it does not exist, and {name} cannot be written"
    return None
