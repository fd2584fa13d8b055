"""Matching, splitting and normalizing the text in strings, for ONNX files."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Unpack

import numpy as np

from serrano_py.core.assumptions import fits, show
from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.dtypes import BOOL, INT64, STRING, Array
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, Options
from serrano_py.core.settings import one_of
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.ngrams import TfIdfVectorizerOperator
from serrano_py.operators.patterns import compiled
from serrano_py.operators.strings import StringLookupOperator, check_strings

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


def _padded(rows: list[list[str]], shape: tuple[int, ...], padding: str) -> Array:
    """The `rows` on a new last axis, which is as long as the longest."""
    width = max(map(len, rows), default=0)
    for row in rows:
        row += [padding] * (width - len(row))
    return np.array(rows, STRING).reshape(*shape, width)


class TextOperator(Operator):
    """Its time depends on the length of the text, which no plan knows, so it is never quick."""

    _takes_strings = True


class RegexFullMatchOperator(TextOperator):
    """Whether the `pattern` matches all of each string."""

    def __init__(self, pattern: str, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        if pattern is None:
            raise InputError("needs a pattern.")
        self.pattern, self._regex = pattern, compiled(pattern)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_strings(x)
        return [TensorSpec(x.dims, BOOL)]

    def forward(self, x: Array) -> list[Array]:
        return [np.fromiter(map(self._matches, x.ravel().tolist()), BOOL).reshape(x.shape)]

    def _matches(self, text: str) -> bool:
        check_cancelled()
        return self._regex.fullmatch(text) is not None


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
        if self.locale in ("C", "POSIX"):
            return (text.encode().upper() if upper else text.encode().lower()).decode()
        changed = change(text)
        if len(changed) == len(text) and "Σ" not in text:  # which Python lowers by its place
            return changed
        return "".join(c if upper and len(change(c)) > 1 else change(c)[0] for c in text)


class TokenizerOperator(TextOperator):
    """The tokens of each string that have `mincharnum` characters or more, on a new last axis.

    They are the matches of `tokenexp`, or else what lies between matches of the `separators`. With
    `mark`, a token for the start of the text comes before them, and one for its end after.

    A separator that matches the empty string splits there. ONNX Runtime drops the next character
    too.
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
        self._patterns = [*map(compiled, [tokenexp] if tokenexp else self.separators)]

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_strings(x)
        return [TensorSpec((*x.dims, None), STRING)]

    def forward(self, x: Array) -> list[Array]:
        return [_padded(self.tokens_of(x), x.shape, self.pad_value)]

    def tokens_of(self, x: Array) -> list[list[str]]:
        """A row for each string, without padding."""
        rows = [*map(self._tokens, x.ravel().tolist())]
        if self.mark and any(rows):
            return [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
        return rows

    def _tokens(self, text: str) -> list[str]:
        check_cancelled()
        if self._is_by_character:
            return list(text)
        if self.tokenexp:
            tokens = self._patterns[0].findall(text)
        else:
            tokens = [text]
            for separator in self._patterns:
                tokens = [piece for token in tokens for piece in separator.split(token)]
        least = self.mincharnum
        return [*filter(None, tokens)] if least == 1 else [x for x in tokens if len(x) >= least]


class TextVectorizerOperator(TextOperator):
    """`counter(lookup(tokenizer(x)))` for a vector of texts, as in scikit-learn's vectorizers.

    In one step the tokens never become an array of strings, and no shape depends on their number,
    so a model keeps one plan and can have a shortcut.
    """

    _is_read_from_its_parts = True

    def __init__(
        self,
        tokenizer: TokenizerOperator,
        lookup: StringLookupOperator,
        counter: TfIdfVectorizerOperator,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.tokenizer, self.lookup, self.counter = tokenizer, lookup, counter
        (self._padding,) = lookup.values_of([tokenizer.pad_value])

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        (tokens,) = self.tokenizer.infer(x)
        return self.counter.infer(TensorSpec(tokens.dims, INT64))

    def forward(self, x: Array) -> list[Array]:
        rows = self.tokenizer.tokens_of(x)
        numbers = self.lookup.values_of(itertools.chain.from_iterable(rows))
        if len(rows) == 1:
            return self.counter.forward(numbers[None])
        lengths = np.array([*map(len, rows)], INT64)
        is_token = np.arange(lengths.max(initial=0)) < lengths[:, None]
        padded = np.full(is_token.shape, self._padding)
        padded[is_token] = numbers
        return self.counter.forward(padded)
