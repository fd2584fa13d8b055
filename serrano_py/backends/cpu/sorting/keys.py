"""Sort keys: signed integers that are in the order of the elements which they stand for.

So one kernel sorts every dtype in either direction, with no thought of NaN. An argsort appends
each element's index to its key. No two keys are then equal, which makes any algorithm stable.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from serrano_py.codegen.builder import Function
from serrano_py.codegen.target import Target
from serrano_py.codegen.values import Operand, Pointer, Value
from serrano_py.core.dtypes import INT32, INT64, DType, is_float
from serrano_py.scalar.numpy_form import highest, lowest

#: A vector of keys, as a vector for each of their words. The first word is the most significant.
Keys: TypeAlias = Sequence[Value]

#: How many indices fit in one word beside a key of 32 bits.
PACKED_INDICES = (1 << 32) - 1


def ordinal_type(dtype: DType) -> DType:
    return INT64 if dtype.itemsize == 8 else INT32


def ordinal(x: Value, descending: bool) -> Value:
    """An integer that is lower if x comes earlier. Zeros are equal, and NaN is the largest."""
    dtype = ordinal_type(x.dtype)
    if x.is_float:
        same_size = np.dtype(f"i{x.dtype.itemsize}")
        bits = x.bits_as(same_size).to(dtype)
        magnitude, infinity = bits & highest(same_size), x.dtype.type(np.inf).view(same_size)
        key = x.fn.select(bits < 0, -magnitude, magnitude)
        key = x.fn.select(magnitude > int(infinity), int(_nan_bits(x.dtype)), key)
    elif x.dtype.kind == "u" and x.dtype.itemsize == dtype.itemsize:
        key = x.to(dtype) ^ lowest(dtype)
    else:
        key = x.to(dtype)
    return ~key if descending else key


def element(key: Value, dtype: DType, descending: bool) -> Value:
    """The inverse of `ordinal`, but that every zero is +0 and every NaN is NumPy's."""
    key = ~key if descending else key
    if is_float(dtype):
        same_size = np.dtype(f"i{dtype.itemsize}")
        bits = key.fn.select(key < 0, -key | lowest(same_size), key)
        return bits.to(same_size).bits_as(dtype)
    is_offset = dtype.kind == "u" and dtype.itemsize == key.dtype.itemsize
    return (key ^ lowest(key.dtype) if is_offset else key).to(dtype)


def _nan_bits(dtype: DType) -> np.generic:
    bits: np.generic = dtype.type(np.nan).view(f"i{dtype.itemsize}")
    return bits


@dataclass(frozen=True)
class KeyType:
    """Keys of so many `words`. It is all that the routines which only order keys know of them."""

    word: DType
    words: int

    @property
    def nbytes(self) -> int:
        return self.words * self.word.itemsize

    def lanes(self, target: Target) -> int:
        return target.lanes(self.word)

    def block(self, target: Target) -> int:
        """How many keys a network sorts at once. Two blocks fill half of the registers."""
        return self.lanes(target) * target.vector_registers // (4 * self.words)

    def padding(self, fn: Function) -> Keys:
        """Keys that no other comes after."""
        return [fn.constant(highest(self.word), self.word, self.lanes(fn.target))] * self.words


@dataclass(frozen=True)
class Encoding:
    """How the elements of one sort become keys, and its keys become results."""

    dtype: DType
    descending: bool
    gives_indices: bool
    key_type: KeyType

    @staticmethod
    def of(dtype: DType, descending: bool, gives_indices: bool, indices_pack: bool) -> Encoding:
        key_type = KeyType(ordinal_type(dtype), 1)
        if gives_indices:
            key_type = KeyType(INT64, 1 if key_type.word == INT32 and indices_pack else 2)
        return Encoding(dtype, descending, gives_indices, key_type)

    @property
    def is_lossy(self) -> bool:
        """Whether a result may lack the sign of its zero, or the bits of its NaN."""
        return is_float(self.dtype) and not self.gives_indices

    def loses(self, x: Value) -> Value:
        """Which of these floats would not come back from their keys."""
        bits = x.bits_as(np.dtype(f"i{x.dtype.itemsize}"))
        is_negative_zero: Value = bits == lowest(bits.dtype)
        return is_negative_zero | ((x != x) & (bits != _nan_bits(x.dtype)))

    def keys(self, x: Value, indices: Value) -> Keys:
        first = ordinal(x, self.descending).to(self.key_type.word)
        if not self.gives_indices:
            return [first]
        return [first << 32 | indices] if self.key_type.words == 1 else [first, indices]

    def results(self, keys: Keys) -> Value:
        if not self.gives_indices:
            return element(keys[0], self.dtype, self.descending)
        return keys[0] & PACKED_INDICES if self.key_type.words == 1 else keys[1]


def in_order(a: Keys, b: Keys) -> tuple[Keys, Keys]:
    """The lower and the higher key in each lane."""
    if len(a) == 1:
        return [a[0].intrinsic("smin", b[0])], [a[0].intrinsic("smax", b[0])]
    is_kept = precedes(a, b)
    return chosen(is_kept, a, b), chosen(is_kept, b, a)


def precedes(a: Keys, b: Keys) -> Value:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def chosen(condition: Value, a: Keys, b: Keys) -> Keys:
    return [condition.fn.select(condition, *words) for words in zip(a, b, strict=True)]


@dataclass(frozen=True)
class KeyArray:
    """Keys in memory. Each of their words is `pitch` after the one before."""

    start: Pointer
    pitch: Value
    key_type: KeyType

    def __add__(self, offset: Operand) -> KeyArray:
        return KeyArray(self.start + offset, self.pitch, self.key_type)

    def load(self, lanes: int = 1) -> Keys:
        return [word.load(lanes) for word in self._words]

    def store(self, keys: Keys) -> None:
        for word, value in zip(self._words, keys, strict=True):
            word.store(value)

    def copy_from(self, source: KeyArray, count: Operand) -> None:
        for word, read in zip(self._words, source._words, strict=True):
            word.copy_from(read, count)

    @property
    def _words(self) -> list[Pointer]:
        return [self.start + self.pitch * word for word in range(self.key_type.words)]
