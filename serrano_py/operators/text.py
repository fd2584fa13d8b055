"""Matching, splitting and normalizing the text in strings, for ONNX files."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Unpack

import numpy as np

from serrano_py.core.assumptions import fits, show
from serrano_py.core.dtypes import BOOL, INT64, STRING, Array
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, Options
from serrano_py.core.settings import one_of
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.strings import check_strings

#: The parts of a pattern in which a `$` is no anchor, which are escapes and classes; and a `$`.
_PARTS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\$", re.DOTALL)
_MULTILINE, _POSIX_CLASS = re.compile(r"\(\?[a-zA-Z]*m"), re.compile(r"\[:\^?[a-z]+:\]")
_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


def _compiled(pattern: str) -> re.Pattern[str]:
    r"""A pattern in RE2's syntax, where \w, \d and \b are ASCII and $ is the very end."""
    ends = ("\\z",) if _MULTILINE.search(pattern) else ("\\z", "$")
    try:
        if _POSIX_CLASS.search(pattern):
            raise re.error("write a class such as [:digit:] as its range")
        return re.compile(_PARTS.sub(lambda m: "\\Z" if m[0] in ends else m[0], pattern), re.ASCII)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"the pattern {pattern!r} is not supported: {error}.") from None


def _padded(rows: list[list[str]], shape: tuple[int, ...], padding: str) -> Array:
    """The `rows` on a new last axis, which is as long as the longest."""
    width = max(map(len, rows), default=0)
    for row in rows:
        row += [padding] * (width - len(row))
    return np.array(rows, STRING).reshape(*shape, width)


class TextOperator(Operator):
    _takes_strings = True


class RegexFullMatchOperator(TextOperator):
    """Whether the `pattern` matches all of each string."""

    def __init__(self, pattern: str, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        if pattern is None:
            raise InputError("needs a pattern.")
        self.pattern, self._regex = pattern, _compiled(pattern)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_strings(x)
        return [TensorSpec(x.dims, BOOL)]

    def forward(self, x: Array) -> list[Array]:
        matches = map(self._regex.fullmatch, x.ravel().tolist())
        return [np.fromiter(map(bool, matches), BOOL, x.size).reshape(x.shape)]


class StringSplitOperator(TextOperator):
    """The pieces of each string on a new last axis, padded with "", and how many there are.

    Without a `delimiter`, any run of spaces parts them. An empty string has no pieces.
    """

    def __init__(
        self, delimiter: str = "", maxsplit: int | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        if maxsplit is not None and maxsplit < 0:
            raise InputError(f"maxsplit cannot be negative, as {maxsplit} is.")
        self.delimiter, self.maxsplit = delimiter, maxsplit

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_strings(x)
        return [TensorSpec((*x.dims, None), STRING), TensorSpec(x.dims, INT64)]

    def forward(self, x: Array) -> list[Array]:
        rows = [*map(self._pieces, x.ravel().tolist())]
        counts = np.array([*map(len, rows)], INT64).reshape(x.shape)
        return [_padded(rows, x.shape, ""), counts]

    def _pieces(self, text: str) -> list[str]:
        text = text if self.delimiter else text.strip(" ")
        if not text or self.maxsplit == 0:
            return [text] if text else []
        if self.delimiter:
            return text.split(self.delimiter, self.maxsplit or -1)
        return re.split(" +", text, maxsplit=self.maxsplit or 0)


class StringNormalizerOperator(TextOperator):
    """A row of strings without its `stopwords`, in one case. If none is left, it holds one ""."""

    def __init__(
        self,
        case_change_action: str = "NONE",
        is_case_sensitive: bool = False,
        locale: str | None = None,
        stopwords: Sequence[str] = (),
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        action = one_of(case_change_action, "case_change_action", "NONE", "LOWER", "UPPER")
        self.case_change_action, self.is_case_sensitive = action, bool(is_case_sensitive)
        self.locale, self.stopwords = locale, tuple(stopwords)
        if (locale or "").lower().startswith(("tr", "az")):
            raise InputError(f"the locale {locale!r} has cases of its own, and is not supported.")
        self._stopwords = frozenset(map(self._compared, self.stopwords))

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_strings(x)
        if x.ndim != 1 and not (x.ndim == 2 and fits(x.dims[0], 1)):
            raise InputError(f"takes one row of strings, not {show(x.dims)}.")
        return [x.with_dims([*x.dims[:-1], None]) if self.stopwords else x]

    def forward(self, x: Array) -> list[Array]:
        texts = x.ravel().tolist()
        if self.stopwords:
            texts = [text for text in texts if self._compared(text) not in self._stopwords] or [""]
        if self.case_change_action != "NONE":
            texts = [self._in_case(text, self.case_change_action == "UPPER") for text in texts]
        return [np.array(texts, STRING).reshape(*x.shape[:-1], len(texts))]

    def _compared(self, text: str) -> str:
        return text if self.is_case_sensitive else self._in_case(text, upper=False)

    def _in_case(self, text: str, upper: bool) -> str:
        """Letter for letter, as in C. Python would make two letters of some, such as "ß"."""
        change = str.upper if upper else str.lower
        if text.isascii():
            return change(text)
        if self.locale in ("C", "POSIX"):
            return "".join(change(c) if c.isascii() else c for c in text)
        return "".join(c if upper and len(change(c)) > 1 else change(c)[0] for c in text)


class TokenizerOperator(TextOperator):
    """The tokens of each string that have `mincharnum` characters or more, on a new last axis.

    They are the matches of `tokenexp`, or else what lies between matches of the `separators`. With
    `mark`, a token for the start of the text comes before them, and one for its end after.
    """

    def __init__(
        self,
        mark: bool,
        mincharnum: int,
        pad_value: str,
        separators: Sequence[str] = (),
        tokenexp: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.mark, self.mincharnum, self.pad_value = bool(mark), mincharnum, pad_value
        self.separators, self.tokenexp = tuple(separators), tokenexp
        if bool(self.separators) == bool(tokenexp):
            raise InputError("needs either separators or a tokenexp.")
        self._is_by_character = tokenexp == "." or self.separators == ("",)
        if mincharnum < 1 or (self._is_by_character and mincharnum > 1):
            raise InputError(f"its tokens cannot have the mincharnum {mincharnum}.")
        self._patterns = [*map(_compiled, [tokenexp] if tokenexp else self.separators)]

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_strings(x)
        return [TensorSpec((*x.dims, None), STRING)]

    def forward(self, x: Array) -> list[Array]:
        rows = [*map(self._tokens, x.ravel().tolist())]
        if self.mark and any(rows):
            rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
        return [_padded(rows, x.shape, self.pad_value)]

    def _tokens(self, text: str) -> list[str]:
        if self._is_by_character:
            return list(text)
        if self.tokenexp:
            (regex,) = self._patterns
            tokens = [m[0] for m in regex.finditer(text)] if regex.groups else regex.findall(text)
        else:
            tokens = [text]
            for regex in self._patterns:  # `split` puts what the groups matched between the pieces
                tokens = [x for each in tokens for x in regex.split(each)[:: regex.groups + 1]]
        return [token for token in tokens if len(token) >= self.mincharnum]
