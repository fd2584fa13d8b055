"""How a formula's vectors get at the elements of an operand, whatever its strides."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from serrano_py.backends.cpu.routines import Kernel
from serrano_py.backends.rows import Fixed, is_fixed
from serrano_py.codegen import shuffles
from serrano_py.codegen.values import Pointer, Value


class Cursor(NamedTuple):
    """Where an operand's row begins, its stride `along` the row, and that `across` the lanes."""

    data: Pointer
    along: Any
    across: Any

    def at(self, index: Any) -> Pointer:
        start: Pointer = self.data + index * self.along
        return start

    def load(
        self, index: Any, lanes: int, mask: Value | None = None, offsets: Value | None = None
    ) -> Value:
        """The vector at `index`. Any `offsets` move it: one for all lanes, or one for each."""
        if offsets is not None and offsets.lanes > 1:
            return self.at(index).gather(offsets + offsets.fn.iota(lanes) * self.across, mask)
        start = self.at(index) if offsets is None else self.at(index) + offsets
        return start.load(lanes, mask, self.across)

    def store(self, index: Any, value: Value, mask: Value | None = None) -> None:
        self.at(index).store(value, mask, self.across)


def is_staged(along: Any, across: Any, length: Any) -> bool:
    """Whether an operand with these strides goes through a `Stage`, if each lane has a row."""
    if not is_fixed(along, 1) or any(is_fixed(across, dense) for dense in (-1, 0, 1)):
        return False
    return is_fixed(across, length) if isinstance(length, Fixed) else True


class Stage:
    """A block of an operand whose rows are dense, held on the stack with a row in each lane.

    Gathering one element from each row takes a cycle or two for each, and scattering takes more.
    Whole vectors that are rearranged in registers take a fraction of that. Short rows that follow
    one another in memory are deinterleaved, and long ones are transposed a square at a time. Only
    a block that is not full is gathered.
    """

    def __init__(
        self, k: Kernel, source: Cursor, block: int, lanes: int, mask: Value | None
    ) -> None:
        self._k, self._block, self._lanes, self._mask = k, block, lanes, mask
        self._dtype = source.data.dtype
        bits = np.dtype(f"u{self._dtype.itemsize}")
        self._source = source._replace(data=source.data.retyped(bits))
        self._own = Cursor(k.array(block * lanes, bits), lanes, Fixed(1))
        self._is_interleaved = isinstance(block, Fixed)

    def cursor(self, first: Any) -> Cursor:
        """Stands for the operand while the block from the index `first` on is here."""
        return self._own._replace(data=self._own.at(0 - first).retyped(self._dtype))

    def fill(self, first: Any, count: Any) -> None:
        for _ in self._when_full(count):
            arrange = shuffles.deinterleaved if self._is_interleaved else shuffles.transposed
            vectors = arrange([start.load(self._lanes) for start in self._starts(first)])
            for index, vector in enumerate(vectors):
                self._own.store(index, vector)
        for each in self._unless_full(count):
            self._own.store(each, self._source.load(first + each, self._lanes, self._mask))

    def drain(self, first: Any, count: Any) -> None:
        for _ in self._when_full(count):
            arrange = shuffles.interleaved if self._is_interleaved else shuffles.transposed
            vectors = arrange([self._own.load(index, self._lanes) for index in range(self._block)])
            for start, vector in zip(self._starts(first), vectors, strict=True):
                start.store(vector)
        for each in self._unless_full(count):
            self._source.store(first + each, self._own.load(each, self._lanes), self._mask)

    def _starts(self, first: Any) -> list[Pointer]:
        """Where the vectors of a full block are in the operand."""
        pitch = self._lanes if self._is_interleaved else self._source.across
        return [self._source.at(first) + index * pitch for index in range(self._block)]

    def _when_full(self, count: Any) -> Iterator[None]:
        if self._mask is None:
            with self._k.when(self._k.size(count) == self._block):
                yield

    def _unless_full(self, count: Any) -> Iterator[Value]:
        """A loop over the indices in the block."""
        if self._mask is not None:
            yield from self._k.range(0, count)
        elif not self._is_interleaved:
            with self._k.when(count < self._block):
                yield from self._k.range(0, count)
