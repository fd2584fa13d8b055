"""`serrano cache`."""

from __future__ import annotations

import argparse
import os

from serrano_py.core.host import is_private
from serrano_py.core.text import printable
from serrano_py.jit import cache as kernels


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove them all")


def cache(options: argparse.Namespace) -> None:
    """Show where compiled kernels are kept, and how many there are."""
    if (folder := kernels.folder()) is None:
        print("The kernel cache is off. Set SERRANO_CACHE_DIR to a folder to turn it on.")
        return
    if options.clear:
        kernels.trim(0)
    sizes = [status.st_size for status in kernels.entries().values()]
    used, most = sum(sizes) / 2**20, kernels.MOST_BYTES >> 20
    print(f"{printable(str(folder))}: {len(sizes):,} kernels, {used:.1f} of {most} MiB")
    if folder.exists() and not is_private(folder.stat()):
        print("It is not used, since others can write to it.")
    elif folder.exists() and not os.access(folder, os.W_OK):
        print("Nothing is added to it, since it cannot be written.")
