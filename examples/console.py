"""What the examples do alike at the command line: read text, show it, and end."""

import argparse
import asyncio
import contextlib
import errno
import os
import sys
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any
from unicodedata import category

import serrano_py as sr

BROKEN_PIPE = errno.EINVAL if sys.platform == "win32" else errno.EPIPE


def run(main: Coroutine[Any, Any, None]) -> None:
    """Run `main`, which Ctrl-C cancels."""
    with tidy_exit():
        asyncio.run(main)


@contextlib.contextmanager
def tidy_exit() -> Iterator[None]:
    """What the user can put right ends the program with one line, and Ctrl-C with none."""
    sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(130)
    except (sr.SerranoError, OSError) as error:
        if isinstance(error, OSError) and error.errno == BROKEN_PIPE and not error.filename:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)  # the reader, such as `head`, has seen enough
        sys.exit(f"error: {one_line(str(error))}")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise sr.InputError(f"{path} is not UTF-8 text: save it as UTF-8.") from error


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot drive the terminal."""
    return "".join(
        c if c in "\n\t" or category(c) not in ("Cc", "Cs") else ascii(c)[1:-1] for c in text
    )


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def text(argument: str) -> str:
    """An argument type that refuses the undecodable bytes which Python lets through."""
    argument.encode()
    return argument


def positive(argument: str) -> int:
    """An argument type for counts."""
    if not argument.isdecimal() or int(argument) < 1:
        raise argparse.ArgumentTypeError(f"{argument!r} is not a positive whole number")
    return int(argument)


def picture(argument: str) -> Path:
    """An argument type for the name of a plot."""
    if Path(argument).suffix not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError("a picture is a .png, an .svg or a .pdf file")
    return Path(argument)
