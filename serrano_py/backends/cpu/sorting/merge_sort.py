"""Sorting lines one by one, with a vectorized merge sort that threads share if a line is long.

The elements become keys in scratch memory, padded to whole blocks. A network sorts each block, and
passes of pairwise merges do the rest. No order of the keys is slower than a random one.

A long line gets a multiway merge sort, in three launches whose tiles all fit in a cache:

1. The line is cut into *runs*, each of which is sorted as a short line is.
2. The result is cut into as many pieces. A search finds where each piece begins in each run.
3. Each piece collects its part of every run, and merges those.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.sorting import networks
from serrano_py.backends.cpu.sorting.keys import Encoding, KeyArray, KeyType, chosen
from serrano_py.backends.cpu.sorting.operands import Lines, Losses
from serrano_py.backends.cpu.sorting.searching import partition_point
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core import sizes
from serrano_py.core.dtypes import INT64
from serrano_py.core.sizes import Dim, ceil_divide

_SHORTEST_RUN = 1 << 15
#: Roughly what finding one piece's start in one run takes.
_CUT_CYCLES = 3000


def count_runs(length: int) -> int:
    """Each piece is sought in each run, so the runs grow with the root of a very long line."""
    return max(1, -(-length // max(_SHORTEST_RUN, 64 * math.isqrt(length))))


class Runs(NamedTuple):
    """Each line is `count` runs of this `length`, but for the last, which may be shorter."""

    count: Any
    length: Any
    #: The sorted keys of all runs, and the pitch of their words. A lone run needs none.
    keys: Any
    pitch: Any

    def locate(self, k: Kernel, unit: Value, lines: Lines) -> tuple[Value, Value, Value]:
        """The line of a run or a piece, its start in that, and its length."""
        start = unit % self.count * self.length
        return unit // self.count, start, k.minimum(self.length, lines.length - start)

    def of_line(self, line: Value, lines: Lines, key_type: KeyType) -> KeyArray:
        return KeyArray(self.keys + line * lines.length, self.pitch, key_type)


def launch(lines: Lines, count: Dim, encoding: Encoding, step: Emitter) -> None:
    """Sort `count` lines: all of them, or none if the sizes of a run call for another kernel."""
    key_type, block = encoding.key_type, encoding.key_type.block(step.target)
    each = sizes.apply(count_runs, lines.length, nonnegative=True)
    length, long_lines = ceil_divide(lines.length, each), count * sizes.smaller(each - 1, 1)
    pitch = long_lines * lines.length
    runs = Runs(each, length, step.allocate((key_type.words, pitch), key_type.word), pitch)
    # Each part of a piece is padded. One block more keeps the arrays out of step in the cache.
    room = (ceil_divide(length, block) + each + 1) * block
    scratch = 2 * room * key_type.nbytes + 8 * (each + 1)
    cycles = (length + block) * key_type.nbytes * 32 // step.target.vector_bytes
    common = {"lines": lines, "runs": runs, "encoding": encoding, "room": room}
    common["merge"] = Call(networks.merge, key_type=key_type)

    units = Units.of(count * each, cycles)
    sort_blocks = Call(networks.sort_blocks, key_type=key_type)
    call = Call(sort_runs, **common, sort_blocks=sort_blocks, units=units)
    step.launch(call, tiles=units.tiles, cost=units.cost, scratch=scratch)
    if long_lines == 0:
        return
    cuts = step.allocate((long_lines, each + 1, each), INT64)
    units = Units.of(long_lines * (each + 1), each * _CUT_CYCLES)
    call = Call(find_cuts, lines=lines, runs=runs, key_type=key_type, cuts=cuts, units=units)
    step.launch(call, tiles=units.tiles, cost=units.cost, scratch=2 * 8 * each)
    units = Units.of(long_lines * each, cycles // 2)
    call = Call(merge_pieces, **common, cuts=cuts, units=units)
    step.launch(call, tiles=units.tiles, cost=units.cost, scratch=scratch)


def sort_runs(
    k: Kernel, tile: Value, /, lines: Lines, runs: Runs, encoding: Encoding, room: Value,
    merge: Routine, sort_blocks: Routine, units: Units,
) -> None:  # fmt: skip
    key_type = encoding.key_type
    lanes, block = key_type.lanes(k.target), key_type.block(k.target)
    space = _Workspace(k, key_type, room, merge)
    for unit in units.in_tile(k, tile):
        line, start, count = runs.locate(k, unit, lines)
        padded, source = space.pad(k.size(0), count), lines.x + lines.offset(line, start)
        losses = Losses(k, encoding)
        for index, mask in k.vectors(count, lanes):
            x = (source + index * lines.stride).load(lanes, mask, lines.stride)
            keys = encoding.keys(x, k.iota(lanes) + (start + index))
            (space.keys + index).store(
                keys if mask is None else chosen(mask, keys, key_type.padding(k))
            )
            losses.note(x)
        if encoding.is_lossy:
            lines.is_damaged[unit] = losses.by_lane.any()
        sort_blocks(space.keys.start, room, padded)
        ordered = space.merge_all(padded // block, lambda number: number * block)
        with k.when(runs.count == 1):
            _write_results(k, lines, line, start, count, ordered, encoding)
        with k.when(runs.count > 1):
            (runs.of_line(line, lines, key_type) + start).copy_from(ordered, count)


def find_cuts(
    k: Kernel, tile: Value, /, lines: Lines, runs: Runs, key_type: KeyType, cuts: Pointer,
    units: Units,
) -> None:  # fmt: skip
    """Where a piece begins in each run: `rank` keys in all come before, and none is higher.

    This is multisequence selection, by bisecting the values of the keys' first words. In each run,
    the keys from `least` to `most` begin at `low` and end at `high`, and the cut lies between.
    """
    high, probe = k.scratch(INT64), k.scratch(INT64) + runs.count
    for unit in units.in_tile(k, tile):
        keys, low = runs.keys + unit // (runs.count + 1) * lines.length, cuts + unit * runs.count
        rank = k.minimum(unit % (runs.count + 1) * runs.length, lines.length)
        least, most, missing = k.variable(keys[0]), k.variable(keys[0]), k.variable(rank)
        for run in k.range(0, runs.count):
            _, start, count = runs.locate(k, run, lines)
            low[run], high[run] = start, start + count
            least.value = k.minimum(least.value, keys[start])
            most.value = k.maximum(most.value, keys[start + count - 1])
        with k.forever() as loop:
            loop.leave_if((missing.value == 0) | (least.value == most.value))
            middle = (least.value & most.value) + ((least.value ^ most.value) >> 1)
            passed = k.variable(0)
            for run in k.range(0, runs.count):
                probe[run] = _first_above(k, keys, low[run], high[run], middle)
                passed.value = passed.value + (probe[run] - low[run])
            is_too_far = passed.value > missing.value
            with k.when(is_too_far):
                high.copy_from(probe, runs.count)
                most.value = middle
            with k.when(~is_too_far):
                low.copy_from(probe, runs.count)
                least.value, missing.value = middle + 1, missing.value - passed.value
        # What is still missing is equal in its first word. Earlier runs have the lower indices.
        for run in k.range(0, runs.count):
            taken = k.minimum(missing.value, high[run] - low[run])
            low[run], missing.value = low[run] + taken, missing.value - taken


def _first_above(k: Kernel, words: Pointer, start: Value, end: Value, bound: Value) -> Value:
    return partition_point(k, start, end, lambda index: words[index] <= bound)


def merge_pieces(
    k: Kernel, tile: Value, /, lines: Lines, runs: Runs, encoding: Encoding, room: Value,
    merge: Routine, cuts: Pointer, units: Units,
) -> None:  # fmt: skip
    space = _Workspace(k, encoding.key_type, room, merge)
    bounds = space.end.retyped(INT64)
    for unit in units.in_tile(k, tile):
        line, start, count = runs.locate(k, unit, lines)
        keys, firsts = (
            runs.of_line(line, lines, encoding.key_type),
            cuts + (unit + line) * runs.count,
        )
        bounds[0] = 0
        for run in k.range(0, runs.count):
            size = firsts[runs.count + run] - firsts[run]
            bounds[run + 1] = space.pad(bounds[run], size)
            (space.keys + bounds[run]).copy_from(keys + firsts[run], size)
        ordered = space.merge_all(runs.count, lambda number: bounds[number])
        _write_results(k, lines, line, start, count, ordered, encoding)


def _write_results(
    k: Kernel, lines: Lines, line: Value, start: Value, count: Value, ordered: KeyArray,
    encoding: Encoding,
) -> None:  # fmt: skip
    lanes, target = encoding.key_type.lanes(k.target), lines.y + lines.offset(line, start)
    for index, mask in k.vectors(count, lanes):
        results = encoding.results((ordered + index).load(lanes))
        (target + index * lines.stride).store(results, mask, lines.stride)


class _Workspace:
    """Two arrays in scratch memory with `room` for so many keys, which merges go to and fro in."""

    def __init__(self, k: Kernel, key_type: KeyType, room: Value, merge: Routine) -> None:
        self._k, self._merge, self._words = k, merge, room * key_type.words
        self.keys = KeyArray(k.scratch(key_type.word), room, key_type)
        self.end = self.keys.start + 2 * self._words

    def pad(self, start: Value, count: Value) -> Value:
        """Fill the last block that `count` keys will take from `start` on. Returns its end."""
        k, key_type = self._k, self.keys.key_type
        block = key_type.block(k.target)
        for first in range(0, block, key_type.lanes(k.target)):
            (self.keys + (start + (count & -block) + first)).store(key_type.padding(k))
        return start + (count + block - 1 & -block)

    def merge_all(self, count: Value, start_of: Callable[[Value], Value]) -> KeyArray:
        """Merge `count` sorted sequences, which lie end to end. Returns where the result is."""
        k = self._k
        side, span = k.variable(0), k.variable(1)
        with k.forever() as loop:
            loop.leave_if(span.value >= count)
            k.leave_if_stopped()
            source, target = self.keys + side.value, self.keys + (self._words - side.value)
            for number in k.range(0, count, 2 * span.value):
                first, middle, end = (
                    start_of(k.minimum(number + steps * span.value, count)) for steps in range(3)
                )
                read, written = source + first, target + first
                is_alone = (first == middle) | (middle == end)
                with k.when(is_alone):
                    written.copy_from(read, end - first)
                with k.when(~is_alone):
                    self._merge(read.start, written.start, read.pitch, middle - first, end - first)
            side.value, span.value = self._words - side.value, 2 * span.value
        return self.keys + side.value
