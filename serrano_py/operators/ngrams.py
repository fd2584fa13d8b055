"""Counting the n-grams in sequences of integer tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Unpack

import numpy as np

from serrano_py.core.assumptions import show
from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.dtypes import FLOAT32, INT64, Array
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, Options
from serrano_py.core.settings import one_of
from serrano_py.core.specs import TensorSpec

Gram = tuple[int, ...]


class TfIdfVectorizerOperator(Operator):
    """For each sequence, how often (or whether) each n-gram of a pool is in it, times a weight."""

    def __init__(
        self,
        mode: str,
        min_gram_length: int,
        max_gram_length: int,
        max_skip_count: int,
        pool_int64s: Sequence[int] | None,
        ngram_counts: Sequence[int],
        ngram_indexes: Sequence[int],
        weights: Sequence[float] | None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.mode = one_of(mode, "mode", "TF", "IDF", "TFIDF")
        self.min_gram_length, self.max_gram_length = min_gram_length, max_gram_length
        self.max_skip_count, self.weights = max_skip_count, tuple(weights or ())
        self.pool_int64s, self.ngram_counts = tuple(pool_int64s or ()), tuple(ngram_counts)
        self.ngram_indexes = tuple(ngram_indexes)
        if not self.pool_int64s:
            raise InputError("needs a pool of n-grams.")
        if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
            raise InputError("the lengths of n-grams start from 1, and their skips from 0.")
        pool = list(self._pool())
        count, self._numbers = len(pool), {gram: number for number, gram in enumerate(pool)}
        if len(self._numbers) < count:
            raise InputError("its pool holds an n-gram twice.")
        if len(ngram_indexes) != count or len(self.weights) not in (0, count):
            raise InputError(
                f"each of the {count} n-grams needs one index, and one weight or none."
            )
        if min(ngram_indexes, default=-1) < 0:
            raise InputError("needs ngram_indexes, none of them negative.")
        self._columns, self._width = np.array(ngram_indexes, INT64), max(ngram_indexes) + 1
        is_weighted = self.weights and mode != "TF"
        self._weights = np.array(self.weights if is_weighted else [1] * count, FLOAT32)

    def _pool(self) -> Iterator[Gram]:
        ends = (*self.ngram_counts[1:], len(self.pool_int64s))
        for n, (start, end) in enumerate(zip(self.ngram_counts, ends, strict=False), 1):
            if not 0 <= start <= end <= len(self.pool_int64s) or (end - start) % n:
                raise InputError(f"the pool from {start} to {end} does not hold {n}-grams.")
            yield from (self.pool_int64s[i : i + n] for i in range(start, end, n))

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if x.ndim not in (1, 2) or x.dtype.kind != "i":
            raise InputError(f"takes integers of rank 1 or 2, not {x.dtype} {show(x.dims)}.")
        return [TensorSpec([*x.dims[:-1], self._width], FLOAT32)]

    def forward(self, x: Array) -> list[Array]:
        rows = np.atleast_2d(x).tolist()
        found = [Counter(map(self._numbers.get, self._grams(row))) for row in rows]
        for counter in found:
            del counter[None]
        numbers = np.fromiter(chain.from_iterable(found), INT64)
        counts = np.fromiter(chain.from_iterable(map(Counter.values, found)), FLOAT32)
        scores = self._weights[numbers] * (1 if self.mode == "IDF" else counts)
        y = np.zeros((len(rows), self._width), FLOAT32)
        starts = np.arange(0, y.size, self._width).repeat([*map(len, found)])
        np.add.at(y.reshape(-1), starts + self._columns[numbers], scores)
        return [y if x.ndim == 2 else y[0]]

    def _grams(self, tokens: list[int]) -> Iterator[Gram]:
        for n in range(self.min_gram_length, min(self.max_gram_length, len(self.ngram_counts)) + 1):
            widest = 1 if n == 1 else min(self.max_skip_count + 1, len(tokens))
            for step in range(1, widest + 1):
                check_cancelled()
                yield from zip(*(tokens[i * step :] for i in range(n)), strict=False)
