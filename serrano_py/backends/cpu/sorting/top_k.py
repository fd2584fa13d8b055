"""Top-k along an axis, for a k that is not known to be the whole line.

Each element becomes an integer key that orders as it does. A few keys are sorted by insertion, and
more by an LSD radix sort, which skips the high digits that all of them share.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from serrano_py.backends.cpu.reductions.lines import around, polled
from serrano_py.backends.cpu.routines import Emitter, Kernel
from serrano_py.backends.cpu.sorting.keys import ordinal, ordinal_type
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.values import Operand, Pointer, Value
from serrano_py.core.dtypes import BOOL, INT64, DType
from serrano_py.core.sizes import smaller
from serrano_py.operators.ranking import TopKOperator
from serrano_py.plan.steps import View

_MOST_INSERTED = 64  # more keys are sorted sooner by their digits
_DIGIT_BITS = 8
_RADIX = 1 << _DIGIT_BITS
_MOST_LANES = 16  # by which the candidates can exceed their limit


def lower(op: TopKOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    x, (values, indices) = step.dense(inputs[0]), outputs
    outer, length, inner = around(x.dims, op.axis)
    count = values.dims[op.axis]
    room = smaller(length, 2 * count + _MOST_LANES)
    units = Units.of(outer * inner * smaller(count, 1), cycles=length // 2 + 40 * room)
    # A whole line may be needed, which is more than a thread should keep as scratch memory.
    pairs = step.allocate((units.tiles, 2, room, 2), INT64)
    step.launch_over(
        units, top_k, largest=op.largest, by_row=inner == 1, x=x, values=values, indices=indices,
        pairs=pairs, room=room, length=length, inner=inner, count=count,
    )  # fmt: skip


def top_k(
    k: Kernel, tile: Value, /, largest: bool, by_row: bool, x: Pointer, values: Pointer,
    indices: Pointer, pairs: Pointer, room: Value, length: Value, inner: Value,
    count: Value, units: Units,
) -> None:  # fmt: skip
    """Collects candidates until there are twice `count`, and then sorts them and cuts them down.

    From then on a candidate must beat the last of those, which few elements do. With a `count` of
    half the line or more, this is a plain sort.
    """
    dtype = ordinal_type(x.dtype)
    lanes = min(k.target.lanes(dtype), _MOST_LANES)
    held = _Candidates(k, pairs + 4 * tile * room, room, dtype)
    for unit in units.in_tile(k, tile):
        outer, column = (unit, 0) if by_row else (unit // inner, unit % inner)
        line = x + (outer * length * inner + column)
        held.count.value = 0
        is_cut, bound = k.variable(k.constant(False, BOOL)), k.variable(k.constant(0, dtype))
        for block in polled(k, (length + lanes - 1) // lanes):
            start, end = block * lanes, k.minimum((block + 1) * lanes, length)
            is_wanted = k.variable(k.constant(True, BOOL))
            with k.when(is_cut.value & (end < length)):
                vector = (line + start * inner).load(lanes, step=1 if by_row else inner)
                is_wanted.value = (ordinal(vector, largest) < bound.value).any()
            with k.when(is_wanted.value):
                for index in k.range(start, end):
                    key = ordinal(line[index * inner], largest)
                    held.append(key, index, ~is_cut.value | (key < bound.value))
                with k.when((held.count.value >= 2 * count) | (end == length)):
                    held.sort()
                    held.count.value, is_cut.value, bound.value = count, True, held[count - 1][0]
        for rank in polled(k, count):
            target, index = (outer * count + rank) * inner + column, held[rank][1]
            values[target], indices[target] = line[index * inner], index


class _Candidates:
    """Keys with their positions, in one of two halves that each have `room` for all."""

    def __init__(self, k: Kernel, pairs: Pointer, room: Value, key_type: DType) -> None:
        self._k, self._pairs, self._room, self._key_type = k, pairs, room, key_type
        self._half, self.count = k.variable(0), k.variable(0)

    def __getitem__(self, index: Operand) -> tuple[Value, Value]:
        pair = self._pairs + 2 * (self._half.value + index)
        return pair.retyped(self._key_type)[0], pair[1]

    def _put(self, half: Value, index: Value, key: Value, position: Value) -> None:
        pair = self._pairs + 2 * (half + index)
        pair.retyped(self._key_type)[0], pair[1] = key, position

    def append(self, key: Value, position: Value, condition: Value) -> None:
        """It is written either way, which costs less than a branch that cannot be predicted."""
        self._put(self._half.value, self.count.value, key, position)
        self.count.value = self.count.value + condition.to(INT64)

    def sort(self) -> None:
        """Equal keys keep their order."""
        k, count = self._k, self.count.value
        with k.when(count <= _MOST_INSERTED):
            self._insertion_sort()
        with k.when(count > _MOST_INSERTED):
            low, high, falls = k.variable(self[0][0]), k.variable(self[0][0]), k.variable(0)
            for index in polled(k, count - 1):
                key = self[index + 1][0]
                low.value, high.value = k.minimum(key, low.value), k.maximum(key, high.value)
                falls.value = falls.value + (key < self[index][0]).to(INT64)
            with k.when(falls.value == count - 1):
                self._move(lambda index, _: count - 1 - index)
            with k.when((falls.value > 0) & (falls.value < count - 1)):
                self._radix_sort(low.value, high.value)

    def _move(self, target: Callable[[Value, Value], Value]) -> None:
        """Into the other half, at the `target` for each index and key."""
        other = self._room - self._half.value
        for index in polled(self._k, self.count.value):
            key, position = self[index]
            self._put(other, target(index, key), key, position)
        self._half.value = other

    def _insertion_sort(self) -> None:
        k, half = self._k, self._half.value
        for index in k.range(1, self.count.value):
            (key, position), gap = self[index], k.variable(index)
            with k.forever() as loop:
                loop.leave_if(gap.value == 0)
                before = self[gap.value - 1]
                loop.leave_if(before[0] <= key)
                self._put(half, gap.value, *before)
                gap.value = gap.value - 1
            self._put(half, gap.value, key, position)

    def _radix_sort(self, low: Value, high: Value) -> None:
        """By each digit of the keys' distances from the lowest, from the last digit on."""
        k, unsigned = self._k, np.dtype(f"u{low.dtype.itemsize}")
        starts, shift = k.array(_RADIX, INT64), k.variable(k.constant(0, unsigned))

        def digits(key: Value) -> Value:
            return (key - low).to(unsigned) >> shift.value

        def next_in_bucket(_: Value, key: Value) -> Value:
            start = starts + (digits(key) & _RADIX - 1)
            start[0] = (taken := start[0]) + 1
            return taken

        with k.forever() as loop:
            starts.clear(_RADIX)
            for index in polled(k, self.count.value):
                next_in_bucket(index, self[index][0])
            total = k.variable(0)
            for bucket in k.range(0, _RADIX):
                starts[bucket], total.value = total.value, total.value + starts[bucket]
            self._move(next_in_bucket)
            loop.leave_if(digits(high) < _RADIX)
            shift.value = shift.value + _DIGIT_BITS
