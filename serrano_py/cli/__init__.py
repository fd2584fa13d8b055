"""The `serrano` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from serrano_py.cli import caching, inspecting, profiling
from serrano_py.core.errors import SerranoError
from serrano_py.core.host import is_broken_pipe
from serrano_py.core.text import printable

_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"serrano: error: {printable(message)} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Carry out a command, and return its exit status."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options.command(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (SerranoError, OSError, ImportError, MemoryError) as error:
        if is_broken_pipe(error):  # the reader, such as `head`, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _PIPE_CLOSED
        print(f"serrano: error: {printable(str(error) or type(error).__name__)}", file=sys.stderr)
        return _FAILED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="serrano", description="Look into an ONNX model, time it, or see to the cache."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command, add_options in (
        ("inspect", inspecting.inspect, inspecting.add_options),
        ("profile", profiling.profile, profiling.add_options),
        ("cache", caching.cache, caching.add_options),
    ):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        if name != "cache":
            subparser.add_argument("model", metavar="MODEL", help="an ONNX file")
        subparser.set_defaults(command=command)
        add_options(subparser)
    return parser
