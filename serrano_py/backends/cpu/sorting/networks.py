"""Batcher's bitonic networks on vectors of keys: sorting a block, and merging sorted sequences.

Each stage of such a network orders the pairs of keys whose indices differ in one bit. Some bits of
an index choose a vector, and for those a stage is a minimum and a maximum of whole vectors. The
others choose a lane. A stage on one of them first makes it trade places with a bit that chooses a
vector, by shuffles that every instruction set has, and the keys are left in that new layout.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from serrano_py.backends.cpu.routines import Kernel
from serrano_py.backends.cpu.sorting.keys import KeyArray, Keys, KeyType, in_order, precedes
from serrano_py.codegen.values import Value


class _Network:
    """A power of two of keys in registers.

    A key's place is its vector's number followed by its lane's. Bit p of the place is bit
    `_layout[p]` of its index in the sequence that is being sorted.
    """

    def __init__(self, vectors: Sequence[Keys], *, is_unordered: bool = False) -> None:
        self._vectors, self._lanes = list(vectors), vectors[0][0].lanes
        self._lane_bits = self._lanes.bit_length() - 1
        self.bits = self._lane_bits + len(vectors).bit_length() - 1
        # Keys in no order can be numbered at will. The low bits have the most stages.
        self._layout = list(range(self.bits))[:: -1 if is_unordered else 1]
        self._last = 0

    def merge(self, bit: int) -> None:
        """Merge each two neighbouring sorted sequences of 2 ** bit keys."""
        self._reverse_upper(bit)
        for stage in range(bit, -1, -1):
            for low, high in self._pairs(self._between_vectors(stage)):
                vectors = self._vectors
                vectors[low], vectors[high] = in_order(vectors[low], vectors[high])

    def vectors(self) -> list[Keys]:
        """The keys, laid out as in memory."""
        split = self._lane_bits
        arriving = [p for p in range(split, self.bits) if self._layout[p] < split]
        leaving = [p for p in range(split) if self._layout[p] >= split]
        for lane_bit, vector_bit in zip(leaving, arriving, strict=True):
            self._trade(lane_bit, vector_bit)
        lanes = [self._place(index) for index in range(self._lanes)]
        firsts = range(0, 1 << self.bits, self._lanes)
        return [_permuted(self._vectors[self._place(i) >> split], lanes) for i in firsts]

    def _place(self, index: int) -> int:
        return sum((index >> bit & 1) << p for p, bit in enumerate(self._layout))

    def _pairs(self, place_bit: int) -> Iterator[tuple[int, int]]:
        """The numbers of the vectors that differ in this bit."""
        step = 1 << place_bit - self._lane_bits
        return ((low, low + step) for low in range(len(self._vectors)) if not low & step)

    def _between_vectors(self, bit: int) -> int:
        """Where this bit of the index is in a place, once it chooses a vector.

        It displaces the bit of the last stage, which will not be needed for longest.
        """
        if (place_bit := self._layout.index(bit)) < self._lane_bits:
            self._trade(place_bit, self._last)
        self._last = self._layout.index(bit)
        return self._last

    def _trade(self, lane_bit: int, vector_bit: int) -> None:
        """Transpose the 2 by 2 matrices of keys that these two bits of a place span."""
        step, lanes = 1 << lane_bit, self._lanes
        lower = [lane - step + lanes if lane & step else lane for lane in range(lanes)]
        upper = [pick + step for pick in lower]
        for low, high in self._pairs(vector_bit):
            words = list(zip(self._vectors[low], self._vectors[high], strict=True))
            self._vectors[low] = [a.shuffle(b, lower) for a, b in words]
            self._vectors[high] = [a.shuffle(b, upper) for a, b in words]
        layout = self._layout
        layout[lane_bit], layout[vector_bit] = layout[vector_bit], layout[lane_bit]

    def _reverse_upper(self, bit: int) -> None:
        """Reverse the second of each two sequences, so that together they rise and then fall."""
        pairs, before = self._pairs(self._between_vectors(bit)), list(self._vectors)
        vector_flips, lane_flips = divmod(self._place((1 << bit) - 1), self._lanes)
        lanes = [lane ^ lane_flips for lane in range(self._lanes)]
        for _, high in pairs:
            self._vectors[high] = _permuted(before[high ^ vector_flips], lanes)


def _permuted(keys: Keys, lanes: Sequence[int]) -> Keys:
    return [word.shuffle(word, lanes) for word in keys]


def _load_block(k: Kernel, source: KeyArray) -> list[Keys]:
    lanes, block = source.key_type.lanes(k.target), source.key_type.block(k.target)
    return [(source + first).load(lanes) for first in range(0, block, lanes)]


def _store_block(target: KeyArray, vectors: Sequence[Keys]) -> None:
    for number, keys in enumerate(vectors):
        (target + number * keys[0].lanes).store(keys)


def sort_blocks(k: Kernel, start: Value, pitch: Value, count: Value, /, key_type: KeyType) -> None:
    """Sort each block of the `count` keys in its place."""
    keys = KeyArray(start.pointer(key_type.word), pitch, key_type)
    for first in k.range(0, count, key_type.block(k.target)):
        network = _Network(_load_block(k, keys + first), is_unordered=True)
        for bit in range(network.bits):
            network.merge(bit)
        _store_block(keys + first, network.vectors())


def merge(
    k: Kernel, source: Value, target: Value, pitch: Value, middle: Value, end: Value, /,
    key_type: KeyType,
) -> None:  # fmt: skip
    """Merge the keys before `middle` with those from there to `end`: whole blocks, and not none.

    One block is held in registers. It is merged with the next block of whichever side begins lower.
    No key that is left can then come before the lower half, which is written. The upper is held.
    """
    read, written = (KeyArray(x.pointer(key_type.word), pitch, key_type) for x in (source, target))
    block = key_type.block(k.target)
    held = _HeldBlock(k, _load_block(k, read))
    left, right = k.variable(block), k.variable(middle)
    for first in k.range(0, end - block, block):
        heads = (read + left.value).load(), (read + k.minimum(right.value, end - 1)).load()
        takes_left = (left.value < middle) & ((right.value == end) | precedes(*heads))
        taken = read + k.pick(takes_left, left.value, right.value)
        left.value = k.pick(takes_left, left.value + block, left.value)
        right.value = k.pick(takes_left, right.value, right.value + block)
        # Random keys nearly always overlap. Those that repeat or come in order seldom do.
        overlaps = precedes(taken.load(), held.last)
        with k.when(overlaps):
            network = _Network(held.vectors + _load_block(k, taken))
            network.merge(network.bits - 1)
            merged = network.vectors()
            _store_block(written + first, merged[: len(merged) // 2])
            held.vectors = merged[len(merged) // 2 :]
        with k.when(~overlaps):
            _store_block(written + first, held.vectors)
            held.vectors = _load_block(k, taken)
    _store_block(written + (end - block), held.vectors)


class _HeldBlock:
    """A sorted block that stays in registers from one iteration to the next."""

    def __init__(self, k: Kernel, vectors: Sequence[Keys]) -> None:
        self._registers = [[*map(k.variable, keys)] for keys in vectors]

    @property
    def vectors(self) -> list[Keys]:
        return [[word.value for word in keys] for keys in self._registers]

    @vectors.setter
    def vectors(self, new: list[Keys]) -> None:
        for registers, keys in zip(self._registers, new, strict=True):
            for register, word in zip(registers, keys, strict=True):
                register.value = word

    @property
    def last(self) -> Keys:
        return [word.lane(word.lanes - 1) for word in self.vectors[-1]]
