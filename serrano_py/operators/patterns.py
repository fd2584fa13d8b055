r"""Regular expressions with RE2's syntax and meaning, which are ONNX's.

Python's `re` backtracks, and holds the GIL meanwhile, so a pattern such as `(a+)+b` could stop the
whole process for good. RE2 cannot take exponential time, but its binding is an optional dependency,
and is 50 times as slow at finding short tokens. So `re` runs the *simple* patterns, which include
those that scikit-learn's vectorizers are exported with, and RE2 runs all others.

A simple pattern is a fixed number of characters, the last of which may have a `+`, with a `\b` at
both ends or at neither. `re` matches one in linear time, and its first match is also the longest.
(With a `\b` at the end only, `a+\b` would try each start in "aaaa1", and go to the end from each.)
"""

import importlib
import re
from typing import cast

from serrano_py.core.errors import InputError

_ESCAPE = r"\\[wdtnr!-/:-@\[-`{-~]"
_MEMBER = rf"(?:[^\\\[\]&|~-](?:-[^\\\[\]&|~-])?|{_ESCAPE})"
_CHARACTER = rf"\[\^?+{_MEMBER}++-?\]|{_ESCAPE}|\\[sS]|[^\\\[\](){{}}|*+?^$]"
_RUN = rf"(?:{_CHARACTER}){{1,16}}+\+?"
_SIMPLE = re.compile(rf"{_RUN}|\\b{_RUN}\\b")
#: Python's `\s` has the vertical tab too.
_SPACES = {r"\s": r"[\t\n\f\r ]", r"\S": r"[^\t\n\f\r ]"}


def compiled(pattern: str) -> re.Pattern[str]:
    """It finds the longest of the leftmost matches, and its groups capture nothing."""
    if _SIMPLE.fullmatch(pattern):
        try:
            return re.compile(re.sub(r"\\.", lambda m: _SPACES.get(m[0], m[0]), pattern), re.ASCII)
        except re.error as error:
            raise _malformed(pattern, str(error)) from None
    try:
        re2 = importlib.import_module("re2")
    except ImportError:
        raise InputError(f"the pattern {pattern!r} needs: pip install 'serrano_py[re2]'") from None
    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = True, True, False
    try:
        return cast("re.Pattern[str]", re2.compile(pattern, options))
    except re2.error as error:
        raise _malformed(pattern, error.args[0].decode(errors="replace")) from None


def _malformed(pattern: str, problem: str) -> InputError:
    return InputError(f"the pattern {pattern!r} is malformed: {problem}.")
