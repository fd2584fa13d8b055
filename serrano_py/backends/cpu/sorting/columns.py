"""Sorting as many lines at once as a vector has lanes, by Batcher's merge exchange.

Each lane holds one line, so no key ever changes lanes. That suits lines too short to fill a block,
and lines that lie side by side in memory. The network is Algorithm 5.2.2M of Knuth's "The Art of
Computer Programming". It takes any length, and is walked by loops and not unrolled.
"""

from __future__ import annotations

from collections.abc import Iterator

from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.sorting.keys import Encoding, KeyArray, in_order
from serrano_py.backends.cpu.sorting.operands import Lines, Losses
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.values import Value
from serrano_py.core import sizes
from serrano_py.core.sizes import Dim, ceil_divide

#: The longest lines for which this beats a merge sort: if they are rows, and if they are columns.
_LONGEST_ROW, _LONGEST_COLUMN = 16, 2048


def suits(length: int, inner: int, lanes: int) -> int:
    return int(length <= (_LONGEST_COLUMN if 2 * inner >= lanes and inner > 1 else _LONGEST_ROW))


def _comparisons(length: int) -> int:
    """Roughly how many the network makes."""
    return length * length.bit_length() ** 2 // 5


def launch(lines: Lines, outer: Dim, encoding: Encoding, step: Emitter) -> None:
    key_type, lanes = encoding.key_type, encoding.key_type.lanes(step.target)
    groups, width = (1, outer) if lines.step is None else (outer, lines.step)
    comparisons = sizes.apply(_comparisons, lines.length, nonnegative=True)
    cycles = 2 * key_type.words * comparisons + 2 * lanes * lines.length
    units = Units.of(groups * ceil_divide(width, lanes), cycles)
    call = Call(sort_columns, lines=lines, width=width, encoding=encoding, units=units)
    scratch = sizes.smaller(lines.length, _LONGEST_COLUMN) * lanes * key_type.nbytes
    step.launch(call, tiles=units.tiles, cost=units.cost, scratch=scratch)


def sort_columns(
    k: Kernel, tile: Value, /, lines: Lines, width: Value, encoding: Encoding, units: Units
) -> None:
    """A unit is a vector of the `width` lines that are evenly spaced: rows, or adjacent columns."""
    key_type, lanes = encoding.key_type, encoding.key_type.lanes(k.target)
    keys = KeyArray(k.scratch(key_type.word), k.size(lanes), key_type)
    spacing, across = lines.length if lines.step is None else 1, (width + lanes - 1) // lanes

    def at(index: Value) -> KeyArray:
        return keys + index * (lanes * key_type.words)

    for unit in units.in_tile(k, tile):
        left = unit % across * lanes
        line, mask = (
            unit // across * width + left,
            k.first_lanes(k.minimum(width - left, lanes), lanes),
        )
        first, losses = lines.offset(line, 0), Losses(k, encoding)
        for index in k.range(0, lines.length):
            x = (lines.x + (first + index * lines.stride)).load(lanes, mask, spacing)
            at(index).store(encoding.keys(x, index.splat(lanes)))
            losses.note(x)
        if encoding.is_lossy:
            (lines.is_damaged + line).store(losses.by_lane, mask)
        for low, high in _comparators(k, lines.length):
            lower, higher = in_order(at(low).load(lanes), at(high).load(lanes))
            at(low).store(lower)
            at(high).store(higher)
        for index in k.range(0, lines.length):
            results = encoding.results(at(index).load(lanes))
            (lines.y + (first + index * lines.stride)).store(results, mask, spacing)


def _comparators(k: Kernel, length: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over the pairs of indices to put in order. The letters are Knuth's."""
    top = k.variable(1)
    with k.forever() as doubling:
        doubling.leave_if(2 * top.value >= length)
        top.value = 2 * top.value
    p = k.variable(top.value)
    with k.forever() as merges:
        q, r, d = k.variable(top.value), k.variable(0), k.variable(p.value)
        with k.forever() as passes:
            i = k.variable(r.value)  # it takes the values whose bit p is that of r
            with k.forever() as pairs:
                pairs.leave_if(i.value + d.value >= length)
                yield i.value, i.value + d.value
                i.value = ((i.value | p.value) + 1) & ~p.value | r.value
            passes.leave_if(q.value == p.value)
            d.value, q.value, r.value = q.value - p.value, q.value >> 1, p.value
        p.value = p.value >> 1
        merges.leave_if(p.value == 0)
