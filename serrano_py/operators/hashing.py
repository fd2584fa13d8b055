"""Austin Appleby's MurmurHash3 of 32 bits, with which scikit-learn's `FeatureHasher` is exported.

A key's bytes are read as little-endian words. Each word is scrambled and mixed into the state, and
a last, incomplete one is only scrambled. The length goes in at the end, and shifts and products
then spread each bit over the whole result. All keys take these steps together, a word at a time.
"""

from __future__ import annotations

from typing import Unpack

import numpy as np

from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.dtypes import INT32, INT64, Array, is_string
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, Options
from serrano_py.core.specs import TensorSpec


class MurmurHash3Operator(Operator):
    """The hash of each string's UTF-8, or number's bytes: uint32 if `positive`, else int32."""

    _takes_strings = True

    def __init__(self, seed: int, positive: bool, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.seed, self.positive = seed, bool(positive)
        self._dtype = np.dtype(np.uint32) if positive else INT32

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if not (is_string(x.dtype) or (x.dtype.kind in "iuf" and x.dtype.itemsize >= 4)):
            raise InputError(f"takes strings, or numbers of 32 or 64 bits, not {x}.")
        return [TensorSpec(x.dims, self._dtype)]

    def forward(self, x: Array) -> list[Array]:
        if is_string(x.dtype):
            keys = [text.encode() for text in x.ravel().tolist()]
        else:
            keys = [number.tobytes() for number in x.flat]
        return [_hashes(keys, self.seed).view(self._dtype).reshape(x.shape)]


def _hashes(keys: list[bytes], seed: int) -> Array:
    # Zeros complete each key's last word, which is a word of its own if the key needs none.
    lengths = np.fromiter(map(len, keys), INT64, len(keys))
    words = np.frombuffer(b"".join([key + bytes(4 - len(key) % 4) for key in keys]), "<u4")
    words = _rotated(words * 0xCC9E2D51, 15) * 0x1B873593
    counts = lengths // 4
    lasts = (counts + 1).cumsum() - 1

    state, unfinished = np.full(len(keys), seed % 2**32, np.uint32), np.arange(len(keys))
    for position in range(counts.max(initial=0)):
        check_cancelled()
        unfinished = unfinished[counts[unfinished] > position]
        word = words[lasts[unfinished] - counts[unfinished] + position]
        state[unfinished] = _rotated(state[unfinished] ^ word, 13) * 5 + 0xE6546B64
    state ^= words[lasts] ^ lengths.astype(np.uint32)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        state = (state ^ state >> shift) * factor
    return state


def _rotated(words: Array, bits: int) -> Array:
    return words << bits | words >> 32 - bits
