"""Counting the n-grams in sequences of integer tokens.

The pool of n-grams is a trie. All positions of the input go down it together, a level at a time,
and those that leave it are dropped.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
        if len(set(pool)) < (count := len(pool)):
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
        self._tokens = np.unique(self.pool_int64s)
        self._levels = _trie(pool, self._tokens)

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
        y = np.zeros((*x.shape[:-1], self._width), FLOAT32)
        for starts, numbers in self._matches(x):
            targets = starts // x.shape[-1] * self._width + self._columns[numbers]
            if self.mode == "IDF":
                y.reshape(-1)[targets] = self._weights[numbers]
            else:
                np.add.at(y.reshape(-1), targets, self._weights[numbers])
        return [y]

    def _matches(self, x: Array) -> Iterator[tuple[Array, Array]]:
        """Where in the flattened `x` some n-grams start, and their numbers in the pool."""
        tokens, length = _positions(self._tokens, x.ravel()), x.shape[-1]
        known = np.flatnonzero(tokens >= 0)
        for step in range(1, min(self.max_skip_count + 1, length) + 1):
            check_cancelled()
            starts, nodes = known, tokens[known]
            for depth, (edges, numbers) in enumerate(self._levels[: self.max_gram_length]):
                if depth:
                    following = tokens.take(starts + depth * step, mode="clip")
                    nodes = _positions(edges, nodes * len(self._tokens) + following)
                    is_within = starts % length + depth * step < length
                    goes_on = is_within & (following >= 0) & (nodes >= 0)
                    starts, nodes = starts[goes_on], nodes[goes_on]
                if depth + 1 >= self.min_gram_length and (depth or step == 1):
                    is_whole = (found := numbers[nodes]) >= 0
                    yield starts[is_whole], found[is_whole]


def _trie(pool: list[Gram], tokens: Array) -> list[tuple[Array, Array]]:
    """For each depth, its sorted edges, and for each the n-gram that ends there, or -1.

    An edge is `parent * len(tokens) + token`, and the node that it leads to is its position. At
    depth 0 the nodes are all the tokens.
    """
    lengths, levels = np.array([*map(len, pool)]), []
    nodes = np.zeros(len(pool), INT64)
    for depth in range(lengths.max()):
        longer = np.flatnonzero(lengths > depth)
        own = nodes[longer] * len(tokens) + tokens.searchsorted([pool[i][depth] for i in longer])
        edges = np.unique(own) if depth else np.arange(len(tokens))
        nodes[longer] = edges.searchsorted(own)
        numbers, ending = np.full(len(edges), -1), np.flatnonzero(lengths == depth + 1)
        numbers[nodes[ending]] = ending
        levels.append((edges, numbers))
    return levels


def _positions(ascending: Array, sought: Array) -> Array:
    """The position of each of `sought`, or -1."""
    if ascending[0] == 0 and ascending[-1] == len(ascending) - 1:  # each is its own position
        return np.where((sought >= 0) & (sought < len(ascending)), sought, np.int64(-1))
    found = ascending.searchsorted(sought)
    return np.where(ascending.take(found, mode="clip") == sought, found, -1)
